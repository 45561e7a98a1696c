"""`warm_start`, and the extension of TensorFlow's warm starts to tables."""

import contextlib
import os
import re
from typing import Any, Callable, Dict, Iterator, List, Optional, Tuple

from mx_rec.checkpoint.discovery import find_checkpoint, open_checkpoint
from mx_rec.checkpoint.rank_group import RankGroup
from mx_rec.common.validation import check_path, check_string, make_argument_error
from mx_rec.runtime.context import get_runtime
from mx_rec.tf.base_table import BaseTable
from mx_rec.tf.ops.table_variable import TableVariable
from mx_rec.tf.saving.coverage import get_saveable_tables
from mx_rec.tf.saving.restore import restore_tables
from mx_rec.tf.table_scope import get_current_tables
from mx_rec.tf.types import Variable, tf

_MAX_SAVED_NAME_LENGTH = 100


def _parse_tables(tables: object) -> Dict[BaseTable, str]:
    """Returns the name in the checkpoint of each table in the argument `tables` of `warm_start`."""
    entries = [tables] if isinstance(tables, (str, BaseTable)) else tables
    allowed = "a table or its name, a list of them, or a dict from them to their names in the checkpoint"
    if not isinstance(entries, (dict, list, tuple)) or not entries:
        raise make_argument_error("tables", tables, allowed)
    known_tables = {table.table_name: table for table in get_current_tables().values()}  # the newest of each name
    saved_names: Dict[BaseTable, str] = {}
    for entry in entries:
        table = known_tables.get(entry) if isinstance(entry, str) else entry
        if not isinstance(table, BaseTable):
            raise make_argument_error("tables", tables, f"{allowed}, where the tables are {sorted(known_tables)}")
        if isinstance(entries, dict):
            saved_names[table] = check_string("a saved name", entries[entry], _MAX_SAVED_NAME_LENGTH)
        else:
            saved_names[table] = table.table_name
    return saved_names


def warm_start(checkpoint: object, tables: object) -> None:
    """Replaces the contents of tables by those in a checkpoint.

    All ranks must call it. It needs no session, and does not read the dense part.

    Args:
        checkpoint: a checkpoint's prefix, its table directory, or a directory whose latest checkpoint is to be used.
        tables: a table or its name, a list of them, or a dict from them to their names in the checkpoint.

    Raises:
        CheckpointError: if the checkpoint is missing or damaged, lacks a table, or has it with another dim.
    """
    ranks = RankGroup(get_runtime().communicator, "warm_start()")
    location = check_path("checkpoint", checkpoint)
    saved_names = {
        table: name for table, name in _parse_tables(tables).items() if not table.history.is_shared_read_only
    }
    if not saved_names:
        return
    restore_tables(ranks, ranks.run_on_root(lambda: find_checkpoint(location)), saved_names, is_warm_start=True)
    for table in saved_names:
        table.history.record_warm_start()


def _is_selected(variable: Variable, selection: object) -> bool:
    """Returns whether `vars_to_warm_start` selects it: a pattern for a name's start, or patterns and variables."""
    entries = selection if isinstance(selection, (list, tuple)) else [selection]
    if any(entry is variable for entry in entries):
        return True
    names = (variable.name, f"{variable.op.name}:0")  # with and without the variable scope
    return any(re.match(entry, name) for entry in entries if isinstance(entry, str) for name in names)


@contextlib.contextmanager
def _hide_table_variables() -> Iterator[None]:
    """Removes them from the global variables, which TensorFlow would look for in the checkpoint's dense part."""
    variables = tf.get_collection_ref(tf.GraphKeys.GLOBAL_VARIABLES)
    all_variables = list(variables)
    variables[:] = [variable for variable in variables if not isinstance(variable, TableVariable)]
    try:
        yield
    finally:
        variables[:] = all_variables


def _broadcast_argument(name: str, value: object, checkpoint_count: int) -> List[object]:
    if not isinstance(value, (list, tuple)):
        return [value] * checkpoint_count
    if len(value) != checkpoint_count:
        raise make_argument_error(name, value, f"a list of {checkpoint_count}, one for each checkpoint")
    return list(value)


def warm_start_with_tables(
    original: Callable[..., None],
    ckpt_to_initialize_from: object,
    vars_to_warm_start: object = ".*",
    var_name_to_vocab_info: Optional[object] = None,
    var_name_to_prev_var_name: Optional[object] = None,
) -> None:
    """Wraps `tf.train.warm_start`. The arguments may also be parallel lists, in which later checkpoints override."""
    arguments = {
        "ckpt_to_initialize_from": ckpt_to_initialize_from,
        "vars_to_warm_start": vars_to_warm_start,
        "var_name_to_vocab_info": var_name_to_vocab_info,
        "var_name_to_prev_var_name": var_name_to_prev_var_name,
    }
    calls: List[Tuple[Any, ...]] = [tuple(arguments.values())]
    if isinstance(ckpt_to_initialize_from, (list, tuple)):
        checkpoint_count = len(ckpt_to_initialize_from)
        calls = list(zip(*(_broadcast_argument(name, value, checkpoint_count) for name, value in arguments.items())))
    tables = get_saveable_tables(tf.get_default_graph())
    sources: Dict[str, Tuple[str, str]] = {}  # by table name: a checkpoint, and the table's name in it
    for checkpoint, selection, vocabularies, previous_names in calls:
        saved_names = dict(previous_names or {})
        for name, table in tables.items():
            if _is_selected(table.variable, selection):
                sources[name] = (os.fsdecode(checkpoint), saved_names.pop(name, name))
        dense_selection = selection
        if isinstance(selection, (list, tuple)):
            dense_selection = [entry for entry in selection if not isinstance(entry, TableVariable)]
        with _hide_table_variables():
            original(checkpoint, dense_selection, vocabularies, saved_names)
    for location in sorted({source for source, _ in sources.values()}):
        warm_start(location, {name: saved_name for name, (source, saved_name) in sources.items() if source == location})


def _list_saved_tables(location: str) -> List[str]:
    path = find_checkpoint(location)
    return list(open_checkpoint(path).tables) if path.has_table_directory() else []


def init_from_checkpoint_with_tables(
    original: Callable[..., None], ckpt_dir_or_file: str, assignment_map: Dict[str, object]
) -> None:
    """Extends `tf.train.init_from_checkpoint` to the tables that it names, and to those saved under a mapped scope."""
    location = os.fsdecode(ckpt_dir_or_file)
    dense_map = {key: target for key, target in assignment_map.items() if not isinstance(target, TableVariable)}
    saved_names = {
        target.table: key.rpartition("/")[2]
        for key, target in assignment_map.items()
        if isinstance(target, TableVariable)
    }
    scopes = tuple(
        target.lstrip("/") for target in dense_map.values() if isinstance(target, str) and target.endswith("/")
    )
    tables = get_saveable_tables(tf.get_default_graph())
    scoped_names = [name for name, table in tables.items() if table.variable.name.startswith(scopes)]
    original(ckpt_dir_or_file, dense_map)
    if scoped_names:
        available_names = _list_saved_tables(location)
        saved_names.update({tables[name]: name for name in scoped_names if name in available_names})
    if saved_names:
        warm_start(location, saved_names)
