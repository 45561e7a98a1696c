"""Extends gradient tapes: one entry per key of a table, as from `tf.gradients`, and synchronized dense variables."""

import functools
from typing import Any, Callable, List, cast

from mx_rec.distributed.launcher import get_rank_size
from mx_rec.tf.internals.graphs import is_eager_program
from mx_rec.tf.ops.graph_tables import ensure_placed
from mx_rec.tf.ops.table_ops import deduplicate_gradient
from mx_rec.tf.ops.table_variable import TableVariable
from mx_rec.tf.ops.tracing import call_in_graph
from mx_rec.tf.replication.eager_sync import synchronize_variables
from mx_rec.tf.table import Table
from mx_rec.tf.types import Gradient, IndexedSlices, Structure, tf

_gradient_listeners: List[Callable[[tf.GradientTape], None]] = []


def add_gradient_listener(listener: Callable[[tf.GradientTape], None]) -> None:
    """Calls `listener(tape)` at the start of each later `GradientTape.gradient`. Adding it again has no effect."""
    if listener not in _gradient_listeners:
        _gradient_listeners.append(listener)


def _build_key_sums(table: Table, gradient: IndexedSlices) -> IndexedSlices:
    sums = deduplicate_gradient(ensure_placed(table.get_graph_table()), gradient)
    return gradient if sums is gradient else tf.IndexedSlices(tf.cast(sums.values, gradient.dtype), sums.indices)


def _sum_by_key(source: object, gradient: Gradient) -> Gradient:
    variable = getattr(source, "_value", source)  # a Keras variable wraps TensorFlow's
    if not isinstance(variable, TableVariable) or not isinstance(gradient, tf.IndexedSlices):
        return gradient
    table = cast(Table, variable.table)
    return call_in_graph(table.eager_functions, _sum_by_key, functools.partial(_build_key_sums, table), gradient)


@tf.autograph.experimental.do_not_convert()
def compute_gradient(
    original: Callable[..., Structure],
    tape: tf.GradientTape,
    target: Structure,
    sources: Structure,
    *args: Any,
    **kwargs: Any,
) -> Structure:
    """Wraps `GradientTape.gradient`, and sums the gradient of each table by key.

    A tape concatenates the gradients of separate functions and eager lookups, which would distort clipping.
    """
    for listener in _gradient_listeners:
        listener(tape)
    flat_sources = tf.nest.flatten(sources)
    trains_table = any(isinstance(source, TableVariable) for source in flat_sources)
    needs_synchronization = trains_table and get_rank_size() > 1 and is_eager_program()
    watched_variables = tape.watched_variables() if needs_synchronization else ()
    gradients = original(tape, target, sources, *args, **kwargs)
    if needs_synchronization:
        synchronize_variables(watched_variables)
    flat_gradients = tf.nest.flatten(gradients)
    if not any(isinstance(gradient, tf.IndexedSlices) for gradient in flat_gradients) or not is_eager_program():
        return gradients
    return tf.nest.pack_sequence_as(gradients, list(map(_sum_by_key, flat_sources, flat_gradients)))
