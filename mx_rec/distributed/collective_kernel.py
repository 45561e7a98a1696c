"""Collectives that are implemented as kernels. `kernels/request.py` has their calling convention.

A communicator may run one from a framework's op, without Python. `CollectiveKernel.run` turns it into a generator,
which any communicator can run, and which sends the same bytes.
"""

import abc
import ctypes
from typing import Callable, Generator, List, NamedTuple, Optional, Sequence, Union

import numpy as np

from mx_rec.distributed.collectives import AllToAll, Channel, Received, make_size_error
from mx_rec.distributed.kernels import request as requests
from mx_rec.distributed.kernels.interop import (
    BufferFunctions,
    StructView,
    get_ctypes_address,
    get_kernel_address,
    iterate_list,
    load_kernel,
    make_function_type,
    view_memory,
)
from mx_rec.native.call_frame import CALL_FRAME, TENSOR
from mx_rec.native.intrinsics import Address

Output = Union[np.ndarray, type, np.dtype]  # an array to fill, or the type of one to allocate
Outputs = List[Optional[np.ndarray]]  # with None for those that the kernel has not written

_AllocateFunction = make_function_type(2)
_NO_CHANNEL = Channel("")


class CallFunctions(NamedTuple):
    """How a front end completes an op, given the address of its call frame."""

    finish_address: Address  # of a C function
    set_error: Callable[[Address, BaseException], None]  # is called before that, if the op fails


def create_binding(channel: Channel, rank: int, rank_count: int, buffer_functions: BufferFunctions) -> StructView:
    """Returns the `BINDING` of a collective that has no kernel yet. `channel` must outlive its use."""
    return requests.BindingView(
        channel=ctypes.addressof(channel.struct),
        rank=rank,
        rank_count=rank_count,
        acquire=buffer_functions.acquire,
        release=buffer_functions.release,
    )


def create_request(binding: StructView, frame: Address, step: Optional[int]) -> StructView:
    """Returns a new request, which the progress loop or `free_request` must free."""
    native_step = requests.NO_STEP if step is None else step
    address = load_kernel(requests.create_python_request)(ctypes.addressof(binding), frame, native_step)
    if not address:
        raise MemoryError("mx_rec ran out of memory for a collective")
    return requests.RequestView.from_address(address)


def free_request(request: StructView) -> None:
    load_kernel(requests.free_python_request)(ctypes.addressof(request))


def get_parts(request: StructView) -> Sequence[StructView]:
    """Returns the request's `RANK_PART` for each rank."""
    address = ctypes.addressof(request) + requests.REQUEST_BYTES
    parts: Sequence[StructView] = (requests.PartView * request.rank_count).from_address(address)
    return parts


class _PythonCall:
    """A call frame whose tensors are NumPy arrays."""

    def __init__(self, inputs: Sequence[np.ndarray], outputs: Sequence[Output], step: int) -> None:
        self._inputs = [np.ascontiguousarray(array) for array in inputs]
        self._requested_outputs = outputs
        self.outputs: Outputs = [None] * len(outputs)
        self.error: Optional[Exception] = None
        self._tensors = np.zeros(len(inputs) + len(outputs), TENSOR)
        self._tensors["data"][: len(inputs)] = [array.ctypes.data for array in self._inputs]
        self._tensors["size"][: len(inputs)] = [array.size for array in self._inputs]
        self._callback = _AllocateFunction(self._allocate_output)
        self._frame = np.zeros(1, CALL_FRAME)
        self._frame["step"] = step
        self._frame["allocate"] = get_ctypes_address(self._callback)
        self._frame["input_count"] = len(inputs)
        self._frame["inputs"] = self._tensors.ctypes.data
        self._frame["outputs"] = self._tensors.ctypes.data + len(inputs) * TENSOR.itemsize
        self.address: Address = self._frame.ctypes.data

    def _allocate_output(self, _: Address, index: int) -> int:
        tensor = self._tensors[len(self._inputs) + index]
        requested = self._requested_outputs[index]
        try:
            if not isinstance(requested, np.ndarray):
                requested = np.empty(tensor["dims"][: tensor["rank"]], requested)
            elif requested.size != tensor["size"] or not requested.flags.c_contiguous:
                raise make_size_error([int(tensor["size"])], requested.size)
            self.outputs[index] = requested
            tensor["data"] = requested.ctypes.data or self.address  # an empty array may have no address
        except Exception as error:  # it cannot pass through the kernel
            self.error = error
        return 0

    def close(self) -> None:
        """Breaks the reference cycle through the callback, which would keep the arrays alive."""
        del self._callback


class CollectiveKernel(abc.ABC):
    """A kernel that implements a collective, with the struct that it operates on.

    Args:
        function: The kernel.
        context: The struct.
        rank: This process's rank.
        rank_count: The number of ranks.
        buffer_functions: Allocate its messages.

    Attributes:
        max_pending_count: For a kernel that prefetches, the number of batches that a rank keeps. Otherwise 0.
    """

    def __init__(
        self,
        function: Callable[..., int],
        context: StructView,
        rank: int,
        rank_count: int,
        buffer_functions: BufferFunctions,
    ) -> None:
        self.context = context
        self.max_pending_count = 0
        self._function = function
        self._rank = rank
        self._rank_count = rank_count
        self._buffer_functions = buffer_functions

    @abc.abstractmethod
    def handle_report(self, report: StructView, received_byte_counts: List[int]) -> None:
        """Raises the error that the kernel has reported, or logs the warning.

        Args:
            report: A `REPORT`.
            received_byte_counts: The size of each rank's part in the last round.
        """

    def handle_reports(self, request: StructView) -> None:
        """Logs the warnings of a request that has ended, and raises its error if it has failed."""
        for report in iterate_list(requests.ReportView, request.reports[0]):
            self.handle_report(report, [part.receive_bytes for part in get_parts(request)])
        if request.state == requests.FAILED:
            raise MemoryError("mx_rec ran out of memory for the messages or the outputs of a collective")

    def create_binding(self, channel: Channel) -> StructView:
        """Compiles the kernel if necessary, and returns its `BINDING`. This object and `channel` must outlive it."""
        binding = create_binding(channel, self._rank, self._rank_count, self._buffer_functions)
        binding.kind = requests.PREFETCH if self.max_pending_count else requests.PART
        binding.advance = get_kernel_address(self._function)
        binding.context = ctypes.addressof(self.context)
        binding.max_pending_count = self.max_pending_count
        return binding

    def run(
        self, inputs: Sequence[np.ndarray], outputs: Sequence[Output], step: int = 0
    ) -> Generator[AllToAll, Received, Outputs]:
        """Runs the kernel as a generator of rounds, and returns its outputs.

        Args:
            inputs: Arrays of the types that the kernel expects.
            outputs: One for each of the kernel's outputs.
            step: The frame's `step`.
        """
        advance = load_kernel(self._function)
        call = _PythonCall(inputs, outputs, step)
        request = create_request(self.create_binding(_NO_CHANNEL), call.address, None)
        try:
            parts = get_parts(request)
            request.state = advance(ctypes.addressof(request))
            while request.state == requests.SENDING:
                # They are copied, because the sends of a cancelled collective outlive its request.
                messages = [view_memory(part.send_address, part.send_bytes, np.uint8).copy() for part in parts]
                values, offsets = yield AllToAll(messages)
                for part, start, stop in zip(parts, offsets, offsets[1:]):
                    part.receive_address = values.ctypes.data + start
                    part.receive_bytes = stop - start
                request.round_index += 1
                request.state = advance(ctypes.addressof(request))
            if call.error is not None:
                raise call.error
            self.handle_reports(request)
        finally:
            free_request(request)
            call.close()
        return call.outputs
