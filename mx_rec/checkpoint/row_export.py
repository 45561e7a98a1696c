"""Reads the rows of a live table for serving: those that an evaluation would read, without optimizer state."""

import contextlib
from typing import Generator, Iterator, Tuple

import numpy as np

from mx_rec.checkpoint.write_partition import WritePartition
from mx_rec.distributed.sharded_table import ShardedTable
from mx_rec.storage.blocks import BLOCK_BYTES, Block, BlockKind, split_range


def _iterate_local_keys(partition: WritePartition) -> Iterator[np.ndarray]:
    """Yields the keys that an evaluation finds a row for, among those that this rank holds."""
    storage = partition.storage
    vocabulary_size = storage.layout.vocabulary_size  # each key below it has a row, even if none is stored
    for keys in storage.iterate_admitted_keys():
        yield keys[(keys < 0) | (keys >= vocabulary_size)] if vocabulary_size else keys
    for key_range in split_range(vocabulary_size, BLOCK_BYTES // (4 * storage.dim)):
        keys = np.arange(key_range.start, min(key_range.stop, vocabulary_size))
        yield keys[partition.contains_keys(keys)]


def count_exported_rows(table: ShardedTable) -> int:
    """Returns the number of rows that `export_rows` yields on this rank. It needs no other rank."""
    partition = WritePartition(table)
    return sum(partition.select_keys(Block.from_keys(keys)).keys.size for keys in _iterate_local_keys(partition))


def export_rows(table: ShardedTable) -> Generator[Tuple[np.ndarray, np.ndarray], None, None]:
    """Yields this rank's share of the admitted keys and their whole rows. Each key is in the share of one rank.

    All ranks must start the generator, and then exhaust or close it, within `table.storage.pause_tier_movement()`.

    Args:
        table: a table with any sharding.

    Yields:
        int64 keys of shape [n] and float32 rows of shape [n, dim], where n is bounded and may be 0.
    """
    partition = WritePartition(table)
    local_blocks = (
        (BlockKind.ROWS, Block.from_keys(keys, values=partition.storage.read_values(keys, 1)))
        for keys in _iterate_local_keys(partition)
    )
    with contextlib.closing(partition.assemble_blocks(local_blocks, vector_count=1)) as blocks:
        for _, block in blocks:
            yield block.keys, block.values
