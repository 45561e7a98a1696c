"""The interfaces of the parts of a table that its admission and eviction policy uses."""

import abc
from typing import Iterable, Iterator, List, NamedTuple, Sequence, Tuple

import numpy as np

from mx_rec.config import EvictionOrder, PolicyConfig
from mx_rec.storage.blocks import Block, BlockKind, SavedFilter


class KeyMetadata(abc.ABC):
    """The counts and access times of a table's keys, and the policy that is applied to them.

    Attributes:
        policy: The current settings. Use `set_policy` to change them.
        threshold_history: The arguments of those calls of `set_threshold` that still have an effect.
    """

    policy: PolicyConfig
    threshold_history: List[float]

    @property
    @abc.abstractmethod
    def key_count(self) -> int:
        """The number of keys that have metadata, with or without a row."""

    @abc.abstractmethod
    def set_policy(self, policy: PolicyConfig) -> None:
        """Changes the weights, thresholds and clock. The set of stored fields and the Bloom filter's size are fixed.

        Args:
            policy: The new settings.
        """

    @abc.abstractmethod
    def set_threshold(self, threshold: float) -> None:
        """Changes the admission threshold, and records the call in `threshold_history`.

        Args:
            threshold: The new threshold. 0 keeps the current one and freezes the counts, and -1 admits every key.
        """

    @abc.abstractmethod
    def replay_thresholds(self, history: Sequence[float]) -> None:
        """Undoes all calls of `set_threshold`, and then repeats those of `history`.

        Args:
            history: A saved `threshold_history`.
        """

    @abc.abstractmethod
    def list_eviction_candidates(self, order: EvictionOrder) -> Tuple[np.ndarray, np.ndarray]:
        """Returns the keys that an eviction pass ranks, and the int64 priority of each, as of one instant.

        Args:
            order: Selects the priority. Keys with a low priority are evicted first.
        """


class FilterState(NamedTuple):
    """A copy of a Bloom filter."""

    key_count: int
    words: np.ndarray


class AdmissionFilter(abc.ABC):
    """One owner's shard of the counting Bloom filter that tracks keys until they qualify for metadata."""

    @property
    @abc.abstractmethod
    def total_line_count(self) -> int:
        """The number of cache lines of the whole filter, over all owners."""

    @property
    @abc.abstractmethod
    def word_count(self) -> int:
        """The size of this shard, in 64-bit words."""

    @abc.abstractmethod
    def export_blocks(self) -> Iterator[Tuple[BlockKind, Block]]:
        """Yields blocks of the kind `FILTER`: the number of keys in the shard, followed by views of its words."""

    @abc.abstractmethod
    def merge(self, owner: int, saved_filters: Iterable[SavedFilter]) -> None:
        """Merges saved shards into this one, so that no key's estimated count is lower than its saved count.

        Args:
            owner: The index of this shard among the table's owners.
            saved_filters: The shards of a filter that may have another size and another owner count.
        """

    @abc.abstractmethod
    def get_state(self) -> FilterState:
        """Returns a copy of the shard."""

    @abc.abstractmethod
    def set_state(self, state: FilterState) -> None:
        """Overwrites the shard.

        Args:
            state: The result of `get_state` for a shard with the same `word_count`.
        """
