"""Runs test functions in new processes whose TensorFlow has mock GPUs. `mock_gpu.cc` says what the mock covers."""

import ctypes
import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple, Set, Tuple

import cloudpickle
import filelock
import tensorflow as tf

SOURCE_PATH = Path(__file__).with_name("mock_gpu.cc")
_LIBRARY_VARIABLE = "MOCK_GPU_LIBRARY"


class GpuUsage(NamedTuple):
    """What a process has done with its mock GPUs. The integers are physical ids."""

    created: Set[int]  # for which TensorFlow created a device
    preallocated: Set[int]  # the same without memory growth, which takes all of a real GPU's memory
    used: Set[int]  # on which an arithmetic op ran
    ops: Set[str]  # the types of those ops
    empty_inputs: Set[Tuple[str, int]]  # the op type and input index of each tensor without elements


def get_gpu_usage():
    """Returns this process's `GpuUsage`. Call it inside a function that `run_on_mock_gpus` runs."""
    get_events = ctypes.CDLL(os.environ[_LIBRARY_VARIABLE]).mock_gpu_get_events
    get_events.restype = ctypes.c_char_p
    events = [line.split() for line in get_events().decode().splitlines()]
    return GpuUsage(
        created={int(gpu_id) for kind, _, gpu_id in events if kind == "device"},
        preallocated={int(gpu_id) for kind, memory, gpu_id in events if (kind, memory) == ("device", "whole")},
        used={int(gpu_id) for kind, _, gpu_id in events if kind == "op"},
        ops={op_type for kind, op_type, _ in events if kind == "op"},
        empty_inputs={(op_type, int(index)) for kind, op_type, index in events if kind == "empty_input"},
    )


def build_library():
    """Returns the path of the mock for this TensorFlow, and compiles it unless the user's cache directory has it."""
    flags = ["-std=c++14", "-DTF1"] if tf.__version__.startswith("1.") else []
    flags += ["-O0", "-w", "-DNDEBUG", "-shared", "-fPIC", *tf.sysconfig.get_compile_flags()]
    digest = hashlib.sha256(SOURCE_PATH.read_bytes() + repr([tf.__version__, flags]).encode()).hexdigest()[:16]
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mx_rec_tests")
    cache_directory.mkdir(parents=True, exist_ok=True)
    path = cache_directory / f"mock_gpu_{digest}.so"
    with filelock.FileLock(f"{path}.lock"):
        if not path.exists():
            command = ["g++", *flags, SOURCE_PATH, "-o", f"{path}.partial", *tf.sysconfig.get_link_flags()]
            subprocess.run(command, check=True)
            os.replace(f"{path}.partial", path)
    return path


def run_on_mock_gpus(function, *arguments, gpu_count=1, ranks=None):
    """Calls `function(rank, *arguments)` in new processes, before any `init`. Returns the results in rank order.

    Skips the calling test if the mock cannot be built.
    """
    import pytest
    from cluster import run_python

    if not tf.test.is_built_with_cuda():
        pytest.skip("the mock GPU needs a TensorFlow that is built with CUDA, such as the full `tensorflow` wheel")
    if shutil.which("g++") is None:
        pytest.skip("the mock GPU needs g++")
    environment = {_LIBRARY_VARIABLE: build_library(), "MOCK_GPUS": gpu_count, "MXREC_DEVICE": ""}
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "call").write_bytes(cloudpickle.dumps((function, arguments)))
        run = run_python(SOURCE_PATH.with_name("run_rank.py"), directory, ranks=ranks, environment=environment)
        assert run.returncode == 0, run.stderr[-6000:]
        return [cloudpickle.loads(Path(directory, str(rank)).read_bytes()) for rank in range(ranks or 1)]
