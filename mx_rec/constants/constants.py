import enum
from typing import Any

ASCEND_TIMESTAMP = "ASCEND_TIMESTAMP"
ASCEND_SPARSE_LOOKUP_LOCAL_EMB = "ASCEND_SPARSE_LOOKUP_LOCAL_EMB"
ASCEND_SPARSE_LOOKUP_ID_OFFSET = "ASCEND_SPARSE_LOOKUP_ID_OFFSET"
ASCEND_GLOBAL_HASHTABLE_COLLECTION = "ASCEND_GLOBAL_HASHTABLE_COLLECTION"
ASCEND_SPARSE_LOOKUP_ENTRANCE = "ASCEND_SPARSE_LOOKUP_ENTRANCE"
ASCEND_CUTTING_POINT_INITIALIZER = "ASCEND_CUTTING_POINT_INITIALIZER"

# The original's libraries. All stand for the one module that `import_host_pipeline_ops` returns.
LIBREC_EOS_OPS_SO = "librec_eos_ops.so"
LIBREC_TF_REC_V1_CPU_SO = "librec_tf_rec_v1_cpu.so"
LIBREC_TF_NPU_OPS_SO = "librec_tf_npu_ops.so"
LIBASC_OPS_SO = "libasc_ops.so"

TRAIN_CHANNEL_ID = 0
EVAL_CHANNEL_ID = 1
MULTI_LOOKUP_TIMES = 128  # the original's limit on lookups per table; there is none here


class BaseEnum(enum.Enum):
    @classmethod
    def mapping(cls, value: Any) -> Any:
        for member in cls:
            if value in (member, member.value):
                return member
        raise KeyError(f"{cls.__name__} has no value {value!r}; its values are {[member.value for member in cls]}")


class All2allGradientsOp(BaseEnum):
    SUM_GRADIENTS = "sum_gradients"
    SUM_GRADIENTS_AND_DIV_BY_RANKSIZE = "sum_gradients_and_div_by_ranksize"


class CacheModeEnum(BaseEnum):
    HBM = "HBM"
    DDR = "DDR"
    SSD = "SSD"
