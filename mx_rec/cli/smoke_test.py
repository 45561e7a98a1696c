"""A one-step training job with a known result. `mxrec doctor` runs it in one process and under a launcher."""

import numpy as np

import mx_rec
from mx_rec.tf.types import tf


def main() -> None:
    tf.disable_eager_execution()
    mx_rec.init()
    table = mx_rec.create_table(tf.int64, 4, "smoke_test", tf.zeros_initializer())
    rows = mx_rec.sparse_lookup(table, [0, 1, 1])
    train_op = mx_rec.gradient_descent.create_hash_optimizer(1.0).minimize(tf.reduce_sum(rows))
    with tf.Session() as session:
        session.run(train_op)
    rank_count = mx_rec.get_rank_size()
    actual_rows = table.get([0, 1])
    expected_rows = -rank_count * np.array([[1] * 4, [2] * 4])
    if not np.array_equal(actual_rows, expected_rows):
        raise SystemExit(f"one step gave the rows {actual_rows.tolist()} instead of {expected_rows.tolist()}")
    if mx_rec.get_rank_id() == 0:
        print(f"trained on {rank_count} rank(s), with rows on {table.sharded_table.device or 'the host'}")


if __name__ == "__main__":
    main()
