from mx_rec.compat.npu_adapter import hccl_ops, npu_ops

__all__ = ["hccl_ops", "npu_ops"]
