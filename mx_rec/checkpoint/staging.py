"""Temporary directories beside a destination, and the removal of those that killed processes have left."""

import contextlib
import os
import re
import secrets
from typing import Iterator

from mx_rec.checkpoint import files, locks
from mx_rec.checkpoint.commit import recover_interrupted_save
from mx_rec.checkpoint.errors import DirectoryInUseError, log_cleanup_errors, translate_errors
from mx_rec.checkpoint.file_system import get_local_path
from mx_rec.checkpoint.paths import SAVING_PREFIX, CheckpointPath
from mx_rec.checkpoint.rank_group import RankGroup

EXPORTING_PREFIX = ".exporting-"
_STAGING_NAME_PATTERN = re.compile(f"({re.escape(SAVING_PREFIX)}|{re.escape(EXPORTING_PREFIX)})(.+)", re.DOTALL)


def _is_link_or_read_only(path: str) -> bool:
    """Returns whether `path` is a link or another user's, as it may be in the system's temporary directory."""
    local_path = get_local_path(path)
    return local_path is not None and (files.is_link(path) or not os.access(local_path, os.W_OK))


def remove_abandoned_directories(parent: str) -> None:
    """Removes the staging directories in `parent` that no live process has locked.

    A save that was killed after it had written its manifest is completed. A failure is only logged.
    """
    for match in filter(None, map(_STAGING_NAME_PATTERN.fullmatch, files.list_directory(parent))):
        directory = os.path.join(parent, match[0])
        path = CheckpointPath(parent, match[2])
        if _is_link_or_read_only(directory):
            continue
        lock = locks.hold_lock(parent, path.series.name, is_for_cleanup=True)
        with log_cleanup_errors(parent), contextlib.suppress(DirectoryInUseError), lock:
            if match[1] == SAVING_PREFIX:
                recover_interrupted_save(path)
            elif files.exists(directory):
                files.remove_tree(directory)


@contextlib.contextmanager
def create_temporary_directory(parent: str, prefix: str = SAVING_PREFIX) -> Iterator[str]:
    """Yields a new directory in `parent` and removes it on exit. If the process is killed, a later call removes it.

    Args:
        parent: a directory on any file system; it is created if necessary.
        prefix: SAVING_PREFIX or EXPORTING_PREFIX.
    """
    name = secrets.token_hex(8)
    directory = os.path.join(parent, prefix + name)
    with locks.hold_lock(parent, name):
        try:
            with translate_errors(directory, "create"):
                remove_abandoned_directories(parent)
            files.create_directory(directory)
            yield directory
        finally:
            with log_cleanup_errors(parent):
                if files.exists(directory):
                    files.remove_tree(directory)


@contextlib.contextmanager
def create_shared_temporary_directory(ranks: RankGroup, parent: str, prefix: str = SAVING_PREFIX) -> Iterator[str]:
    """Yields the directory of rank 0's `create_temporary_directory` on all ranks, which must all call it."""
    with contextlib.ExitStack() as stack:
        yield ranks.run_on_root(lambda: stack.enter_context(create_temporary_directory(parent, prefix)))
