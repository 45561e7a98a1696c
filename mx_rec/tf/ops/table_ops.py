"""Builds the prepare, fetch and update stages of a lookup, and the gradient that connects them."""

import contextlib
import weakref
from typing import Dict, List, Optional, Sequence, Union

from mx_rec.distributed.sharded_table import ShardedTable
from mx_rec.numerics.update_rules import UpdateRule
from mx_rec.storage.kernel_set import KernelId, build_prepare_options
from mx_rec.tf.internals.eager import record_operation, watch_variable
from mx_rec.tf.internals.graphs import add_control_input, host_scope, is_eager_program, is_in_control_flow, is_traced
from mx_rec.tf.ops.bridge import OpBinding, OpMode
from mx_rec.tf.ops.device_placement import DevicePlacement
from mx_rec.tf.ops.gradient_order import order_lookups, wait_for_fetch
from mx_rec.tf.ops.graph_state import GraphTable, Lookup, get_graph_state
from mx_rec.tf.ops.graph_tables import make_training_check
from mx_rec.tf.ops.host_placement import HostPlacement
from mx_rec.tf.ops.op_builder import build_op
from mx_rec.tf.ops.placement import FetchSpec, Placement, UpdateSpec
from mx_rec.tf.ops.policy_ops import AccessData, build_count, build_key_limit, make_late_timestamps_check
from mx_rec.tf.ops.pooling import Bags
from mx_rec.tf.ops.run_order import delay_training_lookup, delay_update
from mx_rec.tf.ops.tracing import record_as_single_op
from mx_rec.tf.types import IndexedSlices, Operation, Tensor, TensorLike, tf

_HOST_PLACEMENT = HostPlacement()
_DEVICE_PLACEMENT = DevicePlacement()

_plan_queues: "weakref.WeakKeyDictionary[ShardedTable, OpBinding]" = weakref.WeakKeyDictionary()


def get_placement(table: GraphTable) -> Placement:
    return _HOST_PLACEMENT if table.device_variable is None else _DEVICE_PLACEMENT


def get_plan_inputs(table: GraphTable, ids: Tensor, bags: Optional[Bags]) -> List[Tensor]:
    """Returns the tensors from which the plan of a lookup of `table` is made."""
    return get_placement(table).get_plan_inputs(ids, bags)


def needs_sorted_plan(table: GraphTable, is_train: bool) -> bool:
    """Returns False for a lookup that only gathers. An eager program's prefetched plans must serve either mode."""
    return is_train or table.device_variable is not None or is_eager_program()


def build_prepare_inputs(sharded_table: ShardedTable, inputs: Sequence[Tensor], is_sorted: bool = True) -> List[Tensor]:
    """Returns the inputs of the prepare kernel, for the result of `get_plan_inputs`."""
    options = tf.constant(build_prepare_options(sharded_table.is_distributed, is_sorted))
    return [inputs[0], options, *inputs[1:]]


def build_plan(
    sharded_table: ShardedTable,
    inputs: Sequence[Tensor],
    is_sorted: bool = True,
    plan_queue: Optional[OpBinding] = None,
) -> Tensor:
    """Builds the prepare op for the result of `get_plan_inputs`. It first searches `plan_queue`, if there is one."""
    binding = OpBinding(sharded_table.key_router, KernelId.PREPARE_BATCH)
    if plan_queue is not None:
        binding.take_plans_from(plan_queue)
    prepare_inputs = build_prepare_inputs(sharded_table, inputs, is_sorted)
    return build_op("MxRecPrepare", OpMode.KERNEL, binding, prepare_inputs, [tf.int64]).outputs[0]


def get_plan_queue(sharded_table: ShardedTable) -> OpBinding:
    """Returns the queue in which an eager program's `prefetch` leaves the table's plans."""
    if sharded_table not in _plan_queues:
        _plan_queues[sharded_table] = OpBinding()
    return _plan_queues[sharded_table]


def _build_result(table: GraphTable, fetched: Tensor, ids: Tensor, bags: Optional[Bags], plan: Tensor) -> Tensor:
    if bags is not None:
        fetched = tf.identity(get_placement(table).build_pooling(table, fetched, ids, bags, plan))
    result = tf.cast(fetched, table.dtype)
    result.set_shape((ids.shape if bags is None else bags.static_shape).concatenate([table.dim]))
    return result


def _has_time_to_live(table: GraphTable) -> bool:
    key_metadata = table.storage.key_metadata
    return key_metadata is not None and bool(key_metadata.policy.time_to_live)


def _build_lookup_ops(
    table: GraphTable,
    ids: Tensor,
    bags: Optional[Bags],
    is_train: bool,
    is_grad: bool,
    default_row: Optional[Tensor],
    access_data: Optional[AccessData],
) -> Tensor:
    graph_state = get_graph_state()
    has_gradient = is_train and is_grad
    name = graph_state.make_unique_name(
        f"the {'training' if is_train else 'evaluation'} lookup of table {table.name!r}"
    )

    plan_queue = get_plan_queue(table.sharded_table) if is_eager_program() else None
    with host_scope():
        plan_inputs = get_plan_inputs(table, ids, bags)
        prepared_plan = build_plan(table.sharded_table, plan_inputs, needs_sorted_plan(table, is_train), plan_queue)
    gate = delay_training_lookup(table, name, access_data is not None) if is_train else contextlib.nullcontext()
    with gate, host_scope():
        plan = tf.identity(prepared_plan, name="plan")
    if has_gradient and is_in_control_flow(plan.op):
        raise ValueError(
            f"{name} is inside tf.cond, tf.while_loop or a function, where it cannot be trained; "
            "look the rows up outside and pass them in, or pass is_train=False or is_grad=False"
        )

    count_ops = None
    count_outputs: List[Tensor] = []
    if access_data is not None:
        count_ops, count_outputs = build_count(table, name, plan, access_data)
    fetch = get_placement(table).build_fetch(table, FetchSpec(name, plan, count_outputs, is_train, default_row, bags))
    fetch_binding = fetch.binding
    if table.device_variable is not None and has_gradient:
        # Built-in ops cannot notify the pipeline of a fetch, so the first host op after them does: the gradient's keys.
        fetch_binding = OpBinding(table.key_router, KernelId.UNIQUE_KEYS)
    if plan_queue is not None:
        fetch_binding.report_fetches_to(plan_queue)
    result = _build_result(table, fetch.op.outputs[0], ids, bags, plan)

    graph_state.lookups[fetch.op] = Lookup(
        name, table, ids, plan, fetch_binding, is_train, is_grad, default_row, count_ops, bags, result
    )
    graph_state.receive_plans[plan.op] = fetch.receive_plan
    if is_train and table.addresses is not None:
        table.addresses.add_to_collections()
    fetch.binding.checks += table.checks
    if has_gradient:
        fetch.binding.checks.append(make_training_check(fetch.op))
    if access_data is not None and access_data.timestamps is None and _has_time_to_live(table):
        fetch.binding.checks.append(make_late_timestamps_check(ids))
    return result


def build_lookup(
    table: GraphTable,
    ids: Tensor,
    bags: Optional[Bags],
    is_train: bool,
    is_grad: bool,
    default_row: Optional[Tensor] = None,
    access_data: Optional[AccessData] = None,
) -> Tensor:
    """Builds a lookup, and returns one row per id or per bag.

    Args:
        table: The result of `ensure_placed`.
        ids: The int64 ids; a vector if there are `bags`.
        bags: Set if the rows are pooled.
        is_train: Whether absent keys are created.
        is_grad: Whether a training lookup has a gradient.
        default_row: For keys without a row; None for zeros.
        access_data: Set for a training lookup of a table with a policy.
    """
    differentiable_inputs = [] if bags is None or bags.weights is None else [bags.weights]
    if is_train and is_grad and is_eager_program():
        watch_variable(table.variable)
        record_operation(
            table.gradient_sink, [table.variable.handle], lambda gradient: [_merge_lookup_gradients(table, gradient)]
        )
        differentiable_inputs.append(table.gradient_sink)
    return record_as_single_op(
        lambda: _build_lookup_ops(table, ids, bags, is_train, is_grad, default_row, access_data), differentiable_inputs
    )


def _sum_by_key(table: GraphTable, plan: Tensor, gradients: Tensor, lookup: Optional[Lookup] = None) -> IndexedSlices:
    if lookup is not None and table.device_variable is not None:
        binding = lookup.fetch_binding
    else:
        binding = OpBinding(table.key_router, KernelId.UNIQUE_KEYS)
    keys = build_op("MxRecKeys", OpMode.KERNEL, binding, [plan], [tf.int64]).outputs[0]
    bags = None if lookup is None else lookup.bags
    sums = get_placement(table).build_gradient_sums(table, plan, keys, gradients, bags)
    sums.set_shape([None, table.dim])
    keys.set_shape([None])
    table.plans_by_keys_op[keys.op] = plan
    return tf.IndexedSlices(sums, keys)


def deduplicate_gradient(table: GraphTable, gradient: IndexedSlices) -> IndexedSlices:
    """Returns `gradient`, whose indices are keys of `table`, with one entry per key."""
    if gradient.indices.op in table.plans_by_keys_op:
        return gradient
    plan = build_plan(table.sharded_table, [tf.cast(gradient.indices, tf.int64)])
    return _sum_by_key(table, plan, gradient.values)


def _merge_lookup_gradients(table: GraphTable, gradient: IndexedSlices) -> Union[IndexedSlices, Tensor]:
    """Returns the table's gradient, from the concatenated gradients of its lookups.

    Under dynamic expansion it returns only the values, which are the gradient of the local rows.
    """
    fetch_ops = [] if is_traced(table.gradient_sink.graph) else table.backward_fetches
    table.backward_fetches = []
    if fetch_ops:
        order_lookups(table, fetch_ops)
    gradient = deduplicate_gradient(table, gradient)
    table.fetched_keys_ops.add(gradient.indices.op)
    for fetch_op in fetch_ops:
        add_control_input(gradient.values.op, fetch_op)
    if table.dtype != tf.float32:
        rounded_values = tf.cast(gradient.values, table.dtype)
        table.float32_gradients[rounded_values.op] = gradient.values
        gradient = tf.IndexedSlices(rounded_values, gradient.indices)
    if table.addresses is None:
        return gradient
    return table.addresses.detach_keys(gradient, table.plans_by_keys_op[gradient.indices.op])


@tf.RegisterGradient("MxRecFetch")
def _build_fetch_gradient(op: Operation, gradient: Tensor, *_: object) -> List[Optional[IndexedSlices]]:
    """Returns a gradient only for the last input, the table's gradient sink."""
    lookup = get_graph_state(op.graph).lookups[op]
    lookup.table.backward_fetches.append(op)
    input_gradients: List[Optional[IndexedSlices]] = [None] * len(op.inputs)
    if lookup.is_train and lookup.is_grad:
        with wait_for_fetch(op):
            input_gradients[-1] = _sum_by_key(lookup.table, lookup.plan, tf.convert_to_tensor(gradient), lookup)
    return input_gradients


@tf.RegisterGradient("MxRecTable")
def _build_sink_gradient(op: Operation, gradient: IndexedSlices) -> Union[IndexedSlices, Tensor]:
    tables = get_graph_state(op.graph).tables.values()
    return _merge_lookup_gradients(next(table for table in tables if table.gradient_sink.op is op), gradient)


@tf.RegisterGradient("MxRecLocalRows")
def _build_local_rows_gradient(op: Operation, gradient: Tensor) -> IndexedSlices:
    tables = get_graph_state(op.graph).tables.values()
    addresses = next(table.addresses for table in tables if table.addresses and table.addresses.rows.op is op)
    return addresses.attach_keys(gradient)


def create_update_spec(table: GraphTable, gradient: IndexedSlices, hyperparameters: TensorLike) -> UpdateSpec:
    """Returns the inputs of an update by `gradient`, which has float32 values and keys as its indices."""
    gradient = deduplicate_gradient(table, gradient)
    gradient.graph.prevent_feeding(gradient.indices)  # the update takes its keys from the plan
    return UpdateSpec(table, table.plans_by_keys_op[gradient.indices.op], gradient, hyperparameters)


def complete_update(table: GraphTable, update_op: Operation) -> Operation:
    """Records that `update_op` updates `table`. Returns it, or the op that enforces the key limit after it."""
    table.is_updated = True
    get_graph_state().updates.setdefault(update_op, set()).add(table.table.unique_name)
    key_metadata = table.storage.key_metadata
    if key_metadata is not None and key_metadata.policy.max_keys:
        return build_key_limit(table, update_op)
    return update_op


def build_updates(
    gradients: Dict[GraphTable, IndexedSlices], rule: UpdateRule, hyperparameters: Dict[GraphTable, Tensor]
) -> List[Operation]:
    """Builds the updates of one optimizer step, and returns one op per table.

    Args:
        gradients: By table: float32 values, with keys as their indices.
        rule: The optimizer's arithmetic.
        hyperparameters: By table: the gradient scale, followed by the rule's hyperparameters.
    """
    updates = [create_update_spec(table, gradient, hyperparameters[table]) for table, gradient in gradients.items()]
    with delay_update():
        update_ops = get_placement(updates[0].table).build_updates(updates, rule)
    return [complete_update(table, update_op) for table, update_op in zip(gradients, update_ops)]
