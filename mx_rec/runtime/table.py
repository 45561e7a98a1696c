"""The framework-neutral table, which each front end subclasses."""

import functools
import weakref
from typing import Any, Callable, Dict, Optional, Tuple

import numpy as np

from mx_rec.common.limits import NO_KEY
from mx_rec.common.validation import make_argument_error
from mx_rec.config import PolicyConfig, Sharding, ShardingSpec, TableConfig, TableNeeds, Thresholds, TierCapacities
from mx_rec.distributed.planner import resolve_fixed_sharding
from mx_rec.distributed.sharded_table import ShardedTable
from mx_rec.runtime import placement
from mx_rec.runtime.context import Runtime
from mx_rec.runtime.registry import RegisteredTable, TableRegistry
from mx_rec.storage.base import TableStorage
from mx_rec.storage.factory import create_key_router, create_ssd_directories, create_storage

_UNPLACED = ShardingSpec(Sharding.AUTO, ())


def _call_if_alive(function: Callable[["Table", TableRegistry[Any]], None], reference: "weakref.ref[Table]") -> None:
    table = reference()
    if table is not None:
        function(table, table.registry)


def _close_storage(sharded_table: ShardedTable) -> None:
    sharded_table.storage.close()


class Table(RegisteredTable):
    """An embedding table. Each rank holds the part that the table's sharding assigns to it.

    A subclass must set its attributes before it calls this constructor, which registers the table. It may override
    `close`, `_convert_keys`, `_accepts_assignment`, `_record_assignment` and `_record_eviction`.

    Args:
        config: The table's validated settings.
        needs: Describes the table to the sharding planner.
        runtime: The runtime of this process.
        registry: The tables with which this one is planned and compared.
        device: The name of the device that caches rows, or None for host placement.
        use_dynamic_expansion: Whether the table has no row budget, whatever the capacities in `config`.
    """

    def __init__(
        self,
        config: TableConfig,
        needs: TableNeeds,
        runtime: Runtime,
        registry: TableRegistry[Any],
        device: Optional[str] = None,
        use_dynamic_expansion: bool = False,
    ) -> None:
        self.config = config
        self.needs = needs
        self.runtime = runtime
        self.registry = registry
        self.table_name = config.name
        self.averages_gradients = config.averages_gradients
        self.thresholds: Optional[Thresholds] = None
        self.last_eviction_check_step: Optional[int] = None  # up to which the passes that are due by step have run
        self.last_eviction_time: Optional[float] = None  # Unix seconds at which the eviction timer last started
        self._row_budget = None if use_dynamic_expansion else config.capacities.total
        self._has_timestamps: Optional[bool] = None  # None until the first training lookup
        create_ssd_directories(config)
        communicator = runtime.communicator
        sharding_spec = resolve_fixed_sharding(needs, communicator.size) or _UNPLACED
        storage, key_router = self._create_storage(sharding_spec, device)
        # A front end's ops may hold the sharded table for the life of the process, so it must not keep this one alive.
        reference = weakref.ref(self)
        self.sharded_table = ShardedTable(
            communicator,
            sharding_spec,
            storage,
            key_router,
            device,
            ensure_placed=functools.partial(_call_if_alive, placement.ensure_placed, reference),
            ensure_declarations_match=functools.partial(_call_if_alive, placement.ensure_declarations_match, reference),
        )
        weakref.finalize(self, _close_storage, self.sharded_table).atexit = False
        self.unique_name = registry.reserve_name(config.name)
        registry.add_table(self, needs_comparison=communicator.size > 1)
        runtime.live_tables.add(self)

    def _create_storage(self, sharding_spec: ShardingSpec, device: Optional[str]) -> Tuple[TableStorage, TableStorage]:
        """Returns an empty storage for this rank's part of the table, and the key router."""
        runtime = self.runtime
        storage = create_storage(
            self.config,
            runtime.thread_pool,
            runtime.seed,
            columns=sharding_spec.get_columns(runtime.communicator.rank, self.config.dim),
            owner_count=sharding_spec.owner_count,
            row_budget=self._row_budget,
            has_device_cache=device is not None,
        )
        if runtime.communicator.size == 1 or sharding_spec.sharding is Sharding.ROW:
            return storage, storage
        return storage, create_key_router(self.config, runtime.thread_pool, runtime.seed)

    def apply_sharding(self, sharding_spec: ShardingSpec) -> None:
        previous_storage = self.storage
        storage, key_router = self._create_storage(sharding_spec, self.sharded_table.device)
        self.sharded_table.replace_storage(sharding_spec, storage, key_router)
        storage.set_counters(storage.get_counters()._replace(seed=previous_storage.get_counters().seed))
        if previous_storage.has_optimizer:
            storage.require_optimizer_state(previous_storage.optimizer_state)
        if self.thresholds is not None:
            self._apply_thresholds(self.thresholds)

    def __repr__(self) -> str:
        return f"<mx_rec table {self.table_name!r} of dim {self.config.dim}, with {self.size()} rows on this rank>"

    @property
    def storage(self) -> TableStorage:
        """This rank's part of the table."""
        return self.sharded_table.storage

    @property
    def sharding(self) -> str:
        """The name of the table's sharding, which is "auto" until the planner has placed it."""
        return self.sharded_table.sharding_spec.sharding.value

    @property
    def holders(self) -> Tuple[int, ...]:
        """The ranks that hold any of the table."""
        return self.sharded_table.sharding_spec.holders

    @property
    def local_capacities(self) -> TierCapacities:
        """The capacity of each tier on one owner."""
        return self.config.capacities.divide(self.sharded_table.sharding_spec.owner_count)

    @property
    def step_count(self) -> int:
        """The number of steps that have recorded accesses for the table's policy."""
        return self.storage.get_counters().step_count

    @property
    def has_policy(self) -> bool:
        """Whether the storage keeps metadata for each key, as it does for a policy, thresholds or an SSD tier."""
        return self.storage.key_metadata is not None

    @property
    def policy(self) -> PolicyConfig:
        """The admission and eviction settings that are in effect."""
        key_metadata = self.storage.key_metadata
        return PolicyConfig() if key_metadata is None else key_metadata.policy

    @property
    def has_admission(self) -> bool:
        """Whether the table was declared with an admission threshold."""
        has_access_threshold = self.thresholds is not None and self.thresholds.access_threshold is not None
        return has_access_threshold or bool(self.config.policy and self.config.policy.admission_threshold)

    @property
    def has_eviction(self) -> bool:
        """Whether the policy evicts keys."""
        return self.policy.has_eviction

    def _apply_thresholds(self, thresholds: Thresholds) -> None:
        self.storage.enable_policy(thresholds.apply_to_policy(self.config.policy or PolicyConfig()))

    def set_thresholds(self, thresholds: Thresholds) -> None:
        """Applies the thresholds of a lookup, or checks that they equal those of the earlier lookups.

        Args:
            thresholds: The lookup's admission and eviction thresholds.
        """
        if self.thresholds is None and self._has_timestamps is None:
            self._apply_thresholds(thresholds)
            self.thresholds = thresholds
        if thresholds != self.thresholds:
            previous = None if self.thresholds is None else self.thresholds._asdict()
            allowed = f"the same for all lookups of table {self.table_name!r}, where an earlier one had {previous}"
            raise make_argument_error("access_and_evict_config", dict(thresholds._asdict()), allowed)

    def register_training_lookup(self, has_timestamps: bool) -> None:
        """Sets the unit of the table's clock, which is either seconds or steps for all its training lookups.

        Args:
            has_timestamps: Whether the lookup has timestamps.
        """
        if self._has_timestamps not in (None, has_timestamps):
            raise ValueError(f"either all training lookups of table {self.table_name!r} have timestamps, or none has")
        self._has_timestamps = has_timestamps
        key_metadata = self.storage.key_metadata
        if key_metadata is not None:
            key_metadata.set_policy(key_metadata.policy._replace(has_timestamps=has_timestamps))

    def size(self) -> int:
        """Returns the number of rows on this rank."""
        return self.storage.row_count

    def capacity(self) -> int:
        """Returns the row budget over all ranks or, without one, the number of rows on this rank."""
        return self.size() if self._row_budget is None else self._row_budget

    def stats(self) -> Dict[str, Any]:
        """Returns this rank's statistics, by name."""
        stats = self.storage.get_stats()
        key_router = self.sharded_table.key_router
        if key_router is not self.storage:  # it is the one that deduplicates this rank's ids
            stats["duplicate_share"] = key_router.get_stats()["duplicate_share"]
        return stats

    def get(self, keys: object) -> np.ndarray:
        """Returns the rows of keys, with zeros for absent ones. All ranks must call it, each with any keys.

        Args:
            keys: An array of any shape. The result has one more axis, of the table's dim.
        """
        key_array = self._convert_keys(keys)
        self.sharded_table.ensure_declarations_match()
        rows = self.sharded_table.read_rows(key_array.reshape(-1))
        return rows.reshape(*key_array.shape, self.config.dim)

    def items(self) -> Tuple[np.ndarray, np.ndarray]:
        """Returns this rank's keys in ascending order, and their rows, or the columns of them that it holds."""
        keys = np.sort(self.storage.list_keys())
        return keys, self.sharded_table.read_local_rows(keys)

    def assign(self, keys: object, rows: object) -> None:
        """Sets rows, and inserts absent keys. All ranks must call it; the last of equal keys takes precedence.

        Args:
            keys: An array of any shape.
            rows: A finite row for each key.
        """
        key_array = self._convert_keys(keys)
        row_array = np.asarray(rows, np.float32)
        expected_shape = (*key_array.shape, self.config.dim)
        if row_array.shape != expected_shape and (key_array.size or row_array.size):
            raise make_argument_error("the shape of rows", row_array.shape, f"{expected_shape}, a row for each key")
        if (key_array == NO_KEY).any():
            raise ValueError(f"keys must not hold {NO_KEY}, which means 'no key'")
        if not np.isfinite(row_array).all():
            raise ValueError("rows must be finite, but hold NaN or infinity")
        self.storage.check_row_range(row_array)
        if not self._accepts_assignment():
            return
        self.sharded_table.ensure_declarations_match()
        self.sharded_table.assign_rows(key_array.reshape(-1), row_array.reshape(-1, self.config.dim))
        self._record_assignment()

    def evict(self) -> None:
        """Runs one eviction pass. All ranks must call it, between steps."""
        if not self.has_eviction:
            raise ValueError(f"table {self.table_name!r} has neither an eviction_threshold nor a policy that evicts")
        self._record_eviction()
        self.sharded_table.evict_keys()

    def reset(self) -> None:
        """Removes this rank's keys, and resets the counters, the seed, the thresholds and the eviction timers."""
        self.storage.reset()
        self.last_eviction_check_step = None
        self.last_eviction_time = None

    def close(self) -> None:
        """Frees the rows now, without waiting for the garbage collector."""
        self.storage.close()

    def _convert_keys(self, keys: object) -> np.ndarray:
        """Returns the `keys` argument of `get` or `assign` as a contiguous int64 array of the same shape."""
        key_array = np.asarray(keys)
        if key_array.size and key_array.dtype.kind not in "iu":
            raise make_argument_error("keys", keys, "integers that fit in 64 bits")
        return np.array(key_array, np.int64, order="C")

    def _accepts_assignment(self) -> bool:
        """Returns whether `assign` takes effect. If not, it only validates its arguments."""
        return True

    def _record_assignment(self) -> None:
        """Is called after `assign` has changed the table."""

    def _record_eviction(self) -> None:
        """Is called before an eviction pass."""
