"""The ops that exchange keys, rows and gradients between a lookup and the ranks that own its keys.

Each runs one phase of a `TableGroup`, whose kernel defines its inputs and outputs.
"""

from typing import List, Optional, Sequence, Tuple

import numpy as np

from mx_rec.distributed.collectives import Channel, Collective
from mx_rec.distributed.group_kernel import Phase, PhaseSpec
from mx_rec.distributed.table_group import GroupMember
from mx_rec.numerics.update_rules import UpdateRule
from mx_rec.tf.ops.bridge import OpCall
from mx_rec.tf.ops.collective_fusion import build_fusable_op
from mx_rec.tf.ops.collective_ops import TableExchange, build_collective_op, build_exchange_op
from mx_rec.tf.ops.function_fusion import build_pending_op, is_fusing_function
from mx_rec.tf.ops.graph_state import GraphTable, get_graph_state
from mx_rec.tf.ops.placement import FetchSpec, UpdateSpec
from mx_rec.tf.types import Operation, Tensor, tf


def _build_row_exchange(
    op_type: str, phase: Phase, table: GraphTable, fetch: FetchSpec, received_inputs: Sequence[Tensor]
) -> List[Tensor]:
    member = GroupMember(table.sharded_table, fetch.name, fetch.is_train, fetch.default_row is not None)
    inputs = [fetch.plan]
    if fetch.default_row is not None or received_inputs:
        inputs += [tf.zeros([0]) if fetch.default_row is None else fetch.default_row, *received_inputs]
    return build_fusable_op(TableExchange(op_type, PhaseSpec(phase), member, inputs))


def build_lookup_exchange(table: GraphTable, fetch: FetchSpec) -> Tuple[Tensor, Optional[Tensor]]:
    """Returns one row per key, which the owners read on their hosts, and for a training lookup the receive plan."""
    rows, receive_plan = _build_row_exchange("MxRecExchangeRows", Phase.LOOKUP, table, fetch, fetch.count_outputs)
    if not fetch.is_train:
        return rows, None
    return rows, fetch.counted_plan if fetch.count_outputs else receive_plan


def build_key_exchange(table: GraphTable, fetch: FetchSpec) -> List[Tensor]:
    """Returns the receive plan of a training lookup, and the offset of each rank's keys in it."""
    member = GroupMember(table.sharded_table, fetch.name)
    return build_fusable_op(TableExchange("MxRecExchangeKeys", PhaseSpec(Phase.KEYS), member, [fetch.plan]))


def build_count_exchange(
    table: GraphTable, lookup_name: str, plan: Tensor, clicks: Tensor, timestamps: Tensor
) -> List[Tensor]:
    """Records a training lookup's accesses on the owners. Returns the same outputs as `build_key_exchange`."""
    member = GroupMember(table.sharded_table, lookup_name)
    spec = PhaseSpec(Phase.ACCESS_COUNTS)
    return build_fusable_op(TableExchange("MxRecExchangeCounts", spec, member, [plan, clicks, timestamps]))


def build_row_return(table: GraphTable, fetch: FetchSpec, requested_rows: Tensor, offsets: Tensor) -> Tensor:
    """Returns one row per key of the send plan, from each owner's `requested_rows`: one per id of its receive plan."""
    return _build_row_exchange("MxRecReturnRows", Phase.ROWS, table, fetch, [requested_rows, offsets])[0]


def _get_receive_plan(update: UpdateSpec) -> Optional[Tensor]:
    """Returns the receive plan of the update's lookup. Without one, the update sends its keys itself."""
    return get_graph_state().receive_plans.get(update.plan.op)


def _describe_gradient_exchange(update: UpdateSpec, spec: PhaseSpec) -> TableExchange:
    table = update.table
    inputs = [update.plan, update.gradient.values, update.hyperparameters]
    receive_plan = _get_receive_plan(update)
    if receive_plan is not None:
        inputs.append(receive_plan)
    member = GroupMember(table.sharded_table, get_graph_state().make_unique_name(f"table {table.name!r}"))
    return TableExchange("MxRecExchangeGradients", spec, member, inputs)


def build_owner_updates(updates: Sequence[UpdateSpec], rule: UpdateRule) -> List[Operation]:
    """Builds an op that sends the gradients to the owners, which apply them on their hosts. Returns it per table."""
    exchanges = [_describe_gradient_exchange(update, PhaseSpec(Phase.UPDATE, rule)) for update in updates]
    build_op = build_pending_op if is_fusing_function() else build_exchange_op
    return [outputs[0].op for outputs in build_op(exchanges)]


def build_gradient_exchange(updates: Sequence[UpdateSpec], needs_whole_rows: bool) -> List[Tuple[Tensor, Tensor]]:
    """Builds an op that sends the gradients to the owners.

    Args:
        updates: One per table.
        needs_whole_rows: Whether a rank that stores only some columns receives all of them.

    Returns:
        For each table, one gradient per id of its receive plan, and that plan.
    """
    spec = PhaseSpec(Phase.GRADIENTS, needs_whole_rows=needs_whole_rows)
    exchanges = [_describe_gradient_exchange(update, spec) for update in updates]
    results = []
    for update, (gradients, new_receive_plan) in zip(updates, build_exchange_op(exchanges)):
        receive_plan = _get_receive_plan(update)
        results.append((gradients, new_receive_plan if receive_plan is None else receive_plan))
    return results


def build_column_all_gather(table: GraphTable, local_columns: Tensor) -> Tensor:
    """Returns whole vectors of a table that is sharded by column, from each holder's columns of them."""
    sharded_table = table.sharded_table
    dim = table.dim

    def create_collective(call: OpCall) -> Collective:
        values = call.get_input(0, np.float32)
        whole_vectors = call.allocate_output(0, np.float32, (values.size // sharded_table.storage.dim, dim))
        return sharded_table.all_gather_columns(values, whole_vectors)

    channel = Channel(get_graph_state().make_unique_name(f"the working copy of table {table.name!r}"))
    return build_collective_op(
        "MxRecShareColumns", sharded_table.communicator, channel, create_collective, [local_columns], [tf.float32]
    )[0]
