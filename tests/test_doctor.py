"""`mxrec doctor`."""

import os

import pytest
from cluster import MPIRUN, run_python


def run_doctor(**environment):
    """Returns the finished process, and the status of each check by name."""
    run = run_python("-m", "mx_rec", "doctor", environment=environment)
    lines = [line for line in run.stdout.splitlines() if line[:1].strip()]
    return run, {line[9:].split(":")[0]: line.split()[0] for line in lines}


@pytest.mark.slow
def test_doctor_working_installation_passes():
    run, statuses = run_doctor(PATH=os.pathsep.join([os.path.dirname(MPIRUN), os.environ["PATH"]]))
    assert run.returncode == 0 and list(statuses.values()) == ["ok"] * 8, run.stdout
    assert "trained on 2 rank(s)" in run.stdout


@pytest.mark.slow
def test_doctor_launcher_of_other_mpi_fails(tmp_path):
    (tmp_path / "mpirun").write_text('#!/bin/sh\nshift 2\n"$@"\n')
    (tmp_path / "mpirun").chmod(0o755)
    run, statuses = run_doctor(PATH=os.pathsep.join([str(tmp_path), os.environ["PATH"]]))
    assert run.returncode == 1 and [name for name in statuses if statuses[name] != "ok"] == ["two ranks"]
    assert "did not find each other" in run.stdout and "must come first on the PATH" in run.stdout


@pytest.mark.slow
def test_doctor_invalid_variable_is_named_and_dependent_checks_are_skipped():
    run, statuses = run_doctor(MXREC_THREADS="many")
    assert (run.returncode, statuses["one process"], statuses["two ranks"]) == (1, "FAILED", "skipped")
    assert "MXREC_THREADS must be an integer" in run.stdout


def test_doctor_without_tensorflow_runs_other_checks_and_names_the_package(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['tensorflow'] = None\n")
    run, statuses = run_doctor(
        PATH=os.pathsep.join([os.path.dirname(MPIRUN), os.environ["PATH"]]),
        PYTHONPATH=os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")])),
    )
    assert run.returncode == 1 and "Traceback" not in run.stderr
    assert statuses == {
        "TensorFlow": "FAILED",
        "bridge": "skipped",
        "kernel cache": "ok",
        "devices": "skipped",
        "one process": "skipped",
        "MPI": "ok",
        "launcher": "ok",
        "two ranks": "skipped",
    }
    assert "mx_rec needs TensorFlow" in run.stdout and "pip install tensorflow-cpu" in run.stdout
