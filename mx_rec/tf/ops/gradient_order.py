"""Orders the lookups of one gradient so that no race decides a result: evaluations, then counts, then fetches."""

from typing import ContextManager, List

from mx_rec.tf.internals.graphs import add_control_input, get_creation_index, host_scope, is_traced, isolated_scope
from mx_rec.tf.ops.ancestry import iterate_ancestors
from mx_rec.tf.ops.graph_state import GraphState, GraphTable, OrderingRecord, get_graph_state
from mx_rec.tf.types import Operation, tf


def wait_for_fetch(fetch_op: Operation) -> ContextManager[object]:
    """Returns a scope that waits for `fetch_op`, so that an update with a constant gradient cannot run before it.

    The scope is empty in an eager program, which runs its ops in program order.
    """
    return tf.control_dependencies([] if is_traced(fetch_op.graph) else [fetch_op])


def _depends_on_training_lookup(graph_state: GraphState, table: GraphTable, ops: List[Operation]) -> bool:
    """Returns whether any of `ops` needs a training lookup of `table`, as when its ids come from that one's rows."""
    lookups = (graph_state.lookups[op] for op in iterate_ancestors(ops) if op in graph_state.lookups)
    return any(lookup.table is table and lookup.is_train for lookup in lookups)


def _try_add_dependency(op: Operation, predecessor: Operation, may_form_cycle: bool) -> bool:
    """Makes `op` wait for `predecessor`, unless that depends on `op`."""
    if may_form_cycle and op in iterate_ancestors([predecessor]):
        return False
    add_control_input(op, predecessor)
    return True


def order_lookups(table: GraphTable, fetch_ops: List[Operation]) -> None:
    """Adds control dependencies between the lookups of `table` that one backward pass has reached."""
    graph_state = get_graph_state(fetch_ops[0].graph)
    lookups = {op: graph_state.lookups[op] for op in fetch_ops}
    fetch_ops = sorted(fetch_ops, key=get_creation_index)
    evaluation_ops = [op for op in fetch_ops if not lookups[op].is_train]
    training_lookups = [lookups[op] for op in fetch_ops if lookups[op].is_train]
    counts = [lookup.count_ops for lookup in training_lookups if lookup.count_ops is not None]

    # A control dependency applies to every run, so a lookup that depends on a batch must never be run without it.
    get_next_ops = graph_state.find_get_next_ops([lookups[op].ids for op in fetch_ops])
    adds_dependencies = bool(evaluation_ops) or len(counts) > 1
    for lookup in training_lookups:
        previous = table.ordering_records.get(lookup.name, OrderingRecord(get_next_ops, False))
        needs_previous_batches = previous.has_control_dependencies and previous.get_next_ops - get_next_ops
        needs_new_batches = adds_dependencies and get_next_ops - previous.get_next_ops
        if needs_previous_batches or needs_new_batches:
            raise ValueError(
                f"{lookup.name} feeds two gradients that read the table from different iterators, so that running one "
                "would consume the other's batches; give each loss a sparse_lookup of its own"
            )
        has_dependencies = adds_dependencies or previous.has_control_dependencies
        table.ordering_records[lookup.name] = OrderingRecord(get_next_ops, has_dependencies)

    if not adds_dependencies:
        return
    # The new edges lead from evaluations through counts to fetches, so a cycle needs an edge out of a fetch.
    early_ops = [*evaluation_ops, *(count.count_op for count in counts)]
    may_form_cycle = _depends_on_training_lookup(graph_state, table, early_ops)
    if len(evaluation_ops) > 1 and not may_form_cycle:
        with isolated_scope(evaluation_ops[0].graph), host_scope():
            evaluation_ops = [tf.group(evaluation_ops)]
    for index, lookup in enumerate(training_lookups):
        for evaluation_op in evaluation_ops:
            _try_add_dependency(lookup.plan.op, evaluation_op, may_form_cycle)
        if index and counts:
            _try_add_dependency(lookup.plan.op, counts[min(index, len(counts)) - 1].count_op, may_form_cycle)
    for index, count in enumerate(counts):
        for later_index in range(len(counts) - 1, index, -1):
            if _try_add_dependency(count.before_fetch_op, counts[later_index].count_op, may_form_cycle):
                break
