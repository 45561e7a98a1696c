"""The batch plan, which the prepare stage computes from a batch's ids, and the hash that assigns keys to owners.

A plan is one int64 array, so that it can pass through a framework's graph as a tensor. It consists of:

- the `PLAN` header;
- the owner offsets: `owner_count + 1` int64s;
- the unique keys, grouped by owner and then in order of first occurrence: capacity for `id_count` int64s;
- six sections of `id_count` int32s, the last of which has one more;
- with bags, three more int32 arrays.

A *key index* is a position in the unique keys. The `get_*` functions below return pointers to these parts in kernels.
"""

import enum
from typing import List, TypeVar

import numpy as np

from mx_rec.common.limits import MAX_AXIS_COUNT, NO_KEY
from mx_rec.native.intrinsics import (
    Address,
    Pointer,
    as_int32_pointer,
    as_int64_pointer,
    define_struct,
    get_field_offset,
    jit_inline,
    jit_portable,
    make_struct_cast,
)

Int64 = TypeVar("Int64", int, np.ndarray)  # a scalar in a kernel, or an int64 array in Python

# Special values of a value index.
NOT_FOUND = -1  # the key has no value; also an entry index that is missing
NEEDS_VALUE = -2  # the key is admitted, but has no value yet
ON_SSD = -3  # this and all lower values are SSD locations: `ON_SSD` minus the item's position in the log


class AccessMode(enum.IntEnum):
    """The purpose of an access, which decides which keys of a plan get a value."""

    EXPAND = -1  # none: the caller supplies a row per key, and the table is not accessed
    EVALUATE = 0  # admitted keys that have a value
    TRAIN = 1  # admitted keys; those without a value get one
    INSPECT = 2  # keys that have a value, admitted or not
    ASSIGN = 3  # all keys, which are admitted from now on
    UPDATE = 4  # the keys to which `TRAIN` has given, or would give, a value
    PREFETCH = 5  # none yet, but an access with `TRAIN` will follow
    OVERWRITE = 6  # keys that have a value, admitted or not, which is about to be overwritten
    LOAD = 7  # all keys, whose whole values are about to be written; with a policy, their metadata must exist


class PrepareFlag(enum.IntFlag):
    """The options of the prepare stage."""

    ROUTED = 1  # groups the keys by owner, for sending; any other plan is for this rank's rows
    UNSORTED = 2  # omits the sort of the ids by key, which only gradients and access counts need


class OutputFormat(enum.IntEnum):
    """The output of a gather."""

    FLOAT32 = 0  # a float32 row per id or bag
    FLOAT16 = 1  # a row per id in the table's 16-bit value format
    PER_KEY = 2  # a float32 row per unique key


PLAN = define_struct(
    "table_id",
    "id_count",
    "bag_count",  # -1 unless the ids are pooled
    "unique_count",
    "valid_id_count",  # the number of ids other than NO_KEY
    "is_sorted",  # whether the plan has its sorted positions, key offsets and gradient indices
    "owner_count",
    "index_version",  # the table's `index_version` when the entry indices were looked up, or -1
    "train_access_time",  # the table's `access_clock` when training filled in the value indices, or -1
    "admission_version",  # the table's `admission_version` if the value indices are admission results, or -1
    "rank",  # this and `dims` are the shape of the bags, or else of the ids
    ("dims", MAX_AXIS_COUNT - 1),
)
as_plan = make_struct_cast(PLAN)
PLAN_HEADER_WORDS = PLAN.itemsize // 8
_ID_COUNT_WORD = get_field_offset(PLAN, "id_count") // 8
_UNIQUE_COUNT_WORD = get_field_offset(PLAN, "unique_count") // 8
_OWNER_COUNT_WORD = get_field_offset(PLAN, "owner_count") // 8
_RANK_WORD = get_field_offset(PLAN, "rank") // 8

VALUE_INDICES_SECTION = 0
_INVERSE_INDICES_SECTION = 1
_SORTED_POSITIONS_SECTION = 2
METADATA_INDICES_SECTION = 3
_MISSING_KEY_INDICES_SECTION = 4
_KEY_OFFSETS_SECTION = 5


@jit_portable
def hash_key(key: Int64) -> Int64:
    """Returns a 64-bit hash in which every input bit affects every output bit (the SplitMix64 finalizer)."""
    bits = np.uint64(key)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(bits ^ (bits >> np.uint64(31)))  # type: ignore[return-value]


@jit_portable
def scale_hash(key_hash: Int64, bin_count: int) -> Int64:
    """Maps the high 32 bits of `key_hash` monotonically onto range(bin_count). The hash index uses the low bits."""
    return ((key_hash >> 32) & 0xFFFFFFFF) * bin_count >> 32


@jit_portable
def compute_key_owners(keys: Int64, owner_count: int) -> Int64:
    """Returns the owner of each key. Checkpoints depend on this mapping.

    Args:
        keys: An int64 array, or one key in a kernel.
        owner_count: The number of ranks that divide the keys among them.
    """
    return scale_hash(hash_key(keys), owner_count)


@jit_portable
def compute_plan_size(id_count: int, owner_count: int, bag_count: int) -> int:
    """Returns the size of a plan in int64 words. `bag_count` is -1 unless the ids are pooled."""
    bag_words = 0 if bag_count < 0 else id_count // 2 + bag_count + 1
    return PLAN_HEADER_WORDS + owner_count + 1 + 4 * id_count + 1 + bag_words


@jit_inline
def is_valid_plan(plan: Address, word_count: int, owner_count: int) -> bool:
    """Returns whether the `word_count` int64s at `plan` have the size of a plan for `owner_count` owners."""
    if word_count < PLAN_HEADER_WORDS or as_plan(plan).owner_count != owner_count:
        return False
    return bool(word_count == compute_plan_size(as_plan(plan).id_count, owner_count, as_plan(plan).bag_count))


@jit_inline
def get_id_count(plan: Address) -> int:
    return as_plan(plan).id_count


@jit_inline
def get_unique_count(plan: Address) -> int:
    return as_plan(plan).unique_count


@jit_inline
def get_owner_offsets(plan: Address) -> Pointer:
    """Returns the key index at which each owner's keys begin, followed by the number of keys."""
    return as_int64_pointer(plan + 8 * PLAN_HEADER_WORDS)


@jit_inline
def get_keys_address(plan: Address) -> Address:
    return plan + 8 * (PLAN_HEADER_WORDS + as_plan(plan).owner_count + 1)


@jit_inline
def get_section(plan: Address, section: int) -> Pointer:
    return as_int32_pointer(get_keys_address(plan) + (8 + 4 * section) * as_plan(plan).id_count)


@jit_inline
def get_value_indices(plan: Address) -> Pointer:
    """Returns each key's value index, as of the last time that the plan's keys were looked up."""
    return get_section(plan, VALUE_INDICES_SECTION)


@jit_inline
def get_inverse_indices(plan: Address) -> Pointer:
    """Returns each id's key index, or -1 for `NO_KEY`."""
    return get_section(plan, _INVERSE_INDICES_SECTION)


@jit_inline
def get_sorted_positions(plan: Address) -> Pointer:
    """Returns the positions of the ids, sorted by key index and then by position."""
    return get_section(plan, _SORTED_POSITIONS_SECTION)


@jit_inline
def get_key_offsets(plan: Address) -> Pointer:
    """Returns where each key's ids begin in the sorted positions, followed by where the last key's ids end."""
    return get_section(plan, _KEY_OFFSETS_SECTION)


@jit_inline
def get_missing_key_indices(plan: Address) -> Pointer:
    """Returns the scratch list of the indices of keys that lack an entry, a value, or a value in memory."""
    return get_section(plan, _MISSING_KEY_INDICES_SECTION)


@jit_inline
def _get_bag_array(plan: Address, offset: int) -> Pointer:
    return as_int32_pointer(get_keys_address(plan) + 8 * (4 * as_plan(plan).id_count + 1) + 4 * offset)


@jit_inline
def get_gradient_indices(plan: Address) -> Pointer:
    """Returns the gradient row of each of the sorted positions: the position itself, or the index of its bag."""
    return get_sorted_positions(plan) if as_plan(plan).bag_count < 0 else _get_bag_array(plan, 0)


@jit_inline
def get_bag_key_counts(plan: Address) -> Pointer:
    """Returns the number of ids other than `NO_KEY` in each bag."""
    return _get_bag_array(plan, as_plan(plan).id_count)


@jit_inline
def get_bag_offsets(plan: Address) -> Pointer:
    """Returns the position of each bag's first id, followed by the number of ids."""
    return _get_bag_array(plan, as_plan(plan).id_count + as_plan(plan).bag_count)


@jit_inline
def get_output_row_count(plan: Address) -> int:
    """Returns the number of rows in the result of a lookup: one per id, or one per bag."""
    return as_plan(plan).id_count if as_plan(plan).bag_count < 0 else as_plan(plan).bag_count


class BatchPlan:
    """A Python view of a plan.

    Args:
        buffer: The int64 array that the prepare stage wrote. It is not copied.

    Attributes:
        id_count: The number of ids in the batch.
        unique_count: The number of unique keys.
        owner_offsets: The index at which each owner's keys begin in `keys`, followed by `unique_count`.
        keys: The unique keys.
    """

    def __init__(self, buffer: np.ndarray) -> None:
        self.buffer = buffer
        self.id_count = int(buffer[_ID_COUNT_WORD])
        self.unique_count = int(buffer[_UNIQUE_COUNT_WORD])
        keys_start = PLAN_HEADER_WORDS + int(buffer[_OWNER_COUNT_WORD]) + 1
        self.owner_offsets: List[int] = buffer[PLAN_HEADER_WORDS:keys_start].tolist()
        self.keys = buffer[keys_start : keys_start + self.unique_count]
        self._sections = buffer[keys_start + self.id_count :].view(np.int32)

    @property
    def shape(self) -> List[int]:
        """The shape of the bags, or else of the ids."""
        return self.buffer[_RANK_WORD + 1 : _RANK_WORD + 1 + self.buffer[_RANK_WORD]].tolist()

    def _get_section(self, section: int, size: int) -> np.ndarray:
        start = section * self.id_count
        return self._sections[start : start + size]

    def has_row(self) -> np.ndarray:
        """Returns whether each key had a row when the plan's keys were last looked up."""
        return self._get_section(VALUE_INDICES_SECTION, self.unique_count) != NOT_FOUND

    def is_on_ssd(self) -> np.ndarray:
        """Returns whether each key's row was on the SSD when the plan's keys were last looked up."""
        return self._get_section(VALUE_INDICES_SECTION, self.unique_count) <= ON_SSD

    def count_occurrences(self) -> np.ndarray:
        """Returns the number of ids of each key."""
        return np.diff(self._get_section(_KEY_OFFSETS_SECTION, self.unique_count + 1)).astype(np.int64)

    def get_ids(self) -> np.ndarray:
        """Returns the flat ids from which the plan was made."""
        return np.append(self.keys, NO_KEY)[self._get_section(_INVERSE_INDICES_SECTION, self.id_count)]
