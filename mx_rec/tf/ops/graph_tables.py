"""Adds tables to graphs, and checks that a graph which trains on a table's rows also updates them."""

import weakref
from typing import List

from mx_rec.common.log import logger
from mx_rec.common.process import process_settings
from mx_rec.storage.device.table import DeviceCachedTable
from mx_rec.tf.base_table import BaseTable
from mx_rec.tf.internals.graphs import get_owning_graph, isolated_scope, require_graph_mode
from mx_rec.tf.ops.addresses import AddressTensors
from mx_rec.tf.ops.ancestry import get_parents, get_training_ops, iterate_ancestors
from mx_rec.tf.ops.bridge import Check, OpBinding, OpMode
from mx_rec.tf.ops.device_variable import DeviceVariable
from mx_rec.tf.ops.graph_state import GraphTable, get_graph_state
from mx_rec.tf.ops.op_builder import build_op
from mx_rec.tf.ops.table_variable import TableVariable
from mx_rec.tf.types import Graph, Operation, tf

_tables_reported_as_untrained: "weakref.WeakSet[GraphTable]" = weakref.WeakSet()


def add_graph_table(graph: Graph, table: BaseTable, variable: TableVariable, uses_addresses: bool) -> GraphTable:
    """Builds the gradient sink of `table` in `graph`, and adds the table to the graph's state.

    Args:
        graph: Owns or borrows the table.
        table: The table.
        variable: Its variable in `graph`, or its eager one.
        uses_addresses: Whether the program trains through the collections of dynamic expansion.
    """
    with isolated_scope(graph), graph.device("/device:CPU:0"):
        addresses = AddressTensors(variable, table.emb_size) if uses_addresses else None
        handle = variable.handle if addresses is None else addresses.rows
        sink_op = build_op("MxRecTable", OpMode.KERNEL, OpBinding(ignored_input_count=1), [handle], [tf.float32])
    graph_table = GraphTable(table, variable, sink_op.outputs[0])
    graph_table.addresses = addresses
    get_graph_state(graph).tables[table.unique_name] = graph_table
    return graph_table


def ensure_placed(table: GraphTable) -> GraphTable:
    """Returns `table`, with its sharding decided and its device variable built, as ops that access rows require."""
    table.sharded_table.ensure_placed()
    device = table.sharded_table.device
    if table.device_variable is None and device is not None:
        require_graph_mode(f"table {table.name!r}, whose rows are on a device,")
        storage = table.storage
        assert isinstance(storage, DeviceCachedTable)
        with isolated_scope(table.gradient_sink.graph):
            table.device_variable = DeviceVariable(storage, device)
            get_graph_state().device_variables.append(table.device_variable)
    return table


def _get_differentiable_parents(op: Operation) -> List[Operation]:
    return [] if op.type == "StopGradient" else get_parents(op)


def _find_update_ops(graph: Graph) -> List[Operation]:
    """Returns the optimizers' ops, and those of a hand-written gradient descent."""
    variables = [] if graph.building_function else graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES)
    consumers = (op for variable in variables for op in variable.op.outputs[0].consumers())
    return get_training_ops(graph) + [op for op in consumers if op.type.startswith(("AssignSub", "AssignAdd"))]


def make_training_check(fetch_op: Operation) -> Check:
    """Returns a check that raises if the graph trains on a lookup's rows but never updates them.

    Under `mxrec run` the check only logs a warning.
    """
    reference = weakref.ref(fetch_op)

    def check_is_updated() -> None:
        op = reference()
        if op is None:
            return
        graph = get_owning_graph(op.graph)
        table = get_graph_state(graph).lookups[op].table
        if table.is_updated or op not in iterate_ancestors(_find_update_ops(graph), _get_differentiable_parents):
            return
        reason = (
            "the graph trains on its rows, but no optimizer from mx_rec.optimizers updates them (tables are not among "
            "tf.trainable_variables()). To freeze the rows, pass is_grad=False to sparse_lookup, or wrap them in "
            "tf.stop_gradient"
        )
        if not process_settings.is_compat_mode:
            raise RuntimeError(f"table {table.storage.name!r} would go untrained: {reason}")
        if table not in _tables_reported_as_untrained:
            _tables_reported_as_untrained.add(table)
            logger.warning("table %r stays constant: %s", table.storage.name, reason)

    return check_is_updated
