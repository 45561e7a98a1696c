"""Moves values between memory and the SSD. A value's tier never affects a result, so this may run ahead of the step."""

from mx_rec.common.limits import NO_KEY
from mx_rec.native.allocator import (
    allocate_item,
    as_slab_allocator,
    free_item,
    reserve_allocations,
    reserve_free_list,
    reserve_items,
)
from mx_rec.native.call_frame import as_call_frame, get_input, report_status
from mx_rec.native.intrinsics import (
    CACHE_LINE_BYTES,
    Address,
    Pointer,
    Struct,
    aligned_alloc,
    as_int32_pointer,
    as_int64_pointer,
    define_struct,
    free,
    get_monotonic_nanoseconds,
    jit_function,
    jit_inline,
    lock_mutex,
    make_struct_cast,
    prefetch_range,
    unlock_mutex,
)
from mx_rec.native.row_ops import allocate_stack_row, copy_row
from mx_rec.native.thread_pool import parallel_for
from mx_rec.storage.batch_plan import ON_SSD, as_plan, get_missing_key_indices, get_value_indices
from mx_rec.storage.errors import OK, OUT_OF_MEMORY, SSD_IO_ERROR
from mx_rec.storage.host import ssd_log
from mx_rec.storage.host.key_lookup import OVERWRITE, PREFETCH
from mx_rec.storage.host.ssd_log import VALUE_ENTRIES_OFFSET, get_entry_pointer, get_ssd_tier
from mx_rec.storage.host.structs import (
    MAX_ACCESS_FREQUENCY,
    METADATA_PREFETCH_DISTANCE,
    VALUES_OFFSET,
    as_table,
    compute_chunk_count,
    get_entry_indices,
    get_metadata,
    get_value_address,
    get_value_bytes,
    prefetch_metadata,
)
from mx_rec.storage.host.values import read_value

# Victims, the values that move to the SSD, are chosen from a sample of groups of consecutive values.
_CANDIDATES_PER_VICTIM = 4
_GROUP_SIZE = 16
_MAX_SAMPLE_SIZE = 8192
_LARGE_PRIME = 2654435761
_PASSES_PER_DECAY = 16
_VICTIM_PREFETCH_DISTANCE = 24
_MAX_PREFETCH_BYTES = 512
_ACCESS_TIME_MASK = 0xFFFF
_MAX_IN_FLIGHT_AGE = 16  # a batch advances the access clock three times: prefetch, lookup and update
# A value's priority is its access frequency, plus this bonus if it belongs to a prefetched or running batch.
_IN_FLIGHT_BONUS = MAX_ACCESS_FREQUENCY + 1
_PINNED_PRIORITY = 2 * (MAX_ACCESS_FREQUENCY + 1)  # for values that are free or belong to the current batch

_READ_COST = 2048  # a read takes about as long as copying this many elements
_READ_THROUGH_BLOCK_KEYS = 8192
_TIMED_READ_COUNT = 16
_UNCACHED_READ_NANOSECONDS = 10_000

# The header of a batch of reads. It is followed by their int64 locations, and then by the buffer for their results.
_READ_REQUEST = define_struct("table_address", "item_count", "item_bytes", "has_mutex", "errno", "buffer")
_as_read_request = make_struct_cast(_READ_REQUEST)
_LOCATIONS_OFFSET = _READ_REQUEST.itemsize


@jit_inline
def _get_access_age(table_address: Address, metadata: Struct) -> int:
    """Returns the time since the last access, on the access clock. It may be too low, because times wrap around."""
    return (as_table(table_address).access_clock - metadata.last_access_time) & _ACCESS_TIME_MASK


@jit_inline
def _compute_priority(table_address: Address, value_index: int) -> int:
    metadata = get_metadata(table_address, get_entry_pointer(table_address, value_index)[0])
    age = _get_access_age(table_address, metadata)
    if metadata.value_index != value_index or metadata.key == NO_KEY or age == 0:
        return _PINNED_PRIORITY
    return metadata.access_frequency + _IN_FLIGHT_BONUS * (age < _MAX_IN_FLIGHT_AGE)


@jit_function
def _sample_values(table_address: Address, group_count: int, sample: Pointer) -> int:
    """Writes the value indices of the next `group_count` groups to `sample`, and returns their number.

    The groups are scattered, because adjacent values tend to have similar access frequencies.
    """
    tier = get_ssd_tier(table_address)
    end = as_slab_allocator(table_address + VALUES_OFFSET).end
    total_group_count = (end + _GROUP_SIZE - 1) // _GROUP_SIZE
    sample_size = 0
    for _ in range(group_count):
        tier.sample_cursor = (tier.sample_cursor + 1) % total_group_count
        tier.sample_pass_count += tier.sample_cursor == 0
        start = tier.sample_cursor * _LARGE_PRIME % total_group_count * _GROUP_SIZE
        for value_index in range(start, min(start + _GROUP_SIZE, end)):
            sample[sample_size] = value_index
            sample_size += 1
    return sample_size


@jit_function
def _offload_from_sample(table_address: Address, group_count: int, max_victim_count: int) -> int:
    """Moves up to `max_victim_count` values, those with the lowest priorities in a sample, to the SSD."""
    buffer = allocate_stack_row()
    sample = as_int32_pointer(buffer)
    priorities = as_int32_pointer(buffer + 4 * _MAX_SAMPLE_SIZE)
    histogram = as_int32_pointer(buffer + 8 * _MAX_SAMPLE_SIZE)
    sample_size = _sample_values(table_address, group_count, sample)
    decays_frequencies = get_ssd_tier(table_address).sample_pass_count % _PASSES_PER_DECAY == 0
    for priority in range(_PINNED_PRIORITY + 1):
        histogram[priority] = 0
    for position in range(sample_size):
        prefetched_index = sample[min(position + METADATA_PREFETCH_DISTANCE, sample_size - 1)]
        prefetch_metadata(table_address, get_entry_pointer(table_address, prefetched_index)[0])
        priorities[position] = _compute_priority(table_address, sample[position])
        histogram[priorities[position]] += 1
        if decays_frequencies and priorities[position] < _PINNED_PRIORITY:
            metadata = get_metadata(table_address, get_entry_pointer(table_address, sample[position])[0])
            metadata.access_frequency -= metadata.access_frequency // 2

    # The victims are all values below the cutoff priority, and the first `remaining_count` of those at it.
    cutoff = 0
    remaining_count = max_victim_count
    while cutoff < _PINNED_PRIORITY - 1 and histogram[cutoff] < remaining_count:
        remaining_count -= histogram[cutoff]
        cutoff += 1
    victim_count = 0
    for position in range(sample_size):
        remaining_count -= priorities[position] == cutoff
        sample[victim_count] = sample[position]
        victim_count += (priorities[position] < cutoff) | ((priorities[position] == cutoff) & (remaining_count >= 0))

    table = as_table(table_address)
    prefetch_bytes = min(get_value_bytes(table_address), _MAX_PREFETCH_BYTES)
    for position in range(victim_count):
        prefetched_index = sample[min(position + _VICTIM_PREFETCH_DISTANCE, victim_count - 1)]
        prefetch_range(get_value_address(table_address, prefetched_index), prefetch_bytes)
        entry = get_entry_pointer(table_address, sample[position])[0]
        access_time = table.access_clock - _get_access_age(table_address, get_metadata(table_address, entry))
        table.last_offloaded_time = max(table.last_offloaded_time, access_time)
        status = ssd_log.append_item(table_address, entry, get_value_address(table_address, sample[position]))
        if status:
            return status
        free_item(table_address + VALUES_OFFSET, sample[position])
    return OK


@jit_function
def _offload_values(table_address: Address, incoming_count: int) -> int:
    """Moves values to the SSD until `incoming_count` more fit into memory, or only the current batch's are left."""
    tier = get_ssd_tier(table_address)
    allocator = as_slab_allocator(table_address + VALUES_OFFSET)
    total_group_count = (allocator.end + _GROUP_SIZE - 1) // _GROUP_SIZE
    sampled_group_count = 0
    while allocator.size + incoming_count > tier.capacity and sampled_group_count < 2 * total_group_count:
        excess_count = allocator.size + incoming_count - tier.capacity
        required_group_count = _CANDIDATES_PER_VICTIM * excess_count // _GROUP_SIZE + 1
        group_count = min(required_group_count, _MAX_SAMPLE_SIZE // _GROUP_SIZE, total_group_count)
        # The first pass over the values takes only a fraction of each sample. The second may take all of it.
        max_victim_count = excess_count
        if sampled_group_count < total_group_count:
            max_victim_count = min(excess_count, max(group_count * _GROUP_SIZE // _CANDIDATES_PER_VICTIM, 1))
        status = _offload_from_sample(table_address, group_count, max_victim_count)
        if status:
            return status
        sampled_group_count += group_count
    return ssd_log.compact_log(table_address)


def read_task(request_address: Address, chunk: int, chunk_count: int) -> int:
    """Reads the items of a read request into its buffer."""
    request = _as_read_request(request_address)
    locations = as_int64_pointer(request_address + _LOCATIONS_OFFSET)
    start = request.item_count * chunk // chunk_count
    stop = request.item_count * (chunk + 1) // chunk_count
    start_time = get_monotonic_nanoseconds()
    for position in range(start, stop):
        # If the first reads have missed the page cache, all remaining ones are submitted to the drive at once.
        if (
            position - start == _TIMED_READ_COUNT
            and get_monotonic_nanoseconds() - start_time > _TIMED_READ_COUNT * _UNCACHED_READ_NANOSECONDS
        ):
            for later_position in range(position, stop):
                ssd_log.start_readahead(request.table_address, locations[later_position])
        target = request.buffer + request.item_bytes * position
        error_number = ssd_log.read_item(
            request.table_address, locations[position], target, request.item_bytes, request.has_mutex != 0
        )
        if error_number:
            request.errno = error_number
    return 0


@jit_function
def _list_keys_on_ssd(plan: Address, start: int) -> int:
    """Writes the keys on the SSD to the missing key indices from position `start` on, and returns the end position."""
    value_indices = get_value_indices(plan)
    missing = get_missing_key_indices(plan)
    stop = start
    for key_index in range(as_plan(plan).unique_count):
        if value_indices[key_index] <= ON_SSD:
            missing[stop] = key_index
            stop += 1
    return stop


@jit_function
def _read_values(frame: Address, start: int, key_count: int, item_bytes: int, is_prefetch: bool) -> Address:
    """Reads the first `item_bytes` bytes of the values of `key_count` missing keys, from position `start` on.

    Returns:
        The completed read request, which the caller must free, or 0 if its allocation failed.
    """
    table_address = as_call_frame(frame).context
    plan = get_input(frame, 0).data
    request_bytes = (_LOCATIONS_OFFSET + (8 + item_bytes) * key_count + CACHE_LINE_BYTES) & -CACHE_LINE_BYTES
    request_address = aligned_alloc(CACHE_LINE_BYTES, request_bytes)
    if not request_address:
        return 0
    request = _as_read_request(request_address)
    request.table_address = table_address
    request.item_count = key_count
    request.item_bytes = item_bytes
    request.has_mutex = not is_prefetch
    request.errno = 0
    request.buffer = request_address + _LOCATIONS_OFFSET + 8 * key_count
    locations = as_int64_pointer(request_address + _LOCATIONS_OFFSET)
    entries = get_entry_indices(table_address, plan)
    missing = get_missing_key_indices(plan)
    for position in range(key_count):
        locations[position] = get_metadata(table_address, entries[missing[start + position]]).value_index
    if is_prefetch:
        unlock_mutex(table_address)
    # A prefetch leaves the thread pool to the next holder of the mutex.
    chunk_count = 1 if is_prefetch else compute_chunk_count(key_count, _READ_COST)
    thread_pool = as_table(table_address).thread_pool
    parallel_for(thread_pool, get_ssd_tier(table_address).read_task, request_address, chunk_count)
    if is_prefetch:
        lock_mutex(table_address)
    return request_address


@jit_function
def _store_read_values(frame: Address, request_address: Address, start: int, opened_segment_count: int) -> int:
    """Stores the results of a read request in memory. A prefetch skips values that have moved or do not fit."""
    table_address = as_call_frame(frame).context
    plan = get_input(frame, 0).data
    request = _as_read_request(request_address)
    entries = get_entry_indices(table_address, plan)
    missing = get_missing_key_indices(plan)
    allocator = table_address + VALUES_OFFSET
    value_entries = as_table(table_address).ssd_tier + VALUE_ENTRIES_OFFSET
    max_end = as_slab_allocator(allocator).end + request.item_count
    if not (reserve_items(value_entries, max_end) and reserve_allocations(allocator, request.item_count)):
        return OUT_OF_MEMORY
    for position in range(request.item_count):
        prefetched_position = min(position + METADATA_PREFETCH_DISTANCE, request.item_count - 1)
        prefetch_metadata(table_address, entries[missing[start + prefetched_position]])
        key_index = missing[start + position]
        location = as_int64_pointer(request_address + _LOCATIONS_OFFSET)[position]
        metadata = get_metadata(table_address, entries[key_index])
        if request.has_mutex or (
            metadata.value_index == location
            and ssd_log.was_written_before(table_address, location, opened_segment_count)
            and as_slab_allocator(allocator).size < get_ssd_tier(table_address).capacity
        ):
            metadata.value_index = allocate_item(allocator)
            get_value_indices(plan)[key_index] = metadata.value_index
            get_entry_pointer(table_address, metadata.value_index)[0] = entries[key_index]
            value = get_value_address(table_address, metadata.value_index)
            copy_row(request.item_bytes // 4, (value, request.buffer + request.item_bytes * position))
            ssd_log.release_item(table_address, location)
            get_ssd_tier(table_address).read_count += 1
    return OK


@jit_function
def _load_values(frame: Address, start: int, key_count: int, is_prefetch: bool) -> int:
    """Loads the values of `key_count` missing keys. A prefetch releases the table's mutex while it reads."""
    table_address = as_call_frame(frame).context
    table = as_table(table_address)
    index_version = table.index_version
    opened_segment_count = get_ssd_tier(table_address).opened_segment_count
    request_address = _read_values(frame, start, key_count, get_value_bytes(table_address), is_prefetch)
    if not request_address:
        return OUT_OF_MEMORY
    error_number = _as_read_request(request_address).errno
    status = report_status(frame, SSD_IO_ERROR, error_number, 0) if error_number else OK
    if not status and not table.is_closed and table.index_version == index_version:
        status = _store_read_values(frame, request_address, start, opened_segment_count)
    free(request_address)
    return status


def load_from_ssd(frame: Address, mode: int, new_value_count: int) -> int:
    """Moves the plan's values into memory, and frees capacity for `new_value_count` more.

    Unless `mode` is `PREFETCH`, the keys of those are the first in the plan's missing key indices, and stay there.
    """
    table_address = as_call_frame(frame).context
    plan = get_input(frame, 0).data
    tier = get_ssd_tier(table_address)
    allocator = table_address + VALUES_OFFSET
    value_entries = as_table(table_address).ssd_tier + VALUE_ENTRIES_OFFSET
    start = 0 if mode == PREFETCH else new_value_count
    stop = _list_keys_on_ssd(plan, start)
    if not (reserve_items(value_entries, as_slab_allocator(allocator).end + stop) and reserve_free_list(allocator, 0)):
        return OUT_OF_MEMORY
    incoming_count = stop
    if mode == PREFETCH:  # the previous batch has not created its new values yet either
        incoming_count += min(2 * new_value_count, tier.capacity // 8)
    status = _offload_values(table_address, incoming_count)
    if status and mode != OVERWRITE:  # values that would otherwise be lost may exceed the capacity
        return report_status(frame, status, tier.errno, 0)
    return _load_values(frame, start, stop - start, mode == PREFETCH) if stop > start else OK


def read_through(frame: Address, output: Address, width: int) -> int:
    """Reads the plan's values on the SSD without moving them. `output` has `width` float32s for each key."""
    table_address = as_call_frame(frame).context
    table = as_table(table_address)
    plan = get_input(frame, 0).data
    item_bytes = table.row_bytes if width == table.dim else get_value_bytes(table_address)
    key_count = _list_keys_on_ssd(plan, 0)
    for start in range(0, key_count, _READ_THROUGH_BLOCK_KEYS):
        block_key_count = min(key_count - start, _READ_THROUGH_BLOCK_KEYS)
        request_address = _read_values(frame, start, block_key_count, item_bytes, False)
        if not request_address:
            return OUT_OF_MEMORY
        request = _as_read_request(request_address)
        for position in range(request.item_count):
            key_index = get_missing_key_indices(plan)[start + position]
            read_value(table_address, output + 4 * width * key_index, request.buffer + item_bytes * position, width)
        error_number = request.errno
        free(request_address)
        if error_number:
            return report_status(frame, SSD_IO_ERROR, error_number, 0)
    return OK
