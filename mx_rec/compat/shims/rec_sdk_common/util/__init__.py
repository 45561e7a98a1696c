from .tf_adapter import hccl_ops
