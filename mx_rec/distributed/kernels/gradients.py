"""Sends a gradient for each unique key of a group's lookups to the key's owner, in one round.

A segment has the gradients, preceded by the keys if the lookup has not sent them. The gradients that a rank keeps
itself pass through no message, unless they must be rounded to the wire format or accompany keys.
"""

from mx_rec.distributed.kernels.group import (
    INVALID_MESSAGE,
    RECEIVED_KEYS_INPUT,
    allocate_message,
    as_member,
    call_storage_kernel,
    check_messages,
    check_send_plans,
    check_status,
    copy_values,
    get_group,
    get_incoming_segment,
    get_key_range,
    get_member,
    get_member_input,
    get_outgoing_segment,
    get_route,
    get_send_plan,
    get_value_bytes,
    has_received_keys,
)
from mx_rec.distributed.kernels.keys import output_receive_plan
from mx_rec.distributed.kernels.request import (
    FAILED,
    FINISHED,
    SENDING,
    add_report,
    allocate_frame_output,
    as_request,
    get_offsets,
    reserve_scratch,
)
from mx_rec.native.intrinsics import Address, as_int64_pointer, copy_memory, jit_unspecialized
from mx_rec.storage.batch_plan import compute_plan_size, get_keys_address, get_unique_count
from mx_rec.storage.errors import SIZE_MISMATCH

_GRADIENTS_INPUT = 1
_HYPERPARAMETERS_INPUT = 2
_RECEIVE_PLAN_OUTPUT = 1


@jit_unspecialized
def _is_sent(request: Address, member: Address, rank: int) -> bool:
    """Returns whether the gradients between this rank and `rank` pass through a message."""
    is_kept = rank == as_request(request).rank and has_received_keys(request, member)
    return bool(not is_kept or as_member(member).downcast_function != 0)


@jit_unspecialized
def _get_bytes_per_key(request: Address, member: Address, destination: int) -> int:
    key_bytes = 0 if has_received_keys(request, member) else 8
    return key_bytes + get_route(member, destination).column_count * get_value_bytes(member)


@jit_unspecialized
def _copy_gradients(request: Address, member: Address, rank: int, target: Address) -> None:
    """Writes the columns of the gradients that go to `rank`, in the wire format."""
    dim = as_member(member).dim
    downcast_function = as_member(member).downcast_function
    start, key_count = get_key_range(member, get_send_plan(request, member), rank)
    width = get_route(member, rank).column_count
    gradients = get_member_input(request, member, _GRADIENTS_INPUT)[0]
    source = gradients + 4 * (start * dim + get_route(member, rank).first_column)
    if width == dim:
        copy_values(target, source, key_count * dim, downcast_function)
        return
    target_stride = width * get_value_bytes(member)
    for position in range(key_count):
        copy_values(target + target_stride * position, source + 4 * dim * position, width, downcast_function)


@jit_unspecialized
def _send_gradients(request: Address) -> int:
    member_count = get_group(request).member_count
    for index in range(member_count):
        member = get_member(request, index)
        plan = get_send_plan(request, member)
        value_count = get_member_input(request, member, _GRADIENTS_INPUT)[1]
        if plan and value_count != get_unique_count(plan) * as_member(member).dim:
            return add_report(
                request, index, SIZE_MISMATCH, value_count, get_unique_count(plan) * as_member(member).dim
            )
    sizes = reserve_scratch(request, 8 * member_count)
    if not sizes:
        return FAILED
    for rank in range(as_request(request).rank_count):
        for index in range(member_count):
            member = get_member(request, index)
            plan = get_send_plan(request, member)
            key_count = get_key_range(member, plan, rank)[1] if plan and _is_sent(request, member, rank) else 0
            as_int64_pointer(sizes)[index] = key_count * _get_bytes_per_key(request, member, rank)
        if not allocate_message(request, rank, sizes):
            return FAILED
        for index in range(member_count):
            member = get_member(request, index)
            plan = get_send_plan(request, member)
            if not plan or not _is_sent(request, member, rank):
                continue
            segment = get_outgoing_segment(request, rank, index)
            start, key_count = get_key_range(member, plan, rank)
            key_bytes = 0 if has_received_keys(request, member) else 8 * key_count
            copy_memory(segment, get_keys_address(plan) + 8 * start, key_bytes)
            _copy_gradients(request, member, rank, segment + key_bytes)
    return SENDING


@jit_unspecialized
def _receive_member_gradients(request: Address, index: int) -> bool:
    """Concatenates a member's gradients in rank order, and applies or outputs them. Returns whether it succeeded."""
    member_address = get_member(request, index)
    member = as_member(member_address)
    local_rank = as_request(request).rank
    rank_count = as_request(request).rank_count
    width = get_route(member_address, local_rank).column_count
    bytes_per_key = max(_get_bytes_per_key(request, member_address, local_rank), 1)
    plan, plan_size = get_member_input(request, member_address, RECEIVED_KEYS_INPUT)
    key_bytes = 0 if plan_size else 8
    offsets = get_offsets(request)
    for rank in range(rank_count):
        byte_count = get_incoming_segment(request, rank, index)[1]
        if byte_count % bytes_per_key or (byte_count and not width):
            add_report(request, index, INVALID_MESSAGE, rank, 0)
            return False
        key_count = byte_count // bytes_per_key
        if not _is_sent(request, member_address, rank):
            key_count = get_key_range(member_address, get_send_plan(request, member_address), rank)[1]
        offsets[rank + 1] = offsets[rank] + key_count
    if not plan_size:
        plan = output_receive_plan(request, index, bytes_per_key, _RECEIVE_PLAN_OUTPUT)
        plan_size = compute_plan_size(offsets[rank_count], 1, -1)
    value_count = offsets[rank_count] * width
    if get_group(request).accesses_storage:
        gradients = reserve_scratch(request, 4 * value_count)
    else:
        gradients = allocate_frame_output(request, member.first_output, value_count, 0)
    if not plan or not gradients:
        return False
    for rank in range(rank_count):
        target = gradients + 4 * width * offsets[rank]
        key_count = offsets[rank + 1] - offsets[rank]
        if _is_sent(request, member_address, rank):
            source = get_incoming_segment(request, rank, index)[0] + key_bytes * key_count
            copy_values(target, source, width * key_count, member.upcast_function)
        else:
            _copy_gradients(request, member_address, rank, target)
    if not get_group(request).accesses_storage:
        return True
    hyperparameters, parameter_count = get_member_input(request, member_address, _HYPERPARAMETERS_INPUT)
    options = member.access_options
    tensors = (plan, plan_size, gradients, value_count, hyperparameters, parameter_count, options, 2, 0, 0)
    result = call_storage_kernel(member.access_kernel, member.storage_context, 0, tensors, 4)
    return check_status(request, index, result)


def exchange_gradients(request: Address) -> int:
    """Sends the gradients to the owners. If the group `accesses_storage`, they sum them over the ranks and apply them.

    Inputs of a member: its send plan; a gradient per key; [gradient scale, *hyperparameters]; optionally the receive
    plan of its lookup. Outputs: a gradient per id of the receive plan, unless they were applied; the receive plan, if
    the keys were sent.
    """
    if as_request(request).round_index == 0:
        return _send_gradients(request) if check_send_plans(request) else FAILED
    if not check_messages(request):
        return FAILED
    for index in range(get_group(request).member_count):
        if get_send_plan(request, get_member(request, index)) and not _receive_member_gradients(request, index):
            return FAILED
    return FINISHED
