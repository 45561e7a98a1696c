"""Makes `tf.train.Checkpoint` save and restore the tables that it can reach, in an eager program.

TensorFlow saves a short marker for each table, and matches it to an object as it does a variable. The rows are saved
in the checkpoint's table directory.
"""

import collections
import secrets
import weakref
from typing import Callable, Counter, Dict, List, Optional, TypeVar

from mx_rec.checkpoint import retention
from mx_rec.checkpoint.errors import CheckpointError
from mx_rec.checkpoint.paths import CheckpointPath
from mx_rec.checkpoint.rank_group import RankGroup
from mx_rec.checkpoint.save import save_tables
from mx_rec.common.validation import check_path
from mx_rec.distributed.launcher import get_rank_id
from mx_rec.runtime.context import get_runtime
from mx_rec.tf.base_table import BaseTable, ObjectCheckpointer
from mx_rec.tf.internals.eager import list_saved_objects, read_python_states
from mx_rec.tf.internals.graphs import is_eager_program
from mx_rec.tf.saving import guards, management
from mx_rec.tf.saving.gfile import convert_to_os_errors
from mx_rec.tf.saving.restore import restore_tables
from mx_rec.tf.types import Tensor, TensorLike, tf

_MARKER_PREFIX = "mx_rec table"
_MAX_STEM_LENGTH = 90  # of a saved name with a numeric suffix

_Status = TypeVar("_Status")


def _list_saveable_tables(saver: object) -> List[BaseTable]:
    return [item for item in list_saved_objects(saver) if isinstance(item, BaseTable) and item.is_save]


def _assign_saved_names(tables: List[BaseTable]) -> Dict[str, BaseTable]:
    """Returns the tables by name in the checkpoint. Of tables that share a name, all but the first get a suffix."""
    reserved_names = {table.table_name for table in tables}
    saved_tables: Dict[str, BaseTable] = {}
    suffixes: Counter[str] = collections.Counter()
    for table in tables:
        name = table.table_name
        while name in saved_tables or (name != table.table_name and name in reserved_names):
            suffixes[table.table_name] += 1
            name = f"{table.table_name[:_MAX_STEM_LENGTH]}_{suffixes[table.table_name]}"
        saved_tables[name] = table
    return saved_tables


class TableObjectCheckpointer(ObjectCheckpointer):
    """The process-wide state and the callbacks of object-based checkpoints."""

    def __init__(self) -> None:
        self._saved_names: weakref.WeakKeyDictionary[BaseTable, str] = weakref.WeakKeyDictionary()  # in the last save
        self._paths_by_marker: Dict[bytes, CheckpointPath] = {}  # an object may be matched long after `restore`

    def serialize_table(self, table: BaseTable) -> str:
        name = self._saved_names.get(table, table.table_name)
        return f"{_MARKER_PREFIX} {secrets.token_hex(8)} {name}" if table.is_save else ""

    def deserialize_table(self, table: BaseTable, value: bytes) -> None:
        if not (value and table.is_save):
            return
        if value not in self._paths_by_marker:
            raise CheckpointError(f"the checkpoint has no table at the position of {table.table_name!r}")
        saved_name = value.decode().rpartition(" ")[2]
        ranks = RankGroup(table.runtime.communicator, "Checkpoint.restore()")
        restore_tables(ranks, self._paths_by_marker[value], {table: saved_name})
        table.history.record_warm_start()

    def save_objects(self, saver: object, prefix: TensorLike, write: Callable[[TensorLike], Tensor]) -> Tensor:
        """Saves the tables that a TrackableSaver reaches. `write(prefix)` is its built-in `save`."""
        if not is_eager_program():
            guards.check_object_checkpoint_in_graph_mode()
            return write(prefix)
        tables = _assign_saved_names(_list_saveable_tables(saver))
        if not tables:
            return write(prefix)
        if not tf.executing_eagerly():
            raise RuntimeError("a checkpoint with tables cannot be written inside a tf.function")
        self._saved_names.update({table: name for name, table in tables.items()})
        path = CheckpointPath.from_prefix(check_path("file_prefix", prefix))
        ranks = RankGroup(get_runtime().communicator, "Checkpoint.save()")

        def save_dense(dense_prefix: str) -> None:
            with convert_to_os_errors():
                write(dense_prefix)

        with management.manage_object_checkpoint(ranks, saver, path):
            save_tables(ranks, path, dict(sorted(tables.items())), save_dense)
        return tf.constant(path.prefix)

    def restore_objects(self, saver: object, prefix: Optional[str], read: Callable[[], _Status]) -> _Status:
        """Records the checkpoint's markers, and calls `read`, which is a TrackableSaver's built-in `restore`."""
        if prefix is None or not tf.executing_eagerly():
            return read()
        for marker in read_python_states(prefix).values():
            if marker.startswith(_MARKER_PREFIX.encode()):
                self._paths_by_marker[marker] = CheckpointPath.from_prefix(prefix)
        for table in _list_saveable_tables(saver):
            if not (table.history.is_initialized or table.size()):
                table.history.skipped_checkpoint = prefix  # until its rows are restored
        return read()

    def prune_checkpoints(self, prefixes: List[str]) -> None:
        """Deletes the tables of the checkpoints that a CheckpointManager has pruned."""
        paths = [path for path in map(CheckpointPath.from_prefix, prefixes) if path.has_table_directory()]
        if paths and get_rank_id() == 0:
            retention.delete_pruned_tables(paths[0], paths)
