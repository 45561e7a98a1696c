"""A monitored job whose result does not depend on the rank count: `resumable.py DIRECTORY STEP_COUNT [FAULT_CODE]`.

The last rank runs FAULT_CODE after step 5.
"""

import os
import signal
import sys
import time

import numpy as np
import tensorflow.compat.v1 as tf
from mpi4py import MPI

import mx_rec

directory = sys.argv[1]
step_count = int(sys.argv[2])
fault_code = "".join(sys.argv[3:])
tf.disable_eager_execution()
mx_rec.init()
rank = mx_rec.get_rank_id()
rank_count = mx_rec.get_rank_size()
global_step = tf.train.get_or_create_global_step()
first_step = int(tf.train.load_variable(directory, "global_step")) if tf.train.latest_checkpoint(directory) else 0
keys = np.random.RandomState(0).randint(200, size=(step_count, 12))[first_step:, rank::rank_count]
ids = tf.data.make_one_shot_iterator(tf.data.Dataset.from_tensor_slices(keys)).get_next()
table = mx_rec.create_table(tf.int64, 3, "items", tf.random_normal_initializer())
loss = tf.reduce_mean(tf.square(mx_rec.sparse_lookup(table, ids) * tf.Variable(1.0) - 1))
optimizer = mx_rec.DistributedOptimizer(tf.train.AdamOptimizer(0.01), mx_rec.lazy_adam.create_hash_optimizer(0.01))
train_op = optimizer.minimize(loss, global_step)
unmatched_allreduce = mx_rec.allreduce(1)  # only FAULT_CODE runs it
hooks = [mx_rec.GraphModifierHook()]
with tf.train.MonitoredTrainingSession(checkpoint_dir=directory, hooks=hooks, save_summaries_steps=None) as session:
    for step in range(first_step + 1, step_count + 1):
        session.run(train_op)
        if step == 5 and rank == rank_count - 1:
            print(f"fault at {time.time()}", flush=True)
            modules = {"os": os, "signal": signal, "time": time}
            exec(fault_code, {**modules, "session": session, "unmatched_allreduce": unmatched_allreduce})
np.save(f"{directory}/rows_{rank}", table.get(np.arange(200)))
MPI.COMM_WORLD.barrier()
print(f"went from {first_step} to {step_count}")
