"""Reads MovieLens ratings. Get them from https://grouplens.org/datasets/movielens/

F. Maxwell Harper and Joseph A. Konstan, 2015, https://doi.org/10.1145/2827872
"""

import argparse
import bz2
import csv
import gzip
import lzma
from pathlib import Path
from typing import Any

import pandas as pd

MIN_POSITIVE_RATING = 4
RANGES = {"userId": (0, 2**53), "movieId": (0, 2**53), "rating": (0, 5), "timestamp": (1, 2**32)}


def read_ratings(directory: Path) -> pd.DataFrame:
    path = min(directory.glob("ratings.csv*"), default=directory / "ratings.csv")
    opener: Any = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}.get(path.suffix, open)
    with opener(path, "rt", encoding="utf-8-sig") as file:
        lines = {line_number: line for line_number, line in enumerate(file, 1) if line.strip().strip(",")}
    line_numbers = list(lines)
    rows = list(csv.reader(lines.values(), skipinitialspace=True))
    names = [name.strip() for name in rows[0]] if rows else []
    if not set(RANGES) <= set(names) or len(set(names)) < len(names):
        raise ValueError(f"{path} must begin with the comma-separated columns {list(RANGES)}, but has {names}")
    for line_number, row in zip(line_numbers, rows):
        if len(row) != len(names):
            raise ValueError(f"{path}, line {line_number}: {len(row)} field(s) where the header has {len(names)}")
    text = pd.DataFrame(rows[1:], line_numbers[1:], names)[list(RANGES)]
    ratings = text.apply(pd.to_numeric, errors="coerce")
    for column, (low, high) in RANGES.items():
        is_invalid = ~ratings[column].between(low, high) | (ratings[column] % (0.5 if column == "rating" else 1) != 0)
        if is_invalid.any():
            raise ValueError(
                f"{path}, line {is_invalid.idxmax()}: invalid {column} {text[column][is_invalid.idxmax()]!r}"
            )
    if (ratings["rating"] >= MIN_POSITIVE_RATING).nunique() < 2:
        raise ValueError(f"{path} must have ratings both below {MIN_POSITIVE_RATING} and from there up")
    return ratings.sort_values(["timestamp", "userId", "movieId"])


def parse_ratings_argument(directory: str) -> pd.DataFrame:
    """Returns the ratings in `directory`, and reports a failure in argparse's way."""
    try:
        return read_ratings(Path(directory))
    except (OSError, EOFError, ValueError, csv.Error) as error:
        raise argparse.ArgumentTypeError(str(error)) from error
