"""The statuses that the storage kernels return, and the exception that reports them."""

import enum
import os
from typing import Sequence

import numpy as np

from mx_rec.common.process import FORKED_CHILD_MESSAGE, is_forked_child
from mx_rec.native.call_frame import call_kernel
from mx_rec.native.intrinsics import Address

# Kernels use plain integers, because Numba gives a variable one type and does not mix enum members with int64s.
OK = 0
OVER_BUDGET = 1
OUT_OF_MEMORY = 2
CLOSED = 3
TOO_MANY_IDS = 4
TOO_MANY_KEYS = 5
TOO_MANY_AXES = 6
SIZE_MISMATCH = 7
INVALID_PLAN = 8
NOT_FINITE = 9
SSD_IO_ERROR = 10
INVALID_ROW_SPLITS = 11
GRADIENT_SKIPPED = 12


class Status(enum.IntEnum):
    """The result of a kernel call."""

    OK = OK
    OVER_BUDGET = OVER_BUDGET
    OUT_OF_MEMORY = OUT_OF_MEMORY
    CLOSED = CLOSED
    TOO_MANY_IDS = TOO_MANY_IDS
    TOO_MANY_KEYS = TOO_MANY_KEYS
    TOO_MANY_AXES = TOO_MANY_AXES
    SIZE_MISMATCH = SIZE_MISMATCH
    INVALID_PLAN = INVALID_PLAN
    NOT_FINITE = NOT_FINITE
    SSD_IO_ERROR = SSD_IO_ERROR
    INVALID_ROW_SPLITS = INVALID_ROW_SPLITS
    GRADIENT_SKIPPED = GRADIENT_SKIPPED


WARNING_STATUSES = (Status.OVER_BUDGET, Status.GRADIENT_SKIPPED)  # with these, the call has succeeded

_MESSAGES = {
    Status.OVER_BUDGET: "has grown to {actual} rows on this rank, past its budget of {expected}; it keeps growing",
    Status.OUT_OF_MEMORY: "ran out of memory",
    Status.CLOSED: "was used after terminate_config_initializer()",
    Status.TOO_MANY_IDS: "got {actual} ids in one lookup; the limit is {expected}",
    Status.TOO_MANY_KEYS: "would hold {actual} keys on one rank; the limit is {expected}",
    Status.TOO_MANY_AXES: "got ids with {actual} axes; the limit is {expected}",
    Status.SIZE_MISMATCH: "got {actual} values, but its key count and dim require {expected}",
    Status.INVALID_PLAN: "got a tensor that is not a batch plan of this table",
    Status.NOT_FINITE: "got a learning rate or other hyperparameter that is not finite "
    "(FTRL's learning rate may not be 0)",
    Status.SSD_IO_ERROR: "could not use its files under ssd_data_path: {cause}",
    Status.INVALID_ROW_SPLITS: "got invalid row splits: they must be non-decreasing from 0 to the id count "
    "({expected}) and match the shape of the bags",
    Status.GRADIENT_SKIPPED: "received gradients that are NaN, infinite or beyond 1e15 in {actual} update(s) so far, "
    "and left the affected values unchanged",
}


class KernelError(RuntimeError):
    """A non-zero status of a kernel.

    Args:
        table_name: The table that the kernel ran on.
        status: A `Status` value.
        actual: The offending value; for `SSD_IO_ERROR`, the errno.
        expected: The limit or the required value.
    """

    def __init__(self, table_name: str, status: int, actual: int, expected: int) -> None:
        self.status = Status(status)
        cause = os.strerror(actual) if status == SSD_IO_ERROR else ""
        message = FORKED_CHILD_MESSAGE if status == CLOSED and is_forked_child() else _MESSAGES[self.status]
        super().__init__(f"table {table_name!r} " + message.format(actual=actual, expected=expected, cause=cause))


def should_log_warning(occurrence_count: int) -> bool:
    """Returns whether `occurrence_count` is a power of two, which limits the rate of a repeated warning."""
    return occurrence_count & (occurrence_count - 1) == 0


def run_kernel(
    kernel_address: Address,
    context_address: Address,
    table_name: str,
    inputs: Sequence[np.ndarray],
    output: np.ndarray,
    step: int,
) -> None:
    """Works like `call_kernel`, but raises `KernelError` for the table `table_name` unless the status is `OK`."""
    status, actual, expected = call_kernel(kernel_address, context_address, inputs, output, step)
    if status:
        raise KernelError(table_name, status, actual, expected)
