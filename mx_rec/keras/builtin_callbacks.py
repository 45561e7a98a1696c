"""Makes Keras's built-in callbacks work with tables, and on several ranks that share a file system."""

import contextlib
import copy
import os
import types
from typing import Callable, Optional

from mx_rec.checkpoint.rank_group import RankGroup
from mx_rec.distributed.communicator import Communicator
from mx_rec.keras.internals import Logs, has_tables, is_table, keras, save_backup_weights
from mx_rec.tf.initialize import get_or_start_runtime

_SAVING_CALLBACK_CLASSES = (keras.callbacks.ModelCheckpoint, keras.callbacks.BackupAndRestore)


def _get_log_path(callback: keras.callbacks.Callback) -> Optional[str]:
    if isinstance(callback, keras.callbacks.CSVLogger):
        return os.path.abspath(callback.filename)
    if isinstance(callback, keras.callbacks.TensorBoard):
        return os.path.abspath(callback.log_dir)
    return None


def prepare_callbacks(
    communicator: Communicator, model: keras.Model, callback_list: keras.callbacks.CallbackList
) -> None:
    """Removes the callbacks whose log path a lower rank also uses. All ranks must call it.

    Raises:
        ValueError: If `model` has tables, and the ranks differ in their callbacks that save it.
    """
    callbacks = callback_list.callbacks
    paths = [_get_log_path(callback) for callback in callbacks]
    saver_names = [
        cls.__name__ for cls in _SAVING_CALLBACK_CLASSES for callback in callbacks if isinstance(callback, cls)
    ]
    paths_by_rank, saver_names_by_rank = zip(
        *communicator.all_gather_object("the callbacks of fit()", (paths, saver_names))
    )
    if has_tables(model.weights) and any(names != saver_names for names in saver_names_by_rank):
        raise ValueError(
            "saving a model with tables needs all ranks, so give ModelCheckpoint and BackupAndRestore to every rank; "
            f"the ranks have {list(saver_names_by_rank)}"
        )
    used_paths = {path for rank_paths in paths_by_rank[: communicator.rank] for path in rank_paths if path is not None}
    callback_list.callbacks = [callback for callback, path in zip(callbacks, paths) if path not in used_paths]
    for callback, path in zip(callbacks, paths):
        if path in used_paths:
            callback.on_train_end()  # closes its file


def reads_batch_logs(callback: keras.callbacks.Callback) -> bool:
    """Returns whether the behavior of `callback` may depend on the logs of a training batch."""
    cls = type(callback)
    if cls in _SAVING_CALLBACK_CLASSES:
        return bool(callback.save_freq != "epoch")
    if cls is keras.callbacks.TensorBoard:
        return bool(callback.update_freq != "epoch")
    if cls is keras.callbacks.ProgbarLogger or cls.__module__.startswith("mx_rec."):
        return False
    return any(
        getattr(getattr(callback, name), "__func__", None) is not getattr(keras.callbacks.Callback, name)
        for name in ("on_batch_end", "on_train_batch_end")
    )


def save_backup(original: Callable[..., None], callback: keras.callbacks.BackupAndRestore) -> None:
    """Wraps the save of `BackupAndRestore`: all ranks save the weights, and rank 0 writes everything else."""
    if not has_tables(callback.model.weights):
        original(callback)
        return
    ranks = RankGroup(get_or_start_runtime().communicator, "BackupAndRestore")
    ranks.run_on_all_ranks(lambda: save_backup_weights(callback) if ranks.rank else original(callback))


def delete_backup(
    original: Callable[..., None], callback: keras.callbacks.BackupAndRestore, logs: Optional[Logs] = None
) -> None:
    """Wraps `BackupAndRestore.on_train_end`: rank 0 deletes the directory once no rank reads it."""
    if not has_tables(callback.model.weights):
        original(callback, logs)
        return
    ranks = RankGroup(get_or_start_runtime().communicator, "BackupAndRestore")
    ranks.wait_for_all_ranks()
    ranks.run_on_root(lambda: original(callback, logs))


def create_directories(original: Callable[[str], None], path: str) -> None:
    """Wraps `makedirs`. `ModelCheckpoint` checks for its directory and then creates it, on all ranks at once."""
    with contextlib.suppress(FileExistsError):
        original(path)


def log_dense_weights(original: Callable[..., None], callback: keras.callbacks.TensorBoard, epoch: int) -> None:
    """Wraps the weight histograms of `TensorBoard`, and omits the tables, whose weights are not arrays."""
    weights = [weight for layer in callback.model.layers for weight in layer.weights if not is_table(weight)]
    callback_copy = copy.copy(callback)
    callback_copy._model = types.SimpleNamespace(layers=[types.SimpleNamespace(weights=weights)])
    original(callback_copy, epoch)
