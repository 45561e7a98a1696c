"""The private parts of `tf.train.Optimizer`, for custom optimizers' working copies of rows and for loss scaling."""

import contextlib
from typing import Any, Dict, Hashable, Iterator, List, Optional, Tuple

from mx_rec.runtime.table import Table
from mx_rec.tf.internals.graphs import add_control_input
from mx_rec.tf.types import Operation, Optimizer, Tensor, Variable, tf

# isort: split
from tensorflow.python.training.optimizer import _var_key

_REFERENCE_UPDATE_METHODS = {"_apply_sparse", "_apply_sparse_duplicate_indices"}
_RESOURCE_UPDATE_METHODS = {"_resource_apply_sparse", "_resource_apply_sparse_duplicate_indices"}


def defines_sparse_update(optimizer_class: type) -> bool:
    """Returns whether the class itself, and not only a base class, defines a sparse update method."""
    return bool((_REFERENCE_UPDATE_METHODS | _RESOURCE_UPDATE_METHODS) & set(vars(optimizer_class)))


def requires_resource_variables(optimizer_class: type) -> bool:
    """Returns whether the most derived sparse update method takes resource variables, and not reference variables.

    With the other kind of variable, TensorFlow might call a base class's method instead.
    """
    defining_class = next(filter(defines_sparse_update, optimizer_class.__mro__), None)
    return defining_class is not None and bool(_RESOURCE_UPDATE_METHODS & set(vars(defining_class)))


def get_wrapped_optimizer(wrapper: Optimizer) -> Optimizer:
    """Returns the optimizer inside a `MixedPrecisionLossScaleOptimizer`."""
    return wrapper._optimizer


def get_dynamic_loss_scale(wrapper: Optimizer) -> Optional[Any]:
    """Returns the `LossScale` of a `MixedPrecisionLossScaleOptimizer`, or None if the scale is fixed."""
    return wrapper._loss_scale if wrapper._doing_dynamic_loss_scaling() else None


def _create_unlisted_variable(value: Tensor, use_resource: bool, **options: Any) -> Variable:
    """Returns a variable that is in no collection, so that initializers and savers ignore it."""
    return tf.Variable(value, trainable=False, collections=[], use_resource=use_resource, name="rows", **options)


def create_scratch_variable(value: Tensor, use_resource: bool) -> Tuple[Variable, Operation]:
    """Returns a variable whose length changes from step to step, and the op that assigns `value` to it."""
    shape = value.shape if use_resource else tf.TensorShape(None)
    variable = _create_unlisted_variable(tf.zeros([0, value.shape[1]]), use_resource, shape=shape)
    if use_resource:
        return variable, variable.assign(value, read_value=False)
    variable.set_shape(value.shape)  # the variable's op would reject a partially known shape
    assignment = tf.assign(variable, value, validate_shape=False).op
    add_control_input(variable.value().op, assignment)  # all ops share this read, which exists already
    return variable, assignment


def _get_slot_map(optimizer: Optimizer) -> Dict[str, Dict[Hashable, Variable]]:
    return getattr(optimizer, "_slots", {})


def set_slots(optimizer: Optimizer, variable: Variable, slots: Dict[str, Variable]) -> None:
    """Makes `optimizer` use `slots` as the slot variables of `variable`."""
    for name, slot in slots.items():
        _get_slot_map(optimizer)[name][_var_key(variable)] = slot


def remove_slots(optimizer: Optimizer, variable: Variable) -> Dict[str, Variable]:
    """Removes the slot variables of `variable` from `optimizer`, and returns them in order of creation."""
    key = _var_key(variable)
    return {name: slots.pop(key) for name, slots in _get_slot_map(optimizer).items() if key in slots}


def discover_slots(optimizer: Optimizer, table: Table, use_resource: bool) -> Dict[str, Variable]:
    """Returns the slots that `optimizer` creates for one row of `table`. Its other variables remain, as dense ones."""
    if not hasattr(optimizer, "_create_slots"):
        return {}
    with tf.init_scope():
        sample_row = _create_unlisted_variable(tf.zeros([1, table.config.dim]), use_resource)
        sample_row.table = table
        optimizer._create_slots([sample_row])
    slots = remove_slots(optimizer, sample_row)
    variables = tf.get_collection_ref(tf.GraphKeys.GLOBAL_VARIABLES)
    variables[:] = [variable for variable in variables if not any(variable is slot for slot in slots.values())]
    return slots


@contextlib.contextmanager
def restrict_slot_creation(optimizer: Optimizer, variables: List[Variable]) -> Iterator[None]:
    """Makes `optimizer` create slots for `variables` only, whatever it is asked to update."""
    create_slots = getattr(optimizer, "_create_slots", None)

    def create_restricted_slots(requested_variables: List[Variable]) -> None:
        if create_slots and variables:
            create_slots(variables)

    optimizer._create_slots = create_restricted_slots
    try:
        yield
    finally:
        del optimizer._create_slots
