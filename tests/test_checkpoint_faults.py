"""Saves that are interrupted, and checkpoints that are damaged or malicious."""

import json
import os
import resource
import shutil
import signal
import subprocess
import threading
import time
import tracemalloc

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from cluster import run_python
from saving import CheckpointModel

import mx_rec
from mx_rec.checkpoint import manifest
from mx_rec.checkpoint.file_system import LocalFileSystem
from mx_rec.storage.batch_plan import compute_key_owners

pytestmark = pytest.mark.usefixtures("graph")
THRESHOLDS = {"access_threshold": 2, "eviction_threshold": 2}
KILL_COUNT = int(os.environ.get("MXREC_TEST_KILLS", "3"))


def save_base_and_delta(directory):
    model = CheckpointModel(thresholds=THRESHOLDS).train_on_keys([1, 1, 2, 3, 3], [4, 4])
    model.save(directory, 1, save_delta=True, write_meta_graph=False)
    model.train_on_keys([4, 5], [6, 6]).table.evict()
    return model, model.save(directory, 2, save_delta=True, write_meta_graph=False)


@pytest.mark.parametrize("damage", ["remove", "truncate", "flip"])
def test_restore_with_a_damaged_file_names_it_and_leaves_tables_unchanged(tmp_path, damage):
    _, prefix = save_base_and_delta(tmp_path)
    random = np.random.RandomState(0)
    models = [CheckpointModel(thresholds=THRESHOLDS).train_on_keys([9, 9]), CheckpointModel(thresholds=THRESHOLDS)]
    paths = sorted([*tmp_path.glob("*sparse-*/*"), *tmp_path.glob("model-2.*")])
    assert len(paths) == 9
    for path in paths:
        data = path.read_bytes()
        contents_before = [model.contents for model in models]
        positions = [position for position, byte in enumerate(data) if path.suffix != ".json" or chr(byte).isalnum()]
        named_path = path.parent if (damage, path.suffix) == ("remove", ".json") else path
        for position in random.choice(positions, 12 if damage == "flip" else 1):
            path.unlink()
            if damage == "truncate":
                path.write_bytes(data[:position])
            elif damage == "flip":
                path.write_bytes(data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :])
            for model in models:
                with pytest.raises(mx_rec.CheckpointError) as error_info:
                    model.restore(prefix)
                assert str(named_path) in str(error_info.value)
            path.write_bytes(data)
        assert [model.contents for model in models] == contents_before


def generate_invalid_fields(content):
    """Yields a JSON object within `content`, one of its keys, and an invalid value for that key."""
    table = content["tables"][0]
    part = next(part for part in table["parts"] if part["kind"] == "rows")
    yield from [(table, "dim", 2**40), (table, "name", "../x"), (table, "state", [["a", 0]] * 10**5)]
    yield from [(table, "rows", 2**50), (table, "record_words", 2**31), (table, "parts", table["parts"] * 2)]
    yield from [(part, "keys", 2**39), (part, "bytes", 2**60), (part, "kind", "/../../x"), (part, "rank", -1)]
    yield from [(content, "id", "../../../etc/passwd"), (content, "ranks", 2**40), (content, "tables", 5)]
    yield from [(content, "base", {"name": name, "id": content["id"]}) for name in ("../model-1", "/x", "model-1")]
    yield content["dense"][0], "suffix", "/../../x"


def test_restore_with_an_invalid_manifest_raises_before_allocating(tmp_path):
    model, _ = save_base_and_delta(tmp_path)
    path = tmp_path / "sparse-model-1" / "manifest.json"
    state_before = model.full_state
    content = json.loads(path.read_text())["content"]
    texts = ["[" * 10**5, "null", '{"format": 2}', "\xff"]
    for json_object, key, invalid_value in generate_invalid_fields(content):
        valid_value = json_object[key]
        json_object[key] = invalid_value
        texts.append(json.dumps({"format": 1, "checksum": manifest._compute_checksum(content), "content": content}))
        json_object[key] = valid_value
    for text in texts:
        path.write_text(text, "latin-1")
        tracemalloc.start()
        with pytest.raises(mx_rec.CheckpointError, match=r"is damaged|upgrade it"):
            model.restore(tmp_path / "model-1")
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
        tracemalloc.stop()
    assert model.full_state == state_before


@pytest.mark.parametrize(("step", "is_delta"), [(3, False), (3, True), (2, False), (2, True), (1, False)])
def test_save_between_any_two_file_operations_has_a_complete_latest_checkpoint(tmp_path, monkeypatch, step, is_delta):
    directory = tmp_path / "run"
    snapshots = []
    model = CheckpointModel(thresholds=THRESHOLDS, saver={"max_to_keep": 1 + (step == 1), "save_relative_paths": True})
    model.train_on_keys([1, 1, 2]).save(directory, 1, save_delta=True)
    model.train_on_keys([2, 3]).save(directory, 2, save_delta=True)
    states = [model.full_state, model.train_on_keys([3, 4], [4]).full_state]

    def take_snapshot():
        snapshots.append(shutil.copytree(str(directory), str(tmp_path / str(len(snapshots)))))

    def wrap_operation(operation):
        def run_with_snapshots(*arguments, **options):
            take_snapshot()
            result = operation(*arguments, **options)
            take_snapshot()
            return result

        return run_with_snapshots

    with monkeypatch.context() as patch:
        for name in ("rename_file", "remove_file", "remove_tree", "create_directory", "copy_file"):
            patch.setattr(LocalFileSystem, name, wrap_operation(getattr(LocalFileSystem, name)))
        model.save(directory, step, save_delta=is_delta)
    other = CheckpointModel(thresholds=THRESHOLDS)
    state_indices = []
    for snapshot in [*snapshots, str(directory)]:
        latest = tf.train.latest_checkpoint(snapshot)
        state_indices.append(states.index(other.restore(latest).full_state))
        other.saver.save(other.session, f"{snapshot}/model", 9, write_meta_graph=False, write_state=False)
        assert other.restore(latest).full_state == states[state_indices[-1]]
        assert not [name for name in os.listdir(snapshot) if name.startswith(".saving-")]
    assert state_indices == sorted(state_indices) and (state_indices[0], state_indices[-1]) == (0, 1)


@pytest.mark.parametrize("step", [1, 2])
def test_save_over_the_file_size_limit_raises_and_keeps_the_previous_checkpoint(tmp_path, step):
    model = CheckpointModel().train_on_keys(range(10))
    prefix = model.save(tmp_path, 1, save_delta=True)
    before = model.full_state
    names = sorted(tmp_path.rglob("*"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    model.train_on_keys(range(100))
    for max_bytes in (10, 2000, 5000):  # the table's file has 4416 bytes, and the graph's more
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
        try:
            with pytest.raises(mx_rec.CheckpointError, match="could not write"):
                model.save(tmp_path, step, save_delta=True)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert sorted(tmp_path.rglob("*")) == names and tf.train.latest_checkpoint(str(tmp_path)) == prefix
        assert CheckpointModel().restore(prefix).full_state == before
    assert CheckpointModel().restore(model.save(tmp_path, step, save_delta=True)).full_state == model.full_state


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", str(tmp_path)], capture_output=True
    ).returncode:
        pytest.skip("needs permission to mount a file system")
    yield tmp_path
    subprocess.run(["umount", "--lazy", str(tmp_path)], check=True)


def test_save_on_a_disk_that_fills_at_any_point_leaves_a_complete_checkpoint(small_disk, run_on_ranks):
    def save_on_full_disk(rank):
        model = CheckpointModel(saver={"max_to_keep": 1}).train_on_keys(range(600))
        other = CheckpointModel()
        failure_count = 0
        model.save(small_disk, 0)
        saved = model.full_state
        for free_page_count in range(60):
            if rank == 0:
                (small_disk / "filler").write_bytes(b"")
                (small_disk / "filler").write_bytes(
                    bytes(max(shutil.disk_usage(str(small_disk)).free - 4096 * free_page_count, 0))
                )
            model.train_on_keys(range(600))
            try:
                model.save(small_disk, free_page_count // 2)
                saved = model.full_state
            except mx_rec.CheckpointError:
                failure_count += 1
            restored = other.restore(tf.train.latest_checkpoint(str(small_disk))).full_state
            assert restored in (saved, model.full_state)
            saved = restored
        return failure_count

    assert 10 < run_on_ranks(2, save_on_full_disk)[0] < 60


KEY_COUNT = 200_000


def save_until_killed(directory, seed):
    """Subtracts 1 from all rows and the dense variable in each step. Some saves are deltas, and some overwrite."""
    tf.disable_eager_execution()
    mx_rec.init()
    table = mx_rec.create_table(tf.int64, 8, "items", tf.zeros_initializer())
    weight = tf.Variable(0.0)
    rows = mx_rec.sparse_lookup(table, tf.range(KEY_COUNT))
    train_op = [mx_rec.gradient_descent.create_hash_optimizer(0.5).minimize(tf.reduce_sum(rows)), weight.assign_sub(1)]
    saver = tf.train.Saver(max_to_keep=1)
    session = tf.Session()
    random = np.random.RandomState(seed)
    state = tf.train.get_checkpoint_state(directory)
    if state is None:
        session.run(weight.initializer)
    else:
        saver.restore(session, state.model_checkpoint_path)
        saver.recover_last_checkpoints(state.all_model_checkpoint_paths)
        owned_count = (compute_key_owners(np.arange(KEY_COUNT), 2) == mx_rec.get_rank_id()).sum()
        assert table.size() == owned_count and (table.items()[1] == session.run(weight)).all()
        print("restored", flush=True)

    kill_lock = threading.Lock()

    def kill_process():
        kill_lock.acquire()  # the next save's timer must not report it again
        print("killed", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

    killed_rank = random.randint(2)
    save_durations = []
    while True:
        step = -int(session.run(train_op)[1]) // 2
        is_delta = bool(random.randint(2))
        kill_timer = threading.Timer(random.random_sample() * max(save_durations[1:], default=0), kill_process)
        start = time.monotonic()
        if len(save_durations) > 2 + seed % 2 and mx_rec.get_rank_id() == killed_rank:
            kill_timer.start()
        saver.save(session, f"{directory}/model", step, save_delta=is_delta)
        kill_timer.cancel()  # too late for this save; the next one draws again
        save_durations.append(time.monotonic() - start)


@pytest.mark.timeout(300 + 30 * KILL_COUNT)
def test_save_with_a_killed_rank_leaves_a_complete_checkpoint(tmp_path):
    for seed in range(KILL_COUNT + 1):
        program = f"import test_checkpoint_faults as test; test.save_until_killed({str(tmp_path)!r}, {seed})"
        result = run_python("-c", program, ranks=2, cwd=os.path.dirname(__file__))
        assert result.returncode, result.stderr
        assert result.stdout.count("restored") == (2 if seed else 0), result.stderr
        assert result.stdout.count("killed") == 1, result.stderr


def test_lookup_after_a_restore_that_failed_while_loading_raises(tmp_path, monkeypatch):
    def raise_memory_error(*_):
        raise MemoryError

    model = CheckpointModel().train_on_keys([1])
    prefix = model.save(tmp_path, write_meta_graph=False)
    expected = model.full_state
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(model.table.storage, "import_blocks", raise_memory_error)
        model.restore(prefix)
    with pytest.raises(tf.errors.FailedPreconditionError, match="has no rows"):
        model.train_on_keys([1])
    assert model.restore(prefix).full_state == expected
    assert model.train_on_keys([1]).full_state != expected
