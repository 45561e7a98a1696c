"""Kernels that list, clear, reformat or close a whole table."""

from mx_rec.common.limits import NO_KEY
from mx_rec.native.allocator import (
    SEGMENTED_ARRAY,
    as_segmented_array,
    as_slab_allocator,
    free_segments,
    free_slab_memory,
    get_item_address,
    reserve_items,
)
from mx_rec.native.call_frame import as_call_frame, get_input, get_output
from mx_rec.native.intrinsics import (
    Address,
    as_int64_pointer,
    find_highest_bit,
    lock_exclusive,
    unlock_mutex,
    unlock_rwlock,
)
from mx_rec.native.row_ops import copy_row
from mx_rec.storage.errors import OK, OUT_OF_MEMORY
from mx_rec.storage.host.hash_index import (
    BUCKETS_OFFSET,
    KEYS_PER_BUCKET,
    as_hash_index,
    free_index,
    get_bucket_entry,
    get_next_bucket,
    reserve_capacity,
)
from mx_rec.storage.host.ssd_log import SEGMENTS_OFFSET, VALUE_ENTRIES_OFFSET
from mx_rec.storage.host.structs import (
    INDEX_LOCK_OFFSET,
    INDEX_OFFSET,
    METADATA_OFFSET,
    VALUES_OFFSET,
    as_table,
    get_value_address,
    lock_table,
)

_SEGMENTED_ARRAY_WORDS = SEGMENTED_ARRAY.itemsize // 8


def list_index_keys(frame: Address) -> int:
    """Lists the next part of the table's hash index, or of its index of dirty keys.

    Inputs: [index address, cursor, count, bucket_count]. Output: the keys in the first half, and their entries in the
    second.

    It lists whole chains from the bucket `cursor` on while they fit. It then sets `count` to the number of keys listed,
    and `cursor` to the next bucket, or to -1 at the end. The call with cursor 0 sets `bucket_count`. A bucket that is
    added later is listed with the one that it was split from, so no key is listed twice if the index grows meanwhile.
    """
    table_address = as_call_frame(frame).context
    options = as_int64_pointer(get_input(frame, 0).data)
    capacity = get_output(frame).size // 2
    status = lock_table(table_address)
    if status:
        return status
    index = options[0]
    cursor = options[1]
    output = as_int64_pointer(get_output(frame).data)
    if cursor == 0:
        options[3] = as_hash_index(index).bucket_count
    bucket_count = options[3]
    split_bit = 1 << find_highest_bit(max(bucket_count, 1))
    listed_count = 0
    while cursor < bucket_count:
        stride = split_bit if bucket_count - split_bit <= cursor < split_bit else 2 * split_bit
        descendant = cursor
        bucket = 0
        written_count = listed_count
        while not bucket and descendant < as_hash_index(index).bucket_count:
            bucket = get_item_address(index + BUCKETS_OFFSET, descendant)
            descendant += stride
            while bucket and written_count + KEYS_PER_BUCKET <= capacity:
                for position in range(KEYS_PER_BUCKET):
                    key = as_int64_pointer(bucket)[position]
                    output[written_count] = key
                    output[capacity + written_count] = get_bucket_entry(bucket, position)
                    written_count += key != NO_KEY
                bucket = get_next_bucket(index, bucket)
        if bucket:  # the output is full
            break
        cursor += 1
        listed_count = written_count
    options[1] = cursor if cursor < bucket_count else -1
    options[2] = listed_count
    unlock_mutex(table_address)
    return OK


def clear_table(frame: Address) -> int:
    """Removes all keys, and sizes the index for `expected_key_count`. The caller holds the table's mutex.

    Inputs: [expected_key_count]. No output.
    """
    table_address = as_call_frame(frame).context
    table = as_table(table_address)
    index = as_hash_index(table_address + INDEX_OFFSET)
    lock_exclusive(table_address + INDEX_LOCK_OFFSET)
    index.bucket_count = 0
    index.overflow_count = 0
    index.free_list_head = 0
    for allocator in (table_address + VALUES_OFFSET, table_address + METADATA_OFFSET):
        as_slab_allocator(allocator).size = 0
        as_slab_allocator(allocator).end = 0
    table.admitted_key_count = 0
    table.evicted_key_count = 0
    table.ssd_row_count = 0
    table.is_dirty_set_complete = 0
    table.index_version += 1
    has_capacity = reserve_capacity(table_address + INDEX_OFFSET, as_int64_pointer(get_input(frame, 0).data)[0], 0)
    unlock_rwlock(table_address + INDEX_LOCK_OFFSET)
    return OK if has_capacity else OUT_OF_MEMORY


def change_initial_value(frame: Address) -> int:
    """Copies each row in memory to a new value with the optimizer state of a new initial value.

    Inputs: the packed initial value, which must outlive the call; a zeroed SEGMENTED_ARRAY. No output.

    The caller holds the table's mutex.
    """
    table_address = as_call_frame(frame).context
    table = as_table(table_address)
    initial_value = get_input(frame, 0)
    other_array = get_input(frame, 1).data
    end = as_slab_allocator(table_address + VALUES_OFFSET).end
    status = OK
    as_segmented_array(other_array).item_bytes = 4 * initial_value.size
    if reserve_items(other_array, end):
        for value_index in range(end):
            new_value = get_item_address(other_array, value_index)
            copy_row(initial_value.size, (new_value, initial_value.data))
            copy_row(table.row_bytes // 4, (new_value, get_value_address(table_address, value_index)))
        # Swap the two arrays, so that the old one is freed below.
        table_words = as_int64_pointer(table_address + VALUES_OFFSET)
        other_words = as_int64_pointer(other_array)
        for word_index in range(_SEGMENTED_ARRAY_WORDS):
            old_word = table_words[word_index]
            table_words[word_index] = other_words[word_index]
            other_words[word_index] = old_word
        table.initial_value = initial_value.data
    else:
        status = OUT_OF_MEMORY
    free_segments(other_array)
    return status


def close_table(frame: Address) -> int:
    """Marks the table as closed and frees its memory, unless it is closed already. No inputs or output."""
    table_address = as_call_frame(frame).context
    table = as_table(table_address)
    if lock_table(table_address) == OK:
        lock_exclusive(table_address + INDEX_LOCK_OFFSET)
        table.is_closed = 1
        unlock_rwlock(table_address + INDEX_LOCK_OFFSET)
        free_slab_memory(table_address + VALUES_OFFSET)
        free_slab_memory(table_address + METADATA_OFFSET)
        if table.ssd_tier:
            free_slab_memory(table.ssd_tier + SEGMENTS_OFFSET)
            free_segments(table.ssd_tier + VALUE_ENTRIES_OFFSET)
        free_index(table_address + INDEX_OFFSET)
        if table.dirty_key_index:
            free_index(table.dirty_key_index)
        unlock_mutex(table_address)
    return OK
