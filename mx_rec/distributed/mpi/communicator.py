"""The communicator of a job of several ranks, and its progress thread, which makes all calls to MPI."""

import atexit
import math
import sys
import threading
import time
from typing import Callable, Optional

import numpy as np

from mx_rec.common.log import logger
from mx_rec.distributed.collective_kernel import CallFunctions, CollectiveKernel
from mx_rec.distributed.collectives import (
    Allocator,
    Channel,
    Collective,
    DoneCallback,
    IteratorState,
    wait_for_completion,
)
from mx_rec.distributed.communicator import Communicator
from mx_rec.distributed.kernels.interop import LIBC_BUFFER_FUNCTIONS, BufferFunctions
from mx_rec.distributed.launcher import MpiComm, ProcessGroup, register_finalize_callback
from mx_rec.distributed.mpi.crash_reporter import CrashReporter
from mx_rec.distributed.mpi.engine import ProgressEngine
from mx_rec.distributed.mpi.library import MpiLibrary
from mx_rec.distributed.mpi.peers import PeerSet, format_ranks
from mx_rec.distributed.mpi.requests import RequestRegistry
from mx_rec.distributed.mpi.scheduler import CollectiveScheduler, EndOfDataBarrier
from mx_rec.distributed.mpi.watchdog import HeartbeatMonitor
from mx_rec.distributed.prefetch import PlanCache
from mx_rec.storage.kernel_set import KernelBinding

# Python checks the heartbeats and the timeouts at the shorter of these intervals.
_MAX_CHECK_INTERVAL_SECONDS = 0.1
_CHECK_TIMEOUT_FRACTION = 1 / 600  # of the timeout
_CLOSED_INTERVAL_SECONDS = 86_400.0  # once there is nothing left to check
_DRAIN_TIMEOUT_FRACTION = 1 / 20  # of the timeout: how long a rank that has failed waits for the others to finish
_OUTPUT_FLUSH_SECONDS = 0.2  # an abort makes the launcher drop the output that it has yet to forward
_UNREACHABLE_MESSAGE = (
    "mx_rec cannot reach the other ranks after MPI.Finalize(), from a forked child, "
    "or from a graph that was built before the last init()"
)


class MpiCommunicator(Communicator):
    """A communicator on non-blocking point-to-point MPI calls. All ranks must create it together.

    The progress thread runs the native loop, which advances the collectives that are kernels. It returns to Python for
    the other collectives, for the commands that the methods queue, and to check the peers.

    Args:
        world: All ranks of the job. There must be several.
        timeout: The seconds within which a job ends if a rank fails to enter a collective or stops responding.
        allocate: Allocates the arrays that collectives receive.
        buffer_functions: Allocate the buffers of kernels and messages.
    """

    plan_cache: PlanCache

    def __init__(
        self,
        world: ProcessGroup,
        timeout: float,
        allocate: Allocator = np.empty,
        buffer_functions: BufferFunctions = LIBC_BUFFER_FUNCTIONS,
    ) -> None:
        super().__init__(world.rank, world.size, allocate, buffer_functions)
        self._mpi_communicator: MpiComm = world.mpi_communicator
        self._timeout = timeout
        self._crash_reporter = CrashReporter(self.rank)
        self.step_record_address = self._crash_reporter.step_record_address
        self.plan_cache = PlanCache(buffer_functions)
        self._engine = ProgressEngine(self.rank, self.size, buffer_functions, self.plan_cache.address)
        self._library = MpiLibrary(self._mpi_communicator)  # waits for all ranks, which have then compiled the loop
        self._engine.connect(self._library.handles)
        self._peer_set = PeerSet(self._engine, self.rank, self.size)
        self._requests = RequestRegistry(self._engine, self.rank, self.size, allocate, buffer_functions)
        self._scheduler = CollectiveScheduler(
            self._engine, self._requests, self._peer_set, timeout, self._crash_reporter
        )
        self._heartbeat_monitor = HeartbeatMonitor(self._peer_set, timeout)
        self._is_draining = False
        self._termination_error = RuntimeError("mx_rec has been terminated")
        self._exited_rank_count = 0
        self._thread = threading.Thread(target=self._run_progress_loop, name="mx_rec-progress", daemon=True)
        self._thread.start()
        atexit.register(self._handle_exit)
        self._unregister_finalize_callback = register_finalize_callback(self._handle_exit)

    @property
    def sent_message_count(self) -> int:
        return int(self._engine.state.sent_message_count)

    @property
    def sent_byte_count(self) -> int:
        return int(self._engine.state.sent_byte_count)

    def start_collective(
        self, channel: Channel, collective: Collective, on_done: DoneCallback, step: Optional[int] = None
    ) -> None:
        self._check_thread_is_alive()
        if not self._requests.start_collective(channel, collective, on_done, step):
            raise RuntimeError(_UNREACHABLE_MESSAGE)

    def bind_kernel(
        self, channel: Channel, kernel: CollectiveKernel, call_functions: Optional[CallFunctions] = None
    ) -> KernelBinding:
        return self._requests.bind_kernel(channel, kernel, call_functions)

    def wait_at_end_of_data(self, iterator: IteratorState) -> None:
        self._run_command(lambda on_done: self._scheduler.add_barrier(EndOfDataBarrier(iterator, on_done)))

    def restart_iterator(self, iterator: IteratorState) -> None:
        self._engine.queue_command(lambda: self._scheduler.restart_iterator(iterator))

    def propose_last_step(self, step: int) -> None:
        self._engine.queue_command(lambda: self._peer_set.send_last_step(step))

    @property
    def proposed_last_step(self) -> float:
        return self._peer_set.proposed_last_step

    def cancel_pending_collectives(self, reason: str) -> None:
        step = self._crash_reporter.format_step()
        message = f"rank {self.rank} stopped waiting for the others {step}, because {reason}"

        def cancel_collectives() -> None:
            if self._scheduler.is_waiting:
                logger.error("%s", message)  # a framework may report only its cancellation of the step
                self._fail_collectives(TimeoutError(message), "has cancelled its collectives", reason)

        self._engine.queue_command(cancel_collectives)

    def abort_job(self, reason: str) -> None:
        logger.error("rank %d aborts the job %s, because %s", self.rank, self._crash_reporter.format_step(), reason)
        self._crash_reporter.stop()
        time.sleep(_OUTPUT_FLUSH_SECONDS)
        self._mpi_communicator.Abort(1)

    def close(self) -> None:
        def terminate_collectives(on_done: DoneCallback) -> None:
            self._fail_collectives(self._termination_error, "has finished")
            on_done(None)

        if self._thread.is_alive():
            self._run_command(terminate_collectives)

    def shut_down(self) -> None:
        if self._thread.is_alive():
            self.close()
            self._drain_messages()
            self._exited_rank_count = self._library.free_communicator(is_exiting=False)
            self._crash_reporter.stop()
            atexit.unregister(self._handle_exit)
            self._unregister_finalize_callback()
        if self._exited_rank_count:
            raise RuntimeError(
                "all ranks must call init() after terminate_config_initializer(), "
                f"but {self._exited_rank_count} of {self.size} ranks exited instead"
            )

    def _start_draining(self) -> None:
        self._is_draining = True

    def _drain_messages(self) -> None:
        """Completes all transfers and joins the thread. After a failure, it aborts the job if that times out."""
        self._engine.queue_command(self._start_draining)
        has_failed = self._scheduler.failure is not self._termination_error
        self._thread.join(max(self._timeout * _DRAIN_TIMEOUT_FRACTION, 1) if has_failed else None)
        if self._thread.is_alive():
            self.abort_job(str(self._scheduler.failure))

    def _check_thread_is_alive(self) -> None:
        if not self._thread.is_alive():
            raise RuntimeError(_UNREACHABLE_MESSAGE)

    def _run_command(self, command: Callable[[DoneCallback], None]) -> None:
        """Runs `command` on the progress thread, and waits until the callback that it is passed has been called."""
        self._check_thread_is_alive()

        def queue_command(on_done: DoneCallback) -> None:
            if not self._engine.queue_command(lambda: command(on_done)):
                raise RuntimeError(_UNREACHABLE_MESSAGE)

        wait_for_completion(queue_command)

    def _handle_exit(self) -> None:
        from mpi4py.run import set_abort_status

        if not self._thread.is_alive():  # the program has finalized MPI, or this is a forked child
            return
        self.close()
        if hasattr(sys, "last_value"):  # an uncaught exception; the peers may be blocked where no message reaches them
            step = self._crash_reporter.format_step()
            logger.error("rank %d aborts the job %s, because of %.200r", self.rank, step, sys.last_value)
            set_abort_status(1)
        else:
            self._drain_messages()
            self._library.free_communicator(is_exiting=True)
        self._crash_reporter.stop()

    # The remaining methods run on the progress thread.

    def _fail_collectives(self, error: BaseException, status: str, cause: str = "") -> None:
        """Fails all collectives with `error`. The peers report it as "rank N <status> at step S: <cause>"."""
        self.plan_cache.clear()
        shutdown_reason = f"{status} {self._crash_reporter.format_step()}"
        if cause:
            shutdown_reason += f": {cause}"
        self._scheduler.fail_all(error, shutdown_reason)

    def _run_progress_loop(self) -> None:
        while not (self._is_draining and self._is_drained()):
            self._poll_once(self._get_check_interval())
        self._stop_engine()

    def _stop_engine(self) -> None:
        """Rejects all further work, fails what other threads have just queued, and frees the last messages."""
        self._engine.stop()
        self._poll_once(0)
        while not self._engine.is_idle:
            self._poll_once(0)

    def _is_drained(self) -> bool:
        return all(peer.shutdown_reason for peer in self._peer_set.peers) and not self._engine.has_open_transfers

    def _get_check_interval(self) -> float:
        if self._scheduler.failure is not None and not self._is_draining:
            return _CLOSED_INTERVAL_SECONDS
        return min(self._timeout * _CHECK_TIMEOUT_FRACTION, _MAX_CHECK_INTERVAL_SECONDS)

    def _poll_once(self, max_seconds: float) -> None:
        """Runs the native loop for up to `max_seconds`, and then does what it has left to Python."""
        state = self._engine.state
        # After a failure or a close, the program may finalize MPI.
        state.is_polling = self._scheduler.failure is None or self._is_draining
        state.is_python_waiting = self._is_draining or self._scheduler.has_barriers
        state.is_supervised = self._is_draining or self._scheduler.needs_supervision
        self._engine.run_loop(max_seconds)
        try:
            self._peer_set.process_messages()
            self._engine.run_due_command()
            self._scheduler.advance_all()
            self._engine.check_errors()
            if self._scheduler.failure is None or self._is_draining:
                self._check_heartbeats()
        except Exception as error:
            if self._scheduler.failure is not None and self._is_draining:
                self.abort_job(str(error))  # the transfers cannot complete, so the peers would wait forever
            self._fail_collectives(error, "has failed", str(error))

    def _check_heartbeats(self) -> None:
        unresponsive_peers = self._heartbeat_monitor.check_peers(is_sending=not self._is_draining)
        if unresponsive_peers:
            seconds = math.ceil(self._heartbeat_monitor.max_silence_seconds)
            self.abort_job(
                f"it received no heartbeat from {format_ranks(unresponsive_peers)} for {seconds} s "
                f"(MXREC_TIMEOUT={self._timeout}): the process is stopped or unreachable"
            )
