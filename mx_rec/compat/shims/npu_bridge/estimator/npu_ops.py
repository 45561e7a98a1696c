"""The device's ops, built from TensorFlow's."""

from typing import Optional

from mx_rec.tf.types import Operation, Tensor, TensorLike, tf


def dropout(
    x: TensorLike,
    keep_prob: TensorLike,
    noise_shape: TensorLike = None,
    seed: Optional[int] = None,
    name: Optional[str] = None,
) -> Tensor:
    """Returns `x` with random elements set to zero, and the others divided by `keep_prob`.

    Args:
        x: A floating-point tensor.
        keep_prob: The probability that an element is kept.
        noise_shape: The shape of the random mask, which is broadcast to that of `x`.
        seed: The op's random seed.
        name: The op's name.
    """
    return tf.nn.dropout(x, rate=1 - keep_prob, noise_shape=noise_shape, seed=seed, name=name)


def initialize_system(name: Optional[str] = None) -> Operation:
    """Returns a no-op, because MPI is initialized before the script starts.

    Args:
        name: The op's name.
    """
    return tf.no_op(name)


def shutdown_system(name: Optional[str] = None) -> Operation:
    """Returns a no-op, because MPI is finalized at exit.

    Args:
        name: The op's name.
    """
    return tf.no_op(name)
