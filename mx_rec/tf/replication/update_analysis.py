"""Finds the updates of dense variables in a run, and whether their values have passed through a collective."""

import collections
import re
from typing import Callable, Container, Dict, FrozenSet, Iterable, List, NamedTuple, Set

from mx_rec.tf.ops.ancestry import is_get_next, iterate_ancestors
from mx_rec.tf.ops.graph_state import get_graph_state
from mx_rec.tf.ops.table_variable import TableVariable
from mx_rec.tf.replication.variable_writes import VariableWrites, is_variable_handle, is_write
from mx_rec.tf.types import Graph, Operation, Tensor, Variable, tf

_COLLECTIVE_PATTERN = re.compile(
    r"MxRecAllreduce|(Horovod|Hcom)(Grouped)?(Allreduce|Allgather|Reduce)|Collective(Reduce|Gather)|Nccl(All)?Reduce",
    re.IGNORECASE,
)
_ALL_TO_ALL_PATTERN = re.compile(r"(MxRec|Horovod|Hcom|Collective)AllToAll", re.IGNORECASE)
_GRADIENT_SCOPE_PATTERN = re.compile(r"(^|/)(gradients(_\d+)?|gradient_tape)/")
_PYTHON_CALL_TYPES = ("PyFunc", "PyFuncStateless", "EagerPyFunc")
_VARIABLE_TYPES = ("Variable", "VariableV2", "VarHandleOp")
_MERGE_TYPES = ("Merge", "RefMerge", "IdentityN")  # a custom gradient passes a result and its inputs through the last
_SHAPE_READER_TYPES = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")


class DenseUpdates(NamedTuple):
    """The dense variables that one run affects."""

    unreduced: List[Variable]  # trainable variables that the run updates from this rank's data alone
    replicated: List[Variable]  # variables that its other updates use, and that must start equal on all ranks
    initialized: List[Variable]  # variables whose initializer it runs


class _WriterAnalysis(NamedTuple):
    ancestors: List[Operation]  # the writers, and the ops from which they get their values
    reduced: Set[Operation]  # the ancestors whose values have passed through a collective
    unreduced: Set[Operation]  # those that this rank's data reaches without a collective
    partitioned: Set[Operation]  # those whose last collective is an all-to-all


class _DataFlow:
    """The ops from which `updates` get their values, including through variables such as gradient accumulators."""

    def __init__(self, updates: Iterable[Operation], get_parents: Callable[[Operation], List[Operation]]) -> None:
        self._children: Dict[Operation, List[Operation]] = collections.defaultdict(list)

        def record_parents(op: Operation) -> List[Operation]:
            parents = get_parents(op)
            for parent in parents:
                self._children[parent].append(op)
            return parents

        self.ops = list(iterate_ancestors(updates, record_parents))

    def find_descendants(self, sources: Iterable[Operation], excluded: Container[Operation] = ()) -> Set[Operation]:
        """Returns `sources` and the ops that they reach without passing through `excluded`."""
        return set(iterate_ancestors(sources, lambda op: self._children.get(op, ()), excluded))


def is_collective(op_type: str) -> bool:
    """Returns whether ops of `op_type` are collectives that return the same result on every rank."""
    return bool(_COLLECTIVE_PATTERN.match(op_type))


def _get_value_inputs(op: Operation) -> List[Tensor]:
    """Returns the inputs, but only the gradient of an optimizer's op: a reduced learning rate synchronizes nothing."""
    if "Apply" in op.type and is_write(op.type):
        inputs = zip(op.inputs, op.op_def.input_arg)
        return [tensor for tensor, argument in inputs if argument.name in ("grad", "delta")]
    return list(op.inputs)


def _get_unfed_ops(tensors: Iterable[Tensor], fed_names: FrozenSet[str]) -> List[Operation]:
    return [tensor.op for tensor in tensors if tensor.name not in fed_names]


def _is_variable(op: Operation) -> bool:
    """Returns whether `op` is a variable, or the placeholder through which a function receives one."""
    return op.type in _VARIABLE_TYPES or (op.type == "Placeholder" and op.outputs[0].dtype == tf.resource)


def _analyze_writers(
    graph: Graph,
    writes: VariableWrites,
    writers: List[Operation],
    trainable_ops: Container[Operation],
    fed_names: FrozenSet[str],
) -> _WriterAnalysis:
    state_writers: Set[Operation] = set()  # of variables that are not trainable

    def get_parents(op: Operation) -> List[Operation]:
        if _is_variable(op) and op not in trainable_ops:
            state_writers.update(writes.get_writers(op))
            return writes.get_writers(op)
        return _get_unfed_ops(_get_value_inputs(op), fed_names)

    flow = _DataFlow(writers, get_parents)
    op_types = {op: writes.functions.get_op_types(op.node_def) for op in flow.ops if op.type != "Const"}
    collectives = {op for op, types in op_types.items() if any(map(is_collective, types))}
    all_to_alls = {op for op, types in op_types.items() if any(map(_ALL_TO_ALL_PATTERN.match, types))}
    python_calls = {op for op, types in op_types.items() if not types.isdisjoint(_PYTHON_CALL_TYPES)}

    lookups = get_graph_state(graph).lookups
    model_ops = [op for op in flow.ops if op in lookups or _GRADIENT_SCOPE_PATTERN.search(op.name)]
    model_descendants = flow.find_descendants(model_ops)
    data_descendants = model_descendants | flow.find_descendants(filter(is_get_next, flow.ops), python_calls)
    # A Python function may contain a collective, unless it only prepares the model's input.
    collectives |= python_calls & model_descendants
    # Writers that no data reaches, such as a broadcast at start-up, do not determine the values of a training step.
    ignored_writers = state_writers - data_descendants
    reduced = flow.find_descendants(collectives | all_to_alls, ignored_writers)
    # After an all-to-all, each rank may store a different partition of a layer.
    partitioned = flow.find_descendants(all_to_alls, ignored_writers)
    partitioned -= flow.find_descendants(collectives & partitioned)
    # A collective on one path, such as in the loss, does not reduce what arrives on another. A branch's result or a
    # variable has only one of its sources at a time, and a shape is assumed to be equal on all ranks.
    barriers = {op for op in reduced if op.type in _MERGE_TYPES or _is_variable(op)} | collectives | all_to_alls
    barriers.update(op for op in flow.ops if op.type in _SHAPE_READER_TYPES)
    local_sources = [op for op in model_ops if op in lookups or op not in reduced]
    bypassing = flow.find_descendants([op for op in local_sources if op not in barriers], barriers) - partitioned
    return _WriterAnalysis(flow.ops, reduced, (data_descendants - reduced) | bypassing, partitioned)


def find_unreduced_in_function(graph: Graph, variables: Dict[Operation, Variable]) -> List[Variable]:
    """Returns the variables that a traced function updates from this rank's data alone.

    Args:
        graph: The function's graph.
        variables: Trainable variables, by the placeholder op through which `graph` receives them.
    """
    writes = VariableWrites(graph)
    writers = [writer for op in variables for writer in writes.get_writers(op)]
    unreduced = _analyze_writers(graph, writes, writers, variables, frozenset()).unreduced
    return [variable for op, variable in variables.items() if not unreduced.isdisjoint(writes.get_writers(op))]


def _has_random_initializer(variable: Variable) -> bool:
    return any("Random" in op.type or op.type == "TruncatedNormal" for op in iterate_ancestors([variable.initializer]))


def _may_apply_fed_gradient(writer: Operation, fed_names: FrozenSet[str]) -> bool:
    """Returns whether `writer` may apply a gradient that the user has reduced. A plain assignment loads weights."""
    return bool(fed_names) and writer.type not in ("Assign", "AssignVariableOp")


def _get_dense_variables(graph: Graph, collection_key: str) -> Dict[Operation, Variable]:
    variables = [entry for entry in graph.get_collection(collection_key) if hasattr(entry, "initializer")]
    return {variable.op: variable for variable in variables if not isinstance(variable, TableVariable)}


def find_dense_updates(graph: Graph, op_names: Iterable[str], fed_names: FrozenSet[str]) -> DenseUpdates:
    """Returns the dense variables that a run affects, in time linear in the size of the graph.

    Args:
        graph: The session's graph.
        op_names: The names of the fetched ops.
        fed_names: The names of the fed tensors.
    """
    fetched_ops = map(graph.get_operation_by_name, op_names)
    run_ops = set(
        iterate_ancestors(fetched_ops, lambda op: [*_get_unfed_ops(op.inputs, fed_names), *op.control_inputs])
    )
    trainable = _get_dense_variables(graph, tf.GraphKeys.TRAINABLE_VARIABLES)
    variables = {**_get_dense_variables(graph, tf.GraphKeys.GLOBAL_VARIABLES), **trainable}
    initialized = [variable for variable in variables.values() if variable.initializer in run_ops]
    if not any(is_write(op.type) or any(map(is_variable_handle, op.inputs)) for op in run_ops):
        return DenseUpdates([], [], initialized)

    writes = VariableWrites(graph)
    updates = [
        (writer, variable)
        for op, variable in trainable.items()
        if op in run_ops
        for writer in writes.get_writers(op)
        if writer in run_ops and writer is not variable.initializer
    ]
    analysis = _analyze_writers(graph, writes, [writer for writer, _ in updates], trainable, fed_names)
    unreduced = [variable for writer, variable in updates if writer in analysis.unreduced]
    if not any(writer in analysis.reduced or _may_apply_fed_gradient(writer, fed_names) for writer, _ in updates):
        return DenseUpdates(unreduced, [], initialized)
    partitioned_ops = {variable.op for writer, variable in updates if writer in analysis.partitioned}
    used_ops = {*analysis.ancestors, *(variable.op for _, variable in updates)} - partitioned_ops
    replicated = [
        variable
        for op, variable in variables.items()
        if op in used_ops and (op in trainable or _has_random_initializer(variable))
    ]
    return DenseUpdates(unreduced, replicated, initialized)
