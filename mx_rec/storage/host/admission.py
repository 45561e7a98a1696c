"""The kernels of a table with a policy: they count each key's accesses, and decide which keys have a row.

`record_accesses` runs before a training lookup. `apply_policy` is the part of `find_or_insert_keys` that only a table
with a policy needs, and therefore compiles. An *admission result* is a key's value index, `NEEDS_VALUE`, or `NOT_FOUND`
for a key that is not admitted.
"""

from mx_rec.native.allocator import allocate_item, as_slab_allocator, reserve_allocations
from mx_rec.native.call_frame import as_call_frame, get_input, report_status
from mx_rec.native.intrinsics import (
    Address,
    Pointer,
    Struct,
    as_int64_pointer,
    call_address,
    jit_function,
    jit_inline,
    prefetch,
    select,
    unlock_mutex,
)
from mx_rec.native.thread_pool import parallel_for
from mx_rec.storage.batch_plan import (
    NEEDS_VALUE,
    NOT_FOUND,
    as_plan,
    get_key_offsets,
    get_keys_address,
    get_missing_key_indices,
    get_sorted_positions,
    get_value_indices,
)
from mx_rec.storage.errors import OK, OUT_OF_MEMORY, SIZE_MISMATCH
from mx_rec.storage.host import bloom_filter
from mx_rec.storage.host.hash_index import BUCKET_PREFETCH_DISTANCE
from mx_rec.storage.host.key_lookup import (
    ASSIGN,
    EVALUATE,
    INSPECT,
    LOAD,
    OVERWRITE,
    PREFETCH,
    TRAIN,
    UPDATE,
    find_entries,
    insert_entries,
)
from mx_rec.storage.host.ssd_log import get_entry_pointer
from mx_rec.storage.host.structs import (
    MAX_ACCESS_FREQUENCY,
    METADATA_OFFSET,
    METADATA_PREFETCH_DISTANCE,
    VALUES_OFFSET,
    as_table,
    check_sorted_plan,
    compute_chunk_count,
    get_entry_indices,
    get_metadata,
    get_policy,
    initialize_metadata,
    lock_table,
    prefetch_metadata,
)

_SHOWS_INPUT = 1
_CLICKS_INPUT = 2
_TIMESTAMPS_INPUT = 3
_METADATA_COST = 16  # accessing a key's metadata takes about as long as copying this many elements


@jit_inline
def _compute_admission_score(table_address: Address, metadata: Struct) -> float:
    policy = get_policy(table_address)
    click_score = policy.click_weight * metadata.click_count if policy.has_ranking_fields else 0.0
    return policy.show_weight * metadata.show_count + click_score


@jit_inline
def _get_admission_result(metadata: Struct, is_admitted: bool) -> int:
    result_if_admitted = select(metadata.value_index == NOT_FOUND, NEEDS_VALUE, metadata.value_index)
    return select(is_admitted | (metadata.is_assigned != 0), result_if_admitted, NOT_FOUND)


@jit_inline
def _sum_over_ids(tensor: Struct, default: int, key_offsets: Pointer, positions: Pointer, key_index: int) -> int:
    """Returns the sum of `tensor` over one key's ids. An empty tensor means `default` for every id."""
    if not tensor.size:
        return default * (key_offsets[key_index + 1] - key_offsets[key_index])
    total = 0
    for offset in range(key_offsets[key_index], key_offsets[key_index + 1]):
        total += as_int64_pointer(tensor.data)[positions[offset]]
    return total


@jit_function
def _advance_clock(frame: Address) -> None:
    table_address = as_call_frame(frame).context
    table = as_table(table_address)
    timestamps = get_input(frame, _TIMESTAMPS_INPUT)
    if table.last_counted_run != as_call_frame(frame).step:  # all lookups in one run of the graph are one step
        table.last_counted_run = as_call_frame(frame).step
        table.step_count += 1
    has_timestamps = get_policy(table_address).has_timestamps
    old_clock = table.clock
    has_unit_changed = table.clock_has_timestamps != has_timestamps  # for example, since a checkpoint was saved
    table.clock_has_timestamps = has_timestamps
    if not has_timestamps:
        table.clock = table.step_count
    elif has_unit_changed:
        table.clock = 0
    for position in range(timestamps.size):
        table.clock = max(table.clock, as_int64_pointer(timestamps.data)[position])
    # Rows that were assigned before the first timestamp must not expire as if they were last seen at time 0.
    if has_unit_changed or (has_timestamps and table.clock and not old_clock):
        table.is_dirty_set_complete = 0
        for entry in range(as_slab_allocator(table_address + METADATA_OFFSET).end):
            get_metadata(table_address, entry).last_seen_time = table.clock


@jit_function
def _filter_missing_keys(frame: Address, missing_count: int) -> int:
    """Counts the missing keys in the Bloom filter, and keeps only those listed that may be admitted.

    Returns:
        The number of keys that are kept. The plan's value indices hold their show counts from before this batch.
    """
    table_address = as_call_frame(frame).context
    plan = get_input(frame, 0).data
    keys = as_int64_pointer(get_keys_address(plan))
    missing = get_missing_key_indices(plan)
    key_offsets = get_key_offsets(plan)
    positions = get_sorted_positions(plan)
    policy = get_policy(table_address)
    bloom_filter.decay_if_full(table_address)
    kept_count = 0
    for position in range(missing_count):
        prefetched_key = keys[missing[min(position + BUCKET_PREFETCH_DISTANCE, missing_count - 1)]]
        prefetch(bloom_filter.get_line_address(table_address, prefetched_key))
        key_index = missing[position]
        show_count = _sum_over_ids(get_input(frame, _SHOWS_INPUT), 1, key_offsets, positions, key_index)
        click_count = _sum_over_ids(get_input(frame, _CLICKS_INPUT), 0, key_offsets, positions, key_index)
        total_show_count = bloom_filter.add_shows(table_address, keys[key_index], show_count)
        if (
            policy.show_weight * total_show_count >= policy.admission_threshold
            or total_show_count >= bloom_filter.MAX_SHOW_COUNT
            or click_count
        ):
            bloom_filter.remove_shows(table_address, keys[key_index], total_show_count)
            missing[kept_count] = key_index
            get_value_indices(plan)[key_index] = total_show_count - show_count
            kept_count += 1
    return kept_count


def record_accesses_task(frame: Address, chunk: int, chunk_count: int) -> int:
    """Adds the batch's shows and clicks to the metadata, and writes admission results to the plan's value indices."""
    table_address = as_call_frame(frame).context
    table = as_table(table_address)
    plan = get_input(frame, 0).data
    entries = get_entry_indices(table_address, plan)
    unique_count = as_plan(plan).unique_count
    clock = table.clock
    policy = get_policy(table_address)
    count_factor = 1 - policy.is_frozen
    has_ranking_fields = policy.has_ranking_fields
    threshold = policy.admission_threshold
    shows = get_input(frame, _SHOWS_INPUT)
    clicks = get_input(frame, _CLICKS_INPUT)
    key_offsets = get_key_offsets(plan)
    positions = get_sorted_positions(plan)
    results = get_value_indices(plan)
    for key_index in range(unique_count * chunk // chunk_count, unique_count * (chunk + 1) // chunk_count):
        prefetch_metadata(table_address, entries[min(key_index + METADATA_PREFETCH_DISTANCE, unique_count - 1)])
        results[key_index] = NOT_FOUND
        if entries[key_index] != NOT_FOUND:
            metadata = get_metadata(table_address, entries[key_index])
            metadata.last_seen_time = clock
            metadata.show_count += count_factor * _sum_over_ids(shows, 1, key_offsets, positions, key_index)
            if has_ranking_fields:
                metadata.click_count += count_factor * _sum_over_ids(clicks, 0, key_offsets, positions, key_index)
                metadata.last_step = table.step_count
            is_admitted = _compute_admission_score(table_address, metadata) >= threshold
            results[key_index] = _get_admission_result(metadata, is_admitted)
    return 0


@jit_function
def _record_accesses_locked(frame: Address) -> int:
    table_address = as_call_frame(frame).context
    table = as_table(table_address)
    policy = get_policy(table_address)
    plan = get_input(frame, 0).data
    header = as_plan(plan)
    keys = as_int64_pointer(get_keys_address(plan))
    entries = get_entry_indices(table_address, plan)
    missing = get_missing_key_indices(plan)
    new_key_count = find_entries(table_address, plan)
    if policy.is_frozen:
        new_key_count = 0
    elif policy.filter_address:
        new_key_count = _filter_missing_keys(frame, new_key_count)
    status = insert_entries(frame, new_key_count)
    if status:
        return status
    _advance_clock(frame)
    for position in range(new_key_count):
        prefetched_entry = entries[missing[min(position + METADATA_PREFETCH_DISTANCE, new_key_count - 1)]]
        prefetch_metadata(table_address, prefetched_entry)
        key_index = missing[position]
        show_count = get_value_indices(plan)[key_index] if policy.filter_address else 0
        initialize_metadata(table_address, entries[key_index], keys[key_index], show_count)
    if policy.is_counting:
        chunk_count = compute_chunk_count(header.unique_count, _METADATA_COST)
        parallel_for(table.thread_pool, table.record_accesses_task, frame, chunk_count)
        table.admission_version += 1
        # The lookup can reuse these admission results, unless it has scores or access frequencies to update.
        header.admission_version = -1 if policy.has_ranking_fields or table.ssd_tier else table.admission_version
        header.train_access_time = -1
    return OK


def record_accesses(frame: Address) -> int:
    """Counts a training batch's shows and clicks, and advances the table's clock.

    Inputs: the plan; the shows per id, or an empty tensor for ones; the clicks per id, or an empty tensor for zeros;
    any number of timestamps. No output.
    """
    status = check_sorted_plan(frame)
    if status:
        return status
    id_count = as_plan(get_input(frame, 0).data).id_count
    for input_index in (_SHOWS_INPUT, _CLICKS_INPUT):
        if get_input(frame, input_index).size not in (0, id_count):
            return report_status(frame, SIZE_MISMATCH, get_input(frame, input_index).size, id_count)
    status = lock_table(as_call_frame(frame).context)
    if status == OK:
        status = _record_accesses_locked(frame)
        unlock_mutex(as_call_frame(frame).context)
    return status


def check_admission_task(frame: Address, chunk: int, chunk_count: int) -> int:
    """Writes admission results for the access mode `scratch[0]` to the plan's value indices."""
    table_address = as_call_frame(frame).context
    table = as_table(table_address)
    policy = get_policy(table_address)
    plan = get_input(frame, 0).data
    mode = as_call_frame(frame).scratch[0]
    unique_count = as_plan(plan).unique_count
    entries = get_entry_indices(table_address, plan)
    results = get_value_indices(plan)
    updates_scores = mode == TRAIN and policy.has_ranking_fields != 0
    updates_access_times = table.ssd_tier != 0 and mode not in (EVALUATE, INSPECT)
    ignores_threshold = mode in (INSPECT, OVERWRITE, ASSIGN, LOAD)
    for key_index in range(unique_count * chunk // chunk_count, unique_count * (chunk + 1) // chunk_count):
        prefetch_metadata(table_address, entries[min(key_index + METADATA_PREFETCH_DISTANCE, unique_count - 1)])
        results[key_index] = NOT_FOUND
        if entries[key_index] != NOT_FOUND:
            metadata = get_metadata(table_address, entries[key_index])
            if updates_access_times:
                metadata.last_access_time = table.access_clock
                metadata.access_frequency = min(metadata.access_frequency + (mode == TRAIN), MAX_ACCESS_FREQUENCY)
            score = _compute_admission_score(table_address, metadata)
            is_admitted = (score >= policy.admission_threshold) | ignores_threshold
            results[key_index] = _get_admission_result(metadata, is_admitted)
            if updates_scores and results[key_index] != NOT_FOUND and metadata.scored_step != table.step_count:
                metadata.score = score if metadata.scored_step < 0 else (metadata.score + score) * policy.score_decay
                metadata.scored_step = table.step_count
    return 0


@jit_function
def _check_admission(frame: Address, mode: int) -> int:
    """Fills in the plan's value indices. Lists the admitted keys without a value as missing, and counts them."""
    table = as_table(as_call_frame(frame).context)
    plan = get_input(frame, 0).data
    value_indices = get_value_indices(plan)
    missing = get_missing_key_indices(plan)
    unique_count = as_plan(plan).unique_count
    as_call_frame(frame).scratch[0] = mode
    if mode != TRAIN or as_plan(plan).admission_version != table.admission_version:
        table.access_clock += mode not in (EVALUATE, INSPECT)
        chunk_count = compute_chunk_count(unique_count, _METADATA_COST)
        parallel_for(table.thread_pool, table.check_admission_task, frame, chunk_count)
    as_plan(plan).admission_version = -1
    table.admission_version += mode not in (EVALUATE, INSPECT)
    missing_count = 0
    rejected_count = 0
    for key_index in range(unique_count):
        result = value_indices[key_index]
        missing[missing_count] = key_index
        missing_count += result == NEEDS_VALUE
        rejected_count += result == NOT_FOUND
        value_indices[key_index] = select(result == NEEDS_VALUE, NOT_FOUND, result)
    if mode == TRAIN:
        table.rejected_key_count += rejected_count
    if mode <= TRAIN:
        table.missed_key_count += rejected_count
    return missing_count


@jit_function
def _allocate_values(table_address: Address, plan: Address, key_count: int) -> int:
    """Allocates uninitialized values for the first `key_count` missing keys."""
    if not reserve_allocations(table_address + VALUES_OFFSET, key_count):
        return OUT_OF_MEMORY
    entries = get_entry_indices(table_address, plan)
    value_indices = get_value_indices(plan)
    missing = get_missing_key_indices(plan)
    for position in range(key_count):
        prefetch_metadata(table_address, entries[missing[min(position + METADATA_PREFETCH_DISTANCE, key_count - 1)]])
        key_index = missing[position]
        value_index = allocate_item(table_address + VALUES_OFFSET)
        value_indices[key_index] = value_index
        get_metadata(table_address, entries[key_index]).value_index = value_index
        if as_table(table_address).ssd_tier:
            get_entry_pointer(table_address, value_indices[key_index])[0] = entries[key_index]
    return OK


@jit_function
def _mark_keys_assigned(table_address: Address, plan: Address) -> None:
    for key_index in range(as_plan(plan).unique_count):
        metadata = get_metadata(table_address, get_entry_indices(table_address, plan)[key_index])
        metadata.is_assigned = 1
        metadata.last_seen_time = as_table(table_address).clock
        if get_policy(table_address).has_ranking_fields:
            metadata.last_step = as_table(table_address).step_count


@jit_function
def insert_metadata(frame: Address, key_count: int) -> int:
    """Inserts the first `key_count` missing keys, with zero counts and no value."""
    table_address = as_call_frame(frame).context
    plan = get_input(frame, 0).data
    status = insert_entries(frame, key_count)
    if status:
        return status
    for position in range(key_count):
        key_index = get_missing_key_indices(plan)[position]
        key = as_int64_pointer(get_keys_address(plan))[key_index]
        initialize_metadata(table_address, get_entry_indices(table_address, plan)[key_index], key, 0)
    return OK


def apply_policy(frame: Address, mode: int, missing_count: int) -> int:
    """Fills in the plan's value indices after `find_entries` has returned `missing_count`.

    It lists the admitted keys that had no value as missing, and sets `scratch[0]` to their number. If `mode` creates
    values, it allocates theirs. Otherwise, unless `mode` is read-only, it sets `scratch[0]` to 0.
    """
    table_address = as_call_frame(frame).context
    table = as_table(table_address)
    plan = get_input(frame, 0).data
    inserts_keys = mode == ASSIGN or (mode == UPDATE and not get_policy(table_address).is_counting)
    status = insert_metadata(frame, missing_count) if inserts_keys else OK
    if status:
        return status
    new_value_count = _check_admission(frame, mode)
    if mode not in (EVALUATE, INSPECT):
        max_future_value_count = missing_count + new_value_count
        if not (inserts_keys or mode in (TRAIN, LOAD)):
            new_value_count = 0
        if table.ssd_tier:
            reserved_count = max_future_value_count if mode == PREFETCH else new_value_count
            status = call_address(table.load_from_ssd_function, (frame, mode, reserved_count))
        if not status and new_value_count:
            status = _allocate_values(table_address, plan, new_value_count)
    if not status and mode == ASSIGN:
        _mark_keys_assigned(table_address, plan)
    as_call_frame(frame).scratch[0] = new_value_count
    return status
