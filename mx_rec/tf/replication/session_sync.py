"""Makes the ranks' sessions train one dense model: equal initial values, and no update that skips the collectives."""

import weakref
from typing import Dict, FrozenSet, List, NamedTuple, Set, Tuple

from mx_rec.distributed.communicator import Communicator
from mx_rec.tf.internals.sessions import read_variables, write_variables
from mx_rec.tf.ops.dense_collectives import InitializerBroadcasts
from mx_rec.tf.ops.graph_state import get_graph_state
from mx_rec.tf.replication.update_analysis import find_dense_updates
from mx_rec.tf.replication.variable_sync import get_multi_rank_communicator, report_unreduced_updates
from mx_rec.tf.run_dispatch import RunResult, SessionRun
from mx_rec.tf.types import Graph, Session, Variable

_RunKey = Tuple[Tuple[str, ...], FrozenSet[str]]  # the names of a run's fetched ops and fed tensors


class _RunAnalysis(NamedTuple):
    replicated_variables: List[Variable]  # must be equal on all ranks before the run
    initialized_names: FrozenSet[str]  # of the variables that the run resets


class _SessionState:
    def __init__(self) -> None:
        self.analyses: Dict[_RunKey, _RunAnalysis] = {}
        self.ready_runs: Set[_RunKey] = set()  # the runs that need no further synchronization
        self.synchronized_names: Set[str] = set()  # of variables


_session_states: "weakref.WeakKeyDictionary[Session, _SessionState]" = weakref.WeakKeyDictionary()


def _analyze_run(graph: Graph, op_names: Tuple[str, ...], fed_names: FrozenSet[str]) -> _RunAnalysis:
    updates = find_dense_updates(graph, op_names, fed_names)
    if updates.unreduced:
        report_unreduced_updates(updates.unreduced)
    broadcast_initializers = get_graph_state(graph).get_component(InitializerBroadcasts).assign_ops
    replicated_variables = [
        variable
        for variable in updates.replicated
        if variable.initializer not in broadcast_initializers and variable.dtype.base_dtype.is_floating
    ]
    return _RunAnalysis(replicated_variables, frozenset(variable.name for variable in updates.initialized))


def _broadcast_variables(communicator: Communicator, session: Session, variables: List[Variable]) -> None:
    variables = sorted(variables, key=lambda variable: variable.name)
    assignments = []
    for variable, local_value in zip(variables, read_variables(session, variables)):
        root_value = communicator.broadcast(f"the first training step of {variable.op.name!r}", local_value)
        if root_value.tobytes() != local_value.tobytes():
            assignments.append((variable, root_value))
    write_variables(session, assignments)


def synchronize_before_run(session: Session, op_names: Tuple[str, ...], fed_names: FrozenSet[str]) -> None:
    """Checks that a run's dense updates are reduced, and broadcasts their variables once after each initialization.

    Args:
        session: The session that is about to run, or to create a callable.
        op_names: The names of the fetched ops.
        fed_names: The names of the fed tensors.
    """
    run_key = (op_names, fed_names)
    state = _session_states.get(session) or _session_states.setdefault(session, _SessionState())
    if run_key in state.ready_runs:
        return
    communicator = get_multi_rank_communicator()
    if communicator is None:
        return
    if run_key not in state.analyses:
        state.analyses[run_key] = _analyze_run(session.graph, op_names, fed_names)
    analysis = state.analyses[run_key]
    pending_variables = [
        variable for variable in analysis.replicated_variables if variable.name not in state.synchronized_names
    ]
    _broadcast_variables(communicator, session, pending_variables)
    state.synchronized_names.update(variable.name for variable in pending_variables)
    if not analysis.initialized_names:
        state.ready_runs.add(run_key)
    elif not state.synchronized_names.isdisjoint(analysis.initialized_names):
        state.synchronized_names -= analysis.initialized_names
        state.ready_runs.clear()


def intercept_run(run: SessionRun) -> RunResult:
    """Synchronizes the dense variables of `run`, and then executes it."""
    synchronize_before_run(run.session, run.op_names, run.fed_names)
    return run.proceed()
