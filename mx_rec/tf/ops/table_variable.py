"""The variable that represents a table. It holds no rows, so every use that would read or write them is an error."""

import contextlib
import weakref
from typing import Any, Dict, List, NoReturn, Optional

import numpy as np

from mx_rec.tf.base_table import BaseTable
from mx_rec.tf.internals.classes import BaseResourceVariable, ResourceVariable
from mx_rec.tf.internals.version import TF_VERSION
from mx_rec.tf.ops.bridge import OpBinding, OpMode
from mx_rec.tf.ops.op_builder import build_op
from mx_rec.tf.types import DType, Operation, Tensor, tf

_READ_OP_TYPE = "MxRecInvalidRead"


class TableVariable(BaseResourceVariable):
    """A table's handle for `tf.gradients` and optimizers.

    It is not a `ResourceVariable`, because eager ops read those natively, without calling `value`.
    """

    table: BaseTable

    @property
    def table_name(self) -> str:
        return self.table.table_name

    def _trackable_children(self, save_type: object = "checkpoint", **options: Any) -> Dict[str, BaseTable]:
        return {"table": self.table} if save_type == "checkpoint" else {}

    def _format_access_error(self) -> str:
        return (
            f"the variable of table {self.table_name!r} holds no rows; read them with sparse_lookup or get(), and "
            "write them with assign(). mx_rec.is_table_variable() identifies such variables"
        )

    def _reject_access(self, *_: Any, **__: Any) -> Tensor:
        raise ValueError(self._format_access_error())

    value = _reject_access
    sparse_read = _reject_access
    numpy = _reject_access
    gather_nd = _reject_access
    assign = _reject_access
    assign_add = _reject_access
    assign_sub = _reject_access
    _lazy_read = _reject_access  # every scatter method calls it
    if hasattr(BaseResourceVariable, "read_value_no_copy"):  # otherwise checkpoints call read_value
        read_value = _reject_access

    @property
    def constraint(self) -> NoReturn:
        # Every built-in optimizer reads this just before it applies a gradient.
        raise ValueError(
            f"table {self.table_name!r} was given to a built-in optimizer, which cannot access its rows; "
            "pass its gradient to an optimizer from mx_rec.optimizers"
        )

    overwrite_with_gradient = constraint  # a Keras optimizer reads this one
    if (2, 11) <= TF_VERSION < (2, 16):
        _distributed_container = constraint  # Keras 2 probes this first, and would otherwise fail to create its slots


class GraphTableVariable(TableVariable, ResourceVariable):
    """A table's variable in a graph for a Session.

    It is a global variable, and libraries build ops for those that may never run. Such ops fail only if they do run.
    """

    scoped_name: Optional[str] = None
    _distributed_container: Any = property()  # absent, as on a plain variable

    @property
    def name(self) -> str:
        """The name with the variable scope, by which collections are filtered. The op's name has no scope."""
        return self.scoped_name or str(super().name)

    def _build_failing_op(self, op_type: str, output_types: List[DType]) -> Operation:
        message = self._format_access_error()  # the check must not hold the variable

        def reject_run() -> None:
            raise ValueError(message)

        binding = OpBinding(ignored_input_count=1)
        binding.checks.append(reject_run)
        return build_op(op_type, OpMode.KERNEL, binding, [self.handle], output_types)

    def build_failing_read(self) -> None:
        """Builds the tensor that `value` returns."""
        self._failing_read = self._build_failing_op(_READ_OP_TYPE, [self.dtype]).outputs[0]
        self._failing_read.set_shape(self.shape)

    def value(self) -> Tensor:
        return self._failing_read

    read_value = value
    _as_graph_element = value
    load = TableVariable._reject_access

    def _is_broadcast(self, value: object) -> bool:
        """Returns whether `value` is this variable's value, possibly after a broadcast."""
        op = value.op if isinstance(value, tf.Tensor) else None
        while op is not None and op.inputs and (op.type == "Identity" or "Broadcast" in op.type):
            op = op.inputs[0].op
        return value is self or (op is not None and op.type == _READ_OP_TYPE and op.inputs[0] is self.handle)

    def assign(self, value: object, *_: Any, **__: Any) -> Operation:
        """Returns an op that fails, or a no-op for a broadcast of all global variables such as Horovod's."""
        return tf.no_op() if self._is_broadcast(value) else self._build_failing_op("MxRecInvalidWrite", [])

    def is_initialized(self, name: Optional[str] = None) -> Tensor:
        """Returns a tensor that is false only after a restore has skipped the table, until its initializer runs."""
        history = weakref.proxy(self.table.history)
        binding = OpBinding(handler=lambda call: call.set_outputs(np.array(not history.needs_initialization)))
        result = build_op("MxRecIsInitialized", OpMode.HANDLER, binding, [], [tf.bool]).outputs[0]
        result.set_shape([])
        return result


tf.NotDifferentiable(_READ_OP_TYPE)


def is_table_variable(variable: object) -> bool:
    """Returns whether `variable` represents a table, and therefore cannot be read or assigned as a tensor.

    Args:
        variable: Any object, such as an element of `tf.global_variables()`.
    """
    return isinstance(variable, TableVariable)


def create_table_variable(table: BaseTable, collections: List[str]) -> TableVariable:
    """Creates the variable of `table` in `collections`. An eager one is trainable, so that tapes watch it."""
    is_eager = tf.executing_eagerly()
    name = table.table_name if table.table_name[0].isalnum() else "table" + table.table_name
    variable_class = ResourceVariable if is_eager else GraphTableVariable
    shape = [1, table.emb_size]
    dtype = table.value_dtype
    with contextlib.nullcontext() if is_eager else tf.name_scope(None), tf.device("/device:CPU:0"):
        variable = variable_class(lambda: tf.zeros(shape, dtype), is_eager, collections, name=name)
    variable.table = table
    if is_eager:
        variable.__class__ = TableVariable  # only ResourceVariable's constructor creates a handle
        variable._track_trackable(table, "table")  # releases before 2.9 do not call _trackable_children
    else:
        variable.build_failing_read()
        scope = tf.get_variable_scope().name
        variable.scoped_name = f"{scope}/{name}:0" if scope else None
    return variable
