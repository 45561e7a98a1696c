"""Lets an Estimator evaluate and export during training on the training graph's tables, without a second copy."""

import inspect
import os
import threading
from typing import Any, Callable, Dict, Optional, TypeVar

from mx_rec.checkpoint.paths import CheckpointPath
from mx_rec.tf.table import Table
from mx_rec.tf.table_scope import get_graph_tables, share_tables
from mx_rec.tf.types import Graph, tf

_Result = TypeVar("_Result")


class _TrainingState(threading.local):
    graph: Optional[Graph] = None  # of the Estimator that this thread trains


_training = _TrainingState()


def record_training_graph(original: Callable[..., _Result], *args: Any, **kwargs: Any) -> _Result:
    """Wraps `Estimator._train_with_estimator_spec`."""
    previous_graph = _training.graph
    _training.graph = tf.get_default_graph()
    try:
        return original(*args, **kwargs)
    finally:
        _training.graph = previous_graph


def _find_shareable_tables(checkpoint_path: str) -> Dict[str, Table]:
    """Returns the training tables if their contents equal the checkpoint's, and otherwise none."""
    if _training.graph is None:
        return {}
    tables = get_graph_tables(_training.graph)
    prefix = CheckpointPath.from_prefix(os.fsdecode(checkpoint_path)).absolute.prefix
    is_current = all(table.history.checkpoint_prefix == prefix for table in tables.values() if table.is_save)
    return tables if is_current else {}


def build_graph_for_checkpoint(original: Callable[..., _Result], *args: Any, **kwargs: Any) -> _Result:
    """Wraps an Estimator's method that builds a graph into which its `checkpoint_path` will be restored."""
    checkpoint_path = inspect.signature(original).bind(*args, **kwargs).arguments.get("checkpoint_path")
    if checkpoint_path is None:  # InMemoryEvaluatorHook restores nothing
        return original(*args, **kwargs)
    with share_tables(_find_shareable_tables(checkpoint_path)):
        return original(*args, **kwargs)


def begin_in_memory_evaluation(original: Callable[..., None], hook: tf.train.SessionRunHook) -> None:
    """Wraps `InMemoryEvaluatorHook.begin`."""
    with share_tables(get_graph_tables(tf.get_default_graph())):
        original(hook)
