"""The Python side of the native progress loop in `kernels/progress.py`."""

import collections
import ctypes
import os
import pickle
import threading
import time
import weakref
from typing import Any, Callable, Deque, Iterable, List, NamedTuple, Tuple

import numpy as np

from mx_rec.distributed.kernels import progress, transport
from mx_rec.distributed.kernels import request as requests
from mx_rec.distributed.kernels.interop import BufferFunctions, StructView, iterate_list, load_kernel
from mx_rec.distributed.mpi.library import MpiHandles
from mx_rec.native.intrinsics import PTHREAD_OBJECT_WORDS, Address, libc

ControlMessage = Tuple[Any, ...]  # a message type, followed by its fields

_MAX_CHUNK_BYTES = 1 << 30  # before its version 4, MPI counts bytes in 32 bits

_engines: "weakref.WeakSet[ProgressEngine]" = weakref.WeakSet()


def _stop_engines() -> None:
    for engine in _engines:
        engine.stop()


os.register_at_fork(after_in_child=_stop_engines)  # the child has no progress thread


class UnmatchedPart(NamedTuple):
    """A part that a peer has sent in this rank's sync generation, and that no request has taken."""

    source: int
    channel_id: int
    channel_name: str  # it may be truncated


def _initialize_condition(address: Address) -> None:
    """Initializes a condition variable whose timeouts refer to the monotonic clock."""
    attributes = (ctypes.c_int64 * PTHREAD_OBJECT_WORDS)()
    libc.pthread_condattr_init(attributes)
    libc.pthread_condattr_setclock(attributes, time.CLOCK_MONOTONIC)
    libc.pthread_cond_init(ctypes.c_void_p(address), attributes)
    libc.pthread_condattr_destroy(attributes)


class ProgressEngine:
    """Owns the state of a progress loop. Other threads may call only `queue_command` and `queue_request`.

    Args:
        rank: This process's rank.
        rank_count: The number of ranks.
        buffer_functions: Allocate the messages.
        plan_cache: The address of the `PLAN_CACHE`, whose plans the loop prepares while it is idle.

    Attributes:
        state: The `ENGINE`.
        peers: The `PEER` of each rank.
    """

    def __init__(self, rank: int, rank_count: int, buffer_functions: BufferFunctions, plan_cache: Address) -> None:
        self.peers = (transport.PeerView * rank_count)()
        self.state = transport.EngineView(
            max_chunk_bytes=_MAX_CHUNK_BYTES,
            acquire=buffer_functions.acquire,
            release=buffer_functions.release,
            rank=rank,
            peers=ctypes.addressof(self.peers),
            plan_cache=plan_cache,
            open_peer_count=rank_count - 1,
        )
        self.address: Address = ctypes.addressof(self.state)
        libc.pthread_mutex_init(ctypes.c_void_p(self.address), None)
        _initialize_condition(self.address + progress.WORK_QUEUED_OFFSET)
        self._run_loop = load_kernel(progress.run_progress_loop)
        self._queue_work = load_kernel(progress.queue_python_work)
        self._send_control_message = load_kernel(transport.send_control_message)
        self._commands: Deque[Callable[[], None]] = collections.deque()
        self._command_lock = threading.RLock()  # a signal handler may queue a command
        self._cancelled_steps = np.empty(0, np.int64)
        _engines.add(self)

    def connect(self, handles: MpiHandles) -> None:
        for field, value in handles._asdict().items():
            setattr(self.state, field, value)

    def stop(self) -> None:
        """Makes all later attempts to queue work fail."""
        self.state.is_stopped = 1

    def queue_command(self, command: Callable[[], None]) -> bool:
        """Makes the progress thread call `command`, in order with the requests. Returns False if it has stopped."""
        if self.state.is_stopped:  # in a forked child, the lock may be held forever
            return False
        with self._command_lock:
            self._commands.append(command)
            is_queued = bool(self._queue_work(self.address, 0))
            if not is_queued:
                self._commands.pop()
        return is_queued

    def queue_request(self, request: StructView) -> bool:
        """Passes a new request to the loop, which will free it. Returns False if the loop has stopped."""
        return bool(self._queue_work(self.address, ctypes.addressof(request)))

    def run_loop(self, max_seconds: float) -> None:
        """Runs the loop, without the GIL, until Python has something to do or `max_seconds` have passed."""
        self._run_loop(self.address, int(max_seconds * 1e9))

    def run_due_command(self) -> None:
        if self.state.is_command_due:
            self.state.executed_command_count += 1
            self._commands.popleft()()

    def check_errors(self) -> None:
        """Raises if a call of MPI or an allocation has failed since the last check."""
        state = self.state
        error_code = state.mpi_error
        has_failed_allocation = state.has_failed_allocation
        state.mpi_error = 0
        state.has_failed_allocation = 0
        if error_code:
            raise RuntimeError(f"MPI failed to transfer a message, with error code {error_code}")
        if has_failed_allocation:
            raise MemoryError("mx_rec ran out of memory for a message")

    @property
    def has_requests(self) -> bool:
        return bool(self.state.requests[0])

    @property
    def has_open_transfers(self) -> bool:
        return bool(self.state.open_sends[0] or self.state.open_receives[0])

    @property
    def is_idle(self) -> bool:
        """Whether no request is queued or running, and no command is queued."""
        state = self.state
        has_requests = state.submissions[0] or state.requests[0] or state.prefetch_requests[0]
        return not has_requests and state.command_count == state.executed_command_count

    def set_cancelled_steps(self, steps: Iterable[int]) -> None:
        """Makes the loop reject the requests of `steps` from now on, and no longer those of other steps."""
        self._cancelled_steps = np.array(list(steps), np.int64)
        self.state.cancelled_steps = self._cancelled_steps.ctypes.data
        self.state.cancelled_step_count = self._cancelled_steps.size

    def list_requests(self) -> List[StructView]:
        """Returns the requests that the loop has added and that have not finished, except those that prefetch."""
        all_requests = iterate_list(requests.RequestView, self.state.requests[0])
        return [request for request in all_requests if request.state != requests.FINISHED]

    def list_unmatched_parts(self) -> List[UnmatchedPart]:
        return [
            UnmatchedPart(part.source, part.channel_id, bytes(part.name).rstrip(b"\0").decode(errors="ignore"))
            for part in iterate_list(transport.MessageView, self.state.parts[0])
            if part.sequence == self.state.sync_generation
        ]

    def send_control_message(self, peer: int, message: ControlMessage, is_last: bool = False) -> None:
        """Starts sending `message`. After the last one, `peer` expects no further message of any kind."""
        data = np.frombuffer(pickle.dumps(message), np.uint8)
        kind = requests.LAST_CONTROL if is_last else requests.CONTROL
        self._send_control_message(self.address, peer, kind, data.ctypes.data, data.size)

    def read_control_messages(self) -> List[Tuple[int, ControlMessage]]:
        """Returns the messages that the last run of the loop has received, with their senders."""
        return [
            (message.source, pickle.loads(ctypes.string_at(message.payload, message.byte_count)))
            for message in iterate_list(transport.MessageView, self.state.control_messages[0])
        ]
