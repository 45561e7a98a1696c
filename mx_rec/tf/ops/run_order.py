"""Orders the lookups and updates of one run that the graph leaves unordered, such as a metric's lookup.

On each table, evaluation lookups come first, training lookups next, and updates last. Training lookups that count keys
run in order of creation. Data and control dependencies in the graph take precedence.
"""

import collections
import contextlib
import threading
from typing import ContextManager, Dict, FrozenSet, Iterator, List, NamedTuple, Sequence, Set, Tuple

import numpy as np

from mx_rec.tf.internals.graphs import (
    get_owning_graph,
    host_scope,
    is_building_control_flow,
    is_eager_program,
    is_function_call,
    is_in_control_flow,
    is_session_function,
    isolated_scope,
    unfinalize_graph,
)
from mx_rec.tf.internals.sessions import create_direct_runner, is_session_open
from mx_rec.tf.ops.ancestry import get_unfed_parents, iterate_ancestors
from mx_rec.tf.ops.graph_state import GraphState, GraphTable, Lookup, get_graph_state
from mx_rec.tf.run_dispatch import RunResult, SessionRun
from mx_rec.tf.types import Graph, Operation, Tensor, tf

_ONE_TOKEN = np.array(1, np.int32)
_UPDATE_GATE = "updates"
_TRAINING_LOOKUP_GATE = "training lookups"


class _Gate:
    """An op that delays its dependents in the runs that require it, and costs almost nothing in the others.

    It dequeues no token by default. A run that feeds `token_count` with 1 must also run an op that enqueues one.
    A control dependency instead would make every run execute the awaited op, and would need that op's feeds.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        with self._enter_scope():
            self._queue = tf.raw_ops.FIFOQueueV2(component_types=[tf.bool], shapes=[[]])
            self.token_count = tf.placeholder_with_default(0, [])
            self.op = self._build_dequeue(self.token_count)

    @contextlib.contextmanager
    def _enter_scope(self) -> Iterator[None]:
        with isolated_scope(self._graph), tf.name_scope("gate"), host_scope():
            yield

    def _build_dequeue(self, token_count: Tensor) -> Operation:
        return tf.raw_ops.QueueDequeueManyV2(handle=self._queue, n=token_count, component_types=[tf.bool])[0].op

    def build_release(self, predecessors: Sequence[Operation]) -> Operation:
        """Builds an op that opens the gate once all `predecessors` have run."""
        with self._enter_scope():
            token = tf.constant(True)
            # Once TensorFlow has inlined a call, a control dependency on it no longer covers its results.
            results = [output for op in predecessors if is_function_call(op) for output in op.outputs]
            with tf.control_dependencies([*predecessors, *map(tf.identity, results)]):
                return tf.raw_ops.QueueEnqueueV2(handle=self._queue, components=[token])

    def build_drain(self) -> Operation:
        """Builds an op that discards the token of a failed run."""
        with self._enter_scope():
            return self._build_dequeue(tf.raw_ops.QueueSizeV2(handle=self._queue))


class _RunOrder(NamedTuple):
    """The feeds and ops with which a run's gates wait for the lookups that would otherwise race."""

    feeds: Dict[Tensor, np.ndarray]
    release_ops: List[Operation]
    drain_ops: List[Operation]


class _GateState:
    """The graph component with the gates, and the order of each distinct run."""

    def __init__(self) -> None:
        self.gates: Dict[str, _Gate] = {}
        self.run_orders: Dict[Tuple[Tuple[str, ...], FrozenSet[str]], _RunOrder] = {}  # by op names and fed names
        self.planning_lock = threading.Lock()
        self.token_lock = threading.Lock()


def _wait_at_gate(name: str) -> ContextManager[object]:
    if is_eager_program():  # it runs its ops in program order
        return contextlib.nullcontext()
    gates = get_graph_state().get_component(_GateState).gates
    if name not in gates:
        gates[name] = _Gate(get_owning_graph(tf.get_default_graph()))
    return tf.control_dependencies([gates[name].op])


def delay_update() -> ContextManager[object]:
    """Returns a scope for the ops that change rows."""
    return _wait_at_gate(_UPDATE_GATE)


def delay_training_lookup(table: GraphTable, lookup_name: str, is_counting: bool) -> ContextManager[object]:
    """Returns a scope for the first op of a training lookup. Most lookups share a gate, so a step runs only one."""
    if is_session_function(tf.get_default_graph()) or is_building_control_flow():
        return contextlib.nullcontext()
    follows_count = is_counting and table.has_counting_lookup
    table.has_counting_lookup |= is_counting
    return _wait_at_gate(lookup_name if follows_count else _TRAINING_LOOKUP_GATE)


class _RunGraph:
    """The ops that one run executes."""

    def __init__(self, run: SessionRun, marked_ops: List[Operation]) -> None:
        self._graph = run.graph
        self._fed_names = run.fed_names
        self._bits = {op: 1 << index for index, op in enumerate(marked_ops)}
        self.ancestor_bits: Dict[Operation, int] = {}  # by op: its marked ancestors, and itself if it is marked
        self.children: Dict[Operation, List[Operation]] = collections.defaultdict(list)
        for op in iterate_ancestors(map(self._graph.get_operation_by_name, run.op_names), self._get_parents):
            bits = self._bits.get(op, 0)
            for parent in self._get_parents(op):
                bits |= self.ancestor_bits.get(parent, 0)
                self.children[parent].append(op)
            self.ancestor_bits[op] = bits

    def _get_parents(self, op: Operation) -> List[Operation]:
        return get_unfed_parents(op, self._fed_names)

    def may_run(self, op: Operation) -> bool:
        return op in self.ancestor_bits or op.graph is not self._graph

    def is_ancestor(self, marked_op: Operation, op: Operation) -> bool:
        return bool(self.ancestor_bits.get(op, 0) & self._bits[marked_op])

    def find_descendants(self, op: Operation) -> Set[Operation]:
        return set(iterate_ancestors([op], self.children.__getitem__))

    def find_completion_ops(self, op: Operation) -> List[Operation]:
        """Returns ops outside all control flow that run after `op`, even if its branch is not taken."""
        if op.graph is not self._graph:
            return [other for other in self.ancestor_bits if is_function_call(other)]

        def get_inner_children(inner_op: Operation) -> List[Operation]:
            return self.children[inner_op] if is_in_control_flow(inner_op) else []

        return [other for other in iterate_ancestors([op], get_inner_children) if not is_in_control_flow(other)]


def _find_races(
    graph_state: GraphState, gates: Dict[str, _Gate], run_graph: _RunGraph
) -> Iterator[Tuple[_Gate, Operation]]:
    """Yields gates, each with a fetch op that must finish before it opens."""
    lookups_by_table: Dict[str, List[Tuple[Operation, Lookup]]] = collections.defaultdict(list)  # in order of creation
    for fetch_op, lookup in graph_state.lookups.items():
        if run_graph.may_run(fetch_op):
            lookups_by_table[lookup.table.name].append((fetch_op, lookup))
    gates_by_op = {gate.op: gate for gate in gates.values()}
    for lookups in lookups_by_table.values():
        for index, (_, lookup) in enumerate(lookups):
            plan_op = lookup.plan.op
            gate = next((gates_by_op[op] for op in plan_op.control_inputs if op in gates_by_op), None)
            if gate is None:
                continue
            for other_index, (other_op, other) in enumerate(lookups):
                comes_first = not other.is_train or (other_index < index and lookup.count_ops is not None)
                is_ordered = run_graph.is_ancestor(other_op, plan_op) or run_graph.is_ancestor(plan_op, other_op)
                if comes_first and not is_ordered:
                    yield gate, other_op
    for update_op, table_names in graph_state.updates.items():
        if not run_graph.may_run(update_op):
            continue
        for table_name in table_names:
            for fetch_op, _ in lookups_by_table[table_name]:
                if not run_graph.is_ancestor(fetch_op, update_op):
                    yield gates[_UPDATE_GATE], fetch_op


def _plan_run_order(run: SessionRun, graph_state: GraphState, gates: Dict[str, _Gate]) -> _RunOrder:
    plan_ops = [lookup.plan.op for lookup in graph_state.lookups.values()]
    run_graph = _RunGraph(run, [*graph_state.lookups, *plan_ops])
    races: Dict[_Gate, Dict[Operation, None]] = collections.defaultdict(dict)  # the inner dicts are ordered sets
    for gate, fetch_op in _find_races(graph_state, gates, run_graph):
        if gate.op in run_graph.ancestor_bits:
            races[gate][fetch_op] = None
    order = _RunOrder({}, [], [])
    for gate, fetch_ops in races.items():
        descendants = run_graph.find_descendants(gate.op)  # waiting for one of these would deadlock
        completion_ops = [op for fetch_op in fetch_ops for op in run_graph.find_completion_ops(fetch_op)]
        predecessors = [op for op in completion_ops if op not in descendants]
        if not predecessors:
            continue
        for predecessor in predecessors:
            run_graph.children[predecessor].append(gate.op)
        with unfinalize_graph(run.graph):
            order.feeds[gate.token_count] = _ONE_TOKEN
            order.release_ops.append(gate.build_release(predecessors))
            order.drain_ops.append(gate.build_drain())
    return order


def intercept_run(run: SessionRun) -> RunResult:
    """Adds the feeds and ops that order the run's lookups and updates, if any of them would race."""
    graph_state = get_graph_state(run.graph)
    gate_state = graph_state.get_component(_GateState)
    if not gate_state.gates:
        return run.proceed()
    key = (run.op_names, run.fed_names)
    order = gate_state.run_orders.get(key)
    if order is None:
        with gate_state.planning_lock:
            order = _plan_run_order(run, graph_state, gate_state.gates)
            gate_state.run_orders[key] = order
    if not order.release_ops:
        return run.proceed()
    with gate_state.token_lock:  # concurrent runs would take each other's tokens
        try:
            run.extend(order.feeds, order.release_ops)
            return run.proceed()
        except tf.errors.OpError:
            if is_session_open(run.session):
                create_direct_runner(run.session)([], order.drain_ops, {})
            raise
