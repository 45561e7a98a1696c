"""Trains on a changing key set, with eviction, an SSD tier, evaluation and deltas: `soak_job.py DIRECTORY CONTROL`.

It resumes from DIRECTORY, and each rank writes its reports there. CONTROL is a JSON file with the step to train up to,
and whether to exit at that step.
"""

import contextlib
import json
import os
import re
import sys
import time
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf
import xxhash
from memory import get_allocated_bytes

import mx_rec

STEPS_PER_REPORT = 50
REPORTS_PER_FULL_SAVE = 5


def compute_digest(*arrays):
    digest = xxhash.xxh3_64()
    for array in arrays:
        digest.update(array)
    return digest.hexdigest()


def generate_batch(step):
    """Returns ids from a sliding window of keys, in which the newest keys are the most frequent."""
    samples = tf.random.stateless_uniform([4096], [step, mx_rec.get_rank_id()])
    return (step * 200 - tf.cast(100_000**samples, tf.int64) + 200_000) * 7919


def write_report(directory, step, table, score):
    # Not Paths, which intern each new name, until Python's table of such strings doubles.
    files = [os.path.join(parent, name) for parent, _, names in os.walk(directory / "saved") for name in names]
    report = {
        "step": step,
        "digest": compute_digest(*table.items(), score),
        "allocated": get_allocated_bytes(),
        "memory": 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "checkpoint_bytes": sum(map(os.path.getsize, files)),
        "process_id": os.getpid(),
        **table.stats(),
    }
    with open(directory / f"rank_{mx_rec.get_rank_id()}.log", "a") as log:
        log.write(json.dumps(report) + "\n")


def wait_for_next_interval(control_path, step):
    """Waits until the control file permits more steps or asks for an exit, and returns whether to continue."""
    while True:
        last_step, is_final = json.loads(control_path.read_text())
        if step < last_step or is_final:
            return step < last_step
        time.sleep(0.02)


def main(directory, control_path):
    tf.disable_eager_execution()
    mx_rec.init()
    state = tf.train.get_checkpoint_state(str(directory / "saved"))
    global_step = tf.train.get_or_create_global_step()
    step = int(state.model_checkpoint_path.rpartition("-")[2]) if state else 0
    sizes = {"host_vocabulary_size": 20_000, "ssd_vocabulary_size": 10**7, "ssd_data_path": directory}
    table = mx_rec.create_table(tf.int64, 16, "items", tf.random_normal_initializer(), **sizes)
    thresholds = {"access_threshold": 2, "eviction_threshold": 120}
    weight = tf.Variable(1.0, use_resource=True)
    ids = tf.data.make_one_shot_iterator(tf.data.Dataset.range(step, 2**40).map(generate_batch)).get_next()
    rows = mx_rec.sparse_lookup(table, ids, access_and_evict_config=thresholds)
    optimizer = mx_rec.DistributedOptimizer(tf.train.AdamOptimizer(0.01), mx_rec.lazy_adam.create_hash_optimizer(0.01))
    train = optimizer.minimize(
        tf.reduce_mean(tf.square(weight * rows - tf.cast(ids % 3, tf.float32)[:, None])), global_step
    )
    evaluation_step = tf.placeholder(tf.int64, [])
    continue_flag = tf.placeholder(tf.int32, [])
    evaluation_iterator = tf.data.make_initializable_iterator(
        tf.data.Dataset.range(evaluation_step, evaluation_step + 2 + mx_rec.get_rank_id()).map(generate_batch)
    )
    score = tf.reduce_sum(mx_rec.sparse_lookup(table, evaluation_iterator.get_next(), is_train=False))
    should_all_continue = mx_rec.allreduce(continue_flag, "min")
    mx_rec.modify_graph_and_start_emb_cache()
    saver = tf.train.Saver(max_to_keep=2)
    session = tf.Session()
    if state:
        saver.restore(session, state.model_checkpoint_path)
        saver.recover_last_checkpoints(state.all_model_checkpoint_paths)
    else:
        session.run(tf.global_variables_initializer())
    while session.run(should_all_continue, {continue_flag: wait_for_next_interval(control_path, step)}):
        for _ in range(STEPS_PER_REPORT):
            session.run(train)
        step += STEPS_PER_REPORT
        scores = []
        table.evict()
        session.run(evaluation_iterator.initializer, {evaluation_step: step})
        with contextlib.suppress(tf.errors.OutOfRangeError):
            while True:
                scores.append(session.run(score))
        write_report(directory, step, table, np.array(scores))
        # A barrier, so that no file is deleted while a rank measures it.
        session.run(should_all_continue, {continue_flag: 1})
        is_delta = step % (STEPS_PER_REPORT * REPORTS_PER_FULL_SAVE) != 0
        options = {"save_delta": is_delta, "is_incremental_checkpoint": True, "write_meta_graph": False}
        saver.save(session, directory / "saved" / "model", step, **options)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
