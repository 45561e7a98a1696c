"""The package as users get it, away from the checkout."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from cluster import run_python
from test_docs import find_programs

ROOT = Path(__file__).parent.parent


def run_pip(command, *arguments):
    run = run_python("-m", "pip", command, "--no-deps", "--no-index", "--no-build-isolation", *arguments)
    assert run.returncode == 0, run.stderr


def copy_sources(target):
    for directory in ("mx_rec", "ops"):
        shutil.copytree(ROOT / directory, target / directory, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, target)


def build_wheel(sources):
    run_pip("wheel", "--wheel-dir", sources, sources)
    (wheel,) = sources.glob("mx_rec-*-py3-none-*.whl")
    return wheel


def create_git_url(sources):
    for command in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit --no-gpg-sign -m sources"):
        subprocess.run(["git", *command.split()], cwd=sources, check=True, capture_output=True)
    return "git+" + sources.as_uri()


@pytest.mark.slow
@pytest.mark.parametrize(("build_package", "ranks"), [(build_wheel, 2), (create_git_url, None)])
def test_installed_package_trains_without_writing_to_its_directory(tmp_path, build_package, ranks):
    installed = tmp_path / "installed"
    copy_sources(tmp_path / "sources")
    run_pip("install", "--target", installed, build_package(tmp_path / "sources"))
    files = set(installed.rglob("*"))
    environment = {"PYTHONPATH": installed, "PYTHONDONTWRITEBYTECODE": 1}
    if ranks:  # a first run, by a user whose cache directory cannot be made
        environment.update(MXREC_CACHE_DIR="/proc/unwritable", TMPDIR=tmp_path)
    program = find_programs("README.md")[1] + f"assert mx_rec.__file__.startswith({str(installed)!r})"
    run = run_python("-c", program, ranks=ranks, environment=environment, cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert float(re.search(r"loss (\d\.\d+)", run.stdout)[1]) < 0.1
    assert set(installed.rglob("*")) == files
