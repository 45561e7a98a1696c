"""Loss scaling for dense variables and tables."""

from typing import Any, Dict, Iterable, List, Optional, Union

from mx_rec.tf.ops.ancestry import iterate_ancestors
from mx_rec.tf.optimizers.distributed import DistributedOptimizer
from mx_rec.tf.optimizers.gradients import (
    build_train_op,
    find_graph_table,
    group_gradients_by_table,
    mask_gradient,
    upcast_gradient,
)
from mx_rec.tf.optimizers.loss_scaling import build_finite_check, get_gradient_values
from mx_rec.tf.types import Gradient, GradientPair, Operation, Optimizer, Tensor, Variable, tf

from .npu_loss_scale_manager import ExponentialUpdateLossScaleManager, FixedLossScaleManager
from .npu_optimizer import OptimizerWrapper

LossScaleManager = Union[FixedLossScaleManager, ExponentialUpdateLossScaleManager]


def _upcast_table_gradient(gradient: Gradient, variable: Variable) -> Gradient:
    """Returns a table's gradient in float32, because a 16-bit one would underflow when it is unscaled."""
    table = find_graph_table(variable)
    if table is None or not isinstance(gradient, tf.IndexedSlices):
        return gradient
    return upcast_gradient(table, gradient)


def _unscale_gradient(gradient: Gradient, scale: Tensor) -> Gradient:
    if gradient is None:
        return None
    values = get_gradient_values(gradient) / tf.cast(scale, gradient.dtype)
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return values


class NPULossScaleOptimizer(OptimizerWrapper):
    """An optimizer that scales the loss for the backward pass. If a gradient overflows, all ranks skip the update.

    Args:
        opt: The optimizer to wrap, which must not be an `mx_rec.DistributedOptimizer`.
        loss_scale_manager: Provides and updates the scale.
        is_distributed: Ignored: the overflow check always includes all ranks.
    """

    def __init__(self, opt: Optimizer, loss_scale_manager: LossScaleManager, is_distributed: bool = False) -> None:
        super().__init__(opt, "NPULossScaleOptimizer")
        if isinstance(opt, DistributedOptimizer):
            raise ValueError(
                "opt must not be a DistributedOptimizer; wrap its dense optimizer, which covers the tables too"
            )
        self._manager = loss_scale_manager
        # Whether all gradients of a backward pass are finite, by the op of its scale.
        self._finite_checks: Dict[Operation, Tensor] = {}

    def compute_gradients(self, loss: Tensor, *args: Any, **kwargs: Any) -> List[GradientPair]:
        """Returns the unscaled gradients of `loss`, each with its variable.

        Args:
            loss: The unscaled loss.
            *args: Passed to the wrapped optimizer.
            **kwargs: Passed to the wrapped optimizer.
        """
        scale = tf.identity(self._manager.get_loss_scale())
        pairs = self._optimizer.compute_gradients(loss * tf.cast(scale, loss.dtype.base_dtype), *args, **kwargs)
        pairs = [(_upcast_table_gradient(gradient, variable), variable) for gradient, variable in pairs]
        if self._manager.checks_overflow:
            is_finite = build_finite_check(pairs)
            self._finite_checks[scale.op] = is_finite
            # Scripts pass the tables' gradients to another optimizer, which must skip the update too.
            table_pairs = [pair for pair in pairs if pair[0] is not None and find_graph_table(pair[1])]
            if table_pairs:
                for table, gradient in group_gradients_by_table(table_pairs).items():
                    table.update_conditions[gradient.indices.op] = is_finite
        return [(_unscale_gradient(gradient, scale), variable) for gradient, variable in pairs]

    def apply_gradients(
        self, grads_and_vars: Iterable[GradientPair], global_step: Optional[Variable] = None, name: Optional[str] = None
    ) -> Operation:
        """Returns an op that applies the gradients unless one overflowed, and then updates the scale.

        Args:
            grads_and_vars: Pairs of a gradient and its variable.
            global_step: A variable to increment, also in a skipped step.
            name: The op's name.
        """
        pairs = [(gradient, variable) for gradient, variable in grads_and_vars if gradient is not None]
        if not self._manager.checks_overflow:
            return self._optimizer.apply_gradients(pairs, global_step, name)
        ancestors = iterate_ancestors(get_gradient_values(gradient).op for gradient, _ in pairs)
        backward_checks = [self._finite_checks[op] for op in ancestors if op in self._finite_checks]
        is_finite = tf.reduce_all([build_finite_check(pairs), *backward_checks])
        if any(find_graph_table(variable) for _, variable in pairs):
            masked_pairs = [
                (mask_gradient(is_finite, gradient), table.variable)
                for table, gradient in group_gradients_by_table(pairs).items()
            ]
            update = self._optimizer.apply_gradients(masked_pairs)
        else:
            update = tf.cond(is_finite, lambda: tf.group(self._optimizer.apply_gradients(pairs)), tf.no_op)
        with tf.control_dependencies([update]):
            return build_train_op([self._manager.update_loss_scale(is_finite)], global_step, name or self.get_name())
