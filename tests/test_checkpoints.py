"""What a checkpoint holds, which tables a Saver covers, and which checkpoints are kept."""

import functools
import json
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from helpers import build_training, create_iterator, create_test_table, open_session
from hypothesis import given, settings
from hypothesis import strategies as st
from saving import CheckpointModel, read_table_contents, write_ascend_table
from workloads import EDGE_CASE_KEYS, capture_log

import mx_rec
from mx_rec.saver.sparse import export

pytestmark = pytest.mark.usefixtures("graph")
ADMIT_AT_3 = {"access_threshold": 3, "eviction_threshold": 2}
FORMAT_1_DIRECTORY = Path(__file__).parent / "data" / "format_1"


@pytest.fixture
def set_config(monkeypatch):
    def set_attribute(name, value):
        monkeypatch.setattr(mx_rec.ConfigInitializer.get_instance(), name, value)

    return set_attribute


def list_directories(path):
    return sorted(entry.name for entry in path.iterdir() if entry.is_dir())


@pytest.mark.parametrize("dim", [1, 3, 1280, 65536])
def test_restore_replaces_all_keys_and_keeps_initial_rows_of_new_keys(tmp_path, dim):
    model = CheckpointModel(dim=dim).train_on_keys(EDGE_CASE_KEYS, [1, 7])
    other = CheckpointModel(dim=dim).train_on_keys([7, 99])
    other.restore(model.save(tmp_path, 5))
    assert list_directories(tmp_path) == ["sparse-model-5"] and other.full_state == model.full_state
    assert other.train_on_keys([7, 100]).full_state == model.train_on_keys([7, 100]).full_state


def test_restore_keeps_access_counts_of_pending_keys(tmp_path):
    model = CheckpointModel(thresholds=ADMIT_AT_3).restore(
        CheckpointModel(thresholds=ADMIT_AT_3).train_on_keys([5, 5, 6]).save(tmp_path)
    )
    assert model.table.size() == 0 and model.train_on_keys([5, 6]).table.items()[0].tolist() == [5]


def test_restore_keeps_a_threshold_set_during_training(tmp_path):
    model = CheckpointModel(thresholds=ADMIT_AT_3)
    other = CheckpointModel(thresholds=ADMIT_AT_3)
    with model.graph.as_default():
        model.session.run(mx_rec.set_threshold(2, model.table.table_name))
    initial_prefix = other.save(tmp_path, 0)
    assert other.restore(model.save(tmp_path)).train_on_keys([5, 5, 6]).table.items()[0].tolist() == [5]
    assert other.restore(initial_prefix).train_on_keys([5, 5, 6, 6, 6]).table.items()[0].tolist() == [6]


def test_restore_without_counts_admits_the_rows(tmp_path):
    model = CheckpointModel().train_on_keys([1, 2])
    other = CheckpointModel(thresholds=ADMIT_AT_3, policy=mx_rec.KeyLimit(100)).restore(model.save(tmp_path))
    assert np.array_equal(other.train_on_keys([1, 3]).table.items()[1], model.train_on_keys([1]).table.items()[1])


def test_restore_with_a_clock_changed_to_timestamps_resets_ages(tmp_path):
    prefix = CheckpointModel(thresholds={"eviction_threshold": 50}).train_on_keys([1], [2]).save(tmp_path)
    model = (
        CheckpointModel(thresholds={"eviction_threshold": 50}, clock=1_800_000_000).restore(prefix).train_on_keys([3])
    )
    model.table.evict()
    assert model.table.size() == 3


@pytest.mark.parametrize(
    ("saved_optimizer", "new_optimizer"), [("adam", "adagrad"), ("adagrad", "adam"), ("sgd", "ftrl"), ("ftrl", "sgd")]
)
def test_restore_with_another_optimizer_keeps_rows_and_warns(tmp_path, saved_optimizer, new_optimizer):
    model = CheckpointModel(saved_optimizer).train_on_keys([1, 2], [2])
    other = CheckpointModel(new_optimizer)
    expected = CheckpointModel(new_optimizer)
    other.graph.finalize()
    with capture_log() as log:
        other.restore(model.save(tmp_path))
    expected.table.assign(*model.table.items())
    assert (
        "state is reinitialized" in log[-1]
        and other.train_on_keys([1]).contents == expected.train_on_keys([1]).contents
    )


@pytest.mark.parametrize("tiers", [{}, {"host_vocabulary_size": 2, "ssd_vocabulary_size": 10**6}])
def test_warm_start_without_an_optimizer_keeps_state_until_one_is_added(tmp_path, tiers):
    model = CheckpointModel("adagrad").train_on_keys(range(9), range(5))
    prefix = model.save(tmp_path)
    tables = [create_test_table(ssd_data_path=tmp_path, **tiers) for _ in range(2)]
    mx_rec.warm_start(prefix, dict.fromkeys(tables, "items"))
    with capture_log() as log:
        build_training(tables[0], np.array([1]), "adagrad")
        assert not log and read_table_contents(tables[0]) == model.contents
        build_training(tables[1], np.array([1]), "adam")
    assert "reinitialized" in log[0]
    assert read_table_contents(tables[1]) == {
        key: ([], values[:3] + [0] * 6) for key, (_, values) in model.contents.items()
    }


def test_warm_start_from_several_checkpoints_loads_the_selected_tables(tmp_path):
    sources = [CheckpointModel(dim=dim).train_on_keys([dim]) for dim in (3, 4)]
    tables = [create_test_table(3), create_test_table(4), create_test_table(3)]
    for index, source in enumerate(sources):
        source.save(tmp_path / str(index), 7)
    mx_rec.warm_start(tmp_path / "0", {tables[0].table_name: "items"})
    mx_rec.warm_start(tmp_path / "1" / "sparse-model-7", {tables[1]: "items"})
    assert [read_table_contents(table) for table in tables] == [sources[0].contents, sources[1].contents, {}]
    for invalid_tables, message in [
        ({tables[0]: "items"}, "has dim 3, but 'items' in .* has 4"),
        (tables[0], "has no table"),
    ]:
        with pytest.raises(mx_rec.CheckpointError, match=message):
            mx_rec.warm_start(tmp_path / "1" / "model-7", invalid_tables)
    assert read_table_contents(tables[0]) == sources[0].contents


def test_saver_var_list_determines_the_covered_tables(tmp_path):
    weights = [tf.Variable(1.0), tf.Variable(2.0)]
    early_saver = tf.train.Saver()
    tables = [create_test_table(), create_test_table(), create_test_table(is_save=False)]
    savers = {
        early_saver: [1, 1, 0],
        tf.train.Saver(sharded=True): [1, 1, 0],
        tf.train.Saver(tf.trainable_variables()): [1, 1, 0],
        tf.train.Saver([weights[0], tables[1].variable]): [0, 1, 0],
        tf.train.Saver([tables[0].variable]): [1, 0, 0],
        tf.train.Saver(weights[:1]): [0, 0, 0],
    }
    with open_session() as session:
        for saver, covered in savers.items():
            prefix = saver.save(session, str(tmp_path / "model"))
            for table in tables:
                table.assign([1], np.ones((1, 3)))
            saver.restore(session, prefix)
            assert [1 - table.size() for table in tables] == covered
            for table in tables:
                table.storage.clear()


def test_saver_var_list_is_compared_with_its_graph_at_build_time(tmp_path):
    with tf.Graph().as_default() as graph:
        weights = [tf.Variable(1.0)]
        early_saver = tf.train.Saver(weights[:])
        weights += [tf.Variable(2.0)]
        create_test_table()
    with tf.Session(graph=graph) as session:
        session.run([weight.initializer for weight in weights])
        for name, saver in {
            "early": early_saver,
            "one": tf.train.Saver(weights[:1]),
            "all": tf.train.Saver(weights),
        }.items():
            saver.save(session, str(tmp_path / name), write_meta_graph=False)
    assert list_directories(tmp_path) == ["sparse-all"]


def test_restore_of_renamed_variables_keeps_adam_step_count(tmp_path):
    _, train_op = build_training(create_test_table(), np.array([1]))
    saver = tf.train.Saver({f"renamed/{variable.name}": variable for variable in tf.global_variables()})
    with open_session() as session:
        session.run(train_op)
        variables = [variable for variable in tf.global_variables() if not mx_rec.is_table_variable(variable)]
        powers = session.run(variables)
        saver.restore(session, saver.save(session, tmp_path / "model"))
        assert session.run(variables) == powers


def test_pruning_with_a_numbered_name_and_a_broken_chain_keeps_only_foreign_files(tmp_path):
    model = CheckpointModel(saver={"max_to_keep": 1})
    save = functools.partial(model.saver.save, model.session, tmp_path / "m-2027")
    for step in (1, 2):
        save(step, save_delta=True, write_state=False)
    shutil.rmtree(str(tmp_path / "sparse-m-2027-1"))
    save(3)
    (tmp_path / "sparse-m-2027-3" / "notes").write_text("mine")
    export()
    for step in (4, 5):
        save(step)
    assert list_directories(tmp_path) == ["delta-sparse-m-2027-2", "sparse-m-2027-3", "sparse-m-2027-5"]
    assert os.listdir(str(tmp_path / "sparse-m-2027-3")) == ["notes"]


def test_delta_includes_the_update_of_a_step_concurrent_with_its_base(tmp_path):
    table = create_test_table()
    fetched = threading.Event()
    saved = threading.Event()

    def wait_for_save(_):
        fetched.set()
        return np.float32(saved.wait())

    rows = mx_rec.sparse_lookup(table, np.array([1]))
    pause = tf.py_func(wait_for_save, [rows], tf.float32)
    train_op = mx_rec.adagrad.create_hash_optimizer(0.1).minimize(tf.reduce_sum(rows * tf.stop_gradient(pause)))
    saver = tf.train.Saver()
    with open_session(inter_op_parallelism_threads=4, use_per_session_threads=True) as session:
        step_thread = threading.Thread(target=session.run, args=[train_op])
        step_thread.start()
        fetched.wait()
        saver.save(session, tmp_path / "model", 1, save_delta=True)
        saved.set()
        step_thread.join()
        contents = read_table_contents(table)
        saver.restore(session, saver.save(session, tmp_path / "model", 2, save_delta=True))
    assert read_table_contents(table) == contents


def test_other_save_methods_with_a_table_raise_or_warn(tmp_path):
    ids, iterator_initializer = create_iterator([[1]])
    table = create_test_table()
    weights = [tf.Variable(1.0), tf.Variable(2.0)]
    mx_rec.sparse_lookup(table, ids)
    saver = tf.train.Saver()
    partial_saver = tf.train.Saver(weights[:1])
    tf.add_to_collection(
        tf.GraphKeys.SAVEABLE_OBJECTS,
        tf.data.experimental.make_saveable_from_iterator(tf.data.make_initializable_iterator(tf.data.Dataset.range(3))),
    )
    mx_rec.modify_graph_and_start_emb_cache()
    with open_session(iterator_initializer) as session:
        prefix = saver.save(session, tmp_path / "model")
        objects = tf.train.Checkpoint(weight=weights[0])
        with capture_log() as log:
            partial_saver.restore(session, prefix)
        assert "starts empty" in log[0]
        invalid_calls = {
            "would lack the tables": tf.train.CheckpointManager(objects, str(tmp_path), 1).save,
            "leave is_chief true": lambda: tf.train.MonitoredTrainingSession(is_chief=False),
            "iterator's state": lambda: tf.train.Saver().save(session, tmp_path / "model"),
            "find it again": lambda: saver.save(session, tmp_path / "b[1]" / "model"),
        }
        for message, call in invalid_calls.items():
            with pytest.raises(ValueError, match=message):
                call()
    with tf.Graph().as_default(), tf.Session() as session, pytest.raises(ValueError, match="imported graph"):
        tf.train.import_meta_graph(prefix + ".meta").restore(session, prefix)


def test_save_with_an_uncovered_table_warns(tmp_path):
    table = create_test_table()
    weights = [tf.Variable(1.0), tf.Variable(2.0)]
    with open_session() as session, capture_log() as log:
        tf.train.Saver(weights[:1]).save(session, str(tmp_path / "model"))
    assert f"this Saver does not cover the tables {[table.table_name]}" in log[0]


def test_restore_without_a_table_directory_raises(tmp_path):
    model = CheckpointModel().train_on_keys([1])
    prefix = model.save(tmp_path)
    shutil.rmtree(str(tmp_path / "sparse-model"))
    with pytest.raises(mx_rec.CheckpointError, match="sparse-model is missing"):
        model.restore(prefix)


def test_max_to_keep_prunes_tables_and_a_moved_directory_opens(tmp_path):
    model = CheckpointModel(saver={"max_to_keep": 2})
    for step in (1, 2, 3, 3, 4):
        model.train_on_keys([step]).save(tmp_path / "run", step)
    (tmp_path / "run").rename(tmp_path / "a b $(é)")
    assert list_directories(tmp_path / "a b $(é)") == ["sparse-model-3", "sparse-model-4"]
    assert len(os.listdir(str(tmp_path / "a b $(é)" / "sparse-model-3"))) == 2
    table = create_test_table()
    mx_rec.warm_start(tmp_path / "a b $(é)", {table: "items"})
    assert read_table_contents(table) == model.contents


@pytest.mark.parametrize("scheme", ["file://"] if tf.__version__.startswith("1.") else ["file://", "ram://"])
def test_save_to_a_url_restores(tmp_path, scheme):
    model = CheckpointModel(saver={"max_to_keep": 1})
    for step, is_delta in [(1, False), (1, False), (2, True)]:
        prefix = model.saver.save(
            model.train_on_keys([step, 9]).session, f"{scheme}{tmp_path}/model", step, save_delta=is_delta
        )
    assert CheckpointModel().restore(prefix).full_state == model.full_state


@settings(max_examples=5)
@given(seed=st.integers(0, 2**20))
def test_base_and_deltas_equal_a_full_save(tmp_path_factory, seed):
    directory = tmp_path_factory.mktemp("run")
    random = np.random.RandomState(seed)
    thresholds = {"access_threshold": 2, "eviction_threshold": 3}
    model = CheckpointModel(thresholds=thresholds, saver={"max_to_keep": 3})
    other = CheckpointModel(thresholds=thresholds)
    saved_states = {}
    for _ in range(12):
        for _ in range(random.randint(5)):
            model.train_on_keys(random.randint(30, size=8)).table.evict()
        model.table.assign(random.randint(40, size=1), np.ones((1, 3)))
        prefix = model.save(directory, random.randint(6), save_delta=bool(random.randint(5)), write_meta_graph=False)
        saved_states[prefix] = model.full_state
        assert all(other.restore(prefix).full_state == saved_states[prefix] for prefix in model.saver.last_checkpoints)
        if not random.randint(5):
            model.restore(model.saver.last_checkpoints[0])
    for step in range(10, 13):
        model.save(directory, step, write_meta_graph=False)
    assert list_directories(directory) == [f"sparse-model-{step}" for step in range(10, 13)]


def test_delta_holds_only_changed_keys(tmp_path):
    model = CheckpointModel().train_on_keys(range(50_000))
    model.save(tmp_path, 1, is_incremental_checkpoint=True)
    model.save(tmp_path / "best")
    prefix = model.train_on_keys([1, 2], [2, 60_000]).save(tmp_path, 2, save_delta=True)
    assert [path.stat().st_size for path in tmp_path.glob("delta-sparse-model-2/*.rows")] == [16 + 3 * (8 + 4 * 9)]
    assert CheckpointModel().restore(prefix).full_state == model.full_state


def test_delta_with_a_damaged_base_is_a_full_save(tmp_path):
    model = CheckpointModel().train_on_keys([1])
    model.save(tmp_path, 1, save_delta=True)
    next(tmp_path.glob("sparse-model-1/*.rows")).unlink()
    assert (
        CheckpointModel().restore(model.train_on_keys([2]).save(tmp_path, 2, save_delta=True)).full_state
        == model.full_state
    )
    assert list_directories(tmp_path) == ["sparse-model-1", "sparse-model-2"]


def test_delta_omits_rare_keys_and_restore_model_version_selects_the_step(tmp_path, set_config):
    set_config("recent_key_count_threshold", 2)
    model = CheckpointModel()
    model.save(tmp_path, 1, save_delta=True)
    prefix = model.train_on_keys([1, 2], [2, 3]).save(tmp_path, 2, save_delta=True)
    assert list(CheckpointModel().restore(prefix).contents) == [2]
    set_config("restore_model_version", 1)
    assert not model.restore(prefix).contents


def test_restore_ascend_layout_applies_its_deltas(tmp_path):
    def build_arrays(keys, shift):
        values = (np.array(keys)[:, None] % 100 + np.arange(9) / 16 + shift).astype(np.float32)
        return dict(zip(("embedding", "LazyAdam_momentum", "LazyAdam_velocity"), np.split(values, 3, 1))), values

    expected = {}
    model = CheckpointModel().train_on_keys([77])
    for step, name, keys in [
        (1, "sparse", [5, -7, 2**62, -1]),
        (2, "delta-sparse", [5, 6]),
        (3, "delta-sparse", [6, 8]),
    ]:
        arrays, all_values = build_arrays(keys, step)
        write_ascend_table(tmp_path / f"{name}-model.ckpt-{step}" / "items", keys, arrays)
        expected.update({key: ([], values.tolist()) for key, values in zip(keys, all_values) if key != -1})
    saves = [{"global_step": step, "type": "delta" if step > 1 else "base"} for step in (1, 2, 3)]
    (tmp_path / "model_index.json").write_text(json.dumps(saves))
    with tf.Graph().as_default():
        tf.Variable(4.0, name="weight")
        with open_session() as session:
            prefix = tf.train.Saver().save(session, str(tmp_path / "model.ckpt"), 3)
    assert model.restore(prefix).full_state == (expected, 4.0)
    path = tmp_path / "sparse-model.ckpt-1" / "items" / "embedding" / "slice.attribute"
    np.array([2**60, 3, 4]).tofile(str(path))
    with pytest.raises(mx_rec.CheckpointError, match=r"embedding/slice\.data is damaged"):
        model.restore(prefix)


def test_export_writes_a_dict_of_rows_into_the_last_checkpoint(tmp_path):
    model = CheckpointModel()
    model.train_on_keys([1]).save(tmp_path, 1, save_delta=True)
    model.train_on_keys([-2]).save(tmp_path, 2, save_delta=True)
    with capture_log() as log:
        export(["items", "absent"])
    rows = np.load(str(tmp_path / "delta-sparse-model-2" / "items" / "key-emb.npy"), allow_pickle=True).item()
    assert sorted(rows) == [1, 2**64 - 2] and "'absent'" in log[0]
    assert np.array_equal([rows[2**64 - 2], rows[1]], model.table.items()[1])


def test_restore_format_1_fixture_matches_expected_state():
    """Two ranks saved it, as a base and a delta. Its files must never change."""
    expected = json.loads((FORMAT_1_DIRECTORY / "expected.json").read_text())
    model = CheckpointModel(thresholds=ADMIT_AT_3, policy=[mx_rec.KeyLimit(100), mx_rec.BloomFilter(8)])
    model.restore(FORMAT_1_DIRECTORY / "model-2")
    assert model.full_state == ({key: tuple(entry) for key, *entry in expected["keys"]}, expected["weight"])
    assert not model.session.run(model.rows, {model.ids: [99] * 4}).any()  # the threshold had been raised to 5
    assert model.session.run(model.rows, {model.ids: [99]}).tolist() == [expected["row_of_a_new_key"]]
    contents = CheckpointModel("adagrad", ADMIT_AT_3).restore(FORMAT_1_DIRECTORY / "waiting" / "model").contents
    assert {key: (metadata, len(values)) for key, (metadata, values) in contents.items()} == {
        1: ([0, 3, 2], 6),
        2: ([0, 1, 1], 0),
    }
