"""Trains on uneven data in the mode that its argument names. Each rank writes its results to RANK.json."""

import contextlib
import json
import sys

import horovod.tensorflow as hvd
import numpy as np
import tensorflow.compat.v1 as tf

import mx_rec


def build_ids(batch_count):
    keys = np.random.RandomState(rank).randint(20, size=(batch_count, 32))
    return tf.data.make_one_shot_iterator(tf.data.Dataset.from_tensor_slices(keys)).get_next()


def run_to_end(fetch, *other_fetches):
    values = []
    with contextlib.suppress(tf.errors.OutOfRangeError):
        while True:
            values.append(session.run([fetch, *other_fetches])[0].item())
    return values


mode = sys.argv[1]
if mode == "hvd.DistributedOptimizer":
    hvd.init()
mx_rec.init(collectives="horovod" if mode == "horovod" else None)
rank = mx_rec.get_rank_id()
if rank == 0:  # so that the ranks' ops have different names
    with tf.name_scope("allreduce"):
        tf.no_op()

table = mx_rec.create_table(
    tf.int64,
    4,
    "items",
    tf.random_normal_initializer(stddev=0.1),
    all2all_gradients_op="sum_gradients_and_div_by_ranksize",
)
weights = tf.Variable(np.linspace(0.5, 1, 4, dtype=np.float32) + rank)
ids = build_ids(60 + rank)
loss = tf.losses.sigmoid_cross_entropy(ids % 2, tf.reduce_sum(mx_rec.sparse_lookup(table, ids) * weights, 1))
dense_optimizer = tf.train.GradientDescentOptimizer(0.1)
sparse_optimizer = mx_rec.adagrad.create_hash_optimizer(1.0)
hooks = [mx_rec.GraphModifierHook()]
with tf.control_dependencies([loss]):
    if mode == "hvd.DistributedOptimizer":
        table_gradients = sparse_optimizer.compute_gradients(loss)
        with tf.control_dependencies([table_gradients[0][0].values]):
            train_op = [
                hvd.DistributedOptimizer(dense_optimizer).minimize(loss),
                sparse_optimizer.apply_gradients(table_gradients),
            ]
        hooks.append(hvd.BroadcastGlobalVariablesHook(0))
    else:
        train_op = mx_rec.DistributedOptimizer(dense_optimizer, sparse_optimizer).minimize(loss)
reduced = [mx_rec.allreduce(2.0 + rank, reduction) for reduction in ("sum", "mean", "max", "min", "prod")]
evaluated_rows = mx_rec.sparse_lookup(table, build_ids(1 + rank), is_train=False)
active_rank_count = mx_rec.allreduce(tf.reduce_max(0 * evaluated_rows) + 1)

with tf.train.MonitoredSession(hooks=hooks) as session:
    results = {
        "losses": run_to_end(loss, train_op),
        "evaluated": run_to_end(active_rank_count),
        "weights": session.run(weights).tolist(),
        "reduced": np.array(session.run(reduced)).tolist(),
        "uses_horovod": any(op.type == "HorovodAllreduce" for op in session.graph.get_operations()),
    }
with open(f"{rank}.json", "w") as file:
    json.dump(results, file)
