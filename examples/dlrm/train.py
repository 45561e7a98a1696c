"""Trains DLRM for one pass, alone or under mpirun. The ranks divide the tables, and each has a copy of the MLPs."""

import argparse
import contextlib
import itertools
import time
from pathlib import Path
from typing import Dict, Iterator, List

import criteo
import numpy as np
import synthetic
import tensorflow.compat.v1 as tf
from model import build_dlrm
from mpi4py import MPI
from sklearn.metrics import roc_auc_score
from tqdm import tqdm

import mx_rec
from mx_rec.core.table import Table

SYNTHETIC_TEST_EXAMPLES = 50_000
DENSE_LEARNING_RATE = 0.002
SPARSE_LEARNING_RATE = 0.05

Batch = Dict[str, tf.Tensor]


def get_bag_size(field: int, options: argparse.Namespace) -> int:
    return int(1 + field * (options.multi_hot - 1) // (len(criteo.CARDINALITIES) - 1))


def describe_tables(options: argparse.Namespace, rank_count: int) -> List[mx_rec.TableNeeds]:
    batch_size = max(options.batch // rank_count, 1)
    bits = 16 if options.float16 else 32
    shared = {"sharding": options.sharding, "row_bits": bits, "value_bits": bits}
    return [
        mx_rec.TableNeeds(f"C{field + 1}", options.dim, rows, batch_size * get_bag_size(field, options), **shared)
        for field, rows in enumerate(criteo.CARDINALITIES)
    ]


def create_tables(options: argparse.Namespace) -> List[Table]:
    dtype = tf.float16 if options.float16 else tf.float32
    initializer = tf.random_uniform_initializer(-0.05, 0.05)
    shared = {"sharding": options.sharding, "value_dtype": dtype, "row_dtype": dtype}
    return [
        mx_rec.create_table(tf.int64, dim, name, initializer, host_vocabulary_size=rows, ids_per_batch=ids, **shared)
        for name, dim, rows, ids, *_ in describe_tables(options, mx_rec.get_rank_size())
    ]


def build_input(options: argparse.Namespace, is_train: bool, errors: List[ValueError]) -> Batch:
    rank = mx_rec.get_rank_id()
    rank_count = mx_rec.get_rank_size()
    batch_size = max(options.batch // rank_count, 1)
    step_count = options.steps if is_train else -(-SYNTHETIC_TEST_EXAMPLES // options.batch)

    def generate_batches() -> Iterator[criteo.Batch]:
        try:
            if options.files:
                yield from criteo.generate_batches(options.files, is_train, batch_size, rank, rank_count)
            else:
                yield from synthetic.generate_batches(step_count, is_train, batch_size, rank)
        except ValueError as error:  # TensorFlow would wrap it in a long traceback
            errors.append(error)

    types = {"labels": tf.float32, "dense": tf.float32, "keys": tf.int64}
    shapes = {"labels": [None], "dense": [None, criteo.DENSE_FEATURE_COUNT], "keys": [None, len(criteo.CARDINALITIES)]}
    dataset = tf.data.Dataset.from_generator(generate_batches, types, shapes).prefetch(2)
    return tf.data.make_one_shot_iterator(dataset).get_next()


def build_lookup(table: Table, keys: tf.Tensor, field: int, is_train: bool, options: argparse.Namespace) -> tf.Tensor:
    bag_size = get_bag_size(field, options)
    if bag_size == 1:
        return mx_rec.sparse_lookup(table, keys, is_train=is_train)
    # Criteo has one value per field, so the other ids of a bag are derived from it.
    modulus = 2**33 if options.files else criteo.CARDINALITIES[field]
    bags = (keys[:, None] + np.arange(bag_size) * 7919) % modulus
    return mx_rec.sparse_lookup(table, bags, is_train=is_train, combiner="sqrtn")


def build_logits(tables: List[Table], batch: Batch, is_train: bool, options: argparse.Namespace) -> tf.Tensor:
    fields = enumerate(zip(tables, tf.unstack(batch["keys"], axis=1)))
    rows = [tf.cast(build_lookup(table, keys, field, is_train, options), tf.float32) for field, (table, keys) in fields]
    return build_dlrm(batch["dense"], rows, options.bottom, options.top, options.cross_layers)


def run_to_end(session: tf.Session, fetches: List[object], errors: List[ValueError]) -> Iterator[List[np.ndarray]]:
    """Yields each step's results. Exits on all ranks if any has failed to read its input."""
    with contextlib.suppress(tf.errors.OutOfRangeError):
        while True:
            yield session.run(fetches)
    all_errors = list(itertools.chain(*MPI.COMM_WORLD.allgather(errors)))
    if all_errors:
        raise SystemExit(f"error: {all_errors[0]}" if mx_rec.get_rank_id() == 0 else 1)


def main(options: argparse.Namespace) -> None:
    tf.disable_eager_execution()
    tf.set_random_seed(options.seed)
    mx_rec.init(seed=options.seed)
    rank_count = mx_rec.get_rank_size()
    is_chief = mx_rec.get_rank_id() == 0
    if is_chief and not options.files:
        print("no files were given, so the data is synthetic: Criteo's shape with a learnable signal", flush=True)

    errors: List[ValueError] = []
    tables = create_tables(options)
    train_batch = build_input(options, True, errors)
    test_batch = build_input(options, False, errors)
    logits = build_logits(tables, train_batch, True, options)
    losses = tf.nn.sigmoid_cross_entropy_with_logits(labels=train_batch["labels"], logits=logits)
    sparse = mx_rec.rowwise_adagrad.create_hash_optimizer(SPARSE_LEARNING_RATE, initial_accumulator_value=0.01)
    optimizer = mx_rec.DistributedOptimizer(tf.train.AdamOptimizer(DENSE_LEARNING_RATE), sparse)
    train_op = optimizer.minimize(tf.reduce_sum(losses))  # the gradients of a mean would be too small for float16
    test_logits = build_logits(tables, test_batch, False, options)
    mx_rec.modify_graph_and_start_emb_cache()

    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        end_times = []
        sample_counts = []
        with tqdm(unit=" samples", unit_scale=True, disable=not is_chief) as progress:
            for _, step_losses in run_to_end(session, [train_op, losses], errors):
                end_times.append(time.perf_counter())
                sample_counts.append(step_losses.size * rank_count)
                progress.set_postfix(loss=f"{step_losses.mean():.3f}", refresh=False)
                progress.update(sample_counts[-1])
        results = MPI.COMM_WORLD.gather(list(run_to_end(session, [test_batch["labels"], test_logits], errors)))

    if results is not None:
        speed = ""
        if len(end_times) > 1:
            speed = f", at {sum(sample_counts[1:]) / (end_times[-1] - end_times[0]):,.0f} samples/s"
        print(f"trained for {len(end_times):,} steps on {rank_count} rank(s){speed}")
        labels, scores = np.concatenate([np.zeros((2, 0)), *itertools.chain(*results)], 1)
        if len(set(labels)) < 2:
            raise SystemExit("error: every 20th example is held out for the test, and those must have both labels")
        print(f"test AUC {roc_auc_score(labels, scores):.4f} on {len(labels):,} examples")


def positive_integer(text: str) -> int:
    """Parses an option. argparse shows this function's name in its error message."""
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument(
        "files", nargs="*", type=Path, help="raw Criteo files, plain or .gz; without any, synthetic data"
    )
    parser.add_argument("--steps", type=positive_integer, default=300, help="of synthetic data")
    parser.add_argument("--batch", type=positive_integer, default=2048, help="examples in a step, over all ranks")
    parser.add_argument("--dim", type=positive_integer, default=16, help="of every table")
    parser.add_argument(
        "--bottom", type=positive_integer, nargs="+", default=[512, 256, 64], help="the bottom MLP's hidden widths"
    )
    parser.add_argument(
        "--top", type=positive_integer, nargs="+", default=[512, 256], help="the top MLP's hidden widths"
    )
    parser.add_argument(
        "--cross-layers", type=int, choices=range(9), default=0, help="DCN V2's, in place of dot products"
    )
    parser.add_argument(
        "--multi-hot", type=positive_integer, default=1, metavar="N", help="pool bags of 1 to N ids, by field"
    )
    parser.add_argument("--float16", action="store_true", help="store and exchange rows in 16 bits")
    parser.add_argument(
        "--sharding", choices=["auto", "row", "table", "column", "replicated"], default="auto", help="of every table"
    )
    parser.add_argument(
        "--plan", type=positive_integer, metavar="RANKS", help="only print the sharding for so many ranks"
    )
    parser.add_argument("--seed", type=int, default=0, help="for weights and rows")
    arguments = parser.parse_args()
    if arguments.plan:
        print(mx_rec.plan_sharding(describe_tables(arguments, arguments.plan), arguments.plan))
    else:
        main(arguments)
