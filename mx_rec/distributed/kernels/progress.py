"""The progress loop, which runs without the GIL, and the functions through which other threads give it work.

Requests and Python's commands take effect in the order in which they were queued. The loop returns when Python has
something to do, which in a steady step it has not.
"""

from mx_rec.distributed.kernels.linked_list import append_item, get_next, remove_next
from mx_rec.distributed.kernels.matching import (
    CONTROL_MESSAGES_OFFSET,
    add_request,
    advance_requests,
    deliver_message,
    discard_stale_parts,
    get_requests,
)
from mx_rec.distributed.kernels.request import (
    NO_STEP,
    PART,
    PREFETCH,
    SENDING,
    as_binding,
    as_request,
    create_request,
    free_request,
)
from mx_rec.distributed.kernels.transport import (
    COMPLETE_RECEIVES_OFFSET,
    ENGINE,
    OPEN_RECEIVES_OFFSET,
    OPEN_SENDS_OFFSET,
    as_engine,
    complete_receives,
    complete_sends,
    free_message,
)
from mx_rec.native.call_frame import as_call_frame, get_input
from mx_rec.native.intrinsics import (
    Address,
    allocate_stack_line,
    as_int64_pointer,
    broadcast_condition,
    call_address,
    get_field_offset,
    get_monotonic_nanoseconds,
    jit_unspecialized,
    lock_mutex,
    unlock_mutex,
    wait_condition_until,
    yield_processor,
)

WORK_QUEUED_OFFSET = get_field_offset(ENGINE, "work_queued")
_SUBMISSIONS_OFFSET = get_field_offset(ENGINE, "submissions")

# MPI offers no wait that does not spin, so the loop polls: continuously at first, then at growing intervals.
_SPIN_NANOSECONDS = 500_000
_MAX_POLL_INTERVAL_NANOSECONDS = 2_000_000
_BACKGROUND_POLL_NANOSECONDS = 10**9  # how long it keeps polling for transfers that no step waits for


@jit_unspecialized
def _queue_work(engine_address: Address, request: Address) -> bool:
    """Queues a request, or for 0 counts a command. Returns False if the loop has stopped."""
    engine = as_engine(engine_address)
    if engine.is_stopped:  # in a forked child, the mutex may be locked forever
        return False
    lock_mutex(engine_address)
    is_running = not engine.is_stopped
    if is_running and request:
        as_request(request).command_count = engine.command_count
        append_item(engine_address + _SUBMISSIONS_OFFSET, request)
    elif is_running:
        engine.command_count += 1
    unlock_mutex(engine_address)
    broadcast_condition(engine_address + WORK_QUEUED_OFFSET)
    return is_running


def queue_python_work(engine: Address, request: Address) -> int:
    """Lets Python call `_queue_work`."""
    return int(_queue_work(engine, request))


def submit_call(frame: Address) -> int:
    """Starts a run of the collective whose `BINDING` is the frame's context. Returns 1 if it cannot, and otherwise 0.

    The binding's `finish` function is called when the run ends. For prefetching, the first input is the batch id, the
    frame is needed only during this call, and a failure is not reported.
    """
    binding = as_call_frame(frame).context
    is_prefetch = as_binding(binding).kind == PREFETCH
    request = create_request(binding, frame, NO_STEP if is_prefetch else as_call_frame(frame).step)
    is_valid = request != 0
    if is_valid and is_prefetch:
        as_request(request).sequence = as_int64_pointer(get_input(frame, 0).data)[0]
        as_request(request).state = call_address(as_binding(binding).advance, (request,))
        as_request(request).frame = 0
        is_valid = as_request(request).state == SENDING
    if is_valid and _queue_work(as_binding(binding).engine, request):
        return 0
    if request:
        free_request(request)
    return 0 if is_prefetch else 1


@jit_unspecialized
def _start_submissions(engine_address: Address) -> bool:
    """Adds the requests that were queued before the next command, and returns whether there were any."""
    engine = as_engine(engine_address)
    submissions = engine_address + _SUBMISSIONS_OFFSET
    has_progressed = False
    lock_mutex(engine_address)
    while get_next(submissions) and as_request(get_next(submissions)).command_count <= engine.executed_command_count:
        add_request(engine_address, remove_next(submissions, submissions))
        has_progressed = True
    engine.is_command_due = engine.command_count > engine.executed_command_count
    unlock_mutex(engine_address)
    return has_progressed


@jit_unspecialized
def _poll_once(engine: Address) -> bool:
    """Advances the transfers and the requests, and returns whether it made progress."""
    has_progressed = _start_submissions(engine)
    if as_engine(engine).is_polling:
        has_progressed |= complete_receives(engine)
        messages = engine + COMPLETE_RECEIVES_OFFSET
        while get_next(messages):
            deliver_message(engine, remove_next(messages, messages))
        has_progressed |= complete_sends(engine)
    if get_next(engine + CONTROL_MESSAGES_OFFSET):  # it takes effect before the parts that were sent after it
        as_engine(engine).needs_python = 1
        return True
    return advance_requests(engine) | has_progressed


@jit_unspecialized
def _wait_for_work(engine_address: Address, now: int, deadline: int) -> None:
    """Sleeps until work is queued, the next poll is due, or the monotonic time is `deadline`."""
    engine = as_engine(engine_address)
    idle_time = now - engine.last_progress_time
    has_background_work = (
        get_next(engine_address + OPEN_SENDS_OFFSET)
        | get_next(engine_address + OPEN_RECEIVES_OFFSET)
        | get_next(get_requests(engine_address, PREFETCH))
    )
    wake_time = deadline
    if get_next(get_requests(engine_address, PART)) or engine.is_python_waiting:
        if idle_time < _SPIN_NANOSECONDS:
            yield_processor()
            return
        wake_time = now + min(idle_time // 8, _MAX_POLL_INTERVAL_NANOSECONDS)
    elif has_background_work and engine.is_polling and idle_time < _BACKGROUND_POLL_NANOSECONDS:
        wake_time = now + min(_SPIN_NANOSECONDS + idle_time // 8, _MAX_POLL_INTERVAL_NANOSECONDS)
    timespec = allocate_stack_line()
    as_int64_pointer(timespec)[0] = min(wake_time, deadline) // 10**9
    as_int64_pointer(timespec)[1] = min(wake_time, deadline) % 10**9
    lock_mutex(engine_address)
    if not get_next(engine_address + _SUBMISSIONS_OFFSET) and engine.command_count == engine.executed_command_count:
        wait_condition_until(engine_address + WORK_QUEUED_OFFSET, engine_address, timespec)
    unlock_mutex(engine_address)


def run_progress_loop(engine_address: Address, timeout_nanoseconds: int) -> int:
    """Polls at least once, and then until Python has something to do or the timeout expires."""
    engine = as_engine(engine_address)
    deadline = get_monotonic_nanoseconds() + timeout_nanoseconds
    control_messages = engine_address + CONTROL_MESSAGES_OFFSET
    while get_next(control_messages):
        free_message(engine_address, remove_next(control_messages, control_messages))
    discard_stale_parts(engine_address)
    engine.needs_python = 0
    while True:
        has_progressed = _poll_once(engine_address)
        needs_python = engine.needs_python | engine.is_command_due | (engine.is_supervised & has_progressed)
        prepare_next_plan = as_int64_pointer(engine.plan_cache)[0]
        is_idle = not has_progressed and not needs_python and not get_next(get_requests(engine_address, PART))
        if is_idle and prepare_next_plan and engine.is_polling:
            has_progressed = call_address(prepare_next_plan, (engine.plan_cache,)) != 0
        now = get_monotonic_nanoseconds()
        if has_progressed:
            engine.last_progress_time = now
        if needs_python or now >= deadline:
            return 0
        if not has_progressed:
            _wait_for_work(engine_address, now, deadline)
