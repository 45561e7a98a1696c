"""The host-side index of a device cache: which key each entry holds, and which entries to replace first."""

import numpy as np

from mx_rec.common.limits import NO_KEY
from mx_rec.storage.host.structs import MAX_ACCESS_FREQUENCY
from mx_rec.storage.key_map import KeyMap

NO_ENTRY = 0  # this entry exists in device memory, so that ops can read and write it for keys that are not cached

_CANDIDATES_PER_VICTIM = 6
_MIN_CANDIDATE_COUNT = 256
_TURNOVERS_PER_DECAY = 16  # frequencies are halved each time that the cache's contents are replaced this many times


class CacheIndex:
    """Maps keys to the entries from 1 to `capacity`, and selects victims by sampled least frequent use.

    An entry is *pinned* while its last step is at least `first_pinned_step`, the oldest step that may still be running.

    Attributes:
        keys: Per entry, its key.
        last_steps: Per entry, the last step that needs it.
        is_dirty: Per entry, whether its value may be newer than the host's.
    """

    def __init__(self, table_name: str, capacity: int) -> None:
        self.capacity = capacity
        self._entries = KeyMap(table_name)
        # Pages that are never touched take no memory.
        self.keys = np.zeros(capacity + 1, np.int64)
        self.last_steps = np.zeros(capacity + 1, np.int64)
        self.is_dirty = np.zeros(capacity + 1, bool)
        self._frequencies = np.zeros(capacity + 1, np.uint8)  # the number of batches that used it since it was loaded
        self._end = 1  # the entries from here on have never been used
        self._free_list = np.empty(0, np.intp)
        self._sample_count = 0
        self._removals_since_decay = 0

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def byte_count(self) -> int:
        entry_bytes = sum(array.itemsize for array in (self.keys, self.last_steps, self._frequencies, self.is_dirty))
        return int(self._end - 1) * entry_bytes + self._entries.byte_count

    def find_entries(self, keys: np.ndarray) -> np.ndarray:
        """Returns the entry of each key, or `NO_ENTRY`."""
        return np.maximum(self._entries.find(keys), NO_ENTRY, dtype=np.intp)

    def list_dirty_entries(self) -> np.ndarray:
        return np.flatnonzero(self.is_dirty[: self._end])

    def record_accesses(self, entries: np.ndarray) -> np.ndarray:
        """Counts one batch that uses `entries`. Returns which of them an earlier batch has used."""
        frequencies = self._frequencies[entries]
        self._frequencies[entries] = frequencies + (frequencies < MAX_ACCESS_FREQUENCY)
        self._frequencies[NO_ENTRY] = 0
        return frequencies > 0

    def select_victims(self, new_key_count: int, first_pinned_step: int) -> np.ndarray:
        """Returns the entries to remove so that `new_key_count` keys fit, or all unpinned ones if that is too few."""
        victim_count = new_key_count - self.find_free_entries(new_key_count, first_pinned_step).size
        if victim_count <= 0:
            return self._free_list[:0]
        self._sample_count += 1
        stride = max(self._end // max(_CANDIDATES_PER_VICTIM * victim_count, _MIN_CANDIDATE_COUNT), 1)
        candidates = self._sample_unpinned_entries(stride, first_pinned_step)
        if candidates.size < 2 * victim_count and stride > 1:
            candidates = self._sample_unpinned_entries(1, first_pinned_step)
        if candidates.size <= victim_count:
            return candidates
        priorities = (self._frequencies[candidates].astype(np.int64) << 48) + self.last_steps[candidates]
        return candidates[priorities.argpartition(victim_count)[:victim_count]]

    def _sample_unpinned_entries(self, stride: int, first_pinned_step: int) -> np.ndarray:
        sample = slice(1 + self._sample_count % stride, self._end, stride)
        is_candidate = (self.last_steps[sample] < first_pinned_step) & (self.keys[sample] != NO_KEY)
        return sample.start + stride * np.flatnonzero(is_candidate)

    def remove_entries(self, entries: np.ndarray) -> None:
        self._entries.remove(self.keys[entries])
        self.keys[entries] = NO_KEY
        self.is_dirty[entries] = False
        self._free_list = np.concatenate([self._free_list, entries])
        self._removals_since_decay += entries.size
        if self._removals_since_decay > _TURNOVERS_PER_DECAY * self.capacity:
            # Without decay, keys that were frequent only in the past would never be replaced.
            self._frequencies[: self._end] -= self._frequencies[: self._end] // 2
            self._removals_since_decay = 0

    def find_free_entries(self, max_count: int, first_pinned_step: int) -> np.ndarray:
        """Returns up to `max_count` entries that hold no key, and that no running step may still read."""
        reused = self._free_list[self.last_steps[self._free_list] < first_pinned_step][:max_count]
        unused = np.arange(self._end, min(self._end + max_count - reused.size, self.capacity + 1))
        return np.concatenate([reused, unused])

    def add_entries(self, keys: np.ndarray, entries: np.ndarray, last_step: int) -> None:
        self._entries.add(keys, entries)
        self.keys[entries] = keys
        self.last_steps[entries] = last_step
        self._frequencies[entries] = 0
        self._free_list = self._free_list[self.keys[self._free_list] == NO_KEY]
        self._end = max(self._end, entries.max(initial=0) + 1)
