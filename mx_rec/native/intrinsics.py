"""Decorators, pointers, structs, atomics and libc functions for Numba kernels.

Kernels pass int64 addresses to each other, and cast them to pointers or structs where they are used.
"""

import ctypes
import time
from typing import Any, Callable, Tuple, Union, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic, register_jitable

Address = int
Pointer = Any  # a typed pointer in a kernel, indexed like an array
Struct = Any  # a struct in a kernel; its attributes are the fields
Kernel = Callable[[Address], int]  # (call frame) -> status
Task = Callable[[Address, int, int], int]  # (argument, chunk index, chunk count) -> 0; see `parallel_for`
JitFunction = Callable[..., Any]  # callable from kernels only
IntrinsicDefinition = Tuple[Signature, Callable[..., object]]  # the signature and the code generator

# Kernels use no Python objects, so they need neither reference counts nor Python wrappers.
JIT_OPTIONS = {"_nrt": False, "error_model": "numpy"}
_NO_WRAPPERS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
jit_function: Callable[[JitFunction], JitFunction] = numba.njit(**_NO_WRAPPERS, **JIT_OPTIONS)
jit_inline: Callable[[JitFunction], JitFunction] = numba.njit(forceinline=True, **_NO_WRAPPERS, **JIT_OPTIONS)
# Like `jit_inline`, but Python can still call the function, for example with NumPy arrays.
jit_portable: Callable[[JitFunction], JitFunction] = register_jitable(forceinline=True, **_NO_WRAPPERS, **JIT_OPTIONS)

CACHE_LINE_BYTES = 64
PTHREAD_OBJECT_WORDS = 8  # int64 words that are enough for a pthread mutex, read-write lock or condition variable
_CLOCK_MONOTONIC = time.CLOCK_MONOTONIC

I1 = ir.IntType(1)
I8 = ir.IntType(8)
I32 = ir.IntType(32)
I64 = ir.IntType(64)

IrArguments = Tuple[ir.Value, ...]


def jit_unspecialized(function: JitFunction) -> JitFunction:
    """Like `jit_function`, but compiles no further copy for each constant that a caller passes."""
    dispatcher: Any = jit_function(function)
    get_call_template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, kwargs: get_call_template(tuple(map(types.unliteral, args)), kwargs)
    return cast(JitFunction, dispatcher)


def _make_cast(result_type: types.Type) -> JitFunction:
    @intrinsic
    def cast_address(_: object, address: types.Type) -> IntrinsicDefinition:
        def generate_code(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: IrArguments) -> ir.Value:
            return builder.inttoptr(args[0], context.get_value_type(result_type))

        return result_type(types.int64), generate_code

    return cast_address


as_uint8_pointer = _make_cast(types.CPointer(types.uint8))
as_uint16_pointer = _make_cast(types.CPointer(types.uint16))
as_int32_pointer = _make_cast(types.CPointer(types.int32))
as_int64_pointer = _make_cast(types.CPointer(types.int64))
as_float32_pointer = _make_cast(types.CPointer(types.float32))
as_float64_pointer = _make_cast(types.CPointer(types.float64))


def make_struct_cast(struct_type: np.dtype) -> JitFunction:
    """Returns a kernel function that casts an address to a struct of type `struct_type`."""
    return _make_cast(numba.from_dtype(struct_type))


def define_struct(*fields: Union[str, Tuple[str, Union[int, np.dtype]]]) -> np.dtype:
    """Returns the dtype of a struct.

    Args:
        fields: Each is a name for an int64, (name, length) for an array of int64s, or (name, dtype).
    """
    descriptions = []
    for field in fields:
        name, field_type = (field, np.dtype(np.int64)) if isinstance(field, str) else field
        if isinstance(field_type, int):
            field_type = np.dtype((np.int64, (field_type,)))
        descriptions.append((name, field_type))
    return np.dtype(descriptions)


def get_field_offset(struct_type: np.dtype, field: str) -> int:
    """Returns the offset of `field` in bytes."""
    assert struct_type.fields is not None
    return int(struct_type.fields[field][1])


def emit_call(builder: ir.IRBuilder, name: str, result_type: ir.Type, *args: ir.Value) -> ir.Value:
    """Emits a call of the LLVM intrinsic `name`."""
    function_type = ir.FunctionType(result_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


def emit_broadcast(builder: ir.IRBuilder, scalar: ir.Value, lane_count: int) -> ir.Value:
    """Emits a vector with `scalar` in each of `lane_count` lanes."""
    zeros = ir.Constant(ir.VectorType(scalar.type, lane_count), None)
    first_lane = builder.insert_element(zeros, scalar, I32(0))
    return builder.shuffle_vector(first_lane, zeros, ir.Constant(ir.VectorType(I32, lane_count), None))


@intrinsic
def prefetch(_: object, address: types.Type) -> IntrinsicDefinition:
    """Prefetches the cache line at `address`, which need not be valid."""

    def generate_code(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: IrArguments) -> None:
        pointer = builder.inttoptr(args[0], I8.as_pointer())
        emit_call(builder, "llvm.prefetch.p0i8", ir.VoidType(), pointer, I32(0), I32(3), I32(1))

    return types.void(types.int64), generate_code


@jit_inline
def prefetch_range(address: Address, byte_count: int) -> None:
    prefetch(address)
    line = (address | (CACHE_LINE_BYTES - 1)) + 1
    while line < address + byte_count:
        prefetch(line)
        line += CACHE_LINE_BYTES


@intrinsic
def find_highest_bit(_: object, value: types.Type) -> IntrinsicDefinition:
    """Returns the index of the highest set bit of `value`, which must not be 0."""

    def generate_code(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: IrArguments) -> ir.Value:
        return builder.xor(I64(63), builder.ctlz(args[0], I1(1)))

    return types.int64(types.int64), generate_code


@intrinsic
def find_in_cache_line(_: object, address: types.Type, value: types.Type) -> IntrinsicDefinition:
    """Returns the index of the first of the 8 int64s at `address` that equals `value`, or 8."""

    def generate_code(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: IrArguments) -> ir.Value:
        line_type = ir.VectorType(I64, 8)
        line = builder.load(builder.inttoptr(args[0], line_type.as_pointer()), align=CACHE_LINE_BYTES)
        is_equal = builder.icmp_signed("==", line, emit_broadcast(builder, args[1], 8))
        return builder.zext(builder.cttz(builder.bitcast(is_equal, I8), I1(0)), I64)

    return types.int64(types.int64, types.int64), generate_code


@intrinsic
def select(_: object, condition: types.Type, if_true: types.Type, if_false: types.Type) -> IntrinsicDefinition:
    """Returns `if_true if condition else if_false` without a branch, for conditions that cannot be predicted."""

    def generate_code(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: IrArguments) -> ir.Value:
        mask = builder.sext(args[0], I64)
        return builder.xor(args[2], builder.and_(mask, builder.xor(args[1], args[2])))

    return types.int64(types.boolean, types.int64, types.int64), generate_code


@intrinsic
def atomic_add(_: object, address: types.Type, amount: types.Type) -> IntrinsicDefinition:
    """Adds `amount` to the int64 at `address`, and returns its old value. It is also a full memory fence."""

    def generate_code(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: IrArguments) -> ir.Value:
        return builder.atomic_rmw("add", builder.inttoptr(args[0], I64.as_pointer()), args[1], "seq_cst")

    return types.int64(types.int64, types.int64), generate_code


@intrinsic
def memory_fence(_: object) -> IntrinsicDefinition:
    """Makes non-temporal stores visible to other threads."""

    def generate_code(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: IrArguments) -> None:
        builder.fence("seq_cst")

    return types.void(), generate_code


@intrinsic
def call_address(_: object, function: types.Type, arguments: types.BaseTuple) -> IntrinsicDefinition:
    """Calls the C function at the address `function` with a tuple of int64 arguments, and returns its int64 result."""

    def generate_code(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: IrArguments) -> ir.Value:
        values = cgutils.unpack_tuple(builder, args[1])
        pointer_type = ir.FunctionType(I64, [I64] * len(values)).as_pointer()
        return builder.call(builder.inttoptr(args[0], pointer_type), values)

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), generate_code


def make_stack_allocator(byte_count: int) -> JitFunction:
    """Returns a kernel function that returns the address of `byte_count` bytes on its caller's stack.

    The address is aligned to a cache line.
    """

    @intrinsic
    def allocate_on_stack(_: object) -> IntrinsicDefinition:
        def generate_code(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: IrArguments) -> ir.Value:
            buffer = cgutils.alloca_once(builder, I32, size=byte_count // 4)
            buffer.align = CACHE_LINE_BYTES
            return builder.ptrtoint(buffer, I64)

        return types.int64(), generate_code

    return allocate_on_stack


allocate_stack_line = make_stack_allocator(CACHE_LINE_BYTES)


def _declare_libc_function(name: str, argument_count: int) -> JitFunction:
    return types.ExternalFunction(name, types.int64(*[types.int64] * argument_count))


aligned_alloc = _declare_libc_function("aligned_alloc", 2)
free = _declare_libc_function("free", 1)
copy_memory = _declare_libc_function("memmove", 3)
fill_memory = _declare_libc_function("memset", 3)
compare_memory = _declare_libc_function("memcmp", 3)  # only the low 32 bits of the result are defined
yield_processor = _declare_libc_function("sched_yield", 0)
madvise = _declare_libc_function("madvise", 3)
pread = _declare_libc_function("pread", 4)
pwrite = _declare_libc_function("pwrite", 4)
posix_fadvise = _declare_libc_function("posix_fadvise", 4)
get_errno_address = _declare_libc_function("__errno_location", 0)
lock_mutex = _declare_libc_function("pthread_mutex_lock", 1)
unlock_mutex = _declare_libc_function("pthread_mutex_unlock", 1)
lock_shared = _declare_libc_function("pthread_rwlock_rdlock", 1)
lock_exclusive = _declare_libc_function("pthread_rwlock_wrlock", 1)
unlock_rwlock = _declare_libc_function("pthread_rwlock_unlock", 1)
wait_condition = _declare_libc_function("pthread_cond_wait", 2)
wait_condition_until = _declare_libc_function("pthread_cond_timedwait", 3)
broadcast_condition = _declare_libc_function("pthread_cond_broadcast", 1)
_clock_gettime = _declare_libc_function("clock_gettime", 2)

libc = ctypes.CDLL(None)  # for calls from Python


@jit_function
def get_monotonic_nanoseconds() -> int:
    timespec = allocate_stack_line()
    _clock_gettime(_CLOCK_MONOTONIC, timespec)
    return as_int64_pointer(timespec)[0] * 10**9 + as_int64_pointer(timespec)[1]
