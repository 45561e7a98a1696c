"""Checks that keep TensorFlow's other ways of saving and loading from silently omitting the tables."""

import os
from typing import Any, Callable, Optional, Set

from mx_rec.checkpoint.paths import CheckpointPath
from mx_rec.common.log import logger
from mx_rec.tf.internals.saver import get_var_list, has_master, is_iterator_state, unwrap_session
from mx_rec.tf.ops.graph_state import get_graph_state
from mx_rec.tf.pipeline.iterator_rewriter import IteratorRegistry
from mx_rec.tf.saving import coverage
from mx_rec.tf.types import Graph, Session, tf


class _ReportedTables:
    """The graph component that lists the tables that a Saver has saved, or that a warning has named as not saved."""

    def __init__(self) -> None:
        self.names: Set[str] = set()


def check_object_checkpoint_in_graph_mode() -> None:
    names = list(coverage.get_saveable_tables(tf.get_default_graph()))
    if names:
        raise ValueError(
            f"an object-based checkpoint would lack the tables {names}; save with tf.compat.v1.train.Saver"
        )


def check_additional_meta_graph(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Wraps `saved_model.Builder.add_meta_graph`."""
    if get_graph_state().tables:
        raise ValueError("a graph with tables must be a SavedModel's first, added with add_meta_graph_and_variables")
    return original(*args, **kwargs)


def check_worker_session(
    original: Callable[..., Session], creator: tf.train.WorkerSessionCreator, *args: Any, **kwargs: Any
) -> Session:
    """Wraps `WorkerSessionCreator.create_session`."""
    if get_graph_state().tables and not has_master(creator):
        raise ValueError("is_chief=False waits for a chief's session, but each rank has its own; leave is_chief true")
    return original(creator, *args, **kwargs)


def check_restore_without_tables(saver: tf.train.Saver, session: Optional[Session]) -> None:
    graph = getattr(session, "graph", None)
    if graph is None or coverage.is_registered(saver) or get_graph_state(graph).tables:
        return
    if any(op.type == "MxRecTable" for op in graph.get_operations()):
        raise ValueError("tables cannot be restored into an imported graph; build the model again with create_table")


def mark_skipped_tables(session: Optional[Session], prefix: str) -> None:
    """Marks the tables that a restore has left without rows, so that reading them is an error."""
    graph = getattr(session, "graph", None)
    if graph is None:
        return
    for name, table in coverage.get_saveable_tables(graph).items():
        if table.history.is_trained or table.history.has_initial_rows:
            continue
        table.history.skipped_checkpoint = os.fsdecode(prefix)
        if table.history.is_initialized and CheckpointPath.from_prefix(os.fsdecode(prefix)).has_table_directory():
            logger.warning("%s has tables, but this Saver does not cover %r, which starts empty", prefix, name)


def check_before_save(session: Optional[Session], covered_tables: coverage.TablesBySavedName) -> None:
    """Raises if a covered table does not belong to `session`, and warns once of each table that no Saver has saved."""
    graph = getattr(session, "graph", None)
    if graph is None:
        return
    for table in covered_tables.values():
        table.history.check_access(unwrap_session(session), accepts_empty=True)
    reported_names = get_graph_state(graph).get_component(_ReportedTables).names
    reported_names.update(table.table_name for table in covered_tables.values())
    unsaved_names = sorted(set(coverage.get_saveable_tables(graph)) - reported_names)
    if unsaved_names:
        logger.warning("this Saver does not cover the tables %s; add their variables to var_list", unsaved_names)
        reported_names.update(unsaved_names)


def check_before_export(session: Session) -> None:
    for table in coverage.get_saveable_tables(session.graph).values():
        table.history.check_access(session, accepts_empty=False)


def check_iterator_state(saver: tf.train.Saver, graph: Graph, rank_count: int) -> None:
    saves_iterator = any(map(is_iterator_state, coverage.flatten_var_list(get_var_list(saver))))
    if saves_iterator and (rank_count > 1 or get_graph_state(graph).get_component(IteratorRegistry).iterators):
        raise ValueError(
            "an iterator's state cannot be saved with several ranks or after the graph modifier; to resume, skip the "
            "batches that the global step has used"
        )
