"""Appends stages to the datasets of an iterator in place, so that its initializer and batch tensors remain valid.

A batch passes through the user's dataset, then the host pipeline (if the modifier has run), and then, with several
ranks, a barrier at which a rank whose data has ended waits for the others.
"""

from typing import Any, Callable, Dict, List, Optional, Set, Tuple, Union

import numpy as np

from mx_rec.distributed.collectives import IteratorState, bind_batch_check
from mx_rec.distributed.communicator import Communicator
from mx_rec.tf.internals import datasets, graphs
from mx_rec.tf.ops.ancestry import iterate_ancestors
from mx_rec.tf.ops.bridge import OpBinding, OpCall, OpMode
from mx_rec.tf.ops.graph_state import GraphState, get_graph_state
from mx_rec.tf.ops.op_builder import build_op
from mx_rec.tf.types import Dataset, Operation, Structure, Tensor, tf

# Takes a dataset of flat tuples and, with several ranks, the id of its first batch. Returns the extended dataset.
PipelineBuilder = Callable[[Dataset, Optional[Tensor]], Dataset]
DatasetSource = Union[Tensor, str]  # a dataset's variant, or the name of the function that creates it

_BATCH_INDEX_BITS = 40  # a batch id is the iterator's epoch, followed by this many bits of batch index
_REWRITABLE_ITERATOR_TYPES = ("Iterator", "IteratorV2", "OneShotIterator")


def get_initializer_ops(iterator_op: Operation) -> List[Operation]:
    """Returns the ops that pass datasets to an iterator. A one-shot iterator is its own initializer."""
    if iterator_op.type == "OneShotIterator":
        return [iterator_op]
    return [op for op in iterator_op.outputs[0].consumers() if op.type == "MakeIterator"]


def _get_current_source(initializer_op: Operation) -> DatasetSource:
    if initializer_op.type == "MakeIterator":
        return initializer_op.inputs[0]
    return initializer_op.get_attr("dataset_factory").name


def _get_dataset_inputs(op: Operation) -> List[Operation]:
    return [tensor.op for tensor in op.inputs if tensor.dtype == tf.variant]


def _move_to_host(initializer_op: Operation) -> None:
    """Places an iterator that follows `copy_to_device` on the CPU, with its datasets, so that stages can be added.

    The added stages have only CPU kernels, and the last of them must run within `get_next`, not ahead of it.
    """
    iterator_handle = initializer_op.inputs[1]
    for op in iterate_ancestors([iterator_handle.op, *iterator_handle.consumers()], _get_dataset_inputs):
        if tf.DeviceSpec.from_string(op.device).device_type not in (None, "CPU"):
            graphs.set_op_device(op, "/device:CPU:0")


def add_dependencies(ops: List[Operation], structure: Structure) -> Structure:
    """Returns identities of the tensors in `structure` that have control dependencies on `ops`."""
    with tf.control_dependencies(ops):
        return tf.nest.map_structure(lambda tensor: None if tensor is None else tf.identity(tensor), structure)


def add_end_of_data_barrier(
    dataset: Dataset, filler_batches: Dataset, build_gate: Callable[[Tensor], Operation]
) -> Dataset:
    """Returns a dataset that runs a gate op before each batch, including each request past the end of `dataset`.

    Args:
        dataset: The real batches.
        filler_batches: Batches of the same structure. They are repeated without end after `dataset`, so that every
            further request runs the gate too.
        build_gate: Builds the op, given whether the batch is from `dataset`. Its handler ends the data with EndOfData.
    """

    def add_flag(is_real: bool, batches: Dataset) -> Dataset:
        # Not a map: tf.data would parallelize a stateless map, and thereby read ahead.
        return tf.data.Dataset.zip((tf.data.Dataset.from_tensors(is_real).repeat(), batches))

    def run_gate(is_real: Tensor, batch: Structure) -> Structure:
        return add_dependencies([build_gate(is_real)], batch)

    flagged_batches = add_flag(True, dataset).concatenate(add_flag(False, filler_batches.repeat()))
    return datasets.map_inline(flagged_batches, run_gate)


class IteratorRewriter:
    """The stages that are appended to the datasets of one iterator.

    Attributes:
        is_one_shot: Whether the iterator is a one-shot iterator.
        communicator: Connects the ranks.
        iterator_state: The iterator's position, as the communicator tracks it.
        build_pipeline: Appends the host pipeline. It is None if no lookup of this iterator is prefetched.
        modes: The `is_train` values of the lookups that the modifier has traced to this iterator.
    """

    def __init__(self, iterator_op: Operation, name: str, communicator: Communicator) -> None:
        self.is_one_shot = iterator_op.type == "OneShotIterator"
        self.iterator_state = IteratorState(name)
        self.build_pipeline: Optional[PipelineBuilder] = None
        self.modes: Set[bool] = set()
        self._iterator_op = iterator_op
        self.communicator = communicator
        self._output_types = iterator_op.get_attr("output_types")
        self._user_sources: Dict[Operation, DatasetSource] = {}  # by each initializer op that has been rewritten
        self._get_next_ops: List[Operation] = []

    @property
    def initializers(self) -> List[Operation]:
        """The initializers that the user has to run."""
        return [] if self.is_one_shot else get_initializer_ops(self._iterator_op)

    def get_user_source(self, initializer_op: Operation) -> DatasetSource:
        """Returns the dataset of `initializer_op` without the appended stages."""
        if initializer_op in self._user_sources:
            return self._user_sources[initializer_op]
        return _get_current_source(initializer_op)

    def attach_get_next(self, get_next_op: Operation) -> None:
        """Prepares one of the iterator's `get_next` ops for feeding collective ops. One rank needs no preparation."""
        if self.communicator.size == 1:
            return
        if get_next_op not in self._get_next_ops:
            self._get_next_ops.append(get_next_op)
            self._add_request_counter(get_next_op)
        if any(op not in self._user_sources for op in get_initializer_ops(self._iterator_op)):
            self.rewrite_datasets()

    def rewrite_datasets(self) -> None:
        """Replaces the appended stages of all the iterator's datasets by ones that match the current attributes."""
        iterator_op = self._iterator_op
        if self.is_one_shot:
            with graphs.isolated_scope(iterator_op.graph):
                factory_name = self._user_sources.setdefault(iterator_op, _get_current_source(iterator_op))
                datasets.replace_dataset_factory(
                    iterator_op,
                    lambda: self._append_stages(datasets.call_dataset_function(iterator_op.graph, factory_name)),
                )
        for initializer_op in self.initializers:
            self.rewrite_initializer(initializer_op)

    def rewrite_initializer(self, initializer_op: Operation) -> None:
        """Replaces the appended stages of the dataset of one `MakeIterator` op."""
        _move_to_host(initializer_op)
        with graphs.isolated_scope(initializer_op.graph):
            variant = self._user_sources.setdefault(initializer_op, _get_current_source(initializer_op))
            graphs.replace_input(initializer_op, 0, self._append_stages(variant))

    def _append_stages(self, variant: Tensor) -> Tensor:
        """Returns the variant of the extended dataset."""
        is_distributed = self.communicator.size > 1
        structure = tuple(tf.TensorSpec(None, dtype) for dtype in self._output_types)
        dataset = tf.data.experimental.from_variant(variant, structure)
        if self.iterator_state.max_batch_count >= 0:
            dataset = dataset.take(self.iterator_state.max_batch_count)
        first_batch_id = self._build_restart(dataset) if is_distributed else None
        if self.build_pipeline is not None:
            dataset = self.build_pipeline(dataset, first_batch_id)
        if is_distributed:
            dataset = self._add_barrier(dataset)
        extended_variant = tf.data.experimental.to_variant(datasets.apply_pipeline_options(dataset))
        if first_batch_id is None:
            return extended_variant
        with graphs.host_scope():  # TensorFlow 1.15 would put the identity on a GPU, and cannot copy a dataset there
            return add_dependencies([first_batch_id], extended_variant)

    def _build_restart(self, dataset: Dataset) -> Tensor:
        """Builds the op that starts an epoch. Returns the id of the epoch's first batch."""
        # A handler is never freed, so it must not capture `self`, which refers to the graph.
        iterator_state = self.iterator_state
        communicator = self.communicator
        # A one-shot iterator starts only when its first batch is requested.
        requested_batch_count = int(self.is_one_shot)

        def restart_iterator(call: OpCall) -> None:
            iterator_state.restart(int(call.get_input(0, np.int64)[0]), requested_batch_count)
            communicator.restart_iterator(iterator_state)
            call.allocate_output(0, np.int64, ())[...] = iterator_state.epoch << _BATCH_INDEX_BITS

        length = tf.data.experimental.cardinality(dataset)
        binding = OpBinding(handler=restart_iterator)
        return build_op("MxRecRestart", OpMode.HANDLER, binding, [length], [tf.int64]).outputs[0]

    def _add_request_counter(self, get_next_op: Operation) -> None:
        if graphs.is_in_control_flow(get_next_op):
            return
        binding = OpBinding(create_kernel=self.iterator_state.bind_request_counter)
        with graphs.isolated_scope(get_next_op.graph):
            graphs.add_control_input(get_next_op, build_op("MxRecCountRequest", OpMode.KERNEL, binding, [], []))

    def _add_barrier(self, dataset: Dataset) -> Dataset:
        iterator_state = self.iterator_state
        communicator = self.communicator

        def build_filler_batch(_: Tensor) -> Tuple[Tensor, ...]:
            return tuple(
                tf.raw_ops.OptionalNone() if dtype == tf.variant else tf.zeros([], dtype)
                for dtype in self._output_types
            )

        # The handler runs only once the data is exhausted.
        binding = OpBinding(
            handler=lambda _: communicator.wait_at_end_of_data(iterator_state), create_kernel=bind_batch_check
        )

        def build_gate(has_batch: Tensor) -> Operation:
            return build_op("MxRecEndOfData", OpMode.KERNEL, binding, [has_batch], [])

        filler_batches = datasets.map_inline(tf.data.Dataset.from_tensors(0), build_filler_batch)
        filler_batches = tf.data.experimental.from_variant(
            tf.data.experimental.to_variant(filler_batches), tf.data.experimental.get_structure(dataset)
        )
        return add_end_of_data_barrier(dataset, filler_batches, build_gate)


class IteratorRegistry:
    """The graph component that records the iterators of a graph.

    Attributes:
        iterators: The rewriters, by iterator op.
        batches: The structure that each `get_next()` call returned, by its op.
    """

    def __init__(self) -> None:
        self.iterators: Dict[Operation, IteratorRewriter] = {}
        self.batches: Dict[Operation, Structure] = {}

    def get_user_source(self, iterator_op: Operation, initializer_op: Operation) -> DatasetSource:
        """Returns the dataset of `initializer_op` without any appended stages."""
        if iterator_op in self.iterators:
            return self.iterators[iterator_op].get_user_source(initializer_op)
        return _get_current_source(initializer_op)


def get_or_create_rewriter(
    graph_state: GraphState, get_next_op: Operation, communicator: Communicator
) -> Optional[IteratorRewriter]:
    """Returns the rewriter of the iterator that `get_next_op` reads, with that op attached.

    Returns None if the iterator is inside a function, or is selected at run time through a string handle.
    """
    iterator_op = get_next_op.inputs[0].op
    rewriters = graph_state.get_component(IteratorRegistry).iterators
    if iterator_op not in rewriters:
        if iterator_op.type not in _REWRITABLE_ITERATOR_TYPES or iterator_op.graph.building_function:
            return None
        rewriters[iterator_op] = IteratorRewriter(
            iterator_op, graph_state.make_unique_name("an iterator"), communicator
        )
    rewriter = rewriters[iterator_op]
    rewriter.attach_get_next(get_next_op)
    return rewriter


def track_iterator(
    graph_state: GraphState, get_next_op: Operation, communicator: Communicator
) -> Optional[IteratorState]:
    """Adds the end-of-data barrier to the iterator that `get_next_op` reads.

    Returns:
        The iterator's state, or None if the iterator cannot be rewritten.
    """
    rewriter = get_or_create_rewriter(graph_state, get_next_op, communicator)
    return None if rewriter is None else rewriter.iterator_state


def rewrite_new_initializer(original: Callable[..., Operation], *args: Any, **kwargs: Any) -> Operation:
    """Wraps `Iterator.make_initializer`.

    An initializer that is built after the iterator's lookups needs the barrier too, or the ranks' epochs diverge.
    """
    initializer_op = original(*args, **kwargs)
    if not tf.executing_eagerly():
        registry = get_graph_state(initializer_op.graph).get_component(IteratorRegistry)
        rewriter = registry.iterators.get(initializer_op.inputs[1].op)
        if rewriter is not None:
            rewriter.rewrite_initializer(initializer_op)
    return initializer_op
