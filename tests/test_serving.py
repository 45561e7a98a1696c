"""The export of a SavedModel."""

import numpy as np
import plain_serving
import pytest
import tensorflow.compat.v1 as tf
from cluster import run_python
from helpers import build_loss, create_iterator, create_optimizer, create_test_table, open_session
from plain_serving import run_saved_model
from workloads import EDGE_CASE_KEYS

import mx_rec
from mx_rec.tf.saving import export_writer

KEYS = np.array([*range(-1, 3000), *EDGE_CASE_KEYS])


def train_and_export(rank, directory, quantize):
    """Exports a table in which a third of the accessed keys is below the access threshold and most rows are on SSD."""
    tiers = {"host_vocabulary_size": 300, "ssd_vocabulary_size": 10**6, "ssd_data_path": directory.parent}
    table = create_test_table(5, tf.random_normal_initializer(), device_vocabulary_size=200, **tiers)
    ids, _ = create_iterator([KEYS[:1500], KEYS[:1000], KEYS[-9:], KEYS[-9:], KEYS[:100]] if rank == 0 else [[]] * 5)
    weights = [tf.Variable([2.0] * 5, use_resource=use_resource) for use_resource in (True, False)]
    options = {"access_and_evict_config": {"access_threshold": 2}, "serving_default_value": weights[0] / 8}
    rows = mx_rec.sparse_lookup(table, ids, **options)
    optimizer = mx_rec.DistributedOptimizer(tf.train.AdamOptimizer(0.1), create_optimizer())
    train = optimizer.minimize(build_loss(ids, rows * weights[0] + weights[1]))
    query_ids = tf.placeholder(tf.int64, [None])
    evaluation_rows = mx_rec.sparse_lookup(table, query_ids, is_train=False, **options)
    expected = {"rows": evaluation_rows, "scores": evaluation_rows * weights[0] + weights[1]}
    outputs = {"rows": rows, "scores": rows * weights[0] + weights[1]}
    with tf.train.MonitoredSession(hooks=[mx_rec.GraphModifierHook()]) as session:
        for _ in range(5):
            session.run(train)
        stats = table.stats()
        mx_rec.export_saved_model(session, directory, {"ids": ids}, outputs, quantize)
        assert table.stats()["hit_rate"] == stats["hit_rate"] and stats["rows_on_ssd"]
        return session.run(expected, {query_ids: KEYS})


@pytest.mark.parametrize(
    ("runner_name", "rank_count", "quantize", "tolerance"),
    [
        ("run_on_ranks", 3, None, 0),
        ("run_on_device_ranks", 2, "float16", 2**-11),
        ("run_on_device_ranks", 1, "int8", 1 / 254),
    ],
)
def test_exported_model_on_plain_tensorflow_matches_live_model(
    request, tmp_path, runner_name, rank_count, quantize, tolerance
):
    expected = request.getfixturevalue(runner_name)(rank_count, train_and_export, tmp_path / "export", quantize)[0]
    np.savez(str(tmp_path / "in"), ids=KEYS)
    process = run_python(plain_serving.__file__, tmp_path / "export", tmp_path / "in.npz", tmp_path / "out.npz")
    assert process.returncode == 0, process.stderr
    served = np.load(str(tmp_path / "out.npz"))
    max_magnitudes = np.abs(expected["rows"]).max(1, keepdims=True)
    assert (np.abs(served["rows"] - expected["rows"]) <= 1.001 * tolerance * max_magnitudes).all()
    assert (np.abs(served["scores"] - expected["scores"]) <= 3 * tolerance * max_magnitudes + 1e-6).all()
    assert len(np.unique(served["rows"][1000:-9], axis=0)) == 1 and served["rows"][-10].all()
    shapes = [shape for _, shape in tf.train.list_variables(str(tmp_path / "export" / "variables" / "variables"))]
    scale_shapes = [[1007, 1]] if quantize == "int8" else []
    assert sorted(shapes) == [[5], [5], [1007], *scale_shapes, [1007, 5]]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["export", "in.npz", "out.npz"]


@pytest.mark.all_versions
def test_export_supports_hash_tables_assets_control_flow_and_chained_lookups(graph, tmp_path, monkeypatch):
    monkeypatch.setattr(export_writer, "_SHARD_BYTES", 1)
    (tmp_path / "words").write_text("a\nb\nc\n")
    words = tf.placeholder(tf.string, [None, 2])
    tables = [create_test_table(1), create_test_table(2), create_test_table(2)]
    tables[0].assign([0, 1], [[7], [8]])
    tables[1].assign(range(70_000), np.arange(140_000).reshape(-1, 2))
    vocabulary_initializer = tf.lookup.TextFileInitializer(str(tmp_path / "words"), tf.string, -2, tf.int64, -1)
    first_rows = mx_rec.sparse_lookup(
        tables[0], tf.lookup.StaticHashTable(vocabulary_initializer, -1).lookup(words), is_train=False
    )
    rows = sum(mx_rec.sparse_lookup(table, first_rows[..., 0], is_train=False) for table in tables[1:])
    scale = tf.Variable(2.0, use_resource=True)
    is_training = tf.placeholder_with_default(True, [])
    shifts = tf.Variable([0.0], use_resource=False)
    rows = tf.cond(is_training, lambda: rows, lambda: tf.map_fn(lambda row: row * scale + tf.gather(shifts, 0), rows))
    inputs = {"words": np.array([["b", "a"], ["z", "c"]], bytes)}
    outputs = {"rows": rows, "first": first_rows, "echo": words}
    with open_session() as session:
        expected = session.run(outputs, {words: inputs["words"], is_training: False})
        mx_rec.export_saved_model(
            session, tmp_path / "export", {"words": words}, outputs, constants={is_training: False}
        )
    (tmp_path / "words").unlink()
    served = run_saved_model(tmp_path / "export", inputs)
    assert expected["rows"][0, 0, 0] == 32 and all(np.array_equal(served[name], expected[name]) for name in expected)


@pytest.mark.all_versions
def test_simple_save_writes_model_of_builtin_ops(graph, tmp_path):
    table = create_test_table(1)
    ids = tf.placeholder(tf.int64, [None])
    table.assign([4], [[7]])
    scores = mx_rec.sparse_lookup(table, ids) * tf.Variable(2.0)
    with open_session() as session:
        tf.saved_model.simple_save(session, str(tmp_path / "export"), {"ids": ids}, {"scores": scores})
    assert run_saved_model(tmp_path / "export", {"ids": np.array([4, 5])})["scores"].tolist() == [[14], [0]]


@pytest.mark.all_versions
def test_export_of_unsupported_graph_raises_and_leaves_no_files(graph, tmp_path):
    table = create_test_table()
    ids, initializer = create_iterator([[1]])
    learning_rate = tf.placeholder(tf.float32, [], "learning_rate")
    table.assign([4], [[1e6, 0, 0]])
    rows = mx_rec.sparse_lookup(table, ids, is_train=False)
    call_count = tf.Variable(0.0)
    branch = tf.cond(learning_rate > 0, lambda: mx_rec.sparse_lookup(table, ids, is_train=False), lambda: rows)
    cases = [
        ({}, rows, None, "IteratorGetNext:0.*among the inputs"),
        ({"ids": ids}, rows * learning_rate, None, "'learning_rate'.*among the inputs"),
        ({"ids": ids}, tf.py_func(abs, [rows], tf.float32), None, "runs Python"),
        ({"ids": ids}, rows * call_count.assign_add(1), None, "changes a variable"),
        ({"ids": ids, "learning_rate": learning_rate}, branch, None, r"inside tf\.cond"),
        ({"ids": ids}, rows * tf.scatter_add(tf.Variable([0.0]), [0], [1.0]), None, "changes a variable"),
        ({"ids": ids}, rows, "float16", "key 4 .* too large"),
        ({"ids": ids}, rows, "int4", "quantize must be"),
        ([ids], rows, None, "inputs must be a dict"),
    ]
    with open_session(initializer) as session:
        for inputs, output, quantize, message in cases:
            with pytest.raises(ValueError, match=message):
                mx_rec.export_saved_model(session, tmp_path / "export", inputs, {"out": output}, quantize)
            assert not list(tmp_path.iterdir())
        (tmp_path / "unrelated_file").write_text("")
        with pytest.raises(mx_rec.CheckpointError, match="exists already"):
            mx_rec.export_saved_model(session, tmp_path, {"ids": ids}, {"out": rows})
