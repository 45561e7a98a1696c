"""Copies, sums and dot products of float32 rows, in vector instructions.

Kernels call each `vectorize_row` function as `function(dim, (arguments...))`.
"""

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from mx_rec.common.limits import MAX_DIM
from mx_rec.native.intrinsics import (
    I32,
    I64,
    Address,
    IntrinsicDefinition,
    IrArguments,
    allocate_stack_line,
    as_float32_pointer,
    jit_inline,
    make_stack_allocator,
)
from mx_rec.native.simd import LANE_COUNT, SimdContext, vectorize_row

STREAM_LANE_COUNT = 4
MIN_STREAMING_BYTES = 16 << 20  # an output of this size would only evict other data from the CPU cache

# Returns the address of stack memory for one row of any dim.
allocate_stack_row = make_stack_allocator(4 * MAX_DIM)


@vectorize_row
def copy_row(simd: SimdContext, target: ir.Value, source: ir.Value) -> None:
    simd.store(target, simd.load(source))


@vectorize_row
def fill_row(simd: SimdContext, target: ir.Value, value: ir.Value) -> None:
    simd.store(target, simd.broadcast(value))


@intrinsic
def stream_row(_: object, dim: types.Type, rows: types.BaseTuple) -> IntrinsicDefinition:
    """Copies a row like `copy_row`, but with non-temporal stores, which bypass the cache.

    The target must be aligned to `STREAM_LANE_COUNT` values, and `dim` must be a multiple of that count.
    """

    def generate_code(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: IrArguments) -> None:
        pointer_type = ir.VectorType(ir.FloatType(), STREAM_LANE_COUNT).as_pointer()
        target, source = (builder.inttoptr(row, pointer_type) for row in cgutils.unpack_tuple(builder, args[1]))
        with cgutils.for_range(builder, builder.udiv(args[0], I64(STREAM_LANE_COUNT))) as loop:
            value = builder.load(builder.gep(source, [loop.index]), align=4)
            store = builder.store(value, builder.gep(target, [loop.index]), align=4 * STREAM_LANE_COUNT)
            store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))

    return types.void(types.int64, rows), generate_code


# An accumulator is accessed in whole vectors, so it must come from `allocate_stack_row`.


@vectorize_row
def clear_accumulator(simd: SimdContext, accumulator: ir.Value) -> None:
    simd.unmasked.store(accumulator, simd.unmasked.load(accumulator).full_like(0.0))


@vectorize_row
def initialize_accumulator(simd: SimdContext, accumulator: ir.Value, source: ir.Value) -> None:
    simd.unmasked.store(accumulator, simd.load(source))


@vectorize_row
def add_row(simd: SimdContext, accumulator: ir.Value, source: ir.Value) -> None:
    simd.unmasked.store(accumulator, simd.unmasked.load(accumulator) + simd.load(source))


@vectorize_row
def add_four_rows(simd: SimdContext, accumulator: ir.Value, *sources: ir.Value) -> None:
    a, b, c, d = (simd.load(source) for source in sources)
    simd.unmasked.store(accumulator, simd.unmasked.load(accumulator) + ((a + b) + (c + d)))


@vectorize_row
def add_scaled_row(simd: SimdContext, accumulator: ir.Value, source: ir.Value, factor: ir.Value) -> None:
    simd.unmasked.store(accumulator, simd.unmasked.load(accumulator) + simd.load(source) * simd.broadcast(factor))


@vectorize_row
def _add_products(simd: SimdContext, lane_sums: ir.Value, left: ir.Value, right: ir.Value) -> None:
    sums = simd.first_vector.load(lane_sums) + simd.load(left, masked_value=0.0) * simd.load(right)
    simd.first_vector.store(lane_sums, sums)


@jit_inline
def compute_dot_product(dim: int, left: Address, right: Address) -> np.float32:
    buffer = allocate_stack_line()
    clear_accumulator(LANE_COUNT, (buffer,))
    _add_products(dim, (buffer, left, right))
    lane_sums = as_float32_pointer(buffer)
    total = np.float32(0)
    for lane in range(0, LANE_COUNT, 4):
        total += (lane_sums[lane] + lane_sums[lane + 1]) + (lane_sums[lane + 2] + lane_sums[lane + 3])
    return total
