"""Sizes that exceed 32 bits. These tests need 12 GB of memory."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from cluster import Cluster
from helpers import create_test_table, open_session
from scale import IS_LONG

import mx_rec

pytestmark = pytest.mark.skipif(not IS_LONG, reason="runs only with MXREC_TEST_LONG")
DIM = 4096


def test_table_with_more_than_2_to_the_31_elements_trains():
    def run_rank(rank):
        table = create_test_table(DIM, tf.zeros_initializer())
        ids = tf.placeholder(tf.int64, [None])
        expected_rows = tf.cast(ids, tf.float32)[:, None] + np.arange(DIM, dtype=np.float32)
        train_op = mx_rec.gradient_descent.create_hash_optimizer(1).minimize(
            -tf.reduce_sum(expected_rows * mx_rec.sparse_lookup(table, ids))
        )
        keys = np.arange(2**31 // DIM + 10_000)
        with open_session() as session:
            for batch in np.array_split(keys, 200):
                session.run(train_op, {ids: batch})
            assert table.size() * DIM > 2**31
            assert np.array_equal(table.get(keys[::-997]), session.run(expected_rows, {ids: keys[::-997]}))

    with Cluster(1) as cluster:
        cluster.run(run_rank)


def test_lookup_with_message_over_2_gib_returns_rows():
    def run_rank(rank):
        table = create_test_table(DIM, tf.random_normal_initializer())
        keys = 2 * np.arange(0 if rank else 2**31 // (4 * DIM) + 1000) + 1
        rows = mx_rec.sparse_lookup(table, keys)
        with open_session() as session:
            sampled_rows = session.run(rows[::-97])
        assert np.array_equal(sampled_rows, table.get(keys[::-97])) and sampled_rows.any(1).all()
        return mx_rec.ConfigInitializer.get_instance().runtime.communicator.sent_byte_count

    with Cluster(2) as cluster:
        assert cluster.run(run_rank)[1] > 2**31
