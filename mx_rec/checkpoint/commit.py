"""The order of file operations that leaves a checkpoint complete whenever a process is killed.

The tables are written to a hidden staging directory, the manifest last. That commits the checkpoint: readers find its
files while they move to the table directory, and if the moves are interrupted, the next save completes them. No
directory is renamed, because not every file system supports that. A dense part that would overwrite another is staged
too, twice: one copy to move, and one to read in the meantime.
"""

import os

from mx_rec.checkpoint import files
from mx_rec.checkpoint.errors import CheckpointError, translate_errors
from mx_rec.checkpoint.manifest import Manifest, encode_manifest, read_manifest
from mx_rec.checkpoint.paths import DENSE_SUFFIX_PATTERN, MANIFEST_NAME, SAVING_PREFIX, CheckpointPath, list_series

DELETED_MARKER_NAME = "retired"  # in a table directory with files that only later deltas need
ASCEND_EXPORT_NAME = "key-emb.npy"
_DENSE_COPY_NAME = "spare"
_IN_PLACE_MARKER_NAME = "in-place"  # in the staging directory: this save created the dense files at the prefix
_DENSE_FILE_PATTERN = rf"({DENSE_SUFFIX_PATTERN}|\.meta)"
_TEMPORARY_DENSE_PATTERN = rf"{_DENSE_FILE_PATTERN}\.(tempstate\d+|tmp[0-9a-f]{{32}})|_temp(_[0-9a-f]{{32}})?"
_ANY_EXTENSION_PATTERN = r"\..*"


def begin_save(path: CheckpointPath) -> None:
    """Recovers the interrupted saves of the series, and creates the staging directory."""
    with translate_errors(path.staging_directory, "create"):
        for interrupted_path in list_series(path, SAVING_PREFIX):
            recover_interrupted_save(interrupted_path)
    files.create_directory(path.staging_directory)


def begin_dense_save(path: CheckpointPath) -> str:
    """Returns the prefix at which to write the dense part."""
    if path.exists():
        return path.staged_dense_prefix
    files.create_empty_file(os.path.join(path.staging_directory, _IN_PLACE_MARKER_NAME))
    return path.prefix


def recover_interrupted_save(path: CheckpointPath) -> None:
    """Completes an interrupted save that has its manifest, and otherwise deletes all that it has written."""
    if path.has_staged_manifest():
        _move_staged_files(path)
    elif files.exists(path.staging_directory):
        pattern = _TEMPORARY_DENSE_PATTERN
        if files.exists(os.path.join(path.staging_directory, _IN_PLACE_MARKER_NAME)) and not path.has_table_directory():
            pattern += f"|{_DENSE_FILE_PATTERN}"
        for suffix in files.list_suffixes(path.prefix, pattern):
            if files.is_directory(path.prefix + suffix):
                files.remove_tree(path.prefix + suffix)
            else:
                files.remove_file(path.prefix + suffix)
        files.remove_tree(path.staging_directory)


def commit_save(path: CheckpointPath, manifest: Manifest) -> None:
    """Writes the manifest, and moves the staged files to their final paths."""
    with translate_errors(path.prefix, "finish"):
        for suffix in files.list_suffixes(path.staged_dense_prefix, _ANY_EXTENSION_PATTERN):
            copy_path = os.path.join(path.staging_directory, _DENSE_COPY_NAME + suffix)
            files.copy_file(path.staged_dense_prefix + suffix, copy_path)
            files.check_size(copy_path, files.get_size(path.staged_dense_prefix + suffix))
            files.sync_file(copy_path)
        files.write_atomically(path.staged_manifest, encode_manifest(manifest))
        files.sync_file(path.staging_directory)
        files.sync_file(path.directory)
        _move_staged_files(path)


def _move_staged_files(path: CheckpointPath) -> None:
    """Moves a committed checkpoint out of its staging directory. It can be restarted after any of its steps."""
    manifest = read_manifest(path.staged_manifest)
    copy_prefix = os.path.join(path.staging_directory, _DENSE_COPY_NAME)
    table_directory = path.get_table_directory(is_delta=manifest.base is not None)
    for suffix in files.list_suffixes(copy_prefix, _ANY_EXTENSION_PATTERN):
        files.rename_file(copy_prefix + suffix, path.prefix + suffix, overwrite=True)
    files.create_directory(table_directory)
    mark_deleted(path)
    shard_names = [name for name in files.list_directory(path.staging_directory) if name.startswith(manifest.id)]
    for name in [*shard_names, MANIFEST_NAME]:
        staged_path = os.path.join(path.staging_directory, name)
        files.rename_file(staged_path, os.path.join(table_directory, name), overwrite=True)
    files.sync_file(table_directory)
    files.sync_file(path.directory)
    files.remove_tree(path.staging_directory)


def _remove_ascend_exports(directory: str) -> None:
    """Removes the file of `sparse.export`, and the temporary files of killed exports."""
    prefix = os.path.join(directory, ASCEND_EXPORT_NAME)
    suffixes = files.list_suffixes(prefix, r"(\.[0-9a-f]{16})?")
    for suffix in suffixes:
        files.remove_file(prefix + suffix)
    if suffixes:
        files.remove_directory_if_empty(directory)


def mark_deleted(path: CheckpointPath) -> None:
    """Makes the checkpoint unreadable by its path. Its files stay until no delta needs them."""
    for table_directory in path.table_directories:
        manifest_path = os.path.join(table_directory, MANIFEST_NAME)
        if not files.exists(manifest_path):
            continue
        files.write_atomically(os.path.join(table_directory, DELETED_MARKER_NAME), b"")
        for name in files.list_directory(table_directory):
            if "." not in name and files.is_directory(os.path.join(table_directory, name)):
                _remove_ascend_exports(os.path.join(table_directory, name))
        try:
            checkpoint_id = read_manifest(manifest_path).id
        except CheckpointError:
            files.remove_file(manifest_path)
        else:
            files.rename_file(manifest_path, os.path.join(table_directory, f"{checkpoint_id}.json"), overwrite=True)
