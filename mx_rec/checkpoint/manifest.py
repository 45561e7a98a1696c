"""A checkpoint's table of contents and its JSON encoding. It holds no paths, and is validated as untrusted input."""

import json
import math
import os
import re
from typing import Callable, Dict, Iterator, List, NamedTuple, Optional, Sequence, Set, Tuple, cast

import xxhash

from mx_rec.checkpoint import files
from mx_rec.checkpoint.errors import CheckpointError, MissingBaseError, make_corruption_error
from mx_rec.checkpoint.paths import DENSE_SUFFIX_PATTERN, MANIFEST_NAME, CheckpointPath
from mx_rec.common.limits import MAX_DIM, MAX_KEYS, MAX_VECTOR_COUNT
from mx_rec.common.validation import (
    INT64_MAX,
    INT64_MIN,
    check_choice,
    check_flag,
    check_integer,
    check_number,
    make_argument_error,
)
from mx_rec.numerics.update_rules import OptimizerState
from mx_rec.storage.blocks import BASIC_METADATA_WORDS, FULL_METADATA_WORDS, BlockKind

FORMAT_VERSION = 1
ID_LENGTH = 16
ID_PATTERN = "[0-9a-f]{16}"
TABLE_NAME_PATTERN = "[A-Za-z0-9_]{1,100}"
_CHECKSUM_PATTERN = "[0-9a-f]{16}"
_MAX_MANIFEST_BYTES = 256 << 20
_MAX_RANK_COUNT = 1 << 20


class ShardFile(NamedTuple):
    """One data file, which one rank has written for one table."""

    rank: int
    kind: BlockKind
    key_count: int
    byte_count: int
    checksum: str


class TableProgress(NamedTuple):
    """A table's state apart from its keys: its `TableCounters`, thresholds and eviction timers."""

    seed: Optional[int] = None  # None in the layout of Ascend mx_rec
    clock: int = 0
    clock_has_timestamps: bool = False
    step_count: int = 0
    update_count: int = 0
    threshold_history: Sequence[float] = ()
    last_eviction_check_step: Optional[int] = None
    last_eviction_time: Optional[float] = None  # Unix seconds


class TableEntry(NamedTuple):
    """The description of one saved table."""

    name: str
    dim: int
    optimizer_state: OptimizerState
    metadata_word_count: int
    row_count: int  # of the whole table, also in a delta
    pending_key_count: int
    progress: TableProgress
    shard_files: List[ShardFile]
    # Written as false and never read. A reader that does not know `is_sharded_by_hash` then redistributes the keys;
    # given true or no value, it would take each rank's file to hold the keys with abs(key) % rank_count == rank.
    is_sharded_by_modulo: bool = False
    is_sharded_by_hash: bool = False  # whether each rank wrote the keys that `compute_key_owners` assigns to it
    filter_line_count: Optional[int] = None  # of the whole Bloom filter; None if each filter file is a whole filter

    @property
    def layout(self) -> Tuple[int, List[str], int]:
        """The properties that determine the columns of the shard files."""
        return self.dim, [name for name, _ in self.optimizer_state], self.metadata_word_count


class DenseFile(NamedTuple):
    """One file that the framework has written, at the checkpoint's prefix plus `suffix`."""

    suffix: str
    byte_count: int
    checksum: str


class BaseReference(NamedTuple):
    """Identifies the checkpoint that a delta is based on, which is in the same directory."""

    name: str
    id: str


class Manifest(NamedTuple):
    """The description of one save."""

    id: str
    save_time: int  # Unix seconds
    rank_count: int
    base: Optional[BaseReference]  # None for a full save
    dense_files: List[DenseFile]
    tables: List[TableEntry]

    def find_table(self, name: str) -> Optional[TableEntry]:
        return next((table for table in self.tables if table.name == name), None)

    @property
    def table_byte_count(self) -> int:
        return sum(shard_file.byte_count for table in self.tables for shard_file in table.shard_files)


def get_shard_file_name(checkpoint_id: str, table_index: int, rank: int, kind: BlockKind) -> str:
    return f"{checkpoint_id}-{table_index}-{rank}.{kind.value}"


# Validates the JSON value of a key and returns it as a Python value. The key is only for the error message.
_Parser = Callable[[str, object], object]


class _Field(NamedTuple):
    json_key: str
    attribute: str
    parse: _Parser
    is_required: bool = True  # False for the keys that were added to format 1 later


def _make_integer_parser(low: int, high: int = INT64_MAX) -> _Parser:
    return lambda key, value: check_integer(key, value, low, high)


def _make_number_parser(low: float) -> _Parser:
    return lambda key, value: check_number(key, value, low)


def _make_string_parser(pattern: str) -> _Parser:
    def parse_string(key: str, value: object) -> str:
        if not isinstance(value, str) or not re.fullmatch(pattern, value):
            raise make_argument_error(key, value, f"a string that matches {pattern}")
        return value

    return parse_string


def _make_optional_parser(parse: _Parser) -> _Parser:
    return lambda key, value: None if value is None else parse(key, value)


def _make_list_parser(parse_item: _Parser, max_length: Optional[int] = None) -> Callable[[str, object], List[object]]:
    def parse_list(key: str, value: object) -> List[object]:
        if not isinstance(value, list) or (max_length is not None and len(value) > max_length):
            allowed = "a list" if max_length is None else f"a list of at most {max_length} items"
            raise make_argument_error(key, value, allowed)
        return [parse_item(key, item) for item in value]

    return parse_list


def _check_object(key: str, value: object, required_keys: Sequence[str]) -> Dict[str, object]:
    if not isinstance(value, dict) or not set(required_keys) <= set(value):
        raise make_argument_error(key, value, f"an object with the fields {', '.join(required_keys)}")
    return value


def _make_object_parser(record_type: type) -> _Parser:
    def parse_object(key: str, value: object) -> object:
        fields = _FIELDS[record_type]
        members = _check_object(key, value, [field.json_key for field in fields if field.is_required])
        attributes = {
            field.attribute: field.parse(field.json_key, members[field.json_key])
            for field in fields
            if field.json_key in members
        }
        return record_type(**attributes)

    return parse_object


def _parse_state_vector(key: str, value: object) -> object:
    if not isinstance(value, list) or len(value) != 2:
        raise make_argument_error(key, value, "a name and a number")
    return _make_string_parser(r"\w{1,100}")(key, value[0]), check_number(key, value[1], -math.inf)


def _parse_optimizer_state(key: str, value: object) -> object:
    return tuple(_make_list_parser(_parse_state_vector, MAX_VECTOR_COUNT - 1)(key, value))


def _parse_metadata_word_count(key: str, value: object) -> int:
    return check_choice(key, value, [0, BASIC_METADATA_WORDS, FULL_METADATA_WORDS])


def _parse_kind(key: str, value: object) -> BlockKind:
    return BlockKind(check_choice(key, value, [kind.value for kind in BlockKind]))


# Format 1. The JSON keys are stored in released checkpoints, so only the attribute names may change.
_FIELDS: Dict[type, Sequence[_Field]] = {
    Manifest: [
        _Field("id", "id", _make_string_parser(ID_PATTERN)),
        _Field("time", "save_time", _make_integer_parser(0, 2**36)),
        _Field("ranks", "rank_count", _make_integer_parser(1, _MAX_RANK_COUNT)),
        _Field("base", "base", _make_optional_parser(_make_object_parser(BaseReference))),
        _Field("dense", "dense_files", _make_list_parser(_make_object_parser(DenseFile))),
        _Field("tables", "tables", _make_list_parser(_make_object_parser(TableEntry))),
    ],
    BaseReference: [
        _Field("name", "name", _make_string_parser(r"[^/\x00]{1,255}")),
        _Field("id", "id", _make_string_parser(ID_PATTERN)),
    ],
    DenseFile: [
        _Field("suffix", "suffix", _make_string_parser(DENSE_SUFFIX_PATTERN)),
        _Field("bytes", "byte_count", _make_integer_parser(0)),
        _Field("checksum", "checksum", _make_string_parser(_CHECKSUM_PATTERN)),
    ],
    TableEntry: [
        _Field("name", "name", _make_string_parser(TABLE_NAME_PATTERN)),
        _Field("dim", "dim", _make_integer_parser(1, MAX_DIM)),
        _Field("state", "optimizer_state", _parse_optimizer_state),
        _Field("record_words", "metadata_word_count", _parse_metadata_word_count),
        _Field("rows", "row_count", _make_integer_parser(0, MAX_KEYS * _MAX_RANK_COUNT)),
        _Field("waiting_keys", "pending_key_count", _make_integer_parser(0, MAX_KEYS * _MAX_RANK_COUNT)),
        _Field("progress", "progress", _make_object_parser(TableProgress)),
        _Field("parts", "shard_files", _make_list_parser(_make_object_parser(ShardFile))),
        _Field("is_by_owner", "is_sharded_by_modulo", check_flag, is_required=False),
        _Field("is_by_hash", "is_sharded_by_hash", check_flag, is_required=False),
        _Field(
            "filter_lines",
            "filter_line_count",
            _make_optional_parser(_make_integer_parser(1, 2**32)),
            is_required=False,
        ),
    ],
    TableProgress: [
        _Field("seed", "seed", _make_integer_parser(INT64_MIN)),
        _Field("clock", "clock", _make_integer_parser(0)),
        _Field("clock_has_timestamps", "clock_has_timestamps", check_flag),
        _Field("steps", "step_count", _make_integer_parser(0)),
        _Field("last_hooked_step", "last_eviction_check_step", _make_optional_parser(_make_integer_parser(INT64_MIN))),
        _Field("thresholds_set", "threshold_history", _make_list_parser(_make_number_parser(-1), max_length=2)),
        _Field("updates", "update_count", _make_integer_parser(0), is_required=False),
        _Field(
            "last_eviction_time", "last_eviction_time", _make_optional_parser(_make_number_parser(0)), is_required=False
        ),
    ],
    ShardFile: [
        _Field("rank", "rank", _make_integer_parser(0, _MAX_RANK_COUNT)),
        _Field("kind", "kind", _parse_kind),
        _Field("keys", "key_count", _make_integer_parser(1, 2**40)),
        _Field("bytes", "byte_count", _make_integer_parser(1)),
        _Field("checksum", "checksum", _make_string_parser(_CHECKSUM_PATTERN)),
    ],
}


def _convert_to_json(value: object) -> object:
    if type(value) in _FIELDS:
        return {field.json_key: _convert_to_json(getattr(value, field.attribute)) for field in _FIELDS[type(value)]}
    if isinstance(value, (list, tuple)):
        return [_convert_to_json(item) for item in value]
    return value.value if isinstance(value, BlockKind) else value


def _compute_checksum(content: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def encode_manifest(manifest: Manifest) -> bytes:
    content = _convert_to_json(manifest)
    document = {"format": FORMAT_VERSION, "checksum": _compute_checksum(content), "content": content}
    return json.dumps(document, indent=1).encode()


def count_keys(shard_files: Sequence[ShardFile], kind: BlockKind) -> int:
    return sum(shard_file.key_count for shard_file in shard_files if shard_file.kind is kind)


def _check_shard_files(manifest: Manifest) -> None:
    if len({table.name for table in manifest.tables}) < len(manifest.tables):
        raise ValueError("it lists a table twice")
    for table in manifest.tables:
        file_ids = {(shard_file.rank, shard_file.kind) for shard_file in table.shard_files}
        if len(file_ids) < len(table.shard_files) or any(rank >= manifest.rank_count for rank, _ in file_ids):
            raise ValueError(f"the files of table {table.name!r} do not match {manifest.rank_count} rank(s)")
        for kind, stated_count in ((BlockKind.ROWS, table.row_count), (BlockKind.PENDING, table.pending_key_count)):
            stored_count = count_keys(table.shard_files, kind)
            if stored_count > stated_count or (stored_count < stated_count and manifest.base is None):
                raise ValueError(
                    f"table {table.name!r} states {stated_count} keys, but its {kind.value} files hold {stored_count}"
                )


def read_manifest(path: str) -> Manifest:
    """Returns the validated manifest in the file `path`. Raises CheckpointError if it is damaged or too new."""
    data = files.read_file(path, _MAX_MANIFEST_BYTES)
    try:
        document = _check_object("the manifest", json.loads(data), ["format"])
        version = check_integer("format", document["format"], 1, INT64_MAX)
        if version == FORMAT_VERSION:
            if document.get("checksum") != _compute_checksum(document.get("content")):
                raise ValueError("its checksum does not match")
            manifest = cast(Manifest, _make_object_parser(Manifest)("content", document.get("content")))
            _check_shard_files(manifest)
            return manifest
    except (ValueError, RecursionError, OverflowError) as error:
        raise make_corruption_error(path, str(error)) from error
    raise CheckpointError(f"{path} has format {version}, and this mx_rec reads {FORMAT_VERSION}; upgrade it")


def _find_base(directory: str, base: BaseReference, delta_path: str) -> Tuple[str, Manifest]:
    table_directories = CheckpointPath(directory, base.name).table_directories
    for name in (f"{base.id}.json", MANIFEST_NAME):  # a deleted checkpoint's manifest is renamed to its id
        for table_directory in table_directories:
            path = os.path.join(table_directory, name)
            if files.exists(path):
                manifest = read_manifest(path)
                if manifest.id == base.id:
                    return path, manifest
    raise MissingBaseError(
        f"{delta_path} needs the checkpoint {base.id} in {' or '.join(table_directories)}, and it is missing"
    )


def read_manifest_chain(path: str, directory: str) -> Iterator[Tuple[str, Manifest]]:
    """Yields the path and contents of the manifest at `path`, and then those of its bases in `directory`."""
    manifest = read_manifest(path)
    visited_ids: Set[str] = set()
    yield path, manifest
    while manifest.base is not None:
        visited_ids.add(manifest.id)
        if manifest.base.id in visited_ids:
            raise make_corruption_error(path, "its chain of deltas has a cycle")
        path, manifest = _find_base(directory, manifest.base, path)
        yield path, manifest
