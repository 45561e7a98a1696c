"""Imports TensorFlow, and rejects unsupported releases before any private module is needed."""

import re
from importlib import import_module
from types import ModuleType
from typing import Tuple

try:
    import tensorflow
except ModuleNotFoundError as error:
    raise ImportError("mx_rec needs TensorFlow; `pip install tensorflow-cpu`, or `tensorflow`") from error

# Maps a private module to the release that introduced it, and to the module that had its contents before.
_MOVED_MODULES = {
    "checkpoint.checkpoint": ((2, 10), "training.tracking.util"),
    "checkpoint.checkpoint_management": ((2, 10), "training.checkpoint_management"),
    "eager.record": ((2, 13), "eager.tape"),
}


def parse_version(version: str) -> Tuple[int, ...]:
    """Returns the major and minor number of a TensorFlow version. Raises ImportError if it is not supported."""
    numbers = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if numbers != (1, 15) and numbers < (2, 6):
        raise ImportError(f"mx_rec supports TensorFlow 1.15, and 2.6 or later, but TensorFlow {version} is installed")
    return numbers


TF_VERSION = parse_version(tensorflow.__version__)
IS_TF1 = TF_VERSION < (2, 0)
# In earlier releases the C API has no asynchronous kernels, or frees their callback when the kernel returns.
HAS_ASYNC_KERNELS = TF_VERSION >= (2, 22)
# The largest element count of a variable that the GPU's scatter kernels can index.
MAX_GPU_VARIABLE_SIZE = 2**31 - 1 if IS_TF1 else 2**63 - 1


def import_private_module(name: str) -> ModuleType:
    """Imports `tensorflow.python.<name>`, or the module that has its contents in this release."""
    first_version, earlier_name = _MOVED_MODULES.get(name, ((0, 0), name))
    return import_module(f"tensorflow.python.{name if first_version <= TF_VERSION else earlier_name}")
