"""The weight that represents a table in a Keras model."""

from typing import Any, Dict, List, NoReturn, Optional, Tuple, TypeVar

import numpy as np

from mx_rec.keras.internals import WrappedVariable
from mx_rec.keras.serialization import TABLE_WEIGHT_NAME
from mx_rec.keras.table_trainer import TableTrainer
from mx_rec.storage.base import TableCounters
from mx_rec.storage.blocks import Block
from mx_rec.storage.key_metadata import FilterState
from mx_rec.tf.initialize import get_or_start_runtime
from mx_rec.tf.table import Table
from mx_rec.tf.types import tf

_BINARY_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_OTHER_ARRAY_METHODS = ("neg", "pos", "abs", "lt", "le", "gt", "ge", "getitem", "array")
_Class = TypeVar("_Class", bound=type)


def _reject_array_access(*args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError(
        "a table's weight is not an array. Read the rows with layer.table.items(), and save the table with "
        "save_weights(). The result of get_weights() can only be copied, pickled and passed to set_weights()"
    )


def _reject_array_operators(cls: _Class) -> _Class:
    reflected_operators = [f"r{name}" for name in _BINARY_OPERATORS]
    for name in (*_BINARY_OPERATORS, *reflected_operators, *_OTHER_ARRAY_METHODS):
        setattr(cls, f"__{name}__", _reject_array_access)
    return cls


@_reject_array_operators
class TableContents:
    """A copy of this rank's shard of a table, as `get_weights` returns it. It does not convert to an array.

    Args:
        shape: The weight's shape, which `set_weights` compares.
        signature: The properties that a table must have to accept these contents.
        blocks: The keys, with their metadata, rows and optimizer state.
        bloom_filter: The state of the admission filter, if the table has one.
        counters: The table's seed, clock and step counts.
        step_variables: The values of the trainer's step variables, by name.
    """

    def __init__(
        self,
        shape: Tuple[int, ...],
        signature: Dict[str, object],
        blocks: List[Block],
        bloom_filter: Optional[FilterState],
        counters: TableCounters,
        step_variables: Dict[str, np.ndarray],
    ) -> None:
        self.shape = shape
        self.signature = signature
        self.blocks = blocks
        self.bloom_filter = bloom_filter
        self.counters = counters
        self.step_variables = step_variables

    def __repr__(self) -> str:
        return f"<contents of an mx_rec table: {sum(block.keys.size for block in self.blocks)} keys of this rank>"


@_reject_array_operators
class TableWeight(WrappedVariable):
    """A weight whose value is a table's contents, and which trains the table when a gradient is assigned to it.

    Args:
        table: The table.
        trainer: The table's optimizer.
    """

    def __init__(self, table: Table, trainer: TableTrainer) -> None:
        self._table = table
        self.trainer = trainer
        super().__init__(table.variable, TABLE_WEIGHT_NAME)
        # `weight.value` exposes the variable, which must raise the same error as the weight.
        for method_name in ("numpy", "read_value"):
            setattr(table.variable, method_name, _reject_array_access)

    def _get_signature(self) -> Dict[str, object]:
        """Returns the properties that must be equal for one table to accept the contents of another."""
        table = self._table
        table.sharded_table.ensure_placed()
        storage = table.storage
        return {
            "sharding": (table.sharding, table.holders),
            "rank": None if table.is_dp else get_or_start_runtime().communicator.rank,
            "dim": table.emb_size,
            "has string keys": table.key_dtype == tf.string,
            "optimizer state": storage.optimizer_state,
            "policy record size": storage.metadata_word_count,
            "Bloom filter size": 0 if storage.bloom_filter is None else storage.bloom_filter.word_count,
        }

    def numpy(self) -> TableContents:
        """Returns a copy of this rank's shard."""
        signature = self._get_signature()  # first, because placing the table may replace its storage
        storage = self._table.storage
        with storage.pause_tier_movement():
            blocks = [block for _, block in storage.export_blocks() if block.keys.size]
            bloom_filter = None if storage.bloom_filter is None else storage.bloom_filter.get_state()
        step_variables = {name: variable.numpy() for name, variable in self.trainer.get_step_variables().items()}
        return TableContents(tuple(self.shape), signature, blocks, bloom_filter, storage.get_counters(), step_variables)

    def _check_contents(self, value: object) -> TableContents:
        if not isinstance(value, TableContents):
            raise ValueError(
                "a table's weight accepts only the result of get_weights() for a table of the same kind; set rows with "
                "layer.table.assign(). Keras's moving averages and gradient accumulation do not work with tables"
            )
        for field, expected in self._get_signature().items():
            if value.signature[field] != expected:
                raise ValueError(
                    f"table {self._table.table_name!r} cannot accept these weights: its {field} is {expected}, and "
                    f"the weights have {value.signature[field]}. "
                    "save_weights() and load_weights() convert between tables"
                )
        return value

    def assign(self, value: object) -> None:
        """Applies a gradient to the table, or replaces this rank's shard.

        Args:
            value: The table's gradient as `tf.IndexedSlices`, or a result of `numpy`.
        """
        if isinstance(value, tf.IndexedSlices):
            self.trainer.apply_gradient(value)
            return
        contents = self._check_contents(value)
        storage = self._table.storage
        storage.clear()
        storage.set_counters(contents.counters)
        for block in contents.blocks:
            storage.import_blocks(storage.prepare_import(block, self._table.step_count))
        if storage.bloom_filter is not None and contents.bloom_filter is not None:
            storage.bloom_filter.set_state(contents.bloom_filter)
        for name, variable in self.trainer.get_step_variables().items():
            variable.assign(contents.step_variables[name])
