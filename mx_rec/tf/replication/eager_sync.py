"""Makes the ranks of an eager program train one dense model, as `session_sync.py` does for sessions."""

from typing import List, Sequence

import numpy as np

from mx_rec.distributed.communicator import Communicator
from mx_rec.tf.internals.eager import call_after_trace
from mx_rec.tf.ops.table_variable import is_table_variable
from mx_rec.tf.replication.update_analysis import find_unreduced_in_function
from mx_rec.tf.replication.variable_sync import (
    broadcast_variable,
    get_multi_rank_communicator,
    get_root_value,
    report_unreduced_updates,
)
from mx_rec.tf.types import Variable, tf

# The number of steps or traces since a variable's broadcast. It is an attribute because variables are not hashable.
_STEP_COUNT_ATTRIBUTE = "_mx_rec_step_count"
# Eager tensors do not record their origin, so the ranks compare their variables after these numbers of steps.
_COMPARED_STEP_COUNTS = (1, 4, 16, 64)


def _get_collective_name(variable: Variable) -> str:
    return f"the synchronization of a dense variable of shape {variable.shape}"


def _differs_from_root(communicator: Communicator, variable: Variable) -> bool:
    """Compares with a tolerance: rounding may differ between ranks, as in a norm computed after the all-reduce."""
    root_value = np.asarray(get_root_value(communicator, _get_collective_name(variable), variable), np.float64)
    local_value = np.asarray(variable.numpy(), np.float64)
    return not np.allclose(root_value, local_value, rtol=1e-4, atol=1e-6, equal_nan=True)


def _check_values_match(communicator: Communicator, variables: List[Variable]) -> None:
    local_flags = [_differs_from_root(communicator, variable) for variable in variables]
    is_different = np.any(communicator.all_gather_object("the comparison of dense variables", local_flags), axis=0)
    if is_different.any():
        report_unreduced_updates([variable for variable, flag in zip(variables, is_different) if flag])


def _check_updates_after_trace(variables: List[Variable]) -> None:
    graph = tf.get_default_graph()
    variables_by_placeholder = {graph.capture(variable.handle).op: variable for variable in variables}

    def check_updates() -> None:
        unreduced_variables = find_unreduced_in_function(graph, variables_by_placeholder)
        if unreduced_variables:
            report_unreduced_updates(unreduced_variables)

    call_after_trace(graph, check_updates)


def synchronize_variables(watched_variables: Sequence[Variable]) -> None:
    """Broadcasts the variables of a tape that trains a table, once, and checks that their updates are reduced.

    Only a step that trains a table is known to run on all ranks. In a tf.function this happens while it is traced.

    Args:
        watched_variables: The variables that the tape has watched. Those of tables are skipped.
    """
    communicator = get_multi_rank_communicator()
    if communicator is None:
        return
    variables = [variable for variable in watched_variables if not is_table_variable(variable)]
    with tf.init_scope():
        for variable in variables:
            if hasattr(variable, _STEP_COUNT_ATTRIBUTE):
                setattr(variable, _STEP_COUNT_ATTRIBUTE, getattr(variable, _STEP_COUNT_ATTRIBUTE) + 1)
            # A variable that a tf.function creates gets its value after the first trace, and a second trace follows.
            elif variable.is_initialized():
                broadcast_variable(communicator, _get_collective_name(variable), variable)
                setattr(variable, _STEP_COUNT_ATTRIBUTE, 0)
    trainable_variables = [variable for variable in variables if variable.trainable and variable.dtype.is_floating]
    if not tf.executing_eagerly():
        _check_updates_after_trace(trainable_variables)
        return
    compared_variables = [
        variable
        for variable in trainable_variables
        if getattr(variable, _STEP_COUNT_ATTRIBUTE) in _COMPARED_STEP_COUNTS
    ]
    if compared_variables:
        _check_values_match(communicator, compared_variables)
