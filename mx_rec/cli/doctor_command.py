"""`mxrec doctor`: checks an installation, and says how to fix each failure.

Each check imports the libraries that it tests, so a missing one fails only that check. Checks that could crash the
interpreter run in a subprocess.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from typing import Callable, List, NamedTuple, Sequence

_TIMEOUT_SECONDS = 300  # a first run compiles the kernels
_MPI_PROBE = """
from mpi4py import MPI
print(" ".join(MPI.Get_library_version().splitlines()[0].split(",")[0].split()))
raise SystemExit(0 if MPI.Query_thread() == MPI.THREAD_MULTIPLE else "this MPI lacks MPI_THREAD_MULTIPLE")
"""
_GPU_PROBE = "import tensorflow as tf; print(len(tf.config.experimental.list_physical_devices('GPU')), 'GPU(s)')"
# The smoke test starts two ranks, which must also work on a node with one core.
_OVERSUBSCRIBE = {"OMPI_MCA_rmaps_base_oversubscribe": "1", "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe"}


class _Check(NamedTuple):
    name: str
    run: Callable[[], str]  # returns a description of the result, or raises
    remedy: str
    prerequisites: Sequence[str] = ()  # the names of the checks that must pass first


def add_command(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    """Adds the `doctor` command to `subparsers`."""
    description = "Checks TensorFlow, the bridge, the kernel cache, devices and MPI, and runs a tiny job on 2 ranks."
    parser = subparsers.add_parser("doctor", help="check this installation", description=description)
    parser.set_defaults(execute=_execute_command)


def _run_subprocess(command: Sequence[str]) -> str:
    """Returns the standard output of `command`. Raises RuntimeError with the cause if it fails or times out."""
    with subprocess.Popen(
        command,
        env={**_OVERSUBSCRIBE, **os.environ, "TF_CPP_MIN_LOG_LEVEL": "2"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as process:
        try:
            stdout, stderr = process.communicate(timeout=_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            process.terminate()  # unlike SIGKILL, SIGTERM lets a launcher terminate its ranks
            raise RuntimeError(f"timed out after {_TIMEOUT_SECONDS} s") from None
    if process.returncode:
        lines = [line.strip() for line in stderr.splitlines() if re.search(r"\w", line)]
        causes = [line for line in lines if re.match(r"[\w.]*(Error|Exception): ", line)]
        raise RuntimeError(" ".join(causes[-1:] or lines[:3]) or f"exited with status {process.returncode}")
    return stdout.strip()


def _check_tensorflow() -> str:
    from mx_rec.tf.types import tensorflow

    return f"{tensorflow.__version__} on Python {sys.version.split()[0]}"


def _check_bridge() -> str:
    from mx_rec.tf.ops import bridge

    return f"loaded from {bridge.load_library()}"


def _check_kernel_cache() -> str:
    from mx_rec.native.kernel_cache import ENTRY_SUFFIX, get_cache_directory

    directory = get_cache_directory()
    entry_count = len(list(directory.glob(f"*{ENTRY_SUFFIX}")))
    return f"{directory} holds {entry_count} compiled kernel(s)"


def _check_devices() -> str:
    return _run_subprocess([sys.executable, "-c", _GPU_PROBE])


def _check_mpi() -> str:
    return _run_subprocess([sys.executable, "-c", _MPI_PROBE])


def _find_launcher() -> str:
    path = shutil.which("mpirun")
    if path is None:
        raise RuntimeError("there is no mpirun on the PATH")
    return path


def _run_smoke_test(*launcher_arguments: str) -> str:
    return _run_subprocess([*launcher_arguments, sys.executable, "-m", "mx_rec.cli.smoke_test"])


def _check_two_ranks() -> str:
    output = _run_smoke_test(_find_launcher(), "-n", "2")
    if output.count("on 2 rank(s)") != 1:
        raise RuntimeError("the launcher started processes that did not find each other")
    return output


_MPIRUN_HINT = (
    f"The mpich package installs its mpirun in {os.path.dirname(sys.executable)}, which must come first on the PATH."
)
_CHECKS = (
    _Check("TensorFlow", _check_tensorflow, "Install TensorFlow 1.15, or 2.6 or later: pip install tensorflow-cpu"),
    _Check(
        "bridge",
        _check_bridge,
        "Install a C compiler, and then reinstall mx_rec: pip install --force-reinstall --no-deps .",
        ["TensorFlow"],
    ),
    _Check("kernel cache", _check_kernel_cache, "Set MXREC_CACHE_DIR to a writable directory."),
    _Check(
        "devices",
        _check_devices,
        "Check the GPU driver, or hide the GPUs with CUDA_VISIBLE_DEVICES=-1.",
        ["TensorFlow"],
    ),
    _Check(
        "one process",
        _run_smoke_test,
        "Check the MXREC_ variables; MXREC_DEVICE=host avoids GPUs.",
        ["TensorFlow", "bridge", "kernel cache"],
    ),
    _Check(
        "MPI",
        _check_mpi,
        "One process needs no MPI. For several, pip install mpich, or load your cluster's MPI and reinstall mpi4py.",
    ),
    _Check("launcher", _find_launcher, f"One process needs no launcher. {_MPIRUN_HINT}"),
    _Check(
        "two ranks",
        _check_two_ranks,
        f"The launcher must belong to the MPI above. {_MPIRUN_HINT}",
        ["one process", "MPI", "launcher"],
    ),
)


def _run_check(check: _Check, unsuccessful_names: Sequence[str]) -> bool:
    """Prints the result of `check`, and returns whether it passed. It is skipped if a prerequisite did not pass."""
    missing_names = [name for name in check.prerequisites if name in unsuccessful_names]
    if missing_names:
        print(f"skipped  {check.name}: it needs {missing_names[0]}", flush=True)
        return False
    try:
        result = check.run()
    except Exception as error:
        print(f"FAILED   {check.name}: {error}\n         {check.remedy}", flush=True)
        return False
    print(f"ok       {check.name}: {result}", flush=True)
    return True


def _execute_command(arguments: argparse.Namespace) -> int:
    unsuccessful_names: List[str] = []
    for check in _CHECKS:
        if not _run_check(check, unsuccessful_names):
            unsuccessful_names.append(check.name)
    return 1 if unsuccessful_names else 0
