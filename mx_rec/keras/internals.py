"""Imports Keras, and wraps the private parts of it that tables need, including its frames on the call stack."""

import contextlib
import inspect
import sys
from importlib import import_module
from types import FrameType
from typing import Any, Callable, Dict, Iterable, Iterator, List, NamedTuple, Optional, Set, Union

from mx_rec.tf.ops.table_variable import TableVariable
from mx_rec.tf.types import Structure, Variable, tensorflow, tf

try:
    import keras
    from keras.src.backend.common import global_state
    from keras.src.backend.common.stateless_scope import in_stateless_scope as in_stateless_scope
    from keras.src.utils.python_utils import pythonify_logs as pythonify_logs
except ImportError as error:
    raise ImportError("mx_rec.keras needs Keras 3, which comes with TensorFlow 2.16 and later") from error

if not hasattr(keras, "Variable") or keras.backend.backend() != "tensorflow":
    raise ImportError("mx_rec.keras needs Keras 3 on its TensorFlow backend; set KERAS_BACKEND=tensorflow")

AnyVariable = Union[keras.Variable, Variable]  # a model has Keras's variables, and an archive or a tape TensorFlow's
Logs = Dict[str, Any]  # tensors, numbers or nested logs, by metric name

# Classes that Keras or TensorFlow does not export.
CallContext = Any  # the state of an outermost layer call, whose layer is its `entry_layer`
EpochIterator = Any  # yields the steps of `fit`, `evaluate` and `predict`
PolymorphicFunction = Any  # the result of `tf.function`
WeightStore = Any  # maps names to the saved arrays of one layer

_LOOP_NAMES = ("fit", "evaluate", "predict")
_TRAINER_MODULE = "keras.src.backend.tensorflow.trainer"


class WrappedVariable(keras.Variable):
    """A Keras weight around an existing variable. An optimizer passes its gradient to `assign`, unchanged."""

    def __init__(self, variable: Variable, name: str) -> None:
        self._wrapped_variable = variable
        super().__init__("zeros", tuple(variable.shape), variable.dtype.name, autocast=False, name=name)
        self.overwrite_with_gradient = True

    def _initialize(self, initial_value: object) -> None:
        self._value = self._wrapped_variable


def is_table(variable: AnyVariable) -> bool:
    """Returns whether `variable` represents a table."""
    return isinstance(variable, (WrappedVariable, TableVariable))


def has_tables(variables: Iterable[AnyVariable]) -> bool:
    return any(map(is_table, variables))


def get_backend_variable(variable: AnyVariable) -> Variable:
    """Returns the `tf.Variable` behind a Keras variable, or None while Keras defers its creation."""
    return variable._value if isinstance(variable, keras.Variable) else variable


def is_initialized(variable: AnyVariable) -> bool:
    """Returns whether `variable` has a value. Call it in eager mode.

    A variable that a `tf.function` creates has none until the first trace ends.
    """
    backend_variable = get_backend_variable(variable)
    return backend_variable is not None and bool(tf.raw_ops.VarIsInitializedOp(resource=backend_variable.handle))


def disable_input_conversion(layer: keras.Layer) -> None:
    """Makes `layer` receive its arguments unchanged. Keras would turn a list of ids into a list of tensors."""
    layer._convert_input_args = False
    layer._allow_non_tensor_positional_args = True


def list_layers(model: keras.Layer) -> List[keras.Layer]:
    """Returns `model` and all layers that are nested in it."""
    return list(model._flatten_layers())


def get_call_context() -> Optional[CallContext]:
    """Returns the state of this thread's outermost layer call, or None outside of any."""
    return global_state.get_global_attribute("current_call_ctx")


def has_global_seed() -> bool:
    """Returns whether `keras.utils.set_random_seed` was called since the last `clear_session`."""
    return global_state.get_global_attribute("global_random_seed") is not None


def count_name_use(name: str) -> int:
    """Returns the number of earlier calls with `name` since the last `clear_session`."""
    counts = global_state.get_global_attribute("mx_rec_layer_name_counts", {}, set_to_default=True)
    counts[name] = counts.get(name, -1) + 1
    return int(counts[name])


def get_optimizer_targets(optimizer: keras.Optimizer) -> List[keras.Variable]:
    """Returns the variables that `optimizer` was built for."""
    return list(optimizer._trainable_variables)


def get_learning_rate_variable(optimizer: keras.Optimizer) -> Optional[keras.Variable]:
    """Returns the variable of the learning rate, or None if the learning rate is a schedule or a function."""
    return optimizer._learning_rate if isinstance(optimizer._learning_rate, keras.Variable) else None


def flatten_logs(model: keras.Model, logs: Logs) -> Structure:
    """Converts a dict of metrics into the result of `train_on_batch(return_dict=False)`."""
    return model._flatten_metrics_in_order(logs)


def get_element_spec(epoch_iterator: EpochIterator) -> Structure:
    return epoch_iterator._get_iterator().element_spec


def end_epoch(epoch_iterator: EpochIterator) -> None:
    """Makes `epoch_iterator` yield no further step until the next epoch."""
    epoch_iterator._epoch_iterator = iter(())


def trace_op_types(archive: keras.export.ExportArchive) -> Set[str]:
    """Traces the endpoints of `archive`, and returns the types of their ops, including those of nested functions."""
    op_types: Set[str] = set()
    for name in archive._endpoint_names:
        endpoint = archive._get_concrete_fn(name)
        concrete_function = endpoint if hasattr(endpoint, "graph") else endpoint.get_concrete_function()
        graph_def = concrete_function.graph.as_graph_def()
        op_types.update(node.op for node in graph_def.node)
        op_types.update(node.op for function in graph_def.library.function for node in function.node_def)
    return op_types


def save_backup_weights(callback: keras.callbacks.BackupAndRestore) -> None:
    """Runs the part of a `BackupAndRestore` save that is collective."""
    callback.model.save_weights(callback._weights_path)


@contextlib.contextmanager
def observe_eager_ops(callback: Callable[..., None]) -> Iterator[None]:
    """Calls `callback(op_type, inputs, attributes, outputs, op_name=..., graph=...)` for this thread's ops."""
    op_callbacks = import_module("tensorflow.python.framework.op_callbacks")
    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


# The rest of this module inspects the call stack. A layer that is created in `build()` first exists in the middle of
# `fit`, too late for any patch to have seen that call start.


class RunningLoop(NamedTuple):
    """A call of `fit`, `evaluate` or `predict` that is in progress."""

    name: str  # "fit", "evaluate" or "predict"
    model: keras.Model
    callbacks: keras.callbacks.CallbackList  # None until the loop has created it
    epoch_iterator: EpochIterator


def _iterate_frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _iterate_receivers() -> Iterator[Any]:
    """Yields the `self` of each method on the stack, innermost first."""
    return (frame.f_locals.get("self") for frame in _iterate_frames() if frame.f_code.co_varnames[:1] == ("self",))


def find_running_loop() -> Optional[RunningLoop]:
    """Returns the innermost call of Keras's `fit`, `evaluate` or `predict`."""
    for frame in _iterate_frames():
        name = frame.f_code.co_name
        if name in _LOOP_NAMES and frame.f_globals.get("__name__") == _TRAINER_MODULE:
            values = frame.f_locals
            callbacks = values["callbacks"] if isinstance(values["callbacks"], keras.callbacks.CallbackList) else None
            return RunningLoop(name, values["self"], callbacks, values.get("epoch_iterator"))
    return None


def _is_xla_function(candidate: Any) -> bool:
    return isinstance(candidate, tensorflow.types.experimental.PolymorphicFunction) and bool(candidate._jit_compile)


def _disable_function_xla(function: PolymorphicFunction) -> None:
    """Turns `jit_compile` off for a `tf.function`, including the trace that is in progress."""
    function._jit_compile = False
    for options in (function._variable_creation_config, function._no_variable_creation_config):
        if options is not None:
            options.attributes.pop("_XlaMustCompile", None)


def disable_model_xla() -> None:
    """Turns XLA off for the model that is being traced, as `compile` would have if the table had existed then."""
    for receiver in _iterate_receivers():
        if isinstance(receiver, keras.Model):
            receiver.jit_compile = False
        elif _is_xla_function(receiver) and receiver.python_function.__module__.startswith("keras."):
            _disable_function_xla(receiver)


def reject_keras_2(ids: object = None) -> None:
    """Raises TypeError inside a Keras 2 layer or model, which does not track the weights of a Keras 3 layer."""
    legacy_keras = sys.modules.get("tf_keras")
    if legacy_keras is None:
        return
    is_legacy_input = type(ids).__module__.startswith("tf_keras.")
    if is_legacy_input or any(isinstance(receiver, legacy_keras.layers.Layer) for receiver in _iterate_receivers()):
        raise TypeError(
            "mx_rec.keras.Embedding is a Keras 3 layer, and a Keras 2 (tf_keras) model would never update its rows; "
            "build the model with `import keras` and without TF_USE_LEGACY_KERAS, or use create_table and sparse_lookup"
        )
