"""Finds the ops that compute a lookup's ids from a batch, and copies them into another graph or branch."""

from typing import Dict, List, Optional, Sequence

from mx_rec.tf.internals.graphs import is_in_control_flow
from mx_rec.tf.ops.ancestry import get_parents, is_get_next, iterate_ancestors
from mx_rec.tf.types import Operation, Tensor, tf

_PLACEHOLDER_TYPES = ("Placeholder", "PlaceholderV2", "PlaceholderWithDefault")
_VOCABULARY_TYPES = ("HashTableV2",)  # immutable once initialized
_REPEATABLE_STATEFUL_TYPES = ("Assert", "LookupTableFindV2", "LookupTableSizeV2", *_VOCABULARY_TYPES)


class PrefetchUnsupportedError(Exception):
    """A lookup's ids cannot be computed ahead of the step. The message is the reason."""


def _get_unsupported_reason(op: Operation) -> Optional[str]:
    """Returns why `op` cannot run ahead of the step, or None if it can."""
    if op.type in _PLACEHOLDER_TYPES:
        return "is fed"
    if is_in_control_flow(op) or any(value.WhichOneof("value") == "func" for value in op.node_def.attr.values()):
        return "is part of control flow or calls a function"
    if op.op_def.is_stateful and op.type not in _REPEATABLE_STATEFUL_TYPES and not is_get_next(op):
        return "has state, so its value may change before the step"
    return None


def _get_traversed_parents(op: Operation) -> List[Operation]:
    return [] if is_get_next(op) or _get_unsupported_reason(op) else get_parents(op)


class IdComputation:
    """The subgraph between one `get_next` op and the inputs of a lookup's prepare stage.

    Attributes:
        get_next_op: The op that returns the batch.
        inputs: The outputs of `get_next_op` that the subgraph uses.
        uses_vocabulary: Whether the subgraph reads a static hash table.
    """

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        """Traces `outputs`, which are the ids and any tensors that divide them into bags, back to their batch.

        Raises:
            PrefetchUnsupportedError: If they are not a repeatable function of exactly one batch.
        """
        ops = list(iterate_ancestors([tensor.op for tensor in outputs], _get_traversed_parents))
        for op in ops:
            reason = _get_unsupported_reason(op)
            if reason:
                raise PrefetchUnsupportedError(f"its ids depend on {op.name!r} ({op.type}), which {reason}")
        get_next_ops = [op for op in ops if is_get_next(op)]
        if len(get_next_ops) != 1:
            raise PrefetchUnsupportedError(
                f"its ids come from {len(get_next_ops)} get_next() calls of iterators, and not from one"
            )
        self.get_next_op = get_next_ops[0]
        self.uses_vocabulary = any(op.type in _VOCABULARY_TYPES for op in ops)
        self._outputs = outputs
        self._ops = [op for op in ops if op is not self.get_next_op and op.type not in _VOCABULARY_TYPES]
        used_tensors = {*outputs, *(tensor for op in self._ops for tensor in op.inputs)}
        self.inputs: List[Tensor] = [tensor for tensor in self.get_next_op.outputs if tensor in used_tensors]

    @property
    def can_fail(self) -> bool:
        """Whether some batch could make the subgraph raise an error."""
        return any(op.type not in ("Cast", "Identity") for op in self._ops)

    @property
    def is_identity(self) -> bool:
        """Whether the outputs are unchanged tensors of the batch."""
        return all(op.type == "Identity" for op in self._ops)

    @property
    def computed_tensors(self) -> List[Tensor]:
        return [tensor for op in self._ops for tensor in op.outputs]

    def build_copy(self, inputs: Sequence[Tensor]) -> List[Tensor]:
        """Copies the subgraph into the default graph, with `inputs` in place of `self.inputs`. Returns its outputs."""
        tensor_copies: Dict[Tensor, Tensor] = dict(zip(self.inputs, inputs))
        op_copies: Dict[Operation, Operation] = {}
        for op in self._ops:
            attrs = {name: value for name, value in op.node_def.attr.items() if not name.startswith("_")}
            op_inputs = [tensor_copies.get(tensor, tensor) for tensor in op.inputs]
            output_types = [tensor.dtype for tensor in op.outputs]
            control_inputs = [op_copies[control] for control in op.control_inputs if control in op_copies]
            with tf.control_dependencies(control_inputs):
                op_copies[op] = tf.get_default_graph().create_op(
                    op.type, op_inputs, output_types, attrs=attrs, op_def=op.op_def
                )
            tensor_copies.update(zip(op.outputs, op_copies[op].outputs))
        return [tensor_copies[tensor] for tensor in self._outputs]
