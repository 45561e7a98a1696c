"""The interface through which a rank communicates with the others, and its implementation for one rank."""

# ruff: noqa: B027  (the optional methods of `Communicator` are empty by design)

import abc
import math
import os
import pickle
from typing import List, Optional, Sequence, TypeVar

import numpy as np

from mx_rec.common.log import logger
from mx_rec.distributed import dense
from mx_rec.distributed.collective_kernel import CallFunctions, CollectiveKernel
from mx_rec.distributed.collectives import (
    Allocator,
    AllToAll,
    Channel,
    Collective,
    DoneCallback,
    EndOfData,
    IteratorState,
    Received,
    run_locally,
    split_array,
    wait_for_completion,
)
from mx_rec.distributed.kernels.interop import LIBC_BUFFER_FUNCTIONS, BufferFunctions
from mx_rec.distributed.prefetch import PlanCache
from mx_rec.native.intrinsics import Address
from mx_rec.storage.kernel_set import KernelBinding

_Value = TypeVar("_Value")


class Communicator(abc.ABC):
    """Runs collectives among the ranks of a job. Every method may be called from any thread.

    Collectives are matched across ranks by name, not by the order in which they start. All ranks must run the same
    ones. An implementation provides the three abstract methods; the other collectives are built on them, and the
    methods for prefetching, progress reports and shutdown do nothing unless it overrides them.

    Args:
        rank: This process's rank, from 0.
        size: The number of ranks.
        allocate: Allocates the arrays that collectives receive.
        buffer_functions: Allocate the buffers of kernels.

    Attributes:
        plan_cache: The plans that were built from prefetched keys, or None if the communicator does not prefetch.
        step_record_address: Where training lookups record their step for error messages, or 0.
    """

    def __init__(
        self,
        rank: int,
        size: int,
        allocate: Allocator = np.empty,
        buffer_functions: BufferFunctions = LIBC_BUFFER_FUNCTIONS,
    ) -> None:
        self.rank = rank
        self.size = size
        self.allocate = allocate
        self.buffer_functions = buffer_functions
        self.plan_cache: Optional[PlanCache] = None
        self.step_record_address: Address = 0

    @abc.abstractmethod
    def start_collective(
        self, channel: Channel, collective: Collective, on_done: DoneCallback, step: Optional[int] = None
    ) -> None:
        """Starts a collective, and does not wait for other ranks.

        Args:
            channel: Matches this run with those of the other ranks.
            collective: The generator of its rounds, which may run on another thread.
            on_done: Is called once, with the error or with None.
            step: Identifies the step that it belongs to. The end of data cancels all collectives of a step.
        """

    @abc.abstractmethod
    def wait_at_end_of_data(self, iterator: IteratorState) -> None:
        """Serves the other ranks' collectives until their data has ended too.

        Args:
            iterator: The iterator that is exhausted on this rank.

        Raises:
            EndOfData: Always, unless the job has failed.
        """

    @abc.abstractmethod
    def abort_job(self, reason: str) -> None:
        """Logs an error and terminates all ranks.

        Args:
            reason: Completes "rank N aborts the job, because ...".
        """

    def run_collective(self, name: str, collective: Collective) -> None:
        """Runs a collective, and waits for it.

        Args:
            name: Identifies the collective on all ranks, and appears in error messages.
            collective: The generator of its rounds.
        """
        wait_for_completion(lambda on_done: self.start_collective(Channel(name), collective, on_done))

    def bind_kernel(
        self, channel: Channel, kernel: CollectiveKernel, call_functions: Optional[CallFunctions] = None
    ) -> KernelBinding:
        """Returns a kernel with which an op starts a collective, which then runs and ends without Python.

        If that kernel returns a nonzero status, nothing has started. The addresses stay valid while the communicator
        exists. Only a communicator with a progress loop supports this; others run `CollectiveKernel.run`.

        Args:
            channel: Matches the runs with those of the other ranks.
            kernel: Implements the collective.
            call_functions: Complete the op. A kernel that prefetches has none, because nothing waits for it.
        """
        raise NotImplementedError(f"{type(self).__name__} cannot run a collective from native code")

    def create_all_reduce_kernel(self, dtype: np.dtype, reduction: str) -> dense.AllReduceKernel:
        """Returns the kernel that reduces arrays over the ranks.

        Args:
            dtype: The type of the arrays.
            reduction: One of `REDUCTIONS`.
        """
        return dense.AllReduceKernel(dtype, reduction, self.rank, self.size, self.buffer_functions)

    def all_to_all(self, name: str, parts: Sequence[np.ndarray]) -> Received:
        """Sends each rank its part, and returns the parts that the ranks have sent to this one.

        Args:
            name: Identifies the collective.
            parts: One flat array for each rank, all of one type. Their sizes may differ.
        """
        results: List[Received] = []

        def exchange_parts() -> Collective:
            results.append((yield AllToAll(parts)))

        self.run_collective(name, exchange_parts())
        return results[0]

    def all_reduce(self, name: str, values: np.ndarray, reduction: str = "sum") -> np.ndarray:
        """Returns the element-wise reduction of all ranks' arrays, with the same bits on every rank.

        Args:
            name: Identifies the collective.
            values: An array that has the same shape and type on all ranks.
            reduction: One of `REDUCTIONS`.
        """
        result = np.empty(values.size, values.dtype)
        self.run_collective(name, self.create_all_reduce_kernel(values.dtype, reduction).reduce_array(values, result))
        return result.reshape(values.shape)

    def all_gather_object(self, name: str, value: _Value) -> List[_Value]:
        """Returns a copy of every rank's value, in rank order.

        Args:
            name: Identifies the collective.
            value: An object that can be pickled.
        """
        data = np.frombuffer(pickle.dumps(value), np.uint8)
        return [pickle.loads(part.tobytes()) for part in split_array(*self.all_to_all(name, [data] * self.size))]

    def broadcast(self, name: str, values: np.ndarray) -> np.ndarray:
        """Returns a copy of rank 0's array.

        Args:
            name: Identifies the collective.
            values: An array that has the same shape and type on all ranks.
        """
        data = np.frombuffer(values.tobytes(), np.uint8)
        result = np.empty_like(data)
        self.run_collective(name, dense.broadcast(data, result, self.rank, self.size))
        return result.view(values.dtype).reshape(values.shape)

    def restart_iterator(self, iterator: IteratorState) -> None:
        """Tells the other ranks that an iterator has started a new epoch.

        Args:
            iterator: The iterator that has been initialized.
        """

    def propose_last_step(self, step: int) -> None:
        """Asks the other ranks to stop. They receive it before they finish any collective that starts here later.

        Args:
            step: The step after which training should stop.
        """

    @property
    def proposed_last_step(self) -> float:
        """The earliest last step that another rank has proposed, or infinity."""
        return math.inf

    @property
    def sent_message_count(self) -> int:
        """The number of messages that this rank has sent to others."""
        return 0

    @property
    def sent_byte_count(self) -> int:
        """The size of the arrays that this rank has sent to others, without the headers that describe them."""
        return 0

    def cancel_pending_collectives(self, reason: str) -> None:
        """Fails the collectives that are waiting for other ranks, and if there are any, all later ones.

        Args:
            reason: Completes "rank N stopped waiting for the others, because ...".
        """

    def close(self) -> None:
        """Tells the other ranks not to wait for this one. It does not wait for them."""

    def shut_down(self) -> None:
        """Waits for the other ranks to close, and releases all resources.

        All ranks must call it. A new communicator may be created afterwards.
        """


class LocalCommunicator(Communicator):
    """The communicator of a job of one rank. It runs each collective in the calling thread."""

    def __init__(self) -> None:
        super().__init__(rank=0, size=1)

    def start_collective(
        self, channel: Channel, collective: Collective, on_done: DoneCallback, step: Optional[int] = None
    ) -> None:
        try:
            run_locally(collective)
        except Exception as error:
            on_done(error)
        else:
            on_done(None)

    def run_collective(self, name: str, collective: Collective) -> None:
        run_locally(collective)

    def wait_at_end_of_data(self, iterator: IteratorState) -> None:
        raise EndOfData("End of sequence")

    def abort_job(self, reason: str) -> None:
        logger.error("rank 0 aborts the job, because %s", reason)
        os._exit(1)
