"""Runs measurements in worker processes, each in its implementation's environment, and prints Markdown tables."""

import atexit
import functools
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import IO, Any, Dict, Mapping, Optional, Sequence, Tuple

from cases import Case, Implementation
from workload import Workload

Result = Dict[str, float]

_DIRECTORY = Path(__file__).resolve().parent
_REQUIREMENTS = {  # they conflict, so each peer has a virtual environment
    "tensorflow-1.15": ["tensorflow==1.15.5", "protobuf<3.21", "filelock", "numba", "platformdirs", "xxhash"],
    "addons": ["tensorflow==2.16.2", "tensorflow-recommenders-addons==0.8.1", "tf-keras==2.16.*", "setuptools<80"],
    "torch": ["torch==2.13.0", "fbgemm-gpu-cpu==1.8.*", "tensordict", "torchmetrics", "iopath", "pyre-extensions"],
}
_REQUIREMENTS_WITHOUT_DEPENDENCIES = {"torch": "torchrec==1.8.*"}  # it requires the GPU build of FBGEMM


def get_python(environment: str) -> str:
    """Returns the interpreter of `environment`, which is installed on first use. "current" is this process's."""
    if environment == "current":
        return sys.executable
    directory = Path(os.environ.get("MXREC_BENCHMARK_ENVIRONMENTS", _DIRECTORY / ".environments")) / environment
    python = str(directory / "bin" / "python")
    marker = directory / "installed"
    requirements = " ".join(_REQUIREMENTS[environment])
    if not marker.exists() or marker.read_text() != requirements:
        print(f"Installing {requirements} in {directory}", file=sys.stderr)
        base_python = sys.executable
        if environment == "tensorflow-1.15":
            base_python = subprocess.check_output([str(_DIRECTORY.parent / ".ci" / "python"), "3.7"], text=True).strip()
        subprocess.run([base_python, "-m", "venv", "--clear", str(directory)], check=True)
        for packages in (["pip==24.0"], _REQUIREMENTS[environment]):
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        if environment in _REQUIREMENTS_WITHOUT_DEPENDENCIES:
            package = _REQUIREMENTS_WITHOUT_DEPENDENCIES[environment]
            subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-deps", package], check=True)
        marker.write_text(requirements)
    return python


def _build_environment_variables(variables: Mapping[str, str]) -> Dict[str, str]:
    return {**os.environ, "MXREC_DEVICE": "host", "PYTHONPATH": str(_DIRECTORY.parent), **variables}


@functools.lru_cache(maxsize=None)
def _start_server(python: str, script: str, variables: Tuple[Tuple[str, str], ...]) -> Tuple[Any, IO[str]]:
    log = tempfile.TemporaryFile("w+")  # noqa: SIM115
    server = subprocess.Popen(
        [python, str(_DIRECTORY / script)],
        env=_build_environment_variables(dict(variables)),
        text=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=log,
    )
    return server, log


def run_worker(
    script: str, arguments: Mapping[str, object], environment: str = "current", variables: Optional[Dict] = None
) -> Result:
    """Returns `measure(**arguments)` of `script`, from a new child of a server that has imported the script."""
    server, log = _start_server(get_python(environment), script, tuple((variables or {}).items()))
    print(json.dumps(arguments), file=server.stdin, flush=True)
    response = server.stdout.readline()
    if not response:
        log.seek(0)
        raise SystemExit(f"{script} failed on {arguments}:\n{log.read()[-3000:]}")
    return json.loads(response)


def measure_case_on_ranks(case: Case, implementation: Implementation, rank_count: int) -> Result:
    """Returns rank 0's result. Each rank has one core if there are enough."""
    arguments = _build_arguments(case, implementation, implementation.variants[0])
    cores = sorted(os.sched_getaffinity(0))[:rank_count]
    command = ["taskset", "-c", ",".join(map(str, cores))]
    if rank_count > 1:
        launcher = shutil.which("mpirun", path=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))
        command += [launcher or "mpirun", "-n", str(rank_count)]
    command += [get_python(implementation.environment), str(_DIRECTORY / implementation.script), json.dumps(arguments)]
    variables = _build_environment_variables(implementation.variables)
    process = subprocess.run(command, env=variables, capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{process.stderr[-3000:]}")
    return json.loads(process.stdout.splitlines()[-1])


@functools.lru_cache(maxsize=None)
def _create_workload_directory(workload: Workload) -> str:
    directory = tempfile.mkdtemp(prefix="mx_rec-benchmark-")
    atexit.register(shutil.rmtree, directory)
    workload.write_files(Path(directory))
    return directory


def _build_arguments(case: Case, implementation: Implementation, variant: str) -> Dict[str, object]:
    """Returns the arguments of a step script's `measure`."""
    arguments = {**case._asdict(), "backend": implementation.backend, "variant": variant}
    arguments["directory"] = _create_workload_directory(arguments.pop("workload"))
    return arguments


def measure_case(case: Case, implementation: Implementation, repeat_count: int) -> Result:
    """Returns the fastest result among the implementation's variants and repetitions."""
    results = [
        run_worker(
            implementation.script,
            _build_arguments(case, implementation, variant),
            implementation.environment,
            implementation.variables,
        )
        for variant in implementation.variants * repeat_count
    ]
    for result in results:
        check_displacements(case, {f"one run of {implementation.name}": results[0], "another": result})
    return min(results, key=lambda result: result["milliseconds"])


def check_displacements(case: Case, results: Mapping[str, Result]) -> None:
    """Ends the run unless training has moved the rows equally far in all `results`."""
    displacements = {name: result["displacement"] for name, result in results.items() if "displacement" in result}
    tolerance = 0.02 if case.optimizer == "ftrl" else 1e-3  # FTRL replaces a row, so the random initial value matters
    if displacements and not math.isclose(min(displacements.values()), max(displacements.values()), rel_tol=tolerance):
        raise SystemExit(f"the mean changes of the rows differ for {case}: {displacements}")


def _format_cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    if math.isnan(value):
        return ""
    return f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(_format_cell, cells)) + " |", flush=True)


def print_header(caption: str, columns: Sequence[str]) -> None:
    print(f"\n{caption}\n")
    print_row(*columns)
    print("|---" * len(columns) + "|")
