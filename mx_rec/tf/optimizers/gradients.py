"""Converts the (gradient, variable) pairs of an optimizer into one gradient per table, and builds the training op."""

from typing import Dict, Iterable, List, Optional, cast

from mx_rec.common.validation import make_argument_error
from mx_rec.distributed.launcher import get_rank_size
from mx_rec.tf.ops.ancestry import iterate_ancestors
from mx_rec.tf.ops.graph_state import GraphTable, get_graph_state
from mx_rec.tf.ops.graph_tables import ensure_placed
from mx_rec.tf.ops.table_variable import TableVariable
from mx_rec.tf.table import Table
from mx_rec.tf.types import Gradient, GradientPair, IndexedSlices, Operation, Tensor, Variable, tf


def find_graph_table(target: object) -> Optional[GraphTable]:
    """Returns the table whose variable, or whose entry in either by-address collection, is `target`."""
    if isinstance(target, TableVariable):
        return cast(Table, target.table).get_graph_table()
    if not isinstance(target, tf.Tensor):
        return None
    for table in get_graph_state(target.graph).tables.values():
        if table.addresses is not None and (target is table.addresses.keys or target is table.addresses.rows):
            return table
    return None


def _iterate_data_ancestors(tensor: Tensor) -> Iterable[Operation]:
    """Returns the op of `tensor` and those that it depends on through data edges."""
    return iterate_ancestors([tensor.op], lambda op: [op_input.op for op_input in op.inputs])


def is_table_gradient(gradient: Gradient) -> bool:
    """Returns whether `gradient` has one entry per key of a table, so that it differs in length between ranks."""
    is_slices = isinstance(gradient, tf.IndexedSlices)
    tensor = gradient.indices if is_slices else gradient
    if not isinstance(tensor, tf.Tensor) or tf.executing_eagerly():
        return False
    tables = get_graph_state(tensor.graph).tables.values()
    ancestors = _iterate_data_ancestors(tensor)
    if is_slices:
        return any(op in table.plans_by_keys_op for op in ancestors for table in tables)
    return any(table.addresses.is_gradient_op(op) for op in ancestors for table in tables if table.addresses)


def _concatenate_gradients(gradients: List[IndexedSlices]) -> IndexedSlices:
    if len(gradients) == 1:
        return gradients[0]
    keys = [tf.cast(gradient.indices, tf.int64) for gradient in gradients]
    return tf.IndexedSlices(tf.concat([gradient.values for gradient in gradients], 0), tf.concat(keys, 0))


def mask_gradient(condition: Tensor, gradient: IndexedSlices) -> IndexedSlices:
    """Returns `gradient` if `condition` is true, and otherwise one without keys, whose update changes no row."""
    key_count = tf.size(gradient.indices) * tf.cast(condition, tf.int32)
    return tf.IndexedSlices(gradient.values[:key_count], gradient.indices[:key_count])


def _apply_update_conditions(table: GraphTable, gradient: IndexedSlices) -> IndexedSlices:
    """Masks `gradient` by the finiteness checks of the loss-scaling wrappers whose gradients it is derived from."""
    if not table.update_conditions:
        return gradient
    ancestors = _iterate_data_ancestors(gradient.indices)
    conditions = [table.update_conditions[op] for op in ancestors if op in table.update_conditions]
    return mask_gradient(tf.reduce_all(conditions), gradient) if conditions else gradient


def upcast_gradient(table: GraphTable, gradient: IndexedSlices) -> IndexedSlices:
    """Returns `gradient` in float32. For an unmodified 16-bit gradient, those are the sums from before the rounding."""
    values = gradient.values
    if values.op in table.float32_gradients:
        values.graph.prevent_feeding(values)
        return tf.IndexedSlices(table.float32_gradients[values.op], gradient.indices)
    return gradient if values.dtype == tf.float32 else tf.IndexedSlices(tf.cast(values, tf.float32), gradient.indices)


def group_gradients_by_table(grads_and_vars: Iterable[GradientPair]) -> Dict[GraphTable, IndexedSlices]:
    """Returns one float32 gradient for each table that has any.

    Raises:
        ValueError: If a variable is not a table's, a gradient has the wrong type, or all gradients are None.
    """
    gradients: Dict[GraphTable, List[IndexedSlices]] = {}
    for gradient, target in grads_and_vars:
        table = find_graph_table(target)
        if table is None:
            allowed = "a table's variable or addresses (dense variables need a built-in optimizer)"
            raise make_argument_error("each variable", target, allowed)
        if gradient is None:
            continue
        if table.addresses is not None and target is not table.variable and isinstance(gradient, tf.Tensor):
            gradient = table.addresses.attach_keys(gradient)
        if not isinstance(gradient, tf.IndexedSlices) or gradient.values.dtype not in (tf.float32, table.dtype):
            allowed = f"a {table.dtype.name} tf.IndexedSlices whose indices are keys"
            raise make_argument_error(f"the gradient of table {table.name!r}", gradient, allowed)
        gradient = upcast_gradient(ensure_placed(table), gradient)
        gradients.setdefault(table, []).append(_apply_update_conditions(table, gradient))
    if not gradients:
        raise ValueError("grads_and_vars has no gradient for any table; does the loss depend on a training lookup?")
    return {table: _concatenate_gradients(table_gradients) for table, table_gradients in gradients.items()}


def get_gradient_scale(table: GraphTable, average: bool) -> float:
    """Returns the factor for the sum of the ranks' gradients."""
    return 1 / get_rank_size() if average or table.table.averages_gradients else 1.0


def build_train_op(updates: List[Operation], global_step: Optional[Variable], name: str) -> Operation:
    """Returns an op that runs `updates` and then increments `global_step`, as a built-in optimizer's does."""
    with tf.control_dependencies(updates):
        if global_step is not None:
            updates = [tf.assign_add(global_step, 1)]
    train_op = tf.group(*updates, name=name)
    if not tf.executing_eagerly():
        tf.add_to_collection(tf.GraphKeys.TRAIN_OP, train_op)
    return train_op
