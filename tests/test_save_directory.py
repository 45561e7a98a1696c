"""What a save does to its directory: pruning, other jobs, and the files of killed saves."""

import contextlib
import os
import re
import shutil
import time

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from helpers import create_optimizer, create_test_table
from other_job import run_other_job
from saving import CheckpointModel

import mx_rec
from mx_rec.checkpoint import locks
from mx_rec.checkpoint.file_system import LocalFileSystem

pytestmark = pytest.mark.usefixtures("graph")
HEX = "0123456789abcdef"


def list_files(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*"))


def list_checkpoint_entries(directory):
    ignored = r"checkpoint|graph\.pbtxt|events\..*"
    return sorted(path.name for path in directory.iterdir() if not re.fullmatch(ignored, path.name))


def get_expected_entries(name, steps, suffixes=(".data-00000-of-00001", ".index")):
    patterns = ["sparse-{}", *("{}" + suffix for suffix in suffixes)]
    return sorted(pattern.format(f"{name}-{step}") for pattern in patterns for step in steps)


def save_model(model, prefix, step, **options):
    return model.saver.save(model.session, str(prefix), step, write_meta_graph=False, **options)


def train_monitored(directory, step_count):
    """Returns the table's row, which counts the steps."""
    with tf.Graph().as_default():
        table = create_test_table(1, tf.zeros_initializer())
        loss = -tf.reduce_sum(mx_rec.sparse_lookup(table, np.array([1])))
        train_op = mx_rec.gradient_descent.create_hash_optimizer(1.0).minimize(loss, tf.train.create_global_step())
        saver = tf.train.Saver({"items": table.variable, "step": tf.train.get_global_step()}, max_to_keep=2)
        options = {"scaffold": tf.train.Scaffold(saver=saver), "save_checkpoint_steps": 1, "save_summaries_steps": 0}
        with tf.train.MonitoredTrainingSession(checkpoint_dir=str(directory), **options) as session:
            for _ in range(step_count):
                session.run(train_op)
        return table.get([1])[0, 0]


@pytest.mark.all_versions
@pytest.mark.parametrize(("is_moved", "has_absolute_paths"), [(False, False), (False, True), (True, True)])
def test_resume_in_copied_directory_uses_and_prunes_its_files(tmp_path, is_moved, has_absolute_paths):
    source = tmp_path / "source"
    copy = tmp_path / "copy"
    train_monitored(source, 2)
    state = tf.train.get_checkpoint_state(str(source))
    assert str(tmp_path) not in (source / "checkpoint").read_text()
    if has_absolute_paths:
        (source / "checkpoint").write_text(str(state))
    shutil.copytree(str(source), str(copy))
    if is_moved:
        shutil.rmtree(str(source))
    before = list_files(source)
    assert tf.train.latest_checkpoint(str(copy)) == str(copy / "model.ckpt-2")
    assert tf.train.get_checkpoint_state(str(copy)).all_model_checkpoint_paths[0] == str(copy / "model.ckpt-1")
    assert train_monitored(copy, 2) == 4
    assert list_files(source) == before
    suffixes = [".data-00000-of-00001", ".index", ".meta"]
    assert list_checkpoint_entries(copy) == get_expected_entries("model.ckpt", [3, 4], suffixes)


@pytest.mark.all_versions
@pytest.mark.parametrize("pattern", ["run*/model", "run?/model", "run1/mo*", "run1/mode?"])
@pytest.mark.parametrize("has_tables", [True, False])
def test_pruning_with_wildcards_in_the_path_deletes_only_its_files(tmp_path, pattern, has_tables):
    model = CheckpointModel(None, saver={"max_to_keep": 1})
    save_model(model, tmp_path / "run1" / "model", 1, write_state=False)
    before = [name for name in list_files(tmp_path) if ".lock-" not in name]
    if not has_tables:
        with model.graph.as_default():
            tf.Variable(0.0)  # a list of all trainable variables would cover the table
            model.saver = tf.train.Saver([model.weight], max_to_keep=1)
        (tmp_path / pattern).parent.mkdir(exist_ok=True)
    first, second = (save_model(model, tmp_path / pattern, step) for step in (1, 2))
    assert set(before) <= set(list_files(tmp_path))
    assert not os.path.exists(first + ".index") and os.path.exists(second + ".index")
    assert not os.path.exists(first + ".data-00000-of-00001")


@pytest.mark.parametrize("path", ["{}/a[1]/model", "{}/a/model[1]", "{}/a\\b/model", "file://{}/a[1]/model"])
def test_save_to_a_path_that_tensorflow_cannot_restore_raises(tmp_path, path):
    with pytest.raises(ValueError, match="could not find it again"):
        save_model(CheckpointModel(None), path.format(tmp_path), 1)
    assert not list_files(tmp_path)


def test_saver_with_two_directories_prunes_each_separately(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = CheckpointModel(None, saver={"max_to_keep": 1})
    for step, directory in enumerate(["run", "best", tmp_path / "run", "./run"]):
        save_model(model, f"{directory}/model", step)
    model.session.close()
    assert list_checkpoint_entries(tmp_path / "run") == get_expected_entries("model", [3])
    assert list_checkpoint_entries(tmp_path / "best") == get_expected_entries("model", [1])
    assert list(tf.train.get_checkpoint_state("run").all_model_checkpoint_paths) == ["run/model-3"]


def test_pruning_leaves_a_linked_table_directory_unchanged(tmp_path):
    model = CheckpointModel(None, saver={"max_to_keep": 1}).train_on_keys([1])
    save_model(model, tmp_path / "run" / "model", 1)
    (tmp_path / "run" / "sparse-model-1").rename(tmp_path / "source")
    (tmp_path / "run" / "sparse-model-1").symlink_to(tmp_path / "source")
    before = list_files(tmp_path / "source")
    save_model(model, tmp_path / "run" / "model", 2)
    assert list_files(tmp_path / "source") == before


def test_pruning_keeps_a_checkpoint_every_n_hours(tmp_path):
    model = CheckpointModel(None, saver={"max_to_keep": 1, "keep_checkpoint_every_n_hours": 1})
    model.saver._next_checkpoint_time -= 3601
    for step in range(4):
        save_model(model, tmp_path / "model", step)
    model.session.close()
    assert list_checkpoint_entries(tmp_path) == get_expected_entries("model", [0, 3])


@contextlib.contextmanager
def snapshot_file_operations(directory, snapshots):
    """Copies `directory` before and after each file operation, as a kill at that point would leave it."""

    def wrap_operation(operation):
        def run_with_snapshots(*arguments, **options):
            take_snapshot()
            result = operation(*arguments, **options)
            take_snapshot()
            return result

        return run_with_snapshots

    def take_snapshot():
        if not snapshots or list_files(snapshots[-1]) != list_files(directory):
            snapshots.append(directory.with_name(f"snapshot_{len(snapshots)}"))
            shutil.copytree(str(directory), str(snapshots[-1]))

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename_file", "remove_file", "remove_tree", "create_directory"):
            patch.setattr(LocalFileSystem, name, wrap_operation(getattr(LocalFileSystem, name)))
        yield


@pytest.mark.parametrize("next_name", ["model", "renamed"])
def test_save_killed_at_any_file_operation_leaves_no_files_after_the_next_saves(tmp_path, next_name):
    model = CheckpointModel(None, saver={"max_to_keep": 1}).train_on_keys([1])
    save_model(model, tmp_path / "run" / "model", 1)
    snapshots = []
    with snapshot_file_operations(tmp_path / "run", snapshots):
        save_model(model, tmp_path / "run" / "model", 2)
    assert len(snapshots) > 10
    resumed = CheckpointModel(None, saver={"max_to_keep": 1})
    for directory in snapshots:
        state = tf.train.get_checkpoint_state(str(directory))
        resumed.restore(state.model_checkpoint_path).saver.recover_last_checkpoints(state.all_model_checkpoint_paths)
        save_model(resumed, directory / next_name, 9)
    resumed.session.close()
    for directory in snapshots:
        assert list_checkpoint_entries(directory) == get_expected_entries(next_name, [9]), directory.name


@pytest.mark.skipif(tf.__version__.startswith("1."), reason="eager programs need TensorFlow 2")
def test_manager_save_killed_at_any_file_operation_leaves_no_files_after_the_next_save(tmp_path, run_on_eager_ranks):
    def save_and_resume(rank):
        table = create_test_table()
        table.assign([1], np.ones((1, 3)))
        snapshots = []
        checkpoint = tf.train.Checkpoint(table=table)
        manager = tf.train.CheckpointManager(checkpoint, str(tmp_path / "run?"), 1)
        manager.save(1)
        shutil.copytree(str(tmp_path / "run?"), str(tmp_path / "run1"))
        with snapshot_file_operations(tmp_path / "run?", snapshots):
            manager.save(2)
        for directory in snapshots:
            tf.train.CheckpointManager(checkpoint, str(directory), 1).save(9)
        with pytest.raises(ValueError, match="could not find it again"):
            checkpoint.write(str(tmp_path / "a[1]" / "model"))
        return snapshots

    snapshots = run_on_eager_ranks(1, save_and_resume)[0]
    assert len(snapshots) > 10
    for directory, step in [(tmp_path / "run1", 1), *((directory, 9) for directory in snapshots)]:
        entries = [name for name in list_checkpoint_entries(directory) if not name.startswith(".lock-")]
        assert entries == get_expected_entries("ckpt", [step]), directory.name


def test_save_removes_the_temporary_files_of_killed_saves_and_no_others(tmp_path):
    abandoned = [".saving-best-7/x", f".exporting-{HEX}/shards/0", f".saving-{HEX}/sparse-table/x", "best-7_temp/part"]
    abandoned += [f"best-7_temp_{HEX * 2}/part", "best-7.index.tempstate123", f"best-7.meta.tmp{HEX * 2}"]
    abandoned += [f"checkpoint.tmp{HEX * 2}", f"graph.pbtxt.tmp{HEX * 2}"]
    kept = ["best-7.index", "best-7.notes", "best-70_temp", "checkpoint.tmp", "notes.part"]
    for name in abandoned + kept:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    model = CheckpointModel(None)
    save_model(model, tmp_path / "model", 1)
    model.session.close()
    assert list_checkpoint_entries(tmp_path) == sorted(kept + get_expected_entries("model", [1]))


@pytest.mark.parametrize("resource", ["model", "checkpoint"])
def test_save_while_another_job_saves_there_raises_until_that_job_is_killed(tmp_path, resource):
    model = CheckpointModel(None)
    with run_other_job(lambda: locks.hold_lock(str(tmp_path), resource)) as process:
        before = list_files(tmp_path)
        with pytest.raises(mx_rec.CheckpointError, match=rf"another job \(process {process.pid} on host"):
            save_model(model, tmp_path / "model", 1)
        assert list_files(tmp_path) == before
        save_model(model, tmp_path / "best", 1, latest_filename="best_checkpoint")
    save_model(model, tmp_path / "model", 1)
    model.session.close()
    assert not [name for name in list_files(tmp_path) if name.startswith(".")]


def test_directory_is_reserved_until_the_session_closes(tmp_path, run_on_ranks):
    def try_save(rank):
        model = CheckpointModel(None)
        with model.session, contextlib.suppress(mx_rec.CheckpointError):
            return save_model(model, tmp_path / "model", 2)

    model = CheckpointModel(None)
    save_model(model, tmp_path / "model", 1)
    assert run_on_ranks(2, try_save) == [None, None]
    model.session.close()
    assert run_on_ranks(2, try_save) == [str(tmp_path / "model-2")] * 2


def train_with_eviction(directory, key, step_count, **intervals):
    """Returns the table's keys. The saver hook comes before the eviction hook, and saves after every step."""
    with tf.Graph().as_default():
        table = create_test_table()
        rows = mx_rec.sparse_lookup(table, np.array([key]), access_and_evict_config={"eviction_threshold": 1})
        train_op = create_optimizer("sgd").minimize(tf.reduce_sum(rows), tf.train.create_global_step())
        saver = tf.train.Saver({"items": table.variable, "step": tf.train.get_global_step()})
        hooks = [tf.train.CheckpointSaverHook(str(directory), save_steps=1, saver=saver)]
        hooks += [mx_rec.EvictHook(True, **intervals)] if intervals else []
        creator = tf.train.ChiefSessionCreator(tf.train.Scaffold(saver=saver), checkpoint_dir=str(directory))
        with tf.train.MonitoredSession(creator, hooks) as session:
            for _ in range(step_count):
                session.run(train_op)
        return table.items()[0].tolist()


def test_evict_hook_timer_continues_across_daily_jobs(tmp_path, monkeypatch):
    start_time = time.time()
    keys_by_day = []
    for day in range(6):
        monkeypatch.setattr(time, "time", lambda day=day: start_time + 86400 * day)
        keys_by_day.append(train_with_eviction(tmp_path, day, 1, evict_time_interval=1.5 * 86400))
    assert keys_by_day == [[0], [0, 1], [2], [2, 3], [4], [4, 5]]


def test_evict_hook_after_the_saver_hook_evicts_before_the_final_save(tmp_path):
    train_with_eviction(tmp_path, 1, 1, evict_step_interval=3)
    assert train_with_eviction(tmp_path, 2, 2, evict_step_interval=3) == [2]
    assert train_with_eviction(tmp_path, 2, 0) == [2]
