"""The shim for Huawei's npu_bridge."""
