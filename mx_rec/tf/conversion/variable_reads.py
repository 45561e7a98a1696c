"""Finds the ops through which a graph reads the rows of a dense embedding variable."""

import re
from typing import Iterator, List, NamedTuple, Optional, Tuple

from mx_rec.tf.internals.graphs import get_creation_index, is_in_control_flow
from mx_rec.tf.types import Operation, Tensor, Variable, tf

_FORWARDING_TYPES = ("Identity", "ReadVariableOp")
_INITIALIZATION_CHECK_TYPES = ("VarIsInitializedOp", "IsVariableInitialized")
_COMBINERS_BY_OP_TYPE = {"SparseSegmentSum": "sum", "SparseSegmentMean": "mean", "SparseSegmentSqrtN": "sqrtn"}
_GATHER_TYPES = ("Gather", "GatherV2", "ResourceGather", *_COMBINERS_BY_OP_TYPE)
_POSSIBLE_GATHER_PATTERN = re.compile("Gather|SparseSegment|Switch|Enter|If|While")


class ConversionUnsupportedError(Exception):
    """A variable cannot be replaced by a table. The message is the reason."""


class RowRead(NamedTuple):
    """One lookup in a variable."""

    gather_op: Operation
    result: Tensor
    ids: Tensor
    combiner: Optional[str] = None
    bag_indices: Optional[Tensor] = None  # one per id, if there is a combiner


def _iterate_consumers(tensor: Tensor) -> Iterator[Tuple[Operation, int]]:
    """Yields each op that uses `tensor` and the index of that input, skipping ops that only forward the value."""
    for op in sorted(set(tensor.consumers()), key=get_creation_index):
        if op.type in _FORWARDING_TYPES:
            yield from _iterate_consumers(op.outputs[0])
        else:
            yield from ((op, index) for index, op_input in enumerate(op.inputs) if op_input is tensor)


def may_be_gathered(variable: Variable) -> bool:
    """Returns whether `variable` is the input of a gather, or of control flow that may contain one."""
    return any(_POSSIBLE_GATHER_PATTERN.search(op.type) for op, _ in _iterate_consumers(variable.op.outputs[0]))


def _is_row_gather(op: Operation) -> bool:
    if op.type not in _GATHER_TYPES or is_in_control_flow(op):
        return False
    has_batch_axes = "batch_dims" in op.node_def.attr and op.get_attr("batch_dims")
    return not has_batch_axes and (op.type != "GatherV2" or tf.get_static_value(op.inputs[2]) == 0)


def _parse_gather(gather_op: Operation) -> RowRead:
    """Returns the lookup that `gather_op` belongs to.

    `embedding_lookup_sparse` without weights pools in one op, either from the variable or from the unique ids' rows.
    """
    if gather_op.type in _COMBINERS_BY_OP_TYPE:
        combiner = _COMBINERS_BY_OP_TYPE[gather_op.type]
        return RowRead(gather_op, gather_op.outputs[0], gather_op.inputs[1], combiner, gather_op.inputs[2])
    consumers = [op for op, _ in _iterate_consumers(gather_op.outputs[0])]
    ids_op = gather_op.inputs[1].op
    if len(consumers) == 1 and consumers[0].type in _COMBINERS_BY_OP_TYPE and ids_op.type == "Unique":
        pooling_op = consumers[0]
        if pooling_op.inputs[1] is ids_op.outputs[1] and not is_in_control_flow(pooling_op):
            combiner = _COMBINERS_BY_OP_TYPE[pooling_op.type]
            return RowRead(gather_op, pooling_op.outputs[0], ids_op.inputs[0], combiner, pooling_op.inputs[2])
    return RowRead(gather_op, gather_op.outputs[0], gather_op.inputs[1])


def find_row_reads(variable: Variable) -> List[RowRead]:
    """Returns the lookups in `variable`, or raises ConversionUnsupportedError if the graph has any other use of it."""
    reads = []
    for op, input_index in _iterate_consumers(variable.op.outputs[0]):
        if op is variable.initializer or op.type in _INITIALIZATION_CHECK_TYPES:
            continue
        if input_index != 0 or not _is_row_gather(op):
            raise ConversionUnsupportedError(f"{op.name!r} ({op.type}) uses it other than for a plain lookup of rows")
        reads.append(_parse_gather(op))
    return reads
