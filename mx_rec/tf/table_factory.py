"""`create_table`, which validates its arguments into a `TableConfig`."""

import os
import re
from typing import Optional, Sequence, Tuple, Union

from mx_rec.common.limits import MAX_DIM, MAX_ROWS
from mx_rec.common.log import logger
from mx_rec.common.validation import (
    INT64_MAX,
    INT64_MIN,
    check_choice,
    check_flag,
    check_integer,
    check_number,
    make_argument_error,
)
from mx_rec.config import DEFAULT_IDS_PER_BATCH, Sharding, TableConfig, TableNeeds, TierCapacities, parse_policy
from mx_rec.distributed.launcher import get_rank_size
from mx_rec.tf.constants import All2allGradientsOp
from mx_rec.tf.context import ConfigInitializer
from mx_rec.tf.initializers import RecoveredInitializer, parse_initializer
from mx_rec.tf.keys import compute_string_keys
from mx_rec.tf.table import Table
from mx_rec.tf.table_scope import get_or_create_table
from mx_rec.tf.types import DType, TensorShape, tf

_MAX_PADDING_KEYS = 4096
_KEY_DTYPES = (tf.int64, tf.int32, tf.string)
_FLOAT_DTYPES = (tf.float32, tf.float16, tf.bfloat16)

_Path = Union[str, "os.PathLike[str]"]
_Key = Union[int, str, bytes]


def _parse_table_name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9_.]{1,100}", name) or not name.strip("."):
        raise make_argument_error("name", name, "1 to 100 letters, digits, underscores and dots")
    if "." in name:
        logger.warning("table %r is named %r, without the dots", name, name.replace(".", ""))
    return name.replace(".", "")


def _parse_dim(dim: object) -> int:
    if isinstance(dim, tf.TensorShape) and dim.rank == 1:
        dim = dim.as_list()[0]
    return check_integer("dim", tf.dimension_value(dim), 1, MAX_DIM)


def _parse_dtype(argument_name: str, dtype: object, allowed: Sequence[DType]) -> str:
    """Returns the name of `dtype`."""
    if not isinstance(dtype, tf.DType) or dtype not in allowed:
        raise make_argument_error(argument_name, dtype, " or ".join(map(repr, allowed)))
    return dtype.name


def _convert_to_sequence(value: object) -> Sequence:
    return value if isinstance(value, (list, tuple)) else [value]


def _parse_ssd_directories(ssd_data_path: object) -> Tuple[str, ...]:
    paths = _convert_to_sequence(os.getcwd() if ssd_data_path is None else ssd_data_path)
    if not paths or not all(isinstance(path, (str, os.PathLike)) and os.fspath(path) for path in paths):
        raise make_argument_error("ssd_data_path", ssd_data_path, "a directory or a list of directories")
    return tuple(os.path.abspath(path) for path in paths)


def _parse_capacities(device_rows: object, host_rows: object, ssd_rows: object) -> TierCapacities:
    capacities = TierCapacities(
        check_integer("device_vocabulary_size", device_rows, 1, MAX_ROWS),
        check_integer("host_vocabulary_size", host_rows, 0, MAX_ROWS),
        check_integer("ssd_vocabulary_size", ssd_rows, 0, MAX_ROWS),
    )
    if capacities.ssd and not capacities.host:
        raise make_argument_error("host_vocabulary_size", host_rows, "above 0 for a table with an ssd_vocabulary_size")
    return capacities


def _parse_padding_keys(padding_keys: object, key_dtype: DType) -> Tuple[int, ...]:
    """Returns the distinct int64 keys, sorted."""
    keys = [] if padding_keys is None else _convert_to_sequence(padding_keys)
    if len(keys) > _MAX_PADDING_KEYS:
        raise make_argument_error("padding_keys", padding_keys, f"at most {_MAX_PADDING_KEYS} keys")
    if keys and key_dtype == tf.string and all(isinstance(key, (str, bytes)) for key in keys):
        keys = compute_string_keys(keys).tolist()
    return tuple(sorted({check_integer("padding_keys", key, INT64_MIN, INT64_MAX) for key in keys}))


def _parse_sharding(sharding: object, is_dp: object) -> Sharding:
    if check_flag("is_dp", is_dp):
        check_choice("sharding beside is_dp=True", sharding, ["row", "replicated"])
        return Sharding.REPLICATED
    return Sharding(check_choice("sharding", sharding, [member.value for member in Sharding]))


def _parse_gradients_op(gradients_op: object) -> str:
    """Returns the value of an `All2allGradientsOp`, which may be passed as the member or as its value."""
    allowed = [member.value for member in All2allGradientsOp]
    return check_choice("all2all_gradients_op", getattr(gradients_op, "value", gradients_op), allowed)


def _compute_rows_per_rank(capacities: TierCapacities, sharding: Sharding) -> Optional[int]:
    """Returns the row count of Ascend mx_rec's variable on each rank, or None if no vocabulary size is set."""
    if capacities.total is None or sharding is Sharding.REPLICATED:
        return capacities.total
    return -(-capacities.total // get_rank_size())


def _build_table_needs(config: TableConfig, ids_per_batch: object, skew: object) -> TableNeeds:
    return TableNeeds(
        name=config.name,
        dim=config.dim,
        rows=config.vocabulary_size or config.capacities.total,
        ids_per_batch=check_integer("ids_per_batch", ids_per_batch, 0),
        skew=check_number("skew", skew, 0, 10),
        sharding=config.sharding.value,
        row_bits=8 * tf.as_dtype(config.row_dtype).size,
        value_bits=8 * tf.as_dtype(config.value_dtype).size,
    )


@tf.autograph.experimental.do_not_convert()
def create_table(
    key_dtype: DType,
    dim: Union[int, TensorShape],
    name: str,
    emb_initializer: object,
    device_vocabulary_size: int = 1,
    host_vocabulary_size: int = 0,
    ssd_vocabulary_size: int = 0,
    ssd_data_path: Union[_Path, Sequence[_Path], None] = None,
    is_save: bool = True,
    is_dp: bool = False,
    init_param: float = 1.0,
    all2all_gradients_op: str = "sum_gradients",
    enable_merge: bool = False,
    padding_keys: Union[_Key, Sequence[_Key], None] = None,
    padding_keys_mask: bool = False,
    padding_keys_len: Optional[int] = None,
    value_dtype: DType = tf.float32,
    shard_num: int = 1,
    fusion_optimizer_var: bool = True,
    hashtable_threshold: int = 0,
    policy: object = None,
    sharding: str = "row",
    row_dtype: DType = tf.float32,
    ids_per_batch: int = DEFAULT_IDS_PER_BATCH,
    skew: float = 1.0,
) -> Table:
    """Creates an embedding table that grows as training inserts keys. Like a variable, it belongs to its graph.

    The vocabulary sizes count rows over all ranks. The last tier grows past its size, with one warning.

    Args:
        key_dtype: tf.int64, tf.int32 or tf.string. Keys are stored as int64; a string's key is its fingerprint.
        dim: The length of a row, from 1 to 65,536.
        name: Up to 100 letters, digits and underscores. Dots are removed.
        emb_initializer: A zeros, ones, constant, random-uniform, random-normal, truncated-normal or variance-scaling
            initializer of TensorFlow or Keras.
        device_vocabulary_size: The capacity of the device cache. The default sets none.
        host_vocabulary_size: The capacity of host memory. The default sets none.
        ssd_vocabulary_size: The capacity of the SSD tier. Above 0, rows beyond `host_vocabulary_size` go to SSD.
        ssd_data_path: The directory or directories of the SSD tier. The default is the working directory.
        is_save: Whether checkpoints include the table.
        is_dp: True is the same as `sharding="replicated"`.
        init_param: Multiplies the initializer's values. It is from -10 to 10.
        all2all_gradients_op: How the ranks' gradients for a key are combined: "sum_gradients" or
            "sum_gradients_and_div_by_ranksize".
        enable_merge: Selects the merged table when a checkpoint of Ascend mx_rec is restored.
        padding_keys: One key or a list of up to 4,096. Training never changes their rows, and bags exclude them.
        padding_keys_mask: Accepted for Ascend mx_rec's scripts; it has no effect.
        padding_keys_len: Accepted for Ascend mx_rec's scripts; it has no effect.
        value_dtype: The type of lookup results and gradients: tf.float32, tf.float16 or tf.bfloat16.
        shard_num: Accepted for Ascend mx_rec's scripts; it has no effect.
        fusion_optimizer_var: Accepted for Ascend mx_rec's scripts; it has no effect.
        hashtable_threshold: Accepted for Ascend mx_rec's scripts; it has no effect.
        policy: A `ShowClick`, a `KeyLimit`, a `BloomFilter`, or a list with at most one of each.
        sharding: "row", "table", "column", "replicated", or "auto" to let the planner choose.
        row_dtype: The type of the rows in host memory and on SSD: tf.float32, tf.float16 or tf.bfloat16.
        ids_per_batch: For the planner, the number of ids that each rank looks up in a step.
        skew: For the planner, the exponent of the power law that the keys' frequencies follow.

    Returns:
        The default graph's table of that name if there is one, and otherwise a new table. An eager program always gets
        a new table.

    Raises:
        OSError: If mx_rec is not running.
        ValueError: If an argument is invalid, or differs from that of the existing table of the same name.
    """
    ConfigInitializer.get_instance()  # raises before `init`
    check_flag("enable_merge", enable_merge)
    check_flag("fusion_optimizer_var", fusion_optimizer_var)
    check_integer("shard_num", shard_num, 1, 8192)
    check_integer("hashtable_threshold", hashtable_threshold, 0)
    gradients_op = _parse_gradients_op(all2all_gradients_op)
    dim = _parse_dim(dim)
    init_param = check_number("init_param", init_param, -10, 10)
    capacities = _parse_capacities(device_vocabulary_size, host_vocabulary_size, ssd_vocabulary_size)
    table_sharding = _parse_sharding(sharding, is_dp)
    rows_per_rank = _compute_rows_per_rank(capacities, table_sharding)
    config = TableConfig(
        name=_parse_table_name(name),
        key_dtype=_parse_dtype("key_dtype", key_dtype, _KEY_DTYPES),
        dim=dim,
        initializer=parse_initializer(emb_initializer, dim, init_param, rows_per_rank),
        init_param=init_param,
        capacities=capacities,
        ssd_directories=_parse_ssd_directories(ssd_data_path) if ssd_vocabulary_size else (),
        is_save=check_flag("is_save", is_save),
        sharding=table_sharding,
        all2all_gradients_op=gradients_op,
        padding_keys=_parse_padding_keys(padding_keys, key_dtype),
        policy=parse_policy(policy),
        value_dtype=_parse_dtype("value_dtype", value_dtype, _FLOAT_DTYPES),
        row_dtype=_parse_dtype("row_dtype", row_dtype, _FLOAT_DTYPES),
        vocabulary_size=emb_initializer.row_count if isinstance(emb_initializer, RecoveredInitializer) else 0,
    )
    table = get_or_create_table(config, _build_table_needs(config, ids_per_batch, skew), emb_initializer)
    table.padding_keys_len = padding_keys_len
    table.enable_merge = enable_merge
    return table
