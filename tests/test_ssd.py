"""Tables that are larger than their host capacity, and keep the remaining rows in an SSD tier."""

import multiprocessing
import resource
import signal

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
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
from workloads import capture_log, create_reference, train_reference

import mx_rec

pytestmark = pytest.mark.usefixtures("graph")


def create_tiered_table(directories, host_rows, dim=3, ssd_rows=10**9, **options):
    capacities = {"host_vocabulary_size": host_rows, "ssd_vocabulary_size": ssd_rows}
    return create_test_table(dim, ssd_data_path=directories, **capacities, **options)


@parametrize_grid([(80, 2)], host_rows=[1, 80], rank_count=[1, 2])
def test_returning_keys_at_any_dim_keep_rows_and_state(run_on_ranks, tmp_path, rank_count, host_rows):
    dims = (3, 8, 1280)
    random = np.random.RandomState(0)
    batches = [np.arange(40) + 40 * group for group in (0, 0, 1, 0, 2, 3, 1, 0, 4, 5, 6, 4, 2)]
    batches += [random.randint(300, size=80) for _ in range(25)]

    def train_to_end(rank):
        tables = [create_tiered_table([tmp_path / "a", tmp_path / "b"], host_rows, dim) for dim in dims]
        ids, iterator_initializer = create_iterator([batch[rank::rank_count] for batch in batches])
        train_ops = [build_training(table, ids)[1] for table in tables]
        mx_rec.modify_graph_and_start_emb_cache(depth=64)
        with open_session(iterator_initializer) as session:
            run_to_end(session, train_ops)
        assert all(table.stats()["rows_on_ssd"] > 50 for table in tables) and tables[-1].stats()["ssd_bytes"]
        return [table.items() for table in tables]

    for dim, shards in zip(dims, zip(*run_on_ranks(rank_count, train_to_end))):
        reference = create_reference(dim)
        for ids in batches:
            train_reference(reference, [ids])
        reference.assert_items_match(*shards)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize("step_count", [80, pytest.param(150, marks=pytest.mark.slow)])
def test_training_on_large_batches_is_bit_identical_and_bounds_the_files(tmp_path, step_count):
    batches = np.random.RandomState(0).randint(100_000, size=(step_count, 20_000))
    tables = [create_tiered_table(tmp_path, 30_000, 16), create_test_table(16)]
    ids, iterator_initializer = create_iterator(batches)
    file_sizes = []
    train_ops = [build_training(table, ids)[1] for table in tables]
    mx_rec.modify_graph_and_start_emb_cache()
    with open_session(iterator_initializer) as session:
        for _ in batches:
            session.run(train_ops)
            file_sizes.append(tables[0].stats()["ssd_bytes"])
    assert np.array_equal(*(table.items()[1] for table in tables))
    value_bytes = 3 * 16 * 4
    assert tables[0].stats()["row_bytes"] <= 30_000 * value_bytes
    assert file_sizes[-1] <= 1.05 * file_sizes[50] < 3 * 100_000 * value_bytes


def test_frequent_keys_among_many_rare_keys_stay_in_memory(tmp_path):
    table = create_tiered_table(tmp_path, 4000)
    ids = tf.placeholder(tf.int64, [None])
    rows = mx_rec.sparse_lookup(table, ids)
    frequent_keys = -2 - np.arange(500)
    with open_session() as session:
        for _ in range(5):
            session.run(rows, {ids: frequent_keys})
        for step in range(200):
            session.run(rows, {ids: np.arange(100) + 100 * step})
        session.run(rows, {ids: frequent_keys})
    assert table.stats()["rows_on_ssd"] == 16_500 and table.stats()["ssd_reads"] < 50


def test_assign_and_lookup_beyond_host_capacity_stay_within_it(tmp_path):
    table = create_tiered_table(tmp_path, 100, dim=64, ssd_rows=2000)
    keys = np.arange(5000)
    rows = np.cos(keys[:, None] * np.arange(64)).astype(np.float32)
    with capture_log() as messages:
        table.assign(keys, rows)
    with open_session() as session:
        assert np.array_equal(session.run(mx_rec.sparse_lookup(table, keys[::-1], is_train=False)), rows[::-1])
    assert (table.size(), table.capacity(), table.stats()["row_bytes"]) == (5000, 2100, 100 * 64 * 4)
    assert len(messages) == 1 and "past its budget of 2100" in messages[0]


@pytest.mark.parametrize("dim", [1, 64])
def test_optimizer_added_to_rows_on_ssd_gives_them_state(tmp_path, dim):
    table = create_tiered_table([tmp_path / "a", tmp_path / "b"], 500, dim)
    reference = create_reference(dim)
    keys = np.arange(300_000 // dim)
    for target in (table, reference):
        target.assign(keys, np.cos(keys[:, None] + np.arange(dim)))
    ids = tf.placeholder(tf.int64, [None])
    file_size_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, file_size_limits[1]))
    try:
        with pytest.raises(RuntimeError, match="under ssd_data_path: File too large"):
            build_training(table, ids)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, file_size_limits)
    train_op = build_training(table, ids)[1]
    with open_session() as session:
        for batch in np.random.RandomState(0).choice(keys, (10, 400)):
            session.run(train_op, {ids: batch})
            train_reference(reference, [batch])
    reference.assert_items_match(table.items())


def test_training_on_a_full_disk_raises_and_keeps_the_table_consistent(tmp_path):
    table = create_tiered_table(tmp_path, 200, 64)
    ids = tf.placeholder(tf.int64, [None])
    reference = create_reference(64)
    train_op = build_training(table, ids)[1]
    batches = iter(np.arange(4000).reshape(-1, 100))
    file_size_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    with open_session() as session:
        try:
            with pytest.raises(tf.errors.ResourceExhaustedError, match="under ssd_data_path: File too large"):
                for batch in batches:
                    session.run(train_op, {ids: batch})
                    train_reference(reference, [batch])
                    resource.setrlimit(resource.RLIMIT_FSIZE, (700_000, file_size_limits[1]))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, file_size_limits)
        assert_close(table.get(range(4000)), reference.look_up(range(4000), is_train=False))
        for retried_batch in (batch, *batches, batch):
            session.run(train_op, {ids: retried_batch})
            train_reference(reference, [retried_batch])
    reference.assert_items_match(table.items())


def test_evict_on_a_full_disk_frees_space(tmp_path):
    table = create_tiered_table(tmp_path, 200, 64)
    ids = tf.placeholder(tf.int64, [None])
    rows = mx_rec.sparse_lookup(table, ids, access_and_evict_config={"eviction_threshold": 10})
    train_op = create_optimizer("sgd").minimize(build_loss(ids, rows))
    batches = iter(np.arange(50_000).reshape(-1, 100))
    file_size_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    failure_count = 0
    with open_session() as session:
        session.run(train_op, {ids: next(batches)})  # compiles the kernels while they can be cached
        resource.setrlimit(resource.RLIMIT_FSIZE, (2 << 20, file_size_limits[1]))
        try:
            for batch in batches:
                try:
                    session.run(train_op, {ids: batch})
                except tf.errors.ResourceExhaustedError:
                    failure_count += 1
                    table.evict()
                    session.run(train_op, {ids: batch})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, file_size_limits)
    keys = table.items()[0]
    reference = create_reference(64, "sgd")
    train_reference(reference, [keys])
    reference.assert_items_match(table.items())
    assert failure_count >= 3 and keys.tolist() == list(range(keys[0], 50_000))


def test_gradient_for_keys_without_a_lookup_inserts_them(tmp_path):
    table = create_tiered_table(tmp_path, 1)
    reference = create_reference()
    train_op = create_optimizer().apply_gradients(
        [(tf.IndexedSlices(tf.ones([2, 3]), tf.constant([1, 2])), table.variable)]
    )
    with open_session() as session:
        session.run(train_op)
    reference.apply_gradients({1: np.ones(3), 2: np.ones(3)})
    reference.assert_items_match(table.items())


def test_get_in_a_forked_child_raises_and_does_not_affect_the_parent(tmp_path):
    table = create_tiered_table(tmp_path, 10, 64)
    table.assign(range(3000), np.ones((3000, 64)))
    assert table.get(range(100)).all()

    def read_rows():
        with pytest.raises(RuntimeError, match="forked child"):
            table.get(range(100))

    child = multiprocessing.get_context("fork").Process(target=read_rows)
    child.start()
    child.join(60)
    assert child.exitcode == 0 and table.get(range(100)).all()


@pytest.mark.parametrize(
    ("host_rows", "directories", "message"),
    [(0, ".", "host_vocabulary_size must be above 0"), (1, [], "a directory or a list"), (1, "/proc/none", "writable")],
)
def test_create_table_with_invalid_capacity_or_directory_raises(host_rows, directories, message):
    with pytest.raises(ValueError, match=message):
        create_tiered_table(directories, host_rows)
