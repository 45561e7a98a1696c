"""The libraries that can all-reduce dense tensors instead of MPI."""

import importlib.util
import os
import re
from pathlib import Path
from typing import Callable, NamedTuple, Optional, Sequence

from mx_rec.common.validation import check_choice
from mx_rec.tf.types import DType, Tensor, tf

# (tensor, reduction, a name that is equal on all ranks) -> the reduced tensor
ReduceFunction = Callable[[Tensor, str, str], Tensor]

_PACKAGE_DIRECTORY = Path(__file__).parents[2]


class Reducer(NamedTuple):
    """An all-reduce, and the dtypes that it supports."""

    dtypes: Sequence[DType]
    reduce: ReduceFunction


def _accumulate_in_float32(reduce: ReduceFunction) -> ReduceFunction:
    """Wraps `reduce`, since a partial sum of float16 values can overflow although the result does not."""

    def reduce_in_float32(tensor: Tensor, reduction: str, name: str) -> Tensor:
        if tensor.dtype.base_dtype != tf.float16:
            return reduce(tensor, reduction, name)
        return tf.cast(reduce(tf.cast(tensor, tf.float32), reduction, name), tf.float16)

    return reduce_in_float32


def _create_horovod_reducer(rank: int, rank_count: int) -> Reducer:
    import horovod.tensorflow as hvd

    hvd.init()
    if (hvd.rank(), hvd.size()) != (rank, rank_count):
        raise RuntimeError(f"Horovod is rank {hvd.rank()} of {hvd.size()}, but MPI is {rank} of {rank_count}")
    reduce_ops = {"sum": hvd.Sum, "mean": hvd.Average, "max": hvd.Max, "min": hvd.Min, "prod": hvd.Product}

    def reduce_tensor(tensor: Tensor, reduction: str, name: str) -> Tensor:
        # Horovod's op is declared stateless, so TensorFlow would constant-fold it for a constant input, and hang.
        unfoldable = tf.reshape(tensor, tf.shape(tensor) + tf.cast(tf.timestamp() < 0, tf.int32))
        with tf.name_scope(None):  # Horovod matches ops by their full names
            result = hvd.allreduce(unfoldable, op=reduce_ops[reduction], name=re.sub(r"\W+", "_", name))
        result.set_shape(tensor.shape)
        return result

    return Reducer((tf.float16, tf.float32, tf.float64, tf.int32, tf.int64), _accumulate_in_float32(reduce_tensor))


def _has_hccl() -> bool:
    """Returns whether Huawei's npu_bridge is installed. This package's shim does not count."""
    spec = importlib.util.find_spec("npu_bridge")
    return bool(spec and spec.origin and _PACKAGE_DIRECTORY not in Path(spec.origin).parents)


def _create_hccl_reducer(rank: int, rank_count: int) -> Reducer:
    if not _has_hccl():
        raise ValueError('collectives="hccl" needs Huawei\'s npu_bridge, which is not installed')
    from npu_bridge.hccl import hccl_ops

    def reduce_tensor(tensor: Tensor, reduction: str, name: str) -> Tensor:
        result = hccl_ops.allreduce(tensor, "sum" if reduction == "mean" else reduction)
        return result / rank_count if reduction == "mean" else result

    return Reducer((tf.float16, tf.float32, tf.int32), _accumulate_in_float32(reduce_tensor))


_REDUCER_FACTORIES = {"horovod": _create_horovod_reducer, "hccl": _create_hccl_reducer}


def parse_collectives(argument: object) -> str:
    """Returns the library named by `init`'s argument `collectives`, by MXREC_COLLECTIVES, or by default."""
    source = "collectives"
    if argument is None:
        source = "MXREC_COLLECTIVES"
        argument = os.environ.get(source)
    name = argument or ("hccl" if _has_hccl() else "mpi")
    return str(check_choice(source, name, ["mpi", *_REDUCER_FACTORIES]))


def create_reducer(name: str, rank: int, rank_count: int) -> Optional[Reducer]:
    """Returns the reducer of the library `name`, or None if the communicator does all reductions."""
    if name in _REDUCER_FACTORIES and rank_count > 1:
        return _REDUCER_FACTORIES[name](rank, rank_count)
    return None
