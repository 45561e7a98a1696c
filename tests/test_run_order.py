"""Every lookup of a run reads the rows from before that run's update, however late its ids arrive."""

import time

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from helpers import create_iterator, open_session

import mx_rec
from mx_rec.tf.optimizers.base import CustomizedOptimizer

pytestmark = pytest.mark.usefixtures("graph")
AVERAGE_GRADIENTS = "sum_gradients_and_div_by_ranksize"


class CustomGradientDescent(tf.train.GradientDescentOptimizer, CustomizedOptimizer):
    pass


def delay_ids(ids):
    """Returns `ids` as a tensor that is ready only after every op that does not depend on it has finished."""

    def return_after_delay(values):
        time.sleep(0.05)
        return values

    return tf.reshape(tf.py_func(return_after_delay, [tf.constant(ids, tf.int64)], tf.int64), [len(ids)])


def build_counter(create_optimizer=mx_rec.gradient_descent.create_hash_optimizer, **lookup_options):
    """Returns a table whose rows start at 1, and an op that adds 1 to the row of key 7."""
    table = mx_rec.create_table(tf.int64, 1, "items", tf.ones_initializer(), all2all_gradients_op=AVERAGE_GRADIENTS)
    loss = -tf.reduce_sum(mx_rec.sparse_lookup(table, [7], **lookup_options))
    return table, create_optimizer(1.0).minimize(loss, var_list=[table.variable])


def run_steps(fetch, train_op, step_count=3):
    with open_session(inter_op_parallelism_threads=3) as session:
        return [np.ravel(session.run([fetch, train_op])[0]).tolist() for _ in range(step_count)]


def assert_delayed_lookups_precede_update(rank, is_custom_optimizer=False):
    table, train_op = build_counter(CustomGradientDescent) if is_custom_optimizer else build_counter()
    evaluated_rows = mx_rec.sparse_lookup(table, delay_ids([7]), is_train=False)
    frozen_rows = mx_rec.sparse_lookup(table, delay_ids([7]), is_grad=False)
    mx_rec.modify_graph_and_start_emb_cache()
    assert run_steps(tf.concat([evaluated_rows, frozen_rows], 0), train_op) == [[0, 1], [2, 2], [3, 3]]


@pytest.mark.all_versions
def test_lookup_outside_loss_reads_rows_before_update(run_on_ranks, run_on_device_ranks):
    assert_delayed_lookups_precede_update(0)
    run_on_ranks(1, assert_delayed_lookups_precede_update, True)
    run_on_ranks(2, assert_delayed_lookups_precede_update)
    run_on_device_ranks(1, assert_delayed_lookups_precede_update)


@pytest.mark.all_versions
@pytest.mark.parametrize("is_taken", [True, False])
def test_lookup_inside_cond_reads_rows_before_update(is_taken):
    table, train_op = build_counter()
    ids = delay_ids([7])
    condition = tf.placeholder_with_default(is_taken, [])
    rows = tf.cond(condition, lambda: mx_rec.sparse_lookup(table, ids, is_train=False), lambda: -tf.ones([1, 1]))
    assert run_steps(rows, train_op) == ([[0], [2], [3]] if is_taken else [[-1]] * 3)


def test_lookup_with_control_dependency_on_update_reads_updated_rows():
    table, train_op = build_counter()
    with tf.control_dependencies([train_op]):
        rows = mx_rec.sparse_lookup(table, [7], is_train=False)
    assert run_steps(rows, train_op) == [[2], [3], [4]]


def test_counting_lookups_outside_one_gradient_run_in_order_of_creation():
    table = mx_rec.create_table(tf.int64, 1, "items", tf.ones_initializer())
    options = {"is_grad": False, "access_and_evict_config": {"access_threshold": 2}}
    rows = [mx_rec.sparse_lookup(table, ids, **options) for ids in (delay_ids([7]), [7])]
    assert run_steps(tf.concat(rows, 0), [], 1) == [[0, 1]]


@pytest.mark.all_versions
def test_failed_run_leaves_later_runs_ordered():
    table, train_op = build_counter()
    ids, initializer = create_iterator([[7]])
    early_rows = mx_rec.sparse_lookup(table, ids, is_train=False)
    late_rows = mx_rec.sparse_lookup(table, delay_ids([7]), is_train=False)
    with open_session(initializer, inter_op_parallelism_threads=3) as session:
        session.run([early_rows, train_op])
        with pytest.raises(tf.errors.OutOfRangeError):
            session.run([early_rows, train_op])
        assert [session.run([late_rows, train_op])[0].item() for _ in range(2)] == [2, 3]
        session.run(train_op)  # it needs neither lookup
    assert table.get([7]) == 5
