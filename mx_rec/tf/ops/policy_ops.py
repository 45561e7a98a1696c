"""The ops that a policy adds to a step: access counting before the fetch, and the key limit after the update."""

import weakref
from typing import List, NamedTuple, Optional, Tuple

from mx_rec.distributed.collectives import Channel, run_locally
from mx_rec.storage.kernel_set import KernelId
from mx_rec.tf.constants import ASCEND_TIMESTAMP
from mx_rec.tf.internals.graphs import host_scope
from mx_rec.tf.ops.bridge import Check, OpBinding, OpCall, OpMode
from mx_rec.tf.ops.collective_ops import build_collective_op
from mx_rec.tf.ops.exchange_ops import build_count_exchange
from mx_rec.tf.ops.graph_state import CountOps, GraphTable, get_graph_state
from mx_rec.tf.ops.op_builder import build_op
from mx_rec.tf.types import Operation, Tensor, tf


class AccessData(NamedTuple):
    """What a training lookup passes to a policy, besides its ids."""

    clicks: Optional[Tensor]  # one per id
    timestamps: Optional[Tensor]


def find_collected_timestamps(ids: Tensor) -> Optional[Tensor]:
    """Returns the tensor in the ASCEND_TIMESTAMP collection that comes from the same batch as `ids`, or from none.

    Ids that come from no dataset take the collection's only tensor.

    Raises:
        ValueError: If the collection is not empty, but has no such tensor or several.
    """
    graph_state = get_graph_state(ids.graph)
    collected = ids.graph.get_collection(ASCEND_TIMESTAMP)
    id_sources = graph_state.find_get_next_ops([ids])
    matches = [tensor for tensor in collected if graph_state.find_get_next_ops([tensor]) & id_sources]
    if not matches:
        matches = [tensor for tensor in collected if not graph_state.find_get_next_ops([tensor])]
    if not matches and not id_sources:
        matches = collected
    if collected and len({tensor.name for tensor in matches}) != 1:
        raise ValueError(
            f"the {ASCEND_TIMESTAMP} collection must hold one tensor from the batch of {ids.name!r}, but holds "
            f"{collected}; or pass timestamps= to sparse_lookup"
        )
    return matches[0] if matches else None


def make_late_timestamps_check(ids: Tensor) -> Check:
    """Returns a check that raises if timestamps for `ids` were collected after their lookup was built."""
    reference = weakref.ref(ids.op)
    output_index = ids.value_index

    def check_has_no_timestamps() -> None:
        op = reference()
        if op is not None and find_collected_timestamps(op.outputs[output_index]) is not None:
            raise RuntimeError(f"add timestamps to the {ASCEND_TIMESTAMP} collection before calling sparse_lookup")

    return check_has_no_timestamps


def build_count(
    table: GraphTable, lookup_name: str, plan: Tensor, access_data: AccessData
) -> Tuple[CountOps, List[Tensor]]:
    """Builds the ops that record a training lookup's accesses. Also returns `FetchSpec.count_outputs`."""
    assert table.storage.key_metadata is not None
    empty = tf.zeros([0], tf.int64)
    clicks = empty if access_data.clicks is None else access_data.clicks
    timestamps = empty if access_data.timestamps is None else access_data.timestamps
    if table.is_distributed:
        outputs = build_count_exchange(table, lookup_name, plan, clicks, timestamps)
        count_op = outputs[0].op
    else:
        binding = OpBinding(table.storage, KernelId.RECORD_ACCESSES)
        count_op = build_op("MxRecCount", OpMode.KERNEL, binding, [plan, empty, clicks, timestamps], [])
        outputs = [plan]
    with tf.control_dependencies([count_op]), host_scope():
        counted_plan = tf.identity(outputs[0], name="before_fetch")
    return CountOps(count_op, counted_plan.op), [counted_plan, *outputs[1:]]


def build_key_limit(table: GraphTable, update_op: Operation) -> Operation:
    """Returns an op that runs after `update_op`, and evicts the keys beyond the policy's limit."""
    sharded_table = table.sharded_table

    def enforce_locally(_: OpCall) -> None:
        run_locally(sharded_table.enforce_key_limit())

    with tf.control_dependencies([update_op]):
        if table.storage.layout.owner_count > 1:
            channel = Channel(get_graph_state().make_unique_name(f"the key limit of table {table.storage.name!r}"))
            return build_collective_op(
                "MxRecExchangeKeyLimit",
                sharded_table.communicator,
                channel,
                lambda _: sharded_table.enforce_key_limit(),
                inputs=[0],
                output_types=[tf.int64],
            )[0].op
        if table.device_variable is not None:
            return table.device_variable.build_cache_op("MxRecDeviceKeyLimit", enforce_locally, [0])[0].op
        return build_op("MxRecKeyLimit", OpMode.HANDLER, OpBinding(handler=enforce_locally), [], [])
