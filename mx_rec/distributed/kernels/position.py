"""The kernels that track an input iterator in every step, and the one that records the step for crash reports."""

from mx_rec.distributed.kernels.interop import make_view_type
from mx_rec.native.call_frame import as_call_frame, get_input
from mx_rec.native.intrinsics import (
    Address,
    allocate_stack_line,
    as_uint8_pointer,
    define_struct,
    jit_unspecialized,
    make_struct_cast,
    pwrite,
)

_ITERATOR_POSITION = define_struct(
    "step",  # the step that last requested a batch
    "requested_batch_count",
)
_STEP_RECORD = define_struct("descriptor", "step")
_as_iterator_position = make_struct_cast(_ITERATOR_POSITION)
_as_step_record = make_struct_cast(_STEP_RECORD)

IteratorPositionView = make_view_type(_ITERATOR_POSITION)
StepRecordView = make_view_type(_STEP_RECORD)

_MAX_DIGIT_COUNT = 19
_SPACE = ord(" ")
_ZERO = ord("0")


def record_batch_request(frame: Address) -> int:
    """Records, in the iterator position that is the frame's context, that the frame's step requests a batch."""
    position = _as_iterator_position(as_call_frame(frame).context)
    position.step = as_call_frame(frame).step
    position.requested_batch_count += 1
    return 0


def check_has_batch(frame: Address) -> int:
    """Returns 1 if its input, a boolean, is false."""
    return 0 if as_uint8_pointer(get_input(frame, 0).data)[0] else 1


@jit_unspecialized
def record_step(record_address: Address, step: int) -> None:
    """Stores `step`, and overwrites the record's file with its digits, padded with leading spaces."""
    record = _as_step_record(record_address)
    if step == record.step:
        return
    record.step = step
    text = allocate_stack_line()
    remainder = step
    for index in range(_MAX_DIGIT_COUNT - 1, -1, -1):
        as_uint8_pointer(text)[index] = _ZERO + remainder % 10 if remainder else _SPACE
        remainder //= 10
    pwrite(record.descriptor, text, _MAX_DIGIT_COUNT, 0)
