"""The run interceptor that resets tables whose initializer runs, and rejects runs that would misuse a table."""

from typing import Dict, List, NamedTuple, Set, Tuple

from mx_rec.common.process import check_not_forked
from mx_rec.tf.base_table import BaseTable
from mx_rec.tf.ops.ancestry import iterate_run_ops
from mx_rec.tf.ops.graph_state import GraphState, get_graph_state
from mx_rec.tf.run_dispatch import RunResult, SessionRun
from mx_rec.tf.types import Graph, Session


class _RunSummary(NamedTuple):
    """The tables that a run involves."""

    initialized: List[BaseTable]
    accessed: Set[BaseTable]  # includes `trained`
    trained: Set[BaseTable]  # includes `updated`, and the tables with a training lookup
    updated: Set[BaseTable]


class _RunSummaryCache:
    """The graph component that caches the summaries, by the op names of the run."""

    def __init__(self) -> None:
        self.summaries: Dict[Tuple[str, ...], _RunSummary] = {}


_updating_runs: Dict[BaseTable, SessionRun] = {}  # the run in progress that updates each table


def _summarize_run(graph: Graph, state: GraphState, op_names: Tuple[str, ...]) -> _RunSummary:
    ops = set(iterate_run_ops(graph, op_names))
    graph_tables = state.tables.values()
    updated = {state.tables[name].table for op in ops for name in state.updates.get(op, ())}
    trained = updated | {lookup.table.table for op, lookup in state.lookups.items() if lookup.is_train and op in ops}
    accessed = trained | {graph_table.table for graph_table in graph_tables if graph_table.gradient_sink.op in ops}
    initialized = [
        graph_table.table
        for graph_table in graph_tables
        if not graph_table.is_borrowed and graph_table.variable.initializer in ops
    ]
    return _RunSummary(initialized, accessed, trained, updated)


def _prepare_tables(session: Session, summary: _RunSummary) -> None:
    for table in summary.initialized:
        table.run_initializer(session)
    for table in summary.accessed:
        table.history.check_access(session, accepts_empty=table in summary.trained)
    for table in summary.trained:
        table.history.record_training(session)


def intercept_run(run: SessionRun) -> RunResult:
    """Checks and records the run's access to each table, and then executes it."""
    state = get_graph_state(run.graph)
    if not state.tables:
        return run.proceed()
    check_not_forked()
    summaries = state.get_component(_RunSummaryCache).summaries
    summary = summaries.get(run.op_names)
    if summary is None:
        summary = _summarize_run(run.graph, state, run.op_names)
        summaries[run.op_names] = summary
    try:
        for table in summary.updated:
            if _updating_runs.setdefault(table, run) is not run:
                raise RuntimeError(
                    f"table {table.table_name!r} is being trained by a run that has not ended; "
                    "run training steps one after another. Evaluation may run concurrently"
                )
        _prepare_tables(run.session, summary)
        return run.proceed()
    finally:
        for table in summary.updated:
            if _updating_runs.get(table) is run:
                del _updating_runs[table]
