"""The keys of a table that one rank writes to a checkpoint or an export."""

from typing import Generator, Iterable, Optional, Tuple

import numpy as np

from mx_rec.config import Sharding
from mx_rec.distributed.collectives import split_array
from mx_rec.distributed.sharded_table import ShardedTable
from mx_rec.storage.batch_plan import compute_key_owners
from mx_rec.storage.blocks import Block, BlockKind


class WritePartition:
    """One rank's share of a table's keys. Every key is in exactly one rank's partition, with all its columns.

    Attributes:
        storage: this rank's part of the table.
        needs_column_exchange: whether other ranks hold some of the columns.
        is_primary_copy: False if another rank has a copy of this rank's counts and Bloom filter, and reports them.
    """

    def __init__(self, table: ShardedTable) -> None:
        self._table = table
        self._rank = table.communicator.rank
        self._holders = table.sharding_spec.holders
        self._read_error: Optional[Exception] = None
        self.storage = table.storage
        self.needs_column_exchange = table.sharding_spec.sharding is Sharding.COLUMN and table.is_distributed
        self.is_primary_copy = self.storage.layout.owner_count > 1 or self._rank == self._holders[0]

    def contains_keys(self, keys: np.ndarray) -> np.ndarray:
        """Returns a mask of the keys that are in the partition."""
        return np.array(self._holders)[compute_key_owners(keys, len(self._holders))] == self._rank

    def select_keys(self, block: Block) -> Block:
        """Returns the part of a locally stored block that is in the partition. Ranks with the same keys divide them."""
        if self.storage.layout.owner_count < len(self._holders):
            return block.select(self.contains_keys(block.keys))
        return block

    def _read_local_columns(self, keys: np.ndarray, vector_count: int) -> np.ndarray:
        try:
            return self.storage.read_values(keys, vector_count)
        except Exception as error:  # raised later, because the other ranks wait for a response
            self._read_error = error
            return np.zeros((keys.size, vector_count * self.storage.dim), np.float32)

    def _exchange_columns(self, keys: Optional[np.ndarray], vector_count: int) -> Optional[np.ndarray]:
        """Returns all columns of the vectors of `keys`, and serves the requests of the other ranks.

        A rank that has no more requests passes None. The result is None once that is true of all ranks.
        """
        communicator = self._table.communicator
        name = f"the joining of the columns of table {self.storage.name!r}"
        if not any(communicator.all_gather_object(name, keys is not None)):
            return None
        keys = np.empty(0, np.int64) if keys is None else np.ascontiguousarray(keys)
        requests = [keys if rank in self._holders else keys[:0] for rank in range(communicator.size)]
        requested_keys, offsets = communicator.all_to_all(name, requests)
        local_columns = self._read_local_columns(requested_keys, vector_count)
        responses = split_array(local_columns, offsets, vector_count * self.storage.dim)
        full_dim = self.storage.layout.full_dim
        vectors = np.empty((keys.size, vector_count, full_dim), np.float32)
        self._table.join_columns(communicator.all_to_all(name, responses), vectors)
        return vectors.reshape(keys.size, vector_count * full_dim)

    def assemble_blocks(
        self, local_blocks: Iterable[Tuple[BlockKind, Block]], vector_count: int
    ) -> Generator[Tuple[BlockKind, Block], None, None]:
        """Yields the partition's keys among `local_blocks`, with all columns of their first `vector_count` vectors.

        With `needs_column_exchange`, all ranks must start the generator, and then exhaust or close it.
        """
        try:
            for kind, local_block in local_blocks:
                block = self.select_keys(local_block)
                if self.needs_column_exchange and kind is BlockKind.ROWS:
                    values = self._exchange_columns(block.keys, vector_count)
                    assert values is not None
                    block = block._replace(values=values)
                yield kind, block
        finally:
            while self.needs_column_exchange and self._exchange_columns(None, vector_count) is not None:
                pass
        if self._read_error is not None:
            raise self._read_error
