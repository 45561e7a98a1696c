"""Trains a Keras DeepFM to tell whether a user likes a movie, alone or under mpirun.

It is scored on a tenth of the ratings. Get the data from https://grouplens.org/datasets/movielens/
"""

import argparse
from typing import Callable, Dict

import keras
import numpy as np
import pandas as pd
from ratings import MIN_POSITIVE_RATING, parse_ratings_argument
from sklearn.metrics import roc_auc_score

import mx_rec

FIELDS = "userId", "movieId"
GLOBAL_BATCH_SIZE = 256
DIM = 8
LEARNING_RATE = 0.05
ADAGRAD_OPTIONS = {"initial_accumulator_value": 1e-4}


def build_deepfm(create_embedding: Callable[[str, int], keras.layers.Layer]) -> keras.Model:
    inputs = {field: keras.Input((), dtype="int64", name=field) for field in FIELDS}
    rows = [create_embedding(field, 1 + DIM)(ids) for field, ids in inputs.items()]  # a bias, and then a vector
    biases = [row[:, :1] for row in rows]
    vectors = [row[:, 1:] for row in rows]
    deep = keras.layers.Dense(1)(keras.layers.Dense(16, "relu")(keras.layers.Concatenate()(vectors)))
    return keras.Model(inputs, keras.layers.Add()([*biases, keras.layers.Dot(1)(vectors), deep]))


def get_ids(ratings: pd.DataFrame) -> Dict[str, np.ndarray]:
    return {field: ratings[field].to_numpy(np.int64) for field in FIELDS}


def main(options: argparse.Namespace) -> None:
    keras.utils.set_random_seed(options.seed)
    rank = mx_rec.get_rank_id()
    rank_count = mx_rec.get_rank_size()
    ratings = options.ratings.sample(frac=1, random_state=0)
    test_count = len(ratings) // 10
    test = ratings[:test_count]
    training = ratings[test_count + rank :: rank_count][: (len(ratings) - test_count) // rank_count]

    def create_embedding(field: str, dim: int) -> keras.layers.Layer:
        if options.builtin:
            return keras.layers.Embedding(int(ratings[field].max()) + 1, dim, name=f"{field}_rows")
        return mx_rec.keras.Embedding(dim, None, "adagrad", LEARNING_RATE, ADAGRAD_OPTIONS, name=f"{field}_rows")

    model = build_deepfm(create_embedding)
    optimizer = keras.optimizers.Adagrad(LEARNING_RATE, **ADAGRAD_OPTIONS)
    if options.builtin:  # without a table, nothing else synchronizes the ranks
        optimizer = mx_rec.keras.DistributedOptimizer(optimizer)
    model.compile(optimizer, keras.losses.BinaryCrossentropy(from_logits=True))
    labels = (training["rating"] >= MIN_POSITIVE_RATING).to_numpy(np.float32)
    callbacks = [mx_rec.keras.TensorBoard(options.log_dir, every_steps=20)] if options.log_dir else []
    batch_size = max(GLOBAL_BATCH_SIZE // rank_count, 1)
    model.fit(get_ids(training), labels, batch_size, options.epochs, 0 if rank else 2, callbacks)
    scores = model.predict(get_ids(test), 4096, verbose=0)
    if options.export:
        model.export(options.export, verbose=False)
    if rank == 0:
        print(f"test AUC {roc_auc_score(test['rating'] >= MIN_POSITIVE_RATING, scores):.4f} on {test_count:,} ratings")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "ratings", metavar="directory", type=parse_ratings_argument, help="holds ratings.csv, which may be compressed"
    )
    parser.add_argument("--epochs", type=int, choices=range(1, 101), default=2, metavar="N", help="default: 2")
    parser.add_argument("--seed", type=int, default=0, help="for the dense weights and shuffling (default: 0)")
    parser.add_argument("--builtin", action="store_true", help="use keras.layers.Embedding, to compare")
    parser.add_argument("--export", metavar="DIRECTORY", help="write a SavedModel that needs only TensorFlow")
    parser.add_argument("--log-dir", help="report on the tables to TensorBoard")
    main(parser.parse_args())
