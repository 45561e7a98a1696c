"""Decides whether a save can be a delta, and keeps each table's dirty-key set relative to a checkpoint."""

import contextlib
from typing import Callable, List, Mapping, NamedTuple, Optional

from mx_rec.checkpoint.chain_cache import verify_chain
from mx_rec.checkpoint.errors import CheckpointError
from mx_rec.checkpoint.manifest import BaseReference, Manifest
from mx_rec.checkpoint.paths import CheckpointPath
from mx_rec.checkpoint.rank_group import RankGroup
from mx_rec.runtime.table import Table
from mx_rec.storage.base import TableStorage


class SaveOptions(NamedTuple):
    """The options of a save that concern deltas. The defaults request a full save.

    Attributes:
        accepts_delta_base: returns whether to extend a chain, given its manifests from the newest on. None never does.
        starts_chain: whether later deltas are to be based on this save, even if it is in another series.
        tracks_dirty_keys: whether a table that does not track its dirty keys yet starts to do so.
        min_access_count: a delta omits the keys that fewer training lookups have accessed since its base.
    """

    accepts_delta_base: Optional[Callable[[List[Manifest]], bool]] = None
    starts_chain: bool = False
    tracks_dirty_keys: bool = False
    min_access_count: int = 0


FULL_SAVE = SaveOptions()


class DeltaBase(NamedTuple):
    """The saved table that a dirty-key set is relative to."""

    series: CheckpointPath
    reference: BaseReference
    table_name: str


def _get_delta_base(storage: TableStorage) -> Optional[DeltaBase]:
    status = storage.get_dirty_key_status()
    return status.base if status is not None and status.is_complete else None


def _choose_local_base(
    ranks: RankGroup, path: CheckpointPath, tables: Mapping[str, Table], options: SaveOptions
) -> Optional[BaseReference]:
    first_base = _get_delta_base(next(iter(tables.values())).storage)
    if first_base is None or options.accepts_delta_base is None:
        return None
    reference = first_base.reference
    for name, table in tables.items():
        if _get_delta_base(table.storage) != DeltaBase(path.absolute.series, reference, name):
            return None
    with contextlib.suppress(CheckpointError):  # a full save replaces a damaged chain
        chain = verify_chain(ranks, CheckpointPath(path.directory, reference.name), list(tables))
        entries = {entry.name: entry for entry in chain[0].tables}
        for name, table in tables.items():
            if not table.storage.has_state_names(entries[name].optimizer_state):
                return None
            if table.storage.metadata_word_count != entries[name].metadata_word_count:
                return None
        if chain[0].id == reference.id and options.accepts_delta_base(chain):
            return reference
    return None


def choose_base(
    ranks: RankGroup, path: CheckpointPath, tables: Mapping[str, Table], options: SaveOptions
) -> Optional[BaseReference]:
    """Returns the base on which all ranks can write a delta of all tables, or None for a full save."""
    bases = ranks.run_on_all_ranks(lambda: _choose_local_base(ranks, path, tables, options))
    return bases[0] if all(base == bases[0] for base in bases) else None


def set_delta_base(
    storage: TableStorage, path: CheckpointPath, checkpoint_id: str, saved_name: str, write_count: Optional[int]
) -> None:
    """Restarts the tracking of dirty keys. `write_count` is the storage's when it had the checkpoint's contents."""
    base = DeltaBase(path.absolute.series, BaseReference(path.name, checkpoint_id), saved_name)
    storage.restart_dirty_tracking(base, write_count)


def should_set_delta_base(storage: TableStorage, path: CheckpointPath, options: SaveOptions) -> bool:
    """Returns whether the save at `path` becomes the base. One in another series, such as a best model, does not."""
    status = storage.get_dirty_key_status()
    if status is None:
        return options.tracks_dirty_keys or options.starts_chain
    return options.starts_chain or status.base.series == path.absolute.series
