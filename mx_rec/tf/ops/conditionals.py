"""Makes the ranks compare the predicate of each `tf.cond` that contains a collective, before they enter a branch.

Runs of a collective are matched in order. Without the comparison, a rank that skipped a branch would pair its next run
of that branch with an earlier step of another rank.
"""

import functools
from typing import Any, Callable, Sequence, Set

import numpy as np

from mx_rec.distributed.collectives import Channel, bind_batch_check
from mx_rec.distributed.communicator import Communicator
from mx_rec.runtime.context import get_runtime
from mx_rec.tf.internals.control_flow import find_enclosing_cond_v1, is_branch_function
from mx_rec.tf.internals.graphs import host_scope
from mx_rec.tf.ops.bridge import OpBinding, OpMode
from mx_rec.tf.ops.collective_ops import ChannelRegistry, build_kernel_collective_op, make_failing_handler
from mx_rec.tf.ops.graph_state import get_graph_state
from mx_rec.tf.ops.op_builder import build_op
from mx_rec.tf.types import Graph, Operation, Structure, Tensor, tf


class _ComparedPredicates:
    """The graph component with the predicate op of each `tf.cond` of version 1 that already has a comparison."""

    def __init__(self) -> None:
        self.ops: Set[Operation] = set()


def _build_comparison(
    communicator: Communicator, predicate: Tensor, inner_name: str, branch_ops: Sequence[Operation] = ()
) -> Tensor:
    """Returns the value of `predicate`, from ops that fail on all ranks unless it is equal on all.

    Args:
        communicator: Runs the comparison.
        predicate: A boolean, or the index of a branch.
        inner_name: The name of a channel in one of the branches, for error messages.
        branch_ops: The collective ops in the branches, if those are functions.
    """
    graph_state = get_graph_state()
    registry = graph_state.get_component(ChannelRegistry)
    empty = np.empty(0, np.int64)
    kernel = communicator.create_all_reduce_kernel(empty.dtype, "max")
    # A rank without data has no predicate. The collectives in the branch decide whether the other ranks continue.
    kernel.set_skips_empty_parts(True)
    channel = Channel(
        graph_state.make_unique_name("the comparison of a tf.cond predicate"),
        run_with_empty_input=functools.partial(kernel.reduce_array, empty, empty),
    )
    message = (
        f"the ranks take different branches of a tf.cond that contains {inner_name}; its predicate "
        f"{predicate.name!r} must be equal on all ranks, so compute it from the result of an allreduce"
    )
    with tf.name_scope("compare_predicate"), host_scope():
        index = tf.reshape(tf.cast(predicate, tf.int64), [])
        (maxima,) = build_kernel_collective_op(
            "MxRecComparePredicate", communicator, channel, kernel, [tf.stack([index, -index])], [tf.int64]
        )
        max_index, negated_min_index = tf.unstack(maxima, 2)
        # The handler runs only if the op's input is false.
        binding = OpBinding(
            handler=make_failing_handler(communicator, channel, message), create_kernel=bind_batch_check
        )
        check_op = build_op(
            "MxRecCheckPredicate", OpMode.KERNEL, binding, [tf.equal(max_index, -negated_min_index)], []
        )
        with tf.control_dependencies([check_op]):
            common_predicate = tf.reshape(tf.cast(max_index, predicate.dtype.base_dtype), [])
    registry.branch_ops[maxima.op] = list(branch_ops)
    for op in branch_ops:  # they depend on the predicate, which is not among their ancestors
        inner_channel = registry.channels[op]
        inner_channel.attach_iterators([*inner_channel.iterators, *channel.iterators])
    return common_predicate


def compare_enclosing_predicate(communicator: Communicator, channel: Channel) -> None:
    """Adds the comparison to the `tf.cond` of version 1, if any, in which the op of `channel` is being built."""
    cond = find_enclosing_cond_v1()
    compared_ops = get_graph_state().get_component(_ComparedPredicates).ops
    if cond is None or cond.predicate_op in compared_ops:
        return
    compared_ops.add(cond.predicate_op)
    with cond.enter_outer_scope():
        cond.replace_predicate(_build_comparison(communicator, cond.predicate_op.inputs[0], channel.name))


def _compare_if_needed(predicate: Tensor, branches: Sequence[Graph]) -> Tensor:
    """Returns `predicate`, which passes through a comparison if one of the functions `branches` has a collective."""
    if not any(map(is_branch_function, branches)):
        return predicate
    registry = get_graph_state().get_component(ChannelRegistry)
    branch_ops = registry.find_collective_ops(op for branch in branches for op in branch.get_operations())
    if not branch_ops:
        return predicate
    inner_name = registry.channels[branch_ops[0]].name
    return _build_comparison(get_runtime().communicator, tf.convert_to_tensor(predicate), inner_name, branch_ops)


def build_cond_v2(
    original: Callable[..., Structure],
    predicate: Tensor,
    true_graph: Graph,
    false_graph: Graph,
    *args: Any,
    **kwargs: Any,
) -> Structure:
    """Wraps the function that builds an `If` op, for a `tf.cond` of version 2 or its gradient."""
    return original(_compare_if_needed(predicate, [true_graph, false_graph]), true_graph, false_graph, *args, **kwargs)


def build_case(
    original: Callable[..., Structure], branch_index: Tensor, branches: Sequence[Graph], *args: Any, **kwargs: Any
) -> Structure:
    """Wraps the function that builds a `Case` op, for a `tf.switch_case` or its gradient."""
    return original(_compare_if_needed(branch_index, branches), branches, *args, **kwargs)
