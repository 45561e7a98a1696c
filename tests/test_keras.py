"""The Keras layer, optimizer and callbacks in one process."""

import copy
import gc
import importlib
import inspect
import io
import os
import pickle
import re
import weakref

import numpy as np
import plain_serving
import pytest
import tensorflow as tf
from cluster import run_python
from reference import assert_close
from saving import read_table_contents

import mx_rec
from mx_rec.checkpoint import staging

keras = pytest.importorskip("keras", "3.0")
pytestmark = pytest.mark.usefixtures("initialized")

RANDOM = np.random.RandomState(0)
DATA = {"user": RANDOM.randint(20, size=256), "items": RANDOM.randint(-1, 30, (256, 4))}
LABELS = np.float32(DATA["user"] % 2)
FIT_OPTIONS = {"batch_size": 32, "shuffle": False, "verbose": 0}


def build_model(is_distributed=False, **options):
    keras.utils.set_random_seed(0)
    inputs = {name: keras.Input(ids.shape[1:], dtype="int64", name=name) for name, ids in DATA.items()}
    users = mx_rec.keras.Embedding(4, name="users", **{"learning_rate": 0.05, **options})
    items = mx_rec.keras.Embedding(3, "mean", "adagrad", name="bags", embeddings_initializer="ones")
    concatenated = keras.layers.Concatenate()([users(inputs["user"]), items(inputs["items"])])
    model = keras.Model(inputs, keras.layers.Dense(1)(concatenated))
    optimizer = keras.optimizers.Adam(0.02)
    model.compile(mx_rec.keras.DistributedOptimizer(optimizer) if is_distributed else optimizer, "mse")
    return model


def read_model_state(model):
    tables = [read_table_contents(model.get_layer(name).table) for name in ("users", "bags")]
    return tables, [weights.tolist() for weights in model.layers[-1].get_weights()]


@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}, {"steps_per_execution": 3}])
def test_shared_layer_matches_builtin_embedding(options):
    def compute_losses(embedding, optimizer):
        ids = keras.Input((2,), dtype="int64")
        dense = keras.layers.Dense(1, kernel_initializer=keras.initializers.RandomNormal(0, 0.5, seed=1))
        model = keras.Model(ids, dense(embedding(ids[:, 0]) * embedding(ids[:, 1])))
        model.compile(optimizer, "mse", **options)
        pairs = np.stack([DATA["user"], DATA["user"][::-1]], 1)
        return [
            *model.fit(pairs, LABELS, epochs=3, **FIT_OPTIONS).history["loss"],
            model.evaluate(pairs, LABELS, verbose=0),
        ]

    initializer = {"embeddings_initializer": keras.initializers.Constant(0.5)}
    layer = mx_rec.keras.Embedding(4, optimizer="sgd", learning_rate=0.3, **initializer)
    losses = compute_losses(layer, keras.optimizers.SGD(0.3))
    assert_close(losses, compute_losses(keras.layers.Embedding(20, 4, **initializer), keras.optimizers.SGD(0.3)))
    assert losses[-1] < losses[0]


def test_layer_with_defaults_inserts_keys_only_in_training():
    layer = mx_rec.keras.Embedding(64)
    assert not layer(np.arange(100)).numpy().any() and not layer.table.size()
    with tf.GradientTape() as tape:
        rows = layer(np.arange(100))
    keras.optimizers.SGD(1.0).apply(tape.gradient(rows, layer.trainable_weights), layer.trainable_weights)
    assert 0.049 < rows.numpy().max() <= 0.05 and -0.05 <= rows.numpy().min() < -0.049
    assert_close(rows - layer(np.arange(100)), np.full((100, 64), 0.001), 1e-6)
    layer.trainable = False
    assert not layer([1000], training=True).numpy().any() and not layer.trainable_weights


def test_loaded_model_trains_identically_and_independently(tmp_path):
    schedule = keras.optimizers.schedules.ExponentialDecay(0.05, 5, 0.5)
    policies = {"policy": [mx_rec.KeyLimit(100)], "access_and_evict_config": {"access_threshold": 15}}
    model = build_model(learning_rate=schedule, row_dtype=tf.bfloat16, serving_default_value=0.5, **policies)
    model.fit(DATA, LABELS, **FIT_OPTIONS)
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    saved = read_model_state(model)
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert read_model_state(loaded) == saved and 0 < loaded.get_layer("users").table.size() < 20
    model.fit(DATA, LABELS, **FIT_OPTIONS)
    assert read_model_state(loaded) == saved != read_model_state(model)
    loaded.fit(DATA, LABELS, **FIT_OPTIONS)
    assert read_model_state(loaded) == read_model_state(model)
    model.load_weights(tmp_path / "model.weights.h5")
    assert read_model_state(model) == saved and len(list(tmp_path.iterdir())) == 2


def test_set_weights_and_object_checkpoint_restore_tables(tmp_path):
    model = build_model()
    model.fit(DATA, LABELS, **FIT_OPTIONS)
    best = read_model_state(model)
    weights = model.get_weights()
    prefix = tf.train.Checkpoint(model).save(tmp_path / "m")
    model.fit({name: ids + 5 for name, ids in DATA.items()}, LABELS, **FIT_OPTIONS)
    model.set_weights(weights)
    other = build_model()
    tf.train.Checkpoint(other).restore(prefix).expect_partial()
    assert read_model_state(model) == read_model_state(other) == best
    with pytest.raises(ValueError, match=r"layer\.table\.assign"):
        model.get_layer("users").set_weights([np.ones((1, 4))])


def test_deleted_model_frees_tables(tmp_path):
    model = build_model()
    model.fit(DATA, LABELS, **FIT_OPTIONS, callbacks=[mx_rec.keras.TensorBoard(tmp_path)])
    model.predict(DATA, verbose=0)
    storage = model.get_layer("users").table.storage
    layer = weakref.ref(model.get_layer("users"))
    del model
    gc.collect()
    assert layer() is None and storage.is_closed and (tmp_path / "mx_rec" / "users-rows.tsv").exists()


@pytest.mark.slow
def test_fit_on_two_ranks_matches_one_rank_after_load_and_export(run_on_eager_ranks, tmp_path):
    def train(rank, rank_count):
        model = build_model(True, embeddings_initializer="zeros", sharding="column")
        if rank:
            model.layers[-1].set_weights([2 * weights for weights in model.layers[-1].get_weights()])
        dataset = tf.data.Dataset.from_tensor_slices((DATA, LABELS)).shard(rank_count, rank).batch(32 // rank_count)
        dataset = dataset.concatenate(dataset.take(rank))

        def list_lookups(features, _):
            return [(model.get_layer("users"), features["user"]), (model.get_layer("bags"), features["items"])]

        data = {
            "x": mx_rec.prefetch(dataset, list_lookups),
            "validation_data": mx_rec.prefetch(dataset, is_train=False),
        }
        history = model.fit(**data, epochs=2, verbose=0, callbacks=[mx_rec.keras.AverageMetrics()]).history
        model.save(tmp_path / f"{rank_count}.keras")
        model.export(tmp_path / f"export_{rank_count}", verbose=False)
        loaded = keras.models.load_model(tmp_path / f"{rank_count}.keras")
        return history, [model.predict(DATA, verbose=0), loaded.predict(DATA, verbose=0)]

    history, (expected, _) = train(0, 1)
    (first, predictions), (second, _) = run_on_eager_ranks(2, train, 2)
    assert first == second and history["loss"][1] < history["loss"][0] / 2 and np.isfinite(first["val_loss"]).all()
    assert_close([first["loss"]], [history["loss"]])
    assert_close([*predictions, keras.models.load_model(tmp_path / "2.keras").predict(DATA, verbose=0)], [expected] * 3)
    np.savez(str(tmp_path / "in"), **DATA)
    run = run_python(plain_serving.__file__, tmp_path / "export_2", tmp_path / "in.npz", tmp_path / "out.npz")
    assert run.returncode == 0, run.stderr
    assert_close(np.load(str(tmp_path / "out.npz"))["output_0"], expected)


def test_export_with_string_and_unknown_keys_matches_model(tmp_path):
    words = keras.Input((2,), dtype="string")
    layer = mx_rec.keras.Embedding(1, "sum", key_dtype="string", serving_default_value=10)
    model = keras.Model(words, layer(words))
    query_ids = tf.constant([["a", "b"], ["a", "new"], ["", ""]])
    for index, expected in enumerate([[[20], [20], [0]], [[3], [11], [0]]]):
        assert model(query_ids).numpy().tolist() == expected
        model.export(tmp_path / str(index), verbose=False)
        assert tf.saved_model.load(str(tmp_path / str(index))).serve(query_ids).numpy().tolist() == expected
        layer.table.assign(["a", "b"], [[1], [2]])


def build_one_layer_model(**options):
    layer = mx_rec.keras.Embedding(1, embeddings_initializer="ones", **options)
    return layer, keras.Sequential([keras.Input((), dtype="int64"), layer])


def test_export_omits_rows_below_admission_threshold(tmp_path):
    _, low_threshold_model = build_one_layer_model(access_and_evict_config={"access_threshold": 1})
    _, model = build_one_layer_model(access_and_evict_config={"access_threshold": 3})
    low_threshold_model(np.array([1, 1, 1, 2]), training=True)
    low_threshold_model.save_weights(tmp_path / "m.weights.h5")
    model.load_weights(tmp_path / "m.weights.h5")
    model.export(tmp_path / "export", verbose=False)
    served = keras.layers.TFSMLayer(str(tmp_path / "export"))
    query_ids = tf.constant([1, 2, 3], tf.int64)
    assert served(query_ids).numpy().tolist() == model.predict(query_ids, verbose=0).tolist() == [[1], [0], [0]]


def test_export_with_stale_rows_raises(tmp_path):
    layer, model = build_one_layer_model()
    spec = tf.TensorSpec([None], tf.int64)
    ids = tf.constant([1], tf.int64)
    inner = tf.function(lambda ids: layer(ids))
    archives = [keras.export.ExportArchive() for _ in range(2)]
    endpoints = lambda ids: tf.cond(ids[0] > 0, lambda: layer(ids), lambda: -layer(ids)), lambda ids: inner(ids)
    for archive, endpoint in zip(archives, endpoints):
        archive.track(model)
        archive.add_endpoint("serve", endpoint, [spec])
    archives[0].write_out(str(tmp_path / "first"), verbose=False)
    for archive, message in zip(archives, ("make a new one", "tf.function inside the model")):
        with pytest.raises(ValueError, match=message):
            archive.write_out(str(tmp_path / "second"), verbose=False)
    layer.table.assign([1], [[7]])
    assert inner(ids).numpy().tolist() == [[7]] and not (tmp_path / "second").exists()


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5"])
def test_failed_save_keeps_previous_file(tmp_path, monkeypatch, name):
    layer, model = build_one_layer_model()
    path = tmp_path / name
    save = model.save if name.endswith("keras") else model.save_weights
    for value in (1, 2):
        layer.table.assign([5], [[value]])
        save(path)
    monkeypatch.setattr("os.fsync", lambda _: open(tmp_path))  # noqa: SIM115
    layer.table.assign([5], [[3]])
    with pytest.raises(mx_rec.CheckpointError):
        save(path)
    model.load_weights(path)
    assert layer.table.get([5]).tolist() == [[2]] and list(tmp_path.iterdir()) == [path]


def test_evict_callback_removes_expired_keys():
    layer = mx_rec.keras.Embedding(1, access_and_evict_config={"eviction_threshold": 2})
    model = keras.Sequential([keras.Input((), dtype="int64"), layer])
    model.compile(loss="mse")
    model.fit(np.arange(7 * 32), np.zeros(7 * 32), **FIT_OPTIONS, callbacks=[mx_rec.keras.Evict(every_steps=3)])
    assert layer.table.items()[0].tolist() == list(range(4 * 32, 7 * 32))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "rmsprop"}, "one of 'adam'"),
        ({"dtype": "mixed_float16"}, "mixed_bfloat16"),
        ({"dim": 0}, "dim must"),
    ],
)
def test_layer_with_invalid_argument_raises(options, message):
    with pytest.raises(ValueError, match=message):
        mx_rec.keras.Embedding(**{"dim": 2, **options})


@pytest.mark.parametrize(
    "options", [{"loss_scale_factor": 8}, {"use_ema": True}, {"gradient_accumulation_steps": 2}, None]
)
def test_fit_with_unsupported_optimizer_option_raises(options):
    model = build_model()
    optimizer = keras.optimizers.SGD(**options or {})
    model.compile(optimizer if options else keras.optimizers.LossScaleOptimizer(optimizer), "mse")
    with pytest.raises(ValueError, match="cannot be trained with loss scaling"):
        model.fit(DATA, LABELS, **FIT_OPTIONS)


def test_pickle_keeps_tables_and_legacy_h5_save_raises(tmp_path):
    model = build_model()
    model.fit(DATA, LABELS, **FIT_OPTIONS)
    assert read_model_state(pickle.loads(pickle.dumps(model))) == read_model_state(model)
    with pytest.raises(ValueError, match="would leave out the model's tables"):
        model.save(tmp_path / "model.h5")
    assert not list(tmp_path.iterdir())


def test_exported_names_are_frozen():
    """tests/public_names.txt has their signatures."""
    assert mx_rec.keras.__all__ == ["AverageMetrics", "DistributedOptimizer", "Embedding", "Evict", "TensorBoard"]


def apply_step(layer, optimizer, ids):
    with tf.GradientTape() as tape:
        rows = layer(np.array(ids))
    optimizer.apply(tape.gradient(rows, layer.trainable_weights), layer.trainable_weights)


@pytest.mark.parametrize(
    ("options", "ids", "expected"),
    [
        ({}, [[5, 0, -1]], [[True, True, False]]),
        ({"mask_zero": True, "padding_keys": 2**40}, [[5, 0, -1, 2**40]], [[True, False, False, False]]),
        ({"key_dtype": "string", "padding_keys": ["pad"]}, [["a", "", "pad"]], [[True, False, False]]),
        ({"combiner": "sum"}, [[[5, -1], [-1, -1]]], [[True, False]]),
        ({"mask_zero": True}, [5, 0], [True, False]),
        ({}, [5, -1], None),
        ({"combiner": "sum", "mask_zero": True}, [[0, -1]], None),
        ({"mask_padding": False}, [[5, -1]], None),
    ],
)
def test_compute_mask_marks_padding(options, ids, expected):
    mask = mx_rec.keras.Embedding(2, **options).compute_mask(ids)
    assert (None if mask is None else mask.numpy().tolist()) == expected


@pytest.mark.parametrize("combiner", [None, "mean"])
def test_padding_is_ignored_after_load_and_export(tmp_path, combiner):
    layer = mx_rec.keras.Embedding(1, combiner, mask_zero=True)
    layer.table.assign([0, 5, 6], [[9], [1], [3]])
    inputs = keras.Input((None,), dtype="int64")
    rows = layer(inputs)
    model = keras.Model(inputs, rows if combiner else keras.layers.GlobalAveragePooling1D()(rows))
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "export", verbose=False)
    exported = tf.saved_model.load(str(tmp_path / "export"))
    for function in (model, keras.models.load_model(tmp_path / "model.keras"), exported.serve):
        assert function(tf.constant([[5, 6, -1, 0]], tf.int64)).numpy().tolist() == [[2]]


def test_table_weight_as_array_raises():
    layer, model = build_one_layer_model()
    model.compile("sgd", "mse")
    contents = model.get_weights()[0]
    state_tree = model.get_state_tree("numpy_array")["trainable_variables"]
    readers = [
        lambda: np.save(io.BytesIO(), contents),
        lambda: (contents + contents) / 2,
        lambda: np.mean([contents, contents], 0),
        lambda: contents[0],
        lambda: np.array(layer.weights[0]),
        lambda: layer.weights[0].value.numpy(),
        lambda: layer.weights[0] * 2,
        lambda: np.asarray(keras.tree.flatten(state_tree)[0]),
    ]
    for read in readers:
        with pytest.raises((TypeError, ValueError), match="table"):
            read()


def test_set_weights_restores_step_count_and_bloom_filter():
    def build_layer():
        options = {"policy": mx_rec.BloomFilter(64), "access_and_evict_config": {"access_threshold": 3}}
        return mx_rec.keras.Embedding(2, learning_rate=0.1, **options), keras.optimizers.SGD()

    def continue_training(layer, optimizer):
        apply_step(layer, optimizer, [1, 2, 3, 3])
        return read_table_contents(layer.table)

    first_instance = build_layer()
    apply_step(*first_instance, [1, 1, 1, 2, 2])
    weights = pickle.loads(pickle.dumps(copy.deepcopy(first_instance[0].get_weights())))
    expected = continue_training(*first_instance)
    assert sorted(expected) == [1, 2]
    for layer, optimizer in (first_instance, build_layer()):
        layer.set_weights(weights)
        assert continue_training(layer, optimizer) == expected


def test_distributed_optimizer_set_weights_reaches_inner_state():
    optimizer = mx_rec.keras.DistributedOptimizer("adam")
    optimizer.build([keras.Variable([1.0])])
    optimizer.set_weights([variable.numpy() * 0 + 2 for variable in optimizer.variables])
    assert [variable.numpy().item() for variable in optimizer.variables] == [2] * 6


def test_initial_rows_depend_on_seed_and_differ_between_layers():
    def draw_rows(seed, **options):
        keras.backend.clear_session(free_memory=False)
        if seed is not None:
            keras.utils.set_random_seed(seed)
        layers = [mx_rec.keras.Embedding(2, **options) for _ in range(2)]
        return [tuple(layer([7], training=True).numpy()[0]) for layer in layers]

    rows = [draw_rows(seed, name="items") for seed in (0, 0, 1, None, None)]
    assert rows[0] == rows[1] and rows[3] == rows[4] and len({*rows[0], *rows[2], *rows[3]}) == 6
    first, second = draw_rows(0, name="items", embeddings_initializer=keras.initializers.RandomNormal(seed=1))
    assert first == second
    automatically_named = draw_rows(0)
    keras.utils.set_random_seed(0)
    assert tuple(mx_rec.keras.Embedding(2)([7], training=True).numpy()[0]) == automatically_named[0]


def test_default_learning_rate_follows_model_optimizer(tmp_path):
    def measure_rate(model, *callbacks):
        table = model.layers[0].table
        table.assign([5], [[1]])
        model.fit(np.array([5]), np.zeros(1), callbacks=list(callbacks), verbose=0)
        return (1 - table.get([5]).item()) / 2

    _, model = build_one_layer_model(optimizer="sgd")
    model.compile(mx_rec.keras.DistributedOptimizer(keras.optimizers.SGD(0.5)), "mse", run_eagerly=True)
    rates = [
        measure_rate(model, keras.callbacks.LearningRateScheduler(lambda *_, rate=rate: rate)) for rate in (0.0, 5.0)
    ]
    model.optimizer.learning_rate = 10.0
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    rates.append(measure_rate(loaded))
    loaded.compile(keras.optimizers.SGD(3.0), "mse")
    rates.append(measure_rate(loaded))
    loaded.optimizer.learning_rate = 6.0
    rates.append(measure_rate(loaded))
    loaded.layers[0].learning_rate.assign(0.25)
    model.layers[0].learning_rate = 0.125
    rates += [measure_rate(loaded), measure_rate(model)]
    assert_close(rates, [0, 0.01, 0.02, 0.001, 0.002, 0.25, 0.125], 1e-6)


def test_xla_is_disabled_for_layer_created_in_build():
    class Ranker(keras.Model):
        def build(self, input_shape):
            self.embedding = mx_rec.keras.Embedding(1, "sum")

        def call(self, ids):
            return self.embedding(ids)

    trained = Ranker()
    predicting = Ranker()
    for model in (trained, predicting):
        model.compile("sgd", "mse", jit_compile=True)  # what "auto" becomes on a host with a GPU
    trained.fit(np.arange(5)[:, None], np.ones(5), batch_size=3, verbose=0)
    assert trained.embedding.table.size() == 5 and not trained.jit_compile
    assert predicting.predict(np.arange(5)[:, None], verbose=0).shape == (5, 1)


def test_layer_in_keras_2_model_raises():
    legacy_keras = pytest.importorskip("tf_keras")
    layer = mx_rec.keras.Embedding(1)
    for call in (lambda: legacy_keras.layers.Lambda(layer)(tf.constant([1])), lambda: layer(legacy_keras.Input(()))):
        with pytest.raises(TypeError, match="Keras 2"):
            call()


def test_evict_timer_survives_load_and_runs_before_checkpoint(tmp_path):
    layer, model = build_one_layer_model(access_and_evict_config={"eviction_threshold": 1})
    model.compile("sgd", "mse", run_eagerly=True)
    options = {"batch_size": 1, "shuffle": False, "verbose": 0}
    model.fit(np.arange(4), np.ones(4), callbacks=[mx_rec.keras.Evict()], **options)
    layer.table.last_eviction_time -= 2 * 86400
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "last.weights.h5", save_weights_only=True, save_freq=1)
    loaded.fit(np.array([9]), np.ones(1), callbacks=[checkpoint, mx_rec.keras.Evict()], **options)
    assert layer.table.size() == 4
    model.load_weights(tmp_path / "last.weights.h5")
    assert layer.table.items()[0].tolist() == [9]


def test_save_removes_abandoned_directory_and_keeps_live_one(tmp_path):
    _, model = build_one_layer_model()
    with staging.create_temporary_directory(str(tmp_path)) as live_directory:
        abandoned_directory = tmp_path / ".saving-0123456789abcdef"
        abandoned_directory.mkdir()
        (abandoned_directory / "model.keras").write_bytes(b"truncated")
        model.save(tmp_path / "model.keras")
        assert os.path.isdir(live_directory) and not abandoned_directory.exists()
    assert os.listdir(tmp_path) == ["model.keras"]


def test_average_pooling_of_only_padding_returns_zeros_and_histograms_skip_table(tmp_path):
    embedding = mx_rec.keras.Embedding(2, optimizer="sgd", learning_rate=0.0, embeddings_initializer="ones")
    layers = [embedding, keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1, kernel_initializer="ones")]
    model = keras.Sequential([keras.Input((2,), dtype="int64"), *layers])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    ids = np.array([[5, -1], [-1, -1]])
    callback = keras.callbacks.TensorBoard(str(tmp_path), histogram_freq=1, write_graph=False)
    assert model.fit(ids, np.zeros(2), verbose=0, callbacks=[callback]).history["loss"] == [2]
    assert model(ids).numpy().tolist() == [[2], [0]]


def test_default_learning_rate_after_load_with_new_optimizer_is_reset(tmp_path):
    model = keras.Sequential([keras.Input((1,), dtype="int64"), mx_rec.keras.Embedding(1, "sum")])
    model.compile(keras.optimizers.SGD(0.5), "mse")
    data = np.ones((1, 1), np.int64), np.ones(1)
    model.fit(*data, verbose=0, callbacks=[keras.callbacks.LearningRateScheduler(lambda epoch: 0.125)])
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras", compile=False)
    loaded.compile(keras.optimizers.SGD(0.125), "mse")
    loaded.fit(*data, verbose=0)
    assert float(loaded.layers[0].learning_rate) == pytest.approx(0.001)


# The tests below freeze the names that files store. Changing an expected value breaks files that users have saved.


def test_saved_config_names_resolvable_modules_and_classes():
    from mx_rec.keras.masking import PaddingMask

    expected = [
        (mx_rec.keras.Embedding(2), "mx_rec.keras.embedding", "Embedding"),
        (mx_rec.keras.DistributedOptimizer("sgd"), "mx_rec.keras.optimizer", "DistributedOptimizer"),
        (PaddingMask("int64", [0], False), "mx_rec.keras.masking", "PaddingMask"),
    ]
    for instance, module_name, class_name in expected:
        config = keras.saving.serialize_keras_object(instance)
        assert (config["module"], config["class_name"]) == (module_name, class_name)
        assert config["registered_name"] == f"mx_rec>{class_name}"
        assert getattr(importlib.import_module(module_name), class_name) is type(instance)
        assert type(keras.saving.deserialize_keras_object(config)) is type(instance)
    assert list(expected[1][0].get_config()) == ["optimizer", "name"]
    assert list(expected[2][0].get_config()) == ["key_dtype", "padding_keys", "is_pooled", "name"]


def test_layer_config_has_frozen_keys_and_values():
    layer = mx_rec.keras.Embedding(2, "sum", name="users", policy=[mx_rec.KeyLimit(9)], row_dtype=tf.bfloat16)
    config = layer.get_config()
    assert config.pop("dtype")["config"]["name"] == "float32"
    assert config.pop("embeddings_initializer")["class_name"] == "RandomUniform"
    assert config == {
        "name": "users",
        "trainable": True,
        "dim": 2,
        "combiner": "sum",
        "optimizer": "adam",
        "learning_rate": None,
        "optimizer_options": None,
        "access_and_evict_config": None,
        "serving_default_value": None,
        "mask_zero": False,
        "mask_padding": True,
        "policy": [{"policy": "KeyLimit", "max_keys": 9, "order": "lru"}],
        "row_dtype": "bfloat16",
    }


def test_policy_config_has_frozen_names_and_round_trips():
    from mx_rec.keras.serialization import deserialize_table_options, serialize_table_option

    policies = [mx_rec.ShowClick(1.0, 2.0, 3.0, 0.25, 0.5), mx_rec.KeyLimit(9, "lfu"), mx_rec.BloomFilter(64)]
    stored = serialize_table_option(policies)
    assert stored == [
        {
            "policy": "ShowClick",
            "alpha": 1.0,
            "beta": 2.0,
            "admit_threshold": 3.0,
            "evict_percentage": 0.25,
            "score_decay": 0.5,
        },
        {"policy": "KeyLimit", "max_keys": 9, "order": "lfu"},
        {"policy": "BloomFilter", "keys": 64},
    ]
    loaded = deserialize_table_options({"policy": stored})["policy"]
    assert loaded == policies and list(map(type, loaded)) == list(map(type, policies))
    assert [len(config) - 1 for config in stored] == [len(policy) for policy in policies]  # every field is stored


def test_table_options_cover_parameters_of_create_table():
    from mx_rec.keras.serialization import TABLE_OPTIONS

    assert set(inspect.signature(mx_rec.create_table).parameters) - {"dim", "name", "emb_initializer"} == TABLE_OPTIONS


def test_saved_weights_and_object_checkpoint_have_frozen_names(tmp_path):
    layer = mx_rec.keras.Embedding(2)
    optimizer = mx_rec.keras.DistributedOptimizer("sgd")
    apply_step(layer, optimizer, [1])
    assert [weight.name for weight in layer.weights] == ["table"]
    store = {}
    layer.save_own_variables(store)
    assert sorted(re.sub("^[0-9a-f]{16}", "ID", name) for name in store) == [
        "ID-0-0.rows 00000000",
        "followed_rate",
        "manifest.json 00000000",
        "model_rates",
        "optimizer_0",
        "optimizer_1",
        "rate",
        "steps",
    ]
    prefix = tf.train.Checkpoint(layer=layer, optimizer=optimizer).write(tmp_path / "model")
    paths = [name.partition("/.ATTRIBUTES")[0] for name, _ in tf.train.list_variables(prefix)]
    assert [path for path in paths if path.startswith("layer/")] == [
        "layer/_trainer/followed_rate",
        "layer/_trainer/optimizer/beta1_power",
        "layer/_trainer/optimizer/beta2_power",
        "layer/_trainer/rate",
        "layer/_trainer/steps",
        "layer/_weight",
        "layer/table",
    ]
    assert "optimizer/inner_optimizer/_iterations" in paths
