"""Containers of fixed-size items whose addresses never change.

A *segmented array* grows by adding segments, each twice the size of the previous one. A *slab allocator* allocates
indices into a segmented array and reuses freed ones, so that repeated insertion and removal takes no new memory.
"""

import sys

from mx_rec.native.intrinsics import (
    CACHE_LINE_BYTES,
    Address,
    aligned_alloc,
    as_int32_pointer,
    define_struct,
    find_highest_bit,
    free,
    get_field_offset,
    jit_function,
    jit_inline,
    madvise,
    make_struct_cast,
)

# Item i is at `segment_origins[find_highest_bit(p)] + p * item_bytes`, where p = i + _FIRST_SEGMENT_ITEMS. An origin is
# the segment's address minus the offset of its first p, which saves a subtraction per access.
SEGMENTED_ARRAY = define_struct("item_bytes", "capacity", ("segment_origins", 40))
as_segmented_array = make_struct_cast(SEGMENTED_ARRAY)

SLAB_ALLOCATOR = define_struct(
    ("items", SEGMENTED_ARRAY),  # comes first, so that the address of the allocator is also that of its items
    ("free_list", SEGMENTED_ARRAY),  # a stack of the `end - size` free indices, as int32s
    "size",  # the number of allocated items
    "end",  # no index from this one on has been allocated yet
)
as_slab_allocator = make_struct_cast(SLAB_ALLOCATOR)
_FREE_LIST_OFFSET = get_field_offset(SLAB_ALLOCATOR, "free_list")

_FIRST_SEGMENT_ITEMS = 64
_HUGE_PAGE_BYTES = 2 << 20
_MADV_HUGEPAGE = 14 if sys.platform == "linux" else 0


@jit_inline
def get_item_address(array_address: Address, index: int) -> Address:
    array = as_segmented_array(array_address)
    position = index + _FIRST_SEGMENT_ITEMS
    return array.segment_origins[find_highest_bit(position)] + position * array.item_bytes


@jit_function
def reserve_items(array_address: Address, capacity: int) -> bool:
    """Grows a segmented array to `capacity` items, and returns whether it succeeded. Untouched pages cost no memory."""
    array = as_segmented_array(array_address)
    while array.capacity < capacity:
        item_count = array.capacity + _FIRST_SEGMENT_ITEMS
        byte_count = item_count * array.item_bytes
        alignment = _HUGE_PAGE_BYTES if byte_count >= _HUGE_PAGE_BYTES else CACHE_LINE_BYTES
        byte_count = (byte_count + alignment - 1) & -alignment
        segment = aligned_alloc(alignment, byte_count)
        if not segment:
            return False
        if alignment == _HUGE_PAGE_BYTES:
            madvise(segment, byte_count, _MADV_HUGEPAGE)
        array.segment_origins[find_highest_bit(item_count)] = segment - item_count * array.item_bytes
        array.capacity += item_count
    return True


@jit_function
def free_segments(array_address: Address) -> None:
    array = as_segmented_array(array_address)
    while array.capacity:
        array.capacity = (array.capacity - _FIRST_SEGMENT_ITEMS) // 2
        free(get_item_address(array_address, array.capacity))


@jit_function
def reserve_allocations(allocator_address: Address, item_count: int) -> bool:
    """Reserves memory for `item_count` calls of `allocate_item`, and returns whether it succeeded."""
    return reserve_items(allocator_address, as_slab_allocator(allocator_address).size + item_count)


@jit_inline
def allocate_item(allocator_address: Address) -> int:
    """Returns the index of an unused item. It requires `reserve_allocations`."""
    allocator = as_slab_allocator(allocator_address)
    allocator.size += 1
    if allocator.size <= allocator.end:
        stack_top = get_item_address(allocator_address + _FREE_LIST_OFFSET, allocator.end - allocator.size)
        return as_int32_pointer(stack_top)[0]
    allocator.end += 1
    return allocator.end - 1


@jit_function
def reserve_free_list(allocator_address: Address, extra_item_count: int) -> bool:
    """Reserves memory to free all items, even after `extra_item_count` allocations. Returns whether it succeeded."""
    free_list = allocator_address + _FREE_LIST_OFFSET
    as_segmented_array(free_list).item_bytes = 4
    return reserve_items(free_list, as_slab_allocator(allocator_address).end + extra_item_count)


@jit_inline
def free_item(allocator_address: Address, index: int) -> None:
    """Makes `index` available for reuse. It requires `reserve_free_list`."""
    allocator = as_slab_allocator(allocator_address)
    stack_top = get_item_address(allocator_address + _FREE_LIST_OFFSET, allocator.end - allocator.size)
    as_int32_pointer(stack_top)[0] = index
    allocator.size -= 1


@jit_function
def free_slab_memory(allocator_address: Address) -> None:
    free_segments(allocator_address)
    free_segments(allocator_address + _FREE_LIST_OFFSET)
