"""The Keras layer."""

import hashlib
import json
import re
from typing import Any, Dict, Optional

import numpy as np

from mx_rec.common.validation import check_choice, check_flag, check_number, make_argument_error
from mx_rec.config import parse_thresholds
from mx_rec.keras import export, internals, replication, saving
from mx_rec.keras.internals import WeightStore, keras
from mx_rec.keras.masking import compute_padding_mask
from mx_rec.keras.patches import install_keras_patches
from mx_rec.keras.serialization import (
    TABLE_OPTIONS,
    Config,
    deserialize_table_options,
    register_class,
    serialize_table_option,
)
from mx_rec.keras.table_trainer import OPTIMIZERS, LearningRate, TableTrainer
from mx_rec.keras.table_weight import TableWeight
from mx_rec.tf.features import check_combiner, parse_feature
from mx_rec.tf.initialize import get_or_start_runtime
from mx_rec.tf.internals.eager import is_recording
from mx_rec.tf.lookup import sparse_lookup
from mx_rec.tf.lookup_inputs import convert_default_row
from mx_rec.tf.table_factory import create_table
from mx_rec.tf.types import TensorLike, Variable, tf

_DEFAULT_TABLE_OPTIONS = {"key_dtype": "int64", "all2all_gradients_op": "sum_gradients_and_div_by_ranksize"}
_KERAS_OBJECT_ARGUMENTS = ("learning_rate", "embeddings_initializer")  # Keras serializes their values
_MAX_TABLE_NAME_LENGTH = 100


def _add_zero_to_padding_keys(table_arguments: Dict[str, Any]) -> None:
    """Makes id 0 a padding key, except for string keys, whose padding is the empty string."""
    if table_arguments["key_dtype"] == tf.string:
        return
    keys = table_arguments.get("padding_keys")
    if keys is None:
        keys = []
    elif not isinstance(keys, list):
        keys = [keys]
    table_arguments["padding_keys"] = [0, *keys]


def _compute_seed(initializer: keras.Initializer, stable_name: Optional[str], layer_name: str) -> int:
    """Returns rank 0's seed for the initial rows of a new layer. All ranks must call it.

    The seed that was passed to `init` is always included.

    Args:
        initializer: The layer's initializer.
        stable_name: The name to include after `keras.utils.set_random_seed`. None if the seed that `initializer` drew
            already distinguishes the layer from all others.
        layer_name: The layer's name, which may be an automatic one.
    """
    runtime = get_or_start_runtime()
    explicit_seed = initializer.get_config().get("seed") if hasattr(initializer, "get_config") else None
    if explicit_seed is not None:
        sources = [explicit_seed, layer_name]
    elif internals.has_global_seed():
        sources = [getattr(initializer, "seed", None), stable_name]
    else:  # the seed that the initializer drew differs from run to run
        with tf.init_scope():
            sources = [tf.get_seed(1)[0], layer_name, internals.count_name_use(layer_name)]
    digest = hashlib.sha256(json.dumps([runtime.seed, *sources], default=str).encode()).digest()
    seed = int.from_bytes(digest[:8], "little", signed=True)
    return int(runtime.communicator.all_gather_object("the creation of a Keras Embedding", seed)[0])


@register_class("Embedding")
class Embedding(keras.layers.Layer):
    """An embedding layer with a row for any int64 or string key, and no vocabulary. The id -1 is padding.

    The layer trains its rows with a sparse optimizer, whenever the model's optimizer applies the gradient of the
    layer's weight. All ranks must create the same layers in the same order.

    Args:
        dim: The length of a row.
        combiner: How to pool the last axis of the ids, as for `sparse_lookup`. None returns a row for each id.
        optimizer: The rows' optimizer: "adam", "adamw", "adagrad", "rowwise_adagrad", "sgd" or "ftrl".
        learning_rate: A number or a Keras schedule. With None it starts at 0.001, and changes by the same factor as
            the learning rate of the model's optimizer.
        optimizer_options: The other arguments of that optimizer's `create_hash_optimizer`.
        embeddings_initializer: A Keras initializer for new rows, or its name.
        access_and_evict_config: The admission and eviction thresholds, as for `sparse_lookup`.
        serving_default_value: The row that an unknown key reads outside of training, as for `sparse_lookup`.
        mask_zero: Whether id 0 is padding, in addition to -1 and the table's `padding_keys`.
        mask_padding: Whether an output with a sequence axis has a Keras mask that is false for padding.
        **kwargs: The options of `create_table`, and those of any Keras layer.

    Attributes:
        table: The layer's table, which is freed with the layer.
    """

    def __init__(
        self,
        dim: int,
        combiner: Optional[str] = None,
        optimizer: str = "adam",
        learning_rate: LearningRate = None,
        optimizer_options: Optional[Dict[str, Any]] = None,
        embeddings_initializer: object = "random_uniform",
        access_and_evict_config: Optional[Dict[str, int]] = None,
        serving_default_value: TensorLike = None,
        mask_zero: bool = False,
        mask_padding: bool = True,
        **kwargs: Any,
    ) -> None:
        internals.reject_keras_2()
        table_options = {name: serialize_table_option(kwargs.pop(name)) for name in sorted(TABLE_OPTIONS & set(kwargs))}
        super().__init__(**{"autocast": False, **kwargs})
        if self.dtype_policy.name == "mixed_float16":
            raise ValueError("mixed_float16 scales the loss, which a table cannot undo; use mixed_bfloat16")
        install_keras_patches()
        internals.disable_input_conversion(self)
        self.supports_jit = False
        self.combiner = check_combiner(combiner)
        self.mask_zero = check_flag("mask_zero", mask_zero)
        self.mask_padding = check_flag("mask_padding", mask_padding)
        if mask_zero and not mask_padding:
            raise make_argument_error("mask_padding", mask_padding, "True if mask_zero is True")
        initializer = keras.initializers.get(embeddings_initializer)
        # Saved files store these keys.
        arguments: Config = {
            "dim": dim,
            "combiner": combiner,
            "optimizer": check_choice("optimizer", optimizer, list(OPTIMIZERS)),
            "learning_rate": learning_rate,
            "optimizer_options": optimizer_options,
            "embeddings_initializer": initializer,
            "access_and_evict_config": access_and_evict_config,
            "serving_default_value": np.asarray(serving_default_value).tolist(),
            "mask_zero": self.mask_zero,
            "mask_padding": self.mask_padding,
            **table_options,
        }
        self._get_arguments = lambda: arguments  # a closure, because Keras would track a dict
        table_name = re.sub(r"[^A-Za-z0-9_]", "_", self.name)[:_MAX_TABLE_NAME_LENGTH]
        thresholds = parse_thresholds(access_and_evict_config)
        table_arguments = deserialize_table_options({**_DEFAULT_TABLE_OPTIONS, **table_options})
        if mask_zero:
            _add_zero_to_padding_keys(table_arguments)
        # `tf.train.Checkpoint` stores the attribute names `table`, `_trainer` and `_weight`.
        with tf.init_scope():
            self.table = create_table(dim=dim, name=table_name, emb_initializer=initializer, **table_arguments)
            self._trainer = TableTrainer(self.table, optimizer, learning_rate, optimizer_options or {})
        # An automatic name depends on the layers created earlier, so it seeds only an initializer that may be shared.
        stable_name = kwargs.get("name") if isinstance(embeddings_initializer, str) else self.name
        seed = _compute_seed(initializer, stable_name, self.name)
        self.table.storage.set_counters(self.table.storage.get_counters()._replace(seed=seed))
        if thresholds is not None:
            self.table.set_thresholds(thresholds)
        self._weight = TableWeight(self.table, self._trainer)

    @property
    def learning_rate(self) -> Variable:
        """The variable that holds the rows' learning rate. After an assignment it no longer follows the model's."""
        return self._trainer.rate

    @learning_rate.setter
    def learning_rate(self, learning_rate: TensorLike) -> None:
        value = learning_rate.numpy() if hasattr(learning_rate, "numpy") else learning_rate
        value = check_number("learning_rate", value, 0)
        self._trainer.set_learning_rate(value)
        self._get_arguments()["learning_rate"] = value

    @property
    def _output_dtype(self) -> str:
        return str(self._get_arguments().get("value_dtype", self.compute_dtype))

    def build(self, ids_shape: object = None) -> None:
        """Does nothing, because the constructor creates the table.

        Args:
            ids_shape: Ignored.
        """

    def compute_mask(self, ids: TensorLike, previous_mask: TensorLike = None) -> Optional[TensorLike]:
        """Returns a mask that is false for padding along the output's sequence axes, or None.

        Only `mask_zero` masks whole examples, as in Keras.

        Args:
            ids: As for `call`.
            previous_mask: Ignored.
        """
        if not self.mask_padding:
            return None
        return compute_padding_mask(self.table, ids, self.combiner is not None, self.mask_zero)

    def compute_output_spec(self, ids: keras.KerasTensor, *args: Any, **kwargs: Any) -> keras.KerasTensor:
        """Returns the shape and type of the result of `call`.

        Args:
            ids: The symbolic ids.
            *args: Ignored.
            **kwargs: Ignored.
        """
        outer_shape = ids.shape if self.combiner is None else ids.shape[:-1]
        shape = (*outer_shape, self.table.emb_size)
        if getattr(ids, "ragged", False) and len(shape) > 2:
            return keras.KerasTensor(shape, self._output_dtype, ragged=True)
        return keras.KerasTensor(shape, self._output_dtype)

    def _look_up_exported(
        self, exported_table: export.ExportedTable, ids: TensorLike, weights: TensorLike
    ) -> TensorLike:
        feature = parse_feature(ids, self.table.key_dtype, self.combiner, weights, self.table.padding_keys)
        default_row = convert_default_row(self._get_arguments()["serving_default_value"], self.table.emb_size)
        return feature.restore_ragged_axes(exported_table.look_up_rows(feature, default_row))

    def call(
        self,
        ids: TensorLike,
        weights: TensorLike = None,
        clicks: TensorLike = None,
        timestamps: TensorLike = None,
        training: Optional[bool] = None,
    ) -> TensorLike:
        """Returns a row for each id, or with a `combiner` for each bag along the last axis.

        Args:
            ids: Dense, sparse or ragged keys.
            weights: A factor for each id of a bag, as for `sparse_lookup`.
            clicks: The clicks for a `ShowClick` policy, as for `sparse_lookup`.
            timestamps: The times for an eviction threshold, as for `sparse_lookup`.
            training: Whether the lookup inserts and counts keys, unless the layer is frozen. None means true while
                a gradient tape is recording.
        """
        exported_table = export.get_exported_table(self.table)
        if exported_table is not None:
            return tf.cast(self._look_up_exported(exported_table, ids, weights), self._output_dtype)
        internals.reject_keras_2(ids)
        if not tf.executing_eagerly():
            internals.disable_model_xla()
        replication.record_lookup(self.table)
        rows = sparse_lookup(
            self.table,
            ids,
            is_train=self.trainable and (is_recording() if training is None else bool(training)),
            serving_default_value=self._get_arguments()["serving_default_value"],
            clicks=clicks,
            timestamps=timestamps,
            combiner=self.combiner,
            weights=weights,
        )
        return tf.cast(rows, self._output_dtype)

    def save_own_variables(self, store: WeightStore) -> None:
        """Saves the table and the state of its optimizer. All ranks must call it.

        Args:
            store: The dict-like destination that Keras provides.
        """
        self._trainer.save_state(store)
        if self.table.is_save:
            saving.save_table(self.table, store)

    def load_own_variables(self, store: WeightStore) -> None:
        """Loads the table and the state of its optimizer. All ranks must call it.

        Args:
            store: The dict-like source that Keras provides.
        """
        if self.table.is_save:
            saving.load_table(self.table, store, self.name)
        self._trainer.load_state(store)

    def get_config(self) -> Config:
        """Returns the layer's arguments in serializable form."""
        arguments = self._get_arguments()
        objects = {name: keras.saving.serialize_keras_object(arguments[name]) for name in _KERAS_OBJECT_ARGUMENTS}
        return {**super().get_config(), **arguments, **objects}

    @classmethod
    def from_config(cls, config: Config) -> "Embedding":
        """Returns a new layer with an empty table.

        Args:
            config: A result of `get_config`.
        """
        objects = {name: keras.saving.deserialize_keras_object(config[name]) for name in _KERAS_OBJECT_ARGUMENTS}
        # A config without `mask_padding` is from a release that had no masks, and its model must predict as before.
        return cls(**{"mask_padding": False, **config, **objects})
