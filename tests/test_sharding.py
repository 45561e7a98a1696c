"""Every sharding gives the same results as sharding by row."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from helpers import (
    build_loss,
    build_training,
    convert_to_bytes,
    create_iterator,
    create_test_table,
    open_session,
    run_to_end,
)
from plain_serving import run_saved_model
from policy_jobs import JobConfig, assert_job_matches_reference, get_local_items, run_job
from saving import CheckpointModel
from workloads import EDGE_CASE_KEYS, POLICIES, capture_log, generate_examples

import mx_rec
from mx_rec.storage.batch_plan import compute_key_owners
from mx_rec.tf.optimizers.base import CustomizedOptimizer

SHARDINGS = ("column", "table", "replicated", "auto", "row")
KEYS = [*range(-1, 25), *EDGE_CASE_KEYS]


@pytest.mark.slow
@pytest.mark.parametrize(("index", "policy"), enumerate(POLICIES))
def test_mixed_shardings_match_reference_and_row_sharding_bitwise(run_on_ranks, run_on_device_ranks, index, policy):
    rank_count = 2 + index % 2
    run_ranks = run_on_device_ranks if index % 4 > 1 else run_on_ranks
    optimizer = ("adam", "rowwise_adagrad", "adamw")[index % 3]
    shardings = (SHARDINGS * 3)[index : index + 4]
    examples = generate_examples(index, rank_count, 14, 6 // rank_count, KEYS)
    job = JobConfig(POLICIES[policy], optimizer, (5, 2, 19, 1), 3, 0, examples, device_rows=20)
    results = run_ranks(rank_count, run_job, job._replace(shardings=shardings, host_rows=index % 3 * 4), index % 5)
    assert_job_matches_reference(job, results)
    # On TensorFlow 1.15 the last bit of a built-in square root depends on the value's position in the tensor.
    if run_ranks is run_on_ranks or not tf.__version__.startswith("1."):
        assert convert_to_bytes(results) == convert_to_bytes(run_ranks(rank_count, run_job, job, None))


@pytest.mark.slow
@pytest.mark.parametrize("is_incremental", [False, True])
def test_job_resumed_with_other_shardings_matches_reference(run_on_ranks, run_on_new_ranks, tmp_path, is_incremental):
    examples = generate_examples(1, 3, 8, 2, KEYS)
    name = f"resharded_{is_incremental}"
    job = JobConfig(POLICIES["all_at_once"], "rowwise_adagrad", (5, 2, 4, 3), 3, 5, examples, name=name)
    run_on_ranks(3, run_job, job._replace(shardings=SHARDINGS[:4]), 2, 0, 4, str(tmp_path), is_incremental)
    results = run_on_new_ranks(3, run_job, job._replace(shardings=SHARDINGS[:0:-1]), 2, 4, None, str(tmp_path))
    assert_job_matches_reference(job, results, first_step=4)


@pytest.mark.parametrize("uses_modifier", [False, True])
def test_every_sharding_supports_get_assign_and_uneven_evaluation(run_on_ranks, uses_modifier):
    def assign_and_evaluate(rank):
        tables = [create_test_table(2, sharding=sharding, device_vocabulary_size=10) for sharding in SHARDINGS]
        ids, initializer = create_iterator([[7, 9, step][: 4 - rank + step] for step in range(rank)])
        for table in tables:
            table.assign([rank, 7], [[rank + 1, 0], [rank, 5]])
        rows = [mx_rec.sparse_lookup(table, ids, is_train=False, serving_default_value=-1) for table in tables]
        if uses_modifier:
            mx_rec.modify_graph_and_start_emb_cache()
        with open_session(initializer) as session:
            steps = run_to_end(session, rows)
        return [
            ([step[index].tolist() for step in steps], table.get(2 - rank).tolist())
            for index, table in enumerate(tables)
        ]

    row_7 = [2, 5]
    default_row = [-1, -1]
    expected_by_rank = [
        ([], [3, 0]),
        ([[row_7, default_row, [1, 0]]], [2, 0]),
        ([[row_7, default_row], [row_7, default_row, [2, 0]]], [1, 0]),
    ]
    assert run_on_ranks(3, assign_and_evaluate) == [[expected] * len(SHARDINGS) for expected in expected_by_rank]


def merge_rank_contents(contents_by_rank, sharding):
    """Returns each key's metadata and whole vectors, and checks how many ranks store the key."""
    parts_by_key = {}
    for contents in contents_by_rank:
        for key, (metadata, values) in contents.items():
            parts_by_key.setdefault(key, []).append((metadata, np.reshape(values, (3, len(values) // 3))))
    column_part_count = 2 if sharding == "column" else 1
    holder_count = len(contents_by_rank) if sharding == "replicated" else column_part_count
    assert {len(parts) for parts in parts_by_key.values()} <= {holder_count}
    return {
        key: (parts[0][0], np.hstack([vectors for _, vectors in parts[:column_part_count]]).tolist())
        for key, parts in parts_by_key.items()
    }


@pytest.mark.parametrize("save_delta", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_checkpoint_restores_across_shardings_and_rank_counts(run_on_ranks, tmp_path, save_delta):
    def restore_train_and_save(rank, step, sharding):
        model = CheckpointModel(thresholds={"access_threshold": 2}, sharding=sharding, dim=2)
        if step:
            model.restore(tmp_path / f"model-{step - 1}")
        restored_contents = model.contents
        model.save(tmp_path, 100 + step, is_incremental_checkpoint=True)
        model.train_on_keys(*np.random.RandomState(rank + step).randint(-30, 30, (2, 20)))
        model.save(tmp_path, step, save_delta=save_delta)
        return restored_contents, model.contents

    saved = {}
    jobs = [
        (3, "row"),
        (3, "column"),
        (3, "row"),
        (3, "table"),
        (3, "row"),
        (2, "replicated"),
        (2, "column"),
        (1, "row"),
    ]
    for step, (rank_count, sharding) in enumerate(jobs):
        restored, trained = zip(*run_on_ranks(rank_count, restore_train_and_save, step, sharding))
        assert merge_rank_contents(restored, sharding) == saved
        if sharding == "row":
            for rank, contents in enumerate(restored):
                assert (compute_key_owners(np.array(list(contents), np.int64), rank_count) == rank).all()
        saved = merge_rank_contents(trained, sharding)
    assert len(saved) > 50


def test_bloom_filter_restores_across_single_owner_shardings(run_on_ranks, tmp_path):
    def look_up_key_once(rank, sharding, should_restore):
        model = CheckpointModel(thresholds={"access_threshold": 2}, sharding=sharding, policy=mx_rec.BloomFilter(100))
        if should_restore:
            model.restore(tmp_path / "model")
        model.train_on_keys([5] if rank == 0 else []).save(tmp_path)
        return model.table.size()

    assert run_on_ranks(3, look_up_key_once, "table", False) == [0, 0, 0]
    assert run_on_ranks(2, look_up_key_once, "column", True) == [1, 1]


@pytest.mark.parametrize("sharding", SHARDINGS[:3])
def test_export_contains_each_key_once(run_on_ranks, tmp_path, sharding):
    def train_and_export(rank):
        model = CheckpointModel(sharding=sharding, dim=2).train_on_keys([rank, 5])
        mx_rec.export_saved_model(model.session, tmp_path / "export", {"ids": model.ids}, {"rows": model.rows})
        return model.table.get([0, 1, 2, 5, 6])

    expected = run_on_ranks(3, train_and_export)[0]
    assert expected[:4].all()
    assert np.array_equal(run_saved_model(tmp_path / "export", {"ids": [0, 1, 2, 5, 6]})["rows"], expected)
    assert [5, 2] in [shape for _, shape in tf.train.list_variables(str(tmp_path / "export/variables/variables"))]


@pytest.mark.slow
def test_custom_optimizer_receives_whole_rows_under_any_sharding(run_on_ranks):
    def train_table(rank, sharding):
        class NormalizedMomentum(tf.train.MomentumOptimizer, CustomizedOptimizer):
            def _resource_apply_sparse(self, gradient, variable, indices):
                norms = tf.norm(tf.gather(variable, indices) + gradient, axis=1, keepdims=True)
                return super()._resource_apply_sparse(gradient / norms, variable, indices)

        table = create_test_table(2, sharding=sharding)
        ids, initializer = create_iterator([[rank, 5, 5], [5] * rank])
        loss = build_loss(ids, mx_rec.sparse_lookup(table, ids))
        train_op = NormalizedMomentum(0.1, 0.9).minimize(loss, var_list=[table.variable])
        with open_session(initializer) as session:
            run_to_end(session, train_op)
        return [], get_local_items(table, rank)

    results = [convert_to_bytes(run_on_ranks(3, train_table, sharding)) for sharding in ("column", "table", "row")]
    assert results[0] == results[1] == results[2]


def test_auto_sharding_balances_around_fixed_tables_and_logs_plan(run_on_ranks):
    def place_tables(rank):
        sizes = {"device_vocabulary_size": 10**9, "ids_per_batch": 10**5 * (1 + rank)}
        tables = [create_test_table(8, sharding=sharding, **sizes) for sharding in ("table", "auto", "auto", "auto")]
        assert [table.holders for table in tables] == [()] * 4 and "0 rows" in repr(tables[0])
        with capture_log() as log:
            mx_rec.sparse_lookup(tables[0], [1])
        return [(table.sharding, table.holders) for table in tables], [table.table_name for table in tables], log

    (placements, table_names, (plan,)), *other_results = run_on_ranks(4, place_tables)
    assert all(result == (placements, table_names, []) for result in other_results)
    assert {sharding for sharding, _ in placements} == {"table"} and len(set(placements)) == 4
    assert all(f"{name} " in plan for name in table_names) and "max per rank" in plan


@pytest.mark.parametrize(
    ("get_options", "message"),
    [
        (lambda rank: {"dim": 3 + rank // 2}, r"the dim of table '\w+' is 3 on rank 0 and 4 on rank 2"),
        (lambda rank: {"sharding": "row" if rank else "column"}, "the sharding of .* is column on rank 0 and row on"),
        (lambda rank: {"name": f"only_{min(rank, 1)}"}, r"only rank 0 has \['only_0'\] and rank 1 has \['only_1'\]"),
        (lambda rank: {"sharding": "table", "padding_keys": [rank]}, r"padding_keys .* is \(0,\) on rank 0"),
    ],
)
def test_tables_that_differ_between_ranks_raise_with_difference(run_on_new_ranks, get_options, message):
    def train_mismatched_table(rank):
        with pytest.raises((ValueError, tf.errors.FailedPreconditionError), match=message):
            _, train_op = build_training(create_test_table(**get_options(rank)), tf.constant([1], tf.int64))
            with open_session() as session:
                session.run(train_op)
        return create_test_table().get([1]).sum()

    assert run_on_new_ranks(3, train_mismatched_table) == [0] * 3
