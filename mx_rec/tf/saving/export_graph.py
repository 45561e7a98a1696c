"""Copies the subgraph that computes a model's outputs, with built-in ops in place of the lookups."""

import re
from typing import Callable, Dict, Iterable, Iterator, List, NamedTuple, Optional, Set, Tuple, Union

from mx_rec.tf.internals import graphs
from mx_rec.tf.ops.ancestry import is_get_next, iterate_ancestors
from mx_rec.tf.ops.graph_state import Lookup, get_graph_state
from mx_rec.tf.saving.export_table import ServingTable, create_uninitialized_variable
from mx_rec.tf.types import Graph, Operation, Tensor, TensorLike, tf

_VARIABLE_TYPES = ("VarHandleOp", "VariableV2", "Variable")
_VARIABLE_WRITE_PATTERN = (
    r"(Resource)?(Assign|(Sparse)?Apply|CountUpTo|StridedSliceAssign|Scatter(?!Nd$|NdNonAliasing))"
)
# Why an op cannot be exported, by a pattern for the start of its type.
_UNSUPPORTED_OP_REASONS = {
    "MxRec": "is an mx_rec op that has no meaning in serving, or a lookup inside tf.cond, tf.while_loop or a function",
    "Placeholder$|Iterator|OneShotIterator|QueueDequeue": (
        "comes from outside the model; list it, or a tensor that is computed from it, among the inputs"
    ),
    "(Eager)?PyFunc": "runs Python code, which a SavedModel cannot contain",
    "Mutable(Dense)?HashTable": "is a mutable TensorFlow hash table, whose contents would not be exported",
    _VARIABLE_WRITE_PATTERN: "changes a variable, which concurrent requests must not; build the outputs for inference",
}
_VALUE_OP_TYPES = {"RefSwitch": "Switch", "RefEnter": "Enter"}  # the copy reads its variables as values


class ServingGraph(NamedTuple):
    """The endpoints of a copied subgraph. The tensors are keyed by their names in the source graph."""

    inputs: Dict[str, Tensor]
    outputs: Dict[str, Tensor]
    main_op: Operation  # fills the hash tables
    assets: List[Tensor]


def _check_op_supported(name: str, op_type: str) -> None:
    for pattern, reason in _UNSUPPORTED_OP_REASONS.items():
        if re.match(pattern, op_type):
            raise ValueError(f"the outputs depend on {name!r} ({op_type}), which {reason}")


def _iterate_function_names(nodes: Iterable[tf.NodeDef]) -> Iterator[str]:
    """Yields the op types and function attributes of `nodes`, which include the name of every function they call."""
    for node in nodes:
        yield node.op
        for attribute in node.attr.values():
            yield from (function.name for function in (attribute.func, *attribute.list.func))


def _find_variable_value(variable_op: Operation) -> Tensor:
    """Returns an existing tensor that reads the variable, because the graph may be finalized."""
    if variable_op.type != "VarHandleOp":
        return variable_op.outputs[0]
    for op in sorted(variable_op.outputs[0].consumers(), key=graphs.get_creation_index):
        if op.type == "ReadVariableOp" and not op.control_inputs and not graphs.is_in_control_flow(op):
            return op.outputs[0]
    raise ValueError(f"the outputs depend on the variable {variable_op.name!r}, which cannot be read")


def _get_lookup_inputs(lookup: Lookup) -> List[Tensor]:
    tensors = [lookup.ids, lookup.default_row]
    if lookup.bags is not None:
        tensors += [lookup.bags.row_splits, lookup.bags.shape, lookup.bags.weights]
    return [tensor for tensor in tensors if tensor is not None]


def _build_serving_lookup(table: ServingTable, lookup: Lookup, copy_tensor: Callable[[Tensor], Tensor]) -> Tensor:
    copies = {tensor.name: copy_tensor(tensor) for tensor in _get_lookup_inputs(lookup)}

    def get_copy(tensor: Optional[Tensor]) -> Optional[Tensor]:
        return None if tensor is None else copies[tensor.name]

    bags = lookup.bags
    if bags is not None:
        bags = bags._replace(
            row_splits=get_copy(bags.row_splits), shape=get_copy(bags.shape), weights=get_copy(bags.weights)
        )
    rows = table.look_up(copies[lookup.ids.name], bags, get_copy(lookup.default_row))
    return tf.cast(rows, lookup.table.dtype)


class ExportedSubgraph:
    """The ops that a model's outputs depend on, up to its inputs, variables and lookups.

    Args:
        graph: The source graph.
        inputs: The tensors that become placeholders, by tensor name.
        outputs: The tensors to compute, by tensor name.
        constants: Maps the tensors that become constants to their values.

    Attributes:
        tables: The sharded tables that the lookups read, by name.
        variable_values: For each dense variable's name, a tensor of the source graph that reads it.

    Raises:
        ValueError: If the outputs depend on an op that cannot be served.
    """

    def __init__(
        self, graph: Graph, inputs: Dict[str, Tensor], outputs: Dict[str, Tensor], constants: Dict[Tensor, TensorLike]
    ) -> None:
        self._graph = graph
        self._inputs = inputs
        self._outputs = outputs
        self._constants = constants
        self._fed_tensors = [*inputs.values(), *constants]
        self._fed_names = {tensor.name for tensor in self._fed_tensors}
        self._all_lookups = {lookup.result.op: lookup for lookup in get_graph_state(graph).lookups.values()}

        output_ops = [tensor.op for tensor in outputs.values() if tensor.name not in self._fed_names]
        required_ops = self._find_required_ops(output_ops)
        self._table_initializers = self._find_table_initializers(required_ops)
        required_ops |= self._find_required_ops(self._table_initializers)
        ops = sorted(required_ops, key=graphs.get_creation_index)

        self._lookups = {op: self._all_lookups[op] for op in ops if op in self._all_lookups}
        self.tables = {lookup.table.name: lookup.table.sharded_table for lookup in self._lookups.values()}
        self.variable_values = {op.name: _find_variable_value(op) for op in ops if op.type in _VARIABLE_TYPES}
        self._copied_ops = [op for op in ops if op not in self._lookups and op.name not in self.variable_values]
        for op in ops:
            if op not in self._lookups:
                _check_op_supported(op.name, op.type)
            elif graphs.is_in_control_flow(op):
                _check_op_supported(op.name, "MxRec")
        self._graph_def = self._build_graph_def()

    def _find_required_ops(self, ops: List[Operation]) -> Set[Operation]:
        fed_ops = {tensor.op for tensor in self._fed_tensors}

        def get_parents(op: Operation) -> List[Operation]:
            if op.type in _VARIABLE_TYPES:
                return []
            lookup = self._all_lookups.get(op)
            tensors = op.inputs if lookup is None else _get_lookup_inputs(lookup)
            parents = []
            for tensor in tensors:
                if tensor.name not in self._fed_names:
                    if is_get_next(tensor.op):  # checked here so that the error names the missing column
                        _check_op_supported(tensor.name, tensor.op.type)
                    parents.append(tensor.op)
            if lookup is None:
                parents += [control_input for control_input in op.control_inputs if control_input not in fed_ops]
            return parents

        return set(iterate_ancestors(ops, get_parents))

    def _find_table_initializers(self, ops: Set[Operation]) -> List[Operation]:
        """Returns the initializers of the built-in hash tables among `ops`."""
        hash_table_ops = {op for op in ops if op.type.startswith("HashTable")}
        entries = self._graph.get_collection(tf.GraphKeys.TABLE_INITIALIZERS)
        initializers = [getattr(entry, "op", entry) for entry in entries]
        return [op for op in initializers if not hash_table_ops.isdisjoint(iterate_ancestors([op]))]

    def _build_graph_def(self) -> tf.GraphDef:
        """Returns the copied ops without their placement, and the functions that they call."""
        graph_def = tf.GraphDef()
        graph_def.versions.CopyFrom(self._graph.graph_def_versions)
        copied_names = {op.name for op in self._copied_ops}
        for op in self._copied_ops:
            node = graph_def.node.add()
            node.CopyFrom(op.node_def)
            node.device = ""
            node.input[:] = [name for name in node.input if not name.startswith("^") or name[1:] in copied_names]
            node.op = _VALUE_OP_TYPES.get(node.op, node.op)
            if "_class" in node.attr:
                del node.attr["_class"]
        functions = {function.signature.name: function for function in graphs.get_function_definitions(self._graph)}
        pending_names = list(_iterate_function_names(graph_def.node))
        while pending_names:
            function = functions.pop(pending_names.pop(), None)
            if function is not None:
                graph_def.library.function.add().CopyFrom(function)
                pending_names += _iterate_function_names(function.node_def)
                for node in function.node_def:
                    _check_op_supported(node.name, node.op)
        return graph_def

    def build_copy(self, row_counts: Dict[str, int], quantize: Optional[str]) -> ServingGraph:
        """Builds the subgraph in the default graph.

        Args:
            row_counts: The number of rows of each table, including the blank row, by table name.
            quantize: The encoding of the rows.
        """
        with tf.name_scope("inputs"):
            inputs = {
                name: tf.placeholder(tensor.dtype.base_dtype, tensor.shape, "input")
                for name, tensor in self._inputs.items()
            }
        replacements = self._build_source_replacements(inputs)
        tables = {name: ServingTable(table.storage, row_counts[name], quantize) for name, table in self.tables.items()}

        # A lookup's ids may be computed from another lookup's rows, so its inputs are connected after the import.
        pending_inputs: List[Tuple[Tensor, Tensor]] = []  # an identity, and the source tensor that it must receive

        def create_pending_input(source_tensor: Tensor) -> Tensor:
            identity = tf.identity(tf.placeholder_with_default(tf.zeros([], source_tensor.dtype), None))
            pending_inputs.append((identity, source_tensor))
            return identity

        for op, lookup in self._lookups.items():
            with tf.name_scope("mx_rec/lookup"):
                rows = _build_serving_lookup(tables[lookup.table.name], lookup, create_pending_input)
            rows.set_shape(op.outputs[0].shape)
            replacements.setdefault(op.outputs[0].name, rows)

        assets = self._graph.get_collection(tf.GraphKeys.ASSET_FILEPATHS)
        assets = [asset for asset in assets if asset.op in self._copied_ops]
        lookup_inputs = [source_tensor for _, source_tensor in pending_inputs]
        requested_elements = [*lookup_inputs, *self._outputs.values(), *self._table_initializers, *assets]
        requested_names = sorted({element.name for element in requested_elements} - set(replacements))
        copies = {**self._import_graph_def(replacements, requested_names), **replacements}
        for identity, source_tensor in pending_inputs:
            graphs.replace_input(identity.op, 0, copies[source_tensor.name])

        outputs = {name: tf.identity(copies[tensor.name], "output") for name, tensor in self._outputs.items()}
        for name, tensor in outputs.items():
            tensor.set_shape(self._outputs[name].shape)
        initializers = [table.initializer for table in tables.values()]
        initializers += [copies[op.name] for op in self._table_initializers]
        main_op = tf.group(initializers, name="start")
        return ServingGraph(inputs, outputs, main_op, [copies[asset.name] for asset in assets])

    def _build_source_replacements(self, placeholders: Dict[str, Tensor]) -> Dict[str, Tensor]:
        """Returns the new tensors for the inputs, constants and variables, by their names in the source graph."""
        replacements = {self._inputs[name].name: placeholder for name, placeholder in placeholders.items()}
        for tensor, value in self._constants.items():
            replacements[tensor.name] = tf.constant(value, tensor.dtype.base_dtype)
        for name, value in self.variable_values.items():
            variable = create_uninitialized_variable(name, value.dtype.base_dtype, value.shape)
            is_reference_variable = value.op.name == name
            replacements.setdefault(f"{name}:0", variable.read_value() if is_reference_variable else variable.handle)
        return replacements

    def _import_graph_def(
        self, replacements: Dict[str, Tensor], requested_names: List[str]
    ) -> Dict[str, Union[Tensor, Operation]]:
        used_names = {name if ":" in name else f"{name}:0" for node in self._graph_def.node for name in node.input}
        input_map = {name: tensor for name, tensor in replacements.items() if name in used_names}
        elements = tf.import_graph_def(self._graph_def, input_map, requested_names or None, name="model")
        return dict(zip(requested_names, elements or ()))
