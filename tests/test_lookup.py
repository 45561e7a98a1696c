"""Lookups and their gradients, in one process."""

import resource

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from helpers import build_loss, build_training, create_optimizer, create_test_table, open_session
from reference import assert_close, sum_by_key
from workloads import (
    EDGE_CASE_KEYS,
    build_initial_row,
    capture_log,
    compute_gradient,
    create_reference,
    train_reference,
)

import mx_rec

pytestmark = pytest.mark.usefixtures("graph")


def update_with_minimize(loss, table):
    return create_optimizer().minimize(loss)


def update_with_tf_gradients(loss, table):
    table_variables = mx_rec.get_dense_and_sparse_variable()[1]
    return create_optimizer().apply_gradients(zip(tf.gradients(loss, table_variables), table_variables))


def update_with_builtin_gradients(loss, table):
    return create_optimizer().apply_gradients(tf.train.AdamOptimizer().compute_gradients(loss, [table.variable]))


def update_with_two_gradients(loss, table):
    half_gradients = [tf.gradients(loss / 2, table.variable)[0] for _ in range(2)]
    return create_optimizer().apply_gradients([(gradient, table.variable) for gradient in half_gradients])


@pytest.mark.parametrize(
    "build_update",
    [update_with_minimize, update_with_tf_gradients, update_with_builtin_gradients, update_with_two_gradients],
)
def test_update_with_two_lookups_applies_rule_once_per_key(build_update):
    table = create_test_table()
    reference = create_reference()
    random = np.random.RandomState(0)
    all_ids = [tf.placeholder(tf.int64, [None]), tf.placeholder(tf.int64, [None, 10])]
    loss = tf.add_n([build_loss(ids, mx_rec.sparse_lookup(table, ids)) for ids in all_ids])
    train_op = build_update(loss, table)
    with open_session() as session:
        for _ in range(4):
            batch = [random.randint(20, size=4), random.randint(20, size=(4, 10))]
            session.run(train_op, dict(zip(all_ids, batch)))
            train_reference(reference, batch)
    reference.assert_items_match(table.items())


def test_lookup_treats_every_int64_except_minus_one_as_key():
    table = create_test_table()
    reference = create_reference()
    keys = [*EDGE_CASE_KEYS, -1]
    rows, train_op = build_training(table, tf.constant(keys, tf.int64))
    with open_session() as session:
        for _ in range(2):
            assert_close(session.run([rows, train_op])[0], train_reference(reference, [keys])[0])
    reference.assert_items_match(table.items())
    assert table.size() == len(EDGE_CASE_KEYS)


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (0, 4), (5,), (2, 3, 1, 2)])
@pytest.mark.parametrize("dtype", [tf.int64, tf.int32])
def test_lookup_result_has_shape_of_ids_plus_dim(shape, dtype):
    rows, train_op = build_training(create_test_table(), tf.ones(shape, dtype))
    assert rows.shape.as_list() == [*shape, 3]
    with open_session() as session:
        assert_close(session.run([rows, train_op])[0], np.broadcast_to(build_initial_row(3), (*shape, 3)))


@pytest.mark.parametrize("inexact_id", [1.5, 2.0**24, np.nan])
def test_lookup_of_float_ids_accepts_only_exact_integers(inexact_id):
    table = create_test_table()
    ids = tf.placeholder(tf.float32)
    rows = mx_rec.sparse_lookup(table, ids)
    with open_session() as session:
        session.run(rows, {ids: [2, -5]})
        with pytest.raises(tf.errors.InvalidArgumentError, match="must be whole and below 2"):
            session.run(rows, {ids: [3, inexact_id]})
    assert table.items()[0].tolist() == [-5, 2]


@pytest.mark.parametrize(
    "ids", [np.float32([1.5]), np.float64([np.nan]), np.float64([2**60]), [np.float32(1.5)], np.array([True]), [True]]
)
def test_lookup_of_inexact_numpy_ids_raises(ids):
    table = create_test_table()
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="ids"), open_session() as session:
        session.run(mx_rec.sparse_lookup(table, ids))
    assert table.size() == 0


@pytest.mark.parametrize(
    ("keyword", "expected"),
    [("is_training", "is_train"), ("training", "is_train"), ("trainable", "is_grad"), ("weight", "weights")],
)
def test_lookup_with_misspelled_keyword_raises(keyword, expected):
    with pytest.raises(ValueError, match=f"no keyword '{keyword}'; did you mean '{expected}'"):
        mx_rec.sparse_lookup(create_test_table(), [1], **{keyword: False})


@pytest.mark.parametrize("padding_keys", [[0], [-9, 0, 2**40]])
@pytest.mark.parametrize(("combiner", "divisor"), [("sum", 1), ("mean", 2), ("sqrtn", 2**0.5)])
def test_pooling_excludes_padding_keys_from_sum_and_divisor(padding_keys, combiner, divisor):
    table = create_test_table(1, padding_keys=padding_keys)
    table.assign([-10, 5, 2**41], [[1], [2], [4]])
    bags = [[5, 0, -10, padding_keys[-1]], [2**41, padding_keys[0], 5, -1], [0, 0, 0, 0]]
    ragged = tf.ragged.constant(bags, tf.int64)
    pooled = [mx_rec.sparse_lookup(table, ids, combiner=combiner) for ids in (bags, ragged, ragged.to_sparse())]
    with open_session() as session:
        assert_close(session.run(pooled), [np.array([[3], [6], [0]]) / divisor] * 3)


def test_evaluation_of_absent_keys_leaves_full_table_unchanged():
    table = create_test_table(device_vocabulary_size=2)
    table.assign([1, 2], [[1, 2, 3], [4, 5, 6]])
    with capture_log() as log, open_session() as session:
        rows = session.run(mx_rec.sparse_lookup(table, [9, 2, 8], is_train=False))
    assert rows.tolist() == [[0, 0, 0], [4, 5, 6], [0, 0, 0]]
    assert [array.tolist() for array in table.items()] == [[1, 2], [[1, 2, 3], [4, 5, 6]]]
    assert not log


def test_frozen_lookup_creates_keys_and_reads_rows_before_update():
    table = create_test_table()
    reference = create_reference()
    ids = tf.constant([1, 2], tf.int64)
    frozen_ids = tf.constant([2, 3], tf.int64)
    frozen_rows = mx_rec.sparse_lookup(table, frozen_ids, is_grad=False)
    loss = build_loss(ids, mx_rec.sparse_lookup(table, ids)) + build_loss(frozen_ids, frozen_rows)
    train_op = create_optimizer().minimize(loss)
    with open_session() as session:
        for _ in range(20):
            assert_close(session.run([frozen_rows, train_op])[0], reference.look_up([2, 3]))
            train_reference(reference, [[1, 2]])
    reference.assert_items_match(table.items())


def test_evaluation_lookup_in_loss_reads_table_before_step():
    table = create_test_table()
    ids = tf.placeholder(tf.int64, [None])
    rows = mx_rec.sparse_lookup(table, ids)
    evaluated_rows = mx_rec.sparse_lookup(table, tf.sort(ids), is_train=False)
    train_op = create_optimizer().minimize(tf.reduce_sum(rows * (1 + evaluated_rows)))
    with open_session() as session:
        assert not any(session.run([evaluated_rows, train_op], {ids: [key]})[0].any() for key in range(300))


def test_update_with_scaled_gradient_applies_scaled_values():
    table = create_test_table()
    reference = create_reference(optimizer="adagrad")
    ids = np.array([4, 5, 4])
    (gradient,) = tf.gradients(build_loss(ids, mx_rec.sparse_lookup(table, ids)), table.variable)
    scaled_gradient = tf.IndexedSlices(gradient.values * 3, gradient.indices)
    train_op = create_optimizer("adagrad").apply_gradients([(scaled_gradient, table.variable)])
    with open_session() as session:
        actual, _ = session.run([gradient, train_op])
    expected_sums = sum_by_key([(ids, compute_gradient(ids, reference.look_up(ids)))])
    assert_close(actual.values, [expected_sums[key] for key in actual.indices])
    train_reference(reference, [ids], scale=3)
    reference.assert_items_match(table.items())


def get_resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize()


@pytest.mark.parametrize("is_grad", [True, False])
def test_runs_without_update_leak_no_memory(is_grad):
    table = create_test_table()
    ids = tf.range(5000, dtype=tf.int64)  # each leaked plan would take 120 kB
    loss = tf.reduce_sum(mx_rec.sparse_lookup(table, ids, is_grad=is_grad))
    build_training(table, ids)
    with open_session() as session:
        resident_bytes = []
        for _ in range(2):
            for _ in range(2000):
                session.run(loss)
            resident_bytes.append(get_resident_bytes())
    assert resident_bytes[1] - resident_bytes[0] < 8 << 20


def test_lookup_inside_dataset_and_cond_returns_rows():
    table = create_test_table()
    table.assign([1], [[1, 2, 3]])
    dataset = tf.data.Dataset.range(1, 2).map(lambda key: mx_rec.sparse_lookup(table, key, is_train=False))
    iterator = tf.data.make_initializable_iterator(dataset)
    row = tf.cond(tf.constant(True), lambda: mx_rec.sparse_lookup(table, 1, is_train=False), lambda: tf.zeros(3))
    with open_session(iterator.initializer) as session:
        assert np.array_equal(session.run([iterator.get_next(), row]), [[1, 2, 3]] * 2)


def test_run_of_graph_from_another_process_raises():
    rows = mx_rec.sparse_lookup(create_test_table(), [1])
    graph_def = tf.get_default_graph().as_graph_def()
    for node in graph_def.node:
        if node.op.startswith("MxRec"):
            node.attr["process_token"].i ^= 1
    with tf.Graph().as_default(), tf.Session() as session:
        (imported_rows,) = tf.import_graph_def(graph_def, return_elements=[rows.name])
        with pytest.raises(tf.errors.FailedPreconditionError, match="built by another process"):
            session.run(imported_rows)
