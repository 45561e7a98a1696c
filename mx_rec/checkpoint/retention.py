"""Deletes old checkpoints: their dense files at once, and their table files once no delta is based on them.

A checkpoint that is about to enter or leave the state file has an `.unlisted-*` marker, so a kill cannot orphan it.
"""

import contextlib
import os
import re
from typing import Iterator, List, Optional, Sequence, Set

import xxhash

from mx_rec.checkpoint import files
from mx_rec.checkpoint.chain_cache import are_in_verified_chain
from mx_rec.checkpoint.commit import DELETED_MARKER_NAME, mark_deleted
from mx_rec.checkpoint.errors import MissingBaseError, log_cleanup_errors, translate_errors
from mx_rec.checkpoint.manifest import ID_LENGTH, ID_PATTERN, read_manifest_chain
from mx_rec.checkpoint.paths import (
    DELTA_PREFIX,
    FULL_PREFIX,
    MANIFEST_NAME,
    CheckpointPath,
    list_series,
    remove_alias_directories,
)
from mx_rec.checkpoint.rank_group import RankGroup
from mx_rec.checkpoint.state_file import read_state

_collected_series: Set[CheckpointPath] = set()  # absolute; those whose latest collection in this process succeeded


def _find_referenced_ids(table_directories: List[str], directory: str) -> Set[str]:
    """Returns the ids of the checkpoints in `table_directories` and of all their bases."""
    referenced_ids: Set[str] = set()
    for table_directory in table_directories:
        manifest_path = os.path.join(table_directory, MANIFEST_NAME)
        if not files.exists(manifest_path):
            continue
        with contextlib.suppress(MissingBaseError):  # part of this chain was deleted manually
            for _, manifest in read_manifest_chain(manifest_path, directory):
                if manifest.id in referenced_ids:
                    break
                referenced_ids.add(manifest.id)
    return referenced_ids


def _collect_garbage(path: CheckpointPath) -> None:
    """Deletes the unreferenced table files in the series of `path`. Files that no save has written are kept."""
    delta_directories = [other.get_table_directory(is_delta=True) for other in list_series(path, DELTA_PREFIX)]
    full_directories = [other.get_table_directory(is_delta=False) for other in list_series(path, FULL_PREFIX)]
    table_directories = full_directories + delta_directories
    marked_directories = [
        directory
        for directory in table_directories
        if not files.is_link(directory) and files.exists(os.path.join(directory, DELETED_MARKER_NAME))
    ]
    referenced_ids: Set[str] = set()
    if marked_directories:
        referenced_ids = _find_referenced_ids(delta_directories + marked_directories, path.directory)
    for directory in marked_directories:
        names = [name for name in files.list_directory(directory) if re.match(f"{ID_PATTERN}[-.]", name)]
        for name in names:
            if name[:ID_LENGTH] not in referenced_ids:
                files.remove_file(os.path.join(directory, name))
        if not any(name.endswith(".json") and name[:ID_LENGTH] in referenced_ids for name in names):
            files.remove_file(os.path.join(directory, DELETED_MARKER_NAME))
    for directory in table_directories:  # including those that a killed collection has emptied
        if not files.is_link(directory) and files.is_directory(directory):
            files.remove_directory_if_empty(directory)


def _is_delta_based_on(latest_path: CheckpointPath, pruned_paths: List[CheckpointPath]) -> bool:
    """Returns whether the latest save is a delta that needs all of `pruned_paths`, so that pruning frees nothing."""
    is_delta = files.exists(os.path.join(latest_path.get_table_directory(is_delta=True), MANIFEST_NAME))
    return is_delta and are_in_verified_chain(latest_path.series, pruned_paths)


def _delete_tables(latest_path: CheckpointPath, pruned_paths: List[CheckpointPath]) -> None:
    for path in pruned_paths:
        # A link leads to the files of another directory.
        if not files.exists(path.prefix + ".index") and not any(map(files.is_link, path.table_directories)):
            mark_deleted(path)
            remove_alias_directories(path)
    path_by_series = {path.series: path for path in (latest_path, *pruned_paths)}
    for path in path_by_series.values():
        series = path.absolute.series
        if series not in _collected_series or not _is_delta_based_on(latest_path, pruned_paths):
            _collected_series.discard(series)
            _collect_garbage(path)
            _collected_series.add(series)


def delete_pruned_tables(latest_path: CheckpointPath, pruned_paths: List[CheckpointPath]) -> None:
    """Deletes the tables of those `pruned_paths` whose dense part is gone. A failure is only logged.

    It also deletes the table files in the series of `latest_path` that are no longer needed.
    """
    with log_cleanup_errors(latest_path.directory):
        _delete_tables(latest_path, pruned_paths)


def delete_matching_files(pattern: str) -> None:
    """Deletes the files of one of TensorFlow's patterns, in which only the shard numbers at the end are wildcards."""
    match = re.fullmatch(r"(.*?)((?:-\?{5}-of-(?:\?{5}|\d{5}))?)", pattern, re.DOTALL)
    assert match is not None
    for suffix in files.list_suffixes(match[1], match[2].replace("?", r"\d")):
        with contextlib.suppress(FileNotFoundError):  # every rank has a CheckpointManager
            files.remove_file(match[1] + suffix)


def _get_marker_prefix(directory: str, state_file: str) -> str:
    return os.path.join(directory, f".unlisted-{xxhash.xxh32_hexdigest(os.fsencode(state_file))}-")


def mark_unlisted(path: CheckpointPath, state_file: str) -> None:
    """Records that the checkpoint is about to enter or leave `state_file`."""
    files.create_empty_file(_get_marker_prefix(path.directory, state_file) + path.name)


def unmark_unlisted(path: CheckpointPath, state_file: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        files.remove_file(_get_marker_prefix(path.directory, state_file) + path.name)


def find_unlisted(directory: str, state_file: str) -> List[CheckpointPath]:
    names = files.list_suffixes(_get_marker_prefix(directory, state_file), "(?s).+")
    return [CheckpointPath(directory, name) for name in names]


def delete_unlisted(
    latest_path: CheckpointPath,
    state_file: str,
    kept_prefixes: Optional[Sequence[str]],
    meta_graph_suffix: str = "meta",
) -> None:
    """Deletes the marked checkpoints in a directory, and removes the markers. A failure is only logged.

    Args:
        latest_path: the newest checkpoint in the directory, which is always kept.
        state_file: the name of the state file that the markers belong to.
        kept_prefixes: other checkpoints to keep, or None to keep all.
        meta_graph_suffix: the extension of the checkpoints' graph files.
    """
    with log_cleanup_errors(latest_path.directory):
        marked_paths = find_unlisted(latest_path.directory, state_file)
        kept_names = {latest_path.name, *map(os.path.basename, kept_prefixes or ())}
        expired_paths = [path for path in marked_paths if kept_prefixes is not None and path.name not in kept_names]
        for path in expired_paths:
            for suffix in (".index", ".data-?????-of-?????", f".{meta_graph_suffix}"):
                delete_matching_files(path.prefix + suffix)
        _delete_tables(latest_path, expired_paths)
        for path in marked_paths:
            unmark_unlisted(path, state_file)


def _prepare_listing(path: CheckpointPath, state_file: str) -> None:
    """Removes the temporary files and stale markers of killed jobs, and marks `path` as unlisted if it is new."""
    with translate_errors(path.directory or ".", "write in"):
        for name in files.list_directory(path.directory):
            if re.fullmatch(rf"({re.escape(state_file)}|graph\.pbtxt)\.tmp[0-9a-f]{{32}}", name):
                with log_cleanup_errors(path.directory):
                    files.remove_file(os.path.join(path.directory, name))
        marked_paths = find_unlisted(path.directory, state_file)
        state = read_state(path.directory, state_file) if marked_paths else None
        listed_names = [] if state is None else [os.path.basename(prefix) for prefix in state.all_prefixes]
        for marked_path in marked_paths:
            if marked_path.name in listed_names:
                unmark_unlisted(marked_path, state_file)
        if not path.exists():
            mark_unlisted(path, state_file)


@contextlib.contextmanager
def track_until_listed(ranks: RankGroup, path: CheckpointPath, state_file: Optional[str]) -> Iterator[None]:
    """Surrounds the writing of a checkpoint that is then to be listed in `state_file`, if that is not None.

    If the job is killed before the checkpoint is listed, a later `delete_unlisted` deletes it.
    """
    if state_file is None:
        yield
        return
    ranks.run_on_root(lambda: _prepare_listing(path, state_file))
    try:
        yield
    except Exception:
        if ranks.rank == 0:
            with log_cleanup_errors(path.directory):
                if not path.exists() and not path.has_staged_manifest():
                    unmark_unlisted(path, state_file)
        raise
