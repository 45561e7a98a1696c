"""Reads checkpoints in the layout of Ascend mx_rec: a directory per table, with raw arrays in `slice.data` files."""

import contextlib
import functools
import json
import os
import re
from typing import Dict, Iterator, List, NamedTuple, Sequence, Tuple

import numpy as np

from mx_rec.checkpoint import files
from mx_rec.checkpoint.errors import CheckpointError, make_corruption_error
from mx_rec.checkpoint.manifest import TableEntry, TableProgress
from mx_rec.checkpoint.paths import MANIFEST_NAME, CheckpointPath
from mx_rec.checkpoint.reader import BlockReader, ChainEntry, Checkpoint, SavedTable, TableIncrement
from mx_rec.common.limits import MAX_DIM, NO_KEY
from mx_rec.numerics.update_rules import OptimizerState
from mx_rec.storage.blocks import BLOCK_BYTES, Block, BlockKind, compute_entry_bytes

# For each optimizer, by array directory: the name of the state vector, and its default initial value in Ascend mx_rec,
# which the table's optimizer replaces.
_OPTIMIZER_ARRAYS: Sequence[Dict[str, Tuple[str, float]]] = (
    {"LazyAdam_momentum": ("momentum", 0.0), "LazyAdam_velocity": ("velocity", 0.0)},
    {"ftrl_accum": ("accum", 0.1), "ftrl_linear": ("linear", 0.0)},
    {"Adagrad_accumulator": ("accumulator", 0.9)},
)
_MAX_INDEX_BYTES = 16 << 20


class _AscendIncrement(NamedTuple):
    dim: int
    optimizer_state: OptimizerState
    reader: BlockReader


def _get_data_path(table_directory: str, array_name: str) -> str:
    return os.path.join(table_directory, array_name, "slice.data")


def _read_shape(table_directory: str, array_name: str, axis_count: int, item_bytes: int) -> List[int]:
    """Returns the shape in the array's attribute file, after checking it against the size of the data file."""
    path = os.path.join(table_directory, array_name, "slice.attribute")
    attribute_bytes = 8 * (axis_count + 1)
    data = files.read_file(path, attribute_bytes)
    *shape, stated_item_bytes = np.frombuffer(data, "<i8").tolist() if len(data) == attribute_bytes else [0]
    if stated_item_bytes != item_bytes or shape[0] < 0 or not all(1 <= dim <= MAX_DIM for dim in shape[1:]):
        raise make_corruption_error(path, f"it should hold {axis_count} valid size(s) and then {item_bytes}, as int64s")
    files.check_size(_get_data_path(table_directory, array_name), shape[0] * shape[-1] ** (axis_count - 1) * item_bytes)
    return shape


def _read_blocks(table_directory: str, array_names: Sequence[str], key_count: int, dim: int) -> Iterator[Block]:
    max_block_size = max(BLOCK_BYTES // compute_entry_bytes(0, dim * len(array_names)), 1)
    paths = [_get_data_path(table_directory, name) for name in ("key", *array_names)]
    with contextlib.ExitStack() as stack:
        key_file, *vector_files = [stack.enter_context(files.open_for_reading(path)) for path in paths]
        for start in range(0, key_count, max_block_size):
            size = min(max_block_size, key_count - start)
            keys = np.frombuffer(files.read_exactly(key_file, 8 * size), "<i8")
            vectors = [np.frombuffer(files.read_exactly(file, 4 * size * dim), "<f4") for file in vector_files]
            block = Block.from_keys(keys, values=np.concatenate([vector.reshape(size, dim) for vector in vectors], 1))
            is_key = keys != NO_KEY
            yield block if is_key.all() else block.select(is_key)


def _open_increment(table_directory: str) -> _AscendIncrement:
    (key_count,) = _read_shape(table_directory, "key", axis_count=1, item_bytes=8)
    names = set(files.list_directory(table_directory))
    optimizer_arrays = next((arrays for arrays in _OPTIMIZER_ARRAYS if not names.isdisjoint(arrays)), {})
    array_names = ["embedding", *optimizer_arrays]
    _, dim = _read_shape(table_directory, "embedding", axis_count=2, item_bytes=4)
    for array_name in array_names:
        if _read_shape(table_directory, array_name, axis_count=2, item_bytes=4) != [key_count, dim]:
            reason = f"it should hold {key_count} vectors of dim {dim}, one for each key"
            raise make_corruption_error(_get_data_path(table_directory, array_name), reason)
    reader = BlockReader(
        kind=BlockKind.ROWS,
        owner_rank=None,
        key_count=key_count,
        byte_count=key_count * compute_entry_bytes(0, dim * len(array_names)),
        check_size=lambda: None,  # `_read_shape` has checked it
        read_blocks=functools.partial(_read_blocks, table_directory, array_names, key_count, dim),
    )
    return _AscendIncrement(dim, tuple(optimizer_arrays.values()), reader)


def _read_delta_chain(path: CheckpointPath) -> List[str]:
    """Returns the directories of a delta and of the saves before it, back to a full one."""
    index_path = os.path.join(path.directory, "model_index.json")
    data = files.read_file(index_path, _MAX_INDEX_BYTES)
    try:
        saves = [(int(save["global_step"]), save["type"] == "delta") for save in json.loads(data)]
    except (ValueError, TypeError, KeyError, RecursionError, OverflowError) as error:
        reason = "it is not a list of saves, each with a type and a global_step"
        raise make_corruption_error(index_path, reason) from error
    step_match = re.search(r"-(\d+)$", path.name)
    requested_save = (int(step_match[1]) if step_match else -1, True)
    if requested_save in saves:
        chain = []
        for step, is_delta in reversed(saves[: saves.index(requested_save) + 1]):
            chain.append(CheckpointPath(path.directory, f"{path.series.name}-{step}").get_table_directory(is_delta))
            if not is_delta:
                return chain
    raise CheckpointError(f"{index_path} does not list {path.get_table_directory(is_delta=True)} after a full save")


def _list_tables(directory: str) -> List[str]:
    def is_table(name: str) -> bool:
        path = os.path.join(directory, name)
        return files.is_directory(path) and not {"key", "embedding"}.isdisjoint(files.list_directory(path))

    return list(filter(is_table, files.list_directory(directory)))


def _make_missing_tables_error(path: CheckpointPath) -> CheckpointError:
    if not path.exists():
        return CheckpointError(f"there is no checkpoint {path.prefix}; a checkpoint's path is like run/model-100")
    full_directory, delta_directory = path.table_directories
    directory = delta_directory if files.exists(delta_directory) else full_directory
    if files.exists(directory):
        reason = f"{os.path.join(directory, MANIFEST_NAME)} is missing"
    else:
        reason = f"{directory} is missing; tf.train.init_from_checkpoint loads only dense variables"
    return CheckpointError(f"the checkpoint {path.prefix} has no tables: {reason}")


def _open_table(name: str, chain: List[str]) -> SavedTable:
    # A delta need not hold a table that has not changed.
    delta_directories = [
        directory for directory in chain[:-1] if not files.exists(directory) or name in _list_tables(directory)
    ]
    increments = [_open_increment(os.path.join(directory, name)) for directory in (*delta_directories, chain[-1])]
    full = increments[-1]
    if any(increment.dim != full.dim or increment.optimizer_state != full.optimizer_state for increment in increments):
        reason = f"table {name!r} has another dim or optimizer than in the saves before it"
        raise make_corruption_error(chain[0], reason)
    entry = TableEntry(
        name=name,
        dim=full.dim,
        optimizer_state=full.optimizer_state,
        metadata_word_count=0,
        row_count=full.reader.key_count,
        pending_key_count=0,
        progress=TableProgress(),
        shard_files=[],
    )
    return SavedTable(entry, [TableIncrement(1, [increment.reader]) for increment in increments])


def open_ascend_checkpoint(path: CheckpointPath) -> Checkpoint:
    """Opens a checkpoint that has no manifest. Raises CheckpointError if it has no tables in this layout either."""
    full_directory, delta_directory = path.table_directories
    if _list_tables(full_directory):
        chain = [full_directory]
    elif _list_tables(delta_directory):
        chain = _read_delta_chain(path)
    else:
        raise _make_missing_tables_error(path)
    tables = {name: _open_table(name, chain) for name in _list_tables(chain[-1]) or _list_tables(chain[0])}
    return Checkpoint(path.prefix, path.prefix, [ChainEntry(directory, None) for directory in chain], tables)


def check_no_ascend_ssd_files(ssd_directories: Sequence[str]) -> None:
    """Raises if Ascend mx_rec has left rows in an SSD directory, which a restore would silently lose."""
    for directory in ssd_directories:
        for name in files.list_directory(directory):
            if name.startswith("ssd_sparse_model_rank_"):
                raise CheckpointError(
                    f"{os.path.join(directory, name)} holds rows from Ascend mx_rec's SSD tier, which cannot be read; "
                    "move it away to restore only the rows that were in memory"
                )
