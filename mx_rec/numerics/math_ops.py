"""`MathOps`, the interface through which update rules, initializers and rounding compute."""

import abc
from typing import Any

import numpy as np

# Each implementation's own array of float32 values or of 32-bit patterns. It supports +, -, * and / with another
# Vector or a Python number, and < and > on floats. Arithmetic on bit patterns wraps around.
Vector = Any


class MathOps(abc.ABC):
    """Elementwise functions of vectors.

    Code that uses only these and Python's operators is written once, and runs on NumPy arrays, on a CPU kernel's SIMD
    registers and on TensorFlow tensors. Unless it is annotated as an `int`, each argument is a `Vector`.
    """

    @abc.abstractmethod
    def sqrt(self, x: Vector) -> Vector:
        """Returns the square root of `x`."""

    @abc.abstractmethod
    def pow(self, x: Vector, y: Vector) -> Vector:
        """Returns `x` to the power of `y`."""

    @abc.abstractmethod
    def floor(self, x: Vector) -> Vector:
        """Returns `x` rounded down, as floats."""

    @abc.abstractmethod
    def ceil(self, x: Vector) -> Vector:
        """Returns `x` rounded up, as floats."""

    @abc.abstractmethod
    def minimum(self, x: Vector, y: Vector) -> Vector:
        """Returns the smaller of `x` and `y`."""

    @abc.abstractmethod
    def maximum(self, x: Vector, y: Vector) -> Vector:
        """Returns the larger of `x` and `y`."""

    @abc.abstractmethod
    def where(self, condition: Vector, x: Vector, y: Vector) -> Vector:
        """Returns `x` where `condition`, the result of a comparison, is true, and `y` elsewhere."""

    @abc.abstractmethod
    def bitwise_and(self, bits: Vector, mask: int) -> Vector:
        """Returns `bits & mask`."""

    @abc.abstractmethod
    def bitwise_xor(self, x: Vector, y: Vector) -> Vector:
        """Returns `x ^ y` for two bit patterns."""

    @abc.abstractmethod
    def shift_right(self, bits: Vector, count: int) -> Vector:
        """Returns `bits` shifted right by `count`, with zeros shifted in."""

    @abc.abstractmethod
    def bitcast_to_bits(self, x: Vector) -> Vector:
        """Returns the bit patterns of the floats `x`."""

    @abc.abstractmethod
    def bitcast_to_float(self, bits: Vector) -> Vector:
        """Returns the floats whose bit patterns are `bits`."""

    @abc.abstractmethod
    def convert_to_float(self, bits: Vector) -> Vector:
        """Returns the floats nearest to `bits`, read as signed integers."""


class NumpyMathOps(MathOps):
    """Computes on NumPy arrays of float32 and uint32."""

    def sqrt(self, x: Vector) -> Vector:
        return np.sqrt(x)

    def pow(self, x: Vector, y: Vector) -> Vector:
        return np.power(x, y)

    def floor(self, x: Vector) -> Vector:
        return np.floor(x)

    def ceil(self, x: Vector) -> Vector:
        return np.ceil(x)

    def minimum(self, x: Vector, y: Vector) -> Vector:
        return np.minimum(x, y)

    def maximum(self, x: Vector, y: Vector) -> Vector:
        return np.maximum(x, y)

    def where(self, condition: Vector, x: Vector, y: Vector) -> Vector:
        return np.where(condition, x, y)

    def bitwise_and(self, bits: Vector, mask: int) -> Vector:
        return bits & np.uint32(mask)

    def bitwise_xor(self, x: Vector, y: Vector) -> Vector:
        return x ^ y

    def shift_right(self, bits: Vector, count: int) -> Vector:
        return bits >> np.uint32(count)

    def bitcast_to_bits(self, x: Vector) -> Vector:
        return x.view(np.uint32)

    def bitcast_to_float(self, bits: Vector) -> Vector:
        return bits.view(np.float32)

    def convert_to_float(self, bits: Vector) -> Vector:
        return bits.view(np.int32).astype(np.float32)
