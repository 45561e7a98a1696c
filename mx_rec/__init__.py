"""Huge, growing embedding tables for TensorFlow recommendation models, sharded over MPI ranks.

Public names are resolved on first use, so importing this package loads no framework.
"""

import importlib
from typing import TYPE_CHECKING, Any, List

from mx_rec._version import __version__ as __version__

if TYPE_CHECKING:
    from mx_rec._api import *  # noqa: F403

# The modules of the public names that need no framework.
_NEUTRAL_MODULES = {
    "BloomFilter": "config",
    "CheckpointError": "checkpoint.errors",
    "KeyLimit": "config",
    "ShowClick": "config",
    "TableNeeds": "config",
    "get_rank_id": "distributed.launcher",
    "get_rank_size": "distributed.launcher",
    "plan_sharding": "distributed.planner",
}


def __getattr__(name: str) -> Any:
    if name in ("keras", "config"):  # `from mx_rec import config` must not load TensorFlow either
        return importlib.import_module(f"mx_rec.{name}")
    if name in _NEUTRAL_MODULES:
        globals()[name] = getattr(importlib.import_module(f"mx_rec.{_NEUTRAL_MODULES[name]}"), name)
    elif name == "__all__" or not name.startswith("_"):
        api = importlib.import_module("mx_rec._api")
        globals().update({public_name: getattr(api, public_name) for public_name in ["__all__", *api.__all__]})
    if name not in globals():
        raise AttributeError(f"module 'mx_rec' has no attribute {name!r}")
    return globals()[name]


def __dir__() -> List[str]:
    return sorted({*__getattr__("__all__"), *globals()})
