"""File operations on any path or URL, and the checked reads and writes that are built from them."""

import contextlib
import os
import re
from typing import IO, Iterator, List, Optional

import xxhash

from mx_rec.checkpoint.errors import make_corruption_error, translate_errors
from mx_rec.checkpoint.file_system import get_file_system, get_local_path

_READ_CHUNK_BYTES = 4 << 20


def exists(path: str) -> bool:
    return get_file_system(path).exists(path)


def is_directory(path: str) -> bool:
    return get_file_system(path).is_directory(path)


def is_link(path: str) -> bool:
    local_path = get_local_path(path)
    return local_path is not None and os.path.islink(local_path)


def get_canonical_path(path: str) -> str:
    local_path = get_local_path(path)
    return re.sub("(?<![:/])/+$", "", path) if local_path is None else os.path.realpath(local_path)


def is_same_path(first: str, second: str) -> bool:
    return get_canonical_path(first) == get_canonical_path(second)


def open_file(path: str, mode: str) -> IO[bytes]:
    return get_file_system(path).open_file(path, mode)


def copy_file(source: str, destination: str) -> None:
    get_file_system(source).copy_file(source, destination)


def rename_file(source: str, destination: str, overwrite: bool = False) -> None:
    get_file_system(source).rename_file(source, destination, overwrite)


def remove_file(path: str) -> None:
    get_file_system(path).remove_file(path)


def remove_tree(path: str) -> None:
    get_file_system(path).remove_tree(path)


def sync_file(path: str) -> None:
    get_file_system(path).sync_file(path)


def list_directory(directory: str) -> List[str]:
    """Returns the sorted names in `directory`, or an empty list if it does not exist."""
    with contextlib.suppress(FileNotFoundError):
        return sorted(get_file_system(directory).list_directory(directory or "."))
    return []


def list_suffixes(prefix: str, pattern: str) -> List[str]:
    """Returns each suffix that matches the regular expression `pattern` and for which `prefix + suffix` exists."""
    directory, name = os.path.split(prefix)
    suffixes = [entry[len(name) :] for entry in list_directory(directory) if entry.startswith(name)]
    return [suffix for suffix in suffixes if re.fullmatch(pattern, suffix)]


def create_directory(directory: str) -> None:
    """Creates `directory` and its missing parents."""
    with translate_errors(directory, "create"):
        get_file_system(directory).create_directory(directory)


def remove_directory_if_empty(directory: str) -> None:
    if exists(directory) and not list_directory(directory):
        remove_tree(directory)


def get_size(path: str) -> int:
    with translate_errors(path, "read"):
        return get_file_system(path).get_size(path)


def check_size(path: str, expected_size: int) -> None:
    size = get_size(path)
    if size != expected_size:
        raise make_corruption_error(path, f"it has {size} bytes and should have {expected_size}")


def get_modification_time(path: str) -> Optional[float]:
    """Returns Unix seconds, or None if the file does not exist."""
    with contextlib.suppress(FileNotFoundError):
        return get_file_system(path).get_modification_time(path)
    return None


def touch_existing_file(path: str) -> None:
    """Sets the modification time of an empty file to the file system's current time."""
    with translate_errors(path, "write"):
        get_file_system(path).touch_file(path)


def create_empty_file(path: str) -> None:
    with translate_errors(path, "write"), open_file(path, "wb") as file:
        file.write(b"")


@contextlib.contextmanager
def open_for_reading(path: str) -> Iterator[IO[bytes]]:
    """Yields the open file. An OSError in the `with` block becomes a CheckpointError that names `path`."""
    with translate_errors(path, "read"), open_file(path, "rb") as file:
        yield file


def read_exactly(file: IO[bytes], size: int) -> bytes:
    data = file.read(size) if size else b""
    if len(data) != size:
        raise make_corruption_error(file.name, "it is truncated")
    return data


def read_file(path: str, max_bytes: int) -> bytes:
    """Returns the contents of a file, which counts as damaged if it is larger than `max_bytes`."""
    size = get_size(path)
    if size > max_bytes:
        raise make_corruption_error(path, f"it has {size} bytes, and the limit is {max_bytes}")
    with open_for_reading(path) as file:
        return read_exactly(file, size)


def write_atomically(path: str, data: bytes) -> None:
    """Writes `data` to a temporary file, and renames that to `path` once it is durable."""
    temporary_path = path + ".part"
    with translate_errors(path, "write"):
        with open_file(temporary_path, "wb") as file:
            file.write(data)
        check_size(temporary_path, len(data))
        sync_file(temporary_path)
        rename_file(temporary_path, path, overwrite=True)


def compute_checksum(path: str) -> str:
    digest = xxhash.xxh3_64()
    with open_for_reading(path) as file:
        for chunk in iter(lambda: file.read(_READ_CHUNK_BYTES), b""):
            digest.update(chunk)
    return digest.hexdigest()
