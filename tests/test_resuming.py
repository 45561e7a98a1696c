"""Jobs that are saved, and resumed in other processes."""

import os
import time
import types
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from cluster import Cluster
from grids import parametrize_grid
from helpers import (
    build_loss,
    build_training,
    convert_to_bytes,
    create_dataset,
    create_iterator,
    create_optimizer,
    create_test_table,
    open_session,
    run_to_end,
)
from policy_jobs import JobConfig, assert_job_matches_reference, run_job
from saving import CheckpointModel, read_table_contents
from workloads import EDGE_CASE_KEYS, OPTIMIZERS, POLICIES, generate_examples

import mx_rec
from mx_rec.storage.batch_plan import compute_key_owners

STEP_COUNT = 12
BATCH_SIZE = 6
RESUME_STEP = 6  # an eviction pass is due at this step, and the saver hook runs first


def create_job_config(policy, rank_count, name):
    examples = generate_examples(len(policy), 1, STEP_COUNT, BATCH_SIZE, [*range(-1, 25), *EDGE_CASE_KEYS])[0]
    optimizer = sorted(OPTIMIZERS)[list(POLICIES).index(policy) % len(OPTIMIZERS)]
    by_rank = examples.reshape(STEP_COUNT, rank_count, BATCH_SIZE // rank_count, -1).swapaxes(0, 1)
    return JobConfig(POLICIES[policy], optimizer, (3, 8), 3, 0, by_rank, name=name)


@parametrize_grid([("admission_and_expiry", True)], policy=POLICIES, is_incremental=[False, True])
def test_resumed_job_is_bit_identical_to_an_uninterrupted_one(
    run_on_ranks, run_on_new_ranks, tmp_path, policy, is_incremental
):
    policy_index = list(POLICIES).index(policy)
    rank_count = 1 + (policy_index + is_incremental) % 3
    job = create_job_config(policy, rank_count, f"resumed_{policy}_{is_incremental}")
    expected = run_on_ranks(rank_count, run_job, job._replace(name=""), None)
    first_job = job._replace(host_rows=policy_index % 2 * 5)
    before = run_on_ranks(rank_count, run_job, first_job, 4, 0, RESUME_STEP, str(tmp_path), is_incremental)
    directory_prefix = "delta-sparse" if is_incremental else "sparse"
    assert (tmp_path / f"{directory_prefix}-model.ckpt-{RESUME_STEP}").is_dir()
    second_job = job._replace(host_rows=policy_index % 3)
    after = run_on_new_ranks(rank_count, run_job, second_job, 4, RESUME_STEP, None, str(tmp_path), is_incremental)
    combined = [(first[0][:RESUME_STEP] + second[0], second[1]) for first, second in zip(before, after)]
    assert convert_to_bytes(combined) == convert_to_bytes(expected)
    assert_job_matches_reference(job, combined)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "saving", "restoring"),
    [
        ("all_at_once", ("run_on_ranks", 3), ("run_on_device_ranks", 2)),
        ("admission_and_expiry", ("run_on_device_ranks", 1), ("run_on_ranks", 3)),
        ("show_click", ("run_on_device_ranks", 2), ("run_on_device_ranks", 1)),
        ("none", ("run_on_device_ranks", 2), ("run_on_ranks", 3)),
    ],
)
@pytest.mark.parametrize("is_incremental", [False, True], ids=["full", "deltas"])
def test_resumed_job_with_other_ranks_placement_and_tiers_matches_reference(
    request, tmp_path, policy, saving, restoring, is_incremental
):
    name = f"moved_{policy}_{is_incremental}"
    save_fixture, save_rank_count = saving
    restore_fixture, restore_rank_count = restoring
    first_job = create_job_config(policy, save_rank_count, name)._replace(device_rows=20, host_rows=4)
    run_first_job = request.getfixturevalue(save_fixture)
    run_first_job(save_rank_count, run_job, first_job, 4, 0, RESUME_STEP, str(tmp_path), is_incremental)
    job = create_job_config(policy, restore_rank_count, name)._replace(device_rows=9)
    run_second_job = request.getfixturevalue(restore_fixture)
    results = run_second_job(restore_rank_count, run_job, job, 4, RESUME_STEP, None, str(tmp_path), is_incremental)
    assert_job_matches_reference(job, results, first_step=RESUME_STEP)


@pytest.mark.slow
def test_resharding_from_4_to_3_to_1_to_5_ranks_keeps_all_state(run_on_ranks, tmp_path):
    def restore_and_save(rank, step):
        tiers = {"host_vocabulary_size": 200, "ssd_vocabulary_size": 10**6, "ssd_data_path": tmp_path / "ssd"}
        model = CheckpointModel(thresholds={"access_threshold": 2, "eviction_threshold": 50}, dim=64, **tiers)
        if step:
            model.restore(tmp_path / f"model-{step - 1}")
        else:
            model.train_on_keys(*np.random.RandomState(rank).randint(-4000, 4000, (10, 400)), EDGE_CASE_KEYS)
        model.save(tmp_path, step)
        return model.contents, model.table.stats()["rows_on_ssd"], model.table.size()

    with Cluster(5) as cluster:
        results = [run_on_ranks(rank_count, restore_and_save, step) for step, rank_count in enumerate((4, 3, 1))]
        results.append(cluster.run(restore_and_save, 3))
    tables = [
        sorted(entry for contents, _, _ in rank_results for entry in contents.items()) for rank_results in results
    ]
    assert len(tables[0]) > 6000 and all(table == tables[0] for table in tables)
    for rank_results in results:
        for rank, (contents, ssd_row_count, size) in enumerate(rank_results):
            assert (compute_key_owners(np.array(list(contents)), len(rank_results)) == rank).all()
            assert size / 2 < ssd_row_count < size


def test_save_after_uneven_end_of_data_restores(run_on_ranks, tmp_path):
    def run_rank(rank):
        ids, iterator_initializer = create_iterator([[rank, 10 + step] for step in range((5, 7, 3)[rank])])
        table = create_test_table()
        _, train_op = build_training(table, ids)
        saver = tf.train.Saver()
        with open_session(iterator_initializer) as session:
            run_to_end(session, train_op)
            keys, rows = table.items()
            saver.restore(session, saver.save(session, tmp_path / "model"))
        assert np.array_equal(table.items()[1], rows)
        return keys.tolist()

    assert sorted(key for keys in run_on_ranks(3, run_rank) for key in keys) == [0, 1, 2, 10, 11, 12]


@pytest.mark.all_versions
def test_saver_hook_with_a_time_interval_saves_in_the_same_step_on_all_ranks(run_on_ranks, tmp_path):
    def run_rank(rank):
        rows = mx_rec.sparse_lookup(create_test_table(), tf.constant([1, 2, 3]))
        step = tf.train.create_global_step()
        saved_steps = []
        train_op = mx_rec.adagrad.create_hash_optimizer().minimize(tf.reduce_sum(rows), step)

        class Listener(tf.train.CheckpointSaverListener):
            def after_save(self, session, global_step_value):
                saved_steps.append(global_step_value)

        # The ranks' local timers would disagree.
        hook = tf.train.CheckpointSaverHook(
            str(tmp_path), 0.1 + 100 * rank, listeners=[Listener()], saver=tf.train.Saver()
        )
        with tf.train.MonitoredSession(hooks=[hook]) as session:
            for _ in range(40):
                time.sleep(0.02)
                session.run(train_op)
        return saved_steps

    first, second = run_on_ranks(2, run_rank)
    assert first == second and len(first) > 3 and first[-1] == 40


@pytest.mark.all_versions
def test_saver_hook_after_a_restore_does_not_rewrite_the_checkpoint(graph, tmp_path):
    build_training(create_test_table(), np.array([1]))
    tf.train.create_global_step()
    manifests = []
    for _ in range(2):
        with tf.train.MonitoredTrainingSession(checkpoint_dir=str(tmp_path)):
            manifests.append((tmp_path / "sparse-model.ckpt-0" / "manifest.json").read_text())
    assert manifests[0] == manifests[1]


@pytest.mark.all_versions
def test_saver_hook_with_delta_interval_and_due_time_writes_deltas_and_full_saves(graph, tmp_path, monkeypatch):
    settings = {"is_incremental_checkpoint": True, "save_delta_checkpoints_secs": 100, "save_checkpoint_due_time": 250}
    for name, value in settings.items():
        monkeypatch.setattr(mx_rec.ConfigInitializer.get_instance(), name, value)
    rows = mx_rec.sparse_lookup(create_test_table(), tf.constant([1]))
    step = tf.train.create_global_step()
    train_op = mx_rec.adagrad.create_hash_optimizer().minimize(tf.reduce_sum(rows), step)
    now = [0]
    for module in ("mx_rec.distributed.timer", "mx_rec.tf.saving.schedule", "mx_rec.checkpoint.save"):
        monkeypatch.setattr(f"{module}.time", types.SimpleNamespace(time=lambda: now[0], monotonic=lambda: now[0]))
    with tf.train.MonitoredTrainingSession(checkpoint_dir=str(tmp_path), save_checkpoint_steps=1000) as session:
        for _ in range(8):
            now[0] += 60
            session.run(train_op)
    saves = sorted((path.name[-1], path.name.startswith("delta")) for path in tmp_path.glob("*sparse-*"))
    assert saves == [("0", False), ("2", True), ("4", True), ("6", False), ("8", True)]


@pytest.mark.all_versions
@pytest.mark.skipif(not tf.__version__.startswith("1."), reason="current TensorFlow has no Estimators")
def test_estimator_with_deltas_resumes_from_them(run_on_ranks, run_on_new_ranks, tmp_path):
    def run_rank(rank, name, first_step, stop_step):
        tables = []

        def build_model(features, mode):
            tables.append(create_test_table(name=name))
            rows = mx_rec.sparse_lookup(tables[-1], features, access_and_evict_config={"eviction_threshold": 3})
            loss = build_loss(features, rows)
            return tf.estimator.EstimatorSpec(
                mode, loss=loss, train_op=create_optimizer().minimize(loss, tf.train.get_global_step())
            )

        config = mx_rec.ConfigInitializer.get_instance()
        config.is_incremental_checkpoint = True
        config.save_checkpoint_due_time = 10**6
        estimator = tf.estimator.Estimator(
            build_model, str(tmp_path / name), tf.estimator.RunConfig(save_checkpoints_steps=2)
        )
        batches = [[step, step + 1 + rank, 100] for step in range(first_step, stop_step)]
        hooks = [mx_rec.GraphModifierHook(), mx_rec.EvictHook(True, evict_step_interval=4)]
        estimator.train(lambda: create_dataset(batches), hooks)
        config.is_incremental_checkpoint = False
        return read_table_contents(tables[-1])

    run_on_ranks(2, run_rank, "estimated", 0, 8)
    assert (tmp_path / "estimated" / "delta-sparse-model.ckpt-8").is_dir()
    resumed = run_on_new_ranks(2, run_rank, "estimated", 8, 11)
    assert any(resumed) and resumed == run_on_ranks(2, run_rank, "estimated_uninterrupted", 0, 11)


def test_checkpoint_error_on_one_rank_raises_on_all_and_training_continues(run_on_ranks, tmp_path):
    def run_rank(rank):
        model = CheckpointModel().train_on_keys(range(10))
        with pytest.raises(mx_rec.CheckpointError, match="same path on all ranks"):
            model.save(tmp_path / str(rank))
        (tmp_path / f"disk{rank}").mkdir()
        working_directory = os.getcwd()
        os.chdir(str(tmp_path / f"disk{rank}"))
        with pytest.raises(mx_rec.CheckpointError, match="directory that all ranks share"):
            model.save(Path("run"))
        os.chdir(working_directory)
        prefix = model.save(tmp_path)
        before = model.contents
        if rank == 1:
            (path,) = tmp_path.glob("sparse-model/*-1.rows")
            path.write_bytes(path.read_bytes()[:-1] + b"\x55")
        with pytest.raises(mx_rec.CheckpointError, match=r"-1\.rows is damaged"):
            model.restore(prefix)
        assert model.contents == before
        return model.train_on_keys(range(20)).table.size()

    assert run_on_ranks(2, run_rank) == np.bincount(compute_key_owners(np.arange(20), 2)).tolist()
