"""A tf.function fuses its independent exchanges, and keeps the program order of the others."""

from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from helpers import build_loss, create_optimizer, create_test_table
from workloads import capture_log

import mx_rec
from mx_rec.config import parse_thresholds
from mx_rec.runtime.context import get_runtime
from mx_rec.tf.ops import function_fusion

pytestmark = pytest.mark.skipif(tf.__version__.startswith("1."), reason="eager execution needs TensorFlow 2")


def count_messages(function, *arguments, **keywords):
    communicator = get_runtime().communicator
    message_count = communicator.sent_message_count
    function(*arguments, **keywords)
    return communicator.sent_message_count - message_count


def read_rows(tables):
    """Returns the bytes of the rows of all keys that the tests use."""
    return [table.get(np.arange(64)).tobytes() for table in tables]


def train_tables(tables, optimizers, ids):
    """Runs one step with a separate `apply_gradients` for each table, and returns the looked-up rows."""
    with tf.GradientTape() as tape:
        rows = [mx_rec.sparse_lookup(table, ids + index) for index, table in enumerate(tables)]
        loss = sum(build_loss(ids, table_rows) for table_rows in rows)
    variables = [table.variable for table in tables]
    for optimizer, gradient, variable in zip(optimizers, tape.gradient(loss, variables), variables):
        optimizer.apply_gradients([(gradient, variable)])
    return rows


def test_function_sends_as_many_messages_for_any_table_count(run_on_eager_ranks):
    def train(rank, table_count, is_traced):
        shardings = ["row", "table", "column"] * 2
        tables = [create_test_table(2 + index, sharding=shardings[index]) for index in range(table_count)]
        optimizers = [create_optimizer() for _ in tables]

        def run_step(ids):
            return train_tables(tables, optimizers, ids)

        step = tf.function(run_step, autograph=False) if is_traced else run_step
        ids = tf.range(rank, 8, dtype=tf.int64)
        step(ids)
        message_count = count_messages(lambda: [step(ids) for _ in range(20)])
        return round(message_count / 20), read_rows(tables)

    for table_count in (1, 6):
        expected_rows = run_on_eager_ranks(2, train, table_count, False)[0][1]
        assert run_on_eager_ranks(2, train, table_count, True) == [(3, expected_rows)] * 2  # keys, rows and gradients


def test_keras_sends_as_many_messages_for_any_layer_count(run_on_eager_ranks):
    pytest.importorskip("keras", "3.0")

    def train(rank, layer_count):
        import keras

        keras.utils.set_random_seed(0)
        ids = keras.Input((layer_count, 2), dtype="int64")
        layers = [
            mx_rec.keras.Embedding(2, "sum", learning_rate=0.1 / (1 + index), name=f"layer_{index}")
            for index in range(layer_count)
        ]
        rows = [keras.layers.BatchNormalization()(layer(ids[:, index])) for index, layer in enumerate(layers)]
        model = keras.Model(ids, keras.layers.Dense(1)(keras.ops.concatenate(rows, 1)))
        model.compile("sgd", "mse")
        features = np.random.RandomState(rank).randint(64, size=(24, layer_count, 2))
        labels = np.float32(features[:, 0, 0] % 2)
        options = {"batch_size": 2, "verbose": 0}

        def count_messages_per_step(method, **keywords):
            method(features[:4], labels[:4], **options, **keywords)
            short_count = count_messages(method, features[:4], labels[:4], **options, **keywords)
            return round((count_messages(method, features, labels, **options, **keywords) - short_count) / 10)

        message_counts = [count_messages_per_step(model.fit, shuffle=False), count_messages_per_step(model.evaluate)]
        return message_counts, read_rows([layer.table for layer in layers])

    def train_without_fusion(rank, layer_count):
        with mock.patch.object(function_fusion, "is_traced", return_value=False):
            return train(rank, layer_count)

    expected_counts = [6, 3]  # batch counts, keys and rows; in training also two all-reduces, and gradients
    unfused_counts, expected_rows = run_on_eager_ranks(2, train_without_fusion, 6)[0]
    assert unfused_counts == [21, 13]
    assert run_on_eager_ranks(2, train, 6) == [(expected_counts, expected_rows)] * 2
    assert run_on_eager_ranks(2, train, 1)[0][0] == expected_counts


def look_up_around_update(rank, tables, optimizers, ids):
    before = [mx_rec.sparse_lookup(table, ids, is_train=False) for table in tables]
    rows = train_tables(tables, optimizers, ids) + train_tables(tables, optimizers, ids + 1)
    return before + rows + [mx_rec.sparse_lookup(table, ids, is_train=False) for table in tables]


def look_up_in_alternating_modes(rank, tables, optimizers, ids):
    modes = [True, False, True, True, False]
    return [
        mx_rec.sparse_lookup(table, ids + index, is_train=is_train)
        for table in tables
        for index, is_train in enumerate(modes)
    ]


def look_up_around_assignment(rank, tables, optimizers, ids):
    before = mx_rec.sparse_lookup(tables[0], ids)
    tf.py_function(lambda: tables[1].assign([2, 3], np.full((2, 3), 7, np.float32)), [], [])
    return [before, mx_rec.sparse_lookup(tables[1], ids)]


def look_up_dependent_ids(rank, tables, optimizers, ids):
    first = mx_rec.sparse_lookup(tables[0], ids)
    second = mx_rec.sparse_lookup(tables[1], ids + tf.cast(first[:, 0] > -9, tf.int64))
    offset = optimizers[0].offset
    offset.assign(tf.cast(second[0, 0] > -9, tf.int64) + offset)
    return [first, second, mx_rec.sparse_lookup(tables[0], ids + offset), mx_rec.sparse_lookup(tables[2], ids)]


def look_up_with_rank_specific_ops(rank, tables, optimizers, ids):
    first = mx_rec.sparse_lookup(tables[0], ids)
    if rank == 0:
        tf.print(tf.size(first))
        tf.debugging.assert_less(first, 100.0)
    return [first, mx_rec.sparse_lookup(tables[1], tf.cast(ids, tf.float32))]  # float ids have an assertion


def look_up_positions(rank, tables, optimizers, ids):
    first = mx_rec.sparse_lookup(tables[0], ids)
    return [first, mx_rec.sparse_lookup(tables[1], tf.range(tf.shape(first)[0]))]


def train_in_control_flow(rank, tables, optimizers, ids):
    def run_iteration(index, total):
        def train():
            return tf.reshape(train_tables(tables, optimizers, ids + index)[0], [4, 3])

        return index + 1, total + tf.cond(tf.equal(index, 1), lambda: total, train)

    before = mx_rec.sparse_lookup(tables[0], ids)
    initial_values = [tf.constant(0, tf.int64), tf.zeros([4, 3])]
    total = tf.while_loop(lambda index, _: index < 3, run_iteration, initial_values)[1]
    return [before, total, mx_rec.sparse_lookup(tables[1], ids)]


def look_up_around_nested_update(rank, tables, optimizers, ids):
    before = [mx_rec.sparse_lookup(table, ids) for table in tables]
    tf.function(lambda ids: train_tables(tables, optimizers, ids), autograph=False)(ids)
    return before + [mx_rec.sparse_lookup(table, ids) for table in tables]


def train_through_nested_function(rank, tables, optimizers, ids):
    with tf.GradientTape() as tape:
        rows = tf.function(lambda ids: [mx_rec.sparse_lookup(table, ids) for table in tables[:2]])(ids)
        rows.append(mx_rec.sparse_lookup(tables[2], ids))
        loss = sum(build_loss(ids, table_rows) for table_rows in rows)
    variables = [table.variable for table in tables]
    optimizers[0].apply_gradients(zip(tape.gradient(loss, variables), variables))
    return rows


@pytest.mark.parametrize(
    ("program", "has_policy"),
    [
        (look_up_around_update, False),
        (look_up_around_update, True),
        (look_up_in_alternating_modes, False),
        (look_up_in_alternating_modes, True),
        (look_up_around_assignment, False),
        (look_up_dependent_ids, False),
        (look_up_with_rank_specific_ops, False),
        (look_up_positions, False),
        (train_in_control_flow, False),
        (look_up_around_nested_update, False),
        (train_through_nested_function, False),
    ],
)
def test_function_matches_eager_execution_when_ranks_retrace_separately(run_on_eager_ranks, program, has_policy):
    def run_program(rank, is_traced):
        shardings = ("row", "column", "replicated")
        tables = [create_test_table(sharding=sharding) for sharding in shardings]
        if has_policy:
            tables = [create_test_table(policy=[mx_rec.KeyLimit(9)]) for _ in range(2)]
            tables[0].set_thresholds(parse_thresholds({"access_threshold": 3}))
        optimizers = [create_optimizer("adagrad") for _ in tables]
        optimizers[0].offset = tf.Variable(0, dtype=tf.int64)

        def run_step(ids):
            return program(rank, tables, optimizers, ids)

        steps = [run_step] * 3
        if is_traced:  # in the second step, only rank 1 uses a trace with dynamic shapes
            steps = [tf.function(run_step, autograph=False)] * 3
            if rank == 1:
                steps[1] = tf.function(run_step, [tf.TensorSpec([None], tf.int64)], autograph=False)
        results = [step(tf.range(4, dtype=tf.int64) + rank + index) for index, step in enumerate(steps)]
        return [rows.numpy().tobytes() for rows in tf.nest.flatten(results)], read_rows(tables)

    assert run_on_eager_ranks(2, run_program, True) == run_on_eager_ranks(2, run_program, False)


def test_function_on_one_rank_keeps_nested_update_between_its_lookups(run_on_eager_ranks):
    def run_program(rank, is_traced):
        tables = [create_test_table() for _ in range(3)]
        optimizers = [create_optimizer("adagrad")]

        def run_step(ids):
            return look_up_around_nested_update(rank, tables, optimizers, ids)

        step = tf.function(run_step, autograph=False) if is_traced else run_step
        return [rows.numpy().tobytes() for _ in range(10) for rows in step(tf.range(4, dtype=tf.int64))]

    assert run_on_eager_ranks(1, run_program, True) == run_on_eager_ranks(1, run_program, False)


def test_ids_that_depend_on_dynamic_shape_of_rows_log_warning(run_on_eager_ranks):
    def look_up(rank):
        tables = [create_test_table() for _ in range(2)]

        def run_step(ids):
            rows = mx_rec.sparse_lookup(tables[0], ids)
            return mx_rec.sparse_lookup(tables[1], tf.reshape(ids, tf.shape(rows)[:1]))

        with capture_log() as messages:
            tf.function(run_step, [tf.TensorSpec([None], tf.int64)], autograph=False)([1, 2])
        return sum("dynamic shape of another lookup's rows" in message for message in messages)

    assert run_on_eager_ranks(2, look_up) == [1, 1]
