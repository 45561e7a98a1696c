"""A timer that expires after the same step on all ranks."""

import time

from mx_rec.distributed.communicator import Communicator

_MAX_CHECK_INTERVAL = 100  # in calls of `is_expired`


class SharedTimer:
    """A timer on rank 0's clock. Rank 0 also decides after how many calls the ranks next consult it.

    Args:
        communicator: Connects the ranks.
        name: Identifies the timer on all ranks.
        seconds: The time from a start to the expiry.
    """

    def __init__(self, communicator: Communicator, name: str, seconds: float) -> None:
        self._communicator = communicator
        self._name = name
        self._seconds = seconds
        self._check_interval = 1
        self._call_count = 0  # since the last check
        self._start_time = time.monotonic()
        self._last_check_time = self._start_time

    def restart(self) -> None:
        self._start_time = time.monotonic()

    def is_expired(self) -> bool:
        """Returns whether the time has elapsed. All ranks must call it equally often."""
        self._call_count += 1
        if self._call_count < self._check_interval:
            return False
        now = time.monotonic()
        remaining_seconds = self._start_time + self._seconds - now
        if self._communicator.size == 1:  # a check costs nothing, so every call makes one
            return remaining_seconds < 0
        remaining_calls = remaining_seconds * self._call_count / max(now - self._last_check_time, 1e-9)
        check_interval = min(remaining_calls / 2, 2 * self._call_count, _MAX_CHECK_INTERVAL)
        proposals = self._communicator.all_gather_object(self._name, (remaining_seconds < 0, int(check_interval)))
        is_expired, self._check_interval = proposals[0]
        self._call_count = 0
        self._last_check_time = now
        return bool(is_expired)
