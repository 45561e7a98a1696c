"""Resolves table names. A graph owns its tables. In an eager program a table is freed once it is unreferenced."""

import contextlib
import gc
import threading
import weakref
from typing import Dict, Iterator, List, Optional, Tuple, cast

from mx_rec.config import TableConfig, TableNeeds
from mx_rec.runtime import table as runtime_table
from mx_rec.runtime.context import Runtime
from mx_rec.runtime.registry import TableRegistry
from mx_rec.tf.context import ConfigInitializer
from mx_rec.tf.internals.graphs import get_owning_graph, is_eager_program
from mx_rec.tf.ops.graph_state import get_graph_state
from mx_rec.tf.table import Table
from mx_rec.tf.types import Graph, Variable, tensorflow, tf

MAX_TABLES = 10_000
_MIN_BYTES_TO_COLLECT = 64 << 20  # a full collection takes about as long as filling a table of this size


class _SharingState(threading.local):
    tables: Optional[Dict[str, Table]] = None


_sharing_state = _SharingState()
# The large tables that have already caused a collection, and were still referenced.
_referenced_tables: "weakref.WeakSet[runtime_table.Table]" = weakref.WeakSet()


@contextlib.contextmanager
def share_tables(tables: Dict[str, Table]) -> Iterator[None]:
    """Makes `create_table` return these tables, read-only, in the graphs that this thread builds meanwhile.

    Assignments and warm starts leave them unchanged, as a restore would replace those rows in a separate table.
    """
    previous_tables = _sharing_state.tables
    _sharing_state.tables = tables
    for table in tables.values():
        table.history.is_shared_read_only = True
    try:
        yield
    finally:
        for table in tables.values():
            table.history.is_shared_read_only = False
        _sharing_state.tables = previous_tables


def get_graph_tables(graph: Graph) -> Dict[str, Table]:
    """Returns the tables that `graph` owns or borrows, by name."""
    return {name: cast(Table, graph_table.table) for name, graph_table in get_graph_state(graph).tables.items()}


def get_current_tables() -> Dict[str, Table]:
    """Returns the default graph's tables, or all those of an eager program, by unique name."""
    if is_eager_program():
        return cast(Dict[str, Table], ConfigInitializer.get_instance().runtime.eager_registry.get_tables())
    return get_graph_tables(tf.get_default_graph())


def get_dense_and_sparse_variable() -> Tuple[List[Variable], List[Variable]]:
    """Returns the default graph's trainable variables, and its tables' variables in order of creation.

    In an eager program the first list is empty, because TensorFlow keeps none, and the second covers all tables.
    """
    dense_variables = [] if is_eager_program() else tf.trainable_variables()
    return dense_variables, [table.variable for table in get_current_tables().values()]


def _collect_unreferenced_tables(runtime: Runtime, graph: Optional[Graph]) -> None:
    """Runs the garbage collector for large tables: a graph is a reference cycle, and Python cannot see their size."""
    large_tables = weakref.WeakSet(
        table
        for table in cast(List[Table], list(runtime.live_tables.copy()))
        if graph is None or table.graph is not graph  # the graph that is being built refers to its tables
        if table.storage.host_byte_count >= _MIN_BYTES_TO_COLLECT and table not in _referenced_tables
    )
    if large_tables:
        gc.collect()
        _referenced_tables.update(large_tables)


def _check_table_count(registry: TableRegistry) -> None:
    if len(registry) >= MAX_TABLES:
        gc.collect()
    if len(registry) >= MAX_TABLES:
        raise ValueError(f"a graph or an eager program can have {MAX_TABLES} tables; let several features share one")


def _check_first_trace(name: str) -> None:
    """Applies to tables the rule that a tf.function may create variables in its first trace only."""
    try:
        tensorflow.Variable(0, trainable=False)
    except ValueError as error:
        raise ValueError(
            f"create_table(name={name!r}) runs in every trace of a tf.function, and each would get a new, empty table; "
            "create the table outside the function, or on its first call only"
        ) from error


def _check_same_config(table: Table, config: TableConfig) -> None:
    if table.is_closed:
        raise ValueError(f"name={config.name!r} belongs to a closed table of the default graph; build a new graph")
    for field, existing, requested in zip(config._fields, table.config, config):
        if existing != requested:
            raise ValueError(
                f"name={config.name!r} belongs to a table whose {field} is {existing!r}, and not {requested!r}"
            )


def _create_table(config: TableConfig, needs: TableNeeds, emb_initializer: object, graph: Optional[Graph]) -> Table:
    settings = ConfigInitializer.get_instance()
    runtime = settings.runtime
    registry = runtime.eager_registry if graph is None else get_graph_state(graph).registry
    _check_table_count(registry)
    _collect_unreferenced_tables(runtime, graph)
    return Table(config, needs, emb_initializer, runtime, registry, graph, settings.use_dynamic_expansion)


def get_or_create_table(config: TableConfig, needs: TableNeeds, emb_initializer: object) -> Table:
    """Returns the default graph's table of that name if there is one. An eager program always gets a new table."""
    if is_eager_program():
        if not tf.executing_eagerly():
            _check_first_trace(config.name)
        return _create_table(config, needs, emb_initializer, None)
    graph = get_owning_graph(tf.get_default_graph())
    graph_table = get_graph_state(graph).tables.get(config.name)
    if graph_table is not None:
        existing_table = cast(Table, graph_table.table)
        _check_same_config(existing_table, config)
        return existing_table
    table = (_sharing_state.tables or {}).get(config.name)
    if table is None or table.config != config:
        table = _create_table(config, needs, emb_initializer, graph)
    table.add_to_graph(graph)
    return table
