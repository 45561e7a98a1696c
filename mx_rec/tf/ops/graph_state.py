"""The tables and lookups of one graph, and the data that the op builders share.

Other modules keep their per-graph data in a class of their own, through `GraphState.get_component`.
"""

import collections
from typing import Counter, Dict, FrozenSet, Iterable, List, NamedTuple, Optional, Set, Type, TypeVar, cast

from mx_rec.runtime.registry import TableRegistry
from mx_rec.storage.base import TableStorage
from mx_rec.tf.base_table import BaseTable
from mx_rec.tf.internals.graphs import get_owning_graph
from mx_rec.tf.ops.addresses import AddressTensors
from mx_rec.tf.ops.ancestry import get_parents_across_branches, is_get_next, iterate_ancestors
from mx_rec.tf.ops.bridge import Check, OpBinding
from mx_rec.tf.ops.device_variable import DeviceVariable
from mx_rec.tf.ops.pooling import Bags
from mx_rec.tf.ops.table_variable import TableVariable
from mx_rec.tf.types import Graph, Operation, Tensor, tf

_GRAPH_ATTRIBUTE = "_mx_rec_state"  # not a collection, which functions would inherit

_Component = TypeVar("_Component")


class OrderingRecord(NamedTuple):
    """The ordering constraints that the existing gradients impose on a training lookup."""

    get_next_ops: FrozenSet[Operation]  # from which the latest gradient's lookups take their ids
    has_control_dependencies: bool  # on other lookups of a gradient


class GraphTable:
    """A table's ops and bookkeeping in one graph.

    Attributes:
        gradient_sink: An input of all of the table's lookups, at which their gradients are concatenated.
        is_borrowed: Whether another graph owns the table, which is then read-only here.
        checks: For each lookup that is built from now on; see `OpBinding`.
        plans_by_keys_op: The plan of each op that lists a plan's unique keys.
        fetched_keys_ops: Those of these ops whose keys come from training lookups.
        update_conditions: For some of these ops, a boolean tensor that says whether their gradient is applied.
        backward_fetches: The fetch ops that the current backward pass has reached.
        ordering_records: By lookup name.
        device_variable: Set before the first op that accesses rows, if the table has a device cache.
        addresses: Set under dynamic expansion.
        float32_gradients: The values behind each 16-bit gradient, by the op that rounds them.
    """

    def __init__(self, table: BaseTable, variable: TableVariable, gradient_sink: Tensor) -> None:
        self.table = table
        self.sharded_table = table.sharded_table
        self.variable = variable
        self.gradient_sink = gradient_sink
        self.name = table.table_name
        self.dim = table.emb_size
        self.dtype = variable.dtype.base_dtype
        self.is_borrowed = table.graph is not None and table.graph is not gradient_sink.graph
        self.is_updated = False
        self.has_counting_lookup = False
        self.checks: List[Check] = []
        self.plans_by_keys_op: Dict[Operation, Tensor] = {}
        self.fetched_keys_ops: Set[Operation] = set()
        self.update_conditions: Dict[Operation, Tensor] = {}
        self.backward_fetches: List[Operation] = []
        self.ordering_records: Dict[str, OrderingRecord] = {}
        self.device_variable: Optional[DeviceVariable] = None
        self.addresses: Optional[AddressTensors] = None
        self.float32_gradients: Dict[Operation, Tensor] = {}

    @property
    def storage(self) -> TableStorage:
        return self.sharded_table.storage

    @property
    def key_router(self) -> TableStorage:
        return self.sharded_table.key_router

    @property
    def is_distributed(self) -> bool:
        return self.sharded_table.is_distributed


class CountOps(NamedTuple):
    """The ops with which a training lookup records its accesses for the table's policy."""

    count_op: Operation
    before_fetch_op: Operation  # a control input on it makes the fetch wait for other lookups' counts


class Lookup(NamedTuple):
    """One call of `sparse_lookup`.

    Attributes:
        name: Equal on all ranks.
        plan: An identity, whose input the modifier may replace.
        fetch_binding: Of a host op that runs once the rows are fetched.
        count_ops: Set for a training lookup of a table with a policy.
        result: What the program receives.
    """

    name: str
    table: GraphTable
    ids: Tensor
    plan: Tensor
    fetch_binding: OpBinding
    is_train: bool
    is_grad: bool
    default_row: Optional[Tensor]
    count_ops: Optional[CountOps]
    bags: Optional[Bags]
    result: Tensor


class GraphState:
    """What mx_rec records about one graph.

    Attributes:
        registry: The tables that the graph owns.
        tables: By unique name, which in a graph for a Session is the table's name.
        lookups: By the op that outputs the rows, in order of creation.
        receive_plans: By the op of a training lookup's send plan, with several ranks.
        updates: The unique names of the tables that each op updates.
        device_variables: In order of creation.
        ancestor_cache: The results of `find_source_ops`, by op. Clear it after rewiring a lookup.
    """

    def __init__(self) -> None:
        self.registry: TableRegistry[BaseTable] = TableRegistry()
        self.tables: Dict[str, GraphTable] = {}
        self.lookups: Dict[Operation, Lookup] = {}
        self.receive_plans: Dict[Operation, Optional[Tensor]] = {}
        self.updates: Dict[Operation, Set[str]] = {}
        self.device_variables: List[DeviceVariable] = []
        self.ancestor_cache: Dict[Operation, FrozenSet[Operation]] = {}
        self._components: Dict[type, object] = {}
        self._name_counts: Counter[str] = collections.Counter()

    def get_component(self, component_class: Type[_Component]) -> _Component:
        """Returns this graph's instance of `component_class`, which is created without arguments on first use."""
        component = self._components.get(component_class)
        if component is None:
            component = self._components.setdefault(component_class, component_class())  # atomic across threads
        return cast(_Component, component)

    def make_unique_name(self, description: str) -> str:
        """Returns `description`, with a suffix from its second use on.

        Unlike op names, these names do not change when one rank builds ops that the others do not.
        """
        self._name_counts[description] += 1
        count = self._name_counts[description]
        return description if count == 1 else f"{description} #{count}"

    def find_source_ops(self, ops: List[Operation]) -> FrozenSet[Operation]:
        """Returns the `get_next` ops and the lookups among `ops` and their ancestors. Each op is examined only once."""
        cache = self.ancestor_cache
        for op in iterate_ancestors(ops, get_parents_across_branches, cache):
            parent_sources = {cache[parent] for parent in get_parents_across_branches(op) if cache.get(parent)}
            if is_get_next(op) or op in self.lookups:
                cache[op] = frozenset([op]).union(*parent_sources)
            elif len(parent_sources) == 1:
                cache[op] = parent_sources.pop()  # most ops share their parent's set
            else:
                cache[op] = frozenset().union(*parent_sources)
        return frozenset().union(*(cache[op] for op in ops))

    def find_get_next_ops(self, tensors: Iterable[Tensor]) -> FrozenSet[Operation]:
        """Returns the `get_next` ops on which `tensors` depend."""
        return frozenset(filter(is_get_next, self.find_source_ops([tensor.op for tensor in tensors])))


def get_graph_state(graph: Optional[Graph] = None) -> GraphState:
    """Returns the state of `graph`, or of the default graph. A function within a Session's graph shares its state."""
    graph = get_owning_graph(tf.get_default_graph() if graph is None else graph)
    if not hasattr(graph, _GRAPH_ATTRIBUTE):
        setattr(graph, _GRAPH_ATTRIBUTE, GraphState())
    graph_state: GraphState = getattr(graph, _GRAPH_ATTRIBUTE)
    return graph_state
