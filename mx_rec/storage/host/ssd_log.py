"""The values on the SSD: a log of segments, which are written whole and compacted once half of their items are dead.

An *item* is a value followed by its key's entry as an int32. Its *location* is `ON_SSD` minus its position in the log.
The item is *live* while the metadata at that entry has this location as its `value_index`.
"""

import errno
import os
from typing import Tuple

from mx_rec.common.limits import MAX_KEYS, NO_KEY
from mx_rec.native.allocator import (
    SEGMENTED_ARRAY,
    SLAB_ALLOCATOR,
    allocate_item,
    as_slab_allocator,
    free_item,
    get_item_address,
    reserve_allocations,
    reserve_free_list,
)
from mx_rec.native.call_frame import as_call_frame, get_input, get_output, report_status
from mx_rec.native.intrinsics import (
    Address,
    Pointer,
    Struct,
    as_int32_pointer,
    as_int64_pointer,
    define_struct,
    get_errno_address,
    get_field_offset,
    jit_function,
    jit_inline,
    make_struct_cast,
    posix_fadvise,
    pread,
    pwrite,
    unlock_mutex,
)
from mx_rec.native.row_ops import copy_row
from mx_rec.storage.batch_plan import ON_SSD
from mx_rec.storage.errors import OK, OUT_OF_MEMORY, SSD_IO_ERROR
from mx_rec.storage.host.structs import as_table, get_metadata, get_value_bytes, lock_table

SEGMENT_INFO = define_struct(
    "live_item_count",
    "sequence_number",  # the tier's `opened_segment_count` after the segment was opened
)
_as_segment_info = make_struct_cast(SEGMENT_INFO)

SSD_TIER = define_struct(
    "file_descriptors",  # the address of an int64 array; segments are assigned to the files round-robin
    "file_count",
    "segment_bytes",
    "items_per_segment",
    "open_segment",  # the segment that is being filled in `write_buffer`, or -1
    "opened_segment_count",
    "open_item_count",  # the number of items in the open segment
    "write_buffer",
    "read_buffer",  # also has the size of a segment
    "compaction_cursor",  # the segment that compaction examined last
    "errno",
    "capacity",  # the number of values that may be in memory
    "sample_cursor",  # where the sampling of victims continues
    "sample_pass_count",  # how often `sample_cursor` has wrapped around
    "read_count",
    "read_task",
    ("segments", SLAB_ALLOCATOR),  # of SEGMENT_INFO
    ("value_entries", SEGMENTED_ARRAY),  # per value in memory, the int32 entry of the key that last allocated it
)
_as_ssd_tier = make_struct_cast(SSD_TIER)
SEGMENTS_OFFSET = get_field_offset(SSD_TIER, "segments")
VALUE_ENTRIES_OFFSET = get_field_offset(SSD_TIER, "value_entries")

_READAHEAD_SEGMENTS = 32
_ENTRY_BYTES = 4
_EIO = errno.EIO
_EFBIG = errno.EFBIG
_POSIX_FADV_WILLNEED = os.POSIX_FADV_WILLNEED


@jit_inline
def get_ssd_tier(table_address: Address) -> Struct:
    return _as_ssd_tier(as_table(table_address).ssd_tier)


@jit_inline
def get_entry_pointer(table_address: Address, value_index: int) -> Pointer:
    """Returns a pointer to the entry of the key that last allocated the value in memory at `value_index`."""
    return as_int32_pointer(get_item_address(as_table(table_address).ssd_tier + VALUE_ENTRIES_OFFSET, value_index))


@jit_inline
def _get_segment_info(table_address: Address, segment: int) -> Struct:
    return _as_segment_info(get_item_address(as_table(table_address).ssd_tier + SEGMENTS_OFFSET, segment))


@jit_inline
def _compute_location(table_address: Address, segment: int, item: int) -> int:
    return ON_SSD - (segment * get_ssd_tier(table_address).items_per_segment + item)


@jit_inline
def was_written_before(table_address: Address, location: int, opened_segment_count: int) -> bool:
    """Returns whether the item at `location` was already in the files when the tier had `opened_segment_count`."""
    segment = (ON_SSD - location) // get_ssd_tier(table_address).items_per_segment
    return _get_segment_info(table_address, segment).sequence_number < opened_segment_count


@jit_inline
def _compute_file_position(table_address: Address, segment: int, item: int) -> Tuple[int, int]:
    """Returns the file descriptor and the byte offset of an item."""
    tier = get_ssd_tier(table_address)
    segment_offset = segment // tier.file_count * tier.segment_bytes
    descriptor = as_int64_pointer(tier.file_descriptors)[segment % tier.file_count]
    return descriptor, segment_offset + item * (get_value_bytes(table_address) + _ENTRY_BYTES)


@jit_function
def _transfer_bytes(
    table_address: Address, is_write: bool, segment: int, item: int, buffer: Address, byte_count: int
) -> int:
    """Reads or writes `byte_count` bytes from the start of an item on. Returns an errno, or 0."""
    descriptor, offset = _compute_file_position(table_address, segment, item)
    while byte_count:
        if is_write:
            transferred_bytes = pwrite(descriptor, buffer, byte_count, offset)
        else:
            transferred_bytes = pread(descriptor, buffer, byte_count, offset)
        if transferred_bytes <= 0:
            return as_int32_pointer(get_errno_address())[0] if transferred_bytes else _EIO
        buffer += transferred_bytes
        offset += transferred_bytes
        byte_count -= transferred_bytes
    return 0


@jit_function
def read_item(table_address: Address, location: int, target: Address, byte_count: int, has_mutex: bool) -> int:
    """Copies the first `byte_count` bytes of the item at `location` to `target`. Returns an errno, or 0.

    Without the table's mutex, the copy is valid only if `was_written_before` confirms it afterwards.
    """
    tier = get_ssd_tier(table_address)
    segment, item = divmod(ON_SSD - location, tier.items_per_segment)
    if segment != tier.open_segment:
        return _transfer_bytes(table_address, False, segment, item, target, byte_count)
    if has_mutex:
        copy_row(byte_count // 4, (target, tier.write_buffer + item * (get_value_bytes(table_address) + _ENTRY_BYTES)))
    return 0


@jit_function
def start_readahead(table_address: Address, location: int) -> None:
    segment, item = divmod(ON_SSD - location, get_ssd_tier(table_address).items_per_segment)
    descriptor, offset = _compute_file_position(table_address, segment, item)
    posix_fadvise(descriptor, offset, get_value_bytes(table_address), _POSIX_FADV_WILLNEED)


@jit_inline
def _free_segment_if_dead(table_address: Address, segment: int) -> None:
    is_dead = not _get_segment_info(table_address, segment).live_item_count
    if is_dead and segment != get_ssd_tier(table_address).open_segment:
        free_item(as_table(table_address).ssd_tier + SEGMENTS_OFFSET, segment)


@jit_function
def release_item(table_address: Address, location: int) -> None:
    """Counts the item at `location` as dead."""
    segment = (ON_SSD - location) // get_ssd_tier(table_address).items_per_segment
    _get_segment_info(table_address, segment).live_item_count -= 1
    as_table(table_address).ssd_row_count -= 1
    _free_segment_if_dead(table_address, segment)


@jit_inline
def _get_live_entry(table_address: Address, buffer: Address, segment: int, item: int) -> int:
    """Returns the entry of an item, or -1 if the item is dead. `buffer` holds a copy of the segment."""
    item_end = buffer + (item + 1) * (get_value_bytes(table_address) + _ENTRY_BYTES)
    entry = as_int32_pointer(item_end - _ENTRY_BYTES)[0]
    metadata = get_metadata(table_address, entry)
    is_live = metadata.value_index == _compute_location(table_address, segment, item) and metadata.key != NO_KEY
    return entry if is_live else -1


@jit_function
def _write_open_segment(table_address: Address) -> int:
    """Writes the open segment. If the disk is full, it overwrites a freed segment instead. Returns an errno, or 0."""
    tier = get_ssd_tier(table_address)
    segments = as_table(table_address).ssd_tier + SEGMENTS_OFFSET
    error_number = _transfer_bytes(table_address, True, tier.open_segment, 0, tier.write_buffer, tier.segment_bytes)
    if not error_number or as_slab_allocator(segments).size == as_slab_allocator(segments).end:
        return error_number
    reused_segment = allocate_item(segments)
    if _transfer_bytes(table_address, True, reused_segment, 0, tier.write_buffer, tier.segment_bytes):
        free_item(segments, reused_segment)
        return error_number
    for item in range(tier.items_per_segment):
        entry = _get_live_entry(table_address, tier.write_buffer, tier.open_segment, item)
        if entry >= 0:
            get_metadata(table_address, entry).value_index = _compute_location(table_address, reused_segment, item)
    open_info = _get_segment_info(table_address, tier.open_segment)
    reused_info = _get_segment_info(table_address, reused_segment)
    reused_info.live_item_count = open_info.live_item_count
    reused_info.sequence_number = tier.opened_segment_count
    open_info.live_item_count = 0
    return 0


@jit_function
def _rotate_segment(table_address: Address) -> int:
    """Writes the full segment and opens another. On failure, its items stay readable in the write buffer."""
    tier = get_ssd_tier(table_address)
    segments = as_table(table_address).ssd_tier + SEGMENTS_OFFSET
    if not (reserve_allocations(segments, 1) and reserve_free_list(segments, 1)):
        return OUT_OF_MEMORY
    if (as_slab_allocator(segments).size + 1) * tier.items_per_segment > MAX_KEYS + ON_SSD:  # locations are int32s
        tier.errno = _EFBIG
        return SSD_IO_ERROR
    full_segment = tier.open_segment
    has_live_items = full_segment >= 0 and _get_segment_info(table_address, full_segment).live_item_count != 0
    tier.errno = _write_open_segment(table_address) if has_live_items else 0
    if tier.errno:
        return SSD_IO_ERROR
    tier.open_segment = allocate_item(segments)
    tier.open_item_count = 0
    tier.opened_segment_count += 1
    open_info = _get_segment_info(table_address, tier.open_segment)
    open_info.live_item_count = 0
    open_info.sequence_number = tier.opened_segment_count
    if full_segment >= 0:
        _free_segment_if_dead(table_address, full_segment)
    return OK


@jit_function
def append_item(table_address: Address, entry: int, value: Address) -> int:
    """Appends a copy of `value` to the log, and points the metadata at `entry` to it."""
    tier = get_ssd_tier(table_address)
    value_bytes = get_value_bytes(table_address)
    if tier.open_segment < 0 or tier.open_item_count == tier.items_per_segment:
        status = _rotate_segment(table_address)
        if status:
            return status
    item_address = tier.write_buffer + tier.open_item_count * (value_bytes + _ENTRY_BYTES)
    copy_row(value_bytes // 4, (item_address, value))
    as_int32_pointer(item_address + value_bytes)[0] = entry
    location = _compute_location(table_address, tier.open_segment, tier.open_item_count)
    get_metadata(table_address, entry).value_index = location
    tier.open_item_count += 1
    _get_segment_info(table_address, tier.open_segment).live_item_count += 1
    as_table(table_address).ssd_row_count += 1
    return OK


@jit_function
def compact_log(table_address: Address) -> int:
    """Rewrites segments that are at least half dead, until about half of the log is live."""
    tier = get_ssd_tier(table_address)
    segments = as_slab_allocator(as_table(table_address).ssd_tier + SEGMENTS_OFFSET)
    item_bytes = get_value_bytes(table_address) + _ENTRY_BYTES
    while (segments.size - 2) * tier.items_per_segment > 2 * as_table(table_address).ssd_row_count:
        segment = (tier.compaction_cursor + 1) % segments.end
        tier.compaction_cursor = segment
        live_item_count = _get_segment_info(table_address, segment).live_item_count
        if segment == tier.open_segment or not 0 < 2 * live_item_count <= tier.items_per_segment:
            continue
        tier.errno = _transfer_bytes(table_address, False, segment, 0, tier.read_buffer, tier.segment_bytes)
        if tier.errno:
            return SSD_IO_ERROR
        for item in range(tier.items_per_segment):
            entry = _get_live_entry(table_address, tier.read_buffer, segment, item)
            if entry >= 0:
                status = append_item(table_address, entry, tier.read_buffer + item * item_bytes)
                if status:
                    return status
                release_item(table_address, _compute_location(table_address, segment, item))
    return OK


def list_segment_keys(frame: Address) -> int:
    """Lists the keys of one segment's live items, and starts to read a later segment into the page cache.

    Inputs: [segment, count], of which it increases `count` from 0 to the number of keys listed. Output: the keys.
    """
    table_address = as_call_frame(frame).context
    options = as_int64_pointer(get_input(frame, 0).data)
    status = lock_table(table_address)
    if status:
        return status
    tier = get_ssd_tier(table_address)
    segment = options[0]
    descriptor, offset = _compute_file_position(table_address, segment + _READAHEAD_SEGMENTS, 0)
    posix_fadvise(descriptor, offset, tier.segment_bytes, _POSIX_FADV_WILLNEED)
    if _get_segment_info(table_address, segment).live_item_count:
        if segment == tier.open_segment:
            buffer = tier.write_buffer
            item_count = tier.open_item_count
        else:
            buffer = tier.read_buffer
            item_count = tier.items_per_segment
            error_number = _transfer_bytes(table_address, False, segment, 0, buffer, tier.segment_bytes)
            if error_number:
                unlock_mutex(table_address)
                return report_status(frame, SSD_IO_ERROR, error_number, 0)
        for item in range(item_count):
            entry = _get_live_entry(table_address, buffer, segment, item)
            if entry >= 0:
                as_int64_pointer(get_output(frame).data)[options[1]] = get_metadata(table_address, entry).key
                options[1] += 1
    unlock_mutex(table_address)
    return OK
