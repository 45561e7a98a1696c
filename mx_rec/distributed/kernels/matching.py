"""Matches received parts with requests by channel, and advances each request as far as they allow."""

from mx_rec.distributed.kernels.linked_list import LIST_WORDS, append_item, get_next, remove_next
from mx_rec.distributed.kernels.request import (
    BLOCKED,
    CHANNEL,
    FAILED,
    FINISHED,
    NAME_WORDS,
    NO_STEP,
    PART,
    PREFETCH,
    READY,
    REJECTED,
    REMOVED,
    REPORTING,
    SENDING,
    SUSPENDED,
    WAITING,
    as_channel,
    as_request,
    free_request,
    get_part,
    has_reports,
    release_received_parts,
)
from mx_rec.distributed.kernels.transport import (
    ENGINE,
    MESSAGE_NAME_OFFSET,
    as_engine,
    as_message,
    create_message,
    free_message,
    get_peer,
    send_message,
)
from mx_rec.native.intrinsics import (
    Address,
    as_int64_pointer,
    call_address,
    copy_memory,
    get_field_offset,
    jit_inline,
    jit_unspecialized,
)

CONTROL_MESSAGES_OFFSET = get_field_offset(ENGINE, "control_messages")
_REQUESTS_OFFSET = get_field_offset(ENGINE, "requests")
_CHANNEL_NAME_OFFSET = get_field_offset(CHANNEL, "name")
_LIST_BYTES = 8 * LIST_WORDS


@jit_inline
def get_requests(engine: Address, kind: int) -> Address:
    return engine + _REQUESTS_OFFSET + 2 * _LIST_BYTES * kind


@jit_inline
def _get_unmatched_parts(engine: Address, kind: int) -> Address:
    return engine + _REQUESTS_OFFSET + 2 * _LIST_BYTES * kind + _LIST_BYTES


@jit_unspecialized
def _attach_part(request_address: Address, message_address: Address) -> bool:
    """Gives the message to the request if its current round waits for it, and returns whether it does."""
    request = as_request(request_address)
    message = as_message(message_address)
    if request.channel_id != message.channel_id or request.sequence != message.sequence or request.state != WAITING:
        return False
    part = get_part(request_address, message.source)
    if part.message:
        return False
    part.message = message_address
    part.receive_address = message.payload
    part.receive_bytes = message.byte_count
    request.missing_count -= 1
    return True


@jit_unspecialized
def _limit_prefetched_parts(engine: Address, newest_address: Address) -> None:
    """Drops the oldest part from the same sender and channel if there are too many: this rank may never use them."""
    newest = as_message(newest_address)
    parts = _get_unmatched_parts(engine, PREFETCH)
    before_oldest = 0
    part_count = 0
    previous = parts
    while get_next(previous):
        message = as_message(get_next(previous))
        if message.channel_id == newest.channel_id and message.source == newest.source:
            before_oldest = before_oldest if part_count else previous
            part_count += 1
        previous = get_next(previous)
    if part_count > newest.max_pending_count:
        free_message(engine, remove_next(parts, before_oldest))


@jit_unspecialized
def deliver_message(engine: Address, message: Address) -> None:
    """Passes a complete message to the request that waits for it, or else queues it."""
    kind = as_message(message).kind
    if kind > PREFETCH:
        append_item(engine + CONTROL_MESSAGES_OFFSET, message)
        return
    get_peer(engine, as_message(message).source).part_count += kind == PART
    if as_engine(engine).has_failed or (
        kind == PART and as_message(message).sequence < as_engine(engine).sync_generation
    ):
        free_message(engine, message)
        return
    request = get_next(get_requests(engine, kind))
    while request:
        if _attach_part(request, message):
            return
        request = get_next(request)
    append_item(_get_unmatched_parts(engine, kind), message)
    if kind == PREFETCH:
        _limit_prefetched_parts(engine, message)


@jit_unspecialized
def discard_stale_parts(engine: Address) -> None:
    """Frees the parts of earlier sync generations, and after a failure all parts."""
    for kind in range(2 if as_engine(engine).has_failed else 1):
        parts = _get_unmatched_parts(engine, kind)
        previous = parts
        while get_next(previous):
            is_stale = as_message(get_next(previous)).sequence < as_engine(engine).sync_generation
            if is_stale or as_engine(engine).has_failed:
                free_message(engine, remove_next(parts, previous))
            else:
                previous = get_next(previous)


@jit_unspecialized
def _find_request(first: Address, channel_id: int) -> Address:
    """Returns the first request of a channel from `first` on, or 0."""
    request = first
    while request and as_request(request).channel_id != channel_id:
        request = get_next(request)
    return request


@jit_unspecialized
def _limit_prefetch_requests(oldest: Address, max_count: int) -> None:
    """Drops the `oldest` request of a channel if that has `max_count`: a peer may never reach their batches."""
    request_count = 0
    first_waiting = 0
    request = oldest
    while request:
        if as_request(request).state != FINISHED:
            first_waiting = first_waiting if request_count else request
            request_count += 1
        request = _find_request(get_next(request), as_request(oldest).channel_id)
    if request_count >= max_count:
        as_request(first_waiting).state = FINISHED


@jit_unspecialized
def add_request(engine_address: Address, address: Address) -> None:
    engine = as_engine(engine_address)
    request = as_request(address)
    requests = get_requests(engine_address, request.kind)
    earlier_request = _find_request(get_next(requests), request.channel_id)
    is_rejected = engine.has_failed != 0
    for index in range(engine.cancelled_step_count):
        is_rejected |= as_int64_pointer(engine.cancelled_steps)[index] == request.step
    if request.kind == PREFETCH:
        _limit_prefetch_requests(earlier_request, request.max_pending_count)
    elif is_rejected:
        request.state = REJECTED
        engine.needs_python = 1
    else:
        request.state = BLOCKED if earlier_request else READY
        as_channel(request.channel).run_count += 1
        if request.step != NO_STEP:
            as_channel(request.channel).last_step = request.step
    append_item(requests, address)


@jit_unspecialized
def _start_round(engine_address: Address, address: Address) -> int:
    """Sends the request's parts, takes those that have already arrived, and returns its new state."""
    engine = as_engine(engine_address)
    request = as_request(address)
    release_received_parts(address)
    if request.kind == PART:
        request.sequence = engine.sync_generation
    for distance in range(1, request.rank_count):
        peer = (request.rank + distance) % request.rank_count  # so that the ranks do not all send to one at a time
        part = get_part(address, peer)
        message_address = create_message(engine_address, part.send_bytes, 0)
        if not message_address:
            return FAILED
        message = as_message(message_address)
        message.request = address
        message.payload = part.send_address
        message.kind = request.kind
        message.sequence = request.sequence
        message.channel_id = request.channel_id
        message.max_pending_count = request.max_pending_count
        copy_memory(message_address + MESSAGE_NAME_OFFSET, request.channel + _CHANNEL_NAME_OFFSET, 8 * NAME_WORDS)
        send_message(engine_address, message_address, peer)
        request.open_send_count += 1
        engine.sent_byte_count += part.send_bytes - part.framing_bytes
    local_part = get_part(address, request.rank)
    local_part.receive_address = local_part.send_address
    local_part.receive_bytes = local_part.send_bytes
    engine.round_count += 1
    request.serial = engine.round_count
    request.missing_count = request.rank_count - 1
    request.state = WAITING
    parts = _get_unmatched_parts(engine_address, request.kind)
    previous = parts
    while request.missing_count and get_next(previous):
        if _attach_part(address, get_next(previous)):
            remove_next(parts, previous)
        else:
            previous = get_next(previous)
    return WAITING


@jit_unspecialized
def _advance_request(engine: Address, address: Address) -> bool:
    """Completes the request's current round and starts the next, and returns whether that was possible."""
    request = as_request(address)
    if request.state == WAITING and not request.missing_count and not request.open_send_count:
        request.round_index += 1
        request.state = READY
    has_progressed = request.state == READY or request.state == SENDING
    if request.state == READY:
        request.state = call_address(request.advance, (address,)) if request.advance else SUSPENDED
        if request.state == FINISHED and has_reports(address):
            request.state = REPORTING
    if request.state == SENDING:
        request.state = _start_round(engine, address)
    return has_progressed


@jit_unspecialized
def _remove_request(requests: Address, previous: Address) -> None:
    address = remove_next(requests, previous)
    request = as_request(address)
    next_request = _find_request(get_next(requests), request.channel_id)
    if next_request and as_request(next_request).state == BLOCKED:
        as_request(next_request).state = READY
    if request.finish:
        call_address(request.finish, (request.frame,))
    request.state = REMOVED
    if not request.open_send_count:
        free_request(address)


@jit_unspecialized
def advance_requests(engine: Address) -> bool:
    """Advances all requests, removes those that have finished, and returns whether it made progress."""
    has_progressed = False
    for kind in range(2):
        requests = get_requests(engine, kind)
        previous = requests
        while get_next(previous):
            request = as_request(get_next(previous))
            if not as_engine(engine).has_failed:
                has_progressed |= _advance_request(engine, get_next(previous))
            is_dropped = kind == PREFETCH and (request.state >= SUSPENDED or as_engine(engine).has_failed != 0)
            if request.state == FINISHED or is_dropped:  # a step reports the errors of prefetching when it meets them
                _remove_request(requests, previous)
                has_progressed = True
            else:
                as_engine(engine).needs_python |= request.state >= SUSPENDED
                previous = get_next(previous)
    return has_progressed
