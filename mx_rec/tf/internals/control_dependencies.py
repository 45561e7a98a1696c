"""The private parts of the automatic control dependencies, by which a tf.function runs its ops in program order."""

import contextlib
from typing import Iterator, List

from mx_rec.tf.internals.version import import_private_module
from mx_rec.tf.types import Graph, Operation, tf

_auto_control_deps = import_private_module("framework.auto_control_deps")

AutomaticControlDependencies = _auto_control_deps.AutomaticControlDependencies


def is_ordered(op: Operation) -> bool:
    """Returns whether `op` is stateful, and of a type that gets automatic control dependencies."""
    return bool(_auto_control_deps.op_is_stateful(op))


def get_resource_names(op: Operation) -> List[str]:
    """Returns the names of the resources on which `op` is ordered. All ops without any are ordered as one sequence."""
    if not any(tensor.dtype in (tf.resource, tf.variant) for tensor in op.inputs):
        return []
    return [tensor.name for tensor, _ in _auto_control_deps._get_resource_inputs(op)]


@contextlib.contextmanager
def override_program_order(graph: Graph, ops: List[Operation]) -> Iterator[None]:
    """Makes the automatic control dependencies follow `ops`, a topological order of all ops of `graph`."""
    graph.get_operations = lambda: list(ops)
    try:
        yield
    finally:
        del graph.get_operations
