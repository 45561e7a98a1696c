"""The two collections through which Ascend scripts train a table under dynamic expansion."""

import weakref
from typing import Dict, List

from mx_rec.tf.constants import ASCEND_SPARSE_LOOKUP_ID_OFFSET, ASCEND_SPARSE_LOOKUP_LOCAL_EMB
from mx_rec.tf.internals.graphs import replace_input
from mx_rec.tf.ops.ancestry import get_parents, get_training_ops, iterate_ancestors
from mx_rec.tf.ops.bridge import Check, OpBinding, OpMode
from mx_rec.tf.ops.op_builder import build_op
from mx_rec.tf.ops.table_variable import TableVariable
from mx_rec.tf.types import IndexedSlices, Operation, Tensor, tf


def _make_unread_check(rows: Tensor, table_name: str) -> Check:
    """Returns a check that no training op depends on the value of `rows`."""
    reference = weakref.ref(rows.op)

    def check_is_unread() -> None:
        op = reference()
        if op is None:
            return
        consumers = {consumer for consumer in op.outputs[0].consumers() if consumer.type != "MxRecTable"}
        if consumers and not consumers.isdisjoint(iterate_ancestors(get_training_ops(op.graph))):
            raise RuntimeError(
                f"training reads the entry of table {table_name!r} in {ASCEND_SPARSE_LOOKUP_LOCAL_EMB}, which is only "
                "a handle for gradients and holds no rows; use the result of sparse_lookup"
            )

    return check_is_unread


class AddressTensors:
    """A table's entries in the two collections.

    Attributes:
        rows: The "local rows": a handle between the variable and the lookups, whose gradient has one row per key.
        keys: The "addresses": the keys of that gradient.
    """

    def __init__(self, variable: TableVariable, dim: int) -> None:
        self._table_name = variable.table_name
        binding = OpBinding(ignored_input_count=1)
        self.rows = build_op("MxRecLocalRows", OpMode.KERNEL, binding, [variable.handle], [variable.dtype]).outputs[0]
        self.rows.set_shape([None, dim])
        binding.checks.append(_make_unread_check(self.rows, self._table_name))
        self.keys = tf.identity(tf.placeholder_with_default(tf.zeros([0], tf.int64), [None]), name="addresses")
        self._is_in_collections = False
        # Both are keyed by the op of a gradient's values.
        self._gradients: Dict[Operation, IndexedSlices] = {}
        self._plans: Dict[Operation, Tensor] = {}

    def add_to_collections(self) -> None:
        """Adds `rows` and `keys` to their collections, once."""
        if not self._is_in_collections:
            self._is_in_collections = True
            self.rows.graph.add_to_collection(ASCEND_SPARSE_LOOKUP_LOCAL_EMB, self.rows)
            self.rows.graph.add_to_collection(ASCEND_SPARSE_LOOKUP_ID_OFFSET, self.keys)

    def is_gradient_op(self, op: Operation) -> bool:
        """Returns whether the output of `op` is a gradient of `rows`."""
        return op in self._gradients

    def detach_keys(self, gradient: IndexedSlices, plan: Tensor) -> Tensor:
        """Returns the values of `gradient`, which has one entry per key of `plan`, and records its keys."""
        if not self._gradients:
            replace_input(self.keys.op, 0, gradient.indices)
        self._gradients[gradient.values.op] = gradient
        self._plans[gradient.values.op] = plan
        return gradient.values

    def attach_keys(self, values: Tensor) -> IndexedSlices:
        """Returns `values`, a gradient of `rows` that the program may have scaled or clipped, with its keys."""

        def get_parents_after_gradient(op: Operation) -> List[Operation]:
            return [] if op in self._gradients else get_parents(op)

        ancestors = iterate_ancestors([values.op], get_parents_after_gradient)
        gradient_ops = [op for op in ancestors if op in self._gradients]
        if len({self._plans[op].name for op in gradient_ops}) != 1:
            raise ValueError(
                f"the gradient for the addresses of table {self._table_name!r} must come from one call of tf.gradients "
                f"on its entry in {ASCEND_SPARSE_LOOKUP_LOCAL_EMB}, but comes from {len(gradient_ops)}"
            )
        return tf.IndexedSlices(values, self._gradients[gradient_ops[0]].indices)
