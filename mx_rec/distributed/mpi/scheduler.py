"""Decides what the progress loop cannot: the end of data, timeouts, and which collectives can never complete.

Collectives are matched by name and none blocks another, so the order in which a framework starts them cannot matter.
Only the progress thread uses this module.
"""

import collections
import time
from typing import Dict, List, Optional, Set

from mx_rec.common.log import logger
from mx_rec.distributed.collective_kernel import get_parts
from mx_rec.distributed.collectives import Channel, DoneCallback, EndOfData, IteratorState
from mx_rec.distributed.kernels.interop import StructView
from mx_rec.distributed.kernels.request import FAILED, NO_STEP, REJECTED, REPORTING, SUSPENDED, WAITING
from mx_rec.distributed.mpi.crash_reporter import CrashReporter
from mx_rec.distributed.mpi.engine import ProgressEngine, UnmatchedPart
from mx_rec.distributed.mpi.peers import Peer, PeerSet, format_ranks
from mx_rec.distributed.mpi.requests import RequestRegistry

_WAIT_TIMEOUT_FRACTION = 0.9  # of the timeout, which leaves time for the job to end within it
_MISMATCH_TIMEOUT_FRACTION = 1 / 60  # of the timeout, for ranks that wait for each other in different ops


class EndOfDataBarrier:
    """A wait, at the end of an iterator, for the other ranks to finish too."""

    def __init__(self, iterator: IteratorState, on_done: DoneCallback) -> None:
        self.iterator = iterator
        self.step: int = iterator.position.step
        self.step_channels = iterator.step_channels
        self.thread = iterator.thread
        self.on_done = on_done
        self.wait_start_time = time.monotonic()

    def find_served_channel(self, channel_id: int) -> Optional[Channel]:
        """Returns the channel if the step that waits here will not start it, but must run it with empty input."""
        channel = self.iterator.channels.get(channel_id)
        if channel is None:
            channel = self.step_channels.get(channel_id)
            if channel is None or channel.struct.last_step != self.step:
                return None
        return None if channel.run_with_empty_input is None else channel

    def expects_channel(self, channel_id: int) -> bool:
        """Returns whether a peer that has entered the channel is still in the loop to which this step belongs."""
        if channel_id in self.iterator.channels or self.find_served_channel(channel_id):
            return True
        channel = self.step_channels.get(channel_id)
        return channel is not None and channel.struct.last_step != self.step  # the step has yet to start it


class _IteratorUsage:
    """Whether a collective or a barrier has used the iterators of one name, which may belong to several graphs."""

    def __init__(self) -> None:
        self.has_waited = False
        self._iterators: Set[IteratorState] = set()
        self._run_count = 0  # of their channels, at the start of the epoch

    def start_epoch(self, iterator: IteratorState) -> bool:
        """Returns whether there has been a use since the last call."""
        self._iterators.add(iterator)
        channels = [channel for state in self._iterators for channel in list(state.channels.values())]
        run_count = sum(channel.struct.run_count for channel in channels)
        is_used = self.has_waited or run_count != self._run_count
        self.has_waited = False
        self._run_count = run_count
        return is_used


class CollectiveScheduler:
    """Supervises the requests of one rank, and holds its end-of-data barriers."""

    def __init__(
        self,
        engine: ProgressEngine,
        requests: RequestRegistry,
        peer_set: PeerSet,
        timeout: float,
        crash_reporter: CrashReporter,
    ) -> None:
        self._engine = engine
        self._requests = requests
        self._peer_set = peer_set
        self._timeout = timeout
        self._crash_reporter = crash_reporter
        self.failure: Optional[BaseException] = None
        self._barriers: List[EndOfDataBarrier] = []
        self._cancelled_steps: Set[int] = set()
        self._round_start_times: Dict[int, float] = {}  # when each waiting round was first seen, by its serial
        self._iterator_usage: Dict[str, _IteratorUsage] = collections.defaultdict(_IteratorUsage)  # by name

    @property
    def has_barriers(self) -> bool:
        return bool(self._barriers)

    @property
    def is_waiting(self) -> bool:
        return self._engine.has_requests or self.has_barriers

    @property
    def needs_supervision(self) -> bool:
        """Whether a new request or part may require a decision, because some rank has left the steady state."""
        sync_generation = self._peer_set.sync_generation
        return self.has_barriers or any(
            peer.exhausted_iterators or peer.shutdown_reason or peer.sync_generation > sync_generation
            for peer in self._peer_set.peers
        )

    def add_barrier(self, barrier: EndOfDataBarrier) -> None:
        if self.failure is not None or barrier.step in self._cancelled_steps:
            barrier.on_done(self.failure or EndOfData("End of sequence"))
            return
        self._barriers.append(barrier)
        self._iterator_usage[barrier.iterator.name].has_waited = True
        self._send_status()

    def restart_iterator(self, iterator: IteratorState) -> None:
        if self._iterator_usage[iterator.name].start_epoch(iterator) and self.failure is None:
            self._peer_set.iterator_epochs[iterator.name] += 1
            self._send_status()

    def advance_all(self) -> None:
        """Handles the requests that wait for Python, and then checks those that wait for peers, and the barriers."""
        self._requests.release_cancelled_rounds()
        requests = self._engine.list_requests()
        for request in requests:
            if request.state == SUSPENDED:
                self._requests.advance_generator(request)
            elif request.state == REJECTED:
                self._requests.finish_request(request, self.failure or EndOfData("End of sequence"))
            elif request.state in (REPORTING, FAILED):
                self._requests.handle_reports(request)
        now = time.monotonic()
        serials = [request.serial for request in requests if request.state == WAITING]
        self._round_start_times = {serial: self._round_start_times.get(serial, now) for serial in serials}
        for request in requests:
            if request.state == WAITING:
                self._check_waiting_request(request)
        for barrier in list(self._barriers):
            if barrier in self._barriers:
                self._advance_barrier(barrier)

    def fail_all(self, error: BaseException, shutdown_reason: str) -> None:
        """Fails all pending and future collectives, because the ranks no longer agree on what has run."""
        if self.failure is None:
            self.failure = error
            self._engine.state.has_failed = 1
            self._peer_set.send_shutdown(shutdown_reason)
            self._cancel_all(error)

    def _cancel_all(self, error: BaseException) -> None:
        requests = self._engine.list_requests()
        barriers = self._barriers
        self._barriers = []
        self._cancelled_steps = {waiter.step for waiter in [*requests, *barriers]} - {NO_STEP}
        self._engine.set_cancelled_steps(self._cancelled_steps)
        for request in requests:
            self._requests.finish_request(request, error)
        for barrier in barriers:
            barrier.on_done(error)

    def _send_status(self) -> None:
        self._peer_set.send_status([barrier.iterator.name for barrier in self._barriers])

    def _end_generation(self, reason: str) -> None:
        self._peer_set.start_next_generation()
        self._peer_set.send_status([])
        for barrier in self._barriers:
            barrier.iterator.has_ended = True
        self._cancel_all(EndOfData(reason))

    def _check_waiting_request(self, request: StructView) -> None:
        """Ends the generation or raises if the request's round will never complete."""
        channel = self._requests.get_channel(request)
        peer_set = self._peer_set
        start_time = self._round_start_times[request.serial]
        if not request.missing_count:
            self._check_timeout(start_time, peer_set.peers, f"complete {channel.name}", detects_mismatch=False)
            return
        parts = get_parts(request)
        missing_peers = [peer for peer in peer_set.peers if not parts[peer.rank].message]
        # The iterators whose end on any rank stops this channel on all.
        required_iterators: Set[str] = set()
        if channel.run_with_empty_input is None:
            required_iterators = {iterator.name for iterator in channel.iterators}
        exhausted_peers = [
            peer for peer in peer_set.peers if required_iterators.intersection(peer_set.get_exhausted_iterators(peer))
        ]
        if any(peer in exhausted_peers or peer.sync_generation > peer_set.sync_generation for peer in missing_peers):
            ranks = format_ranks(exhausted_peers) if exhausted_peers else "another rank"
            reason = f"training stops on all ranks because {ranks} ran out of data"
            details = [iterator.format_unread_batches() for iterator in channel.iterators]
            logger.warning("%s", "; ".join([reason, *details]))
            self._end_generation(reason)
            return
        closed_peer = next((peer for peer in missing_peers if peer.shutdown_reason), None)
        if closed_peer is not None:
            raise RuntimeError(
                f"{format_ranks(missing_peers)} did not enter {channel.name}, which all ranks must run; "
                f"rank {closed_peer.rank} {closed_peer.shutdown_reason}"
            )
        self._check_timeout(start_time, missing_peers, f"enter {channel.name}")

    def _list_unanswered_parts(self) -> List[UnmatchedPart]:
        """Returns the parts that peers have sent on channels that this rank is not running."""
        parts = self._engine.list_unmatched_parts()
        running_channel_ids = self._requests.get_running_channel_ids() if parts else set()
        return [part for part in parts if part.channel_id not in running_channel_ids]

    def _list_unrelated_parts(self) -> List[UnmatchedPart]:
        """Returns the parts on channels that this rank does not run, serve or expect to start."""
        return [
            part
            for part in self._list_unanswered_parts()
            if not any(barrier.expects_channel(part.channel_id) for barrier in self._barriers)
        ]

    def _is_blocked(self, peer: Peer) -> bool:
        """Returns whether the peer has sent no part for so long that it is not merely late."""
        return time.monotonic() - peer.last_part_time > self._timeout * _MISMATCH_TIMEOUT_FRACTION

    def _check_timeout(self, start_time: float, peers: List[Peer], action: str, detects_mismatch: bool = True) -> None:
        """Raises a TimeoutError if `peers` have failed to do `action` for too long since `start_time`."""
        elapsed_seconds = time.monotonic() - start_time
        if elapsed_seconds < self._timeout * _MISMATCH_TIMEOUT_FRACTION:
            return
        step = self._crash_reporter.format_step()
        message = f"{format_ranks(peers)} did not {action} within {elapsed_seconds:.0f} s, {step}"
        blocked_ranks = {peer.rank for peer in peers if detects_mismatch and self._is_blocked(peer)}
        for part in self._list_unrelated_parts():
            if part.source in blocked_ranks:
                raise TimeoutError(
                    f"{message}; rank {part.source} waits in {part.channel_name}. All ranks must run the same ops"
                )
        if elapsed_seconds > self._timeout * _WAIT_TIMEOUT_FRACTION:
            raise TimeoutError(f"{message}. All ranks must run the same ops; MXREC_TIMEOUT sets how long they wait")

    def _advance_barrier(self, barrier: EndOfDataBarrier) -> None:
        """Releases the barrier, or serves the collectives that the peers have entered."""
        peer_set = self._peer_set
        unfinished_peers = [peer for peer in peer_set.peers if not peer_set.get_exhausted_iterators(peer)]
        iterator_name = barrier.iterator.name
        epoch = peer_set.iterator_epochs[iterator_name]
        if not unfinished_peers or any(peer.sync_generation > peer_set.sync_generation for peer in peer_set.peers):
            self._end_generation("End of sequence")
        elif any(peer.iterator_epochs.get(iterator_name, 0) > epoch for peer in peer_set.peers):
            self._release_barrier_locally(barrier)
        elif self._serve_entered_channels(barrier):
            barrier.wait_start_time = time.monotonic()
        elif self._have_left_loop(barrier, unfinished_peers):
            self._release_barrier_locally(barrier)
        elif time.monotonic() - barrier.wait_start_time > self._timeout * _WAIT_TIMEOUT_FRACTION:
            self._check_timeout(barrier.wait_start_time, unfinished_peers, f"finish reading {iterator_name}")

    def _serve_entered_channels(self, barrier: EndOfDataBarrier) -> bool:
        """Starts, with empty input, the step's collectives that peers have entered. Returns whether there were any."""
        has_started = False
        for channel_id in {part.channel_id for part in self._list_unanswered_parts()}:
            channel = barrier.find_served_channel(channel_id)
            if channel is not None and channel.run_with_empty_input is not None:
                self._requests.start_collective(channel, channel.run_with_empty_input(), lambda _: None, barrier.step)
                has_started = True
        return has_started

    def _belongs_to_other_thread(self, barrier: EndOfDataBarrier, channel_id: int) -> bool:
        threads = [channel.thread for channel in self._requests.find_bound_channels(channel_id)]
        return any(thread is not None and thread is not barrier.thread and thread.is_alive() for thread in threads)

    def _have_left_loop(self, barrier: EndOfDataBarrier, peers: List[Peer]) -> bool:
        """Returns whether all `peers` have closed, or wait in a collective that this rank runs only after the loop.

        A collective that another thread of the program runs may be concurrent with the loop. It proves nothing, unless
        it stays unanswered for as long as ranks may wait in different ops.
        """
        parts = self._list_unrelated_parts()
        waiting_ranks = {part.source for part in parts}
        departed_ranks = {part.source for part in parts if not self._belongs_to_other_thread(barrier, part.channel_id)}
        return all(
            peer.shutdown_reason or peer.rank in (waiting_ranks if self._is_blocked(peer) else departed_ranks)
            for peer in peers
        )

    def _release_barrier_locally(self, barrier: EndOfDataBarrier) -> None:
        """Ends the data on this rank only, because the peers have stopped reading theirs, as at a step limit."""
        self._barriers.remove(barrier)
        self._send_status()
        barrier.on_done(EndOfData("End of sequence"))
