"""Connects the requests of the progress loop to their Python objects: generators, kernels and callbacks."""

import ctypes
import itertools
from typing import Dict, List, NamedTuple, Optional, Sequence, Set

import numpy as np

from mx_rec.distributed.collective_kernel import (
    CallFunctions,
    CollectiveKernel,
    create_binding,
    create_request,
    free_request,
    get_parts,
)
from mx_rec.distributed.collectives import (
    Allocator,
    AllToAll,
    Channel,
    Collective,
    DoneCallback,
    Received,
    make_size_error,
    split_array,
)
from mx_rec.distributed.kernels import progress
from mx_rec.distributed.kernels.interop import BufferFunctions, StructView, get_kernel_address, view_memory
from mx_rec.distributed.kernels.request import FINISHED, SENDING
from mx_rec.distributed.mpi.engine import ProgressEngine
from mx_rec.native.intrinsics import Address
from mx_rec.storage.kernel_set import KernelBinding


class _BoundKernel(NamedTuple):
    """A collective that ops start from native code."""

    channel: Channel
    binding: StructView
    kernel: CollectiveKernel
    call_functions: Optional[CallFunctions]


class _GeneratorRun:
    """One run of a collective that is a generator."""

    def __init__(self, channel: Channel, binding: StructView, collective: Collective, on_done: DoneCallback) -> None:
        self.channel = channel
        self.binding = binding
        self.collective = collective
        self.on_done = on_done
        self.current_round: Optional[AllToAll] = None  # None before the first. Its parts are sent without a copy


class RequestRegistry:
    """Starts requests from any thread. Only the progress thread may call the other methods."""

    def __init__(
        self, engine: ProgressEngine, rank: int, rank_count: int, allocate: Allocator, buffer_functions: BufferFunctions
    ) -> None:
        self._engine = engine
        self._rank = rank
        self._rank_count = rank_count
        self._allocate = allocate
        self._buffer_functions = buffer_functions
        # Both are keyed by the address of the binding.
        self._bound_kernels: Dict[Address, _BoundKernel] = {}
        self._generator_runs: Dict[Address, _GeneratorRun] = {}
        self._cancelled_rounds: List[Optional[AllToAll]] = []  # whose sends may be open

    def bind_kernel(
        self, channel: Channel, kernel: CollectiveKernel, call_functions: Optional[CallFunctions]
    ) -> KernelBinding:
        """Implements `Communicator.bind_kernel`."""
        binding = kernel.create_binding(channel)
        binding.engine = self._engine.address
        binding.finish = 0 if call_functions is None else call_functions.finish_address
        self._bound_kernels[ctypes.addressof(binding)] = _BoundKernel(channel, binding, kernel, call_functions)
        return KernelBinding(get_kernel_address(progress.submit_call), ctypes.addressof(binding))

    def start_collective(
        self, channel: Channel, collective: Collective, on_done: DoneCallback, step: Optional[int]
    ) -> bool:
        """Implements `Communicator.start_collective`, and returns False if the loop has stopped."""
        binding = create_binding(channel, self._rank, self._rank_count, self._buffer_functions)
        request = create_request(binding, 0, step)
        self._generator_runs[request.binding] = _GeneratorRun(channel, binding, collective, on_done)
        if self._engine.queue_request(request):
            return True
        del self._generator_runs[request.binding]
        free_request(request)
        return False

    def get_channel(self, request: StructView) -> Channel:
        if request.advance:
            return self._bound_kernels[request.binding].channel
        return self._generator_runs[request.binding].channel

    def get_running_channel_ids(self) -> Set[int]:
        """Returns the channels that have a request, including the generators that are still queued."""
        channel_ids = {run.channel.id for run in list(self._generator_runs.values())}
        return channel_ids.union(request.channel_id for request in self._engine.list_requests())

    def find_bound_channels(self, channel_id: int) -> List[Channel]:
        return [bound.channel for bound in list(self._bound_kernels.values()) if bound.channel.id == channel_id]

    def finish_request(self, request: StructView, error: Optional[BaseException] = None) -> None:
        """Ends a request in any state. The loop then completes its op, if it has one, and frees it."""
        request.state = FINISHED
        if request.advance:
            call_functions = self._bound_kernels[request.binding].call_functions
            if error is not None and call_functions is not None:
                call_functions.set_error(request.frame, error)
            return
        run = self._generator_runs.pop(request.binding)
        if request.open_send_count:
            self._cancelled_rounds.append(run.current_round)
        run.on_done(error)

    def release_cancelled_rounds(self) -> None:
        if not self._engine.has_open_transfers:
            self._cancelled_rounds.clear()

    def handle_reports(self, request: StructView) -> None:
        """Logs the warnings of a request that has ended, and finishes it. If it has failed, it raises instead."""
        if not request.advance:
            raise MemoryError("mx_rec ran out of memory for a message")
        self._bound_kernels[request.binding].kernel.handle_reports(request)
        self.finish_request(request)

    def advance_generator(self, request: StructView) -> None:
        """Passes what the current round has received to the request's generator, and starts the next round."""
        run = self._generator_runs[request.binding]
        parts = get_parts(request)
        try:
            if run.current_round is None:
                next_round = next(run.collective)
            else:
                next_round = run.collective.send(self._concatenate_parts(run.current_round, parts))
        except StopIteration:
            self.finish_request(request)
            return
        run.current_round = next_round._replace(parts=[np.ascontiguousarray(array) for array in next_round.parts])
        for rank, part in enumerate(parts):
            part.send_address = run.current_round.parts[rank].ctypes.data
            part.send_bytes = run.current_round.parts[rank].nbytes
        request.state = SENDING

    def _concatenate_parts(self, current_round: AllToAll, parts: Sequence[StructView]) -> Received:
        dtype = current_round.parts[self._rank].dtype
        sizes = [part.receive_bytes // dtype.itemsize for part in parts]
        offsets = [0, *itertools.accumulate(sizes)]
        output = current_round.output
        values = self._allocate(offsets[-1], dtype) if output is None else output.reshape(-1)
        if values.size != offsets[-1] or any(part.receive_bytes % dtype.itemsize for part in parts):
            raise make_size_error(sizes, values.size)
        for part, target in zip(parts, split_array(values, offsets)):
            target.view(np.uint8)[:] = view_memory(part.receive_address, part.receive_bytes, np.uint8)
        return Received(values, offsets)
