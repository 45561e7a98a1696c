"""The lookups of one batch, which share their messages in every phase of a step.

This is the interface between a front end and the sharded tables, and takes only NumPy arrays. A training step on rows
in host memory is:

1. `ShardedTable.prepare_send_plan` for each lookup and, optionally, `prefetch_keys`; both may run ahead of the step.
2. `start_access_counting`, for the tables that have a policy.
3. `start_lookup`, which gives one row per unique key.
4. `start_update`, which takes one gradient per unique key.

A front end that keeps rows on a device gathers and updates them itself. It replaces `start_lookup` with
`start_key_exchange` and `start_row_return`, and `start_update` with `start_gradient_exchange`.

A front end whose ops can call kernels uses `bind_phase` instead, and its steps then run no Python code.
"""

from typing import Callable, Dict, List, NamedTuple, Optional, Sequence, TypeVar, Union

import numpy as np

from mx_rec.distributed.collective_kernel import CallFunctions, Outputs
from mx_rec.distributed.collectives import Channel, Collective, DoneCallback
from mx_rec.distributed.group_kernel import (
    GroupKernel,
    KernelMember,
    MemberInputs,
    MemberResults,
    Phase,
    PhaseSpec,
    look_up_through_storage,
)
from mx_rec.distributed.sharded_table import ShardedTable
from mx_rec.native.call_frame import call_kernel
from mx_rec.numerics.update_rules import UpdateRule
from mx_rec.storage.batch_plan import BatchPlan
from mx_rec.storage.kernel_set import EMPTY, KernelBinding

_CHANNEL_NAME_PREFIXES = {
    Phase.PREFETCH: "the future keys for ",
    Phase.ACCESS_COUNTS: "the count for ",
    Phase.LOOKUP: "",
    Phase.KEYS: "the keys for ",
    Phase.ROWS: "",  # a lookup runs either LOOKUP or ROWS
    Phase.UPDATE: "the update of ",
    Phase.GRADIENTS: "the update of ",
}


class ReceivedKeys(NamedTuple):
    """The keys that all ranks have sent to this one for a lookup."""

    plan: BatchPlan  # the receive plan
    offsets: Sequence[int]  # where each rank's keys begin among the plan's ids, and where the last ones end


KeysCallback = Callable[[ReceivedKeys], None]

_Request = TypeVar("_Request")


class GroupMember(NamedTuple):
    """One lookup of a table."""

    table: ShardedTable
    name: str  # the same on all ranks, and unique among the lookups that may run at one time
    is_train: bool = True
    has_default_row: bool = False


class AccessCountRequest(NamedTuple):
    plan: BatchPlan
    clicks: np.ndarray  # one count per id, or empty
    timestamps: np.ndarray  # may be empty
    on_keys_received: KeysCallback


class LookupRequest(NamedTuple):
    plan: BatchPlan
    rows: np.ndarray  # the output: float32, of shape [plan.unique_count, dim]
    default_row: Optional[np.ndarray] = None  # for keys that have no row; None gives zeros
    received_keys: Optional[ReceivedKeys] = None  # from the access counting, which has then sent the keys already
    on_plan_received: Optional[Callable[[BatchPlan], None]] = None  # gets the receive plan once `rows` is filled


class KeyRequest(NamedTuple):
    plan: BatchPlan
    on_keys_received: KeysCallback


class RowReturnRequest(NamedTuple):
    plan: BatchPlan
    requested_rows: np.ndarray  # one per id of the receive plan; see `get_missing_row_marker`
    offsets: Sequence[int]  # of the `ReceivedKeys`
    rows: np.ndarray  # the output: one row per key of the send plan
    default_row: Optional[np.ndarray] = None


class UpdateRequest(NamedTuple):
    plan: BatchPlan
    gradients: np.ndarray  # float32, one per key of `plan`
    hyperparameters: np.ndarray  # float32: a scale for the gradients, followed by the rule's hyperparameters
    receive_plan: Optional[BatchPlan] = None  # of the lookup; without it, the keys are sent again


class GradientRequest(NamedTuple):
    plan: BatchPlan
    gradients: np.ndarray  # float32, one per key of `plan`
    on_gradients_received: Callable[[BatchPlan, np.ndarray], None]  # (receive plan, a gradient for each of its ids)
    receive_plan: Optional[BatchPlan] = None


def _as_array(values: Optional[np.ndarray], dtype: type) -> np.ndarray:
    return EMPTY if values is None else np.asarray(values, dtype)


def _get_lookup_inputs(request: LookupRequest) -> List[np.ndarray]:
    inputs = [request.plan.buffer, _as_array(request.default_row, np.float32)]
    if request.received_keys is None:
        return [*inputs, EMPTY, EMPTY]
    return [*inputs, request.received_keys.plan.buffer, np.array(request.received_keys.offsets, np.int64)]


def _get_row_return_inputs(request: RowReturnRequest) -> List[np.ndarray]:
    values = [_as_array(request.default_row, np.float32), _as_array(request.requested_rows, np.float32)]
    return [request.plan.buffer, *values, np.array(request.offsets, np.int64)]


def _get_gradient_inputs(
    plan: BatchPlan, gradients: np.ndarray, hyperparameters: Optional[np.ndarray], receive_plan: Optional[BatchPlan]
) -> List[np.ndarray]:
    values = [_as_array(gradients, np.float32), _as_array(hyperparameters, np.float32)]
    return [plan.buffer, *values, EMPTY if receive_plan is None else receive_plan.buffer]


def _pass_received_keys(request: Union[AccessCountRequest, KeyRequest], outputs: Outputs) -> None:
    plan, offsets = outputs
    assert plan is not None and offsets is not None
    request.on_keys_received(ReceivedKeys(BatchPlan(plan), offsets.tolist()))


def _pass_receive_plan(request: LookupRequest, outputs: Outputs) -> None:
    if request.on_plan_received is None:
        return
    if request.received_keys is not None:
        request.on_plan_received(request.received_keys.plan)
    elif outputs[1] is not None:
        request.on_plan_received(BatchPlan(outputs[1]))


def _pass_gradients(request: GradientRequest, outputs: Outputs) -> None:
    gradients, new_plan = outputs
    receive_plan = request.receive_plan if new_plan is None else BatchPlan(new_plan)
    assert gradients is not None and receive_plan is not None
    request.on_gradients_received(receive_plan, gradients)


def _pass_outputs(
    results: MemberResults,
    requests: Sequence[Optional[_Request]],
    on_outputs: Optional[Callable[[_Request, Outputs], None]] = None,
) -> Collective:
    for request, outputs in zip(requests, (yield from results)):
        if request is not None and on_outputs is not None:
            on_outputs(request, outputs)


class TableGroup:
    """Runs each phase of several lookups as one collective, with one message for each rank in each round.

    The `start_*` methods do not wait for other ranks; `wait_for_completion` makes them blocking. They take one request
    per member. A None excludes the member from this call, and must then be passed on all ranks. The requests' arrays
    must stay valid until `on_done` is called, and their callbacks run before it, possibly on another thread.

    Args:
        members: The lookups, in the same order on all ranks. All ranks must have called `ensure_declarations_match` on
            their tables before the first phase starts.
    """

    def __init__(self, members: Sequence[GroupMember]) -> None:
        self.members = tuple(members)
        self.communicator = self.members[0].table.communicator
        self._channels: Dict[Phase, Channel] = {}
        self._kernels: Dict[PhaseSpec, GroupKernel] = {}  # of the `start_*` methods
        self._prefetch_bindings: Dict[int, KernelBinding] = {}  # by depth

    @property
    def has_device_cache(self) -> bool:
        """Whether any member has one, so that `bind_phase` cannot run the phases `LOOKUP` and `UPDATE`."""
        return any(member.table.storage.has_device_cache for member in self.members)

    def get_channel(self, phase: Phase) -> Channel:
        """Returns the channel of a phase, to which a front end may attach the iterators that feed it.

        Args:
            phase: The phase.
        """
        if phase not in self._channels:
            suffix = f" and {len(self.members) - 1} more" if len(self.members) > 1 else ""
            channel = Channel(_CHANNEL_NAME_PREFIXES[phase] + self.members[0].name + suffix)
            if phase is Phase.LOOKUP and not any(member.is_train for member in self.members):
                channel.run_with_empty_input = self._serve_lookups
            self._channels[phase] = channel
        return self._channels[phase]

    def _create_kernel(self, spec: PhaseSpec, input_counts: Optional[Sequence[int]] = None) -> GroupKernel:
        has_plans = spec.phase not in (Phase.ROWS, Phase.UPDATE, Phase.GRADIENTS)
        members = [
            KernelMember(
                table.storage,
                table.sharding_spec,
                table.key_router.layout.value_format,
                name if has_plans else "",
                is_train,
                has_default_row,
            )
            for table, name, is_train, has_default_row in self.members
        ]
        return GroupKernel(self.communicator, members, spec, input_counts)

    def _get_kernel(self, spec: PhaseSpec) -> GroupKernel:
        if spec not in self._kernels:
            self._kernels[spec] = self._create_kernel(spec)
        return self._kernels[spec]

    def bind_phase(
        self, spec: PhaseSpec, input_counts: Sequence[int], call_functions: Optional[CallFunctions] = None
    ) -> KernelBinding:
        """Returns the kernel with which an op starts a phase; see `Communicator.bind_kernel`.

        Args:
            spec: The phase.
            input_counts: The number of the op's inputs that belong to each member. Each has `OUTPUT_COUNT` outputs.
            call_functions: Complete the op. `Phase.PREFETCH` has none.
        """
        kernel = self._create_kernel(spec, input_counts)
        return self.communicator.bind_kernel(self.get_channel(spec.phase), kernel, call_functions)

    def _look_up_rows(self, requests: Sequence[Optional[LookupRequest]]) -> Collective:
        inputs = [request and _get_lookup_inputs(request) for request in requests]
        rows = [request and request.rows for request in requests]
        if self.has_device_cache:
            keys_kernel = self._get_kernel(PhaseSpec(Phase.KEYS))
            results = look_up_through_storage(keys_kernel, self._get_kernel(PhaseSpec(Phase.ROWS)), inputs, rows)
        else:
            results = self._get_kernel(PhaseSpec(Phase.LOOKUP)).run_members(inputs, rows)
        return _pass_outputs(results, requests, _pass_receive_plan)

    def _serve_lookups(self) -> Collective:
        """Returns the evaluation lookup of a rank that has no ids, and only serves the other ranks."""
        plans = [member.table.prepare_send_plan(EMPTY) for member in self.members]
        return self._look_up_rows([LookupRequest(plan, np.empty(0, np.float32)) for plan in plans])

    def _start_phase(
        self,
        phase: Phase,
        requests: Sequence[object],
        collective: Collective,
        on_done: DoneCallback,
        step: Optional[int],
    ) -> None:
        if len(requests) != len(self.members):
            raise ValueError(f"requests must have one entry per member ({len(self.members)}), but has {len(requests)}")
        self.communicator.start_collective(self.get_channel(phase), collective, on_done, step)

    def prefetch_keys(self, batch_id: int, plans: Sequence[BatchPlan], depth: int) -> None:
        """Sends the keys of a future batch to their owners, who prepare for it. It never changes a result.

        Args:
            batch_id: Identifies the batch on all ranks.
            plans: The send plan of each member.
            depth: The number of batches that the caller runs ahead of the step.
        """
        if self.communicator.plan_cache is None:
            return
        if len(plans) != len(self.members):
            raise ValueError(f"plans must have one entry per member ({len(self.members)}), but has {len(plans)}")
        if depth not in self._prefetch_bindings:
            self._prefetch_bindings[depth] = self.bind_phase(PhaseSpec(Phase.PREFETCH, depth=depth), [1] * len(plans))
        inputs = [np.array([batch_id], np.int64), *(plan.buffer for plan in plans)]
        call_kernel(*self._prefetch_bindings[depth], inputs, EMPTY, 0)

    def start_access_counting(
        self, requests: Sequence[Optional[AccessCountRequest]], on_done: DoneCallback, step: int
    ) -> None:
        """Starts sending the keys with their shows and clicks, which the owners record for the tables' policies.

        Args:
            requests: One per member.
            on_done: Is called with the error, or with None.
            step: Identifies the step. All of a table's counts in one step advance its clock once.
        """
        inputs: List[MemberInputs] = [
            request
            and [request.plan.buffer, _as_array(request.clicks, np.int64), _as_array(request.timestamps, np.int64)]
            for request in requests
        ]
        results = self._get_kernel(PhaseSpec(Phase.ACCESS_COUNTS)).run_members(inputs, step=step)
        collective = _pass_outputs(results, requests, _pass_received_keys)
        self._start_phase(Phase.ACCESS_COUNTS, requests, collective, on_done, step)

    def start_lookup(
        self, requests: Sequence[Optional[LookupRequest]], on_done: DoneCallback, step: Optional[int] = None
    ) -> None:
        """Starts fetching a row for each unique key from its owner. A training lookup inserts the keys that are new.

        Args:
            requests: One per member.
            on_done: Is called with the error, or with None.
            step: Identifies the step.
        """
        self._start_phase(Phase.LOOKUP, requests, self._look_up_rows(requests), on_done, step)

    def start_key_exchange(
        self, requests: Sequence[Optional[KeyRequest]], on_done: DoneCallback, step: Optional[int] = None
    ) -> None:
        """Starts sending the keys to their owners, for a caller that then gathers the requested rows itself.

        Args:
            requests: One per member.
            on_done: Is called with the error, or with None.
            step: Identifies the step.
        """
        inputs = [request and [request.plan.buffer] for request in requests]
        results = self._get_kernel(PhaseSpec(Phase.KEYS)).run_members(inputs)
        self._start_phase(Phase.KEYS, requests, _pass_outputs(results, requests, _pass_received_keys), on_done, step)

    def start_row_return(
        self, requests: Sequence[Optional[RowReturnRequest]], on_done: DoneCallback, step: Optional[int] = None
    ) -> None:
        """Starts sending the rows that the caller has gathered to the ranks that have requested them.

        Args:
            requests: One per member.
            on_done: Is called with the error, or with None.
            step: Identifies the step.
        """
        inputs = [request and _get_row_return_inputs(request) for request in requests]
        rows = [request and request.rows for request in requests]
        results = self._get_kernel(PhaseSpec(Phase.ROWS)).run_members(inputs, rows)
        self._start_phase(Phase.ROWS, requests, _pass_outputs(results, requests), on_done, step)

    def start_update(
        self,
        requests: Sequence[Optional[UpdateRequest]],
        rule: UpdateRule,
        on_done: DoneCallback,
        step: Optional[int] = None,
    ) -> None:
        """Starts sending the gradients to their owners, who sum them over the ranks and apply `rule` once per key.

        Args:
            requests: One per member.
            rule: The update rule. It must have been passed to `register_update_rule` of each table's storage.
            on_done: Is called with the error, or with None.
            step: Identifies the step.
        """
        inputs = [request and _get_gradient_inputs(*request) for request in requests]
        results = self._get_kernel(PhaseSpec(Phase.UPDATE, rule)).run_members(inputs)
        self._start_phase(Phase.UPDATE, requests, _pass_outputs(results, requests), on_done, step)

    def start_gradient_exchange(
        self,
        requests: Sequence[Optional[GradientRequest]],
        needs_whole_rows: bool,
        on_done: DoneCallback,
        step: Optional[int] = None,
    ) -> None:
        """Starts sending the gradients to their owners, for a caller that then applies them itself.

        Args:
            requests: One per member.
            needs_whole_rows: Whether each holder of a table that is sharded by column receives all columns.
            on_done: Is called with the error, or with None.
            step: Identifies the step.
        """
        inputs = [
            request and _get_gradient_inputs(request.plan, request.gradients, None, request.receive_plan)
            for request in requests
        ]
        results = self._get_kernel(PhaseSpec(Phase.GRADIENTS, needs_whole_rows=needs_whole_rows)).run_members(inputs)
        self._start_phase(Phase.GRADIENTS, requests, _pass_outputs(results, requests, _pass_gradients), on_done, step)
