"""The constants of Ascend mx_rec's interface: graph collection keys, library names, channel ids and enums."""

import enum
from typing import Type, TypeVar

ASCEND_TIMESTAMP = "ASCEND_TIMESTAMP"
ASCEND_SPARSE_LOOKUP_LOCAL_EMB = "ASCEND_SPARSE_LOOKUP_LOCAL_EMB"
ASCEND_SPARSE_LOOKUP_ID_OFFSET = "ASCEND_SPARSE_LOOKUP_ID_OFFSET"
ASCEND_GLOBAL_HASHTABLE_COLLECTION = "ASCEND_GLOBAL_HASHTABLE_COLLECTION"
ASCEND_SPARSE_LOOKUP_ENTRANCE = "ASCEND_SPARSE_LOOKUP_ENTRANCE"
ASCEND_CUTTING_POINT_INITIALIZER = "ASCEND_CUTTING_POINT_INITIALIZER"

# Ascend mx_rec's shared libraries. `import_host_pipeline_ops` returns the same module for all of them.
LIBREC_EOS_OPS_SO = "librec_eos_ops.so"
LIBREC_TF_REC_V1_CPU_SO = "librec_tf_rec_v1_cpu.so"
LIBREC_TF_NPU_OPS_SO = "librec_tf_npu_ops.so"
LIBASC_OPS_SO = "libasc_ops.so"

TRAIN_CHANNEL_ID = 0
EVAL_CHANNEL_ID = 1
MULTI_LOOKUP_TIMES = 128  # Ascend mx_rec's limit on lookups per table, which is not enforced here

_Member = TypeVar("_Member", bound="BaseEnum")


class BaseEnum(enum.Enum):
    """An enum whose members can be selected by member or by value."""

    @classmethod
    def mapping(cls: Type[_Member], value: object) -> _Member:
        """Returns the member that matches `value`.

        Args:
            value: A member, or the value of a member.

        Raises:
            KeyError: If no member matches.
        """
        for member in cls:
            if value in (member, member.value):
                return member
        raise KeyError(f"{cls.__name__} has no value {value!r}; its values are {[member.value for member in cls]}")


class All2allGradientsOp(BaseEnum):
    """How the ranks' gradients of one key are combined."""

    SUM_GRADIENTS = "sum_gradients"
    SUM_GRADIENTS_AND_DIV_BY_RANKSIZE = "sum_gradients_and_div_by_ranksize"


class CacheModeEnum(BaseEnum):
    """The names of the storage tiers."""

    HBM = "HBM"
    DDR = "DDR"
    SSD = "SSD"
