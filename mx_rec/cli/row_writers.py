"""Writes a saved table's keys and rows in formats that other tools read, one block at a time."""

import os
import zipfile
from typing import Callable, Dict

import numpy as np

from mx_rec.checkpoint import staging
from mx_rec.checkpoint.errors import CheckpointError, translate_errors
from mx_rec.checkpoint.reader import SavedTable


def _write_npz(table: SavedTable, path: str) -> int:
    row_count = sum(keys.size for keys, _ in table.iterate_rows())  # an array's header precedes its values
    arrays = [("keys", "<i8", (row_count,)), ("rows", "<f4", (row_count, table.entry.dim))]
    with zipfile.ZipFile(path, "w") as archive:
        for index, (name, dtype, shape) in enumerate(arrays):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array_header_1_0(file, {"descr": dtype, "fortran_order": False, "shape": shape})
                for keys_and_rows in table.iterate_rows():
                    file.write(keys_and_rows[index].tobytes())
    return row_count


def _write_parquet(table: SavedTable, path: str) -> int:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise CheckpointError("Parquet files need the pyarrow package; install it, or export to .npz") from error
    dim = table.entry.dim
    schema = pyarrow.schema([("key", pyarrow.int64()), ("row", pyarrow.list_(pyarrow.float32(), dim))])
    row_count = 0
    with pyarrow.parquet.ParquetWriter(path, schema, use_dictionary=False) as writer:
        for keys, rows in table.iterate_rows():
            columns = [pyarrow.array(keys), pyarrow.FixedSizeListArray.from_arrays(rows.reshape(-1), dim)]
            writer.write_table(pyarrow.Table.from_arrays(columns, schema=schema))
            row_count += keys.size
    return row_count


WRITERS_BY_SUFFIX: Dict[str, Callable[[SavedTable, str], int]] = {".parquet": _write_parquet, ".npz": _write_npz}


def get_suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def write_rows(table: SavedTable, path: str) -> int:
    """Writes the keys and rows of `table`, and returns the row count. The file appears only when it is complete.

    Args:
        table: A table of an open checkpoint.
        path: A local file that does not exist yet. Its suffix selects the format.

    Raises:
        CheckpointError: If the file exists or cannot be written.
    """
    directory = os.path.dirname(path)
    if os.path.exists(path):
        raise CheckpointError(f"{path} exists already; export to a new file")
    if not os.path.isdir(directory or "."):
        raise CheckpointError(f"could not write {path}: its directory does not exist")
    with translate_errors(path, "write"), staging.create_temporary_directory(
        directory, staging.EXPORTING_PREFIX
    ) as temporary_directory:
        temporary_path = os.path.join(temporary_directory, "rows")
        row_count = WRITERS_BY_SUFFIX[get_suffix(path)](table, temporary_path)
        os.rename(temporary_path, path)
    return row_count
