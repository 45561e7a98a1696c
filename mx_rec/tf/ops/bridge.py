"""The Python side of the C library in `ops/`, through which graph ops run a native kernel or a Python handler.

A graph stores no address: only this process's token and the id of an `OpBinding`. Both are checked when TensorFlow
creates the op's kernel.
"""

import atexit
import ctypes
import enum
import functools
import itertools
import os
import secrets
import threading
from pathlib import Path
from typing import Callable, Dict, List, Optional, Tuple, Type, Union

import numpy as np

from mx_rec.common.limits import MAX_AXIS_COUNT
from mx_rec.distributed.collective_kernel import CallFunctions
from mx_rec.distributed.collectives import EndOfData
from mx_rec.distributed.kernels.interop import BufferFunctions, get_ctypes_address, view_memory
from mx_rec.native.call_frame import CALL_FRAME, TENSOR
from mx_rec.native.intrinsics import Address
from mx_rec.storage.base import TableStorage
from mx_rec.storage.errors import KernelError, Status
from mx_rec.storage.kernel_set import KernelBinding, KernelId
from mx_rec.tf.internals.graphs import load_c_api_library, register_python_op_def
from mx_rec.tf.types import Operation, tf

Check = Callable[[], None]  # raises if an op must not run
Handler = Callable[["OpCall"], None]
KernelFactory = Callable[[], KernelBinding]
NumpyDType = Union[np.dtype, Type[np.generic], str]

PROCESS_TOKEN = secrets.randbits(31)

_MESSAGE_BYTES = 2048  # as in ops/bridge.h
_MIN_POOLED_BYTES = 64 << 10  # as in ops/buffers.c
# These ops have no side effects. A tf.function runs every other op, even if its outputs are unused.
_STATELESS_OP_TYPES = ("MxRecKeys", "MxRecSum", "MxRecScaledSum", "MxRecBagSizes", "MxRecWeightGradients")


class OpMode(enum.IntEnum):
    """How the C library runs an op. The values index the table in `mxrec_register`."""

    KERNEL = 0  # calls a native kernel, without the GIL
    HANDLER = 1  # calls a Python handler
    DEFERRED = 2  # calls a kernel or a Python handler, and completes at `mxrec_finish` or `OpCall.finish`
    START = 3  # the first half of a deferred op, where TensorFlow has no asynchronous kernels
    COLLECT = 4  # its second half
    PUT = 5  # adds a plan to a plan queue
    TAKE = 6  # removes the plan that was made from the op's inputs
    THROTTLE = 7  # blocks the pipeline until the step has fetched a batch
    REQUEST = 8  # records when the step starts to wait for a batch
    BACKGROUND = 9  # starts a kernel on a worker thread, and outputs a token for its result
    AWAIT = 10  # replaces such tokens by the results


class _BindingStruct(ctypes.Structure):
    """Mirrors `OpBinding` in ops/bridge.h, which documents the fields."""

    _fields_ = (
        ("kernel", ctypes.c_int64),
        ("kernel_context", ctypes.c_int64),
        ("id", ctypes.c_int64),
        ("ignored_input_count", ctypes.c_int64),
        ("pending_calls", ctypes.c_int64),
        ("notified_queue", ctypes.c_int64),
        ("delivered_count", ctypes.c_int64),
        ("fetched_count", ctypes.c_int64),
        ("extra_capacity", ctypes.c_int64),
        ("request_time", ctypes.c_int64),
        ("plan_queue", ctypes.c_int64),
        ("miss_count", ctypes.c_int64),
        ("has_throttle", ctypes.c_int64),
        ("worker_count", ctypes.c_int64),
        ("timer", ctypes.c_int64),
    )


_bindings: Dict[int, "OpBinding"] = {}  # by id
_binding_ids = itertools.count()


class OpBinding:
    """The kernel or handler that an op runs. Several ops may share one, and one with neither serves as a plan queue.

    A binding is never freed, because a session may outlive every other reference to it. Its handler and its checks
    must therefore hold no strong reference to a tensor, an op or a graph.

    Args:
        storage: With `kernel`, selects a kernel of a table.
        kernel: The id of that kernel.
        handler: The Python code to run. Beside `create_kernel`, it runs only if that kernel returns a nonzero status.
        ignored_input_count: The number of trailing inputs that the kernel does not see.
        create_kernel: Returns a kernel that belongs to no table. It is called once, after the checks.

    Attributes:
        checks: Called when a session first needs the op, at which point the graph is complete.
        struct: The part that the C library reads and writes.
    """

    def __init__(
        self,
        storage: Optional[TableStorage] = None,
        kernel: Optional[KernelId] = None,
        handler: Optional[Handler] = None,
        ignored_input_count: int = 0,
        create_kernel: Optional[KernelFactory] = None,
    ) -> None:
        self._create_kernel = create_kernel
        self._kernel_lock = threading.Lock()
        self.storage = storage
        self.kernel = kernel
        self.handler = handler
        self.checks: List[Check] = []
        self.id = next(_binding_ids)
        self.struct = _BindingStruct(id=self.id, ignored_input_count=ignored_input_count)
        _bindings[self.id] = self

    def report_fetches_to(self, plan_queue: "OpBinding") -> None:
        """Makes each run of the op tell the throttle of `plan_queue` that the current batch has been fetched."""
        self.struct.notified_queue = ctypes.addressof(plan_queue.struct)

    def take_plans_from(self, plan_queue: "OpBinding") -> None:
        """Makes a prepare op skip its kernel if `plan_queue` has a plan that was made from the same inputs."""
        self.struct.plan_queue = ctypes.addressof(plan_queue.struct)

    def resolve_struct(self) -> Address:
        """Runs the checks, compiles the kernel if necessary, and returns the address of `struct`."""
        for check in self.checks:
            check()
        if self.storage is not None and self.kernel is not None:
            self.struct.kernel, self.struct.kernel_context = self.storage.kernels.bind(self.kernel)
        with self._kernel_lock:
            if self._create_kernel is not None and not self.struct.kernel:
                self.struct.kernel, self.struct.kernel_context = self._create_kernel()
        return ctypes.addressof(self.struct)


def get_binding(op: Operation) -> OpBinding:
    return _bindings[op.get_attr("binding_id")]


_CallFrameWords = ctypes.c_int64 * (CALL_FRAME.itemsize // 8)
_TensorWords = ctypes.c_int64 * (TENSOR.itemsize // 8)  # data, size, rank, dims...
_AllocateFunction = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


class OpCall:
    """One run of an op, as its handler sees it. The arrays that it returns keep their tensors alive.

    Attributes:
        step_id: TensorFlow's id of the run of the graph.
    """

    def __init__(self, address: Address) -> None:
        self._address = address
        self._library = _get_library()
        self._library.mxrec_retain(address)
        _, self.step_id, self._allocate, _, self._inputs, self._outputs = _CallFrameWords.from_address(address)[:6]

    def __del__(self) -> None:
        self._library.mxrec_release(self._address)

    def _wrap_tensor(self, tensor: "ctypes.Array[ctypes.c_int64]", dtype: NumpyDType) -> np.ndarray:
        return view_memory(tensor[0], tensor[1], dtype, self)

    def get_input(self, index: int, dtype: NumpyDType) -> np.ndarray:
        """Returns a flat view of an input."""
        return self._wrap_tensor(_TensorWords.from_address(self._inputs + index * TENSOR.itemsize), dtype)

    def allocate_output(self, index: int, dtype: NumpyDType, shape: Tuple[int, ...]) -> np.ndarray:
        """Allocates an output, and returns a view of its uninitialized values."""
        assert len(shape) <= MAX_AXIS_COUNT
        tensor = _TensorWords.from_address(self._outputs + index * TENSOR.itemsize)
        tensor[1 : 3 + len(shape)] = [functools.reduce(int.__mul__, shape, 1), len(shape), *shape]
        _AllocateFunction(self._allocate)(self._address, index)
        if not tensor[0]:
            raise MemoryError(f"mx_rec ran out of memory for a tensor of shape {shape}")
        return self._wrap_tensor(tensor, dtype).reshape(shape)

    def set_outputs(self, *arrays: np.ndarray) -> None:
        """Copies `arrays` into the first outputs."""
        for index, array in enumerate(arrays):
            self.allocate_output(index, array.dtype, array.shape)[...] = array

    def set_error(self, error: BaseException) -> None:
        """Makes the op fail with the TensorFlow error that corresponds to `error`."""
        self._library.mxrec_fail(self._address, _get_error_code(error), _format_error(error))

    def finish(self, error: Optional[BaseException] = None) -> None:
        """Completes a deferred op."""
        if error is not None:
            self.set_error(error)
        self._library.mxrec_finish(self._address)


class _PooledBuffer:
    """A buffer from the C library's pool, to which it returns when it is collected."""

    def __init__(self, byte_count: int) -> None:
        self._library = _get_library()
        self.address = self._library.mxrec_acquire_buffer(byte_count)

    def __del__(self) -> None:
        if self.address:
            self._library.mxrec_release_buffer(self.address, 0, None)


def allocate_array(count: int, dtype: NumpyDType) -> np.ndarray:
    """Returns an uninitialized array like `np.empty`. A large one comes from the buffer pool of the op outputs."""
    byte_count = count * np.dtype(dtype).itemsize
    buffer = _PooledBuffer(byte_count) if byte_count >= _MIN_POOLED_BYTES else None
    if buffer is None or not buffer.address:
        return np.empty(count, dtype)
    return view_memory(buffer.address, count, dtype, buffer)


def get_buffer_functions() -> BufferFunctions:
    """Returns the functions with which native code uses the buffer pool."""
    library = _get_library()
    return BufferFunctions(*map(get_ctypes_address, (library.mxrec_acquire_buffer, library.mxrec_release_buffer)))


def get_call_functions() -> CallFunctions:
    """Returns the functions that complete a deferred op which a kernel has started."""
    finish_address = get_ctypes_address(_get_library().mxrec_finish)
    return CallFunctions(finish_address, lambda call_address, error: OpCall(call_address).set_error(error))


def get_callback_count() -> int:
    """Returns how many runs of ops have called Python, for a handler or to report a kernel's status."""
    return int(_get_library().mxrec_get_callback_count())


_ERROR_CODES_BY_STATUS = {
    Status.SSD_IO_ERROR: tf.errors.RESOURCE_EXHAUSTED,
    Status.OUT_OF_MEMORY: tf.errors.RESOURCE_EXHAUSTED,
    Status.CLOSED: tf.errors.FAILED_PRECONDITION,
}
_ERROR_CODES_BY_TYPE = (
    (EndOfData, tf.errors.OUT_OF_RANGE),  # no other error may be mistaken for the end of the data
    (TimeoutError, tf.errors.DEADLINE_EXCEEDED),
    (MemoryError, tf.errors.RESOURCE_EXHAUSTED),
    (ValueError, tf.errors.INVALID_ARGUMENT),
    # Not ABORTED or UNAVAILABLE, which a MonitoredSession would retry indefinitely.
    (RuntimeError, tf.errors.FAILED_PRECONDITION),
)


def _get_error_code(error: BaseException) -> int:
    if isinstance(error, KernelError):
        return int(_ERROR_CODES_BY_STATUS.get(error.status, tf.errors.INVALID_ARGUMENT))
    for error_type, code in _ERROR_CODES_BY_TYPE:
        if isinstance(error, error_type):
            return int(code)
    return int(tf.errors.INTERNAL)


def _format_error(error: BaseException) -> bytes:
    return (repr(error) if _get_error_code(error) == tf.errors.INTERNAL else str(error)).encode()


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int32, ctypes.c_int32, ctypes.c_void_p)
def _resolve_binding(process_token: int, binding_id: int, message_address: Address) -> Optional[Address]:
    """Returns the address of a binding's struct, or writes an error message and returns NULL."""
    try:
        if process_token != PROCESS_TOKEN or binding_id not in _bindings:
            raise RuntimeError("this graph's mx_rec ops were built by another process; build the graph again here")
        return _bindings[binding_id].resolve_struct()
    except BaseException as error:
        message = _format_error(error)[: _MESSAGE_BYTES - 1]
        ctypes.memmove(message_address, message, len(message))
        return None


@ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
def _handle_call(call_address: Address, binding_id: int, status: int) -> None:
    """Reports a kernel's nonzero `status`, or runs the binding's handler."""
    binding = _bindings[binding_id]
    call = OpCall(call_address)
    try:
        if binding.storage is not None and status:
            actual, expected = _CallFrameWords.from_address(call_address)[6:8]
            binding.storage.kernels.report_error(KernelError(binding.storage.name, status, actual, expected))
        elif binding.handler is not None:
            binding.handler(call)
    except BaseException as error:
        call.set_error(error)


@ctypes.CFUNCTYPE(None)
def _keep_thread_state() -> None:
    """Keeps the calling thread's Python state alive, for which Python otherwise maps and unmaps a stack in each call.

    That is slow, and UCX, which many MPI libraries use, keeps a record of each unmapping that it may never free.
    """
    ctypes.pythonapi.PyGILState_Ensure()


@functools.lru_cache(maxsize=None)
def _get_library() -> ctypes.CDLL:
    path = Path(__file__).with_name("libmxrec_bridge.so")
    if not path.exists():
        raise ImportError(f"{path} has not been built; run `pip install -e .` in the checkout")
    library = ctypes.CDLL(str(path))
    # These functions never block, so they are called without releasing the GIL.
    gil_holding_library = ctypes.PyDLL(str(path))
    for name in ("mxrec_retain", "mxrec_release", "mxrec_fail", "mxrec_acquire_buffer", "mxrec_release_buffer"):
        setattr(library, name, getattr(gil_holding_library, name))
    for function in (library.mxrec_retain, library.mxrec_release, library.mxrec_finish):
        function.argtypes = [ctypes.c_void_p]
    library.mxrec_get_callback_count.restype = ctypes.c_int64
    library.mxrec_connect.restype = ctypes.c_char_p
    library.mxrec_register.restype = ctypes.c_char_p
    library.mxrec_fail.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p]
    library.mxrec_acquire_buffer.argtypes = [ctypes.c_size_t]
    library.mxrec_acquire_buffer.restype = ctypes.c_void_p
    library.mxrec_release_buffer.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]

    c_api_handle = ctypes.c_void_p(load_c_api_library()._handle)
    missing_symbol = library.mxrec_connect(c_api_handle, _resolve_binding, _handle_call, _keep_thread_state)
    if missing_symbol:
        raise ImportError(f"TensorFlow {tf.__version__} does not export {missing_symbol.decode()}, which mx_rec needs")
    atexit.register(library.mxrec_detach_python)
    # The exit handler waits for threads, which a forked child does not have.
    os.register_at_fork(after_in_child=lambda: atexit.unregister(library.mxrec_detach_python))
    return library


def load_library() -> str:
    """Loads the C library, connects it to TensorFlow, and returns its path."""
    return str(_get_library()._name)


@functools.lru_cache(maxsize=None)
def register_op(op_type: str, mode: OpMode) -> None:
    """Registers an op type and its CPU kernel with TensorFlow, once."""
    error = _get_library().mxrec_register(op_type.encode(), int(mode), op_type not in _STATELESS_OP_TYPES)
    if error:
        raise RuntimeError(f"could not register {op_type} with TensorFlow: {error.decode()}")
    register_python_op_def(op_type)
