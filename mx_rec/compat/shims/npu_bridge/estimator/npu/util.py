"""Runs that execute several training steps."""

import weakref
from typing import Dict, Tuple

from mx_rec.common.validation import check_integer, make_argument_error
from mx_rec.tf.internals.graphs import isolated_scope, unfinalize_graph
from mx_rec.tf.ops.ancestry import iterate_run_ops
from mx_rec.tf.patches import install_session_patches
from mx_rec.tf.run_dispatch import RunResult, RunStage, SessionRun, add_run_interceptor
from mx_rec.tf.types import Graph, Operation, Session, tf


class _IterationCounts:
    """The iteration counts of one graph's loop ops."""

    def __init__(self) -> None:
        self.by_op_name: Dict[str, int] = {}
        self.by_run: Dict[Tuple[str, ...], int] = {}  # a cache, by the names of the requested ops


_counts_by_graph: "weakref.WeakKeyDictionary[Graph, _IterationCounts]" = weakref.WeakKeyDictionary()


def _get_iteration_count(graph: Graph, op_names: Tuple[str, ...]) -> int:
    counts = _counts_by_graph.get(graph)
    if counts is None:
        return 1
    if op_names not in counts.by_run:
        ops = iterate_run_ops(graph, op_names)
        requested = {counts.by_op_name[op.name] for op in ops if op.name in counts.by_op_name}
        if len(requested) > 1:
            raise ValueError(
                f"one run cannot loop for different numbers of iterations, but its ops request {sorted(requested)}"
            )
        counts.by_run[op_names] = max(requested, default=1)
    return counts.by_run[op_names]


def _repeat_run(run: SessionRun) -> RunResult:
    return run.proceed_repeatedly(_get_iteration_count(run.graph, run.op_names))


def set_iteration_per_loop(sess: Session, train_op: Operation, iterations_per_loop: int = 1) -> Operation:
    """Returns an op that repeats each run that includes it. The other fetches come from the last iteration.

    Args:
        sess: The session. Its graph may be finalized.
        train_op: The op of one step.
        iterations_per_loop: The number of steps per run.
    """
    if check_integer("iterations_per_loop", iterations_per_loop, 1) == 1:
        return train_op
    with unfinalize_graph(sess.graph), isolated_scope(sess.graph):
        try:
            loop_op = tf.group(train_op, tf.no_op(), name="iterations")
        except (TypeError, ValueError) as error:
            raise make_argument_error("train_op", train_op, "an op of the session's graph") from error
    install_session_patches()  # a script without tables may never call `init`
    add_run_interceptor(RunStage.REPETITION, _repeat_run)
    _counts_by_graph.setdefault(sess.graph, _IterationCounts()).by_op_name[loop_op.name] = iterations_per_loop
    return loop_op
