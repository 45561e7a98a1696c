"""The set of keys that were changed or removed since a checkpoint, from which a delta checkpoint is written."""

from typing import Iterator, Optional

import numpy as np

from mx_rec.native.allocator import as_slab_allocator
from mx_rec.native.intrinsics import Address, as_int32_pointer, as_int64_pointer, select
from mx_rec.native.kernel_cache import get_function_address
from mx_rec.storage.base import DirtyKeyStatus
from mx_rec.storage.host.context import TableContext
from mx_rec.storage.host.hash_index import (
    HASH_INDEX,
    SEARCH_BLOCK_KEYS,
    allocate_search_block,
    find_entry_addresses,
    insert_keys,
    reserve_capacity,
)
from mx_rec.storage.host.structs import MAX_ACCESS_COUNT, as_table, get_entry_allocator

_EXTRA_KEY_LIMIT = 1 << 20  # the set may hold this many keys beyond twice the table's key count


def mark_keys_dirty(table: Address, keys_address: Address, key_count: int, access_count: int) -> int:
    """Adds keys to the set, and `access_count` to the count of each. Kernels call it with the table's mutex held.

    It marks the set as incomplete once a delta would list far more keys than a full checkpoint, which also bounds the
    set's memory.
    """
    struct = as_table(table)
    keys = as_int64_pointer(keys_address)
    index = struct.dirty_key_index
    table_key_count = as_slab_allocator(get_entry_allocator(table)).size
    max_dirty_key_count = min(2 * table_key_count + _EXTRA_KEY_LIMIT, MAX_ACCESS_COUNT - key_count)
    if struct.dirty_key_count > max_dirty_key_count or not reserve_capacity(index, struct.dirty_key_count, key_count):
        struct.is_dirty_set_complete = 0
        return 0
    count_addresses = allocate_search_block()
    new_keys = allocate_search_block()
    new_counts = allocate_search_block()
    for start in range(0, key_count, SEARCH_BLOCK_KEYS):
        block_size = min(key_count - start, SEARCH_BLOCK_KEYS)
        find_entry_addresses(index, keys_address + 8 * start, block_size, count_addresses)
        new_key_count = 0
        for position in range(block_size):
            # Without a branch, the count goes either to the key's entry or to the list of keys to insert.
            count_address = as_int64_pointer(count_addresses)[position]
            as_int64_pointer(new_keys)[new_key_count] = keys[start + position]
            as_int32_pointer(new_counts)[new_key_count] = 0
            count = as_int32_pointer(select(count_address != 0, count_address, new_counts + 4 * new_key_count))
            count[0] = min(count[0] + access_count, MAX_ACCESS_COUNT)
            new_key_count += count_address == 0
        insert_keys(index, new_keys, new_counts, new_key_count)
        struct.dirty_key_count += new_key_count
    return 0


class DirtyKeySet:
    """A second hash index, which maps each dirty key to the number of training lookups that have used it."""

    def __init__(self, context: TableContext) -> None:
        self._context = context
        self._index = np.zeros(1, HASH_INDEX)
        self._base: object = None
        context.struct["mark_dirty_function"] = get_function_address(mark_keys_dirty)
        context.struct["dirty_key_index"] = self._index.ctypes.data

    def get_status(self) -> DirtyKeyStatus:
        return DirtyKeyStatus(self._base, bool(self._context.struct["is_dirty_set_complete"]))

    def restart(self, base: object, write_count: Optional[int]) -> None:
        """Implements `TableStorage.restart_dirty_tracking`."""
        struct = self._context.struct
        self._base = base
        with self._context.lock_table():
            self._index["bucket_count"] = 0
            self._index["overflow_count"] = 0
            self._index["free_list_head"] = 0
            struct["dirty_key_count"] = 0
            struct["is_dirty_set_complete"] = write_count == int(struct["write_count"])
            struct["index_version"] += 1  # so that an update marks its keys even if their lookup preceded this call

    def iterate_keys(self, min_access_count: int) -> Iterator[np.ndarray]:
        for keys, access_counts in self._context.iterate_index(self._index.ctypes.data):
            yield keys[access_counts >= min_access_count]
