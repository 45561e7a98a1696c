"""The Python side of a table's SSD tier: its files, buffers and `SSD_TIER` struct."""

import contextlib
import fcntl
import os
import tempfile
from typing import IO, Iterator, List, NamedTuple, Optional, Sequence

import numpy as np

from mx_rec.native.kernel_cache import get_function_address
from mx_rec.storage.blocks import split_range
from mx_rec.storage.errors import KernelError, Status
from mx_rec.storage.host import ssd_cache, ssd_log
from mx_rec.storage.host.context import TableContext
from mx_rec.storage.kernel_set import KernelFeature

_ROW_BYTES_PER_SEGMENT = 256 << 10
_SEGMENT_ALIGNMENT_BYTES = 64 << 10  # aligned writes let the page cache use large pages, which are cheaper to read


class SsdConfig(NamedTuple):
    """The settings of one rank's SSD tier."""

    host_capacity: int  # the number of values that stay in host memory
    directories: Sequence[str]  # the log is striped over one file in each


class SsdFileError(OSError):
    """The files of a new SSD tier could not be created."""


def _create_log_file(directory: str) -> IO[bytes]:
    # The file has no name, so jobs can share a directory, and even a killed job leaves nothing behind.
    file = tempfile.TemporaryFile(dir=directory, prefix="mx_rec", buffering=0)  # noqa: SIM115
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
    with contextlib.suppress(PermissionError):  # some network file systems give the file another owner
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_NOATIME)
    return file


class SsdTier:
    """A log on disk for the values that exceed the host capacity.

    Args:
        context: The context of an empty table that has key metadata, which records where each value is.
        config: The capacity and the directories.
    """

    def __init__(self, context: TableContext, config: SsdConfig) -> None:
        self._context = context
        self.config = config
        self._files: List[IO[bytes]] = []
        self._file_descriptors = np.zeros(len(config.directories), np.int64)
        # An item is a stored value, followed by the 32-bit index of its key's metadata.
        self._items_per_segment = max(_ROW_BYTES_PER_SEGMENT // (4 * context.row_word_count + 4), 1)
        self._memory = np.zeros(1, ssd_log.SSD_TIER)
        self._struct = self._memory[0]

        struct = self._struct
        struct["file_descriptors"] = self._file_descriptors.ctypes.data
        struct["file_count"] = len(config.directories)
        struct["capacity"] = config.host_capacity
        struct["open_segment"] = -1
        struct["items_per_segment"] = self._items_per_segment
        struct["read_task"] = get_function_address(ssd_cache.read_task)
        struct["segments"]["items"]["item_bytes"] = 16
        struct["value_entries"]["item_bytes"] = 4
        try:
            files = [_create_log_file(directory) for directory in config.directories]
        except OSError as error:
            raise SsdFileError(error.errno, error.strerror) from error
        self._replace_log(files, self._allocate_segment(context.packed_initial_value.size))
        context.link_functions(ssd_cache.load_from_ssd, ssd_cache.read_through)
        context.enable_feature(KernelFeature.PER_KEY_OUTPUT)
        context.struct["ssd_tier"] = self._memory.ctypes.data

    def _allocate_segment(self, value_word_count: int) -> np.ndarray:
        byte_count = self._items_per_segment * 4 * (value_word_count + 1)
        aligned_byte_count = -(-byte_count // _SEGMENT_ALIGNMENT_BYTES) * _SEGMENT_ALIGNMENT_BYTES
        return np.zeros(aligned_byte_count // 4, np.uint32)

    def _replace_log(self, files: List[IO[bytes]], open_segment: np.ndarray) -> None:
        self.close()
        self._files = files
        self._file_descriptors[:] = [file.fileno() for file in files]
        self._write_buffer = open_segment
        self._read_buffer = np.empty_like(open_segment)
        self._struct["write_buffer"] = self._write_buffer.ctypes.data
        self._struct["read_buffer"] = self._read_buffer.ctypes.data
        self._struct["segment_bytes"] = open_segment.nbytes

    def _get_items(self, segment: np.ndarray, value_word_count: int) -> np.ndarray:
        return segment[: self._items_per_segment * (value_word_count + 1)].reshape(self._items_per_segment, -1)

    def _convert_segment(self, segment: np.ndarray, packed_initial_value: np.ndarray) -> np.ndarray:
        """Returns a copy of `segment` in which each item has the optimizer state of `packed_initial_value`."""
        row_word_count = self._context.row_word_count
        new_segment = self._allocate_segment(packed_initial_value.size)
        old_items = self._get_items(segment, self._context.packed_initial_value.size)
        new_items = self._get_items(new_segment, packed_initial_value.size)
        new_items[:, :row_word_count] = old_items[:, :row_word_count]
        new_items[:, row_word_count:-1] = packed_initial_value[row_word_count:].view(np.uint32)
        new_items[:, -1] = old_items[:, -1]
        return new_segment

    def _convert_file(self, source: IO[bytes], target: IO[bytes], packed_initial_value: np.ndarray) -> None:
        segment_bytes = self._write_buffer.nbytes
        with open(target.fileno(), "wb", closefd=False) as writer:
            for offset in range(0, os.fstat(source.fileno()).st_size, segment_bytes):
                segment = os.pread(source.fileno(), segment_bytes, offset).ljust(segment_bytes)
                writer.write(self._convert_segment(np.frombuffer(segment, np.uint32), packed_initial_value).data)

    @contextlib.contextmanager
    def convert_log(self, packed_initial_value: np.ndarray) -> Iterator[None]:
        """Copies the log with the optimizer state of `packed_initial_value`. If the body succeeds, it uses the copy."""
        with contextlib.ExitStack() as close_on_failure:
            try:
                files = [close_on_failure.enter_context(_create_log_file(path)) for path in self.config.directories]
                for source, target in zip(self._files, files):
                    self._convert_file(source, target, packed_initial_value)
            except OSError as error:
                raise KernelError(self._context.name, Status.SSD_IO_ERROR, error.errno or 0, 0) from error
            open_segment = self._convert_segment(self._write_buffer, packed_initial_value)
            yield
            close_on_failure.pop_all()
        self._replace_log(files, open_segment)

    def clear(self) -> None:
        """Discards the log. The caller holds the table's mutex."""
        self._struct["open_segment"] = -1
        self._struct["segments"]["size"] = 0
        self._struct["segments"]["end"] = 0
        for file in self._files:
            file.truncate(0)

    def iterate_keys(self) -> Iterator[np.ndarray]:
        """Yields the keys of each segment in turn, which also loads that segment into the page cache."""
        for segment_index in range(self._struct["segments"]["end"]):
            options = np.array([segment_index, 0], np.int64)
            keys = np.empty(self._items_per_segment, np.int64)
            self._context.run_kernel(ssd_log.list_segment_keys, [options], keys)
            yield keys[: options[1]]

    @property
    def read_count(self) -> int:
        """The number of values that have been loaded into host memory."""
        return int(self._struct["read_count"])

    @property
    def byte_count(self) -> int:
        return sum(os.fstat(file.fileno()).st_size for file in self._files if not file.closed)

    def close(self) -> None:
        for file in self._files:
            file.close()
        self._write_buffer = np.empty(0, np.uint32)
        self._read_buffer = self._write_buffer


def split_by_host_capacity(ssd_tier: Optional[SsdTier], key_count: int) -> List[slice]:
    """Splits `key_count` keys into slices whose values fit in host memory together."""
    return split_range(key_count, key_count if ssd_tier is None else ssd_tier.config.host_capacity)
