"""The fetch and the update for rows in a device cache: host ops locate the rows, and `device_compute` does the rest.

Handlers are never freed, so they must hold no tensor, and therefore no `DeviceVariable` or `GraphTable`.
"""

from typing import List, Optional, Sequence, Tuple

import numpy as np

from mx_rec.distributed.group_kernel import get_missing_row_marker
from mx_rec.numerics.update_rules import UpdateRule
from mx_rec.storage.batch_plan import AccessMode, BatchPlan
from mx_rec.storage.device.cache import NO_ENTRY
from mx_rec.storage.device.scheduler import CacheScheduler, RunContext, ValueLocations
from mx_rec.storage.errors import KernelError, Status
from mx_rec.storage.kernel_set import KernelId
from mx_rec.tf.internals.graphs import device_scope, host_scope, is_in_control_flow
from mx_rec.tf.ops import device_compute
from mx_rec.tf.ops.bridge import Handler, OpBinding, OpCall, OpMode
from mx_rec.tf.ops.device_sessions import get_run_context
from mx_rec.tf.ops.device_variable import DeviceVariable
from mx_rec.tf.ops.exchange_ops import (
    build_gradient_exchange,
    build_key_exchange,
    build_lookup_exchange,
    build_row_return,
)
from mx_rec.tf.ops.graph_state import GraphTable
from mx_rec.tf.ops.op_builder import build_kernel_op, build_op
from mx_rec.tf.ops.placement import FetchOps, FetchSpec, Placement, UpdateSpec
from mx_rec.tf.ops.pooling import Bags, pool_rows
from mx_rec.tf.ops.tracing import attach_gradient
from mx_rec.tf.types import DType, Operation, Tensor, tf

_LOCATION_TYPES = (tf.int32, tf.int32, tf.float32)  # of the fields of ValueLocations


def _get_variable(table: GraphTable) -> DeviceVariable:
    assert table.device_variable is not None
    return table.device_variable


def _build_session_id(variable: DeviceVariable) -> Tensor:
    with host_scope():
        return tf.raw_ops.ReadVariableOp(resource=variable.session_id_handle, dtype=tf.int64)


def _read_run_context(call: OpCall, scheduler: CacheScheduler) -> RunContext:
    """Returns the context of a call whose input 0 is `_build_session_id`."""
    return get_run_context(int(call.get_input(0, np.int64)[0]), scheduler)


def _build_key_indices(variable: DeviceVariable, plan: Tensor) -> Tensor:
    return build_kernel_op("MxRecKeyIndices", variable.storage, KernelId.KEY_INDICES, [plan], tf.int32)


def _output_row_locations(call: OpCall, locations: ValueLocations) -> None:
    """Outputs `locations` after one more spilled key at index 0, whose row is the default row in input 2."""
    first_elements = (NO_ENTRY, 0, call.get_input(2, np.float32))
    arrays = (locations.first_rows, locations.spilled_indices + 1, locations.spilled_values)
    for index, (first_element, array) in enumerate(zip(first_elements, arrays)):
        output = call.allocate_output(index, array.dtype, (1 + len(array), *array.shape[1:]))
        output[0] = first_element
        output[1:] = array


def _build_gather(
    variable: DeviceVariable, lookup_name: str, plan: Tensor, access_mode: AccessMode, default_row: Tensor
) -> Tensor:
    """Returns `default_row` followed by one row per key of `plan`, on the device."""
    scheduler = variable.scheduler

    def try_locate_prefetched_rows(call: OpCall) -> bool:
        run = _read_run_context(call, scheduler)
        batch_plan = BatchPlan(call.get_input(1, np.int64))
        locations = scheduler.locate_prefetched_rows(run, lookup_name, batch_plan, may_wait=False)
        if locations is None:
            return False
        _output_row_locations(call, locations)
        return True

    def locate_rows(call: OpCall) -> None:
        run = _read_run_context(call, scheduler)
        batch_plan = BatchPlan(call.get_input(1, np.int64))
        locations = scheduler.locate_rows(run, lookup_name, batch_plan, access_mode, call.get_input(2, np.float32))
        _output_row_locations(call, locations)

    inputs = [_build_session_id(variable), plan, default_row]
    location_tensors = variable.build_cache_op(
        "MxRecLocateRows", locate_rows, inputs, _LOCATION_TYPES, try_fast_path=try_locate_prefetched_rows
    )
    with device_scope(variable.device):
        return device_compute.gather_rows(variable.handle, *location_tensors)


def _build_host_read(variable: DeviceVariable, plan: Tensor, access_mode: AccessMode, default_row: Tensor) -> Tensor:
    """Returns one row per id through host memory, for ops that may run outside any step or off the device."""
    storage = variable.storage

    def read_rows(call: OpCall) -> None:
        batch_plan = BatchPlan(call.get_input(0, np.int64))
        rows = call.allocate_output(0, np.float32, (*batch_plan.shape, storage.dim))
        storage.gather_rows(batch_plan, access_mode, rows, call.get_input(1, np.float32))

    return variable.build_cache_op("MxRecRead", read_rows, [plan, default_row], [tf.float32])[0]


def _build_exchange_from_devices(table: GraphTable, fetch: FetchSpec) -> Tuple[Tensor, Tensor]:
    """Returns one row per key, which the owners gather on their devices, and the receive plan."""
    variable = _get_variable(table)
    receive_plan, offsets = fetch.count_outputs or build_key_exchange(table, fetch)
    marker = get_missing_row_marker(table.storage, fetch.default_row is not None)
    with host_scope():
        marker_row = tf.bitcast(marker.view(np.int32), tf.float32)  # a float constant need not keep a NaN's bits
    rows = _build_gather(variable, fetch.name, receive_plan, AccessMode.TRAIN, marker_row)
    with device_scope(variable.device):
        requested_rows = device_compute.expand_rows(rows, _build_key_indices(variable, receive_plan))
    return build_row_return(table, fetch, requested_rows, offsets), receive_plan


def _attach_fetch_gradient(table: GraphTable, rows: Tensor) -> Operation:
    return attach_gradient("MxRecFetch", rows, [table.gradient_sink]).op


def _build_sums(variable: DeviceVariable, plan: Tensor, per_key_tensor: Tensor, gradients: Tensor, dim: int) -> Tensor:
    """Returns one gradient per key of `plan`. `per_key_tensor` is any host tensor with one element per key."""
    with host_scope():
        key_count = tf.size(per_key_tensor)
    with device_scope(variable.device):
        return device_compute.sum_by_key(gradients, _build_key_indices(variable, plan), key_count, dim)


def _build_value_locations(variable: DeviceVariable, plan: Tensor, hyperparameters: Tensor) -> List[Tensor]:
    """Returns the fields of `ValueLocations` for an update of the keys of `plan`, and their rounding seeds."""
    storage = variable.storage
    scheduler = variable.scheduler
    needs_seeds = storage.layout.row_format is not None

    def locate_values(call: OpCall) -> None:
        if not np.isfinite(call.get_input(2, np.float32)).all():
            raise KernelError(storage.name, Status.NOT_FINITE, 0, 0)
        run = _read_run_context(call, scheduler)
        batch_plan = BatchPlan(call.get_input(1, np.int64))
        first_rows, spilled_indices, spilled_values = scheduler.locate_values(run, batch_plan)
        spilled_values = spilled_values.reshape(spilled_indices.size, storage.vector_count, storage.dim)
        seeds = storage.compute_rounding_seeds(batch_plan.keys) if needs_seeds else np.empty(0, np.int64)
        call.set_outputs(first_rows, spilled_indices, spilled_values, seeds)

    return variable.build_cache_op(
        "MxRecLocateSlots",
        locate_values,
        [_build_session_id(variable), plan, hyperparameters],
        [*_LOCATION_TYPES, tf.int64],
        after_finish=scheduler.prefetch_next_batches,
    )


def _build_spill_write(
    variable: DeviceVariable, plan: Tensor, spilled_indices: Tensor, spilled_values: Tensor, is_finite: Tensor
) -> List[Tensor]:
    """Builds an op that stores the spilled keys' new values on the host, and counts an update that was not finite."""
    storage = variable.storage
    scheduler = variable.scheduler

    def finish_without_spills(call: OpCall) -> bool:
        if not call.get_input(3, np.bool_)[0]:
            storage.record_skipped_update()
        return not call.get_input(1, np.int32).size

    def write_spilled_values(call: OpCall) -> None:
        keys = BatchPlan(call.get_input(0, np.int64)).keys[call.get_input(1, np.int32)]
        scheduler.write_spilled_values(keys, call.get_input(2, np.float32))

    inputs = [plan, spilled_indices, spilled_values, is_finite]
    return variable.build_cache_op(
        "MxRecWriteSpilled", write_spilled_values, inputs, try_fast_path=finish_without_spills
    )


def _build_update(update: UpdateSpec, rule: UpdateRule, gradients: Tensor, plan: Tensor) -> Operation:
    """Builds one table's update. With several ranks `plan` is a receive plan, and `gradients` has one per id of it."""
    table = update.table
    variable = _get_variable(table)
    layout = table.storage.layout

    # A mutex serializes the updates. The first one can locate its values while the model runs, since it cannot depend
    # on a later one. Locating creates absent keys, so keys that no lookup has created wait for their gradient.
    keys = update.gradient.indices
    can_locate_early = not table.is_updated and keys.op in table.fetched_keys_ops
    with tf.control_dependencies([keys if can_locate_early else gradients, plan]), host_scope():
        lock = tf.raw_ops.MutexLock(mutex=variable.update_mutex)
    with tf.control_dependencies([lock]):
        locations = _build_value_locations(variable, plan, update.hyperparameters)
    first_rows, spilled_indices, spilled_values, noise_seeds = locations
    if table.is_distributed:
        gradient_dim = table.dim if rule.is_rowwise else table.storage.dim
        gradients = _build_sums(variable, plan, first_rows, gradients, gradient_dim)
    with device_scope(variable.device):
        write_op, new_spilled_values, is_finite = device_compute.apply_update_rule(
            variable.handle,
            first_rows,
            spilled_indices,
            spilled_values,
            gradients,
            rule,
            update.hyperparameters,
            layout.columns,
            layout.row_format,
            noise_seeds,
        )
    with tf.control_dependencies([write_op]):
        spill_write = _build_spill_write(variable, plan, spilled_indices, new_spilled_values, is_finite)
    with tf.control_dependencies(spill_write), host_scope():
        return tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)


class DevicePlacement(Placement):
    """Rows are cached in a `DeviceVariable`, where built-in ops gather, pool and update them."""

    def get_plan_inputs(self, ids: Tensor, bags: Optional[Bags]) -> List[Tensor]:
        return [ids]

    def build_fetch(self, table: GraphTable, fetch: FetchSpec) -> FetchOps:
        variable = _get_variable(table)
        plan = fetch.counted_plan
        is_conditional = is_in_control_flow(plan.op)
        default_row = tf.zeros([table.dim]) if fetch.default_row is None else fetch.default_row
        binding = OpBinding(table.key_router, KernelId.KEY_INDICES)
        # The second input makes the kernel add the ids to the table's lookup statistics.
        key_indices = build_op("MxRecKeyIndices", OpMode.KERNEL, binding, [fetch.plan, 0], [tf.int32]).outputs[0]
        if is_conditional and not table.is_distributed:
            with tf.control_dependencies([key_indices]):
                rows = _build_host_read(variable, plan, fetch.access_mode, default_row)
                return FetchOps(_attach_fetch_gradient(table, rows), binding, None)

        receive_plan = None
        if not table.is_distributed:
            rows = _build_gather(variable, fetch.name, plan, fetch.access_mode, default_row)
        elif fetch.is_train and not is_conditional:
            rows, receive_plan = _build_exchange_from_devices(table, fetch)
        else:  # the rows pass through host memory anyway, and a rank whose data has ended serves them from there
            rows, receive_plan = build_lookup_exchange(table, fetch)
        with device_scope(variable.device):
            if table.is_distributed:
                rows = tf.concat([default_row[None], rows], 0)
            fetch_op = _attach_fetch_gradient(table, device_compute.expand_rows(rows, key_indices))
        return FetchOps(fetch_op, binding, receive_plan)

    def build_pooling(self, table: GraphTable, fetched: Tensor, ids: Tensor, bags: Bags, plan: Tensor) -> Tensor:
        with device_scope(_get_variable(table).device):
            return pool_rows(fetched, ids, bags, table.dim)

    def build_gradient_sums(
        self, table: GraphTable, plan: Tensor, keys: Tensor, gradients: Tensor, bags: Optional[Bags]
    ) -> Tensor:
        return _build_sums(_get_variable(table), plan, keys, gradients, table.dim)

    def build_updates(self, updates: Sequence[UpdateSpec], rule: UpdateRule) -> List[Operation]:
        if not updates[0].table.is_distributed:
            return [_build_update(update, rule, update.gradient.values, update.plan) for update in updates]
        received = build_gradient_exchange(updates, needs_whole_rows=rule.is_rowwise)
        return [_build_update(update, rule, gradients, plan) for update, (gradients, plan) in zip(updates, received)]

    def build_storage_op(
        self, table: GraphTable, op_type: str, handler: Handler, inputs: Sequence[Tensor], output_types: Sequence[DType]
    ) -> List[Tensor]:
        return _get_variable(table).build_cache_op(op_type, handler, inputs, output_types)
