"""The agreement before the first use of new tables: that all ranks declare them alike, and how each is sharded."""

import enum
import threading
from typing import Dict, List, Optional, Sequence

from mx_rec.common.log import logger
from mx_rec.config import ShardingSpec
from mx_rec.distributed import planner
from mx_rec.distributed.communicator import Communicator
from mx_rec.runtime.registry import RegisteredTable, TableRegistry, TableT

_COLLECTIVE_NAME = "the first use of its new tables"
_UNCOMPARED_FIELDS = ("name", "ssd_directories")

_Declarations = Dict[str, Dict[str, str]]  # by unique name and field

_lock = threading.RLock()


def _get_declaration(table: RegisteredTable) -> Dict[str, str]:
    """Returns the settings that must be equal on all ranks, as text."""
    fields = {name: value for name, value in table.config._asdict().items() if name not in _UNCOMPARED_FIELDS}
    fields.update(skew=table.needs.skew, access_and_evict_config=table.thresholds)
    return {name: str(value.value if isinstance(value, enum.Enum) else value) for name, value in fields.items()}


def _describe_mismatch(declarations_by_rank: Sequence[_Declarations]) -> Optional[str]:
    """Returns the first difference between rank 0 and another rank, or None."""
    expected = declarations_by_rank[0]
    for rank, actual in enumerate(declarations_by_rank):
        if set(actual) != set(expected):
            extra_names = {0: sorted(set(expected) - set(actual)), rank: sorted(set(actual) - set(expected))}
            differences = " and ".join(f"rank {owner} has {names}" for owner, names in extra_names.items() if names)
            return f"of ranks 0 and {rank}, only {differences}"
        for name, fields in expected.items():
            for field, value in fields.items():
                if actual[name][field] != value:
                    values = f"{value} on rank 0 and {actual[name][field]} on rank {rank}"
                    return f"the {field} of table {name!r} is {values}"
    return None


def _check_no_mismatch(table: TableT, registry: TableRegistry[TableT]) -> None:
    mismatch = registry.mismatches.get(table.unique_name)
    if mismatch is not None:
        raise ValueError(f"all ranks must create the same tables, but {mismatch}")


def _is_placed(table: RegisteredTable) -> bool:
    return bool(table.sharded_table.sharding_spec.holders)


def _list_tables(registry: TableRegistry[TableT]) -> Dict[str, TableT]:
    return {**registry.get_tables(), **registry.uncompared}


def _list_uncompared_tables(registry: TableRegistry[TableT], is_placed: bool) -> List[TableT]:
    tables = [table for name, table in registry.uncompared.items() if name not in registry.mismatches]
    return [table for table in tables if _is_placed(table) == is_placed]


def _compare_declarations(
    communicator: Communicator, registry: TableRegistry[TableT], new_tables: List[TableT]
) -> List[Dict[str, int]]:
    """Records any mismatch of `new_tables` in `registry`, and returns each rank's `ids_per_batch` for all tables."""
    declarations = {table.unique_name: _get_declaration(table) for table in new_tables}
    id_counts = {name: table.needs.ids_per_batch for name, table in _list_tables(registry).items()}
    results = communicator.all_gather_object(_COLLECTIVE_NAME, (declarations, id_counts))
    declarations_by_rank, id_counts_by_rank = zip(*results)
    mismatch = _describe_mismatch(declarations_by_rank)
    if mismatch is not None:
        registry.mismatches.update(dict.fromkeys(declarations, mismatch))
    return list(id_counts_by_rank)


def ensure_placed(table: TableT, registry: TableRegistry[TableT]) -> None:
    """Unless `table` is placed, plans all tables of `registry` that wait for the planner, around the placed ones."""
    if _is_placed(table):
        return
    communicator = table.sharded_table.communicator
    with _lock:
        _check_no_mismatch(table, registry)
        tables = _list_tables(registry)  # strong references: the garbage collector may close a table at any moment
        unplaced_tables = _list_uncompared_tables(registry, is_placed=False)
        id_counts_by_rank = _compare_declarations(communicator, registry, unplaced_tables)
        _check_no_mismatch(table, registry)
        fixed_specs = {name: other.sharded_table.sharding_spec for name, other in tables.items() if _is_placed(other)}
        needs = [
            tables[name].needs._replace(name=name, ids_per_batch=[id_counts[name] for id_counts in id_counts_by_rank])
            for name in [*fixed_specs, *(other.unique_name for other in unplaced_tables)]
            if all(name in id_counts for id_counts in id_counts_by_rank)
        ]
        specs: Dict[str, ShardingSpec] = {}
        if communicator.rank == 0:  # only one rank plans, because floating point may round differently on other hosts
            plan = planner.build_plan(needs, communicator.size, fixed_specs)
            logger.info("the tables are sharded over %d ranks as follows\n%s", communicator.size, plan)
            specs = plan.layouts
        specs = communicator.all_gather_object(_COLLECTIVE_NAME, specs)[0]
        for unplaced_table in unplaced_tables:  # they stay uncompared, because their lookups may yet set thresholds
            unplaced_table.apply_sharding(specs[unplaced_table.unique_name])


def ensure_declarations_match(table: TableT, registry: TableRegistry[TableT]) -> None:
    """Places `table` and, unless it has been compared, compares all placed tables of `registry` that have not."""
    ensure_placed(table, registry)
    with _lock:
        _check_no_mismatch(table, registry)
        if table.unique_name in registry.uncompared:
            new_tables = _list_uncompared_tables(registry, is_placed=True)
            _compare_declarations(table.sharded_table.communicator, registry, new_tables)
            for new_table in new_tables:
                del registry.uncompared[new_table.unique_name]
            _check_no_mismatch(table, registry)
