"""Real MPI ranks that persist between tests and run the functions that they are sent.

Run as a script, this file is one such rank.
"""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Client, Connection

import cloudpickle

TIMEOUT_SECONDS = 480  # it only detects hangs; a cold kernel cache on a busy machine takes minutes
_OPEN_MPI_VARIABLES = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}
MPIRUN = shutil.which("mpirun", path=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))


_WARM_PYTHON = os.path.join(os.path.dirname(__file__), "warm_python.py")
_STARTUP_VARIABLE_PREFIXES = ("TF_", "NUMBA_", "PYTHON")  # a forked interpreter would ignore these


@contextlib.contextmanager
def start_warm_python_servers():
    """Starts two servers that share the requests, so that ranks may differ in how they hash strings."""
    with contextlib.ExitStack() as stack:
        address = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "socket")
        listener = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        listener.bind(address)
        listener.listen(64)
        command = [sys.executable, _WARM_PYTHON, str(listener.fileno())]
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        for _ in range(2):
            stack.enter_context(
                subprocess.Popen(command, pass_fds=[listener.fileno()], start_new_session=True, **streams)
            )
        listener.close()
        os.environ["MXREC_TEST_WARM_PYTHON"] = address
        yield


@contextlib.contextmanager
def start_python(
    ranks, arguments, environment, launcher=MPIRUN, use_new_interpreter=False, launcher_options=(), **options
):
    """Starts Python, under `launcher` if `ranks` is given, and yields the process.

    `use_new_interpreter` bypasses the warm servers, for a test of what a process imports or of how its launcher
    reports its death.
    """
    command = [launcher, *launcher_options, "-n", str(ranks)] if ranks else []
    command.append(sys.executable)
    if not use_new_interpreter and not any(name.startswith(_STARTUP_VARIABLE_PREFIXES) for name in environment):
        command += ["-S", _WARM_PYTHON, os.environ["MXREC_TEST_WARM_PYTHON"]]
    command += map(str, arguments)
    variables = {**os.environ, **_OPEN_MPI_VARIABLES, **{name: str(value) for name, value in environment.items()}}
    with subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.terminate()  # unlike a kill, this lets the launcher end its ranks


def run_script(path, *arguments, **options):
    """Runs a script through `mxrec run`, and checks that it succeeds."""
    run = run_python("-m", "mx_rec", "run", path, *arguments, **options)
    assert run.returncode == 0, run.stderr[-6000:]
    return run


def run_python(*arguments, ranks=None, environment=None, **options):
    """Runs Python to completion, under mpirun if `ranks` is given."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with start_python(ranks, arguments, environment or {}, **pipes, **options) as process:
        output, errors = process.communicate(timeout=TIMEOUT_SECONDS)
        return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


class Cluster:
    """A job of `size` ranks. It starts on first use, and again after a failure."""

    def __init__(self, size, **environment):
        self.size = size
        self._environment = environment
        self._resources = contextlib.ExitStack()
        self._connections = []

    def _start_ranks(self):
        enter = self._resources.enter_context
        address = os.path.join(enter(tempfile.TemporaryDirectory()), "socket")
        listener = enter(socket.socket(socket.AF_UNIX))
        listener.bind(address)
        listener.listen(self.size)
        listener.settimeout(TIMEOUT_SECONDS)
        self._log = enter(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        self._launcher = enter(start_python(self.size, [__file__, address], self._environment, stderr=self._log))
        connections = [enter(Connection(listener.accept()[0].detach())) for _ in range(self.size)]
        self._connections = sorted(connections, key=Connection.recv)

    def run(self, function, *arguments):
        """Calls `function(rank, *arguments)` on every rank, in a new graph. Returns the results in rank order."""
        try:
            if not self._connections:
                self._start_ranks()
            for connection in self._connections:
                connection.send_bytes(cloudpickle.dumps((function, arguments)))
            deadline = time.monotonic() + TIMEOUT_SECONDS
            results = []
            for rank, connection in enumerate(self._connections):
                assert connection.poll(max(deadline - time.monotonic(), 0)), f"rank {rank} hangs"
                failure, result = connection.recv()
                assert not failure, f"rank {rank} failed:\n{failure}"
                results.append(result)
            return results
        except BaseException:
            self._log.seek(0)
            print(self._log.read()[-6000:], file=sys.stderr)
            self._resources.close()
            self._connections = []
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._resources:
            for connection in self._connections:
                connection.close()
            assert not self._connections or self._launcher.wait(TIMEOUT_SECONDS) == 0, "the ranks did not exit cleanly"


def _serve_requests(address):
    import tensorflow.compat.v1 as tf

    import mx_rec
    from mx_rec.checkpoint.reservations import release_all_reservations
    from mx_rec.compat import shims

    sys.path += shims.__path__
    mx_rec.init()
    with Client(address) as driver, contextlib.suppress(EOFError):
        driver.send(mx_rec.get_rank_id())
        while True:
            function, arguments = driver.recv()
            try:
                with contextlib.nullcontext() if "EAGER_RANKS" in os.environ else tf.Graph().as_default():
                    result = function(mx_rec.get_rank_id(), *arguments)
                # Each call represents a job, whose exit would release the directories that it has saved to.
                release_all_reservations()
                driver.send((None, result))
            except BaseException:
                driver.send((traceback.format_exc(), None))


if __name__ == "__main__":
    _serve_requests(sys.argv[1])
