"""The shim for Huawei's npu_device, which replaces npu_bridge on TensorFlow 2."""

from . import compat
