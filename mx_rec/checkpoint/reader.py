"""A checkpoint that is open for reading, independent of its layout on disk."""

from typing import Callable, Dict, Iterable, Iterator, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from mx_rec.checkpoint.background import PrefetchIterator
from mx_rec.checkpoint.errors import CheckpointError
from mx_rec.checkpoint.manifest import Manifest, TableEntry
from mx_rec.storage.batch_plan import NOT_FOUND
from mx_rec.storage.blocks import FILTER_WORDS_PER_LINE, Block, BlockKind, FilterShard, SavedFilter
from mx_rec.storage.key_map import KeyMap

_KEYED_KINDS = (BlockKind.REMOVED, BlockKind.PENDING, BlockKind.ROWS)


class BlockReader(NamedTuple):
    """A stream of blocks of one kind, usually from one file."""

    kind: BlockKind
    owner_rank: Optional[int]  # the rank that owned all its keys, or None if they were not assigned by hash
    key_count: int
    byte_count: int
    check_size: Callable[[], None]
    read_blocks: Callable[[], Iterator[Block]]


class TableIncrement(NamedTuple):
    """What one save wrote of one table."""

    rank_count: int
    readers: List[BlockReader]

    def get_readers(self, kind: BlockKind) -> List[BlockReader]:
        return [reader for reader in self.readers if reader.kind is kind]


def read_all_blocks(readers: Iterable[BlockReader]) -> Iterator[Block]:
    return PrefetchIterator(block for reader in readers for block in reader.read_blocks())


def verify_blocks(readers: Iterable[BlockReader]) -> None:
    """Reads all blocks, and raises CheckpointError if any is damaged."""
    for _ in read_all_blocks(readers):
        pass


def _read_increment(increment: TableIncrement, kind: BlockKind) -> Iterable[Block]:
    return read_all_blocks(increment.get_readers(kind))


class SavedTable(NamedTuple):
    """One table of an open checkpoint."""

    entry: TableEntry
    increments: List[TableIncrement]  # the newest first, and a full save last

    @property
    def readers(self) -> List[BlockReader]:
        return [reader for increment in self.increments for reader in increment.readers]

    def iterate_blocks(
        self, read_increment: Callable[[TableIncrement, BlockKind], Iterable[Block]] = _read_increment
    ) -> Iterator[Tuple[BlockKind, Block]]:
        """Yields each key as it is in the newest increment that has it, unless that increment removes it.

        Args:
            read_increment: returns an increment's blocks of one kind; by default, all of them.
        """
        visited_keys = KeyMap(self.entry.name) if len(self.increments) > 1 else None
        for increment in self.increments:
            for kind in _KEYED_KINDS:
                for block in read_increment(increment, kind):
                    if visited_keys is not None:
                        is_new = visited_keys.find(block.keys) == NOT_FOUND
                        block = block if is_new.all() else block.select(is_new)
                        if increment is not self.increments[-1]:
                            keys = np.unique(block.keys)
                            visited_keys.add(keys, np.zeros(keys.size, np.int32))
                    if kind is not BlockKind.REMOVED and block.keys.size:
                        yield kind, block

    def iterate_rows(self) -> Iterator[Tuple[np.ndarray, np.ndarray]]:
        """Yields blocks of keys and their rows, without optimizer state."""
        for kind, block in self.iterate_blocks():
            if kind is BlockKind.ROWS:
                yield block.keys, block.values[:, : self.entry.dim]

    def open_filters(self) -> Iterator[SavedFilter]:
        """Yields the Bloom filter files of the newest save. A file is read only if its blocks are iterated."""
        readers = self.increments[0].get_readers(BlockKind.FILTER)
        for reader in readers:
            if self.entry.filter_line_count is None or len(readers) == 1:
                shard = FilterShard(max(reader.key_count // FILTER_WORDS_PER_LINE, 1))
            else:
                shard = FilterShard(self.entry.filter_line_count, len(readers), reader.owner_rank or 0)
            expected_word_count = 1 + shard.line_count * FILTER_WORDS_PER_LINE
            if reader.key_count != expected_word_count:
                raise CheckpointError(
                    f"a Bloom filter file of table {self.entry.name!r} has {reader.key_count} words, but its "
                    f"{shard.line_count} lines need {expected_word_count}"
                )
            yield SavedFilter(shard, (block.keys for block in reader.read_blocks()))


class ChainEntry(NamedTuple):
    """One save in a chain of deltas."""

    directory: str
    manifest: Optional[Manifest]  # None in the layout of Ascend mx_rec


class Checkpoint(NamedTuple):
    """An open checkpoint."""

    prefix: str
    dense_prefix: str
    chain: Sequence[ChainEntry]  # the newest first
    tables: Dict[str, SavedTable]

    @property
    def manifest(self) -> Optional[Manifest]:
        """The manifest of the newest save, or None in the layout of Ascend mx_rec."""
        return self.chain[0].manifest

    @property
    def id(self) -> Optional[str]:
        return None if self.manifest is None else self.manifest.id

    def get_table(self, name: str) -> SavedTable:
        if name not in self.tables:
            raise CheckpointError(f"{self.prefix} has no table {name!r}; it has {sorted(self.tables)}")
        return self.tables[name]
