"""A table in a SavedModel: a built-in hash table from key to row index, and variables that store the rows.

Row 0 is the blank row: zeros, for the keys that have no row. Requests only read, so any number may run concurrently.
"""

import contextlib
import secrets
from typing import Dict, Generator, Optional, Sequence, Union

import numpy as np

from mx_rec.checkpoint.row_export import export_rows
from mx_rec.common.limits import NO_KEY
from mx_rec.distributed.sharded_table import ShardedTable
from mx_rec.storage.base import TableStorage
from mx_rec.tf.ops.pooling import Bags, pool_rows, pool_rows_by_key
from mx_rec.tf.types import DType, Operation, Tensor, TensorShape, Variable, tf

QUANTIZATIONS = [None, "float16", "int8"]
_INT8_MAX = 127

# The values of a table's variables, with one entry per key. The names ("keys", "rows", "scales") are stored.
Columns = Dict[str, np.ndarray]


def _encode_rows(table_name: str, keys: np.ndarray, rows: np.ndarray, quantize: Optional[str]) -> Columns:
    if quantize is None:
        return {"keys": keys, "rows": rows}
    max_magnitudes = np.abs(rows).max(1, keepdims=True)
    is_in_range = max_magnitudes <= np.finfo(np.float16 if quantize == "float16" else np.float32).max
    if not is_in_range.all():
        raise ValueError(
            f"the row of key {keys[np.argmin(is_in_range)]} in table {table_name!r} is too large for {quantize}, or NaN"
        )
    if quantize == "float16":  # as bits, because TensorFlow cannot restore a float16 variable from slices
        return {"keys": keys, "rows": rows.astype(np.float16).view(np.int16)}
    scales = np.maximum(max_magnitudes / np.float32(_INT8_MAX), np.finfo(np.float32).tiny)
    return {"keys": keys, "rows": np.rint(rows / scales).astype(np.int8), "scales": scales}


def create_blank_row(storage: TableStorage, quantize: Optional[str]) -> Columns:
    """Returns row 0 of the export of `storage`, encoded for `quantize`, which is one of QUANTIZATIONS."""
    rows = np.zeros((1, storage.layout.full_dim), np.float32)
    return _encode_rows(storage.name, np.array([NO_KEY]), rows, quantize)


def iterate_local_columns(sharded_table: ShardedTable, quantize: Optional[str]) -> Generator[Columns, None, None]:
    """Yields blocks of the rows that this rank exports. All ranks must start it, and then exhaust or close it.

    Args:
        sharded_table: The table. The caller must hold its storage's `pause_tier_movement()`.
        quantize: One of QUANTIZATIONS.
    """
    with contextlib.closing(export_rows(sharded_table)) as blocks:
        for keys, rows in blocks:
            yield _encode_rows(sharded_table.storage.name, keys, rows, quantize)


def get_variable_name(table_name: str, column_name: str) -> str:
    """Returns the name under which a column is stored in the SavedModel."""
    return f"mx_rec/tables/{table_name}/{column_name}"


def create_uninitialized_variable(name: str, dtype: DType, shape: Union[TensorShape, Sequence[int]]) -> Variable:
    """Returns a variable named exactly `name`, which only a restore can initialize."""
    with tf.name_scope(None):
        return tf.Variable(tf.placeholder(dtype, shape, f"{name}/unused"), False, name=name, use_resource=True)


def create_hash_table() -> Tensor:
    """Returns the handle of a new, empty hash table from key to row index."""
    return tf.raw_ops.HashTableV2(
        key_dtype=tf.int64, value_dtype=tf.int64, shared_name=f"mx_rec_{secrets.token_hex(8)}"
    )


def import_keys(hash_table: Tensor, keys: Variable) -> Operation:
    """Returns the op that fills `hash_table` with each key of `keys` and its index."""
    row_indices = tf.range(int(keys.shape[0]), dtype=tf.int64)
    return tf.raw_ops.LookupTableImportV2(table_handle=hash_table, keys=keys, values=row_indices)


def _read_rows(
    hash_table: Tensor, variables: Dict[str, Variable], ids: Tensor, default_row: Optional[Tensor]
) -> Tensor:
    row_indices = tf.raw_ops.LookupTableFindV2(table_handle=hash_table, keys=ids, default_value=np.int64(0))
    rows = variables["rows"].sparse_read(row_indices)
    if rows.dtype == tf.int16:
        rows = tf.bitcast(rows, tf.float16)
    rows = tf.cast(rows, tf.float32)
    if "scales" in variables:
        rows *= variables["scales"].sparse_read(row_indices)
    return rows if default_row is None else tf.where_v2(tf.expand_dims(row_indices > 0, -1), rows, default_row)


def find_rows(
    hash_table: Tensor, variables: Dict[str, Variable], ids: Tensor, bags: Optional[Bags], default_row: Optional[Tensor]
) -> Tensor:
    """Returns one float32 row per id or bag.

    Args:
        hash_table: The handle of a hash table that `import_keys` fills.
        variables: The table's variables, by column name.
        ids: The int64 ids.
        bags: Set if the rows are pooled.
        default_row: The row of ids that have none. None means zeros.
    """
    dim = int(variables["rows"].shape[1])
    if bags is None:
        return _read_rows(hash_table, variables, ids, default_row)
    if bags.weights is not None:
        return pool_rows(_read_rows(hash_table, variables, ids, default_row), ids, bags, dim)
    keys, key_indices = tf.unique(ids)
    rows = _read_rows(hash_table, variables, keys, default_row)
    if default_row is not None:
        rows = tf.where_v2(tf.expand_dims(tf.equal(keys, NO_KEY), -1), 0.0, rows)
    return pool_rows_by_key(rows, key_indices, ids, bags, dim)


class ServingTable:
    """The variables and the hash table of one table, in the default graph.

    Args:
        storage: The live table's storage, which gives the name and the row width.
        row_count: The number of rows, including the blank row.
        quantize: One of QUANTIZATIONS.

    Attributes:
        initializer: The op that fills the hash table once the variables are restored.
    """

    def __init__(self, storage: TableStorage, row_count: int, quantize: Optional[str]) -> None:
        self._variables = {
            column_name: create_uninitialized_variable(
                get_variable_name(storage.name, column_name), values.dtype, [row_count, *values.shape[1:]]
            )
            for column_name, values in create_blank_row(storage, quantize).items()
        }
        with tf.name_scope(get_variable_name(storage.name, "")):
            self._hash_table = create_hash_table()
            self.initializer = import_keys(self._hash_table, self._variables["keys"])

    def look_up(self, ids: Tensor, bags: Optional[Bags], default_row: Optional[Tensor]) -> Tensor:
        """Returns one float32 row per id or bag. An id that has no row reads `default_row`, or zeros."""
        return find_rows(self._hash_table, self._variables, ids, bags, default_row)
