"""Keeps TensorFlow's state file, its pruning and the table directories consistent with each other."""

import contextlib
import os
import re
import threading
from typing import Any, Callable, Iterator, Optional, Tuple

from mx_rec.checkpoint import files, reservations, retention
from mx_rec.checkpoint.paths import CheckpointPath
from mx_rec.checkpoint.rank_group import RankGroup
from mx_rec.checkpoint.state_file import DEFAULT_STATE_FILE, CheckpointState, relocate_state
from mx_rec.common.validation import make_argument_error
from mx_rec.tf.internals.saver import ManagerView, record_checkpoint, write_state_file
from mx_rec.tf.internals.sessions import is_session_open
from mx_rec.tf.saving.gfile import translate_tf_errors
from mx_rec.tf.types import tf

_CheckpointStateProto = Any  # TensorFlow does not export the class


class _ManagerSaveState(threading.local):
    is_active = False  # whether this thread is in `CheckpointManager.save`
    written_checkpoint: Optional[Tuple[RankGroup, CheckpointPath]] = None  # only if it has tables


_manager_save = _ManagerSaveState()


def check_save_path(argument_name: str, path: CheckpointPath) -> None:
    """Raises for a prefix that does not match itself as a glob pattern, which is how TensorFlow looks it up."""
    if re.search(r"[\[\\]", re.sub(r"^\w+://[^/]*", "", path.prefix)):
        allowed = "free of '[' and '\\', or TensorFlow could not find it again"
        raise make_argument_error(argument_name, path.prefix, allowed)


def release_closed_sessions() -> None:
    """Releases the directories that closed sessions have reserved."""
    for owner in reservations.list_owners():
        if isinstance(owner, (tf.Session, tf.InteractiveSession)) and not is_session_open(owner):
            reservations.release_reservations(owner)


def list_as_latest(saver: tf.train.Saver, path: CheckpointPath, state_file: str, meta_graph_suffix: str) -> None:
    """Writes the Saver's state file and applies its `max_to_keep`, both to the checkpoints in this directory only."""
    kept_prefixes, expired_prefixes = record_checkpoint(
        saver, path.prefix, lambda prefix: files.is_same_path(os.path.dirname(prefix), path.directory)
    )
    state_path = os.path.join(path.directory, state_file)
    with translate_tf_errors(state_path, "write"):
        for prefix in expired_prefixes:
            retention.mark_unlisted(CheckpointPath.from_prefix(prefix), state_file)
        write_state_file(path.prefix, kept_prefixes, state_file)
        files.sync_file(state_path)
        files.sync_file(path.directory)
    keeps_all = not saver.saver_def.max_to_keep
    retention.delete_unlisted(path, state_file, None if keeps_all else kept_prefixes, meta_graph_suffix)


@contextlib.contextmanager
def manage_object_checkpoint(ranks: RankGroup, owner: object, path: CheckpointPath) -> Iterator[None]:
    """Surrounds the writing of a `tf.train.Checkpoint` with tables, with or without a CheckpointManager."""
    check_save_path("file_prefix", path)
    state_file = DEFAULT_STATE_FILE if _manager_save.is_active else None
    reservations.reserve_directory(ranks, owner, path, state_file)
    with retention.track_until_listed(ranks, path, state_file):
        yield
    _manager_save.written_checkpoint = (ranks, path) if _manager_save.is_active else None


def save_with_manager(
    original: Callable[..., Optional[str]], manager: tf.train.CheckpointManager, *args: Any, **kwargs: Any
) -> Optional[str]:
    """Wraps `CheckpointManager.save`, so that it prunes only its directory, including what killed jobs have left."""
    view = ManagerView(manager)
    view.untrack_checkpoints(lambda prefix: not files.is_same_path(os.path.dirname(prefix), view.directory))
    _manager_save.is_active = True
    try:
        result = original(manager, *args, **kwargs)
        if _manager_save.written_checkpoint is not None:
            ranks, path = _manager_save.written_checkpoint
            ranks.run_on_root(lambda: retention.delete_unlisted(path, DEFAULT_STATE_FILE, view.get_kept_prefixes()))
        return result
    finally:
        _manager_save.is_active = False
        _manager_save.written_checkpoint = None


def read_relocated_state(
    original: Callable[..., Optional[_CheckpointStateProto]], checkpoint_dir: str, latest_filename: Optional[str] = None
) -> Optional[_CheckpointStateProto]:
    """Wraps `get_checkpoint_state`, so that a copied or moved directory refers to the checkpoints in it."""
    proto = original(checkpoint_dir, latest_filename)
    if proto is not None:
        state = CheckpointState(proto.model_checkpoint_path, list(proto.all_model_checkpoint_paths))
        state = relocate_state(state, os.fsdecode(checkpoint_dir))
        proto.model_checkpoint_path = state.latest_prefix
        proto.all_model_checkpoint_paths[:] = state.all_prefixes
    return proto


def delete_checkpoint_files(_original: Callable[[str], None], pattern: str) -> None:
    """Replaces the function with which TensorFlow prunes, which also expands wildcards in the directory and name."""
    retention.delete_matching_files(os.fsdecode(pattern))
