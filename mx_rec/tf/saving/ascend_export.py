"""`export`, for scripts that were written for Ascend mx_rec."""

import os
import secrets
from typing import Dict, Optional, Sequence

import numpy as np

from mx_rec.checkpoint import files
from mx_rec.checkpoint.commit import ASCEND_EXPORT_NAME
from mx_rec.checkpoint.discovery import open_checkpoint
from mx_rec.checkpoint.errors import translate_errors
from mx_rec.checkpoint.reader import SavedTable
from mx_rec.common.log import logger
from mx_rec.common.validation import make_argument_error
from mx_rec.tf.context import ConfigInitializer
from mx_rec.tf.saving.schedule import get_last_checkpoint


def _write_row_dict(table: SavedTable, directory: str) -> None:
    rows_by_key: Dict[np.uint64, np.ndarray] = {}
    for keys, rows in table.iterate_rows():
        rows_by_key.update(zip(keys.view(np.uint64), rows.copy()))
    path = os.path.join(directory, ASCEND_EXPORT_NAME)
    temporary_path = f"{path}.{secrets.token_hex(8)}"
    files.create_directory(directory)
    with translate_errors(path, "write"):
        with files.open_file(temporary_path, "wb") as file:
            np.save(file, np.array(rows_by_key, object))
        files.rename_file(temporary_path, path, overwrite=True)


def export(table_list: Optional[Sequence[str]] = None) -> None:
    """Writes `<table>/key-emb.npy` into the last checkpoint that was saved or restored. Any ranks may call it.

    The file is a pickled dict from key, as uint64, to row. `mxrec inspect` exports with less memory and no pickle.

    Args:
        table_list: the names of the tables in the checkpoint, or None for all.
    """
    ConfigInitializer.get_instance()  # raises unless `init` has been called
    is_name_list = isinstance(table_list, (list, tuple)) and all(isinstance(name, str) for name in table_list)
    if table_list is not None and not is_name_list:
        raise make_argument_error("table_list", table_list, "None or a list of the names of tables")
    path = get_last_checkpoint()
    if path is None:
        raise RuntimeError("export() reads the last checkpoint, but none has been saved or restored yet")
    checkpoint = open_checkpoint(path)
    for name in checkpoint.tables if table_list is None else table_list:
        if name in checkpoint.tables:
            _write_row_dict(checkpoint.tables[name], os.path.join(checkpoint.chain[0].directory, name))
        else:
            logger.warning("export() skips %r: the checkpoint's tables are %s", name, sorted(checkpoint.tables))
