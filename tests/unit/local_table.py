"""A table on any number of ranks in one process, with no framework and no MPI.

Each rank has a real `TableStorage` and `ShardedTable`. Their collectives are generators, which `run_in_lock_step`
drives.
"""

import itertools
import tempfile
from typing import NamedTuple, Optional

import numpy as np
from reference import PolicyReferenceTable
from workloads import OPTIMIZERS, POLICIES, build_initial_row, compute_gradient

from mx_rec.common.limits import MAX_VECTOR_COUNT
from mx_rec.config import EvictionOrder, PolicyConfig, Sharding, ShardingSpec
from mx_rec.distributed.collectives import Received, run_locally
from mx_rec.distributed.communicator import Communicator
from mx_rec.distributed.eviction import enforce_key_limit, evict_keys
from mx_rec.distributed.group_kernel import Phase, PhaseSpec, get_missing_row_marker
from mx_rec.distributed.kernels.interop import load_kernel
from mx_rec.distributed.kernels.plan_cache import prepare_next_plan
from mx_rec.distributed.prefetch import PlanCache
from mx_rec.distributed.sharded_table import ShardedTable
from mx_rec.distributed.table_group import (
    AccessCountRequest,
    GradientRequest,
    GroupMember,
    KeyRequest,
    LookupRequest,
    RowReturnRequest,
    TableGroup,
    UpdateRequest,
)
from mx_rec.native.thread_pool import ThreadPool
from mx_rec.numerics import update_rules
from mx_rec.numerics.initializers import Distribution, Initializer
from mx_rec.numerics.math_ops import NumpyMathOps
from mx_rec.numerics.rounding import FLOAT16_FORMATS
from mx_rec.storage.base import StorageLayout
from mx_rec.storage.batch_plan import AccessMode, OutputFormat
from mx_rec.storage.blocks import BlockKind
from mx_rec.storage.device.cache import DeviceMemory
from mx_rec.storage.device.scheduler import RunContext
from mx_rec.storage.device.table import DeviceCachedTable
from mx_rec.storage.host.ssd_tier import SsdConfig
from mx_rec.storage.host.table import HostTable
from mx_rec.storage.kernel_set import EMPTY, KernelId

LOOKUP_NAME = "lookup"
_thread_pools = {}


def get_thread_pool(thread_count):
    if thread_count not in _thread_pools:
        _thread_pools[thread_count] = ThreadPool(thread_count)
    return _thread_pools[thread_count]


def run_in_lock_step(collectives):
    """Runs one generator per rank, and returns their results. All must take the same number of rounds."""
    collectives = list(collectives)
    replies = [None] * len(collectives)
    while True:
        requests = []
        results = []
        for collective, reply in zip(collectives, replies):
            try:
                requests.append(collective.send(reply))
            except StopIteration as stop:
                results.append(stop.value)
        if results:
            assert not requests, "the ranks disagree on the number of rounds"
            return results
        for rank, request in enumerate(requests):
            parts = [sender.parts[rank] for sender in requests]
            values = np.concatenate(parts, out=None if request.output is None else request.output.reshape(-1))
            replies[rank] = Received(values, [0, *itertools.accumulate(part.size for part in parts)])


class LockStepCommunicator(Communicator):
    """A communicator that does not run a collective, but keeps it for `run_in_lock_step`."""

    def __init__(self, rank, size):
        super().__init__(rank, size)
        self.plan_cache = PlanCache(self.buffer_functions)
        self.pending_collectives = []

    def run_collective(self, name, collective):
        self.pending_collectives.append(collective)

    def start_collective(self, channel, collective, on_done, step=None):
        self.pending_collectives.append(collective)

    def run_phase(self, start, request, **options):
        """Returns the collective that a `start_*` method of a `TableGroup` of one member starts."""
        start([request], on_done=None, **options)
        return self.pending_collectives.pop()

    def wait_at_end_of_data(self, iterator_state):
        raise NotImplementedError

    def abort_job(self, reason):
        raise NotImplementedError


class ArrayMemory(DeviceMemory):
    """Device memory in a NumPy array. It is filled with NaN, so that reading an entry before its upload is detected."""

    def __init__(self, dim):
        self.values = np.empty((0, dim), np.float32)

    def allocate(self, row_count):
        self.values = np.full((max(row_count, MAX_VECTOR_COUNT), self.values.shape[1]), np.nan, np.float32)

    def read_rows(self, row_indices):
        return self.values[row_indices]

    def write_rows(self, row_indices, values):
        self.values[row_indices] = values.reshape(row_indices.size, self.values.shape[1])

    def get_byte_limit(self):
        return 1 << 16


class LocalTableConfig(NamedTuple):
    rank_count: int = 1
    sharding: str = "row"
    optimizer: str = "adam"
    policy: str = "none"
    dim: int = 3
    host_rows: int = 0  # 0 for no SSD tier
    device_rows: int = 0  # 0 for no device cache
    thread_count: int = 1
    float16_format: Optional[str] = None  # of stored rows and of exchanged values
    initializer: Optional[Initializer] = None  # None for `build_initial_row`


def build_reference(config):
    module, hyperparameters = OPTIMIZERS[config.optimizer]
    return PolicyReferenceTable(build_initial_row(config.dim), module, POLICIES[config.policy], **hyperparameters)


def build_policy_config(policy):
    return PolicyConfig(
        show_weight=policy.alpha,
        click_weight=policy.beta,
        admission_threshold=policy.threshold,
        score_decay=policy.decay,
        eviction_fraction=policy.eviction_fraction,
        time_to_live=policy.time_to_live or None,
        has_timestamps=policy.has_timestamps,
        max_keys=policy.max_keys or None,
        limit_order=EvictionOrder.RECENCY if policy.order == "lru" else EvictionOrder.FREQUENCY,
    )


def get_update_rule(optimizer, step):
    """Returns the rule, its initial state, and its hyperparameters at `step`, which counts from 1."""
    module, options = OPTIMIZERS[optimizer]
    learning_rate = options["learning_rate"]
    if module == "gradient_descent":
        return update_rules.GRADIENT_DESCENT, [], [learning_rate, options.get("weight_decay", 0)]
    if module in ("adagrad", "rowwise_adagrad"):
        rule = update_rules.ADAGRAD if module == "adagrad" else update_rules.ROWWISE_ADAGRAD
        return rule, [options.get("initial_accumulator_value", 0.9)], [learning_rate, options.get("epsilon", 0)]
    if module == "ftrl":
        power = options.get("learning_rate_power", -0.5)
        rule = update_rules.FTRL if power == -0.5 else update_rules.FTRL_ANY_POWER
        strengths = [options.get(f"{name}_regularization_strength", 0) for name in ("l1", "l2", "l2_shrinkage")]
        return rule, [0.1, 0], [1 / learning_rate, -power, *strengths]
    adam_hyperparameters = [learning_rate * np.sqrt(1 - 0.999**step) / (1 - 0.9**step), 0.9, 0.999, 1e-8]
    if module == "adamw":
        return update_rules.LAZY_ADAMW, [0, 0], [learning_rate * options["weight_decay"], *adam_hyperparameters]
    return update_rules.LAZY_ADAM, [0, 0], adam_hyperparameters


def build_shard(config, sharding_spec, rank):
    """Returns the `ShardedTable` of one rank."""
    policy = POLICIES[config.policy]
    float16_format = FLOAT16_FORMATS.get(config.float16_format)
    columns = sharding_spec.get_columns(rank, config.dim)
    initializer = config.initializer or Initializer(Distribution.CONSTANT, tuple(build_initial_row(config.dim)))
    thread_pool = get_thread_pool(config.thread_count)
    stored_columns = columns or range(config.dim)  # a rank that holds nothing has an empty, full-width storage
    layout = StorageLayout(config.dim, stored_columns, sharding_spec.owner_count, float16_format, float16_format)
    ssd_directories = [tempfile.gettempdir()] if columns else []
    storage = HostTable(
        "table",
        layout,
        initializer,
        thread_pool,
        padding_keys=policy.padding_keys,
        policy=None if config.policy == "none" else build_policy_config(policy),
        ssd_config=SsdConfig(config.host_rows, ssd_directories) if config.host_rows else None,
    )
    if config.device_rows:
        storage = DeviceCachedTable(storage, config.device_rows if columns else 1)
    rule, initial_values, _ = get_update_rule(config.optimizer, 1)
    storage.register_update_rule(rule, initial_values)
    key_router = storage
    if sharding_spec.sharding is not Sharding.ROW:
        router_layout = StorageLayout(config.dim, range(config.dim), value_format=float16_format)
        key_router = HostTable("table", router_layout, initializer, thread_pool)
    return ShardedTable(LockStepCommunicator(rank, config.rank_count), sharding_spec, storage, key_router)


def read_device_vectors(memory, locations, vector_index=0, vector_count=1):
    """Returns one vector of each key's value, from device memory or from the spilled values."""
    vectors = memory.values[locations.first_rows + vector_index]
    spilled_values = locations.spilled_values.reshape(locations.spilled_indices.size, vector_count, vectors.shape[1])
    vectors[locations.spilled_indices] = spilled_values[:, vector_index]
    return vectors


def sum_gradients(storage, plan, gradients, weights=None):
    inputs = [plan.buffer, np.ascontiguousarray(gradients, np.float32)]
    if weights is not None:
        inputs.append(weights)
    sums = np.empty((plan.unique_count, storage.dim), np.float32)
    storage.kernels.run(KernelId.SUM_GRADIENTS, inputs, sums)
    return sums


def read_contents(storage, only_dirty_keys=False):
    """Returns {key: (metadata, row and optimizer state)}, in which a key that has been removed maps to None."""
    with storage.pause_tier_movement():
        blocks = list(storage.export_dirty_blocks(0) if only_dirty_keys else storage.export_blocks())
    entries = [
        (int(key), None if kind is BlockKind.REMOVED else (metadata.tobytes(), values.tobytes()))
        for kind, block in blocks
        for key, metadata, values in zip(*block)
    ]
    assert len(dict(entries)) == len(entries)
    return dict(entries)


class LocalTable:
    """All ranks' parts of a table. Methods take and return one array per rank. On exit it closes the storages."""

    def __init__(self, config):
        self.config = config
        self.policy = POLICIES[config.policy]
        sharding = Sharding(config.sharding)
        ranks = tuple(range(config.rank_count))
        holders = {Sharding.TABLE: ranks[-1:], Sharding.COLUMN: ranks[: config.dim]}.get(sharding, ranks)
        self.sharding_spec = ShardingSpec(sharding, holders)
        self.shards = [build_shard(config, self.sharding_spec, rank) for rank in ranks]
        self.storages = [shard.storage for shard in self.shards]
        self.memories = [ArrayMemory(storage.dim) for storage in self.storages]
        self.default_row = np.full(config.dim, self.policy.default_value, np.float32)
        self.step = 0
        self._groups = {
            (shard, is_train): TableGroup([GroupMember(shard, LOOKUP_NAME if is_train else "", is_train, True)])
            for shard in self.shards
            for is_train in (False, True)
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for storage in self.storages:
            storage.close()
        for shard in self.shards:
            shard.communicator.plan_cache.clear()

    def _prepare_send_plans(self, all_ids):
        return [shard.prepare_send_plan(np.array(ids, np.int64).ravel()) for shard, ids in zip(self.shards, all_ids)]

    def prefetch(self, all_ids, depth):
        """Does the pipeline's work for the next training batch that has not been prefetched."""
        spec = PhaseSpec(Phase.PREFETCH, depth=depth)
        run_in_lock_step(
            self._groups[shard, True]._create_kernel(spec, [1]).run([np.zeros(1, np.int64), plan.buffer], [])
            for shard, plan in zip(self.shards, self._prepare_send_plans(all_ids))
        )
        for shard in self.shards:
            assert load_kernel(prepare_next_plan)(shard.communicator.plan_cache.address)

    def _expand_rows(self, shard, plan, rows_by_key):
        rows = np.empty((plan.id_count, self.config.dim), np.float32)
        options = np.array([AccessMode.EXPAND, OutputFormat.FLOAT32])
        shard.key_router.kernels.run(KernelId.GATHER_ROWS, [plan.buffer, options, self.default_row, rows_by_key], rows)
        return rows

    def look_up(self, all_ids, mode=AccessMode.EVALUATE):
        def look_up_on_rank(shard, plan):
            rows = np.empty((plan.unique_count, self.config.dim), np.float32)
            if mode == AccessMode.INSPECT:
                yield from shard.inspect_rows(plan, rows)
            else:
                start_lookup = self._groups[shard, mode == AccessMode.TRAIN].start_lookup
                yield from shard.communicator.run_phase(start_lookup, LookupRequest(plan, rows, self.default_row))
            return self._expand_rows(shard, plan, rows)

        return run_in_lock_step(map(look_up_on_rank, self.shards, self._prepare_send_plans(all_ids)))

    def assign(self, all_keys, all_rows):
        collectives = []
        for shard, keys, rows in zip(self.shards, all_keys, all_rows):
            shard.assign_rows(np.array(keys, np.int64), np.array(rows, np.float32))
            collectives += shard.communicator.pending_collectives
            shard.communicator.pending_collectives.clear()
        if collectives:  # a single rank needs none
            run_in_lock_step(collectives)

    def _update_on_device(self, storage, run, plan, gradients, rule, hyperparameters):
        """Does in NumPy what `device_compute.apply_update_rule` does in TensorFlow."""
        locations = storage.scheduler.locate_values(run, plan)
        key_indices = storage.expand_rows(plan, np.repeat(np.arange(plan.unique_count, dtype=np.float32), storage.dim))
        sums = np.zeros((plan.unique_count, gradients.shape[1]), np.float32)
        np.add.at(sums, key_indices[:, 0].astype(int), gradients)
        vector_count = storage.vector_count
        row, *state = (read_device_vectors(run.memory, locations, index, vector_count) for index in range(vector_count))
        if rule.is_rowwise:
            state.append(np.mean(sums**2, -1, keepdims=True))
            sums = sums[:, storage.layout.columns.start : storage.layout.columns.stop]
        new_vectors = rule.apply(NumpyMathOps(), row, sums, *state, *np.float32(hyperparameters))
        for index, vectors in enumerate(new_vectors):
            run.memory.values[locations.first_rows + index] = vectors
        spilled_indices = locations.spilled_indices
        if spilled_indices.size:
            spilled_values = np.stack([vectors[spilled_indices] for vectors in new_vectors], 1).astype(np.float32)
            storage.scheduler.write_spilled_values(plan.keys[spilled_indices], spilled_values)

    def _train_on_rank(self, shard, memory, ids, clicks, timestamps):
        storage = shard.storage
        run = RunContext(memory, self.step)
        plan = shard.prepare_send_plan(ids)
        group = self._groups[shard, True]
        run_phase = shard.communicator.run_phase
        received_keys = []
        if storage.key_metadata is not None:
            request = AccessCountRequest(plan, clicks, timestamps, received_keys.append)
            yield from run_phase(group.start_access_counting, request, step=self.step)
        elif storage.has_device_cache:
            yield from run_phase(group.start_key_exchange, KeyRequest(plan, received_keys.append))
        rows_by_key = np.empty((plan.unique_count, self.config.dim), np.float32)
        receive_plans = []
        if storage.has_device_cache:
            ((receive_plan, offsets),) = received_keys
            marker = get_missing_row_marker(storage, True)
            locations = storage.scheduler.locate_rows(run, LOOKUP_NAME, receive_plan, AccessMode.TRAIN, marker)
            requested_rows = storage.expand_rows(receive_plan, read_device_vectors(memory, locations))
            request = RowReturnRequest(plan, requested_rows, offsets, rows_by_key, self.default_row)
            yield from run_phase(group.start_row_return, request)
            storage.scheduler.prefetch_next_batches()
        else:
            request = LookupRequest(plan, rows_by_key, self.default_row, next(iter(received_keys), None))
            yield from run_phase(group.start_lookup, request._replace(on_plan_received=receive_plans.append))
            (receive_plan,) = receive_plans
        rows = self._expand_rows(shard, plan, rows_by_key)
        rule, _, hyperparameters = get_update_rule(self.config.optimizer, self.step)
        sums = sum_gradients(shard.key_router, plan, compute_gradient(ids, rows))
        if storage.has_device_cache:
            received_gradients = []
            request = GradientRequest(plan, sums, lambda _, values: received_gradients.append(values), receive_plan)
            yield from run_phase(group.start_gradient_exchange, request, needs_whole_rows=rule.is_rowwise)
            gradients = received_gradients[0].reshape(-1, self.config.dim if rule.is_rowwise else storage.dim)
            self._update_on_device(storage, run, receive_plan, gradients, rule, hyperparameters)
            storage.scheduler.end_run(self.step + 1)
        else:
            request = UpdateRequest(plan, sums, np.float32([1, *hyperparameters]), receive_plan)
            yield from run_phase(group.start_update, request, rule=rule)
        return rows

    def train(self, all_ids, all_clicks=None, all_timestamps=None):
        """Runs one step with the gradient of `compute_gradient`, and returns the rows that it read."""
        self.step += 1
        inputs = [
            [EMPTY] * len(all_ids) if arrays is None else [np.array(array, np.int64).ravel() for array in arrays]
            for arrays in (all_ids, all_clicks, all_timestamps)
        ]
        rows = run_in_lock_step(map(self._train_on_rank, self.shards, self.memories, *inputs))
        if self.policy.max_keys:
            self._run_eviction(enforce_key_limit)
        return rows

    def _run_eviction(self, create_collective):
        owner_count = self.sharding_spec.owner_count
        if owner_count > 1:
            run_in_lock_step(create_collective(storage, owner_count) for storage in self.storages)
        else:
            for storage in self.storages:
                run_locally(create_collective(storage, 1))

    def evict(self):
        if self.config.policy != "none":
            self._run_eviction(evict_keys)

    def get_items(self):
        """Returns the whole table's keys in ascending order and their rows, and asserts that the holders agree."""
        owner_count = self.sharding_spec.owner_count
        all_keys = [np.sort(self.storages[rank].list_keys()) for rank in self.sharding_spec.holders]
        if owner_count == 1:
            assert all(np.array_equal(keys, all_keys[0]) for keys in all_keys)
        keys = np.sort(np.concatenate(all_keys[:owner_count]))
        all_rows = self.look_up([keys] * self.config.rank_count, AccessMode.INSPECT)
        assert len({rows.tobytes() for rows in all_rows}) == 1
        return keys, all_rows[0]
