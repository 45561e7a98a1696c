"""Synthetic examples in Criteo's shape, whose labels depend on their features in a way that a model can learn."""

from typing import Iterator

import numpy as np
from criteo import CARDINALITIES, DENSE_FEATURE_COUNT, Batch


def _compute_effects(keys: np.ndarray, salt: int) -> np.ndarray:
    """Returns a fixed value from -1 to 1 for each key of each field."""
    bits = (keys * 64 + np.arange(keys.shape[1]) + salt).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return ((bits ^ (bits >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)).view(np.int64) / 2.0**63


def _draw_batch(random: np.random.RandomState, batch_size: int) -> Batch:
    # Evenly spread logarithms make the n-th key about n times rarer than the first.
    keys = ((np.array(CARDINALITIES) + 1) ** random.random_sample((batch_size, len(CARDINALITIES)))).astype(
        np.int64
    ) - 1
    dense = np.log1p(random.exponential(3, (batch_size, DENSE_FEATURE_COUNT)))
    factors = _compute_effects(keys, 1)
    interactions = factors[:, 5] * factors[:, 8] + factors[:, 16] * factors[:, 19]  # not a sum of effects
    logits = 0.5 * _compute_effects(keys, 32).sum(1) + 3 * interactions + 0.5 * (dense[:, 0] - dense[:, 1]) - 1
    labels = random.logistic(size=batch_size) < logits
    return {"labels": labels.astype(np.float32), "dense": dense.astype(np.float32), "keys": keys}


def generate_batches(step_count: int, is_train: bool, batch_size: int, rank: int) -> Iterator[Batch]:
    random = np.random.RandomState([rank, is_train])
    return (_draw_batch(random, batch_size) for _ in range(step_count))
