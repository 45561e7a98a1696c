"""Fuses the exchanges of one batch's lookups into a single op.

A run that needs only some of a fused op's lookups feeds the others empty inputs, which excludes them from the exchange.
"""

import collections
from typing import Dict, FrozenSet, Hashable, List, NamedTuple, Tuple

import numpy as np

from mx_rec.tf.internals.graphs import is_in_control_flow, isolated_scope, replace_input
from mx_rec.tf.ops.ancestry import get_parents, get_unfed_parents, iterate_ancestors
from mx_rec.tf.ops.collective_ops import TableExchange, build_exchange_op
from mx_rec.tf.ops.function_fusion import build_pending_op, is_fusing_function
from mx_rec.tf.ops.graph_state import get_graph_state
from mx_rec.tf.ops.op_builder import build_host_identities
from mx_rec.tf.run_dispatch import RunResult, RunStage, SessionRun, add_run_interceptor
from mx_rec.tf.types import Graph, Operation, Tensor


class FusionCandidate(NamedTuple):
    """An exchange that has an op of its own, until the modifier fuses it."""

    exchange: TableExchange
    outputs: List[Tensor]  # identities, whose inputs can be replaced with a fused op's outputs


class FusionState:
    """The graph component that lists the exchanges before and after fusion.

    Attributes:
        pending: The candidates that `fuse_collective_ops` has not yet seen.
        groups: The candidates of each fused op.
        idle_feeds: The feeds that exclude unneeded candidates from a run, by its op names and fed names.
    """

    def __init__(self) -> None:
        self.pending: List[FusionCandidate] = []
        self.groups: List[List[FusionCandidate]] = []
        self.idle_feeds: Dict[Tuple[Tuple[str, ...], FrozenSet[str]], Dict[Tensor, np.ndarray]] = {}


def build_fusable_op(exchange: TableExchange) -> List[Tensor]:
    """Builds an op for `exchange` that the modifier or a tf.function may fuse with others. Returns its outputs."""
    if is_fusing_function():
        return build_pending_op([exchange])[0]
    exchange = exchange._replace(inputs=build_host_identities(exchange.inputs))
    outputs = build_host_identities(build_exchange_op([exchange])[0])
    if not is_in_control_flow(outputs[0].op):
        get_graph_state().get_component(FusionState).pending.append(FusionCandidate(exchange, outputs))
    return outputs


def _compute_depths(candidates: List[FusionCandidate]) -> List[int]:
    """Returns the most candidates on any path to each one. Those of equal depth cannot depend on each other."""
    output_ops = {output.op for candidate in candidates for output in candidate.outputs}
    depths: Dict[Operation, int] = {}
    for op in iterate_ancestors(output_ops):
        depths[op] = max((depths.get(parent, 0) for parent in get_parents(op)), default=0) + (op in output_ops)
    return [depths[candidate.outputs[0].op] for candidate in candidates]


def fuse_collective_ops(graph: Graph) -> None:
    """Replaces the pending exchanges of `graph` with one op for each set that can run together."""
    graph_state = get_graph_state(graph)
    fusion_state = graph_state.get_component(FusionState)
    candidates = fusion_state.pending
    fusion_state.pending = []
    groups: Dict[Hashable, List[FusionCandidate]] = collections.defaultdict(list)
    for candidate, depth in zip(candidates, _compute_depths(candidates)):
        exchange = candidate.exchange
        # The members of an op must have equally many rounds, and the same behaviour at the end of the data.
        protocol = (exchange.op_type, exchange.member.table.is_replicated, exchange.member.is_train)
        groups[protocol, depth, graph_state.find_get_next_ops(exchange.inputs)].append(candidate)
    for group in groups.values():
        if len(group) == 1:
            continue
        with isolated_scope(graph):
            outputs_by_candidate = build_exchange_op([candidate.exchange for candidate in group])
        for candidate, fused_outputs in zip(group, outputs_by_candidate):
            for output, fused_output in zip(candidate.outputs, fused_outputs):
                replace_input(output.op, 0, fused_output)
        fusion_state.groups.append(group)
        add_run_interceptor(RunStage.GROUPING, _intercept_run)


def _find_idle_inputs(run: SessionRun, groups: List[List[FusionCandidate]]) -> List[Tensor]:
    """Returns the inputs of the candidates that `run` does not need, in the fused ops that it does need."""
    candidates = {output.op: candidate for group in groups for candidate in group for output in candidate.outputs}
    fed_names = run.fed_names

    def get_parents_before_fusion(op: Operation) -> List[Operation]:
        if op not in candidates:
            return get_unfed_parents(op, fed_names)
        inputs = candidates[op].exchange.inputs
        return [tensor.op for tensor in inputs if tensor.name not in fed_names] + list(op.control_inputs)

    needed_ops = set(iterate_ancestors(map(run.graph.get_operation_by_name, run.op_names), get_parents_before_fusion))
    idle_inputs = []
    for group in groups:
        idle = [candidate for candidate in group if needed_ops.isdisjoint(output.op for output in candidate.outputs)]
        if len(idle) < len(group):
            idle_inputs += [tensor for candidate in idle for tensor in candidate.exchange.inputs]
    return idle_inputs


def _intercept_run(run: SessionRun) -> RunResult:
    fusion_state = get_graph_state(run.graph).get_component(FusionState)
    if not fusion_state.groups:
        return run.proceed()
    key = (run.op_names, run.fed_names)
    feeds = fusion_state.idle_feeds.get(key)
    if feeds is None:
        idle_inputs = _find_idle_inputs(run, fusion_state.groups)
        feeds = {tensor: np.empty(0, tensor.dtype.as_numpy_dtype) for tensor in idle_inputs}
        fusion_state.idle_feeds[key] = feeds
    if feeds:
        run.extend(feeds)
    return run.proceed()
