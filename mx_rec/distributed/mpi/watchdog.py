"""Detects the two conditions that abort a job whatever it is waiting for: an unresponsive rank, and Ctrl-C."""

import os
import signal
import threading
import time
from typing import Callable, List

from mx_rec.distributed.mpi.peers import Peer, PeerSet

_HEARTBEATS_PER_TIMEOUT = 10
_MAX_MISSED_HEARTBEATS = 7
_INTERRUPT_GRACE_SECONDS = 3


class HeartbeatMonitor:
    """Distinguishes a rank that is stopped or unreachable from one that is only busy.

    It counts this rank's heartbeats and not the elapsed time, so a job that was suspended as a whole is not aborted.
    """

    def __init__(self, peer_set: PeerSet, timeout: float) -> None:
        self._peer_set = peer_set
        self._period = timeout / _HEARTBEATS_PER_TIMEOUT
        self.max_silence_seconds = _MAX_MISSED_HEARTBEATS * self._period
        self._next_heartbeat_time = time.monotonic() + self._period

    @property
    def seconds_to_next_heartbeat(self) -> float:
        return max(self._next_heartbeat_time - time.monotonic(), 0)

    def check_peers(self, is_sending: bool) -> List[Peer]:
        """If a heartbeat is due, returns the unresponsive peers, and sends the heartbeat if `is_sending`."""
        if self.seconds_to_next_heartbeat:
            return []
        self._next_heartbeat_time = time.monotonic() + self._period
        peers = self._peer_set.peers
        for peer in peers:
            peer.missed_heartbeat_count += 1
            if is_sending:  # also to a rank that has finished, and waits for this one to finish
                self._peer_set.send_heartbeat(peer.rank)
        return [
            peer for peer in peers if peer.missed_heartbeat_count > _MAX_MISSED_HEARTBEATS and not peer.shutdown_reason
        ]


class _InterruptTarget:
    abort_job: Callable[[str], None]  # of the current communicator


def install_interrupt_handler(abort_job: Callable[[str], None]) -> None:
    """Makes Ctrl-C end a job whose main thread waits in native code, where Python handles no signal.

    The program gets its KeyboardInterrupt if it can take one in time. Nothing is installed in a program that handles
    signals itself. A later call only replaces `abort_job`.
    """
    _InterruptTarget.abort_job = abort_job
    is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not is_default or threading.current_thread() is not threading.main_thread():
        return
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    previous_descriptor = signal.set_wakeup_fd(write_end)
    if previous_descriptor != -1:
        signal.set_wakeup_fd(previous_descriptor)
        return
    handled_event = threading.Event()

    def handle_interrupt(*_: object) -> None:
        handled_event.set()
        raise KeyboardInterrupt

    def monitor_signals() -> None:
        for signal_numbers in iter(lambda: os.read(read_end, 64), b""):
            if signal.SIGINT in signal_numbers and signal.getsignal(signal.SIGINT) is handle_interrupt:
                if not handled_event.wait(_INTERRUPT_GRACE_SECONDS):
                    _InterruptTarget.abort_job("it was interrupted")
                handled_event.clear()

    signal.signal(signal.SIGINT, handle_interrupt)
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    threading.Thread(target=monitor_signals, name="mx_rec-interrupts", daemon=True).start()
