"""Describes a group of tables to the kernels that move their keys, rows and gradients between the ranks."""

import ctypes
import enum
from typing import Callable, Dict, Generator, List, NamedTuple, Optional, Sequence

import numpy as np

from mx_rec.config import Sharding, ShardingSpec
from mx_rec.distributed.collective_kernel import CollectiveKernel, Output, Outputs
from mx_rec.distributed.collectives import AllToAll, Received
from mx_rec.distributed.communicator import Communicator
from mx_rec.distributed.kernels import gradients, group, keys, rows
from mx_rec.distributed.kernels.interop import StructView, get_ctypes_address, make_function_type, view_memory
from mx_rec.native.float16 import get_downcast_address, get_upcast_address
from mx_rec.native.intrinsics import Address
from mx_rec.numerics.rounding import BFLOAT16, Float16Format
from mx_rec.numerics.update_rules import UpdateRule
from mx_rec.storage.base import TableStorage
from mx_rec.storage.batch_plan import AccessMode, BatchPlan, OutputFormat
from mx_rec.storage.errors import KernelError
from mx_rec.storage.kernel_set import EMPTY, KernelId, build_update_options

MemberInputs = Optional[Sequence[np.ndarray]]  # None for a member that takes no part
MemberResults = Generator[AllToAll, Received, List[Outputs]]

MAX_INPUT_COUNT = 4  # of a member
OUTPUT_COUNT = 2  # of a member

_EXTRA_BATCH_COUNT = 3  # batches that are being consumed or produced, beyond those in the pipeline's queue
_PrefetchFunction = make_function_type(3)


class Phase(enum.Enum):
    """A collective of a step. The docstring of its kernel lists each member's inputs and outputs."""

    PREFETCH = enum.auto()
    ACCESS_COUNTS = enum.auto()
    LOOKUP = enum.auto()
    KEYS = enum.auto()  # the first half of a lookup
    ROWS = enum.auto()  # the second half, for rows that the caller has gathered
    UPDATE = enum.auto()
    GRADIENTS = enum.auto()  # an update that the caller applies


_FUNCTIONS: Dict[Phase, Callable[..., int]] = {
    Phase.PREFETCH: keys.prefetch_keys,
    Phase.ACCESS_COUNTS: keys.exchange_keys,
    Phase.LOOKUP: rows.exchange_rows,
    Phase.KEYS: keys.exchange_keys,
    Phase.ROWS: rows.exchange_rows,
    Phase.UPDATE: gradients.exchange_gradients,
    Phase.GRADIENTS: gradients.exchange_gradients,
}
_ACCESS_KERNELS = {
    Phase.ACCESS_COUNTS: KernelId.RECORD_ACCESSES,
    Phase.LOOKUP: KernelId.GATHER_ROWS,
    Phase.UPDATE: KernelId.APPLY_GRADIENTS,
}


class PhaseSpec(NamedTuple):
    """A phase, and the settings that some phases have."""

    phase: Phase
    rule: Optional[UpdateRule] = None  # for UPDATE
    needs_whole_rows: bool = False  # for GRADIENTS: whether each holder of some columns receives all of them
    depth: int = 0  # for PREFETCH: the number of batches that the pipeline runs ahead of the step


class KernelMember(NamedTuple):
    """One table's part in a phase."""

    storage: TableStorage
    sharding_spec: ShardingSpec
    value_format: Optional[Float16Format]  # of rows in messages; None for float32
    lookup_name: str  # identifies its prefetched plans; empty if it has none
    is_train: bool  # whether it writes to the table, so that its keys go to all replicas
    has_default_row: bool


def get_missing_row_marker(storage: TableStorage, has_default_row: bool) -> np.ndarray:
    """Returns the row that an owner reads for a key that has none."""
    return np.full(storage.dim, rows.MISSING_ROW_BITS if has_default_row else 0, np.uint32).view(np.float32)


def _build_routes(member: KernelMember, rank: int, rank_count: int, needs_whole_rows: bool) -> np.ndarray:
    """Returns a `ROUTE` for each rank."""
    spec = member.sharding_spec
    dim = member.storage.layout.full_dim
    is_local = spec.sharding is Sharding.REPLICATED and not member.is_train
    destinations = {rank} if is_local else set(spec.holders)
    is_split = spec.sharding is Sharding.COLUMN and not needs_whole_rows
    columns = [spec.get_columns(peer, dim) if is_split else range(dim) for peer in range(rank_count)]
    return np.array([(peer in destinations, part.start, len(part)) for peer, part in enumerate(columns)], group.ROUTE)


def _make_prefetch_callback(member: KernelMember, depth: int) -> object:
    """Returns a member's `prefetch_function`, which also starts to move the batch's values to the fastest tier."""

    def prefetch_batch(keys_address: Address, key_count: int, plan_address: Address) -> int:
        try:
            plan = member.storage.prefetch_batch(member.lookup_name, depth, view_memory(keys_address, key_count, "i8"))
        except (KernelError, MemoryError):
            return 0
        view_memory(plan_address, plan.buffer.size, np.int64)[:] = plan.buffer
        return 1

    return _PrefetchFunction(prefetch_batch)


class GroupKernel(CollectiveKernel):
    """One phase of several tables, with one message for each rank in each round.

    Args:
        communicator: Connects the ranks.
        members: The tables, in the same order on all ranks.
        spec: The phase. `LOOKUP` and `UPDATE` access host memory, so they require tables without a device cache.
        input_counts: The number of inputs of each member. By default each has `MAX_INPUT_COUNT`.
    """

    def __init__(
        self,
        communicator: Communicator,
        members: Sequence[KernelMember],
        spec: PhaseSpec,
        input_counts: Optional[Sequence[int]] = None,
    ) -> None:
        self.members = members
        self._communicator = communicator
        self._spec = spec
        self._referenced: List[object] = []  # the structs have only the addresses of these
        self._structs = (group.MemberView * len(members))()
        first_input = int(spec.phase is Phase.PREFETCH)  # the batch id comes first
        for index, (member, struct) in enumerate(zip(members, self._structs)):
            struct.first_input = first_input
            struct.input_count = MAX_INPUT_COUNT if input_counts is None else input_counts[index]
            struct.first_output = OUTPUT_COUNT * index
            first_input += struct.input_count
            self._describe_sharding(member, struct)
            self._describe_storage(member, struct)
        context = group.GroupView(
            member_count=len(members),
            members=ctypes.addressof(self._structs),
            step_record=0 if spec.phase is Phase.PREFETCH else communicator.step_record_address,
            is_counting=spec.phase is Phase.ACCESS_COUNTS,
            is_local=all(struct.is_replicated for struct in self._structs),
            accesses_storage=spec.phase in _ACCESS_KERNELS,
        )
        function = _FUNCTIONS[spec.phase]
        super().__init__(function, context, communicator.rank, communicator.size, communicator.buffer_functions)
        if spec.phase is Phase.PREFETCH:
            assert communicator.plan_cache is not None
            self.max_pending_count = 2 * (spec.depth + _EXTRA_BATCH_COUNT)
            communicator.plan_cache.register_kernel(self)

    def _keep_array(self, array: np.ndarray) -> Address:
        self._referenced.append(array)
        return int(array.ctypes.data)

    def _describe_sharding(self, member: KernelMember, struct: StructView) -> None:
        spec = self._spec
        sends_gradients = spec.phase in (Phase.UPDATE, Phase.GRADIENTS)
        needs_whole_rows = spec.needs_whole_rows or (spec.rule is not None and spec.rule.is_rowwise)
        routes = _build_routes(member, self._communicator.rank, self._communicator.size, needs_whole_rows)
        struct.routes = self._keep_array(routes)
        struct.dim = member.storage.layout.full_dim
        struct.is_row_sharded = member.sharding_spec.sharding is Sharding.ROW
        struct.is_replicated = member.sharding_spec.sharding is Sharding.REPLICATED
        struct.is_train = member.is_train
        struct.has_default_row = member.has_default_row
        if member.value_format is not None:
            # Gradients are never sent as float16, whose range the sum of a key's gradients may exceed.
            wire_format = BFLOAT16 if sends_gradients else member.value_format
            struct.downcast_function = get_downcast_address(wire_format)
            struct.upcast_function = get_upcast_address(wire_format)

    def _describe_storage(self, member: KernelMember, struct: StructView) -> None:
        spec = self._spec
        storage = member.storage
        if storage.has_device_cache and spec.phase in (Phase.LOOKUP, Phase.UPDATE):
            raise ValueError(f"table {storage.name!r} has a device cache, which phase {spec.phase.name} would bypass")
        struct.stored_dim = storage.dim
        struct.prepare_kernel, struct.storage_context = storage.kernels.bind(KernelId.PREPARE_BATCH)
        struct.update_counter = storage.kernels.update_counter_address
        if spec.phase in _ACCESS_KERNELS:
            struct.access_kernel = storage.kernels.bind(_ACCESS_KERNELS[spec.phase]).function_address
        if spec.phase is Phase.LOOKUP:
            options = np.array([_get_access_mode(member), OutputFormat.FLOAT32], np.int64)
            struct.access_options = self._keep_array(options)
            struct.missing_row_marker = self._keep_array(get_missing_row_marker(storage, member.has_default_row))
        if spec.phase is Phase.UPDATE:
            assert spec.rule is not None
            struct.access_options = self._keep_array(build_update_options(spec.rule, is_summed=False))
        if spec.phase is Phase.PREFETCH and member.is_train and (storage.has_ssd_tier or storage.has_device_cache):
            self._referenced.append(_make_prefetch_callback(member, spec.depth))
            struct.prefetch_function = get_ctypes_address(self._referenced[-1])
        plan_cache = self._communicator.plan_cache
        if plan_cache is not None and member.lookup_name:
            struct.plan_cache = plan_cache.address
            struct.plan_queue = plan_cache.get_queue_address(member.lookup_name)

    def handle_report(self, report: StructView, received_byte_counts: List[int]) -> None:
        storage = self.members[report.member_index].storage
        if report.status == group.UNEXPECTED_SEGMENT:
            raise RuntimeError("another rank runs a lookup that this one does not. All ranks must run the same ops")
        if report.status == group.INVALID_MESSAGE:
            raise RuntimeError(
                f"the message of rank {report.actual} does not match this rank's op for table {storage.name!r}. "
                "All ranks must run the same ops"
            )
        storage.kernels.report_error(KernelError(storage.name, report.status, report.actual, report.expected))

    def run_members(
        self, inputs: Sequence[MemberInputs], rows_outputs: Sequence[Optional[np.ndarray]] = (), step: int = 0
    ) -> MemberResults:
        """Runs the phase as a generator of rounds, and returns each member's outputs.

        Args:
            inputs: Those of each member. Missing ones count as empty.
            rows_outputs: Arrays that receive the members' first outputs. By default they are allocated.
            step: Identifies the step, for access counts.
        """
        flat_inputs: List[np.ndarray] = []
        outputs: List[Output] = []
        first_type = np.int64 if self._spec.phase in (Phase.ACCESS_COUNTS, Phase.KEYS) else np.float32
        for index, (arrays, struct) in enumerate(zip(inputs, self._structs)):
            flat_inputs += [*(arrays or ()), *[EMPTY] * MAX_INPUT_COUNT][: struct.input_count]
            first_output = rows_outputs[index] if rows_outputs else None
            outputs += [first_type if first_output is None else first_output, np.int64]
        results = yield from self.run(flat_inputs, outputs, step)
        return [results[start : start + OUTPUT_COUNT] for start in range(0, len(results), OUTPUT_COUNT)]


def _get_access_mode(member: KernelMember) -> AccessMode:
    return AccessMode.TRAIN if member.is_train else AccessMode.EVALUATE


def look_up_through_storage(
    keys_kernel: GroupKernel,
    rows_kernel: GroupKernel,
    inputs: Sequence[MemberInputs],
    rows_outputs: Sequence[Optional[np.ndarray]],
    access_mode: Optional[AccessMode] = None,
) -> MemberResults:
    """Has the results and the messages of phase `LOOKUP`, but reads the rows with `TableStorage.gather_rows`.

    Args:
        keys_kernel: Phase `KEYS` of the members.
        rows_kernel: Their phase `ROWS`.
        inputs: As for `LOOKUP`, with all four of each member that takes part.
        rows_outputs: Receive each member's rows.
        access_mode: Overrides the mode that each member's `is_train` implies.
    """
    key_inputs = [arrays[:1] if arrays and not arrays[group.RECEIVED_KEYS_INPUT].size else None for arrays in inputs]
    key_outputs: List[Outputs] = [[None, None]] * len(inputs)
    if any(key_inputs):
        key_outputs = yield from keys_kernel.run_members(key_inputs)
    row_inputs: List[MemberInputs] = []
    for member, arrays, (new_plan, new_offsets) in zip(rows_kernel.members, inputs, key_outputs):
        if not arrays:
            row_inputs.append(None)
            continue
        send_plan, default_row, receive_plan, offsets = arrays
        if new_plan is not None and new_offsets is not None:
            receive_plan = new_plan
            offsets = new_offsets
        mode = _get_access_mode(member) if access_mode is None else access_mode
        marker = get_missing_row_marker(member.storage, member.has_default_row)
        requested_rows = member.storage.gather_rows(BatchPlan(receive_plan), mode, default_row=marker)
        row_inputs.append([send_plan, default_row, requested_rows, offsets])
    yield from rows_kernel.run_members(row_inputs, rows_outputs)
    return [[member_rows, new_plan] for member_rows, (new_plan, _) in zip(rows_outputs, key_outputs)]
