"""Invalid use raises and corrupts nothing, and similar valid use works."""

import concurrent.futures
import multiprocessing
import threading

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from cluster import run_python
from helpers import build_loss, build_training, create_optimizer, create_test_table, open_session
from reference import assert_close
from saving import read_table_contents
from workloads import OPTIMIZERS, capture_log

import mx_rec
from mx_rec.optimizers.base import CustomizedOptimizer
from mx_rec.tf import table_scope
from mx_rec.tf.ops.bridge import OpBinding, OpMode
from mx_rec.tf.ops.op_builder import build_op

pytestmark = pytest.mark.usefixtures("graph")


@pytest.mark.parametrize("rank_count", [1, 2])
def test_concurrent_training_step_raises_while_evaluation_continues(run_on_ranks, rank_count):
    def run_rank(rank):
        table = create_test_table()
        other_table = create_test_table()
        factor_queue = tf.FIFOQueue(1, tf.float32, [])
        has_fetched = threading.Event()
        ids = tf.constant([rank, 5], tf.int64)
        rows = mx_rec.sparse_lookup(table, ids)
        evaluation_rows = mx_rec.sparse_lookup(table, ids, is_train=False)
        with tf.control_dependencies([rows]), tf.control_dependencies([tf.py_func(has_fetched.set, [], [])]):
            factor = factor_queue.dequeue()
        train = create_optimizer().minimize(factor * build_loss(ids, rows))
        train_other_table = build_training(other_table, ids)[1]
        enqueue_factor = factor_queue.enqueue(1.0)
        with open_session() as session, concurrent.futures.ThreadPoolExecutor(3) as executor:
            blocked_step = executor.submit(session.run, train)
            has_fetched.wait()
            with pytest.raises(RuntimeError, match="being trained by a run that has not ended"):
                session.run(train)
            rows_before_update = list(executor.map(session.run, [evaluation_rows] * 20))
            session.run([train_other_table, enqueue_factor])
            blocked_step.result()
            assert_close(rows_before_update, [session.run(evaluation_rows) + 0.02] * 20)
            session.run([train, enqueue_factor])

    run_on_ranks(rank_count, run_rank)


class CustomAdagrad(tf.train.AdagradOptimizer, CustomizedOptimizer):
    pass


def train_on_invalid_gradients(rank, optimizer_name):
    """Returns the number of unchanged values in each row.

    Only the last rank's gradients are invalid: all values of key 0, and one value each of keys 1 and 2.
    """
    table = create_test_table(20)
    gradient = tf.placeholder(tf.float32, [4, 20])
    optimizer = CustomAdagrad(0.1) if optimizer_name == "custom" else create_optimizer(optimizer_name)
    rows = mx_rec.sparse_lookup(table, np.arange(4))
    train = optimizer.minimize(tf.reduce_sum(rows * gradient), var_list=[table.variable])
    valid_values = np.ones((4, 20), np.float32)
    invalid_values = valid_values.copy()
    if rank == mx_rec.get_rank_size() - 1:
        invalid_values[0] = np.nan
        invalid_values[1, 2] = np.inf
        invalid_values[2, 19] = -1e30
    with open_session() as session, capture_log() as log:
        session.run(train, {gradient: valid_values})
        assert not log
        previous_rows = table.get(range(4))
        for _ in range(3):
            session.run(train, {gradient: invalid_values})
        is_unchanged = table.get(range(4)) == previous_rows
    assert all(np.isfinite(values).all() for _, values in read_table_contents(table).values())
    assert is_unchanged[0].all() and is_unchanged[1, 2] and not is_unchanged[3].any() and is_unchanged[2, 19]
    assert table.stats()["unsound_updates"] == 3 and len(log) == 2 and "NaN, infinite" in log[0]
    return is_unchanged.sum(1).tolist()


@pytest.mark.parametrize("optimizer_name", [*OPTIMIZERS, "custom"])
def test_non_finite_gradient_is_logged_and_corrupts_no_row(run_on_ranks, run_on_device_ranks, optimizer_name):
    expected = [20, 20, 20, 0] if optimizer_name in ("rowwise_adagrad", "custom") else [20, 1, 1, 0]
    for run, rank_count in ((run_on_ranks, 1), (run_on_ranks, 2), (run_on_device_ranks, 1)):
        assert run(rank_count, train_on_invalid_gradients, optimizer_name) == [expected] * rank_count


@pytest.mark.parametrize("rank_count", [1, 2])
def test_forked_child_can_load_data_but_table_access_raises(run_on_ranks, rank_count):
    def run_rank(rank):
        table = create_test_table()
        fork_context = multiprocessing.get_context("fork")
        train = build_training(table, tf.constant([1, 2], tf.int64))[1]
        receiver, sender = fork_context.Pipe()

        def access_table():
            for action in (
                lambda: table.get([1]),
                table.items,
                lambda: table.assign([1], [[0] * 3]),
                lambda: session.run(train),
            ):
                with pytest.raises(RuntimeError, match="forked child"):
                    action()
            sender.send("raised")

        with open_session() as session:
            session.run(train)
            child = fork_context.Process(target=access_table)
            child.start()
            child.join()
            assert receiver.poll() and receiver.recv() == "raised"
            with fork_context.Pool(2) as loader_pool:
                for batch in loader_pool.imap(np.arange, range(9)):
                    previous_rows = table.get(batch)
                    session.run(train)
            assert (table.get([1]) < previous_rows[1]).all()

    run_on_ranks(rank_count, run_rank)


def test_buffer_release_in_child_forked_during_allocation_does_not_deadlock():
    program = """
import ctypes, os, signal, threading
from mx_rec.tf.ops import bridge

library = ctypes.CDLL(bridge.load_library())  # its calls release the GIL, as TensorFlow's threads do
library.mxrec_acquire_buffer.restype = ctypes.c_void_p
arrays = [bridge.allocate_array(1 << 20, "float32")]

def acquire_buffers():
    while True:
        library.mxrec_acquire_buffer(ctypes.c_size_t(1 << 60))  # too large, so there is nothing to release

threading.Thread(target=acquire_buffers, daemon=True).start()
for _ in range(100):
    child_pid = os.fork()
    if not child_pid:
        signal.alarm(30)
        arrays.clear()
        os._exit(0)
    assert os.waitpid(child_pid, 0)[1] == 0
"""
    result = run_python("-c", program)
    assert result.returncode == 0, result.stderr


def test_training_in_successive_sessions_matches_one_session():
    ids = tf.constant([1, 2], tf.int64)
    tables = [create_test_table(), create_test_table()]
    train_ops = [build_training(table, ids, "adagrad")[1] for table in tables]
    for _ in range(3):
        with tf.Session() as session:
            session.run(train_ops[0])
    with tf.Session() as session:
        for _ in range(3):
            session.run(train_ops[1])
    assert read_table_contents(tables[0]) == read_table_contents(tables[1])


@pytest.mark.parametrize(
    ("ids", "message"),
    [([True], "ids must be"), (["a"], "ids must be"), (np.ones([1] * 8, np.int64), "axes"), ([1j], "ids must be")],
)
def test_lookup_with_invalid_dtype_or_rank_raises(ids, message):
    table = create_test_table()
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=message), open_session() as session:
        session.run(mx_rec.sparse_lookup(table, tf.constant(ids)))
    assert not table.size()


@pytest.mark.parametrize("error", [EOFError, StopIteration, IndexError])
def test_internal_error_is_not_reported_as_end_of_data(error):
    def raise_error(call):
        raise error("corrupt cache entry")

    op = build_op("MxRecSetThreshold", OpMode.HANDLER, OpBinding(handler=raise_error), [], [])
    with tf.Session() as session, pytest.raises(tf.errors.InternalError, match="corrupt cache entry"):
        session.run(op)


def test_create_table_above_max_tables_raises(monkeypatch):
    name = create_test_table().table_name
    monkeypatch.setattr(table_scope, "MAX_TABLES", 1)
    with pytest.raises(ValueError, match="can have 1 tables"):
        create_test_table()
    assert create_test_table(name=name).table_name == name


def test_allreduce_with_message_split_into_chunks_is_correct(run_on_ranks):
    def run_rank(rank):
        from mpi4py import MPI

        from mx_rec.runtime.context import get_runtime

        engine_state = get_runtime().communicator._engine.state
        original_chunk_bytes = engine_state.max_chunk_bytes
        engine_state.max_chunk_bytes = 7001
        try:
            MPI.COMM_WORLD.barrier()  # the sender and the receiver must split a message alike
            with open_session() as session:
                return session.run(mx_rec.allreduce(tf.range(50_000) * (rank + 1)))
        finally:
            engine_state.max_chunk_bytes = original_chunk_bytes

    assert [total.tolist() for total in run_on_ranks(2, run_rank)] == [list(range(0, 150_000, 3))] * 2
