"""Finds the ops that write a variable, including those inside the functions that a graph calls."""

import re
from typing import Dict, List, Set

from mx_rec.tf.internals.graphs import get_function_definitions
from mx_rec.tf.types import Graph, Operation, Tensor, tf

_WRITE_PATTERN = re.compile(r"(Resource)?((Sparse)?Apply|Assign|Scatter(?!Nd$)|StridedSliceAssign)")
_HANDLE_FORWARDING_TYPES = ("Identity", "Switch", "Enter", "RefIdentity", "RefSwitch", "RefEnter")


def is_write(op_type: str) -> bool:
    """Returns whether ops of `op_type` write the variable that is their first input."""
    return bool(_WRITE_PATTERN.match(op_type))


def is_variable_handle(tensor: Tensor) -> bool:
    """Returns whether `tensor` is a resource handle or a reference."""
    return bool(tensor.dtype == tf.resource or tensor.dtype != tensor.dtype.base_dtype)


def _get_function_attributes(node: tf.NodeDef) -> List[str]:
    """Returns the function names in the attributes of `node`."""
    return [
        function.name for value in node.attr.values() for function in (value.func, *value.list.func) if function.name
    ]


class FunctionAnalyzer:
    """Analyzes the functions that ops such as `If` and `PartitionedCall` call. Each function is analyzed once."""

    def __init__(self, graph: Graph) -> None:
        self._definitions = {function.signature.name: function for function in get_function_definitions(graph)}
        self._op_types: Dict[str, Set[str]] = {}
        self._written_arguments: Dict[str, Set[int]] = {}

    def get_op_types(self, node: tf.NodeDef) -> Set[str]:
        """Returns the type of `node`, and of every op in the functions that it calls."""
        names = [name for name in (node.op, *_get_function_attributes(node)) if name in self._definitions]
        for name in names:
            if name not in self._op_types:
                self._op_types[name] = set()  # terminates a recursive call
                self._op_types[name].update(*map(self.get_op_types, self._definitions[name].node_def))
        return {node.op}.union(*(self._op_types[name] for name in names))

    def get_written_inputs(self, node: tf.NodeDef) -> Set[int]:
        """Returns the indices of the inputs of `node` that are variables which it writes."""
        if is_write(node.op):
            return {0}
        input_count = sum(not name.startswith("^") for name in node.input)
        indices: Set[int] = set()
        for name in _get_function_attributes(node):
            if name in self._definitions:
                # The arguments are the last inputs, after a branch's predicate.
                first_argument_index = input_count - len(self._definitions[name].signature.input_arg)
                indices.update(first_argument_index + index for index in self._get_written_arguments(name))
        return {index for index in indices if index >= 0}

    def _get_written_arguments(self, function_name: str) -> Set[int]:
        if function_name not in self._written_arguments:
            self._written_arguments[function_name] = set()  # terminates a recursive call
            function = self._definitions[function_name]
            argument_indices = {argument.name: index for index, argument in enumerate(function.signature.input_arg)}
            written_names = [node.input[index] for node in function.node_def for index in self.get_written_inputs(node)]
            self._written_arguments[function_name].update(
                argument_indices[name] for name in written_names if name in argument_indices
            )
        return self._written_arguments[function_name]


class VariableWrites:
    """Maps the variables of a graph to the ops that write them. Each variable is analyzed once."""

    def __init__(self, graph: Graph) -> None:
        self.functions = FunctionAnalyzer(graph)
        self._writers: Dict[Operation, List[Operation]] = {}
        self._written_tensor_names: Dict[Operation, Set[str]] = {}

    def get_writers(self, variable_op: Operation) -> List[Operation]:
        if variable_op not in self._writers:
            writers = []
            handles = [variable_op.outputs[0]]
            while handles:
                handle = handles.pop()
                for op in handle.consumers():
                    if op.type in _HANDLE_FORWARDING_TYPES:
                        handles.extend(filter(is_variable_handle, op.outputs))
                    elif handle.name in self._get_written_tensor_names(op):
                        writers.append(op)
            self._writers[variable_op] = writers
        return self._writers[variable_op]

    def _get_written_tensor_names(self, op: Operation) -> Set[str]:
        if op not in self._written_tensor_names:
            indices = self.functions.get_written_inputs(op.node_def)
            self._written_tensor_names[op] = {op.inputs[index].name for index in indices}
        return self._written_tensor_names[op]
