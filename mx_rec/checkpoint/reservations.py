"""Locks that last between saves, so that two jobs cannot write the same series or state file."""

import collections
import contextlib
import weakref
from typing import Callable, List, Optional, Tuple

from mx_rec.checkpoint import files, locks
from mx_rec.checkpoint.paths import CheckpointPath
from mx_rec.checkpoint.rank_group import RankGroup

_MAX_LOCKS_PER_OWNER = 16  # a program may save each checkpoint to a separate directory

# By owner, and then by directory and resource: a function that releases the lock.
_reservations: "weakref.WeakKeyDictionary[object, collections.OrderedDict[Tuple[str, str], Callable[[], object]]]"
_reservations = weakref.WeakKeyDictionary()


def _reserve_resource(owner: object, directory: str, resource: str) -> None:
    reservations = _reservations.setdefault(owner, collections.OrderedDict())
    key = (files.get_canonical_path(directory), resource)
    release = weakref.finalize(owner, locks.acquire_lock(directory, resource).release)
    release_previous = reservations.pop(key, None)
    reservations[key] = release
    if release_previous is not None:
        release_previous()
    if len(reservations) > _MAX_LOCKS_PER_OWNER:
        _, release_oldest = reservations.popitem(last=False)
        release_oldest()


def reserve_directory(ranks: RankGroup, owner: object, path: CheckpointPath, state_file: Optional[str]) -> None:
    """Keeps other jobs from saving to a series and a state file. All ranks must call it.

    Args:
        ranks: the ranks of the job. Rank 0 holds the locks.
        owner: the reservation lasts until this object is garbage collected or passed to `release_reservations`.
        path: any checkpoint of the series.
        state_file: the name of a state file in the same directory, or None.
    """
    resources = [path.series.name] if state_file is None else [path.series.name, state_file]

    def reserve_resources() -> None:
        with contextlib.ExitStack() as stack:  # all locks or none
            for resource in resources:
                stack.enter_context(locks.hold_lock(path.directory, resource))
            for resource in resources:
                _reserve_resource(owner, path.directory, resource)

    ranks.run_on_root(reserve_resources)


def list_owners() -> List[object]:
    return list(_reservations)


def release_reservations(owner: object) -> None:
    for release in _reservations.pop(owner, collections.OrderedDict()).values():
        release()


def release_all_reservations() -> None:
    for owner in list_owners():
        release_reservations(owner)
