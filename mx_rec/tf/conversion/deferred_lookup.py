"""Lookups that evaluate until a gradient is built for them, because a gather does not state whether it trains."""

from typing import Dict, List, NamedTuple, Optional

from mx_rec.tf.internals import graphs
from mx_rec.tf.ops.collective_fusion import FusionCandidate, FusionState
from mx_rec.tf.ops.graph_state import GraphState, GraphTable, get_graph_state
from mx_rec.tf.ops.graph_tables import make_training_check
from mx_rec.tf.ops.pooling import Bags
from mx_rec.tf.ops.table_ops import build_lookup
from mx_rec.tf.types import Gradient, Operation, Tensor, tf


class _DeferredLookup(NamedTuple):
    """The parts of an evaluation lookup that must be unregistered when a training lookup replaces it."""

    fetch_op: Operation
    fusion_candidates: List[FusionCandidate]


class _DeferredLookupRegistry:
    """The graph component that stores the lookups that have no gradient yet."""

    def __init__(self) -> None:
        self.lookups: Dict[Operation, _DeferredLookup] = {}  # by the op of the result


def _get_latest_fetch_op(graph_state: GraphState) -> Operation:
    return list(graph_state.lookups)[-1]


def _set_lookup_result(graph_state: GraphState, fetch_op: Operation, result: Tensor) -> None:
    graph_state.lookups[fetch_op] = graph_state.lookups[fetch_op]._replace(result=result)


def build_deferred_lookup(table: GraphTable, ids: Tensor, bags: Optional[Bags]) -> Tensor:
    """Builds an evaluation lookup, which the first gradient that reaches it replaces by a training lookup.

    Args:
        table: The table to read.
        ids: The int64 ids.
        bags: How to pool the rows, or None for one row per id.
    """
    graph_state = get_graph_state()
    fusion_state = graph_state.get_component(FusionState)
    first_candidate_index = len(fusion_state.pending)
    rows = build_lookup(table, ids, bags, is_train=False, is_grad=False)
    fetch_op = _get_latest_fetch_op(graph_state)
    with graphs.host_scope():
        graphs.replace_input(fetch_op, len(fetch_op.inputs) - 1, tf.zeros([0]))  # detaches it from the gradient sink
    graph_state.lookups[fetch_op].fetch_binding.checks.append(make_training_check(fetch_op))
    with rows.graph.gradient_override_map({"IdentityN": "MxRecDeferredLookup"}):
        result = tf.identity_n([rows, table.gradient_sink])[0]
    _set_lookup_result(graph_state, fetch_op, result)
    registry = graph_state.get_component(_DeferredLookupRegistry)
    registry.lookups[result.op] = _DeferredLookup(fetch_op, fusion_state.pending[first_candidate_index:])
    return result


@tf.RegisterGradient("MxRecDeferredLookup")
def _switch_to_training(result_op: Operation, gradient: Gradient, _: Gradient) -> List[Gradient]:
    """Replaces the evaluation lookup before `result_op` by a training lookup, and returns that lookup's gradient."""
    graph_state = get_graph_state(result_op.graph)
    deferred = graph_state.get_component(_DeferredLookupRegistry).lookups.pop(result_op, None)
    if deferred is None:
        return [gradient, None]
    lookup = graph_state.lookups.pop(deferred.fetch_op)
    fusion_state = graph_state.get_component(FusionState)
    removed_ids = set(map(id, deferred.fusion_candidates))
    fusion_state.pending = [candidate for candidate in fusion_state.pending if id(candidate) not in removed_ids]
    with graphs.isolated_scope(result_op.graph):
        rows = build_lookup(lookup.table, lookup.ids, lookup.bags, is_train=True, is_grad=True)
    _set_lookup_result(graph_state, _get_latest_fetch_op(graph_state), result_op.outputs[0])
    graphs.replace_input(result_op, 0, rows)
    graph_state.ancestor_cache.clear()
    return [None, *tf.gradients(rows, lookup.table.gradient_sink, tf.convert_to_tensor(gradient))]
