"""Learns from MovieLens ratings in time order, and shows what admission and eviction do to table size and AUC.

Each batch is scored before it is trained on. Get the data from https://grouplens.org/datasets/movielens/
"""

import argparse
from typing import Dict

import numpy as np
import pandas as pd
import tensorflow.compat.v1 as tf
from ratings import MIN_POSITIVE_RATING, parse_ratings_argument
from sklearn.metrics import roc_auc_score

import mx_rec

BATCH_SIZE = 64
DIM = 9
SECONDS_PER_YEAR = 365 * 86400
SETTINGS: Dict[str, Dict[str, int]] = {
    "keep_all": {},
    "admit": {"access_threshold": 3},
    "evict": {"eviction_threshold": SECONDS_PER_YEAR},
    "admit_and_evict": {"access_threshold": 3, "eviction_threshold": SECONDS_PER_YEAR},
}


def train_on_stream(name: str, ratings: pd.DataFrame) -> str:
    keys = ratings[["userId", "movieId"]].to_numpy(np.int64) * 2 + [0, 1]
    liked = (ratings["rating"] >= MIN_POSITIVE_RATING).to_numpy(np.float32)
    times = ratings["timestamp"].to_numpy(np.int64)
    dataset = tf.data.Dataset.from_tensor_slices((keys, liked, times)).batch(BATCH_SIZE)
    ids, labels, timestamps = tf.data.make_one_shot_iterator(dataset).get_next()

    table = mx_rec.create_table(tf.int64, DIM, name, tf.truncated_normal_initializer(stddev=0.01))
    rows = mx_rec.sparse_lookup(table, ids, access_and_evict_config=SETTINGS[name], timestamps=timestamps)
    logits = tf.reduce_sum(rows[:, :, 0], 1) + tf.reduce_sum(rows[:, 0, 1:] * rows[:, 1, 1:], 1)
    loss = tf.reduce_sum(tf.nn.sigmoid_cross_entropy_with_logits(labels=labels, logits=logits))
    train = mx_rec.adagrad.create_hash_optimizer(0.3).minimize(loss, tf.train.create_global_step())

    hooks = [mx_rec.GraphModifierHook(), mx_rec.EvictHook(table.has_eviction, evict_step_interval=20)]
    scores = []
    peak_rows = 0
    with tf.train.MonitoredTrainingSession(hooks=hooks) as session:
        while not session.should_stop():
            scores.append(session.run([logits, train])[0])
            peak_rows = max(peak_rows, table.size())
    return f"{name:16} {peak_rows:>10,} {table.size():>10,} {roc_auc_score(liked, np.concatenate(scores)):>7.4f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=parse_ratings_argument, help="holds ratings.csv, which may be compressed")
    all_ratings = parser.parse_args().directory
    if mx_rec.get_rank_size() > 1:
        parser.error("this example runs in one process")
    mx_rec.init()
    print(f"{'':16} {'peak rows':>10} {'final rows':>10} {'AUC':>7}")
    for setting in SETTINGS:
        with tf.Graph().as_default():
            print(train_on_stream(setting, all_ratings), flush=True)
