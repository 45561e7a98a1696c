"""Collectives inside `tf.cond`, and TensorFlow's dynamic loss scaling."""

import contextlib

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from cluster import Cluster
from helpers import build_loss, create_iterator, create_optimizer, create_test_table, open_session, run_to_end
from workloads import create_reference, train_reference

import mx_rec
from mx_rec.tf.ops.dense_collectives import all_to_all

pytestmark = pytest.mark.all_versions
with_both_versions = pytest.mark.parametrize("version", [1, 2])


@contextlib.contextmanager
def use_control_flow(version):
    setters = {1: tf.disable_control_flow_v2, 2: tf.enable_control_flow_v2}
    previous_version = 2 if tf.control_flow_v2_enabled() else 1
    setters[version]()
    try:
        yield
    finally:
        setters[previous_version]()


def create_scaling_optimizer():
    """Returns a `DistributedOptimizer` inside dynamic loss scaling, and the scale."""
    module = tf.mixed_precision if hasattr(tf, "mixed_precision") else None
    module = module if hasattr(module, "DynamicLossScale") else tf.train.experimental
    loss_scale = module.DynamicLossScale(64, increment_period=2)
    optimizer = mx_rec.DistributedOptimizer(tf.train.MomentumOptimizer(1, 0), create_optimizer("adam"))
    return module.MixedPrecisionLossScaleOptimizer(optimizer, loss_scale), loss_scale


@with_both_versions
def test_dense_collectives_and_gradients_run_in_nested_branches(run_on_ranks, version):
    def run_branches(rank):
        outer = tf.placeholder(tf.bool, [])
        inner = tf.placeholder(tf.bool, [])
        values = tf.constant([1.0, 2.0]) + 10 * rank

        def build_inner_cond():
            return tf.cond(inner, lambda: mx_rec.allreduce(values), lambda: all_to_all(values, [1, 1])[0])

        with use_control_flow(version):
            result = tf.cond(outer, build_inner_cond, lambda: -values)
            (gradient,) = tf.gradients(result * (rank + 1), values)
        with open_session() as session:
            cases = [(True, True), (False, rank == 0), (True, False), (True, True)]
            return [np.ravel(session.run([result, gradient], dict(zip([outer, inner], case)))) for case in cases]

    first, second = np.array(run_on_ranks(2, run_branches)).tolist()
    assert first == [[12, 14, 3, 3], [-1, -2, -1, -1], [1, 11, 1, 2], [12, 14, 3, 3]]
    assert second == [[12, 14, 3, 3], [-11, -12, -2, -2], [2, 12, 1, 2], [12, 14, 3, 3]]


@with_both_versions
def test_sparse_update_runs_only_in_taken_branch(run_on_ranks, version):
    def run_training(rank):
        table = create_test_table()
        ids = tf.constant([rank, 4])
        is_applied = tf.placeholder(tf.bool, [])
        optimizer = create_optimizer("adam")
        pairs = optimizer.compute_gradients(build_loss(ids, mx_rec.sparse_lookup(table, ids)))
        with use_control_flow(version):
            train = tf.cond(is_applied, lambda: optimizer.apply_gradients(pairs), tf.no_op)
        with open_session() as session:
            for value in (True, False, True):
                session.run(train, {is_applied: value})
        return table.items()

    reference = create_reference(optimizer="adam")
    for _ in range(2):
        train_reference(reference, [[0, 4], [1, 4]])
    reference.assert_items_match(*run_on_ranks(2, run_training))


def train_with_loss_scaling(rank, version, uses_modifier):
    """Overflows in a dense gradient on rank 0 in step 1, and in a table's on the last rank in step 2."""
    table = create_test_table()
    weight = tf.Variable(0.0, use_resource=version == 2)
    ids, initializer = create_iterator([[rank, 4]] * (5 + 2 * rank))
    factors = tf.placeholder_with_default([1.0, 1.0], [2])
    rows = mx_rec.sparse_lookup(table, ids, modify_graph=uses_modifier)
    loss = factors[0] * weight * (rank + 1) + factors[1] * build_loss(ids, rows)
    global_step = tf.Variable(0, trainable=False, use_resource=True)
    with use_control_flow(version):
        optimizer, loss_scale = create_scaling_optimizer()
        train = optimizer.minimize(loss, global_step)
    state = [weight, tf.identity(loss_scale()), global_step]
    if uses_modifier:
        mx_rec.modify_graph_and_start_emb_cache()
    overflows = {(1, 0): [np.inf, 1], (2, mx_rec.get_rank_size() - 1): [1, np.inf]}
    history = []
    with open_session(initializer) as session:
        for step in range(5):
            session.run(train, {factors: overflows.get((step, rank), [1, 1])})
            history.append(session.run(state))
        assert run_to_end(session, train) == []
        session.run(initializer)
        assert len(run_to_end(session, train)) == 5
    return history, table.items()


def check_loss_scaling(results):
    rank_count = len(results)
    mean_gradient = (rank_count + 1) / 2
    expected = [
        [-mean_gradient * count, scale, count] for count, scale in [(1, 64), (1, 32), (1, 16), (2, 16), (3, 32)]
    ]
    assert [history for history, _ in results] == [expected] * rank_count
    reference = create_reference(optimizer="adam")
    for _ in range(8):
        train_reference(reference, [[rank, 4] for rank in range(rank_count)], scale=1 / rank_count)
    reference.assert_items_match(*(items for _, items in results))


@with_both_versions
@pytest.mark.parametrize(("rank_count", "uses_modifier"), [(1, False), (2, False), (2, True)])
def test_overflow_on_one_rank_skips_step_on_all(run_on_ranks, version, rank_count, uses_modifier):
    check_loss_scaling(run_on_ranks(rank_count, train_with_loss_scaling, version, uses_modifier))


@with_both_versions
def test_overflow_skips_step_under_device_placement(run_on_device_ranks, version):
    check_loss_scaling(run_on_device_ranks(2, train_with_loss_scaling, version, True))


@with_both_versions
def test_branch_without_lookup_stops_training_at_end_of_data(run_on_ranks, version):
    def run_training(rank):
        weight = tf.Variable(0.0, use_resource=True)
        ids, initializer = create_iterator([[1]] * (2 + 2 * rank))
        with use_control_flow(version):
            value = tf.cond(ids[0] > 0, lambda: mx_rec.allreduce(tf.constant(1.0)), lambda: 0.0)
        train = tf.train.GradientDescentOptimizer(1).apply_gradients([(mx_rec.allreduce(value), weight)])
        with open_session(initializer) as session:
            return len(run_to_end(session, train)), session.run(weight)

    assert run_on_ranks(2, run_training) == [(2, -8)] * 2


@with_both_versions
@pytest.mark.parametrize("is_predicate_from_batch", [False, True])
def test_rank_without_data_serves_branches_of_evaluation(run_on_ranks, version, is_predicate_from_batch):
    def run_evaluation(rank):
        table = create_test_table()
        ids, initializer = create_iterator([[step] for step in range(1 + 4 * rank)])
        fed_step = tf.placeholder(tf.int64, [])
        step = ids[0] if is_predicate_from_batch else fed_step

        def build_branch():
            rows = mx_rec.sparse_lookup(table, ids, is_train=False)
            return mx_rec.allreduce(tf.reduce_sum(rows) + 1)

        with use_control_flow(version):
            result = tf.cond(tf.equal(step % 2, 0), build_branch, lambda: tf.cast(-ids[0], tf.float32))
        results = []
        with open_session(initializer) as session, contextlib.suppress(tf.errors.OutOfRangeError):
            while True:
                results.append(session.run(result, {fed_step: len(results)}))
        return results

    assert run_on_ranks(2, run_evaluation) == [[2], [2, -1, 1, -3, 1]]


@pytest.mark.parametrize("kind", ["cond_v1", "cond_v2", "switch_case"])
def test_different_branches_raise_on_all_ranks(kind):
    def run_branches(rank):
        index = tf.placeholder(tf.int32, [])
        branches = [lambda: mx_rec.allreduce(tf.constant(1.0)), lambda: tf.constant(0.0)]
        with use_control_flow(1 if kind == "cond_v1" else 2):
            result = tf.switch_case(index, branches) if kind == "switch_case" else tf.cond(index < 1, *branches)
        with open_session() as session:
            assert session.run(result, {index: 0}) == 2
            with pytest.raises(tf.errors.OpError, match=r"different branches of a tf\.cond .* float32 allreduce"):
                session.run(result, {index: rank})

    with Cluster(2) as cluster:
        cluster.run(run_branches)


def test_collective_in_branch_of_loop_function_is_rejected(run_on_ranks):
    def build_loop(_):
        def build_body(value):
            return tf.cond(value > 0, lambda: mx_rec.allreduce(value), lambda: value + 1)

        with use_control_flow(2), pytest.raises(ValueError, match="inside a function of a graph"):
            tf.while_loop(lambda value: value < 3, build_body, [0.0])

    run_on_ranks(2, build_loop)
