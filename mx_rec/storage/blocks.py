"""The blocks in which a table's contents are exported and imported. Checkpoint files are sequences of them."""

import enum
from typing import Iterable, List, NamedTuple, Optional

import numpy as np

from mx_rec.native.intrinsics import CACHE_LINE_BYTES
from mx_rec.storage.batch_plan import BatchPlan

# Re-exported, so that code outside `storage` need not import `storage.host`.
from mx_rec.storage.host.bloom_filter import FilterShard as FilterShard
from mx_rec.storage.host.structs import BASIC_METADATA_WORDS as BASIC_METADATA_WORDS
from mx_rec.storage.host.structs import FULL_METADATA_WORDS as FULL_METADATA_WORDS

BLOCK_BYTES = 2 << 20

# The name and the type of each 64-bit word of a key's exported metadata. `mxrec inspect` prints these names.
# A table exports no words, `BASIC_METADATA_WORDS`, or `FULL_METADATA_WORDS` if its policy ranks keys.
SAVED_METADATA_DTYPES = {
    "is_given": np.int64,
    "shows": np.int64,
    "last_seen": np.int64,
    "clicks": np.int64,
    "score": np.float64,
    "scored_step": np.int64,
    "last_step": np.int64,
}

FILTER_WORDS_PER_LINE = CACHE_LINE_BYTES // 8


class BlockKind(enum.Enum):
    """What the keys of a block are. The values are stored in manifests and file names."""

    ROWS = "rows"
    PENDING = "waiting"  # keys that have metadata but no row, because they are not admitted yet
    REMOVED = "removed"
    FILTER = "filter"  # `keys` holds the words of a Bloom filter


class Block(NamedTuple):
    """Parallel arrays with one entry per key. `metadata` and `values` may have no columns."""

    keys: np.ndarray  # int64
    metadata: np.ndarray  # int64, [key, word]
    values: np.ndarray  # float32, [key, column]: the row, followed by the optimizer state vectors

    @classmethod
    def from_keys(
        cls, keys: np.ndarray, metadata: Optional[np.ndarray] = None, values: Optional[np.ndarray] = None
    ) -> "Block":
        """Returns a block in which an omitted array has no columns."""
        if metadata is None:
            metadata = np.empty((keys.size, 0), np.int64)
        if values is None:
            values = np.empty((keys.size, 0), np.float32)
        return cls(keys, metadata, values)

    def select(self, mask: np.ndarray) -> "Block":
        """Returns the entries at which `mask` is true."""
        return Block(self.keys[mask], self.metadata[mask], self.values[mask])


class PreparedBlock(NamedTuple):
    """A validated part of a block, converted to the widths of the table that is to import it."""

    plan: BatchPlan
    metadata: np.ndarray
    values: np.ndarray  # has no columns for pending keys


class SavedFilter(NamedTuple):
    """One owner's exported Bloom filter."""

    shard: FilterShard
    word_blocks: Iterable[np.ndarray]  # int64: the number of keys in the filter, followed by its lines


def compute_entry_bytes(metadata_word_count: int, value_width: int) -> int:
    """Returns the size of one key's entry in a block."""
    return 8 + 8 * metadata_word_count + 4 * value_width


def split_range(count: int, max_size: int) -> List[slice]:
    """Splits `range(count)` into slices of at most `max_size` items, or of one item if `max_size` is 0."""
    size = max(max_size, 1)
    return [slice(start, start + size) for start in range(0, count, size)]


def split_into_blocks(count: int, metadata_word_count: int, value_width: int) -> List[slice]:
    """Splits `count` entries into slices that each fit in `BLOCK_BYTES`."""
    return split_range(count, BLOCK_BYTES // compute_entry_bytes(metadata_word_count, value_width))
