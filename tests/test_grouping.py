"""The modifier fuses the exchanges of one batch's lookups."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from helpers import build_loss, create_iterator, create_optimizer, create_test_table, open_session, run_to_end

import mx_rec
from mx_rec.runtime.context import get_runtime
from mx_rec.tf.ops.bridge import get_callback_count


def list_exchange_ops(session, fetches):
    """Runs `fetches`, and returns the types of the exchange ops in the run, without their prefix."""
    trace = tf.RunMetadata()
    session.run(fetches, options=tf.RunOptions(output_partition_graphs=True), run_metadata=trace)
    op_types = [node.op for graph in trace.partition_graphs for node in graph.node]
    exchange_types = [op_type for op_type in op_types if op_type.startswith(("MxRecExchange", "MxRecReturn"))]
    return sorted(op_type[len("MxRec") :] for op_type in exchange_types)


@pytest.mark.parametrize(
    ("runner_name", "expected"),
    [
        ("run_on_ranks", ["ExchangeGradients", "ExchangeRows"]),
        pytest.param(
            "run_on_device_ranks", ["ExchangeGradients", "ExchangeKeys", "ReturnRows"], marks=pytest.mark.slow
        ),
    ],
)
def test_tables_of_mixed_dims_and_shardings_share_one_op_per_phase(request, runner_name, expected):
    def trace_step(rank):
        ids, initializer = create_iterator([[rank, 5, 7]] * 3)
        shardings = ("row", "table", "column")
        tables = [create_test_table(dim, sharding=sharding) for dim in (1, 8, 33) for sharding in shardings]
        loss = sum(build_loss(ids, mx_rec.sparse_lookup(table, ids)) for table in tables)
        loss += tf.reduce_sum(mx_rec.sparse_lookup(tables[0], ids, combiner="sum")) * 0
        train_op = create_optimizer().minimize(loss)
        mx_rec.modify_graph_and_start_emb_cache()
        with open_session(initializer) as session:
            return list_exchange_ops(session, train_op)

    assert request.getfixturevalue(runner_name)(2, trace_step) == [expected] * 2


@pytest.mark.all_versions
@pytest.mark.parametrize("runner_name", ["run_on_ranks", "run_on_device_ranks"])
def test_run_of_some_fused_lookups_leaves_other_tables_unchanged(request, runner_name):
    def run_subsets(rank):
        iterator = tf.data.make_initializable_iterator(tf.data.Dataset.range(10).map(lambda n: ([n], [n + 100])))
        first_ids, second_ids = iterator.get_next()
        offset = tf.placeholder(tf.int64, [])
        tables = [create_test_table() for _ in range(4)]
        rows = [
            mx_rec.sparse_lookup(table, ids, access_and_evict_config={"access_threshold": 1})
            for table, ids in zip(tables, [first_ids, second_ids, first_ids + offset])
        ]
        dependent_rows = mx_rec.sparse_lookup(tables[3], tf.cast(rows[0][:, 0] * 100, tf.int64))
        mx_rec.modify_graph_and_start_emb_cache()
        with open_session(iterator.initializer) as session:
            session.run(rows[1])
            session.run(dependent_rows)
            session.run(rows[1], {second_ids: [55]})
            session.run(rows, {offset: 20})
            session.run(rows[2] + rows[0], {offset: 20, rows[0]: np.zeros((1, 3))})
        return [table.items()[0].tolist() for table in tables]

    keys_by_rank = request.getfixturevalue(runner_name)(2, run_subsets)
    keys_by_table = [sorted(first + second) for first, second in zip(*keys_by_rank)]
    assert keys_by_table == [[1, 2], [55, 100, 102], [22, 23], [-50]]


def test_rank_without_data_serves_any_subset_of_fused_lookups(run_on_ranks):
    def evaluate_subset(rank):
        tables = [create_test_table(1) for _ in range(3)]
        ids, initializer = create_iterator([[0, 1]] * (3 * rank))
        for index, table in enumerate(tables):
            table.assign([0, 1], [[index], [10 + index]])
        rows = [mx_rec.sparse_lookup(table, ids, is_train=False) for table in tables]
        mx_rec.modify_graph_and_start_emb_cache()
        with open_session(initializer) as session:
            return np.ravel(run_to_end(session, rows[1:])).tolist()

    assert run_on_ranks(2, evaluate_subset) == [[], [1, 11, 2, 12] * 3]


@pytest.mark.all_versions
@pytest.mark.parametrize("is_train", [True, False])
def test_steady_steps_call_no_python_and_send_as_many_messages_for_any_table_count(run_on_ranks, is_train):
    def count_callbacks_and_messages(rank, table_count):
        ids = tf.data.make_one_shot_iterator(tf.data.Dataset.range(rank, 10**6).batch(16)).get_next()
        tables = [create_test_table() for _ in range(table_count)]
        loss = sum(build_loss(ids, mx_rec.sparse_lookup(table, ids, is_train=is_train)) for table in tables)
        fetches = [mx_rec.allreduce(loss)]
        if is_train:
            fetches.append(create_optimizer().minimize(loss))
        mx_rec.modify_graph_and_start_emb_cache()
        communicator = get_runtime().communicator
        with open_session() as session:
            run_to_end(session, fetches, max_steps=10)
            callback_count = get_callback_count()
            message_count = communicator.sent_message_count
            run_to_end(session, fetches, max_steps=100)
            return get_callback_count() - callback_count, round((communicator.sent_message_count - message_count) / 100)

    expected_message_count = 5 if is_train else 4  # future keys, keys, rows, the all-reduce, and gradients
    for table_count in (1, 6):
        assert run_on_ranks(2, count_callbacks_and_messages, table_count) == [(0, expected_message_count)] * 2
