"""Determines which tables and which dense variables a Saver covers."""

import re
import weakref
from typing import Dict, List, NamedTuple, Optional, Tuple

from mx_rec.checkpoint.manifest import TABLE_NAME_PATTERN
from mx_rec.tf.internals.saver import PlaceholderSaveable, Saveable, VarList, list_default_saveables
from mx_rec.tf.ops.graph_state import get_graph_state
from mx_rec.tf.ops.table_variable import TableVariable
from mx_rec.tf.table import Table
from mx_rec.tf.table_scope import get_graph_tables
from mx_rec.tf.types import Graph, Session, tf

TablesBySavedName = Dict[str, Table]


class _Coverage(NamedTuple):
    table_names: Optional[Dict[str, str]] = None  # by name in the checkpoint; None for all tables of the graph
    has_dense_variables: bool = True


_coverage_by_saver: "weakref.WeakKeyDictionary[tf.train.Saver, _Coverage]" = weakref.WeakKeyDictionary()


def flatten_var_list(var_list: VarList) -> List[Saveable]:
    entries = var_list.values() if isinstance(var_list, dict) else var_list or ()
    return [item for entry in entries for item in (entry if isinstance(entry, (list, tuple)) else [entry])]


def list_keyed_entries(var_list: VarList) -> List[Tuple[Optional[str], Saveable]]:
    """Returns each entry with its key, which is None unless `var_list` is a dict."""
    return list(var_list.items()) if isinstance(var_list, dict) else [(None, entry) for entry in var_list or ()]


def exclude_entries(var_list: VarList, excluded_entries: List[Saveable]) -> VarList:
    excluded_ids = set(map(id, excluded_entries))
    if isinstance(var_list, dict):
        return {key: entry for key, entry in var_list.items() if id(entry) not in excluded_ids}
    return [entry for entry in var_list if id(entry) not in excluded_ids]


def _exclude_tables(var_list: VarList) -> VarList:
    table_variables = [entry for entry in flatten_var_list(var_list) if isinstance(entry, TableVariable)]
    return exclude_entries(var_list, table_variables)


def _is_renaming_key(key: object, variable: TableVariable) -> bool:
    """Returns False for a variable name, which programs also use as a key, with a scope or a suffix."""
    return isinstance(key, str) and key != variable.op.name and bool(re.fullmatch(TABLE_NAME_PATTERN, key))


def _find_listed_tables(var_list: VarList) -> Dict[str, str]:
    """Returns the names of the tables whose variables are in `var_list`, by name in the checkpoint."""
    entries = [(key, entry) for key, entry in list_keyed_entries(var_list) if isinstance(entry, TableVariable)]
    table_names = {str(key): variable.table_name for key, variable in entries if _is_renaming_key(key, variable)}
    renamed_tables = set(table_names.values())
    for _, variable in entries:
        name = variable.table_name
        if name not in renamed_tables and table_names.setdefault(name, name) != name:
            raise ValueError(f"var_list saves both table {name!r} and {table_names[name]!r} as {name!r}")
    return table_names


def _find_implied_tables(var_list: VarList) -> Dict[str, str]:
    """Returns all tables that exist so far if `var_list` has all trainable variables, and otherwise none."""
    entries = flatten_var_list(var_list)
    graph = next((entry.graph for entry in entries if hasattr(entry, "graph")), tf.get_default_graph())
    with graph.as_default():
        model_variables = tf.trainable_variables() or tf.global_variables()
    if set(map(id, model_variables)) <= set(map(id, entries)):
        return {name: name for name in get_graph_state(graph).tables}
    return {}


def register_saver(saver: tf.train.Saver, var_list: VarList) -> VarList:
    """Records which tables the Saver covers, and returns the `var_list` that is left for TensorFlow."""
    table_names: Optional[Dict[str, str]]
    if var_list is None:
        table_names = None
        dense_var_list = _exclude_tables(list_default_saveables())
        has_tables = bool(get_graph_state().tables)
    elif isinstance(var_list, (dict, list, tuple, set)):
        table_names = _find_listed_tables(var_list) or _find_implied_tables(var_list)
        dense_var_list = _exclude_tables(var_list)
        has_tables = bool(table_names)
    else:
        table_names = {}
        dense_var_list = var_list
        has_tables = False
    has_only_tables = has_tables and not dense_var_list
    _coverage_by_saver[saver] = _Coverage(table_names, has_dense_variables=not has_only_tables)
    return [PlaceholderSaveable()] if has_only_tables else dense_var_list


def is_registered(saver: tf.train.Saver) -> bool:
    """Returns False for a Saver that was imported with a graph, or built before `init`."""
    return saver in _coverage_by_saver


def has_dense_variables(saver: tf.train.Saver) -> bool:
    return _coverage_by_saver.get(saver, _Coverage()).has_dense_variables


def get_covered_tables(saver: tf.train.Saver, session: Optional[Session]) -> TablesBySavedName:
    graph = getattr(session, "graph", None)
    if graph is None:
        return {}
    return get_saveable_tables(graph, _coverage_by_saver.get(saver, _Coverage()).table_names)


def get_saveable_tables(graph: Graph, table_names: Optional[Dict[str, str]] = None) -> TablesBySavedName:
    """Returns the tables with `is_save` among `table_names` (by name in the checkpoint), or among all of `graph`."""
    tables = get_graph_tables(graph)
    if not tables:
        return {}
    if table_names is None:
        table_names = {name: name for name in tables}
    return {saved_name: tables[name] for saved_name, name in sorted(table_names.items()) if tables[name].is_save}
