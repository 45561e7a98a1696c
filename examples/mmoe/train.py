"""Trains MMoE on Census-Income, alone or under mpirun, and scores it on the whole test set."""

import argparse
import contextlib
import itertools
import os
import time
from typing import Any, Callable, Dict, Iterator, List, Tuple

import census
import numpy as np
import tensorflow.compat.v1 as tf
from model import build_mmoe
from mpi4py import MPI
from sklearn.metrics import roc_auc_score
from tqdm import tqdm

import mx_rec
from mx_rec.core.table import Table

DIM = 8
GLOBAL_BATCH_SIZE = 512
TEST_BATCH_SIZE = 4096
LEARNING_RATE = 0.005
STEPS_PER_SAVE = 500
# The table grows to about 700 rows, so with these capacities its keys do move between the tiers.
TIERS: Dict[str, Dict[str, Any]] = {
    "hbm": {},
    "ddr": {"device_vocabulary_size": 500, "host_vocabulary_size": 10**6},
    "ssd": {"device_vocabulary_size": 500, "host_vocabulary_size": 600, "ssd_vocabulary_size": 10**6},
}
# A key gets a row at its third occurrence, and loses it after 100 steps without one.
THRESHOLDS: Dict[str, Any] = {"access_threshold": 3, "eviction_threshold": 100}

Batch = Dict[str, tf.Tensor]
Initializer = Callable[[tf.Session], None]


def get_local_indices(examples: census.Examples) -> tf.data.Dataset:
    """Returns the indices of this rank's examples."""
    return tf.data.Dataset.range(mx_rec.get_rank_id(), len(examples["labels"]), mx_rec.get_rank_size())


def build_input(
    examples: census.Examples, index_batches: tf.data.Dataset, transform: Callable[[Batch], Batch]
) -> Tuple[Batch, Initializer]:
    """Returns the batch, and a function that initializes its iterator. Feeding the data keeps it out of the graph."""
    inputs = {name: tf.placeholder(values.dtype, values.shape) for name, values in examples.items()}
    dataset = index_batches.map(lambda indices: transform({name: tf.gather(inputs[name], indices) for name in inputs}))
    iterator = tf.data.make_initializable_iterator(dataset)
    feed = {inputs[name]: examples[name] for name in inputs}
    return iterator.get_next(), lambda session: session.run(iterator.initializer, feed)


def build_forward_pass(
    table: Table, examples: census.Examples, index_batches: tf.data.Dataset, is_train: bool, options: argparse.Namespace
) -> Tuple[Batch, tf.Tensor, Initializer]:
    """Returns the batch, its logits, and the function that initializes its iterator."""
    thresholds = THRESHOLDS if options.evict else {}
    spec = mx_rec.FeatureSpec("keys", table_name=table.table_name, **thresholds)
    transform = mx_rec.get_asc_insert_func(spec, is_training=is_train) if options.feature_spec else dict
    batch, initialize = build_input(examples, index_batches, transform)
    ids = spec if options.feature_spec else batch["keys"]
    rows = [
        mx_rec.sparse_lookup(table, ids, is_train=is_train, access_and_evict_config=thresholds)
        for _ in range(2 if options.multi_lookup else 1)
    ]
    return batch, build_mmoe(tf.add_n(rows), batch["dense"], census.TASKS), initialize


def run_to_end(session: tf.Session, fetches: List[object]) -> Iterator[List[np.ndarray]]:
    with contextlib.suppress(tf.errors.OutOfRangeError):
        while True:
            yield session.run(fetches)


def main(options: argparse.Namespace) -> None:
    tf.disable_eager_execution()
    tf.set_random_seed(options.seed)
    mx_rec.init(seed=options.seed)
    rank_count = mx_rec.get_rank_size()
    model_dir = options.model_dir

    training, test = census.load_examples()
    local_batch_size = GLOBAL_BATCH_SIZE // rank_count
    samples_per_step = local_batch_size * rank_count
    step_count = options.epochs * len(training["labels"]) // samples_per_step
    checkpoint = model_dir and tf.train.latest_checkpoint(model_dir)
    first_step = int(tf.train.load_variable(checkpoint, "global_step")) if checkpoint else 0
    remaining_steps = max(step_count - first_step, 0)
    shuffled_indices = get_local_indices(training).shuffle(len(training["labels"]), seed=options.seed)
    train_indices = shuffled_indices.repeat().batch(local_batch_size).take(step_count).skip(first_step)

    initializer = tf.truncated_normal_initializer(stddev=0.05)
    table = mx_rec.create_table(tf.int64, DIM, "census", initializer, **TIERS[options.tier])
    train_batch, logits, initialize_training = build_forward_pass(table, training, train_indices, True, options)
    loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels=train_batch["labels"], logits=logits))
    learning_rate = tf.train.cosine_decay(LEARNING_RATE, tf.train.get_or_create_global_step(), step_count)
    optimizer = mx_rec.DistributedOptimizer(
        tf.train.AdamOptimizer(learning_rate), mx_rec.lazy_adam.create_hash_optimizer(learning_rate)
    )
    train_op = optimizer.minimize(loss, tf.train.get_global_step())
    test_indices = get_local_indices(test).batch(TEST_BATCH_SIZE)
    test_batch, test_logits, initialize_test = build_forward_pass(table, test, test_indices, False, options)
    if options.feature_spec:
        mx_rec.start_asc_pipeline()
    else:
        mx_rec.modify_graph_and_start_emb_cache()
    saver = tf.train.Saver(max_to_keep=2, save_relative_paths=True)

    with tf.Session() as session:
        if checkpoint:
            saver.restore(session, checkpoint)
            saver.recover_last_checkpoints(tf.train.get_checkpoint_state(model_dir).all_model_checkpoint_paths)
        else:
            session.run(tf.global_variables_initializer())
        initialize_training(session)
        start_time = time.perf_counter()
        sample_count = remaining_steps * samples_per_step
        with tqdm(total=sample_count, unit=" samples", unit_scale=True, disable=mx_rec.get_rank_id() > 0) as progress:
            for step, (_, step_loss) in enumerate(run_to_end(session, [train_op, loss]), first_step + 1):
                progress.set_postfix(loss=f"{step_loss:.3f}", refresh=False)
                progress.update(samples_per_step)
                if options.evict and step % THRESHOLDS["eviction_threshold"] == 0:
                    table.evict()  # as EvictHook would in a monitored session
                if model_dir and (step % STEPS_PER_SAVE == 0 or step == step_count):
                    saver.save(session, os.path.join(model_dir, "model"), step, write_meta_graph=False)
        seconds = time.perf_counter() - start_time
        if options.export:
            inputs = {name: test_batch[name] for name in ("keys", "dense")}
            mx_rec.export_saved_model(session, options.export, inputs, {"logits": test_logits}, options.quantize)
        initialize_test(session)
        results = MPI.COMM_WORLD.gather(list(run_to_end(session, [test_batch["labels"], test_logits])))

    if results is not None:
        labels, scores = map(np.concatenate, zip(*itertools.chain(*results)))
        aucs = roc_auc_score(labels, scores, average=None)
        if checkpoint:
            print(f"resumed from {checkpoint}, with {remaining_steps:,} of {step_count:,} steps left")
        print(f"trained for {seconds:.1f} s on {rank_count} rank(s), at {sample_count / seconds:,.0f} samples/s")
        print("rank 0 has {rows} rows, {rows_on_ssd} of them on SSD, and has evicted {evicted}".format(**table.stats()))
        print(f"tested on {len(labels):,} examples")
        print("test AUC", *(f"{task}={auc:.4f}" for task, auc in zip(census.TASKS, aucs)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=6, help="passes over the training data (default: 6)")
    parser.add_argument("--seed", type=int, default=0, help="for weights, rows and shuffling (default: 0)")
    parser.add_argument("--model-dir", help="save checkpoints here, and resume from the latest")
    parser.add_argument(
        "--export", metavar="DIRECTORY", help="write a SavedModel of the trained model to this new directory"
    )
    parser.add_argument("--quantize", choices=["float16", "int8"], help="for the export's rows (default: float32)")
    parser.add_argument("--feature-spec", action="store_true", help="look up by FeatureSpec, and not by tensor")
    parser.add_argument("--tier", choices=TIERS, default="hbm", help="the last tier for rows (default: hbm, unbounded)")
    parser.add_argument("--multi-lookup", action="store_true", help="add up two lookups of the table")
    parser.add_argument("--evict", action="store_true", help="admit only frequent keys, and evict idle ones")
    arguments = parser.parse_args()
    if arguments.epochs < 1:
        parser.error(f"--epochs must be at least 1, but is {arguments.epochs}")
    if arguments.export and tf.io.gfile.exists(arguments.export):
        parser.error(f"--export must name a new directory, but {arguments.export} exists")
    main(arguments)
