"""Keras on two ranks, compared with one process that sees all examples."""

import importlib
import json
import pathlib

import numpy as np
import pytest
import tensorflow as tf
from reference import assert_close
from saving import read_table_contents

import mx_rec

keras = pytest.importorskip("keras", "3.0")
pytestmark = pytest.mark.usefixtures("initialized")

RELEASED_DIRECTORY = pathlib.Path(__file__).parent / "data" / "keras_format_1"
IDS = np.random.RandomState(0).randint(12, size=(24, 2))
LABELS = np.float32(IDS[:, :1] % 2)
FIT_OPTIONS = {"batch_size": 4, "shuffle": False, "verbose": 0}


def build_model(seed, *hidden_layers, optimizer="sgd", **compile_options):
    keras.utils.set_random_seed(seed)
    embedding = mx_rec.keras.Embedding(3, "sum", "sgd", 0.5, name="items")
    layers = [embedding, keras.layers.Dense(3, trainable=False), *hidden_layers, keras.layers.Dense(1, "sigmoid")]
    model = keras.Sequential([keras.Input((2,), dtype="int64"), *layers])
    model.compile(optimizer, "mse", **compile_options)
    return model


def flatten_values(variables):
    return np.concatenate([np.ravel(variable.numpy()) for variable in variables if variable.name != "table"])


class LargestPrediction(keras.metrics.Metric):
    def __init__(self):
        super().__init__(name="largest")
        self.largest = self.add_weight(initializer="zeros")

    def update_state(self, labels, predictions, sample_weight=None):
        self.largest.assign(keras.ops.maximum(self.largest, tf.reduce_max(predictions)))

    def result(self):
        return self.largest.value + 0


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"steps_per_execution": 2}, marks=pytest.mark.slow), {"run_eagerly": True}]
)
def test_fit_with_uneven_data_matches_one_process(run_on_eager_ranks, options):
    def train(rank, rank_count):
        metrics = [keras.metrics.AUC(8, name="auc"), LargestPrediction()]
        optimizer = keras.optimizers.Adam(0.05, epsilon=1e-3)
        model = build_model(rank, optimizer=optimizer, metrics=metrics, **options)
        if rank:
            optimizer.build(model.trainable_variables)
            optimizer.iterations.assign(100)
        train_indices = np.concatenate(
            [np.arange(rank, 24, rank_count), np.arange(6 * rank)]
        )  # rank 1 has surplus batches
        validation_indices = np.arange(24) if rank_count == 1 else np.split(np.arange(24), [21])[rank]
        batch_logs = []
        recorder = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: batch_logs.append(logs["loss"]))
        callbacks = [mx_rec.keras.AverageMetrics()]
        if rank == 0:
            callbacks.append(recorder)
        history = model.fit(
            IDS[train_indices],
            LABELS[train_indices],
            batch_size=8 // rank_count,
            epochs=2,
            shuffle=False,
            verbose=0,
            validation_data=(IDS[validation_indices], LABELS[validation_indices]),
            callbacks=callbacks,
        ).history
        results = [*history.values(), model.test_on_batch(IDS[validation_indices], LABELS[validation_indices])[:2]]
        remaining = IDS[: 0 if rank else 24]  # rank 1 has no batch at all
        dataset = tf.data.Dataset.from_tensor_slices((remaining, LABELS[: len(remaining)])).batch(8)
        results.append(model.evaluate(dataset, verbose=0)[:2])
        return results, flatten_values(model.weights), batch_logs, model.predict(dataset, verbose=0)

    expected = train(0, 1)
    first, second = run_on_eager_ranks(2, train, 2)
    assert first[0] == second[0] and first[1].tolist() == second[1].tolist()
    for actual_part, expected_part in zip(first, expected):
        assert_close(actual_part, expected_part)
    assert second[3].shape == (0, 1)


@pytest.mark.parametrize("is_traced", [False, True])
def test_custom_loop_with_two_optimizers_keeps_ranks_equal(run_on_eager_ranks, is_traced):
    def train(rank):
        keras.utils.set_random_seed(rank)
        embedding = mx_rec.keras.Embedding(3, "sum")
        frozen = keras.layers.Dense(3, trainable=False)
        head = keras.Sequential([keras.layers.BatchNormalization(), keras.layers.Dense(1)])
        optimizers = keras.optimizers.SGD(0.1), keras.optimizers.Adam(0.1)

        def run_step(ids, labels):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(head(frozen(embedding(ids)), training=True) - labels))
            groups = [embedding.trainable_weights, head.trainable_weights]
            for optimizer, gradients, weights in zip(optimizers, tape.gradient(loss, groups), groups):
                optimizer.apply_gradients(zip(gradients, weights))

        step = tf.function(run_step) if is_traced else run_step
        for _ in range(2):
            step(tf.constant(IDS[rank::2]), tf.constant(LABELS[rank::2]))
        if rank == 0:  # a model without tables involves no other rank
            unrelated = keras.Sequential([keras.layers.Dense(1)])
            unrelated.compile("sgd", "mse", run_eagerly=True)
            unrelated.fit(LABELS[:4], LABELS[:4], verbose=0)
        moving_mean = head.layers[0].moving_mean.numpy()
        return flatten_values([*frozen.weights, *head.weights, *optimizers[1].variables]).tolist(), moving_mean

    (first, moving_mean), (second, _) = run_on_eager_ranks(2, train)
    assert first == second and moving_mean.all()


def test_layer_created_in_build_with_custom_logs_keeps_ranks_equal(run_on_eager_ranks):
    def train(rank):
        class Ranker(keras.Model):
            def build(self, input_shape):
                self.embedding = mx_rec.keras.Embedding(3, "sum")
                self.dense = keras.layers.Dense(1)

            def call(self, ids):
                return self.dense(self.embedding(ids))

            def train_step(self, data):
                return {**super().train_step(data), "rank": tf.constant(float(rank))}

        keras.utils.set_random_seed(rank)
        model = Ranker()
        model.compile("adam", "mse")
        history = model.fit(IDS[: 8 + 8 * rank], LABELS[: 8 + 8 * rank], **FIT_OPTIONS).history
        return history, flatten_values(model.weights).tolist(), int(model.optimizer.iterations.numpy())

    first, second = run_on_eager_ranks(2, train)
    assert first == second and first[0]["rank"] == [0.5] and first[2] == 2


def test_distributed_optimizer_reduces_gradients_once(run_on_eager_ranks):
    def count_reductions(rank):
        model = build_model(rank, optimizer=mx_rec.keras.DistributedOptimizer("sgd"))
        graph = tf.function(model.train_step).get_concrete_function((IDS, LABELS)).graph
        return [op.type for op in graph.get_operations()].count("MxRecAllreduce")

    assert run_on_eager_ranks(2, count_reductions) == [1, 1]


def test_builtin_callbacks_on_two_ranks_agree_and_write_once(run_on_eager_ranks, tmp_path):
    def train(rank):
        def fit_until(last_epoch, labels, *callbacks):
            def interrupt_training(epoch, logs):
                if epoch == last_epoch:
                    raise KeyboardInterrupt

            callbacks = [
                keras.callbacks.BackupAndRestore(str(tmp_path / "backup"), double_checkpoint=True),
                keras.callbacks.CSVLogger(tmp_path / "log.csv", append=True),
                keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}" / "{loss:.6f}.weights.h5", **save_options),
                keras.callbacks.LambdaCallback(on_epoch_begin=interrupt_training),
                *callbacks,
            ]
            return model.fit(IDS[rank:16:2], labels[rank:16:2], epochs=3, callbacks=callbacks, **FIT_OPTIONS).epoch

        save_options = {"save_weights_only": True, "save_freq": 2}
        model = build_model(rank)
        with pytest.raises(KeyboardInterrupt):
            fit_until(1, LABELS)
        stopper = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(model, "stop_training", rank == 1))
        epochs = fit_until(None, LABELS, stopper)
        resumed_step = int(model.optimizer.iterations.numpy())
        model = build_model(rank, run_eagerly=True)
        callbacks = [keras.callbacks.ModelCheckpoint("unused.keras")] if rank else []
        with pytest.raises(ValueError, match="to every rank"):
            model.fit(IDS, LABELS, callbacks=callbacks, **FIT_OPTIONS)
        with pytest.raises(ValueError, match="its rank is"):
            contents = model.get_weights()
            contents[0].signature["rank"] = 1 - rank
            model.set_weights(contents)
        labels = np.full_like(LABELS, np.nan if rank else 0)
        model.fit(IDS, labels, callbacks=[keras.callbacks.TerminateOnNaN()], **FIT_OPTIONS)
        return epochs, resumed_step, int(model.optimizer.iterations.numpy())

    assert run_on_eager_ranks(2, train) == [([1], 4, 1)] * 2
    assert [line.split(",")[0] for line in (tmp_path / "log.csv").read_text().splitlines()] == ["epoch", "0", "1"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2", "log.csv"]
    assert len(list(tmp_path.glob("*/*"))) == 2


def load_released_files(rank):
    importlib.import_module("mx_rec.keras")  # registers the classes
    expected = json.loads((RELEASED_DIRECTORY / "expected.json").read_text())
    query_ids = np.array(expected["query_ids"])
    model = keras.models.load_model(RELEASED_DIRECTORY / "model.keras")
    tables = []
    for _ in range(2):
        tables.append({name: read_table_contents(model.get_layer(name).table) for name in expected["tables"]})
        assert [variable.numpy().tolist() for variable in model.optimizer.variables] == expected["optimizer"]
        assert_close(model.predict_on_batch(query_ids), expected["predictions"])
        model.train_on_batch(query_ids, np.ones(3))
        assert_close(model.predict_on_batch(query_ids), expected["predictions_after_step"])
        model.load_weights(RELEASED_DIRECTORY / "model.weights.h5")
    assert tables[0] == tables[1] and model.get_layer("users").get_config()["learning_rate"] == 0.001
    return tables[0]


def test_released_files_load_with_all_state(run_on_eager_ranks):
    expected = json.loads((RELEASED_DIRECTORY / "expected.json").read_text())["tables"]
    shards = run_on_eager_ranks(2, load_released_files)
    for name, entries in expected.items():
        assert {str(key): list(entry) for shard in shards for key, entry in shard[name].items()} == entries


def test_fit_after_adapt_per_rank_uses_rank_0_state_or_raises(run_on_eager_ranks):
    def train(rank):
        normalization = keras.layers.Normalization()
        normalization.adapt(np.float32([[0] * 3, [2] * 3]) + 10 * rank)
        model = build_model(0, normalization)
        model.fit(IDS, LABELS, **FIT_OPTIONS)
        lookup = keras.layers.IntegerLookup(vocabulary=[rank + 1])
        other = keras.Sequential([keras.Input((2,), dtype="int64"), lookup, mx_rec.keras.Embedding(1, "sum")])
        other.compile("sgd", "mse")
        with pytest.raises(ValueError, match="different vocabulary"):
            other.fit(IDS, LABELS, **FIT_OPTIONS)
        return model.predict(IDS, verbose=0)

    assert_close(*run_on_eager_ranks(2, train))
