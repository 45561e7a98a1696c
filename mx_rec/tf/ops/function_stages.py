"""Divides the ops of a traced function into stages, whose exchanges are independent of each other.

A stage runs its exchanges first, and then its other ops in program order. Each rank computes the stages alone, from its
own trace. Ops that only some traces have, such as assertions and prints, therefore must not delay an exchange.
"""

from typing import Dict, Hashable, List, Optional, Sequence, Set, Tuple

from mx_rec.common.log import logger
from mx_rec.distributed.group_kernel import Phase
from mx_rec.distributed.sharded_table import ShardedTable
from mx_rec.tf.internals.control_dependencies import get_resource_names, is_ordered
from mx_rec.tf.ops.ancestry import get_parents, iterate_ancestors
from mx_rec.tf.ops.collective_ops import TableExchange
from mx_rec.tf.replication.variable_writes import FunctionAnalyzer
from mx_rec.tf.types import Graph, Operation, Tensor

# These ops need only their inputs and control inputs to run first. With several ranks, a prepare op and a fetch op do
# not access the table. A key limit has its update as a control input, and precedes the exchanges of the next stage.
_MOVABLE_OP_TYPES = frozenset(
    ["Assert", "MxRecTable", "MxRecPrepare", "MxRecFetch", "MxRecKeyLimit", "MxRecExchangeKeyLimit", "MxRecCollect"]
)
_PYTHON_OP_TYPES = frozenset(["PyFunc", "PyFuncStateless", "EagerPyFunc"])  # they may call any method of a table
_CONDITIONAL_ASSERTION_OP_TYPES = frozenset(["If", "Assert", "Const", "Identity", "NoOp"])
_SHAPE_OP_TYPES = frozenset(["Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"])


def get_protocol(exchange: TableExchange) -> Hashable:
    """Returns a value that is equal for the exchanges that one op can run."""
    if exchange.spec.phase is Phase.UPDATE:
        return exchange.spec
    return exchange.spec, exchange.member.table.is_replicated, exchange.member.is_train


def _get_value_parents(op: Operation) -> List[Operation]:
    return [] if op.type in _SHAPE_OP_TYPES else [tensor.op for tensor in op.inputs]


def _is_position_range(ids: Tensor) -> bool:
    """Returns whether `ids` are computed only from a `tf.range`, shapes and constants."""
    has_range = False
    for ancestor in iterate_ancestors([ids.op], _get_value_parents):
        if ancestor.type == "Placeholder" or is_ordered(ancestor):
            return False
        has_range |= ancestor.type == "Range"
    return has_range


class StageAssigner:
    """Gives each op the first stage in which it can run. It must be passed the ops in program order.

    Args:
        graph: A function whose trace has ended, and that has no automatic control dependencies yet.

    Attributes:
        stages: By op.
        barriers: The ops that may access any table, or that wait for other ranks. No other op is moved across one.
    """

    def __init__(self, graph: Graph) -> None:
        self.stages: Dict[Operation, int] = {}
        self.barriers: Set[Operation] = set()
        self._functions = FunctionAnalyzer(graph)
        self._barrier_stage = 0  # of the latest barrier
        self._lookup_stage = 0  # the highest of a lookup's exchange
        self._update_stage = 0  # the highest of an update
        self._resource_stages: Dict[Optional[str], int] = {}  # None stands for the stateful ops without a resource
        self._last_accesses: Dict[ShardedTable, Tuple[int, Hashable]] = {}  # the stage and the protocol

    def _get_input_stage(self, op: Operation) -> int:
        return max([self._barrier_stage, *(self.stages.get(parent, 0) for parent in get_parents(op))])

    def add_exchanges(self, op: Operation, exchanges: Sequence[TableExchange]) -> None:
        """Assigns the stage of `exchanges`, whose position in the program is that of `op`."""
        phase = exchanges[0].spec.phase
        protocol = get_protocol(exchanges[0])
        tables = [exchange.member.table for exchange in exchanges]
        # Lookups and updates never pass each other, so all updates that follow a forward pass get the same stage.
        stage = 1 + max(self._get_input_stage(op), self._lookup_stage if phase is Phase.UPDATE else self._update_stage)
        for table in tables:
            last_stage, last_protocol = self._last_accesses.get(table, (0, None))
            # Two lookups in the same mode commute. Under a policy, the access counting of the second separates them.
            is_commutative = phase is Phase.LOOKUP and protocol == last_protocol
            stage = max(stage, last_stage if is_commutative else last_stage + 1)
        self._last_accesses.update(dict.fromkeys(tables, (stage, protocol)))
        if phase is Phase.UPDATE:
            self._update_stage = max(self._update_stage, stage)
        else:
            self._lookup_stage = max(self._lookup_stage, stage)
        self.stages[op] = stage

    def _get_prepare_stage(self, op: Operation, input_stage: int) -> int:
        """Handles ids that depend on the shape of earlier rows, which is a constant in a trace with static shapes."""
        if _is_position_range(op.inputs[0]):
            return max(input_stage, self._lookup_stage)
        if input_stage > self._barrier_stage:
            ancestors = list(iterate_ancestors([op], _get_value_parents))
            fetch_stages = [self.stages.get(ancestor, 0) for ancestor in ancestors if ancestor.type == "MxRecFetch"]
            shape_stages = [self.stages.get(ancestor, 0) for ancestor in ancestors if ancestor.type in _SHAPE_OP_TYPES]
            if max(shape_stages, default=0) > max([self._barrier_stage, *fetch_stages]):
                logger.warning(
                    "the ids of %s depend on the dynamic shape of another lookup's rows. A rank that traces the "
                    "function with static shapes fuses both lookups, and the step then times out. Take the shape from "
                    "that lookup's ids, or give the tf.function an input_signature",
                    op.name,
                )
        return input_stage

    def add_op(self, op: Operation) -> None:
        """Assigns the stage of an op that marks no exchange."""
        resources: List[Optional[str]] = [*get_resource_names(op)]
        if is_ordered(op) and op.type not in _MOVABLE_OP_TYPES:
            op_types = self._functions.get_op_types(op.node_def)
            if any(op_type.startswith("MxRec") or op_type in _PYTHON_OP_TYPES for op_type in op_types):
                self.barriers.add(op)
                self._barrier_stage = max(self._lookup_stage, self._update_stage)
            if not resources and not op_types <= _CONDITIONAL_ASSERTION_OP_TYPES:
                resources = [None]
        stage = max([self._get_input_stage(op), *(self._resource_stages.get(name, 0) for name in resources)])
        self._resource_stages.update(dict.fromkeys(resources, stage))
        self.stages[op] = self._get_prepare_stage(op, stage) if op.type == "MxRecPrepare" else stage
