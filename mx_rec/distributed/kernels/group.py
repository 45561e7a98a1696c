"""A group of tables as its kernels see it, and the format of their messages.

A message begins with one int64 for each member: the offset at which that member's segment ends. Each segment begins
at the next multiple of 8 bytes. A member whose first input, its send plan, is empty takes no part in the run.
"""

from typing import Tuple

from mx_rec.distributed.kernels.interop import make_view_type
from mx_rec.distributed.kernels.request import add_report, allocate_buffer, as_request, get_part
from mx_rec.native.call_frame import CALL_FRAME, TENSOR, as_call_frame, get_input
from mx_rec.native.intrinsics import (
    Address,
    Struct,
    as_int64_pointer,
    call_address,
    copy_memory,
    define_struct,
    jit_inline,
    jit_unspecialized,
    make_stack_allocator,
    make_struct_cast,
)
from mx_rec.storage.batch_plan import get_owner_offsets, get_unique_count, is_valid_plan
from mx_rec.storage.errors import GRADIENT_SKIPPED, INVALID_PLAN, OK, OVER_BUDGET

# Statuses besides those of the storage.
UNEXPECTED_SEGMENT = -1  # a peer has sent data for a member that takes no part on this rank
INVALID_MESSAGE = -2

# The inputs of a member. It may have fewer, and then the others count as empty.
PLAN_INPUT = 0
RECEIVED_KEYS_INPUT = 3  # is not empty if an earlier phase has sent the keys

GROUP = define_struct(
    "member_count",
    "members",  # the address of an array of MEMBER
    "step_record",  # in which training lookups record their step, or 0
    "is_counting",  # whether access counts accompany the keys
    "is_local",  # whether all members are replicated, so that no rows are sent
    "accesses_storage",  # whether the kernel gathers the rows or applies the gradients, as opposed to its caller
)
MEMBER = define_struct(
    "first_input",
    "input_count",
    "first_output",
    "dim",  # of the whole table
    "stored_dim",
    "routes",  # the address of a ROUTE for each rank
    "is_row_sharded",
    "is_replicated",
    "is_train",
    "has_default_row",
    "missing_row_marker",  # the address of `stored_dim` float32s
    "downcast_function",  # this and `upcast_function` convert to and from the wire format; 0 for float32
    "upcast_function",
    "storage_context",
    "prepare_kernel",
    "access_kernel",  # records accesses, gathers rows or applies gradients, depending on the phase
    "access_options",  # the address of the two int64s that configure that kernel
    "prefetch_function",  # (keys, key count, plan) -> 1, if Python prepares future batches
    "update_counter",  # the address of the storage's count of updates
    "plan_cache",
    "plan_queue",  # this lookup's part of the plan cache, or 0
)
ROUTE = define_struct(
    "receives_keys",  # whether the rank gets all keys, unless the table is sharded by row
    "first_column",  # this and `column_count` describe the columns that travel to or from the rank
    "column_count",
)
as_group = make_struct_cast(GROUP)
as_member = make_struct_cast(MEMBER)
_as_route = make_struct_cast(ROUTE)

GroupView = make_view_type(GROUP)
MemberView = make_view_type(MEMBER)

_MEMBER_BYTES = MEMBER.itemsize
_ROUTE_BYTES = ROUTE.itemsize
_FRAME_BYTES = CALL_FRAME.itemsize
_TENSOR_BYTES = TENSOR.itemsize
_MAX_INPUT_COUNT = 4
_allocate_stack_frame = make_stack_allocator(_FRAME_BYTES + (_MAX_INPUT_COUNT + 1) * _TENSOR_BYTES)


@jit_inline
def get_group(request: Address) -> Struct:
    return as_group(as_request(request).context)


@jit_inline
def get_member(request: Address, index: int) -> Address:
    return as_group(as_request(request).context).members + _MEMBER_BYTES * index


@jit_inline
def get_route(member: Address, rank: int) -> Struct:
    return _as_route(as_member(member).routes + _ROUTE_BYTES * rank)


@jit_unspecialized
def get_member_input(request: Address, member: Address, index: int) -> Tuple[Address, int]:
    """Returns the address and the element count of one of a member's inputs."""
    if index >= as_member(member).input_count:
        return 0, 0
    tensor = get_input(as_request(request).frame, as_member(member).first_input + index)
    return tensor.data, tensor.size


@jit_unspecialized
def get_send_plan(request: Address, member: Address) -> Address:
    """Returns the member's send plan, or 0 if it takes no part."""
    plan, word_count = get_member_input(request, member, PLAN_INPUT)
    return plan if word_count else 0


@jit_unspecialized
def has_received_keys(request: Address, member: Address) -> bool:
    return bool(get_member_input(request, member, RECEIVED_KEYS_INPUT)[1] != 0)


@jit_unspecialized
def check_send_plans(request: Address) -> bool:
    for index in range(get_group(request).member_count):
        member = get_member(request, index)
        plan, word_count = get_member_input(request, member, PLAN_INPUT)
        owner_count = as_request(request).rank_count if as_member(member).is_row_sharded else 1
        if word_count and not is_valid_plan(plan, word_count, owner_count):
            add_report(request, index, INVALID_PLAN, 0, 0)
            return False
    return True


@jit_unspecialized
def get_key_range(member: Address, plan: Address, rank: int) -> Tuple[int, int]:
    """Returns the index of the first key of the send plan that goes to `rank`, and the number of those keys."""
    if as_member(member).is_row_sharded:
        return get_owner_offsets(plan)[rank], get_owner_offsets(plan)[rank + 1] - get_owner_offsets(plan)[rank]
    return 0, get_unique_count(plan) * get_route(member, rank).receives_keys


@jit_inline
def get_value_bytes(member: Address) -> int:
    """Returns the size of a value in a message."""
    return 2 if as_member(member).downcast_function else 4


@jit_unspecialized
def copy_values(target: Address, source: Address, value_count: int, convert_function: Address) -> None:
    """Copies float32s, or converts them to or from a wire format."""
    if convert_function:
        call_address(convert_function, (target, source, value_count))
    else:
        copy_memory(target, source, 4 * value_count)


@jit_unspecialized
def allocate_message(request: Address, rank: int, segment_sizes: Address) -> bool:
    """Makes the part for `rank` a message with segments of `segment_sizes` bytes. Returns whether it succeeded."""
    member_count = get_group(request).member_count
    ends = as_int64_pointer(segment_sizes)
    byte_count = 8 * member_count
    content_bytes = 0
    for index in range(member_count):
        content_bytes += ends[index]
        ends[index] += byte_count
        byte_count = (ends[index] + 7) & -8
    part = get_part(request, rank)
    part.send_address = allocate_buffer(request, byte_count)
    part.send_bytes = byte_count
    part.framing_bytes = byte_count - content_bytes
    if part.send_address:
        copy_memory(part.send_address, segment_sizes, 8 * member_count)
    return bool(part.send_address != 0)


@jit_unspecialized
def _get_segment(message: Address, member_count: int, index: int) -> Tuple[Address, int]:
    ends = as_int64_pointer(message)
    start = (ends[index - 1] + 7) & -8 if index else 8 * member_count
    return message + start, ends[index] - start


@jit_inline
def get_outgoing_segment(request: Address, rank: int, index: int) -> Address:
    return _get_segment(get_part(request, rank).send_address, get_group(request).member_count, index)[0]


@jit_inline
def get_incoming_segment(request: Address, rank: int, index: int) -> Tuple[Address, int]:
    """Returns the address and the size in bytes of what `rank` has sent for a member."""
    return _get_segment(get_part(request, rank).receive_address, get_group(request).member_count, index)


@jit_unspecialized
def check_messages(request: Address) -> bool:
    """Returns whether each received segment lies within its message, and belongs to a member that takes part."""
    member_count = get_group(request).member_count
    for rank in range(as_request(request).rank_count):
        message_bytes = get_part(request, rank).receive_bytes
        if message_bytes < 8 * member_count:
            add_report(request, 0, INVALID_MESSAGE, rank, 0)
            return False
        for index in range(member_count):
            segment, byte_count = get_incoming_segment(request, rank, index)
            if byte_count < 0 or segment + byte_count > get_part(request, rank).receive_address + message_bytes:
                add_report(request, index, INVALID_MESSAGE, rank, 0)
                return False
            if byte_count and as_request(request).frame and not get_send_plan(request, get_member(request, index)):
                add_report(request, index, UNEXPECTED_SEGMENT, rank, 0)
                return False
    return True


@jit_unspecialized
def call_storage_kernel(
    kernel: Address, context: Address, step: int, tensors: Tuple[int, ...], input_count: int
) -> Tuple[int, int, int]:
    """Calls a kernel of a storage, and returns its status, `actual` and `expected`.

    `tensors` has the address and the element count of four inputs, and then those of the output.
    """
    frame_address = _allocate_stack_frame()
    frame = as_call_frame(frame_address)
    frame.context = context
    frame.step = step
    frame.allocate = 0
    frame.input_count = input_count
    frame.inputs = frame_address + _FRAME_BYTES
    frame.outputs = frame.inputs + _MAX_INPUT_COUNT * _TENSOR_BYTES
    frame.actual = 0
    frame.expected = 0
    for index in range(_MAX_INPUT_COUNT + 1):
        tensor = get_input(frame_address, index)
        tensor.data = tensors[2 * index]
        tensor.size = tensors[2 * index + 1]
        tensor.rank = 1
        tensor.dims[0] = tensor.size
    status = call_address(kernel, (frame_address,))
    return status, frame.actual, frame.expected


@jit_unspecialized
def check_status(request: Address, index: int, result: Tuple[int, int, int]) -> bool:
    """Reports the result of `call_storage_kernel` unless it is `OK`, and returns whether the call has succeeded."""
    status, actual, expected = result
    if status != OK:
        add_report(request, index, status, actual, expected)
    return status in (OK, OVER_BUDGET, GRADIENT_SKIPPED)
