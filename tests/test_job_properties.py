"""Randomly generated jobs on real ranks, compared with the reference table."""

from typing import NamedTuple

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from grids import parametrize_grid
from helpers import (
    PHASES_WITHOUT_SHRINKING,
    build_loss,
    convert_to_bytes,
    create_iterator,
    create_optimizer,
    create_test_table,
    open_session,
    run_to_end,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_close
from workloads import EDGE_CASE_KEYS, OPTIMIZERS, create_reference, train_reference

import mx_rec

IDS_PER_EXAMPLE = 3
KEYS = st.sampled_from([-1, *EDGE_CASE_KEYS, *range(1, 7)]) | st.integers(-(2**63), 2**63 - 1)
BATCHES = st.lists(st.lists(KEYS, min_size=IDS_PER_EXAMPLE, max_size=IDS_PER_EXAMPLE), max_size=4).map(
    lambda ids: np.array(ids, np.int64).reshape(-1, IDS_PER_EXAMPLE)
)


class JobConfig(NamedTuple):
    optimizer: str
    dim: int
    averages_gradients: bool
    epoch_count: int
    device_rows: int
    training_batches: list  # per rank
    evaluation_batches: list  # per rank


@st.composite
def draw_job(draw, rank_count, optimizer):
    min_batch_count = draw(st.sampled_from([3, 4, 2, 0]))
    training_batches = st.lists(BATCHES, min_size=min_batch_count, max_size=min_batch_count + 2)
    return JobConfig(
        optimizer,
        dim=draw(st.sampled_from([3, 1, 16, 21])),
        averages_gradients=draw(st.booleans()),
        epoch_count=draw(st.integers(1, 2)),
        device_rows=draw(st.sampled_from([24, 1, 2, 12])),
        training_batches=[draw(training_batches) for _ in range(rank_count)],
        evaluation_batches=[draw(st.lists(BATCHES, max_size=3)) for _ in range(rank_count)],
    )


def run_job(rank, job, depth):
    """Trains with two lookups per step, and evaluates after each epoch. A `depth` of None omits the modifier."""
    gradients_op = "sum_gradients_and_div_by_ranksize" if job.averages_gradients else "sum_gradients"
    table = create_test_table(job.dim, all2all_gradients_op=gradients_op, device_vocabulary_size=job.device_rows)
    ids, training_initializer = create_iterator(job.training_batches[rank], (None, IDS_PER_EXAMPLE))
    evaluation_ids, evaluation_initializer = create_iterator(job.evaluation_batches[rank], (None, IDS_PER_EXAMPLE))
    rows = mx_rec.sparse_lookup(table, ids)
    first_rows = mx_rec.sparse_lookup(table, ids[:, 0])
    train_op = create_optimizer(job.optimizer).minimize(build_loss(ids, rows) + build_loss(ids[:, 0], first_rows))
    evaluation_rows = mx_rec.sparse_lookup(table, evaluation_ids, is_train=False)
    if depth:
        mx_rec.modify_graph_and_start_emb_cache(depth=depth)
    all_rows = []
    with open_session() as session:
        for _ in range(job.epoch_count):
            session.run([training_initializer, evaluation_initializer])
            all_rows += [step_rows for step_rows, _ in run_to_end(session, [rows, train_op])]
            all_rows += run_to_end(session, evaluation_rows)
    assert table.size() == len(table.items()[0])
    return all_rows, table.items()


def run_reference(job):
    """Returns the trained reference table, and for each rank the rows that `run_job` is expected to read."""
    reference = create_reference(job.dim, job.optimizer)
    rows_by_rank = [[] for _ in job.training_batches]
    for _ in range(job.epoch_count):
        for batches in zip(*job.training_batches):  # ends with the shortest rank
            all_ids = [*batches, *(ids[:, 0] for ids in batches)]
            gradient_scale = 1 / len(batches) if job.averages_gradients else 1
            for rank_rows, rows in zip(rows_by_rank, train_reference(reference, all_ids, gradient_scale)):
                rank_rows.append(rows)
        for rank_rows, batches in zip(rows_by_rank, job.evaluation_batches):
            rank_rows += [reference.look_up(ids, is_train=False) for ids in batches]
    return reference, rows_by_rank


@pytest.mark.all_versions
@parametrize_grid(
    [("run_on_ranks", 2, "adam"), ("run_on_device_ranks", 1, "ftrl_regularized")],
    placement=["run_on_ranks", "run_on_device_ranks"],
    rank_count=[1, 2, 3],
    optimizer=OPTIMIZERS,
)
@settings(max_examples=2, phases=PHASES_WITHOUT_SHRINKING)
@given(data=st.data())
def test_training_matches_reference_and_prefetch_is_bit_identical(request, placement, rank_count, optimizer, data):
    run_on_ranks = request.getfixturevalue(placement)
    job = data.draw(draw_job(rank_count, optimizer))
    results = run_on_ranks(rank_count, run_job, job, None)
    reference, expected_by_rank = run_reference(job)
    reference.assert_items_match(*(items for _, items in results))
    for (actual, _), expected in zip(results, expected_by_rank):
        assert len(actual) == len(expected)
        for actual_rows, expected_rows in zip(actual, expected):
            assert_close(actual_rows, expected_rows)
    depth = data.draw(st.sampled_from([4, 1, 2, 64]))
    assert convert_to_bytes(run_on_ranks(rank_count, run_job, job, depth)) == convert_to_bytes(results)


def create_initial_rows(rank, name, distribution, keys_by_rank):
    """Inserts keys in the order of `keys_by_rank`, and returns their rows in ascending order of keys."""
    initializer = getattr(tf, f"{distribution}_initializer")()
    table = mx_rec.create_table(tf.int64, 5, name, initializer)
    ids = tf.placeholder(tf.int64, [None])
    rows = mx_rec.sparse_lookup(table, ids, is_grad=False)
    with open_session() as session:
        for batch in np.array_split(np.array(keys_by_rank[rank], np.int64), 3):
            session.run(rows, {ids: batch})
    return table.get(sorted(keys_by_rank[0]))


@parametrize_grid(
    [("truncated_normal",)], distribution=["random_uniform", "random_normal", "truncated_normal", "variance_scaling"]
)
@settings(max_examples=3, phases=PHASES_WITHOUT_SHRINKING)
@given(data=st.data(), keys=st.sets(KEYS.filter(lambda key: key != -1), min_size=1), uuid=st.uuids())
def test_initial_rows_for_any_order_rank_count_and_placement_are_bit_identical(
    run_on_ranks, run_on_device_ranks, distribution, data, keys, uuid
):
    name = distribution + uuid.hex
    results = []
    for rank_count in (1, 2, 3):
        keys_by_rank = [data.draw(st.permutations(sorted(keys))) for _ in range(rank_count)]
        results += run_on_ranks(rank_count, create_initial_rows, name, distribution, keys_by_rank)
    results += run_on_device_ranks(3, create_initial_rows, name, distribution, keys_by_rank)
    assert len({row.tobytes() for row in results[0]}) == len(keys)
    assert len({rows.tobytes() for rows in results}) == 1


@parametrize_grid(
    [("run_on_ranks", 2), ("run_on_device_ranks", 1)],
    placement=["run_on_ranks", "run_on_device_ranks"],
    rank_count=[1, 2, 3],
)
def test_prefetch_of_unused_batches_changes_no_items(request, placement, rank_count):
    def build_batches(rank):
        return [np.arange(4) + 10 * step + rank for step in range(9)]

    def train_two_steps(rank):
        table = create_test_table()
        ids, iterator_initializer = create_iterator(build_batches(rank))
        train_op = create_optimizer().minimize(build_loss(ids, mx_rec.sparse_lookup(table, ids)))
        mx_rec.modify_graph_and_start_emb_cache(depth=8)
        with open_session(iterator_initializer) as session:
            session.run(train_op)
            session.run(train_op)
        return table.items()

    reference = create_reference()
    for step in range(2):
        train_reference(reference, [build_batches(rank)[step] for rank in range(rank_count)])
    reference.assert_items_match(*request.getfixturevalue(placement)(rank_count, train_two_steps))
