"""The distributions of new rows.

Each value is a hash of the key's seed and the column, passed through the inverse distribution function. A row therefore
does not depend on when or where it is created. Checkpoints rely on these exact bits for rows that were never trained.
"""

import enum
import math
from typing import NamedTuple, Sequence, Tuple

import numpy as np

from mx_rec.numerics.math_ops import MathOps, Vector

_TRUNCATED_NORMAL_STDDEV = 0.87962566103423978  # of a unit normal distribution that is truncated at 2
_ONE_BITS = 0x3F800000
_HALF_SQRT2_BITS = 0x3F3504F3

# M. Giles, "Approximating the erfinv function": polynomials in w = -log(1 - x^2), highest power first.
# fmt: off
_ERFINV_CENTRAL = (
    2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087,
    -0.00125372503, -0.00417768164, 0.246640727, 1.50140941,
)
_ERFINV_TAILS = (
    -0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773,
    -0.0076224613, 0.00943887047, 1.00167406, 2.83297682,
)
# fmt: on


class Distribution(enum.IntEnum):
    CONSTANT = 0
    UNIFORM = 1
    NORMAL = 2
    TRUNCATED_NORMAL = 3  # within two standard deviations


class Initializer(NamedTuple):
    """Describes `location + scale * x`, where x is uniform on (-1, 1), or normal with variance 1 before truncation."""

    distribution: Distribution
    location: Tuple[float, ...]  # one value; a constant may have one per column
    scale: float = 0.0
    seed: int = 0

    def get_parameters(self) -> np.ndarray:
        """Returns the `location`, `scale` and `truncation_bound` of the sampling functions, as float32."""
        truncation_bound = math.erf(math.sqrt(2)) if self.distribution == Distribution.TRUNCATED_NORMAL else 1.0
        return np.array([self.location[0], self.scale, truncation_bound], np.float32)


def compute_variance_scaling(
    scale: float, mode: str, distribution: str, fan_in: int, fan_out: int
) -> Tuple[Distribution, float]:
    """Returns the distribution and the `Initializer.scale` that give a variance of `scale / fan`.

    Args:
        scale: The numerator of the variance.
        mode: Selects the fan: "fan_in", "fan_out" or "fan_avg".
        distribution: "uniform" or "untruncated_normal". Any other name means a truncated normal distribution.
        fan_in: The row count of the matrix.
        fan_out: Its column count.
    """
    fans = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}
    stddev = math.sqrt(scale / fans[mode])
    if distribution == "uniform":
        return Distribution.UNIFORM, math.sqrt(3) * stddev
    if distribution == "untruncated_normal":
        return Distribution.NORMAL, stddev
    return Distribution.TRUNCATED_NORMAL, stddev / _TRUNCATED_NORMAL_STDDEV


def _apply_xorshift(ops: MathOps, bits: Vector, count: int) -> Vector:
    return ops.bitwise_xor(bits, ops.shift_right(bits, count))


def generate_uniform_noise(ops: MathOps, column_indices: Vector, low_bits: Vector, high_bits: Vector) -> Vector:
    """Returns floats that are uniform on (-1, 1): a hash of the column and the two halves of a 64-bit seed."""
    bits = column_indices * 0x61C88647 + low_bits
    bits = _apply_xorshift(ops, bits, 16) * 0x21F0AAAD
    bits = ops.bitwise_xor(_apply_xorshift(ops, bits, 15), high_bits) * 0x735A2D97
    bits = _apply_xorshift(ops, bits, 15) * 0x2C1B3C6D
    return (ops.convert_to_float(ops.shift_right(bits, 9)) + 0.5) * 2.0**-22 - 1.0


def _evaluate_polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    value = x * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        value = value * x + coefficient
    return value


def _compute_log(ops: MathOps, x: Vector) -> Vector:
    """Splits x into 2^e * m with m near 1, and sums the series of log(m) = 2 atanh((m - 1) / (m + 1))."""
    bits = ops.bitcast_to_bits(x) + (_ONE_BITS - _HALF_SQRT2_BITS)
    mantissa = ops.bitcast_to_float(ops.bitwise_and(bits, 0x7FFFFF) + _HALF_SQRT2_BITS)
    exponent = ops.convert_to_float(ops.shift_right(bits, 23) - 127)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    return exponent * math.log(2) + ratio * _evaluate_polynomial(ratio * ratio, (2 / 7, 2 / 5, 2 / 3, 2.0))


def sample_uniform(noise: Vector, location: Vector, scale: Vector) -> Vector:
    """Maps `noise`, from `generate_uniform_noise`, to a uniform distribution."""
    return noise * scale + location


def sample_normal(ops: MathOps, noise: Vector, location: Vector, scale: Vector, truncation_bound: Vector) -> Vector:
    """Maps `noise` to a normal distribution. Truncation narrows the noise to `truncation_bound` beforehand."""
    x = noise * truncation_bound
    w = 0.0 - _compute_log(ops, (1.0 - x) * (1.0 + x))
    tails = _evaluate_polynomial(ops.sqrt(w) - 3.0, _ERFINV_TAILS)
    erfinv = x * ops.where(w > 5.0, tails, _evaluate_polynomial(w - 2.5, _ERFINV_CENTRAL))
    return erfinv * math.sqrt(2) * scale + location
