"""Builds the ops that all ranks run together. Their handlers are never freed, so they must hold no tensor."""

import functools
import itertools
from typing import Callable, Dict, Iterable, List, NamedTuple, Optional, Sequence

import numpy as np

from mx_rec.distributed.collective_kernel import CollectiveKernel
from mx_rec.distributed.collectives import Channel, Collective, IteratorState, wait_for_completion
from mx_rec.distributed.communicator import Communicator
from mx_rec.distributed.group_kernel import OUTPUT_COUNT, Phase, PhaseSpec
from mx_rec.distributed.table_group import GroupMember, LookupRequest, ReceivedKeys, TableGroup
from mx_rec.storage.batch_plan import BatchPlan
from mx_rec.tf.internals.control_flow import is_branch_function
from mx_rec.tf.internals.graphs import get_creation_index, is_session_function
from mx_rec.tf.ops.bridge import Check, Handler, KernelFactory, OpCall, get_call_functions
from mx_rec.tf.ops.graph_state import GraphState, get_graph_state
from mx_rec.tf.ops.op_builder import build_deferred_op, build_host_identities
from mx_rec.tf.types import DType, Operation, Tensor, TensorLike, tf

# Prepares the iterator of a `get_next` op for feeding collectives, and returns its state. It returns None for an
# iterator that cannot be tracked.
IteratorTracker = Callable[[GraphState, Operation, Communicator], Optional[IteratorState]]

# Is called before the op of a channel is built, which may be inside a branch.
BranchListener = Callable[[Communicator, Channel], None]

_iterator_tracker: Optional[IteratorTracker] = None
_branch_listener: Optional[BranchListener] = None


class ChannelRegistry:
    """The graph component that records the collective ops.

    Attributes:
        channels: By op.
        branch_ops: The collective ops in the branch functions of a `tf.cond`, at any depth, by the op that compares
            its predicate.
    """

    def __init__(self) -> None:
        self.channels: Dict[Operation, Channel] = {}
        self.branch_ops: Dict[Operation, List[Operation]] = {}

    def find_collective_ops(self, ops: Iterable[Operation]) -> List[Operation]:
        """Returns the collective ops among `ops`, and those in the branch functions that they select."""
        return [found for op in ops if op in self.channels for found in (*self.branch_ops.get(op, ()), op)]


def set_iterator_tracker(tracker: IteratorTracker) -> None:
    """Sets the function that connects an iterator's end of data to the collectives that it feeds. `init` calls this."""
    global _iterator_tracker
    _iterator_tracker = tracker


def set_branch_listener(listener: BranchListener) -> None:
    """Sets the function that makes the ranks agree on the branch that contains a collective. `init` calls this."""
    global _branch_listener
    _branch_listener = listener


def _track_iterators(communicator: Communicator, inputs: Sequence[Tensor]) -> List[IteratorState]:
    assert _iterator_tracker is not None, "init() has not set the iterator tracker"
    graph_state = get_graph_state()
    get_next_ops = sorted(graph_state.find_get_next_ops(inputs), key=get_creation_index)
    iterators = [_iterator_tracker(graph_state, op, communicator) for op in get_next_ops]
    return [iterator for iterator in iterators if iterator is not None]


def _build_channel_op(
    op_type: str,
    communicator: Communicator,
    channel: Channel,
    handler: Handler,
    inputs: Sequence[TensorLike],
    output_types: Sequence[DType],
    checks: Sequence[Check],
    create_kernel: Optional[KernelFactory] = None,
) -> List[Tensor]:
    graph = tf.get_default_graph()
    if is_session_function(graph) and not is_branch_function(graph):
        raise ValueError(
            f"{channel.name} is built inside a function of a graph (tf.function, tf.while_loop or Dataset.map), "
            "but all ranks must run it once per step; build it outside"
        )
    assert _branch_listener is not None, "init() has not set the branch listener"
    _branch_listener(communicator, channel)
    tensors = build_host_identities(inputs)
    channel.attach_iterators(_track_iterators(communicator, tensors))
    outputs = build_deferred_op(op_type, handler, tensors, output_types, checks, create_kernel)
    get_graph_state().get_component(ChannelRegistry).channels[outputs[0].op] = channel
    return outputs


def _create_failing_collective(error: Exception) -> Collective:
    yield from ()
    raise error


def _fail_collective(communicator: Communicator, channel: Channel, error: Exception, call: OpCall) -> None:
    """Fails a run that could not start, in such a way that the other ranks are notified."""
    communicator.start_collective(channel, _create_failing_collective(error), call.finish, call.step_id)


def make_failing_handler(communicator: Communicator, channel: Channel, message: str) -> Handler:
    """Returns a synchronous handler that raises a RuntimeError with `message`, and fails all pending collectives."""

    def fail_run(call: OpCall) -> None:
        collective = _create_failing_collective(RuntimeError(message))
        wait_for_completion(lambda on_done: communicator.start_collective(channel, collective, on_done, call.step_id))

    return fail_run


def _make_fallback_handler(communicator: Communicator, channel: Channel) -> Handler:
    """Returns the handler of an op whose kernel could not start. If the communicator has stopped, that raises."""
    return lambda call: _fail_collective(communicator, channel, MemoryError("mx_rec ran out of memory"), call)


def build_collective_op(
    op_type: str,
    communicator: Communicator,
    channel: Channel,
    create_collective: Callable[[OpCall], Collective],
    inputs: Sequence[TensorLike],
    output_types: Sequence[DType],
    checks: Sequence[Check] = (),
) -> List[Tensor]:
    """Builds an op that runs one collective, and returns its outputs.

    Args:
        op_type: Its TensorFlow type.
        communicator: Runs the collective.
        channel: Matches it across the ranks.
        create_collective: Returns the collective for one run, which reads the call's inputs and fills its outputs.
        inputs: Tensors, or values to convert.
        output_types: The dtypes of its outputs.
        checks: See `OpBinding`.
    """

    def start_collective(call: OpCall) -> None:
        communicator.start_collective(channel, create_collective(call), call.finish, call.step_id)

    return _build_channel_op(op_type, communicator, channel, start_collective, inputs, output_types, checks)


def build_kernel_collective_op(
    op_type: str,
    communicator: Communicator,
    channel: Channel,
    kernel: CollectiveKernel,
    inputs: Sequence[TensorLike],
    output_types: Sequence[DType],
    checks: Sequence[Check] = (),
) -> List[Tensor]:
    """Like `build_collective_op`, for an op that runs `kernel` without Python."""
    bind_kernel = functools.partial(communicator.bind_kernel, channel, kernel, get_call_functions())
    handler = _make_fallback_handler(communicator, channel)
    return _build_channel_op(op_type, communicator, channel, handler, inputs, output_types, checks, bind_kernel)


class TableExchange(NamedTuple):
    """One table's part in a phase of a `TableGroup`. It may share its op and its messages with those of other tables.

    Attributes:
        op_type: The TensorFlow type of the op.
        spec: The phase.
        member: The table, and the name of its lookup or update.
        inputs: Those of the phase's kernel. In a shared op they are empty if the run does not need this member.
    """

    op_type: str
    spec: PhaseSpec
    member: GroupMember
    inputs: Sequence[TensorLike]


def _create_lookup_request(
    call: OpCall, member: GroupMember, input_indices: range, first_output: int
) -> Optional[LookupRequest]:
    plan_index = input_indices[0]
    received_indices = input_indices[2:]
    if not call.get_input(plan_index, np.int64).size:
        return None
    plan = BatchPlan(call.get_input(plan_index, np.int64))
    rows = call.allocate_output(first_output, np.float32, (plan.unique_count, member.table.key_router.dim))
    default_row = call.get_input(input_indices[1], np.float32) if member.has_default_row else None
    if received_indices:
        receive_plan, offsets = (call.get_input(index, np.int64) for index in received_indices)
        return LookupRequest(plan, rows, default_row, ReceivedKeys(BatchPlan(receive_plan), offsets.tolist()))

    def output_receive_plan(new_plan: BatchPlan) -> None:
        call.allocate_output(first_output + 1, np.int64, new_plan.buffer.shape)[:] = new_plan.buffer

    return LookupRequest(plan, rows, default_row, on_plan_received=output_receive_plan)


def _start_lookup_in_python(group: TableGroup, input_counts: Sequence[int], call: OpCall) -> None:
    """Starts the lookups of a group with a device cache, which only Python code can read."""
    offsets = [0, *itertools.accumulate(input_counts)]
    try:
        requests = [
            _create_lookup_request(call, member, range(offsets[index], offsets[index + 1]), OUTPUT_COUNT * index)
            for index, member in enumerate(group.members)
        ]
    except Exception as error:  # such as a failed allocation
        _fail_collective(group.communicator, group.get_channel(Phase.LOOKUP), error, call)
    else:
        group.start_lookup(requests, call.finish, call.step_id)


def build_exchange_op(exchanges: Sequence[TableExchange]) -> List[List[Tensor]]:
    """Builds one op for `exchanges`, which are all of the same phase. Returns the two outputs of each."""
    group = TableGroup([exchange.member for exchange in exchanges])
    spec = exchanges[0].spec
    channel = group.get_channel(spec.phase)
    input_counts = [len(exchange.inputs) for exchange in exchanges]
    create_kernel: Optional[KernelFactory] = None
    handler = _make_fallback_handler(group.communicator, channel)
    if spec.phase is Phase.LOOKUP and group.has_device_cache:
        handler = functools.partial(_start_lookup_in_python, group, input_counts)
    else:
        create_kernel = functools.partial(group.bind_phase, spec, input_counts, get_call_functions())
    first_type = tf.int64 if spec.phase in (Phase.ACCESS_COUNTS, Phase.KEYS) else tf.float32
    outputs = _build_channel_op(
        exchanges[0].op_type,
        group.communicator,
        channel,
        handler,
        [tensor for exchange in exchanges for tensor in exchange.inputs],
        [first_type, tf.int64] * len(exchanges),
        [member.table.ensure_declarations_match for member in group.members],
        create_kernel,
    )
    return [outputs[start : start + OUTPUT_COUNT] for start in range(0, len(outputs), OUTPUT_COUNT)]
