"""An Estimator's metrics cover all ranks' examples, and all ranks make the same decisions from them."""

import os
import time

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from helpers import create_dataset, create_test_table

import mx_rec
from mx_rec.tf.internals.estimators import HAS_ESTIMATORS

pytestmark = [
    pytest.mark.all_versions,
    pytest.mark.skipif(not HAS_ESTIMATORS, reason="Estimators ended with TensorFlow 2.15"),
]

BATCHES = np.random.RandomState(0).randint(20, size=(2, 4, 5))  # [rank, step, id]


def build_metrics(ids):
    labels = tf.cast(ids % 3 < 1, tf.float32)
    scores = tf.cast(ids, tf.float32) / 20
    largest, offset_count, reduced_count, local_count = (
        tf.Variable(np.int64(initial_value), False, [tf.GraphKeys.LOCAL_VARIABLES]) for initial_value in (-1, 100, 0, 0)
    )
    keras_mean = tf.keras.metrics.Mean()
    keras_mean.update_state(scores)
    count = tf.size(ids, out_type=tf.int64)
    return {
        "auc": tf.metrics.auc(labels, scores, num_thresholds=41),
        "keras_mean": keras_mean,
        "largest": (tf.identity(largest), largest.assign(tf.maximum(largest, tf.reduce_max(ids)))),
        "offset_count": (tf.identity(offset_count), offset_count.assign_add(count)),
        "count_reduced_each_step": (tf.identity(reduced_count), reduced_count.assign_add(mx_rec.allreduce(count))),
        "count_reduced_at_end": (mx_rec.allreduce(local_count), local_count.assign_add(count)),
    }


def build_moving_average(ids):
    average = tf.Variable(0.0, False, [tf.GraphKeys.LOCAL_VARIABLES])
    increment = (tf.reduce_mean(tf.cast(ids, tf.float32)) - average) / 2
    return {"moving_average": (tf.identity(average), average.assign_add(increment))}


def create_estimator(directory, metrics_builder, **config):
    """The loss is the mean id plus the distance of the global step from 4."""

    def model_fn(features, mode):
        rows = mx_rec.sparse_lookup(create_test_table(name="evaluated"), features["ids"], is_train=False)
        step = tf.train.get_global_step()
        loss = 0 * tf.reduce_sum(rows) + tf.reduce_mean(tf.cast(features["ids"], tf.float32))
        loss += tf.cast(tf.abs(step - 4), tf.float32)
        metrics = metrics_builder(features["ids"]) if mode == "eval" else None
        return tf.estimator.EstimatorSpec(mode, {"rows": rows}, loss, step.assign_add(1), metrics)

    return tf.estimator.Estimator(model_fn, str(directory), tf.estimator.RunConfig(**config))


def create_input_fn(batches, repeat_count=1):
    return lambda: create_dataset(batches).repeat(repeat_count).map(lambda ids: {"ids": ids})


@pytest.mark.parametrize(("batch_counts", "steps"), [((2, 4), None), ((0, 3), None), ((4, 1), 3)])
def test_evaluate_on_uneven_data_matches_the_union_of_the_batches(run_on_ranks, tmp_path, batch_counts, steps):
    def evaluate(rank):
        input_fn = create_input_fn(BATCHES[rank, : batch_counts[rank]])
        return create_estimator(tmp_path, build_metrics).evaluate(input_fn, steps)

    ids = np.concatenate([BATCHES[rank, :count][:steps].ravel() for rank, count in enumerate(batch_counts)])
    positives = ids[ids % 3 == 0, None]
    negatives = ids[ids % 3 != 0]
    first, second = run_on_ranks(2, evaluate)
    assert first == second
    expected = {
        "auc": np.mean((positives > negatives) + (positives == negatives) / 2),
        "keras_mean": ids.mean() / 20,
        "largest": ids.max(),
        "offset_count": 100 + ids.size,
        "count_reduced_each_step": ids.size,
        "count_reduced_at_end": ids.size,
        "loss": ids.mean() + 4,
        "global_step": 0,
    }
    assert first == pytest.approx(expected, abs=1e-5)


def test_evaluate_with_a_metric_that_depends_on_batch_order_raises(run_on_ranks, tmp_path):
    def evaluate(rank):
        with pytest.raises(RuntimeError, match=r"metrics \['moving_average'\] differ between ranks"):
            create_estimator(tmp_path, build_moving_average).evaluate(create_input_fn(BATCHES[rank]))

    run_on_ranks(2, evaluate)


@pytest.mark.parametrize("period", [{"run_every_secs": None, "run_every_steps": 1}, {"run_every_secs": 0.001}])
def test_early_stopping_decided_by_one_rank_stops_all_in_the_same_step(run_on_ranks, tmp_path, period):
    def train(rank):
        estimator = create_estimator(tmp_path, None)
        decisions = iter([False, False, rank == 1])
        hook = tf.estimator.experimental.make_early_stopping_hook(estimator, lambda: next(decisions), **period)
        steps = []

        class StepCounter(tf.train.SessionRunHook):
            def before_run(self, run_context):
                steps.append(None)
                time.sleep(0.002)

        estimator.train(create_input_fn(BATCHES[rank], 50), [StepCounter(), hook])
        return len(steps)

    assert run_on_ranks(2, train) == [3, 3]


def test_train_and_evaluate_exports_the_best_model_and_stops_early(run_on_ranks, tmp_path):
    def get_serving_inputs():
        return tf.estimator.export.build_raw_serving_input_receiver_fn({"ids": tf.placeholder(tf.int64, [None])})()

    def train(rank):
        estimator = create_estimator(tmp_path, lambda _: {}, save_checkpoints_steps=2)
        stop = tf.estimator.experimental.stop_if_no_decrease_hook(
            estimator, "loss", 2, run_every_secs=None, run_every_steps=1
        )
        exporter = tf.estimator.BestExporter("best", get_serving_inputs, exports_to_keep=1)
        tf.estimator.train_and_evaluate(
            estimator,
            tf.estimator.TrainSpec(create_input_fn(BATCHES[rank], 10), 40, [stop]),
            tf.estimator.EvalSpec(create_input_fn(BATCHES[rank, rank:]), exporters=exporter, throttle_secs=0),
        )
        return estimator.get_variable_value("global_step")

    first, second = run_on_ranks(2, train)
    assert first == second and first in (6, 7)
    assert len(os.listdir(tmp_path / "export" / "best")) == 1
