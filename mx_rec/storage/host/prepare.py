"""The prepare stage, which deduplicates a batch's ids, groups the keys by owner, and looks up their entries.

It does not change the table's contents, so it can run ahead of the step, and an unused plan has no effect.
"""

import numpy as np

from mx_rec.common.limits import MAX_AXIS_COUNT, MAX_IDS, NO_KEY
from mx_rec.native.call_frame import allocate_output, as_call_frame, get_input, get_output, report_status
from mx_rec.native.intrinsics import (
    CACHE_LINE_BYTES,
    Address,
    Pointer,
    Struct,
    aligned_alloc,
    as_int32_pointer,
    as_int64_pointer,
    find_highest_bit,
    free,
    jit_function,
    jit_inline,
    lock_shared,
    prefetch,
    select,
    unlock_rwlock,
)
from mx_rec.storage.batch_plan import (
    PrepareFlag,
    as_plan,
    compute_key_owners,
    compute_plan_size,
    get_bag_key_counts,
    get_bag_offsets,
    get_gradient_indices,
    get_inverse_indices,
    get_key_offsets,
    get_keys_address,
    get_owner_offsets,
    get_sorted_positions,
    get_value_indices,
)
from mx_rec.storage.errors import CLOSED, INVALID_ROW_SPLITS, OK, OUT_OF_MEMORY, TOO_MANY_AXES, TOO_MANY_IDS
from mx_rec.storage.host.hash_index import BUCKET_PREFETCH_DISTANCE
from mx_rec.storage.host.key_lookup import find_entries
from mx_rec.storage.host.structs import INDEX_LOCK_OFFSET, as_table, check_plan, count_lookup

# Deduplication uses a temporary hash table with linear probing, whose buckets hold key indices. An id's bucket index is
# stored in its int32 inverse index until its key index is known, so it has at most 32 bits. That is enough for MAX_IDS.
_MAX_HASH_BITS = 32

_ROUTED = int(PrepareFlag.ROUTED)
_UNSORTED = int(PrepareFlag.UNSORTED)

_IDS_INPUT = 0
_FLAGS_INPUT = 1
_ROW_SPLITS_INPUT = 2
_BAG_SHAPE_INPUT = 3


@jit_inline
def _compute_bucket_index(key: int, hash_bits: int) -> np.int64:
    """Hashes `key` more cheaply than `hash_key`, but still separates keys that differ only in high or low bits."""
    bits = np.uint64(key) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return np.int64(bits >> np.uint64(64 - hash_bits))


@jit_function
def _assign_key_indices(plan: Address, ids: Pointer, buckets_address: Address, hash_bits: int, start: int) -> int:
    """Gives key indices to the ids from position `start` on, until the ids end or the hash table is half full.

    Returns:
        The position of the first id that has no key index yet.
    """
    header = as_plan(plan)
    keys = as_int64_pointer(get_keys_address(plan))
    inverse = get_inverse_indices(plan)
    buckets = as_int32_pointer(buckets_address)
    mask = (1 << hash_bits) - 1
    for bucket in range(mask + 1):
        buckets[bucket] = -1
    unique_count = header.unique_count
    id_count = header.id_count
    for key_index in range(unique_count):
        bucket = _compute_bucket_index(keys[key_index], hash_bits)
        while buckets[bucket] >= 0:
            bucket = (bucket + 1) & mask
        buckets[bucket] = key_index
    for position in range(start, id_count):  # a separate loop, because hashing would delay the probes
        inverse[position] = _compute_bucket_index(ids[position], hash_bits)
    position = start
    while position < id_count and unique_count <= mask // 2:
        prefetch(buckets_address + 4 * (inverse[min(position + BUCKET_PREFETCH_DISTANCE, id_count - 1)] & mask))
        key = ids[position]
        key_index = -1
        if key != NO_KEY:
            # The key is stored speculatively at the next key index, which an empty bucket then selects. This leaves
            # one branch, on collision, and avoids the unpredictable one on whether the key is new.
            keys[unique_count] = key
            bucket = inverse[position] & mask
            key_index = select(buckets[bucket] < 0, unique_count, buckets[bucket])
            while keys[key_index] != key:
                bucket = (bucket + 1) & mask
                key_index = select(buckets[bucket] < 0, unique_count, buckets[bucket])
            buckets[bucket] = key_index
            unique_count += key_index == unique_count
        inverse[position] = key_index
        position += 1
    header.unique_count = unique_count
    return position


@jit_function
def _deduplicate_ids(plan: Address, ids: Pointer, unique_count_hint: int) -> bool:
    """Writes the unique keys and the inverse indices. Returns False if an allocation failed."""
    header = as_plan(plan)
    hash_bits = min(find_highest_bit(4 * min(unique_count_hint, header.id_count) + 16) + 1, _MAX_HASH_BITS)
    position = 0
    while position < header.id_count:
        buckets_address = aligned_alloc(CACHE_LINE_BYTES, 4 << hash_bits)
        if not buckets_address:
            return False
        position = _assign_key_indices(plan, ids, buckets_address, hash_bits, position)
        free(buckets_address)
        hash_bits = min(hash_bits + 2, _MAX_HASH_BITS)
    return True


@jit_function
def _group_keys_by_owner(plan: Address, ids: Pointer) -> None:
    """Reorders the unique keys with a counting sort by owner, and updates the inverse indices."""
    header = as_plan(plan)
    keys = as_int64_pointer(get_keys_address(plan))
    inverse = get_inverse_indices(plan)
    owner_offsets = get_owner_offsets(plan)
    new_indices = get_value_indices(plan)  # this section is not in use yet; it first holds the owners
    for key_index in range(header.unique_count):
        new_indices[key_index] = compute_key_owners(keys[key_index], header.owner_count)
        owner_offsets[new_indices[key_index] + 1] += 1
    offset = 0
    for owner in range(header.owner_count):
        key_count = owner_offsets[owner + 1]
        owner_offsets[owner + 1] = offset
        offset += key_count
    for key_index in range(header.unique_count):
        owner = new_indices[key_index]
        new_indices[key_index] = owner_offsets[owner + 1]
        owner_offsets[owner + 1] += 1
    for position in range(header.id_count):
        if inverse[position] >= 0:
            inverse[position] = new_indices[inverse[position]]
            keys[inverse[position]] = ids[position]


@jit_inline
def _scatter_bag_positions(plan: Address) -> None:
    inverse = get_inverse_indices(plan)
    sorted_positions = get_sorted_positions(plan)
    key_offsets = get_key_offsets(plan)
    gradient_indices = get_gradient_indices(plan)
    for bag in range(as_plan(plan).bag_count):
        for position in range(get_bag_offsets(plan)[bag], get_bag_offsets(plan)[bag + 1]):
            key_index = inverse[position]
            if key_index >= 0:
                offset = key_offsets[key_index + 1]
                sorted_positions[offset] = position
                gradient_indices[offset] = bag
                key_offsets[key_index + 1] = offset + 1


@jit_function
def _sort_positions(plan: Address) -> None:
    """Sorts the ids' positions by key with a counting sort. This fixes the order in which gradients are summed."""
    id_count = as_plan(plan).id_count
    unique_count = as_plan(plan).unique_count
    inverse = get_inverse_indices(plan)
    sorted_positions = get_sorted_positions(plan)
    key_offsets = get_key_offsets(plan)
    for key_index in range(unique_count + 1):
        key_offsets[key_index] = 0
    for position in range(id_count):
        key_offsets[inverse[position] + 1] += 1
    key_offsets[0] = 0  # it has counted NO_KEY
    offset = 0
    for key_index in range(unique_count):
        occurrence_count = key_offsets[key_index + 1]
        key_offsets[key_index + 1] = offset
        offset += occurrence_count
    if as_plan(plan).bag_count >= 0:
        _scatter_bag_positions(plan)
        return
    for position in range(id_count):
        key_index = inverse[position]
        if key_index >= 0:
            sorted_positions[key_offsets[key_index + 1]] = position
            key_offsets[key_index + 1] += 1


@jit_inline
def _count_valid_positions(plan: Address, start: int, stop: int) -> int:
    inverse = get_inverse_indices(plan)
    count = 0
    for position in range(start, stop):
        count += inverse[position] >= 0
    return count


@jit_function
def _count_valid_ids(plan: Address) -> None:
    """Counts the ids other than `NO_KEY`, in all and in each bag."""
    header = as_plan(plan)
    header.valid_id_count = _count_valid_positions(plan, 0, header.id_count)
    bag_offsets = get_bag_offsets(plan)
    for bag in range(header.bag_count):
        start = bag_offsets[bag]
        stop = bag_offsets[bag + 1]
        has_padding = header.valid_id_count < header.id_count
        get_bag_key_counts(plan)[bag] = _count_valid_positions(plan, start, stop) if has_padding else stop - start


@jit_function
def _copy_bag_layout(plan: Address, row_splits_tensor: Struct, shape_tensor: Struct) -> bool:
    """Copies the row splits and the shape of the bags into `plan`, and returns whether they are valid."""
    header = as_plan(plan)
    row_splits = as_int64_pointer(row_splits_tensor.data)
    bag_offsets = get_bag_offsets(plan)
    is_valid = row_splits[0] == 0 and row_splits[header.bag_count] == header.id_count
    header.rank = shape_tensor.size
    shape_product = 1
    for axis in range(shape_tensor.size):
        header.dims[axis] = as_int64_pointer(shape_tensor.data)[axis]
        shape_product *= max(header.dims[axis], 0)
    for bag in range(header.bag_count + 1):
        bag_offsets[bag] = row_splits[bag]
        is_valid &= row_splits[bag] >= row_splits[max(bag - 1, 0)]
    return is_valid and shape_product == header.bag_count


def prepare_batch(frame: Address) -> int:
    """Computes the plan of a batch.

    Inputs: the ids; [`PrepareFlag`s]; for pooled ids, also the row splits and the shape of the bags. Output: the plan.
    """
    table_address = as_call_frame(frame).context
    table = as_table(table_address)
    ids = get_input(frame, _IDS_INPUT)
    is_pooled = as_call_frame(frame).input_count > _ROW_SPLITS_INPUT
    flags = as_int64_pointer(get_input(frame, _FLAGS_INPUT).data)[0]
    owner_count = table.owner_count if flags & _ROUTED else 1
    if is_pooled:
        bag_count = get_input(frame, _ROW_SPLITS_INPUT).size - 1
        rank = get_input(frame, _BAG_SHAPE_INPUT).size
    else:
        bag_count = -1
        rank = ids.rank
    if max(ids.size, bag_count) > MAX_IDS:
        return report_status(frame, TOO_MANY_IDS, max(ids.size, bag_count), MAX_IDS)
    if rank >= MAX_AXIS_COUNT:
        return report_status(frame, TOO_MANY_AXES, rank, MAX_AXIS_COUNT - 1)

    output = get_output(frame)
    output.rank = 1
    output.dims[0] = compute_plan_size(ids.size, owner_count, bag_count)
    plan = allocate_output(frame, output.dims[0])
    if not plan:
        return OUT_OF_MEMORY
    header = as_plan(plan)
    header.table_id = table.table_id
    header.id_count = ids.size
    header.bag_count = bag_count
    header.unique_count = 0
    header.owner_count = owner_count
    if not is_pooled:
        header.rank = rank
        for axis in range(rank):
            header.dims[axis] = ids.dims[axis]
    elif bag_count < 0 or not _copy_bag_layout(
        plan, get_input(frame, _ROW_SPLITS_INPUT), get_input(frame, _BAG_SHAPE_INPUT)
    ):
        return report_status(frame, INVALID_ROW_SPLITS, bag_count, ids.size)

    if not _deduplicate_ids(plan, as_int64_pointer(ids.data), table.unique_count_hint):
        return OUT_OF_MEMORY
    table.unique_count_hint = header.unique_count
    for owner in range(owner_count + 1):
        get_owner_offsets(plan)[owner] = 0
    if owner_count > 1:
        _group_keys_by_owner(plan, as_int64_pointer(ids.data))
    get_owner_offsets(plan)[owner_count] = header.unique_count
    header.is_sorted = not flags & _UNSORTED
    if header.is_sorted:
        _sort_positions(plan)
    _count_valid_ids(plan)

    header.index_version = -1
    header.train_access_time = -1
    header.admission_version = -1
    lock_shared(table_address + INDEX_LOCK_OFFSET)
    status = CLOSED if table.is_closed else OK
    if status == OK and owner_count == 1:
        find_entries(table_address, plan)
    unlock_rwlock(table_address + INDEX_LOCK_OFFSET)
    return status


def get_unique_keys(frame: Address) -> int:
    """Copies a plan's unique keys.

    Inputs: the plan. Output: the keys.
    """
    status = check_plan(frame)
    if status:
        return status
    plan = get_input(frame, 0).data
    output = get_output(frame)
    output.rank = 1
    output.dims[0] = as_plan(plan).unique_count
    if not allocate_output(frame, output.dims[0]):
        return OUT_OF_MEMORY
    source = as_int64_pointer(get_keys_address(plan))
    target = as_int64_pointer(output.data)
    for key_index in range(output.size):
        target[key_index] = source[key_index]
    return OK


def get_key_indices(frame: Address) -> int:
    """Copies a plan's inverse indices.

    Inputs: the plan; optionally any tensor, whose presence makes the call count as a lookup. Output: each id's key
    index, or -1, as int32s in the shape of the ids.
    """
    status = check_plan(frame)
    if status:
        return status
    plan = get_input(frame, 0).data
    output = get_output(frame)
    if as_call_frame(frame).input_count > 1:
        count_lookup(frame)
    output.rank = as_plan(plan).rank
    for axis in range(output.rank):
        output.dims[axis] = as_plan(plan).dims[axis]
    if not allocate_output(frame, as_plan(plan).id_count):
        return OUT_OF_MEMORY
    source = get_inverse_indices(plan)
    target = as_int32_pointer(output.data)
    for position in range(output.size):
        target[position] = source[position]
    return OK
