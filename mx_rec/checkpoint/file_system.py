"""The file system interface, its local implementation, and the choice of an implementation for a path."""

import abc
import contextlib
import errno
import os
import re
import shutil
import stat
from typing import IO, List, Optional, cast

from mx_rec.checkpoint.errors import CheckpointError

_DIRECTORY_MODE = 0o755


class FileSystem(abc.ABC):
    """The file operations that checkpoints and exports need.

    Methods raise FileNotFoundError if a path or its directory does not exist, and another OSError for other failures.
    """

    @abc.abstractmethod
    def open_file(self, path: str, mode: str) -> IO[bytes]:
        """Opens a buffered binary file.

        Args:
            path: the file.
            mode: "rb", or "wb" to create or truncate it.
        """

    @abc.abstractmethod
    def exists(self, path: str) -> bool:
        """Returns whether a file or directory exists.

        Args:
            path: any path. Symbolic links are followed.
        """

    @abc.abstractmethod
    def is_directory(self, path: str) -> bool:
        """Returns whether a directory exists.

        Args:
            path: any path. Symbolic links are followed.
        """

    @abc.abstractmethod
    def list_directory(self, path: str) -> List[str]:
        """Returns the names of a directory's entries, in any order.

        Args:
            path: the directory.

        Raises:
            FileNotFoundError: if `path` is not a directory.
        """

    @abc.abstractmethod
    def create_directory(self, path: str) -> None:
        """Creates a directory and its missing parents.

        Args:
            path: the directory, which may exist already.
        """

    @abc.abstractmethod
    def get_size(self, path: str) -> int:
        """Returns a file's size in bytes.

        Args:
            path: the file.
        """

    @abc.abstractmethod
    def get_modification_time(self, path: str) -> float:
        """Returns a file's modification time in Unix seconds, by the file system's clock.

        Args:
            path: the file.
        """

    @abc.abstractmethod
    def touch_file(self, path: str) -> None:
        """Sets a file's modification time to the file system's current time.

        Args:
            path: an empty file. It is not created if it is missing.
        """

    @abc.abstractmethod
    def copy_file(self, source: str, destination: str) -> None:
        """Copies a file.

        Args:
            source: the file.
            destination: the path of the copy, which must not exist.
        """

    @abc.abstractmethod
    def rename_file(self, source: str, destination: str, overwrite: bool = False) -> None:
        """Renames a file, or a directory if the file system supports that.

        Args:
            source: the current path.
            destination: the new path.
            overwrite: whether to replace an existing `destination`. If False, that raises FileExistsError.
        """

    @abc.abstractmethod
    def remove_file(self, path: str) -> None:
        """Removes a file.

        Args:
            path: the file, or a symbolic link, whose target is kept.
        """

    @abc.abstractmethod
    def remove_tree(self, path: str) -> None:
        """Removes a directory and all its contents.

        Args:
            path: the directory, or a file.
        """

    @abc.abstractmethod
    def sync_file(self, path: str) -> None:
        """Waits until the data that has been written is durable.

        Args:
            path: a file or a directory.
        """


def _to_system_path(path: str) -> str:
    """Resolves a path as TensorFlow does, since TensorFlow writes the dense files under the same prefix.

    The host of a file:// URL is ignored, and any other path is normalized without resolving symbolic links.
    """
    if path.startswith("file://"):
        return re.sub("^file://[^/]*", "", path)
    return os.path.normpath(path) if path else ""


def _make_os_error(error_code: int, path: str) -> OSError:
    return OSError(error_code, os.strerror(error_code), path)


class LocalFileSystem(FileSystem):
    """Plain paths and file:// URLs, with the semantics of `tf.io.gfile`.

    The one difference is that `remove_tree` removes a symbolic link in the tree without entering its target.
    """

    def open_file(self, path: str, mode: str) -> IO[bytes]:
        return cast(IO[bytes], open(_to_system_path(path), mode))

    def exists(self, path: str) -> bool:
        return os.path.exists(_to_system_path(path))

    def is_directory(self, path: str) -> bool:
        return os.path.isdir(_to_system_path(path))

    def list_directory(self, path: str) -> List[str]:
        if not self.is_directory(path):
            raise _make_os_error(errno.ENOENT, path)
        return os.listdir(_to_system_path(path))

    def create_directory(self, path: str) -> None:
        path = _to_system_path(path)
        missing_directories = []  # os.makedirs would apply the mode to the last one only
        while path and not os.path.exists(path):
            missing_directories.append(path)
            path = os.path.dirname(path.rstrip("/"))
        if path and not os.path.isdir(path):
            raise _make_os_error(errno.ENOTDIR, path)
        for directory in reversed(missing_directories):
            with contextlib.suppress(FileExistsError):  # another rank has created it
                os.mkdir(directory, _DIRECTORY_MODE)

    def get_size(self, path: str) -> int:
        return os.stat(_to_system_path(path)).st_size

    def get_modification_time(self, path: str) -> float:
        with contextlib.suppress(PermissionError), open(_to_system_path(path), "rb"):
            pass  # makes NFS refresh its cached attributes
        return os.stat(_to_system_path(path)).st_mtime

    def touch_file(self, path: str) -> None:
        os.utime(_to_system_path(path))

    def copy_file(self, source: str, destination: str) -> None:
        if self.exists(destination):
            raise _make_os_error(errno.EEXIST, destination)
        source = _to_system_path(source)
        destination = _to_system_path(destination)
        # The permissions are set at creation, because some network file systems do not support chmod.
        os.close(os.open(destination, os.O_WRONLY | os.O_CREAT, stat.S_IMODE(os.stat(source).st_mode) | stat.S_IWUSR))
        shutil.copyfile(source, destination)

    def rename_file(self, source: str, destination: str, overwrite: bool = False) -> None:
        if not overwrite and self.exists(destination):
            raise _make_os_error(errno.EEXIST, destination)
        os.replace(_to_system_path(source), _to_system_path(destination))

    def remove_file(self, path: str) -> None:
        os.unlink(_to_system_path(path))

    def remove_tree(self, path: str) -> None:
        if not self.exists(path):
            raise _make_os_error(errno.ENOENT, path)
        if self.is_directory(path):
            shutil.rmtree(_to_system_path(path))
        else:
            os.unlink(_to_system_path(path))

    def sync_file(self, path: str) -> None:
        descriptor = os.open(_to_system_path(path) or ".", os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


_local_file_system = LocalFileSystem()
_url_file_system: Optional[FileSystem] = None


def get_local_path(path: str) -> Optional[str]:
    """Returns the path for the operating system's calls, or None if it is on a remote file system."""
    if "://" in re.sub("^file://", "", path):
        return None
    return _to_system_path(path) or "."


def register_url_file_system(file_system: FileSystem) -> None:
    """Makes `file_system` handle all URLs other than file://."""
    global _url_file_system
    _url_file_system = file_system


def get_file_system(path: str) -> FileSystem:
    """Returns the file system that handles `path`."""
    if "://" not in path or get_local_path(path) is not None:
        return _local_file_system
    if _url_file_system is None:
        raise CheckpointError(f"no file system is registered for the URL {path}; mx_rec.init() registers tf.io.gfile")
    return _url_file_system
