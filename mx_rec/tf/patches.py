"""The table of all process-wide patches on TensorFlow, and the registration of the session interceptors.

Importing mx_rec patches nothing. `init` installs the patches, and they stay for the life of the process. Each attribute
has one row: where two features need the same method, its wrapper calls both.
"""

import functools
from importlib import import_module
from typing import Any, Callable, List, Optional

from mx_rec.common.patching import Patch, install_patches
from mx_rec.distributed.launcher import get_rank_id
from mx_rec.runtime.context import Runtime
from mx_rec.tf import run_checks, run_deadlines, run_dispatch, tapes
from mx_rec.tf.base_table import BaseTable
from mx_rec.tf.cond_patches import list_cond_patches
from mx_rec.tf.internals import estimators, gpus
from mx_rec.tf.internals.classes import DatasetV2
from mx_rec.tf.internals.control_dependencies import AutomaticControlDependencies
from mx_rec.tf.internals.eager import TrackableSaver, list_managed_checkpoints
from mx_rec.tf.internals.sessions import BaseSession
from mx_rec.tf.internals.version import IS_TF1, import_private_module
from mx_rec.tf.ops import collective_ops, conditionals, device_sessions, function_fusion, run_order
from mx_rec.tf.pipeline import dataset_patches, end_of_data, feature_spec, iterator_rewriter
from mx_rec.tf.replication import estimator_results, session_sync
from mx_rec.tf.run_dispatch import RunStage, add_callable_listener, add_close_listener, add_run_interceptor
from mx_rec.tf.saving import export, gfile, guards, management, saver, saver_hook, table_sharing, warm_start
from mx_rec.tf.saving.object_checkpoints import TableObjectCheckpointer
from mx_rec.tf.types import Structure, tensorflow, tf

_object_checkpointer = TableObjectCheckpointer()

_run_evaluation = functools.partial(
    estimators.run_evaluation, estimator_results.create_metric_reduction_hook, estimator_results.wait_for_summaries
)
_begin_early_stopping = functools.partial(
    estimators.begin_early_stopping, estimator_results.create_early_stopping_callback
)


def _save_objects(
    original: Callable[..., object], object_saver: TrackableSaver, file_prefix: object, *args: Any, **kwargs: Any
) -> object:
    return _object_checkpointer.save_objects(
        object_saver, file_prefix, lambda prefix: original(object_saver, prefix, *args, **kwargs)
    )


def _restore_objects(
    original: Callable[..., object], object_saver: TrackableSaver, save_path: Optional[str], *args: Any, **kwargs: Any
) -> object:
    return _object_checkpointer.restore_objects(
        object_saver, save_path, lambda: original(object_saver, save_path, *args, **kwargs)
    )


def _prune_checkpoints(original: Callable[..., None], manager: tf.train.CheckpointManager) -> None:
    previous_prefixes = list_managed_checkpoints(manager)
    original(manager)
    remaining_prefixes = set(list_managed_checkpoints(manager))
    _object_checkpointer.prune_checkpoints([prefix for prefix in previous_prefixes if prefix not in remaining_prefixes])


def _create_event_file_writer(
    original: Callable[..., None],
    writer: object,
    logdir: object,
    max_queue: int = 10,
    flush_secs: int = 120,
    filename_suffix: Optional[str] = None,
) -> None:
    original(writer, logdir, max_queue, flush_secs, f"{tf.compat.as_str(filename_suffix or '')}_rank{get_rank_id()}")


def _call_model_fn(
    original: Callable[..., object], estimator: estimators.Estimator, features: Structure, *args: Any, **kwargs: Any
) -> object:
    feature_spec.record_estimator_features(features)
    return original(estimator, features, *args, **kwargs)


def _train_estimator(
    original: Callable[..., object], estimator: estimators.Estimator, *args: Any, **kwargs: Any
) -> object:
    with estimators.skip_redundant_warm_start(estimator):
        return table_sharing.record_training_graph(original, estimator, *args, **kwargs)


# The layout of the table is one row per patch: owner, attribute, wrapper and purpose.
# fmt: off
_SESSION_PATCHES = [
    Patch(BaseSession, "_call_tf_sessionrun", run_dispatch.dispatch_run,
          "calls the run interceptors"),
    Patch(BaseSession, "_make_callable_from_options", run_dispatch.make_callable,
          "records a callable's ops, and calls the callable listeners"),
    Patch(BaseSession._Callable, "__call__", run_dispatch.dispatch_callable,
          "calls the run interceptors that apply to callables"),
    Patch(BaseSession, "close", run_dispatch.close_session,
          "calls the close listeners"),
]


def list_patches(is_distributed: bool, has_gpus: bool) -> List[Patch]:
    """Returns the patches that a process needs.

    Args:
        is_distributed: Whether the job has several ranks.
        has_gpus: Whether TensorFlow sees a GPU.
    """
    checkpoint_management = import_private_module("checkpoint.checkpoint_management")
    checkpoint_utils = import_private_module("training.checkpoint_utils")
    object_saver = import_private_module("checkpoint.checkpoint").TrackableSaver
    warm_starting_util = import_private_module("training.warm_starting_util")
    event_file_writer = import_private_module("summary.writer.event_file_writer").EventFileWriter
    train_modules = [tf.train, tensorflow.train]
    patches = [
        *_SESSION_PATCHES,
        *list_cond_patches(),
        Patch(DatasetV2, "eos_map", dataset_patches.eos_map,
              "adds Ascend mx_rec's method that limits the number of batches", is_new=True),
        Patch(tf.data.Iterator, "get_next", dataset_patches.record_batch_structure,
              "records the structure of each batch, for FeatureSpec and get_target_batch"),
        Patch(tf.train.Saver, "_build", saver.build_saver,
              "separates the tables from the dense variables"),
        Patch(tf.train.Saver, "save", saver.save_with_tables,
              "saves the tables"),
        Patch(tf.train.Saver, "restore", saver.restore_with_tables,
              "restores the tables"),
        Patch(tf.train.CheckpointSaverHook, "after_create_session", saver_hook.start_saver_hook,
              "makes all ranks save at the same steps, and on SIGTERM"),
        Patch(tf.train.CheckpointSaverHook, "_save", saver_hook.save_from_hook,
              "marks the hook's saves, which may be deltas"),
        Patch(tf.train.WorkerSessionCreator, "create_session", guards.check_worker_session,
              "rejects is_chief=False, which would wait for a chief session that does not exist"),
        Patch(checkpoint_utils, "_init_from_checkpoint", warm_start.init_from_checkpoint_with_tables,
              "initializes tables from a checkpoint"),
        Patch(warm_starting_util, "warm_start", warm_start.warm_start_with_tables,
              "warm-starts tables", aliases=[module for module in train_modules if hasattr(module, "warm_start")]),
        Patch(checkpoint_management, "get_checkpoint_state", management.read_relocated_state,
              "corrects the paths of a checkpoint directory that has been moved", aliases=train_modules),
        Patch(checkpoint_management, "_delete_file_if_exists", management.delete_checkpoint_files,
              "prunes without expanding wildcards in the directory's name"),
        Patch(object_saver, "save", _save_objects,
              "saves the tables of a tf.train.Checkpoint"),
        Patch(object_saver, "restore", _restore_objects,
              "restores the tables of a tf.train.Checkpoint"),
        Patch(tf.train.CheckpointManager, "save", management.save_with_manager,
              "restricts pruning to the manager's directory, and includes what killed jobs have left"),
        Patch(tf.train.CheckpointManager, "_sweep", _prune_checkpoints,
              "deletes the table files of pruned checkpoints"),
        Patch(tf.saved_model.Builder, "add_meta_graph_and_variables", export.add_meta_graph_with_tables,
              "exports the tables"),
        Patch(tf.saved_model.Builder, "add_meta_graph", guards.check_additional_meta_graph,
              "rejects an additional graph with tables"),
        Patch(event_file_writer, "__init__", _create_event_file_writer,
              "appends the rank to the names of event files"),
    ]
    if not IS_TF1:
        patches += [
            Patch(tf.GradientTape, "gradient", tapes.compute_gradient,
                  "sums a table's gradient by key, synchronizes dense variables, and calls Keras's listener"),
        ]
    if has_gpus:
        patches += [
            Patch(BaseSession, "__init__", gpus.create_session,
                  "restricts a session to the rank's GPU"),
            Patch(import_private_module("client.device_lib"), "list_local_devices", gpus.list_local_devices,
                  "avoids creating devices for the other ranks' GPUs"),
        ]
    if is_distributed:
        patches += [
            Patch(BaseSession, "run", run_deadlines.run_with_deadline,
                  "cancels the collectives of a run that has timed out"),
            Patch(tf.data.Iterator, "make_initializer", iterator_rewriter.rewrite_new_initializer,
                  "adds the end-of-data barrier to an initializer that is built after the iterator's lookups"),
        ]
    if not IS_TF1:
        patches += [
            Patch(AutomaticControlDependencies, "__enter__", function_fusion.start_trace,
                  "defers the exchange ops of a traced function"),
            Patch(AutomaticControlDependencies, "__exit__", function_fusion.finish_trace,
                  "fuses a traced function's exchanges, and orders its nested calls that use tables"),
        ]
    if estimators.HAS_ESTIMATORS:
        estimator = tf.estimator.Estimator
        patches += [
            Patch(estimator, "_call_model_fn", _call_model_fn,
                  "records the features, for FeatureSpec"),
            Patch(estimator, "_train_with_estimator_spec", _train_estimator,
                  "skips a warm start that a restore would overwrite, and records the training graph"),
            Patch(estimator, "_evaluate_build_graph", table_sharing.build_graph_for_checkpoint,
                  "shares the training tables with an evaluation"),
            Patch(estimator, "_add_meta_graph_for_mode", table_sharing.build_graph_for_checkpoint,
                  "shares the training tables with an export"),
            Patch(estimator, "_export_all_saved_models", export.export_estimator,
                  "makes all ranks return the export directory of rank 0"),
            Patch(tf.estimator.experimental.InMemoryEvaluatorHook, "begin", table_sharing.begin_in_memory_evaluation,
                  "shares the training tables with the hook's graph"),
        ]
    if estimators.HAS_ESTIMATORS and is_distributed:
        early_stopping = import_module("tensorflow_estimator.python.estimator.early_stopping")
        patches += [
            Patch(tf.estimator.Estimator, "_evaluate_run", _run_evaluation,
                  "reduces the metrics over the ranks"),
            Patch(import_private_module("training.evaluation"), "_evaluate_once", estimators.merge_evaluation_results,
                  "reports the reduced metrics"),
            Patch(tf.estimator.BestExporter, "_get_best_eval_result", estimator_results.read_best_result,
                  "gives all ranks the same best result"),
            Patch(tf.estimator.BestExporter, "_garbage_collect_exports", estimator_results.delete_old_exports,
                  "deletes old exports on one rank"),
            Patch(tf.estimator.LatestExporter, "_garbage_collect_exports", estimator_results.delete_old_exports,
                  "deletes old exports on one rank"),
            Patch(early_stopping._StopOnPredicateHook, "begin", _begin_early_stopping,
                  "stops all ranks at the same step"),
        ]
    return patches
# fmt: on


def install_session_patches() -> None:
    """Installs only the patches that call the interceptors and listeners of `run_dispatch`. It needs no runtime."""
    install_patches(_SESSION_PATCHES)


def _register_interceptors(runtime: Runtime) -> None:
    add_run_interceptor(RunStage.TABLE_CHECKS, run_checks.intercept_run)
    add_run_interceptor(RunStage.ORDERING, run_order.intercept_run)
    if runtime.device is not None:
        add_run_interceptor(RunStage.DEVICE_CACHE, device_sessions.intercept_run)
        add_close_listener(before=device_sessions.flush_device_caches)
    if runtime.communicator.size > 1:
        run_deadlines.set_communicator(runtime.communicator)
        add_run_interceptor(RunStage.DEADLINES, run_deadlines.intercept_run)
        add_close_listener(before=run_deadlines.schedule_cancellation)
        add_run_interceptor(RunStage.END_OF_DATA, end_of_data.intercept_run)
        add_run_interceptor(RunStage.DENSE_SYNC, session_sync.intercept_run)
        add_callable_listener(session_sync.synchronize_before_run)
    add_close_listener(after=management.release_closed_sessions)


def patch_tensorflow(runtime: Runtime) -> None:
    """Installs the patches, interceptors and callbacks that `runtime` needs and that are not installed yet."""
    BaseTable.object_checkpointer = _object_checkpointer
    collective_ops.set_iterator_tracker(iterator_rewriter.track_iterator)
    collective_ops.set_branch_listener(conditionals.compare_enclosing_predicate)
    gfile.register_gfile()
    _register_interceptors(runtime)
    install_patches(list_patches(runtime.communicator.size > 1, bool(gpus.get_visible_gpus())))
