"""`mxrec inspect`: shows the contents of a checkpoint.

It needs neither MPI nor the model's code, and it imports TensorFlow only to read a URL.
"""

import argparse
import datetime
import os
import sys
from typing import List, Optional, Sequence

import numpy as np

from mx_rec.checkpoint.discovery import find_checkpoint, open_checkpoint, verify_dense_files
from mx_rec.checkpoint.errors import CheckpointError
from mx_rec.checkpoint.file_system import get_local_path
from mx_rec.checkpoint.manifest import Manifest
from mx_rec.checkpoint.reader import Checkpoint, SavedTable, verify_blocks
from mx_rec.cli import row_writers
from mx_rec.common.log import format_table
from mx_rec.storage.blocks import SAVED_METADATA_DTYPES, BlockKind

_SIZE_UNITS = ("B", "kB", "MB", "GB", "TB")


def _parse_key(text: str) -> int:
    """Returns the int64 that has the bits of a signed or unsigned 64-bit integer."""
    key = int(text)
    if not -(2**63) <= key < 2**64:
        raise argparse.ArgumentTypeError(f"{text} does not fit in 64 bits")
    return key - 2**64 if key >= 2**63 else key


def _parse_export_path(text: str) -> str:
    if row_writers.get_suffix(text) not in row_writers.WRITERS_BY_SUFFIX:
        raise argparse.ArgumentTypeError(f"{text!r} must end in {' or '.join(row_writers.WRITERS_BY_SUFFIX)}")
    return text


def add_command(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    """Adds the `inspect` command to `subparsers`."""
    description = "Shows the contents of a checkpoint."
    parser = subparsers.add_parser("inspect", help="show the contents of a checkpoint", description=description)
    parser.add_argument("checkpoint", help="such as run/model.ckpt-100, its table directory, or run/ for the latest")
    parser.add_argument("--verify", action="store_true", help="read every file and check its checksums")
    parser.add_argument("--table", help="the table for --key and --export, if there are several")
    parser.add_argument(
        "--key", type=_parse_key, nargs="+", default=[], help="print these keys' rows, state and counts"
    )
    parser.add_argument(
        "--export", type=_parse_export_path, metavar="FILE", help="write keys and rows to .parquet or .npz"
    )
    parser.set_defaults(execute=_execute_command)


def _register_file_system(path: str) -> None:
    """Makes TensorFlow's file system available if `path` is a remote URL."""
    if get_local_path(path) is not None:
        return
    try:
        from mx_rec.tf.saving.gfile import register_gfile
    except ImportError as error:
        raise CheckpointError(f"could not read the URL {path}: {error}") from error
    register_gfile()


def _open_checkpoint(path_text: str) -> Checkpoint:
    _register_file_system(path_text)
    path = find_checkpoint(path_text)
    _register_file_system(path.prefix)  # a local state file may name a remote checkpoint
    return open_checkpoint(path)


def _has_ascend_format(checkpoint: Checkpoint) -> bool:
    return checkpoint.chain[0].manifest is None


def _format_size(byte_count: int) -> str:
    exponent = min((len(str(byte_count)) - 1) // 3, len(_SIZE_UNITS) - 1)
    decimal_count = 1 if exponent else 0
    return f"{byte_count / 1000**exponent:.{decimal_count}f} {_SIZE_UNITS[exponent]}"


def _print_tables(checkpoint: Checkpoint) -> None:
    lines: List[Sequence[str]] = [("table", "dim", "rows", "waiting keys", "optimizer state", "size")]
    for name, table in checkpoint.tables.items():
        entry = table.entry
        row_count = f"{entry.row_count:,}"
        if _has_ascend_format(checkpoint) and len(table.increments) > 1:
            row_count += "+"  # the count includes only the full save, and not the deltas
        state_names = ", ".join(state_name for state_name, _ in entry.optimizer_state) or "none"
        size = _format_size(sum(reader.byte_count for reader in table.readers))
        lines.append((name, str(entry.dim), row_count, f"{entry.pending_key_count:,}", state_names, size))
    print(f"\n{format_table(lines)}")


def _count_keys(manifest: Manifest, *kinds: BlockKind) -> int:
    return sum(file.key_count for table in manifest.tables for file in table.shard_files if file.kind in kinds)


def _describe_save(manifest: Optional[Manifest]) -> List[str]:
    """Returns the columns "ranks", "keys", "removed", "size" and "time (UTC)"."""
    if manifest is None:
        return [""] * 5
    save_time = datetime.datetime.fromtimestamp(manifest.save_time, datetime.timezone.utc)
    return [
        str(manifest.rank_count),
        f"{_count_keys(manifest, BlockKind.ROWS, BlockKind.PENDING):,}",
        f"{_count_keys(manifest, BlockKind.REMOVED):,}",
        _format_size(manifest.table_byte_count),
        f"{save_time:%Y-%m-%d %H:%M:%S}",
    ]


def _print_chain(checkpoint: Checkpoint) -> None:
    lines: List[Sequence[str]] = [("save", "kind", "ranks", "keys", "removed", "size", "time (UTC)")]
    for index, (directory, manifest) in enumerate(reversed(checkpoint.chain)):
        lines.append((os.path.basename(directory), "delta" if index else "full", *_describe_save(manifest)))
    print(f"\n{format_table(lines)}")


def _print_summary(checkpoint: Checkpoint) -> None:
    print(checkpoint.prefix + (", in the layout of Huawei's mx_rec" if _has_ascend_format(checkpoint) else ""))
    _print_tables(checkpoint)
    _print_chain(checkpoint)


def _print_keys(table: SavedTable, keys: List[int]) -> None:
    missing_keys = set(keys)
    vector_names = ["row", *(name for name, _ in table.entry.optimizer_state)]
    for kind, block in table.iterate_blocks():
        for key, metadata, values in zip(*block.select(np.isin(block.keys, keys))):
            missing_keys.discard(key)
            print(f"key {key} is waiting for admission" if kind is BlockKind.PENDING else f"key {key}")
            for name, vector in zip(vector_names, values.reshape(-1, table.entry.dim)):
                print(f"  {name}:", *vector)
            for (name, dtype), word in zip(SAVED_METADATA_DTYPES.items(), metadata):
                print(f"  {name}:", word.view(dtype))
        if not missing_keys:
            return
    raise CheckpointError(f"table {table.entry.name!r} has no key {' or '.join(map(str, sorted(missing_keys)))}")


def _select_table(checkpoint: Checkpoint, name: Optional[str]) -> SavedTable:
    if name is None and len(checkpoint.tables) != 1:
        raise CheckpointError(f"choose one of {sorted(checkpoint.tables)} with --table")
    return checkpoint.get_table(name or next(iter(checkpoint.tables)))


def _inspect_checkpoint(arguments: argparse.Namespace) -> None:
    checkpoint = _open_checkpoint(arguments.checkpoint)
    readers = [reader for table in checkpoint.tables.values() for reader in table.readers]
    if arguments.table is not None:
        readers = checkpoint.get_table(arguments.table).readers
    reads_rows = arguments.key or arguments.export
    if not reads_rows:
        _print_summary(checkpoint)
    for reader in readers:
        reader.check_size()
    if arguments.verify:
        verify_dense_files(checkpoint)
        verify_blocks(readers)
        if _has_ascend_format(checkpoint):
            print("\nAll sizes match. This layout has no checksums.")
        else:
            print("\nAll checksums match.")
    if reads_rows:
        table = _select_table(checkpoint, arguments.table)
        if arguments.export:
            print(f"Wrote {row_writers.write_rows(table, arguments.export):,} rows to {arguments.export}.")
        if arguments.key:
            _print_keys(table, arguments.key)


def _execute_command(arguments: argparse.Namespace) -> int:
    try:
        _inspect_checkpoint(arguments)
    except CheckpointError as error:
        print(f"mxrec inspect: {error}", file=sys.stderr)
        return 1
    return 0
