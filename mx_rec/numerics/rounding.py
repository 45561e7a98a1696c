"""The 16-bit float formats, and stochastic rounding to them. Arithmetic is always in float32."""

from typing import NamedTuple

from mx_rec.numerics.math_ops import MathOps, Vector

EXPONENT_MASK = 0x7F800000  # of a float32


class Float16Format(NamedTuple):
    """A format in which rows are stored or sent."""

    name: str
    relative_step: float  # the distance between neighbouring values in the binade [1, 2)
    min_binade: float  # the distance does not shrink below this magnitude
    max_value: float

    def __repr__(self) -> str:
        return self.name


FLOAT16 = Float16Format("float16", 2.0**-10, 2.0**-14, 65504.0)
BFLOAT16 = Float16Format("bfloat16", 2.0**-7, 2.0**-100, 255 * 2.0**120)
FLOAT16_FORMATS = {FLOAT16.name: FLOAT16, BFLOAT16.name: BFLOAT16}


def get_binade(ops: MathOps, values: Vector) -> Vector:
    """Returns the largest power of two that is not above the magnitude of each value."""
    return ops.bitcast_to_float(ops.bitwise_and(ops.bitcast_to_bits(values), EXPONENT_MASK))


def round_stochastically(
    ops: MathOps, values: Vector, noise: Vector, relative_step: Vector, min_binade: Vector
) -> Vector:
    """Rounds `values` up or down to a 16-bit format, so that the expected result is the value itself.

    Args:
        ops: Computes on the vectors.
        values: The float32 values.
        noise: Uniform on (-1, 1).
        relative_step: The format's.
        min_binade: The format's.
    """
    step = ops.maximum(get_binade(ops, values), min_binade) * relative_step
    lower = ops.floor(values / step)
    return (lower + ops.ceil(values / step - lower - (noise * 0.5 + 0.5))) * step
