"""The private parts of `tf.cond`. In version 1 a branch is a context of the graph, and in version 2 a function."""

import contextlib
from typing import Any, Iterator, NamedTuple, Optional

from mx_rec.tf.internals.graphs import is_session_function, replace_input
from mx_rec.tf.types import Graph, Operation, Tensor, tf

# isort: split
from tensorflow.python.ops.control_flow_v2_func_graphs import CondBranchFuncGraph


class CondV1(NamedTuple):
    """A `tf.cond` of version 1.

    Attributes:
        predicate_op: An identity of the predicate, which both branches use to select their inputs.
        pivot_op: The `Switch` on which the ops without inputs depend.
        outer_context: The control flow context that contains the `tf.cond`, or None.
    """

    predicate_op: Operation
    pivot_op: Operation
    outer_context: Any

    @contextlib.contextmanager
    def enter_outer_scope(self) -> Iterator[None]:
        """Builds ops beside the `tf.cond`, with its control dependencies."""
        graph = self.predicate_op.graph
        with graph.control_dependencies(None), graph.colocate_with(None, ignore_existing=True):
            graph._set_control_flow_context(self.outer_context)  # leaving the scope above restores it
            with graph.control_dependencies(self.predicate_op.control_inputs):
                yield

    def replace_predicate(self, predicate: Tensor) -> None:
        replace_input(self.predicate_op, 0, predicate)
        replace_input(self.pivot_op, 1, predicate)


def find_enclosing_cond_v1() -> Optional[CondV1]:
    """Returns the innermost `tf.cond` of version 1 into which new ops go, or None."""
    context = tf.get_default_graph()._get_control_flow_context()
    while context is not None and not context.IsCondContext():
        context = context.outer_context
    return None if context is None else CondV1(context.pred.op, context.pivot.op.inputs[0].op, context.outer_context)


def is_branch_function(graph: Graph) -> bool:
    """Returns whether `graph` is a branch in a graph for a Session, with only other branches in between."""
    if not isinstance(graph, CondBranchFuncGraph) or not is_session_function(graph):
        return False
    return not graph.outer_graph.building_function or is_branch_function(graph.outer_graph)


def is_building_branch() -> bool:
    """Returns whether new ops go into a branch of either version, in a graph for a Session."""
    return is_branch_function(tf.get_default_graph()) or find_enclosing_cond_v1() is not None


def find_captured_tensor(op: Operation) -> Optional[Tensor]:
    """Returns the outer tensor that a branch function receives through `op`, or None for any other op."""
    if op.type != "Placeholder" or not is_branch_function(op.graph):
        return None
    pairs = zip(op.graph.external_captures, op.graph.internal_captures)
    return next((external for external, internal in pairs if internal.op is op), None)
