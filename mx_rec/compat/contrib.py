"""The parts of `tf.contrib` that recommendation scripts use, for TensorFlow 2."""

import functools
import json
import types
from typing import Any, Callable, Dict, NoReturn, Optional, Union

from mx_rec.common.validation import check_choice, check_number
from mx_rec.tf.types import DType, Tensor, TensorLike, tf

Initializer = Callable[..., Tensor]
Regularizer = Callable[[Tensor], Optional[Tensor]]

_FAN_MODES = ["FAN_IN", "FAN_OUT", "FAN_AVG"]
_TRUNCATED_VARIANCE_FACTOR = 1.3  # tf.contrib's approximate correction for truncating at two standard deviations
_TRUNCATED_VARIANCE = 0.87962566103423978**2  # the exact value, by which tf.variance_scaling_initializer divides


class HParams:
    """Hyperparameters as attributes. `values()` has only those passed to the constructor or to `add_hparam`.

    Args:
        **hyperparameters: The initial names and values.
    """

    def __init__(self, **hyperparameters: Any) -> None:
        self._names: Dict[str, None] = {}
        for name, value in hyperparameters.items():
            self.add_hparam(name, value)

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def __repr__(self) -> str:
        return f"HParams({self.values()})"

    def add_hparam(self, name: str, value: object) -> None:
        """Adds the hyperparameter `name` with `value`. Raises ValueError if the name is in use."""
        if getattr(self, name, None) is not None:
            raise ValueError(f"the hyperparameter name {name!r} is already in use")
        self._names[name] = None
        setattr(self, name, value)

    def set_hparam(self, name: str, value: object) -> None:
        """Sets the hyperparameter `name` to `value`. Raises KeyError if it does not exist."""
        if name not in self:
            raise KeyError(f"there is no hyperparameter {name!r}; the names are {list(self._names)}")
        setattr(self, name, value)

    def override_from_dict(self, values_dict: Dict[str, object]) -> "HParams":
        """Calls `set_hparam` for each item of `values_dict`, and returns this object."""
        for name, value in values_dict.items():
            self.set_hparam(name, value)
        return self

    def get(self, key: str, default: object = None) -> object:
        """Returns the hyperparameter `key`, or `default` if it does not exist."""
        return self.values().get(key, default)

    def values(self) -> Dict[str, object]:
        """Returns the hyperparameters by name."""
        return {name: getattr(self, name) for name in self._names}

    def to_json(self, **options: Any) -> str:
        """Returns `values()` as JSON. `options` are passed to `json.dumps`."""
        return json.dumps(self.values(), **options)


def _build_regularizer(scale: TensorLike, compute_norm: Callable[[Tensor], Tensor]) -> Regularizer:
    if not tf.is_tensor(scale) and check_number("scale", scale, 0) == 0:
        return lambda _: None
    return lambda weights: tf.cast(scale, weights.dtype.base_dtype) * compute_norm(weights)


def l1_regularizer(scale: TensorLike, scope: Optional[str] = None) -> Regularizer:
    """Returns a function that computes `scale * sum(abs(weights))`.

    Args:
        scale: The factor. With 0 the function returns None.
        scope: Ignored.
    """
    return _build_regularizer(scale, lambda weights: tf.reduce_sum(tf.abs(weights)))


def l2_regularizer(scale: TensorLike, scope: Optional[str] = None) -> Regularizer:
    """Returns a function that computes `scale * sum(weights**2) / 2`.

    Args:
        scale: The factor. With 0 the function returns None.
        scope: Ignored.
    """
    return _build_regularizer(scale, tf.nn.l2_loss)


def variance_scaling_initializer(
    factor: float = 2.0,
    mode: str = "FAN_IN",
    uniform: bool = False,
    seed: Optional[int] = None,
    dtype: DType = tf.float32,
) -> Initializer:
    """Returns an initializer whose variance is about `factor / fan`.

    Args:
        factor: The variance's numerator.
        mode: The fan: "FAN_IN", "FAN_OUT" or "FAN_AVG".
        uniform: Whether the distribution is uniform instead of truncated normal.
        seed: The random seed.
        dtype: The type of the values.
    """
    mode = check_choice("mode", mode, _FAN_MODES).lower()
    if uniform:
        return tf.variance_scaling_initializer(factor, mode, "uniform", seed, dtype)
    scale = factor * _TRUNCATED_VARIANCE_FACTOR * _TRUNCATED_VARIANCE
    return tf.variance_scaling_initializer(scale, mode, "truncated_normal", seed, dtype)


def xavier_initializer(uniform: bool = True, seed: Optional[int] = None, dtype: DType = tf.float32) -> Initializer:
    """Returns the Glorot initializer.

    Args:
        uniform: Whether the distribution is uniform instead of truncated normal.
        seed: The random seed.
        dtype: The type of the values.
    """
    return variance_scaling_initializer(1.0, "FAN_AVG", uniform, seed, dtype)


_DEFAULT_WEIGHTS_INITIALIZER = tf.variance_scaling_initializer(1.0, "fan_avg", "uniform")
_DEFAULT_BIASES_INITIALIZER = tf.zeros_initializer()


def fully_connected(
    inputs: TensorLike,
    num_outputs: int,
    activation_fn: Optional[Callable[[Tensor], Tensor]] = tf.nn.relu,
    normalizer_fn: Optional[Callable[..., Tensor]] = None,
    normalizer_params: Optional[Dict[str, object]] = None,
    weights_initializer: Initializer = _DEFAULT_WEIGHTS_INITIALIZER,
    weights_regularizer: Optional[Regularizer] = None,
    biases_initializer: Optional[Initializer] = _DEFAULT_BIASES_INITIALIZER,
    biases_regularizer: Optional[Regularizer] = None,
    reuse: object = None,
    *,
    trainable: bool = True,
    scope: Union[str, tf.VariableScope, None] = None,
) -> Tensor:
    """Returns the output of a dense layer whose variables are `<scope>/weights` and `<scope>/biases`.

    Args:
        inputs: A tensor whose last axis has a static length.
        num_outputs: The length of the output's last axis.
        activation_fn: Applied last. None gives a linear layer.
        normalizer_fn: Applied in place of the biases.
        normalizer_params: The keyword arguments of `normalizer_fn`.
        weights_initializer: The initializer of the weights.
        weights_regularizer: The regularizer of the weights.
        biases_initializer: The initializer of the biases. None omits them.
        biases_regularizer: The regularizer of the biases.
        reuse: As for `tf.variable_scope`.
        trainable: Whether the variables are trainable.
        scope: The variable scope, or its name.
    """
    inputs = tf.convert_to_tensor(inputs)
    get_variable = functools.partial(tf.get_variable, dtype=inputs.dtype.base_dtype, trainable=trainable)
    with tf.variable_scope(scope, "fully_connected", [inputs], reuse=reuse):
        shape = [tf.dimension_value(inputs.shape[-1]), num_outputs]
        weights = get_variable("weights", shape, initializer=weights_initializer, regularizer=weights_regularizer)
        outputs = tf.tensordot(inputs, weights, 1)
        if normalizer_fn is not None:
            outputs = normalizer_fn(outputs, **(normalizer_params or {}))
        elif biases_initializer is not None:
            outputs += get_variable("biases", shape[1:], initializer=biases_initializer, regularizer=biases_regularizer)
        return outputs if activation_fn is None else activation_fn(outputs)


class _ContribModule(types.ModuleType):
    def __getattr__(self, name: str) -> NoReturn:
        available_names = [attribute for attribute in vars(self) if not attribute.startswith("_")]
        raise AttributeError(
            f"{self.__name__}.{name} needs TensorFlow 1.15; on TensorFlow 2, mxrec run provides only {available_names}"
        )


def _build_module(name: str, *members: Any) -> types.ModuleType:
    module = _ContribModule(f"tensorflow.{name}")
    for member in members:
        setattr(module, member.__name__.rpartition(".")[2], member)
    return module


_layers = _build_module(
    "contrib.layers", fully_connected, l1_regularizer, l2_regularizer, variance_scaling_initializer, xavier_initializer
)
contrib_module = _build_module("contrib", _layers, _build_module("contrib.training", HParams))
