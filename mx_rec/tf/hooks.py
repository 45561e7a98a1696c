"""The session hooks that run eviction passes and write TensorBoard metrics."""

import itertools
import os
import threading
import weakref
from typing import List, Optional, Union

from mx_rec.common.log import logger
from mx_rec.common.validation import check_flag, check_integer, check_number, check_path
from mx_rec.runtime.eviction_schedule import EvictionSchedule
from mx_rec.tf.context import ConfigInitializer
from mx_rec.tf.monitor import Monitor
from mx_rec.tf.table import Table
from mx_rec.tf.table_scope import get_graph_tables
from mx_rec.tf.types import Graph, Session, Tensor, tf


def _list_tables_by_name(graph: Graph) -> List[Table]:
    """Returns the graph's tables in an order that is equal on all ranks."""
    return [table for _, table in sorted(get_graph_tables(graph).items())]


class _SessionEvictor:
    """The state of an `EvictHook` in one session."""

    def __init__(
        self, schedule: EvictionSchedule, tables: List[Table], session: Session, global_step: Optional[Tensor]
    ) -> None:
        self.session = session
        self.thread = threading.current_thread()
        self._schedule = schedule
        self._tables = tables
        self._global_step = global_step
        self._step = self._read_global_step()
        self._last_step_count = self._count_table_steps()
        schedule.start(tables, self._step)

    def _read_global_step(self) -> int:
        # In a separate run, because together with the training op it would race with the increment.
        return 0 if self._global_step is None else int(self.session.run(self._global_step))

    def _count_table_steps(self) -> int:
        return sum(table.step_count for table in self._tables)

    def before_run(self) -> None:
        if self._schedule.has_step_mismatch(self._step):
            self._step = self._read_global_step()
            self._schedule.evict_if_due(self._step, is_after_training=False)
        self.thread = threading.current_thread()
        self._last_step_count = self._count_table_steps()

    @property
    def has_trained(self) -> bool:
        """Whether the latest run was a training run. Only those are equal in number on all ranks."""
        return self._last_step_count != self._count_table_steps()

    def after_training(self) -> None:
        self._last_step_count = self._count_table_steps()
        self._step = self._read_global_step()
        self._schedule.evict_if_due(self._step)


# Keyed by creation index, so that all ranks iterate over them in the same order.
_evictors: "weakref.WeakValueDictionary[int, _SessionEvictor]" = weakref.WeakValueDictionary()
_evictor_indices = itertools.count()


def run_due_evictions(session: Session) -> None:
    """Runs the eviction passes that are due after the last step of `session`. All ranks call it before a save."""
    for evictor in list(_evictors.values()):
        if evictor.session is session and evictor.thread is threading.current_thread():
            communicator = ConfigInitializer.get_instance().runtime.communicator
            # A step that failed may have been counted on some ranks only.
            if all(communicator.all_gather_object("EvictHook", evictor.has_trained)):
                evictor.after_training()


class EvictHook(tf.train.SessionRunHook):
    """A hook that periodically runs an eviction pass on the graph's tables. Every rank needs one.

    Args:
        evict_enable: Whether to evict at all.
        evict_time_interval: The seconds between passes.
        evict_step_interval: The global steps between additional passes, or None to use only the time.
    """

    def __init__(
        self, evict_enable: bool = False, evict_time_interval: float = 86400, evict_step_interval: Optional[int] = None
    ) -> None:
        self._is_enabled = check_flag("evict_enable", evict_enable)
        self._interval_seconds = check_number("evict_time_interval", evict_time_interval, 0, interval="(]")
        self._interval_steps: Optional[int] = None
        if evict_step_interval is not None:
            self._interval_steps = check_integer("evict_step_interval", evict_step_interval, 1)
        self._evictor: Optional[_SessionEvictor] = None

    def begin(self) -> None:
        self._evictor = None
        self._global_step = tf.convert_to_tensor(tf.train.get_or_create_global_step())

    def after_create_session(self, session: Session, coord: tf.train.Coordinator) -> None:
        if not self._is_enabled:
            return
        tables = [table for table in _list_tables_by_name(session.graph) if table.has_eviction]
        if not tables:
            logger.warning("EvictHook has nothing to do: no table has an eviction_threshold or a policy that evicts")
        schedule = EvictionSchedule("EvictHook", self._interval_seconds, self._interval_steps)
        global_step = None if self._interval_steps is None else self._global_step
        self._evictor = _SessionEvictor(schedule, tables, session, global_step)
        _evictors[next(_evictor_indices)] = self._evictor

    def before_run(self, run_context: tf.train.SessionRunContext) -> None:
        if self._evictor is not None:
            self._evictor.before_run()

    def after_run(self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues) -> None:
        if self._evictor is not None and self._evictor.has_trained:
            self._evictor.after_training()

    def end(self, session: Session) -> None:
        # An Estimator's hook outlives the graph, and must not keep its tables alive.
        self._evictor = None
        self._global_step = None


class TensorBoardHook(tf.train.SessionRunHook):
    """A hook that runs a `Monitor` on the graph's tables. Every rank needs one.

    Args:
        log_dir: The event files go to its subdirectory `mx_rec`.
        every_steps: The training steps between reports.
        projector_rows: The number of rows per table to write for the embedding projector at the end.
    """

    def __init__(
        self, log_dir: Union[str, "os.PathLike[str]"], every_steps: int = 100, projector_rows: int = 2000
    ) -> None:
        self._log_directory = check_path("log_dir", log_dir)
        self._every_steps = every_steps
        self._projector_rows = projector_rows

    def after_create_session(self, session: Session, coord: tf.train.Coordinator) -> None:
        self._tables = _list_tables_by_name(session.graph)
        self._monitor = Monitor(self._log_directory, self._tables, self._every_steps, self._projector_rows)
        global_step = tf.train.get_global_step(session.graph)
        self._step = 0 if global_step is None else int(session.run(global_step))

    def _get_update_counts(self) -> List[int]:
        return [table.storage.get_counters().update_count for table in self._tables]

    def before_run(self, run_context: tf.train.SessionRunContext) -> None:
        self._initial_update_counts = self._get_update_counts()
        self._monitor.before_step()

    def after_run(self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues) -> None:
        # Only training runs count, because only those are equal in number on all ranks.
        counts = zip(self._get_update_counts(), self._initial_update_counts)
        step_count = max((count - initial_count for count, initial_count in counts), default=0)
        if step_count > 0:
            self._step += step_count
            self._monitor.after_step(self._step, step_count)

    def end(self, session: Session) -> None:
        self._monitor.close()
