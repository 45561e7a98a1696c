"""Decides when eviction passes run, for `EvictHook` and the Keras callback."""

import time
from typing import List, Optional, Sequence

from mx_rec.distributed.timer import SharedTimer
from mx_rec.runtime.context import get_runtime
from mx_rec.runtime.table import Table


class EvictionSchedule:
    """A schedule of eviction passes by time and by step, which runs each pass after the same step on all ranks.

    Its state is each table's `last_eviction_time` and `last_eviction_check_step`, which checkpoints save and restore.
    The time between two jobs therefore counts toward the interval. All ranks must make the same calls.

    Args:
        name: Identifies the caller in collectives and in error messages.
        interval_seconds: The wall-clock time from one pass to the next.
        interval_steps: A pass also follows each step that reaches a multiple of this, unless it is None.
    """

    def __init__(self, name: str, interval_seconds: float, interval_steps: Optional[int]) -> None:
        self._name = name
        self._interval_seconds = interval_seconds
        self._interval_steps = interval_steps
        self._tables: List[Table] = []
        self._timer: Optional[SharedTimer] = None

    def start(self, tables: Sequence[Table], step: int) -> None:
        """Starts the schedule at the current `step`. It runs the passes that were due by step when last saved."""
        self._tables = list(tables)
        self._communicator = get_runtime().communicator
        if self._interval_steps is not None:
            steps = self._communicator.all_gather_object(self._name, step)
            if len(set(steps)) > 1:
                raise RuntimeError(f"{self._name} needs one global step on all ranks, but they have {steps}")
        self._restart_timer()
        self.evict_if_due(step, is_after_training=False)

    def _get_time(self) -> float:
        """Returns the wall-clock time of rank 0."""
        return float(self._communicator.all_gather_object(self._name, time.time())[0])

    def _restart_timer(self) -> None:
        now = self._get_time()
        for table in self._tables:
            # A time in the future comes from a host whose clock was ahead.
            table.last_eviction_time = now if table.last_eviction_time is None else min(table.last_eviction_time, now)
        self._start_times = self._get_start_times()
        elapsed_seconds = now - min(filter(None, self._start_times), default=now)
        self._timer = SharedTimer(self._communicator, self._name, self._interval_seconds - elapsed_seconds)

    def _get_start_times(self) -> List[Optional[float]]:
        return [table.last_eviction_time for table in self._tables]

    def has_step_mismatch(self, step: int) -> bool:
        """Returns whether any table's `last_eviction_check_step` differs from `step`, as after a restore."""
        if self._interval_steps is None:
            return False
        return any(table.last_eviction_check_step != step for table in self._tables)

    def _advance_step(self, table: Table, step: int) -> bool:
        """Returns whether a multiple of the step interval has been reached since the previous call."""
        if self._interval_steps is None:
            return False
        previous_step = table.last_eviction_check_step
        table.last_eviction_check_step = step
        return previous_step is not None and step // self._interval_steps > previous_step // self._interval_steps

    def evict_if_due(self, step: int, is_after_training: bool = True) -> None:
        """Runs the passes that are due at `step`. Those that are due by time run only if `is_after_training`."""
        if self._timer is None or not self._tables:
            return
        if self._start_times != self._get_start_times():  # a table has been restored or reset
            self._restart_timer()
        due_tables = [table for table in self._tables if self._advance_step(table, step)]
        is_timer_expired = is_after_training and self._timer.is_expired()
        if not is_timer_expired and not due_tables:
            return
        now = self._get_time()
        for table in self._tables:
            is_expired = is_timer_expired and now - (table.last_eviction_time or now) >= self._interval_seconds
            if is_expired or table in due_tables:
                table.evict()
                table.last_eviction_time = now
        self._restart_timer()
