"""16-bit lookups and 16-bit rows."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from helpers import (
    build_loss,
    create_iterator,
    create_optimizer,
    create_test_table,
    open_session,
    run_to_end,
)
from plain_serving import run_saved_model
from policy_jobs import get_local_items
from reference import assert_close
from saving import CheckpointModel
from workloads import create_reference, train_reference

import mx_rec
from mx_rec.native.float16 import downcast, upcast
from mx_rec.numerics.rounding import FLOAT16_FORMATS
from mx_rec.optimizers.base import CustomizedOptimizer
from mx_rec.runtime.context import get_runtime
from mx_rec.storage.batch_plan import compute_key_owners

parametrize_float16_dtypes = pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16], ids=lambda dtype: dtype.name)


def round_to_nearest(values, dtype):
    """Rounds `values` to the nearest value of `dtype`, which the cast to bfloat16 of TensorFlow 1.15 does not."""
    values = np.array(values, np.float32)
    if dtype == tf.float16:
        return values.astype(np.float16).astype(np.float32)
    mantissas, exponents = np.frexp(values.astype(np.float64))
    return np.ldexp(np.rint(mantissas * 256) / 256, exponents).astype(np.float32)


@parametrize_float16_dtypes
@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")
def test_float16_conversions_for_all_codes_and_ties_are_exact(dtype):
    float16_format = FLOAT16_FORMATS[dtype.name]
    codes = np.arange(1 << 16).astype(np.uint16)
    decoded = upcast(float16_format, codes, np.empty(codes.size, np.float32))
    expected = codes.view(np.float16) if dtype == tf.float16 else (codes.astype(np.uint32) << 16).view(np.float32)
    np.testing.assert_array_equal(decoded, expected)
    sorted_values = np.sort(decoded[np.isfinite(decoded) & (abs(decoded) > 1e-37)])
    ties = sorted_values[1:] / 2 + sorted_values[:-1] / 2
    values = np.concatenate([sorted_values, ties, *(np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf))])
    values = np.float32([*values[abs(values) > 1e-37], 65519, 65520, 3.4e38, np.inf, np.nan, 1e-9, 0])
    encoded = downcast(float16_format, values, np.empty(values.size, np.uint16))
    np.testing.assert_array_equal(
        upcast(float16_format, encoded, np.empty_like(values)), round_to_nearest(values, dtype)
    )


def train_in_16_bits(rank, batches, optimizer, uses_modifier, options):
    table = create_test_table(19, **options)
    ids, iterator_initializer = create_iterator(batches[:, rank])
    rows = mx_rec.sparse_lookup(table, ids, serving_default_value=7)
    train_op = create_optimizer(optimizer).minimize(build_loss(ids, tf.cast(rows, tf.float32)))
    missing_rows = mx_rec.sparse_lookup(table, [1000, -1], is_train=False, serving_default_value=7)
    if uses_modifier:
        mx_rec.modify_graph_and_start_emb_cache()
    with open_session(iterator_initializer) as session:
        assert rows.dtype == options["value_dtype"] and (session.run(tf.cast(missing_rows, tf.float32)) == 7).all()
        results = run_to_end(session, (tf.cast(rows, tf.float32), train_op))
        return [step_rows for step_rows, _ in results], get_local_items(table, rank)


@pytest.mark.slow(sample_every=3)
@parametrize_float16_dtypes
@pytest.mark.parametrize(
    ("placement", "rank_count", "sharding", "optimizer"),
    [
        ("run_on_ranks", 1, "row", "adam"),
        ("run_on_ranks", 3, "column", "rowwise_adagrad"),
        ("run_on_device_ranks", 1, "row", "rowwise_adagrad"),
        ("run_on_device_ranks", 2, "row", "adagrad"),
    ],
)
def test_training_in_16_bits_is_repeatable_and_near_reference(
    request, tmp_path, dtype, placement, rank_count, sharding, optimizer
):
    batches = np.random.RandomState(0).randint(30, size=(8, rank_count, 12))
    run_job = request.getfixturevalue(placement)
    options = {"value_dtype": dtype, "row_dtype": dtype, "sharding": sharding, "name": f"{dtype.name}_{rank_count}"}
    tier_options = {
        "device_vocabulary_size": 9,
        "host_vocabulary_size": 7,
        "ssd_vocabulary_size": 99,
        "ssd_data_path": tmp_path,
    }

    def train_new_table(rank, uses_modifier):
        return train_in_16_bits(rank, batches, optimizer, uses_modifier, {**options, **tier_options})

    results = run_job(rank_count, train_new_table, False)
    repeated_results = run_job(rank_count, train_new_table, True)
    reference = create_reference(19, optimizer)
    tolerance = 5 * FLOAT16_FORMATS[dtype.name].relative_step
    for step, all_ids in enumerate(batches):
        assert_close([all_rows[step] for all_rows, _ in results], train_reference(reference, all_ids), tolerance)
    reference.assert_items_match(*(items for _, items in results), tolerance=tolerance)
    for (_, (_, rows)), (_, (_, repeated_rows)) in zip(results, repeated_results):
        assert np.array_equal(rows, round_to_nearest(rows, dtype)) and np.array_equal(rows, repeated_rows)


@parametrize_float16_dtypes
@pytest.mark.parametrize(
    ("placement", "is_custom_optimizer"),
    [("run_on_ranks", False), ("run_on_ranks", True), ("run_on_device_ranks", False)],
)
def test_updates_below_the_last_bit_accumulate_by_stochastic_rounding(request, dtype, placement, is_custom_optimizer):
    learning_rate = FLOAT16_FORMATS[dtype.name].relative_step / 20

    def run_gradient_descent(rank):
        class CustomGradientDescent(tf.train.GradientDescentOptimizer, CustomizedOptimizer):
            pass

        table = create_test_table(33, tf.constant_initializer(1.5), row_dtype=dtype)
        if is_custom_optimizer:
            optimizer = CustomGradientDescent(learning_rate)
        else:
            optimizer = mx_rec.gradient_descent.create_hash_optimizer(learning_rate)
        loss = tf.reduce_sum(mx_rec.sparse_lookup(table, tf.range(64)))
        train_op = optimizer.minimize(loss, var_list=[table.variable])
        with open_session() as session:
            run_to_end(session, train_op, max_steps=100)
        return table.items()[1], table.stats()["row_bytes"]

    ((rows, row_bytes),) = request.getfixturevalue(placement)(1, run_gradient_descent)
    applied_step_counts = (1.5 - rows) / learning_rate
    assert abs(applied_step_counts.mean() - 100) < 4 and row_bytes == 64 * 2 * 34
    assert all(35 < applied_step_counts.std(axis).mean() < 52 for axis in (0, 1))  # 43.6 for a binomial distribution


@pytest.mark.all_versions
@parametrize_float16_dtypes
@pytest.mark.parametrize("combiner", [None, "mean"])
def test_lookup_in_16_bits_has_a_16_bit_gradient_and_is_exported(graph, tmp_path, dtype, combiner):
    table = create_test_table(1, tf.ones_initializer(), value_dtype=dtype)
    ids = tf.placeholder(tf.int64, [None, 1])
    rows = mx_rec.sparse_lookup(table, ids, combiner=combiner)
    (gradient,) = tf.gradients(rows, table.variable, tf.cast(tf.fill(tf.shape(rows), 2.0**14), dtype))
    assert rows.dtype == gradient.values.dtype == table.variable.dtype == dtype
    optimizer = mx_rec.gradient_descent.create_hash_optimizer(2.0**-20)
    halved_gradient = tf.IndexedSlices(tf.cast(tf.cast(gradient.values, tf.float32) / 2, dtype), gradient.indices)
    with open_session() as session:
        # The sum of these gradients exceeds the range of a float16.
        session.run(optimizer.apply_gradients([(gradient, table.variable)]), {ids: [[1]] * 8})
        session.run(optimizer.apply_gradients([(halved_gradient, table.variable)]), {ids: [[2]] * 2})
        mx_rec.export_saved_model(session, tmp_path / "export", {"ids": ids}, {"rows": tf.cast(rows, tf.float32)})
    assert table.get([1, 2]).ravel().tolist() == [1 - 1 / 8, 1 - 1 / 64]
    assert run_saved_model(tmp_path / "export", {"ids": [[1], [2]]})["rows"].ravel().tolist() == [1 - 1 / 8, 1 - 1 / 64]


def test_exchange_of_16_bit_values_sends_half_the_bytes(run_on_ranks):
    def measure_sent_bytes(rank, dtype):
        communicator = get_runtime().communicator
        table = create_test_table(64, value_dtype=dtype)
        train_op = create_optimizer().minimize(tf.reduce_sum(mx_rec.sparse_lookup(table, tf.range(200))))
        with open_session() as session:
            session.run(train_op)
            initial_byte_count = communicator.sent_byte_count
            session.run(train_op)
        return communicator.sent_byte_count - initial_byte_count

    # A rank sends the keys and gradients that the other owns, and the rows of the keys that it owns.
    remote_key_counts = np.bincount(compute_key_owners(np.arange(200), 2))[::-1]
    for dtype in (tf.float32, tf.float16):
        assert run_on_ranks(2, measure_sent_bytes, dtype) == (8 * remote_key_counts + 200 * 64 * dtype.size).tolist()


def test_checkpoint_of_16_bit_rows_resumes_exactly_and_converts_precision(initialized, tmp_path):
    def create_model(dtype):
        return CheckpointModel("rowwise_adagrad", row_dtype=dtype)

    model = create_model(tf.bfloat16).train_on_keys([1, 2, 3], [2, 4])
    prefix = model.save(tmp_path)
    saved_contents = model.contents
    assert create_model(tf.float32).restore(prefix).contents == saved_contents
    resumed_model = create_model(tf.bfloat16).restore(prefix)
    assert resumed_model.train_on_keys([1, 5], [2]).contents == model.train_on_keys([1, 5], [2]).contents
    model.table.assign([1], [[1e6, 0, 0]])
    float16_model = create_model(tf.float16)
    prefix = model.save(tmp_path)
    with pytest.raises(ValueError, match="stores float16 values, and cannot hold"):
        float16_model.restore(prefix)
    with pytest.raises(ValueError, match="stores float16 values, and cannot hold"):
        float16_model.table.assign([1], [[1e6, 0, 0]])
