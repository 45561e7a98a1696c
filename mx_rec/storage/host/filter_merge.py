"""Merges saved Bloom filters into a table's filter, which may have another size or another number of owners."""

import math
from fractions import Fraction
from typing import Iterable, Iterator, Tuple

import numpy as np

from mx_rec.native.intrinsics import CACHE_LINE_BYTES
from mx_rec.storage.blocks import FILTER_WORDS_PER_LINE, SavedFilter
from mx_rec.storage.host.bloom_filter import FilterShard

_COUNTERS_PER_LINE = CACHE_LINE_BYTES // 2


def _get_hash_range(shard: FilterShard) -> Tuple[Fraction, Fraction]:
    """Returns the range of the owner's key hashes, as fractions of all hashes."""
    return Fraction(shard.owner, shard.owner_count), Fraction(shard.owner + 1, shard.owner_count)


def _split_lines(word_blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yields the filter's key count as an array of one int64, and then uint16 arrays of shape [line, counter]."""
    remainder = None
    for words in word_blocks:
        if remainder is None:
            yield words[:1]
            words = words[1:]
        else:
            words = np.concatenate([remainder, words])
        end = words.size - words.size % FILTER_WORDS_PER_LINE
        remainder = words[end:]
        yield words[:end].view(np.uint16).reshape(-1, _COUNTERS_PER_LINE)


def _merge_lines(source: np.ndarray, start: int, source_total: int, target: np.ndarray, shard: FilterShard) -> None:
    """Merges `source`, which holds the lines from `start` on of a filter of `source_total` lines, into `target`."""
    total = shard.total_lines
    low, high = _get_hash_range(shard)
    low = max(low, Fraction(start, source_total))
    high = min(high, Fraction(start + len(source), source_total))
    if low >= high:
        return
    lines = np.arange(math.floor(low * total), math.ceil(high * total))
    first_sources = np.maximum(lines * source_total // total - start, 0)
    last_sources = np.minimum(((lines + 1) * source_total - 1) // total - start, len(source) - 1)
    merged = np.maximum.reduceat(source[: last_sources[-1] + 1], first_sources)
    destination = target[lines[0] - shard.first_line :][: lines.size]
    np.maximum(destination, np.maximum(merged, source[last_sources]), out=destination)


def merge_filters(words: np.ndarray, shard: FilterShard, saved_filters: Iterable[SavedFilter]) -> int:
    """Raises each counter of a filter to the maximum of the saved counters that share a hash value with it.

    Args:
        words: The lines of the filter, which are updated in place.
        shard: The range of lines that `words` holds.
        saved_filters: The shards to merge.

    Returns:
        The estimated number of saved keys that fall into `shard`.
    """
    target = words.view(np.uint16).reshape(-1, _COUNTERS_PER_LINE)
    low, high = _get_hash_range(shard)
    key_count = Fraction(0)
    for saved in saved_filters:
        saved_low, saved_high = _get_hash_range(saved.shard)
        overlap = min(high, saved_high) - max(low, saved_low)
        if overlap <= 0:
            continue
        blocks = _split_lines(saved.word_blocks)
        key_count += int(next(blocks)[0]) * overlap * saved.shard.owner_count
        start = saved.shard.first_line
        for lines in blocks:
            _merge_lines(lines, start, saved.shard.total_lines, target, shard)
            start += len(lines)
    return int(key_count)
