"""The tables of mx_rec and of its TensorFlow peers, behind one interface."""

import importlib
import tempfile
from typing import Any, Dict, List, Optional, Sequence

import numpy as np
import tensorflow.compat.v1 as tf
from measurement import INITIAL_ACCUMULATOR, LEARNING_RATE

INITIALIZER = tf.random_uniform_initializer(-0.05, 0.05)
Table = Any  # a variable, or the table object of Addons or mx_rec


def split_into_bags(batch: Sequence[tf.Tensor], row_splits: Optional[np.ndarray]) -> list:
    """Returns each table's ids, as a ragged tensor if there are `row_splits`. All fields have the same bag sizes."""
    if row_splits is None:
        return list(batch)
    table_splits = tf.constant(row_splits[: (len(row_splits) - 1) // len(batch) + 1])
    return [tf.RaggedTensor.from_row_splits(tf.reshape(ids, [-1]), table_splits, validate=False) for ids in batch]


class LazyAdam(tf.train.AdamOptimizer):
    """Adam on the batch's rows only. The built-in optimizer updates every row of a variable in every step."""

    def _resource_apply_sparse(self, gradient: tf.Tensor, variable: tf.Variable, indices: tf.Tensor) -> tf.Operation:
        beta1_power, beta2_power = self._get_beta_accumulators()
        momentum_slot = self.get_slot(variable, "m")
        velocity_slot = self.get_slot(variable, "v")
        momentum = 0.9 * tf.gather(momentum_slot, indices) + 0.1 * gradient
        velocity = 0.999 * tf.gather(velocity_slot, indices) + 0.001 * tf.square(gradient)
        change = LEARNING_RATE * tf.sqrt(1 - beta2_power) / (1 - beta1_power) * momentum / (tf.sqrt(velocity) + 1e-8)
        return tf.group(
            tf.raw_ops.ResourceScatterUpdate(resource=momentum_slot.handle, indices=indices, updates=momentum),
            tf.raw_ops.ResourceScatterUpdate(resource=velocity_slot.handle, indices=indices, updates=velocity),
            tf.raw_ops.ResourceScatterSub(resource=variable.handle, indices=indices, updates=change),
        )


class VariableBackend:
    """Static tables. `variant` is "plain", or "unique" to deduplicate the ids first."""

    uses_keys = False  # and not row indices
    adam_class: type = LazyAdam
    rank = 0
    rank_count = 1

    def __init__(self, variant: str) -> None:
        self.variant = variant
        self.variables: List[tf.Variable] = []

    def create_table(self, name: str, dim: int, row_count: int) -> Table:
        self.variables.append(tf.get_variable(name, [row_count, dim], initializer=INITIALIZER, use_resource=True))
        return self.variables[-1]

    def transform_dataset(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        return dataset

    def _gather_rows(self, table: Table, ids: tf.Tensor, is_train: bool) -> tf.Tensor:
        return tf.gather(table, ids)

    def build_lookup(self, table: Table, ids: tf.Tensor, is_train: bool = True) -> tf.Tensor:
        if self.variant == "plain":
            return self._gather_rows(table, ids, is_train)
        unique_ids, indices = tf.unique(tf.reshape(ids, [-1]))
        rows = tf.gather(self._gather_rows(table, unique_ids, is_train), tf.reshape(indices, tf.shape(ids)))
        rows.set_shape(ids.shape.concatenate([table.dim if self.uses_keys else table.shape[-1]]))
        return rows

    def create_optimizer(self, name: str) -> tf.train.Optimizer:
        if name in ("lazy_adam", "adamw"):
            return self.adam_class(LEARNING_RATE)
        if name == "adagrad":
            return tf.train.AdagradOptimizer(LEARNING_RATE, INITIAL_ACCUMULATOR)
        return (tf.train.FtrlOptimizer if name == "ftrl" else tf.train.GradientDescentOptimizer)(LEARNING_RATE)

    def minimize_loss(self, loss: tf.Tensor, dense: tf.train.Optimizer, sparse: tf.train.Optimizer) -> tf.Operation:
        table_ids = set(map(id, self.variables))
        weights = [variable for variable in tf.trainable_variables() if id(variable) not in table_ids]
        pairs = list(zip(tf.gradients(loss, weights + self.variables), weights + self.variables))
        return tf.group(dense.apply_gradients(pairs[: len(weights)]), sparse.apply_gradients(pairs[len(weights) :]))

    def finish_graph(self) -> None:
        """Called once the graph is built."""

    def prepare_session(self, session: tf.Session, scratch_directory: str) -> None:
        """Called before the first step."""


class AddonsBackend(VariableBackend):
    """TensorFlow Recommenders Addons. `variant` is "unique" with the final size given in advance, or "growing"."""

    uses_keys = True
    adam_class = tf.train.AdamOptimizer

    def __init__(self, variant: str) -> None:
        super().__init__(variant)
        self._addons = importlib.import_module("tensorflow_recommenders_addons").dynamic_embedding

    def create_table(self, name: str, dim: int, row_count: int) -> Table:
        initial_size = 0 if self.variant == "growing" else 2 * row_count
        return self._addons.get_variable(name, dim=dim, initializer=INITIALIZER, init_size=initial_size)

    def _gather_rows(self, table: Table, ids: tf.Tensor, is_train: bool) -> tf.Tensor:
        if not is_train:
            return table.lookup(ids)
        rows, variable = self._addons.embedding_lookup(table, ids, name=f"of_{table.name}", return_trainable=True)
        self.variables.append(variable)
        return rows

    def create_optimizer(self, name: str) -> tf.train.Optimizer:
        return self._addons.DynamicEmbeddingOptimizer(super().create_optimizer(name))


class MxRecBackend(VariableBackend):
    """mx_rec, through its public API. `variant` is one of the graph features in cases.py."""

    uses_keys = True

    def __init__(self, variant: str) -> None:
        super().__init__(variant)
        self.mx_rec = importlib.import_module("mx_rec")  # the peers' environments lack its dependencies
        self.mx_rec.init(device="/CPU:0" if variant == "device" else "host")
        self.rank = self.mx_rec.get_rank_id()
        self.rank_count = self.mx_rec.get_rank_size()
        self._feature_specs: Dict[str, object] = {}

    def create_table(self, name: str, dim: int, row_count: int) -> Table:
        options_by_variant: Dict[str, Dict[str, object]] = {
            "device": {"device_vocabulary_size": row_count},
            "show-click": {"policy": self.mx_rec.ShowClick(admit_threshold=3, evict_percentage=0.3, score_decay=0.9)},
            "ssd": {
                "host_vocabulary_size": row_count // 4,
                "ssd_vocabulary_size": row_count,
                "ssd_data_path": tempfile.gettempdir(),
            },
        }
        table = self.mx_rec.create_table(tf.int64, dim, name, INITIALIZER, **options_by_variant.get(self.variant, {}))
        if self.variant == "feature-spec":
            self._feature_specs[name] = self.mx_rec.FeatureSpec(name, index_key=len(self.variables))
        self.variables.append(table.variable)
        return table

    def transform_dataset(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        if self._feature_specs:
            return dataset.map(self.mx_rec.get_asc_insert_func(list(self._feature_specs.values())))
        return dataset

    def build_lookup(self, table: Table, ids: tf.Tensor, is_train: bool = True) -> tf.Tensor:
        thresholds = {"access_threshold": 3, "eviction_threshold": 100} if self.variant == "admission" else None
        clicks: Optional[np.ndarray] = np.arange(ids.shape[0]) % 10 == 0 if self.variant == "show-click" else None
        return self.mx_rec.sparse_lookup(
            table,
            self._feature_specs.get(table.table_name, ids),
            is_train=is_train,
            access_and_evict_config=thresholds,
            clicks=clicks,
            combiner="sum" if isinstance(ids, tf.RaggedTensor) else None,
        )

    def create_optimizer(self, name: str) -> tf.train.Optimizer:
        if self.variant == "user-optimizer":
            mixin = importlib.import_module("mx_rec.optimizers.base").CustomizedOptimizer
            return type("UserAdagrad", (tf.train.AdagradOptimizer, mixin), {})(LEARNING_RATE, INITIAL_ACCUMULATOR)
        create = getattr(self.mx_rec, name).create_hash_optimizer
        if name.endswith("adagrad"):
            return create(LEARNING_RATE, INITIAL_ACCUMULATOR)
        return create(LEARNING_RATE, weight_decay=0.0) if name == "adamw" else create(LEARNING_RATE)

    def minimize_loss(self, loss: tf.Tensor, dense: tf.train.Optimizer, sparse: tf.train.Optimizer) -> tf.Operation:
        return self.mx_rec.DistributedOptimizer(dense, sparse).minimize(loss)

    def finish_graph(self) -> None:
        if self.variant == "feature-spec":
            self.mx_rec.start_asc_pipeline()
        elif self.variant != "no-modifier":
            self.mx_rec.modify_graph_and_start_emb_cache()

    def prepare_session(self, session: tf.Session, scratch_directory: str) -> None:
        if self.variant == "delta":  # the first save starts the tracking
            saver = tf.train.Saver(self.variables)
            saver.save(session, f"{scratch_directory}/model", write_meta_graph=False, is_incremental_checkpoint=True)


BACKENDS = {"mx_rec": MxRecBackend, "variable": VariableBackend, "addons": AddonsBackend}
