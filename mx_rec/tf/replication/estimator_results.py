"""Gives all ranks the same results from an Estimator's evaluation, and the same export and early stopping decisions."""

from typing import Callable, Dict, List, Optional

import numpy as np

from mx_rec.distributed.communicator import Communicator
from mx_rec.distributed.timer import SharedTimer
from mx_rec.tf.internals.estimators import AfterRun, EarlyStoppingView, EvaluationResults
from mx_rec.tf.internals.sessions import read_variables, write_variables
from mx_rec.tf.ops.graph_state import get_graph_state
from mx_rec.tf.replication.metric_state import check_metric_shapes, combine_metric_values, find_metric_reductions
from mx_rec.tf.replication.variable_sync import get_multi_rank_communicator, report_divergence
from mx_rec.tf.types import Operation, Session, Structure, Variable, tf


class _LastEvaluation:
    """The state of the latest evaluation that exporters need, because they run after its graph is gone."""

    communicator: Optional[Communicator] = None  # set if all ranks took part


_last_evaluation = _LastEvaluation()


def _get_graph_communicator() -> Optional[Communicator]:
    """Returns None on one rank, and for a model without tables, which one rank may train or evaluate alone."""
    return get_multi_rank_communicator() if get_graph_state().tables else None


def _are_close(first: object, second: object) -> bool:
    """Returns whether two results differ by rounding at most. Strings are summaries of one batch, and always pass."""
    first_array = np.asarray(first)
    second_array = np.asarray(second)
    if first_array.dtype.kind not in "biufc":
        return True
    if first_array.shape != second_array.shape:
        return False
    return bool(np.allclose(first_array, second_array, rtol=1e-5, equal_nan=True))


class _MetricReductionHook(tf.train.SessionRunHook):
    """A hook that combines the metrics' variables over all ranks after the last batch, before the final fetch."""

    def __init__(self, communicator: Communicator, reductions: Dict[Variable, str]) -> None:
        self._communicator = communicator
        self._reductions = reductions
        self._variables = sorted(reductions, key=lambda variable: variable.name)
        self._initial_values: List[np.ndarray] = []
        self._step_count = 0

    def after_create_session(self, session: Session, coord: tf.train.Coordinator) -> None:
        self._initial_values = read_variables(session, self._variables)

    def after_run(self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues) -> None:
        self._step_count += 1

    def end(self, session: Session) -> None:
        local_state = (self._initial_values, read_variables(session, self._variables), self._step_count)
        states = self._communicator.all_gather_object("the metrics of an Estimator", local_state)
        initial_by_rank, final_by_rank, step_counts = zip(*states)
        check_metric_shapes(final_by_rank)
        assignments = []
        for index, variable in enumerate(self._variables):
            initial_values = [values[index] for values in initial_by_rank]
            final_values = [values[index] for values in final_by_rank]
            value = combine_metric_values(self._reductions[variable], initial_values, final_values, list(step_counts))
            assignments.append((variable, value))
        write_variables(session, assignments)

    def merge_results(self, results: EvaluationResults) -> EvaluationResults:
        """Returns rank 0's results, after checking that those of the other ranks differ by rounding at most."""
        root_results, *other_results = self._communicator.all_gather_object("the results of an Estimator", results)
        differing_names = sorted(
            name
            for name, value in root_results.items()
            if not all(_are_close(value, other.get(name, ())) for other in other_results)
        )
        if differing_names:
            report_divergence(
                f"the metrics {differing_names} differ between ranks, because their state cannot be combined over "
                "ranks. Keep a metric's state in variables that each batch adds to, as tf.metrics does, or that it "
                "updates with tf.maximum or tf.minimum; or compute its value with mx_rec.allreduce"
            )
        return dict(root_results)


def create_metric_reduction_hook(update_op: Operation, values: Dict[str, Structure]) -> Optional[_MetricReductionHook]:
    """Returns the hook that reduces the metrics of the default graph's evaluation, or None if it needs none.

    Args:
        update_op: The op that the evaluation runs for each batch.
        values: The tensors that it fetches at the end, by metric name.
    """
    communicator = _get_graph_communicator()
    _last_evaluation.communicator = communicator
    if communicator is None:
        return None
    return _MetricReductionHook(communicator, find_metric_reductions(update_op, values))


def wait_for_summaries() -> None:
    """Waits until every rank has written its event file, because exporters and early stopping read them all."""
    if _last_evaluation.communicator is not None:
        _last_evaluation.communicator.all_gather_object("the summaries of an Estimator's evaluation", None)


def read_best_result(
    original: Callable[[object, str], Optional[EvaluationResults]], exporter: object, event_file_pattern: str
) -> Optional[EvaluationResults]:
    """Wraps `BestExporter._get_best_eval_result`, so that all ranks use the result that rank 0 reads."""
    communicator = _last_evaluation.communicator
    if communicator is None:
        return original(exporter, event_file_pattern)
    local_result = original(exporter, event_file_pattern) if communicator.rank == 0 else None
    return communicator.all_gather_object("BestExporter", local_result)[0]


def delete_old_exports(original: Callable[[object, str], None], exporter: object, directory: str) -> None:
    """Wraps an exporter's `_garbage_collect_exports`, so that only rank 0 deletes."""
    if _last_evaluation.communicator is None or _last_evaluation.communicator.rank == 0:
        original(exporter, directory)


def create_early_stopping_callback(hook: EarlyStoppingView) -> Optional[AfterRun]:
    """Returns an `after_run` for `hook` that stops all ranks in the same step, or None if the built-in one suffices.

    It counts runs, because the global step that a hook reads races with its increment and may differ between ranks.
    """
    communicator = _get_graph_communicator()
    if communicator is None:
        return None
    timer = None
    if hook.every_seconds is not None:
        timer = SharedTimer(communicator, "early stopping's timer", hook.every_seconds)
    run_count = 0

    def after_run(run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues) -> None:
        nonlocal run_count
        is_due = run_count % hook.every_steps == 0 if timer is None else run_count == 0 or timer.is_expired()
        run_count += 1
        if not is_due:
            return
        if timer is not None:
            timer.restart()
        if any(communicator.all_gather_object("early stopping", bool(hook.should_stop()))):
            hook.stop_training(run_context)

    return after_run
