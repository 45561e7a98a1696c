"""The rows of the table in `patches.py` that support collectives inside `tf.cond`."""

from typing import List

from mx_rec.common.patching import Patch
from mx_rec.tf.internals.version import import_private_module
from mx_rec.tf.ops import conditionals
from mx_rec.tf.optimizers import loss_scaling


def list_cond_patches() -> List[Patch]:
    cond_v2 = import_private_module("ops.cond_v2")
    loss_scale_optimizer = import_private_module("training.experimental.loss_scale_optimizer")
    # fmt: off
    return [
        Patch(cond_v2, "_build_cond", conditionals.build_cond_v2,
              "compares the ranks' predicates if a branch has a collective"),
        Patch(cond_v2, "_build_case", conditionals.build_case,
              "compares the ranks' branch indices if a branch has a collective"),
        Patch(loss_scale_optimizer.MixedPrecisionLossScaleOptimizer, "apply_gradients", loss_scaling.apply_if_finite,
              "skips a step on all ranks if a gradient overflows on any"),
    ]
    # fmt: on
