"""Copies the rows and optimizer state of a step's keys into tensors for a user-written optimizer, and writes them back.

Handlers are never freed, so they must hold no tensor.
"""

from typing import List, NamedTuple, Sequence

import numpy as np

from mx_rec.config import Sharding
from mx_rec.storage.batch_plan import BatchPlan
from mx_rec.tf.internals.graphs import host_scope
from mx_rec.tf.ops.bridge import OpCall
from mx_rec.tf.ops.exchange_ops import build_column_all_gather, build_gradient_exchange
from mx_rec.tf.ops.graph_state import GraphTable
from mx_rec.tf.ops.host_placement import build_host_gradient_sums
from mx_rec.tf.ops.run_order import delay_update
from mx_rec.tf.ops.table_ops import complete_update, create_update_spec, get_placement
from mx_rec.tf.types import IndexedSlices, Operation, Tensor, tf


class WorkingCopy(NamedTuple):
    """The values that this rank updates in one step.

    Attributes:
        plan: Of the keys that this rank owns.
        keys: Those of them that are admitted and are not padding.
        gradients: One per key, summed over the ranks.
        vectors: The rows, followed by each vector of the optimizer state.
    """

    plan: Tensor
    keys: Tensor
    gradients: Tensor
    vectors: List[Tensor]


def _is_sharded_by_column(table: GraphTable) -> bool:
    return table.is_distributed and table.sharded_table.sharding_spec.sharding is Sharding.COLUMN


def build_working_copy(table: GraphTable, gradient: IndexedSlices, vector_count: int) -> WorkingCopy:
    """Builds the ops that read the values of the keys in `gradient`.

    The vectors are whole even if the table is sharded by column, because an optimizer may use a row's norm.

    Args:
        table: The table to update.
        gradient: Float32 values, with keys as their indices.
        vector_count: One for the row, plus the optimizer's state vectors.
    """
    storage = table.storage
    dim = table.dim
    update = create_update_spec(table, gradient, 0.0)
    plan = update.plan
    sums = update.gradient.values
    if table.is_distributed:
        received_gradients, plan = build_gradient_exchange([update], needs_whole_rows=True)[0]
        sums = build_host_gradient_sums(table, plan, received_gradients)

    def gather_values(call: OpCall) -> None:
        batch_plan = BatchPlan(call.get_input(0, np.int64))
        gradients = call.get_input(1, np.float32)
        if gradients.size != batch_plan.unique_count * dim:
            raise ValueError(f"table {storage.name!r} got {gradients.size} values for {batch_plan.unique_count} keys")
        is_updatable, values = storage.gather_for_update(batch_plan, vector_count)
        selection = slice(None) if is_updatable.all() else is_updatable
        call.set_outputs(batch_plan.keys[selection], gradients.reshape(-1, dim)[selection], values[selection])

    with delay_update(), tf.control_dependencies(update.gradient.indices.op.control_inputs):
        keys, key_gradients, key_values = get_placement(table).build_storage_op(
            table, "MxRecGatherValues", gather_values, [plan, sums], [tf.int64, tf.float32, tf.float32]
        )
    if _is_sharded_by_column(table):
        key_values = tf.reshape(build_column_all_gather(table, key_values), [-1, vector_count * dim])
    key_gradients.set_shape([None, dim])
    key_values.set_shape([None, vector_count * dim])
    return WorkingCopy(plan, keys, key_gradients, tf.split(key_values, vector_count, 1))


def build_write_back(table: GraphTable, copy: WorkingCopy, vectors: Sequence[Tensor]) -> Operation:
    """Returns an op that stores `vectors`, the updated `copy.vectors`, in `table`."""
    storage = table.storage
    width = len(vectors) * storage.dim

    def scatter_values(call: OpCall) -> None:
        keys = call.get_input(1, np.int64)
        values = call.get_input(2, np.float32).reshape(keys.size, width)
        storage.scatter_updated_values(BatchPlan(call.get_input(0, np.int64)), keys, values)

    with host_scope():
        if _is_sharded_by_column(table):
            columns = storage.layout.columns
            vectors = [vector[:, columns.start : columns.stop] for vector in vectors]
        inputs = [copy.plan, copy.keys, tf.concat(list(vectors), 1)]
        outputs = get_placement(table).build_storage_op(table, "MxRecScatterValues", scatter_values, inputs, [tf.int64])
        return complete_update(table, outputs[0].op)
