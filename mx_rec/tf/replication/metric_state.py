"""Finds the variables of `tf.metrics` and Keras metrics in a graph, and combines their values over the ranks."""

import functools
from typing import Container, Dict, List, Optional, Sequence, Set

import numpy as np

from mx_rec.tf.ops.ancestry import iterate_ancestors
from mx_rec.tf.replication.update_analysis import is_collective
from mx_rec.tf.replication.variable_writes import VariableWrites
from mx_rec.tf.types import Operation, Structure, Variable, tf

# The reduction over ranks for a variable that is assigned the result of such an op on itself and a batch's value.
REDUCTIONS_BY_OP_TYPE = {"Add": "sum", "AddV2": "sum", "AddN": "sum", "Maximum": "max", "Minimum": "min"}
# A further reduction, for a variable whose increments the user reduces in each step: the rank that has run the most
# steps has accumulated them all.
_LONGEST_RUN = "longest_run"

_INCREMENT_TYPES = ("AssignAdd", "AssignSub", "ScatterAdd", "ScatterSub", "ScatterNdAdd", "ScatterNdSub")
_COPY_TYPES = ("Identity", "IdentityN", "ReadVariableOp", "Cast", "Reshape", "Switch", "RefSwitch", "MxRecCollect")


def _get_input_ops(op: Operation) -> List[Operation]:
    return [tensor.op for tensor in op.inputs]


def _skip_copies(op: Operation) -> Operation:
    while op.type in _COPY_TYPES:
        op = op.inputs[0].op
    return op


def _infer_reduction(writer: Operation, variable_op: Operation, state_readers: Container[Operation]) -> Optional[str]:
    """Returns the reduction for one write, or None if it depends on the batch order, as a moving average does."""
    operands = _get_input_ops(writer)[1:]
    reduction = None
    if any(name in writer.type for name in _INCREMENT_TYPES):
        reduction = "sum"
    elif writer.type in ("Assign", "AssignVariableOp"):
        value_op = _skip_copies(operands[0])
        operands = [op for op in _get_input_ops(value_op) if _skip_copies(op) is not variable_op]
        if len(operands) == len(value_op.inputs) - 1:
            reduction = REDUCTIONS_BY_OP_TYPE.get(value_op.type)
    if any(op in state_readers for op in operands):
        return None
    if reduction and any(is_collective(_skip_copies(op).type) for op in operands):
        return _LONGEST_RUN
    return reduction


def find_metric_reductions(update_op: Operation, values: Dict[str, Structure]) -> Dict[Variable, str]:
    """Returns the reduction for each variable that `update_op` accumulates and that can be combined over ranks.

    Args:
        update_op: The op that an evaluation runs for each batch.
        values: The tensors that it fetches at the end, by metric name.
    """
    graph = update_op.graph
    collection_keys = (tf.GraphKeys.GLOBAL_VARIABLES, tf.GraphKeys.LOCAL_VARIABLES, tf.GraphKeys.METRIC_VARIABLES)
    step_ops = list(iterate_ancestors([update_op]))
    step_op_set = set(step_ops)
    writes = VariableWrites(graph)
    variables = {
        variable.op: variable
        for key in collection_keys
        for variable in graph.get_collection(key)
        if variable.op in step_op_set
    }
    writers = {op: step_op_set.intersection(writes.get_writers(op)) for op in variables}
    state_ops = {op for op in variables if writers[op]}
    state_readers = set(state_ops)
    for op in step_ops:
        if not state_readers.isdisjoint(_get_input_ops(op)):
            state_readers.add(op)

    reductions: Dict[Operation, Optional[str]] = {}
    excluded_ops: Set[Operation] = set()
    for value in values.values():
        tensors = tf.nest.flatten(value, expand_composites=True)
        value_ops = list(iterate_ancestors([tensor.op for tensor in tensors], _get_input_ops))
        candidates_by_op = {
            op: {_infer_reduction(writer, op, state_readers) for writer in writers[op]}
            for op in state_ops.intersection(value_ops)
        }
        all_candidates = set().union(*candidates_by_op.values())
        # A value that is computed through a collective already covers all ranks.
        is_reduced = any(is_collective(op.type) and op not in step_op_set for op in value_ops)
        is_ambiguous = any(len(candidates) > 1 for candidates in candidates_by_op.values())
        if is_reduced or is_ambiguous or None in all_candidates:
            excluded_ops.update(candidates_by_op)
            continue
        for op, candidates in candidates_by_op.items():
            reductions[op] = _LONGEST_RUN if _LONGEST_RUN in all_candidates else candidates.pop()
    return {variables[op]: reduction for op, reduction in reductions.items() if reduction and op not in excluded_ops}


def check_metric_shapes(values_by_rank: Sequence[Sequence[np.ndarray]]) -> None:
    """Raises ValueError unless all ranks' metric variables have equal shapes.

    Args:
        values_by_rank: For each rank, the values of its metric variables.
    """
    shapes = [[value.shape for value in values] for values in values_by_rank]
    if any(rank_shapes != shapes[0] for rank_shapes in shapes):
        raise ValueError(f"all ranks must have the same metrics, but their variables have the shapes {shapes}")


def combine_metric_values(
    reduction: str, initial_values: List[np.ndarray], final_values: List[np.ndarray], step_counts: List[int]
) -> np.ndarray:
    """Returns the value that a metric variable would have if one rank had processed every batch.

    Args:
        reduction: The variable's entry in the result of `find_metric_reductions`.
        initial_values: Its value before the first batch, by rank.
        final_values: Its value after the last batch, by rank.
        step_counts: The number of batches, by rank.
    """
    if reduction == _LONGEST_RUN:
        return final_values[step_counts.index(max(step_counts))]
    if reduction != "sum":
        return np.asarray(functools.reduce({"max": np.maximum, "min": np.minimum}[reduction], final_values))
    dtype = final_values[0].dtype
    total = final_values[0].astype(np.result_type(dtype, np.float64) if dtype.kind == "f" else dtype)
    for initial_value, final_value in zip(initial_values[1:], final_values[1:]):
        total = total + (final_value.astype(total.dtype) - initial_value)
    return np.asarray(total, dtype)
