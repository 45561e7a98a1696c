"""Sends the unique keys of a group's lookups to their owners, who build a receive plan for each lookup.

A segment has the keys. With access counts, each key's shows follow, then its clicks, and then the latest timestamp.
"""

from mx_rec.distributed.kernels.group import (
    allocate_message,
    as_member,
    call_storage_kernel,
    check_messages,
    check_send_plans,
    check_status,
    get_group,
    get_incoming_segment,
    get_key_range,
    get_member,
    get_member_input,
    get_outgoing_segment,
    get_send_plan,
    has_received_keys,
)
from mx_rec.distributed.kernels.plan_cache import add_entry, prepare_receive_plan, take_plan
from mx_rec.distributed.kernels.position import record_step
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
from mx_rec.native.call_frame import as_call_frame
from mx_rec.native.intrinsics import Address, as_int64_pointer, copy_memory, fill_memory, jit_unspecialized
from mx_rec.storage.batch_plan import (
    compute_plan_size,
    get_id_count,
    get_inverse_indices,
    get_key_offsets,
    get_keys_address,
    get_unique_count,
)
from mx_rec.storage.errors import SIZE_MISMATCH

_CLICKS_INPUT = 1
_TIMESTAMPS_INPUT = 2
_COUNTED_KEY_BYTES = 24


@jit_unspecialized
def send_keys(request: Address) -> int:
    """Sets the parts to the keys of the members that have not sent them yet, with capacity for any access counts."""
    group = get_group(request)
    sizes = reserve_scratch(request, 8 * group.member_count)
    if not sizes:
        return FAILED
    for rank in range(as_request(request).rank_count):
        for index in range(group.member_count):
            member = get_member(request, index)
            plan = get_send_plan(request, member)
            byte_count = 0
            if plan and not has_received_keys(request, member):
                key_count = get_key_range(member, plan, rank)[1]
                byte_count = _COUNTED_KEY_BYTES * key_count + 8 if group.is_counting else 8 * key_count
            as_int64_pointer(sizes)[index] = byte_count
        if not allocate_message(request, rank, sizes):
            return FAILED
    step = 0
    for index in range(group.member_count):
        member = get_member(request, index)
        plan = get_send_plan(request, member)
        if not plan or has_received_keys(request, member):
            continue
        if as_member(member).is_train:
            step = as_int64_pointer(as_member(member).update_counter)[0] + 1
        for rank in range(as_request(request).rank_count):
            start, key_count = get_key_range(member, plan, rank)
            copy_memory(get_outgoing_segment(request, rank, index), get_keys_address(plan) + 8 * start, 8 * key_count)
    if step and group.step_record:
        record_step(group.step_record, step)
    return SENDING


@jit_unspecialized
def compute_received_offsets(request: Address, index: int, bytes_per_key: int) -> int:
    """Sets the request's offsets to where each rank's keys begin among a member's, and returns their total count."""
    offsets = get_offsets(request)
    offsets[0] = 0
    for rank in range(as_request(request).rank_count):
        offsets[rank + 1] = offsets[rank] + get_incoming_segment(request, rank, index)[1] // bytes_per_key
    return offsets[as_request(request).rank_count]


@jit_unspecialized
def _concatenate_field(request: Address, index: int, field: int, target: Address) -> None:
    """Copies, from each rank's segment, the array at position `field` among those with an int64 per key."""
    offsets = get_offsets(request)
    for rank in range(as_request(request).rank_count):
        byte_count = 8 * (offsets[rank + 1] - offsets[rank])
        source = get_incoming_segment(request, rank, index)[0] + field * byte_count
        copy_memory(target + 8 * offsets[rank], source, byte_count)


@jit_unspecialized
def output_receive_plan(request: Address, index: int, bytes_per_key: int, output_index: int) -> Address:
    """Outputs the plan of a member's received keys, and sets the request's offsets. Returns it, or 0 on failure."""
    member = get_member(request, index)
    key_count = compute_received_offsets(request, index, bytes_per_key)
    keys = reserve_scratch(request, 8 * key_count)
    plan_size = compute_plan_size(key_count, 1, -1)
    plan = allocate_frame_output(request, as_member(member).first_output + output_index, plan_size, 0)
    if not keys or not plan:
        return 0
    _concatenate_field(request, index, 0, keys)
    if take_plan(member, keys, key_count, plan):
        return plan
    return plan if check_status(request, index, prepare_receive_plan(member, keys, key_count, plan)) else 0


@jit_unspecialized
def _write_access_counts(request: Address, index: int) -> bool:
    """Completes the segments that `send_keys` has begun for a member, and returns whether it succeeded."""
    member = get_member(request, index)
    plan = get_send_plan(request, member)
    clicks, click_count = get_member_input(request, member, _CLICKS_INPUT)
    timestamps, timestamp_count = get_member_input(request, member, _TIMESTAMPS_INPUT)
    if click_count and click_count != get_id_count(plan):
        add_report(request, index, SIZE_MISMATCH, click_count, get_id_count(plan))
        return False
    click_sums = reserve_scratch(request, 8 * (get_unique_count(plan) + 1))  # the first is for `NO_KEY`
    if not click_sums:
        return False
    fill_memory(click_sums, 0, 8 * (get_unique_count(plan) + 1))
    for position in range(click_count):
        as_int64_pointer(click_sums)[get_inverse_indices(plan)[position] + 1] += as_int64_pointer(clicks)[position]
    latest_timestamp = 0
    for position in range(timestamp_count):
        latest_timestamp = max(latest_timestamp, as_int64_pointer(timestamps)[position])
    key_offsets = get_key_offsets(plan)
    for rank in range(as_request(request).rank_count):
        start, key_count = get_key_range(member, plan, rank)
        segment = as_int64_pointer(get_outgoing_segment(request, rank, index))
        for position in range(key_count):
            segment[key_count + position] = key_offsets[start + position + 1] - key_offsets[start + position]
            segment[2 * key_count + position] = as_int64_pointer(click_sums)[start + position + 1]
        segment[3 * key_count] = latest_timestamp
    return True


@jit_unspecialized
def _record_accesses(request: Address, index: int, plan: Address) -> bool:
    member = as_member(get_member(request, index))
    rank_count = as_request(request).rank_count
    key_count = get_id_count(plan)
    shows = reserve_scratch(request, 8 * (2 * key_count + rank_count))
    if not shows:
        return False
    clicks = shows + 8 * key_count
    timestamps = clicks + 8 * key_count
    _concatenate_field(request, index, 1, shows)
    _concatenate_field(request, index, 2, clicks)
    for rank in range(rank_count):
        segment, byte_count = get_incoming_segment(request, rank, index)
        as_int64_pointer(timestamps)[rank] = as_int64_pointer(segment)[byte_count // 8 - 1] if byte_count else 0
    plan_size = compute_plan_size(key_count, 1, -1)
    tensors = (plan, plan_size, shows, key_count, clicks, key_count, timestamps, rank_count, 0, 0)
    step = as_call_frame(as_request(request).frame).step
    result = call_storage_kernel(member.access_kernel, member.storage_context, step, tensors, 4)
    return check_status(request, index, result)


def exchange_keys(request: Address) -> int:
    """Sends the keys and, if the group `is_counting`, their shows and clicks, which the owners record.

    Inputs of a member: its send plan; for counting, a click count per id and the timestamps, which may be empty.
    Outputs: the receive plan; the offset of each rank's keys among its ids, followed by their count.
    """
    group = get_group(request)
    rank_count = as_request(request).rank_count
    if as_request(request).round_index == 0:
        if not check_send_plans(request) or send_keys(request) == FAILED:
            return FAILED
        for index in range(group.member_count if group.is_counting else 0):
            if get_send_plan(request, get_member(request, index)) and not _write_access_counts(request, index):
                return FAILED
        return SENDING
    if not check_messages(request):
        return FAILED
    for index in range(group.member_count):
        member = get_member(request, index)
        if not get_send_plan(request, member):
            continue
        plan = output_receive_plan(request, index, _COUNTED_KEY_BYTES if group.is_counting else 8, 0)
        offsets = allocate_frame_output(request, as_member(member).first_output + 1, rank_count + 1, 0)
        if not plan or not offsets or (group.is_counting and not _record_accesses(request, index, plan)):
            return FAILED
        copy_memory(offsets, as_request(request).offsets, 8 * (rank_count + 1))
    return FINISHED


def prefetch_keys(request: Address) -> int:
    """Sends the keys of a future batch, which the owners add to their plan caches.

    Inputs: the batch id, and then each member's send plan. They are read only before the first round.
    """
    if as_request(request).round_index == 0:
        return send_keys(request) if check_send_plans(request) else FAILED
    if not check_messages(request):
        return FAILED
    for index in range(get_group(request).member_count):
        key_count = compute_received_offsets(request, index, 8)
        keys = add_entry(get_member(request, index), key_count, as_request(request).max_pending_count)
        if keys:
            _concatenate_field(request, index, 0, keys)
    return FINISHED
