"""Tells a step where its values are in device memory, and loads the next batch's while the model runs.

A key that gets no cache entry is *spilled*: its value is an input of the step, and its new value an output.
"""

import collections
import concurrent.futures
import contextlib
import threading
from typing import Deque, Dict, Iterator, List, NamedTuple, Optional

import numpy as np

from mx_rec.common.process import check_not_forked
from mx_rec.storage.base import TableStats
from mx_rec.storage.batch_plan import AccessMode, BatchPlan
from mx_rec.storage.device.cache import DeviceCache, DeviceMemory
from mx_rec.storage.device.cache_index import NO_ENTRY
from mx_rec.storage.errors import KernelError
from mx_rec.storage.host.table import HostTable

_EXTRA_QUEUED_BATCHES = 3  # that are being prepared or consumed, in addition to those that the pipeline holds


class RunContext(NamedTuple):
    """Identifies the session and the run that access the cache."""

    memory: DeviceMemory  # of the session
    run_id: int  # an upper bound, if several runs are in progress


class ValueLocations(NamedTuple):
    """Where a step finds the value of each unique key of a batch."""

    first_rows: np.ndarray  # int32, per key: the row of device memory at which its entry starts
    spilled_indices: np.ndarray  # int32: the indices of the spilled keys
    spilled_values: np.ndarray  # float32, [spilled key, column]


class _Pin(NamedTuple):
    """Keeps the entries that a run uses from being replaced."""

    run_id: int
    first_step: int  # the minimum last access step of those entries


class _PrefetchedBatch(NamedTuple):
    """A future batch all of whose keys have been loaded."""

    keys: np.ndarray
    entries: np.ndarray
    first_rows: np.ndarray
    step: int


class _PendingLookup(NamedTuple):
    """A training lookup whose bookkeeping was deferred, so that it does not delay the model."""

    plan: BatchPlan
    entries: np.ndarray
    needs_insert: bool  # whether its keys have yet to be inserted into the host table


def _create_executor() -> concurrent.futures.ThreadPoolExecutor:
    """Returns an executor whose thread starts with the first task, and ends when the executor is garbage collected."""
    return concurrent.futures.ThreadPoolExecutor(1, "mx_rec-device")


def _mask_entries(entries: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Returns `entries` with `NO_ENTRY`, which is 0, wherever `mask` is false."""
    return entries * mask


class CacheScheduler:
    """Decides when values move between a host table and its device cache, and pins those that running steps use.

    It is thread-safe. A method may block while a session runs, so it must not be called on a thread that the session
    needs.

    Args:
        host: The table.
        capacity: The number of cache entries, or None to grow with the table.

    Attributes:
        executor: A thread for callers that must not block.
    """

    def __init__(self, host: HostTable, capacity: Optional[int]) -> None:
        self._host = host
        self._cache = DeviceCache(host, capacity)
        self.executor = _create_executor()
        self._lock = threading.RLock()
        self._step = 1
        self._pins: List[_Pin] = []
        self._queued_plans: Dict[str, Deque[BatchPlan]] = {}  # by lookup name
        self._prefetched_batches: Dict[str, _PrefetchedBatch] = {}  # by lookup name
        self._active_batch: Optional[_PrefetchedBatch] = None  # that the latest lookup consumed, until its run ends
        self._lookups_to_prefetch: Dict[str, None] = {}  # an ordered set of those that have consumed a batch
        self._pending_lookups: List[_PendingLookup] = []
        self._requested_id_count = 0
        self._hit_id_count = 0

    @property
    def is_in_use(self) -> bool:
        """Whether a running step may read or update entries."""
        return bool(self._pins)

    @property
    def _first_pinned_step(self) -> Optional[int]:
        return min((pin.first_step for pin in self._pins), default=None)

    def enqueue_batch(self, lookup_name: str, plan: BatchPlan, depth: int) -> None:
        """Queues a future training batch for prefetching. It never blocks.

        Args:
            lookup_name: Identifies the lookup that will consume the batch.
            plan: The batch.
            depth: The number of batches that the pipeline holds.
        """
        self._queued_plans.setdefault(lookup_name, collections.deque(maxlen=depth + _EXTRA_QUEUED_BATCHES)).append(plan)

    def _dequeue_batch(self, lookup_name: str, plan: BatchPlan) -> None:
        """Removes the batch from the lookup's queue, together with any skipped batches before it."""
        queue = self._queued_plans.get(lookup_name, collections.deque())
        for position, queued_plan in enumerate(queue.copy()):  # a copy, because `enqueue_batch` takes no lock
            if np.array_equal(queued_plan.keys, plan.keys):
                for _ in range(position + 1):
                    queue.popleft()
                break
        self._prefetched_batches.pop(lookup_name, None)
        self._lookups_to_prefetch[lookup_name] = None

    def _compute_capacity(self, run: RunContext, plan: BatchPlan) -> int:
        return self._cache.compute_capacity(run.memory, self._host.row_count + 2 * plan.unique_count)

    def _should_grow(self, run: RunContext, plan: BatchPlan) -> bool:
        return not self._pins and self._compute_capacity(run, plan) > self._cache.index.capacity

    def _begin_access(self, run: RunContext, plan: BatchPlan, is_train: bool) -> bool:
        """Adds a pin for `run`, and returns whether the cache is in its session.

        If no step is using the cache, training first moves it to that session, or grows it.
        """
        if is_train and not self._pins and (self._cache.memory is not run.memory or self._should_grow(run, plan)):
            capacity = self._compute_capacity(run, plan)
            self._flush_and_detach()
            self._cache.attach_memory(run.memory, capacity)
        self._pins.append(_Pin(run.run_id, self._step))
        return self._cache.memory is run.memory

    def _load_keys(self, plan: BatchPlan, should_load: np.ndarray, last_step: int) -> np.ndarray:
        return self._cache.load_keys(plan.keys, should_load, last_step, self._first_pinned_step or self._step)

    def _write_back_keys(self, keys: np.ndarray) -> None:
        self._cache.write_back(self._cache.index.find_entries(keys), self._first_pinned_step)

    def _build_locations(
        self, plan: BatchPlan, entries: np.ndarray, is_spilled: np.ndarray, vector_count: int
    ) -> ValueLocations:
        spilled_indices = np.flatnonzero(is_spilled)
        spilled_keys = plan.keys[spilled_indices]
        self._write_back_keys(spilled_keys)  # they may be cached in another session
        spilled_values = self._host.read_values(spilled_keys, vector_count)
        return ValueLocations(self._cache.get_first_rows(entries), spilled_indices.astype(np.int32), spilled_values)

    def locate_prefetched_rows(
        self, run: RunContext, lookup_name: str, plan: BatchPlan, may_wait: bool
    ) -> Optional[ValueLocations]:
        """Locates the rows of a training lookup without running a session, if its batch is the prefetched one.

        Args:
            run: The caller.
            lookup_name: Identifies the lookup.
            plan: The batch.
            may_wait: Whether to block while another thread uses the scheduler.

        Returns:
            The locations, or None if the caller must use `locate_rows`.
        """
        if not self._lock.acquire(may_wait):
            return None
        try:
            batch = self._prefetched_batches.get(lookup_name)
            if batch is None or batch.step <= self._cache.last_replaced_step or self._cache.memory is not run.memory:
                return None
            if not np.array_equal(batch.keys, plan.keys) or self._should_grow(run, plan):
                return None
            self._dequeue_batch(lookup_name, plan)
            self._pins.append(_Pin(run.run_id, min(batch.step, self._step)))
            self._pending_lookups.append(_PendingLookup(plan, batch.entries, needs_insert=True))
            self._active_batch = batch
            return ValueLocations(batch.first_rows, batch.first_rows[:0], np.empty((0, self._host.dim), np.float32))
        finally:
            self._lock.release()

    def locate_rows(
        self, run: RunContext, lookup_name: str, plan: BatchPlan, mode: AccessMode, default_row: np.ndarray
    ) -> ValueLocations:
        """Locates the rows of any lookup.

        Args:
            run: The caller.
            lookup_name: Identifies the lookup.
            plan: The batch.
            mode: `TRAIN` inserts and loads keys, and `EVALUATE` does neither.
            default_row: The spilled value of a key without a row.
        """
        with self._lock:
            locations = self.locate_prefetched_rows(run, lookup_name, plan, may_wait=True)
            if locations is not None:
                return locations
            is_train = mode == AccessMode.TRAIN
            is_in_session = self._begin_access(run, plan, is_train)
            if is_train:
                self._dequeue_batch(lookup_name, plan)
            self._apply_pending_lookups()
            has_row = self._host.find_or_insert_keys(plan, mode)
            if is_in_session:
                entries = _mask_entries(self._load_keys(plan, has_row & is_train, self._step), has_row)
                if is_train:
                    self._pending_lookups.append(_PendingLookup(plan, entries, needs_insert=False))
            else:
                entries = np.full(plan.unique_count, NO_ENTRY)
            locations = self._build_locations(plan, entries, entries == NO_ENTRY, vector_count=1)
            spilled_keys = plan.keys[locations.spilled_indices]
            is_outside_vocabulary = (spilled_keys < 0) | (spilled_keys >= self._host.layout.vocabulary_size)
            locations.spilled_values[~has_row[locations.spilled_indices] & is_outside_vocabulary] = default_row
            return locations

    def locate_values(self, run: RunContext, plan: BatchPlan) -> ValueLocations:
        """Begins an update on the device. The caller passes the new spilled values to `write_spilled_values`.

        A key that must not be updated is located at `NO_ENTRY`, and is not spilled.

        Args:
            run: The caller.
            plan: The batch.
        """
        with self._lock:
            self._apply_pending_lookups()
            is_in_session = self._begin_access(run, plan, is_train=True)
            has_row = self._host.find_or_insert_keys(plan, AccessMode.UPDATE)
            if not is_in_session:
                entries = np.full(plan.unique_count, NO_ENTRY)
            elif self._active_batch is not None and np.array_equal(self._active_batch.keys, plan.keys):
                entries = _mask_entries(self._active_batch.entries, has_row)
            else:
                entries = _mask_entries(self._load_keys(plan, has_row, self._step), has_row)
            self._cache.index.is_dirty[entries] = entries != NO_ENTRY
            return self._build_locations(plan, entries, (entries == NO_ENTRY) & has_row, self._host.vector_count)

    def write_spilled_values(self, keys: np.ndarray, values: np.ndarray) -> None:
        """Completes an update by storing the new `values` of the spilled `keys`."""
        with self._lock:
            self._host.write_values(keys, values)
            self._cache.reload_keys(keys)

    def _apply_pending_lookups(self) -> None:
        """Inserts the keys of `_pending_lookups` into the host table, and updates the frequencies and hit counters."""
        while self._pending_lookups:
            plan, entries, needs_insert = self._pending_lookups[0]
            if needs_insert:
                self._host.find_or_insert_keys(plan, AccessMode.TRAIN)
            del self._pending_lookups[0]
            is_hit = self._cache.index.record_accesses(entries)
            self._requested_id_count += plan.id_count
            self._hit_id_count += int(plan.count_occurrences()[is_hit].sum())

    def prefetch_next_batches(self) -> None:
        """Loads the next batch of each lookup that has consumed one.

        It ignores a `KernelError`, because the step that consumes the batch will raise it again.
        """
        with self._lock, contextlib.suppress(KernelError):
            self._apply_pending_lookups()
            lookup_names = self._lookups_to_prefetch
            self._lookups_to_prefetch = {}
            if not self._pins or self._cache.memory is None:
                return
            for lookup_name in lookup_names:
                if self._queued_plans.get(lookup_name):
                    self._prefetch_batch(lookup_name, self._queued_plans[lookup_name][0])

    def _prefetch_batch(self, lookup_name: str, plan: BatchPlan) -> None:
        next_step = self._step + 1
        if self._host.key_metadata is not None:  # only the step can tell which of the keys without a row are admitted
            self._load_keys(plan, self._host.find_or_insert_keys(plan, AccessMode.INSPECT), next_step)
            return
        # A new key's entry gets its initial value, but the key is not inserted into the host table until its step.
        entries = self._load_keys(plan, np.ones(plan.unique_count, bool), next_step)
        if entries.all():
            first_rows = self._cache.get_first_rows(entries)
            self._prefetched_batches[lookup_name] = _PrefetchedBatch(plan.keys, entries, first_rows, next_step)

    def end_run(self, oldest_running_id: int) -> None:
        """Advances the step, and releases the pins of the runs whose ids are below `oldest_running_id`."""
        with self._lock:
            try:
                self._apply_pending_lookups()
                self.prefetch_next_batches()
            finally:
                self._pins = [pin for pin in self._pins if pin.run_id >= oldest_running_id]
                self._step += 1
                self._active_batch = None

    @contextlib.contextmanager
    def synchronize_keys(self, keys: np.ndarray, is_write: bool = False) -> Iterator[None]:
        """Returns a context in which the host table has the current values of `keys`.

        Args:
            keys: Unique keys.
            is_write: Whether the body changes those values, so that their entries must be reloaded afterwards.
        """
        check_not_forked()  # the thread that holds the lock may not exist in a forked child
        with self._lock:
            self._apply_pending_lookups()
            self._write_back_keys(keys)
            try:
                yield
            finally:
                if is_write:
                    self._cache.reload_keys(keys)

    @contextlib.contextmanager
    def synchronize_all_keys(self) -> Iterator[None]:
        """Returns a context in which the host table has the current values of all keys."""
        with self._lock:
            self._apply_pending_lookups()
            self._cache.write_back(self._cache.index.list_dirty_entries(), self._first_pinned_step)
            yield

    @contextlib.contextmanager
    def lock_cache(self) -> Iterator[DeviceCache]:
        """Returns a context that gives exclusive access to the cache."""
        with self._lock:
            yield self._cache

    @contextlib.contextmanager
    def flush_cache(self) -> Iterator[None]:
        """Returns a context in which the cache is empty. Raises RuntimeError if a step is using it."""
        with self._lock:
            if self._pins:
                raise RuntimeError(
                    f"table {self._host.name!r} cannot be restored or given an optimizer while a step is using it"
                )
            self._flush_and_detach()
            yield

    def _flush_and_detach(self) -> None:
        self._apply_pending_lookups()
        self._prefetched_batches.clear()
        self._cache.flush_and_detach()

    def release_memory(self, memory: DeviceMemory) -> None:
        """Flushes the cache if it is in `memory`, whose session is about to close."""
        if memory is self._cache.memory:
            with self._lock:
                if memory is self._cache.memory:
                    self._flush_and_detach()

    def get_stats(self) -> TableStats:
        """Returns the entries of `TableStorage.get_stats` that describe the cache."""
        index = self._cache.index
        return {
            "rows_on_device": len(index),
            "device_loads": self._cache.load_count,
            "device_hit_rate": self._hit_id_count / self._requested_id_count if self._requested_id_count else None,
            "device_bytes": self._cache.entry_bytes * index.capacity,
            "directory_bytes": int(index.byte_count),
        }

    def close(self) -> None:
        """Discards the cache without writing it back."""
        with self._lock:
            self._pending_lookups = []
            self._queued_plans = {}
            self._prefetched_batches = {}
            self._active_batch = None
            # Replacing the executor ends its idle thread. A later task still runs, and reports the closed table.
            self.executor = _create_executor()
            self._cache.detach_memory()
