"""Chooses each table's sharding so that memory and traffic are balanced over the ranks.

A load is a matrix with a column per rank and two rows: the bytes stored, and the bytes sent in a training step.
"""

import functools
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple, cast

import numpy as np

from mx_rec.common.log import format_table
from mx_rec.common.validation import check_integer, make_argument_error
from mx_rec.config import Sharding, ShardingSpec, TableNeeds
from mx_rec.storage.batch_plan import compute_key_owners

_DEFAULT_ROW_COUNT = 1_000_000
_INDEX_BYTES = 16  # per key
_KEY_BYTES = 16  # a key is sent ahead of its step, and again in it
_HOLDER_OVERHEAD_BYTES = 512  # a rank's fixed cost per step for each table that it holds, expressed as traffic
_MAX_RELATIVE_MEMORY = 1.05  # of the mean, for a rank that is given a whole table to fill a gap
_EXACT_TERM_COUNT = 4096
_MAX_RANK_COUNT = 1 << 16


@functools.lru_cache(maxsize=1024)
def _estimate_unique_count(row_count: int, id_count: int, skew: float) -> float:
    """Returns the expected number of unique keys in a batch. Beyond the most common keys, a term covers a range."""
    exact_edges = np.arange(min(row_count, _EXACT_TERM_COUNT))
    range_edges = np.geomspace(1, row_count, _EXACT_TERM_COUNT).round()
    edges = np.union1d(np.concatenate([exact_edges, range_edges]), [0, row_count])
    key_counts = np.diff(edges)
    weights = ((edges[1:] + edges[:-1] + 1) / 2) ** -skew
    probabilities = np.minimum(weights / (key_counts @ weights), 1 - 1e-16)
    return float(key_counts @ -np.expm1(id_count * np.log1p(-probabilities)))


def _estimate_row_fractions(row_count: int, rank_count: int) -> np.ndarray:
    """Returns each rank's fraction of a table that is sharded by row.

    The keys are assumed to count up from 0. The hash divides a few keys unevenly, and many keys evenly.
    """
    hashed_count = min(row_count, _EXACT_TERM_COUNT)
    key_counts = np.bincount(compute_key_owners(np.arange(hashed_count), rank_count), minlength=rank_count)
    return (key_counts + (row_count - hashed_count) / rank_count) / row_count


def _estimate_load(table: TableNeeds, spec: ShardingSpec, rank_count: int) -> np.ndarray:
    row_count = table.rows or _DEFAULT_ROW_COUNT
    widths = np.array([len(spec.get_columns(rank, table.dim)) for rank in range(rank_count)])
    fractions = _estimate_row_fractions(row_count, rank_count) if spec.sharding is Sharding.ROW else 1.0 * (widths > 0)
    memory = row_count * fractions * (_INDEX_BYTES + widths * (table.row_bits + 32) / 8)  # with one state vector
    vector_bytes = widths * table.value_bits / 8
    # For each key of a batch: the bytes that go to each rank (key and gradient), and those that it returns (row).
    request_bytes = fractions * (_KEY_BYTES + vector_bytes)
    response_bytes = np.zeros(rank_count) if spec.sharding is Sharding.REPLICATED else fractions * vector_bytes
    id_counts = cast(Sequence[int], table.ids_per_batch)
    key_counts = np.array([_estimate_unique_count(row_count, id_count, table.skew) for id_count in id_counts])
    traffic = key_counts * (request_bytes.sum() - request_bytes) + response_bytes * (key_counts.sum() - key_counts)
    return np.array([memory, traffic])


def resolve_fixed_sharding(table: TableNeeds, rank_count: int) -> Optional[ShardingSpec]:
    """Returns the table's sharding, or None if it depends on the other tables."""
    sharding = Sharding(table.sharding)
    if sharding is Sharding.AUTO and (rank_count == 1 or table.rows is None):
        sharding = Sharding.ROW
    has_too_few_columns = sharding is Sharding.COLUMN and table.dim < rank_count
    if rank_count > 1 and (sharding in (Sharding.AUTO, Sharding.TABLE) or has_too_few_columns):
        return None
    return ShardingSpec(sharding, tuple(range(rank_count)))


def _list_candidates(table: TableNeeds, total_load: np.ndarray) -> List[ShardingSpec]:
    """Returns the shardings to consider for `table`, which prefer the ranks with the least `total_load`."""
    rank_count = total_load.shape[1]
    sharding = Sharding(table.sharding)
    # The ranks in ascending order of combined load, of memory and of traffic.
    rank_orders = [np.argsort(measure, kind="stable").tolist() for measure in (total_load.sum(0), *total_load)]
    max_holder_count = min(table.dim, rank_count)
    candidates = []
    column_holder_counts = []
    if sharding is Sharding.COLUMN:
        column_holder_counts = [max_holder_count]
    else:
        candidates += [ShardingSpec(Sharding.TABLE, (rank_order[0],)) for rank_order in rank_orders]
    if sharding is Sharding.AUTO:
        candidates += [ShardingSpec(kind, tuple(range(rank_count))) for kind in (Sharding.ROW, Sharding.REPLICATED)]
        column_holder_counts = [2**exponent for exponent in range(1, max_holder_count.bit_length())]
    for holder_count in column_holder_counts:
        candidates.append(ShardingSpec(Sharding.COLUMN, tuple(sorted(rank_orders[0][:holder_count]))))
    return candidates


class Placement(NamedTuple):
    """The sharding that was chosen for one table, and the load that it causes."""

    table: TableNeeds
    spec: ShardingSpec
    load: np.ndarray


class ShardingPlan:
    """The sharding of a set of tables. `str` formats it as a table.

    Attributes:
        sharding: By table name: "row", "table", "column" or "replicated".
        layouts: By table name: the sharding, and the ranks that hold the table.
        memory: The bytes that each rank stores.
        traffic: The bytes that each rank sends in a training step.
    """

    def __init__(self, placements: Sequence[Placement]) -> None:
        self._placements = placements
        self.layouts = {placement.table.name: placement.spec for placement in placements}
        self.sharding = {name: spec.sharding.value for name, spec in self.layouts.items()}
        self.memory, self.traffic = np.sum([placement.load for placement in placements], 0)

    def __str__(self) -> str:
        lines = [["table", "rows", "dim", "sharding", "ranks", "MB stored", "MB sent per step"]]
        for table, (sharding, holders), load in self._placements:
            ranks = "all" if len(holders) == self.memory.size else ",".join(map(str, holders))
            rows = "?" if table.rows is None else f"{table.rows:,}"
            totals = [f"{megabytes:,.2f}" for megabytes in load.sum(1) / 1e6]
            lines.append([table.name, rows, str(table.dim), sharding.value, ranks, *totals])
        for label, summarize in (("min per rank", np.min), ("mean per rank", np.mean), ("max per rank", np.max)):
            summaries = [f"{summarize(measure) / 1e6:,.2f}" for measure in (self.memory, self.traffic)]
            lines.append([label, "", "", "", "", *summaries])
        return format_table(lines, "<>><<>>")


class _PartialPlan(NamedTuple):
    total_load: np.ndarray  # relative to the mean load of a rank if all tables were sharded by row
    last_placement: Placement


def _compute_cost(total_load: np.ndarray) -> float:
    return float(np.square(total_load).sum())


def _fills_gap(option: _PartialPlan) -> bool:
    """Returns whether the last table is on one rank, and no rank's memory is far above the mean."""
    return len(option.last_placement.spec.holders) == 1 and option.total_load[0].max() < _MAX_RELATIVE_MEMORY


def build_plan(tables: Sequence[TableNeeds], rank_count: int, fixed_specs: Dict[str, ShardingSpec]) -> ShardingPlan:
    """Places the tables greedily, the heaviest first, where each adds least to the sum of the squared loads.

    Args:
        tables: The tables, each with one `ids_per_batch` per rank.
        rank_count: The number of ranks.
        fixed_specs: By name, the sharding of the tables that already have one.
    """
    row_spec = ShardingSpec(Sharding.ROW, tuple(range(rank_count)))
    row_loads = {table.name: _estimate_load(table, row_spec, rank_count) for table in tables}
    mean_load = np.maximum(np.sum(list(row_loads.values()), 0).mean(1, keepdims=True), 1)

    def add_table(total_load: np.ndarray, table: TableNeeds, spec: ShardingSpec) -> _PartialPlan:
        load = _estimate_load(table, spec, rank_count)
        overhead = np.zeros((2, rank_count))
        overhead[1, list(spec.holders)] = _HOLDER_OVERHEAD_BYTES
        return _PartialPlan(total_load + (load + overhead) / mean_load, Placement(table, spec, load))

    def get_sort_key(table: TableNeeds) -> Tuple[bool, bool, float, str]:
        weight = (row_loads[table.name] / mean_load).sum()
        return table.name not in fixed_specs, table.sharding == "auto", -weight, table.name

    def place_tables(prefers_gaps: bool) -> Tuple[float, Dict[str, Placement]]:
        total_load = np.zeros((2, rank_count))
        placements = {}
        for table in sorted(tables, key=get_sort_key):
            specs = [fixed_specs[table.name]] if table.name in fixed_specs else _list_candidates(table, total_load)
            options = [add_table(total_load, table, spec) for spec in specs]
            # Spreading a table is always the best greedy choice, but never offsets an unbalanced fixed table.
            if prefers_gaps:
                options = list(filter(_fills_gap, options)) or options
            total_load, placements[table.name] = min(options, key=lambda option: _compute_cost(option.total_load))
        return _compute_cost(total_load), placements

    _, placements = min(place_tables(False), place_tables(True), key=lambda result: result[0])
    return ShardingPlan([placements[table.name] for table in tables])


def plan_sharding(tables: Sequence[TableNeeds], ranks: int) -> ShardingPlan:
    """Returns the plan that a job would make. It needs no running job.

    Args:
        tables: A list of `TableNeeds` with distinct names.
        ranks: The number of ranks.
    """
    check_integer("ranks", ranks, 1, _MAX_RANK_COUNT)
    is_table_list = isinstance(tables, (list, tuple)) and all(isinstance(table, TableNeeds) for table in tables)
    if not is_table_list or not tables or len({table.name for table in tables}) < len(tables):
        raise make_argument_error("tables", tables, "a list of TableNeeds with distinct names")
    validated_tables = [table.validate(ranks) for table in tables]
    specs = {table.name: resolve_fixed_sharding(table, ranks) for table in validated_tables}
    return build_plan(validated_tables, ranks, {name: spec for name, spec in specs.items() if spec is not None})
