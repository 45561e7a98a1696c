"""The private parts of `tf.train.Saver`, its hook, `CheckpointManager` and the SavedModel builder."""

import inspect
import os
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

from mx_rec.common.patching import wrap_method
from mx_rec.tf.internals.classes import SaveableObject, SaveSpec
from mx_rec.tf.internals.graphs import unfinalize_graph
from mx_rec.tf.internals.version import import_private_module
from mx_rec.tf.types import Graph, Operation, Session, Tensor, TensorShape, tf

Saveable = Any  # a variable, a list of its partitions, or a SaveableObject
VarList = Any  # a Saver's `var_list`: None, a collection of Saveables, or a dict from checkpoint names to them

checkpoint_management = import_private_module("checkpoint.checkpoint_management")

_SAVE_SIGNATURE = inspect.signature(tf.train.Saver.save)
_PLACEHOLDER_NAME = "mx_rec_tables"


class PlaceholderSaveable(SaveableObject):
    """The dense part of a Saver that covers only tables. TensorFlow recognizes a checkpoint by its dense files."""

    def __init__(self) -> None:
        value = tf.constant(0, name=_PLACEHOLDER_NAME)
        super().__init__(value.op, [SaveSpec(value, "", _PLACEHOLDER_NAME)], _PLACEHOLDER_NAME)

    def restore(self, restored_tensors: Sequence[Tensor], restored_shapes: Sequence[TensorShape]) -> Operation:
        return tf.no_op()


def needs_graph_ops(saver: tf.train.Saver) -> bool:
    """Returns whether `Saver._build` is about to create ops from the Saver's `var_list`."""
    return not tf.executing_eagerly() and not saver._is_built and not saver.saver_def


def get_var_list(saver: tf.train.Saver) -> VarList:
    return saver._var_list


def set_var_list(saver: tf.train.Saver, var_list: VarList) -> None:
    saver._var_list = var_list


def list_default_saveables() -> List[Saveable]:
    """Returns what a Saver without a `var_list` saves."""
    return [*tf.global_variables(), *tf.get_collection(tf.GraphKeys.SAVEABLE_OBJECTS)]


def is_iterator_state(saveable: Saveable) -> bool:
    return isinstance(saveable, SaveableObject) and any(spec.dtype == tf.variant for spec in saveable.specs)


def clone_saver(saver: tf.train.Saver, var_list: VarList, graph: Graph) -> tf.train.Saver:
    """Returns a Saver that restores `var_list` with the options of `saver`. `graph` may be finalized."""
    with unfinalize_graph(graph):
        return tf.train.Saver(var_list, saver._reshape, restore_sequentially=saver._restore_sequentially)


def bind_save_arguments(saver: tf.train.Saver, *args: Any, **kwargs: Any) -> Dict[str, Any]:
    """Returns the arguments of the built-in `Saver.save` by name, including the defaults."""
    bound_arguments = _SAVE_SIGNATURE.bind(saver, *args, **kwargs)
    bound_arguments.apply_defaults()
    return {name: value for name, value in bound_arguments.arguments.items() if name != "self"}


def format_prefix(saver: tf.train.Saver, save_path: str, step: Optional[int]) -> str:
    digit_count = 8 if saver._pad_step_number else 1
    return save_path if step is None else f"{save_path}-{step:0{digit_count}d}"


def record_checkpoint(
    saver: tf.train.Saver, prefix: str, is_in_directory: Callable[[str], bool]
) -> Tuple[List[str], List[str]]:
    """Adds `prefix` to the Saver's checkpoints, and applies `max_to_keep` among those in the same directory.

    Returns the prefixes in that directory that the state file is to list, and those that are to be deleted.
    """
    other_checkpoints = [entry for entry in saver._last_checkpoints if not is_in_directory(entry[0])]
    saver._last_checkpoints = [
        (os.path.join(os.path.dirname(prefix), os.path.basename(path)), save_time)
        for path, save_time in saver._last_checkpoints
        if is_in_directory(path)
    ]
    saver._RecordLastCheckpoint(prefix)
    kept_prefixes = saver.last_checkpoints
    saver._last_checkpoints[:0] = other_checkpoints
    expired_prefixes = []
    while saver._checkpoints_to_be_deleted:
        path, save_time = saver._checkpoints_to_be_deleted.pop(0)
        if save_time > saver._next_checkpoint_time:
            saver._next_checkpoint_time += 3600 * saver.saver_def.keep_checkpoint_every_n_hours
        else:
            expired_prefixes.append(path)
    return kept_prefixes, expired_prefixes


def write_state_file(prefix: str, all_prefixes: List[str], state_file: str) -> None:
    """Writes the state file with relative paths, so that the directory can be copied or moved."""
    checkpoint_management.update_checkpoint_state_internal(
        save_dir=os.path.dirname(prefix),
        model_checkpoint_path=prefix,
        all_model_checkpoint_paths=list(all_prefixes),
        latest_filename=state_file,
        save_relative_paths=True,
    )


def unwrap_session(session: Session) -> Session:
    """Returns the session inside a monitored session, whose runs no hook sees, or any other session unchanged."""
    return session._tf_sess() if hasattr(session, "_tf_sess") else session


def has_master(session_creator: tf.train.WorkerSessionCreator) -> bool:
    return bool(session_creator._master)


def get_export_directory(builder: tf.saved_model.Builder) -> str:
    return str(tf.compat.as_str_any(builder._export_dir))


class SaverHookView:
    """The private state of a `tf.train.CheckpointSaverHook`."""

    def __init__(self, hook: tf.train.CheckpointSaverHook) -> None:
        self._hook = hook
        self.saver: tf.train.Saver = hook._get_saver()
        self.global_step: Tensor = hook._global_step_tensor
        self.interval_seconds: Optional[float] = hook._timer._every_secs
        self.interval_steps: Optional[int] = hook._timer._every_steps
        timers = [getattr(listener, "_timer", None) for listener in hook._listeners]
        self.listener_timers = [timer for timer in timers if isinstance(timer, tf.train.SecondOrStepTimer)]

    def set_timer(self, timer: tf.train.SecondOrStepTimer) -> None:
        self._hook._timer = timer

    def wrap_hook_method(self, name: str, wrapper: Callable[..., None]) -> None:
        """Routes a method of this hook through `wrapper(original, *args)`, which replaces any earlier wrapper."""
        vars(self._hook).pop(name, None)
        wrap_method(self._hook, name, wrapper)

    def save_unless_saved(self, session: Session, step: int) -> None:
        """Saves without the listeners, whose evaluation may take longer than a terminated job is allowed to run."""
        if step != self._hook._timer.last_triggered_step():
            self._hook._timer.update_last_triggered_step(step)
            self._hook._listeners = []
            self._hook._save(session, step)


class ManagerView:
    """The private state of a `tf.train.CheckpointManager`."""

    def __init__(self, manager: tf.train.CheckpointManager) -> None:
        self._manager = manager
        self.directory = os.path.dirname(manager._checkpoint_prefix)

    def untrack_checkpoints(self, predicate: Callable[[str], bool]) -> None:
        """Makes the manager neither list nor delete the prefixes for which `predicate` is true."""
        for prefix in filter(predicate, list(self._manager._maybe_delete)):
            del self._manager._maybe_delete[prefix]

    def get_kept_prefixes(self) -> Optional[List[str]]:
        """Returns None if the manager keeps all checkpoints."""
        return self._manager.checkpoints if self._manager._max_to_keep else None
