"""The table of all patches on Keras. The first `Embedding` or `DistributedOptimizer` installs them permanently.

A model that has neither is unaffected, except that the average of a fully masked sequence is 0 and not NaN.
"""

import functools
from importlib import import_module
from typing import Any, Callable, Iterable, List, Optional, Sequence

from mx_rec.common.patching import Patch, install_patches
from mx_rec.keras import builtin_callbacks, loops, metrics, replication
from mx_rec.keras.export import coordinate_export
from mx_rec.keras.internals import get_optimizer_targets, has_tables, keras
from mx_rec.keras.saving import Destination, coordinate_save
from mx_rec.keras.table_trainer import record_initial_rate
from mx_rec.keras.table_weight import TableWeight
from mx_rec.tf.initialize import get_or_start_runtime
from mx_rec.tf.tapes import add_gradient_listener
from mx_rec.tf.types import Gradient, Tensor, TensorLike

Original = Callable[..., Any]  # the function that a wrapper replaces

_BaseOptimizer = import_module("keras.src.optimizers.base_optimizer").BaseOptimizer


def _save_model(original: Original, model: keras.Layer, filepath: Destination, *args: Any, **kwargs: Any) -> object:
    with coordinate_save(model, filepath) as destination:
        return original(model, destination, *args, **kwargs)


def _write_archive(
    original: Original, archive: keras.export.ExportArchive, filepath: Destination, *args: Any, **kwargs: Any
) -> object:
    with coordinate_export(archive, filepath) as destination:
        return original(archive, destination, *args, **kwargs)


def _save_legacy_format(original: Original, model: keras.Model, *args: Any, **kwargs: Any) -> object:
    if has_tables(model.weights):
        raise ValueError("the legacy .h5 format would leave out the model's tables; save to a .keras file")
    return original(model, *args, **kwargs)


def _create_optimizer(original: Original, optimizer: keras.Optimizer, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    record_initial_rate(optimizer)


def _compile_model(original: Original, model: keras.Model, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    model_optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    for optimizer in getattr(model_optimizer, "optimizers", [model_optimizer]):
        if isinstance(optimizer, _BaseOptimizer):
            record_initial_rate(optimizer)


def _build_optimizer(original: Original, optimizer: keras.Optimizer, variables: Sequence[keras.Variable]) -> None:
    """Rejects options under which Keras would pass a table a scaled gradient, or average or accumulate its weight."""
    is_scaling = optimizer.loss_scale_factor or isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    if (is_scaling or optimizer.use_ema or optimizer.gradient_accumulation_steps) and has_tables(variables):
        raise ValueError(
            "a model with a table cannot be trained with loss scaling, use_ema or gradient_accumulation_steps; "
            "in place of mixed_float16, use mixed_bfloat16"
        )
    original(optimizer, variables)


def _apply_with_learning_rate(
    original: Original,
    optimizer: keras.Optimizer,
    grads: Sequence[Gradient],
    trainable_variables: Optional[Iterable[keras.Variable]] = None,
) -> object:
    variables = None if trainable_variables is None else list(trainable_variables)
    targets = get_optimizer_targets(optimizer) if variables is None else variables
    for variable in targets:
        if isinstance(variable, TableWeight):
            variable.trainer.follow_optimizer(optimizer)
    return original(optimizer, grads, variables)


def _apply_averaged(
    original: Original,
    optimizer: keras.Optimizer,
    grads: Sequence[Gradient],
    trainable_variables: Optional[Iterable[keras.Variable]] = None,
) -> object:
    variables = None if trainable_variables is None else list(trainable_variables)
    targets = get_optimizer_targets(optimizer) if variables is None else variables
    with replication.average_gradients(optimizer, grads, targets) as means:
        return original(optimizer, means, variables)


def _apply_averaged_with_learning_rate(original: Original, *args: Any, **kwargs: Any) -> object:
    return _apply_averaged(functools.partial(_apply_with_learning_rate, original), *args, **kwargs)


def _assign_variable(original: Original, variable: keras.Variable, value: TensorLike) -> object:
    replication.record_assignment(variable)
    metrics.infer_reduction(variable, value)
    return original(variable, value)


def _end_layer_call(original: Original, layer: keras.Layer) -> None:
    try:
        replication.finish_layer_call(layer)
    finally:
        original(layer)


def _average_sequence(original: Original, layer: keras.Layer, inputs: Tensor, mask: TensorLike = None) -> Tensor:
    """Returns zeros for a sequence that has only padding, as for an empty bag. Keras would divide 0 by 0."""
    mask = mask[0] if isinstance(mask, list) else mask
    if mask is None:
        return original(layer, inputs)
    mask = keras.ops.cast(mask, "bool")
    is_empty = keras.ops.logical_not(keras.ops.any(mask, axis=1, keepdims=True))
    inputs = keras.ops.where(keras.ops.expand_dims(is_empty, -1), keras.ops.zeros_like(inputs), inputs)
    return original(layer, inputs, mask=keras.ops.logical_or(mask, is_empty))


def _find_defining_class(subclass: type, method_name: str) -> type:
    return next(base for base in subclass.__mro__ if method_name in vars(base))


def _list_patches(is_multi_rank: bool) -> List[Patch]:
    saving_lib = import_module("keras.src.saving.saving_lib")
    legacy_format = import_module("keras.src.legacy.saving.legacy_h5_format")
    archive_class = type(keras.export.ExportArchive())
    # Keras tests whether `compile` is overridden by comparing it with this class's, so the patch must replace that one.
    trainer_class = _find_defining_class(keras.Model, "compile")
    pooling_class = keras.layers.GlobalAveragePooling1D
    apply_wrapper = _apply_averaged_with_learning_rate if is_multi_rank else _apply_with_learning_rate
    patches = [
        Patch(saving_lib, "save_model", _save_model, "saves atomically, on rank 0"),
        Patch(saving_lib, "save_weights_only", _save_model, "saves atomically, on rank 0"),
        Patch(archive_class, "write_out", _write_archive, "exports tables with built-in ops"),
        Patch(legacy_format, "save_model_to_hdf5", _save_legacy_format, "rejects a format that would omit tables"),
        Patch(_BaseOptimizer, "__init__", _create_optimizer, "records the initial learning rate"),
        Patch(_BaseOptimizer, "build", _build_optimizer, "rejects options that would train a table incorrectly"),
        Patch(_BaseOptimizer, "apply", apply_wrapper, "averages gradients, and scales the tables' learning rates"),
        Patch(trainer_class, "compile", _compile_model, "records the initial learning rate"),
        Patch(pooling_class, "call", _average_sequence, "returns zeros for a fully masked sequence"),
        Patch(keras.callbacks.TensorBoard, "_log_weights", builtin_callbacks.log_dense_weights, "omits tables"),
    ]
    if not is_multi_rank:
        return patches
    epoch_iterator_class = import_module("keras.src.backend.tensorflow.trainer").TFEpochIterator
    metrics_class = import_module("keras.src.trainers.compile_utils").CompileMetrics
    file_utils = import_module("keras.src.utils.file_utils")
    callback_list_class = keras.callbacks.CallbackList
    backup_class = keras.callbacks.BackupAndRestore
    return [
        *patches,
        Patch(keras.optimizers.LossScaleOptimizer, "apply", _apply_averaged, "averages before the overflow check"),
        Patch(keras.Variable, "assign", _assign_variable, "finds forward state and the reductions of metrics"),
        Patch(keras.Layer, "_maybe_reset_call_context", _end_layer_call, "replicates weights that a call has built"),
        Patch(epoch_iterator_class, "__next__", loops.get_next_step, "agrees on the batch count of each step"),
        Patch(metrics_class, "update_state", metrics.observe_first_update, "finds the reductions of eager metrics"),
        Patch(keras.Model, "_get_metrics_result_or_logs", loops.compute_epoch_logs, "reduces an epoch's metrics"),
        Patch(keras.Model, "train_on_batch", loops.run_on_batch, "reduces a batch's metrics"),
        Patch(keras.Model, "test_on_batch", loops.run_on_batch, "reduces a batch's metrics"),
        Patch(callback_list_class, "on_train_batch_end", loops.end_train_batch, "reduces logs and stop requests"),
        Patch(callback_list_class, "on_epoch_end", loops.end_train_epoch, "reduces stop requests"),
        Patch(callback_list_class, "on_predict_end", loops.end_prediction, "serves the ranks that have more batches"),
        Patch(backup_class, "_save_model", builtin_callbacks.save_backup, "writes one backup for all ranks"),
        Patch(backup_class, "on_train_end", builtin_callbacks.delete_backup, "deletes the backup once"),
        Patch(file_utils, "makedirs", builtin_callbacks.create_directories, "tolerates a race between ranks"),
    ]


@functools.lru_cache(maxsize=None)
def _install_once(is_multi_rank: bool) -> None:
    install_patches(_list_patches(is_multi_rank))
    if is_multi_rank:
        add_gradient_listener(replication.replicate_watched_variables)


def install_keras_patches() -> None:
    """Installs the patches, after starting mx_rec with its defaults unless it is running."""
    _install_once(get_or_start_runtime().communicator.size > 1)
