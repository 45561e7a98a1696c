"""A table belongs to its graph and behaves like a variable there: in lifetime, initialization and saving."""

import contextlib
import gc
import weakref

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from cluster import run_python
from helpers import build_training, create_iterator, create_test_table, open_session
from saving import read_table_contents
from workloads import capture_log

import mx_rec
from mx_rec.tf import table_scope

pytestmark = pytest.mark.usefixtures("graph")
KEY = 7


class CounterModel:
    """A model whose row and dense variable both count the steps."""

    def __init__(self):
        self.table = mx_rec.create_table(tf.int64, 1, "items", tf.zeros_initializer())
        self.bias = tf.get_variable("model/bias", [], initializer=tf.zeros_initializer())
        self.unused = tf.get_variable("auxiliary/unused", [])
        self.row = mx_rec.sparse_lookup(self.table, KEY, is_train=False)[0]
        loss = -mx_rec.sparse_lookup(self.table, KEY)[0] - self.bias
        sparse_optimizer = mx_rec.gradient_descent.create_hash_optimizer(1.0)
        optimizer = mx_rec.DistributedOptimizer(tf.train.GradientDescentOptimizer(1.0), sparse_optimizer)
        self.train_op = optimizer.minimize(loss)

    def run_steps(self, session, step_count):
        for _ in range(step_count):
            session.run(self.train_op)
        return session.run([self.row, self.bias])


@contextlib.contextmanager
def open_new_graph():
    with tf.Graph().as_default(), tf.Session() as session:
        yield session


def save_counter_model(directory, step_count):
    with open_new_graph() as session:
        model = CounterModel()
        session.run(tf.global_variables_initializer())
        model.run_steps(session, step_count)
        return tf.train.Saver().save(session, str(directory / "model"))


def train_in_two_graphs(rank):
    results = []
    for dim in (2, 2, 3):
        with tf.Graph().as_default():
            table = create_test_table(
                dim, tf.random_normal_initializer(), "items", sharding="auto", host_vocabulary_size=99
            )
            rows, train = build_training(table, np.arange(4) + rank)
            with tf.Session() as session:
                session.run([variable.initializer for variable in tf.global_variables() if "beta" in variable.name])
                results.append([session.run([rows, train])[0].tolist() for _ in range(2)])
    assert results[0] == results[1] and results[0][0] != results[0][1]


@pytest.mark.parametrize("rank_count", [1, 2])
def test_create_table_in_new_graph_starts_from_initial_rows(run_on_ranks, rank_count):
    run_on_ranks(rank_count, train_in_two_graphs)


def test_create_table_in_same_graph_returns_same_table():
    table = create_test_table(2, name="items")
    assert create_test_table(2, name="items") is table
    with pytest.raises(ValueError, match="whose dim is 2, and not 3"):
        create_test_table(3, name="items")


def test_lookup_of_table_from_other_graph_raises():
    table = create_test_table(name="items")
    with tf.Graph().as_default():
        create_test_table(name="items")
        with pytest.raises(ValueError, match="'items' belongs to another graph"):
            mx_rec.sparse_lookup(table, [1])


def check_unreferenced_graph_is_freed(rank):
    def train_graph():
        with tf.Graph().as_default() as graph:
            table = create_test_table(policy=mx_rec.KeyLimit(100), name="unreferenced")
            ids, initializer = create_iterator([[1, 2], [3]])
            train = build_training(table, ids * 2)[1]
            metric = mx_rec.sparse_lookup(table, [1], is_train=False)
            mx_rec.set_threshold(1)
            mx_rec.modify_graph_and_start_emb_cache()
            tf.train.Saver()
            with open_session(initializer) as session:
                session.run([tf.report_uninitialized_variables(), train, metric])
        return table.storage, weakref.ref(graph)

    storage, graph_reference = train_graph()
    gc.collect()
    assert graph_reference() is None and storage.is_closed


@pytest.mark.all_versions
def test_unreferenced_graph_frees_its_tables(run_on_ranks, run_on_device_ranks):
    run_on_ranks(2, check_unreferenced_graph_is_freed)
    run_on_device_ranks(1, check_unreferenced_graph_is_freed)


def test_create_table_frees_large_unreferenced_tables_without_automatic_collection(monkeypatch):
    monkeypatch.setattr(table_scope, "_MIN_BYTES_TO_COLLECT", 1)
    gc.disable()
    try:
        with tf.Graph().as_default():
            table = create_test_table(1)
            table.assign([1], [[1]])
        storage = table.storage
        del table
        create_test_table()
    finally:
        gc.enable()
    assert storage.is_closed


def check_initializer_resets(rank):
    table = create_test_table(initializer=tf.random_normal_initializer(), row_dtype=tf.bfloat16)
    ids, iterator_initializer = create_iterator([[1, 2, rank], [2, 3], [1, 4], [5]])
    rows = mx_rec.sparse_lookup(table, ids, access_and_evict_config={"access_threshold": 2})
    train = mx_rec.lazy_adam.create_hash_optimizer(0.1).minimize(tf.reduce_sum(rows))
    increase_threshold = mx_rec.set_threshold(9)
    mx_rec.modify_graph_and_start_emb_cache()
    results = []
    with tf.Session() as session:
        for _ in range(2):
            session.run([tf.global_variables_initializer(), iterator_initializer])
            assert table.size() == 0
            results.append([session.run([rows, train])[0].tolist() for _ in range(3)] + [read_table_contents(table)])
            session.run(increase_threshold)
    assert results[0] == results[1]


def test_variable_initializer_resets_trained_table(run_on_ranks, run_on_device_ranks):
    run_on_ranks(2, check_initializer_resets)
    run_on_device_ranks(1, check_initializer_resets)


@pytest.mark.parametrize("source", ["assign", "warm_start"])
def test_variable_initializer_keeps_rows_from_before_first_step(tmp_path, source):
    prefix = save_counter_model(tmp_path, 3)
    model = CounterModel()
    if source == "assign":
        model.table.assign([KEY], [[3]])
    else:
        mx_rec.warm_start(prefix, "items")
    with open_session() as session, capture_log() as log:
        session.run(tf.global_variables_initializer())
        assert model.run_steps(session, 1) == [4, 1]
        session.run(model.table.variable.initializer)
    assert model.table.size() == 0 and "repeat assign()" in log[0]


def test_restore_in_other_graph_leaves_training_table_unchanged(tmp_path):
    prefix = save_counter_model(tmp_path, 2)
    model = CounterModel()
    with open_session() as session:
        model.run_steps(session, 5)
        with open_new_graph() as evaluation_session:
            evaluation_model = CounterModel()
            tf.train.Saver().restore(evaluation_session, prefix)
            assert evaluation_model.run_steps(evaluation_session, 0) == [2, 2]
        assert model.run_steps(session, 1) == [6, 6]


def test_restore_in_other_session_of_same_graph_invalidates_training_session(tmp_path):
    model = CounterModel()
    saver = tf.train.Saver()
    with open_session() as session:
        model.run_steps(session, 2)
        prefix = saver.save(session, str(tmp_path / "model"))
        with open_session() as evaluation_session:
            saver.restore(evaluation_session, prefix)
            assert model.run_steps(session, 1) == [3, 3]  # the restore has changed nothing
            saver.restore(evaluation_session, prefix)
        for action in (lambda: session.run(model.train_op), lambda: saver.save(session, prefix)):
            with pytest.raises(RuntimeError, match="another session of the same graph has restored"):
                action()
        saver.restore(session, prefix)
        assert model.run_steps(session, 1) == [3, 3]


VARIABLE_LISTS = {
    "global": tf.global_variables,
    "filtered": lambda: [variable for variable in tf.global_variables() if "unused" not in variable.name],
    "duplicated": lambda: tf.global_variables() + mx_rec.get_dense_and_sparse_variable()[1],
    "by_op_name": lambda: {variable.op.name: variable for variable in tf.global_variables()},
    "trainable": tf.trainable_variables,
}


@pytest.mark.all_versions
@pytest.mark.parametrize("list_variables", VARIABLE_LISTS.values(), ids=VARIABLE_LISTS)
def test_saver_over_global_variables_covers_tables(tmp_path, list_variables):
    prefix = save_counter_model(tmp_path, 2)
    model = CounterModel()
    with tf.Session() as session:
        tf.train.Saver(list_variables()).restore(session, prefix)
        assert model.run_steps(session, 0) == [2, 2]


def test_global_variables_filters_tables_by_variable_scope():
    with tf.variable_scope("tower"):
        inner_table = create_test_table()
    create_test_table()
    assert [variable.table for variable in tf.global_variables("tower")] == [inner_table]


@pytest.mark.all_versions
def test_restore_that_skips_table_makes_reading_it_an_error(tmp_path):
    prefix = save_counter_model(tmp_path, 2)
    model = CounterModel()
    saver = tf.train.Saver(tf.global_variables("model"))

    def expect_error():
        return pytest.raises(tf.errors.FailedPreconditionError, match="table 'items' has no rows")

    with tf.Session() as session:
        saver.restore(session, prefix)
        assert b"items" in session.run(tf.report_uninitialized_variables())
        for op in (model.row, model.train_op):
            with expect_error():
                session.run(op)
        session.run(model.table.variable.initializer)
        with expect_error():
            session.run(model.row)
        with expect_error():
            mx_rec.export_saved_model(session, tmp_path / "export", {}, {"row": model.row})
        assert model.run_steps(session, 1) == [1, 3]


@pytest.mark.all_versions
def test_table_variable_as_tensor_raises_and_broadcast_keeps_rows():
    from npu_bridge.hccl import hccl_ops

    table = create_test_table(1)
    table.assign([1], [[5]])
    variable = table.variable
    assert mx_rec.is_table_variable(variable) and not mx_rec.is_table_variable(tf.Variable(0))
    with open_session() as session:
        for action in (
            lambda: session.run(variable),
            lambda: session.run(tf.nn.l2_loss(variable)),
            lambda: session.run(variable.assign(variable * 0.5)),
            lambda: variable.load([[1]], session),
            lambda: tf.nn.embedding_lookup(variable, [0]),
        ):
            with pytest.raises((ValueError, tf.errors.FailedPreconditionError), match="holds no rows"):
                action()
        session.run(tf.assign(variable, hccl_ops.broadcast([variable], 0)[0]))
        session.run(variable.assign(tf.identity(variable)))
    assert table.get([1]) == 5


RESTARTING_PROGRAM = """
import numpy as np, tensorflow.compat.v1 as tf, mx_rec
tf.disable_eager_execution()
for seed in (1, 2):
    tf.reset_default_graph()
    mx_rec.init(seed=seed)
    table = mx_rec.create_table(tf.int64, 1, "items", tf.zeros_initializer())
    loss = -tf.reduce_sum(mx_rec.sparse_lookup(table, np.arange(4)))
    train = mx_rec.gradient_descent.create_hash_optimizer(1.0).minimize(loss)
    with tf.Session() as session:
        session.run(train, options=tf.RunOptions(timeout_in_ms=400_000))
        assert session.run(mx_rec.allreduce(tf.constant(seed))) == 2 * seed
    assert table.get(np.arange(4)).tolist() == [[2]] * 4
    mx_rec.terminate_config_initializer()
"""


def test_init_after_termination_starts_new_runtime():
    result = run_python("-c", RESTARTING_PROGRAM, ranks=2)
    assert result.returncode == 0, result.stderr


@pytest.mark.all_versions
@pytest.mark.skipif(not hasattr(tf, "estimator"), reason="this TensorFlow has no Estimators")
def test_estimator_evaluation_borrows_training_table_only_for_its_current_contents(tmp_path):
    tables = []
    rows = []

    def build_model(features, mode):
        table = mx_rec.create_table(tf.int64, 1, "items", tf.zeros_initializer())
        table.assign([KEY], [[0]])  # an initial row, which must not replace the trained one
        tables.append(table)
        loss = tf.reduce_sum(mx_rec.sparse_lookup(table, features))  # a training lookup in every mode
        if mode == tf.estimator.ModeKeys.EVAL:
            return tf.estimator.EstimatorSpec(mode, loss=loss)
        train = mx_rec.gradient_descent.create_hash_optimizer(1.0).minimize(-loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train)

    def read_evaluation_data():
        return tf.data.Dataset.from_tensors(np.int64([KEY, 99]))

    class Listener(tf.train.CheckpointSaverListener):
        def after_save(self, session, step):
            if step != 2:
                return
            for evaluated_step in (2, 1):
                prefix = str(tmp_path / f"model.ckpt-{evaluated_step}")
                rows.append(estimator.evaluate(read_evaluation_data, checkpoint_path=prefix)["loss"])

    estimator = tf.estimator.Estimator(build_model, str(tmp_path), tf.estimator.RunConfig(save_checkpoints_steps=1))
    evaluator = tf.estimator.experimental.InMemoryEvaluatorHook(estimator, read_evaluation_data, every_n_iter=9)
    estimator.train(
        lambda: tf.data.Dataset.from_tensors(np.int64([KEY])).repeat(3), [evaluator], saving_listeners=[Listener()]
    )
    assert rows == [2, 1]
    assert [table is tables[0] for table in tables] == [True, True, True, False]
    assert [array.tolist() for array in tables[0].items()] == [[KEY], [[3]]]


@pytest.mark.all_versions
@pytest.mark.parametrize("scope, expected_rows", [("/", [[7]]), ("inner/", [[7]]), ("outer/", [])])
def test_init_from_checkpoint_fills_tables_under_mapped_scope(tmp_path, scope, expected_rows):
    def build_model():
        with tf.variable_scope("outer"):
            tf.get_variable("bias", [])
        with tf.variable_scope("inner"):
            return mx_rec.create_table(tf.int64, 1, "items", tf.zeros_initializer())

    with tf.Graph().as_default(), tf.Session() as session:
        build_model().assign([KEY], [[7]])
        session.run(tf.global_variables_initializer())
        tf.train.Saver().save(session, str(tmp_path / "model"))
    with tf.Graph().as_default(), tf.Session() as session:
        table = build_model()
        tf.train.init_from_checkpoint(str(tmp_path), {scope: scope})
        session.run(tf.global_variables_initializer())
        assert table.items()[1].tolist() == expected_rows
