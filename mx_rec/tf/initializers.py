"""Converts a TensorFlow or Keras initializer into a distribution from which each key's row is sampled."""

from typing import NamedTuple, Optional, Tuple

import numpy as np

from mx_rec.common.validation import INT64_MIN, check_integer, make_argument_error
from mx_rec.numerics.initializers import Distribution, Initializer, compute_variance_scaling

_ALLOWED = "a zeros, ones, constant, random-uniform, random-normal, truncated-normal or variance-scaling initializer"
_FRAMEWORK_PACKAGES = ("tensorflow", "tensorflow_core", "keras", "tf_keras")


class RecoveredInitializer(NamedTuple):
    """The initializer of a dense variable, as recovered from the ops that compute its initial value."""

    initializer: Initializer
    row_count: int
    values: Optional[np.ndarray] = None  # all rows, if they are a constant in the graph


def _get_builtin_class_name(initializer: object) -> Optional[str]:
    """Returns the name of the class whose `__call__` the initializer uses, or None if that class is not built in."""
    for cls in type(initializer).__mro__:
        if "__call__" in vars(cls):
            return cls.__name__ if cls.__module__.partition(".")[0] in _FRAMEWORK_PACKAGES else None
    return None


def _parse_constant(value: object, dim: int) -> Tuple[float, ...]:
    values = np.asarray(value, np.float64)
    if values.size != 1 and values.shape not in ((dim,), (1, dim)):
        raise ValueError(
            f"emb_initializer must hold one value or {dim}, one per column, but holds an array of shape "
            f"{values.shape}; load pretrained rows with the table's assign()"
        )
    return tuple(values.reshape(-1).tolist())


def _parse_distribution(initializer: object, dim: int, row_count: int) -> Initializer:
    """Returns the distribution of `initializer`, without its seed."""
    class_name = _get_builtin_class_name(initializer)
    attributes = getattr(initializer, "__dict__", {})
    if class_name in ("Zeros", "Ones", "Constant"):
        value = attributes.get("value", 1.0 if class_name == "Ones" else 0.0)
        return Initializer(Distribution.CONSTANT, _parse_constant(value, dim))
    if class_name == "RandomUniform":
        low = float(attributes["minval"])
        high = 1.0 if attributes["maxval"] is None else float(attributes["maxval"])
        return Initializer(Distribution.UNIFORM, ((low + high) / 2,), (high - low) / 2)
    if class_name in ("RandomNormal", "TruncatedNormal"):
        distribution = Distribution.NORMAL if class_name == "RandomNormal" else Distribution.TRUNCATED_NORMAL
        return Initializer(distribution, (float(attributes["mean"]),), float(attributes["stddev"]))
    if class_name == "VarianceScaling":
        distribution, scale = compute_variance_scaling(
            attributes["scale"], attributes["mode"], attributes["distribution"], row_count, dim
        )
        return Initializer(distribution, (0.0,), scale)
    raise make_argument_error("emb_initializer", initializer, _ALLOWED)


def parse_initializer(initializer: object, dim: int, factor: float, row_count: Optional[int] = None) -> Initializer:
    """Returns the distribution of a `[row_count, dim]` matrix, times `factor`. `row_count` defaults to `dim`."""
    if isinstance(initializer, RecoveredInitializer):
        return initializer.initializer
    if isinstance(initializer, type):
        raise make_argument_error("emb_initializer", initializer, f"an instance, such as {initializer.__name__}()")
    distribution, location, scale, _ = _parse_distribution(initializer, dim, row_count or dim)
    attributes = getattr(initializer, "__dict__", {})
    if not np.isfinite([*location, scale]).all():
        raise make_argument_error("emb_initializer", attributes, "made of finite numbers")
    # Without a seed argument, Keras 3 sets `seed` to a random value, which differs between processes.
    seed = attributes.get("_init_seed", attributes.get("seed"))
    seed = 0 if seed is None else check_integer("emb_initializer's seed", seed, INT64_MIN, 2**64)
    return Initializer(distribution, tuple(factor * value for value in location), factor * scale, seed)
