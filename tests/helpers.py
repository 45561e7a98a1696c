"""Builders for the tables, datasets and sessions of the tests that use TensorFlow."""

import contextlib
import itertools

import numpy as np
import tensorflow.compat.v1 as tf
from hypothesis import Phase
from workloads import OPTIMIZERS, build_initial_row

import mx_rec
from mx_rec.tf.ops.bridge import get_binding

PHASES_WITHOUT_SHRINKING = [Phase.explicit, Phase.generate]  # each failing example restarts the ranks
_table_indices = itertools.count()


def create_test_table(dim=3, initializer=None, name="", **options):
    """Returns a table of int64 keys. Without `name`, it gets a unique one."""
    if initializer is None:
        initializer = tf.constant_initializer(build_initial_row(dim).tolist())
    return mx_rec.create_table(tf.int64, dim, name or f"table_{next(_table_indices)}", initializer, **options)


def create_optimizer(name="adam"):
    module_name, arguments = OPTIMIZERS[name]
    return getattr(mx_rec, module_name).create_hash_optimizer(**arguments)


def build_loss(ids, rows):
    """Returns a loss whose gradient depends on the key, the column and the row."""
    column_terms = np.linspace(0.5, 1, int(rows.shape[-1]), dtype=np.float32)
    coefficients = tf.cast(ids % 5, tf.float32)[..., None] / 8 + column_terms
    return tf.reduce_sum(coefficients * rows + rows**2 / 20)


def build_training(table, ids, optimizer="adam"):
    """Returns the rows and the training op."""
    rows = mx_rec.sparse_lookup(table, ids)
    return rows, create_optimizer(optimizer).minimize(build_loss(ids, rows))


def create_dataset(batches, shape=(None,)):
    """Returns a dataset of id batches of any sizes. It uses only built-in ops, which a one-shot iterator requires."""
    flat_ids = np.concatenate([np.zeros(0, np.int64), *(np.asarray(batch, np.int64).ravel() for batch in batches)])
    offsets = np.cumsum([0, *map(np.size, batches)])
    batch_shape = [-1 if length is None else length for length in shape]

    def get_batch(index):
        return tf.reshape(tf.constant(flat_ids)[tf.gather(offsets, index) : tf.gather(offsets, index + 1)], batch_shape)

    return tf.data.Dataset.range(len(batches)).map(tf.autograph.experimental.do_not_convert()(get_batch))


def create_iterator(batches, shape=(None,)):
    """Returns the ids and the iterator's initializer."""
    iterator = tf.data.make_initializable_iterator(create_dataset(batches, shape))
    return iterator.get_next(), iterator.initializer


@contextlib.contextmanager
def open_session(*initializers, **config):
    """Yields a session that has run the initializers of all variables and lookup tables, and then `initializers`."""
    with tf.Session(config=tf.ConfigProto(**config)) as session:
        session.run([tf.global_variables_initializer(), tf.tables_initializer()])
        session.run(initializers)
        yield session


def run_to_end(session, fetches, max_steps=None):
    """Returns the results of all steps until the end of the data, or of the first `max_steps`."""
    results = []
    with contextlib.suppress(tf.errors.OutOfRangeError):
        while len(results) != max_steps:
            results.append(session.run(fetches))
    return results


def is_prepared_in_step(session, fetches, feeds=None):
    """Runs one step, and returns whether it computed a batch plan itself instead of taking one from the pipeline."""
    metadata = tf.RunMetadata()
    structs = {op.name: get_binding(op).struct for op in session.graph.get_operations() if op.type == "MxRecPrepare"}
    initial_miss_counts = {name: struct.miss_count for name, struct in structs.items() if struct.plan_queue}
    session.run(fetches, feeds, tf.RunOptions(trace_level=tf.RunOptions.SOFTWARE_TRACE), metadata)
    names = [node.node_name for device in metadata.step_stats.dev_stats for node in device.node_stats]
    # An op that ran may have taken its plan from the plan queue.
    return any(
        name not in initial_miss_counts or structs[name].miss_count > initial_miss_counts[name]
        for name in names
        if "MxRecPrepare" in name
    )


def convert_to_bytes(results):
    """Returns the bytes of each rank's (fetched arrays, table items), for bitwise comparison."""
    return [[array.tobytes() for array in (*fetched_arrays, *items)] for fetched_arrays, items in results]
