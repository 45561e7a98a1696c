"""A table's data files: blocks of keys, metadata and values, each with a checksum that also covers all before it."""

import contextlib
import functools
import os
import struct
from concurrent.futures import Future
from typing import Iterator, Optional, Tuple

import numpy as np
import xxhash

from mx_rec.checkpoint import files
from mx_rec.checkpoint.background import run_in_background
from mx_rec.checkpoint.errors import make_corruption_error, translate_errors
from mx_rec.checkpoint.manifest import ShardFile, TableEntry
from mx_rec.storage.blocks import Block, BlockKind, compute_entry_bytes

_BLOCK_HEADER = struct.Struct("<QQ")  # the key count and the checksum
_MAX_BLOCK_BYTES = 16 << 20
_BYTES_PER_SYNC = 64 << 20


def _compute_initial_checksum(path: str) -> int:
    """Returns the hash of the file's name, so that a file with another file's contents fails its checksums."""
    return xxhash.xxh3_64_intdigest(os.path.basename(path).encode())


def get_column_counts(table: TableEntry, kind: BlockKind) -> Tuple[int, int]:
    """Returns the numbers of metadata words and of values per key in a block of `kind`."""
    if kind is BlockKind.ROWS:
        return table.metadata_word_count, table.dim * (1 + len(table.optimizer_state))
    if kind is BlockKind.PENDING:
        return table.metadata_word_count, 0
    return 0, 0


class ShardFileWriter:
    """Appends blocks to a new shard file."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._key_count = 0
        self._byte_count = 0
        self._checksum = _compute_initial_checksum(path)
        self._pending_sync: Optional[Future[None]] = None
        self._synced_byte_count = 0
        with translate_errors(path, "write"):
            self._file = files.open_file(path, "wb")

    def _start_sync_if_due(self) -> None:
        """Syncs in the background, so that the drive writes while the next blocks are produced."""
        is_idle = self._pending_sync is None or self._pending_sync.done()
        if is_idle and self._byte_count > self._synced_byte_count + _BYTES_PER_SYNC:
            self._wait_for_sync()
            self._pending_sync = run_in_background(functools.partial(files.sync_file, self._path))
            self._synced_byte_count = self._byte_count

    def _wait_for_sync(self) -> None:
        if self._pending_sync is not None:
            self._pending_sync.result()

    def write_block(self, block: Block) -> None:
        body = b"".join(np.ascontiguousarray(column).reshape(-1).data for column in block)
        self._checksum = xxhash.xxh3_64_intdigest(body, self._checksum)
        with translate_errors(self._path, "write"):
            self._file.write(_BLOCK_HEADER.pack(block.keys.size, self._checksum))
            self._file.write(body)
            self._start_sync_if_due()
        self._key_count += block.keys.size
        self._byte_count += _BLOCK_HEADER.size + len(body)

    def finish_file(self, rank: int, kind: BlockKind) -> ShardFile:
        """Closes and syncs the file, and returns its entry for the manifest."""
        with translate_errors(self._path, "write"):
            self._file.close()
            self._wait_for_sync()
            files.sync_file(self._path)
        return ShardFile(rank, kind, self._key_count, self._byte_count, f"{self._checksum:016x}")

    def close(self) -> None:
        """Closes the file if it is still open, and ignores errors."""
        with contextlib.suppress(OSError):
            self._file.close()


def check_shard_size(path: str, table: TableEntry, shard_file: ShardFile) -> None:
    files.check_size(path, shard_file.byte_count)
    entry_bytes = compute_entry_bytes(*get_column_counts(table, shard_file.kind))
    if shard_file.key_count * entry_bytes >= shard_file.byte_count:
        raise make_corruption_error(
            path, f"its {shard_file.byte_count} bytes cannot hold the {shard_file.key_count} keys in the manifest"
        )


def read_shard_blocks(path: str, table: TableEntry, shard_file: ShardFile) -> Iterator[Block]:
    """Yields the blocks of a shard file, each after its checksum has been verified."""
    word_count, value_width = get_column_counts(table, shard_file.kind)
    entry_bytes = compute_entry_bytes(word_count, value_width)
    checksum = _compute_initial_checksum(path)
    remaining_count = shard_file.key_count
    with files.open_for_reading(path) as file:
        while remaining_count:
            key_count, stated_checksum = _BLOCK_HEADER.unpack(files.read_exactly(file, _BLOCK_HEADER.size))
            if not 0 < key_count <= min(remaining_count, _MAX_BLOCK_BYTES // entry_bytes):
                raise make_corruption_error(path, f"a block has the invalid key count {key_count}")
            body = files.read_exactly(file, key_count * entry_bytes)
            checksum = xxhash.xxh3_64_intdigest(body, checksum)
            remaining_count -= key_count
            if checksum != stated_checksum or (not remaining_count and checksum != int(shard_file.checksum, 16)):
                raise make_corruption_error(path, "a checksum does not match")
            keys = np.frombuffer(body, "<i8", key_count)
            metadata = np.frombuffer(body, "<i8", key_count * word_count, keys.nbytes)
            values = np.frombuffer(body, "<f4", key_count * value_width, keys.nbytes + metadata.nbytes)
            yield Block(keys, metadata.reshape(key_count, word_count), values.reshape(key_count, value_width))
