"""A job in which one rank fails ends on all ranks, reports the rank and the step, and can resume.

These tests check the integration on real ranks. tests/unit/test_protocol.py covers the watchdog and the heartbeat.
"""

import contextlib
import re
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from cluster import TIMEOUT_SECONDS, Cluster, run_python, start_python
from helpers import build_training, create_iterator, create_test_table, open_session
from reference import assert_close
from test_job import make_slow_case, run_program

import mx_rec
from mx_rec.runtime.context import get_runtime

JOB_SCRIPT = Path(__file__).parent / "scripts" / "resumable.py"


@pytest.fixture(scope="module")
def expected_rows(tmp_path_factory):
    """Returns the rows after a run without faults. It also compiles the kernels, which would exceed a short timeout."""
    directory = tmp_path_factory.mktemp("baseline")
    run = run_python(JOB_SCRIPT, directory, 20, ranks=2)
    assert run.returncode == 0 and "] ERROR" not in run.stderr, run.stderr
    return np.load(str(directory / "rows_0.npy"))


@pytest.mark.usefixtures("expected_rows")
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        pytest.param(
            "os.kill(os.getpid(), signal.SIGKILL)",
            r"rank 2 \(process \d+ on \S+\) died at step 5",
            marks=pytest.mark.all_versions,
        ),
        make_slow_case(
            "os.kill(os.getpid(), signal.SIGSTOP)", "at step 6, because it received no heartbeat from rank 2"
        ),
        make_slow_case("raise KeyError('lost')", "(?s)KeyError: 'lost'.*rank 2 aborts the job at step 5"),
        make_slow_case("session.run(unmatched_allreduce)", r"did not enter .* at step [56]; rank \d waits in"),
        make_slow_case(
            "time.sleep(999)", r"rank 2 did not enter the training lookup of table 'items' within 1\d s, at step 6"
        ),
    ],
    ids=["killed", "stopped", "raises", "runs_another_op", "hangs"],
)
def test_job_with_fault_aborts_and_names_rank_and_step(tmp_path, fault, message):
    environment = {"MXREC_TIMEOUT": 20 if "SIGSTOP" in fault or "sleep" in fault else 120}
    run = run_python(
        JOB_SCRIPT, tmp_path, 20, fault, ranks=3, environment=environment, use_new_interpreter="SIGKILL" in fault
    )
    assert run.returncode and re.search(message, run.stderr) and "went from" not in run.stdout, run.stderr
    assert not re.search(r"rank [01] \(process", run.stderr)


@pytest.mark.parametrize(("rank_count", "resumed_rank_count", "saved_step"), [(3, 2, 7), make_slow_case(None, 3, 6)])
def test_sigterm_saves_one_step_that_resumes_on_other_rank_count(
    tmp_path, expected_rows, rank_count, resumed_rank_count, saved_step
):
    run = run_python(JOB_SCRIPT, tmp_path, 20, "os.kill(os.getpid(), signal.SIGTERM)", ranks=rank_count)
    assert run.returncode == 128 + signal.SIGTERM and f"it has saved step {saved_step}" in run.stderr, run.stderr
    assert f"went from {saved_step} to 20" in run_python(JOB_SCRIPT, tmp_path, 20, ranks=resumed_rank_count).stdout
    assert_close(np.load(str(tmp_path / "rows_0.npy")), expected_rows)


def test_sigterm_is_deferred_only_in_process_with_session_to_save(tmp_path):
    program = """
import concurrent.futures, os, signal, sys
is_signalled = False
# This hook runs before that of mx_rec.
os.register_at_fork(after_in_child=lambda: is_signalled and os.kill(os.getpid(), signal.SIGTERM))
import tensorflow.compat.v1 as tf, mx_rec

def has_default_handler():
    is_blocked = signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, [])
    return signal.getsignal(signal.SIGTERM) is signal.SIG_DFL and not is_blocked

def get_child_status():
    child = os.fork() or os._exit(not has_default_handler())
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
    return os.waitpid(child, 0)[1]

tf.disable_eager_execution()
mx_rec.init()
mx_rec.create_table(tf.int64, 2, "items", tf.zeros_initializer())
tf.train.get_or_create_global_step()
with tf.train.MonitoredTrainingSession(checkpoint_dir=sys.argv[1]):
    tf.Session().close()
    for status in (0, signal.SIGTERM):
        is_signalled = bool(status)
        assert get_child_status() == status
        assert concurrent.futures.ThreadPoolExecutor().submit(get_child_status).result() == status
    assert not has_default_handler()
assert has_default_handler()
"""
    run = run_python("-c", program, tmp_path)
    assert run.returncode == 0 and "Exception ignored" not in run.stderr, run.stderr


def test_ctrl_c_aborts_ranks_blocked_in_native_code():
    program = """
import sys, tensorflow.compat.v1 as tf, mx_rec
tf.disable_eager_execution()
mx_rec.init()
mx_rec.terminate_config_initializer()
mx_rec.init()
with tf.control_dependencies([tf.print("waiting", output_stream=sys.stderr)]):
    blocking_op = tf.FIFOQueue(1, tf.int32).dequeue()
tf.Session().run(blocking_op)
"""
    with start_python(
        2, ["-c", program], {}, stderr=subprocess.PIPE, text=True, preexec_fn=restore_default_sigint
    ) as job:
        for _ in range(2):
            next(line for line in job.stderr if "waiting" in line)
        job.send_signal(signal.SIGINT)
        assert job.wait(TIMEOUT_SECONDS)


def restore_default_sigint():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell has its background jobs ignore it


@pytest.mark.all_versions  # TensorFlow 1.15 has no asynchronous kernels
@pytest.mark.parametrize("cause", ["a run timed out", "its session was closed"])
def test_run_waiting_for_other_ranks_is_cancelled_by_timeout_or_close(cause):
    def run_on_rank(rank):
        import threading
        import time

        from mpi4py import MPI

        def close_once_waiting():
            while not get_runtime().communicator._scheduler.is_waiting:
                time.sleep(0.01)
            session.close()

        total = mx_rec.allreduce(1.0)
        session = tf.Session()
        errors = []
        session.run(total)
        timeout_ms = 2000 if rank == 0 and "timed" in cause else 0
        if rank == 0 and "closed" in cause:
            threading.Thread(target=close_once_waiting).start()
        for active_rank in range(2):
            if rank == active_rank:
                with pytest.raises(tf.errors.OpError) as caught:
                    for _ in range(2):  # rank 0 has sent its part of the first run
                        session.run(total, options=tf.RunOptions(timeout_in_ms=timeout_ms))
                errors.append(caught.value.message)
            MPI.COMM_WORLD.barrier()
        return errors[0]

    with Cluster(2) as cluster:
        messages = cluster.run(run_on_rank)
    assert f"rank 0 has cancelled its collectives before its first training step: {cause}" in messages[1]


@pytest.mark.parametrize(
    ("ranks", "exit_statement"),
    [
        (None, ""),
        (2, ""),
        pytest.param(2, "from mpi4py import MPI; MPI.Finalize()", marks=pytest.mark.all_versions),
        make_slow_case(None, "session.close()"),
        make_slow_case(2, "session.close()"),
        make_slow_case(None, "from mpi4py import MPI; MPI.Finalize()"),
    ],
)
def test_job_exits_cleanly_while_pipeline_is_running(ranks, exit_statement):
    program = """
    mx_rec.init()
    batches = tf.data.Dataset.range(10**9).map(lambda index: tf.range(50_000, dtype=tf.int64) + index)
    table = mx_rec.create_table(tf.int64, 2, "table", tf.zeros_initializer())
    rows = mx_rec.sparse_lookup(table, tf.data.make_one_shot_iterator(batches).get_next())
    mx_rec.modify_graph_and_start_emb_cache(depth=64)
    session = tf.Session()
    session.run(rows)
    """
    run = run_program(program, exit_statement, ranks=ranks)
    assert run.returncode == 0 and "] ERROR" not in run.stderr, run.stderr


def test_run_after_timeout_continues_with_pipeline_and_table(graph):
    ids, initializer = create_iterator([[key] for key in range(9)])
    table = create_test_table()
    _, train = build_training(table, ids)
    blocking_op = tf.FIFOQueue(1, tf.int32).dequeue()
    mx_rec.modify_graph_and_start_emb_cache()
    with open_session(initializer) as session:
        session.run(train)
        with pytest.raises(tf.errors.DeadlineExceededError):
            session.run([train, blocking_op], options=tf.RunOptions(timeout_in_ms=200))
        with contextlib.suppress(tf.errors.OutOfRangeError):
            while True:
                session.run(train)
    assert table.items()[0][-1] == 8


@pytest.mark.slow
def test_heartbeat_with_rank_busy_beyond_timeout_does_not_abort_job():
    program = """
    import time
    mx_rec.init()
    time.sleep(8 * mx_rec.get_rank_id())
    """
    run = run_program(program, ranks=2, environment={"MXREC_TIMEOUT": 6})
    assert run.returncode == 0, run.stderr
