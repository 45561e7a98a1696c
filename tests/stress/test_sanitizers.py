"""Runs other tests on a copy of the package whose kernels and bridge are instrumented by sanitizers."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from scale import IS_LONG

ROOT = Path(__file__).parent.parent.parent
QUICK_TEST_FILES = ["test_lookup.py", "test_modifier.py"]
LONG_TEST_FILES = [
    *(f"test_{name}.py" for name in ("pooling", "precision", "policies", "ssd", "checkpoints", "grouping")),
    *(f"unit/test_{name}.py" for name in ("host_table", "pooling_kernels", "tiers", "training_properties")),
]
# Its output array is one element too short. This verifies that the sanitizer detects an overflow in a kernel.
BUFFER_OVERFLOW_PROGRAM = """
import numpy as np
from mx_rec.native.thread_pool import ThreadPool
from mx_rec.numerics.initializers import Distribution, Initializer
from mx_rec.storage.base import StorageLayout
from mx_rec.storage.batch_plan import AccessMode
from mx_rec.storage.host.table import HostTable
table = HostTable("items", StorageLayout.from_dim(20), Initializer(Distribution.CONSTANT, (0.0,)), ThreadPool(1))
table.gather_rows(table.prepare_batch(np.arange(100)), AccessMode.TRAIN, np.empty(20 * 100 - 1, np.float32))
"""


@pytest.mark.timeout(3000)
def test_kernels_and_ops_under_sanitizers_make_no_invalid_access(tmp_path):
    for name in ("mx_rec", "tests"):
        shutil.copytree(str(ROOT / name), str(tmp_path / name), ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    shutil.copy(str(ROOT / "pyproject.toml"), str(tmp_path))
    shutil.copy(str(Path(__file__).with_name("checked_kernels.py")), str(tmp_path / "sitecustomize.py"))
    flags = ["-std=gnu11", "-g", "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-shared", "-fPIC"]
    bridge = tmp_path / "mx_rec" / "tf" / "ops" / "libmxrec_bridge.so"
    subprocess.run(["gcc", *flags, *map(str, ROOT.glob("ops/*.c")), "-o", str(bridge)], check=True)
    libraries = [
        subprocess.check_output(["gcc", f"-print-file-name={name}.so"], text=True).strip()
        for name in ("libasan", "libstdc++")
    ]
    environment = {
        **{name: value for name, value in os.environ.items() if not name.startswith(("MXREC_TEST", "PYTEST"))},
        "LD_PRELOAD": " ".join(libraries),
        # Python leaks memory at exit, and TensorFlow mismatches its allocation and deallocation functions.
        "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0:new_delete_type_mismatch=0:quarantine_size_mb=32",
        # The sanitizer checks the remote address of a process_vm_readv as if it were local.
        "UCX_TLS": "^cma",
        "MPIR_CVAR_CH4_CMA_ENABLE": "0",
        "NUMBA_BOUNDSCHECK": "1",
        "PYTHONPATH": str(tmp_path),
        "MXREC_CACHE_DIR": str(tmp_path / "kernels"),
    }

    def run_python(*arguments):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.run([sys.executable, *arguments], cwd=str(tmp_path / "tests"), env=environment, **options)

    test_files = QUICK_TEST_FILES + LONG_TEST_FILES if IS_LONG else QUICK_TEST_FILES
    warning_filter = "error::pytest.PytestUnraisableExceptionWarning"
    result = run_python("-m", "pytest", "-qs", "--all", "-W", warning_filter, *test_files)
    print(result.stdout.splitlines()[-1])
    assert result.returncode == 0, result.stdout[-6000:]
    assert "heap-buffer-overflow" in run_python("-c", BUFFER_OVERFLOW_PROGRAM).stdout
