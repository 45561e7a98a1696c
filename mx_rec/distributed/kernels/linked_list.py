"""Singly linked lists for kernels. A list is two words, its head and its tail; an item's first word is the next one."""

from mx_rec.distributed.kernels.interop import make_view_type
from mx_rec.native.intrinsics import Address, as_int64_pointer, define_struct, jit_inline, jit_unspecialized

LIST_WORDS = 2
ItemView = make_view_type(define_struct("next"))


@jit_inline
def get_next(item_or_list: Address) -> Address:
    """Returns the item after an item, or the first item of a list, or 0."""
    return as_int64_pointer(item_or_list)[0]


@jit_unspecialized
def append_item(items: Address, item: Address) -> None:
    ends = as_int64_pointer(items)
    as_int64_pointer(item)[0] = 0
    as_int64_pointer(ends[1] if ends[0] else items)[0] = item
    ends[1] = item


@jit_unspecialized
def remove_next(items: Address, previous: Address) -> Address:
    """Removes and returns the item after `previous`, which is an item or the list itself. There must be one."""
    item = get_next(previous)
    as_int64_pointer(previous)[0] = get_next(item)
    if not get_next(item):
        as_int64_pointer(items)[1] = previous
    return item
