"""Ranks whose data differs in length, or is empty. tests/unit/test_protocol.py covers the protocol itself."""

import time
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from helpers import build_training, create_dataset, create_iterator, create_test_table, open_session, run_to_end
from reference import assert_close
from test_job import make_slow_case
from workloads import capture_log, create_reference, train_reference

import mx_rec


@pytest.mark.parametrize(
    ("batch_counts", "is_one_shot", "modify"),
    [
        ((5, 7, 0), False, True),
        pytest.param((5, 7, 3), False, False, marks=pytest.mark.all_versions),
        pytest.param((5, 7, 3), True, True, marks=pytest.mark.all_versions),
        make_slow_case((5, 7, 0), False, False),
        make_slow_case((5, 7, 3), False, True),
        make_slow_case((5, 7, 3), True, False),
    ],
)
def test_training_with_uneven_data_stops_all_ranks_and_logs_unread_batches(
    run_on_ranks, batch_counts, is_one_shot, modify
):
    def train_to_end(rank):
        table = create_test_table()
        dataset = tf.data.Dataset.from_tensor_slices(np.arange(batch_counts[rank])[:, None] + rank)
        iterator = (tf.data.make_one_shot_iterator if is_one_shot else tf.data.make_initializable_iterator)(dataset)
        train = build_training(table, iterator.get_next())[1]
        if modify:
            mx_rec.modify_graph_and_start_emb_cache()
        initializers = [] if is_one_shot else [iterator.initializer]
        with capture_log() as log, open_session(*initializers) as session:
            step_count = len(run_to_end(session, train))
        return step_count, log, table.get(range(10))

    step_counts, logs, rows = zip(*run_on_ranks(3, train_to_end))
    reference = create_reference()
    for step in range(batch_counts[2]):
        train_reference(reference, [[step + rank for rank in range(3)]])
    assert step_counts == (batch_counts[2],) * 3
    for count, (line,) in zip(batch_counts[:2], logs):
        assert "ran out of data" in line and f"leaves {count - batch_counts[2]} of its {count} batches unread" in line
    assert_close(rows, [reference.look_up(range(10), is_train=False)] * 3)


@pytest.mark.parametrize("modify", [True, False])
def test_prediction_with_uneven_data_returns_each_example_once(run_on_ranks, modify):
    ids_by_rank = np.split(np.arange(103), [60, 60])
    rows = np.arange(103 * 3).reshape(103, 3)

    def predict(rank):
        table = create_test_table()
        table.assign(ids_by_rank[rank], rows[ids_by_rank[rank]])
        iterator = tf.data.make_initializable_iterator(tf.data.Dataset.from_tensor_slices(ids_by_rank[rank]).batch(8))
        looked_up = mx_rec.sparse_lookup(table, iterator.get_next(), is_train=False)
        total = mx_rec.allreduce(tf.shape(looked_up)[0])
        if modify:
            mx_rec.modify_graph_and_start_emb_cache()
        with open_session(iterator.initializer) as session:
            return run_to_end(session, [looked_up, total])

    results = run_on_ranks(3, predict)
    assert np.array_equal(np.concatenate([looked_up for steps in results for looked_up, _ in steps]), rows)
    assert sum(total for _, total in results[0]) == 103


@pytest.mark.parametrize("modify", [True, False])
def test_training_with_skewed_and_empty_batches_matches_reference(run_on_ranks, modify):
    steps = [([1, 2, 3], [-1], [-1, -1]), ([-1], [-1], [-1]), ([3, 6], [9], [3, 0]), ([1], [], [2]), ([], [], [])]

    def train_to_end(rank):
        table = create_test_table()
        ids, initializer = create_iterator([step[rank] for step in steps])
        fetches = build_training(table, ids)
        if modify:
            mx_rec.modify_graph_and_start_emb_cache()
        with open_session(initializer) as session:
            return [rows for rows, _ in run_to_end(session, fetches)], table.items()

    fetched_rows, items = zip(*run_on_ranks(3, train_to_end))
    reference = create_reference()
    for step_index, step in enumerate(steps):
        for rank, expected in enumerate(train_reference(reference, step)):
            assert_close(fetched_rows[rank][step_index], expected)
    reference.assert_items_match(*items)


@pytest.mark.parametrize(
    ("delay", "batch_count"), [pytest.param(0, 2, marks=pytest.mark.all_versions), make_slow_case(0.6, 2), (0.4, 0)]
)
def test_evaluation_continues_through_collectives_without_lookup_or_iterator(run_on_ranks, delay, batch_count):
    def evaluate(rank):
        table = create_test_table()
        iterator = tf.data.make_initializable_iterator(create_dataset([[1, 2]] * 6).take(6 if rank else batch_count))
        ids = iterator.get_next()
        table.assign([1], [[1, 2, 3]])

        def get_ids_after_delay():
            time.sleep(delay if rank == 0 else 0)
            return np.arange(2)

        delayed_ids = tf.py_func(get_ids_after_delay, [], tf.int64)
        rows, fixed_rows = (
            mx_rec.sparse_lookup(table, keys, is_train=False) for keys in (ids, tf.reshape(delayed_ids, [2]))
        )
        totals = mx_rec.allreduce([tf.reduce_sum(rows * fixed_rows[1]), tf.size(ids)])
        with open_session(inter_op_parallelism_threads=4, use_per_session_threads=True) as session:
            for _ in range(2):
                session.run(iterator.initializer)
                steps = run_to_end(session, totals)
        return np.sum(steps, 0).tolist()

    assert run_on_ranks(2, evaluate)[1] == [(6 + batch_count) * 14, (6 + batch_count) * 2]


def test_dense_training_on_read_only_rows_stops_all_ranks_together(run_on_ranks):
    def train_to_end(rank):
        table = create_test_table(1)
        weight = tf.Variable(1.0)
        ids, initializer = create_iterator([[1]] * (2 + 4 * rank))
        table.assign([1], [[1]])
        (gradient,) = tf.gradients(weight * mx_rec.sparse_lookup(table, ids, is_train=False), weight)
        train = tf.train.GradientDescentOptimizer(1).apply_gradients([(mx_rec.allreduce(gradient), weight)])
        with open_session(initializer) as session:
            return len(run_to_end(session, train)), session.run(weight)

    assert run_on_ranks(2, train_to_end) == [(2, -3), (2, -3)]


@pytest.mark.parametrize("shares_iterator", [True, False])
def test_evaluation_with_fixed_step_count_may_exceed_one_ranks_data(run_on_ranks, shares_iterator):
    def alternate_modes(rank):
        table = create_test_table()
        iterator = tf.data.Iterator.from_structure(tf.int64, [None])
        step_counts = []
        train_initializer = iterator.make_initializer(create_dataset([[1]] * 3))
        ids = iterator.get_next()
        test_ids, test_initializer = create_iterator([[1]] * (1 + 5 * rank))
        if shares_iterator:
            test_ids = ids
            test_initializer = iterator.make_initializer(create_dataset([[1]] * (1 + 5 * rank)))
        train = build_training(table, ids)[1]
        test_rows = mx_rec.sparse_lookup(table, test_ids, is_train=False)
        with open_session() as session:
            for _ in range(3):
                session.run(test_initializer)
                step_counts.append(len(run_to_end(session, test_rows, max_steps=4)))
                session.run(train_initializer)
                step_counts.append(len(run_to_end(session, train)))
        return step_counts

    assert run_on_ranks(2, alternate_modes) == [[1, 3] * 3, [4, 3] * 3]


@pytest.mark.all_versions
@pytest.mark.parametrize("batch_counts", [(9, 3), (5, 0), (9, 9)])
@pytest.mark.parametrize("run_count", [5, 7])
def test_evaluation_of_eval_steps_returns_before_mpi_call_of_program(run_on_ranks, batch_counts, run_count):
    def evaluate(rank):
        from mpi4py import MPI

        dataset = tf.data.Dataset.range(batch_counts[rank]).batch(1).filter(lambda _: True)  # of unknown length
        ids = tf.data.make_one_shot_iterator(dataset).get_next()
        rows = mx_rec.sparse_lookup(create_test_table(), ids, is_train=False)
        with mock.patch.object(mx_rec.ConfigInitializer.get_instance(), "eval_steps", 5):
            mx_rec.modify_graph_and_start_emb_cache()
        step_counts = []
        for _ in range(2):  # the iterator starts again in each session
            with open_session() as session:
                step_counts.append(MPI.COMM_WORLD.allgather(len(run_to_end(session, rows, max_steps=run_count))))
        return step_counts

    assert run_on_ranks(2, evaluate) == [[[min(count, 5) for count in batch_counts]] * 2] * 2
