"""The stages of the host pipeline, which compute batch plans in the dataset and pass them to the step in a queue.

The queue is a cache. A step that finds no plan for exactly its batch, as when the batch is fed, computes one itself.
"""

import abc
import functools
from typing import List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from mx_rec.distributed.group_kernel import Phase, PhaseSpec
from mx_rec.distributed.sharded_table import ShardedTable
from mx_rec.distributed.table_group import GroupMember, TableGroup
from mx_rec.storage.batch_plan import BatchPlan
from mx_rec.storage.device.scheduler import CacheScheduler
from mx_rec.storage.device.table import DeviceCachedTable
from mx_rec.storage.kernel_set import KernelId
from mx_rec.tf.internals.datasets import map_inline
from mx_rec.tf.ops.bridge import OpBinding, OpCall, OpMode
from mx_rec.tf.ops.op_builder import build_op
from mx_rec.tf.pipeline.iterator_rewriter import add_dependencies
from mx_rec.tf.types import Dataset, Operation, Structure, Tensor, tf

DEFAULT_DEPTH = 4
MAX_DEPTH = 1024

Tensors = Tuple[Tensor, ...]
# A batch's index, the batch, and for each lookup its cache key and its plan, or a token for the plan.
_Element = Tuple[Tensor, Structure, Tuple[Tensors, ...], Tensors]


class PrepareInputs(NamedTuple):
    """The tensors from which the pipeline makes a lookup's plan."""

    kernel_inputs: Tensors
    cache_key: Tensors  # the step uses the plan only if its tensors equal these


class PrefetchedLookup(abc.ABC):
    """A lookup whose prepare stage runs in the host pipeline.

    Attributes:
        sharded_table: The table that it reads.
        name: Its name, which is the same on all ranks.
        is_train: Whether it is a training lookup.
        plan_queue: The binding through which its plans reach the step.
    """

    def __init__(self, sharded_table: ShardedTable, name: str, is_train: bool, plan_queue: OpBinding) -> None:
        self.sharded_table = sharded_table
        self.name = name
        self.is_train = is_train
        self.plan_queue = plan_queue

    @abc.abstractmethod
    def build_prepare_inputs(self, batch: Structure) -> PrepareInputs:
        """Builds the ops that compute the lookup's ids.

        Args:
            batch: An element of the dataset, inside a function for `map`.
        """

    @property
    def prefetches_rows(self) -> bool:
        """Whether the pipeline moves rows between tiers. With several ranks the owners do, once they have all keys."""
        return self.is_train and not self.sharded_table.is_distributed

    @property
    def reads_ssd(self) -> bool:
        return self.prefetches_rows and self.sharded_table.storage.has_ssd_tier

    @property
    def loads_device_cache(self) -> bool:
        return self.prefetches_rows and self.sharded_table.storage.has_device_cache

    def start_plan(self, kernel_inputs: Tensors, thread_count: int) -> Tensor:
        """Returns the lookup's plan. With several threads it may be a token, which `_await_plans` resolves."""
        binding = OpBinding(self.sharded_table.key_router, KernelId.PREPARE_BATCH)
        if thread_count == 1:
            return build_op("MxRecPrepare", OpMode.KERNEL, binding, kernel_inputs, [tf.int64]).outputs[0]
        binding.struct.worker_count = thread_count
        return build_op("MxRecStartPlan", OpMode.BACKGROUND, binding, kernel_inputs, [tf.int64]).outputs[0]

    def build_row_prefetch(self, plan: Tensor, depth: int) -> Tensor:
        """Returns `plan` after the ops that load its rows from SSD and queue them for the device."""
        storage = self.sharded_table.storage
        if self.reads_ssd:
            binding = OpBinding(storage, KernelId.PREFETCH_VALUES)
            plan = add_dependencies([build_op("MxRecPrefetchFromSsd", OpMode.KERNEL, binding, [plan], [])], plan)
        if self.prefetches_rows and isinstance(storage, DeviceCachedTable):
            plan = add_dependencies([_build_device_prefetch(storage.scheduler, self.name, plan, depth)], plan)
        return plan


def _build_device_prefetch(scheduler: CacheScheduler, lookup_name: str, plan: Tensor, depth: int) -> Operation:
    def enqueue_batch(call: OpCall) -> None:
        scheduler.enqueue_batch(lookup_name, BatchPlan(call.get_input(0, np.int64)), depth)

    return build_op("MxRecPrefetchToDevice", OpMode.HANDLER, OpBinding(handler=enqueue_batch), [plan], [])


def _build_key_prefetch(lookups: Sequence[PrefetchedLookup], plans: Tensors, batch_id: Tensor, depth: int) -> Operation:
    """Builds the op that sends the keys of a future batch to their owners."""
    # A binding is never freed, so it must not refer to `lookups` or `plans`, which refer to the graph.
    group = TableGroup([GroupMember(lookup.sharded_table, lookup.name, lookup.is_train) for lookup in lookups])
    bind_kernel = functools.partial(group.bind_phase, PhaseSpec(Phase.PREFETCH, depth=depth), [1] * len(plans))
    return build_op("MxRecPrefetchKeys", OpMode.KERNEL, OpBinding(create_kernel=bind_kernel), [batch_id, *plans], [])


def _await_plans(tokens: Tensors, thread_count: int) -> Tensors:
    if thread_count == 1:
        return tokens
    return tuple(build_op("MxRecAwaitPlans", OpMode.AWAIT, OpBinding(), tokens, [tf.int64] * len(tokens)).outputs)


def _add_dependencies_once(ops: List[Operation], structure: Structure) -> Structure:
    """Returns `structure` with dependencies on `ops` for one tensor, which delays the result of a whole function."""
    leaves = tf.nest.flatten(structure)
    index = next(index for index, leaf in enumerate(leaves) if leaf is not None)
    leaves[index] = add_dependencies(ops, leaves[index])
    return tf.nest.pack_sequence_as(structure, leaves)


def build_host_pipeline(
    lookups: Sequence[PrefetchedLookup],
    depth: int,
    thread_count: int,
    dataset: Dataset,
    first_batch_id: Optional[Tensor],
) -> Dataset:
    """Returns a dataset of the same batches, which puts each batch's plans into the plan queues as it yields the batch.

    Args:
        lookups: The lookups to prepare. There must be at least one.
        depth: The maximum number of batches that are prepared ahead of the step.
        thread_count: The maximum number of plans that are computed at once.
        dataset: The batches.
        first_batch_id: The id of the first batch if keys are to be sent to their owners in advance, or None.
    """
    reads_ssd = any(lookup.reads_ssd for lookup in lookups)
    # Whether the plans are needed ahead of the step, to send keys or to move rows.
    uses_plans_early = first_batch_id is not None or reads_ssd or any(lookup.loads_device_cache for lookup in lookups)
    throttle_queue = lookups[-1].plan_queue
    throttle_queue.struct.has_throttle = 1

    def throttle_prefetch(batch_index: Tensor) -> Tensor:
        # The prefetch buffer gets a free entry just as the step starts to gather rows. Filling it at once would take a
        # core from the gather, whereas shortly afterwards the host only waits for the model.
        throttle_op = build_op("MxRecThrottle", OpMode.THROTTLE, throttle_queue, [batch_index - depth], [])
        return add_dependencies([throttle_op], batch_index)

    def start_plans(batch_index: Tensor, batch: Structure) -> _Element:
        all_inputs = [lookup.build_prepare_inputs(batch) for lookup in lookups]
        tokens = [lookup.start_plan(inputs.kernel_inputs, thread_count) for lookup, inputs in zip(lookups, all_inputs)]
        return batch_index, batch, tuple(inputs.cache_key for inputs in all_inputs), tuple(tokens)

    def use_plans(batch_index: Tensor, batch: Structure, cache_keys: Tuple[Tensors, ...], tokens: Tensors) -> _Element:
        plans = _await_plans(tokens, thread_count)
        if first_batch_id is not None:
            key_prefetch = _build_key_prefetch(lookups, plans, first_batch_id + batch_index, depth)
            batch_index = add_dependencies([key_prefetch], batch_index)
        plans = tuple(lookup.build_row_prefetch(plan, depth) for lookup, plan in zip(lookups, plans))
        return batch_index, batch, cache_keys, plans

    def record_request(batch_index: Tensor) -> Tensor:
        return add_dependencies(
            [build_op("MxRecRecordRequest", OpMode.REQUEST, lookups[0].plan_queue, [], [])], batch_index
        )

    def enqueue_plans(_: Tensor, element: _Element) -> Structure:
        batch_index, batch, cache_keys, plans = element
        if not uses_plans_early:
            plans = _await_plans(plans, thread_count)
        put_ops = [
            build_op("MxRecPut", OpMode.PUT, lookup.plan_queue, [*cache_key, plan, batch_index], [])
            for lookup, cache_key, plan in zip(lookups, cache_keys, plans)
        ]
        return _add_dependencies_once(put_ops, batch)

    batch_indices = tf.data.Dataset.range(tf.int64.max)
    throttled_indices = map_inline(batch_indices, throttle_prefetch) if depth > 1 else batch_indices
    elements = map_inline(tf.data.Dataset.zip((throttled_indices, dataset)), start_plans)
    remaining_depth = depth
    if uses_plans_early:
        if depth > 1 and (thread_count > 1 or reads_ssd):  # later plans start while this stage waits
            elements = elements.prefetch(depth // 2)
            remaining_depth -= depth // 2
        elements = map_inline(elements, use_plans)
    elements = elements.prefetch(remaining_depth)
    return map_inline(tf.data.Dataset.zip((map_inline(batch_indices, record_request), elements)), enqueue_plans)
