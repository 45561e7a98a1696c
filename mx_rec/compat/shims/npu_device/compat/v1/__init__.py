"""The modules of npu_bridge under this package's name. Both names give the same module objects."""

import sys

import npu_bridge.estimator.npu.npu_convert_dropout
from npu_bridge import estimator, hccl, npu_init


def _register_aliases() -> None:
    for name, module in list(sys.modules.items()):
        package_name, _, submodule_name = name.partition(".")
        if package_name == "npu_bridge" and submodule_name:
            sys.modules[f"{__name__}.{submodule_name}"] = module


_register_aliases()
