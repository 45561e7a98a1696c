"""Tracks sessions from their first run to their close, because a device cache's variable exists only within one."""

import contextlib
import itertools
import sys
import threading
from typing import Dict, Set, Tuple

from mx_rec.storage.device.scheduler import CacheScheduler, RunContext
from mx_rec.tf.ops.ancestry import iterate_run_ops
from mx_rec.tf.ops.device_variable import SessionMemory
from mx_rec.tf.ops.graph_state import GraphState, get_graph_state
from mx_rec.tf.run_dispatch import RunResult, SessionRun
from mx_rec.tf.types import Session

_lock = threading.RLock()  # reentrant, since a session may be collected, and therefore closed, at any point
_memories_by_session_id: Dict[int, Dict[CacheScheduler, SessionMemory]] = {}
_run_ids = itertools.count()
_active_run_ids: Set[int] = set()
# The caches that active runs may be using, each with the id of the latest such run.
_latest_run_ids: Dict[CacheScheduler, int] = {}


class _CacheUsage:
    """The graph component that records which runs access a device cache."""

    def __init__(self) -> None:
        self.by_op_names: Dict[Tuple[str, ...], bool] = {}


def get_run_context(session_id: int, scheduler: CacheScheduler) -> RunContext:
    """Returns the context in which an op of the session with `session_id` accesses a cache."""
    with _lock:
        if not _active_run_ids or scheduler not in _memories_by_session_id.get(session_id, {}):
            raise RuntimeError("rows on a device can be accessed only through Session.run and make_callable")
        run_id = max(_active_run_ids)
        _latest_run_ids[scheduler] = run_id
        return RunContext(_memories_by_session_id[session_id][scheduler], run_id)


def _uses_device_cache(run: SessionRun, graph_state: GraphState) -> bool:
    usage = graph_state.get_component(_CacheUsage).by_op_names
    if run.op_names not in usage:
        handle_ops = {variable.session_id_handle.op for variable in graph_state.device_variables}
        usage[run.op_names] = not handle_ops.isdisjoint(iterate_run_ops(run.graph, run.op_names))
    return usage[run.op_names]


def intercept_run(run: SessionRun) -> RunResult:
    """Creates the session's device variables if necessary, and unpins cache entries after the run."""
    graph_state = get_graph_state(run.graph)
    variables = graph_state.device_variables
    # A run that uses no cache, such as a queue runner's, may block for long. It must not keep other runs' pins alive.
    if not variables or not _uses_device_cache(run, graph_state):
        return run.proceed()
    with _lock:
        memories = _memories_by_session_id.setdefault(id(run.session), {})
        for variable in variables[len(memories) :]:
            memories[variable.scheduler] = SessionMemory(variable, run.session, memories)
        run_id = next(_run_ids)
        _active_run_ids.add(run_id)
    try:
        return run.proceed()
    finally:
        _end_run(run_id)


def _end_run(run_id: int) -> None:
    with _lock:
        _active_run_ids.remove(run_id)
        oldest_run_id = min(_active_run_ids, default=next(_run_ids))
        schedulers = list(_latest_run_ids)
        for scheduler in schedulers:
            if _latest_run_ids[scheduler] < oldest_run_id:
                del _latest_run_ids[scheduler]
    with contextlib.ExitStack() as callbacks:  # every callback runs, even if another raises
        for scheduler in schedulers:
            callbacks.callback(scheduler.end_run, oldest_run_id)


def flush_device_caches(session: Session) -> None:
    """Writes the rows that `session` caches back to the host. Call it before the session closes."""
    memories = {} if sys.is_finalizing() else _memories_by_session_id.pop(id(session), {})
    with contextlib.ExitStack() as callbacks:  # they run in reverse order
        for scheduler, memory in memories.items():
            callbacks.callback(memory.close)
            callbacks.callback(scheduler.release_memory, memory)
