"""The interface through which a front end runs a table's kernels from its own ops, without Python in the step."""

import abc
import enum
from typing import NamedTuple, Sequence

import numpy as np

from mx_rec.native.intrinsics import Address
from mx_rec.numerics.update_rules import UPDATE_RULES, UpdateRule
from mx_rec.storage.batch_plan import PrepareFlag
from mx_rec.storage.errors import KernelError

EMPTY = np.empty(0, np.int64)  # for an input or output that a call does not use


class KernelId(enum.Enum):
    """The kernels that an op can run. Each one's docstring in `storage.host` specifies its inputs and output."""

    PREPARE_BATCH = enum.auto()  # ids -> plan
    UNIQUE_KEYS = enum.auto()  # plan -> its keys
    KEY_INDICES = enum.auto()  # plan -> the index of each id's key
    PREFETCH_VALUES = enum.auto()  # loads a plan's values from the SSD tier
    RECORD_ACCESSES = enum.auto()  # updates the metadata of a plan's keys
    GATHER_ROWS = enum.auto()  # plan -> a row per id, bag or key
    BAG_SIZES = enum.auto()  # plan -> the number of valid ids in each bag
    SUM_GRADIENTS = enum.auto()  # a gradient per id or bag -> a gradient per key
    WEIGHT_GRADIENTS = enum.auto()  # a gradient per bag -> the gradient of each id's weight
    APPLY_GRADIENTS = enum.auto()  # updates the rows and the optimizer state of a plan's keys


class KernelFeature(enum.Enum):
    """The parts of kernels that are compiled only for the tables that use them."""

    POOLING = enum.auto()  # GATHER_ROWS for a plan with bags
    PER_KEY_OUTPUT = enum.auto()  # GATHER_ROWS with `OutputFormat.PER_KEY`
    SCALED_SUM = enum.auto()  # SUM_GRADIENTS with weights or with 16-bit gradients


class KernelBinding(NamedTuple):
    """What native code needs to call a kernel. The addresses are valid while the storage exists, even if closed."""

    function_address: Address  # of `int64 kernel(call_frame *)`
    context_address: Address  # for the call frame's `context`


class KernelSet(abc.ABC):
    """The kernels of one table. They operate on host memory, and bypass a device cache."""

    @abc.abstractmethod
    def bind(self, kernel_id: KernelId) -> KernelBinding:
        """Returns the addresses with which to call a kernel, and compiles it if necessary.

        Args:
            kernel_id: Selects the kernel.
        """

    @property
    @abc.abstractmethod
    def update_counter_address(self) -> Address:
        """The address at which native code can read `TableCounters.update_count`, as an int64."""

    @abc.abstractmethod
    def enable_feature(self, feature: KernelFeature) -> None:
        """Compiles an optional part of a kernel. It must be called before the first call that needs that part.

        Args:
            feature: Selects the part.
        """

    @abc.abstractmethod
    def run(self, kernel_id: KernelId, inputs: Sequence[np.ndarray], output: np.ndarray = EMPTY, step: int = 0) -> None:
        """Runs a kernel from Python, without the GIL, and passes a non-zero status to `report_error`.

        Args:
            kernel_id: Selects the kernel.
            inputs: Contiguous arrays.
            output: A contiguous array of the size of the result.
            step: Identifies the run of the graph, for `KernelId.RECORD_ACCESSES`.
        """

    @abc.abstractmethod
    def report_error(self, error: KernelError) -> None:
        """Raises `error`, or only logs it if its status is a warning.

        Args:
            error: Describes the non-zero status that a kernel returned.
        """


def build_prepare_options(is_routed: bool, is_sorted: bool = True) -> np.ndarray:
    """Returns the second input of `KernelId.PREPARE_BATCH`.

    Args:
        is_routed: Whether the keys are grouped by owner.
        is_sorted: Whether the plan can be used for gradients and access counts, and not only for a gather.
    """
    return np.array([(PrepareFlag.ROUTED if is_routed else 0) | (0 if is_sorted else PrepareFlag.UNSORTED)], np.int64)


def build_update_options(rule: UpdateRule, is_summed: bool) -> np.ndarray:
    """Returns the last input of `KernelId.APPLY_GRADIENTS`.

    Args:
        rule: The update rule.
        is_summed: Whether there is one gradient per key, as opposed to one per id or bag.
    """
    return np.array([is_summed, UPDATE_RULES.index(rule)], np.int64)
