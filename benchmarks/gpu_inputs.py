"""The inputs of one step of the default workload on a device cache of a million entries. It needs only NumPy."""

from typing import List

import numpy as np
from workload import Workload

ENTRY_COUNT = 1_000_000
SPILLED_COUNT = 100  # keys that have no cache entry


def generate_inputs(dim: int, vector_count: int, is_pooled: bool) -> List[np.ndarray]:
    """Returns each key's first cache row, each id's key index, the spilled values, the gradient and the cache."""
    random = np.random.RandomState(0)
    batch = Workload(step_count=0, max_cardinality=10**6).generate_keys()[0]
    keys, first_positions, sorted_indices = np.unique(batch, return_index=True, return_inverse=True)
    key_indices = np.argsort(np.argsort(first_positions))[sorted_indices]  # in order of first occurrence, as in a plan
    return [
        (vector_count * random.permutation(ENTRY_COUNT)[: keys.size]).astype(np.int32),
        key_indices.reshape(batch.shape).astype(np.int32),
        random.uniform(0.5, 1, (SPILLED_COUNT, vector_count, dim)).astype(np.float32),
        random.uniform(-0.01, 0.01, (*batch.shape[: 1 if is_pooled else 2], dim)).astype(np.float32),
        np.resize(random.uniform(0.5, 1, 100_003).astype(np.float32), (vector_count * ENTRY_COUNT, dim)),
    ]


def sample_outputs(
    first_rows: np.ndarray, rows: np.ndarray, spilled_values: np.ndarray, cache: np.ndarray
) -> List[np.ndarray]:
    """Returns the parts of a step's outputs that are compared."""
    return [rows[::101], spilled_values, cache[first_rows[SPILLED_COUNT::11]], cache[::1009]]
