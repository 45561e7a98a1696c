"""The device's activation functions."""

import math

from mx_rec.tf.types import Tensor, TensorLike, tf


def gelu(x: TensorLike) -> Tensor:
    """Returns the tanh approximation of the Gaussian error linear unit.

    Args:
        x: A floating-point tensor.
    """
    x = tf.convert_to_tensor(x)
    return 0.5 * x * (1 + tf.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
