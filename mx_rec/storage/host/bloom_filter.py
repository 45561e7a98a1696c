"""A counting Bloom filter, which counts the shows of keys that have no metadata yet.

A key's three 16-bit counters share one *line*, which is a cache line. The index of that line and the key's owner both
increase with the key's hash. Each owner therefore stores a contiguous range of one filter, whose lines do not depend on
the number of owners.
"""

from typing import NamedTuple, Tuple

from mx_rec.native.intrinsics import CACHE_LINE_BYTES, Address, as_uint16_pointer, jit_function, jit_inline
from mx_rec.storage.batch_plan import compute_key_owners, hash_key, scale_hash
from mx_rec.storage.host.structs import as_table, get_policy

MAX_SHOW_COUNT = 2**16 - 1
KEYS_PER_LINE = 4  # at this load the false positive rate is about 4%


class FilterShard(NamedTuple):
    """The range of a filter's lines that one owner stores. It covers at least the lines of that owner's keys."""

    total_lines: int
    owner_count: int = 1
    owner: int = 0

    @property
    def stride(self) -> int:
        return self.total_lines // self.owner_count

    @property
    def first_line(self) -> int:
        return self.owner * self.stride

    @property
    def line_count(self) -> int:
        return self.stride + self.total_lines % self.owner_count


@jit_inline
def get_line_address(table_address: Address, key: int) -> Address:
    policy = get_policy(table_address)
    first_line = compute_key_owners(key, as_table(table_address).owner_count) * policy.filter_stride
    line = scale_hash(hash_key(key), policy.total_filter_line_count)
    return policy.filter_address + CACHE_LINE_BYTES * (line - first_line)


@jit_inline
def _compute_counter_indices(key: int) -> Tuple[int, int, int]:
    bits = hash_key(key)
    first = bits & 31
    stride = (bits >> 5) & 31 | 1
    return first, (first + stride) & 31, (first + stride * (2 + (bits >> 10 & 15))) & 31


@jit_function
def add_shows(table_address: Address, key: int, show_count: int) -> int:
    """Adds `show_count` to the count of `key`, and returns its estimated total."""
    counters = as_uint16_pointer(get_line_address(table_address, key))
    first, second, third = _compute_counter_indices(key)
    old_count = min(counters[first], counters[second], counters[third])
    as_table(table_address).bloom_key_count += old_count == 0
    new_count = min(old_count + show_count, MAX_SHOW_COUNT)
    for index in (first, second, third):
        counters[index] = max(counters[index], new_count)
    return old_count + show_count


@jit_function
def remove_shows(table_address: Address, key: int, show_count: int) -> None:
    """Subtracts the count of a key that gets metadata, so that it starts from zero after an eviction."""
    counters = as_uint16_pointer(get_line_address(table_address, key))
    for index in _compute_counter_indices(key):
        counters[index] = max(counters[index] - show_count, 0)
    as_table(table_address).bloom_key_count = max(as_table(table_address).bloom_key_count - 1, 0)


@jit_function
def decay_if_full(table_address: Address) -> None:
    """Halves all counters if the filter is full. Otherwise an unbounded stream would eventually admit every key."""
    table = as_table(table_address)
    policy = get_policy(table_address)
    lines_per_owner = -(-policy.total_filter_line_count // table.owner_count)
    if table.bloom_key_count > KEYS_PER_LINE * lines_per_owner:
        counters = as_uint16_pointer(policy.filter_address)
        nonzero_count = 0
        for index in range(policy.filter_line_count * CACHE_LINE_BYTES // 2):
            counters[index] >>= 1
            nonzero_count += counters[index] != 0
        table.bloom_key_count = nonzero_count // 3
