"""Ascend mx_rec's import path for the base class of a script's custom optimizer."""

from mx_rec.tf.optimizers.base import CustomizedOptimizer, control_update_op_decorator

__all__ = ["CustomizedOptimizer", "control_update_op_decorator"]
