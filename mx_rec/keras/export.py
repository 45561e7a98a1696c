"""Exports a model with tables as a SavedModel that uses only built-in ops."""

import contextlib
import threading
import weakref
from typing import Dict, Iterator, Optional

import numpy as np

from mx_rec.checkpoint.rank_group import RankGroup
from mx_rec.keras.internals import keras, trace_op_types
from mx_rec.keras.saving import Destination, coordinate_save
from mx_rec.tf.features import Feature
from mx_rec.tf.initialize import get_or_start_runtime
from mx_rec.tf.internals.eager import get_function_depth, track_child
from mx_rec.tf.saving.export_table import (
    Columns,
    create_blank_row,
    create_hash_table,
    find_rows,
    import_keys,
    iterate_local_columns,
)
from mx_rec.tf.table import Table
from mx_rec.tf.types import Operation, Tensor, tensorflow, tf


def _gather_columns(table: Table) -> Columns:
    """Returns the blank row, which on rank 0 is followed by the rows of all ranks."""
    table.sharded_table.ensure_declarations_match()
    ranks = RankGroup(get_or_start_runtime().communicator, "exporting a model")
    blank_row = create_blank_row(table.storage, None)
    blocks = [{name: values if ranks.rank == 0 else values[:0] for name, values in blank_row.items()}]
    with table.storage.pause_tier_movement():
        ranks.run_on_all_ranks(lambda: blocks.extend(iterate_local_columns(table.sharded_table, None)))

    def gather_column(name: str) -> np.ndarray:
        values = np.concatenate([block.pop(name) for block in blocks]).reshape(-1)
        parts = [values if rank == 0 else values[:0] for rank in range(ranks.size)]
        gathered = ranks.communicator.all_to_all(ranks.operation_name, parts).values
        return blank_row[name] if ranks.rank else gathered.reshape(-1, *blank_row[name].shape[1:])

    return {name: gather_column(name) for name in blank_row}


class ExportedTable(tensorflow.saved_model.experimental.TrackableResource):
    """A table in a SavedModel: variables with the keys and rows, and a hash table that is filled on loading.

    Args:
        table: The table to copy. All ranks must construct the copy together.
    """

    def __init__(self, table: Table) -> None:
        super().__init__("CPU")
        with tf.init_scope(), tf.device("/device:CPU:0"):
            self._variables = {
                name: tensorflow.Variable(values, False, name=name) for name, values in _gather_columns(table).items()
            }
            self._resource_handle = self._create_resource()
        for name, variable in self._variables.items():
            track_child(self, variable, name)

    def _create_resource(self) -> Tensor:
        return create_hash_table()

    def _initialize(self) -> Operation:
        return import_keys(self.resource_handle, self._variables["keys"])

    def look_up_rows(self, feature: Feature, default_row: Optional[Tensor]) -> Tensor:
        """Returns a row for each id or bag of `feature`. An unknown key reads `default_row`, or zeros."""
        dim = self._variables["rows"].shape[1]
        rows = find_rows(self.resource_handle, self._variables, feature.ids, feature.bags, default_row)
        outer_shape = feature.ids.shape if feature.bags is None else feature.bags.static_shape
        rows.set_shape(outer_shape.concatenate([dim]))
        return rows


class _ThreadState(threading.local):
    archive: Optional[keras.export.ExportArchive] = None  # the one that is being written
    exported_tables: Dict[Table, ExportedTable]  # those of `archive`


_thread_state = _ThreadState()
_written_archives: "weakref.WeakSet[keras.export.ExportArchive]" = weakref.WeakSet()  # only those with tables


def get_exported_table(table: Table) -> Optional[ExportedTable]:
    """Returns the copy of `table` that a lookup must read if it is traced for an export, and otherwise None.

    A nested `tf.function` gets None too, because it would cache the trace and read the copy after the export.
    """
    if _thread_state.archive is None or get_function_depth() > 1:
        return None
    exported_tables = _thread_state.exported_tables
    if table not in exported_tables:
        exported_tables[table] = ExportedTable(table)
        _thread_state.archive.track(exported_tables[table])
    return exported_tables[table]


@contextlib.contextmanager
def coordinate_export(archive: keras.export.ExportArchive, destination: Destination) -> Iterator[Destination]:
    """Traces the endpoints of `archive` with copies of their tables, and then acts as `coordinate_save`.

    Raises:
        ValueError: If the export would contain stale rows, or an op of mx_rec.
    """
    if archive in _written_archives:
        raise ValueError("this ExportArchive holds its tables as they were when it was first written; make a new one")
    _thread_state.archive = archive
    _thread_state.exported_tables = {}
    try:
        if any(op_type.startswith("MxRec") for op_type in trace_op_types(archive)):
            raise ValueError(
                "an export cannot read a table from a tf.function inside the model, from an endpoint that has been "
                "called already, or without an mx_rec.keras.Embedding; call the layer from a plain function"
            )
        with coordinate_save(archive, destination) as local_destination:
            yield local_destination
    finally:
        if _thread_state.exported_tables:
            _written_archives.add(archive)
        _thread_state.archive = None
        _thread_state.exported_tables = {}
