"""The private parts of graphs and ops: execution modes, graph edits, scopes and op registration."""

import contextlib
import ctypes
import os
from typing import Iterator, List, Optional

import numpy as np

from mx_rec.tf.internals.version import IS_TF1
from mx_rec.tf.types import Graph, Operation, Structure, Tensor, tensorflow, tf

# isort: split
from tensorflow.core.framework import op_def_pb2
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.python.eager import context
from tensorflow.python.framework import config, op_def_registry, ops


def load_c_api_library() -> ctypes.CDLL:
    """Returns a library from which TensorFlow's C API for ops and kernels can be resolved."""
    library_directory = tensorflow.sysconfig.get_lib()
    return ctypes.CDLL(os.path.join(library_directory, "python", "_pywrap_tensorflow_internal.so"))


def register_python_op_def(op_type: str) -> None:
    """Adds an op to the Python registry that TensorFlow 1.15 needs to export a graph. Later releases have none."""
    if IS_TF1:
        op_def_registry.register_op_list(op_def_pb2.OpList(op=[tf.Graph()._get_op_def(op_type)]))


def is_eager_program() -> bool:
    """Returns whether the caller runs eagerly, or is being traced by tf.function for code that does."""
    return bool(tf.executing_eagerly()) or is_traced(tf.get_default_graph())


def is_traced(graph: Graph) -> bool:
    """Returns whether `graph` is a function of an eager program.

    Only the thread that traces the function can determine that, so the result is cached on the graph.
    """
    if graph.building_function and not hasattr(graph, "_mx_rec_is_traced"):
        is_in_global_graph = _get_root_graph(graph) is ops._default_graph_stack._global_default_graph
        graph._mx_rec_is_traced = is_in_global_graph and context.default_execution_mode == context.EAGER_MODE
    return bool(graph.building_function and graph._mx_rec_is_traced)


def is_session_function(graph: Graph) -> bool:
    """Returns whether `graph` is a function within a graph for a Session, such as a branch or a dataset's."""
    return bool(graph.building_function) and not is_traced(graph)


def require_graph_mode(function_name: str) -> None:
    """Raises RuntimeError in an eager program."""
    if is_eager_program():
        raise RuntimeError(
            f"{function_name} works on graphs for a Session, but TensorFlow is executing eagerly; call "
            "tf.compat.v1.disable_eager_execution() first, or build inside `with tf.Graph().as_default()`"
        )


def is_determinism_enabled() -> bool:
    """Returns whether `enable_op_determinism` was called. Releases before 2.7 do not have it."""
    return hasattr(config, "is_op_determinism_enabled") and bool(config.is_op_determinism_enabled())


def _get_root_graph(graph: Graph) -> Graph:
    while getattr(graph, "outer_graph", None) is not None:
        graph = graph.outer_graph
    return graph


def get_owning_graph(graph: Graph) -> Graph:
    """Returns the graph that records the lookups of `graph`: its root, or in an eager program the function itself."""
    return graph if is_traced(graph) else _get_root_graph(graph)


def get_function_definitions(graph: Graph) -> List[FunctionDef]:
    """Returns the definitions of the functions in `graph`, without serializing the rest of it."""
    return [
        function.definition if hasattr(function, "definition") else function.cached_definition
        for function in graph._functions.values()
    ]


def get_constant_value(tensor: Tensor) -> Optional[np.ndarray]:
    """Returns `tf.get_static_value(tensor)`, and also folds the product by which some releases fill a slot."""
    if tensor.op.type != "Mul":
        return tf.get_static_value(tensor)
    left, right = map(get_constant_value, tensor.op.inputs)
    return None if left is None or right is None else left * right


def flatten_tensors(structure: Structure) -> List[Tensor]:
    """Returns the tensors in `structure`, including the components of composite tensors."""
    return [leaf for leaf in tf.nest.flatten(structure, expand_composites=True) if isinstance(leaf, tf.Tensor)]


def get_creation_index(op: Operation) -> int:
    """Returns a number that increases with each op that is added to the graph."""
    return int(op._id)


def replace_input(op: Operation, index: int, tensor: Tensor) -> None:
    op._update_input(index, tensor)


def add_control_input(op: Operation, predecessor: Operation) -> None:
    op._add_control_input(predecessor)


def remove_control_input(op: Operation, predecessor: Operation) -> None:
    remaining_inputs = [control_input for control_input in op.control_inputs if control_input is not predecessor]
    op._remove_all_control_inputs()
    op._add_control_inputs(remaining_inputs)


def set_op_device(op: Operation, device: str) -> None:
    op._set_device(device)


def is_in_control_flow(op: Operation) -> bool:
    """Returns whether `op` is inside a branch or a loop, or in another function within a graph for a Session."""
    return op._control_flow_context is not None or is_session_function(op.graph)


def is_building_control_flow() -> bool:
    """Returns whether new ops go into a branch or a loop of version 1 control flow."""
    return tf.get_default_graph()._get_control_flow_context() is not None


def is_function_call(op: Operation) -> bool:
    """Returns whether `op` runs a function that may be stateful: a branch, a loop body or a tf.function."""
    return op.type in ("If", "Case", "While", "StatefulPartitionedCall", "PartitionedCall")


@contextlib.contextmanager
def unfinalize_graph(graph: Graph) -> Iterator[None]:
    """Builds ops in a graph that a monitored session may have finalized."""
    was_finalized = graph.finalized
    graph._unsafe_unfinalize()
    try:
        with graph.as_default():
            yield
    finally:
        if was_finalized:
            graph.finalize()


@contextlib.contextmanager
def isolated_scope(graph: Graph) -> Iterator[None]:
    """Builds ops in `graph` that inherit no control flow, control dependency, name or device from enclosing scopes."""
    with graph.as_default(), graph.control_dependencies(None), graph.colocate_with(None, ignore_existing=True):  # noqa: SIM117
        with graph.name_scope("mx_rec/"), graph.device(None):
            yield


@contextlib.contextmanager
def host_scope() -> Iterator[None]:
    """Builds ops on the CPU. Without a device, even an identity would copy its tensor to an accelerator and back."""
    with contextlib.nullcontext() if is_session_function(tf.get_default_graph()) else device_scope("/device:CPU:0"):
        yield


@contextlib.contextmanager
def device_scope(device: str) -> Iterator[None]:
    """Builds ops on `device`, regardless of enclosing colocation constraints."""
    graph = tf.get_default_graph()
    with graph.colocate_with(None, ignore_existing=True), graph.device(device):
        yield
