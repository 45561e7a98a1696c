"""The state of the progress loop, and its messages, which it sends and receives by calling MPI by address.

A message is a header of fixed size and a payload. The payload follows under another tag, in chunks. The receiver
posts the receives for it as soon as it has the header, so MPI's ordering matches them, and no send outlives its use.
Messages are delivered once they are complete, in the order in which each peer sent them.
"""

from mx_rec.distributed.kernels.interop import make_view_type
from mx_rec.distributed.kernels.linked_list import LIST_WORDS, append_item, get_next, remove_next
from mx_rec.distributed.kernels.request import LAST_CONTROL, NAME_WORDS, REMOVED, as_request, free_request
from mx_rec.native.intrinsics import (
    CACHE_LINE_BYTES,
    PTHREAD_OBJECT_WORDS,
    Address,
    Struct,
    allocate_stack_line,
    as_int32_pointer,
    call_address,
    copy_memory,
    define_struct,
    fill_memory,
    get_field_offset,
    jit_inline,
    jit_unspecialized,
    make_struct_cast,
)

_HEADER_FIELDS = (
    "kind",
    "source",
    "sequence",  # as in the sender's request
    "channel_id",
    "byte_count",  # of the payload
    "max_pending_count",
    ("name", NAME_WORDS),  # of the channel, for error messages
)
_HEADER = define_struct(*_HEADER_FIELDS)
# An MPI request for each transfer follows the struct, and then the payload of a received message.
MESSAGE = define_struct("next", "request", "payload", "transfer_count", "complete_count", *_HEADER_FIELDS)
PEER = define_struct(
    "part_count",  # of the parts that it has sent
    "stalled_poll",  # the last `poll_count` at which one of its messages was incomplete
)
ENGINE = define_struct(
    ("mutex", PTHREAD_OBJECT_WORDS),  # comes first, so that the address of the engine is also that of its mutex
    ("work_queued", PTHREAD_OBJECT_WORDS),
    # The mutex guards these three. Only the progress thread changes the other fields.
    ("submissions", LIST_WORDS),
    "command_count",
    "is_stopped",
    # The MPI library.
    "mpi_isend",
    "mpi_irecv",
    "mpi_test",
    "mpi_communicator",
    "mpi_byte",
    "mpi_any_source",
    "max_chunk_bytes",
    "acquire",  # this and `release` are the `BufferFunctions`
    "release",
    "rank",
    "peers",  # the address of a PEER for each rank
    "plan_cache",
    # Python sets these between runs of the loop.
    "executed_command_count",
    "sync_generation",
    "cancelled_steps",  # the address of an int64 array
    "cancelled_step_count",
    "has_failed",
    "is_polling",  # whether the loop may call MPI
    "is_supervised",  # whether the loop returns whenever it has made progress
    "is_python_waiting",  # for the peers, so that the loop polls as if it had a request
    # For each of the kinds PART and PREFETCH, the requests and then the messages that none of them has taken.
    ("requests", LIST_WORDS),
    ("parts", LIST_WORDS),
    ("prefetch_requests", LIST_WORDS),
    ("prefetched_parts", LIST_WORDS),
    ("control_messages", LIST_WORDS),  # Python reads them after each run of the loop
    ("open_sends", LIST_WORDS),
    ("open_receives", LIST_WORDS),
    ("complete_receives", LIST_WORDS),
    "open_peer_count",  # of the peers that may send another header
    "header_state",
    "header_request",
    ("header", _HEADER.itemsize // 8),
    "needs_python",
    "is_command_due",  # whether all requests that were queued before the next command have been added
    "mpi_error",
    "has_failed_allocation",
    "poll_count",
    "round_count",
    "last_progress_time",
    "sent_message_count",
    "sent_byte_count",
)
as_engine = make_struct_cast(ENGINE)
as_message = make_struct_cast(MESSAGE)
_as_header = make_struct_cast(_HEADER)
_as_peer = make_struct_cast(PEER)

EngineView = make_view_type(ENGINE)
MessageView = make_view_type(MESSAGE)
PeerView = make_view_type(PEER)

OPEN_SENDS_OFFSET = get_field_offset(ENGINE, "open_sends")
OPEN_RECEIVES_OFFSET = get_field_offset(ENGINE, "open_receives")
COMPLETE_RECEIVES_OFFSET = get_field_offset(ENGINE, "complete_receives")
MESSAGE_NAME_OFFSET = get_field_offset(MESSAGE, "name")
_ENGINE_HEADER_OFFSET = get_field_offset(ENGINE, "header")
_HEADER_REQUEST_OFFSET = get_field_offset(ENGINE, "header_request")
_MESSAGE_HEADER_OFFSET = get_field_offset(MESSAGE, "kind")
_HEADER_BYTES = _HEADER.itemsize
_MESSAGE_BYTES = MESSAGE.itemsize
_PEER_BYTES = PEER.itemsize

_HEADER_TAG = 0
_PAYLOAD_TAG = 1

# The values of `header_state`.
_NOT_POSTED = 0
_POSTED = 1
_RECEIVED = 2


@jit_inline
def get_peer(engine: Address, rank: int) -> Struct:
    return _as_peer(as_engine(engine).peers + _PEER_BYTES * rank)


@jit_inline
def free_message(engine: Address, message: Address) -> None:
    call_address(as_engine(engine).release, (message, 0, 0))


@jit_unspecialized
def _post_transfer(
    engine_address: Address, function: Address, data: Address, byte_count: int, peer: int, tag: int, handle: Address
) -> None:
    """Calls MPI_Isend or MPI_Irecv. An MPI handle is an int or a pointer, and either is passed in a register."""
    engine = as_engine(engine_address)
    arguments = (data, byte_count, engine.mpi_byte, peer, tag, engine.mpi_communicator, handle)
    error_code = call_address(function, arguments) & 0xFFFFFFFF
    if error_code:
        engine.mpi_error = error_code


@jit_unspecialized
def _test_transfer(engine: Address, handle: Address) -> bool:
    flag = allocate_stack_line()
    as_int32_pointer(flag)[0] = 0
    error_code = call_address(as_engine(engine).mpi_test, (handle, flag, allocate_stack_line())) & 0xFFFFFFFF
    if error_code:
        as_engine(engine).mpi_error = error_code
    return bool(as_int32_pointer(flag)[0] != 0 and error_code == 0)


@jit_unspecialized
def _test_message(engine: Address, address: Address) -> bool:
    """Returns whether all transfers of a message are complete."""
    message = as_message(address)
    while message.complete_count < message.transfer_count:
        if not _test_transfer(engine, address + _MESSAGE_BYTES + 8 * message.complete_count):
            return False
        message.complete_count += 1
    return True


@jit_unspecialized
def create_message(engine_address: Address, byte_count: int, capacity: int) -> Address:
    """Returns a message for a payload of `byte_count`, with a buffer of `capacity`, or 0 if the allocation fails."""
    engine = as_engine(engine_address)
    struct_bytes = _MESSAGE_BYTES + 8 * (byte_count // engine.max_chunk_bytes + 2)
    payload_offset = (struct_bytes + CACHE_LINE_BYTES - 1) & -CACHE_LINE_BYTES
    address = call_address(engine.acquire, (payload_offset + capacity,))
    if not address:
        engine.has_failed_allocation = 1
        return 0
    fill_memory(address, 0, struct_bytes)
    as_message(address).payload = address + payload_offset
    as_message(address).byte_count = byte_count
    as_message(address).source = engine.rank
    return address


@jit_unspecialized
def _post_payload(engine: Address, function: Address, address: Address, peer: int) -> None:
    message = as_message(address)
    max_chunk_bytes = as_engine(engine).max_chunk_bytes
    start = 0
    while start < message.byte_count:
        chunk_bytes = min(max_chunk_bytes, message.byte_count - start)
        handle = address + _MESSAGE_BYTES + 8 * message.transfer_count
        _post_transfer(engine, function, message.payload + start, chunk_bytes, peer, _PAYLOAD_TAG, handle)
        message.transfer_count += 1
        start += chunk_bytes


@jit_unspecialized
def send_message(engine_address: Address, message: Address, peer: int) -> None:
    """Starts sending a message, which is freed once it is complete."""
    engine = as_engine(engine_address)
    header = message + _MESSAGE_HEADER_OFFSET
    _post_transfer(engine_address, engine.mpi_isend, header, _HEADER_BYTES, peer, _HEADER_TAG, message + _MESSAGE_BYTES)
    as_message(message).transfer_count = 1
    _post_payload(engine_address, engine.mpi_isend, message, peer)
    append_item(engine_address + OPEN_SENDS_OFFSET, message)
    engine.sent_message_count += 1


@jit_unspecialized
def complete_sends(engine: Address) -> bool:
    """Frees the messages that have been sent, and returns whether there were any."""
    sends = engine + OPEN_SENDS_OFFSET
    previous = sends
    has_progressed = False
    while get_next(previous):
        if not _test_message(engine, get_next(previous)):
            previous = get_next(previous)
            continue
        message = remove_next(sends, previous)
        request = as_message(message).request
        free_message(engine, message)
        has_progressed = True
        if request:
            as_request(request).open_send_count -= 1
            if as_request(request).state == REMOVED and not as_request(request).open_send_count:
                free_request(request)
    return has_progressed


@jit_unspecialized
def _receive_header(engine_address: Address) -> bool:
    """Starts receiving the payload of the next header, and returns whether one had arrived."""
    engine = as_engine(engine_address)
    header = engine_address + _ENGINE_HEADER_OFFSET
    handle = engine_address + _HEADER_REQUEST_OFFSET
    if not engine.open_peer_count:  # a posted receive would never complete
        return False
    if engine.header_state == _NOT_POSTED:
        source = engine.mpi_any_source
        _post_transfer(engine_address, engine.mpi_irecv, header, _HEADER_BYTES, source, _HEADER_TAG, handle)
        engine.header_state = _POSTED
    if engine.header_state == _POSTED and not _test_transfer(engine_address, handle):
        return False
    engine.header_state = _RECEIVED
    message = create_message(engine_address, _as_header(header).byte_count, _as_header(header).byte_count)
    if not message:
        return False
    copy_memory(message + _MESSAGE_HEADER_OFFSET, header, _HEADER_BYTES)
    engine.header_state = _NOT_POSTED
    engine.open_peer_count -= as_message(message).kind == LAST_CONTROL
    _post_payload(engine_address, engine.mpi_irecv, message, as_message(message).source)
    append_item(engine_address + OPEN_RECEIVES_OFFSET, message)
    return True


@jit_unspecialized
def complete_receives(engine: Address) -> bool:
    """Moves the messages that have arrived to `complete_receives`, and returns whether it made progress."""
    has_progressed = False
    while _receive_header(engine):
        has_progressed = True
    as_engine(engine).poll_count += 1
    receives = engine + OPEN_RECEIVES_OFFSET
    previous = receives
    while get_next(previous):
        message = get_next(previous)
        peer = get_peer(engine, as_message(message).source)
        if peer.stalled_poll != as_engine(engine).poll_count and _test_message(engine, message):
            append_item(engine + COMPLETE_RECEIVES_OFFSET, remove_next(receives, previous))
            has_progressed = True
        else:
            peer.stalled_poll = as_engine(engine).poll_count
            previous = message
    return has_progressed


def send_control_message(engine: Address, peer: int, kind: int, data: Address, byte_count: int) -> int:
    """Starts sending a copy of `data`, which the peer's Python code will read. Returns whether it succeeded."""
    message = create_message(engine, byte_count, byte_count)
    if not message:
        return 0
    as_message(message).kind = kind
    copy_memory(as_message(message).payload, data, byte_count)
    send_message(engine, message, peer)
    return 1
