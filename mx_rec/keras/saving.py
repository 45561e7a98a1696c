"""Saves and loads models with tables. All ranks take part, and rank 0 writes the file.

Among a layer's saved arrays, its table is the files of an ordinary checkpoint, split into chunks of bytes.
"""

import contextlib
import os
import re
import shutil
import tempfile
import threading
from typing import Any, Iterator, List, Match, Optional

import numpy as np

from mx_rec.checkpoint import files, staging
from mx_rec.checkpoint.errors import CheckpointError
from mx_rec.checkpoint.paths import CheckpointPath
from mx_rec.checkpoint.rank_group import RankGroup
from mx_rec.checkpoint.save import save_tables
from mx_rec.keras.internals import WeightStore, has_tables
from mx_rec.keras.serialization import SAVED_TABLE_NAME
from mx_rec.tf.initialize import get_or_start_runtime
from mx_rec.tf.saving.restore import restore_tables
from mx_rec.tf.table import Table

Destination = Any  # a path or a file object

_CHUNK_BYTES = 64 << 20
# The stored name of a chunk is its file's name and its index.
_CHUNK_NAME = "{file_name} {index:08}"
_CHUNK_NAME_PATTERN = re.compile(r"(?P<file_name>manifest\.json|[0-9a-f]{16}-0-\d+\.[a-z]+) \d{8}")


class _ThreadState(threading.local):
    output_directory: Optional[str] = None  # of the local file that is being saved; all ranks share it


_thread_state = _ThreadState()


@contextlib.contextmanager
def _create_temporary_path(path: str, parent_directory: Optional[str] = None) -> Iterator[str]:
    """Yields a path with the base name of `path`, in a temporary directory."""
    with staging.create_temporary_directory(parent_directory or tempfile.gettempdir()) as directory:
        yield os.path.join(directory, os.path.basename(os.path.normpath(path)))


@contextlib.contextmanager
def _replace_atomically(path: str) -> Iterator[str]:
    """Yields a temporary path, and renames the file that was written there to `path`.

    Keras writes in place, so a save that fails or is killed would leave a truncated file under the final name.
    """
    target_path = os.path.realpath(path)
    with _create_temporary_path(path, os.path.dirname(target_path)) as temporary_path:
        yield temporary_path
        if os.path.exists(temporary_path):
            if os.path.exists(target_path):
                shutil.copymode(target_path, temporary_path)
            os.replace(temporary_path, target_path)
        # The index of sharded weights is moved last, after the shards that it names.
        temporary_directory = os.path.dirname(temporary_path)
        for name in sorted(os.listdir(temporary_directory), key=lambda name: name.endswith(".json")):
            shutil.move(os.path.join(temporary_directory, name), os.path.join(os.path.dirname(path), name))


def _is_local_file(path: str) -> bool:
    """Returns whether Keras will write a file at `path`, as opposed to a directory or a remote object."""
    has_file_suffix = str(path).endswith((".keras", ".weights.h5", ".weights.json"))
    return os.path.isfile(path) or (has_file_suffix and "://" not in str(path) and not os.path.exists(path))


@contextlib.contextmanager
def coordinate_save(saveable: object, destination: Destination) -> Iterator[Destination]:
    """Yields the destination that this rank must write to. If `saveable` has tables, all ranks must call it.

    Args:
        saveable: A model, a layer or an export archive.
        destination: The requested one. Only rank 0's output gets there; that of the other ranks is discarded.
    """
    if not has_tables(getattr(saveable, "variables", ())):
        yield destination
        return
    communicator = get_or_start_runtime().communicator
    is_path = isinstance(destination, (str, os.PathLike))
    is_local_path = is_path and "://" not in str(destination)
    _thread_state.output_directory = os.path.dirname(os.path.abspath(destination)) if is_local_path else None
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, _thread_state, "output_directory", None)
        if is_path and communicator.rank:
            destination = stack.enter_context(_create_temporary_path(destination))
        elif is_path and _is_local_file(destination):
            destination = stack.enter_context(_replace_atomically(destination))
        yield destination
    RankGroup(communicator, "saving a model").wait_for_all_ranks()  # so that any rank may read the file next


def _store_files(directory: str, store: WeightStore) -> None:
    for file_name in files.list_directory(directory):
        with files.open_for_reading(os.path.join(directory, file_name)) as file:
            for index, chunk in enumerate(iter(lambda: file.read(_CHUNK_BYTES), b"")):
                store[_CHUNK_NAME.format(file_name=file_name, index=index)] = np.frombuffer(chunk, np.uint8)


def _extract_files(store: WeightStore, chunk_names: List[Match[str]], directory: str) -> None:
    os.mkdir(directory)
    for chunk_name in chunk_names:
        with open(os.path.join(directory, chunk_name["file_name"]), "ab") as file:
            file.write(np.asarray(store[chunk_name.string]).tobytes())


def save_table(table: Table, store: WeightStore) -> None:
    """Writes a temporary checkpoint of `table`, which rank 0 copies into `store`. All ranks must call it."""
    ranks = RankGroup(get_or_start_runtime().communicator, "saving a model")
    parent_directory = _thread_state.output_directory or tempfile.gettempdir()
    with staging.create_shared_temporary_directory(ranks, parent_directory) as directory:
        path = CheckpointPath(directory, SAVED_TABLE_NAME)
        save_tables(ranks, path, {SAVED_TABLE_NAME: table})
        if ranks.rank == 0:
            _store_files(path.get_table_directory(is_delta=False), store)


def load_table(table: Table, store: WeightStore, layer_name: str) -> None:
    """Restores `table` from the checkpoint in `store`. All ranks must call it, and each extracts a private copy.

    Raises:
        CheckpointError: If `store` has no table. The message names `layer_name`.
    """
    ranks = RankGroup(get_or_start_runtime().communicator, "loading a model")
    chunk_names = list(filter(None, map(_CHUNK_NAME_PATTERN.fullmatch, sorted(store.keys()))))
    if not chunk_names:
        raise CheckpointError(f"the saved weights have no table for the layer {layer_name!r}")
    with staging.create_temporary_directory(tempfile.gettempdir()) as directory:
        path = CheckpointPath(directory, SAVED_TABLE_NAME)
        ranks.run_on_all_ranks(lambda: _extract_files(store, chunk_names, path.get_table_directory(is_delta=False)))
        restore_tables(ranks, path, {table: SAVED_TABLE_NAME}, is_path_shared=False)
