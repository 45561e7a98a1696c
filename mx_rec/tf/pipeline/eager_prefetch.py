"""`prefetch`, the host pipeline for eager programs."""

import itertools
from typing import Callable, List, NamedTuple, Optional

import numpy as np

from mx_rec.common.log import logger
from mx_rec.common.validation import check_flag, check_integer, make_argument_error
from mx_rec.distributed.collectives import EndOfData
from mx_rec.distributed.communicator import Communicator
from mx_rec.distributed.end_of_data import agree_on_batch_count
from mx_rec.tf.context import ConfigInitializer
from mx_rec.tf.features import parse_feature
from mx_rec.tf.internals.classes import DatasetV2
from mx_rec.tf.internals.datasets import apply_pipeline_options, map_inline
from mx_rec.tf.ops.bridge import OpBinding, OpCall, OpMode
from mx_rec.tf.ops.host_placement import get_host_plan_inputs
from mx_rec.tf.ops.op_builder import build_op
from mx_rec.tf.ops.table_ops import build_prepare_inputs, get_plan_queue
from mx_rec.tf.pipeline.iterator_rewriter import add_end_of_data_barrier
from mx_rec.tf.pipeline.stages import DEFAULT_DEPTH, MAX_DEPTH, PrefetchedLookup, PrepareInputs, build_host_pipeline
from mx_rec.tf.table import Table
from mx_rec.tf.types import Dataset, Structure, Tensor, TensorLike, tensorflow, tf

_PLAN_QUEUE_BATCH_COUNT = 3  # lets a later stage of the dataset read slightly ahead

_prefetch_ids = itertools.count(1)


class _LookupArguments(NamedTuple):
    table: Table
    ids: TensorLike
    combiner: Optional[str]


class _LookupTracer:
    """Calls the user's `lookups` function once per traced batch, and validates its result."""

    def __init__(self, lookups: Callable[..., object]) -> None:
        self._lookups = lookups
        self._last_batch: Structure = object()
        self._last_arguments: List[_LookupArguments] = []

    def trace_batch(self, batch: Structure) -> List[_LookupArguments]:
        if batch is not self._last_batch:
            entries = self._lookups(*batch) if type(batch) is tuple else self._lookups(batch)
            self._last_arguments = _parse_lookups(entries)
            self._last_batch = batch
        return self._last_arguments


def _parse_lookups(entries: object) -> List[_LookupArguments]:
    allowed = "a function that returns a list of (table, ids), (table, ids, combiner) or (Keras layer, ids)"
    if not isinstance(entries, list) or not all(isinstance(entry, tuple) and len(entry) in (2, 3) for entry in entries):
        raise make_argument_error("lookups", entries, allowed)
    arguments = []
    for entry in entries:
        table_or_layer = entry[0]
        table = getattr(table_or_layer, "table", table_or_layer)
        if not isinstance(table, Table):
            raise make_argument_error("lookups", entries, allowed)
        combiner = entry[2] if len(entry) == 3 else getattr(table_or_layer, "combiner", None)
        arguments.append(_LookupArguments(table, entry[1], combiner))
    return arguments


class _EagerLookup(PrefetchedLookup):
    """One entry of the user's `lookups`. Its plans go to the table's queue, which every prepare op searches first."""

    def __init__(self, table: Table, is_train: bool, tracer: _LookupTracer, entry_index: int) -> None:
        table.sharded_table.ensure_placed()
        super().__init__(table.sharded_table, table.table_name, is_train, get_plan_queue(table.sharded_table))
        self._tracer = tracer
        self._entry_index = entry_index

    def build_prepare_inputs(self, batch: Structure) -> PrepareInputs:
        table, ids, combiner = self._tracer.trace_batch(batch)[self._entry_index]
        feature = parse_feature(ids, table.key_dtype, combiner, None, table.padding_keys)
        plan_inputs = get_host_plan_inputs(feature.ids, feature.bags)
        kernel_inputs = tuple(build_prepare_inputs(self.sharded_table, plan_inputs))
        return PrepareInputs(kernel_inputs, cache_key=kernel_inputs)


def _add_host_pipeline(dataset: Dataset, lookups: Callable[..., object], is_train: bool, depth: int) -> Dataset:
    tracer = _LookupTracer(lookups)
    tables: List[Table] = []

    def collect_tables(_: Tensor, batch: Structure) -> int:
        tables[:] = [arguments.table for arguments in tracer.trace_batch(batch)]
        return 0

    map_inline(dataset.enumerate(), collect_tables)  # only traces the function
    if not tables:
        return dataset
    eager_lookups = [_EagerLookup(table, is_train, tracer, index) for index, table in enumerate(tables)]
    for table, lookup in zip(tables, eager_lookups):
        queue = lookup.plan_queue.struct
        queue.extra_capacity = max(queue.extra_capacity, _PLAN_QUEUE_BATCH_COUNT * tables.count(table))
    thread_count = ConfigInitializer.get_instance().runtime.thread_pool.thread_count
    return build_host_pipeline(eager_lookups, depth, thread_count, dataset, first_batch_id=None)


def create_empty_value(spec: tensorflow.TypeSpec) -> TensorLike:
    """Returns a dense, sparse or ragged tensor of zero examples that is compatible with a variable batch of `spec`."""
    shape = [0, *(length or 0 for length in spec.shape.as_list()[1:])]
    if isinstance(spec, tensorflow.SparseTensorSpec):
        return tf.SparseTensor(tf.zeros([0, len(shape)], tf.int64), tf.zeros([0], spec.dtype), shape)
    if isinstance(spec, tensorflow.RaggedTensorSpec):
        nested_row_splits = [tf.zeros([1], spec.row_splits_dtype)] * spec.ragged_rank
        flat_values = tf.zeros([0, *shape[1 + spec.ragged_rank :]], spec.dtype)
        return tf.RaggedTensor.from_nested_row_splits(flat_values, nested_row_splits)
    return tf.zeros(shape, spec.dtype)


def _synchronize_end_of_data(dataset: Dataset, communicator: Communicator, is_train: bool) -> Dataset:
    """Ends training with the shortest rank's data. In evaluation, a rank without data continues with empty batches."""
    collective_name = f"the next batch of prefetch() #{next(_prefetch_ids)}"
    specs = dataset.element_spec

    def agree_on_next_batch(call: OpCall) -> None:
        has_batch = bool(call.get_input(0, np.bool_)[0])
        agreement = agree_on_batch_count(communicator, collective_name, int(has_batch), is_train)
        if agreement.batch_count:
            return
        if has_batch:
            logger.warning("training stops on all ranks because rank %d ran out of data", agreement.shortest_rank)
        raise EndOfData("End of sequence")

    if not all(spec.shape.rank for spec in tf.nest.flatten(specs)):
        raise make_argument_error("dataset", specs, "batched, with tensors of known ranks, if there are several ranks")
    empty_batches = tensorflow.data.Dataset.from_tensors(tf.nest.map_structure(create_empty_value, specs))
    binding = OpBinding(handler=agree_on_next_batch)
    return add_end_of_data_barrier(
        dataset, empty_batches, lambda has_batch: build_op("MxRecAgree", OpMode.HANDLER, binding, [has_batch], [])
    )


def prefetch(
    dataset: Dataset, lookups: Optional[Callable[..., object]] = None, is_train: bool = True, depth: int = DEFAULT_DEPTH
) -> Dataset:
    """Returns a dataset of the same batches that prepares their lookups in advance, and ends on all ranks together.

    Args:
        dataset: The batches. With several ranks, each tensor must have a known rank of at least 1.
        lookups: Takes an element, as a function for `Dataset.map` does, and returns a list of (table, ids),
            (table, ids, combiner) or (Keras layer, ids). None prepares no lookup.
        is_train: The mode of the lookups. Training ends on all ranks when one runs out of data. In evaluation, a rank
            that has run out receives empty batches until all have.
        depth: The maximum number of batches that are prepared ahead of the step, from 1 to 1024.

    Raises:
        RuntimeError: If execution is not eager.
    """
    communicator = ConfigInitializer.get_instance().runtime.communicator
    if not tf.executing_eagerly():
        raise RuntimeError("prefetch() is for eager programs; for a graph, use modify_graph_and_start_emb_cache()")
    if not isinstance(dataset, DatasetV2):
        raise make_argument_error("dataset", dataset, "a tf.data.Dataset")
    if lookups is not None and not callable(lookups):
        raise make_argument_error("lookups", lookups, "a function of an element")
    is_train = check_flag("is_train", is_train)
    length = dataset.cardinality()
    if lookups is not None:
        dataset = _add_host_pipeline(dataset, lookups, is_train, check_integer("depth", depth, 1, MAX_DEPTH))
    if communicator.size > 1:
        dataset = _synchronize_end_of_data(dataset, communicator, is_train)
    elif length >= 0:
        dataset = dataset.apply(tensorflow.data.experimental.assert_cardinality(length))
    return apply_pipeline_options(dataset)
