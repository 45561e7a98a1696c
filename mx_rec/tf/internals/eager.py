"""The private parts of gradient tapes, object-based checkpoints and SavedModels that eager programs need."""

import contextlib
import sys
from types import ModuleType
from typing import Any, Callable, ContextManager, Dict, List, Sequence

from mx_rec.tf.internals.version import IS_TF1, TF_VERSION, import_private_module
from mx_rec.tf.types import Gradient, Graph, Structure, Tensor, Variable, tensorflow, tf

Trackable = Any  # an object that `tf.train.Checkpoint` can save
TrackableSaver = Any  # the saver inside a `tf.train.Checkpoint`


def _require_tf2() -> None:
    if IS_TF1:
        raise RuntimeError("eager execution of mx_rec needs TensorFlow 2; on 1.15, build a graph for a Session")


def _import_tf2_module(name: str) -> ModuleType:
    _require_tf2()
    return import_private_module(name)


def is_recording() -> bool:
    """Returns whether a gradient tape may be recording."""
    return bool(_import_tf2_module("eager.record").could_possibly_record())


def pause_recording() -> ContextManager[None]:
    """Returns a context in which no gradient tape records."""
    return _import_tf2_module("eager.record").stop_recording() if is_recording() else contextlib.nullcontext()


def record_operation(
    output: Tensor, inputs: Sequence[Tensor], compute_gradients: Callable[[Gradient], Sequence[Gradient]]
) -> None:
    """Records on the active tapes that one op computed `output` from `inputs`."""
    _import_tf2_module("eager.record").record_operation("MxRec", [output], list(inputs), compute_gradients)


def watch_variable(variable: Variable) -> None:
    """Notifies the active tapes and the traced function that `variable` is accessed."""
    _import_tf2_module("ops.resource_variable_ops").variable_accessed(variable)


def create_function(build: Callable[..., Structure]) -> Callable[..., Structure]:
    """Returns `build` as a tf.function that relaxes shapes instead of retracing, without AutoGraph."""
    _require_tf2()
    option = "experimental_relax_shapes" if TF_VERSION < (2, 9) else "reduce_retracing"
    return tensorflow.function(build, autograph=False, **{option: True})


def get_function_depth() -> int:
    """Returns the number of nested tf.functions that are being traced."""
    graph = tf.get_default_graph()
    depth = 0
    while graph.building_function:
        if not graph.is_control_flow_graph:
            depth += 1
        graph = graph.outer_graph
    return depth


def call_after_trace(graph: Graph, callback: Callable[[], None]) -> None:
    """Calls `callback()` once the function of `graph` has been traced without an error."""

    def call_on_success() -> None:
        if sys.exc_info()[0] is None:
            callback()

    graph._add_scope_exit_callback(call_on_success)


def is_exporting() -> bool:
    """Returns whether `tf.saved_model.save` is running."""
    return bool(_import_tf2_module("saved_model.save_context").in_save_context())


def track_child(parent: Trackable, child: Trackable, name: str) -> None:
    """Makes object-based checkpoints of `parent` include `child`."""
    parent._track_trackable(child, name)


def list_saved_objects(saver: TrackableSaver) -> List[Trackable]:
    """Returns the objects that are reachable from the root of `saver`."""
    if hasattr(saver._graph_view, "list_objects"):
        return list(saver._graph_view.list_objects())
    return list(_import_tf2_module("checkpoint.util").list_objects(saver._graph_view))


def list_managed_checkpoints(manager: tf.train.CheckpointManager) -> List[str]:
    """Returns the prefixes of the checkpoints that `manager` keeps for now, and may delete later."""
    return list(manager._maybe_delete)


def read_python_states(prefix: str) -> Dict[str, bytes]:
    """Returns the serialized `PythonState` objects of a checkpoint, by their checkpoint keys."""
    reader = tf.train.NewCheckpointReader(prefix)
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_dtype_map() if name.endswith("/py_state")}
