"""The run interceptor that gives the end-of-data protocol what only the whole run shows.

A rank whose iterator is exhausted must know which collectives its run contains, to tell a peer that is in the same
loop from one that has left it. And a rank that has evaluated `eval_steps` batches may never request another, so it
waits for the other ranks at the end of that run, before the program continues.
"""

import contextlib
import threading
import weakref
from typing import Dict, FrozenSet, List, NamedTuple, Tuple

from mx_rec.distributed.collectives import Channel, EndOfData, IteratorState
from mx_rec.tf.ops.ancestry import get_unfed_parents, is_get_next, iterate_ancestors
from mx_rec.tf.ops.collective_ops import ChannelRegistry
from mx_rec.tf.ops.graph_state import GraphState, get_graph_state
from mx_rec.tf.pipeline.iterator_rewriter import IteratorRegistry, IteratorRewriter
from mx_rec.tf.run_dispatch import RunResult, SessionRun
from mx_rec.tf.types import Session, tf


class _RunSummary(NamedTuple):
    channels: Dict[int, Channel]  # by id
    rewriters: List[IteratorRewriter]  # of the iterators that the run reads
    has_initializer: bool  # of any iterator


class _EndOfDataState:
    """The graph component of this module.

    Attributes:
        summaries: By the op names and the fed names of the run.
        sessions: The session that last read each iterator. A one-shot iterator starts again in every session.
    """

    def __init__(self) -> None:
        self.summaries: Dict[Tuple[Tuple[str, ...], FrozenSet[str]], _RunSummary] = {}
        self.sessions: weakref.WeakValueDictionary[IteratorState, Session] = weakref.WeakValueDictionary()


def _summarize_run(run: SessionRun, graph_state: GraphState) -> _RunSummary:
    registry = graph_state.get_component(ChannelRegistry)
    rewriters = graph_state.get_component(IteratorRegistry).iterators
    fed_names = run.fed_names
    fetched_ops = map(run.graph.get_operation_by_name, run.op_names)
    ops = list(iterate_ancestors(fetched_ops, lambda op: get_unfed_parents(op, fed_names)))
    iterator_ops = dict.fromkeys(op.inputs[0].op for op in ops if is_get_next(op))
    channels = [registry.channels[op] for op in registry.find_collective_ops(ops)]
    return _RunSummary(
        {channel.id: channel for channel in channels},
        [rewriters[op] for op in iterator_ops if op in rewriters],
        any(op.type == "MakeIterator" for op in ops),
    )


def _is_limited_evaluation(iterator: IteratorState, summary: _RunSummary) -> bool:
    """Returns whether the iterator has a limit, and feeds the run only collectives that an exhausted rank serves."""
    if iterator.max_batch_count < 0 or summary.has_initializer:
        return False
    channels = [channel for channel in summary.channels.values() if iterator in channel.iterators]
    return bool(channels) and all(channel.run_with_empty_input is not None for channel in channels)


def _end_iterators_at_limit(summary: _RunSummary) -> None:
    rewriters = [
        rewriter
        for rewriter in summary.rewriters
        if rewriter.iterator_state.position.requested_batch_count == rewriter.iterator_state.max_batch_count
        and _is_limited_evaluation(rewriter.iterator_state, summary)
    ]
    if not rewriters:
        return
    with contextlib.suppress(EndOfData):
        rewriters[0].communicator.wait_at_end_of_data(rewriters[0].iterator_state)
    for rewriter in rewriters:
        rewriter.iterator_state.has_ended = rewriters[0].iterator_state.has_ended


def intercept_run(run: SessionRun) -> RunResult:
    graph_state = get_graph_state(run.graph)
    if not graph_state.get_component(IteratorRegistry).iterators:
        return run.proceed()
    state = graph_state.get_component(_EndOfDataState)
    key = (run.op_names, run.fed_names)
    if key not in state.summaries:
        state.summaries[key] = _summarize_run(run, graph_state)
    summary = state.summaries[key]
    thread = threading.current_thread()
    for channel in summary.channels.values():
        channel.thread = thread
    for rewriter in summary.rewriters:
        iterator = rewriter.iterator_state
        has_ended = iterator.has_ended and state.sessions.get(iterator) is run.session
        if has_ended and _is_limited_evaluation(iterator, summary):  # the other ranks may have left the loop
            raise tf.errors.OutOfRangeError(None, None, "End of sequence")
        state.sessions[iterator] = run.session
        iterator.step_channels = summary.channels
        iterator.thread = thread
    result = run.proceed()
    _end_iterators_at_limit(summary)
    return result
