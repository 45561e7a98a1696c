"""The TensorBoard metrics, the log summary and the projector files."""

import re

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from helpers import build_loss, create_iterator, create_optimizer, create_test_table
from workloads import capture_log

import mx_rec


def read_scalars(directory):
    metrics = {}
    for path in directory.glob("events.*"):
        for event in tf.train.summary_iterator(str(path)):
            for value in event.summary.value:
                metrics.setdefault(value.tag, {})[event.step] = value.simple_value
    return metrics


@pytest.mark.all_versions
@pytest.mark.parametrize(("fixture_name", "rank_count"), [("run_on_ranks", 1), ("run_on_device_ranks", 2)])
def test_tensorboard_hook_writes_table_metrics_and_projector_rows(request, tmp_path, fixture_name, rank_count):
    def train(rank):
        tiers = {"device_vocabulary_size": 4, "host_vocabulary_size": 4, "ssd_vocabulary_size": 99}
        tiered = create_test_table(name="tiered", ssd_data_path=tmp_path, **tiers)
        replicated = create_test_table(2, name="replicated", is_dp=True)
        ids, _ = create_iterator([[step, step, step, 2 * step + 100] for step in range(25)])
        config = {"access_threshold": 3, "eviction_threshold": 12}
        tiered_rows = mx_rec.sparse_lookup(tiered, ids, access_and_evict_config=config)
        loss = build_loss(ids, tiered_rows) + build_loss(ids, mx_rec.sparse_lookup(replicated, ids))
        train_op = create_optimizer().minimize(loss, tf.train.create_global_step())
        hooks = [mx_rec.GraphModifierHook(), mx_rec.EvictHook(True, evict_step_interval=20)]
        hooks.append(mx_rec.TensorBoardHook(tmp_path, every_steps=10, projector_rows=6))
        with capture_log() as log, tf.train.MonitoredTrainingSession(hooks=hooks) as session:
            while not session.should_stop():
                session.run(train_op)
        return log, replicated.get(range(200))

    log, rows = request.getfixturevalue(fixture_name)(rank_count, train)[0]
    metrics = read_scalars(tmp_path / "mx_rec")
    assert metrics["keys/replicated/all"] == {10: 20, 20: 40, 25: 50}
    assert metrics["keys/tiered/all"] == {10: 10, 20: 12, 25: 17}
    assert metrics["admission_and_eviction/tiered/evicted"][25] == 8 and metrics["keys/tiered/waiting"][10] == 10
    assert metrics["keys/tiered/host"][25] + metrics["keys/tiered/ssd"][25] == 17
    assert metrics["keys/tiered/ssd"][25]
    assert set(metrics["duplicate_share/tiered"].values()) == {0.5}
    stages = {tag.split("/")[1] for tag in metrics if tag.startswith("milliseconds_per_step/")}
    assert stages >= {"whole_step", "waiting_for_batches", "prepare", "fetch", "update"}
    two_device_tags = {"imbalance/time", "imbalance/tiered/keys", "hit_rate/tiered/device", "bytes/tiered/device"}
    assert two_device_tags & set(metrics) == (two_device_tags if rank_count > 1 else set())
    assert "bytes/tiered/ssd" in metrics
    assert re.match(r"25 steps took [\d.]+ ms each", log[-1]) and "waiting for batches" in log[-1]
    keys = np.loadtxt(str(tmp_path / "mx_rec" / "replicated-keys.tsv"), np.int64)
    np.testing.assert_allclose(np.loadtxt(str(tmp_path / "mx_rec" / "replicated-rows.tsv")), rows[keys], rtol=1e-5)
    assert len(set(keys)) == 6
    assert "replicated-rows.tsv" in (tmp_path / "mx_rec" / "projector_config.pbtxt").read_text()
