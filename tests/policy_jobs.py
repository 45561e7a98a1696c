"""A TensorFlow training job with a policy, and its comparison with the reference table."""

import tempfile
from typing import NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf
from helpers import build_loss, create_iterator, create_optimizer, create_test_table, run_to_end
from reference import PolicyReferenceTable, assert_close
from workloads import OPTIMIZERS, PolicyCase, build_initial_row, train_reference

import mx_rec
from mx_rec.runtime.context import get_runtime
from mx_rec.storage.batch_plan import compute_key_owners


class JobConfig(NamedTuple):
    policy: PolicyCase
    optimizer: str
    dims: tuple  # one per table
    eviction_interval: int
    host_rows: int  # 0 for no SSD tier
    examples: np.ndarray  # [rank, step, example, (click, timestamp, *ids)]
    device_rows: int = 1  # 1 for no limit
    name: str = ""  # the prefix of the tables' names; by default they get unique names
    shardings: tuple = ()  # one per table; by default "row"


def get_local_items(table, rank):
    """Returns the items that `rank` would store under row sharding, and asserts that the table's holders agree."""
    keys, rows = table.items()
    if table.sharding == "row":
        return keys, rows
    items_by_rank = get_runtime().communicator.all_gather_object("a test", (keys.tolist(), rows.tolist()))
    assert not any(keys for other_rank, (keys, _) in enumerate(items_by_rank) if other_rank not in table.holders)
    holder_keys, holder_rows = zip(*(items_by_rank[holder] for holder in table.holders))
    assert all(keys == holder_keys[0] for keys in holder_keys)
    if table.sharding == "column":
        rows = [np.concatenate(row_parts) for row_parts in zip(*holder_rows)]
    else:
        assert all(rows == holder_rows[0] for rows in holder_rows)
        rows = holder_rows[0]
    keys = np.array(holder_keys[0], np.int64)
    is_local = compute_key_owners(keys, len(items_by_rank)) == rank
    return keys[is_local], np.array(rows, np.float32).reshape(-1, table.emb_size)[is_local]


def _create_tables(job):
    policy = job.policy
    policies = []
    if policy.max_keys:
        policies.append(mx_rec.KeyLimit(policy.max_keys, policy.order))
    if policy.beta:
        policies.append(
            mx_rec.ShowClick(policy.alpha, policy.beta, policy.threshold, policy.eviction_fraction, policy.decay)
        )
    return [
        create_test_table(
            dim,
            name=f"{job.name}_{index}" if job.name else "",
            sharding=sharding,
            device_vocabulary_size=job.device_rows,
            host_vocabulary_size=job.host_rows,
            ssd_vocabulary_size=10**6 if job.host_rows else 0,
            ssd_data_path=tempfile.gettempdir(),
            policy=policies,
            padding_keys=policy.padding_keys,
        )
        for index, (dim, sharding) in enumerate(zip(job.dims, job.shardings or ["row"] * len(job.dims)))
    ]


def _build_lookup_options(policy, batch):
    options = {
        "access_and_evict_config": {"eviction_threshold": policy.time_to_live or None},
        "timestamps": batch[:, 1] if policy.has_timestamps else None,
        "serving_default_value": policy.default_value,
    }
    if policy.beta:
        options["clicks"] = batch[:, 0]
    elif policy.threshold:
        options["access_and_evict_config"].update(access_threshold=policy.threshold, faae_coefficient=policy.alpha)
    return options


def run_job(rank, job, depth, first_step=0, stop_step=None, checkpoint_directory=None, is_incremental=False):
    """Trains with two lookups per table, and then evaluates the first table.

    With a `checkpoint_directory`, it resumes from there and saves after every step.

    Returns:
        The rows that the first lookup read in each step and in the evaluation, and the keys and rows of each table.
    """
    batch, iterator_initializer = create_iterator(job.examples[rank, first_step:], (None, 5))
    mx_rec.ConfigInitializer.get_instance().is_incremental_checkpoint = is_incremental
    mx_rec.ConfigInitializer.get_instance().save_checkpoint_due_time = 10**6
    options = _build_lookup_options(job.policy, batch)
    tables = _create_tables(job)
    lookups = [
        (ids, mx_rec.sparse_lookup(table, ids, **options)) for table in tables for ids in (batch[:, 2:4], batch[:, 4])
    ]
    loss = sum(build_loss(ids, rows) for ids, rows in lookups)
    train_op = create_optimizer(job.optimizer).minimize(loss, tf.train.create_global_step())
    evaluation_rows = mx_rec.sparse_lookup(
        tables[0], job.examples[rank, :4, :, 2:], is_train=False, serving_default_value=job.policy.default_value
    )
    hooks = [mx_rec.EvictHook(True, evict_step_interval=job.eviction_interval)]
    if depth:
        hooks.append(mx_rec.GraphModifierHook(depth=depth))
    save_options = {}
    if checkpoint_directory:
        save_options = {"checkpoint_dir": checkpoint_directory, "save_checkpoint_steps": 1, "save_summaries_steps": 0}
    with tf.train.MonitoredTrainingSession(hooks=hooks, **save_options) as session:
        session.run(iterator_initializer)
        all_rows = [session.run([lookups[0][1], train_op])[0] for _ in job.examples[rank, first_step:stop_step]]
    with tf.Session() as session:
        all_rows += run_to_end(session, evaluation_rows, max_steps=1)
    return all_rows, [array for table in tables for array in get_local_items(table, rank)]


def _run_reference(job, dim):
    """Returns the trained reference table, and the rows of `run_job` as [step, rank]."""
    module, hyperparameters = OPTIMIZERS[job.optimizer]
    reference = PolicyReferenceTable(build_initial_row(dim), module, job.policy, **hyperparameters)
    all_rows = []
    for step, batches in enumerate(job.examples.swapaxes(0, 1), 1):
        reference.record_accesses([(batch[:, 2:], batch[:, [0, 0, 0]]) for batch in batches], batches[..., 1].ravel())
        all_rows.append(train_reference(reference, [*batches[..., 2:4], *batches[..., 4]])[: len(batches)])
        if step % job.eviction_interval == 0:
            reference.evict()
    all_rows.append(reference.look_up(job.examples[:, :4, :, 2:], is_train=False))
    return reference, all_rows


def assert_job_matches_reference(job, results, tolerance=1e-5, first_step=0):
    """Compares `results`, which holds the result of `run_job` on each rank, with the reference table."""
    for table_index, dim in enumerate(job.dims):
        reference, expected_by_step = _run_reference(job, dim)
        if table_index == 0:
            for (actual, _), expected in zip(results, zip(*expected_by_step[first_step:])):
                assert len(actual) == len(expected)
                for actual_rows, expected_rows in zip(actual, expected):
                    assert_close(actual_rows, expected_rows, tolerance)
        shards = [items[2 * table_index : 2 * table_index + 2] for _, items in results]
        reference.assert_items_match(*shards, tolerance=tolerance)
