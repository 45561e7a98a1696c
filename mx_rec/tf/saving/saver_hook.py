"""Makes `CheckpointSaverHook` save in the same step on all ranks, and once more on SIGTERM."""

import functools
import weakref
from typing import Callable, Optional, Tuple

from mx_rec.checkpoint import preemption
from mx_rec.common.patching import wrap_method
from mx_rec.distributed.timer import SharedTimer
from mx_rec.runtime.context import get_runtime
from mx_rec.tf.context import ConfigInitializer
from mx_rec.tf.internals.saver import SaverHookView
from mx_rec.tf.internals.sessions import is_session_open
from mx_rec.tf.run_dispatch import add_close_listener
from mx_rec.tf.saving import coverage, schedule
from mx_rec.tf.types import Session, tf


class _SynchronizedTimer(tf.train.SecondOrStepTimer):
    """A saver hook's timer that triggers in the same step on all ranks."""

    def __init__(self, hook: SaverHookView, interval_seconds: float, read_step: Callable[[], int]) -> None:
        super().__init__(hook.interval_seconds, hook.interval_steps)
        self._interval_steps = hook.interval_steps
        self._read_step = read_step
        self._step = read_step()
        self._is_due = False
        self._shared_timer = SharedTimer(get_runtime().communicator, "CheckpointSaverHook", interval_seconds)

    def should_trigger_for_step(self, step: int) -> bool:
        # The hook has read `step` concurrently with its increment, so the ranks may not agree on it.
        previous_step = self._step
        self._step = self._read_step()
        if self._step != previous_step:
            is_due_by_steps = (
                self._interval_steps is not None and self._step >= self.last_triggered_step() + self._interval_steps
            )
            self._is_due = self._shared_timer.is_expired() or is_due_by_steps
        return self._is_due

    def update_last_triggered_step(self, step: int) -> Tuple[Optional[float], Optional[int]]:
        self._is_due = False
        self._shared_timer.restart()
        return super().update_last_triggered_step(step)


def _trigger_like_root(original: Callable[[int], bool], step: int) -> bool:
    decisions = get_runtime().communicator.all_gather_object("the timer of a saver's listener", bool(original(step)))
    return decisions[0]


def _synchronize_timers(hook: SaverHookView, session: Session) -> None:
    config = ConfigInitializer.get_instance()
    is_distributed = config.runtime.communicator.size > 1
    requested_intervals = [hook.interval_seconds]
    if config.is_incremental_checkpoint:
        requested_intervals += [config.save_delta_checkpoints_secs, config.save_checkpoint_due_time]
    intervals = [interval for interval in requested_intervals if interval is not None]
    if intervals and (is_distributed or intervals != [hook.interval_seconds]):
        hook.set_timer(_SynchronizedTimer(hook, min(intervals), lambda: int(session.run(hook.global_step))))
    if is_distributed:
        for timer in hook.listener_timers:  # the throttle of `train_and_evaluate`
            wrap_method(timer, "should_trigger_for_step", _trigger_like_root)


def _save_on_sigterm(hook: SaverHookView, session: Session) -> None:
    """Makes the hook save and exit on SIGTERM, unless the program or another hook handles the signal."""
    if not preemption.can_install_handler():
        return
    session_reference = weakref.ref(session)
    handler = preemption.PreemptionHandler(get_runtime().communicator, lambda: is_session_open(session_reference()))

    def check_after_run(
        original: Callable[..., None], context: tf.train.SessionRunContext, values: tf.train.SessionRunValues
    ) -> None:
        original(context, values)
        handler.save_and_exit_if_due(
            read_step=lambda: int(context.session.run(hook.global_step)),
            save_step=functools.partial(hook.save_unless_saved, context.session),
        )

    def check_at_end(original: Callable[[Session], None], session: Session) -> None:
        original(session)
        handler.exit_if_signalled()

    add_close_listener(after=preemption.remove_idle_handler)
    handler.install()
    hook.wrap_hook_method("after_run", check_after_run)
    hook.wrap_hook_method("end", check_at_end)


def start_saver_hook(
    original: Callable[..., None], hook: tf.train.CheckpointSaverHook, session: Session, coord: tf.train.Coordinator
) -> None:
    """Wraps `CheckpointSaverHook.after_create_session`."""
    view = SaverHookView(hook)
    if not coverage.get_covered_tables(view.saver, session):
        original(hook, session, coord)
        return
    _synchronize_timers(view, session)
    with schedule.mark_hook_starting():
        original(hook, session, coord)
    _save_on_sigterm(view, session)


def save_from_hook(
    original: Callable[..., bool], hook: tf.train.CheckpointSaverHook, session: Session, step: int
) -> bool:
    """Wraps `CheckpointSaverHook._save`."""
    with schedule.mark_hook_saving():
        return original(hook, session, step)
