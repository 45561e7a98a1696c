"""The keys that the pipelines have sent to this rank ahead of the step, and the receive plans that it builds from them.

It is only a cache. The step sends its keys again, and uses a plan only if it was built from identical keys. Pipelines
therefore never wait for each other, and a prefetched batch that is never used has no effect.
"""

from typing import Tuple

from mx_rec.distributed.kernels.group import as_member, call_storage_kernel
from mx_rec.distributed.kernels.interop import make_view_type
from mx_rec.distributed.kernels.linked_list import LIST_WORDS, append_item, get_next, remove_next
from mx_rec.native.intrinsics import (
    Address,
    allocate_stack_line,
    as_int64_pointer,
    call_address,
    compare_memory,
    copy_memory,
    define_struct,
    get_field_offset,
    jit_unspecialized,
    make_struct_cast,
)
from mx_rec.storage.batch_plan import compute_plan_size
from mx_rec.storage.errors import OK

PLAN_CACHE = define_struct(
    "prepare_function",  # `prepare_next_plan`, or 0 before the first prefetch. The progress loop reads the first word
    ("unprepared", LIST_WORDS),  # linked through `next_unprepared`
    "acquire",
    "release",
)
PLAN_QUEUE = define_struct(("entries", LIST_WORDS), "entry_count", "hit_count")  # of one lookup, oldest first
# The keys follow the struct, and the plan follows them.
ENTRY = define_struct("next", "next_unprepared", "member", "key_count", "has_plan", "is_queued", "is_unprepared")
_as_plan_cache = make_struct_cast(PLAN_CACHE)
_as_plan_queue = make_struct_cast(PLAN_QUEUE)
_as_entry = make_struct_cast(ENTRY)

PlanCacheView = make_view_type(PLAN_CACHE)
PlanQueueView = make_view_type(PLAN_QUEUE)
EntryView = make_view_type(ENTRY)

ENTRY_BYTES = ENTRY.itemsize
UNPREPARED_LINK_OFFSET = get_field_offset(ENTRY, "next_unprepared")
_UNPREPARED_OFFSET = get_field_offset(PLAN_CACHE, "unprepared")


@jit_unspecialized
def prepare_receive_plan(member: Address, keys: Address, key_count: int, plan: Address) -> Tuple[int, int, int]:
    """Writes the plan of `keys`, and returns the result of `call_storage_kernel`."""
    is_routed = allocate_stack_line()
    as_int64_pointer(is_routed)[0] = 0
    tensors = (keys, key_count, is_routed, 1, 0, 0, 0, 0, plan, compute_plan_size(key_count, 1, -1))
    return call_storage_kernel(as_member(member).prepare_kernel, as_member(member).storage_context, 0, tensors, 2)


@jit_unspecialized
def _drop_oldest_entry(member: Address) -> None:
    queue = as_member(member).plan_queue
    entry = remove_next(queue, queue)
    _as_plan_queue(queue).entry_count -= 1
    _as_entry(entry).is_queued = 0
    if not _as_entry(entry).is_unprepared:
        call_address(_as_plan_cache(as_member(member).plan_cache).release, (entry, 0, 0))


@jit_unspecialized
def add_entry(member: Address, key_count: int, max_entry_count: int) -> Address:
    """Adds a batch to the member's queue. Returns the address to which its keys must be written, or 0 on failure."""
    cache = as_member(member).plan_cache
    queue = as_member(member).plan_queue
    byte_count = ENTRY_BYTES + 8 * (key_count + compute_plan_size(key_count, 1, -1))
    address = call_address(_as_plan_cache(cache).acquire, (byte_count,))
    if not address:
        return 0
    while _as_plan_queue(queue).entry_count >= max_entry_count:
        _drop_oldest_entry(member)
    entry = _as_entry(address)
    entry.member = member
    entry.key_count = key_count
    entry.has_plan = 0
    entry.is_queued = 1
    entry.is_unprepared = 1
    append_item(queue, address)
    _as_plan_queue(queue).entry_count += 1
    append_item(cache + _UNPREPARED_OFFSET, address + UNPREPARED_LINK_OFFSET)
    return address + ENTRY_BYTES


@jit_unspecialized
def _free_dropped_entries(cache: Address) -> None:
    """Frees the oldest unprepared entries that no queue has any longer."""
    unprepared = cache + _UNPREPARED_OFFSET
    while get_next(unprepared) and not _as_entry(get_next(unprepared) - UNPREPARED_LINK_OFFSET).is_queued:
        entry = remove_next(unprepared, unprepared) - UNPREPARED_LINK_OFFSET
        call_address(_as_plan_cache(cache).release, (entry, 0, 0))


@jit_unspecialized
def take_plan(member: Address, keys: Address, key_count: int, plan: Address) -> bool:
    """Removes the entry of `keys` and all earlier ones. Copies its plan if that is ready, and returns whether it is."""
    queue = as_member(member).plan_queue
    address = get_next(queue) if queue else 0
    position = 0
    while address:
        entry = _as_entry(address)
        position += 1
        is_same_table = as_member(entry.member).storage_context == as_member(member).storage_context
        is_candidate = is_same_table and entry.key_count == key_count
        if is_candidate and not compare_memory(address + ENTRY_BYTES, keys, 8 * key_count) & 0xFFFFFFFF:
            has_plan = entry.has_plan != 0
            if has_plan:
                copy_memory(plan, address + ENTRY_BYTES + 8 * key_count, 8 * compute_plan_size(key_count, 1, -1))
                _as_plan_queue(queue).hit_count += 1
            for _ in range(position):
                _drop_oldest_entry(member)
            _free_dropped_entries(as_member(member).plan_cache)
            return has_plan
        address = entry.next
    return False


def prepare_next_plan(cache: Address) -> int:
    """Builds the plan of the oldest entry that has none, and returns whether there was one."""
    _free_dropped_entries(cache)
    unprepared = cache + _UNPREPARED_OFFSET
    if not get_next(unprepared):
        return 0
    address = remove_next(unprepared, unprepared) - UNPREPARED_LINK_OFFSET
    entry = _as_entry(address)
    entry.is_unprepared = 0
    keys = address + ENTRY_BYTES
    plan = keys + 8 * entry.key_count
    # After a failure, as for a closed table, the step prepares the keys itself and reports the error.
    if as_member(entry.member).prefetch_function:
        entry.has_plan = call_address(as_member(entry.member).prefetch_function, (keys, entry.key_count, plan))
    else:
        entry.has_plan = prepare_receive_plan(entry.member, keys, entry.key_count, plan)[0] == OK
    return 1
