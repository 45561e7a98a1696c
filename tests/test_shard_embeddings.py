"""`shard_embeddings`."""

import itertools

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from helpers import create_iterator, open_session, run_to_end
from plain_serving import run_saved_model
from reference import assert_close
from workloads import capture_log

import mx_rec

ROW_COUNT = 50
DIM = 4
OPTIMIZERS = {
    "sgd": lambda: (tf.train.GradientDescentOptimizer(0.3), mx_rec.gradient_descent.create_hash_optimizer(0.3)),
    "adagrad": lambda: (tf.train.AdagradOptimizer(0.1, 0.2), mx_rec.adagrad.create_hash_optimizer(0.1, 0.2)),
}
_scope_ids = itertools.count()


@pytest.fixture(autouse=True)
def unique_variable_scope(graph):
    with tf.variable_scope(f"model_{next(_scope_ids)}"):
        yield


def build_bags(ids):
    indices = tf.where(tf.concat([tf.ones_like(ids[:, :1]), ids[:, 1:] % 3], 1) > 0)
    return tf.SparseTensor(indices, tf.gather_nd(ids, indices), tf.shape(ids, out_type=tf.int64))


def compute_losses(rank, scope, style, optimizer, use_resource):
    random = np.random.RandomState(0)
    pretrained = random.uniform(-1, 1, (ROW_COUNT, DIM))
    dense_weights = np.float32(random.uniform(-1, 1, (3 * DIM + 1, 1)))
    batches = np.random.RandomState(rank).randint(ROW_COUNT, size=(100, 16 + rank, 5))
    ids, iterator_initializer = create_iterator(batches, (None, 5))
    initial_values = {"users": pretrained, "items": np.full((ROW_COUNT, DIM), 0.1), "biases": np.zeros(ROW_COUNT)}
    if style == "tables":
        tables = [
            mx_rec.create_table(tf.int64, values[0].size, f"{scope}_{name}", tf.zeros_initializer())
            for name, values in initial_values.items()
        ]
        users, items, biases = tables
        for table, values in zip(tables, initial_values.values()):
            table.assign(range(ROW_COUNT), values.reshape(ROW_COUNT, -1))
        features = [mx_rec.sparse_lookup(users, ids[:, 0]), mx_rec.sparse_lookup(items, ids[:, 1])]
        features += [
            mx_rec.sparse_lookup(items, build_bags(ids), combiner="mean"),
            mx_rec.sparse_lookup(biases, ids[:, 1]),
        ]
    else:
        initializers = tf.constant_initializer(pretrained), tf.constant_initializer(0.1), tf.zeros_initializer()
        users, items, biases = (
            tf.get_variable(f"{scope}/{name}", values.shape, initializer=initializer, use_resource=use_resource)
            for (name, values), initializer in zip(initial_values.items(), initializers)
        )
        features = [tf.nn.embedding_lookup(users, ids[:, 0]), tf.gather(items, tf.cast(ids[:, 1], tf.int32))]
        features += [tf.nn.embedding_lookup_sparse(items, build_bags(ids), None), tf.gather(biases, ids[:, 1:2])]
    scores = tf.tanh(tf.concat(features, 1)) @ tf.Variable(dense_weights, use_resource=True)
    loss = tf.reduce_mean(tf.square(scores[:, 0] - tf.cast(ids[:, 0] % 2 + ids[:, 1] % 2, tf.float32) / 2))
    if style == "sharded":
        table_names = [table.table_name for table in mx_rec.shard_embeddings()]
        assert table_names == [f"{scope}_{name}" for name in initial_values]
    train = mx_rec.DistributedOptimizer(*OPTIMIZERS[optimizer]()).minimize(loss)
    mx_rec.modify_graph_and_start_emb_cache()
    with open_session(iterator_initializer) as session:
        return [value for value, _ in run_to_end(session, (loss, train))]


@pytest.mark.slow(sample_every=5)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    ("runner_name", "rank_count", "use_resource"),
    [("run_on_ranks", 1, False), ("run_on_ranks", 2, True), ("run_on_device_ranks", 2, False)],
)
def test_shard_embeddings_losses_match_plain_model_and_explicit_tables(
    request, runner_name, rank_count, use_resource, optimizer
):
    plain, sharded, tables = (
        request.getfixturevalue(runner_name)(
            rank_count, compute_losses, f"{style}_{optimizer}", style, optimizer, use_resource
        )
        for style in ("plain", "sharded", "tables")
    )
    assert len(plain[0]) == 100 and np.mean(plain[0][-10:]) < np.mean(plain[0][:10]) / 2
    assert_close(sharded, plain, 1e-6)
    assert sharded == tables


@pytest.mark.parametrize("use_resource", [False, True])
@pytest.mark.parametrize(
    ("initializer", "mean", "stddev"),
    [
        (None, 0, (2 / 10**12) ** 0.5),
        (tf.random_uniform_initializer(1, 3), 2, 3**-0.5),
        (tf.random_normal_initializer(-1, 0.5), -1, 0.5),
        (tf.truncated_normal_initializer(0, 2), 0, 2 * 0.8796),
        (tf.ones_initializer(), 1, 0),
        (tf.constant_initializer(0.25), 0.25, 0),
    ],
)
def test_shard_embeddings_of_variable_larger_than_memory_keeps_initializer(initializer, mean, stddev, use_resource):
    variable = tf.get_variable("huge", [10**12, 8], initializer=initializer, use_resource=use_resource)
    rows = tf.identity(tf.nn.embedding_lookup(variable, np.arange(2000) * 10**8))
    early_initializer = tf.global_variables_initializer()
    (table,) = mx_rec.shard_embeddings()
    with tf.Session() as session:
        session.run(early_initializer)
        values = session.run(rows)
    assert tf.global_variables() == [table.variable] and not tf.trainable_variables() and not table.size()
    assert abs(values.mean() - mean) <= stddev / 20 and values.std() == pytest.approx(stddev, 0.03)


def test_shard_embeddings_logs_reason_for_each_skipped_variable():
    def create_gathered_variable(name, **options):
        variable = tf.get_variable(name, **{"shape": [10, 2], **options})
        return variable, tf.identity(tf.gather(variable, [1]))

    tf.nn.l2_loss(create_gathered_variable("regularized")[0])
    tf.gather(create_gathered_variable("by_column")[0], [0], axis=1)
    create_gathered_variable("short", shape=[4, 2])
    create_gathered_variable("constrained", constraint=tf.nn.relu)
    create_gathered_variable("double", dtype=tf.float64)
    create_gathered_variable("fed", shape=None, initializer=tf.placeholder(tf.float32, [10, 2]))
    create_gathered_variable("frozen", trainable=False)
    branched = tf.get_variable("branched", [10, 2])
    tf.cond(tf.placeholder(tf.bool, []), lambda: tf.gather(branched, [1]), lambda: tf.ones([1, 2]))
    tf.get_variable("dense", [10, 2])
    create_gathered_variable("plain")
    with capture_log() as log:
        (table,) = mx_rec.shard_embeddings(min_rows=5)
    reasons = {
        "regularized": "(L2Loss) uses it",
        "by_column": "(GatherV2) uses it",
        "short": "min_rows=5",
        "constrained": "constraint",
        "double": "float64",
        "fed": "(Placeholder)",
        "branched": "uses it",
        "plain": "replaces",
    }
    assert len(log) == len(reasons) and table.table_name.endswith("_plain") and len(tf.trainable_variables()) == 8
    assert all(f"/{name}'" in line and reason in line for line, (name, reason) in zip(log, reasons.items()))


def test_shard_embeddings_misuse_raises():
    variable = tf.get_variable("rows", [10, 2], use_resource=False)
    ids = tf.placeholder(tf.int32, [None])
    rows = tf.gather(variable, ids)
    loss = tf.reduce_sum(rows * tf.Variable(1.0))
    with pytest.raises(ValueError, match="an option of shard_embeddings must be one of 'sharding'"):
        mx_rec.shard_embeddings(policy=None)
    mx_rec.shard_embeddings()
    with open_session() as session:
        for invalid_id in (-1, 10):
            with pytest.raises(tf.errors.InvalidArgumentError, match="must be from 0 to 9"):
                session.run(loss, {ids: [invalid_id]})
        for stale_tensor in (rows, variable.assign(tf.ones([10, 2])), tf.nn.l2_loss(variable)):
            with pytest.raises(tf.errors.InvalidArgumentError, match="has replaced"):
                session.run(stale_tensor, {ids: [1]})
        with pytest.raises(ValueError, match="may not be fed"):
            session.run(loss, {rows: [[1, 2]]})
    train = tf.train.GradientDescentOptimizer(1).minimize(loss)
    with open_session() as session, pytest.raises(tf.errors.FailedPreconditionError, match="would go untrained"):
        session.run(train, {ids: [1]})


def test_manual_gradient_descent_without_table_update_raises():
    weight = tf.Variable(1.0)
    loss = tf.reduce_sum(tf.gather(tf.get_variable("rows", [10, 2]), [1])) * weight
    mx_rec.shard_embeddings()
    train = weight.assign_sub(*tf.gradients(loss, tf.trainable_variables()))
    with open_session() as session, pytest.raises(tf.errors.FailedPreconditionError, match="would go untrained"):
        session.run(train)


def test_init_from_checkpoint_of_replaced_variable_raises(tmp_path):
    variable = tf.get_variable("rows", [10, 2])
    rows = tf.identity(tf.gather(variable, [1]))
    saver = tf.train.Saver({"saved": tf.Variable(tf.ones([10, 2]))})
    mx_rec.shard_embeddings()
    with open_session() as session:
        tf.train.init_from_checkpoint(saver.save(session, str(tmp_path / "model")), {"saved": variable})
        with pytest.raises(tf.errors.FailedPreconditionError, match=r"which has get\(\) and assign"):
            session.run(rows)


def test_shard_embeddings_keeps_control_dependencies_and_warm_start_keeps_untrained_rows(tmp_path):
    rows = tf.tuple([tf.gather(tf.get_variable(name, [10, 2]), [1, 2]) for name in "ab"])
    first, second = mx_rec.shard_embeddings()
    with open_session() as session:
        assert_close(session.run(rows), [first.get([1, 2]), second.get([1, 2])], 0)
        mx_rec.warm_start(tf.train.Saver().save(session, str(tmp_path / "model")), {second: first.table_name})
        assert np.array_equal(*session.run(rows))


@pytest.mark.parametrize("sharding", ["row", "column"])
def test_evaluation_tower_with_uneven_data_finishes_and_export_has_all_rows(run_on_ranks, tmp_path, sharding):
    def run_rank(rank):
        variable = tf.get_variable(f"towers_{sharding}", [20, 2, 3], use_resource=True)
        ids, initializer = create_iterator([[rank]] * 2)
        test_ids, test_initializer = create_iterator([[0, 7]] * (1 + 2 * rank))
        weights = tf.SparseTensor([[0, 0], [0, 1]], [1.0, 3.0], [1, 2])
        weighted = tf.nn.embedding_lookup_sparse(variable, tf.SparseTensor(weights.indices, [8, 9], [1, 2]), weights)
        rows, test_rows = (tf.identity(tf.nn.embedding_lookup(variable, keys)) for keys in (ids, test_ids))
        (table,) = mx_rec.shard_embeddings(sharding=sharding)
        initial_rows = table.get(range(20)).reshape(20, 2, 3)
        train = mx_rec.gradient_descent.create_hash_optimizer(0.5).minimize(tf.reduce_sum(rows))
        mx_rec.modify_graph_and_start_emb_cache()
        with open_session(initializer, test_initializer) as session:
            assert_close(session.run(weighted), [(initial_rows[8] + 3 * initial_rows[9]) / 4])
            run_to_end(session, train)
            test_results = run_to_end(session, test_rows)
            mx_rec.export_saved_model(session, tmp_path / "export", {"ids": ids}, {"rows": rows})
        return initial_rows, test_results, table.size()

    (initial_rows, short_results, size), (_, long_results, other_size) = run_on_ranks(2, run_rank)
    expected = initial_rows - (np.arange(20) < 2)[:, None, None]
    assert initial_rows.all() and size + other_size == (2 if sharding == "row" else 4)
    assert_close(short_results + long_results, [expected[[0, 7]]] * 4)
    assert_close(run_saved_model(tmp_path / "export", {"ids": np.arange(20)})["rows"], expected)
