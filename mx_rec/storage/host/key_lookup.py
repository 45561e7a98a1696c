"""Looks up a plan's keys in a table, and inserts the missing ones that the access mode requires."""

from mx_rec.common.limits import MAX_KEYS
from mx_rec.native.allocator import allocate_item, as_slab_allocator, reserve_allocations
from mx_rec.native.call_frame import as_call_frame, get_input, report_status
from mx_rec.native.intrinsics import (
    Address,
    as_int32_pointer,
    as_int64_pointer,
    call_address,
    jit_function,
    lock_exclusive,
    select,
    unlock_mutex,
    unlock_rwlock,
)
from mx_rec.native.thread_pool import parallel_for
from mx_rec.storage.batch_plan import (
    NOT_FOUND,
    AccessMode,
    as_plan,
    get_keys_address,
    get_missing_key_indices,
    get_value_indices,
)
from mx_rec.storage.errors import OK, OUT_OF_MEMORY, OVER_BUDGET, TOO_MANY_KEYS
from mx_rec.storage.host.hash_index import (
    SEARCH_BLOCK_KEYS,
    allocate_search_block,
    find_entry_addresses,
    insert_keys,
    read_entry,
    reserve_capacity,
)
from mx_rec.storage.host.structs import (
    INDEX_LOCK_OFFSET,
    INDEX_OFFSET,
    MAX_ACCESS_COUNT,
    VALUES_OFFSET,
    as_table,
    check_plan,
    compute_chunk_count,
    get_entry_allocator,
    get_entry_indices,
    lock_table,
)

# The access modes as plain integers, for kernels.
EXPAND = int(AccessMode.EXPAND)
EVALUATE = int(AccessMode.EVALUATE)
TRAIN = int(AccessMode.TRAIN)
INSPECT = int(AccessMode.INSPECT)
ASSIGN = int(AccessMode.ASSIGN)
UPDATE = int(AccessMode.UPDATE)
PREFETCH = int(AccessMode.PREFETCH)
OVERWRITE = int(AccessMode.OVERWRITE)
LOAD = int(AccessMode.LOAD)


@jit_function
def find_entries(table_address: Address, plan: Address) -> int:
    """Searches the index for the keys that have no entry in `plan`.

    Returns:
        The number of keys that are not in the index. They are listed in the plan's missing key indices.
    """
    header = as_plan(plan)
    index = table_address + INDEX_OFFSET
    keys = as_int64_pointer(get_keys_address(plan))
    entries = get_entry_indices(table_address, plan)
    missing = get_missing_key_indices(plan)
    unique_count = header.unique_count
    if header.index_version != as_table(table_address).index_version:
        header.index_version = as_table(table_address).index_version
        header.train_access_time = -1
        header.admission_version = -1
        for key_index in range(unique_count):
            entries[key_index] = NOT_FOUND
    search_count = 0
    for key_index in range(unique_count):
        missing[search_count] = key_index
        search_count += entries[key_index] == NOT_FOUND
    if not as_slab_allocator(get_entry_allocator(table_address)).end:
        return search_count
    missing_count = 0
    block_keys = allocate_search_block()
    entry_addresses = allocate_search_block()
    for start in range(0, search_count, SEARCH_BLOCK_KEYS):
        block_size = min(search_count - start, SEARCH_BLOCK_KEYS)
        for position in range(block_size):
            as_int64_pointer(block_keys)[position] = keys[missing[start + position]]
        find_entry_addresses(index, block_keys, block_size, entry_addresses)
        for position in range(block_size):
            key_index = missing[start + position]
            entry = read_entry(index, as_int64_pointer(entry_addresses)[position])
            entries[key_index] = entry
            missing[missing_count] = key_index
            missing_count += entry == NOT_FOUND
    return missing_count


@jit_function
def insert_entries(frame: Address, key_count: int) -> int:
    """Inserts the first `key_count` missing keys, with uninitialized entries. On failure the table is unchanged."""
    table_address = as_call_frame(frame).context
    plan = get_input(frame, 0).data
    allocator = get_entry_allocator(table_address)
    index = table_address + INDEX_OFFSET
    stored_count = as_slab_allocator(allocator).size
    if stored_count + key_count > MAX_KEYS:
        return report_status(frame, TOO_MANY_KEYS, stored_count + key_count, MAX_KEYS)
    if not key_count:
        return OK
    lock_exclusive(table_address + INDEX_LOCK_OFFSET)
    has_capacity = reserve_allocations(allocator, key_count) and reserve_capacity(index, stored_count, key_count)
    if has_capacity:
        keys = as_int64_pointer(get_keys_address(plan))
        entries = get_entry_indices(table_address, plan)
        missing = get_missing_key_indices(plan)
        block_keys = allocate_search_block()
        block_entries = allocate_search_block()
        for start in range(0, key_count, SEARCH_BLOCK_KEYS):
            block_size = min(key_count - start, SEARCH_BLOCK_KEYS)
            for position in range(block_size):
                key_index = missing[start + position]
                entries[key_index] = allocate_item(allocator)
                as_int64_pointer(block_keys)[position] = keys[key_index]
                as_int32_pointer(block_entries)[position] = entries[key_index]
            insert_keys(index, block_keys, block_entries, block_size)
    unlock_rwlock(table_address + INDEX_LOCK_OFFSET)
    return OK if has_capacity else OUT_OF_MEMORY


@jit_function
def find_or_insert_keys(frame: Address, mode: int) -> int:
    """Fills in the value indices of the frame's plan, and creates the values that the access `mode` requires.

    The caller holds the table's mutex. On failure no value has been created.
    """
    table_address = as_call_frame(frame).context
    plan = get_input(frame, 0).data
    table = as_table(table_address)
    header = as_plan(plan)
    table.write_count += mode in (TRAIN, ASSIGN, UPDATE)
    table.update_count += mode == UPDATE
    is_current = header.index_version == table.index_version and header.train_access_time > table.last_offloaded_time
    if mode == UPDATE and is_current:  # no value has moved since the training lookup
        return OK
    if table.is_dirty_set_complete and mode in (TRAIN, ASSIGN, UPDATE):
        access_count = MAX_ACCESS_COUNT if mode == ASSIGN else int(mode == TRAIN)
        keys_address = get_keys_address(plan)
        call_address(table.mark_dirty_function, (table_address, keys_address, header.unique_count, access_count))
    missing_count = find_entries(table_address, plan)
    status = OK
    if table.policy:
        status = call_address(table.apply_policy_function, (frame, mode, missing_count))
        missing_count = as_call_frame(frame).scratch[0]
    elif mode in (TRAIN, ASSIGN, UPDATE, LOAD):
        status = insert_entries(frame, missing_count)
    if mode <= TRAIN:
        table.requested_key_count += header.unique_count
        table.missed_key_count += missing_count
    if status or mode not in (TRAIN, ASSIGN, UPDATE, LOAD):
        return status
    header.train_access_time = table.access_clock
    table.admitted_key_count += missing_count
    as_call_frame(frame).scratch[0] = missing_count
    if mode != LOAD:
        # Initializing an element costs several times as much as copying one, mostly in page faults.
        chunk_count = compute_chunk_count(missing_count, 4 * table.dim)
        parallel_for(table.thread_pool, table.initialize_task, frame, chunk_count)
    row_count = as_slab_allocator(table_address + VALUES_OFFSET).size + table.ssd_row_count
    row_budget = table.row_budget
    if row_count <= row_budget:
        return OK
    table.row_budget = MAX_KEYS  # warn only once
    return report_status(frame, OVER_BUDGET, row_count, row_budget)


@jit_function
def exclude_padding_keys(table_address: Address, plan: Address) -> None:
    """Sets the value indices of the table's padding keys in `plan` to `NOT_FOUND`."""
    padding_key_count = as_table(table_address).padding_key_count
    if not padding_key_count:
        return
    keys = as_int64_pointer(get_keys_address(plan))
    padding_keys = as_int64_pointer(as_table(table_address).padding_keys)
    for key_index in range(as_plan(plan).unique_count):
        low = 0
        size = padding_key_count
        while size > 1:  # a binary search without branches
            low += select(padding_keys[low + size // 2] <= keys[key_index], size // 2, 0)
            size -= size // 2
        if padding_keys[low] == keys[key_index]:
            get_value_indices(plan)[key_index] = NOT_FOUND


def prefetch_values(frame: Address) -> int:
    """Loads a plan's values from the SSD ahead of its training lookup, which reports any failure.

    Inputs: the plan. No output.
    """
    table_address = as_call_frame(frame).context
    if check_plan(frame) == OK and lock_table(table_address) == OK:
        if not as_table(table_address).is_tier_movement_paused:
            find_or_insert_keys(frame, PREFETCH)
        unlock_mutex(table_address)
    return OK
