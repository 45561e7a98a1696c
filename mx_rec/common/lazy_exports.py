"""Package-level names that are imported on first use, so that importing a package loads no framework."""

import sys
from importlib import import_module
from typing import Any, Callable, List, Mapping, Tuple


def define_lazy_exports(
    package_name: str, sources: Mapping[str, str]
) -> Tuple[List[str], Callable[[str], Any], Callable[[], List[str]]]:
    """Returns a package's `__all__`, `__getattr__` and `__dir__`.

    Args:
        package_name: the package's `__name__`.
        sources: maps each name to the module that defines it, which may be relative to the package. A name that maps
            to `.<name>` is that submodule itself.
    """

    def get_attribute(name: str) -> Any:
        if name not in sources:
            raise AttributeError(f"module {package_name!r} has no attribute {name!r}")
        module = import_module(sources[name], package_name)
        return module if sources[name] == f".{name}" else getattr(module, name)

    def list_attributes() -> List[str]:
        return sorted({*sources, *vars(sys.modules[package_name])})

    return sorted(sources), get_attribute, list_attributes
