"""Lets Python call the kernels of this package, and access their structs."""

import ctypes
import functools
from typing import Any, Callable, Iterator, NamedTuple

import numpy as np

from mx_rec.native.intrinsics import Address, libc
from mx_rec.native.kernel_cache import get_function_address

StructView = Any  # a ctypes structure; its attributes are the fields


class BufferFunctions(NamedTuple):
    """The C functions that allocate the buffers of native code."""

    acquire: Address  # (byte count) -> the buffer, or 0
    release: Address  # (buffer, 0, 0)


def get_ctypes_address(function: object) -> Address:
    """Returns the address of a ctypes function or callback."""
    return int(ctypes.cast(function, ctypes.c_void_p).value or 0)  # type: ignore[arg-type]


LIBC_BUFFER_FUNCTIONS = BufferFunctions(get_ctypes_address(libc.malloc), get_ctypes_address(libc.free))


def get_kernel_address(kernel: Callable[..., int]) -> Address:
    """Compiles a kernel of this package if necessary, and returns its address."""
    return get_function_address(kernel)


def make_function_type(argument_count: int) -> Any:
    """Returns the ctypes type of a C function that takes and returns int64s."""
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * argument_count)


@functools.lru_cache(maxsize=None)
def load_kernel(kernel: Callable[..., int]) -> Callable[..., int]:
    """Returns a function that runs the compiled `kernel` without the GIL."""
    function: Callable[..., int] = make_function_type(kernel.__code__.co_argcount)(get_kernel_address(kernel))
    return function


def make_view_type(struct_type: np.dtype) -> Any:
    """Returns the ctypes structure that has the fields of `struct_type`, each an int64 or an array of them."""
    word_counts = {name: struct_type[name].itemsize // 8 for name in struct_type.names or ()}
    fields = [(name, ctypes.c_int64 * count if count > 1 else ctypes.c_int64) for name, count in word_counts.items()]
    return type("StructView", (ctypes.Structure,), {"_fields_": fields})


class _Memory(ctypes.c_char * 2**46):  # type: ignore[misc]
    """One ctypes type for buffers of every size. Only the viewed part is accessed."""


def view_memory(address: Address, count: int, dtype: Any, owner: object = None) -> np.ndarray:
    """Returns an array of `count` elements over the memory at `address`, which keeps `owner` alive."""
    if not count:
        return np.empty(0, dtype)
    memory = _Memory.from_address(address)
    memory.owner = owner
    return np.frombuffer(memory, dtype, count)


def iterate_list(view_type: Any, head: Address) -> Iterator[StructView]:
    """Yields the items of the linked list whose first item is at `head`."""
    while head:
        item = view_type.from_address(head)
        head = item.next
        yield item
