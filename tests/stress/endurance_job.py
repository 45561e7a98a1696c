"""Trains with evaluations on uneven data in between, and checks for leaks: `endurance_job.py STEP_COUNT SEED`."""

import contextlib
import sys
import time

import numpy as np
import tensorflow.compat.v1 as tf
from memory import get_allocated_bytes

import mx_rec
from mx_rec.runtime.context import get_runtime

STEPS_PER_EVALUATION = 250
KEY_COUNT = 500
BATCH_COUNT = 50
MAX_GROWTH_BYTES = 1 << 20  # over 100,000 steps, a leak of one 32-byte allocation per step would exceed it


def assert_no_message_is_left():
    from mpi4py import MPI

    MPI.COMM_WORLD.Barrier()
    time.sleep(0.5)
    state = get_runtime().communicator._engine.state
    assert not any([state.parts[0], state.open_sends[0], state.open_receives[0], state.requests[0]])
    MPI.COMM_WORLD.Barrier()


def count_runs(session, fetches):
    run_count = 0
    with contextlib.suppress(tf.errors.OutOfRangeError):
        while True:
            session.run(fetches)
            run_count += 1
    return run_count


def main(step_count, seed):
    tf.disable_eager_execution()
    mx_rec.init()
    rank = mx_rec.get_rank_id()
    all_batches = np.random.RandomState(seed).randint(KEY_COUNT, size=(mx_rec.get_rank_size(), BATCH_COUNT, 64))
    dataset = tf.data.Dataset.from_tensor_slices(all_batches[rank])
    ids = tf.data.make_one_shot_iterator(dataset.repeat(step_count // BATCH_COUNT)).get_next()
    table = mx_rec.create_table(tf.int64, 1, "items", tf.zeros_initializer())
    loss = tf.reduce_sum(mx_rec.sparse_lookup(table, ids))
    fetches = [mx_rec.gradient_descent.create_hash_optimizer(1).minimize(-loss), mx_rec.allreduce(loss)]
    test_iterator = tf.data.make_initializable_iterator(dataset.take(1 + 4 * rank))
    test_rows = mx_rec.sparse_lookup(table, test_iterator.get_next(), is_train=False)
    mx_rec.modify_graph_and_start_emb_cache()
    allocated_bytes = []
    with tf.Session() as session:
        for _ in range(step_count // STEPS_PER_EVALUATION):
            for _ in range(STEPS_PER_EVALUATION):
                session.run(fetches)
            session.run(test_iterator.initializer)
            assert count_runs(session, test_rows) == 1 + 4 * rank
            allocated_bytes.append(get_allocated_bytes())
        assert_no_message_is_left()
    _, second_quarter, _, last_quarter = np.split(np.array(allocated_bytes), 4)
    growth_bytes = np.median(last_quarter) - np.median(second_quarter)
    print(f"the heap of rank {rank} grew by {growth_bytes:.0f} bytes in {step_count // 2} steps")
    assert growth_bytes < MAX_GROWTH_BYTES
    expected_rows = np.bincount(all_batches.ravel(), minlength=KEY_COUNT) * (step_count // BATCH_COUNT)
    assert np.array_equal(table.get(np.arange(KEY_COUNT))[:, 0], expected_rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
