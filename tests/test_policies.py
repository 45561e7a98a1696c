"""Admission and eviction, one behaviour at a time."""

import time

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from helpers import (
    build_loss,
    build_training,
    create_iterator,
    create_optimizer,
    create_test_table,
    open_session,
    run_to_end,
)
from reference import assert_close
from workloads import build_initial_row, capture_log

import mx_rec
from mx_rec.constants.constants import ASCEND_TIMESTAMP
from mx_rec.util.ops import import_host_pipeline_ops

pytestmark = pytest.mark.usefixtures("graph")


def build_training_step(table, optimizer="adagrad", **thresholds):
    """Returns a function `(session, keys)` that runs one training step, and returns the rows that it read."""
    ids = tf.placeholder(tf.int64, [None])
    rows = mx_rec.sparse_lookup(table, ids, access_and_evict_config=thresholds)
    train_op = create_optimizer(optimizer).minimize(build_loss(ids, rows), tf.train.get_or_create_global_step())
    return lambda session, keys: session.run([rows, train_op], {ids: keys})[0]


def list_keys(table):
    return table.items()[0].tolist()


def test_new_and_returning_keys_after_eviction_get_initial_values():
    table = create_test_table()
    run_step = build_training_step(table, access_threshold=2, eviction_threshold=1)
    with open_session() as session:
        run_step(session, [1, 1])
        row_after_one_step = table.get(1)
        run_step(session, [1])
        run_step(session, [])
        table.evict()
        assert table.size() == 0
        assert_close(run_step(session, [6, 6, 1]), [build_initial_row(3), build_initial_row(3), [0, 0, 0]])
        run_step(session, [1, 1])
    assert table.stats()["evicted"] == 1 and table.stats()["row_bytes"] == 2 * 2 * 3 * 4
    assert_close(table.get([6, 1]), [row_after_one_step] * 2)  # 6 and 1 get equal gradients


@pytest.mark.parametrize("policy", [None, mx_rec.KeyLimit(6000)])
def test_memory_use_under_key_churn_stays_bounded(policy):
    table = create_test_table(policy=policy)
    byte_counts = []
    run_step = build_training_step(table, eviction_threshold=None if policy else 3)
    with open_session() as session:
        for step in range(300):
            run_step(session, np.arange(2000) + 2000 * step)
            table.evict()
            byte_counts.append(sum(value for name, value in table.stats().items() if name.endswith("bytes")))
    assert byte_counts[-1] <= 1.05 * byte_counts[30]
    assert table.size() <= 6000 and list_keys(table)[-4000:] == list(range(596_000, 600_000))


def test_admission_gives_pending_keys_no_row_and_does_not_count_evaluation():
    table = create_test_table()
    run_step = build_training_step(table, access_threshold=3)
    evaluation_rows = mx_rec.sparse_lookup(table, [1, 2, 2, 3], is_train=False)
    with open_session() as session:
        assert not run_step(session, [1, 2]).any()  # nothing is admitted
        for _ in range(3):
            session.run(evaluation_rows)
        assert run_step(session, [1, 1, 2]).any(1).tolist() == [True, True, False]
    stats = table.stats()
    assert [stats[name] for name in ("rows", "waiting_keys", "admitted", "refused")] == [1, 1, 1, 3]


def test_set_threshold_hides_rows_when_raised_and_freezes_counts_at_zero():
    table = create_test_table()
    threshold = tf.placeholder(tf.int32)
    run_step = build_training_step(table, access_threshold=1)
    set_threshold_op = import_host_pipeline_ops().set_threshold(threshold, emb_name=table.table_name)
    with open_session() as session:
        run_step(session, [1])
        trained_row = table.get(1)
        session.run(set_threshold_op, {threshold: 3})
        assert not run_step(session, [1]).any()
        session.run(set_threshold_op, {threshold: 0})
        assert not run_step(session, [1, 1, 2, 2, 2]).any()
        session.run(set_threshold_op, {threshold: 3})
        assert np.array_equal(run_step(session, [1, 2]), [trained_row, [0, 0, 0]])
        with pytest.raises(tf.errors.InvalidArgumentError, match="emb_name must be a table with an admission"):
            session.run(mx_rec.set_threshold(2, "unknown_table"))


def test_assign_before_or_after_setting_thresholds_admits_the_keys():
    table = create_test_table(1)
    table.assign([1], [[5]])
    run_step = build_training_step(table, access_threshold=9)
    table.assign([2], [[6]])
    with open_session() as session:
        assert run_step(session, [1, 2, 3]).tolist() == [[5], [6], [0]]


def test_assign_with_time_to_live_sets_the_access_time():
    table = create_test_table(1)
    timestamp = tf.placeholder(tf.int64, [])
    table.assign([1, 2], [[5], [6]])
    rows = mx_rec.sparse_lookup(table, [9], access_and_evict_config={"eviction_threshold": 100}, timestamps=timestamp)
    with open_session() as session:
        session.run(rows, {timestamp: 1_700_000_000})
        table.evict()
        assert list_keys(table) == [1, 2, 9]
        session.run(rows, {timestamp: 1_700_000_100})
    table.assign([2], [[7]])
    table.evict()
    assert list_keys(table) == [2, 9]


def test_admission_with_ids_from_another_table_counts_all_lookups_first():
    table = create_test_table()
    other_table = create_test_table(1, tf.zeros_initializer())
    ids = tf.placeholder(tf.int64, [1])
    dependent_ids = ids + tf.cast(mx_rec.sparse_lookup(other_table, ids, is_grad=False)[:, 0], tf.int64)
    all_rows = [
        mx_rec.sparse_lookup(table, keys, access_and_evict_config={"access_threshold": 2})
        for keys in (ids, dependent_ids)
    ]
    train_op = create_optimizer().minimize(tf.reduce_sum(all_rows))
    with open_session() as session:
        assert all(np.all(session.run([all_rows, train_op], {ids: [key]})[0]) for key in range(200))


def test_minimize_with_a_lookup_shared_by_losses_of_different_batches_raises():
    table = create_test_table(policy=mx_rec.KeyLimit(9))
    shared_loss, first_loss, second_loss = (
        tf.reduce_sum(mx_rec.sparse_lookup(table, create_iterator([[1]])[0])) for _ in range(3)
    )
    create_optimizer().minimize(shared_loss + first_loss)
    with pytest.raises(ValueError, match="give each loss a sparse_lookup of its own"):
        create_optimizer().minimize(shared_loss + second_loss)


def test_key_limit_with_two_updates_in_one_run_is_enforced():
    table = create_test_table(policy=mx_rec.KeyLimit(3000))
    ids = tf.placeholder(tf.int64, [None])
    train_ops = [build_training(table, ids + offset, "sgd")[1] for offset in (0, 10**9)]
    with open_session() as session:
        for step in range(200):
            session.run(train_ops, {ids: np.arange(1000) + 1000 * step})
            assert table.size() <= 3000


def test_bloom_filter_with_rare_keys_bounds_memory_and_admits_frequent_keys():
    table = create_test_table(policy=mx_rec.BloomFilter(20_000))
    frequent_keys = -2 - np.arange(500)
    run_step = build_training_step(table, access_threshold=4)
    with open_session() as session:
        for step in range(100):
            rows = run_step(session, [*frequent_keys, *(np.arange(2000) + 2000 * step)])
            assert step != 3 or rows[:500].any(1).mean() > 0.97
    assert set(frequent_keys) <= set(list_keys(table)) and table.size() < 520
    assert table.stats()["waiting_keys"] == 0 and table.stats()["policy_bytes"] < 400_000


@pytest.mark.parametrize("is_added_before_lookup", [True, False])
def test_timestamp_collection_is_used_only_if_filled_before_the_lookup(is_added_before_lookup):
    table = create_test_table()
    batch, iterator_initializer = create_iterator([[100, 1], [150, 2], [200, 3]])
    if is_added_before_lookup:
        tf.add_to_collection(ASCEND_TIMESTAMP, create_iterator([[0]])[0])  # another iterator's
        with pytest.raises(ValueError, match="must hold one tensor from the batch"):
            mx_rec.sparse_lookup(table, batch[1:], access_and_evict_config={"eviction_threshold": 100})
        tf.add_to_collection(ASCEND_TIMESTAMP, batch[0])
    rows = mx_rec.sparse_lookup(table, batch[1:], access_and_evict_config={"eviction_threshold": 100})
    with open_session(iterator_initializer) as session:
        if not is_added_before_lookup:
            tf.add_to_collection(ASCEND_TIMESTAMP, batch[0])
            with pytest.raises(tf.errors.FailedPreconditionError, match="before calling sparse_lookup"):
                session.run(rows)
            return
        for _ in range(3):
            session.run(rows)
    table.evict()
    assert list_keys(table) == [2, 3]


def test_evict_hook_with_step_interval_evicts_after_each_multiple():
    table = create_test_table()
    sizes = []
    run_step = build_training_step(table, eviction_threshold=1)
    with tf.train.MonitoredTrainingSession(hooks=[mx_rec.EvictHook(True, evict_step_interval=3)]) as session:
        for key in range(7):
            run_step(session, [key])
            sizes.append(table.size())
    assert sizes == [1, 2, 1, 2, 3, 1, 2]


def test_evict_hook_without_evicting_tables_logs_a_warning():
    build_training_step(create_test_table())
    with capture_log() as messages, tf.train.MonitoredTrainingSession(hooks=[mx_rec.EvictHook(True)]):
        assert "nothing to do" in messages[0]


def test_evict_hook_with_time_interval_evicts_at_the_same_steps_on_all_ranks(run_on_ranks):
    def list_eviction_steps(rank):
        table = create_test_table()
        run_step = build_training_step(table, eviction_threshold=1)
        eviction_steps = []
        evict = table.evict

        def record_and_evict():
            eviction_steps.append(table.step_count)
            evict()

        table.evict = record_and_evict
        time.sleep(0.2 * rank)  # so that the timers of the ranks start at different times
        with tf.train.MonitoredTrainingSession(hooks=[mx_rec.EvictHook(True, evict_time_interval=0.1)]) as session:
            for key in range(60):
                run_step(session, [key])
                time.sleep(0.01)
        return eviction_steps

    first_result, *other_results = run_on_ranks(3, list_eviction_steps)
    assert len(first_result) >= 2 and other_results == [first_result, first_result]


def test_lookup_served_by_an_exhausted_rank_uses_the_default_value_of_the_requester(run_on_ranks):
    def evaluate(rank):
        table = create_test_table(2)
        ids, iterator_initializer = create_iterator([[0, 1, 2, -1]] * rank)
        table.assign([2], [[5, 6]])
        rows = mx_rec.sparse_lookup(table, ids, is_train=False, serving_default_value=[rank, 9])
        with open_session(iterator_initializer) as session:
            return [batch_rows.tolist() for batch_rows in run_to_end(session, rows)]

    assert run_on_ranks(2, evaluate) == [[], [[[1, 9], [1, 9], [5, 6], [1, 9]]]]


def test_padding_keys_in_training_keep_their_initial_rows():
    table = create_test_table(padding_keys=0, padding_keys_mask=True, padding_keys_len=2)
    run_step = build_training_step(table, "ftrl")
    with open_session() as session:
        for _ in range(2):
            run_step(session, [0, 1])
    assert (table.get([0, 1]) == build_initial_row(3)).all(1).tolist() == [True, False]


def build_lookup(policy=None, **options):
    return mx_rec.sparse_lookup(create_test_table(policy=policy), [1], **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": "lru"}, "policy must be a ShowClick"),
        ({"policy": mx_rec.KeyLimit(5, "fifo")}, "order must be one of 'lru', 'lfu'"),
        ({"policy": mx_rec.ShowClick(evict_percentage=10)}, r"evict_percentage must be a number in \[0, 1\)"),
        ({"policy": mx_rec.ShowClick()}, "clicks must be given"),
        ({"clicks": [1]}, "clicks must be None"),
        ({"access_and_evict_config": {"threshold": 2}}, "a dict with keys among"),
        ({"access_and_evict_config": {"faae_coefficient": 0}}, "faae_coefficient must be an integer from 1"),
        (
            {"policy": mx_rec.ShowClick(), "access_and_evict_config": {"access_threshold": 2}},
            "must be None for a table",
        ),
        ({"access_and_evict_config": {"eviction_threshold": 2}, "timestamps": 1.5}, "timestamps must be integers"),
        ({"serving_default_value": [1, 2]}, "serving_default_value must be one number or 3"),
    ],
)
def test_policy_with_invalid_options_raises(options, message):
    with pytest.raises(ValueError, match=message):
        build_lookup(**options)


@pytest.mark.parametrize("first_threshold", [None, 2])
def test_lookups_with_different_thresholds_raise(first_threshold):
    table = create_test_table()
    build_training_step(table, access_threshold=first_threshold)
    with pytest.raises(ValueError, match="the same for all lookups"):
        build_training_step(table, access_threshold=3)
