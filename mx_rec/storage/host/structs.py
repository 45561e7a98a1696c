"""The structs that a host table's kernels share, and their accessors.

A key's *value* is its row followed by its optimizer state. The hash index maps a key to its *entry*. Without a policy,
the entry is the index of the key's value. With one, it is the index of the key's metadata, which may refer to a value.

In kernels, `table_address` is the address of a `TABLE` struct and `plan` is the address of a batch plan. Every kernel
takes the table as the context of its call frame, and a plan, if it needs one, as its first input.
"""

import numpy as np

from mx_rec.native.allocator import SLAB_ALLOCATOR, as_segmented_array, get_item_address
from mx_rec.native.call_frame import as_call_frame, get_input, get_output
from mx_rec.native.intrinsics import (
    PTHREAD_OBJECT_WORDS,
    Address,
    Pointer,
    Struct,
    define_struct,
    get_field_offset,
    jit_function,
    jit_inline,
    lock_mutex,
    make_struct_cast,
    prefetch,
    unlock_mutex,
)
from mx_rec.native.simd import LANE_COUNT
from mx_rec.numerics.update_rules import UPDATE_RULES
from mx_rec.storage.batch_plan import (
    METADATA_INDICES_SECTION,
    NOT_FOUND,
    PLAN_HEADER_WORDS,
    VALUE_INDICES_SECTION,
    as_plan,
    compute_plan_size,
    get_section,
)
from mx_rec.storage.errors import CLOSED, INVALID_PLAN, OK
from mx_rec.storage.host.hash_index import HASH_INDEX

_FLOAT64 = np.dtype(np.float64)

# The name of each counter in a table's statistics, and its field.
COUNTER_FIELDS = {
    "asked": "requested_key_count",
    "missed": "missed_key_count",
    "admitted": "admitted_key_count",
    "refused": "rejected_key_count",
    "evicted": "evicted_key_count",
    "unsound_updates": "skipped_update_count",
}

TABLE = define_struct(
    # Guards all fields and values. It comes first, so that the address of the table is also that of its mutex.
    ("mutex", PTHREAD_OBJECT_WORDS),
    # A read-write lock. Changing the index requires it and the mutex, so prepare stages can search during a step.
    ("index_lock", PTHREAD_OBJECT_WORDS),
    "is_closed",
    "dim",  # the number of columns on this rank
    "full_dim",  # the number of columns over all ranks
    "first_column",  # the index of this rank's first column among those
    "row_bytes",
    "has_rowwise_state",
    "vocabulary_size",  # a key in range(vocabulary_size) that has no row reads its initial row
    "update_count",
    "rounding_parameters",  # the address of the float32 `relative_step` and `min_binade` of a 16-bit row format
    "index_version",  # changes whenever the entries in existing plans may have become invalid
    "row_budget",  # the row count above which a call returns OVER_BUDGET
    "owner_count",
    "unique_count_hint",  # the number of unique keys in a recent batch
    "zero_row",  # an address
    "initial_value",  # the address of the value that is copied to a new key
    "distribution",
    "table_id",  # identifies the table's plans
    "seed",
    "distribution_parameters",  # the address of the float32s from `Initializer.get_parameters`
    "padding_keys",  # the address of the sorted keys that training does not update
    "padding_key_count",
    "policy",  # the address of a POLICY, or 0
    "ssd_tier",  # the address of an SSD_TIER, or 0
    "ssd_row_count",
    "access_clock",  # advances with each admission check that may move values between the tiers
    "last_offloaded_time",  # the latest `last_access_time` of any value that was moved to the SSD
    "write_count",  # the number of calls that may have changed what a checkpoint contains
    "is_tier_movement_paused",  # while it is set, no value moves ahead of its step
    "dirty_key_index",  # the address of the HASH_INDEX of the keys that have changed since a checkpoint, or 0
    "dirty_key_count",
    "is_dirty_set_complete",
    # Functions that are called by address, so that only the tables that need them compile them.
    "mark_dirty_function",
    "apply_policy_function",
    "load_from_ssd_function",
    "read_through_function",
    "pack_function",  # this and the next six are 0 where values are plain float32s
    "unpack_function",
    "downcast_row_function",
    "upcast_row_function",
    "round_row_function",
    "downcast_output_function",
    "upcast_gradient_function",
    "clock",  # the time for expiry: the latest timestamp, or else `step_count`
    "clock_has_timestamps",
    "step_count",
    "last_counted_run",
    "admission_version",  # changes with anything that could change the result of an admission check
    "bloom_key_count",  # an estimate of the number of keys in the Bloom filter
    *COUNTER_FIELDS.values(),
    "lookup_id_count",  # this and the next count the lookups of this rank's graphs
    "lookup_key_count",
    "thread_pool",
    # The addresses of tasks for `parallel_for`.
    "initialize_task",
    "gather_task",
    "gather_unique_task",
    "pooling_task",
    "sum_task",
    "scaled_sum_task",
    "record_accesses_task",
    "check_admission_task",
    ("update_tasks", len(UPDATE_RULES)),
    ("index", HASH_INDEX),
    ("values", SLAB_ALLOCATOR),
    ("metadata", SLAB_ALLOCATOR),
)
as_table = make_struct_cast(TABLE)
INDEX_LOCK_OFFSET = get_field_offset(TABLE, "index_lock")
INDEX_OFFSET = get_field_offset(TABLE, "index")
VALUES_OFFSET = get_field_offset(TABLE, "values")
METADATA_OFFSET = get_field_offset(TABLE, "metadata")

POLICY = define_struct(
    ("show_weight", _FLOAT64),
    ("click_weight", _FLOAT64),
    ("admission_threshold", _FLOAT64),
    ("score_decay", _FLOAT64),
    "is_counting",  # otherwise the metadata only locates the values
    "has_timestamps",
    "has_ranking_fields",  # whether KEY_METADATA includes `click_count` and the fields after it
    "is_frozen",  # while it is set, counts do not change and no key is added
    "filter_address",  # the address of the Bloom filter's lines on this rank, or 0
    "filter_line_count",
    "total_filter_line_count",  # over all owners
    "filter_stride",  # the distance between the first lines of consecutive owners
)
_as_policy = make_struct_cast(POLICY)

# What a table with a policy stores for each key that it has counted, whether or not the key has a row.
KEY_METADATA = np.dtype(
    [
        ("key", np.int64),  # NO_KEY while the item is free
        ("value_index", np.int32),  # an index in memory, NOT_FOUND, or an SSD location
        ("is_assigned", np.uint8),  # whether the row was assigned, which admits the key permanently
        ("access_frequency", np.uint8),  # a decaying count of the training batches that contained the key
        ("last_access_time", np.uint16),  # the low bits of `access_clock` when the value was last needed in memory
        ("show_count", np.int64),
        ("last_seen_time", np.int64),  # on the table's `clock`
        # The ranking fields.
        ("click_count", np.int64),
        ("score", np.float64),
        ("scored_step", np.int64),
        ("last_step", np.int64),
    ]
)
_as_key_metadata = make_struct_cast(KEY_METADATA)
BASIC_METADATA_BYTES = get_field_offset(KEY_METADATA, "click_count")
# A checkpoint stores `is_assigned` and the fields from `show_count` on, without or with the ranking fields.
BASIC_METADATA_WORDS = 3
FULL_METADATA_WORDS = 7

MAX_ACCESS_FREQUENCY = 255
MAX_ACCESS_COUNT = 2**31 - 1  # in the dirty key set, this marks a key that every delta must include
METADATA_PREFETCH_DISTANCE = 32


@jit_inline
def get_policy(table_address: Address) -> Struct:
    return _as_policy(as_table(table_address).policy)


@jit_inline
def get_entry_allocator(table_address: Address) -> Address:
    return table_address + (METADATA_OFFSET if as_table(table_address).policy else VALUES_OFFSET)


@jit_inline
def get_entry_indices(table_address: Address, plan: Address) -> Pointer:
    """Returns the section of `plan` that has each key's entry."""
    return get_section(plan, METADATA_INDICES_SECTION if as_table(table_address).policy else VALUE_INDICES_SECTION)


@jit_inline
def get_value_address(table_address: Address, value_index: int) -> Address:
    return get_item_address(table_address + VALUES_OFFSET, value_index)


@jit_inline
def get_value_bytes(table_address: Address) -> int:
    """Returns the size of a stored value."""
    return as_segmented_array(table_address + VALUES_OFFSET).item_bytes


@jit_inline
def get_metadata_address(table_address: Address, entry: int) -> Address:
    return get_item_address(table_address + METADATA_OFFSET, entry)


@jit_inline
def get_metadata(table_address: Address, entry: int) -> Struct:
    return _as_key_metadata(get_metadata_address(table_address, entry))


@jit_inline
def prefetch_metadata(table_address: Address, entry: int) -> None:
    prefetch(get_metadata_address(table_address, max(entry, 0)))


@jit_inline
def initialize_metadata(table_address: Address, entry: int, key: int, show_count: int) -> None:
    metadata = get_metadata(table_address, entry)
    metadata.key = key
    metadata.value_index = NOT_FOUND
    metadata.is_assigned = 0
    metadata.access_frequency = 0
    metadata.last_access_time = 0
    metadata.show_count = show_count
    metadata.last_seen_time = as_table(table_address).clock
    if get_policy(table_address).has_ranking_fields:
        metadata.click_count = 0
        metadata.score = 0.0
        metadata.scored_step = -1
        metadata.last_step = as_table(table_address).step_count


@jit_function
def lock_table(table_address: Address) -> int:
    """Locks the table's mutex and returns `OK`, or returns `CLOSED` with the mutex unlocked."""
    lock_mutex(table_address)
    if as_table(table_address).is_closed:
        unlock_mutex(table_address)
        return CLOSED
    return OK


@jit_function
def check_plan(frame: Address) -> int:
    """Returns `OK` if the first input is a plan of the frame's table, and otherwise `INVALID_PLAN`."""
    tensor = get_input(frame, 0)
    if tensor.size < PLAN_HEADER_WORDS:
        return INVALID_PLAN
    header = as_plan(tensor.data)
    expected_size = compute_plan_size(header.id_count, header.owner_count, header.bag_count)
    is_valid = header.table_id == as_table(as_call_frame(frame).context).table_id and tensor.size == expected_size
    return OK if is_valid else INVALID_PLAN


@jit_inline
def check_sorted_plan(frame: Address) -> int:
    """Works like `check_plan`, and also requires the plan's sorted positions."""
    is_valid = check_plan(frame) == OK and as_plan(get_input(frame, 0).data).is_sorted
    return OK if is_valid else INVALID_PLAN


@jit_inline
def set_output_shape(frame: Address, plan: Address, last_dim: int) -> None:
    """Sets the shape of the output to the plan's shape followed by `last_dim`."""
    header = as_plan(plan)
    output = get_output(frame)
    for axis in range(header.rank):
        output.dims[axis] = header.dims[axis]
    output.dims[header.rank] = last_dim
    output.rank = header.rank + 1


@jit_inline
def count_lookup(frame: Address) -> None:
    """Adds the plan's ids and keys to the table's lookup counters. They are only statistics, so it takes no mutex."""
    table = as_table(as_call_frame(frame).context)
    plan = get_input(frame, 0).data
    table.lookup_id_count += as_plan(plan).valid_id_count
    table.lookup_key_count += as_plan(plan).unique_count


@jit_inline
def compute_chunk_count(row_count: int, row_width: int) -> int:
    """Returns a chunk count for `parallel_for`: each chunk justifies waking a thread, and the load still balances."""
    element_count = row_count * max(row_width, LANE_COUNT)  # a short row costs as much as a whole vector
    return element_count >> 16 if element_count >= 1 << 18 else 1
