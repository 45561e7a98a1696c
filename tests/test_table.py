"""The table object, and the guards against losing or skipping its rows."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from helpers import build_training, create_test_table, open_session
from workloads import capture_log, create_reference, train_reference

import mx_rec
from mx_rec.storage.batch_plan import AccessMode

pytestmark = pytest.mark.usefixtures("graph")


def test_assign_with_duplicate_keys_stores_last_row():
    table = create_test_table(dim=2)
    table.assign([5, -3, 5], [[1, 2], [3, 4], [5, 6]])
    assert table.get([[5, 9], [-1, -3]]).tolist() == [[[5, 6], [0, 0]], [[0, 0], [3, 4]]]
    assert [array.tolist() for array in table.items()] == [[-3, 5], [[3, 4], [5, 6]]]
    assert (table.size(), table.capacity(), table.get([]).shape) == (2, 2, (0, 2))


def test_assign_before_optimizer_exists_uses_initial_optimizer_state():
    table = create_test_table()
    reference = create_reference(optimizer="adagrad")
    keys = np.arange(300)
    rows = np.sin(keys[:, None] * [1, 2, 3]).astype(np.float32)
    table.assign(keys, rows)
    reference.rows.update(zip(keys.tolist(), rows))
    train = build_training(table, keys + 100, "adagrad")[1]
    with open_session() as session:
        session.run(train)
    train_reference(reference, [keys + 100])
    reference.assert_items_match(table.items())


def test_table_over_budget_grows_with_one_warning():
    table = create_test_table(device_vocabulary_size=4)
    ids = tf.placeholder(tf.int64, [None])
    rows = mx_rec.sparse_lookup(table, ids)
    with capture_log() as log, open_session() as session:
        for first_key in range(0, 12, 3):
            session.run(rows, {ids: range(first_key, first_key + 3)})
    assert (table.size(), table.capacity()) == (12, 4)
    assert len(log) == 1 and "past its budget of 4" in log[0]


def test_get_dense_and_sparse_variable_lists_tables_separately():
    tables = [create_test_table(), create_test_table()]
    weight = tf.Variable(1.0)
    dense, sparse = mx_rec.get_dense_and_sparse_variable()
    assert [variable.name for variable in dense] == [weight.name]
    assert [variable.name for variable in sparse] == [table.variable.name for table in tables]


@pytest.mark.parametrize("optimizer_name", ["GradientDescent", "Adagrad", "Adam", "Ftrl", "RMSProp"])
def test_builtin_optimizer_with_table_variable_raises(optimizer_name):
    table = create_test_table()
    loss = tf.reduce_sum(mx_rec.sparse_lookup(table, [1]))
    with pytest.raises(ValueError, match="given to a built-in optimizer"):
        getattr(tf.train, f"{optimizer_name}Optimizer")(0.1).minimize(loss, var_list=[table.variable])


def test_training_without_table_update_raises():
    loss = tf.reduce_sum(mx_rec.sparse_lookup(create_test_table(), [1]) * tf.Variable(1.0))
    train = tf.train.AdamOptimizer().minimize(loss)
    with open_session() as session, pytest.raises(tf.errors.FailedPreconditionError, match="would go untrained"):
        session.run(train)


def test_training_lookup_in_branch_or_dataset_raises():
    table = create_test_table()
    ids = np.array([1])
    with pytest.raises(ValueError, match="look the rows up outside"):
        tf.cond(tf.constant(True), lambda: mx_rec.sparse_lookup(table, ids), lambda: 0.0)
    with pytest.raises(ValueError, match="look the rows up outside"):
        tf.data.Dataset.range(3).map(lambda key: mx_rec.sparse_lookup(table, key))


def test_second_optimizer_kind_on_table_raises():
    table = create_test_table()
    build_training(table, np.array([1]), "adam")
    with pytest.raises(ValueError, match="one kind of optimizer"):
        build_training(table, np.array([1]), "adagrad")


def test_gather_rows_with_plan_of_earlier_table_of_same_name_searches_again():
    table = create_test_table(1, name="items")
    table.assign([1, 2], [[1], [2]])
    plan = table.storage.prepare_batch(np.array([1, 2]))
    with tf.Graph().as_default():
        table = create_test_table(1, name="items")
    table.assign([0, 1, 2], [[0], [1], [2]])
    assert table.storage.gather_rows(plan, AccessMode.INSPECT).tolist() == [[1], [2]]
