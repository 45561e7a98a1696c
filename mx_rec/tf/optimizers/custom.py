"""Runs an optimizer that is written for dense variables on a working copy of each table's rows and state."""

import contextlib
import re
from contextvars import ContextVar
from typing import Callable, Dict, Iterable, Iterator, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from mx_rec.common.limits import MAX_VECTOR_COUNT
from mx_rec.common.validation import check_number, make_argument_error
from mx_rec.numerics.update_rules import ROWWISE_STATE_NAMES, OptimizerState
from mx_rec.tf.internals import optimizers as optimizer_internals
from mx_rec.tf.internals.graphs import get_constant_value, is_eager_program, require_graph_mode
from mx_rec.tf.ops.graph_state import GraphTable
from mx_rec.tf.ops.table_variable import TableVariable
from mx_rec.tf.ops.working_copy import WorkingCopy, build_working_copy, build_write_back
from mx_rec.tf.optimizers.gradients import (
    build_train_op,
    find_graph_table,
    get_gradient_scale,
    group_gradients_by_table,
)
from mx_rec.tf.types import GradientPair, IndexedSlices, Operation, Optimizer, Tensor, Variable, tf

_row_indices: "ContextVar[Dict[str, Tensor]]" = ContextVar("row_indices")  # by table name, while an update is built


def get_unique_keys(table_name: str, max_lookup_vec_size: Optional[int] = None, is_expansion: bool = False) -> Tensor:
    """Returns the row index of each of the step's keys in the variable that a custom optimizer updates.

    Args:
        table_name: The name of the table that is being updated.
        max_lookup_vec_size: Accepted for Ascend mx_rec's scripts; it has no effect.
        is_expansion: Accepted for Ascend mx_rec's scripts; it has no effect.

    Raises:
        RuntimeError: If it is called outside the optimizer's update methods.
    """
    row_indices = _row_indices.get({})
    if table_name not in row_indices:
        raise RuntimeError(f"the keys of table {table_name!r} are available only inside an optimizer that updates it")
    return row_indices[table_name]


def get_restore_vector_second(table_name: str, max_lookup_vec_size: Optional[int] = None) -> Tensor:
    """Returns the index into `get_unique_keys` for each gradient, which is the identity: keys are already unique.

    Args:
        table_name: The name of the table that is being updated.
        max_lookup_vec_size: Accepted for Ascend mx_rec's scripts; it has no effect.
    """
    return get_unique_keys(table_name)


@contextlib.contextmanager
def _publish_row_indices(row_indices: Dict[str, Tensor]) -> Iterator[None]:
    token = _row_indices.set(row_indices)
    try:
        yield
    finally:
        _row_indices.reset(token)


def _read_initial_value(slot_name: str, slot: Variable, dim: int) -> float:
    values = get_constant_value(slot.initial_value)
    if values is None or np.shape(values) != (1, dim) or np.ptp(values):
        raise ValueError(
            f"the optimizer's slot {slot_name!r} must have the variable's shape and start at one constant, or "
            "get_slot_init_values() must give that constant"
        )
    return float(values[0, 0])


def _get_state_name(slot_name: str) -> str:
    """Returns the name under which tables and checkpoints store a slot."""
    state_name = re.sub(r"\W", "_", slot_name)[:100]
    # Row-wise state is recognized by its name, and has one value per row.
    return f"{state_name}_" if slot_name in ROWWISE_STATE_NAMES else state_name


def _discover_state(optimizer: Optimizer, table: GraphTable, use_resource: bool) -> Tuple[List[str], OptimizerState]:
    """Returns the names of the optimizer's slots, and the optimizer state that stores them in the table."""
    slots = optimizer_internals.discover_slots(optimizer, table.table, use_resource)
    slot_names = list(slots)
    if len(slots) >= MAX_VECTOR_COUNT:
        raise ValueError(f"the optimizer has the slots {slot_names}, but a table holds at most {MAX_VECTOR_COUNT - 1}")
    declared_values = optimizer.get_slot_init_values() if hasattr(optimizer, "get_slot_init_values") else None
    if declared_values is None:
        initial_values = [_read_initial_value(name, slot, table.dim) for name, slot in slots.items()]
    elif len(declared_values) == len(slots):
        initial_values = [check_number("get_slot_init_values()", value, -np.inf) for value in declared_values]
    else:
        allowed = f"one number for each of the slots {slot_names}"
        raise make_argument_error("get_slot_init_values()", declared_values, allowed)
    return slot_names, tuple(zip(map(_get_state_name, slot_names), initial_values))


class _ScratchTable(NamedTuple):
    """The dense variables that the optimizer updates in place of a table."""

    working_copy: WorkingCopy
    variables: Sequence[Variable]  # the rows of the step's keys, followed by their slots
    assignments: Sequence[Operation]  # load `working_copy` into `variables`
    gradient: IndexedSlices  # of the rows, with the indices 0, 1, 2...


def _build_scratch_table(
    optimizer: Optimizer, table: GraphTable, gradient: IndexedSlices, average: bool
) -> _ScratchTable:
    use_resource = optimizer_internals.requires_resource_variables(type(optimizer))
    slot_names, state = _discover_state(optimizer, table, use_resource)
    table.storage.require_optimizer_state(state)
    working_copy = build_working_copy(table, gradient, 1 + len(state))
    variables, assignments = zip(
        *(optimizer_internals.create_scratch_variable(vector, use_resource) for vector in working_copy.vectors)
    )
    optimizer_internals.set_slots(optimizer, variables[0], dict(zip(slot_names, variables[1:])))
    variables[0].table = table.table
    row_indices = tf.range(tf.size(working_copy.keys))
    values = working_copy.gradients * get_gradient_scale(table, average)
    row_gradient = tf.IndexedSlices(values, row_indices, tf.shape(working_copy.gradients))
    return _ScratchTable(working_copy, variables, assignments, row_gradient)


def apply_to_copies(
    apply_gradients: Callable[..., Operation],
    optimizer: Optimizer,
    grads_and_vars: Iterable[GradientPair],
    global_step: Optional[Variable] = None,
    name: Optional[str] = None,
    *,
    average: bool = False,
) -> Operation:
    """Wraps a custom optimizer's `apply_gradients`, which sees a variable with one row per key for each table.

    Args:
        apply_gradients: The wrapped method.
        optimizer: Its `self`.
        grads_and_vars: The (gradient, variable) pairs of tables and of dense variables.
        global_step: A variable for the wrapped method to increment.
        name: The name of the returned op.
        average: Whether a key's gradient is the mean over the ranks, regardless of its table's setting.
    """
    pairs = list(grads_and_vars)
    options = {key: value for key, value in (("global_step", global_step), ("name", name)) if value is not None}
    if any(isinstance(variable, TableVariable) for _, variable in pairs):
        require_graph_mode("a user-written optimizer")
    dense_pairs = [pair for pair in pairs if is_eager_program() or find_graph_table(pair[1]) is None]
    if len(dense_pairs) == len(pairs):
        return apply_gradients(optimizer, pairs, **options)
    gradients = group_gradients_by_table(pair for pair in pairs if find_graph_table(pair[1]) is not None)
    with tf.name_scope(name, "user_written_optimizer") as scope:
        scratch_tables = {
            table: _build_scratch_table(optimizer, table, gradient, average) for table, gradient in gradients.items()
        }
        assignments = [assignment for scratch in scratch_tables.values() for assignment in scratch.assignments]
        scratch_pairs = [(scratch.gradient, scratch.variables[0]) for scratch in scratch_tables.values()]
        row_indices = {table.name: scratch.gradient.indices for table, scratch in scratch_tables.items()}
        slot_restriction = optimizer_internals.restrict_slot_creation(optimizer, [pair[1] for pair in dense_pairs])
        with tf.control_dependencies(assignments), slot_restriction, _publish_row_indices(row_indices):
            scratch_update = apply_gradients(optimizer, scratch_pairs + dense_pairs, **options)
        write_backs = []
        for table, scratch in scratch_tables.items():
            with tf.control_dependencies(tf.nest.flatten(scratch_update)):
                vectors = [variable.read_value() for variable in scratch.variables]
                write_backs.append(build_write_back(table, scratch.working_copy, vectors))
            optimizer_internals.remove_slots(optimizer, scratch.variables[0])
        return build_train_op(write_backs, None, scope)
