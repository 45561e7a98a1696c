"""Ascend mx_rec's import path for the modules of Huawei's TensorFlow adapter."""

from mx_rec.compat.npu_adapter import NPUCheckpointSaverHook, NPULossScaleOptimizer, hccl_ops, npu_ops

__all__ = ["NPUCheckpointSaverHook", "NPULossScaleOptimizer", "hccl_ops", "npu_ops"]
