"""Kernels that scan the metadata of all keys.

An eviction policy orders keys by (one int64 word of their metadata, key), and evicts the lowest. With `needs_row`, only
the keys that have a row are *candidates*; otherwise all are.
"""

from mx_rec.common.limits import NO_KEY
from mx_rec.native.allocator import allocate_item, as_slab_allocator, free_item, reserve_allocations, reserve_free_list
from mx_rec.native.call_frame import as_call_frame, get_input, get_output
from mx_rec.native.intrinsics import (
    Address,
    Pointer,
    Struct,
    as_int32_pointer,
    as_int64_pointer,
    call_address,
    jit_function,
    jit_inline,
    lock_exclusive,
    prefetch,
    unlock_mutex,
    unlock_rwlock,
)
from mx_rec.native.row_ops import allocate_stack_row
from mx_rec.storage.batch_plan import NOT_FOUND
from mx_rec.storage.errors import OK, OUT_OF_MEMORY
from mx_rec.storage.host import ssd_log
from mx_rec.storage.host.hash_index import BUCKET_PREFETCH_DISTANCE, get_bucket_address, get_next_bucket, remove_key
from mx_rec.storage.host.structs import (
    INDEX_LOCK_OFFSET,
    INDEX_OFFSET,
    MAX_ACCESS_COUNT,
    METADATA_OFFSET,
    VALUES_OFFSET,
    as_table,
    get_metadata,
    get_metadata_address,
    initialize_metadata,
    lock_table,
)

_SCAN_BLOCK_ENTRIES = 4096  # their metadata is still in the CPU cache when the victims among them are removed


@jit_inline
def _is_candidate(metadata: Struct, needs_row: int) -> bool:
    return (metadata.key != NO_KEY) & ((metadata.value_index != NOT_FOUND) | (needs_row == 0))


def list_metadata_field(frame: Address) -> int:
    """Lists as many candidates as fit into the output, with one word of their metadata.

    Inputs: [word index, needs_row, count], of which it sets `count` to the number of keys listed. Output: the keys in
    the first half, and the words in the second.
    """
    table_address = as_call_frame(frame).context
    options = as_int64_pointer(get_input(frame, 0).data)
    capacity = get_output(frame).size // 2
    status = lock_table(table_address)
    if status:
        return status
    output = as_int64_pointer(get_output(frame).data)
    word_index = options[0]
    needs_row = options[1]
    listed_count = 0
    for entry in range(as_slab_allocator(table_address + METADATA_OFFSET).end):
        if listed_count < capacity:
            metadata = get_metadata(table_address, entry)
            output[listed_count] = metadata.key
            output[capacity + listed_count] = as_int64_pointer(get_metadata_address(table_address, entry))[word_index]
            listed_count += _is_candidate(metadata, needs_row)
    options[2] = listed_count
    unlock_mutex(table_address)
    return OK


@jit_function
def _remove_entries(frame: Address, victims: Pointer, victim_count: int, evicted_row_count: int) -> int:
    """Removes the entries `victims`, and returns `evicted_row_count` plus the number of them that had a row."""
    table_address = as_call_frame(frame).context
    table = as_table(table_address)
    output = get_output(frame)
    index = table_address + INDEX_OFFSET
    buckets = as_int64_pointer(allocate_stack_row())
    for position in range(victim_count):
        buckets[position] = get_bucket_address(index, get_metadata(table_address, victims[position]).key)
    for position in range(victim_count):
        prefetch(buckets[min(position + 2 * BUCKET_PREFETCH_DISTANCE, victim_count - 1)])
        prefetch(get_next_bucket(index, buckets[min(position + BUCKET_PREFETCH_DISTANCE, victim_count - 1)]))
        remove_key(index, buckets[position], get_metadata(table_address, victims[position]).key)
    for position in range(victim_count):
        metadata = get_metadata(table_address, victims[position])
        if metadata.value_index >= 0:
            free_item(table_address + VALUES_OFFSET, metadata.value_index)
        elif metadata.value_index != NOT_FOUND:
            ssd_log.release_item(table_address, metadata.value_index)
        if evicted_row_count < output.size:
            as_int64_pointer(output.data)[evicted_row_count] = metadata.key
        evicted_row_count += metadata.value_index != NOT_FOUND
        if table.is_dirty_set_complete:
            key_address = get_metadata_address(table_address, victims[position])  # the key is the first field
            call_address(table.mark_dirty_function, (table_address, key_address, 1, MAX_ACCESS_COUNT))
        free_item(table_address + METADATA_OFFSET, victims[position])
        metadata.key = NO_KEY
    return evicted_row_count


def evict_keys(frame: Address) -> int:
    """Removes the candidates whose (word, key) is at most (max_word, max_key).

    Inputs: [word index, needs_row, max_word, max_key]. Output: as many of the evicted keys that had a row as fit.
    """
    table_address = as_call_frame(frame).context
    options = as_int64_pointer(get_input(frame, 0).data)
    status = lock_table(table_address)
    if status:
        return status
    table = as_table(table_address)
    allocator = as_slab_allocator(table_address + METADATA_OFFSET)
    entry = allocator.end
    if not (
        reserve_free_list(table_address + METADATA_OFFSET, 0) and reserve_free_list(table_address + VALUES_OFFSET, 0)
    ):
        status = OUT_OF_MEMORY
        entry = 0
    old_key_count = allocator.size
    victims = as_int32_pointer(allocate_stack_row())
    evicted_row_count = 0
    word_index = options[0]
    needs_row = options[1]
    max_word = options[2]
    max_key = options[3]
    lock_exclusive(table_address + INDEX_LOCK_OFFSET)
    while entry:  # in descending order, so that the freed indices are reused in ascending order
        victim_count = 0
        for _ in range(min(entry, _SCAN_BLOCK_ENTRIES)):
            entry -= 1
            metadata = get_metadata(table_address, entry)
            word = as_int64_pointer(get_metadata_address(table_address, entry))[word_index]
            victims[victim_count] = entry
            is_within_limit = (word < max_word) | ((word == max_word) & (metadata.key <= max_key))
            victim_count += is_within_limit & _is_candidate(metadata, needs_row)
        evicted_row_count = _remove_entries(frame, victims, victim_count, evicted_row_count)
    table.evicted_key_count += evicted_row_count
    table.write_count += 1
    table.index_version += old_key_count != allocator.size
    unlock_rwlock(table_address + INDEX_LOCK_OFFSET)
    unlock_mutex(table_address)
    return status


def enable_policy(frame: Address) -> int:
    """Gives a policy to a table without one. Its existing rows get metadata, and count as assigned.

    Inputs: the key of each value, by value index; [the address of a POLICY]. No output.
    """
    table_address = as_call_frame(frame).context
    keys = get_input(frame, 0)
    status = lock_table(table_address)
    if status:
        return status
    if reserve_allocations(table_address + METADATA_OFFSET, keys.size):
        lock_exclusive(table_address + INDEX_LOCK_OFFSET)
        as_table(table_address).policy = as_int64_pointer(get_input(frame, 1).data)[0]
        as_table(table_address).index_version += 1
        for value_index in range(keys.size):
            entry = allocate_item(table_address + METADATA_OFFSET)  # equals `value_index`, so the index stays valid
            initialize_metadata(table_address, entry, as_int64_pointer(keys.data)[value_index], 0)
            metadata = get_metadata(table_address, value_index)
            metadata.value_index = value_index
            metadata.is_assigned = 1
        unlock_rwlock(table_address + INDEX_LOCK_OFFSET)
    else:
        status = OUT_OF_MEMORY
    unlock_mutex(table_address)
    return status
