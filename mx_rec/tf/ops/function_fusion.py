"""Fuses the exchanges of a traced function into one op per stage and protocol.

A function runs every stateful op that it contains, so an exchange op cannot be replaced once it is built. The trace
therefore gets stateless stubs, and the exchange ops are built when it ends.
"""

import collections
from typing import Any, Callable, Dict, Hashable, List, NamedTuple, Optional, Sequence, Set, Tuple

from mx_rec.distributed.group_kernel import Phase
from mx_rec.tf.internals.control_dependencies import get_resource_names, is_ordered, override_program_order
from mx_rec.tf.internals.graphs import (
    add_control_input,
    get_creation_index,
    is_function_call,
    is_traced,
    isolated_scope,
    replace_input,
)
from mx_rec.tf.ops.collective_ops import TableExchange, build_exchange_op
from mx_rec.tf.ops.function_stages import StageAssigner, get_protocol
from mx_rec.tf.ops.op_builder import build_host_identities
from mx_rec.tf.replication.variable_writes import FunctionAnalyzer
from mx_rec.tf.types import Graph, Operation, Tensor, tf


class _PendingOp(NamedTuple):
    """An exchange op that is not built yet."""

    marker: Operation  # depends on the inputs, and the outputs depend on it
    exchanges: List[TableExchange]
    outputs: List[List[Tensor]]  # for each exchange, identities of stubs


class _Trace(NamedTuple):
    manager: object  # the context manager that adds the automatic control dependencies
    pending_ops: List[_PendingOp]


_active_traces: Dict[Graph, _Trace] = {}


def is_fusing_function() -> bool:
    """Returns whether the default graph is a function for which `build_pending_op` can be called."""
    graph = tf.get_default_graph()
    return graph in _active_traces and is_traced(graph)


def _build_output_stubs(exchange: TableExchange) -> List[Tensor]:
    first_type = tf.int64 if exchange.spec.phase is Phase.ACCESS_COUNTS else tf.float32
    stubs = [tf.placeholder_with_default(tf.constant([], dtype), None) for dtype in (first_type, tf.int64)]
    return build_host_identities(stubs)


def build_pending_op(exchanges: Sequence[TableExchange]) -> List[List[Tensor]]:
    """Works like `build_exchange_op`, but the op is built when the trace ends, and may then run other exchanges too."""
    exchanges = [exchange._replace(inputs=build_host_identities(exchange.inputs)) for exchange in exchanges]
    with tf.control_dependencies([tensor for exchange in exchanges for tensor in exchange.inputs]):
        marker = tf.no_op("pending_exchange")
    with tf.control_dependencies([marker]):
        outputs = [_build_output_stubs(exchange) for exchange in exchanges]
    _active_traces[marker.graph].pending_ops.append(_PendingOp(marker, exchanges, outputs))
    return outputs


def _build_fused_op(graph: Graph, group: List[_PendingOp]) -> None:
    """Builds one op for `group`, and replaces the stubs with its outputs."""
    exchanges = [exchange for pending_op in group for exchange in pending_op.exchanges]
    outputs = [output for pending_op in group for pair in pending_op.outputs for output in pair]
    with isolated_scope(graph):
        fused_outputs = [output for pair in build_exchange_op(exchanges) for output in pair]
    for output, fused_output in zip(outputs, fused_outputs):
        replace_input(output.op, 0, fused_output)


def _order_barriers(ops: List[Operation], barriers: Set[Operation]) -> None:
    """Inserts `barriers` into the sequence of stateful ops without a resource, to which the exchange ops belong.

    TensorFlow orders a call that takes a table's handle only against the other ops that take the handle.
    """
    sequence = [op for op in ops if op in barriers or (is_ordered(op) and not get_resource_names(op))]
    for predecessor, op in zip(sequence, sequence[1:]):
        if op in barriers or predecessor in barriers:
            add_control_input(op, predecessor)


def _order_table_calls(graph: Graph) -> None:
    """Keeps the nested functions, branches and loops that use a table in program order with the lookups and updates."""
    ops = graph.get_operations()
    calls = [op for op in ops if is_function_call(op) and is_ordered(op)]
    if calls:
        functions = FunctionAnalyzer(graph)
        barriers = {op for op in calls if any(name.startswith("MxRec") for name in functions.get_op_types(op.node_def))}
        _order_barriers(ops, barriers)


def _build_exchange_ops(graph: Graph, pending_ops: List[_PendingOp]) -> List[Operation]:
    """Builds the pending ops, and returns all ops of `graph` in the order in which they must run."""
    exchanges_by_marker = {pending_op.marker: pending_op.exchanges for pending_op in pending_ops}
    assigner = StageAssigner(graph)
    for op in graph.get_operations():
        if op in exchanges_by_marker:
            assigner.add_exchanges(op, exchanges_by_marker[op])
        else:
            assigner.add_op(op)
    stages = assigner.stages
    groups: Dict[Tuple[int, Hashable], List[_PendingOp]] = collections.defaultdict(list)
    for pending_op in pending_ops:
        groups[stages[pending_op.marker], get_protocol(pending_op.exchanges[0])].append(pending_op)
    sort_keys = {op: (stage, 1, get_creation_index(op)) for op, stage in stages.items()}
    for (stage, _), group in groups.items():
        _build_fused_op(graph, group)
        new_ops = graph.get_operations()[len(sort_keys) :]  # several, where TensorFlow has no asynchronous kernels
        sort_keys.update({op: (stage, 0, get_creation_index(op)) for op in new_ops})
    ops = sorted(sort_keys, key=sort_keys.__getitem__)
    _order_barriers(ops, assigner.barriers)
    return ops


def start_trace(original: Callable[..., object], manager: object) -> object:
    """Wraps `AutomaticControlDependencies.__enter__`."""
    result = original(manager)
    if not tf.executing_eagerly():
        _active_traces.setdefault(tf.get_default_graph(), _Trace(manager, []))
    return result


def finish_trace(original: Callable[..., object], manager: object, error_type: Optional[type], *args: Any) -> object:
    """Wraps `AutomaticControlDependencies.__exit__`, and builds the exchange ops before the dependencies are added."""
    graph = tf.get_default_graph()
    if graph in _active_traces and _active_traces[graph].manager is manager:
        pending_ops = _active_traces.pop(graph).pending_ops
        if pending_ops and error_type is None:
            with override_program_order(graph, _build_exchange_ops(graph, pending_ops)):
                return original(manager, error_type, *args)
        if error_type is None and is_traced(graph):
            _order_table_calls(graph)
    return original(manager, error_type, *args)
