"""`mxrec run`, and the libraries that can replace MPI for dense tensors."""

import importlib.util
import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from cluster import run_python, run_script
from reference import assert_close

REPORT_SCRIPT = """
import json, sys
import tensorflow
from npu_device.compat.v1.npu_init import *
import rec_sdk_common
from rec_sdk_common.util.tf_adapter import hccl_ops as adapter_ops
import sibling

info = rec_sdk_common.communication.hccl.hccl_info
assert __name__ == "__main__" and adapter_ops is hccl_ops and tf.Session is tensorflow.compat.v1.Session
ranks = [get_rank_id(), get_local_rank_id(), info.get_rank_id(), info.get_device_id()]
ranks += [int(os.environ[name]) for name in ("OMPI_COMM_WORLD_RANK", "RANK_ID", "ASCEND_DEVICE_ID")]
sizes = [get_rank_size(), get_local_rank_size(), info.get_rank_size(), info.get_local_rank_size()]
sizes += [int(os.environ[name]) for name in ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "RANK_SIZE")]
from mpi4py import MPI
with open(f"{MPI.COMM_WORLD.Get_rank()}.json", "w") as file:
    json.dump([list(set(ranks)), list(set(sizes)), sys.argv[1:], tf.executing_eagerly()], file)
"""
ONE_SLURM_TASK = {"SLURM_STEP_NUM_TASKS": 1, "SLURM_PROCID": 0}


@pytest.fixture
def script(tmp_path):
    directory = tmp_path / "a directory"
    directory.mkdir()
    (directory / "sibling.py").touch()
    (directory / "main.py").write_text(REPORT_SCRIPT)
    return directory / "main.py"


@pytest.mark.all_versions
@pytest.mark.parametrize(("rank_count", "environment"), [(None, {}), (3, {}), (2, ONE_SLURM_TASK)])
def test_run_script_gets_arguments_and_rank_before_init(script, tmp_path, rank_count, environment):
    run_script(script, "--eager", "-m", "a b", ranks=rank_count, environment=environment, cwd=tmp_path)
    for rank in range(rank_count or 1):
        expected = [[rank], [rank_count or 1], ["--eager", "-m", "a b"], False]
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == expected


def test_run_module_with_eager_option_keeps_default_execution_mode(script):
    run_script("--eager", "-m", "main", "x", cwd=script.parent)
    assert json.loads((script.parent / "0.json").read_text()) == [[0], [1], ["x"], sys.version_info >= (3, 8)]


@pytest.mark.all_versions
@pytest.mark.parametrize("statement", ["raise KeyError('script_error')", "raise SystemExit(3)"])
def test_run_rank_failure_before_init_aborts_job(script, statement):
    script.write_text(f"from mpi4py import MPI\nif MPI.COMM_WORLD.rank:\n    {statement}\nMPI.COMM_WORLD.Barrier()")
    run = run_python("-m", "mx_rec", "run", script, ranks=2)
    assert run.returncode and ("KeyError: 'script_error'" in run.stderr) == ("script_error" in statement)


def test_run_missing_script_is_named_in_error():
    run = run_python("-m", "mx_rec", "run", "absent.py")
    assert run.returncode == 2 and "there is no script 'absent.py'" in run.stderr


@pytest.mark.slow
def test_run_installed_npu_bridge_overrides_shim_and_reduces_dense_tensors(script, tmp_path):
    """Uses a mock of the package, because the real one needs Ascend hardware."""
    package = tmp_path / "site" / "npu_bridge"
    (package / "hccl").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "hccl" / "hccl_ops.py").write_text(
        "def allreduce(x, reduction):\n    return x * {'sum': 100}[reduction]"
    )
    script.write_text(
        "import mx_rec, tensorflow.compat.v1 as tf\n"
        "mx_rec.init()\n"
        "results = mx_rec.allreduce([tf.constant(1.0), tf.constant(1.0, tf.float64)], 'mean')\n"
        "assert tf.Session().run(results) == [50, 1]"
    )
    assert run_script(script, ranks=2, environment={"PYTHONPATH": tmp_path / "site"}).returncode == 0


@pytest.mark.slow
@pytest.mark.skipif(
    not (os.getenv("MXREC_TEST_HOROVOD") or importlib.util.find_spec("horovod")), reason="Horovod is not installed"
)
def test_run_dense_training_with_horovod_matches_mpi(tmp_path):
    path = Path(__file__).parent / "scripts" / "with_horovod.py"
    horovodrun = ["-m", "horovod.runner.launch", "--mpi", "-np", 2, sys.executable, "-m", "mx_rec", "run", path]
    outcomes = []
    for reducer in ("mpi", "horovod", "hvd.DistributedOptimizer"):
        run = run_python(*horovodrun, reducer, cwd=tmp_path)
        assert run.returncode == 0, run.stderr[-4000:]
        results = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
        assert results[0]["weights"] == results[1]["weights"] and results[0]["uses_horovod"] == (reducer != "mpi")
        assert [len(result["losses"]) for result in results] == [60, 60]
        assert results[0]["losses"][-1] < results[0]["losses"][0] / 2
        assert results[0]["reduced"] == [5, 2.5, 3, 2, 6] and [result["evaluated"] for result in results] == [
            [2],
            [2, 1],
        ]
        outcomes.append(np.concatenate([results[0]["weights"], *(result["losses"] for result in results)]))
    assert_close(outcomes[1:], [outcomes[0]] * 2)
