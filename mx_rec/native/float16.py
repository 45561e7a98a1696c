"""Conversions between float32 and the 16-bit formats, which are only stored and sent. They round to nearest even."""

import ctypes

import numpy as np
from llvmlite import ir

from mx_rec.native.intrinsics import Address
from mx_rec.native.kernel_cache import get_function_address
from mx_rec.native.simd import SimdContext, vectorize_row
from mx_rec.numerics.rounding import BFLOAT16, EXPONENT_MASK, FLOAT16, Float16Format, get_binade

_MAGNITUDE_MASK = 0x7FFFFFFF


@vectorize_row
def _convert_to_float16(simd: SimdContext, target: ir.Value, source: ir.Value) -> None:
    values = simd.load(source)
    bits = simd.bitcast_to_bits(values)
    magnitude = simd.minimum(simd.bitcast_to_float(bits & _MAGNITUDE_MASK), values.full_like(2.0**16))
    binade = simd.maximum(get_binade(simd, magnitude), values.full_like(FLOAT16.min_binade))
    # Adding this offset makes the CPU round to the nearest float16 step, and the sum's low bits count the steps.
    offset = binade * 2.0**13
    step_count = simd.bitcast_to_bits(magnitude + offset) - simd.bitcast_to_bits(offset)
    finite_bits = (simd.bitcast_to_bits(binade) >> 13) - (113 << 10) + step_count
    unsigned_bits = simd.where(values.is_nan(), (bits >> 13) & 0x1FF | 0x7E00, finite_bits)
    simd.store_uint16(target, unsigned_bits | (bits >> 16) & 0x8000)


@vectorize_row
def _convert_from_float16(simd: SimdContext, target: ir.Value, source: ir.Value) -> None:
    bits = simd.load_uint16(source)
    unsigned_bits = bits & 0x7FFF
    bits_as_float = simd.convert_to_float(unsigned_bits)
    non_finite_bits = unsigned_bits << 13 | EXPONENT_MASK
    rebiased_bits = simd.where(bits_as_float > 0x7BFF, non_finite_bits, (unsigned_bits << 13) + (112 << 23))
    subnormal_bits = simd.bitcast_to_bits(bits_as_float * 2.0**-24)
    magnitude_bits = simd.where(bits_as_float > 0x3FF, rebiased_bits, subnormal_bits)
    simd.store(target, simd.bitcast_to_float(magnitude_bits | (bits & 0x8000) << 16))


@vectorize_row
def _convert_to_bfloat16(simd: SimdContext, target: ir.Value, source: ir.Value) -> None:
    values = simd.load(source)
    bits = simd.bitcast_to_bits(values)
    simd.store_uint16(target, simd.where(values.is_nan(), bits | 1 << 22, bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


@vectorize_row
def _convert_from_bfloat16(simd: SimdContext, target: ir.Value, source: ir.Value) -> None:
    simd.store(target, simd.bitcast_to_float(simd.load_uint16(source) << 16))


def _downcast_float16(target: Address, source: Address, value_count: int) -> int:
    _convert_to_float16(value_count, (target, source))
    return 0


def _upcast_float16(target: Address, source: Address, value_count: int) -> int:
    _convert_from_float16(value_count, (target, source))
    return 0


def _downcast_bfloat16(target: Address, source: Address, value_count: int) -> int:
    _convert_to_bfloat16(value_count, (target, source))
    return 0


def _upcast_bfloat16(target: Address, source: Address, value_count: int) -> int:
    _convert_from_bfloat16(value_count, (target, source))
    return 0


_DOWNCAST_FUNCTIONS = {FLOAT16: _downcast_float16, BFLOAT16: _downcast_bfloat16}
_UPCAST_FUNCTIONS = {FLOAT16: _upcast_float16, BFLOAT16: _upcast_bfloat16}
_ConversionFunction = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


def get_downcast_address(float16_format: Float16Format) -> Address:
    """Returns the address of the C function `(target, source, value_count)` that converts float32s to the format."""
    return get_function_address(_DOWNCAST_FUNCTIONS[float16_format])


def get_upcast_address(float16_format: Float16Format) -> Address:
    """Returns the address of the C function `(target, source, value_count)` that converts the format to float32s."""
    return get_function_address(_UPCAST_FUNCTIONS[float16_format])


def downcast(float16_format: Float16Format, values: np.ndarray, output: np.ndarray) -> np.ndarray:
    """Converts float32s to a 16-bit format, and returns `output`.

    Args:
        float16_format: The format of `output`.
        values: A contiguous float32 array with at least `output.size` elements.
        output: A contiguous array of 16-bit elements.
    """
    _ConversionFunction(get_downcast_address(float16_format))(output.ctypes.data, values.ctypes.data, output.size)
    return output


def upcast(float16_format: Float16Format, values: np.ndarray, output: np.ndarray) -> np.ndarray:
    """Converts values of a 16-bit format to float32s, and returns `output`.

    Args:
        float16_format: The format of `values`.
        values: A contiguous array of 16-bit elements.
        output: A contiguous float32 array with at least `values.size` elements.
    """
    _ConversionFunction(get_upcast_address(float16_format))(output.ctypes.data, values.ctypes.data, values.size)
    return output
