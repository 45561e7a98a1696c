"""`DeviceCachedTable`, the storage that puts a cache in device memory in front of a `HostTable`."""

import contextlib
from typing import Iterable, Iterator, List, Optional, Tuple

import numpy as np

from mx_rec.common.process import is_forked_child
from mx_rec.common.validation import INT64_MAX
from mx_rec.config import EvictionOrder, PolicyConfig
from mx_rec.numerics.update_rules import OptimizerState, UpdateRule
from mx_rec.storage.base import DirtyKeyStatus, TableCounters, TableStats, TableStorage
from mx_rec.storage.batch_plan import AccessMode, BatchPlan
from mx_rec.storage.blocks import Block, BlockKind, PreparedBlock
from mx_rec.storage.device.scheduler import CacheScheduler
from mx_rec.storage.host.table import HostTable, find_last_occurrences
from mx_rec.storage.host.values import compute_rounding_seeds
from mx_rec.storage.kernel_set import EMPTY
from mx_rec.storage.key_metadata import AdmissionFilter, KeyMetadata


class DeviceCachedTable(TableStorage):
    """A host table whose most frequently used values are cached on a device.

    A training step does not call `gather_rows` and `apply_gradients`. The front end asks `scheduler` where the values
    are, and computes on the device. The methods of `TableStorage` compute on the host, and keep the cache coherent.

    Args:
        host: Stores the index, the metadata and a value for every key. It must not be used directly afterwards.
        capacity: The number of values to cache, or None to grow with the table.
    """

    def __init__(self, host: HostTable, capacity: Optional[int]) -> None:
        super().__init__(host.name, host.layout, host.kernels, has_ssd_tier=host.has_ssd_tier, has_device_cache=True)
        self.host = host
        self.scheduler = CacheScheduler(host, capacity)

    # For updates that are computed on the device.

    def compute_rounding_seeds(self, keys: np.ndarray) -> np.ndarray:
        """Returns the int64 seed of each key's rounding noise, in the update that `locate_values` has just begun."""
        counters = self.get_counters()
        return compute_rounding_seeds(keys, counters.seed, counters.update_count)

    def record_skipped_update(self) -> None:
        """Counts an update that skipped values because their gradients were not finite, and may log a warning."""
        self.host.record_skipped_update()

    # The methods that involve the cache.

    def prefetch_batch(self, lookup_name: str, depth: int, ids: np.ndarray) -> BatchPlan:
        plan = self.host.prefetch_batch(lookup_name, depth, ids)
        self.scheduler.enqueue_batch(lookup_name, plan, depth)
        return plan

    def gather_rows(
        self, plan: BatchPlan, mode: AccessMode, output: Optional[np.ndarray] = None, default_row: np.ndarray = EMPTY
    ) -> np.ndarray:
        with self.scheduler.synchronize_keys(plan.keys):
            return self.host.gather_rows(plan, mode, output, default_row)

    def apply_gradients(
        self, plan: BatchPlan, gradients: np.ndarray, rule: UpdateRule, hyperparameters: np.ndarray
    ) -> None:
        self.host.compile_update_rule(rule)  # not at registration, because steps update on the device
        with self.scheduler.synchronize_keys(plan.keys, is_write=True):
            self.host.apply_gradients(plan, gradients, rule, hyperparameters)

    def gather_for_update(self, plan: BatchPlan, vector_count: int) -> Tuple[np.ndarray, np.ndarray]:
        with self.scheduler.synchronize_keys(plan.keys):
            return self.host.gather_for_update(plan, vector_count)

    def scatter_updated_values(self, plan: BatchPlan, keys: np.ndarray, values: np.ndarray) -> None:
        with self.scheduler.synchronize_keys(keys, is_write=True):
            self.host.scatter_updated_values(plan, keys, values)

    def assign_rows(self, keys: np.ndarray, rows: np.ndarray) -> None:
        unique_keys, row_indices = find_last_occurrences(keys)
        with self.scheduler.synchronize_keys(unique_keys, is_write=True):
            self.host.assign_unique_rows(unique_keys, rows, row_indices)

    def set_optimizer_state(self, state: OptimizerState) -> None:
        with self.scheduler.flush_cache():
            self.host.set_optimizer_state(state)

    def evict_keys(self, order: EvictionOrder, max_priority: int, max_key: int = INT64_MAX) -> None:
        with self.scheduler.lock_cache() as cache:
            cache.discard_keys(self.host.evict_and_list_keys(order, max_priority, max_key))

    @contextlib.contextmanager
    def pause_tier_movement(self) -> Iterator[None]:
        with self.scheduler.synchronize_all_keys(), self.host.pause_tier_movement():
            yield

    @property
    def write_count(self) -> Optional[int]:
        return None if self.scheduler.is_in_use else self.host.write_count

    def restart_dirty_tracking(self, base: object, write_count: Optional[int]) -> None:
        self.host.restart_dirty_tracking(base, None if self.scheduler.is_in_use else write_count)

    def clear(self, expected_key_count: int = 0) -> None:
        with self.scheduler.flush_cache():
            self.host.clear(expected_key_count)

    def get_stats(self) -> TableStats:
        return {**self.host.get_stats(), **self.scheduler.get_stats()}

    def reset(self) -> None:
        with self.scheduler.flush_cache():
            self.host.reset()

    def close(self) -> None:
        if not is_forked_child():
            self.scheduler.close()
            self.host.close()

    # The methods that do not. Those that export rely on `pause_tier_movement`, and those that import on `clear`.

    def prepare_batch(self, ids: np.ndarray, is_routed: bool = False) -> BatchPlan:
        return self.host.prepare_batch(ids, is_routed)

    def record_accesses(
        self, plan: BatchPlan, show_counts: np.ndarray, click_counts: np.ndarray, timestamps: np.ndarray, run_id: int
    ) -> None:
        self.host.record_accesses(plan, show_counts, click_counts, timestamps, run_id)

    def expand_rows(self, plan: BatchPlan, rows: np.ndarray) -> np.ndarray:
        return self.host.expand_rows(plan, rows)

    def list_keys(self) -> np.ndarray:
        return self.host.list_keys()

    @property
    def optimizer_state(self) -> OptimizerState:
        return self.host.optimizer_state

    @property
    def key_metadata(self) -> Optional[KeyMetadata]:
        return self.host.key_metadata

    @property
    def bloom_filter(self) -> Optional[AdmissionFilter]:
        return self.host.bloom_filter

    def enable_policy(self, policy: PolicyConfig) -> None:
        self.host.enable_policy(policy)

    @property
    def metadata_word_count(self) -> int:
        return self.host.metadata_word_count

    def export_blocks(self) -> Iterator[Tuple[BlockKind, Block]]:
        return self.host.export_blocks()

    def export_dirty_blocks(self, min_access_count: int) -> Iterator[Tuple[BlockKind, Block]]:
        return self.host.export_dirty_blocks(min_access_count)

    def iterate_admitted_keys(self) -> Iterator[np.ndarray]:
        return self.host.iterate_admitted_keys()

    def read_values(self, keys: np.ndarray, vector_count: int) -> np.ndarray:
        return self.host.read_values(keys, vector_count)

    def get_dirty_key_status(self) -> Optional[DirtyKeyStatus]:
        return self.host.get_dirty_key_status()

    def prepare_import(self, block: Block, step_count: int) -> List[PreparedBlock]:
        return self.host.prepare_import(block, step_count)

    def import_blocks(self, prepared_blocks: Iterable[PreparedBlock]) -> None:
        self.host.import_blocks(prepared_blocks)

    def get_counters(self) -> TableCounters:
        return self.host.get_counters()

    def set_counters(self, counters: TableCounters) -> None:
        self.host.set_counters(counters)

    @property
    def row_count(self) -> int:
        return self.host.row_count

    @property
    def host_byte_count(self) -> int:
        return self.host.host_byte_count

    @property
    def is_closed(self) -> bool:
        return self.host.is_closed
