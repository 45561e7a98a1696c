"""Generates batches of keys that are distributed like those of click logs."""

from pathlib import Path
from typing import List, NamedTuple, Optional, Tuple

import numpy as np

UNTIMED_FINAL_STEPS = 8  # keep a pipeline as busy at the end of the timed steps as at their start


class Workload(NamedTuple):
    """A sequence of batches. Its fields have from 3 to `max_cardinality` values, and share no key."""

    batch_size: int = 8192
    field_count: int = 26
    max_cardinality: int = 10_000_000
    zipf_exponent: float = 1.05  # 0 for uniform keys
    step_count: int = 150
    max_bag_size: int = 0  # 0 if the ids are not pooled
    key_pattern: str = "scrambled"  # or "sequential", "equal low bits" or "all new"

    def __str__(self) -> str:
        parts = [f"{self.batch_size} x {self.field_count}"]
        if self.max_bag_size:
            parts.append(f"bags of 1 to {self.max_bag_size}")
        default = Workload()
        if (self.zipf_exponent, self.max_cardinality) != (default.zipf_exponent, default.max_cardinality):
            distribution = f"Zipf {self.zipf_exponent}" if self.zipf_exponent else "uniform"
            parts.append(f"{distribution} over {self.max_cardinality:,}")
        if self.key_pattern != default.key_pattern:
            parts.append(f"{self.key_pattern} keys")
        return ", ".join(parts)

    @property
    def id_count(self) -> int:
        """The mean number of ids in a step."""
        return self.batch_size * self.field_count * (1 + max(self.max_bag_size, 1)) // 2

    def _draw_values(self, random: np.random.RandomState, cardinality: int) -> np.ndarray:
        shape = (self.step_count + UNTIMED_FINAL_STEPS, self.batch_size)
        if self.key_pattern == "all new":
            return np.arange(shape[0] * shape[1]).reshape(shape)
        if not self.zipf_exponent:
            return random.randint(cardinality, size=shape)
        cumulative_weights = np.cumsum(np.arange(1, cardinality + 1) ** -self.zipf_exponent)
        return np.searchsorted(cumulative_weights, random.random_sample(shape) * cumulative_weights[-1])

    def generate_keys(self) -> np.ndarray:
        """Returns int64 keys of shape [step, example, field]."""
        random = np.random.RandomState(0)
        cardinalities = np.geomspace(3, self.max_cardinality, self.field_count).round()
        fields = [self._draw_values(random, int(size)) + (index << 28) for index, size in enumerate(cardinalities)]
        keys = np.stack(fields, -1)
        if self.key_pattern == "sequential":
            return keys
        if self.key_pattern == "equal low bits":
            return keys << 24
        bits = keys.view(np.uint64) * np.uint64(0xD1342543DE82EF95)  # the factor is odd, so keys stay unique
        return (bits ^ (bits >> np.uint64(29))).view(np.int64)

    def write_files(self, directory: Path) -> None:
        """Writes the keys, and the same batches as row indices for static tables. The last batch repeats the first."""
        import pandas  # the peers' environments lack it

        bag_sizes = np.random.RandomState(2).randint(1, max(self.max_bag_size, 1) + 1, self.batch_size)
        keys = self._replace(batch_size=int(bag_sizes.sum())).generate_keys()
        if self.max_bag_size:
            np.save(directory / "row_splits.npy", np.cumsum([0, *np.tile(bag_sizes, self.field_count)]))
        keys[-1] = keys[0]
        row_indices = np.empty_like(keys)
        row_counts: List[int] = []
        for field in range(self.field_count):
            indices, unique_keys = pandas.factorize(keys[..., field].ravel())  # puts frequent rows close together
            row_indices[..., field] = indices.reshape(keys.shape[:2]) + sum(row_counts)
            row_counts.append(len(unique_keys))
        np.save(directory / "keys.npy", keys)
        np.save(directory / "row_indices.npy", row_indices)
        np.save(directory / "row_counts.npy", row_counts)


def read_batches(directory: str, uses_keys: bool, rank: int = 0) -> Tuple[np.ndarray, np.ndarray, Optional[np.ndarray]]:
    """Returns the batches, each field's row count, and the row splits of the bags or None.

    The batches are [step, example, field], or with bags [step, field, id]. Each rank starts at another step.
    """
    path = Path(directory)
    batches = np.roll(np.load(path / ("keys.npy" if uses_keys else "row_indices.npy")), 7 * rank, 0)
    row_counts = np.load(path / "row_counts.npy")
    if not (path / "row_splits.npy").exists():
        return batches, row_counts, None
    return np.ascontiguousarray(batches.swapaxes(1, 2)), row_counts, np.load(path / "row_splits.npy")


def split_by_table(batches: np.ndarray, row_splits: Optional[np.ndarray], table_count: int) -> List[np.ndarray]:
    """Returns the batches of each table, which has an equal share of the fields."""
    return [np.ascontiguousarray(ids) for ids in np.split(batches, table_count, 2 if row_splits is None else 1)]


def generate_gradient(batches: np.ndarray, row_splits: Optional[np.ndarray], dim: int) -> np.ndarray:
    """Returns the gradient of one batch's rows or bags, which is the same for all tables that are compared."""
    shape = batches.shape[1:] if row_splits is None else (len(row_splits) - 1,)
    return np.random.RandomState(1).standard_normal((*shape, dim)).astype(np.float32)
