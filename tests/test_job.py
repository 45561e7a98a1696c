"""The start and the normal or abnormal end of a job. Each test starts new processes."""

import textwrap

import pytest
import tensorflow.compat.v1 as tf
from cluster import Cluster, run_python
from helpers import create_test_table, open_session

import mx_rec
from mx_rec.runtime.context import get_runtime

PREAMBLE = """
import os, sys
import tensorflow.compat.v1 as tf
import mx_rec
tf.disable_eager_execution()
"""
LOOKUP = """
table = mx_rec.create_table(tf.int64, 2, "table", tf.random_normal_initializer())
rows = mx_rec.sparse_lookup(table, [1, 2])
session = tf.Session()
"""


def run_program(*parts, **options):
    """Runs the code fragments `parts` as one program, after `PREAMBLE`."""
    return run_python("-c", "\n".join(map(textwrap.dedent, [PREAMBLE, *parts])), **options)


def make_slow_case(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def get_op_error_message(function):
    try:
        function()
    except tf.errors.OpError as error:
        return error.message


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "expected_message"), [(3, "ranks 1, 2 did not enter"), (2, "rank 1 did not enter")])
def test_evaluation_on_one_rank_only_names_missing_ranks(ranks, expected_message):
    def evaluate_on_rank_0(rank):
        rows = mx_rec.sparse_lookup(create_test_table(), [1], is_train=False)
        total = mx_rec.allreduce(1.0)
        with open_session() as session:
            session.run([rows, total])  # loads the kernels, which may take longer than the following timeout
            get_runtime().communicator._scheduler._timeout = 5
            if rank == 0:
                return get_op_error_message(lambda: session.run(rows))
            if ranks == 2:  # rank 1 continues to train; with 3 ranks the others are idle
                return get_op_error_message(lambda: session.run(total))

    with Cluster(ranks) as cluster:
        errors = cluster.run(evaluate_on_rank_0)
    assert expected_message in errors[0] and "evaluation lookup" in errors[0]
    assert ranks == 3 or "rank 0" in errors[1]


@pytest.mark.slow
def test_allreduce_of_different_sizes_raises_on_all_ranks():
    def reduce_tensor(rank):
        with open_session() as session:
            return get_op_error_message(lambda: session.run(mx_rec.allreduce(tf.ones(rank + 1))))

    with Cluster(2) as cluster:
        assert all("tensors of [1, 2] values" in error for error in cluster.run(reduce_tensor))


@pytest.mark.parametrize(
    ("exit_statement", "cause"),
    [
        ("sys.exit()", "rank 1 has finished"),
        ("raise KeyError('lost')", "KeyError: 'lost'"),
        make_slow_case("os._exit(3)", ""),
    ],
)
def test_job_with_rank_that_exits_early_fails(exit_statement, cause):
    program = f"""
    for step in range(5):
        session.run(rows)
        if step == 2 and mx_rec.get_rank_id() == 1:
            {exit_statement}
    print("finished all steps")
    """
    run = run_program("mx_rec.init()", LOOKUP, program, ranks=2)
    assert run.returncode and cause in run.stderr and "finished all steps" not in run.stdout


@pytest.mark.all_versions
def test_init_under_launcher_of_another_mpi_raises():
    # Each MPI ignores the other's variables, and would take this process for a whole job.
    from mpi4py import rc

    rc.initialize = False
    from mpi4py import MPI

    variable = "PMI_SIZE" if MPI.get_vendor()[0] == "Open MPI" else "OMPI_COMM_WORLD_SIZE"
    run = run_program("mx_rec.init()", environment={variable: 2})
    assert run.returncode and "started 2 ranks, but mpi4py uses another MPI" in run.stderr


def test_single_process_loads_no_mpi_and_closes_tables_at_termination():
    run = run_program(
        "mx_rec.init(prefetch_batch_number=5)",
        LOOKUP,
        """
        session.run(rows)
        assert "mpi4py" not in sys.modules
        mx_rec.terminate_config_initializer()
        mx_rec.terminate_config_initializer()
        session.run(rows)
        """,
    )
    assert "does not know: prefetch_batch_number" in run.stderr and "has nothing to do" in run.stderr
    assert "table 'table' was used after terminate_config_initializer()" in run.stderr


def test_init_seed_determines_rows_and_has_fixed_default():
    first, second, seeded = (
        run_program(f"mx_rec.init(seed={seed})", LOOKUP, "print(session.run(rows))").stdout for seed in (None, None, 5)
    )
    assert first == second != seeded != ""


def test_lookup_out_of_memory_raises_and_leaves_table_usable():
    program = """
    import resource
    table = mx_rec.create_table(tf.int64, 4096, "table", tf.ones_initializer())
    ids = tf.placeholder(tf.int64)
    session = tf.Session()
    total = tf.reduce_min(mx_rec.sparse_lookup(table, ids))
    session.run(total, {ids: range(1000)})
    address_space_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (address_space_bytes + (400 << 20),) * 2)
    try:
        for first_id in range(0, 10**6, 1000):
            session.run(total, {ids: range(first_id, first_id + 1000)})
    except tf.errors.ResourceExhaustedError as error:
        print(error.message, table.size() == first_id, session.run(total, {ids: range(1000)}))
    """
    output = run_program("mx_rec.init()", program).stdout
    assert "table 'table' ran out of memory" in output and output.endswith("True 1.0\n")


@pytest.mark.all_versions  # Open MPI, and the subprocess module of Python 3.7, which forks
def test_init_after_termination_reconnects_ranks_without_fork_or_leak():
    program = """
import ctypes, threading
import numpy as np
import mx_rec
mx_rec.get_rank_id()  # initializes MPI
libc = ctypes.CDLL(None)
libc.__register_atfork(libc.abort, None, None, None)  # as libfabric's EFA provider does
import tensorflow.compat.v1 as tf
tf.disable_eager_execution()
for _ in range(3):
    mx_rec.init()
    with tf.Graph().as_default(), tf.Session() as session:
        table = mx_rec.create_table(tf.int64, 2, "table", tf.ones_initializer())
        rows = mx_rec.sparse_lookup(table, np.arange(10_000))
        mean = mx_rec.allreduce(tf.cast(rows, tf.float16) * 40_000, "mean")
        assert (session.run(mean) == 40_000).all()
    mx_rec.terminate_config_initializer()
names = [thread.name for thread in threading.enumerate()]
assert names.count("mx_rec-progress") == 1 and names.count("mx_rec-interrupts") <= 1, names
if mx_rec.get_rank_id() == 0:
    try:
        mx_rec.init()
    except RuntimeError as error:
        print(error)
"""
    run = run_python("-c", program, ranks=2, use_new_interpreter=True)
    assert run.returncode == 0 and "] ERROR" not in run.stderr, run.stderr
    assert "1 of 2 ranks exited instead" in run.stdout


def test_job_opens_no_listening_port():
    program = """
    import socket
    from mpi4py import MPI
    def list_listening_ports():
        inodes = {os.path.realpath(entry).rpartition("[")[2][:-1] for entry in os.scandir("/proc/self/fd")}
        lines = [line.split() for kind in ("tcp", "tcp6", "udp", "udp6") if os.path.exists(f"/proc/net/{kind}")
                 for line in open(f"/proc/net/{kind}")]
        return {line[1] for line in lines if line[9] in inodes and line[3] in ("0A", "07")}
    initial_ports = list_listening_ports()
    mx_rec.init()
    """
    check = """
    session.run(rows)
    assert list_listening_ports() == initial_ports
    with socket.socket() as control:
        control.bind(("127.0.0.1", 0))
        control.listen()
        assert list_listening_ports() > initial_ports
    """
    run = run_program(program, LOOKUP, check, ranks=2)
    assert run.returncode == 0, run.stderr
