"""The fetch and the update for rows in host memory, as native kernels."""

from typing import List, Optional, Sequence

from mx_rec.numerics.update_rules import UpdateRule
from mx_rec.storage.batch_plan import AccessMode, OutputFormat
from mx_rec.storage.kernel_set import KernelFeature, KernelId, build_update_options
from mx_rec.tf.ops.bridge import Handler, OpBinding, OpMode
from mx_rec.tf.ops.exchange_ops import build_lookup_exchange, build_owner_updates
from mx_rec.tf.ops.gradient_order import wait_for_fetch
from mx_rec.tf.ops.graph_state import GraphTable, get_graph_state
from mx_rec.tf.ops.op_builder import build_kernel_op, build_op
from mx_rec.tf.ops.placement import FetchOps, FetchSpec, Placement, UpdateSpec
from mx_rec.tf.ops.pooling import Bags, Combiner, normalize_sums
from mx_rec.tf.ops.tracing import attach_gradient, forbid_second_derivative
from mx_rec.tf.types import DType, Operation, Tensor, tf


def get_host_plan_inputs(ids: Tensor, bags: Optional[Bags]) -> List[Tensor]:
    """Returns the tensors from which a plan is made under host placement, where the kernels pool the rows."""
    return [ids] if bags is None else [ids, bags.row_splits, bags.shape]


def _get_weights(bags: Optional[Bags]) -> List[Tensor]:
    """Returns a list that is empty or has the pooling weights."""
    return [] if bags is None or bags.weights is None else [bags.weights]


def _build_weight_inputs(bags: Optional[Bags]) -> List[Tensor]:
    """Returns `_get_weights` bitcast to integers, through which no gradient flows."""
    return [tf.bitcast(weights, tf.int32) for weights in _get_weights(bags)]


def _build_gather_options(access_mode: AccessMode, output_format: OutputFormat) -> Tensor:
    return tf.constant([int(access_mode), int(output_format)], tf.int64)


def build_host_gradient_sums(table: GraphTable, plan: Tensor, gradients: Tensor, bags: Optional[Bags] = None) -> Tensor:
    """Returns one float32 gradient per key of `plan`, from `gradients` with one per id or per bag."""
    # The kernel's third input has the pooling weights, or marks 16-bit gradients.
    extra_inputs = _build_weight_inputs(bags) if gradients.dtype == tf.float32 else [0]
    if extra_inputs:
        table.key_router.kernels.enable_feature(KernelFeature.SCALED_SUM)
    op_type = "MxRecScaledSum" if extra_inputs else "MxRecSum"
    inputs = [plan, gradients, *extra_inputs]
    sums = build_kernel_op(op_type, table.key_router, KernelId.SUM_GRADIENTS, inputs, tf.float32)
    return forbid_second_derivative(sums, _get_weights(bags))


def _build_local_update(update: UpdateSpec, rule: UpdateRule) -> Operation:
    sums = update.gradient.values
    # If the sums are unmodified, the update kernel computes them itself, and applies each while it is in the CPU cache.
    is_fused = sums.op.type == "MxRecSum" and sums.op.inputs[0] is update.plan
    if is_fused:
        sums.graph.prevent_feeding(sums)
    with tf.control_dependencies((sums if is_fused else update.gradient.indices).op.control_inputs):
        gradients = sums.op.inputs[1] if is_fused else sums
        inputs = [update.plan, gradients, update.hyperparameters, build_update_options(rule, is_summed=not is_fused)]
        binding = OpBinding(update.table.storage, KernelId.APPLY_GRADIENTS)
        return build_op("MxRecUpdate", OpMode.KERNEL, binding, inputs, [])


class HostPlacement(Placement):
    """Rows are in host memory. With one rank, a step runs no Python code."""

    def get_plan_inputs(self, ids: Tensor, bags: Optional[Bags]) -> List[Tensor]:
        return get_host_plan_inputs(ids, bags)

    def build_fetch(self, table: GraphTable, fetch: FetchSpec) -> FetchOps:
        default_row = tf.zeros([0]) if fetch.default_row is None else fetch.default_row
        weight_inputs = _build_weight_inputs(fetch.bags)
        dtype = table.dtype if fetch.bags is None else tf.float32
        output_format = OutputFormat.FLOAT32 if dtype == tf.float32 else OutputFormat.FLOAT16
        if fetch.bags is not None:
            table.key_router.kernels.enable_feature(KernelFeature.POOLING)

        rows_by_key = None
        receive_plan = None
        if table.is_distributed:
            rows_by_key, receive_plan = build_lookup_exchange(table, fetch)
        elif weight_inputs:  # their gradient needs the rows from before the update
            table.storage.kernels.enable_feature(KernelFeature.PER_KEY_OUTPUT)
            inputs = [fetch.counted_plan, _build_gather_options(fetch.access_mode, OutputFormat.PER_KEY), default_row]
            rows_by_key = build_kernel_op("MxRecRows", table.storage, KernelId.GATHER_ROWS, inputs, tf.float32)

        if rows_by_key is None:
            inputs = [fetch.counted_plan, _build_gather_options(fetch.access_mode, output_format), default_row]
        else:
            options = _build_gather_options(AccessMode.EXPAND, output_format)
            inputs = [fetch.plan, options, default_row, rows_by_key, *weight_inputs]
        binding = OpBinding(table.key_router, KernelId.GATHER_ROWS, ignored_input_count=1)
        op = build_op("MxRecFetch", OpMode.KERNEL, binding, [*inputs, table.gradient_sink], [dtype])
        return FetchOps(op, binding, receive_plan)

    def build_pooling(self, table: GraphTable, fetched: Tensor, ids: Tensor, bags: Bags, plan: Tensor) -> Tensor:
        # The fetch has already summed each bag.
        if bags.weights is not None:
            return normalize_sums(attach_gradient("MxRecWeighted", fetched, [bags.weights]), ids, bags)
        if bags.combiner is Combiner.SUM:
            return fetched
        bag_sizes = build_kernel_op("MxRecBagSizes", table.key_router, KernelId.BAG_SIZES, [plan], tf.float32)
        return normalize_sums(fetched, ids, bags, bag_sizes)

    def build_gradient_sums(
        self, table: GraphTable, plan: Tensor, keys: Tensor, gradients: Tensor, bags: Optional[Bags]
    ) -> Tensor:
        return build_host_gradient_sums(table, plan, gradients, bags)

    def build_updates(self, updates: Sequence[UpdateSpec], rule: UpdateRule) -> List[Operation]:
        if updates[0].table.is_distributed:
            return build_owner_updates(updates, rule)
        return [_build_local_update(update, rule) for update in updates]

    def build_storage_op(
        self, table: GraphTable, op_type: str, handler: Handler, inputs: Sequence[Tensor], output_types: Sequence[DType]
    ) -> List[Tensor]:
        return list(build_op(op_type, OpMode.HANDLER, OpBinding(handler=handler), inputs, output_types).outputs)


@tf.RegisterGradient("MxRecWeighted")
def _build_weighted_sum_gradients(op: Operation, gradient: Tensor, _: object) -> List[Tensor]:
    """Passes `gradient` on to the fetch, and computes the gradient of the pooling weights."""
    fetch_op = op.inputs[0].op
    gradient = tf.convert_to_tensor(gradient)
    table = get_graph_state(op.graph).lookups[fetch_op].table
    plan = fetch_op.inputs[0]
    rows_by_key = fetch_op.inputs[3]
    with wait_for_fetch(fetch_op):
        inputs = [plan, rows_by_key, gradient]
        weight_gradients = build_kernel_op(
            "MxRecWeightGradients", table.key_router, KernelId.WEIGHT_GRADIENTS, inputs, tf.float32
        )
    weight_gradients.set_shape([None])
    return [gradient, forbid_second_derivative(weight_gradients, [table.gradient_sink])]
