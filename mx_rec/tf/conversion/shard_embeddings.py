"""`shard_embeddings`, which replaces the embedding variables of a plain TensorFlow model by tables."""

import functools
import re
import weakref
from typing import Any, Container, Dict, List, NamedTuple, Optional

import numpy as np
import xxhash

from mx_rec.common.limits import MAX_DIM
from mx_rec.common.log import logger
from mx_rec.common.validation import INT64_MAX, check_choice, check_integer
from mx_rec.tf.context import ConfigInitializer
from mx_rec.tf.conversion.deferred_lookup import build_deferred_lookup
from mx_rec.tf.conversion.initializer_recovery import recover_initializer
from mx_rec.tf.conversion.variable_reads import ConversionUnsupportedError, RowRead, find_row_reads, may_be_gathered
from mx_rec.tf.features import parse_feature
from mx_rec.tf.initializers import RecoveredInitializer
from mx_rec.tf.internals import graphs
from mx_rec.tf.keys import assert_valid
from mx_rec.tf.ops.graph_state import get_graph_state
from mx_rec.tf.ops.graph_tables import ensure_placed
from mx_rec.tf.table import Table
from mx_rec.tf.table_factory import create_table
from mx_rec.tf.types import Operation, Tensor, Variable, tf

_TABLE_OPTIONS = (
    "sharding",
    "ids_per_batch",
    "skew",
    "row_dtype",
    "all2all_gradients_op",
    "device_vocabulary_size",
    "host_vocabulary_size",
    "ssd_vocabulary_size",
    "ssd_data_path",
)
_MAX_TABLE_NAME_LENGTH = 100
_TRUNCATED_NAME_LENGTH = 80  # before the hash that makes a long or duplicate name unique


class _ConvertibleVariable(NamedTuple):
    variable: Variable
    reads: List[RowRead]
    initializer: RecoveredInitializer


def _analyze_variable(variable: Variable, min_rows: int) -> _ConvertibleVariable:
    """Returns what the conversion of `variable` needs, or raises ConversionUnsupportedError."""
    shape = variable.shape
    if variable.dtype.base_dtype not in (tf.float32, tf.float16, tf.bfloat16):
        raise ConversionUnsupportedError(f"its dtype is {variable.dtype.base_dtype.name}")
    if not shape.is_fully_defined() or not 0 < shape[1:].num_elements() <= MAX_DIM or not int(shape[0]):
        raise ConversionUnsupportedError(f"its shape is {shape}, and a table has rows of 1 to {MAX_DIM} values")
    if int(shape[0]) < min_rows:
        raise ConversionUnsupportedError(f"it has {shape[0]} rows, which is fewer than min_rows={min_rows}")
    if variable.constraint is not None:
        raise ConversionUnsupportedError("it has a constraint")
    return _ConvertibleVariable(variable, find_row_reads(variable), recover_initializer(variable))


def _derive_table_name(variable: Variable, used_names: Container[str]) -> str:
    name = re.sub(r"[^A-Za-z0-9_]", "_", variable.op.name)
    if name in used_names or len(name) > _MAX_TABLE_NAME_LENGTH:
        return f"{name[-_TRUNCATED_NAME_LENGTH:]}_{xxhash.xxh3_64_hexdigest(variable.op.name.encode())}"
    return name


def _create_replacement_table(convertible: _ConvertibleVariable, options: Dict[str, Any]) -> Table:
    variable = convertible.variable
    name = _derive_table_name(variable, get_graph_state().tables)
    dtype = variable.dtype.base_dtype
    dim = variable.shape[1:].num_elements()
    table_options = {"value_dtype": dtype, "row_dtype": dtype, **options}
    return create_table(tf.int64, dim, name, convertible.initializer._replace(values=None), **table_options)


def _build_equivalent_lookup(table: Table, variable: Variable, read: RowRead) -> Tensor:
    vocabulary_size = table.config.vocabulary_size
    message = f"the ids for {variable.op.name!r} must be from 0 to {vocabulary_size - 1}, but are"
    ids = tf.cast(read.ids, tf.int64)
    ids = assert_valid(ids, (ids >= 0) & (ids < vocabulary_size), message)
    if read.combiner is not None:
        bag_indices = tf.cast(read.bag_indices, tf.int64)
        bag_count = tf.reduce_max(tf.concat([[-1], bag_indices], 0)) + 1
        ids = tf.SparseTensor(tf.stack([bag_indices, tf.zeros_like(bag_indices)], 1), ids, [bag_count, 1])
    feature = parse_feature(ids, tf.int64, read.combiner, None)
    rows = build_deferred_lookup(ensure_placed(table.get_graph_table()), feature.ids, feature.bags)
    if variable.shape.rank != 2:
        shape = tf.concat([tf.shape(rows)[:-1], tf.constant(variable.shape[1:].as_list(), tf.int32)], 0)
        rows = tf.reshape(rows, shape)
    with tf.control_dependencies(read.gather_op.control_inputs):
        rows = tf.identity(rows)
    rows.set_shape(read.result.shape)
    return rows


def _replace_read(table: Table, variable: Variable, read: RowRead) -> Operation:
    """Connects the consumers of `read` to a lookup in `table`. Returns the op of that lookup's result."""
    with graphs.isolated_scope(variable.graph), tf.name_scope(table.variable.op.name):
        rows = _build_equivalent_lookup(table, variable, read)
    for consumer in set(read.result.consumers()):
        input_indices = [index for index, tensor in enumerate(consumer.inputs) if tensor is read.result]
        for index in input_indices:
            graphs.replace_input(consumer, index, rows)
    variable.graph.prevent_feeding(read.result)
    return rows.op


def _assign_constant_rows(table: Table, variable: Variable) -> None:
    """Assigns the variable's constant initial value. It is read from the graph each time, to keep no second copy."""
    values = recover_initializer(variable).values
    assert values is not None
    communicator = table.runtime.communicator
    local_rows = slice(communicator.rank, None, communicator.size)
    table.assign(np.arange(len(values))[local_rows], values[local_rows])


def _disable_variable(variable: Variable, table: Table) -> None:
    """Makes any remaining access to `variable` fail, because it would bypass `table`."""
    message = (
        f"shard_embeddings() has replaced {variable.op.name!r} by a table, which has get() and assign(). Build all ops "
        "that read the variable before that call, and wrap a lookup's result in tf.identity to use it later"
    )
    with graphs.isolated_scope(variable.graph):
        graphs.add_control_input(variable.op, tf.raw_ops.Assert(condition=False, data=[message]))
    # A check is never freed, so it must not keep the graph alive.
    variable_reference = weakref.ref(variable)
    initializer_reference = weakref.ref(variable.initializer)

    def check_initializer_unchanged() -> None:
        live_variable = variable_reference()
        if live_variable is not None and live_variable.initializer is not initializer_reference():
            raise RuntimeError(message)  # as after init_from_checkpoint

    table.get_graph_table().checks.append(check_initializer_unchanged)


def _remove_variables(variables: List[Variable], read_replacements: Dict[Operation, Operation]) -> None:
    """Removes `variables` from all collections, and updates control dependencies on their initializers and reads."""
    graph = variables[0].graph
    variable_ids = set(map(id, variables))
    for key in graph.get_all_collection_keys():
        collection = graph.get_collection_ref(key)
        collection[:] = [entry for entry in collection if id(entry) not in variable_ids]
    replacements: Dict[Operation, Optional[Operation]] = dict(read_replacements)
    replacements.update({variable.initializer: None for variable in variables})
    for op in graph.get_operations():
        replaced_inputs = [control_input for control_input in op.control_inputs if control_input in replacements]
        for control_input in replaced_inputs:
            graphs.remove_control_input(op, control_input)
            if replacements[control_input] is not None:
                graphs.add_control_input(op, replacements[control_input])


def shard_embeddings(min_rows: int = 0, **options: Any) -> List[Table]:
    """Replaces by a table each trainable variable that the default graph uses only for lookups of rows.

    Call it on all ranks once the forward graph is built, and before any gradient, Saver or session. The log names each
    replaced variable, and gives the reason for each gathered variable that is not replaced.

    Args:
        min_rows: Variables with fewer rows are not replaced.
        **options: Passed to `create_table`: `sharding`, `ids_per_batch`, `skew`, `row_dtype`, `all2all_gradients_op`,
            `device_vocabulary_size`, `host_vocabulary_size`, `ssd_vocabulary_size` and `ssd_data_path`.

    Returns:
        The new tables, in the order of their variables.
    """
    graphs.require_graph_mode("shard_embeddings")
    ConfigInitializer.get_instance()  # raises unless `init` has been called
    check_integer("min_rows", min_rows, 0, INT64_MAX)
    for option in options:
        check_choice("an option of shard_embeddings", option, _TABLE_OPTIONS)
    convertibles = []
    for variable in filter(may_be_gathered, tf.trainable_variables()):
        try:
            convertibles.append(_analyze_variable(variable, min_rows))
        except ConversionUnsupportedError as reason:
            logger.info("shard_embeddings() does not replace %r, because %s", variable.op.name, reason)
    if not convertibles:
        logger.warning("shard_embeddings() has found no variable to replace")
        return []

    tables = [_create_replacement_table(convertible, options) for convertible in convertibles]
    read_replacements = {}
    for table, (variable, reads, initializer) in zip(tables, convertibles):
        if initializer.values is not None and not table.history.is_shared_read_only:
            table.assign_initial_rows = functools.partial(_assign_constant_rows, table, variable)
            table.assign_initial_rows()
        _disable_variable(variable, table)
        for read in reads:
            read_replacements[read.result.op] = _replace_read(table, variable, read)
        table.is_grad = True
        message = "shard_embeddings() replaces %r, of shape %s and with %d lookup(s), by the table %r"
        logger.info(message, variable.op.name, variable.shape, len(reads), table.table_name)
    _remove_variables([convertible.variable for convertible in convertibles], read_replacements)
    get_graph_state().ancestor_cache.clear()
    return tables
