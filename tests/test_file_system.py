"""Compares the local file system and the reader of the state file with TensorFlow's."""

import os
import stat

import pytest
import tensorflow.compat.v1 as tf

from mx_rec.checkpoint.file_system import LocalFileSystem
from mx_rec.checkpoint.state_file import read_state
from mx_rec.tf.saving.gfile import GFileSystem

pytestmark = pytest.mark.all_versions
NAMES = ["file", "other_file", "directory", "directory/", "empty", "file_link", "directory_link", "broken_link"]
NAMES += ["missing", "missing/child", "file/child"]


def read_file(file_system, path):
    with file_system.open_file(path, "rb") as file:
        return file.read(3), file.read(100), file.read(1)


def write_file(file_system, path):
    with file_system.open_file(path, "wb") as file:
        file.write(b"new")


OPERATIONS = {
    "exists": lambda file_system, path, _: file_system.exists(path),
    "is_directory": lambda file_system, path, _: file_system.is_directory(path),
    "list_directory": lambda file_system, path, _: sorted(file_system.list_directory(path)),
    "create_directory": lambda file_system, path, _: file_system.create_directory(path),
    "get_size": lambda file_system, path, _: file_system.get_size(path),
    "read": lambda file_system, path, _: read_file(file_system, path),
    "write": lambda file_system, path, _: write_file(file_system, path),
    "copy_to": lambda file_system, path, source: file_system.copy_file(source, path),
    "rename_to": lambda file_system, path, source: file_system.rename_file(source, path),
    "rename_over": lambda file_system, path, source: file_system.rename_file(source, path, overwrite=True),
    "remove_file": lambda file_system, path, _: file_system.remove_file(path),
    "remove_tree": lambda file_system, path, _: file_system.remove_tree(path),
}


def create_tree(root):
    (root / "directory").mkdir(parents=True)
    (root / "empty").mkdir()
    for name in ("file", "other_file", "directory/file"):
        (root / name).write_text(name)
    (root / "file").chmod(0o600)
    for name, target in {"file_link": "other_file", "directory_link": "empty", "broken_link": "target"}.items():
        (root / name).symlink_to(target)


def describe_tree(root):
    modes = {path: path.lstat().st_mode for path in root.rglob("*")}
    return {
        str(path.relative_to(root)): (mode, stat.S_ISREG(mode) and path.read_bytes()) for path, mode in modes.items()
    }


@pytest.mark.parametrize("scheme", ["", "file://"])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_local_file_system_matches_gfile(tmp_path, scheme, operation):
    if operation in ("create_directory", "remove_tree") and tf.__version__.startswith("1."):
        pytest.skip("the gfile of TensorFlow 1 differs from later ones for a path that is not a directory")

    def run_operation(file_system, name, root):
        create_tree(root)
        try:
            result = OPERATIONS[operation](file_system, f"{scheme}{root}/{name}", f"{scheme}{root}/file")
        except OSError as error:
            result = type(error) if isinstance(error, (FileNotFoundError, FileExistsError)) else OSError
        return result, describe_tree(root)

    for index, name in enumerate(NAMES):
        expected = run_operation(GFileSystem(), name, tmp_path / f"gfile_{index}")
        assert run_operation(LocalFileSystem(), name, tmp_path / f"local_{index}") == expected, name


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_read_state_matches_get_checkpoint_state(tmp_path, scheme):
    directory = f"{scheme}{tmp_path}"
    prefixes = [os.path.join(directory, name) for name in ("model-1", "é 模型 'a' \"b\" \\ #\t-2")]
    tf.train.update_checkpoint_state(directory, prefixes[-1], prefixes, all_model_checkpoint_timestamps=[1.5, 1e20])
    expected = tf.train.get_checkpoint_state(directory)
    assert read_state(directory) == (expected.model_checkpoint_path, list(expected.all_model_checkpoint_paths))
