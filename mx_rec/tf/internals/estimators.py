"""Estimators, which TensorFlow has up to 2.15, and the private parts of their training and evaluation."""

import contextlib
from typing import Any, Callable, Dict, Iterator, NoReturn, Optional

from mx_rec.tf.types import Operation, Tensor, tf

HAS_ESTIMATORS = hasattr(tf, "estimator")

Estimator = Any  # a `tf.estimator.Estimator`
EvaluationResults = Dict[str, Any]  # by metric name
AfterRun = Callable[[tf.train.SessionRunContext, tf.train.SessionRunValues], None]


class _UnavailableEstimatorClass:
    def __new__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(f"Estimators ended with TensorFlow 2.15, and this is {tf.__version__}; install an older one")


def get_estimator_class(name: str) -> Any:
    """Returns `tf.estimator.<name>`, or without Estimators a class that can be subclassed but not instantiated."""
    return getattr(tf.estimator, name) if HAS_ESTIMATORS else _UnavailableEstimatorClass


@contextlib.contextmanager
def skip_redundant_warm_start(estimator: Estimator) -> Iterator[None]:
    """Disables the warm start of `estimator` if it has a checkpoint, whose restore would overwrite those values."""
    if not estimator.latest_checkpoint():
        yield
        return
    settings = estimator._warm_start_settings
    estimator._warm_start_settings = None
    try:
        yield
    finally:
        estimator._warm_start_settings = settings


def run_evaluation(
    create_hook: Callable[[Operation, Dict[str, Tensor]], Optional[tf.train.SessionRunHook]],
    after_summaries: Callable[[], None],
    original: Callable[..., EvaluationResults],
    estimator: Estimator,
    **arguments: Any,
) -> EvaluationResults:
    """Wraps `Estimator._evaluate_run`. Both callbacks run with the evaluation graph as the default.

    Args:
        create_hook: Takes the metrics' update op and a dict of their value tensors. Returns None, or a hook whose
            `end` runs before any other's, and whose `merge_results(results)` returns the results to report.
        after_summaries: Called once the results are in the event file, if there is a hook.
        original: The wrapped method.
        estimator: The method's `self`.
        **arguments: The method's arguments.
    """
    hook = create_hook(arguments["update_op"], arguments["eval_dict"])
    if hook is None:
        return original(estimator, **arguments)
    results = original(estimator, **{**arguments, "all_hooks": [hook, *arguments["all_hooks"]]})
    after_summaries()
    return results


def merge_evaluation_results(
    original: Callable[..., EvaluationResults], *args: Any, **kwargs: Any
) -> EvaluationResults:
    """Wraps `_evaluate_once`, so that the hook that `run_evaluation` has added replaces the results."""
    results = original(*args, **kwargs)
    hooks = kwargs.get("hooks")
    return hooks[0].merge_results(results) if hooks and hasattr(hooks[0], "merge_results") else results


class EarlyStoppingView:
    """A view of the hook that `make_early_stopping_hook` returns."""

    def __init__(self, hook: tf.train.SessionRunHook) -> None:
        self._hook = hook
        self.every_seconds: Optional[float] = hook._timer._every_secs
        self.every_steps: int = hook._timer._every_steps  # None if `every_seconds` is set
        self.should_stop: Callable[[], bool] = hook._should_stop_fn

    def stop_training(self, run_context: tf.train.SessionRunContext) -> None:
        run_context.session.run(self._hook._stop_op)
        run_context.request_stop()


def begin_early_stopping(
    create_after_run: Callable[[EarlyStoppingView], Optional[AfterRun]],
    original: Callable[[tf.train.SessionRunHook], None],
    hook: tf.train.SessionRunHook,
) -> None:
    """Wraps the early stopping hook's `begin`. A result of `create_after_run` replaces `after_run` for one session."""
    original(hook)
    vars(hook).pop("after_run", None)
    after_run = create_after_run(EarlyStoppingView(hook))
    if after_run is not None:
        hook.after_run = after_run
