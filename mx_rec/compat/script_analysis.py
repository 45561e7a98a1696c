"""Reads a script and the local modules that it imports, to find out which TensorFlow API they are written for.

Nothing is executed, and TensorFlow is not imported: the result decides how it must be imported.
"""

import ast
import os
import re
import sysconfig
from importlib.machinery import PathFinder
from typing import Dict, Iterator, List, NamedTuple, Optional, Sequence, Set

# TensorFlow 2 has none of these, so a program that uses one can only be written for TensorFlow 1.
TF1_ONLY_NAMES = (
    "AUTO_REUSE",
    "ConfigProto",
    "FixedLenFeature",
    "GraphKeys",
    "InteractiveSession",
    "Session",
    "add_to_collection",
    "app",
    "contrib",
    "data.make_initializable_iterator",
    "data.make_one_shot_iterator",
    "disable_eager_execution",
    "flags",
    "get_collection",
    "get_default_graph",
    "get_variable",
    "gfile",
    "global_variables",
    "global_variables_initializer",
    "layers",
    "logging",
    "nn.rnn_cell",
    "placeholder",
    "python_io",
    "random_normal",
    "random_uniform",
    "reset_default_graph",
    "set_random_seed",
    "train.AdagradOptimizer",
    "train.AdamOptimizer",
    "train.FtrlOptimizer",
    "train.GradientDescentOptimizer",
    "train.MomentumOptimizer",
    "train.MonitoredTrainingSession",
    "train.Saver",
    "train.SessionRunHook",
    "train.get_global_step",
    "train.get_or_create_global_step",
    "trainable_variables",
    "truncated_normal",
    "truncated_normal_initializer",
    "variable_scope",
)
_TF1_ONLY_PATTERN = re.compile(rf"tensorflow\.({'|'.join(map(re.escape, TF1_ONLY_NAMES))})\b")
_LEGACY_KERAS_PATTERN = re.compile(r"tensorflow\.(compat\.v1\.)?(layers|nn\.rnn_cell)\b")
_VERSION_TEST_PATTERN = re.compile(r"version|hasattr|tf_?[12]", re.IGNORECASE)
_STAR_IMPORT_BINDINGS = {"npu_bridge.npu_init": "tensorflow", "npu_device.compat.v1.npu_init": "tensorflow.compat.v1"}
_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
_LIBRARY_DIRECTORIES = (_PACKAGE_DIRECTORY, os.path.realpath(sysconfig.get_path("stdlib")))


class Reference(NamedTuple):
    """A use of a dotted name, such as `tensorflow.train.Saver`."""

    name: str
    path: str
    line_number: int

    def __str__(self) -> str:
        return f"{self.name} ({self.path}, line {self.line_number})"


class Requirements(NamedTuple):
    """The first reference that needs each feature, if any does."""

    tf1_api: Optional[Reference]
    legacy_keras: Optional[Reference]


def _is_inside(path: str, directory: str) -> bool:
    return path.startswith(os.path.join(directory, ""))


def is_program_file(path: str, program_directory: str) -> bool:
    """Returns whether `path` belongs to the program, and not to Python, mx_rec or another installed package."""
    path = os.path.realpath(path)
    if _is_inside(path, program_directory):
        components = os.path.relpath(path, program_directory).split(os.sep)
        library_directories = [
            directory for directory in _LIBRARY_DIRECTORIES if not _is_inside(program_directory, directory)
        ]
    else:
        components = path.split(os.sep)
        library_directories = list(_LIBRARY_DIRECTORIES)
    is_installed = "site-packages" in components or "dist-packages" in components
    return not is_installed and not any(_is_inside(path, directory) for directory in library_directories)


def find_module_files(module_name: str, search_path: Sequence[str]) -> List[str]:
    """Returns the source files that importing `module_name` would execute, outermost package first."""
    paths = []
    for component in module_name.split("."):
        spec = PathFinder.find_spec(component, search_path)
        if spec is None:
            break
        if spec.origin and spec.origin.endswith(".py"):
            paths.append(spec.origin)
        if spec.submodule_search_locations is None:
            break
        search_path = [os.path.join(directory, component) for directory in search_path]
    return paths


def _walk_unguarded(node: ast.AST) -> Iterator[ast.AST]:
    """Yields `node` and its descendants, except code under a version test or a handler for a missing name."""
    yield node
    children: Sequence[ast.AST] = list(ast.iter_child_nodes(node))
    if isinstance(node, (ast.If, ast.IfExp)) and _VERSION_TEST_PATTERN.search(ast.dump(node.test)):
        return
    if isinstance(node, ast.Try) and any(
        re.search("AttributeError|ImportError|ModuleNotFoundError", ast.dump(handler.type))
        for handler in node.handlers
        if handler.type
    ):
        children = [*node.orelse, *node.finalbody]
    for child in children:
        yield from _walk_unguarded(child)


def _find_bindings(tree: ast.AST) -> Dict[str, str]:
    """Maps each imported name to its dotted name. The last import of a name takes precedence."""
    bindings = {}
    imports = [node for node in ast.walk(tree) if isinstance(node, (ast.Import, ast.ImportFrom))]
    for node in sorted(imports, key=lambda node: node.lineno):
        for alias in node.names:
            if isinstance(node, ast.Import):
                package_name = alias.name.partition(".")[0]
                bindings[alias.asname or package_name] = alias.name if alias.asname else package_name
            elif alias.name != "*":
                bindings[alias.asname or alias.name] = f"{node.module}.{alias.name}"
            elif node.module in _STAR_IMPORT_BINDINGS:
                bindings["tf"] = _STAR_IMPORT_BINDINGS[node.module]
    return bindings


def _get_dotted_name(node: ast.AST, bindings: Dict[str, str]) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_get_dotted_name(node.value, bindings)}.{node.attr}"
    return bindings.get(node.id, "") if isinstance(node, ast.Name) else ""


def _list_imported_names(node: ast.AST) -> List[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [".".join(filter(None, [node.module, alias.name])) for alias in node.names]
    return []


def _find_imported_files(tree: ast.AST, path: str, search_path: Sequence[str]) -> Iterator[str]:
    for node in ast.walk(tree):
        level = getattr(node, "level", 0)
        directories = [os.path.normpath(os.path.join(path, *[os.pardir] * level))] if level else search_path
        for name in _list_imported_names(node):
            yield from find_module_files(name, directories)


def _find_references(
    entry_paths: Sequence[str], program_directory: str, search_path: Sequence[str]
) -> Iterator[Reference]:
    pending_paths = list(entry_paths)
    visited_paths: Set[str] = set()
    while pending_paths:
        path = os.path.abspath(pending_paths.pop(0))
        if path in visited_paths:
            continue
        visited_paths.add(path)
        try:
            with open(path, "rb") as file:
                tree = ast.parse(file.read())
        except (OSError, SyntaxError, ValueError):  # Python reports it if the program executes this file
            continue
        imported_paths = _find_imported_files(tree, path, search_path)
        pending_paths += [imported for imported in imported_paths if is_program_file(imported, program_directory)]
        bindings = _find_bindings(tree)
        for node in _walk_unguarded(tree):
            names = [_get_dotted_name(node, bindings)] if isinstance(node, ast.Attribute) else []
            if not getattr(node, "level", 0):
                names += _list_imported_names(node)
            yield from (Reference(name, path, getattr(node, "lineno", 0)) for name in names)


def find_requirements(entry_paths: Sequence[str], program_directory: str, search_path: Sequence[str]) -> Requirements:
    """Analyzes the files in `entry_paths`, and the program's files that they import through `search_path`."""
    references = list(_find_references(entry_paths, program_directory, search_path))
    return Requirements(
        next((reference for reference in references if _TF1_ONLY_PATTERN.match(reference.name)), None),
        next((reference for reference in references if _LEGACY_KERAS_PATTERN.match(reference.name)), None),
    )
