"""Keeps the dense variables of a model with tables equal on all ranks.

A variable is *replicated* once it occurs together with a table: in the same model, gradient tape or optimizer. It then
gets rank 0's value, and optimizers average its gradient. Other variables are not synchronized, so one rank may train a
model without tables alone.
"""

import contextlib
import threading
from typing import Dict, Iterable, Iterator, List, Sequence

import numpy as np
import xxhash

from mx_rec.distributed.communicator import Communicator
from mx_rec.distributed.launcher import get_rank_id, get_rank_size
from mx_rec.keras.internals import (
    AnyVariable,
    CallContext,
    get_backend_variable,
    get_call_context,
    has_tables,
    in_stateless_scope,
    is_initialized,
    is_table,
    keras,
    list_layers,
)
from mx_rec.tf.initialize import get_or_start_runtime
from mx_rec.tf.internals.eager import watch_variable
from mx_rec.tf.ops.dense_collectives import allreduce
from mx_rec.tf.replication.variable_sync import broadcast_variable
from mx_rec.tf.table import Table
from mx_rec.tf.types import Gradient, Variable, tensorflow, tf

_STATE_ATTRIBUTE = "_mx_rec_replication_state"  # of variables, which are not hashable, and of call contexts
_BROADCAST_NAME = "the broadcast of a Keras model's dense weights"


class _VariableState:
    """The replication state of one variable."""

    def __init__(self) -> None:
        self.is_replicated = False
        self.is_broadcast = False
        self.forward_state: Dict[int, keras.Variable] = {}  # by id: the variables that its model's forward pass assigns


class _CallState:
    """The lookups and assignments within one outermost layer call."""

    def __init__(self) -> None:
        self.has_lookup = False
        self.assigned_variables: Dict[int, keras.Variable] = {}  # by id


class _ThreadState(threading.local):
    is_averaged = False  # true within an optimizer that passes averaged gradients on to inner optimizers


_thread_state = _ThreadState()


def _get_variable_state(variable: AnyVariable) -> _VariableState:
    state: _VariableState = get_backend_variable(variable).__dict__.setdefault(_STATE_ATTRIBUTE, _VariableState())
    return state


def _get_call_state(context: CallContext) -> _CallState:
    state: _CallState = context.__dict__.setdefault(_STATE_ATTRIBUTE, _CallState())
    return state


def _select_dense(variables: Iterable[AnyVariable]) -> List[AnyVariable]:
    """Returns the variables that are not tables, and whose creation is not deferred."""
    return [variable for variable in variables if not is_table(variable) and get_backend_variable(variable) is not None]


def _broadcast_variables(communicator: Communicator, variables: Sequence[Variable]) -> None:
    """Assigns rank 0's values. Raises ValueError if the ranks' variables differ in type or shape."""
    local_signature = [f"{variable.dtype.name}{variable.shape}" for variable in variables]
    signatures = communicator.all_gather_object(_BROADCAST_NAME, local_signature)
    for rank, signature in enumerate(signatures):
        if signature != signatures[0]:
            raise ValueError(
                f"all ranks must build the same model and optimizer, but the variables are {signatures[0]} on rank 0 "
                f"and {signature} on rank {rank}"
            )
    for variable in variables:
        broadcast_variable(communicator, _BROADCAST_NAME, variable)


def replicate_variables(variables: Iterable[AnyVariable], force_broadcast: bool = False) -> None:
    """Marks dense variables as replicated, and broadcasts them from rank 0. All ranks must call it.

    Args:
        variables: The variables. Tables are skipped.
        force_broadcast: Whether to include the variables that have been broadcast before.
    """
    communicator = get_or_start_runtime().communicator
    if communicator.size == 1:
        return
    pending = []
    for variable in map(get_backend_variable, _select_dense(variables)):
        state = _get_variable_state(variable)
        state.is_replicated = True
        if (force_broadcast or not state.is_broadcast) and variable.dtype != tf.string:
            pending.append(variable)
    if not pending:
        return
    with tf.init_scope():  # before the step that is being traced
        # A function that creates variables is traced again after they are initialized.
        pending = [variable for variable in pending if is_initialized(variable)]
        if pending:
            _broadcast_variables(communicator, pending)
    for variable in pending:
        _get_variable_state(variable).is_broadcast = True


def replicate_model(model: keras.Layer, force_broadcast: bool = False) -> None:
    """Replicates the weights of `model`, and updates the tensors that `Normalization` layers compute from theirs."""
    replicate_variables(model.weights, force_broadcast)
    with tf.init_scope():
        for layer in list_layers(model):
            if isinstance(layer, keras.layers.Normalization) and all(map(is_initialized, layer.weights)):
                layer.finalize_state()


def check_preprocessing_state(communicator: Communicator, model: keras.Model) -> None:
    """Raises ValueError if the ranks differ in vocabularies or bin boundaries, which `adapt` keeps outside weights."""
    digests = []
    names = []
    for layer in list_layers(model):
        is_lookup = isinstance(layer, (keras.layers.StringLookup, keras.layers.IntegerLookup))
        if is_lookup or isinstance(layer, keras.layers.Discretization):
            state = layer.get_vocabulary() if is_lookup else layer.bin_boundaries
            digests.append(xxhash.xxh3_64_hexdigest(repr(np.asarray(state).tolist()).encode()))
            names.append(layer.name)
    digests_by_rank = communicator.all_gather_object("the comparison of preprocessing layers", digests)
    for name, *layer_digests in zip(names, *digests_by_rank):
        if len(set(layer_digests)) > 1:
            raise ValueError(
                f"layer {name!r} has a different vocabulary or different bin boundaries on each rank; call adapt() on "
                "the same data on all ranks"
            )


def record_lookup(table: Table) -> None:
    """Replicates the model that is looking up rows of `table`."""
    if get_rank_size() == 1 or in_stateless_scope():
        return
    watch_variable(table.variable)  # so that the tape of a frozen table is recognized too
    context = get_call_context()
    if context is not None and not _get_call_state(context).has_lookup:
        _get_call_state(context).has_lookup = True
        replicate_model(context.entry_layer)


def record_assignment(variable: keras.Variable) -> None:
    """Records state that a forward pass updates from this rank's examples, such as batch normalization statistics."""
    context = get_call_context()
    if context is not None and not variable.trainable and not in_stateless_scope():
        _get_call_state(context).assigned_variables[id(variable)] = variable


def finish_layer_call(layer: keras.Layer) -> None:
    """Replicates a model after its outermost call, when all its weights exist, and records its forward state."""
    context = get_call_context()
    if context is None or context.entry_layer is not layer or _STATE_ATTRIBUTE not in vars(context):
        return
    call_state = _get_call_state(context)
    weights = layer.weights  # without the state of seed generators, which may differ between ranks
    if call_state.has_lookup:
        replicate_model(layer)
    forward_state = {id(weight): weight for weight in weights if id(weight) in call_state.assigned_variables}
    if forward_state:
        for weight in layer.trainable_weights:
            _get_variable_state(weight).forward_state.update(forward_state)


def replicate_watched_variables(tape: tensorflow.GradientTape) -> None:
    """Replicates the variables of `tape`, if it has recorded a lookup."""
    watched_variables = tape.watched_variables()
    if has_tables(watched_variables):
        replicate_variables(watched_variables)


def _synchronize_forward_state(variables: Sequence[AnyVariable]) -> None:
    """Averages the floating-point state that the forward pass of `variables` assigns. The rest comes from rank 0."""
    forward_state: Dict[int, keras.Variable] = {}
    for variable in variables:
        forward_state.update(_get_variable_state(variable).forward_state)
    states = [state for state in forward_state.values() if state.dtype != "string"]
    if not states:
        return
    averaged_flags = ["float" in state.dtype and state.aggregation != "only_first_replica" for state in states]
    # In float64 the mean of equal float32 values is exact.
    values = [tf.cast(get_backend_variable(state), tf.float64) for state in states]
    terms = [
        value if is_averaged or get_rank_id() == 0 else tf.zeros_like(value)
        for value, is_averaged in zip(values, averaged_flags)
    ]
    for state, total, is_averaged in zip(states, allreduce(terms), averaged_flags):
        state.assign(tf.cast(total / get_rank_size() if is_averaged else total, state.dtype))


def _compute_means(gradients: Sequence[Gradient], variables: Sequence[AnyVariable]) -> List[Gradient]:
    """Returns `gradients`, with those of dense variables averaged over the ranks."""
    means = list(gradients)
    indices = [index for index, gradient in enumerate(means) if gradient is not None and not is_table(variables[index])]
    if not indices:
        return means
    tensors = [tf.convert_to_tensor(gradients[index]) for index in indices]
    operands = [tf.cast(tensor, tf.float32) if tensor.dtype == tf.bfloat16 else tensor for tensor in tensors]
    for index, tensor, mean in zip(indices, tensors, allreduce(operands, "mean")):
        means[index] = tf.cast(mean, tensor.dtype)
    return means


def _needs_averaging(
    optimizer: keras.Optimizer, gradients: Sequence[Gradient], variables: Sequence[AnyVariable]
) -> bool:
    if _thread_state.is_averaged or not len(gradients) == len(variables) > 0:
        return False
    return (
        getattr(optimizer, "synchronizes_ranks", False)
        or has_tables(variables)
        or any(_get_variable_state(variable).is_replicated for variable in _select_dense(variables))
    )


@contextlib.contextmanager
def average_gradients(
    optimizer: keras.Optimizer, gradients: Sequence[Gradient], variables: Sequence[AnyVariable]
) -> Iterator[Sequence[Gradient]]:
    """Yields the gradients to apply. Optimizers that are called within the context do not reduce them again.

    Args:
        optimizer: The optimizer that will apply them. It is built, and its state is replicated.
        gradients: This rank's gradients. They are yielded unchanged if no variable is replicated.
        variables: The variable of each gradient.
    """
    if not _needs_averaging(optimizer, gradients, variables):
        yield gradients
        return
    if not optimizer.built:
        with keras.name_scope(optimizer.name, caller=optimizer):
            optimizer.build(variables)
        optimizer.built = True
    replicate_variables([*variables, *optimizer.variables])
    if get_rank_size() > 1:
        _synchronize_forward_state(variables)
    means = _compute_means(gradients, variables)
    _thread_state.is_averaged = True
    try:
        yield means
    finally:
        _thread_state.is_averaged = False
