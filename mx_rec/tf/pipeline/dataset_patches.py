"""The functions that `init` installs on `tf.data`."""

from typing import Any, Callable

from mx_rec.common.validation import check_integer
from mx_rec.tf.constants import EVAL_CHANNEL_ID, TRAIN_CHANNEL_ID
from mx_rec.tf.internals.graphs import flatten_tensors, get_creation_index
from mx_rec.tf.ops.graph_state import get_graph_state
from mx_rec.tf.pipeline.iterator_rewriter import IteratorRegistry
from mx_rec.tf.types import Dataset, Structure, tf


def eos_map(
    dataset: Dataset, librec: object, channel_id: int, max_train_steps: int = -1, max_eval_steps: int = -1
) -> Dataset:
    """Returns a dataset that ends after the step limit of its channel. Ranks end together with or without it.

    Args:
        dataset: The dataset on which it is called as a method.
        librec: The op library that Ascend mx_rec needs. It is ignored.
        channel_id: 0 for training, 1 for evaluation.
        max_train_steps: The limit of channel 0, or -1 for none.
        max_eval_steps: The limit of channel 1, or -1 for none.
    """
    step_limits = {
        TRAIN_CHANNEL_ID: check_integer("max_train_steps", max_train_steps, -1),
        EVAL_CHANNEL_ID: check_integer("max_eval_steps", max_eval_steps, -1),
    }
    return dataset.take(step_limits[check_integer("channel_id", channel_id, TRAIN_CHANNEL_ID, EVAL_CHANNEL_ID)])


def record_batch_structure(original: Callable[..., Structure], *args: Any, **kwargs: Any) -> Structure:
    """Wraps `Iterator.get_next`, and stores a copy of the returned structure, which the caller may modify."""
    batch = original(*args, **kwargs)
    tensors = flatten_tensors(batch)
    if tensors and not tensors[0].graph.building_function:
        graph_state = get_graph_state(tensors[0].graph)
        get_next_op = max(graph_state.find_get_next_ops(tensors), key=get_creation_index)
        registry = graph_state.get_component(IteratorRegistry)
        registry.batches[get_next_op] = tf.nest.map_structure(lambda column: column, batch)
    return batch
