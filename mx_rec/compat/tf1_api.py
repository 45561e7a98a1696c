"""Makes `import tensorflow` return the TensorFlow 1 API in a program's modules, on TensorFlow 2.

The `tensorflow` module itself is unchanged, so installed packages, Keras and mx_rec keep the TensorFlow 2 API.
"""

import builtins
import functools
import types
from typing import Any, List, Mapping, Optional, Sequence

from mx_rec.compat.contrib import contrib_module
from mx_rec.compat.script_analysis import is_program_file
from mx_rec.tf.internals.version import IS_TF1
from mx_rec.tf.types import tensorflow, tf

MISSING_TF_KERAS_MESSAGE = (
    f"tf.layers on TensorFlow {tensorflow.__version__} needs the package tf-keras, and TF_USE_LEGACY_KERAS unset or 1: "
    f"pip install --no-deps 'tf-keras=={'.'.join(tensorflow.__version__.split('.')[:2])}.*'"
)


def has_layers() -> bool:
    """Returns whether `tf.layers` works, which it does not with Keras 3."""
    try:
        return hasattr(tf.layers, "dense")
    except ImportError:
        return False


class _Tf1Module(types.ModuleType):
    """`tensorflow.compat.v1` with `contrib`. Names that only TensorFlow 2 has are available too."""

    def __getattr__(self, name: str) -> Any:
        if name == "contrib":
            return contrib_module
        if name == "layers" and not has_layers():
            raise ImportError(MISSING_TF_KERAS_MESSAGE)
        if name == "__all__":
            return [attribute for attribute in dir(tf) if not attribute.startswith("_")]
        if name != "compat" and not name.startswith("__") and hasattr(tf, name):
            return getattr(tf, name)
        return getattr(tensorflow, name)

    def __dir__(self) -> List[str]:
        return sorted({*dir(tensorflow), *dir(tf), "contrib"})


tf1_module: Any = tensorflow if IS_TF1 else _Tf1Module("tensorflow")


def _find_submodule(module_name: str, imported_names: Sequence[str]) -> Optional[types.ModuleType]:
    """Returns a public submodule of the TensorFlow 1 API, if it has all of `imported_names`."""
    try:
        module = functools.reduce(getattr, module_name.split(".")[1:], tf1_module)
    except AttributeError:
        return None
    return module if all(name == "*" or hasattr(module, name) for name in imported_names) else None


def enable_tf1_api(program_directory: str) -> None:
    """Switches to TensorFlow 1 behaviour, and redirects the imports of `tensorflow` in the program's modules.

    Args:
        program_directory: The directory that contains the program, as `is_program_file` takes it.
    """
    if IS_TF1:
        return
    tf.disable_v2_behavior()
    builtin_import = builtins.__import__

    def import_module(
        name: str,
        globals: Optional[Mapping[str, Any]] = None,
        locals: Optional[Mapping[str, object]] = None,
        fromlist: Optional[Sequence[str]] = (),
        level: int = 0,
    ) -> types.ModuleType:
        is_tensorflow = level == 0 and name.partition(".")[0] == "tensorflow"
        path = (globals or {}).get("__file__") if is_tensorflow else None
        if not path or not is_program_file(path, program_directory):
            return builtin_import(name, globals, locals, fromlist or (), level)
        module = _find_submodule(name, fromlist or ()) or builtin_import(name, globals, locals, fromlist or (), level)
        return module if fromlist else tf1_module

    builtins.__import__ = import_module
