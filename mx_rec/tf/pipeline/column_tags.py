"""Tags a column inside `Dataset.map`, and traces it through the later dataset stages to an output of `get_next`."""

import re
from typing import Any, Callable, Dict, List, NamedTuple, Optional

from mx_rec.tf.internals.graphs import get_function_definitions
from mx_rec.tf.ops.graph_state import get_graph_state
from mx_rec.tf.pipeline.iterator_rewriter import IteratorRegistry, get_initializer_ops
from mx_rec.tf.types import Graph, Operation, Tensor, tf


class ColumnTag(NamedTuple):
    """The label of a column. It is encoded in the name of an identity op."""

    name: str
    is_train: bool


# The index of each tagged column in the flattened element; None if a later stage has changed or dropped the column.
ColumnIndices = Dict[ColumnTag, Optional[int]]
_FunctionDef = Any  # the protocol buffer
_NodeFinder = Callable[[str], Optional[tf.NodeDef]]  # returns the node that computes the tensor with a given name

_TAG_PATTERN = re.compile(r"mx_rec_column\.(\w+)\.([01])\.")
_MAP_TYPE_PATTERN = re.compile("(Parallel)?MapDataset")


class _ColumnCache:
    """The graph component that stores the result of tracing each dataset."""

    def __init__(self) -> None:
        self.indices_by_initializer: Dict[Operation, ColumnIndices] = {}


def tag_column(column: Tensor, tag: ColumnTag) -> Tensor:
    return tf.identity(column, name=f"mx_rec_column.{tag.name}.{int(tag.is_train)}.")


def _parse_tags(node: tf.NodeDef) -> List[ColumnTag]:
    return [ColumnTag(name, mode == "1") for name, mode in _TAG_PATTERN.findall(node.name)]


def _create_function_node_finder(function: _FunctionDef) -> _NodeFinder:
    nodes = {node.name: node for node in function.node_def}
    return lambda tensor_name: nodes.get(tensor_name.split(":")[0])


def _create_graph_node_finder(graph: Graph) -> _NodeFinder:
    def find_node(tensor_name: str) -> Optional[tf.NodeDef]:
        op = graph.get_operation_by_name(tensor_name.split(":")[0])
        return None if op.type == "Const" else op.node_def  # the node of a constant may contain the whole data set

    return find_node


def _trace_map_function(function: _FunctionDef, input_indices: ColumnIndices) -> ColumnIndices:
    """Returns the tagged columns among the results of a function for `map`, given those among its arguments."""
    find_node = _create_function_node_finder(function)
    parameter_names = [parameter.name for parameter in function.signature.input_arg]
    new_tags = [tag for node in function.node_def for tag in _parse_tags(node)]
    output_indices: ColumnIndices = dict.fromkeys([*input_indices, *new_tags])
    for output_index, output in enumerate(function.signature.output_arg):
        tensor_name = function.ret[output.name]
        node = find_node(tensor_name)
        while node is not None and node.op == "Identity":
            output_indices.update(dict.fromkeys(_parse_tags(node), output_index))
            tensor_name = node.input[0]
            node = find_node(tensor_name)
        if tensor_name in parameter_names:
            parameter_index = parameter_names.index(tensor_name)
            output_indices.update(
                {tag: output_index for tag, input_index in input_indices.items() if input_index == parameter_index}
            )
    return output_indices


def _trace_dataset(variant_name: str, find_node: _NodeFinder, functions: Dict[str, _FunctionDef]) -> ColumnIndices:
    """Returns the tagged columns in the elements of the dataset whose variant tensor is named `variant_name`."""
    node = find_node(variant_name)
    if node is None or not node.input or not (node.op == "Identity" or "Dataset" in node.op):
        return {}
    input_indices = _trace_dataset(node.input[0], find_node, functions)
    if _MAP_TYPE_PATTERN.match(node.op):
        return _trace_map_function(functions[node.attr["f"].func.name], input_indices)
    if node.op == "ZipDataset":  # only the columns of the first dataset keep their indices
        other_names = node.input[1 : node.attr["N"].i]
        other_tags = [tag for name in other_names for tag in _trace_dataset(name, find_node, functions)]
        return {**dict.fromkeys(other_tags), **input_indices}
    transforms_elements = any(value.HasField("func") for name, value in node.attr.items() if name != "predicate")
    return dict.fromkeys(input_indices) if transforms_elements else input_indices


def _trace_initializer(iterator_op: Operation, initializer_op: Operation, graph: Graph) -> ColumnIndices:
    functions = {function.signature.name: function for function in get_function_definitions(graph)}
    source = get_graph_state(graph).get_component(IteratorRegistry).get_user_source(iterator_op, initializer_op)
    if isinstance(source, str):
        factory = functions[source]
        (variant_name,) = factory.ret.values()
        return _trace_dataset(variant_name, _create_function_node_finder(factory), functions)
    return _trace_dataset(source.name, _create_graph_node_finder(graph), functions)


def find_tagged_columns(get_next_op: Operation) -> ColumnIndices:
    """Returns the tagged columns among the outputs of `get_next_op`."""
    iterator_op = get_next_op.inputs[0].op
    cache = get_graph_state(get_next_op.graph).get_component(_ColumnCache).indices_by_initializer
    indices: ColumnIndices = {}
    for initializer_op in get_initializer_ops(iterator_op):
        if initializer_op not in cache:
            cache[initializer_op] = _trace_initializer(iterator_op, initializer_op, get_next_op.graph)
        indices.update(cache[initializer_op])
    return indices
