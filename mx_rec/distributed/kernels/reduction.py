"""The all-reduce of a dense array. Values are combined in rank order, so every rank and run gets the same bits."""

from typing import Callable, Dict

import numpy as np

from mx_rec.distributed.kernels.interop import make_view_type
from mx_rec.distributed.kernels.request import (
    FAILED,
    FINISHED,
    SENDING,
    add_report,
    allocate_buffer,
    allocate_frame_output,
    as_request,
    get_part,
    reserve_scratch,
)
from mx_rec.native.call_frame import get_input, get_output
from mx_rec.native.intrinsics import (
    Address,
    Pointer,
    as_float32_pointer,
    as_float64_pointer,
    as_int32_pointer,
    as_int64_pointer,
    call_address,
    copy_memory,
    define_struct,
    jit_unspecialized,
    make_struct_cast,
)

REDUCTIONS = ("sum", "mean", "max", "min", "prod")
UNEQUAL_SIZES = -1  # the status of the only report

_REDUCTION = define_struct(
    "item_bytes",
    "combine_function",  # one of `COMBINE_KERNELS`
    "operation",  # an index in `REDUCTIONS`
    "upcast_function",  # this and `downcast_function` are set for float16, which is accumulated in float32
    "downcast_function",
    "min_scatter_bytes",  # the size from which an array takes a reduce-scatter and an all-gather
    "skips_empty_parts",  # whether ranks with an empty array take no part; it implies a single round
)
_as_reduction = make_struct_cast(_REDUCTION)
ReductionView = make_view_type(_REDUCTION)

_MEAN = REDUCTIONS.index("mean")
_MAX = REDUCTIONS.index("max")
_MIN = REDUCTIONS.index("min")
_PRODUCT = REDUCTIONS.index("prod")
_BLOCK_SIZE = 4096  # in elements; the accumulator stays in the CPU cache while all parts are added to it


@jit_unspecialized
def _combine_arrays(accumulator: Pointer, part: Pointer, count: int, operation: int) -> None:
    if operation == _MAX:
        for index in range(count):
            is_kept = accumulator[index] >= part[index] or accumulator[index] != accumulator[index]  # or is NaN
            accumulator[index] = accumulator[index] if is_kept else part[index]
    elif operation == _MIN:
        for index in range(count):
            is_kept = accumulator[index] <= part[index] or accumulator[index] != accumulator[index]
            accumulator[index] = accumulator[index] if is_kept else part[index]
    elif operation == _PRODUCT:
        for index in range(count):
            accumulator[index] *= part[index]
    else:
        for index in range(count):
            accumulator[index] += part[index]


def _combine_float32(accumulator: Address, part: Address, count: int, operation: int, divisor: int) -> int:
    values = as_float32_pointer(accumulator)
    if not divisor:
        _combine_arrays(values, as_float32_pointer(part), count, operation)
        return 0
    for index in range(count):
        values[index] /= np.float32(divisor)
    return 0


def _combine_float64(accumulator: Address, part: Address, count: int, operation: int, divisor: int) -> int:
    values = as_float64_pointer(accumulator)
    if not divisor:
        _combine_arrays(values, as_float64_pointer(part), count, operation)
        return 0
    for index in range(count):
        values[index] /= divisor
    return 0


def _combine_int32(accumulator: Address, part: Address, count: int, operation: int, _: int) -> int:
    _combine_arrays(as_int32_pointer(accumulator), as_int32_pointer(part), count, operation)
    return 0


def _combine_int64(accumulator: Address, part: Address, count: int, operation: int, _: int) -> int:
    _combine_arrays(as_int64_pointer(accumulator), as_int64_pointer(part), count, operation)
    return 0


# By the name of the array's type. Each combines `part` into `accumulator`, or else divides that by a nonzero `divisor`.
COMBINE_KERNELS: Dict[str, Callable[..., int]] = {
    "float16": _combine_float32,
    "float32": _combine_float32,
    "float64": _combine_float64,
    "int32": _combine_int32,
    "int64": _combine_int64,
}


@jit_unspecialized
def _reduce_parts(request: Address, result: Address, count: int) -> bool:
    """Reduces the received parts into the `count` elements at `result`, and returns whether it succeeded."""
    reduction = _as_reduction(as_request(request).context)
    item_bytes = reduction.item_bytes
    for rank in range(as_request(request).rank_count):
        byte_count = get_part(request, rank).receive_bytes
        if byte_count != count * item_bytes and not (reduction.skips_empty_parts and not (byte_count and count)):
            add_report(request, 0, UNEQUAL_SIZES, 0, 0)
            return False
    float32_buffers = reserve_scratch(request, 8 * _BLOCK_SIZE if reduction.upcast_function else 0)
    if not float32_buffers:
        return False
    for start in range(0, count, _BLOCK_SIZE):
        size = min(_BLOCK_SIZE, count - start)
        accumulator = float32_buffers if reduction.upcast_function else result + item_bytes * start
        part_count = 0
        for rank in range(as_request(request).rank_count):
            if not get_part(request, rank).receive_bytes:
                continue
            part = get_part(request, rank).receive_address + item_bytes * start
            if reduction.upcast_function:
                float32_part = float32_buffers + 4 * _BLOCK_SIZE if part_count else accumulator
                call_address(reduction.upcast_function, (float32_part, part, size))
                part = float32_part
            elif not part_count:
                copy_memory(accumulator, part, item_bytes * size)
            if part_count:
                call_address(reduction.combine_function, (accumulator, part, size, reduction.operation, 0))
            part_count += 1
        if reduction.operation == _MEAN:
            call_address(reduction.combine_function, (accumulator, 0, size, 0, part_count))
        if reduction.upcast_function:
            call_address(reduction.downcast_function, (result + item_bytes * start, accumulator, size))
    return True


@jit_unspecialized
def _send_array(request: Address, source: Address, count: int, is_scattered: int) -> int:
    """Sets each rank's part to a copy of the array, or to the rank's slice of it. A send may outlive the op."""
    item_bytes = _as_reduction(as_request(request).context).item_bytes
    rank_count = as_request(request).rank_count
    copy = allocate_buffer(request, count * item_bytes)
    if not copy:
        return FAILED
    copy_memory(copy, source, count * item_bytes)
    for rank in range(rank_count):
        start = count * rank // rank_count if is_scattered else 0
        stop = count * (rank + 1) // rank_count if is_scattered else count
        get_part(request, rank).send_address = copy + item_bytes * start
        get_part(request, rank).send_bytes = item_bytes * (stop - start)
    return SENDING


def all_reduce(request_address: Address) -> int:
    """Reduces the input over the ranks, into a flat output of the same size."""
    request = as_request(request_address)
    reduction = _as_reduction(request.context)
    values = get_input(request.frame, 0)
    count = values.size
    item_bytes = reduction.item_bytes
    if request.round_index == 0:
        is_large = count * item_bytes >= reduction.min_scatter_bytes
        request.kernel_state = is_large and request.rank_count > 2 and not reduction.skips_empty_parts
        if not allocate_frame_output(request_address, 0, count, 0):
            return FAILED
        return _send_array(request_address, values.data, count, request.kernel_state)
    result = get_output(request.frame).data
    if request.round_index == 1:
        start = count * request.rank // request.rank_count if request.kernel_state else 0
        stop = count * (request.rank + 1) // request.rank_count if request.kernel_state else count
        if not _reduce_parts(request_address, result + item_bytes * start, stop - start):
            return FAILED
        if not request.kernel_state:
            return FINISHED
        return _send_array(request_address, result + item_bytes * start, stop - start, 0)
    for rank in range(request.rank_count):
        start = count * rank // request.rank_count
        byte_count = item_bytes * (count * (rank + 1) // request.rank_count - start)
        if get_part(request_address, rank).receive_bytes != byte_count:
            return add_report(request_address, 0, UNEQUAL_SIZES, 0, 0)
        copy_memory(result + item_bytes * start, get_part(request_address, rank).receive_address, byte_count)
    return FINISHED
