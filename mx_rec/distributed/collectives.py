"""The types that describe a collective operation.

A collective is a generator. It yields one `AllToAll` for each of its rounds, and is sent what the round has received.
It therefore knows nothing of the transport, and one thread can advance any number of collectives at once.
Those of a step are kernels that follow the same scheme; see `collective_kernel.py`.
"""

import concurrent.futures
import contextlib
import ctypes
import hashlib
import threading
from typing import Any, Callable, Dict, Generator, Iterable, List, Mapping, NamedTuple, Optional, Sequence

import numpy as np

from mx_rec.distributed.kernels.interop import get_kernel_address
from mx_rec.distributed.kernels.position import IteratorPositionView, check_has_batch, record_batch_request
from mx_rec.distributed.kernels.request import NAME_WORDS, NO_STEP, ChannelView
from mx_rec.storage.kernel_set import KernelBinding

Allocator = Callable[[int, Any], np.ndarray]  # (element count, NumPy dtype) -> a flat, uninitialized array
DoneCallback = Callable[[Optional[BaseException]], None]  # receives the error, or None on success


class EndOfData(EOFError):
    """Reports that the input is exhausted. No other exception may be reported to the program as the end of data."""


class AllToAll(NamedTuple):
    """One round of a collective."""

    parts: Sequence[np.ndarray]  # one flat array for each rank, this one included
    output: Optional[np.ndarray] = None  # receives the parts sent to this rank, if their total size is known


class Received(NamedTuple):
    """The result of one round."""

    values: np.ndarray  # every rank's part, in rank order
    offsets: List[int]  # where each part begins, and where the last one ends


Collective = Generator[AllToAll, Received, None]


def split_array(values: np.ndarray, offsets: Sequence[int], width: int = 1) -> List[np.ndarray]:
    """Returns flat views of `values` between consecutive `offsets`, which count items of `width` elements."""
    flat_values = values.reshape(-1)
    return [flat_values[start * width : stop * width] for start, stop in zip(offsets, offsets[1:])]


def make_size_error(sizes: Sequence[int], expected_size: int) -> ValueError:
    """Returns the error for parts of `sizes` elements that do not fill an output of `expected_size`."""
    return ValueError(f"the ranks sent {list(sizes)} values, but the output has {expected_size}")


def run_locally(collective: Collective) -> None:
    """Runs a collective of one rank in the calling thread."""
    with contextlib.suppress(StopIteration):
        request = next(collective)
        while True:
            values = request.parts[0]
            if request.output is not None:
                if request.output.size != values.size:
                    raise make_size_error([values.size], request.output.size)
                values = np.concatenate(request.parts, out=request.output.reshape(-1))
            request = collective.send(Received(values, [0, values.size]))


def wait_for_completion(start: Callable[[DoneCallback], None]) -> None:
    """Starts an asynchronous operation, waits for it, and raises its error if it has one.

    Args:
        start: Starts the operation, given the callback that the operation calls when it ends.
    """
    future: concurrent.futures.Future[Optional[BaseException]] = concurrent.futures.Future()
    start(future.set_result)
    error = future.result()
    if error is not None:
        raise error


class Channel:
    """A collective op that runs repeatedly. Its runs are matched across ranks by name, and in order.

    Args:
        name: Identifies the op on all ranks, and appears in error messages.
        iterators: The input iterators that feed the op.
        run_with_empty_input: Returns the collective that a rank runs for the others once its data is exhausted.
            With None, the op instead stops on all ranks when the data of one rank ends.

    Attributes:
        id: The hash of the name, by which messages are matched.
        struct: The part that the progress loop reads and writes.
        thread: The thread of the program that last started a step with the op, if the front end records that.
    """

    def __init__(
        self,
        name: str,
        iterators: Iterable["IteratorState"] = (),
        run_with_empty_input: Optional[Callable[[], Collective]] = None,
    ) -> None:
        self.name = name
        self.run_with_empty_input = run_with_empty_input
        self.thread: Optional[threading.Thread] = None
        encoded_name = name.encode(errors="replace")
        self.id = int.from_bytes(hashlib.sha256(encoded_name).digest()[:8], "little", signed=True)
        self.struct = ChannelView(id=self.id, last_step=NO_STEP)
        ctypes.memmove(self.struct.name, encoded_name, min(len(encoded_name), 8 * NAME_WORDS))
        self.attach_iterators(iterators)

    def attach_iterators(self, iterators: Iterable["IteratorState"]) -> None:
        """Records, in the channel and in each of `iterators`, that they feed it."""
        self.iterators = list(dict.fromkeys(iterators))
        for iterator in self.iterators:
            iterator.channels[self.id] = self


class IteratorState:
    """The position of an input iterator that feeds collective ops.

    Args:
        name: Identifies the iterator on all ranks, and appears in error messages.

    Attributes:
        channels: Those that it feeds, by id.
        position: The step that last requested a batch, and the number of requests in this epoch.
        step_channels: All channels that this step runs, by id. The front end sets them before the step starts.
        thread: The thread of the program that runs this step.
        length: The number of batches in this epoch; negative if unknown.
        max_batch_count: The number of batches after which every epoch ends; negative for no limit.
        has_ended: Whether all ranks have agreed that the data of this epoch has ended.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.channels: Dict[int, Channel] = {}
        self.position = IteratorPositionView(step=NO_STEP)
        self.step_channels: Mapping[int, Channel] = {}
        self.thread: Optional[threading.Thread] = None
        self.epoch = 0
        self.length = -1
        self.max_batch_count = -1
        self.has_ended = False

    def restart(self, length: int, requested_batch_count: int) -> None:
        """Starts an epoch of `length` batches, of which `requested_batch_count` have already been requested."""
        self.epoch += 1
        self.position.requested_batch_count = requested_batch_count
        self.length = length
        self.has_ended = False

    def bind_request_counter(self) -> KernelBinding:
        """Returns the kernel that each step must call before it requests a batch."""
        return KernelBinding(get_kernel_address(record_batch_request), ctypes.addressof(self.position))

    def format_unread_batches(self) -> str:
        """Returns a description of the unread batches, among which it counts the one that was last requested."""
        used_count = self.position.requested_batch_count - 1
        unread = "the rest of its batches"
        if self.length >= 0:
            unread = f"{self.length - used_count} of its {self.length} batches"
        return f"this rank used {used_count} and leaves {unread} unread"


def bind_batch_check() -> KernelBinding:
    """Returns a kernel whose status is nonzero if its input, which says whether there is a batch, is false."""
    return KernelBinding(get_kernel_address(check_has_batch), 0)
