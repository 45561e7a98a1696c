"""A write-back cache of a host table's most frequently used values, in device memory.

Every key keeps its value in the host table, where it is stale while the key's cache entry is dirty. The cache can
therefore be flushed at any time.
"""

import abc
from typing import List, Optional

import numpy as np

from mx_rec.common.log import logger
from mx_rec.storage.blocks import split_range
from mx_rec.storage.device.cache_index import NO_ENTRY, CacheIndex
from mx_rec.storage.host.table import HostTable

_MAX_TRANSFER_BYTES = 64 << 20
_MAX_DEVICE_ROWS = 2**31 - 1  # each vector of a value is one row of device memory
# For a cache without a fixed capacity.
_INITIAL_BYTES = 4 << 20
_GROWTH_FACTOR = 4


class DeviceMemory(abc.ABC):
    """A float32 matrix on a device, which a front end provides for one table in one session.

    With `vector_count` vectors per value, entry `e` occupies the rows from `e * vector_count` on.
    """

    @abc.abstractmethod
    def allocate(self, row_count: int) -> None:
        """Replaces the matrix with an uninitialized one, which always includes the rows of `NO_ENTRY`.

        Args:
            row_count: The minimum number of rows.

        Raises:
            MemoryError: The device has too little free memory.
        """

    @abc.abstractmethod
    def read_rows(self, row_indices: np.ndarray) -> np.ndarray:
        """Returns a copy of some rows.

        Args:
            row_indices: Their int32 indices.
        """

    @abc.abstractmethod
    def write_rows(self, row_indices: np.ndarray, values: np.ndarray) -> None:
        """Overwrites some rows.

        Args:
            row_indices: Their int32 indices.
            values: Their new elements, in row-major order and in any shape.
        """

    @abc.abstractmethod
    def get_byte_limit(self) -> int:
        """Returns the size up to which a cache without a fixed capacity may grow."""


class DeviceCache:
    """Moves values between a host table and a `DeviceMemory`. It is not thread-safe.

    Args:
        host: The table.
        fixed_capacity: The number of entries, or None to grow with the table.

    Attributes:
        memory: The memory that holds the entries, or None while the cache is detached and empty.
        index: The entries' keys.
        load_count: The number of values that have been loaded.
        last_replaced_step: The latest last step of any entry that has been replaced.
    """

    def __init__(self, host: HostTable, fixed_capacity: Optional[int]) -> None:
        self._host = host
        self._fixed_capacity = fixed_capacity
        self.memory: Optional[DeviceMemory] = None
        self.index = CacheIndex(host.name, 0)
        self.load_count = 0
        self.last_replaced_step = -1

    @property
    def entry_bytes(self) -> int:
        return 4 * self._host.vector_count * self._host.dim

    def compute_capacity(self, memory: DeviceMemory, key_count: int) -> int:
        """Returns the number of entries to allocate in `memory` for a table of `key_count` keys."""
        max_capacity = _MAX_DEVICE_ROWS // self._host.vector_count - 1
        if self._fixed_capacity is not None:
            return min(self._fixed_capacity, max_capacity)
        entry_bytes = self.entry_bytes
        capacity = max(_INITIAL_BYTES // entry_bytes, self.index.capacity, 1)
        while capacity < key_count:
            capacity *= _GROWTH_FACTOR
        return max(min(capacity, max_capacity, memory.get_byte_limit() // entry_bytes), self.index.capacity)

    def attach_memory(self, memory: DeviceMemory, requested_capacity: int) -> None:
        """Allocates the entries of a detached cache in `memory`. It halves the capacity until the allocation fits."""
        for halving_count in range(requested_capacity.bit_length() + 1):
            capacity = requested_capacity >> halving_count
            try:
                memory.allocate((capacity + 1) * self._host.vector_count)
            except MemoryError:
                continue
            self.index = CacheIndex(self._host.name, capacity)
            self.memory = memory
            if halving_count:
                self._fixed_capacity = capacity
                message = "table %r has device memory for %d rows instead of %d; the other rows stay on the host"
                logger.warning(message, self._host.name, capacity, requested_capacity)
            return
        raise MemoryError(f"the device has no free memory for table {self._host.name!r}")

    def flush_and_detach(self) -> None:
        """Writes all dirty entries back to the host table, and frees the device memory."""
        self.write_back(self.index.list_dirty_entries(), first_pinned_step=None)
        self.detach_memory()

    def detach_memory(self) -> None:
        """Frees the device memory, and discards all entries."""
        memory = self.memory
        self.memory = None
        if memory is not None:
            self.index = CacheIndex(self._host.name, 0)
            memory.allocate(0)

    def get_first_rows(self, entries: np.ndarray) -> np.ndarray:
        """Returns the row of device memory at which each entry starts."""
        return (entries * self._host.vector_count).astype(np.int32)

    def _get_row_indices(self, entries: np.ndarray) -> np.ndarray:
        first_rows = self.get_first_rows(entries)
        return np.stack([first_rows + offset for offset in range(self._host.vector_count)], 1).reshape(-1)

    def _split_transfer(self, entry_count: int) -> List[slice]:
        return split_range(entry_count, _MAX_TRANSFER_BYTES // self.entry_bytes)

    def write_back(self, entries: np.ndarray, first_pinned_step: Optional[int]) -> None:
        """Copies the dirty ones of `entries` to the host. A pinned entry stays dirty, since a step may update it."""
        index = self.index
        dirty_entries = entries[index.is_dirty[entries]]
        for chunk in self._split_transfer(dirty_entries.size):
            assert self.memory is not None
            chunk_entries = dirty_entries[chunk]
            values = self.memory.read_rows(self._get_row_indices(chunk_entries))
            self._host.write_values(index.keys[chunk_entries], values)
            is_pinned = False if first_pinned_step is None else index.last_steps[chunk_entries] >= first_pinned_step
            index.is_dirty[chunk_entries] = is_pinned

    def _upload_values(self, keys: np.ndarray, entries: np.ndarray) -> None:
        for chunk in self._split_transfer(keys.size):
            assert self.memory is not None
            values = self._host.read_values(keys[chunk], self._host.vector_count)
            self.memory.write_rows(self._get_row_indices(entries[chunk]), values)

    def reload_keys(self, keys: np.ndarray) -> None:
        """Uploads the cached ones of `keys` again, after their values were changed in the host table."""
        entries = self.index.find_entries(keys)
        is_cached = entries != NO_ENTRY
        self._upload_values(keys[is_cached], entries[is_cached])

    def discard_keys(self, keys: np.ndarray) -> None:
        """Removes the entries of `keys` without writing them back."""
        entries = self.index.find_entries(keys)
        self.index.remove_entries(entries[entries != NO_ENTRY])

    def load_keys(
        self, keys: np.ndarray, should_load: np.ndarray, last_step: int, first_pinned_step: int
    ) -> np.ndarray:
        """Loads as many of the requested keys as fit, and returns the entry of each key, or `NO_ENTRY`.

        Args:
            keys: Unique keys.
            should_load: The mask of the keys to load if they are not cached.
            last_step: The step until whose end the entries of all `keys` are pinned.
            first_pinned_step: Entries that this step or a later one needs are not replaced.
        """
        index = self.index
        entries = index.find_entries(keys)
        index.last_steps[entries] = np.maximum(index.last_steps[entries], last_step)
        missing_indices = np.flatnonzero((entries == NO_ENTRY) & should_load)
        if missing_indices.size:
            victims = index.select_victims(missing_indices.size, first_pinned_step)
            self.write_back(victims, first_pinned_step)
            self.last_replaced_step = index.last_steps[victims].max(initial=self.last_replaced_step)
            index.remove_entries(victims)
            free_entries = index.find_free_entries(missing_indices.size, first_pinned_step)
            loaded_indices = missing_indices[: free_entries.size]
            self._upload_values(keys[loaded_indices], free_entries)
            index.add_entries(keys[loaded_indices], free_entries, last_step)
            entries[loaded_indices] = free_entries
            self.load_count += free_entries.size
        return entries
