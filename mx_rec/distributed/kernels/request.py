"""A request, which is one run of a collective, and the calling convention of the kernels that implement collectives.

Such a kernel is `state = advance(request)`. It is called with `round_index` 0, and again after each all-to-all round.
It reads the parts that the round has received, and either sets those of the next round and returns `SENDING`, or
returns `FINISHED` or `FAILED`. The inputs and outputs of the collective are those of the request's call frame.
"""

from mx_rec.distributed.kernels.interop import make_view_type
from mx_rec.distributed.kernels.linked_list import LIST_WORDS, append_item, get_next, remove_next
from mx_rec.native.call_frame import as_call_frame, get_output_at
from mx_rec.native.intrinsics import (
    CACHE_LINE_BYTES,
    Address,
    Pointer,
    Struct,
    as_int64_pointer,
    call_address,
    copy_memory,
    define_struct,
    fill_memory,
    get_field_offset,
    jit_inline,
    jit_unspecialized,
    make_struct_cast,
)

# The states of a request.
BLOCKED = 0  # an earlier request of its channel is running
READY = 1  # it is to be advanced
SENDING = 2  # the parts of its next round are set
WAITING = 3  # a round is in progress
FINISHED = 4  # it is to be removed
REMOVED = 5  # only its open sends refer to it
# In these states it waits for Python.
SUSPENDED = 6  # it is to be advanced, and has no kernel
REPORTING = 7  # it has finished with warnings
FAILED = 8  # its reports have the error; without one, an allocation has failed
REJECTED = 9  # it has not started, because the job has failed or its step is cancelled

# The kinds of messages. A request has one of the first two.
PART = 0
PREFETCH = 1
CONTROL = 2
LAST_CONTROL = 3  # after which its sender sends nothing

NO_STEP = -(2**63) + 1
NAME_WORDS = 26

CHANNEL = define_struct(
    "id",  # a hash of the name
    "last_step",  # the last step in which it ran
    "run_count",
    ("name", NAME_WORDS),  # in UTF-8, truncated or padded with zeros
)
_BINDING_FIELDS = (
    "channel",
    "kind",
    "advance",  # the kernel, or 0 if Python advances the request
    "context",  # the struct that the kernel operates on
    "finish",  # a function (frame) that completes the op, or 0
    "engine",
    "acquire",  # this and `release` are the `BufferFunctions`
    "release",
    "rank",
    "rank_count",
    "max_pending_count",  # for prefetching: the number of batches that a rank keeps for the channel
)
BINDING = define_struct(*_BINDING_FIELDS)  # what all runs of a collective have in common
REQUEST = define_struct(
    "next",
    *_BINDING_FIELDS,
    "binding",
    "channel_id",
    "frame",
    "step",
    "sequence",  # the sync generation of the current round, or the batch id
    "command_count",  # the number of commands that were queued before it
    "serial",  # is different in every round of every request
    "state",
    "round_index",
    "missing_count",  # of the current round's parts
    "open_send_count",
    "kernel_state",  # a word that the kernel keeps between rounds
    "offsets",  # the address of `rank_count + 1` words for the kernel's use
    "scratch",
    "scratch_bytes",
    ("buffers", LIST_WORDS),
    ("reports", LIST_WORDS),
)
# One for each rank follows the request.
RANK_PART = define_struct(
    "send_address",
    "send_bytes",
    "framing_bytes",  # those of `send_bytes` that only describe the others
    "receive_address",
    "receive_bytes",
    "message",  # the buffer that has the received bytes, or 0
)
REPORT = define_struct("next", "member_index", "status", "actual", "expected")

as_channel = make_struct_cast(CHANNEL)
as_binding = make_struct_cast(BINDING)
as_request = make_struct_cast(REQUEST)
_as_part = make_struct_cast(RANK_PART)
_as_report = make_struct_cast(REPORT)

ChannelView = make_view_type(CHANNEL)
BindingView = make_view_type(BINDING)
RequestView = make_view_type(REQUEST)
PartView = make_view_type(RANK_PART)
ReportView = make_view_type(REPORT)

REQUEST_BYTES = REQUEST.itemsize
PART_BYTES = RANK_PART.itemsize
_BINDING_BYTES = BINDING.itemsize
_REPORT_BYTES = REPORT.itemsize
_BUFFERS_OFFSET = get_field_offset(REQUEST, "buffers")
_REPORTS_OFFSET = get_field_offset(REQUEST, "reports")


@jit_inline
def get_part(request: Address, rank: int) -> Struct:
    return _as_part(request + REQUEST_BYTES + PART_BYTES * rank)


@jit_inline
def has_reports(request: Address) -> bool:
    return get_next(request + _REPORTS_OFFSET) != 0


@jit_unspecialized
def create_request(binding_address: Address, frame: Address, step: int) -> Address:
    """Returns a new request, or 0 if the allocation fails."""
    binding = as_binding(binding_address)
    offsets_start = REQUEST_BYTES + PART_BYTES * binding.rank_count
    byte_count = offsets_start + 8 * (binding.rank_count + 1)
    address = call_address(binding.acquire, (byte_count,))
    if address:
        fill_memory(address, 0, byte_count)
        copy_memory(address + 8, binding_address, _BINDING_BYTES)
        request = as_request(address)
        request.binding = binding_address
        request.channel_id = as_channel(binding.channel).id
        request.frame = frame
        request.step = step
        request.offsets = address + offsets_start
    return address


@jit_unspecialized
def release_received_parts(request: Address) -> None:
    for rank in range(as_request(request).rank_count):
        part = get_part(request, rank)
        if part.message:
            call_address(as_request(request).release, (part.message, 0, 0))
            part.message = 0


@jit_unspecialized
def free_request(request: Address) -> None:
    release = as_request(request).release
    release_received_parts(request)
    buffers = request + _BUFFERS_OFFSET
    while get_next(buffers):
        call_address(release, (remove_next(buffers, buffers), 0, 0))
    if as_request(request).scratch:
        call_address(release, (as_request(request).scratch, 0, 0))
    call_address(release, (request, 0, 0))


@jit_unspecialized
def allocate_buffer(request: Address, byte_count: int) -> Address:
    """Returns a buffer that is freed with the request, or 0 if the allocation fails."""
    block = call_address(as_request(request).acquire, (CACHE_LINE_BYTES + byte_count,))
    if not block:
        return 0
    append_item(request + _BUFFERS_OFFSET, block)
    return block + CACHE_LINE_BYTES


@jit_unspecialized
def reserve_scratch(request_address: Address, byte_count: int) -> Address:
    """Returns a buffer that is valid until the next call, or 0 if the allocation fails."""
    request = as_request(request_address)
    if byte_count >= request.scratch_bytes:
        if request.scratch:
            call_address(request.release, (request.scratch, 0, 0))
        capacity = byte_count + byte_count // 4 + CACHE_LINE_BYTES
        request.scratch = call_address(request.acquire, (capacity,))
        request.scratch_bytes = capacity if request.scratch else 0
    return request.scratch


@jit_unspecialized
def allocate_frame_output(request: Address, index: int, row_count: int, width: int) -> Address:
    """Allocates a matrix for an output, or a vector if `width` is 0. Returns its address, or 0 on failure."""
    frame = as_request(request).frame
    output = get_output_at(frame, index)
    output.rank = 2 if width else 1
    output.dims[0] = row_count
    output.dims[1] = width
    output.size = row_count * max(width, 1)
    call_address(as_call_frame(frame).allocate, (frame, index))
    return output.data


@jit_unspecialized
def add_report(request: Address, member_index: int, status: int, actual: int, expected: int) -> int:
    """Records an error or a warning for Python to format, and returns `FAILED`."""
    address = allocate_buffer(request, _REPORT_BYTES)
    if address:
        report = _as_report(address)
        report.member_index = member_index
        report.status = status
        report.actual = actual
        report.expected = expected
        append_item(request + _REPORTS_OFFSET, address)
    return FAILED


@jit_inline
def get_offsets(request: Address) -> Pointer:
    return as_int64_pointer(as_request(request).offsets)


def create_python_request(binding: Address, frame: Address, step: int) -> Address:
    """Lets Python call `create_request`."""
    return create_request(binding, frame, step)


def free_python_request(request: Address) -> int:
    """Lets Python call `free_request`."""
    free_request(request)
    return 0
