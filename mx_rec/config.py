"""The specifications of a table, its policy and its sharding, as plain data that every front end can build."""

import enum
from typing import Any, Dict, NamedTuple, Optional, Sequence, Tuple, Union

from mx_rec.common.limits import MAX_DIM, MAX_ROWS
from mx_rec.common.validation import (
    INT64_MAX,
    check_choice,
    check_integer,
    check_number,
    check_string,
    make_argument_error,
)
from mx_rec.numerics.initializers import Initializer
from mx_rec.numerics.rounding import FLOAT16_FORMATS, Float16Format

DEFAULT_IDS_PER_BATCH = 8192


class Sharding(enum.Enum):
    ROW = "row"
    TABLE = "table"
    COLUMN = "column"
    REPLICATED = "replicated"
    AUTO = "auto"  # the planner replaces it with one of the others


class ShardingSpec(NamedTuple):
    """How a table is distributed over the ranks."""

    sharding: Sharding
    holders: Tuple[int, ...]  # the ranks that store any of the table, in ascending order

    @property
    def owner_count(self) -> int:
        """The number of ranks that partition the keys. If it is 1, every holder has every key."""
        return len(self.holders) if self.sharding is Sharding.ROW else 1

    def get_columns(self, rank: int, dim: int) -> range:
        """Returns the columns that `rank` stores of a table with `dim` columns."""
        if rank not in self.holders:
            return range(0)
        if self.sharding is not Sharding.COLUMN:
            return range(dim)
        index = self.holders.index(rank)
        return range(dim * index // len(self.holders), dim * (index + 1) // len(self.holders))


class TableNeeds(NamedTuple):
    """Describes a table to the sharding planner.

    Args:
        name: The table's name.
        dim: The length of a row.
        rows: The expected number of keys. If it is unknown, "auto" shards by row.
        ids_per_batch: The ids that each rank looks up in a step: one number, or one per rank.
        skew: The n-th most common key is taken to occur in proportion to `n ** -skew`.
        sharding: "auto", "row", "table", "column" or "replicated".
        row_bits: 32 or 16, the size of a stored value.
        value_bits: 32 or 16, the size of a value that is sent between ranks.
    """

    name: str
    dim: int
    rows: Optional[int] = None
    ids_per_batch: Union[int, Sequence[int]] = DEFAULT_IDS_PER_BATCH
    skew: float = 1.0
    sharding: str = "auto"
    row_bits: int = 32
    value_bits: int = 32

    def validate(self, rank_count: int) -> "TableNeeds":
        """Returns a checked copy, in which `ids_per_batch` is a list with one count per rank."""
        id_counts: Sequence[object] = [self.ids_per_batch] * rank_count
        if isinstance(self.ids_per_batch, (list, tuple)):
            id_counts = self.ids_per_batch
        if len(id_counts) != rank_count:
            raise make_argument_error("ids_per_batch", id_counts, f"one number, or one for each of {rank_count} ranks")
        return TableNeeds(
            check_string("name", self.name, 255),
            check_integer("dim", self.dim, 1, MAX_DIM),
            None if self.rows is None else check_integer("rows", self.rows, 1, MAX_ROWS),
            [check_integer("ids_per_batch", id_count, 0) for id_count in id_counts],
            check_number("skew", self.skew, 0, 10),
            check_choice("sharding", self.sharding, [sharding.value for sharding in Sharding]),
            check_choice("row_bits", self.row_bits, [16, 32]),
            check_choice("value_bits", self.value_bits, [16, 32]),
        )


class EvictionOrder(enum.Enum):
    """The quantity by which an eviction pass ranks keys. It evicts the lowest first, and breaks ties by key."""

    SCORE = "score"  # only keys that have a row are ranked
    RECENCY = "recency"  # the last step that used the key
    FREQUENCY = "frequency"
    ACCESS_TIME = "access_time"  # the table's clock at the key's last use


class PolicyConfig(NamedTuple):
    """A table's admission and eviction settings. The public policy classes each set some of its fields.

    A key is admitted while `show_weight * shows + click_weight * clicks >= admission_threshold`.
    """

    show_weight: float = 1.0
    click_weight: float = 0.0
    admission_threshold: float = 0.0
    score_decay: float = 1.0
    eviction_fraction: float = 0.0  # of the rows, evicted by score in each pass
    time_to_live: Optional[int] = None
    has_timestamps: bool = False  # otherwise the table's clock counts steps
    max_keys: Optional[int] = None  # over all ranks
    limit_order: EvictionOrder = EvictionOrder.RECENCY  # in which keys above `max_keys` are evicted
    bloom_filter_keys: int = 0  # over all ranks

    @property
    def has_eviction(self) -> bool:
        """Whether an eviction pass can remove keys."""
        return bool(self.time_to_live or self.eviction_fraction or self.max_keys)

    @property
    def needs_ranking_fields(self) -> bool:
        """Whether a key's metadata must include its click count, its score and its last step."""
        return bool(self.click_weight or self.eviction_fraction or self.max_keys)


class ShowClick(NamedTuple):
    """Admits keys by their shows and clicks, and evicts those with the lowest scores.

    Args:
        alpha: The weight of a show, which is one occurrence of the key in a training lookup.
        beta: The weight of a click.
        admit_threshold: A key gets a row once `alpha * shows + beta * clicks` reaches this.
        evict_percentage: The fraction of the rows, from 0 to 1, that each eviction pass removes.
        score_decay: Multiplies a key's score in each step that uses the key.
    """

    alpha: float = 1.0
    beta: float = 1.0
    admit_threshold: float = 0.0
    evict_percentage: float = 0.0
    score_decay: float = 1.0

    def apply_to_policy(self, policy: PolicyConfig) -> PolicyConfig:
        return policy._replace(
            show_weight=check_number("alpha", self.alpha, 0),
            click_weight=check_number("beta", self.beta, 0),
            admission_threshold=check_number("admit_threshold", self.admit_threshold, 0),
            eviction_fraction=check_number("evict_percentage", self.evict_percentage, 0, 1, "[)"),
            score_decay=check_number("score_decay", self.score_decay, 0, 1, "(]"),
        )


_LIMIT_ORDERS = {"lru": EvictionOrder.RECENCY, "lfu": EvictionOrder.FREQUENCY}


class KeyLimit(NamedTuple):
    """Limits the number of keys in a table.

    Args:
        max_keys: The limit, over all ranks.
        order: "lru" evicts the least recently used keys, and "lfu" the least frequently used.
    """

    max_keys: int
    order: str = "lru"

    def apply_to_policy(self, policy: PolicyConfig) -> PolicyConfig:
        return policy._replace(
            max_keys=check_integer("max_keys", self.max_keys, 1, INT64_MAX),
            limit_order=_LIMIT_ORDERS[check_choice("order", self.order, list(_LIMIT_ORDERS))],
        )


class BloomFilter(NamedTuple):
    """Counts the keys that are not yet admitted approximately, in constant memory.

    Args:
        keys: The number of such keys, over all ranks, that the filter is sized for.
    """

    keys: int

    def apply_to_policy(self, policy: PolicyConfig) -> PolicyConfig:
        return policy._replace(bloom_filter_keys=check_integer("keys", self.keys, 1, 2**32))


def parse_policy(policy: object) -> Optional[PolicyConfig]:
    """Returns the settings for a `policy` argument: None, one policy object, or a list of one per class."""
    if policy is None:
        return None
    # Not isinstance, because a policy is a named tuple.
    parts: Sequence[Any] = policy if type(policy) is list or type(policy) is tuple else [policy]
    classes = {type(part) for part in parts}
    if len(classes) < len(parts) or not classes <= {ShowClick, KeyLimit, BloomFilter}:
        raise make_argument_error("policy", policy, "a ShowClick, a KeyLimit, a BloomFilter, or a list of one of each")
    config = PolicyConfig()
    for part in parts:
        config = part.apply_to_policy(config)
    return config if parts else None


class Thresholds(NamedTuple):
    """The admission and eviction settings of a `FeatureSpec`. The field names are the keys of the public dict."""

    access_threshold: Optional[int] = None
    eviction_threshold: Optional[int] = None
    faae_coefficient: int = 1

    def apply_to_policy(self, policy: PolicyConfig) -> PolicyConfig:
        if self.access_threshold is not None:
            if policy.click_weight or policy.admission_threshold or policy.show_weight != 1:
                allowed = "None for a table with a ShowClick"
                raise make_argument_error("access_threshold", self.access_threshold, allowed)
            policy = policy._replace(show_weight=self.faae_coefficient, admission_threshold=self.access_threshold)
        return policy._replace(time_to_live=self.eviction_threshold or None)


def parse_thresholds(config: object) -> Optional[Thresholds]:
    """Returns the thresholds of an `access_and_evict_config`, or None if it sets none. -1 means not set."""
    if config is None:
        return None
    if not isinstance(config, dict) or not set(config) <= set(Thresholds._fields):
        raise make_argument_error("access_and_evict_config", config, f"a dict with keys among {Thresholds._fields}")
    values: Dict[str, int] = {
        name: check_integer(name, value, 1 if name == "faae_coefficient" else -1)
        for name, value in config.items()
        if value is not None
    }
    thresholds = Thresholds(**{name: value for name, value in values.items() if value != -1})
    if thresholds.access_threshold is None and thresholds.eviction_threshold is None:
        return None
    return thresholds


class TierCapacities(NamedTuple):
    """The capacity of each tier, in rows. The defaults mean that none was given."""

    device: int = 1
    host: int = 0
    ssd: int = 0

    @property
    def total(self) -> Optional[int]:
        """The capacity of the table, or None if it has no limit. The device only caches rows of the other tiers."""
        if self == TierCapacities():
            return None
        return min(self.host + self.ssd, MAX_ROWS) or self.device

    def divide(self, owner_count: int) -> "TierCapacities":
        """Returns one owner's capacities, rounded up."""
        return TierCapacities(*(-(-capacity // owner_count) for capacity in self))


class TableConfig(NamedTuple):
    """The validated arguments of a table. Types are given by name, such as "int64" or "bfloat16"."""

    name: str
    dim: int
    initializer: Initializer
    key_dtype: str = "int64"
    init_param: float = 1.0  # already applied to `initializer`
    capacities: TierCapacities = TierCapacities()  # over all ranks
    ssd_directories: Tuple[str, ...] = ()  # empty without an SSD tier
    is_save: bool = True
    sharding: Sharding = Sharding.ROW
    all2all_gradients_op: str = "sum_gradients"
    padding_keys: Tuple[int, ...] = ()  # sorted
    policy: Optional[PolicyConfig] = None
    value_dtype: str = "float32"  # of the results of lookups
    row_dtype: str = "float32"  # of the stored rows
    vocabulary_size: int = 0  # keys in range(vocabulary_size) read their initial row even before they are inserted

    @property
    def averages_gradients(self) -> bool:
        """Whether a key's gradient is the mean over the ranks, and not the sum."""
        return self.all2all_gradients_op == "sum_gradients_and_div_by_ranksize"

    @property
    def row_format(self) -> Optional[Float16Format]:
        """The format of stored rows, or None for float32."""
        return FLOAT16_FORMATS.get(self.row_dtype)

    @property
    def value_format(self) -> Optional[Float16Format]:
        """The format of the results of lookups, or None for float32."""
        return FLOAT16_FORMATS.get(self.value_dtype)
