"""Ascend mx_rec's import path for `TrainParamsConfig`."""

from mx_rec.tf.context import TrainParamsConfig

__all__ = ["TrainParamsConfig"]
