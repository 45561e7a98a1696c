"""The names of a checkpoint's files and directories, all derived from its prefix."""

import os
import re
from typing import List, NamedTuple, Optional, Sequence

from mx_rec.checkpoint import files

MANIFEST_NAME = "manifest.json"
FULL_PREFIX = "sparse-"
DELTA_PREFIX = "delta-sparse-"
SAVING_PREFIX = ".saving-"
DENSE_SUFFIX_PATTERN = r"(\.data-\d{5}-of-\d{5}|\.index)"
_STAGED_DENSE_NAME = "dense"
_STANDALONE_ZERO_PATTERN = r"(?<!\d)0(?!\d)"


class CheckpointPath(NamedTuple):
    """A checkpoint's prefix, such as run/model-100. The dense part is in files that start with the prefix."""

    directory: str
    name: str  # including the step

    @classmethod
    def from_prefix(cls, prefix: str) -> "CheckpointPath":
        return cls(*os.path.split(prefix))

    @classmethod
    def from_table_directory(cls, table_directory: str) -> Optional["CheckpointPath"]:
        """Returns None if `table_directory` is not named like a checkpoint's table directory."""
        directory, name = os.path.split(table_directory.rstrip("/"))
        match = re.fullmatch(f"(?:{FULL_PREFIX}|{DELTA_PREFIX})(.+)", name)
        return None if match is None else cls(directory, match[1])

    @property
    def prefix(self) -> str:
        return os.path.join(self.directory, self.name)

    @property
    def absolute(self) -> "CheckpointPath":
        return self if "://" in self.directory else CheckpointPath(os.path.abspath(self.directory), self.name)

    @property
    def series(self) -> "CheckpointPath":
        """The path without the step, which all checkpoints of a series share."""
        return CheckpointPath(self.directory, re.sub(r"-\d+$", "", self.name))

    def get_table_directory(self, is_delta: bool) -> str:
        return os.path.join(self.directory, (DELTA_PREFIX if is_delta else FULL_PREFIX) + self.name)

    @property
    def table_directories(self) -> List[str]:
        """The table directory of a full save, and that of a delta."""
        return [self.get_table_directory(is_delta=False), self.get_table_directory(is_delta=True)]

    @property
    def staging_directory(self) -> str:
        return os.path.join(self.directory, SAVING_PREFIX + self.name)

    @property
    def staged_manifest(self) -> str:
        return os.path.join(self.staging_directory, MANIFEST_NAME)

    @property
    def staged_dense_prefix(self) -> str:
        return os.path.join(self.staging_directory, _STAGED_DENSE_NAME)

    def has_table_directory(self) -> bool:
        return any(map(files.exists, self.table_directories))

    def exists(self) -> bool:
        """Returns whether there is a dense part or a table directory."""
        return files.exists(self.prefix + ".index") or self.has_table_directory()

    def has_staged_manifest(self) -> bool:
        """Returns whether the checkpoint is committed, but some of its files are still in the staging directory."""
        return files.exists(self.staged_manifest)

    def find_dense_prefix(self) -> str:
        """Returns the prefix at which the dense part can be read now."""
        if self.has_staged_manifest() and files.exists(self.staged_dense_prefix + ".index"):
            return self.staged_dense_prefix
        return self.prefix


def list_series(path: CheckpointPath, directory_prefix: str) -> List[CheckpointPath]:
    """Returns the checkpoints in the series of `path` that have a directory named `directory_prefix` + their name."""
    names = [name for name in files.list_directory(path.directory) if name.startswith(directory_prefix)]
    candidates = [CheckpointPath(path.directory, name[len(directory_prefix) :]) for name in names]
    return [candidate for candidate in candidates if candidate.series == path.series]


def differ_only_by_rank(prefixes: Sequence[str]) -> bool:
    """Returns whether the prefixes, in rank order, differ only in a number in the name that equals the rank.

    Scripts for Ascend mx_rec use such prefixes, like `model-{rank}`. They are all aliases of rank 0's prefix.
    """
    directory, name = CheckpointPath.from_prefix(prefixes[0])
    return len(prefixes) > 1 and any(
        all(
            CheckpointPath.from_prefix(prefix) == (directory, f"{name[: zero.start()]}{rank}{name[zero.end() :]}")
            for rank, prefix in enumerate(prefixes)
        )
        for zero in re.finditer(_STANDALONE_ZERO_PATTERN, name)
    )


def create_alias_directories(alias_prefixes: Sequence[str]) -> None:
    """Creates an empty table directory for each alias, because scripts for Ascend mx_rec test for it."""
    for prefix in alias_prefixes:
        files.create_directory(CheckpointPath.from_prefix(prefix).get_table_directory(is_delta=False))


def remove_alias_directories(path: CheckpointPath) -> None:
    """Removes the empty table directories of the aliases of `path`."""
    patterns = [
        re.escape(FULL_PREFIX + path.name[: zero.start()]) + r"[1-9]\d*" + re.escape(path.name[zero.end() :])
        for zero in re.finditer(_STANDALONE_ZERO_PATTERN, path.name)
    ]
    if not patterns:
        return
    for name in files.list_directory(path.directory):
        directory = os.path.join(path.directory, name)
        if re.fullmatch("|".join(patterns), name) and files.is_directory(directory) and not files.is_link(directory):
            files.remove_directory_if_empty(directory)
