"""Fills tables from a checkpoint. Each file is read by one rank, which sends the keys to their owners."""

import functools
import itertools
from typing import Callable, Iterable, Iterator, List, Mapping, Optional, Sequence, TypeVar

import numpy as np

from mx_rec.checkpoint.ascend_format import check_no_ascend_ssd_files
from mx_rec.checkpoint.background import PrefetchIterator
from mx_rec.checkpoint.discovery import open_checkpoint, verify_dense_files
from mx_rec.checkpoint.errors import CheckpointError
from mx_rec.checkpoint.manifest import TableProgress
from mx_rec.checkpoint.paths import CheckpointPath
from mx_rec.checkpoint.rank_group import RankGroup
from mx_rec.checkpoint.reader import BlockReader, Checkpoint, SavedTable, TableIncrement, read_all_blocks, verify_blocks
from mx_rec.checkpoint.shard_files import get_column_counts
from mx_rec.common.log import logger
from mx_rec.distributed.collectives import split_array
from mx_rec.runtime.table import Table
from mx_rec.storage.base import TableCounters
from mx_rec.storage.batch_plan import compute_key_owners
from mx_rec.storage.blocks import Block, BlockKind, PreparedBlock

_BLOCKS_PER_EXCHANGE = 4

_Result = TypeVar("_Result")
_AnyTable = TypeVar("_AnyTable", bound=Table)


def _concatenate_blocks(blocks: List[Block], may_repeat_keys: bool) -> Optional[Block]:
    """Returns one block, or None for no blocks. With `may_repeat_keys`, a repeated key keeps its last entry."""
    if not blocks:
        return None
    result = Block(*map(np.concatenate, zip(*blocks)))
    if not may_repeat_keys or len(blocks) == 1 or np.diff(np.sort(result.keys)).all():
        return result
    ends = np.cumsum([block.keys.size for block in blocks])
    is_last = [~np.isin(block.keys, result.keys[end:]) for block, end in zip(blocks, ends)]
    return result.select(np.concatenate(is_last))


class _TableLoader:
    """Loads one table on one rank. After an error it only takes part in collectives, until all ranks know of it."""

    def __init__(self, ranks: RankGroup, table: Table, saved_table: SavedTable) -> None:
        self._ranks = ranks
        self._storage = table.storage
        self._saved_table = saved_table
        self._is_holder = ranks.rank in table.holders
        self._error: Optional[Exception] = None

    def _run_deferring_error(self, function: Callable[[], _Result]) -> Optional[_Result]:
        """Returns the result of `function`, or None if it or an earlier call has raised."""
        if self._error is None:
            try:
                return function()
            except Exception as error:
                self._error = error
        return None

    def _raise_deferred_error(self) -> None:
        if self._error is not None:
            raise self._error

    def _has_block(self, block: Optional[Block]) -> bool:
        self._raise_deferred_error()
        return block is not None

    def _read_locally(self, readers: Iterable[BlockReader]) -> Iterator[Block]:
        blocks = read_all_blocks(readers)
        while True:
            block = self._run_deferring_error(lambda: next(blocks, None))
            if block is None:
                return
            yield block

    def _read_and_redistribute(self, readers: Sequence[BlockReader], kind: BlockKind) -> Iterator[Block]:
        ranks = self._ranks
        blocks = read_all_blocks(ranks.select_local_items(readers))
        word_count, value_width = get_column_counts(self._saved_table.entry, kind)
        empty_block = Block(
            np.empty(0, np.int64), np.empty((0, word_count), np.int64), np.empty((0, value_width), np.float32)
        )
        # Writers without `is_sharded_by_hash` could list a key in two blocks, if another thread trained during a save.
        may_repeat_keys = any(reader.owner_rank is None for reader in readers)

        def read_next_blocks() -> Optional[Block]:
            return _concatenate_blocks(list(itertools.islice(blocks, _BLOCKS_PER_EXCHANGE)), may_repeat_keys)

        while True:
            block = self._run_deferring_error(read_next_blocks)
            if not any(ranks.run_on_all_ranks(functools.partial(self._has_block, block))):
                return
            yield self._send_to_owners(empty_block if block is None else block)

    def _send_to_owners(self, block: Block) -> Block:
        """Returns the entries that this rank owns among the blocks of all ranks."""
        ranks = self._ranks
        owners = compute_key_owners(block.keys, ranks.size)
        offsets = [0, *np.cumsum(np.bincount(owners, minlength=ranks.size)).tolist()]
        order = np.argsort(owners, kind="stable")

        def exchange_column(column: np.ndarray, width: int) -> np.ndarray:
            if not width:
                return column
            parts = split_array(column.take(order, 0), offsets, width)
            return ranks.communicator.all_to_all(ranks.operation_name, parts).values

        word_count = block.metadata.shape[1]
        value_width = block.values.shape[1]
        keys = exchange_column(block.keys, 1)
        metadata = exchange_column(block.metadata, word_count).reshape(keys.size, word_count)
        values = exchange_column(block.values, value_width).reshape(keys.size, value_width)
        return Block(keys, metadata, values)

    def _read_increment(self, increment: TableIncrement, kind: BlockKind) -> Iterator[Block]:
        readers = increment.get_readers(kind)
        if self._storage.layout.owner_count == 1:
            return self._read_locally(readers if self._is_holder else [])
        if increment.rank_count == self._ranks.size and all(reader.owner_rank is not None for reader in readers):
            return self._read_locally([reader for reader in readers if reader.owner_rank == self._ranks.rank])
        return self._read_and_redistribute(readers, kind)

    def _clear_storage(self) -> None:
        storage = self._storage
        entry = self._saved_table.entry
        is_root = self._ranks.rank == 0
        kinds = (BlockKind.ROWS, BlockKind.PENDING) if storage.metadata_word_count else (BlockKind.ROWS,)
        full_save = self._saved_table.increments[-1]
        key_count = sum(reader.key_count for reader in full_save.readers if reader.kind in kinds)
        storage.clear(key_count // storage.layout.owner_count if self._is_holder else 0)
        storage.restore_optimizer_state(entry.optimizer_state, should_warn=is_root)
        if entry.metadata_word_count and not storage.metadata_word_count and is_root:
            logger.warning("table %r has no policy, so it keeps the saved rows but not their counts", storage.name)

    def _load_bloom_filter(self) -> None:
        storage = self._storage
        if storage.bloom_filter is not None and self._is_holder:
            owner = self._ranks.rank if storage.layout.owner_count > 1 else 0
            storage.bloom_filter.merge(owner, self._saved_table.open_filters())

    def _select_local_columns(self, block: Block) -> Block:
        """Drops the columns that other ranks hold, and the state of another optimizer."""
        storage = self._storage
        entry = self._saved_table.entry
        has_same_state = storage.has_state_names(entry.optimizer_state)
        if not block.values.size or (storage.dim >= entry.dim and has_same_state):
            return block
        vector_count = storage.vector_count if has_same_state else 1
        columns = storage.layout.columns
        vectors = block.values.reshape(block.keys.size, -1, entry.dim)[:, :vector_count, columns.start : columns.stop]
        return block._replace(values=vectors.reshape(block.keys.size, -1))

    def _prepare_block(self, block: Block) -> List[PreparedBlock]:
        local_block = self._select_local_columns(block)

        def prepare_import() -> List[PreparedBlock]:
            try:
                return self._storage.prepare_import(local_block, self._saved_table.entry.progress.step_count)
            except ValueError as error:
                raise CheckpointError(str(error)) from error

        return self._run_deferring_error(prepare_import) or []

    def load_table(self) -> None:
        self._ranks.run_on_all_ranks(self._clear_storage)
        blocks = self._saved_table.iterate_blocks(self._read_increment)
        with PrefetchIterator(self._prepare_block(block) for _, block in blocks) as prepared_batches:
            for prepared_blocks in prepared_batches:
                self._run_deferring_error(functools.partial(self._storage.import_blocks, prepared_blocks))
        self._run_deferring_error(self._load_bloom_filter)
        self._ranks.run_on_all_ranks(self._raise_deferred_error)


def _check_compatibility(checkpoint: Checkpoint, table: Table, saved_name: str) -> None:
    saved_dim = checkpoint.get_table(saved_name).entry.dim
    if saved_dim != table.config.dim:
        raise CheckpointError(
            f"table {table.table_name!r} has dim {table.config.dim}, but {saved_name!r} in {checkpoint.prefix} has "
            f"{saved_dim}"
        )
    if checkpoint.manifest is None:
        check_no_ascend_ssd_files(table.config.ssd_directories)


def _has_contents(table: Table) -> bool:
    key_metadata = table.storage.key_metadata
    return bool(table.size() or (key_metadata is not None and key_metadata.key_count) or table.step_count)


def _restore_progress(table: Table, progress: TableProgress, save_time: Optional[int], is_warm_start: bool) -> None:
    storage = table.storage
    seed = storage.get_counters().seed
    # With a fixed vocabulary, the seed defines the rows that have not been trained.
    if progress.seed is not None and (table.config.vocabulary_size or not is_warm_start):
        seed = progress.seed
    storage.set_counters(
        TableCounters(
            seed=seed,
            clock=progress.clock,
            clock_has_timestamps=progress.clock_has_timestamps,
            step_count=progress.step_count,
            update_count=progress.update_count,
        )
    )
    if is_warm_start:
        table.last_eviction_check_step = None
        table.last_eviction_time = None
        return
    table.last_eviction_check_step = progress.last_eviction_check_step
    # Without a saved time, the timer is taken to have started when the checkpoint was written.
    table.last_eviction_time = progress.last_eviction_time or save_time
    if storage.key_metadata is not None and table.has_admission:
        storage.key_metadata.replay_thresholds(progress.threshold_history)


def restore_tables(
    ranks: RankGroup,
    path: CheckpointPath,
    saved_names: Mapping[_AnyTable, str],
    restore_dense: Optional[Callable[[Checkpoint], None]] = None,
    is_warm_start: bool = False,
    is_path_shared: bool = True,
    open_function: Callable[[CheckpointPath], Checkpoint] = open_checkpoint,
    on_table_cleared: Optional[Callable[[_AnyTable], None]] = None,
) -> Checkpoint:
    """Replaces the contents of tables by those in a checkpoint, and returns it. All ranks must call it.

    Args:
        ranks: the ranks of the job, whose number may differ from that of the save.
        path: the checkpoint.
        saved_names: each table's name in the checkpoint.
        restore_dense: restores the dense part. Each rank calls it, before any table changes.
        is_warm_start: whether to keep the tables' seeds and thresholds, and to restart their eviction timers.
        is_path_shared: False if each rank may have a separate copy of the checkpoint.
        open_function: opens the checkpoint.
        on_table_cleared: called for each table after a failure during loading, which leaves all of them empty.

    Raises:
        CheckpointError: if the checkpoint is missing, is damaged or does not match the tables.
    """
    if is_path_shared:
        ranks.check_equal_on_ranks("path", path.prefix)
    ranks.check_equal_on_ranks("tables", [(table.table_name, name) for table, name in saved_names.items()])
    for table in saved_names:
        table.sharded_table.ensure_declarations_match()
    checkpoint: Checkpoint

    def get_local_readers() -> Sequence[BlockReader]:
        readers = [reader for name in saved_names.values() for reader in checkpoint.get_table(name).readers]
        return ranks.select_local_items(readers)

    def open_and_check() -> bool:
        """Returns whether any table has contents on this rank."""
        nonlocal checkpoint
        checkpoint = open_function(path)
        for table, name in saved_names.items():
            _check_compatibility(checkpoint, table, name)
        for reader in get_local_readers():
            reader.check_size()
        if restore_dense is not None and ranks.rank == 0:
            verify_dense_files(checkpoint)
        return any(map(_has_contents, saved_names))

    # Existing contents are discarded only after all checksums have been verified.
    if any(ranks.run_on_all_ranks(open_and_check)):
        ranks.run_on_all_ranks(lambda: verify_blocks(get_local_readers()))
    ranks.check_equal_on_ranks("checkpoint", checkpoint.id)
    if restore_dense is not None:
        ranks.run_on_all_ranks(functools.partial(restore_dense, checkpoint))
    try:
        for table, name in saved_names.items():
            _TableLoader(ranks, table, checkpoint.get_table(name)).load_table()
    except BaseException:
        for table in saved_names:
            table.storage.clear()
            if on_table_cleared is not None:
                on_table_cleared(table)
        raise
    save_time = None if checkpoint.manifest is None else checkpoint.manifest.save_time
    for table, name in saved_names.items():
        _restore_progress(table, checkpoint.get_table(name).entry.progress, save_time, is_warm_start)
    return checkpoint
