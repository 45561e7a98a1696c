"""Shims for Huawei's packages. They import each other by their top-level names."""

import os
import sys


def add_to_sys_path() -> None:
    """Appends this directory to `sys.path`, so that an installed package of the same name takes precedence."""
    directory = os.path.dirname(__file__)
    if directory not in sys.path:
        sys.path.append(directory)
