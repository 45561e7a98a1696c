"""Optimizer wrappers that average dense gradients over the ranks."""

from typing import Any, Callable, List, Optional, Sequence

from mx_rec.common.patching import wrap_method
from mx_rec.common.validation import make_argument_error
from mx_rec.tf.ops.dense_collectives import allreduce
from mx_rec.tf.optimizers.gradients import find_graph_table, is_table_gradient
from mx_rec.tf.types import Gradient, GradientPair, Operation, Optimizer, Structure, Variable, tf

from ...hccl.ranks import WORLD_GROUP, check_group


def _check_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, tf.train.Optimizer):
        raise make_argument_error("optimizer", optimizer, "a tf.compat.v1.train.Optimizer")


def _reduce_selected(values: Sequence[Gradient], is_selected: Sequence[bool], reduction: str) -> List[Gradient]:
    results = allreduce([value if selected else None for value, selected in zip(values, is_selected)], reduction)
    return [value if result is None else result for value, result in zip(values, results)]


def _compute_averaged_gradients(
    compute_gradients: Callable[..., List[GradientPair]], *args: Any, **kwargs: Any
) -> List[GradientPair]:
    """Calls `compute_gradients`, and averages the dense gradients in its result over the ranks."""
    pairs = compute_gradients(*args, **kwargs)
    variables = [variable for _, variable in pairs]
    is_dense = [find_graph_table(variable) is None for variable in variables]
    return list(zip(_reduce_selected([gradient for gradient, _ in pairs], is_dense, "mean"), variables))


class OptimizerWrapper(tf.train.Optimizer):
    """An optimizer that delegates its updates and its state to another one."""

    def __init__(self, optimizer: Optimizer, name: str) -> None:
        _check_optimizer(optimizer)
        super().__init__(False, name)
        self._optimizer = optimizer

    def apply_gradients(self, *args: Any, **kwargs: Any) -> Operation:
        return self._optimizer.apply_gradients(*args, **kwargs)

    def get_slot(self, var: Variable, name: str) -> Optional[Variable]:
        return self._optimizer.get_slot(var, name)

    def get_slot_names(self) -> List[str]:
        return self._optimizer.get_slot_names()

    def variables(self) -> List[Variable]:
        return self._optimizer.variables()


class NPUDistributedOptimizer(OptimizerWrapper):
    """An optimizer whose `compute_gradients` averages dense gradients over the ranks. Those of tables are unchanged.

    Args:
        optimizer: The optimizer to wrap.
        is_weight_update_sharding: Ignored.
        name: The optimizer's name.
    """

    def __init__(
        self, optimizer: Optimizer, is_weight_update_sharding: bool = False, name: str = "NPUDistributedOptimizer"
    ) -> None:
        super().__init__(optimizer, name)

    def compute_gradients(self, *args: Any, **kwargs: Any) -> List[GradientPair]:
        return _compute_averaged_gradients(self._optimizer.compute_gradients, *args, **kwargs)


npu_tf_optimizer = NPUDistributedOptimizer


def npu_distributed_optimizer_wrapper(optimizer: Optimizer) -> Optimizer:
    """Makes `optimizer.compute_gradients` average dense gradients over the ranks, and returns `optimizer`.

    Args:
        optimizer: The optimizer to modify in place.
    """
    _check_optimizer(optimizer)
    wrap_method(optimizer, "compute_gradients", _compute_averaged_gradients)
    return optimizer


def npu_allreduce(
    values: Structure, reduction: str = "mean", fusion: int = 1, fusion_id: int = -1, group: str = WORLD_GROUP
) -> Structure:
    """Returns `values` reduced over the ranks. None and the gradients of tables are returned unchanged.

    Args:
        values: A tensor, or a list of tensors.
        reduction: As for `mx_rec.allreduce`.
        fusion: Ignored.
        fusion_id: Ignored.
        group: The communication group, which must be "hccl_world_group".
    """
    check_group(group)
    if not isinstance(values, (list, tuple)):
        return npu_allreduce([values], reduction)[0]
    return _reduce_selected(values, [not is_table_gradient(value) for value in values], reduction)
