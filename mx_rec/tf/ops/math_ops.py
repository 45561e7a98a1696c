"""`MathOps` on TensorFlow tensors."""

from mx_rec.numerics.math_ops import MathOps
from mx_rec.tf.types import Tensor, tf

_LOW_32_BITS = 0xFFFFFFFF


class TensorFlowMathOps(MathOps):
    """Builds built-in ops on float32 tensors.

    A bit pattern is the low 32 bits of an int64, whose upper bits are ignored. It is not an int32, because TensorFlow
    runs int32 arithmetic on the host even if the op is placed on a GPU.
    """

    def sqrt(self, x: Tensor) -> Tensor:
        return tf.math.sqrt(x)

    def pow(self, x: Tensor, y: Tensor) -> Tensor:
        return tf.math.pow(x, y)

    def floor(self, x: Tensor) -> Tensor:
        return tf.math.floor(x)

    def ceil(self, x: Tensor) -> Tensor:
        return tf.math.ceil(x)

    def minimum(self, x: Tensor, y: Tensor) -> Tensor:
        return tf.math.minimum(x, y)

    def maximum(self, x: Tensor, y: Tensor) -> Tensor:
        return tf.math.maximum(x, y)

    def where(self, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return tf.where_v2(condition, x, y)

    def bitwise_and(self, bits: Tensor, mask: int) -> Tensor:
        return tf.bitwise.bitwise_and(bits, tf.constant(mask, tf.int64))

    def bitwise_xor(self, x: Tensor, y: Tensor) -> Tensor:
        return tf.bitwise.bitwise_xor(x, y)

    def shift_right(self, bits: Tensor, count: int) -> Tensor:
        return tf.bitwise.right_shift(self.bitwise_and(bits, _LOW_32_BITS), tf.constant(count, tf.int64))

    def bitcast_to_bits(self, x: Tensor) -> Tensor:
        return tf.cast(tf.bitcast(x, tf.int32), tf.int64)

    def bitcast_to_float(self, bits: Tensor) -> Tensor:
        return tf.bitcast(tf.cast(bits, tf.int32), tf.float32)

    def convert_to_float(self, bits: Tensor) -> Tensor:
        return tf.cast(tf.cast(bits, tf.int32), tf.float32)
