"""Helpers for the tests of checkpoints."""

import numpy as np
import tensorflow.compat.v1 as tf
from helpers import build_loss, create_optimizer, create_test_table

import mx_rec


def read_table_contents(table):
    """Returns the metadata words and the values (the row and its optimizer state) of each key on this rank."""
    with table.storage.pause_tier_movement():
        blocks = [block for _, block in table.storage.export_blocks()]
    entries = [(key, (metadata.tolist(), values.tolist())) for block in blocks for key, metadata, values in zip(*block)]
    assert len(dict(entries)) == len(entries)
    return dict(entries)


class CheckpointModel:
    """One table and one dense variable in a separate graph. The table's name in checkpoints is "items"."""

    def __init__(self, optimizer="adam", thresholds=None, dim=3, saver=None, clock=None, **table_options):
        with tf.Graph().as_default() as self.graph:
            self.ids = tf.placeholder(tf.int64, [None])
            self.table = create_test_table(dim, tf.random_uniform_initializer(-1, 1), **table_options)
            self.weight = tf.Variable(1.0, name="weight", use_resource=True)
            self.rows = mx_rec.sparse_lookup(self.table, self.ids, access_and_evict_config=thresholds, timestamps=clock)
            self.train_op = self.rows.op
            if optimizer:
                dense_optimizer = tf.train.GradientDescentOptimizer(0.01)
                combined_optimizer = mx_rec.DistributedOptimizer(dense_optimizer, create_optimizer(optimizer))
                self.train_op = combined_optimizer.minimize(build_loss(self.ids, self.rows) + self.weight**2)
            dense_variables = {
                variable.op.name: variable for variable in tf.global_variables() if variable is not self.table.variable
            }
            self.saver = tf.train.Saver({**dense_variables, "items": self.table.variable}, **(saver or {}))
            self.session = tf.Session()
            self.session.run(tf.global_variables_initializer())

    def train_on_keys(self, *batches):
        for ids in batches:
            self.session.run(self.train_op, {self.ids: np.array(ids, np.int64)})
        return self

    def save(self, directory, step=None, **options):
        return self.saver.save(self.session, directory / "model", step, **options)

    def restore(self, prefix):
        self.saver.restore(self.session, prefix)
        return self

    @property
    def contents(self):
        return read_table_contents(self.table)

    @property
    def full_state(self):
        """The table's contents and the dense variable."""
        return self.contents, float(self.session.run(self.weight))


def write_ascend_table(directory, keys, arrays):
    """Writes a table in the layout of Ascend mx_rec."""
    for name, array in {"key": np.array(keys, np.int64), **arrays}.items():
        (directory / name).mkdir(parents=True)
        array.tofile(str(directory / name / "slice.data"))
        np.array([*array.shape, array.itemsize], np.int64).tofile(str(directory / name / "slice.attribute"))
