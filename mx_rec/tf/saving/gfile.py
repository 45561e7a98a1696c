"""`tf.io.gfile` as the file system for URLs, and the translation of TensorFlow's file errors."""

import contextlib
from typing import IO, Iterator, List, cast

from mx_rec.checkpoint.errors import translate_errors
from mx_rec.checkpoint.file_system import FileSystem, register_url_file_system
from mx_rec.tf.types import tf


@contextlib.contextmanager
def convert_to_os_errors() -> Iterator[None]:
    """Converts a `tf.errors.OpError` to an OSError with the same message."""
    try:
        yield
    except tf.errors.NotFoundError as error:
        raise FileNotFoundError(error.message) from error
    except tf.errors.AlreadyExistsError as error:
        raise FileExistsError(error.message) from error
    except tf.errors.OpError as error:
        raise OSError(error.message) from error


@contextlib.contextmanager
def translate_tf_errors(path: str, action: str) -> Iterator[None]:
    """Converts an OpError or an OSError to a CheckpointError, as `translate_errors` does."""
    with translate_errors(path, action), convert_to_os_errors():
        yield


class _GFile(tf.io.gfile.GFile):
    """A GFile that raises OSError."""

    @convert_to_os_errors()
    def read(self, n: int = -1) -> bytes:
        return cast(bytes, super().read(n))

    @convert_to_os_errors()
    def write(self, file_content: bytes) -> None:
        super().write(file_content)

    @convert_to_os_errors()
    def close(self) -> None:
        super().close()


class GFileSystem(FileSystem):
    """All file systems that TensorFlow supports, such as gs:// and hdfs://."""

    def open_file(self, path: str, mode: str) -> IO[bytes]:
        return cast(IO[bytes], _GFile(path, mode))

    @convert_to_os_errors()
    def exists(self, path: str) -> bool:
        return bool(tf.io.gfile.exists(path))

    @convert_to_os_errors()
    def is_directory(self, path: str) -> bool:
        return bool(tf.io.gfile.isdir(path))

    @convert_to_os_errors()
    def list_directory(self, path: str) -> List[str]:
        return [name.rstrip("/") for name in tf.io.gfile.listdir(path)]

    @convert_to_os_errors()
    def create_directory(self, path: str) -> None:
        tf.io.gfile.makedirs(path)

    @convert_to_os_errors()
    def get_size(self, path: str) -> int:
        return int(tf.io.gfile.stat(path).length)

    @convert_to_os_errors()
    def get_modification_time(self, path: str) -> float:
        return float(tf.io.gfile.stat(path).mtime_nsec / 1e9)

    def touch_file(self, path: str) -> None:
        if self.exists(path):
            with self.open_file(path, "wb") as file:
                file.write(b"")

    @convert_to_os_errors()
    def copy_file(self, source: str, destination: str) -> None:
        tf.io.gfile.copy(source, destination)

    @convert_to_os_errors()
    def rename_file(self, source: str, destination: str, overwrite: bool = False) -> None:
        tf.io.gfile.rename(source, destination, overwrite)

    @convert_to_os_errors()
    def remove_file(self, path: str) -> None:
        tf.io.gfile.remove(path)

    @convert_to_os_errors()
    def remove_tree(self, path: str) -> None:
        tf.io.gfile.rmtree(path)

    def sync_file(self, path: str) -> None:
        """Does nothing, because a remote file is durable once it is closed."""


def register_gfile() -> None:
    """Makes `tf.io.gfile` handle all URLs other than file://."""
    register_url_file_system(GFileSystem())
