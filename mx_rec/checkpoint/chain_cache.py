"""Verifies the chain that a delta is based on, without parsing the manifests that an earlier save has parsed.

Every save still checks every manifest's checksum and every shard file's size, so a damaged chain is never extended.
"""

import contextlib
import os
from typing import Callable, Dict, List, NamedTuple, Optional, Sequence, Tuple

from mx_rec.checkpoint import files
from mx_rec.checkpoint.discovery import open_checkpoint
from mx_rec.checkpoint.errors import CheckpointError
from mx_rec.checkpoint.manifest import Manifest
from mx_rec.checkpoint.paths import MANIFEST_NAME, CheckpointPath
from mx_rec.checkpoint.rank_group import RankGroup


class _VerifiedSave(NamedTuple):
    directory: str
    manifest: Manifest
    manifest_checksum: Optional[str]
    size_checks: List[Callable[[], None]]  # for this rank's share of the shard files


class _VerifiedChain(NamedTuple):
    table_names: Tuple[str, ...]
    saves: List[_VerifiedSave]  # the newest first


_chains: Dict[CheckpointPath, _VerifiedChain] = {}  # the latest one, by absolute series


def _compute_manifest_checksum(directory: str, checkpoint_id: str) -> Optional[str]:
    """Returns None if the manifest is not in `directory`. Pruning a checkpoint renames its manifest to its id."""
    for name in (f"{checkpoint_id}.json", MANIFEST_NAME):
        with contextlib.suppress(CheckpointError):
            return files.compute_checksum(os.path.join(directory, name))
    return None


def _is_unchanged(save: _VerifiedSave) -> bool:
    with contextlib.suppress(CheckpointError):
        for check_size in save.size_checks:
            check_size()
        checksum = _compute_manifest_checksum(save.directory, save.manifest.id)
        return checksum is not None and checksum == save.manifest_checksum
    return False


def verify_chain(ranks: RankGroup, path: CheckpointPath, table_names: Sequence[str]) -> List[Manifest]:
    """Returns the manifests of a checkpoint and of its bases, the newest first.

    Args:
        ranks: the ranks of the job. Each checks a share of the files.
        path: the checkpoint.
        table_names: the tables whose files are checked.

    Raises:
        CheckpointError: if a table is missing, or a file is missing or has the wrong size.
    """
    path = path.absolute
    previous = _chains.pop(path.series, None)
    known_saves = []
    if previous is not None and previous.table_names == tuple(table_names) and all(map(_is_unchanged, previous.saves)):
        known_saves = previous.saves
    checkpoint = open_checkpoint(path, excluded_base_id=known_saves[0].manifest.id if known_saves else None)
    tables = [checkpoint.get_table(name) for name in table_names]
    saves = []
    for index, (directory, manifest) in enumerate(checkpoint.chain):
        if manifest is None:
            raise CheckpointError(f"{path.prefix} has the layout of Ascend mx_rec, on which no delta can be based")
        readers = [reader for table in tables for reader in table.increments[index].readers]
        size_checks = [reader.check_size for reader in ranks.select_local_items(readers)]
        for check_size in size_checks:
            check_size()
        saves.append(
            _VerifiedSave(directory, manifest, _compute_manifest_checksum(directory, manifest.id), size_checks)
        )
    if saves[-1].manifest.base is not None:
        saves += known_saves
    _chains[path.series] = _VerifiedChain(tuple(table_names), saves)
    return [save.manifest for save in saves]


def are_in_verified_chain(series: CheckpointPath, paths: Sequence[CheckpointPath]) -> bool:
    """Returns whether the series has a verified chain, and each of `paths` is a save in it."""
    chain = _chains.get(series.absolute)
    if chain is None:
        return False
    directories = {save.directory for save in chain.saves}
    return not any(directories.isdisjoint(path.absolute.table_directories) for path in paths)
