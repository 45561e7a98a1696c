"""Saves tables beside a dense checkpoint. Each rank writes its partition of the keys, and rank 0 commits the save."""

import contextlib
import functools
import itertools
import os
import secrets
import time
from typing import Callable, Dict, Iterator, List, Mapping, NamedTuple, Optional, Type

from mx_rec.checkpoint import commit, deltas, files, locks
from mx_rec.checkpoint.background import PrefetchIterator
from mx_rec.checkpoint.deltas import FULL_SAVE, SaveOptions
from mx_rec.checkpoint.errors import log_cleanup_errors, translate_errors
from mx_rec.checkpoint.manifest import (
    ID_LENGTH,
    DenseFile,
    Manifest,
    ShardFile,
    TableEntry,
    TableProgress,
    count_keys,
    get_shard_file_name,
)
from mx_rec.checkpoint.paths import DENSE_SUFFIX_PATTERN, CheckpointPath
from mx_rec.checkpoint.rank_group import RankGroup
from mx_rec.checkpoint.shard_files import ShardFileWriter
from mx_rec.checkpoint.staging import remove_abandoned_directories
from mx_rec.checkpoint.write_partition import WritePartition
from mx_rec.runtime.table import Table
from mx_rec.storage.blocks import BlockKind


class _WriteResult(NamedTuple):
    """What one rank has written of one table. The counts are of all its keys, also in a delta."""

    row_count: int
    pending_key_count: int
    shard_files: List[ShardFile]
    write_count: Optional[int]  # the storage's, before the keys were read


def _get_progress(table: Table) -> TableProgress:
    storage = table.storage
    counters = storage.get_counters()
    progress = TableProgress(
        seed=counters.seed, update_count=counters.update_count, last_eviction_time=table.last_eviction_time
    )
    if storage.key_metadata is None or not storage.metadata_word_count:
        return progress
    return progress._replace(
        clock=counters.clock,
        clock_has_timestamps=counters.clock_has_timestamps,
        step_count=counters.step_count,
        threshold_history=storage.key_metadata.threshold_history,
        last_eviction_check_step=table.last_eviction_check_step,
    )


def _describe_table(name: str, table: Table, rank_count: int) -> TableEntry:
    """Returns the table's manifest entry without files and key counts."""
    storage = table.storage
    return TableEntry(
        name=name,
        dim=table.config.dim,
        optimizer_state=storage.optimizer_state,
        metadata_word_count=storage.metadata_word_count,
        row_count=0,
        pending_key_count=0,
        progress=_get_progress(table),
        shard_files=[],
        is_sharded_by_hash=len(table.holders) == rank_count,
        filter_line_count=None if storage.bloom_filter is None else storage.bloom_filter.total_line_count,
    )


def _write_partition(
    partition: WritePartition, get_path: Callable[[BlockKind], str], rank: int, min_access_count: Optional[int]
) -> _WriteResult:
    """Writes all keys of the partition, or with a `min_access_count` its dirty keys."""
    storage = partition.storage
    writers: Dict[BlockKind, ShardFileWriter] = {}
    with contextlib.ExitStack() as stack:
        stack.enter_context(storage.pause_tier_movement())
        write_count = storage.write_count
        if min_access_count is None or storage.get_dirty_key_status() is None:
            local_blocks = storage.export_blocks()
        else:
            local_blocks = storage.export_dirty_blocks(min_access_count)
        key_blocks = stack.enter_context(
            contextlib.closing(partition.assemble_blocks(local_blocks, storage.vector_count))
        )
        bloom_filter = storage.bloom_filter if partition.is_primary_copy else None
        blocks = itertools.chain(key_blocks, () if bloom_filter is None else bloom_filter.export_blocks())
        for kind, block in stack.enter_context(PrefetchIterator(blocks)):
            if block.keys.size:
                if kind not in writers:
                    writers[kind] = ShardFileWriter(get_path(kind))
                    stack.callback(writers[kind].close)
                writers[kind].write_block(block)
        shard_files = [writer.finish_file(rank, kind) for kind, writer in writers.items()]
    if not partition.is_primary_copy:
        return _WriteResult(0, 0, shard_files, write_count)
    pending_key_count = 0 if storage.key_metadata is None else storage.key_metadata.key_count - storage.row_count
    return _WriteResult(storage.row_count, pending_key_count, shard_files, write_count)


def _write_partitions(
    ranks: RankGroup,
    partitions: List[WritePartition],
    directory: str,
    checkpoint_id: str,
    min_access_count: Optional[int],
) -> Dict[int, List[_WriteResult]]:
    """Writes this rank's files, and returns the results by table index and rank."""

    def get_path(table_index: int, kind: BlockKind) -> str:
        return os.path.join(directory, get_shard_file_name(checkpoint_id, table_index, ranks.rank, kind))

    def write_tables(table_indices: List[int]) -> List[_WriteResult]:
        return [
            _write_partition(partitions[index], functools.partial(get_path, index), ranks.rank, min_access_count)
            for index in table_indices
        ]

    # A rank that fails on one table must not leave the others waiting for its columns of the next, so each table with
    # a column exchange has a separate phase.
    phases = [[index for index, partition in enumerate(partitions) if not partition.needs_column_exchange]]
    phases += [[index] for index, partition in enumerate(partitions) if partition.needs_column_exchange]
    results: Dict[int, List[_WriteResult]] = {}
    for table_indices in phases:
        results_by_rank = ranks.run_on_all_ranks(functools.partial(write_tables, table_indices))
        for position, table_index in enumerate(table_indices):
            results[table_index] = [rank_results[position] for rank_results in results_by_rank]
    return results


def _add_write_results(entry: TableEntry, results: List[_WriteResult], is_delta: bool) -> TableEntry:
    shard_files = [shard_file for result in results for shard_file in result.shard_files]
    # A full save counts the keys in its files, because another thread may have trained in the meantime.
    row_count = count_keys(shard_files, BlockKind.ROWS)
    pending_key_count = count_keys(shard_files, BlockKind.PENDING)
    if is_delta:
        row_count = max(row_count, sum(result.row_count for result in results))
        pending_key_count = max(pending_key_count, sum(result.pending_key_count for result in results))
    return entry._replace(row_count=row_count, pending_key_count=pending_key_count, shard_files=shard_files)


def _save_dense_and_commit(
    path: CheckpointPath, manifest: Manifest, save_dense: Optional[Callable[[str], None]]
) -> None:
    for table_index, table in enumerate(manifest.tables):
        for shard_file in table.shard_files:
            name = get_shard_file_name(manifest.id, table_index, shard_file.rank, shard_file.kind)
            files.check_size(os.path.join(path.staging_directory, name), shard_file.byte_count)
    dense_files = []
    with translate_errors(path.prefix, "write"):
        dense_prefix = commit.begin_dense_save(path)
        if save_dense is not None:
            save_dense(dense_prefix)
        for suffix in files.list_suffixes(dense_prefix, DENSE_SUFFIX_PATTERN):
            dense_path = dense_prefix + suffix
            files.sync_file(dense_path)
            dense_files.append(DenseFile(suffix, files.get_size(dense_path), files.compute_checksum(dense_path)))
    commit.commit_save(path, manifest._replace(dense_files=dense_files))


def _recover_after_error(
    path: CheckpointPath, lock: locks.Lock, error_type: Optional[Type[BaseException]], *_: object
) -> None:
    if error_type is not None:
        with log_cleanup_errors(path.directory):
            if lock.is_acquired:  # otherwise the staging directory may belong to another job by now
                commit.recover_interrupted_save(path)


@contextlib.contextmanager
def _stage_checkpoint(ranks: RankGroup, path: CheckpointPath) -> Iterator[None]:
    """Makes rank 0 lock the series and create the staging directory, which it removes after a failure."""
    with contextlib.ExitStack() as stack:

        def create_staging_directory() -> None:
            lock = stack.enter_context(locks.hold_lock(path.directory, path.series.name))
            stack.push(functools.partial(_recover_after_error, path, lock))
            with translate_errors(path.directory or ".", "read"):
                remove_abandoned_directories(path.directory)
            commit.begin_save(path)

        ranks.run_on_root(create_staging_directory)
        yield


def save_tables(
    ranks: RankGroup,
    path: CheckpointPath,
    tables: Mapping[str, Table],
    save_dense: Optional[Callable[[str], None]] = None,
    options: SaveOptions = FULL_SAVE,
) -> None:
    """Writes a checkpoint atomically. All ranks must call it, between steps.

    Args:
        ranks: the ranks of the job.
        path: the checkpoint to write, in a directory that all ranks share. An existing one is replaced.
        tables: one or more tables, by their names in the checkpoint.
        save_dense: writes the dense part at the prefix that it is given. Only rank 0 calls it.
        options: whether to write a delta.

    Raises:
        CheckpointError: if a file cannot be written, or the ranks pass different arguments.
    """
    ranks.check_equal_on_ranks("path", path.prefix)
    layouts = [(name, _describe_table(name, table, ranks.size).layout) for name, table in tables.items()]
    ranks.check_equal_on_ranks("tables", layouts)
    for table in tables.values():
        table.sharded_table.ensure_declarations_match()
    base = deltas.choose_base(ranks, path, tables, options)
    checkpoint_id = ranks.run_on_root(lambda: secrets.token_hex(ID_LENGTH // 2))
    save_time = int(time.time())
    partitions = [WritePartition(table.sharded_table) for table in tables.values()]
    min_access_count = None if base is None else options.min_access_count
    with _stage_checkpoint(ranks, path):
        ranks.check_shared_directory(path.staging_directory, checkpoint_id)
        results = _write_partitions(ranks, partitions, path.staging_directory, checkpoint_id, min_access_count)
        entries = [
            _add_write_results(_describe_table(name, table, ranks.size), results[index], is_delta=base is not None)
            for index, (name, table) in enumerate(tables.items())
        ]
        manifest = Manifest(checkpoint_id, save_time, ranks.size, base, dense_files=[], tables=entries)
        ranks.run_on_root(lambda: _save_dense_and_commit(path, manifest, save_dense))
    for index, (name, table) in enumerate(tables.items()):
        if deltas.should_set_delta_base(table.storage, path, options):
            deltas.set_delta_base(table.storage, path, checkpoint_id, name, results[index][ranks.rank].write_count)
