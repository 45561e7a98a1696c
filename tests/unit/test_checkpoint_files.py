"""The parts of checkpoints that know nothing of tables: locks, temporary directories, paths and the state file."""

import contextlib
import os
import signal
import threading
import time

import pytest
from other_job import run_other_job

from mx_rec.checkpoint import file_system, files, locks
from mx_rec.checkpoint.background import PrefetchIterator
from mx_rec.checkpoint.errors import CheckpointError, DirectoryInUseError
from mx_rec.checkpoint.paths import differ_only_by_rank
from mx_rec.checkpoint.staging import EXPORTING_PREFIX, create_temporary_directory
from mx_rec.checkpoint.state_file import read_state


def test_temporary_directory_is_removed_by_others_only_once_its_process_is_killed(tmp_path):
    directory = str(tmp_path)

    def count_directories():
        with create_temporary_directory(directory), create_temporary_directory(directory, EXPORTING_PREFIX):
            return sum(path.is_dir() for path in tmp_path.iterdir())

    with run_other_job(lambda: create_temporary_directory(directory)):
        assert count_directories() == 3
    assert count_directories() == 2
    assert not os.listdir(tmp_path)


def test_lock_of_another_host_is_live_only_while_its_heartbeat_continues(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "HEARTBEAT_SECONDS", 0.02)
    other = locks._create_identity(str(tmp_path), "model")._replace(namespace_hash="0" * 8, host="node-7")
    path = tmp_path / other.name
    path.touch()
    is_stopped = threading.Event()

    def send_heartbeats():
        while not is_stopped.wait(0.02):
            os.utime(str(path))

    thread = threading.Thread(target=send_heartbeats)
    thread.start()
    try:
        with pytest.raises(DirectoryInUseError, match="on host node-7"):
            locks.acquire_lock(str(tmp_path), "model")
    finally:
        is_stopped.set()
        thread.join()
    monkeypatch.setattr(locks, "HEARTBEAT_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(DirectoryInUseError):
        locks.acquire_lock(str(tmp_path), "model", is_for_cleanup=True)
    with locks.hold_lock(str(tmp_path), "model"):
        (local_path,) = tmp_path.iterdir()
        os.utime(str(local_path), (0, 0))
        while local_path.stat().st_mtime == 0:
            time.sleep(0.01)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("prefixes", "expected"),
    [
        (["a/m-0-0", "a/m-1-0", "a/m-2-0"], True),
        (["m0", "m1"], True),
        (["a/m-0", "a/m-0"], False),
        (["a/m-10", "a/m-11"], False),
        (["a/m-0-0", "a/m-1-1"], False),
        (["0/m", "1/m"], False),
    ],
)
def test_differ_only_by_rank_accepts_only_the_rank_in_the_name(prefixes, expected):
    assert differ_only_by_rank(prefixes) == expected


def test_prefetch_iterator_interrupted_during_the_first_item_raises_keyboard_interrupt():
    def generate_items():
        while iterator._next_item is None:
            time.sleep(0.01)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        time.sleep(0.2)
        yield 1

    previous_handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    items = generate_items()
    with pytest.raises(KeyboardInterrupt), contextlib.closing(items), PrefetchIterator(items) as iterator:
        next(iterator)
    signal.signal(signal.SIGUSR1, previous_handler)


def test_remove_tree_with_a_link_to_a_directory_keeps_its_contents(tmp_path):
    for name in ("tree", "target"):
        (tmp_path / name).mkdir()
    (tmp_path / "target" / "file").touch()
    (tmp_path / "tree" / "link").symlink_to(tmp_path / "target")
    files.remove_tree(str(tmp_path / "tree"))
    assert os.listdir(tmp_path) == ["target"] and os.listdir(tmp_path / "target") == ["file"]


def test_url_without_a_registered_file_system_raises(monkeypatch):
    monkeypatch.setattr(file_system, "_url_file_system", None)
    with pytest.raises(CheckpointError, match="no file system is registered for the URL ram://run"):
        files.exists("ram://run")


@pytest.mark.parametrize(
    ("text", "expected_names"),
    [
        (
            'model_checkpoint_path: "b"\nall_model_checkpoint_paths: "a"\nall_model_checkpoint_paths: "b"\n',
            ["b", "a", "b"],
        ),
        ('model_checkpoint_path: "a"\nlast_preserved_timestamp: 1.8e+09\n', ["a"]),
        (r'model_checkpoint_path: "\303\251 é \"\\\n#,"', ['é é "\\\n#,']),
        ("# a comment\nmodel_checkpoint_path:'a' 'b', all_model_checkpoint_paths: ['c', 'd']  # 'e'", ["ab", "c", "d"]),
        ("", None),
        ('all_model_checkpoint_paths: "a"', None),
        ('model_checkpoint_path: "a', None),
        ("#" * 100 + "\n" + " " * 100 + "?", None),
    ],
)
def test_read_state_parses_protobuf_text_format(tmp_path, text, expected_names):
    (tmp_path / "checkpoint").write_bytes(text.encode())
    state = read_state(str(tmp_path))
    if expected_names is None:
        assert state is None
    else:
        assert [state.latest_prefix, *state.all_prefixes] == [str(tmp_path / name) for name in expected_names]
