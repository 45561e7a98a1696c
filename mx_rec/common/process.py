"""Process-wide state: the compatibility mode, and fork handlers.

A forked child may not use tables, because it has copies of their memory but not their threads, ranks or files.
"""

import os
from typing import Callable

FORKED_CHILD_MESSAGE = "cannot be used in a forked child process; use it in the parent, or start the child with 'spawn'"


class ProcessSettings:
    """Settings that are chosen before `init`."""

    is_compat_mode = False  # set by `mxrec run`, where some errors are warnings, as in Ascend mx_rec


process_settings = ProcessSettings()


class _ForkState:
    has_tables = False
    is_child = False


def _mark_child() -> None:
    _ForkState.is_child = _ForkState.has_tables


os.register_at_fork(after_in_child=_mark_child)


def disable_after_fork(disable_table: Callable[[], None]) -> None:
    """Registers `disable_table` to be called in each forked child."""
    _ForkState.has_tables = True
    os.register_at_fork(after_in_child=disable_table)


def is_forked_child() -> bool:
    """Returns whether this process was forked from one that had created a table."""
    return _ForkState.is_child


def check_not_forked() -> None:
    if _ForkState.is_child:
        raise RuntimeError(f"mx_rec {FORKED_CHILD_MESSAGE}")
