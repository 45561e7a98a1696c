"""Census-Income as the MMoE paper uses it: predict an income over $50K, and never having married."""

from pathlib import Path
from typing import Dict, Tuple

import numpy as np
import pandas as pd

TASKS = ("income", "marital")

# Column indices.
_EDUCATION = 4
_MARITAL_STATUS = 7
_INSTANCE_WEIGHT = 24
_INCOME = 41
_CONTINUOUS = [0, 5, 16, 17, 18, 30, 39]
_CATEGORICAL = sorted(set(range(_INCOME)) - {_EDUCATION, _MARITAL_STATUS, _INSTANCE_WEIGHT, *_CONTINUOUS})

_BUCKETS_PER_LOG_UNIT = 8

Examples = Dict[str, np.ndarray]


def _read_split(split: str) -> Examples:
    path = Path(__file__).parent / "data" / f"census-income.{split}.xz"
    types = dict.fromkeys(_CATEGORICAL, "category")
    frame = pd.read_csv(path, header=None, dtype=types, skipinitialspace=True, na_filter=False)  # "NA" is a category
    dense = np.log1p(frame[_CONTINUOUS].to_numpy(np.float32))
    # Continuous features are bucketized, and get rows too. Any int64 is a key, so a hash replaces the vocabulary.
    fields = [frame[column] for column in _CATEGORICAL]
    fields += [pd.Series(buckets) for buckets in np.rint(dense.T * _BUCKETS_PER_LOG_UNIT)]
    keys = [pd.util.hash_pandas_object(field, index=False) + index for index, field in enumerate(fields)]
    labels = frame[_INCOME] == "50000+.", frame[_MARITAL_STATUS] == "Never married"
    return {
        "keys": np.stack(keys, 1).view(np.int64),
        "dense": dense,
        "labels": np.stack(labels, 1).astype(np.float32),
    }


def load_examples() -> Tuple[Examples, Examples]:
    """Returns the training and test examples, with dense features standardized by the training set's statistics."""
    training = _read_split("data")
    test = _read_split("test")
    mean = training["dense"].mean(0)
    stddev = training["dense"].std(0)
    for examples in (training, test):
        examples["dense"] = (examples["dense"] - mean) / stddev
    return training, test
