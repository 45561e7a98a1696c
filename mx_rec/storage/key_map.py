"""A standalone hash index from int64 keys to int32 indices, which operates on whole arrays."""

import weakref

import numpy as np

from mx_rec.native.call_frame import as_call_frame, get_input, get_output
from mx_rec.native.intrinsics import Address, as_int32_pointer, as_int64_pointer, prefetch
from mx_rec.native.kernel_cache import get_function_address
from mx_rec.storage.errors import OK, OUT_OF_MEMORY, run_kernel
from mx_rec.storage.host.hash_index import (
    BUCKET_PREFETCH_DISTANCE,
    HASH_INDEX,
    SEARCH_BLOCK_KEYS,
    allocate_search_block,
    find_entry_addresses,
    free_index,
    get_bucket_address,
    get_index_bytes,
    insert_keys,
    read_entry,
    remove_key,
    reserve_capacity,
)
from mx_rec.storage.kernel_set import EMPTY

_FIND = 0
_ADD = 1
_REMOVE = 2
_FREE = 3


def _apply_operation(frame: Address) -> int:
    """Kernel: (keys, [operation, current key count]) -> an index per key, which `_ADD` reads and `_FIND` writes."""
    hash_index = as_call_frame(frame).context
    keys_address = get_input(frame, 0).data
    key_count = get_input(frame, 0).size
    options = as_int64_pointer(get_input(frame, 1).data)
    operation = options[0]
    if operation == _FREE:
        free_index(hash_index)
    if operation == _ADD and not reserve_capacity(hash_index, options[1], key_count):
        return OUT_OF_MEMORY
    entry_addresses = allocate_search_block()
    for start in range(0, key_count, SEARCH_BLOCK_KEYS):
        block_size = min(key_count - start, SEARCH_BLOCK_KEYS)
        block_keys = keys_address + 8 * start
        block_indices = get_output(frame).data + 4 * start
        if operation == _FIND:
            find_entry_addresses(hash_index, block_keys, block_size, entry_addresses)
            for position in range(block_size):
                entry_address = as_int64_pointer(entry_addresses)[position]
                as_int32_pointer(block_indices)[position] = read_entry(hash_index, entry_address)
        elif operation == _ADD:
            insert_keys(hash_index, block_keys, block_indices, block_size)
        else:
            keys = as_int64_pointer(block_keys)
            for position in range(block_size):
                prefetch(get_bucket_address(hash_index, keys[min(position + BUCKET_PREFETCH_DISTANCE, block_size - 1)]))
                remove_key(hash_index, get_bucket_address(hash_index, keys[position]), keys[position])
    return OK


class _NativeIndex:
    """The memory of a `KeyMap`. It is a separate object so that the map's finalizer can refer to it."""

    def __init__(self, table_name: str) -> None:
        self._table_name = table_name
        self._kernel_address = get_function_address(_apply_operation)
        self.memory = np.zeros(1, HASH_INDEX)

    def run_operation(self, operation: int, keys: np.ndarray, indices: np.ndarray, current_key_count: int = 0) -> None:
        inputs = [np.ascontiguousarray(keys), np.array([operation, current_key_count], np.int64)]
        run_kernel(self._kernel_address, self.memory.ctypes.data, self._table_name, inputs, indices, 0)


class KeyMap:
    """A map from int64 keys to non-negative int32 indices. It is not thread-safe.

    Args:
        table_name: Names the table in error messages.
    """

    def __init__(self, table_name: str) -> None:
        self._index = _NativeIndex(table_name)
        self._key_count = 0
        self.add(EMPTY, EMPTY)  # allocates the first bucket
        weakref.finalize(self, self._index.run_operation, _FREE, EMPTY, EMPTY).atexit = False

    def __len__(self) -> int:
        return self._key_count

    @property
    def byte_count(self) -> int:
        return get_index_bytes(self._index.memory[0])

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Returns the index of each key, or `NOT_FOUND`."""
        indices = np.empty(keys.size, np.int32)
        self._index.run_operation(_FIND, keys, indices)
        return indices

    def add(self, keys: np.ndarray, indices: np.ndarray) -> None:
        """Inserts `keys`, which must be unique and absent."""
        self._index.run_operation(_ADD, keys, np.ascontiguousarray(indices, np.int32), self._key_count)
        self._key_count += keys.size

    def remove(self, keys: np.ndarray) -> None:
        """Removes `keys`, which must be unique and present."""
        self._index.run_operation(_REMOVE, keys, keys)
        self._key_count -= keys.size
