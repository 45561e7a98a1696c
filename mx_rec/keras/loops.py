"""Synchronizes the ranks in `fit`, `evaluate` and `predict`, even if their batch counts differ.

Before each step the ranks exchange their batch counts. A training epoch ends when the first rank runs out of data. In
the other loops, a rank without data repeats its last batch and discards the result, which serves the other ranks'
lookups.
"""

import inspect
import itertools
from typing import Any, Callable, Iterator, List, Optional, Tuple

from mx_rec.common.log import logger
from mx_rec.distributed.communicator import Communicator
from mx_rec.distributed.end_of_data import BatchAgreement, agree_on_batch_count
from mx_rec.keras import builtin_callbacks, metrics, replication
from mx_rec.keras.internals import (
    EpochIterator,
    Logs,
    RunningLoop,
    end_epoch,
    find_running_loop,
    flatten_logs,
    get_element_spec,
    has_tables,
    keras,
    pythonify_logs,
)
from mx_rec.tf.initialize import get_or_start_runtime
from mx_rec.tf.pipeline.eager_prefetch import create_empty_value
from mx_rec.tf.types import Structure, tf

_STATE_ATTRIBUTE = "_mx_rec_loop_state"

Step = Tuple[int, int, Iterator[Structure]]  # the indices of its first and last batch, and its batches


class _LoopState:
    """The synchronization state of one epoch iterator."""

    def __init__(self, communicator: Communicator) -> None:
        self.communicator = communicator
        self.is_started = False
        self.reduces_batch_logs = False
        self.has_warned = False
        self.last_batch: Optional[Structure] = None


def _is_distributed(model: keras.Model) -> bool:
    return has_tables(model.weights) or getattr(getattr(model, "optimizer", None), "synchronizes_ranks", False)


def _find_distributed_loop() -> Optional[RunningLoop]:
    """Returns the innermost running loop if all ranks take part in it. `_get_state` then works for it."""
    loop = find_running_loop()
    if loop is None or loop.callbacks is None:
        return None
    if not hasattr(loop.epoch_iterator, _STATE_ATTRIBUTE):
        if not _is_distributed(loop.model):
            return None
        setattr(loop.epoch_iterator, _STATE_ATTRIBUTE, _LoopState(get_or_start_runtime().communicator))
    return loop


def _get_state(loop: RunningLoop) -> _LoopState:
    state: _LoopState = getattr(loop.epoch_iterator, _STATE_ATTRIBUTE)
    return state


def _start_loop(loop: RunningLoop) -> None:
    """Replicates the model before the first step, which is after callbacks such as BackupAndRestore load weights."""
    state = _get_state(loop)
    state.is_started = True
    replication.replicate_model(loop.model, force_broadcast=loop.name == "fit")
    if loop.name != "fit":
        return
    replication.check_preprocessing_state(state.communicator, loop.model)
    builtin_callbacks.prepare_callbacks(state.communicator, loop.model, loop.callbacks)
    optimizer = loop.model.optimizer
    reads_logs = any(map(builtin_callbacks.reads_batch_logs, loop.callbacks.callbacks))
    is_built = getattr(optimizer, "built", False)
    reads_logs_by_rank, is_built_by_rank = zip(
        *state.communicator.all_gather_object("the start of fit()", (reads_logs, is_built))
    )
    state.reduces_batch_logs = any(reads_logs_by_rank)
    if all(is_built_by_rank):  # otherwise the first step builds and broadcasts it
        replication.replicate_variables(optimizer.variables, force_broadcast=True)


def _read_step(read_next: Callable[[], Step], epoch_iterator: EpochIterator) -> Tuple[int, int, List[Structure]]:
    """Returns this rank's next step with its batches in a list, which is empty at the end of the epoch."""
    try:
        first_index, last_index, iterator = read_next()
    except StopIteration:
        return 0, 0, []
    batches = list(itertools.islice(iterator, epoch_iterator.steps_per_execution))
    if len(batches) < epoch_iterator.steps_per_execution:
        with epoch_iterator.catch_stop_iteration():  # so that Keras restarts the iterator in the next epoch
            raise StopIteration
        end_epoch(epoch_iterator)
    return first_index, last_index, batches


def _agree_on_step(loop: RunningLoop, local_batch_count: int) -> BatchAgreement:
    name = f"the next step of {loop.name}()"
    return agree_on_batch_count(_get_state(loop).communicator, name, local_batch_count, loop.name == "fit")


def _create_empty_batch(loop: RunningLoop) -> Structure:
    return tf.nest.map_structure(
        lambda spec: create_empty_value(spec) if isinstance(spec, tf.TypeSpec) and hasattr(spec, "shape") else None,
        get_element_spec(loop.epoch_iterator),
    )


def _serve_lookups(loop: RunningLoop, batch_count: int) -> None:
    """Runs `batch_count` batches only to serve the other ranks' lookups, and leaves the metrics unchanged."""
    if not batch_count:
        return
    last_batch = _get_state(loop).last_batch
    batch = _create_empty_batch(loop) if last_batch is None else last_batch
    model = loop.model
    if loop.name == "predict":
        for _ in range(batch_count):
            model.predict_function([batch])
        return
    saved_values = [(variable, variable.numpy()) for variable in metrics.get_metric_variables(model)]
    for _ in range(batch_count):
        model.test_function(iter([batch]))
    model.reset_metrics()  # for the metrics that these steps have built
    for variable, value in saved_values:
        variable.assign(value)


def _serve_until_all_finish(loop: RunningLoop) -> None:
    while True:
        batch_count = _agree_on_step(loop, 0).batch_count
        if not batch_count:
            return
        _serve_lookups(loop, batch_count)


def _limit_training_step(loop: RunningLoop, batches: List[Structure]) -> List[Structure]:
    """Returns as many of `batches` as every rank has, and ends the epoch if that drops any."""
    agreement = _agree_on_step(loop, len(batches))
    if agreement.batch_count < len(batches):
        state = _get_state(loop)
        if not state.has_warned:
            logger.warning("the epoch ends on all ranks because rank %d ran out of data", agreement.shortest_rank)
            state.has_warned = True
        end_epoch(loop.epoch_iterator)
        loop.epoch_iterator.data_adapter.on_epoch_end()
    return batches[: agreement.batch_count]


def _synchronize_stop_request(loop: RunningLoop) -> None:
    requests = _get_state(loop).communicator.all_gather_object("stop_training", bool(loop.model.stop_training))
    loop.model.stop_training = any(requests)


def get_next_step(original: Callable[[EpochIterator], Step], epoch_iterator: EpochIterator) -> Step:
    """Wraps the epoch iterator's `__next__`."""
    loop = _find_distributed_loop()
    if loop is None or loop.epoch_iterator is not epoch_iterator:
        return original(epoch_iterator)
    state = _get_state(loop)
    is_first_step = not state.is_started
    if is_first_step:
        _start_loop(loop)
    first_index, last_index, batches = _read_step(lambda: original(epoch_iterator), epoch_iterator)
    if loop.name == "fit":
        batches = _limit_training_step(loop, batches)
    else:
        if loop.name == "predict" and is_first_step and not batches:  # Keras needs one result, for its structure
            batches = [_create_empty_batch(loop)]
        if batches:
            state.last_batch = batches[-1]
            _serve_lookups(loop, _agree_on_step(loop, len(batches)).batch_count - len(batches))
    if not batches:
        raise StopIteration
    return first_index, last_index, iter(batches)


def end_train_batch(
    original: Callable[..., None], callbacks: keras.callbacks.CallbackList, batch: int, logs: Optional[Logs] = None
) -> None:
    """Wraps `CallbackList.on_train_batch_end`."""
    loop = _find_distributed_loop()
    if loop is None or loop.callbacks is not callbacks:
        original(callbacks, batch, logs)
        return
    state = _get_state(loop)
    if not state.is_started:  # this step has created the model's tables
        _start_loop(loop)
    if state.reduces_batch_logs:
        logs = metrics.reduce_logs(state.communicator, loop.model, logs, keep_state=False)
    original(callbacks, batch, logs)
    if state.reduces_batch_logs:
        _synchronize_stop_request(loop)


def end_train_epoch(
    original: Callable[..., None], callbacks: keras.callbacks.CallbackList, epoch: int, logs: Optional[Logs] = None
) -> None:
    """Wraps `CallbackList.on_epoch_end`."""
    original(callbacks, epoch, logs)
    loop = _find_distributed_loop()
    if loop is not None and loop.callbacks is callbacks:
        _synchronize_stop_request(loop)


def end_prediction(
    original: Callable[..., None], callbacks: keras.callbacks.CallbackList, logs: Optional[Logs] = None
) -> None:
    """Wraps `CallbackList.on_predict_end`."""
    loop = _find_distributed_loop()
    if loop is not None and loop.callbacks is callbacks:
        _serve_until_all_finish(loop)
    original(callbacks, logs)


def compute_epoch_logs(original: Callable[..., Logs], model: keras.Model, logs: Logs) -> Logs:
    """Wraps the method by which `fit` and `evaluate` get their metrics after the last batch."""
    loop = _find_distributed_loop()
    if loop is None or loop.model is not model:
        return original(model, logs)
    if loop.name == "evaluate":
        _serve_until_all_finish(loop)
    replication.replicate_variables(model.weights)  # the first step may have built more
    local_logs = original(model, logs) if logs else {}
    return metrics.reduce_logs(_get_state(loop).communicator, model, local_logs, keep_state=True)


def run_on_batch(original: Callable[..., Logs], model: keras.Model, *args: Any, **kwargs: Any) -> Structure:
    """Wraps `train_on_batch` and `test_on_batch`."""
    call = inspect.signature(original).bind(model, *args, **kwargs)
    returns_dict = call.arguments.get("return_dict", False)
    call.arguments["return_dict"] = True
    logs = original(*call.args, **call.kwargs)
    if _is_distributed(model):
        logs = pythonify_logs(metrics.reduce_logs(get_or_start_runtime().communicator, model, logs, keep_state=False))
    return logs if returns_dict else flatten_logs(model, logs)
