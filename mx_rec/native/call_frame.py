"""The calling convention of kernels: `status = kernel(frame)`. `ops/bridge.h` declares the same structs for C."""

import ctypes
from typing import Sequence, Tuple

import numpy as np

from mx_rec.common.limits import MAX_AXIS_COUNT
from mx_rec.native.intrinsics import (
    Address,
    Struct,
    call_address,
    define_struct,
    get_field_offset,
    jit_function,
    jit_inline,
    make_struct_cast,
)

TENSOR = define_struct("data", "size", "rank", ("dims", MAX_AXIS_COUNT))
CALL_FRAME = define_struct(
    "context",  # the address of the struct that the kernel operates on
    "step",  # identifies the run of the graph
    "allocate",  # the address of a function (frame, output index), or 0 if the caller has allocated the output
    "input_count",
    "inputs",  # the address of an array of TENSOR
    "outputs",
    "actual",  # this and `expected` are the details of a non-zero status
    "expected",
    ("scratch", 2),  # passes values from a kernel to its parallel tasks
)
as_call_frame = make_struct_cast(CALL_FRAME)
_as_tensor = make_struct_cast(TENSOR)

_TENSOR_BYTES = TENSOR.itemsize
_TENSOR_WORDS = TENSOR.itemsize // 8
_FRAME_WORDS = CALL_FRAME.itemsize // 8
_ACTUAL_WORD = get_field_offset(CALL_FRAME, "actual") // 8
_EXPECTED_WORD = get_field_offset(CALL_FRAME, "expected") // 8
_KernelFunction = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)


@jit_inline
def get_input(frame: Address, index: int) -> Struct:
    return _as_tensor(as_call_frame(frame).inputs + index * _TENSOR_BYTES)


@jit_inline
def get_output(frame: Address) -> Struct:
    return _as_tensor(as_call_frame(frame).outputs)


@jit_inline
def get_output_at(frame: Address, index: int) -> Struct:
    return _as_tensor(as_call_frame(frame).outputs + index * _TENSOR_BYTES)


@jit_function
def allocate_output(frame: Address, size: int) -> Address:
    """Allocates `size` elements for the output, whose shape must be set. Returns their address, or 0 on failure."""
    output = get_output(frame)
    output.size = size
    if as_call_frame(frame).allocate:
        call_address(as_call_frame(frame).allocate, (frame, 0))
    return output.data


@jit_inline
def report_status(frame: Address, status: int, actual: int, expected: int) -> int:
    """Stores the details of `status` in the frame, and returns `status`."""
    as_call_frame(frame).actual = actual
    as_call_frame(frame).expected = expected
    return status


def call_kernel(
    kernel_address: Address, context_address: Address, inputs: Sequence[np.ndarray], output: np.ndarray, step: int
) -> Tuple[int, int, int]:
    """Calls a kernel from Python, without the GIL.

    Args:
        kernel_address: The compiled kernel.
        context_address: The frame's `context`.
        inputs: Contiguous arrays, which the kernel sees as one-dimensional.
        output: A contiguous array of the size of the kernel's result.
        step: The frame's `step`.

    Returns:
        The status, and the frame's `actual` and `expected`.
    """
    input_count = len(inputs)
    buffer = (ctypes.c_int64 * (_FRAME_WORDS + _TENSOR_WORDS * (input_count + 1)))()
    frame = ctypes.addressof(buffer)
    inputs_address = frame + CALL_FRAME.itemsize
    outputs_address = inputs_address + input_count * _TENSOR_BYTES
    buffer[:_ACTUAL_WORD] = [context_address, step, 0, input_count, inputs_address, outputs_address]
    for index, array in enumerate([*inputs, output]):
        start = _FRAME_WORDS + index * _TENSOR_WORDS
        buffer[start : start + 4] = [array.ctypes.data, array.size, 1, array.size]
    status = _KernelFunction(kernel_address)(frame)
    return status, buffer[_ACTUAL_WORD], buffer[_EXPECTED_WORD]
