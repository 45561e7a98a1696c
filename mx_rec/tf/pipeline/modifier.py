"""The graph modifier, which moves each lookup's id computation and prepare stage from the step to the host pipeline."""

import collections
import functools
import os
from typing import Dict, List, Optional, Sequence, Set

from mx_rec.common.log import logger
from mx_rec.common.validation import check_flag, check_integer, make_argument_error
from mx_rec.distributed.communicator import Communicator
from mx_rec.distributed.launcher import get_rank_id
from mx_rec.tf.context import ConfigInitializer
from mx_rec.tf.internals import graphs
from mx_rec.tf.ops.ancestry import iterate_ancestors
from mx_rec.tf.ops.bridge import OpBinding, OpMode, get_binding
from mx_rec.tf.ops.collective_fusion import fuse_collective_ops
from mx_rec.tf.ops.graph_state import GraphState, Lookup, get_graph_state
from mx_rec.tf.ops.op_builder import build_op
from mx_rec.tf.ops.table_ops import build_plan, build_prepare_inputs, get_plan_inputs, needs_sorted_plan
from mx_rec.tf.pipeline.id_computation import IdComputation, PrefetchUnsupportedError
from mx_rec.tf.pipeline.iterator_rewriter import IteratorRegistry, IteratorRewriter, get_or_create_rewriter
from mx_rec.tf.pipeline.stages import DEFAULT_DEPTH, MAX_DEPTH, PrefetchedLookup, PrepareInputs, build_host_pipeline
from mx_rec.tf.types import Graph, Operation, Session, Structure, tf

_DUMP_DIRECTORY = "export_graph"


class _GraphLookup(PrefetchedLookup):
    """A lookup in a graph for a Session, whose id computation is copied into the pipeline."""

    def __init__(self, lookup: Lookup, computation: IdComputation) -> None:
        super().__init__(lookup.table.sharded_table, lookup.name, lookup.is_train, OpBinding())
        self._lookup = lookup
        self._computation = computation
        self._is_sorted = needs_sorted_plan(lookup.table, lookup.is_train)

    def build_prepare_inputs(self, batch: Structure) -> PrepareInputs:
        columns = tuple(batch[tensor.value_index] for tensor in self._computation.inputs)
        plan_inputs = self._computation.build_copy(columns)
        kernel_inputs = tuple(build_prepare_inputs(self.sharded_table, plan_inputs, self._is_sorted))
        return PrepareInputs(kernel_inputs, cache_key=kernel_inputs if self._computation.is_identity else columns)

    def rewrite_step(self) -> None:
        """Makes the step take its plan from the queue, and compute one only if the queue has none for its batch."""
        plan_op = self._lookup.plan.op
        graph = plan_op.graph
        columns = self._computation.inputs
        self._lookup.fetch_binding.report_fetches_to(self.plan_queue)
        if self._computation.is_identity:  # the prepare op can then search the queue itself, which saves a branch
            get_binding(plan_op.inputs[0].op).take_plans_from(self.plan_queue)
            return
        with graphs.isolated_scope(graph), graphs.host_scope():
            take_op = build_op("MxRecTake", OpMode.TAKE, self.plan_queue, columns, [tf.bool, tf.int64])
            is_hit, queued_plan = take_op.outputs
            plan = tf.cond(
                tf.reshape(is_hit, []),
                lambda: queued_plan,
                lambda: build_plan(self.sharded_table, self._computation.build_copy(columns), self._is_sorted),
            )
        graphs.replace_input(plan_op, 0, plan)
        for tensor in self._computation.computed_tensors:
            graph.prevent_feeding(tensor)  # the lookup would ignore the fed value


class _ModifierState:
    """The graph component that lets the modifier run again on a graph that has grown."""

    def __init__(self) -> None:
        self.visited_lookup_ops: Set[Operation] = set()
        self.prefetched_lookups: Dict[IteratorRewriter, List[PrefetchedLookup]] = {}


def _move_to_pipeline(graph_state: GraphState, lookup: Lookup, modes: Set[bool], communicator: Communicator) -> None:
    """Rewrites the step of `lookup` and assigns it to its iterator's pipeline, or raises PrefetchUnsupportedError.

    `modes` has the `is_train` values of all lookups of the same ids.
    """
    if lookup.plan.graph.building_function:
        raise PrefetchUnsupportedError("it is inside a function")
    computation = IdComputation(get_plan_inputs(lookup.table, lookup.ids, lookup.bags))
    rewriter = get_or_create_rewriter(graph_state, computation.get_next_op, communicator)
    if rewriter is None:
        raise PrefetchUnsupportedError("its iterator is chosen at run time, by a string handle")
    if rewriter.is_one_shot and computation.uses_vocabulary:
        raise PrefetchUnsupportedError(
            "its ids use a lookup table, which needs an initializable iterator and not a one-shot one"
        )
    if not (rewriter.is_one_shot or rewriter.initializers):
        raise PrefetchUnsupportedError("its iterator has no initializer yet")
    if computation.can_fail and modes != rewriter.modes:
        raise PrefetchUnsupportedError(
            "its iterator serves both training and evaluation, and computing its ids may fail on the other mode's "
            "batches"
        )
    graph_lookup = _GraphLookup(lookup, computation)
    graph_lookup.rewrite_step()
    graph_state.get_component(_ModifierState).prefetched_lookups.setdefault(rewriter, []).append(graph_lookup)


def _get_max_batch_count(rewriter: IteratorRewriter, config: ConfigInitializer) -> int:
    if len(rewriter.modes) > 1 and config.max_steps != config.eval_steps:
        raise ValueError(
            f"max_steps={config.max_steps} and eval_steps={config.eval_steps} cannot both limit one iterator that "
            "serves training and evaluation; use two iterators, or leave both at -1 and call take() on the datasets"
        )
    return config.max_steps if True in rewriter.modes else config.eval_steps


def _write_graph(graph: Graph, subdirectory: str) -> None:
    if get_rank_id() == 0:
        with graph.as_default():
            tf.summary.FileWriter(os.path.join(_DUMP_DIRECTORY, subdirectory), graph).close()


def _modify_graph(graph: Graph, dump_graph: bool, depth: int, applies_step_limits: bool) -> None:
    """Moves the lookups that were added since the last call into the pipelines of their iterators."""
    config = ConfigInitializer.get_instance()
    communicator = config.runtime.communicator
    graph_state = get_graph_state(graph)
    modifier_state = graph_state.get_component(_ModifierState)
    if dump_graph:
        _write_graph(graph, "before")
    new_lookups = [lookup for op, lookup in graph_state.lookups.items() if op not in modifier_state.visited_lookup_ops]
    modifier_state.visited_lookup_ops.update(graph_state.lookups)

    changed_rewriters: Dict[IteratorRewriter, None] = {}  # an ordered set
    for lookup in new_lookups:
        for get_next_op in graph_state.find_get_next_ops([lookup.ids]):
            rewriter = get_or_create_rewriter(graph_state, get_next_op, communicator)
            if rewriter is not None:
                rewriter.modes.add(lookup.is_train)
                changed_rewriters[rewriter] = None
    if applies_step_limits:
        for rewriter in graph_state.get_component(IteratorRegistry).iterators.values():
            if rewriter.modes and rewriter.iterator_state.max_batch_count != _get_max_batch_count(rewriter, config):
                rewriter.iterator_state.max_batch_count = _get_max_batch_count(rewriter, config)
                changed_rewriters[rewriter] = None

    modes_by_ids: Dict[int, Set[bool]] = collections.defaultdict(set)  # by the id of the tensor
    for lookup in graph_state.lookups.values():
        modes_by_ids[id(lookup.ids)].add(lookup.is_train)
    for lookup in new_lookups:
        try:
            _move_to_pipeline(graph_state, lookup, modes_by_ids[id(lookup.ids)], communicator)
        except PrefetchUnsupportedError as reason:
            logger.info("%s runs in the step, because %s", lookup.name, reason)
    for rewriter in changed_rewriters:
        prefetched_lookups = modifier_state.prefetched_lookups.get(rewriter)
        if prefetched_lookups:
            thread_count = config.runtime.thread_pool.thread_count
            rewriter.build_pipeline = functools.partial(build_host_pipeline, prefetched_lookups, depth, thread_count)
        rewriter.rewrite_datasets()
    fuse_collective_ops(graph)
    if dump_graph:
        _write_graph(graph, "after")


def modify_graph_and_start_emb_cache(
    full_graph: Optional[Graph] = None, dump_graph: bool = False, depth: int = DEFAULT_DEPTH
) -> None:
    """Rewrites a graph so that its lookups are prepared ahead of the step. Results do not change.

    It also limits each epoch of the lookups' iterators to the `max_steps` or `eval_steps` of `init`.

    Args:
        full_graph: The graph to rewrite. None means the default graph.
        dump_graph: Whether rank 0 writes the graph for TensorBoard, to `export_graph/before` and `export_graph/after`.
        depth: The maximum number of batches that are prepared ahead of the step, from 1 to 1024.

    Raises:
        RuntimeError: If `full_graph` is None in an eager program.
    """
    if full_graph is None and graphs.is_eager_program():
        raise RuntimeError("the modifier works on graphs for a Session; in an eager program, use mx_rec.prefetch()")
    graph = tf.get_default_graph() if full_graph is None else full_graph
    if not isinstance(graph, tf.Graph):
        raise make_argument_error("full_graph", graph, "a tf.Graph or None")
    check_integer("depth", depth, 1, MAX_DEPTH)
    _modify_graph(graph, check_flag("dump_graph", dump_graph), depth, applies_step_limits=True)
    ConfigInitializer.get_instance().modify_graph = True


def start_asc_pipeline(depth: int = DEFAULT_DEPTH) -> None:
    """Rewrites the default graph like `modify_graph_and_start_emb_cache`, for FeatureSpec mode.

    In that mode `eos_map` limits the data, and the step counts of `init` do not.

    Args:
        depth: The maximum number of batches that are prepared ahead of the step, from 1 to 1024.

    Raises:
        RuntimeError: If no table exists.
    """
    if not ConfigInitializer.get_instance().runtime.live_tables:
        raise RuntimeError("start_asc_pipeline() needs a table; call it once the graph is built")
    check_integer("depth", depth, 1, MAX_DEPTH)
    graph = tf.get_default_graph()
    if not graph.finalized:
        _modify_graph(graph, dump_graph=False, depth=depth, applies_step_limits=False)
    elif not get_graph_state(graph).get_component(_ModifierState).visited_lookup_ops:
        logger.info("the lookups run in the step, because start_asc_pipeline() came after the graph was finalized")


class GraphModifierHook(tf.train.SessionRunHook):
    """A hook that runs the modifier when a monitored session is set up, and then initializes the lookups' iterators.

    Args:
        dump_graph: Whether rank 0 writes the graph for TensorBoard, to `export_graph/before` and `export_graph/after`.
        modify_graph: True rewrites the graph as `modify_graph_and_start_emb_cache` does, and False as
            `start_asc_pipeline` does.
        depth: The maximum number of batches that are prepared ahead of the step, from 1 to 1024.
    """

    def __init__(self, dump_graph: bool = False, modify_graph: bool = True, depth: int = DEFAULT_DEPTH) -> None:
        self._dump_graph = check_flag("dump_graph", dump_graph)
        self._modify_graph = check_flag("modify_graph", modify_graph)
        self._depth = check_integer("depth", depth, 1, MAX_DEPTH)

    def begin(self) -> None:
        if self._modify_graph:
            modify_graph_and_start_emb_cache(dump_graph=self._dump_graph, depth=self._depth)
        else:
            _modify_graph(tf.get_default_graph(), self._dump_graph, self._depth, applies_step_limits=False)

    def after_create_session(self, session: Session, coord: tf.train.Coordinator) -> None:
        for rewriter in get_graph_state(session.graph).get_component(IteratorRegistry).iterators.values():
            # Only the user can choose among several initializers, or feed one.
            if rewriter.modes and len(rewriter.initializers) == 1:
                ancestors = iterate_ancestors(rewriter.initializers)
                if not any(op.type in ("Placeholder", "PlaceholderV2") for op in ancestors):
                    session.run(rewriter.initializers)


class LookupSubgraphSlicerHook(tf.train.SessionRunHook):
    """A hook of Ascend mx_rec's interface that does nothing, because the modifier moves every op that can be moved.

    Args:
        op_types: The types of the ops to move into the dataset. They are only validated.
    """

    def __init__(self, op_types: Sequence[str]) -> None:
        if not isinstance(op_types, (list, tuple)) or not all(isinstance(op_type, str) for op_type in op_types):
            raise make_argument_error("op_types", op_types, "a list of names such as 'StringToNumber'")


class OrphanLookupKeySlicerHook(tf.train.SessionRunHook):
    """A hook of Ascend mx_rec's interface that does nothing, because ids from no dataset are looked up in the step."""


def do_merge_lookup(is_train: bool = True) -> None:
    """Does nothing, because the gradients of all lookups of a table are always merged into one update.

    Args:
        is_train: The mode whose lookups Ascend mx_rec would merge. It is only validated.
    """
    check_flag("is_train", is_train)
