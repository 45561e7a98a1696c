"""Device placement: rows are cached in a TensorFlow variable. The CPU substitutes for the accelerator."""

import concurrent.futures
import gc
import os
import resource
import time
import weakref

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from cluster import Cluster, run_python
from grids import parametrize_grid
from helpers import (
    build_loss,
    build_training,
    create_iterator,
    create_optimizer,
    create_test_table,
    open_session,
    run_to_end,
)
from reference import assert_close
from workloads import EDGE_CASE_KEYS, capture_log, create_reference, train_reference

import mx_rec

# Keys recur one to three steps later. Some batches have only cache hits, and some only misses.
RECURRING_BATCHES = [np.arange(40) + 40 * group for group in (0, 0, 1, 0, 2, 3, 1, 0, 4, 5, 6, 4, 2)]
RANDOM_BATCHES = list(np.random.RandomState(0).randint(300, size=(25, 80)))


def create_trained_reference(batches, dim=3, optimizer="adam"):
    reference = create_reference(dim, optimizer)
    for ids in batches:
        train_reference(reference, [ids])
    return reference


def build_fed_training(optimizer="adam", **table_options):
    """Returns a new table, a placeholder for ids, and the training op."""
    table = create_test_table(**table_options)
    ids = tf.placeholder(tf.int64, [None])
    return table, ids, build_training(table, ids, optimizer)[1]


@pytest.mark.slow
def test_lookup_optimizer_and_policy_tests_pass_with_device_placement():
    paths = [
        os.path.join(os.path.dirname(__file__), f"test_{name}.py") for name in ("lookup", "optimizers", "policies")
    ]
    result = run_python(
        "-m", "pytest", "-q", "--all", "-p", "no:cacheprovider", *paths, environment={"MXREC_DEVICE": "/CPU:0"}
    )
    assert result.returncode == 0, result.stdout[-6000:]


@pytest.mark.slow
@parametrize_grid([(40, 1)], device_rows=[2, 40, 100], rank_count=[1, 2])
def test_tables_of_mixed_tiers_and_dims_match_reference(run_on_device_ranks, tmp_path, rank_count, device_rows):
    ssd_options = {"host_vocabulary_size": 60, "ssd_vocabulary_size": 1000, "ssd_data_path": tmp_path}
    configs = [(3, {}), (8, {"host_vocabulary_size": 1000}), (3, ssd_options), (8, ssd_options), (1280, ssd_options)]
    batches = RECURRING_BATCHES + RANDOM_BATCHES

    def train_tables(rank):
        tables = [create_test_table(dim, device_vocabulary_size=device_rows, **options) for dim, options in configs]
        ids, initializer = create_iterator([batch[rank::rank_count] for batch in batches])
        train_ops = [build_training(table, ids)[1] for table in tables]
        mx_rec.modify_graph_and_start_emb_cache(depth=64)
        with open_session(initializer) as session:
            run_to_end(session, train_ops)
            assert {table.stats()["rows_on_device"] for table in tables} == {device_rows // rank_count}
            assert tables[-1].stats()["rows_on_ssd"] > 50
            return [table.items() for table in tables]

    for (dim, _), shards in zip(configs, zip(*run_on_device_ranks(rank_count, train_tables))):
        create_trained_reference(batches, dim).assert_items_match(*shards)


@pytest.mark.slow
@pytest.mark.parametrize("rank_count", [1, 2])
def test_separate_device_with_one_inter_op_thread_does_not_deadlock(rank_count):
    def train_table(rank):
        table = create_test_table(device_vocabulary_size=100, policy=mx_rec.KeyLimit(10**6))
        ids, initializer = create_iterator([batch[rank::rank_count] for batch in RANDOM_BATCHES])
        rows, train_op = build_training(table, ids)
        mx_rec.modify_graph_and_start_emb_cache()
        with open_session(initializer, device_count={"CPU": 2}, inter_op_parallelism_threads=1) as session:
            run_to_end(session, train_op)
        return rows.device, table.items()

    with Cluster(rank_count, MXREC_DEVICE="/cpu:1", TF_NUM_INTEROP_THREADS=1) as cluster:
        devices, shards = zip(*cluster.run(train_table))
    assert set(devices) == {"/device:CPU:1"}
    create_trained_reference(RANDOM_BATCHES).assert_items_match(*shards)


@pytest.mark.all_versions
@pytest.mark.parametrize(
    ("row_dtype", "rank_count", "sharding"),
    [("float16", 1, "row"), ("bfloat16", 2, "column"), pytest.param("float16", 2, "row", marks=pytest.mark.slow)],
)
def test_stochastic_rounding_on_device_matches_host_bitwise(
    run_on_ranks, run_on_device_ranks, row_dtype, rank_count, sharding
):
    keys = [*range(40), *EDGE_CASE_KEYS]

    def train_table(rank):
        # Some keys are spilled. The update is one exact product and one subtraction, so only the noise could differ.
        options = {"row_dtype": tf.as_dtype(row_dtype), "sharding": sharding, "device_vocabulary_size": 30}
        table = create_test_table(19, tf.ones_initializer(), "rounded", **options)
        loss = tf.reduce_sum(mx_rec.sparse_lookup(table, tf.constant(keys[rank::rank_count], tf.int64))) * 0.3
        train_op = mx_rec.gradient_descent.create_hash_optimizer(2.0**-4).minimize(loss)
        with open_session() as session:
            for _ in range(5):
                session.run(train_op)
        return table.get(keys)

    host_rows = run_on_ranks(rank_count, train_table)[0]
    assert len(np.unique(host_rows)) > 2  # rounding to the nearest would give a single value
    np.testing.assert_array_equal(run_on_device_ranks(rank_count, train_table)[0], host_rows)


@pytest.mark.all_versions
@pytest.mark.parametrize("session_end", ["close", "drop", "stay_open"])
def test_rows_and_state_persist_across_sessions(run_on_device_ranks, session_end):
    def train_in_several_sessions(rank):
        table, ids, train_op = build_fed_training("adagrad")
        open_sessions = []
        for first_step in range(0, len(RANDOM_BATCHES), 5):
            session = open_sessions[0] if first_step == 20 and open_sessions else tf.Session()
            for batch in RANDOM_BATCHES[first_step : first_step + 5]:
                session.run(train_op, {ids: batch})
            assert table.stats()["rows_on_device"] > 100
            if session_end == "close":
                session.close()
            elif session_end == "stay_open":
                open_sessions.append(session)
            del session
        return table.items()

    reference = create_trained_reference(RANDOM_BATCHES, optimizer="adagrad")
    reference.assert_items_match(*run_on_device_ranks(1, train_in_several_sessions))


def test_evaluation_concurrent_with_training_reads_consistent_rows(run_on_device_ranks):
    def train_and_evaluate(rank):
        def read_repeatedly(session, rows):
            return [session.run(rows) for _ in range(150)]

        table = mx_rec.create_table(tf.int64, 4, "shared", tf.zeros_initializer(), 120, 1000)
        ids, initializer = create_iterator(RANDOM_BATCHES * 8)
        loss = tf.reduce_sum(mx_rec.sparse_lookup(table, ids)[:, 1:] * 0 - mx_rec.sparse_lookup(table, ids)[:, :1])
        table.assign(range(300), np.arange(300)[:, None] * [0, 1, 1, 1])
        train_op = create_optimizer("sgd").minimize(loss)
        lookups = [mx_rec.sparse_lookup(table, np.arange(300), is_train=False) for _ in range(2)]
        mx_rec.modify_graph_and_start_emb_cache()
        with open_session(initializer) as session, tf.Session() as second_session:
            with concurrent.futures.ThreadPoolExecutor() as executor:
                futures = [executor.submit(read_repeatedly, *pair) for pair in zip((session, second_session), lookups)]
                run_to_end(session, train_op)
            return np.array([future.result() for future in futures]), second_session.run(lookups[1])

    ((concurrent_rows, final_rows),) = run_on_device_ranks(1, train_and_evaluate)
    assert (concurrent_rows[..., 1:] == np.arange(300)[:, None]).all()  # never another key's row
    assert (np.diff(concurrent_rows[..., 0], axis=1) >= 0).all()  # never an older version
    assert_close(final_rows[:, 0], 8 * 3 * 0.05 * np.bincount(np.ravel(RANDOM_BATCHES), minlength=300), 1e-4)


@pytest.mark.parametrize("rank_count", [1, 2])
def test_get_and_assign_access_cached_and_prefetched_rows(run_on_device_ranks, rank_count):
    def train_get_and_assign(rank):
        table = create_test_table(device_vocabulary_size=200)
        ids, initializer = create_iterator(RANDOM_BATCHES if rank == 0 else [[]] * 25)
        _, train_op = build_training(table, ids)
        mx_rec.modify_graph_and_start_emb_cache()
        rows_by_step = []
        with open_session(initializer) as session:
            for next_batch in RANDOM_BATCHES[1:]:
                session.run(train_op)
                rows_by_step.append(table.get(range(300)))
                table.assign(next_batch[:9], np.cos(next_batch[:9, None] + [0, 1, 2]))
        return rows_by_step, table.items()

    results = run_on_device_ranks(rank_count, train_get_and_assign)
    reference = create_reference()
    for batch, next_batch, rows in zip(RANDOM_BATCHES, RANDOM_BATCHES[1:], results[0][0]):
        train_reference(reference, [batch])
        assert_close(rows, reference.look_up(range(300), is_train=False))
        reference.assign(next_batch[:9], np.cos(next_batch[:9, None] + [0, 1, 2]))
    reference.assert_items_match(*(items for _, items in results))


@pytest.mark.all_versions
def test_step_failing_between_fetch_and_update_loses_no_rows(run_on_device_ranks):
    def train_with_failures(rank):
        table = create_test_table(device_vocabulary_size=150)
        ids, initializer = create_iterator(RANDOM_BATCHES)
        factor = tf.placeholder(tf.float32)
        rows = tf.check_numerics(mx_rec.sparse_lookup(table, ids) * factor, "the model")
        train_op = create_optimizer("adagrad").minimize(build_loss(ids, tf.ensure_shape(rows, [None, 3])))
        mx_rec.modify_graph_and_start_emb_cache()
        with open_session(initializer) as session:
            for step in range(len(RANDOM_BATCHES)):
                if step % 3:
                    session.run(train_op, {factor: 1})
                else:
                    with pytest.raises(tf.errors.InvalidArgumentError, match="the model"):
                        session.run(train_op, {factor: np.nan})
        return table.items()

    reference = create_reference(optimizer="adagrad")
    for step, batch in enumerate(RANDOM_BATCHES):
        if step % 3:
            train_reference(reference, [batch])
        else:
            reference.look_up(batch)
    reference.assert_items_match(*run_on_device_ranks(1, train_with_failures))


@pytest.mark.all_versions
@pytest.mark.parametrize("device_rows", [1, 50])
def test_two_updates_in_one_run_are_both_applied(run_on_device_ranks, device_rows):
    def train_with_two_updates(rank):
        table = create_test_table(1, tf.zeros_initializer(), device_vocabulary_size=device_rows)
        ids = np.arange(80)
        train_ops = [
            create_optimizer("sgd").minimize(-tf.reduce_sum(mx_rec.sparse_lookup(table, ids))) for _ in range(2)
        ]
        with open_session() as session:
            run_step = session.make_callable(train_ops)
            for _ in range(100):
                run_step()
        return table.items()[1]

    assert_close(run_on_device_ranks(1, train_with_two_updates)[0], np.full((80, 1), 2 * 100 * 0.05), 1e-4)


def test_optimizer_added_after_training_keeps_rows_and_adds_state(run_on_device_ranks):
    def switch_optimizers(rank):
        table, ids, sgd_train_op = build_fed_training("sgd")
        with open_session() as session:
            session.run(sgd_train_op, {ids: RANDOM_BATCHES[0]})
            session.run(build_training(table, ids, "adagrad")[1], {ids: RANDOM_BATCHES[1]})
            session.run(sgd_train_op, {ids: RANDOM_BATCHES[2]})
            return table.items()

    references = {name: create_reference(optimizer=name) for name in ("sgd", "adagrad")}
    references["adagrad"].rows = references["sgd"].rows
    for name, batch in zip(["sgd", "adagrad", "sgd"], RANDOM_BATCHES):
        train_reference(references[name], [batch])
    references["sgd"].assert_items_match(*run_on_device_ranks(1, switch_optimizers))


def test_cache_without_budget_grows_with_table(run_on_device_ranks):
    batches = [np.arange(1500) + 1000 * step for step in range(6)]

    def train_table(rank):
        table, ids, train_op = build_fed_training("adagrad", dim=512)
        with capture_log() as log, open_session() as session:
            for batch in batches:
                session.run(train_op, {ids: batch})
            return log, table.stats(), table.items()

    ((log, stats, items),) = run_on_device_ranks(1, train_table)
    assert not log and stats["device_bytes"] >= stats["row_bytes"] == 6500 * 2 * 512 * 4
    create_trained_reference(batches, 512, "adagrad").assert_items_match(items)


def test_budget_beyond_device_memory_is_reduced_with_one_warning():
    def train_with_memory_limit(rank):
        table, ids, train_op = build_fed_training(dim=4096, device_vocabulary_size=10**7)
        with open("/proc/self/statm") as file:
            byte_limit = int(file.read().split()[0]) * resource.getpagesize() + (16 << 30)
        resource.setrlimit(resource.RLIMIT_AS, (byte_limit, byte_limit))
        with capture_log() as log, open_session() as session:
            for batch in RANDOM_BATCHES[:3]:
                session.run(train_op, {ids: batch})
        return log, table.items()

    with Cluster(1, MXREC_DEVICE="/CPU:0") as cluster:
        ((log, items),) = cluster.run(train_with_memory_limit)
    assert len(log) == 1 and "instead of 10000000; the other rows stay on the host" in log[0]
    create_trained_reference(RANDOM_BATCHES[:3], 4096).assert_items_match(items)


def test_cache_keeps_frequent_keys_during_scan_of_rare_keys(run_on_device_ranks):
    def train_table(rank):
        table, ids, train_op = build_fed_training(device_vocabulary_size=4000, host_vocabulary_size=10**6)
        frequent_batch = -2 - np.arange(500)
        rare_batches = np.arange(20_000).reshape(-1, 100)
        with open_session() as session:
            for batch in [*[frequent_batch] * 5, *rare_batches, frequent_batch]:
                session.run(train_op, {ids: batch})
            return table.stats()

    (stats,) = run_on_device_ranks(1, train_table)
    assert (stats["rows"], stats["rows_on_device"], stats["device_loads"]) == (20_500, 4000, 20_500)
    assert stats["device_hit_rate"] == 2500 / 23_000


def test_pipeline_loads_next_batch_before_its_step(run_on_device_ranks):
    def record_row_counts(rank):
        table = create_test_table()
        ids, initializer = create_iterator(np.arange(200).reshape(-1, 10))
        rows = mx_rec.sparse_lookup(table, ids)
        slow_model = tf.py_func(lambda: time.sleep(0.05), [], [])
        train_op = create_optimizer().minimize(build_loss(ids, rows))
        mx_rec.modify_graph_and_start_emb_cache()
        row_counts = []
        with open_session(initializer) as session:
            for _ in range(10):
                session.run([train_op, slow_model])
                row_counts.append((table.size(), table.stats()["rows_on_device"]))
        return np.transpose(row_counts)

    ((table_sizes, cached_row_counts),) = run_on_device_ranks(1, record_row_counts)
    assert table_sizes.tolist() == list(range(10, 101, 10)) and (cached_row_counts - table_sizes).max() == 10


def test_session_close_with_full_disk_writes_rows_back(run_on_device_ranks, tmp_path):
    batches = np.arange(3000).reshape(-1, 100)

    def close_with_full_disk(rank):
        sizes = {"device_vocabulary_size": 3000, "host_vocabulary_size": 200, "ssd_vocabulary_size": 10**6}
        table, ids, train_op = build_fed_training(dim=64, ssd_data_path=tmp_path, **sizes)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        try:
            with open_session() as session:
                for batch in batches:
                    session.run(train_op, {ids: batch})
                resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        return table.items()

    create_trained_reference(batches, 64).assert_items_match(*run_on_device_ranks(1, close_with_full_disk))


def test_blocked_run_without_table_access_pins_no_cache_entries(run_on_device_ranks):
    def train_during_blocked_run(rank):
        table, ids, train_op = build_fed_training(device_vocabulary_size=100)
        queue = tf.FIFOQueue(1, tf.int32)
        with open_session() as session, concurrent.futures.ThreadPoolExecutor() as executor:
            executor.submit(session.run, queue.dequeue())
            for batch in np.arange(1000).reshape(-1, 50):
                session.run(train_op, {ids: batch})
            session.run(queue.enqueue(1))
        return table.stats()["device_loads"]

    assert run_on_device_ranks(1, train_during_blocked_run) == [1000]


@pytest.mark.all_versions
def test_unreferenced_session_is_collected_only_after_cache_moves(run_on_device_ranks):
    def drop_session(rank):
        table, ids, train_op = build_fed_training("adagrad")
        session = tf.Session()
        session.cycle = session
        session_reference = weakref.ref(session)
        session.run(train_op, {ids: RANDOM_BATCHES[0]})
        del session
        gc.collect()
        assert session_reference() is not None
        with tf.Session() as second_session:
            second_session.run(train_op, {ids: RANDOM_BATCHES[1]})
            gc.collect()
            assert session_reference() is None
        return table.items()

    reference = create_trained_reference(RANDOM_BATCHES[:2], optimizer="adagrad")
    reference.assert_items_match(*run_on_device_ranks(1, drop_session))


@pytest.mark.all_versions
def test_closed_session_keeps_no_graph_alive(run_on_device_ranks):
    def is_graph_collected(rank):
        with tf.Graph().as_default() as graph:
            ids, initializer = create_iterator(RANDOM_BATCHES)
            train_op = build_training(create_test_table(), ids)[1]
            mx_rec.modify_graph_and_start_emb_cache()
            with open_session(initializer) as session:
                session.run(train_op)
        graph_reference = weakref.ref(graph)
        del graph, ids, initializer, train_op, session
        gc.collect()
        return graph_reference() is None

    assert run_on_device_ranks(1, is_graph_collected) == [True]
