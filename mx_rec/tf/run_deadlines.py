"""Cancels the collectives of a run that waits for other ranks, once it has timed out or its session has closed."""

import functools
import threading
from typing import Any, Callable, Dict, Optional

from mx_rec.distributed.communicator import Communicator
from mx_rec.tf.internals.sessions import get_run_timeout, is_session_open
from mx_rec.tf.run_dispatch import RunResult, SessionRun
from mx_rec.tf.types import Session, Structure, tf

_SESSION_CLOSED_REASON = "its session was closed"
_GRACE_SECONDS = 1.0  # for a run that has been cancelled to end by itself


class _DeadlineState:
    communicator: Communicator  # of the latest runtime

    def __init__(self) -> None:
        self.session_ids: Dict[SessionRun, int] = {}  # of the runs in progress


_state = _DeadlineState()


def set_communicator(communicator: Communicator) -> None:
    """Sets the communicator whose collectives are cancelled."""
    _state.communicator = communicator


def _start_timer(seconds: float, callback: Callable[[], None]) -> threading.Timer:
    """Calls `callback` after `seconds` and the grace period."""
    timer = threading.Timer(seconds + _GRACE_SECONDS, callback)
    timer.daemon = True
    timer.start()
    return timer


def run_with_deadline(
    original: Callable[..., Structure],
    session: Session,
    fetches: Structure,
    feed_dict: Optional[dict] = None,
    options: Optional[tf.RunOptions] = None,
    *args: Any,
    **kwargs: Any,
) -> Structure:
    """Wraps `Session.run`, and cancels the pending collectives if the run exceeds its timeout."""
    timeout = get_run_timeout(session, options)
    if timeout <= 0:
        return original(session, fetches, feed_dict, options, *args, **kwargs)
    reason = f"a run timed out after {timeout:g} s"
    cancel_collectives = functools.partial(_state.communicator.cancel_pending_collectives, reason)
    timer = _start_timer(timeout, cancel_collectives)
    try:
        return original(session, fetches, feed_dict, options, *args, **kwargs)
    except tf.errors.DeadlineExceededError:
        cancel_collectives()  # without asynchronous kernels the run ends by itself, and leaves its collectives pending
        raise
    finally:
        timer.cancel()


def intercept_run(run: SessionRun) -> RunResult:
    """Tracks the run, and cancels the pending collectives if the close of its session ends it."""
    _state.session_ids[run] = id(run.session)
    try:
        return run.proceed()
    except tf.errors.CancelledError:
        if not is_session_open(run.session):
            _state.communicator.cancel_pending_collectives(_SESSION_CLOSED_REASON)
        raise
    finally:
        del _state.session_ids[run]


def schedule_cancellation(session: Session) -> None:
    """Cancels the pending collectives if a run of the closing `session` has not ended after the grace period."""
    runs = {run for run, session_id in _state.session_ids.copy().items() if session_id == id(session)}

    def cancel_if_running() -> None:
        if not runs.isdisjoint(_state.session_ids.copy()):
            _state.communicator.cancel_pending_collectives(_SESSION_CLOSED_REASON)

    if runs:
        _start_timer(0, cancel_if_running)
