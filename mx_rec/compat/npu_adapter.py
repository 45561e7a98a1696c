"""Imports Huawei's TensorFlow adapter for this TensorFlow version, or its shim if the adapter is not installed."""

from importlib import import_module

from mx_rec.compat import shims
from mx_rec.tf.internals.version import IS_TF1

shims.add_to_sys_path()  # also for programs that `mxrec run` did not start
_adapter = import_module("npu_bridge.npu_init" if IS_TF1 else "npu_device.compat.v1.npu_init")

NPUCheckpointSaverHook = _adapter.NPUCheckpointSaverHook
NPULossScaleOptimizer = _adapter.NPULossScaleOptimizer
hccl_ops = _adapter.hccl_ops
npu_ops = _adapter.npu_ops
