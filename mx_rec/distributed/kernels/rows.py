"""Returns a row for each unique key of a group's lookups from the key's owner.

The rows that a rank owns itself are copied straight to its output, unless they must be rounded to the wire format.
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
from mx_rec.distributed.kernels.keys import output_receive_plan, send_keys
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
from mx_rec.native.call_frame import get_output_at
from mx_rec.native.intrinsics import Address, as_int32_pointer, as_int64_pointer, copy_memory, jit_unspecialized
from mx_rec.storage.batch_plan import compute_plan_size, get_id_count, get_unique_count, is_valid_plan
from mx_rec.storage.errors import INVALID_PLAN, SIZE_MISMATCH

# A NaN that no arithmetic produces, and that both 16-bit formats preserve. The requesting rank replaces it with its
# default row.
MISSING_ROW_BITS = 0x7FDB0000

_DEFAULT_ROW_INPUT = 1
_SOURCE_INPUT = 2
_RECEIVE_PLAN_OUTPUT = 1


@jit_unspecialized
def _is_sent(request: Address, member: Address, rank: int) -> bool:
    """Returns whether the rows between this rank and `rank` pass through a message."""
    if as_member(member).is_replicated:
        return False
    return bool(rank != as_request(request).rank or as_member(member).downcast_function != 0)


@jit_unspecialized
def _check_offsets(request: Address, index: int) -> bool:
    """Returns whether a member's offsets input describes its receive plan or its requested rows."""
    member = get_member(request, index)
    source, source_size = get_member_input(request, member, _SOURCE_INPUT)
    offsets_address, offset_count = get_member_input(request, member, RECEIVED_KEYS_INPUT)
    offsets = as_int64_pointer(offsets_address)
    is_valid = offset_count == as_request(request).rank_count + 1 and offsets[0] == 0
    for rank in range(offset_count - 1):
        is_valid &= offsets[rank] <= offsets[rank + 1]
    key_count = offsets[offset_count - 1]
    if get_group(request).accesses_storage:
        is_valid &= is_valid_plan(source, source_size, 1) and get_id_count(source) == key_count
    else:
        is_valid &= source_size == key_count * as_member(member).stored_dim
    if not is_valid:
        add_report(request, index, INVALID_PLAN, 0, 0)
    return is_valid


@jit_unspecialized
def _count_requested_rows(request: Address, index: int, rank: int) -> int:
    member = get_member(request, index)
    if not has_received_keys(request, member):
        return get_incoming_segment(request, rank, index)[1] // 8
    offsets = as_int64_pointer(get_member_input(request, member, RECEIVED_KEYS_INPUT)[0])
    return offsets[rank + 1] - offsets[rank]


@jit_unspecialized
def _gather_requested_rows(request: Address, index: int) -> Address:
    """Returns a row per key that the ranks have sent for a member, and sets the request's offsets. 0 is a failure."""
    member_address = get_member(request, index)
    member = as_member(member_address)
    rank_count = as_request(request).rank_count
    source = get_member_input(request, member_address, _SOURCE_INPUT)[0]
    if has_received_keys(request, member_address):
        offsets = get_member_input(request, member_address, RECEIVED_KEYS_INPUT)[0]
        copy_memory(as_request(request).offsets, offsets, 8 * (rank_count + 1))
        if not get_group(request).accesses_storage:
            return source if source else reserve_scratch(request, 0)  # an empty tensor may have no address
    else:
        source = output_receive_plan(request, index, 8, _RECEIVE_PLAN_OUTPUT)
    key_count = get_offsets(request)[rank_count]
    value_count = key_count * member.stored_dim
    rows = reserve_scratch(request, 4 * value_count)
    if not source or not rows:
        return 0
    plan_size = compute_plan_size(key_count, 1, -1)
    marker = member.missing_row_marker
    tensors = (source, plan_size, member.access_options, 2, marker, member.stored_dim, 0, 0, rows, value_count)
    result = call_storage_kernel(member.access_kernel, member.storage_context, 0, tensors, 3)
    return rows if check_status(request, index, result) else 0


@jit_unspecialized
def _write_rows(request: Address, index: int, rank: int, source: Address, byte_count: int) -> bool:
    """Copies the columns that `rank` has returned to a member's output, and returns whether their size is right."""
    member_address = get_member(request, index)
    member = as_member(member_address)
    start, key_count = get_key_range(member_address, get_send_plan(request, member_address), rank)
    width = get_route(member_address, rank).column_count
    is_sent = _is_sent(request, member_address, rank)
    source_stride = width * (get_value_bytes(member_address) if is_sent else 4)
    if byte_count != key_count * source_stride:
        add_report(request, index, INVALID_MESSAGE, rank, 0)
        return False
    upcast_function = member.upcast_function if is_sent else 0
    rows = get_output_at(as_request(request).frame, member.first_output).data
    target = rows + 4 * (start * member.dim + get_route(member_address, rank).first_column)
    if width == member.dim:
        copy_values(target, source, key_count * width, upcast_function)
    else:
        for position in range(key_count):
            copy_values(target + 4 * member.dim * position, source + source_stride * position, width, upcast_function)
    return True


@jit_unspecialized
def _send_member_rows(request: Address, index: int) -> bool:
    member_address = get_member(request, index)
    member = as_member(member_address)
    unique_count = get_unique_count(get_send_plan(request, member_address))
    if not allocate_frame_output(request, member.first_output, unique_count, member.dim):
        return False
    rows = _gather_requested_rows(request, index)
    if not rows:
        return False
    offsets = get_offsets(request)
    for rank in range(as_request(request).rank_count):
        source = rows + 4 * member.stored_dim * offsets[rank]
        value_count = member.stored_dim * (offsets[rank + 1] - offsets[rank])
        if _is_sent(request, member_address, rank):
            copy_values(get_outgoing_segment(request, rank, index), source, value_count, member.downcast_function)
        elif rank == as_request(request).rank and not _write_rows(request, index, rank, source, 4 * value_count):
            return False
    return True


@jit_unspecialized
def _send_rows(request: Address) -> bool:
    member_count = get_group(request).member_count
    sizes = reserve_scratch(request, 8 * member_count)
    if not sizes:
        return False
    for rank in range(as_request(request).rank_count):
        for index in range(member_count):
            member = get_member(request, index)
            is_sent = get_send_plan(request, member) != 0 and _is_sent(request, member, rank)
            row_count = _count_requested_rows(request, index, rank) if is_sent else 0
            as_int64_pointer(sizes)[index] = row_count * as_member(member).stored_dim * get_value_bytes(member)
        if not allocate_message(request, rank, sizes):
            return False
    has_succeeded = True
    for index in range(member_count):
        if has_succeeded and get_send_plan(request, get_member(request, index)):
            has_succeeded = _send_member_rows(request, index)
    return has_succeeded


@jit_unspecialized
def _receive_member_rows(request: Address, index: int) -> bool:
    """Completes a member's output with the rows that have arrived, and with its default row."""
    member_address = get_member(request, index)
    member = as_member(member_address)
    for rank in range(as_request(request).rank_count):
        if _is_sent(request, member_address, rank):
            segment, byte_count = get_incoming_segment(request, rank, index)
            if not _write_rows(request, index, rank, segment, byte_count):
                return False
    output = get_output_at(as_request(request).frame, member.first_output)
    default_row, default_size = get_member_input(request, member_address, _DEFAULT_ROW_INPUT)
    if not member.has_default_row or not output.size:
        return True
    if default_size != member.dim:
        add_report(request, index, SIZE_MISMATCH, default_size, member.dim)
        return False
    for key_index in range(output.dims[0]):
        row = output.data + 4 * member.dim * key_index
        if as_int32_pointer(row)[0] == MISSING_ROW_BITS:
            copy_memory(row, default_row, 4 * member.dim)
    return True


def exchange_rows(request_address: Address) -> int:
    """Fetches the rows of each member's keys, after sending the keys if an earlier phase has not.

    Inputs of a member: its send plan; its default row, if it has one; optionally the two outputs of `exchange_keys`.
    Unless the group `accesses_storage`, those are required, with a row per id of the receive plan instead of the plan.
    Outputs: a row per key of the send plan; the receive plan, if the keys were sent.
    """
    request = as_request(request_address)
    group = get_group(request_address)
    if request.round_index == 0:
        if not check_send_plans(request_address):
            return FAILED
        for index in range(group.member_count):
            member = get_member(request_address, index)
            if not get_send_plan(request_address, member):
                continue
            if not has_received_keys(request_address, member):
                request.kernel_state = 1  # the number of rounds before that of the rows
            elif not _check_offsets(request_address, index):
                return FAILED
        if request.kernel_state:
            return send_keys(request_address)
    elif not check_messages(request_address):
        return FAILED
    if request.round_index == request.kernel_state:
        if not _send_rows(request_address):
            return FAILED
        if not group.is_local:
            return SENDING
    for index in range(group.member_count):
        member = get_member(request_address, index)
        if get_send_plan(request_address, member) and not _receive_member_rows(request_address, index):
            return FAILED
    return FINISHED
