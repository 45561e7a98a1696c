"""Computes a model's metrics over the examples of all ranks, by reducing the metrics' variables."""

import threading
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence, Union

import numpy as np

from mx_rec.common.log import logger
from mx_rec.distributed.communicator import Communicator
from mx_rec.keras.internals import Logs, get_backend_variable, keras, observe_eager_ops
from mx_rec.tf.replication.metric_state import REDUCTIONS_BY_OP_TYPE, check_metric_shapes
from mx_rec.tf.types import Graph, Structure, Tensor, tf

_REDUCTION_ATTRIBUTE = "_mx_rec_reduction"
_OBSERVED_ATTRIBUTE = "_mx_rec_is_observed"
_COLLECTIVE_NAME = "the reduction of a Keras model's metrics"
# Each function takes a variable's values, stacked in rank order.
_REDUCTIONS: Dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "sum": lambda values: values.sum(0),
    "mean": lambda values: values.mean(0),
    "max": lambda values: values.max(0),
    "min": lambda values: values.min(0),
    "only_first_replica": lambda values: values[0],
}
_REDUCTIONS_BY_OP_TYPE = {**REDUCTIONS_BY_OP_TYPE, "Sub": "sum", "TensorScatterAdd": "sum"}
_COPY_OP_TYPES = ("Identity", "Cast", "Reshape")
_PLAIN_READ = ""  # in place of a reduction, for a tensor that is the variable's value


class _RankMetrics(NamedTuple):
    """One rank's input to the reduction."""

    variable_values: List[np.ndarray]
    logs: Logs
    metric_keys: List[str]  # of the logs that are the results of metrics with variables


class _ExtremumOp(NamedTuple):
    """An eagerly executed `Maximum` or `Minimum`."""

    reduction: str
    inputs: Sequence[Tensor]
    output: Tensor


class _ThreadState(threading.local):
    extremum_ops: Sequence[_ExtremumOp] = ()  # those of the eager metric update that is being observed


_thread_state = _ThreadState()


def observe_first_update(
    original: Callable[..., Structure], compiled_metrics: keras.Metric, *args: Any, **kwargs: Any
) -> Structure:
    """Wraps `update_state` of a model's compiled metrics, and records the extremum ops of its first eager call.

    `infer_reduction` needs them, because an eager tensor has no reference to the op that produced it.
    """
    if not tf.executing_eagerly() or hasattr(compiled_metrics, _OBSERVED_ATTRIBUTE):
        return original(compiled_metrics, *args, **kwargs)
    setattr(compiled_metrics, _OBSERVED_ATTRIBUTE, True)
    extremum_ops: List[_ExtremumOp] = []

    def record_op(
        raw_type: Union[str, bytes],
        inputs: Sequence[Tensor],
        attributes: object,
        outputs: Sequence[Tensor],
        *other_args: Any,
        **other_kwargs: Any,
    ) -> None:
        op_type = raw_type.decode() if isinstance(raw_type, bytes) else raw_type
        if op_type in ("Maximum", "Minimum"):
            extremum_ops.append(_ExtremumOp(_REDUCTIONS_BY_OP_TYPE[op_type], inputs, outputs[0]))

    _thread_state.extremum_ops = extremum_ops
    try:
        with observe_eager_ops(record_op):
            return original(compiled_metrics, *args, **kwargs)
    finally:
        _thread_state.extremum_ops = ()


def _find_accumulation(tensor: Tensor, handle: Tensor) -> Optional[str]:
    """Returns the reduction that `tensor` applies to the variable `handle`, `_PLAIN_READ`, or otherwise None."""
    op = tensor.op
    if op.type == "ReadVariableOp":
        return _PLAIN_READ if op.inputs[0] is handle else None
    if op.type in _COPY_OP_TYPES:
        return _find_accumulation(op.inputs[0], handle)
    reduction = _REDUCTIONS_BY_OP_TYPE.get(op.type)
    if reduction is None:
        return None
    operands = op.inputs[:1] if op.type == "Sub" else op.inputs
    is_accumulation = any(_find_accumulation(operand, handle) in (_PLAIN_READ, reduction) for operand in operands)
    return reduction if is_accumulation else None


def _is_in_graph(tensor: Tensor, graph: Graph) -> bool:
    return getattr(tensor, "graph", None) is graph  # an eager tensor has none


def infer_reduction(variable: keras.Variable, value: object) -> None:
    """Infers from the assignment of `value` how a metric's variable accumulates. Keras declares every one as a sum."""
    if getattr(variable, "synchronization", None) != "on_read" or not isinstance(value, tf.Tensor):
        return
    if tf.executing_eagerly():
        for op in _thread_state.extremum_ops:
            if op.output is value and any(np.array_equal(operand, variable.numpy()) for operand in op.inputs):
                setattr(variable, _REDUCTION_ATTRIBUTE, op.reduction)
        return
    backend_variable = get_backend_variable(variable)
    graph = tf.get_default_graph()
    if backend_variable is None or not graph.building_function or not _is_in_graph(value, graph):
        return
    reduction = _find_accumulation(value, graph.capture(backend_variable.handle))
    if reduction or not hasattr(variable, _REDUCTION_ATTRIBUTE):  # a traced reset does not override an update
        setattr(variable, _REDUCTION_ATTRIBUTE, reduction or None)


def _get_reduction(variable: keras.Variable) -> str:
    if variable.aggregation in ("mean", "only_first_replica"):
        return str(variable.aggregation)
    reduction = getattr(variable, _REDUCTION_ATTRIBUTE, "sum")
    if reduction is None:
        logger.warning(
            "metric variable %r is not updated as a sum, maximum or minimum, so the ranks' values are averaged; "
            'declare that with add_variable(aggregation="mean"), or update it with assign_add',
            variable.path,
        )
        reduction = "mean"
        setattr(variable, _REDUCTION_ATTRIBUTE, reduction)
    return str(reduction)


def get_metric_variables(model: keras.Model) -> List[keras.Variable]:
    """Returns the variables of all metrics of `model`, without duplicates."""
    return list({id(variable): variable for metric in model.metrics for variable in metric.variables}.values())


def _convert_to_numpy(logs: Logs) -> Logs:
    return dict(keras.tree.map_structure(lambda value: value.numpy() if hasattr(value, "numpy") else value, logs))


def _compute_results(model: keras.Model) -> Logs:
    """Returns the results of the metrics that have Keras variables. The state of the others cannot be reduced."""
    results = {}
    for metric in model.metrics:
        if metric.variables:
            result = metric.result()
            results.update(result if isinstance(result, dict) else {metric.name: result})
    return _convert_to_numpy(results)


def _is_numeric(value: Structure) -> bool:
    return np.asarray(value).dtype.kind in "biuf"


def _is_close(first: Structure, second: Structure) -> bool:
    is_comparable = _is_numeric(first) and _is_numeric(second) and np.shape(first) == np.shape(second)
    return is_comparable and bool(np.allclose(first, second, rtol=1e-4, atol=1e-7, equal_nan=True))


def _average_values(values: Sequence[Structure]) -> Structure:
    """Returns the mean of one log entry's values, or the first value if they are not numbers of one shape."""
    if all(isinstance(value, dict) for value in values):
        return _average_logs(values)
    is_comparable = all(_is_numeric(value) and np.shape(value) == np.shape(values[0]) for value in values)
    return np.mean(values, 0) if is_comparable else values[0]


def _average_logs(logs_by_rank: Sequence[Logs]) -> Logs:
    keys = dict.fromkeys(key for logs in logs_by_rank for key in logs)
    return {key: _average_values([logs[key] for logs in logs_by_rank if key in logs]) for key in keys}


def reduce_logs(communicator: Communicator, model: keras.Model, logs: Structure, keep_state: bool) -> Structure:
    """Returns `logs` over all ranks, equal on every rank. An entry that is no metric's result is averaged.

    Args:
        communicator: Connects the ranks, which must all make this call.
        model: The model whose metrics produced `logs`.
        logs: This rank's logs. Any value other than a dict is returned unchanged.
        keep_state: Whether the metrics keep the reduced state. They must then be reset before their next update.
    """
    if not isinstance(logs, dict):
        return logs
    variables = get_metric_variables(model)
    local_logs = _convert_to_numpy(logs)
    local_results = _compute_results(model)
    metric_keys = [key for key, value in local_logs.items() if _is_close(value, local_results.get(key))]
    local_values = [np.asarray(variable.numpy()) for variable in variables]
    by_rank = communicator.all_gather_object(_COLLECTIVE_NAME, _RankMetrics(local_values, local_logs, metric_keys))
    values_by_rank = [metrics.variable_values for metrics in by_rank]
    check_metric_shapes(values_by_rank)
    for variable, *values in zip(variables, *values_by_rank):
        reduced_value = _REDUCTIONS[_get_reduction(variable)](np.stack(values))
        variable.assign(np.asarray(reduced_value, values[0].dtype))
    results = _compute_results(model)
    if not keep_state:
        for variable, value in zip(variables, local_values):
            variable.assign(value)
    reduced_logs = _average_logs([metrics.logs for metrics in by_rank])
    for key in reduced_logs:
        if all(key in metrics.metric_keys for metrics in by_rank if key in metrics.logs):
            reduced_logs[key] = results[key]
    return {key: tf.constant(value) if _is_numeric(value) else value for key, value in reduced_logs.items()}
