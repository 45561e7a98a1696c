"""The shim for npu_bridge, on several processes."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from cluster import run_script
from helpers import build_loss, build_training, create_iterator, create_optimizer, create_test_table, open_session
from npu_bridge import npu_init as npu
from reference import assert_close
from workloads import create_reference, train_reference

import mx_rec
from mx_rec.tf.internals.estimators import HAS_ESTIMATORS

VALUES = np.array([[[1, 0, 4], [2, 0, -1]], [[3, 5, 4], [-2, 0, 2]], [[2, 2, 1], [1, 3, 2]]], np.float32)  # by rank


def build_collectives(hccl, local_values, rank, rank_count):
    """In the all-to-all each rank sends `rank + 1` values to every rank, from overlapping ranges."""
    lengths = np.arange(rank_count) + 1
    return [
        *(hccl.allreduce(local_values, reduction) for reduction in ("sum", "max", "min", "prod")),
        hccl.reduce(local_values, "sum", 0),
        hccl.reduce_scatter(tf.reshape(local_values, [-1]), "sum", rank_count),
        hccl.allgather(local_values, rank_count),
        hccl.broadcast([local_values], rank_count - 1)[0],
        hccl.all_to_all_v(
            local_values, [rank + 1] * rank_count, np.arange(rank_count), lengths, np.cumsum(lengths) - lengths
        ),
    ]


def build_reference_results(values, rank, rank_count):
    reductions = [reduce(values, 0) for reduce in (tf.reduce_sum, tf.reduce_max, tf.reduce_min, tf.reduce_prod)]
    flat = tf.reshape(values, [rank_count, -1])
    return [
        *reductions,
        reductions[0],
        tf.split(tf.reduce_sum(flat, 0), rank_count)[rank],
        tf.reshape(values, [-1, 3]),
        values[-1],
        tf.concat([flat[sender, rank : rank + sender + 1] for sender in range(rank_count)], 0),
    ]


@pytest.mark.parametrize("rank_count", [1, 2, 3])
def test_hccl_collectives_and_gradients_match_reference(run_on_ranks, graph, rank_count):
    def run_collectives(rank):
        local_values = tf.constant(VALUES[rank])
        results = build_collectives(npu.hccl_ops, local_values, rank, npu.get_rank_size())
        assert results[6].shape.as_list() == [2 * rank_count, 3]
        with tf.Session() as session:
            gradients = [
                tf.convert_to_tensor(tf.gradients(tf.nn.l2_loss(result + rank), local_values)[0]) for result in results
            ]
            return session.run([results, gradients])

    values = tf.constant(VALUES[:rank_count])
    expected = [build_reference_results(values, rank, rank_count) for rank in range(rank_count)]
    losses = [sum(tf.nn.l2_loss(result + rank) for rank, result in enumerate(op)) for op in zip(*expected)]
    with tf.Session() as session:
        expected, expected_gradients = session.run([expected, [tf.gradients(loss, values)[0] for loss in losses]])
    for rank, (results, gradients) in enumerate(run_on_ranks(rank_count, run_collectives)):
        expected_values = expected[rank] + [gradient[rank] for gradient in expected_gradients]
        for actual, expected_value in zip(results + gradients, expected_values):
            assert_close(actual, expected_value, 1e-4)


@pytest.mark.all_versions
@pytest.mark.parametrize("placement", ["run_on_ranks", "run_on_device_ranks"])
def test_loop_op_runs_all_iterations_until_end_of_data(request, placement):
    def list_batches(rank):
        return [np.array([step, rank, 3]) for step in range(8 + rank)]

    def run_training(rank):
        table = create_test_table(device_vocabulary_size=8)
        ids, _ = create_iterator(list_batches(rank))
        train = build_training(table, ids)[1]
        with tf.train.MonitoredSession(hooks=[mx_rec.GraphModifierHook()]) as session:
            assert npu.util.set_iteration_per_loop(session, train, 1) is train
            loop = npu.util.set_iteration_per_loop(session, train, 3)
            history = [session.run([ids, fetch])[0][0] for fetch in (loop, train, loop)]
            session.run(loop)
            pytest.fail("the data has ended")
        return history, table.items()

    results = request.getfixturevalue(placement)(2, run_training)
    reference = create_reference()
    for step in zip(list_batches(0), list_batches(1)):
        train_reference(reference, step)
    reference.assert_items_match(*(items for _, items in results))
    assert [history for history, _ in results] == [[2, 3, 6]] * 2


@pytest.mark.all_versions
def test_loop_op_in_group_or_callable_repeats(graph):
    count = tf.Variable(0)
    with open_session() as session:
        loops = [npu.util.set_iteration_per_loop(session, count.assign_add(1).op, size) for size in (10, 100)]
        session.run(tf.group(loops[0], tf.no_op()))
        session.make_callable(loops[1])()
        assert session.run(count) == 110
        with pytest.raises(ValueError, match="different numbers"):
            session.run(loops)


@pytest.mark.all_versions
def test_broadcast_hook_and_distributed_optimizer_skip_tables(run_on_ranks):
    def run_training(rank):
        table = create_test_table(1)
        weight = tf.Variable([rank + 1.0])
        hooks = []
        table.assign([0, 1], [[5], [6]])
        loss = tf.reduce_sum(weight * mx_rec.sparse_lookup(table, [rank]))
        optimizer = npu.NPUDistributedOptimizer(tf.train.GradientDescentOptimizer(0.5))
        pairs = optimizer.compute_gradients(loss, [weight, table.variable])
        sparse = mx_rec.gradient_descent.create_hash_optimizer(0.5)
        with tf.control_dependencies([pairs[1][0].values]):
            train = optimizer.apply_gradients(pairs[:1]), sparse.apply_gradients(pairs[1:])
        assert npu.npu_hooks_append(hooks_list=hooks) is hooks and len(npu.npu_hooks_append(None)) == 1
        creator = tf.train.ChiefSessionCreator(config=npu.npu_config_proto())
        with tf.train.MonitoredSession(creator, hooks) as session:
            session.run(train)
            return session.run(weight).tolist(), table.get(rank).item()

    assert run_on_ranks(2, run_training) == [([1 - 2.75], 4.5), ([1 - 2.75], 5.5)]


@pytest.mark.all_versions
def test_loss_scale_overflow_on_one_rank_skips_step_on_all(run_on_ranks):
    factors = [(1, 1), (1, np.inf), (1, 1), (1, 1)]

    def run_training(rank):
        table = create_test_table()
        weight = tf.Variable(0.0)
        factor = tf.placeholder(tf.float32, [])
        ids = tf.constant([rank, 4])
        manager = npu.ExponentialUpdateLossScaleManager(64, 2, 1, decr_ratio=0.25)
        dense = npu.NPULossScaleOptimizer(npu.NPUDistributedOptimizer(tf.train.GradientDescentOptimizer(1)), manager)
        sparse = npu.NPULossScaleOptimizer(create_optimizer("adagrad"), npu.FixedLossScaleManager(1024))
        train = (
            dense.minimize(weight * factor),
            sparse.minimize(factor * build_loss(ids, mx_rec.sparse_lookup(table, ids))),
        )
        history = []
        with open_session() as session:
            for step in factors:
                session.run(train, {factor: step[rank]})
                history.append(session.run([weight, manager.get_loss_scale()]))
        return history, table.items()

    results = run_on_ranks(2, run_training)
    reference = create_reference(optimizer="adagrad")
    assert [history for history, _ in results] == [[[-1, 64], [-1, 16], [-2, 16], [-3, 32]]] * 2
    for _ in range(3):
        train_reference(reference, [[0, 4], [1, 4]])
    reference.assert_items_match(*(items for _, items in results))


@pytest.mark.all_versions
@pytest.mark.parametrize("overflow_index", [0, 1])
def test_loss_scale_overflow_skips_dense_and_sparse_update(graph, overflow_index):
    table = create_test_table()
    weight = tf.Variable(0.0)
    factors = tf.placeholder(tf.float32, [2])
    ids = tf.constant([4])
    manager = npu.ExponentialUpdateLossScaleManager(64, 9, 1, decr_ratio=0.25)
    dense = npu.NPULossScaleOptimizer(tf.train.GradientDescentOptimizer(1), manager)
    loss = factors[0] * weight + factors[1] * build_loss(ids, mx_rec.sparse_lookup(table, ids))
    train = mx_rec.DistributedOptimizer(dense, create_optimizer("adagrad")).minimize(loss)
    with open_session() as session:
        for step in (np.where(np.arange(2) == overflow_index, np.inf, 1), [1, 1]):
            session.run(train, {factors: step})
        assert session.run([weight, manager.get_loss_scale()]) == [-1, 16]
    reference = create_reference(optimizer="adagrad")
    train_reference(reference, [[4]])
    reference.assert_items_match(table.items())


def test_loss_scale_overflow_skips_rebuilt_gradient(graph):
    table = create_test_table(1, tf.ones_initializer())
    factors = tf.placeholder(tf.float32, [2])
    scaling_optimizer = npu.NPULossScaleOptimizer(tf.train.GradientDescentOptimizer(1), npu.FixedLossScaleManager(1024))
    loss = tf.reduce_sum(factors * mx_rec.sparse_lookup(table, [1, 2])[:, 0])
    ((gradient, _),) = scaling_optimizer.compute_gradients(loss, [table.variable])
    duplicated = tf.IndexedSlices(tf.concat([gradient.values] * 2, 0), tf.concat([gradient.indices] * 2, 0))
    train = create_optimizer("sgd").apply_gradients([(duplicated, table.variable)])
    with open_session() as session:
        for step in ([1e38, 1], [1, 2]):
            session.run(train, {factors: step})
    assert_close(table.get([1, 2]), [[0.9], [0.8]])


@pytest.mark.all_versions
def test_npu_ops_compute_expected_values_and_unknown_group_raises(graph):
    with tf.Session() as session:
        assert set(session.run(npu.npu_ops.dropout(tf.ones([999]), keep_prob=0.25))) == {0, 4}
        assert_close(session.run(npu.npu_unary_ops.gelu([-1.0, 0.0, 2.0])), [-0.158655, 0, 1.9545], 1e-3)
    with pytest.raises(ValueError, match="group"):
        npu.hccl_ops.allreduce(1.0, "sum", group="custom_group")


@pytest.mark.skipif(HAS_ESTIMATORS, reason="this TensorFlow has Estimators")
def test_estimator_classes_without_estimators_raise():
    for constructor in (npu.NPURunConfig, npu.NPUEstimator, npu.NPUEstimatorSpec):
        with pytest.raises(RuntimeError, match="ended with TensorFlow"):
            constructor()


LOOP_SCRIPT = """
from npu_bridge.npu_init import *

count = tf.Variable(0)
with tf.Session() as session:
    session.run(count.initializer)
    session.run(util.set_iteration_per_loop(session, count.assign_add(1).op, 10))
    assert session.run(count) == 10
"""


def test_loop_op_without_init_repeats(tmp_path):
    (tmp_path / "main.py").write_text(LOOP_SCRIPT)
    run_script("main.py", cwd=tmp_path)
