"""The private parts of `tf.data` that the host pipeline needs."""

import os
from typing import Callable

from mx_rec.tf.internals.version import IS_TF1, TF_VERSION, import_private_module
from mx_rec.tf.types import Dataset, Graph, Operation, Structure, Tensor, tf

# isort: split
from tensorflow.core.framework import attr_value_pb2
from tensorflow.python.data.ops import dataset_ops
from tensorflow.python.framework import function


def map_inline(dataset: Dataset, map_function: Callable[..., Structure]) -> Dataset:
    """Returns a map that runs on the thread that requests the element, and never waits for the inter-op pool.

    An OutOfRange error from `map_function` signals the end of the data, for that one request.
    """
    if TF_VERSION < (2, 12):
        dataset_class = dataset_ops.MapDataset
    else:
        dataset_class = import_private_module("data.ops.map_op")._MapDataset
    map_function = tf.autograph.experimental.do_not_convert()(map_function)
    return dataset_class(dataset, map_function, use_inter_op_parallelism=False, preserve_cardinality=False)


def apply_pipeline_options(dataset: Dataset) -> Dataset:
    """Returns `dataset` without the automatic optimizations that interfere with the host pipeline."""
    if IS_TF1:
        return dataset
    options = tf.data.Options()
    if hasattr(options.experimental_optimization, "inject_prefetch"):
        options.experimental_optimization.inject_prefetch = False  # the last stage must run inside `get_next`
    if len(os.sched_getaffinity(0)) == 1:
        # Autotuning gains nothing on one core. There its thread also tends to miss the end of its iterator, which
        # then stalls the next epoch or the session's close for up to a minute.
        if TF_VERSION < (2, 7):
            options.experimental_optimization.autotune = False
        else:
            options.autotune.enabled = False
    return dataset.with_options(options)


def call_dataset_function(graph: Graph, function_name: str) -> Tensor:
    """Calls, in the default graph, a function of `graph` that has no inputs and returns a dataset's variant."""
    dataset_function = graph._get_function(function_name)
    calling_graph = tf.get_default_graph()
    dataset_function.add_to_graph(calling_graph)
    signature = dataset_function.definition.signature
    return calling_graph.create_op(function_name, [], [tf.variant], name="source", op_def=signature).outputs[0]


def replace_dataset_factory(iterator: Operation, build_variant: Callable[[], Tensor]) -> None:
    """Makes a one-shot iterator read the dataset whose variant `build_variant` returns."""
    factory = function.Defun()(lambda: build_variant())
    factory.add_to_graph(iterator.graph)
    attribute = attr_value_pb2.AttrValue(func=attr_value_pb2.NameAttrList(name=factory.name))
    iterator._set_attr("dataset_factory", attribute)
