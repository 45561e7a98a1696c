"""Traversal from ops to the ops that they depend on."""

from typing import Callable, Container, Iterable, Iterator, List, Set

from mx_rec.tf.internals.control_flow import find_captured_tensor
from mx_rec.tf.types import Graph, Operation, tf


def get_parents(op: Operation) -> List[Operation]:
    """Returns the ops of the data inputs and the control inputs of `op`."""
    return [tensor.op for tensor in op.inputs] + list(op.control_inputs)


def get_parents_across_branches(op: Operation) -> List[Operation]:
    """Like `get_parents`, but continues from an argument of a branch function to the op outside that provides it."""
    captured_tensor = find_captured_tensor(op)
    return get_parents(op) if captured_tensor is None else [captured_tensor.op]


def get_unfed_parents(op: Operation, fed_names: Container[str]) -> List[Operation]:
    """Returns the parents that `op` needs in a run which feeds the tensors named `fed_names`."""
    return [tensor.op for tensor in op.inputs if tensor.name not in fed_names] + list(op.control_inputs)


def iterate_ancestors(
    ops: Iterable[Operation],
    get_parents: Callable[[Operation], Iterable[Operation]] = get_parents,
    excluded: Container[Operation] = (),
) -> Iterator[Operation]:
    """Yields `ops` and their ancestors, each after its parents except along a loop's back edge.

    Args:
        ops: Where the traversal starts.
        get_parents: Defines the edges.
        excluded: Ops that are neither yielded nor traversed.
    """
    visited: Set[Operation] = set()
    stack = [(op, False) for op in ops]
    while stack:
        op, are_parents_done = stack.pop()
        if are_parents_done:
            yield op
        elif op not in visited and op not in excluded:
            visited.add(op)
            stack.append((op, True))
            stack.extend((parent, False) for parent in get_parents(op))


def iterate_run_ops(graph: Graph, op_names: Iterable[str]) -> Iterator[Operation]:
    """Yields the ops that a run of `op_names` executes if nothing is fed."""
    return iterate_ancestors(map(graph.get_operation_by_name, op_names))


def is_get_next(op: Operation) -> bool:
    return bool(op.type == "IteratorGetNext")


def get_training_ops(graph: Graph) -> List[Operation]:
    """Returns the ops of the collection to which optimizers add their updates."""
    return [getattr(entry, "op", entry) for entry in graph.get_collection(tf.GraphKeys.TRAIN_OP)]
