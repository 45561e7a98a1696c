"""Eviction over a whole table. The ranks agree on one cutoff, so the result does not depend on their number.

They find the cutoff by narrowing a histogram, and exchange no keys. In all functions, `rank_count` is the number of
ranks that partition the table's keys and run the collective.
"""

from typing import Callable, Generator, Tuple

import numpy as np

from mx_rec.common.validation import INT64_MAX, INT64_MIN
from mx_rec.config import EvictionOrder
from mx_rec.distributed.collectives import AllToAll, Collective, Received
from mx_rec.storage.base import TableStorage
from mx_rec.storage.key_metadata import KeyMetadata

_HISTOGRAM_BITS = 11
_RETAINED_TENTHS = 9  # of a key limit, so that the cost of a pass over all keys is amortized over many new keys


def _get_key_metadata(storage: TableStorage) -> KeyMetadata:
    assert storage.key_metadata is not None, "only a table with a policy evicts"
    return storage.key_metadata


def _all_gather(values: np.ndarray, rank_count: int) -> Generator[AllToAll, Received, np.ndarray]:
    """Returns a matrix with each rank's `values` as a row."""
    received = yield AllToAll([values] * rank_count)
    return received.values.reshape(rank_count, -1)


def _sum_over_ranks(local_count: int, rank_count: int) -> Generator[AllToAll, Received, int]:
    counts = yield from _all_gather(np.array([local_count]), rank_count)
    return int(counts.sum())


def _select_nth_smallest(
    values: np.ndarray, position: int, rank_count: int
) -> Generator[AllToAll, Received, Tuple[int, int]]:
    """Returns the value at `position`, from 1, among all ranks' sorted `values`, and its position among its equals."""
    while True:
        local_bounds = np.array([values.min(initial=INT64_MAX), values.max(initial=INT64_MIN)])
        bounds = yield from _all_gather(local_bounds, rank_count)
        low = bounds[:, 0].min()
        high = bounds[:, 1].max()
        if low == high:
            return int(low), position
        bins = values - low
        bins.view(np.uint64)[:] >>= np.uint64(max((int(high) - int(low)).bit_length() - _HISTOGRAM_BITS, 0))
        histograms = yield from _all_gather(np.bincount(bins, minlength=1 << _HISTOGRAM_BITS), rank_count)
        cumulative_counts = np.cumsum(histograms.sum(0))
        selected_bin = np.searchsorted(cumulative_counts, position)
        if selected_bin:
            position -= int(cumulative_counts[selected_bin - 1])
        values = values[bins == selected_bin]


def _evict_lowest(
    storage: TableStorage, order: EvictionOrder, compute_eviction_count: Callable[[int], int], rank_count: int
) -> Collective:
    """Evicts the lowest keys in `order`. `compute_eviction_count` is passed the number of candidates."""
    # All that follows uses this one list, because another op of the step may change the table meanwhile.
    keys, priorities = _get_key_metadata(storage).list_eviction_candidates(order)
    candidate_count = yield from _sum_over_ranks(keys.size, rank_count)
    eviction_count = min(compute_eviction_count(candidate_count), candidate_count)
    if eviction_count > 0:
        max_priority, position = yield from _select_nth_smallest(priorities, eviction_count, rank_count)
        max_key, _ = yield from _select_nth_smallest(keys[priorities == max_priority], position, rank_count)
        storage.evict_keys(order, max_priority, max_key)


def enforce_key_limit(storage: TableStorage, rank_count: int) -> Collective:
    """Reduces a table that exceeds its policy's `max_keys` to nine tenths of that."""
    key_metadata = _get_key_metadata(storage)
    max_keys = key_metadata.policy.max_keys
    if max_keys is None:
        return
    key_count = yield from _sum_over_ranks(key_metadata.key_count, rank_count)
    if key_count > max_keys:
        retained_count = -(-max_keys * _RETAINED_TENTHS // 10)
        order = key_metadata.policy.limit_order
        yield from _evict_lowest(storage, order, lambda candidate_count: candidate_count - retained_count, rank_count)


def evict_keys(storage: TableStorage, rank_count: int) -> Collective:
    """Runs one eviction pass: by time to live, then by score, and then by key limit."""
    storage.evict_expired_keys()
    fraction = _get_key_metadata(storage).policy.eviction_fraction
    if fraction:
        yield from _evict_lowest(
            storage, EvictionOrder.SCORE, lambda row_count: max(1, int(row_count * fraction)), rank_count
        )
    yield from enforce_key_limit(storage, rank_count)
