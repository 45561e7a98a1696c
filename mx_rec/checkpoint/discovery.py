"""Finds a checkpoint and the chain of saves that it is based on. Only manifests are read."""

import functools
import os
from typing import Optional, Sequence

from mx_rec.checkpoint import files
from mx_rec.checkpoint.ascend_format import open_ascend_checkpoint
from mx_rec.checkpoint.errors import CheckpointError, make_corruption_error, translate_errors
from mx_rec.checkpoint.manifest import Manifest, TableEntry, get_shard_file_name, read_manifest_chain
from mx_rec.checkpoint.paths import MANIFEST_NAME, CheckpointPath
from mx_rec.checkpoint.reader import BlockReader, ChainEntry, Checkpoint, SavedTable, TableIncrement
from mx_rec.checkpoint.shard_files import check_shard_size, read_shard_blocks
from mx_rec.checkpoint.state_file import DEFAULT_STATE_FILE, read_state


def find_checkpoint(location: str) -> CheckpointPath:
    """Returns the checkpoint that `location` refers to, which need not exist.

    Args:
        location: a checkpoint's prefix, one of its dense files, its table directory, or a directory with a state file.
    """
    with translate_errors(location, "read"):
        path = CheckpointPath.from_prefix(location)
        if path.name and path.has_table_directory():
            return path
        if not files.is_directory(location):
            return CheckpointPath.from_prefix(os.path.splitext(location)[0]) if files.exists(location) else path
        owner_path = CheckpointPath.from_table_directory(location)
        if owner_path is not None and not files.exists(os.path.join(location, DEFAULT_STATE_FILE)):
            return owner_path
        state = read_state(location)
    if state is None:
        raise CheckpointError(
            f"{location} has no file 'checkpoint' that names its latest checkpoint; pass a checkpoint's prefix"
        )
    return CheckpointPath.from_prefix(state.latest_prefix)


def _open_increment(manifest: Manifest, table: TableEntry, directories: Sequence[str]) -> TableIncrement:
    """Returns readers for the table's files. Each file is in the first of `directories` that has it."""
    table_index = manifest.tables.index(table)
    readers = []
    for shard_file in table.shard_files:
        name = get_shard_file_name(manifest.id, table_index, shard_file.rank, shard_file.kind)
        candidates = [os.path.join(directory, name) for directory in directories]
        path = next(filter(files.exists, candidates[:-1]), candidates[-1])
        readers.append(
            BlockReader(
                kind=shard_file.kind,
                owner_rank=shard_file.rank if table.is_sharded_by_hash else None,
                key_count=shard_file.key_count,
                byte_count=shard_file.byte_count,
                check_size=functools.partial(check_shard_size, path, table, shard_file),
                read_blocks=functools.partial(read_shard_blocks, path, table, shard_file),
            )
        )
    return TableIncrement(manifest.rank_count, readers)


def open_checkpoint(path: CheckpointPath, excluded_base_id: Optional[str] = None) -> Checkpoint:
    """Opens a checkpoint in this library's format or in the layout of Ascend mx_rec.

    Args:
        path: the checkpoint.
        excluded_base_id: if the chain has this base, it ends before it. Such a result cannot be restored.
    """
    with translate_errors(path.prefix, "read"):
        is_staged = path.has_staged_manifest()
        candidate_directories = [path.staging_directory] if is_staged else path.table_directories
        candidates = [os.path.join(directory, MANIFEST_NAME) for directory in candidate_directories]
        newest_manifest_path = next(filter(files.exists, candidates), None)
        if newest_manifest_path is None:
            return open_ascend_checkpoint(path)
        chain = []
        for manifest_path, manifest in read_manifest_chain(newest_manifest_path, path.directory):
            chain.append((manifest_path, manifest))
            if manifest.base is not None and manifest.base.id == excluded_base_id:
                break
    _, newest_manifest = chain[0]
    directories_by_save = [[os.path.dirname(manifest_path)] for manifest_path, _ in chain]
    if is_staged:
        directories_by_save[0].append(path.get_table_directory(is_delta=newest_manifest.base is not None))
    tables = {}
    for newest_entry in newest_manifest.tables:
        increments = []
        for (manifest_path, manifest), directories in zip(chain, directories_by_save):
            entry = manifest.find_table(newest_entry.name)
            if entry is None or entry.layout != newest_entry.layout:
                reason = f"it lacks the table {newest_entry.name!r} that a delta is based on"
                raise make_corruption_error(manifest_path, reason)
            increments.append(_open_increment(manifest, entry, directories))
        tables[newest_entry.name] = SavedTable(newest_entry, increments)
    entries = [ChainEntry(directories[-1], manifest) for (_, manifest), directories in zip(chain, directories_by_save)]
    return Checkpoint(path.prefix, path.find_dense_prefix(), entries, tables)


def verify_dense_files(checkpoint: Checkpoint) -> None:
    """Raises CheckpointError if a dense file differs from the one that was saved with the tables."""
    if checkpoint.manifest is None:
        return
    for dense_file in checkpoint.manifest.dense_files:
        path = checkpoint.dense_prefix + dense_file.suffix
        files.check_size(path, dense_file.byte_count)
        if files.compute_checksum(path) != dense_file.checksum:
            raise make_corruption_error(path, "it is not the file that was saved with the tables")
