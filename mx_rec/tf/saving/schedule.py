"""Decides whether a Saver's save is needed and whether it may be a delta, from the settings and earlier saves."""

import contextlib
import threading
import time
import weakref
from typing import Callable, Iterator, List, Optional, Tuple

from mx_rec.checkpoint.deltas import SaveOptions
from mx_rec.checkpoint.manifest import Manifest
from mx_rec.checkpoint.paths import CheckpointPath
from mx_rec.common.validation import check_flag
from mx_rec.tf.context import ConfigInitializer
from mx_rec.tf.types import Session

_MAX_CHAIN_LENGTH = 100


class _SaverHistory:
    last_path: Optional[CheckpointPath] = None  # that was saved or restored
    last_restore: Optional[Tuple["weakref.ref[Session]", CheckpointPath]] = None  # until a saver hook has started


class _HookState(threading.local):
    is_starting = False
    is_saving = False  # including the calls of its listeners


_history = _SaverHistory()
_hook_state = _HookState()


@contextlib.contextmanager
def mark_hook_starting() -> Iterator[None]:
    """Surrounds a saver hook's `after_create_session`."""
    was_starting = _hook_state.is_starting
    _hook_state.is_starting = True
    try:
        yield
    finally:
        _hook_state.is_starting = was_starting
    _history.last_restore = None


@contextlib.contextmanager
def mark_hook_saving() -> Iterator[None]:
    """Surrounds each save of a saver hook."""
    was_saving = _hook_state.is_saving
    _hook_state.is_saving = True
    try:
        yield
    finally:
        _hook_state.is_saving = was_saving


def record_save(path: CheckpointPath) -> None:
    _history.last_path = path
    ConfigInitializer.get_instance().restore_model_version = None  # it applies until the first save


def record_restore(session: Session, path: CheckpointPath) -> None:
    _history.last_path = path
    _history.last_restore = (weakref.ref(session), path.absolute)


def get_last_checkpoint() -> Optional[CheckpointPath]:
    """Returns the checkpoint that a Saver has saved or restored last."""
    return _history.last_path


def is_redundant_save(session: Session, path: CheckpointPath) -> bool:
    """Returns whether a starting saver hook is saving what has just been restored, which is slow for large tables."""
    if not _hook_state.is_starting or _history.last_restore is None:
        return False
    session_reference, restored_path = _history.last_restore
    return session_reference() is session and restored_path == path.absolute


def _should_extend_chain(chain: List[Manifest]) -> bool:
    *deltas, full_save = chain
    due_time = ConfigInitializer.get_instance().save_checkpoint_due_time
    if due_time is not None:
        return time.time() < full_save.save_time + due_time
    delta_byte_count = sum(delta.table_byte_count for delta in deltas)
    return delta_byte_count < full_save.table_byte_count and len(deltas) < _MAX_CHAIN_LENGTH


def _accept_any_base(_chain: List[Manifest]) -> bool:
    return True


def build_save_options(is_incremental_checkpoint: object, save_delta: object) -> SaveOptions:
    """Returns the options for a call of `Saver.save` with these arguments."""
    config = ConfigInitializer.get_instance()
    accepts_delta_base: Optional[Callable[[List[Manifest]], bool]] = None
    if check_flag("save_delta", save_delta):
        accepts_delta_base = _accept_any_base
    elif _hook_state.is_saving and config.is_incremental_checkpoint:
        accepts_delta_base = _should_extend_chain
    starts_chain = check_flag("is_incremental_checkpoint", is_incremental_checkpoint) or accepts_delta_base is not None
    return SaveOptions(
        accepts_delta_base=accepts_delta_base,
        starts_chain=starts_chain,
        tracks_dirty_keys=config.is_incremental_checkpoint,
        min_access_count=config.recent_key_count_threshold,
    )
