"""The variable that caches a table's rows on a device, and the ops through which the host reads and writes it."""

import sys
import weakref
from typing import Callable, Dict, List, NoReturn, Optional, Sequence

import numpy as np

from mx_rec.common.limits import MAX_VECTOR_COUNT
from mx_rec.storage.device.cache import DeviceMemory
from mx_rec.storage.device.scheduler import CacheScheduler
from mx_rec.storage.device.table import DeviceCachedTable
from mx_rec.tf.internals.graphs import device_scope, host_scope, is_determinism_enabled
from mx_rec.tf.internals.sessions import create_direct_runner
from mx_rec.tf.internals.version import MAX_GPU_VARIABLE_SIZE
from mx_rec.tf.ops.bridge import Handler, OpCall
from mx_rec.tf.ops.device_compute import read_rows, write_rows
from mx_rec.tf.ops.op_builder import build_deferred_op, build_host_identities
from mx_rec.tf.types import DType, Session, Tensor, TensorLike, tf


class DeviceVariable:
    """The ops of a table's device cache in one graph.

    The variable is in no collection, so initializers, savers and broadcast hooks ignore it.

    Attributes:
        handle: Of the matrix of cached rows and optimizer state.
        session_id_handle: Of a host variable that tells a handler which session runs it.
        update_mutex: Serializes the table's updates.
    """

    def __init__(self, storage: DeviceCachedTable, device: str) -> None:
        self.storage = storage
        self.scheduler = storage.scheduler
        self.device = device
        prefix = f"mx_rec/{storage.name}"
        with host_scope():
            self.session_id_handle = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[], shared_name=f"{prefix}/id")
            self.session_id_input = tf.placeholder(tf.int64, [])
            self.assign_session_id_op = tf.raw_ops.AssignVariableOp(
                resource=self.session_id_handle, value=self.session_id_input
            )
            self.update_mutex = tf.raw_ops.MutexV2(shared_name=f"{prefix}/updates")
            self.row_indices_input = tf.placeholder(tf.int32, [None])
            self.values_input = tf.placeholder(tf.float32, [None, storage.dim])
            self.shape_input = tf.placeholder(tf.int32, [2])
        with device_scope(device):
            shape = [None, storage.dim]
            self.handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=shape, shared_name=f"{prefix}/rows")
            # Assigning to a variable that has been gathered from would copy the value, so each size gets a new one.
            destroy_op = tf.raw_ops.DestroyResourceOp(resource=self.handle, ignore_lookup_error=True)
            with tf.control_dependencies([destroy_op]):
                uninitialized_values = tf.raw_ops.Empty(shape=self.shape_input, dtype=tf.float32)
            self.allocate_op = tf.raw_ops.AssignVariableOp(resource=self.handle, value=uninitialized_values)
            self.read_result = read_rows(self.handle, self.row_indices_input)
            self.write_op = write_rows(self.handle, self.row_indices_input, self.values_input)

    def build_cache_op(
        self,
        op_type: str,
        handler: Handler,
        inputs: Sequence[TensorLike],
        output_types: Sequence[DType] = (tf.int64,),
        after_finish: Optional[Callable[[], None]] = None,
        try_fast_path: Optional[Callable[[OpCall], bool]] = None,
    ) -> List[Tensor]:
        """Builds an op whose handler runs on the cache's thread, since it may run the session. Returns its outputs.

        Args:
            op_type: Its TensorFlow type.
            handler: Does the work. Like the other callbacks, it must hold no tensor.
            inputs: Tensors, or values to convert.
            output_types: The dtypes of its outputs.
            after_finish: Runs after a successful `handler`, while the step continues.
            try_fast_path: Runs first, on TensorFlow's thread, and returns whether it has done the work itself.
        """
        executor = self.scheduler.executor  # the handlers must not hold `self`

        def run_handler(call: OpCall) -> None:
            try:
                handler(call)
            except BaseException as error:
                call.finish(error)
                return
            call.finish()
            if after_finish is not None:
                after_finish()

        def start_call(call: OpCall) -> None:
            if try_fast_path is not None and try_fast_path(call):
                call.finish()
            else:
                executor.submit(run_handler, call)

        return build_deferred_op(op_type, start_call, build_host_identities(inputs), output_types)


class SessionMemory(DeviceMemory):
    """The value of a `DeviceVariable` in one session."""

    def __init__(
        self, variable: DeviceVariable, session: Session, session_memories: Dict[CacheScheduler, "SessionMemory"]
    ) -> None:
        """Creates the variable in `session`. `session_memories` has those of all tables, which share the device."""
        if "GPU" in variable.device and is_determinism_enabled():
            # TensorFlow then scatters by copying the whole variable to the host and back, over concurrent writes.
            raise RuntimeError('op determinism cannot be enabled while rows are on a GPU; pass device="host" to init()')
        self._variable = variable
        self._run = create_direct_runner(session)
        self._session_memories = session_memories
        # TensorFlow reports only a nominal limit for a CPU.
        accelerators = [device for device in session.list_devices() if "CPU" not in device.device_type]
        limits = (device.memory_limit_bytes for device in accelerators if device.name.endswith(variable.device))
        self._device_bytes = next(limits, sys.maxsize)
        self._allocated_bytes = 0
        self._session_reference = weakref.ref(session)
        # Set while the variable has rows, so that the garbage collector cannot close the session during their use.
        self._retained_session: Optional[Session] = None
        self._run([], [variable.assign_session_id_op], {variable.session_id_input.op: np.array(id(session), np.int64)})
        self.allocate(0)

    def allocate(self, row_count: int) -> None:
        variable = self._variable
        dim = variable.storage.dim
        session = self._session_reference() if row_count else None
        row_count = max(row_count, MAX_VECTOR_COUNT)
        if "GPU" in variable.device and row_count * dim > MAX_GPU_VARIABLE_SIZE:
            raise MemoryError
        try:
            self._run([], [variable.allocate_op], {variable.shape_input.op: np.array([row_count, dim], np.int32)})
        except tf.errors.ResourceExhaustedError as error:
            raise MemoryError(error.message) from None
        self._allocated_bytes = 4 * row_count * dim
        # Steps compute on the first cache entry and discard the result, so it must not contain a NaN's bit pattern.
        self.write_rows(np.arange(MAX_VECTOR_COUNT, dtype=np.int32), np.ones((MAX_VECTOR_COUNT, dim), np.float32))
        self._retained_session = session

    def read_rows(self, row_indices: np.ndarray) -> np.ndarray:
        variable = self._variable
        return self._run([variable.read_result], [], {variable.row_indices_input.op: row_indices})[0]

    def write_rows(self, row_indices: np.ndarray, values: np.ndarray) -> None:
        variable = self._variable
        feeds = {
            variable.row_indices_input.op: row_indices,
            variable.values_input.op: values.reshape(row_indices.size, -1),
        }
        self._run([], [variable.write_op], feeds)

    def get_byte_limit(self) -> int:
        """Returns half of the device's memory, minus the other tables' share. The other half is the model's."""
        other_bytes = sum(memory._allocated_bytes for memory in self._session_memories.values() if memory is not self)
        return max(self._device_bytes // 2 - other_bytes, 0)

    def close(self) -> None:
        """Releases the session. Any later access raises."""
        message = f"table {self._variable.storage.name!r} lost rows: a session closed before they were written back"

        def reject_run(*_: object) -> NoReturn:
            raise RuntimeError(message)

        self._run = reject_run
        self._retained_session = None
