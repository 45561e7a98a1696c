"""Estimators on real ranks, where TensorFlow has them."""

import argparse
import os
import time

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from helpers import build_loss, create_dataset, create_optimizer, create_test_table
from npu_bridge import npu_init as npu
from reference import assert_close
from workloads import create_reference, train_reference

import mx_rec
from mx_rec.tf.internals.estimators import HAS_ESTIMATORS

pytestmark = [
    pytest.mark.all_versions,
    pytest.mark.skipif(not HAS_ESTIMATORS, reason="Estimators ended with TensorFlow 2.15"),
]

BATCHES = np.random.RandomState(0).randint(30, size=(2, 12, 4))  # [rank, step, id]
training_tables = {}  # the latest training table of each program, by name


def model_fn(features, labels, mode, params):
    table = create_test_table(name=params.name)
    is_train = mode == "train"
    weight = tf.get_variable("weight", initializer=1.0 + mx_rec.get_rank_id())
    if params.spec is None:
        rows = mx_rec.sparse_lookup(table, features["ids"], is_train=is_train, modify_graph=True)
    else:
        rows = mx_rec.sparse_lookup(table, params.spec, is_train=is_train)
    loss = build_loss(features["ids"], rows)
    train = None
    if is_train:
        training_tables[params.name] = table
        sparse_update = create_optimizer().minimize(loss)
        with tf.control_dependencies([sparse_update]):
            train = tf.group(weight.assign_add(1), tf.train.get_global_step().assign_add(1))
    return npu.NPUEstimatorSpec(mode, {"rows": rows, "weighted": rows * weight}, loss, train)


class EstimatorProgram:
    def __init__(self, name, directory, uses_spec=False, warm_start_from=None, **config):
        self.spec = mx_rec.FeatureSpec("ids", table_name=name) if uses_spec else None
        self.hooks = [mx_rec.GraphModifierHook(modify_graph=not uses_spec)]
        self.name = name
        config = npu.NPURunConfig(
            model_dir=directory and str(directory),
            iterations_per_loop=10,
            precision_mode="allow_mix_precision",
            **config,
        )
        params = argparse.Namespace(name=name, spec=self.spec)
        self.estimator = npu.NPUEstimator(model_fn, config=config, params=params, warm_start_from=warm_start_from)

    def create_input_fn(self, batches):
        def input_fn(mode):
            dataset = create_dataset(batches).map(lambda ids: ({"ids": ids}, ids))
            if self.spec is None:
                return dataset
            return dataset.map(mx_rec.get_asc_insert_func(self.spec, is_training=mode == "train"))

        return input_fn

    def train(self, batches):
        self.estimator.train(self.create_input_fn(batches), self.hooks)
        return self

    def predict(self, batches):
        predictions = self.estimator.predict(self.create_input_fn(batches), hooks=self.hooks)
        return np.array([prediction["rows"] for prediction in predictions])

    @property
    def items(self):
        return training_tables[self.name].items()


def create_trained_reference(rank_count, step_count):
    reference = create_reference()
    for step in BATCHES[:rank_count, :step_count].swapaxes(0, 1):
        train_reference(reference, step)
    return reference


def build_serving_inputs():
    return tf.estimator.export.build_raw_serving_input_receiver_fn({"ids": tf.placeholder(tf.int64, [None])})()


def run_exported_model(directory, ids):
    with tf.Graph().as_default() as graph, tf.Session() as session:
        signature = tf.saved_model.load(session, ["serve"], directory).signature_def["serving_default"]
        assert not [op for op in graph.get_operations() if op.type.startswith("MxRec")]
        return session.run(signature.outputs["weighted"].name, {signature.inputs["ids"].name: ids})


@pytest.mark.parametrize(
    ("runner_name", "rank_count", "uses_spec"),
    [("run_on_ranks", 1, True), ("run_on_ranks", 2, False), ("run_on_device_ranks", 2, True)],
)
def test_estimator_train_evaluate_predict_and_export_match_reference(
    request, tmp_path, runner_name, rank_count, uses_spec
):
    def run_rank(rank):
        program = EstimatorProgram("estimated", tmp_path / f"model_dir_rank{rank}", uses_spec)
        program.train(BATCHES[rank, :5]).train(BATCHES[rank, 5:8])
        metrics = program.estimator.evaluate(program.create_input_fn(BATCHES[rank, 8 : 9 + rank]), hooks=program.hooks)
        predictions = program.predict(BATCHES[rank, 10 + rank :])
        export_directory = program.estimator.export_saved_model(str(tmp_path / "export"), build_serving_inputs)
        return program.items, metrics["global_step"], predictions, export_directory

    results = request.getfixturevalue(runner_name)(rank_count, run_rank)
    reference = create_trained_reference(rank_count, 8)
    reference.assert_items_match(*(result[0] for result in results))
    for rank, (_, step, predictions, export_directory) in enumerate(results):
        assert_close(predictions, reference.look_up(BATCHES[rank, 10 + rank :].ravel(), is_train=False))
        assert step == 8 and [os.fsdecode(export_directory)] == [str(path) for path in (tmp_path / "export").iterdir()]
    assert_close(
        run_exported_model(export_directory, np.arange(40)), 9 * reference.look_up(np.arange(40), is_train=False)
    )
    assert sorted(os.listdir(export_directory)) == [b"saved_model.pb", b"variables"]
    suffixes = {path.name.rpartition("_")[2] for path in (tmp_path / "model_dir_rank0").glob("events.*")}
    assert suffixes == {f"rank{rank}" for rank in range(rank_count)}


@pytest.mark.slow(sample_every=2)
@pytest.mark.parametrize(
    ("runner_name", "throttle"), [("run_on_ranks", 0), ("run_on_ranks", 1), ("run_on_device_ranks", 0)]
)
def test_train_and_evaluate_called_repeatedly_matches_reference(request, tmp_path, runner_name, throttle):
    class DelayHook(tf.train.SessionRunHook):
        def end(self, session):  # delays rank 1's evaluation, so that the ranks' throttle timers may disagree
            time.sleep(throttle * mx_rec.get_rank_id())

    def run_rank(rank):
        program = EstimatorProgram(f"alternating_{throttle}", tmp_path, save_checkpoints_steps=2)
        steps = []
        for first_step in (0, 6):
            train_spec = tf.estimator.TrainSpec(
                program.create_input_fn(BATCHES[rank, first_step:]), first_step + 6, program.hooks
            )
            exporter = tf.estimator.FinalExporter("final", build_serving_inputs)
            eval_spec = tf.estimator.EvalSpec(
                program.create_input_fn(BATCHES[rank]),
                3,
                None,
                [*program.hooks, DelayHook()],
                exporter,
                throttle_secs=throttle,
            )
            metrics, exports = tf.estimator.train_and_evaluate(program.estimator, train_spec, eval_spec)
            steps.append(metrics["global_step"])
        return program.items, steps, exports[0]

    results = request.getfixturevalue(runner_name)(2, run_rank)
    reference = create_trained_reference(2, 12)
    reference.assert_items_match(*(items for items, _, _ in results))
    assert [steps for _, steps, _ in results] == [[6, 12]] * 2
    assert_close(run_exported_model(results[1][2], [1, 2]), 13 * reference.look_up([1, 2], is_train=False))


def test_evaluation_of_older_checkpoint_in_listener_keeps_training_table(run_on_ranks, tmp_path):
    def run_rank(rank):
        program = EstimatorProgram("with_listener", tmp_path, save_checkpoints_steps=2).train(BATCHES[0, :2])

        class Listener(tf.train.CheckpointSaverListener):
            def after_save(self, session, step):
                if step > 2:
                    program.estimator.evaluate(
                        program.create_input_fn(BATCHES[0]), checkpoint_path=f"{tmp_path}/model.ckpt-2"
                    )

        program.estimator.train(program.create_input_fn(BATCHES[0, 2:6]), saving_listeners=[Listener()])
        return program.items

    create_trained_reference(1, 6).assert_items_match(*run_on_ranks(1, run_rank))


@pytest.mark.parametrize("selection", ["everything", "dense", "table", "lists"])
def test_warm_start_selects_tables_like_variables(run_on_ranks, tmp_path, selection):
    name = f"warm_{selection}"
    first_directory = str(tmp_path / "first")
    second_directory = str(tmp_path / "second")

    def warm_start(rank):
        settings = {
            "everything": first_directory,
            "dense": tf.estimator.WarmStartSettings(first_directory, "wei.*"),
            "table": tf.estimator.WarmStartSettings(first_directory, [name + "_new"], None, {name + "_new": name}),
            "lists": tf.estimator.WarmStartSettings([second_directory, first_directory], [".*", [name]]),
        }
        table_name = name + "_new" if selection == "table" else name
        program = EstimatorProgram(table_name, None, warm_start_from=settings[selection]).train([])
        return program.items, program.estimator.get_variable_value("weight")

    run_on_ranks(1, lambda rank: EstimatorProgram(name, first_directory).train(BATCHES[0, :3]).name)
    run_on_ranks(1, lambda rank: EstimatorProgram(name, second_directory).train(BATCHES[0, 3:4]).name)
    results = run_on_ranks(2, warm_start)
    create_trained_reference(1, 0 if selection == "dense" else 3).assert_items_match(*(items for items, _ in results))
    assert [weight for _, weight in results] == [{"table": 1, "lists": 2}.get(selection, 4)] * 2
