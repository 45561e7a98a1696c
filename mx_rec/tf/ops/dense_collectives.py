"""Collectives on dense tensors, and their gradients."""

import functools
import weakref
from typing import List, Optional, Sequence, Set, Tuple

import numpy as np

from mx_rec.common.validation import check_choice, make_argument_error
from mx_rec.distributed import dense
from mx_rec.distributed.collectives import AllToAll, Channel, Collective, split_array
from mx_rec.distributed.communicator import Communicator
from mx_rec.distributed.kernels.reduction import REDUCTIONS
from mx_rec.runtime.context import get_runtime
from mx_rec.tf.context import ConfigInitializer
from mx_rec.tf.internals.control_flow import is_building_branch
from mx_rec.tf.internals.graphs import isolated_scope, replace_input, require_graph_mode
from mx_rec.tf.ops.ancestry import get_training_ops, iterate_ancestors
from mx_rec.tf.ops.bridge import OpCall
from mx_rec.tf.ops.collective_ops import ChannelRegistry, build_collective_op, build_kernel_collective_op
from mx_rec.tf.ops.graph_state import get_graph_state
from mx_rec.tf.ops.reducers import ReduceFunction
from mx_rec.tf.ops.table_variable import TableVariable
from mx_rec.tf.ops.tracing import FunctionCache, attach_gradient, call_in_graph, record_as_single_op
from mx_rec.tf.types import Operation, Structure, Tensor, TensorLike, Variable, tf

_REDUCIBLE_TYPES = (tf.float16, tf.float32, tf.float64, tf.int32, tf.int64)
_OPAQUE_TYPES = (tf.string, tf.variant, tf.resource)

_eager_functions: FunctionCache = {}


def _reshape_like(flat_result: Tensor, tensor: Tensor) -> Tensor:
    result = tf.reshape(flat_result, tf.shape(tensor))
    result.set_shape(tensor.shape)
    return result


def _attach_float_gradient(gradient_name: str, result: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    return attach_gradient(gradient_name, result, inputs) if result.dtype.is_floating else result


def _find_lookup_modes(tensor: Tensor) -> Set[bool]:
    """Returns the values of `is_train` among the lookups on which `tensor` depends."""
    graph_state = get_graph_state()
    source_ops = graph_state.find_source_ops([tensor.op])
    return {graph_state.lookups[op].is_train for op in source_ops if op in graph_state.lookups}


def _is_part_of_training(collective_op: Operation) -> bool:
    registry = get_graph_state(collective_op.graph).get_component(ChannelRegistry)
    return collective_op in registry.find_collective_ops(iterate_ancestors(get_training_ops(collective_op.graph)))


def _reduce_with_communicator(communicator: Communicator, tensor: Tensor, reduction: str, name: str) -> Tensor:
    channel = Channel(name)
    lookup_modes = _find_lookup_modes(tensor)
    dtype = tensor.dtype.base_dtype
    empty = np.empty(0, dtype.as_numpy_dtype)
    result_ops: weakref.WeakSet[Operation] = weakref.WeakSet()  # the check must not keep the graph alive
    kernel = communicator.create_all_reduce_kernel(empty.dtype, reduction)

    def configure_end_of_data() -> None:
        # An evaluation continues while any rank has data. Only the complete graph shows whether this op is part of one.
        is_evaluation = (
            True not in lookup_modes
            and bool(lookup_modes or channel.iterators)
            and not any(map(_is_part_of_training, result_ops))
        )
        kernel.set_skips_empty_parts(is_evaluation)
        channel.run_with_empty_input = functools.partial(kernel.reduce_array, empty, empty) if is_evaluation else None

    (flat_result,) = build_kernel_collective_op(
        "MxRecAllreduce", communicator, channel, kernel, [tensor], [dtype], [configure_end_of_data]
    )
    result_ops.add(flat_result.op)
    return _reshape_like(flat_result, tensor)


def _select_reduce_function(communicator: Communicator, tensor: Tensor) -> ReduceFunction:
    reducer = ConfigInitializer.get_instance().reducer
    # Other libraries hang when a rank's data ends, unless a training lookup has shown that all ranks are in the step.
    is_on_all_ranks = True in _find_lookup_modes(tensor) or not get_graph_state().find_source_ops([tensor.op])
    # They would also hang if the ranks took different branches.
    if (
        reducer is not None
        and is_on_all_ranks
        and not is_building_branch()
        and tensor.dtype.base_dtype in reducer.dtypes
    ):
        return reducer.reduce
    return functools.partial(_reduce_with_communicator, communicator)


def _allreduce_tensor(communicator: Communicator, tensor: Tensor, reduction: str) -> Tensor:
    name = get_graph_state().make_unique_name(f"the {tensor.dtype.base_dtype.name} allreduce ({reduction})")
    reduce_tensor = _select_reduce_function(communicator, tensor)

    def build_result() -> Tensor:
        result = reduce_tensor(tensor, reduction, name)
        return _attach_float_gradient(f"MxRecAllreduce{reduction.title()}", result, [tensor])

    return record_as_single_op(build_result, [tensor])


def _allreduce_fused(communicator: Communicator, tensors: List[Tensor], reduction: str) -> List[Tensor]:
    """Reduces `tensors`, which have one dtype, in a single collective."""
    if len(tensors) == 1:
        return [_allreduce_tensor(communicator, tensors[0], reduction)]
    concatenated = tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)
    reduced = _allreduce_tensor(communicator, concatenated, reduction)
    parts = tf.split(reduced, tf.stack([tf.size(tensor) for tensor in tensors]), num=len(tensors))
    results = [tf.reshape(part, tf.shape(tensor)) for part, tensor in zip(parts, tensors)]
    for result, tensor in zip(results, tensors):
        result.set_shape(tensor.shape)
    return results


def _allreduce_by_dtype(
    communicator: Communicator, reduction: str, tensors: List[Optional[Tensor]]
) -> List[Optional[Tensor]]:
    results = list(tensors)
    for dtype in _REDUCIBLE_TYPES:
        indices = [i for i, tensor in enumerate(tensors) if tensor is not None and tensor.dtype.base_dtype == dtype]
        if not indices:
            continue
        for index, result in zip(indices, _allreduce_fused(communicator, [tensors[i] for i in indices], reduction)):
            results[index] = result
    return results


def _convert_to_reducible(value: TensorLike, reduction: str) -> Tensor:
    if isinstance(value, tf.IndexedSlices) and value.dense_shape is None:
        raise ValueError("tensor must be dense, but is a table's gradient; the sparse optimizer exchanges that itself")
    tensor = tf.convert_to_tensor(value)
    allowed_types = [dtype for dtype in _REDUCIBLE_TYPES if dtype.is_floating or reduction != "mean"]
    if tensor.dtype.base_dtype not in allowed_types:
        type_names = ", ".join(dtype.name for dtype in allowed_types)
        raise make_argument_error("tensor", tensor, f"of type {type_names} for a {reduction}")
    return tensor


@tf.autograph.experimental.do_not_convert()
def allreduce(tensor: Structure, reduction: str = "sum") -> Structure:
    """Reduces a tensor elementwise over all ranks, all of which must run the op.

    Args:
        tensor: A dense tensor, or a list or tuple of them. Those of one dtype share a collective, and None is kept.
        reduction: "sum", "mean", "max", "min" or "prod".

    Returns:
        The reduced tensor, or a list of them.
    """
    check_choice("reduction", reduction, list(REDUCTIONS))
    communicator = get_runtime().communicator
    is_list = isinstance(tensor, (list, tuple))
    values = tensor if is_list else [tensor]
    with tf.name_scope("allreduce"):
        tensors = [None if value is None else _convert_to_reducible(value, reduction) for value in values]
        if communicator.size > 1:
            build = functools.partial(_allreduce_by_dtype, communicator, reduction)
            tensors = call_in_graph(_eager_functions, (communicator, reduction, len(tensors)), build, tensors)
    return tensors if is_list else tensors[0]


# In the gradient functions of an all-reduce, the inputs of `op` are the result and this rank's tensor.


@tf.RegisterGradient("MxRecAllreduceSum")
def _build_sum_gradient(op: Operation, gradient: Tensor, _: object) -> List[Optional[Tensor]]:
    return [None, allreduce(gradient, "sum")]


@tf.RegisterGradient("MxRecAllreduceMean")
def _build_mean_gradient(op: Operation, gradient: Tensor, _: object) -> List[Optional[Tensor]]:
    return [None, allreduce(gradient, "mean")]


@tf.RegisterGradient("MxRecAllreduceMax")
@tf.RegisterGradient("MxRecAllreduceMin")
def _build_extremum_gradient(op: Operation, gradient: Tensor, _: object) -> List[Optional[Tensor]]:
    """Divides the gradient among the ranks whose value equals the result."""
    is_extremum = tf.cast(tf.equal(*op.inputs), gradient.dtype)
    total_gradient, extremum_count = allreduce([gradient, is_extremum])
    return [None, is_extremum * total_gradient / extremum_count]


@tf.RegisterGradient("MxRecAllreduceProd")
def _build_product_gradient(op: Operation, gradient: Tensor, _: object) -> List[Optional[Tensor]]:
    """Multiplies the gradient by the product of the other ranks' values, without dividing by zero."""
    is_zero = tf.cast(tf.equal(op.inputs[1], 0), gradient.dtype)
    nonzero_factor = op.inputs[1] + is_zero
    total_gradient, zero_count = allreduce([gradient, is_zero])
    nonzero_gradient = total_gradient * allreduce(nonzero_factor, "prod") / nonzero_factor
    are_others_nonzero = tf.cast(tf.equal(zero_count, is_zero), gradient.dtype)
    return [None, nonzero_gradient * are_others_nonzero]


def all_to_all(values: Tensor, counts: TensorLike) -> Tuple[Tensor, Tensor]:
    """Sends consecutive parts of a vector to the ranks, in rank order.

    Args:
        values: The vector.
        counts: How many of its values go to each rank.

    Returns:
        The received values in rank order, and how many came from each rank.
    """
    require_graph_mode("all_to_all")
    communicator = get_runtime().communicator
    counts = tf.cast(counts, tf.int64)
    dtype = values.dtype.base_dtype
    if dtype in _OPAQUE_TYPES:
        raise make_argument_error("tensor", values, "a tensor of numbers")
    if communicator.size == 1:
        return values, counts

    def create_collective(call: OpCall) -> Collective:
        array = call.get_input(0, dtype.as_numpy_dtype)
        sizes = call.get_input(1, np.int64)
        if sizes.size != communicator.size or sizes.sum() != array.size or (sizes < 0).any():
            raise ValueError(f"{array.size} values cannot be split into {sizes.tolist()} for {communicator.size} ranks")
        received, offsets = yield AllToAll(split_array(array, [0, *np.cumsum(sizes)]))
        call.set_outputs(received, np.diff(offsets))

    channel = Channel(get_graph_state().make_unique_name(f"the {dtype.name} all-to-all"))
    result, received_counts = build_collective_op(
        "MxRecAllToAll", communicator, channel, create_collective, [values, counts], [dtype, tf.int64]
    )
    result.set_shape([None])
    return _attach_float_gradient("MxRecAllToAllBack", result, [values, received_counts]), received_counts


@tf.RegisterGradient("MxRecAllToAllBack")
def _build_all_to_all_gradient(op: Operation, gradient: Tensor, *_: object) -> List[Optional[Tensor]]:
    received_counts = op.inputs[2]
    return [None, all_to_all(tf.convert_to_tensor(gradient), received_counts)[0], None]


class InitializerBroadcasts:
    """The graph component that lists the initializers which already broadcast."""

    def __init__(self) -> None:
        self.assign_ops: Set[Operation] = set()


def add_initializer_broadcast(communicator: Communicator, variable: Variable) -> None:
    """Rewires the initializer of `variable`, so that every rank receives the initial value of rank 0."""
    if communicator.size == 1:
        return
    rewired_ops = get_graph_state(variable.graph).get_component(InitializerBroadcasts).assign_ops
    assign_op = variable.initializer
    if assign_op in rewired_ops or assign_op.type not in ("Assign", "AssignVariableOp"):
        return
    if variable.dtype.base_dtype in _OPAQUE_TYPES or isinstance(variable, TableVariable):
        return
    rewired_ops.add(assign_op)

    local_value = assign_op.inputs[1]
    dtype = local_value.dtype.base_dtype

    def create_collective(call: OpCall) -> Collective:
        values = call.get_input(0, dtype.as_numpy_dtype)
        result = call.allocate_output(0, values.dtype, values.shape)
        return dense.broadcast(values, result, communicator.rank, communicator.size)

    channel = Channel(f"the initializer of {variable.op.name!r}")
    with isolated_scope(variable.graph):
        outputs = build_collective_op(
            "MxRecBroadcast", communicator, channel, create_collective, [local_value], [dtype]
        )
        root_value = _reshape_like(outputs[0], local_value)
    replace_input(assign_op, 1, root_value)
