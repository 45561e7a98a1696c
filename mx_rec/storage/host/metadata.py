"""The Python side of a host table's key metadata, its `POLICY` struct and its Bloom filter."""

from typing import Iterable, Iterator, Optional, Sequence, Tuple

import numpy as np

from mx_rec.config import EvictionOrder, PolicyConfig
from mx_rec.native.intrinsics import CACHE_LINE_BYTES, get_field_offset
from mx_rec.storage.blocks import Block, BlockKind, SavedFilter, split_into_blocks
from mx_rec.storage.host import admission, eviction
from mx_rec.storage.host.bloom_filter import KEYS_PER_LINE, FilterShard
from mx_rec.storage.host.context import TableContext
from mx_rec.storage.host.filter_merge import merge_filters
from mx_rec.storage.host.structs import (
    BASIC_METADATA_BYTES,
    BASIC_METADATA_WORDS,
    FULL_METADATA_WORDS,
    KEY_METADATA,
    POLICY,
)
from mx_rec.storage.kernel_set import EMPTY
from mx_rec.storage.key_metadata import AdmissionFilter, FilterState, KeyMetadata

# The field of `KEY_METADATA` that is each order's priority. A score is never negative, so its bits sort as it does.
_PRIORITY_FIELDS = {
    EvictionOrder.SCORE: "score",
    EvictionOrder.RECENCY: "last_step",
    EvictionOrder.FREQUENCY: "show_count",
    EvictionOrder.ACCESS_TIME: "last_seen_time",
}


def _get_priority_word(order: EvictionOrder) -> Tuple[int, bool]:
    """Returns the index of the priority among the words of `KEY_METADATA`, and whether candidates need a row."""
    return get_field_offset(KEY_METADATA, _PRIORITY_FIELDS[order]) // 8, order is EvictionOrder.SCORE


class HostBloomFilter(AdmissionFilter):
    """The memory of one owner's shard of a Bloom filter. The kernels in `bloom_filter` operate on it.

    Attributes:
        shard: Its size. The `owner` is always 0, because a table does not know its rank.
        words: Its lines as int64s, aligned to a cache line.
    """

    def __init__(self, context: TableContext, shard: FilterShard) -> None:
        self._context = context
        self.shard = shard
        memory = np.zeros((shard.line_count + 1) * CACHE_LINE_BYTES, np.uint8)
        start = -memory.ctypes.data % CACHE_LINE_BYTES
        self.words = memory[start : start + shard.line_count * CACHE_LINE_BYTES].view(np.int64)
        self.byte_count = memory.nbytes

    @property
    def total_line_count(self) -> int:
        return self.shard.total_lines

    @property
    def word_count(self) -> int:
        return self.words.size

    def export_blocks(self) -> Iterator[Tuple[BlockKind, Block]]:
        yield BlockKind.FILTER, Block.from_keys(np.array([self._context.struct["bloom_key_count"]]))
        for chunk in split_into_blocks(self.words.size, 0, 0):
            yield BlockKind.FILTER, Block.from_keys(self.words[chunk])

    def merge(self, owner: int, saved_filters: Iterable[SavedFilter]) -> None:
        key_count = merge_filters(self.words, self.shard._replace(owner=owner), saved_filters)
        self._context.struct["bloom_key_count"] = key_count

    def get_state(self) -> FilterState:
        return FilterState(int(self._context.struct["bloom_key_count"]), self.words.copy())

    def set_state(self, state: FilterState) -> None:
        self.words[:] = state.words
        self._context.struct["bloom_key_count"] = state.key_count

    def clear(self) -> None:
        self.words[:] = 0
        self._context.struct["bloom_key_count"] = 0


class KeyMetadataTable(KeyMetadata):
    """Gives each key of a host table a `KEY_METADATA` struct, which the index then leads to instead of the value.

    Args:
        context: The table's context.
        policy: The policy, or None if the metadata is only to locate the values of an SSD tier.
        existing_keys: The keys that already have a row, in the order of their value indices.
    """

    def __init__(self, context: TableContext, policy: Optional[PolicyConfig], existing_keys: np.ndarray) -> None:
        self._context = context
        self._memory = np.zeros(1, POLICY)
        self._struct = self._memory[0]
        self._struct["is_counting"] = policy is not None
        policy = policy or PolicyConfig()
        self.threshold_history = []
        self._initial_threshold = policy.admission_threshold  # the threshold before `threshold_history`
        self.bloom_filter = self._create_bloom_filter(policy.bloom_filter_keys)

        has_ranking_fields = policy.needs_ranking_fields
        self._struct["has_ranking_fields"] = has_ranking_fields
        item_bytes = KEY_METADATA.itemsize if has_ranking_fields else BASIC_METADATA_BYTES
        context.struct["metadata"]["items"]["item_bytes"] = item_bytes
        context.link_functions(admission.record_accesses_task, admission.check_admission_task, admission.apply_policy)
        self.set_policy(policy)
        context.run_kernel(eviction.enable_policy, [existing_keys, np.array([self._memory.ctypes.data])])

    def _create_bloom_filter(self, total_key_count: int) -> Optional[HostBloomFilter]:
        if not total_key_count:
            return None
        shard = FilterShard(-(-total_key_count // KEYS_PER_LINE), self._context.layout.owner_count)
        bloom_filter = HostBloomFilter(self._context, shard)
        self._struct["filter_address"] = bloom_filter.words.ctypes.data
        self._struct["filter_line_count"] = shard.line_count
        self._struct["total_filter_line_count"] = shard.total_lines
        self._struct["filter_stride"] = shard.stride
        return bloom_filter

    @property
    def key_count(self) -> int:
        return int(self._context.struct["metadata"]["size"])

    @property
    def byte_count(self) -> int:
        allocator = self._context.struct["metadata"]
        filter_bytes = 0 if self.bloom_filter is None else self.bloom_filter.byte_count
        return int(allocator["end"] * allocator["items"]["item_bytes"]) + filter_bytes

    @property
    def saved_word_count(self) -> int:
        """The number of words of a key's metadata that are in use, and therefore exported."""
        if not self._struct["is_counting"]:
            return 0
        return FULL_METADATA_WORDS if self._struct["has_ranking_fields"] else BASIC_METADATA_WORDS

    def enable_counting(self) -> None:
        """Makes `record_accesses` count, in a table that was created without a policy."""
        self._struct["is_counting"] = True

    def set_policy(self, policy: PolicyConfig) -> None:
        self.policy = policy
        self._struct["show_weight"] = policy.show_weight
        self._struct["click_weight"] = policy.click_weight
        self._struct["admission_threshold"] = policy.admission_threshold
        self._struct["score_decay"] = policy.score_decay
        self._struct["has_timestamps"] = policy.has_timestamps
        self._context.struct["admission_version"] += 1

    def set_threshold(self, threshold: float) -> None:
        if not self.threshold_history:
            self._initial_threshold = self.policy.admission_threshold
        self._struct["is_frozen"] = threshold == 0
        if threshold:
            self.set_policy(self.policy._replace(admission_threshold=max(threshold, 0)))
            self.threshold_history = [threshold]
        else:
            self.threshold_history = [*filter(None, self.threshold_history), 0]

    def replay_thresholds(self, history: Sequence[float]) -> None:
        if self.threshold_history:
            self.set_threshold(self._initial_threshold or -1)
            self.threshold_history = []
        for threshold in history:
            self.set_threshold(threshold)

    def _list_word(self, word_index: int, needs_row: bool) -> Tuple[np.ndarray, np.ndarray]:
        capacity = self._context.row_count if needs_row else self.key_count
        options = np.array([word_index, needs_row, 0], np.int64)
        output = np.empty((2, capacity), np.int64)
        self._context.run_kernel(eviction.list_metadata_field, [options], output)
        key_count = options[2]
        return output[0, :key_count], output[1, :key_count]

    def list_eviction_candidates(self, order: EvictionOrder) -> Tuple[np.ndarray, np.ndarray]:
        return self._list_word(*_get_priority_word(order))

    def list_keys_with_rows(self) -> np.ndarray:
        return self._list_word(0, needs_row=True)[0]

    def evict_keys(self, order: EvictionOrder, max_priority: int, max_key: int, output: np.ndarray = EMPTY) -> None:
        """Implements `TableStorage.evict_keys`, and writes the evicted keys that had a row to `output` if they fit."""
        options = np.array([*_get_priority_word(order), max_priority, max_key], np.int64)
        self._context.run_kernel(eviction.evict_keys, [options], output)

    def free_bloom_filter(self) -> None:
        """Frees the Bloom filter. The table must be closed, so that no kernel reads it."""
        self._struct["filter_address"] = 0
        self._struct["filter_line_count"] = 0
        self.bloom_filter = None
