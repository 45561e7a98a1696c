"""Builds the ops that run through the bridge, and measures their time by stage."""

from typing import Dict, List, Optional, Sequence

import numpy as np

from mx_rec.storage.base import TableStorage
from mx_rec.storage.kernel_set import KernelId
from mx_rec.tf.internals.classes import AttrValue
from mx_rec.tf.internals.graphs import host_scope
from mx_rec.tf.internals.version import HAS_ASYNC_KERNELS
from mx_rec.tf.ops.bridge import PROCESS_TOKEN, Check, Handler, KernelFactory, OpBinding, OpCall, OpMode, register_op
from mx_rec.tf.types import DType, Operation, Tensor, TensorLike, tf

# The op types of each stage, without their prefix "MxRec". The stage names appear in TensorBoard tags.
_OP_TYPES_BY_STAGE = {
    "waiting_for_batches": "Put",
    "prepare": "Prepare StartPlan PrefetchFromSsd PrefetchKeys PrefetchToDevice",
    "count": "Count",
    "fetch": "Fetch Rows Read KeyIndices LocateRows BagSizes",
    "exchange": "ExchangeKeys ExchangeCounts ExchangeRows ReturnRows ExchangeGradients ShareColumns ExchangeKeyLimit",
    "update": (
        "Keys Sum ScaledSum WeightGradients Update LocateSlots WriteSpilled GatherValues ScatterValues KeyLimit "
        "DeviceKeyLimit"
    ),
    "allreduce": "Allreduce AllToAll",
}
_stage_nanoseconds = np.zeros((len(_OP_TYPES_BY_STAGE), 8), np.int64)  # one cache line per stage
_TIMER_ADDRESSES = {
    f"MxRec{suffix}": timer.ctypes.data
    for timer, suffixes in zip(_stage_nanoseconds, _OP_TYPES_BY_STAGE.values())
    for suffix in suffixes.split()
}


def get_stage_seconds() -> Dict[str, float]:
    """Returns the total time that this process's ops have taken, by stage."""
    return dict(zip(_OP_TYPES_BY_STAGE, (_stage_nanoseconds[:, 0] / 1e9).tolist()))


def _create_type_list(dtypes: Sequence[DType]) -> AttrValue:
    return AttrValue(list=AttrValue.ListValue(type=[dtype.as_datatype_enum for dtype in dtypes]))


def build_op(
    op_type: str, mode: OpMode, binding: OpBinding, inputs: Sequence[TensorLike], output_types: Sequence[DType]
) -> Operation:
    """Builds an op on the host.

    Args:
        op_type: Its TensorFlow type, which is registered on first use.
        mode: How the bridge runs it. All ops of a type have the same mode.
        binding: What it runs.
        inputs: Tensors, or values to convert.
        output_types: The dtypes of its outputs, whose static shapes are unknown.
    """
    register_op(op_type, mode)
    if not binding.struct.timer:
        binding.struct.timer = _TIMER_ADDRESSES.get(op_type, 0)
    graph = tf.get_default_graph()
    tensors = [tf.convert_to_tensor(value) for value in inputs]
    input_types = [tensor.dtype.base_dtype for tensor in tensors]
    attrs = {
        "process_token": AttrValue(i=PROCESS_TOKEN),
        "binding_id": AttrValue(i=binding.id),
        "Tin": _create_type_list(input_types),
        "Tout": _create_type_list(output_types),
    }
    with host_scope():
        return graph.create_op(op_type, tensors, list(output_types), input_types=input_types, attrs=attrs)


def build_kernel_op(
    op_type: str, storage: TableStorage, kernel: KernelId, inputs: Sequence[TensorLike], dtype: DType
) -> Tensor:
    """Builds an op that runs a kernel of `storage`, and returns its only output."""
    return build_op(op_type, OpMode.KERNEL, OpBinding(storage, kernel), inputs, [dtype]).outputs[0]


def build_host_identities(tensors: Sequence[TensorLike]) -> List[Tensor]:
    """Returns identities of `tensors` on the host, which have the current control dependencies."""
    with host_scope():
        return [tf.identity(tensor) for tensor in tensors]


def build_deferred_op(
    op_type: str,
    handler: Handler,
    inputs: Sequence[TensorLike],
    output_types: Sequence[DType],
    checks: Sequence[Check] = (),
    create_kernel: Optional[KernelFactory] = None,
) -> List[Tensor]:
    """Builds an op that occupies no TensorFlow thread while it waits, and returns its outputs.

    Args:
        op_type: Its TensorFlow type.
        handler: Starts the work, which must end with `OpCall.finish`. If the handler raises, the op fails.
        inputs: Tensors, or values to convert.
        output_types: The dtypes of its outputs.
        checks: See `OpBinding`.
        create_kernel: Returns a kernel that starts the work instead. `handler` then runs only if that one cannot.
    """

    def start_call(call: OpCall) -> None:
        try:
            handler(call)
        except BaseException as error:
            call.finish(error)

    binding = OpBinding(handler=start_call, create_kernel=create_kernel)
    binding.checks += checks
    if HAS_ASYNC_KERNELS:
        return list(build_op(op_type, OpMode.DEFERRED, binding, inputs, output_types).outputs)

    # Built-in ops can be asynchronous, and MutexLock is. The call holds a mutex until it finishes, so locking that
    # mutex a second time waits for the call.
    with host_scope():
        with tf.control_dependencies(None):
            mutex = tf.raw_ops.MutexV2(shared_name=f"mx_rec_{binding.id}")
        tensors = tf.identity_n(list(inputs))  # a feed replaces an op's data input, but not its control input
        with tf.control_dependencies(tensors):
            first_lock = tf.raw_ops.MutexLock(mutex=mutex)
            start_op = build_op(op_type, OpMode.START, binding, [*tensors, first_lock], output_types)
        with tf.control_dependencies([start_op]):
            second_lock = tf.raw_ops.MutexLock(mutex=mutex)
    with tf.control_dependencies([second_lock]):
        return list(build_op("MxRecCollect", OpMode.COLLECT, binding, start_op.outputs[:1], output_types).outputs)
