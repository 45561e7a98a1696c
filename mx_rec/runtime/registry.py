"""The set of tables that the ranks plan and compare together: those of one graph, or of an eager program."""

import abc
import collections
import weakref
from typing import Counter, Dict, Generic, Optional, TypeVar

from mx_rec.config import ShardingSpec, TableConfig, TableNeeds, Thresholds
from mx_rec.distributed.sharded_table import ShardedTable


class RegisteredTable(abc.ABC):
    """The part of `Table` that the registry and the placement use."""

    config: TableConfig
    needs: TableNeeds
    thresholds: Optional[Thresholds]
    unique_name: str  # within its registry, and equal on all ranks
    sharded_table: ShardedTable

    @property
    def is_closed(self) -> bool:
        return self.sharded_table.storage.is_closed

    @abc.abstractmethod
    def apply_sharding(self, sharding_spec: ShardingSpec) -> None:
        """Replaces the table's storage with an empty one for this rank's part.

        Args:
            sharding_spec: The sharding that the planner has chosen.
        """


TableT = TypeVar("TableT", bound=RegisteredTable)


class TableRegistry(Generic[TableT]):
    """Tables by unique name. It keeps a table alive only until the ranks have compared it."""

    def __init__(self) -> None:
        self._tables: weakref.WeakValueDictionary[str, TableT] = weakref.WeakValueDictionary()
        self._name_counts: Counter[str] = collections.Counter()
        # Ranks collect garbage at different times, so these must be strong references.
        self.uncompared: Dict[str, TableT] = {}
        self.mismatches: Dict[str, str] = {}  # by unique name: how the ranks' declarations differ

    def __len__(self) -> int:
        return len(self._tables)

    def reserve_name(self, table_name: str) -> str:
        """Returns `table_name`, with a suffix if it has been reserved before."""
        self._name_counts[table_name] += 1
        count = self._name_counts[table_name]
        return table_name if count == 1 else f"{table_name} #{count}"

    def add_table(self, table: TableT, needs_comparison: bool) -> None:
        self._tables[table.unique_name] = table
        if needs_comparison:
            self.uncompared[table.unique_name] = table

    def get_tables(self) -> Dict[str, TableT]:
        """Returns the open tables by unique name, in order of creation."""
        return {name: table for name, table in self._tables.copy().items() if not table.is_closed}
