"""The import graph of the modules. import-linter checks the directions between packages, as set in pyproject.toml."""

import ast
import subprocess
import sys
from pathlib import Path

import numpy as np
from scipy.sparse.csgraph import connected_components

ROOT = Path(__file__).parents[2]
NEUTRAL_PACKAGES = ("common", "numerics", "config", "native", "storage", "distributed", "runtime", "checkpoint")
MODULE_PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).replace(".__init__", ""): path
    for path in sorted((ROOT / "mx_rec").rglob("*.py"))
}


def find_imported_modules(path):
    """Includes the imports in functions and under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in MODULE_PATHS else node.module


def test_import_graph_has_no_cycle():
    names = np.array(list(MODULE_PATHS))
    edges = np.array([np.isin(names, [*find_imported_modules(path), ""]) for path in MODULE_PATHS.values()])
    assert edges.any()
    _, components = connected_components(edges, connection="strong")
    cycles = [names[components == component].tolist() for component in np.flatnonzero(np.bincount(components) > 1)]
    assert cycles == []


def test_neutral_packages_without_frameworks_import():
    names = [name for name in MODULE_PATHS if name.partition(".")[2].startswith(NEUTRAL_PACKAGES)]
    program = f"import sys; sys.modules.update(tensorflow=None, keras=None, torch=None); import {', '.join(names)}"
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
