"""`TableStorage`, the interface of one rank's part of a table.

A key's *value* is its row followed by its optimizer state: `vector_count` float32 vectors of length `dim`. However an
implementation stores values, they cross this interface in that form.
"""

import abc
from typing import Any, ContextManager, Dict, Iterable, Iterator, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from mx_rec.common.log import logger
from mx_rec.common.validation import INT64_MAX
from mx_rec.config import EvictionOrder, PolicyConfig
from mx_rec.numerics.rounding import Float16Format
from mx_rec.numerics.update_rules import ASSIGN, OptimizerState, UpdateRule
from mx_rec.storage.batch_plan import AccessMode, BatchPlan
from mx_rec.storage.blocks import Block, BlockKind, PreparedBlock
from mx_rec.storage.kernel_set import EMPTY, KernelSet
from mx_rec.storage.key_metadata import AdmissionFilter, KeyMetadata

TableStats = Dict[str, Any]  # counts, byte counts and rates; a rate is None if it is undefined


class StorageLayout(NamedTuple):
    """Describes which part of a table one rank stores, and in which formats."""

    full_dim: int
    columns: range  # of the full row; never empty
    owner_count: int = 1  # the number of ranks that partition the keys
    row_format: Optional[Float16Format] = None  # of stored rows; None for float32
    value_format: Optional[Float16Format] = None  # of the results of lookups; None for float32
    vocabulary_size: int = 0  # keys in range(vocabulary_size) read their initial row even before they are inserted

    @classmethod
    def from_dim(cls, dim: int, owner_count: int = 1) -> "StorageLayout":
        """Returns the layout that stores all `dim` columns as float32."""
        return cls(dim, range(dim), owner_count)


class TableCounters(NamedTuple):
    """The state of a table that belongs to no key. It is reset, saved and restored with the keys."""

    seed: int  # of the initial rows and the rounding noise
    clock: int = 0  # the latest timestamp, or the step count
    clock_has_timestamps: bool = False
    step_count: int = 0  # the number of runs that have recorded accesses
    update_count: int = 0


class DirtyKeyStatus(NamedTuple):
    """The state of the set of keys that were changed or removed since a checkpoint."""

    base: Any  # identifies that checkpoint: the object that was passed to `restart_dirty_tracking`
    is_complete: bool  # false if the set misses changes, so that the next save must be a full one


class TableStorage(abc.ABC):
    """One rank's part of a table: a map from int64 keys to values and, under a policy, to metadata.

    A training step calls `prepare_batch`, `record_accesses` (if there is `key_metadata`), `gather_rows` and
    `apply_gradients`. These may be called from any thread. They raise `KernelError` on failure, and after `close`.

    Attributes:
        name: The table's name.
        layout: The part of the table that is stored here.
        dim: The number of columns that are stored here.
        kernels: Lets a front end call the kernels of a step from native code.
        has_ssd_tier: Whether values that exceed the host capacity move to files.
        has_device_cache: Whether this is a `DeviceCachedTable`.
        has_optimizer: Whether `require_optimizer_state` has been called. Until then, the table takes the optimizer
            state of any checkpoint that it restores.
    """

    def __init__(
        self, name: str, layout: StorageLayout, kernels: KernelSet, has_ssd_tier: bool, has_device_cache: bool
    ) -> None:
        self.name = name
        self.layout = layout
        self.dim = len(layout.columns)
        self.kernels = kernels
        self.has_ssd_tier = has_ssd_tier
        self.has_device_cache = has_device_cache
        self.has_optimizer = False

    # The training step.

    @abc.abstractmethod
    def prepare_batch(self, ids: np.ndarray, is_routed: bool = False) -> BatchPlan:
        """Deduplicates `ids` and looks them up in the index. It has no side effects, so it may run ahead of the step.

        Args:
            ids: Flat int64 keys, in which `NO_KEY` is padding.
            is_routed: Whether to group the unique keys by owner, for sending them to other ranks.
        """

    @abc.abstractmethod
    def prefetch_batch(self, lookup_name: str, depth: int, ids: np.ndarray) -> BatchPlan:
        """Prepares a future training batch, and starts to move its values to the fastest tier.

        Args:
            lookup_name: Identifies the lookup that will consume the batch.
            depth: The number of batches that the pipeline holds.
            ids: As for `prepare_batch`.
        """

    @abc.abstractmethod
    def record_accesses(
        self, plan: BatchPlan, show_counts: np.ndarray, click_counts: np.ndarray, timestamps: np.ndarray, run_id: int
    ) -> None:
        """Adds a training batch to the metadata of its keys, and advances the clock. It requires `key_metadata`.

        Args:
            plan: The batch.
            show_counts: An int64 per id, or empty for 1 each.
            click_counts: An int64 per id, or empty for 0 each.
            timestamps: Int64s, of which the maximum advances the clock; or empty.
            run_id: Identifies the step. Consecutive calls with the same `run_id` count as one step.
        """

    @abc.abstractmethod
    def gather_rows(
        self, plan: BatchPlan, mode: AccessMode, output: Optional[np.ndarray] = None, default_row: np.ndarray = EMPTY
    ) -> np.ndarray:
        """Returns a float32 row per id.

        Args:
            plan: The batch.
            mode: `TRAIN` inserts missing admitted keys, `EVALUATE` inserts none, and `INSPECT` also ignores admission.
            output: Receives the rows. By default a new array is allocated.
            default_row: The result for a key without a row. If it is empty, zeros.
        """

    @abc.abstractmethod
    def expand_rows(self, plan: BatchPlan, rows: np.ndarray) -> np.ndarray:
        """Returns a row per id, without reading the table.

        Args:
            plan: The batch.
            rows: A row per unique key.
        """

    @abc.abstractmethod
    def apply_gradients(
        self, plan: BatchPlan, gradients: np.ndarray, rule: UpdateRule, hyperparameters: np.ndarray
    ) -> None:
        """Sums the gradients per key, and applies `rule` once to each admitted key that is not a padding key.

        Args:
            plan: The batch.
            gradients: A float32 gradient per id. A row-wise rule needs all `layout.full_dim` columns.
            rule: A rule that was passed to `register_update_rule`.
            hyperparameters: Float32: a scale for the gradients, followed by the rule's hyperparameters.
        """

    @abc.abstractmethod
    def gather_for_update(self, plan: BatchPlan, vector_count: int) -> Tuple[np.ndarray, np.ndarray]:
        """Begins an update that the caller computes, and completes with `scatter_updated_values`.

        Args:
            plan: The batch.
            vector_count: The number of leading vectors to read of each value.

        Returns:
            The mask of the unique keys that are to be updated, and the vectors of all unique keys.
        """

    @abc.abstractmethod
    def scatter_updated_values(self, plan: BatchPlan, keys: np.ndarray, values: np.ndarray) -> None:
        """Stores the result of an update. A key whose new value is not finite keeps its old value.

        Args:
            plan: The plan that was passed to `gather_for_update`.
            keys: Those of its keys that the mask selected.
            values: Their new leading vectors, as [key, column].
        """

    # Direct access to rows.

    @abc.abstractmethod
    def assign_rows(self, keys: np.ndarray, rows: np.ndarray) -> None:
        """Sets rows, and inserts and admits missing keys.

        Args:
            keys: Flat int64 keys. Of equal keys, the last one takes effect.
            rows: A float32 row per key.
        """

    @abc.abstractmethod
    def list_keys(self) -> np.ndarray:
        """Returns the keys that have a row. Without `key_metadata`, they are in insertion order."""

    def check_row_range(self, rows: np.ndarray) -> None:
        """Raises ValueError if a finite element of `rows` is too large for `layout.row_format`."""
        row_format = self.layout.row_format
        if row_format is None:
            return
        max_magnitude = np.abs(rows[np.isfinite(rows)]).max(initial=0)
        if max_magnitude > row_format.max_value:
            raise ValueError(f"table {self.name!r} stores {row_format} values, and cannot hold {max_magnitude:g}")

    # Optimizer state.

    @property
    @abc.abstractmethod
    def optimizer_state(self) -> OptimizerState:
        """The name and the initial value of each state vector."""

    @property
    def vector_count(self) -> int:
        """The number of vectors in a value."""
        return 1 + len(self.optimizer_state)

    def has_state_names(self, state: OptimizerState) -> bool:
        """Returns whether values have the vectors that `state` names, regardless of their initial values."""
        return _get_state_names(state) == _get_state_names(self.optimizer_state)

    @abc.abstractmethod
    def set_optimizer_state(self, state: OptimizerState) -> None:
        """Changes the state vectors of all keys, without the checks of `require_optimizer_state`.

        Args:
            state: The new vectors. If they have the current names, existing keys keep their state. Otherwise it is
                reinitialized.
        """

    def require_optimizer_state(self, state: OptimizerState) -> None:
        """Gives all present and future keys the state that an optimizer needs.

        Args:
            state: The optimizer's vectors. An optimizer without any is compatible with every other.

        Raises:
            ValueError: An earlier optimizer requires a different state.
        """
        current_state = self.optimizer_state
        if state != current_state and (state or not self.has_optimizer):
            if current_state and self.has_optimizer:
                raise ValueError(
                    f"table {self.name!r} already keeps the optimizer state {dict(current_state)}, and cannot also "
                    f"keep {dict(state)}; train it with one kind of optimizer"
                )
            if current_state and not self.has_state_names(state):
                self._warn_state_discarded(current_state, state)
            self.set_optimizer_state(state)
        self.has_optimizer = True

    def restore_optimizer_state(self, saved_state: OptimizerState, should_warn: bool) -> None:
        """Takes a checkpoint's state vectors, unless an optimizer has already determined them.

        Args:
            saved_state: The vectors in the checkpoint.
            should_warn: Whether to log a warning if the optimizer cannot use them.
        """
        if not self.has_optimizer:
            self.set_optimizer_state(saved_state)
        elif should_warn and not self.has_state_names(saved_state):
            self._warn_state_discarded(saved_state, self.optimizer_state)

    def register_update_rule(self, rule: UpdateRule, initial_values: Sequence[float] = ()) -> None:
        """Prepares the table for updates with `rule`. An implementation extends it to compile the rule.

        Args:
            rule: The update rule.
            initial_values: The initial value of each of its state vectors.
        """
        if rule is not ASSIGN:
            self.require_optimizer_state(tuple(zip(rule.state_names, initial_values)))

    def _warn_state_discarded(self, saved_state: OptimizerState, required_state: OptimizerState) -> None:
        logger.warning(
            "table %r keeps its saved rows, but its optimizer state is reinitialized: it needs %s, and %s was saved",
            self.name,
            " and ".join(_get_state_names(required_state)) or "none",
            " and ".join(_get_state_names(saved_state)) or "none",
        )

    # Admission and eviction.

    @property
    @abc.abstractmethod
    def key_metadata(self) -> Optional[KeyMetadata]:
        """The metadata of the keys, or None if the table has neither a policy nor an SSD tier."""

    @property
    @abc.abstractmethod
    def bloom_filter(self) -> Optional[AdmissionFilter]:
        """The policy's Bloom filter, or None."""

    @abc.abstractmethod
    def enable_policy(self, policy: PolicyConfig) -> None:
        """Starts to record accesses, and creates `key_metadata` if it is None. Existing rows then count as assigned.

        Args:
            policy: As for `KeyMetadata.set_policy`.
        """

    @abc.abstractmethod
    def evict_keys(self, order: EvictionOrder, max_priority: int, max_key: int = INT64_MAX) -> None:
        """Removes the eviction candidates for which `(priority, key) <= (max_priority, max_key)`.

        Args:
            order: As for `KeyMetadata.list_eviction_candidates`.
            max_priority: The highest priority to evict.
            max_key: The highest key to evict among those with exactly that priority.
        """

    def evict_expired_keys(self) -> None:
        """Removes the keys that have not been accessed for the policy's `time_to_live`, if it has one."""
        time_to_live = None if self.key_metadata is None else self.key_metadata.policy.time_to_live
        if time_to_live is not None:
            self.evict_keys(EvictionOrder.ACCESS_TIME, self.get_counters().clock - time_to_live)

    # Export. The methods that read must be called inside `pause_tier_movement`, but may run on another thread.

    @abc.abstractmethod
    def pause_tier_movement(self) -> ContextManager[None]:
        """Returns a context in which host memory and the SSD tier are up to date, and prefetching moves no value."""

    @property
    @abc.abstractmethod
    def metadata_word_count(self) -> int:
        """The width of `Block.metadata` in exported blocks. It is 0 without a policy."""

    @abc.abstractmethod
    def export_blocks(self) -> Iterator[Tuple[BlockKind, Block]]:
        """Yields all keys, with their metadata and values, in blocks of bounded size. A block may be empty.

        Raises:
            RuntimeError: The table has an SSD tier, and was trained during the export.
        """

    @abc.abstractmethod
    def export_dirty_blocks(self, min_access_count: int) -> Iterator[Tuple[BlockKind, Block]]:
        """Like `export_blocks`, but yields only the keys that were changed or removed since `restart_dirty_tracking`.

        Args:
            min_access_count: Omits keys that fewer training lookups have used. Assigned and removed keys are always
                included.
        """

    @abc.abstractmethod
    def iterate_admitted_keys(self) -> Iterator[np.ndarray]:
        """Yields the stored keys for which an evaluation finds a row, in arrays of bounded size."""

    @abc.abstractmethod
    def read_values(self, keys: np.ndarray, vector_count: int) -> np.ndarray:
        """Returns the leading vectors of each key's value as [key, column]. A missing key gets its initial value.

        Args:
            keys: Unique int64 keys.
            vector_count: The number of vectors to read.
        """

    @property
    @abc.abstractmethod
    def write_count(self) -> Optional[int]:
        """A counter that grows whenever the contents may have changed. None while a step is using a device cache."""

    @abc.abstractmethod
    def get_dirty_key_status(self) -> Optional[DirtyKeyStatus]:
        """Returns the state of the dirty-key set, or None before the first `restart_dirty_tracking`."""

    @abc.abstractmethod
    def restart_dirty_tracking(self, base: object, write_count: Optional[int]) -> None:
        """Empties the dirty-key set, and tracks the changes from now on.

        Args:
            base: Identifies the checkpoint that the changes are relative to.
            write_count: The `write_count` at which the table had that checkpoint's contents. Unless it is still
                current, the set is incomplete.
        """

    # Import.

    @abc.abstractmethod
    def clear(self, expected_key_count: int = 0) -> None:
        """Removes all keys. It keeps the counters and the optimizer state's definition.

        Args:
            expected_key_count: The number of keys for which to size the index.
        """

    @abc.abstractmethod
    def prepare_import(self, block: Block, step_count: int) -> List[PreparedBlock]:
        """Validates and converts a block. It has no side effects, so it may run concurrently with `import_blocks`.

        Args:
            block: Rows, or pending keys if its values have no columns. Columns that the table lacks are dropped, and
                those that the block lacks get initial values.
            step_count: The last step of a key whose metadata does not include one.

        Raises:
            ValueError: The keys are not unique and valid, or a row does not fit in `layout.row_format`.
        """

    @abc.abstractmethod
    def import_blocks(self, prepared_blocks: Iterable[PreparedBlock]) -> None:
        """Inserts keys into a table that has not been trained since `clear`.

        Args:
            prepared_blocks: Results of `prepare_import`.
        """

    # Counters, statistics and lifetime.

    @abc.abstractmethod
    def get_counters(self) -> TableCounters:
        """Returns a copy of the counters."""

    @abc.abstractmethod
    def set_counters(self, counters: TableCounters) -> None:
        """Overwrites the counters. No step may be running.

        Args:
            counters: The new values.
        """

    @property
    @abc.abstractmethod
    def row_count(self) -> int:
        """The number of keys that have a row, in any tier."""

    @property
    @abc.abstractmethod
    def host_byte_count(self) -> int:
        """The host memory that the values and the index use. It is much cheaper than `get_stats`."""

    @abc.abstractmethod
    def get_stats(self) -> TableStats:
        """Returns this rank's statistics, under the keys of the public `Table.stats`."""

    @abc.abstractmethod
    def reset(self) -> None:
        """Removes all keys, resets the counters and the key statistics, and undoes `KeyMetadata.set_threshold`."""

    @property
    @abc.abstractmethod
    def is_closed(self) -> bool:
        """Whether `close` has been called, or this process is a forked child."""

    @abc.abstractmethod
    def close(self) -> None:
        """Frees the values, the index and the files. Bound kernels stay callable, and return `Status.CLOSED`.

        It may be called repeatedly, from any thread, and by the garbage collector.
        """


def _get_state_names(state: OptimizerState) -> List[str]:
    return [name for name, _ in state]
