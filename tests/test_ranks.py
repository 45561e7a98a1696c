"""Sharded tables and dense collectives, on real ranks."""

import gc
import os
import time
import weakref

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from helpers import (
    build_loss,
    build_training,
    create_dataset,
    create_iterator,
    create_optimizer,
    create_test_table,
    is_prepared_in_step,
    open_session,
    run_to_end,
)
from reference import assert_close, sum_by_key
from workloads import compute_gradient, create_reference, train_reference

import mx_rec


def get_communicator():
    return mx_rec.ConfigInitializer.get_instance().runtime.communicator


@pytest.mark.parametrize("rank_count", [1, 2, 4])
@pytest.mark.parametrize("gradients_op", ["sum_gradients", "sum_gradients_and_div_by_ranksize"])
def test_table_gradients_are_summed_or_averaged_over_ranks(run_on_ranks, rank_count, gradients_op):
    def train_one_step(rank):
        table = create_test_table(1, tf.zeros_initializer(), all2all_gradients_op=gradients_op)
        loss = 0.5 * tf.reduce_sum(mx_rec.sparse_lookup(table, [3]))
        train = mx_rec.gradient_descent.create_hash_optimizer(1.0).minimize(loss)
        with open_session() as session:
            session.run(train)
        return table.get(3).tolist()

    expected = -0.5 * rank_count if gradients_op == "sum_gradients" else -0.5
    assert run_on_ranks(rank_count, train_one_step) == [[expected]] * rank_count


@pytest.mark.parametrize("clip_mode", ["value", "global_norm"])
def test_gradient_clipping_applies_to_each_ranks_sum_per_key(run_on_ranks, clip_mode):
    batches = np.array([[1, 2, 2, 2, 5], [2, 2, 5, 5, 6]])

    def train_with_clipping(rank):
        table = create_test_table()
        ids = batches[rank]
        (gradient,) = tf.gradients(build_loss(ids, mx_rec.sparse_lookup(table, ids)), table.variable)
        if clip_mode == "value":
            gradient = tf.IndexedSlices(tf.clip_by_value(gradient.values, -1.5, 1.5), gradient.indices)
        else:
            (gradient,), _ = tf.clip_by_global_norm([gradient], 1.5)
        train = create_optimizer("adagrad").apply_gradients([(gradient, table.variable)])
        with open_session() as session:
            for _ in range(3):
                session.run(train)
        return table.items()

    def compute_clipped_gradients(ids):
        sums = sum_by_key([(ids, compute_gradient(ids, reference.look_up(ids)))])
        values = np.array(list(sums.values()))
        return list(sums), values.clip(-1.5, 1.5) if clip_mode == "value" else values * 1.5 / np.linalg.norm(values)

    reference = create_reference(optimizer="adagrad")
    for _ in range(3):
        reference.apply_gradients(sum_by_key([compute_clipped_gradients(ids) for ids in batches]))
    reference.assert_items_match(*run_on_ranks(2, train_with_clipping))


def test_large_batches_are_prefetched_by_senders_and_owners(run_on_ranks):
    batches = np.random.RandomState(0).randint(20_000, size=(2, 6, 9000))

    def train_to_end(rank):
        table = create_test_table()
        ids = tf.data.make_one_shot_iterator(create_dataset(batches[rank])).get_next()
        train = build_training(table, ids, "adagrad")[1]
        mx_rec.modify_graph_and_start_emb_cache()
        with open_session() as session:
            assert not any(is_prepared_in_step(session, train) for _ in batches[rank])
        queues = get_communicator().plan_cache.queues
        hit_count = sum(queues[name].hit_count for name in queues if repr(table.table_name) in name)
        return table.items(), hit_count

    items, hit_counts = zip(*run_on_ranks(2, train_to_end))
    reference = create_reference(optimizer="adagrad")
    for step in zip(*batches):
        train_reference(reference, step)
    reference.assert_items_match(*items)
    assert sum(hit_counts) > 0


def test_initializer_built_after_the_lookups_ends_all_ranks_together(run_on_ranks):
    def count_steps(rank):
        iterator = tf.data.Iterator.from_structure(tf.int64, [None])
        train = build_training(create_test_table(), iterator.get_next())[1]
        initializer = iterator.make_initializer(create_dataset([[1, 2]] * (2 + rank)))
        with open_session(initializer) as session:
            return len(run_to_end(session, train))

    assert run_on_ranks(2, count_steps) == [2, 2]


def test_prefetched_keys_for_closed_table_are_ignored(run_on_ranks):
    def run_rank(rank):
        table = create_test_table()
        ids, initializer = create_iterator([[1, 2]])
        barrier = mx_rec.allreduce(1)
        build_training(table, ids)
        mx_rec.modify_graph_and_start_emb_cache()
        table.get([1])
        with open_session(initializer) as session:
            for active_rank in range(2):
                if active_rank == rank:
                    session.run(ids)
                    table.close()
                session.run(barrier)
            time.sleep(0.2)  # an owner prepares when it is idle
            return session.run(barrier)

    assert run_on_ranks(2, run_rank) == [2, 2]


@pytest.mark.parametrize("modify", [True, False])
def test_collectives_in_any_order_on_single_thread_do_not_deadlock(run_on_ranks, modify):
    def create_batches(rank):
        return [np.arange(6) * step + rank for step in range(8)]

    def train_to_end(rank):
        tables = [create_test_table() for _ in range(3)]
        ids, initializer = create_iterator(create_batches(rank))
        delays = np.random.RandomState(rank).randint(12, size=23).tolist()

        def add_delay(tensor):
            """Makes the ops become ready in a different order on each rank."""
            for _ in range(delays.pop()):
                tensor = tf.reverse(tf.reverse(tensor, [0]), [0])
            return tensor

        updates = [build_training(table, add_delay(ids))[1] for table in tables]
        sums = [mx_rec.allreduce(add_delay(ids * index)) for index in range(20)]
        if modify:
            mx_rec.modify_graph_and_start_emb_cache()
        with open_session(initializer, inter_op_parallelism_threads=1, use_per_session_threads=True) as session:
            return [step[0] for step in run_to_end(session, [sums, updates])], [table.items() for table in tables]

    sums, items = zip(*run_on_ranks(3, train_to_end))
    reference = create_reference()
    batches = np.array([create_batches(rank) for rank in range(3)])
    assert np.array_equal(sums, [batches.sum(0)[:, None] * np.arange(20)[:, None]] * 3)
    for step in zip(*batches):
        train_reference(reference, step)
    for shards in zip(*items):
        reference.assert_items_match(*shards)


@pytest.mark.parametrize("rank_count", [1, 3])
@pytest.mark.parametrize("reduction", ["sum", "mean", "max", "min", "prod"])
def test_allreduce_matches_numpy_and_is_identical_on_all_ranks(run_on_ranks, rank_count, reduction):
    def create_values(rank):
        random = np.random.RandomState(rank)
        shapes = {(): np.float32, (0, 2): np.float32, (2, 3): np.float64, (100_001,): np.float32}
        return [np.asarray(random.uniform(-1, 1, shape), dtype) for shape, dtype in shapes.items()]

    def run_allreduce(rank):
        with open_session() as session:
            return session.run(mx_rec.allreduce(create_values(rank), reduction))

    results = run_on_ranks(rank_count, run_allreduce)
    for index, values in enumerate(zip(*map(create_values, range(rank_count)))):
        assert_close(results[0][index], getattr(np, reduction)(values, 0))
        assert len({result[index].tobytes() for result in results}) == 1


def test_allreduce_gradient_is_summed_over_ranks(run_on_ranks):
    def differentiate(rank):
        value = tf.constant(1.0)
        with open_session() as session:
            return session.run(tf.gradients(mx_rec.allreduce(value) * (rank + 1), value)[0])

    assert run_on_ranks(3, differentiate) == [6, 6, 6]


def test_allreduce_of_tensor_list_sends_one_message(run_on_ranks):
    def count_messages(rank):
        sums = mx_rec.allreduce([tf.fill([5], float(index)) for index in range(20)])
        with open_session() as session:
            counts = [get_communicator().sent_message_count]
            for _ in range(2):  # one of the runs may include a heartbeat
                session.run(sums)
                counts.append(get_communicator().sent_message_count)
            return min(np.diff(counts))

    assert run_on_ranks(2, count_messages) == [1, 1]


def test_dropped_graph_is_freed(run_on_ranks):
    def is_graph_retained(rank):
        with tf.Graph().as_default():
            ids = create_iterator([[1]])[0]
            mx_rec.allreduce(build_training(create_test_table(), ids)[0])
            mx_rec.modify_graph_and_start_emb_cache()
            graph = weakref.ref(ids.graph)
        del ids
        gc.collect()
        return graph() is not None

    assert run_on_ranks(2, is_graph_retained) == [False, False]


def test_distributed_optimizer_matches_one_rank_on_union_of_batches(run_on_ranks):
    batches = np.random.RandomState(0).randint(9, size=(5, 6))

    def train_to_end(rank):
        table = create_test_table()
        ids, initializer = create_iterator(batches[:, rank :: mx_rec.get_rank_size()])
        weights = tf.Variable(np.array([1, 2, 3], np.float32) + rank)  # all ranks start from rank 0's values
        variable_rows = tf.gather(tf.Variable(np.ones((9, 3), np.float32)), ids)
        loss = tf.reduce_mean((mx_rec.sparse_lookup(table, ids) * weights - variable_rows) ** 2)
        optimizer = mx_rec.DistributedOptimizer(tf.train.MomentumOptimizer(0.1, 0.9), create_optimizer("adagrad"))
        train = optimizer.minimize(loss, tf.train.get_or_create_global_step())
        dense_variables = [variable for variable in tf.global_variables() if not mx_rec.is_table_variable(variable)]
        mx_rec.modify_graph_and_start_emb_cache()
        with open_session(initializer) as session:
            run_to_end(session, train)
            return [*session.run(dense_variables), table.get(range(9))]

    (single_rank_values,) = run_on_ranks(1, train_to_end)
    for rank_values in run_on_ranks(3, train_to_end):
        for actual, expected in zip(rank_values, single_rank_values):
            assert_close(actual, expected)


@pytest.mark.parametrize("rank_count", [2, 3])
def test_ranks_on_one_node_partition_its_cores(run_on_ranks, rank_count):
    def get_threads_and_cores(rank):
        pool_thread_count = mx_rec.ConfigInitializer.get_instance().runtime.thread_pool.thread_count
        return max(pool_thread_count, int(os.environ["TF_NUM_INTRAOP_THREADS"])), os.sched_getaffinity(0)

    thread_counts, cores_by_rank = zip(*run_on_ranks(rank_count, get_threads_and_cores))
    cores = os.sched_getaffinity(0)
    assert sum(thread_counts) <= max(len(cores), rank_count)
    assert sum(map(len, cores_by_rank)) == len(cores) or rank_count > len(cores)
