"""Reads Criteo's click logs: on each line a label, 13 integers and 26 hexadecimal ids, separated by tabs."""

import gzip
import itertools
import re
import zlib
from pathlib import Path
from typing import Any, Dict, Iterator, List, Sequence, Tuple

import numpy as np

DENSE_FEATURE_COUNT = 13
# How many values each categorical field has in the Kaggle data. Tables grow past these if they must.
CARDINALITIES = [1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194]
CARDINALITIES += [27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572]

_FIELDS = [("a label of 0 or 1", r"[01](?:\.0*)?")]
_FIELDS += [("an integer or nothing", r"(?:-?[0-9]{1,18}(?:\.0*)?)?")] * DENSE_FEATURE_COUNT
_FIELDS += [("up to 8 hexadecimal digits", "[0-9a-fA-F]{0,8}")] * len(CARDINALITIES)
_LINE = re.compile("\t".join(pattern for _, pattern in _FIELDS))
_HEADER = re.compile(r'"?[A-Za-z_][^\t]*' + r'(?:\t"?[A-Za-z_][^\t]*)' + f"{{{len(_FIELDS) - 1}}}")
_MISSING_KEY = 2**32  # beyond every id, so that a missing value gets a row of its own
_TEST_INTERVAL = 20

Batch = Dict[str, np.ndarray]


def _read_lines(path: Path) -> Iterator[Tuple[Path, int, str]]:
    opener: Any = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            entries = (
                (path, line_number, line.rstrip("\n")) for line_number, line in enumerate(file, 1) if line.strip()
            )
            yield from itertools.dropwhile(lambda entry: _HEADER.fullmatch(entry[2]), entries)
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{path} cannot be read: {error}") from None


def _parse_line(path: Path, line_number: int, line: str) -> List[str]:
    fields = line.split("\t")
    if _LINE.fullmatch(line):
        return fields
    if len(fields) != len(_FIELDS):
        raise ValueError(
            f"{path}, line {line_number}: {len(fields)} tab-separated field(s) and not 40 in {line[:50]!r}"
        )
    for position, (field, (description, pattern)) in enumerate(zip(fields, _FIELDS), 1):
        if not re.fullmatch(pattern, field.strip(' "')):
            raise ValueError(
                f"{path}, line {line_number}: field {position} must be {description}, but is {field[:50]!r}"
            )
    return [field.strip(' "') for field in fields]


def _build_batch(rows: List[List[str]]) -> Batch:
    values = np.array([[float(field or 0) for field in row[: 1 + DENSE_FEATURE_COUNT]] for row in rows], np.float32)
    keys = [[int(field, 16) if field else _MISSING_KEY for field in row[1 + DENSE_FEATURE_COUNT :]] for row in rows]
    dense = np.sign(values[:, 1:]) * np.log1p(np.abs(values[:, 1:]))
    return {"labels": values[:, 0], "dense": dense, "keys": np.array(keys, np.int64)}


def generate_batches(
    paths: Sequence[Path], is_train: bool, batch_size: int, rank: int, rank_count: int
) -> Iterator[Batch]:
    """Streams this rank's share of the training or test examples. Every 20th example is a test example."""
    entries = enumerate(itertools.chain.from_iterable(map(_read_lines, paths)), 1)
    split = (entry for count, entry in entries if bool(count % _TEST_INTERVAL) == is_train)
    local_rows = itertools.starmap(_parse_line, itertools.islice(split, rank, None, rank_count))
    yield from map(_build_batch, iter(lambda: list(itertools.islice(local_rows, batch_size)), []))
