"""The sparse optimizers, compared with TensorFlow's and with the reference table."""

import contextlib

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from helpers import build_loss, build_training, create_optimizer, create_test_table, open_session
from reference import assert_close
from workloads import OPTIMIZERS, build_initial_row, create_reference, train_reference

import mx_rec

pytestmark = pytest.mark.usefixtures("graph")

BUILTIN_OPTIMIZERS = {
    "sgd": tf.train.GradientDescentOptimizer,
    "adagrad": lambda **arguments: tf.train.AdagradOptimizer(initial_accumulator_value=0.9, **arguments),
    "adam": tf.train.AdamOptimizer,
    "ftrl": tf.train.FtrlOptimizer,
    "ftrl_regularized": tf.train.FtrlOptimizer,
}


@pytest.mark.parametrize("name", BUILTIN_OPTIMIZERS)
def test_optimizer_with_keys_in_every_batch_matches_builtin_optimizer(name):
    ids = np.array([0, 1, 2, 1])
    table = create_test_table()
    variable = tf.Variable(np.tile(build_initial_row(3), (3, 1)))
    train_table = create_optimizer(name).minimize(build_loss(ids, mx_rec.sparse_lookup(table, ids)))
    train_variable = BUILTIN_OPTIMIZERS[name](**OPTIMIZERS[name][1]).minimize(build_loss(ids, tf.gather(variable, ids)))
    with open_session() as session:
        for _ in range(10):
            session.run([train_table, train_variable])
        assert_close(table.get([0, 1, 2]), session.run(variable))


@pytest.mark.all_versions
@pytest.mark.parametrize("fixture_name", ["run_on_ranks", "run_on_device_ranks"])
def test_every_optimizer_in_graph_matches_reference(request, fixture_name):
    batches = np.random.RandomState(0).randint(-1, 12, (5, 8))

    def train_tables(rank):
        ids = tf.placeholder(tf.int64, [None])
        tables = {name: create_test_table(device_vocabulary_size=5) for name in OPTIMIZERS}
        train_ops = [build_training(table, ids, name)[1] for name, table in tables.items()]
        with open_session() as session:
            for batch in batches:
                session.run(train_ops, {ids: batch})
        return {name: table.items() for name, table in tables.items()}

    (items,) = request.getfixturevalue(fixture_name)(1, train_tables)
    for name in OPTIMIZERS:
        reference = create_reference(optimizer=name)
        for batch in batches:
            train_reference(reference, [batch])
        reference.assert_items_match(items[name])


def build_gradient_descent(table, learning_rate, global_step=None):
    loss = tf.reduce_sum(mx_rec.sparse_lookup(table, [7]))
    return mx_rec.gradient_descent.create_hash_optimizer(learning_rate).minimize(loss, global_step)


def test_learning_rate_tensor_follows_global_step():
    table = create_test_table(1, tf.zeros_initializer())
    step = tf.train.get_or_create_global_step()
    train = build_gradient_descent(table, tf.train.exponential_decay(1.0, step, 1, 0.5), step)
    with open_session() as session:
        for _ in range(3):
            session.run(train)
        assert session.run(step) == 3
    assert_close(table.get(7), [-1.75])


def test_nan_learning_rate_raises_and_changes_no_row():
    table = create_test_table(1, tf.ones_initializer())
    learning_rate = tf.placeholder(tf.float32, [])
    train = build_gradient_descent(table, learning_rate)
    with open_session() as session, pytest.raises(tf.errors.InvalidArgumentError, match="not finite"):
        session.run(train, {learning_rate: np.nan})
    assert table.get(7).tolist() == [1]


def test_gradient_of_wrong_size_raises_and_changes_no_row():
    table = create_test_table()
    gradient = tf.IndexedSlices(tf.ones([3, 3]), tf.constant([1, 2]))
    train = create_optimizer().apply_gradients([(gradient, table.variable)])
    with open_session() as session, pytest.raises(
        tf.errors.InvalidArgumentError, match=r"got 9 values|shape = \[3,3\]"
    ):
        session.run(train)
    assert table.size() == 0


@pytest.mark.all_versions
@pytest.mark.parametrize("dtype", [tf.float32, tf.float16])
def test_fed_gradient_is_applied_or_raises(dtype):
    table = create_test_table(1, tf.ones_initializer(), value_dtype=dtype)
    optimizer = create_optimizer("sgd")
    (gradient,) = tf.gradients(mx_rec.sparse_lookup(table, [1]), table.variable)
    placeholders = tf.IndexedSlices(tf.placeholder(dtype, [None, 1]), tf.placeholder(tf.int64, [None]))
    apply_computed = optimizer.apply_gradients([(gradient, table.variable)])
    apply_placeholders = optimizer.apply_gradients([(placeholders, table.variable)])
    with open_session() as session:
        session.run(apply_placeholders, {placeholders.values: [[2]], placeholders.indices: [1]})
        with pytest.raises(ValueError, match="may not be fed"):
            session.run(apply_computed, {gradient.indices: [2]})
        # On a device, built-in ops read the float32 gradient tensor itself.
        is_feedable = table.storage.has_device_cache and dtype == tf.float32
        with contextlib.nullcontext() if is_feedable else pytest.raises(ValueError, match="may not be fed"):
            session.run(apply_computed, {gradient.values: [[2]]})
    assert_close(table.get([1]), [[0.8 if is_feedable else 0.9]])
