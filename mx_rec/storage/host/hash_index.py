"""The hash index, which maps keys to int32 entries: linear hashing over buckets of one cache line.

A bucket holds 5 keys, their entries and a link to an overflow bucket. The index grows by splitting one bucket at a
time, so it never pauses to rehash, never holds two copies of itself, and costs the same per key at any size.
"""

import numpy as np

from mx_rec.common.limits import NO_KEY
from mx_rec.native.allocator import SEGMENTED_ARRAY, as_segmented_array, free_segments, get_item_address, reserve_items
from mx_rec.native.intrinsics import (
    CACHE_LINE_BYTES,
    Address,
    as_int32_pointer,
    as_int64_pointer,
    define_struct,
    find_highest_bit,
    find_in_cache_line,
    get_field_offset,
    jit_function,
    jit_inline,
    make_stack_allocator,
    make_struct_cast,
    prefetch,
    select,
)
from mx_rec.storage.batch_plan import NOT_FOUND, hash_key

# A link is 1 plus the index of an overflow bucket, or 0 at the end of a chain.
HASH_INDEX = define_struct(
    "bucket_count",
    "overflow_count",
    "free_list_head",  # the link to the first free overflow bucket
    ("buckets", SEGMENTED_ARRAY),
    ("overflow", SEGMENTED_ARRAY),
)
as_hash_index = make_struct_cast(HASH_INDEX)
BUCKETS_OFFSET = get_field_offset(HASH_INDEX, "buckets")
OVERFLOW_OFFSET = get_field_offset(HASH_INDEX, "overflow")

KEYS_PER_BUCKET = 5
BUCKET_PREFETCH_DISTANCE = 24
SEARCH_BLOCK_KEYS = 1024  # their buckets stay in the CPU cache until the caller has used the results
allocate_search_block = make_stack_allocator(8 * SEARCH_BLOCK_KEYS)
_SPLIT_PREFETCH_DISTANCE = 6
# Offsets within a bucket, in int32s. The keys come first.
_ENTRIES_START = 2 * KEYS_PER_BUCKET
_LINK = 3 * KEYS_PER_BUCKET


def get_index_bytes(index: np.void) -> int:
    """Returns the memory in use by `index`, a NumPy view of a `HASH_INDEX` struct."""
    return int(index["bucket_count"] + index["overflow_count"]) * CACHE_LINE_BYTES


@jit_inline
def get_bucket_address(index: Address, key: int) -> Address:
    """Returns the first bucket of the chain that `key` belongs to."""
    bucket_count = as_hash_index(index).bucket_count
    split_bit = 1 << find_highest_bit(bucket_count)
    bucket_index = hash_key(key) & (2 * split_bit - 1)
    return get_item_address(index + BUCKETS_OFFSET, bucket_index - split_bit * (bucket_index >= bucket_count))


@jit_inline
def get_next_bucket(index: Address, bucket: Address) -> Address:
    """Returns the bucket that follows `bucket` in its chain, or 0."""
    link = as_int32_pointer(bucket)[_LINK]
    return get_item_address(index + OVERFLOW_OFFSET, link - 1) if link else 0


@jit_inline
def get_bucket_entry(bucket: Address, position: int) -> int:
    return as_int32_pointer(bucket)[_ENTRIES_START + position]


@jit_inline
def _get_link_target(index: Address, link: int) -> Address:
    """Returns the overflow bucket of `link`. For the link 0, the address is only fit for a prefetch."""
    return get_item_address(index + OVERFLOW_OFFSET, max(link - 1, 0))


@jit_function
def find_entry_addresses(index: Address, keys_address: Address, key_count: int, results_address: Address) -> None:
    """Searches for at most `SEARCH_BLOCK_KEYS` keys, and writes the int64 address of each one's entry, or 0.

    Each round probes one bucket of every unfinished chain. All probes can therefore be prefetched, and none branches.
    """
    keys = as_int64_pointer(keys_address)
    results = as_int64_pointer(results_address)
    buckets = as_int64_pointer(allocate_search_block())
    key_indices = as_int64_pointer(allocate_search_block())
    for position in range(key_count):
        buckets[position] = get_bucket_address(index, keys[position])
        key_indices[position] = position
    probe_count = key_count
    while probe_count:
        for position in range(min(probe_count, BUCKET_PREFETCH_DISTANCE)):
            prefetch(buckets[position])
        unfinished_count = 0
        for position in range(probe_count):
            prefetch(buckets[min(position + BUCKET_PREFETCH_DISTANCE, probe_count - 1)])
            bucket = buckets[position]
            key_index = key_indices[position]
            match = find_in_cache_line(bucket, keys[key_index])
            results[key_index] = select(match < KEYS_PER_BUCKET, bucket + 4 * (_ENTRIES_START + match), 0)
            link = as_int32_pointer(bucket)[_LINK]
            buckets[unfinished_count] = link
            key_indices[unfinished_count] = key_index
            unfinished_count += (match >= KEYS_PER_BUCKET) & (link != 0)
        probe_count = unfinished_count
        for position in range(probe_count):
            buckets[position] = _get_link_target(index, buckets[position])


@jit_inline
def read_entry(index: Address, entry_address: Address) -> int:
    """Returns the entry at a result of `find_entry_addresses`, or `NOT_FOUND`. It does not branch."""
    is_found = entry_address != 0
    return select(is_found, as_int32_pointer(select(is_found, entry_address, index))[0], NOT_FOUND)


@jit_inline
def _clear_bucket(bucket: Address) -> None:
    for position in range(KEYS_PER_BUCKET):
        as_int64_pointer(bucket)[position] = NO_KEY
    as_int32_pointer(bucket)[_LINK] = 0


@jit_function
def _insert_key(index: Address, bucket: Address, key: int, entry: int) -> None:
    """Appends `key`, which must be absent, to the chain that starts at `bucket`. It requires `reserve_capacity`."""
    header = as_hash_index(index)
    position = find_in_cache_line(bucket, NO_KEY)
    while position >= KEYS_PER_BUCKET:
        if not as_int32_pointer(bucket)[_LINK]:
            link = header.free_list_head
            if link:
                header.free_list_head = as_int32_pointer(get_item_address(index + OVERFLOW_OFFSET, link - 1))[_LINK]
            else:
                header.overflow_count += 1
                link = header.overflow_count
            _clear_bucket(get_item_address(index + OVERFLOW_OFFSET, link - 1))
            as_int32_pointer(bucket)[_LINK] = link
        bucket = get_next_bucket(index, bucket)
        position = find_in_cache_line(bucket, NO_KEY)
    as_int64_pointer(bucket)[position] = key
    as_int32_pointer(bucket)[_ENTRIES_START + position] = entry


@jit_function
def insert_keys(index: Address, keys_address: Address, entries_address: Address, key_count: int) -> None:
    """Inserts at most `SEARCH_BLOCK_KEYS` absent keys, with int32 entries. It requires `reserve_capacity`."""
    keys = as_int64_pointer(keys_address)
    buckets = as_int64_pointer(allocate_search_block())
    for position in range(key_count):
        buckets[position] = get_bucket_address(index, keys[position])
    for position in range(min(key_count, BUCKET_PREFETCH_DISTANCE)):
        prefetch(buckets[position])
    for position in range(key_count):
        prefetch(buckets[min(position + BUCKET_PREFETCH_DISTANCE, key_count - 1)])
        later_bucket = buckets[min(position + BUCKET_PREFETCH_DISTANCE // 2, key_count - 1)]
        prefetch(_get_link_target(index, as_int32_pointer(later_bucket)[_LINK]))
        _insert_key(index, buckets[position], keys[position], as_int32_pointer(entries_address)[position])


@jit_function
def remove_key(index: Address, bucket: Address, key: int) -> None:
    """Removes `key`, which must be present, from the chain that starts at `bucket`.

    The chain's last key fills the gap, so that repeated insertion and removal leaves no long, sparse chains.
    """
    gap_bucket = 0
    gap_position = 0
    previous_bucket = 0
    while True:
        position = find_in_cache_line(bucket, key)
        if position < KEYS_PER_BUCKET:
            gap_bucket = bucket
            gap_position = position
        if not as_int32_pointer(bucket)[_LINK]:
            break
        previous_bucket = bucket
        bucket = get_next_bucket(index, bucket)
    last_position = min(find_in_cache_line(bucket, NO_KEY), KEYS_PER_BUCKET) - 1
    as_int64_pointer(gap_bucket)[gap_position] = as_int64_pointer(bucket)[last_position]
    as_int32_pointer(gap_bucket)[_ENTRIES_START + gap_position] = get_bucket_entry(bucket, last_position)
    as_int64_pointer(bucket)[last_position] = NO_KEY
    if previous_bucket and not last_position:  # an overflow bucket has become empty
        as_int32_pointer(bucket)[_LINK] = as_hash_index(index).free_list_head
        as_hash_index(index).free_list_head = as_int32_pointer(previous_bucket)[_LINK]
        as_int32_pointer(previous_bucket)[_LINK] = 0


@jit_function
def _split_bucket(index: Address) -> None:
    """Adds one bucket, and moves to it those keys of the next bucket to split whose hash has the split bit set."""
    header = as_hash_index(index)
    split_bit = 1 << find_highest_bit(header.bucket_count)
    old_bucket = get_item_address(index + BUCKETS_OFFSET, header.bucket_count - split_bit)
    new_bucket = get_item_address(index + BUCKETS_OFFSET, header.bucket_count)
    later_bucket = get_item_address(
        index + BUCKETS_OFFSET, (header.bucket_count + _SPLIT_PREFETCH_DISTANCE) & (split_bit - 1)
    )
    prefetch(_get_link_target(index, as_int32_pointer(later_bucket)[_LINK]))
    header.bucket_count += 1
    _clear_bucket(new_bucket)
    link = as_int32_pointer(old_bucket)[_LINK]
    as_int32_pointer(old_bucket)[_LINK] = 0
    # Both buckets are written, one with the key and the other with NO_KEY, because a branch would be unpredictable.
    kept_count = 0
    moved_count = 0
    for position in range(KEYS_PER_BUCKET):
        key = as_int64_pointer(old_bucket)[position]
        entry = get_bucket_entry(old_bucket, position)
        is_moved = (hash_key(key) & split_bit) != 0
        as_int64_pointer(old_bucket)[position] = NO_KEY
        as_int64_pointer(old_bucket)[kept_count] = key | -is_moved
        as_int32_pointer(old_bucket)[_ENTRIES_START + kept_count] = entry
        as_int64_pointer(new_bucket)[moved_count] = key | (is_moved - 1)
        as_int32_pointer(new_bucket)[_ENTRIES_START + moved_count] = entry
        kept_count += (key != NO_KEY) & (not is_moved)
        moved_count += (key != NO_KEY) & is_moved
    while link:
        bucket = get_item_address(index + OVERFLOW_OFFSET, link - 1)
        for position in range(KEYS_PER_BUCKET):
            key = as_int64_pointer(bucket)[position]
            if key != NO_KEY:
                target_bucket = new_bucket if hash_key(key) & split_bit else old_bucket
                _insert_key(index, target_bucket, key, get_bucket_entry(bucket, position))
        next_link = as_int32_pointer(bucket)[_LINK]
        as_int32_pointer(bucket)[_LINK] = header.free_list_head
        header.free_list_head = link
        link = next_link


@jit_function
def reserve_capacity(index: Address, key_count: int, new_key_count: int) -> bool:
    """Grows an index of `key_count` keys so that `new_key_count` insertions need no allocation.

    Returns:
        False if an allocation failed.
    """
    header = as_hash_index(index)
    buckets = index + BUCKETS_OFFSET
    overflow = index + OVERFLOW_OFFSET
    required_bucket_count = (key_count + new_key_count) * 2 // KEYS_PER_BUCKET + 1  # a load factor of 0.5
    as_segmented_array(buckets).item_bytes = CACHE_LINE_BYTES
    as_segmented_array(overflow).item_bytes = CACHE_LINE_BYTES
    # A split temporarily needs at most two more overflow buckets, and a new key needs at most one.
    if not (reserve_items(buckets, required_bucket_count) and reserve_items(overflow, header.overflow_count + 2)):
        return False
    if not header.bucket_count:
        _clear_bucket(get_item_address(buckets, 0))
        header.bucket_count = 1
    while header.bucket_count < required_bucket_count:
        _split_bucket(index)
        if not reserve_items(overflow, header.overflow_count + 2):
            return False
    max_new_overflow_count = min(new_key_count, (key_count + new_key_count) // KEYS_PER_BUCKET)
    return reserve_items(overflow, header.overflow_count + max_new_overflow_count)


@jit_inline
def free_index(index: Address) -> None:
    free_segments(index + BUCKETS_OFFSET)
    free_segments(index + OVERFLOW_OFFSET)
