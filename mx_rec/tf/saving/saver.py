"""The wrappers that make `tf.train.Saver` save and restore tables."""

import functools
import numbers
import os
from typing import Any, Callable, List, Optional

from mx_rec.checkpoint import deltas, files, retention
from mx_rec.checkpoint.discovery import open_checkpoint
from mx_rec.checkpoint.paths import CheckpointPath, create_alias_directories, differ_only_by_rank
from mx_rec.checkpoint.rank_group import RankGroup
from mx_rec.checkpoint.reservations import reserve_directory
from mx_rec.checkpoint.save import save_tables
from mx_rec.checkpoint.state_file import DEFAULT_STATE_FILE
from mx_rec.common.validation import check_path, make_argument_error
from mx_rec.tf.context import ConfigInitializer
from mx_rec.tf.hooks import run_due_evictions
from mx_rec.tf.internals import saver as saver_internals
from mx_rec.tf.saving import coverage, guards, management, schedule
from mx_rec.tf.saving.dense_restore import restore_dense_variables
from mx_rec.tf.saving.gfile import convert_to_os_errors
from mx_rec.tf.saving.restore import restore_tables
from mx_rec.tf.types import Graph, Session, TensorLike, tf


def build_saver(original: Callable[..., None], saver: tf.train.Saver, *args: Any, **kwargs: Any) -> None:
    """Wraps `Saver._build`, and takes the table variables out of the Saver's `var_list`."""
    if saver_internals.needs_graph_ops(saver):
        saver_internals.set_var_list(saver, coverage.register_saver(saver, saver_internals.get_var_list(saver)))
    original(saver, *args, **kwargs)


def _resolve_save_path(
    saver: tf.train.Saver, session: Session, save_path: object, global_step: Optional[TensorLike], state_file: str
) -> CheckpointPath:
    step = None
    if global_step is not None:
        is_number = isinstance(global_step, numbers.Integral)
        step = int(global_step) if is_number else tf.train.global_step(session, global_step)
    path = CheckpointPath.from_prefix(saver_internals.format_prefix(saver, check_path("save_path", save_path), step))
    if os.path.dirname(state_file):
        raise make_argument_error("latest_filename", state_file, "a name without a directory")
    if path.name in (state_file, ""):
        allowed = f"a directory and a name other than {state_file!r}, like 'run/model'"
        raise make_argument_error("save_path", path.prefix, allowed)
    management.check_save_path("save_path", path)
    return path


def save_with_tables(
    original: Callable[..., Optional[str]],
    saver: tf.train.Saver,
    *args: Any,
    is_incremental_checkpoint: bool = False,
    save_delta: bool = False,
    **kwargs: Any,
) -> Optional[str]:
    """Wraps `Saver.save`. If the Saver covers tables, all ranks must call it.

    Args:
        original: the built-in method.
        saver: the Saver.
        *args: the arguments of the built-in method.
        is_incremental_checkpoint: whether later deltas are to be based on this save.
        save_delta: whether to write only the changes since the previous save, if that is possible.
        **kwargs: the keyword arguments of the built-in method.
    """
    arguments = saver_internals.bind_save_arguments(saver, *args, **kwargs)
    tables = coverage.get_covered_tables(saver, arguments["sess"])
    guards.check_before_save(arguments["sess"], tables)
    if not tables:
        return original(saver, *args, **kwargs)
    session = saver_internals.unwrap_session(arguments["sess"])
    state_file_name = arguments["latest_filename"] or DEFAULT_STATE_FILE
    path = _resolve_save_path(saver, session, arguments["save_path"], arguments["global_step"], state_file_name)
    ranks = RankGroup(ConfigInitializer.get_instance().runtime.communicator, "Saver.save()")
    alias_prefixes: List[str] = []
    if differ_only_by_rank(ranks.run_on_all_ranks(lambda: os.fsdecode(arguments["save_path"]))):
        root_prefix, *alias_prefixes = ranks.run_on_all_ranks(lambda: path.prefix)
        path = CheckpointPath.from_prefix(root_prefix)
    guards.check_iterator_state(saver, session.graph, ranks.size)
    state_file = state_file_name if arguments["write_state"] else None
    reserve_directory(ranks, session, path, state_file)
    if schedule.is_redundant_save(session, path):
        return path.prefix
    run_due_evictions(session)

    def save_dense(prefix: str) -> None:
        overrides = {"sess": session, "save_path": prefix, "global_step": None, "write_state": False}
        with session.graph.as_default(), convert_to_os_errors():
            original(saver, **{**arguments, **overrides})

    with retention.track_until_listed(ranks, path, state_file):
        save_tables(ranks, path, tables, save_dense, schedule.build_save_options(is_incremental_checkpoint, save_delta))
    schedule.record_save(path)
    for table in tables.values():
        table.history.checkpoint_prefix = path.absolute.prefix
    if state_file is None:
        ranks.run_on_root(lambda: retention.delete_pruned_tables(path, []))
    else:
        ranks.run_on_root(lambda: management.list_as_latest(saver, path, state_file, arguments["meta_graph_suffix"]))
    if alias_prefixes:
        ranks.run_on_root(lambda: create_alias_directories(alias_prefixes))
    return path.prefix


def _resolve_restore_path(ranks: RankGroup, saver: tf.train.Saver, save_path: object) -> CheckpointPath:
    path = CheckpointPath.from_prefix(check_path("save_path", save_path))
    prefixes = ranks.run_on_all_ranks(lambda: path.prefix)
    # A dense part under another rank's prefix means that the ranks name different checkpoints, such as steps 0 and 1.
    if differ_only_by_rank(prefixes) and not ranks.run_on_root(lambda: files.exists(prefixes[1] + ".index")):
        path = CheckpointPath.from_prefix(prefixes[0])
    version = ConfigInitializer.get_instance().restore_model_version
    if version is None:
        return path
    return CheckpointPath.from_prefix(saver_internals.format_prefix(saver, path.series.prefix, version))


def _exclude_borrowed_tables(
    tables: coverage.TablesBySavedName, graph: Graph, path: CheckpointPath
) -> coverage.TablesBySavedName:
    """Returns the tables that `graph` owns. A borrowed table must already have the contents of the checkpoint."""
    for table in tables.values():
        if table.graph is not graph and table.history.checkpoint_prefix != path.absolute.prefix:
            raise RuntimeError(
                f"cannot restore {path.prefix}: this graph borrows table {table.table_name!r} from the training graph"
            )
    return {name: table for name, table in tables.items() if table.graph is graph}


def restore_with_tables(
    original: Callable[[tf.train.Saver, Session, str], None], saver: tf.train.Saver, sess: Session, save_path: str
) -> None:
    """Wraps `Saver.restore`. If the Saver covers tables, all ranks must call it."""
    tables = coverage.get_covered_tables(saver, sess)
    if not tables or save_path is None:
        guards.check_restore_without_tables(saver, sess)
        original(saver, sess, save_path)
        guards.mark_skipped_tables(sess, save_path)
        return
    config = ConfigInitializer.get_instance()
    session = saver_internals.unwrap_session(sess)
    ranks = RankGroup(config.runtime.communicator, "Saver.restore()")
    path = _resolve_restore_path(ranks, saver, save_path)
    restore_dense = functools.partial(restore_dense_variables, original, saver, session, list(tables))
    tables = _exclude_borrowed_tables(tables, session.graph, path)
    if not tables:
        restore_dense(open_checkpoint(path))
        return
    checkpoint = restore_tables(ranks, path, {table: name for name, table in tables.items()}, restore_dense)
    for name, table in tables.items():
        table.history.record_replacement(session, path.absolute.prefix)
        tracks_dirty_keys = config.is_incremental_checkpoint or table.storage.get_dirty_key_status() is not None
        if checkpoint.id is not None and tracks_dirty_keys:
            deltas.set_delta_base(table.storage, path, checkpoint.id, name, table.storage.write_count)
    schedule.record_restore(session, path)
    guards.mark_skipped_tables(session, path.prefix)
