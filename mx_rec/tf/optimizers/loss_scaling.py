"""Makes dynamic loss scaling skip a step on all ranks if a gradient overflows on any."""

from typing import Callable, Iterable, List, Optional

from mx_rec.distributed.launcher import get_rank_size
from mx_rec.tf.internals.graphs import is_eager_program
from mx_rec.tf.internals.optimizers import get_dynamic_loss_scale, get_wrapped_optimizer
from mx_rec.tf.ops.dense_collectives import allreduce
from mx_rec.tf.optimizers.distributed import DistributedOptimizer
from mx_rec.tf.optimizers.gradients import build_train_op, find_graph_table
from mx_rec.tf.types import Gradient, GradientPair, Operation, Optimizer, Tensor, Variable, tf


def get_gradient_values(gradient: Gradient) -> Tensor:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def build_finite_check(pairs: List[GradientPair]) -> Tensor:
    """Returns a boolean scalar: whether the gradients in `pairs` are finite on all ranks."""
    values = [get_gradient_values(gradient) for gradient, _ in pairs if gradient is not None]
    is_finite = tf.reduce_all(tf.cast([tf.reduce_all(tf.is_finite(tensor)) for tensor in values], tf.bool))
    return allreduce(tf.cast(is_finite, tf.int32), "min") > 0 if get_rank_size() > 1 else is_finite


def apply_if_finite(
    original: Callable[..., Operation],
    wrapper: Optimizer,
    grads_and_vars: Iterable[GradientPair],
    global_step: Optional[Variable] = None,
    name: Optional[str] = None,
) -> Operation:
    """Wraps `MixedPrecisionLossScaleOptimizer.apply_gradients`, which checks only this rank's gradients."""
    pairs = list(grads_and_vars)
    loss_scale = get_dynamic_loss_scale(wrapper)
    if loss_scale is None or is_eager_program():
        return original(wrapper, pairs, global_step, name)
    optimizer = get_wrapped_optimizer(wrapper)
    if not isinstance(optimizer, DistributedOptimizer) and not any(find_graph_table(target) for _, target in pairs):
        return original(wrapper, pairs, global_step, name)
    name = name or wrapper.get_name()
    # The scale sees one substitute gradient, which is the same on all ranks.
    scale_update, is_finite = loss_scale.update([tf.where(build_finite_check(pairs), 0.0, float("inf"))])
    update = tf.cond(
        is_finite, lambda: tf.group(optimizer.apply_gradients(pairs, global_step, f"{name}-wrapped")), tf.no_op
    )
    return build_train_op([update, scale_update], None, name)
