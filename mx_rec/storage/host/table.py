"""`HostTable`, the storage that keeps its values in host memory and, optionally, in an SSD tier."""

import contextlib
from typing import Iterable, Iterator, List, Optional, Sequence, Tuple

import numpy as np

from mx_rec.common.process import check_not_forked, is_forked_child
from mx_rec.common.validation import INT64_MAX
from mx_rec.config import EvictionOrder, PolicyConfig
from mx_rec.native.allocator import SEGMENTED_ARRAY
from mx_rec.native.kernel_cache import get_function_address
from mx_rec.native.thread_pool import ThreadPool
from mx_rec.numerics.initializers import Initializer
from mx_rec.numerics.update_rules import ASSIGN, ROWWISE_STATE_NAMES, UPDATE_RULES, OptimizerState, UpdateRule
from mx_rec.storage.base import DirtyKeyStatus, StorageLayout, TableCounters, TableStats, TableStorage
from mx_rec.storage.batch_plan import AccessMode, BatchPlan
from mx_rec.storage.blocks import Block, BlockKind, PreparedBlock
from mx_rec.storage.errors import KernelError, Status, should_log_warning
from mx_rec.storage.host import maintenance
from mx_rec.storage.host.context import MODE_OPTIONS, TableContext
from mx_rec.storage.host.dirty_keys import DirtyKeySet
from mx_rec.storage.host.hash_index import get_index_bytes
from mx_rec.storage.host.metadata import HostBloomFilter, KeyMetadataTable
from mx_rec.storage.host.snapshot import BlockConverter
from mx_rec.storage.host.ssd_tier import SsdConfig, SsdTier, split_by_host_capacity
from mx_rec.storage.host.structs import COUNTER_FIELDS
from mx_rec.storage.host.update import build_update_task
from mx_rec.storage.host.values import pack_value, unpack_value
from mx_rec.storage.kernel_set import EMPTY, KernelId, build_update_options


class HostTable(TableStorage):
    """A hash index and a slab of values in host memory, with optional key metadata, SSD tier and dirty-key set.

    Args:
        name: The table's name.
        layout: The part of the table to store.
        initializer: The distribution of new rows.
        thread_pool: Runs the parallel parts of kernels.
        seed: The job's seed. The table's seed is a hash of it, `initializer.seed` and `name`.
        row_budget: The row count above which the table logs a warning, or None for no limit.
        padding_keys: Keys whose rows are never updated.
        policy: The admission and eviction settings, if any.
        ssd_config: The settings of the SSD tier, if any. Without directories, only the key metadata that the tier
            needs is created.

    Raises:
        SsdFileError: The SSD tier cannot create its files.
    """

    def __init__(
        self,
        name: str,
        layout: StorageLayout,
        initializer: Initializer,
        thread_pool: ThreadPool,
        seed: int = 0,
        row_budget: Optional[int] = None,
        padding_keys: Sequence[int] = (),
        policy: Optional[PolicyConfig] = None,
        ssd_config: Optional[SsdConfig] = None,
    ) -> None:
        self.context = TableContext(name, layout, initializer, thread_pool, seed, row_budget, padding_keys)
        self._optimizer_state: OptimizerState = ()
        self._key_metadata: Optional[KeyMetadataTable] = None
        self._ssd_tier: Optional[SsdTier] = None
        self._dirty_keys: Optional[DirtyKeySet] = None
        if policy is not None or ssd_config is not None:
            self._key_metadata = KeyMetadataTable(self.context, policy, EMPTY)
        if ssd_config is not None and ssd_config.directories:
            self._ssd_tier = SsdTier(self.context, ssd_config)
        super().__init__(name, layout, self.context, has_ssd_tier=self._ssd_tier is not None, has_device_cache=False)

    # The training step.

    def prepare_batch(self, ids: np.ndarray, is_routed: bool = False) -> BatchPlan:
        return self.context.prepare_batch(ids, is_routed)

    def prefetch_batch(self, lookup_name: str, depth: int, ids: np.ndarray) -> BatchPlan:
        plan = self.prepare_batch(ids)
        if self.has_ssd_tier:
            self.kernels.run(KernelId.PREFETCH_VALUES, [plan.buffer])
        return plan

    def record_accesses(
        self, plan: BatchPlan, show_counts: np.ndarray, click_counts: np.ndarray, timestamps: np.ndarray, run_id: int
    ) -> None:
        self.kernels.run(KernelId.RECORD_ACCESSES, [plan.buffer, show_counts, click_counts, timestamps], step=run_id)

    def find_or_insert_keys(self, plan: BatchPlan, mode: AccessMode) -> np.ndarray:
        """Has the effects of a lookup or update in `mode`, but copies no row. Returns which unique keys have one."""
        self.context.transfer_values(plan, mode)
        return plan.has_row()

    def gather_rows(
        self, plan: BatchPlan, mode: AccessMode, output: Optional[np.ndarray] = None, default_row: np.ndarray = EMPTY
    ) -> np.ndarray:
        rows = np.empty((plan.id_count, self.dim), np.float32) if output is None else output
        self.kernels.run(KernelId.GATHER_ROWS, [plan.buffer, MODE_OPTIONS[mode], default_row], rows)
        return rows

    def expand_rows(self, plan: BatchPlan, rows: np.ndarray) -> np.ndarray:
        output = np.empty((plan.id_count, self.dim), np.float32)
        self.kernels.run(KernelId.GATHER_ROWS, [plan.buffer, MODE_OPTIONS[AccessMode.EXPAND], EMPTY, rows], output)
        return output

    def apply_gradients(
        self, plan: BatchPlan, gradients: np.ndarray, rule: UpdateRule, hyperparameters: np.ndarray
    ) -> None:
        if not self.context.struct["update_tasks"][UPDATE_RULES.index(rule)]:
            raise ValueError(f"call register_update_rule for {rule.name!r} before applying it to table {self.name!r}")
        options = build_update_options(rule, is_summed=False)
        self.kernels.run(KernelId.APPLY_GRADIENTS, [plan.buffer, gradients, hyperparameters, options])

    def gather_for_update(self, plan: BatchPlan, vector_count: int) -> Tuple[np.ndarray, np.ndarray]:
        values = np.empty((plan.unique_count, vector_count * self.dim), np.float32)
        is_updated = self.find_or_insert_keys(plan, AccessMode.UPDATE)
        self.context.transfer_values(plan, AccessMode.INSPECT, values)
        return is_updated, values

    def scatter_updated_values(self, plan: BatchPlan, keys: np.ndarray, values: np.ndarray) -> None:
        check_not_forked()
        if not np.isfinite(values).all():
            self.record_skipped_update()
            is_finite = np.isfinite(values).all(1)
            keys = keys[is_finite]
            values = values[is_finite]
        if keys.size == plan.unique_count:
            self.context.transfer_values(plan, AccessMode.OVERWRITE, values)
        elif keys.size:
            self.write_values(keys, values)

    def record_skipped_update(self) -> None:
        """Counts an update that was computed outside the kernels, and skipped values with non-finite gradients."""
        self.context.struct["skipped_update_count"] += 1
        skipped_update_count = int(self.context.struct["skipped_update_count"])
        if should_log_warning(skipped_update_count):
            self.kernels.report_error(KernelError(self.name, Status.GRADIENT_SKIPPED, skipped_update_count, 0))

    # Direct access to rows.

    def assign_rows(self, keys: np.ndarray, rows: np.ndarray) -> None:
        unique_keys, row_indices = find_last_occurrences(keys)
        self.assign_unique_rows(unique_keys, rows, row_indices)

    def assign_unique_rows(self, keys: np.ndarray, rows: np.ndarray, row_indices: np.ndarray) -> None:
        """Assigns `rows[row_indices]` to `keys`, which must be unique."""
        check_not_forked()
        self.compile_update_rule(ASSIGN)
        gradient_scale = np.ones(1, np.float32)
        for chunk in split_by_host_capacity(self._ssd_tier, keys.size):
            self.apply_gradients(self.prepare_batch(keys[chunk]), rows[row_indices[chunk]], ASSIGN, gradient_scale)

    def list_keys(self) -> np.ndarray:
        if self._key_metadata is not None:
            return self._key_metadata.list_keys_with_rows()
        keys = np.empty(self.row_count, np.int64)
        if keys.size:
            for index_keys, value_indices in self.context.iterate_index():
                is_counted = value_indices < keys.size  # another thread may be inserting keys
                keys[value_indices[is_counted]] = index_keys[is_counted]
        return keys

    def read_values(self, keys: np.ndarray, vector_count: int) -> np.ndarray:
        values = np.empty((keys.size, vector_count * self.dim), np.float32)
        if keys.size:
            self.context.transfer_values(self.prepare_batch(keys), AccessMode.INSPECT, values)
        return values

    def write_values(self, keys: np.ndarray, values: np.ndarray) -> None:
        """Overwrites the leading vectors of the values of `keys`, which must be unique. It skips missing keys."""
        values = values.reshape(keys.size, -1)
        for chunk in split_by_host_capacity(self._ssd_tier, keys.size):
            self.context.transfer_values(self.prepare_batch(keys[chunk]), AccessMode.OVERWRITE, values[chunk])

    # Optimizer state.

    @property
    def optimizer_state(self) -> OptimizerState:
        return self._optimizer_state

    def set_optimizer_state(self, state: OptimizerState) -> None:
        context = self.context
        is_rowwise = len(state) == 1 and state[0][0] in ROWWISE_STATE_NAMES
        initial_state = np.repeat(np.array([initial for _, initial in state], np.float32), self.dim)
        initial_value = np.concatenate([context.initial_value[: self.dim], initial_state])
        packed_initial_value = context.pack_value(initial_value, is_rowwise)
        if is_rowwise:
            context.link_functions(pack_value, unpack_value)
        with context.lock_table():
            if self.has_state_names(state):
                context.packed_initial_value[:] = packed_initial_value
            elif self._ssd_tier is None:
                self._resize_values(packed_initial_value)
            else:
                with self._ssd_tier.convert_log(packed_initial_value):
                    self._resize_values(packed_initial_value)
            self._optimizer_state = state
            context.initial_value = initial_value
            context.struct["has_rowwise_state"] = is_rowwise

    def _resize_values(self, packed_initial_value: np.ndarray) -> None:
        """Gives each value in host memory the state of `packed_initial_value`. The caller holds the table's mutex."""
        struct = self.context.struct
        if struct["values"]["items"]["capacity"]:
            new_array = np.zeros(SEGMENTED_ARRAY.itemsize // 8, np.int64)
            self.context.run_kernel(maintenance.change_initial_value, [packed_initial_value, new_array])
        else:  # there is nothing to copy, and so no kernel to compile
            struct["initial_value"] = packed_initial_value.ctypes.data
            struct["values"]["items"]["item_bytes"] = packed_initial_value.nbytes
        self.context.packed_initial_value = packed_initial_value
        struct["index_version"] += 1
        struct["is_dirty_set_complete"] = 0

    def register_update_rule(self, rule: UpdateRule, initial_values: Sequence[float] = ()) -> None:
        super().register_update_rule(rule, initial_values)
        self.compile_update_rule(rule)

    def compile_update_rule(self, rule: UpdateRule) -> None:
        """Compiles the task with which the update kernel applies `rule`."""
        self.context.struct["update_tasks"][UPDATE_RULES.index(rule)] = get_function_address(build_update_task(rule))

    # Admission and eviction.

    @property
    def key_metadata(self) -> Optional[KeyMetadataTable]:
        return self._key_metadata

    @property
    def bloom_filter(self) -> Optional[HostBloomFilter]:
        return None if self._key_metadata is None else self._key_metadata.bloom_filter

    def enable_policy(self, policy: PolicyConfig) -> None:
        if self._key_metadata is None:
            self._key_metadata = KeyMetadataTable(self.context, policy, self.list_keys())
        else:
            self._key_metadata.enable_counting()
            self._key_metadata.set_policy(policy)

    def evict_keys(self, order: EvictionOrder, max_priority: int, max_key: int = INT64_MAX) -> None:
        assert self._key_metadata is not None
        self._key_metadata.evict_keys(order, max_priority, max_key)

    def evict_and_list_keys(self, order: EvictionOrder, max_priority: int, max_key: int) -> np.ndarray:
        """Like `evict_keys`, but returns the evicted keys that had a row."""
        assert self._key_metadata is not None
        keys = np.empty(self.row_count, np.int64)
        previous_evicted_count = int(self.context.struct["evicted_key_count"])
        self._key_metadata.evict_keys(order, max_priority, max_key, keys)
        return keys[: self.context.struct["evicted_key_count"] - previous_evicted_count]

    # Export and import.

    @contextlib.contextmanager
    def pause_tier_movement(self) -> Iterator[None]:
        struct = self.context.struct
        with self.context.lock_table():
            struct["is_tier_movement_paused"] = 1
            if self.has_ssd_tier:
                struct["index_version"] += 1  # cancels a prefetch that is reading from the SSD tier
        try:
            yield
        finally:
            struct["is_tier_movement_paused"] = 0

    @property
    def metadata_word_count(self) -> int:
        return 0 if self._key_metadata is None else self._key_metadata.saved_word_count

    def _create_block_converter(self) -> BlockConverter:
        return BlockConverter(self.context, self._key_metadata, self._ssd_tier)

    def export_blocks(self) -> Iterator[Tuple[BlockKind, Block]]:
        return self._create_block_converter().export_blocks()

    def export_dirty_blocks(self, min_access_count: int) -> Iterator[Tuple[BlockKind, Block]]:
        assert self._dirty_keys is not None
        return self._create_block_converter().export_keys(self._dirty_keys.iterate_keys(min_access_count))

    def iterate_admitted_keys(self) -> Iterator[np.ndarray]:
        return self._create_block_converter().iterate_admitted_keys()

    @property
    def write_count(self) -> int:
        return int(self.context.struct["write_count"])

    def get_dirty_key_status(self) -> Optional[DirtyKeyStatus]:
        return None if self._dirty_keys is None else self._dirty_keys.get_status()

    def restart_dirty_tracking(self, base: object, write_count: Optional[int]) -> None:
        if self._dirty_keys is None:
            self._dirty_keys = DirtyKeySet(self.context)
        self._dirty_keys.restart(base, write_count)

    def clear(self, expected_key_count: int = 0) -> None:
        with self.context.lock_table():
            if self._ssd_tier is not None:
                self._ssd_tier.clear()
            if self.bloom_filter is not None:
                self.bloom_filter.clear()
            self.context.run_kernel(maintenance.clear_table, [np.array([expected_key_count], np.int64)])

    def prepare_import(self, block: Block, step_count: int) -> List[PreparedBlock]:
        converter = self._create_block_converter()
        fitted_block = converter.fit_block(block, step_count)
        if fitted_block is None:
            return []
        self.check_row_range(fitted_block.values[:, : self.dim])
        return converter.prepare_block(fitted_block)

    def import_blocks(self, prepared_blocks: Iterable[PreparedBlock]) -> None:
        self._create_block_converter().import_blocks(prepared_blocks)

    # Counters, statistics and lifetime.

    def get_counters(self) -> TableCounters:
        struct = self.context.struct
        return TableCounters(
            seed=int(struct["seed"]),
            clock=int(struct["clock"]),
            clock_has_timestamps=bool(struct["clock_has_timestamps"]),
            step_count=int(struct["step_count"]),
            update_count=int(struct["update_count"]),
        )

    def set_counters(self, counters: TableCounters) -> None:
        struct = self.context.struct
        struct["seed"] = counters.seed
        struct["clock"] = counters.clock
        struct["clock_has_timestamps"] = counters.clock_has_timestamps
        struct["step_count"] = counters.step_count
        struct["update_count"] = counters.update_count

    @property
    def row_count(self) -> int:
        return self.context.row_count

    @property
    def _value_byte_count(self) -> int:
        return int(self.context.struct["values"]["end"]) * self.context.packed_initial_value.nbytes

    @property
    def host_byte_count(self) -> int:
        return self._value_byte_count + get_index_bytes(self.context.struct["index"])

    def get_stats(self) -> TableStats:
        struct = self.context.struct
        ssd_tier = self._ssd_tier
        key_metadata = self._key_metadata
        key_counts = {name: int(struct[field]) for name, field in COUNTER_FIELDS.items()}
        requested_count = key_counts.pop("asked")
        missed_count = key_counts.pop("missed")
        lookup_id_count = int(struct["lookup_id_count"])
        host_hit_rate = None
        if ssd_tier is not None and requested_count:
            host_hit_rate = max(1 - ssd_tier.read_count / requested_count, 0)
        return {
            "rows": self.row_count,
            "rows_on_device": 0,
            "device_loads": 0,
            "device_hit_rate": None,
            "device_bytes": 0,
            "directory_bytes": 0,
            "rows_on_ssd": int(struct["ssd_row_count"]),
            "ssd_reads": 0 if ssd_tier is None else ssd_tier.read_count,
            "host_hit_rate": host_hit_rate,
            "ssd_bytes": 0 if ssd_tier is None else ssd_tier.byte_count,
            "waiting_keys": 0 if key_metadata is None else key_metadata.key_count - self.row_count,
            "hit_rate": 1 - missed_count / requested_count if requested_count else None,
            "duplicate_share": 1 - int(struct["lookup_key_count"]) / lookup_id_count if lookup_id_count else None,
            **key_counts,
            "row_bytes": self._value_byte_count,
            "index_bytes": get_index_bytes(struct["index"]),
            "policy_bytes": 0 if key_metadata is None else key_metadata.byte_count,
        }

    def reset(self) -> None:
        self.clear()
        self.set_counters(TableCounters(seed=int(self.context.struct["table_id"])))
        for field in COUNTER_FIELDS.values():
            self.context.struct[field] = 0
        if self._key_metadata is not None:
            self._key_metadata.replay_thresholds([])

    @property
    def is_closed(self) -> bool:
        return bool(self.context.struct["is_closed"])

    def close(self) -> None:
        if is_forked_child():
            return
        self.context.run_kernel(maintenance.close_table, [])
        if self._key_metadata is not None:
            self._key_metadata.free_bloom_filter()
        if self._ssd_tier is not None:
            self._ssd_tier.close()


def find_last_occurrences(keys: np.ndarray) -> Tuple[np.ndarray, np.ndarray]:
    """Returns the unique keys in ascending order, and the index of each one's last occurrence in `keys`."""
    unique_keys, reversed_indices = np.unique(keys[::-1], return_index=True)
    return unique_keys, len(keys) - 1 - reversed_indices
