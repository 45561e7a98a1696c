"""The kernels that pool rows over bags and distribute the bags' gradients, against NumPy."""

import numpy as np
import pytest
from grids import parametrize_pairwise
from local_table import get_thread_pool, sum_gradients
from reference import assert_close, sum_by_key
from workloads import EDGE_CASE_KEYS

from mx_rec.numerics.initializers import Distribution, Initializer
from mx_rec.numerics.update_rules import ASSIGN
from mx_rec.storage.base import StorageLayout
from mx_rec.storage.batch_plan import AccessMode, BatchPlan, OutputFormat, compute_plan_size
from mx_rec.storage.errors import KernelError
from mx_rec.storage.host.table import HostTable
from mx_rec.storage.kernel_set import EMPTY, KernelFeature, KernelId, build_prepare_options


def create_host_table(dim, thread_count=1):
    initializer = Initializer(Distribution.NORMAL, (0.0,), 0.1)
    table = HostTable("bags", StorageLayout.from_dim(dim), initializer, get_thread_pool(thread_count))
    table.kernels.enable_feature(KernelFeature.POOLING)
    table.kernels.enable_feature(KernelFeature.SCALED_SUM)
    return table


def prepare_bags(table, ids, row_splits, is_sorted=True):
    bag_count = row_splits.size - 1
    buffer = np.empty(compute_plan_size(ids.size, 1, bag_count), np.int64)
    options = build_prepare_options(is_routed=False, is_sorted=is_sorted)
    table.kernels.run(KernelId.PREPARE_BATCH, [ids, options, row_splits, np.array([bag_count])], buffer)
    return BatchPlan(buffer)


def run_kernel(table, kernel_id, inputs, shape):
    output = np.full(shape, np.nan, np.float32)
    table.kernels.run(kernel_id, inputs, output)
    return output


@pytest.mark.all_versions
@parametrize_pairwise(dim=[1, 3, 16, 41], bag_count=[1, 7, 3000], is_weighted=[False, True], thread_count=[1, 3])
def test_pooling_with_empty_bags_and_absent_ids_matches_numpy(dim, bag_count, is_weighted, thread_count):
    random = np.random.RandomState(dim + bag_count)
    row_splits = np.cumsum([0, *random.randint(7, size=bag_count)])
    ids = random.choice([-1] * 4 + EDGE_CASE_KEYS + [*range(bag_count * 3)], row_splits[-1])
    bag_indices = np.repeat(np.arange(bag_count), np.diff(row_splits))
    weights = np.float32(random.uniform(0.5, 2, ids.size) if is_weighted else np.ones(ids.size))
    table = create_host_table(dim, thread_count)
    plan = prepare_bags(table, ids, row_splits)

    sums = table.gather_rows(plan, AccessMode.TRAIN, np.empty((bag_count, dim), np.float32))
    rows = table.gather_rows(table.prepare_batch(ids), AccessMode.INSPECT)
    rows_by_key = table.gather_rows(table.prepare_batch(plan.keys), AccessMode.INSPECT)
    if is_weighted:
        inputs = [plan.buffer, np.array([AccessMode.EXPAND, OutputFormat.FLOAT32]), EMPTY, rows_by_key, weights]
        sums = run_kernel(table, KernelId.GATHER_ROWS, inputs, sums.shape)
    expected_sums = np.zeros((bag_count, dim))
    np.add.at(expected_sums, bag_indices, rows * weights[:, None])
    assert rows[ids != -1].all()
    assert_close(sums, expected_sums)

    bag_sizes = run_kernel(table, KernelId.BAG_SIZES, [plan.buffer], bag_count)
    assert np.array_equal(bag_sizes, np.maximum(np.bincount(bag_indices[ids != -1], minlength=bag_count), 1))

    gradients = np.float32(random.standard_normal((bag_count, dim)))
    expected = sum_by_key([(ids, gradients[bag_indices] * weights[:, None])])
    actual = sum_gradients(table, plan, gradients, weights if is_weighted else None)
    assert_close(actual, np.reshape([expected[key] for key in plan.keys.tolist()], (-1, dim)))
    weight_gradients = run_kernel(table, KernelId.WEIGHT_GRADIENTS, [plan.buffer, rows_by_key, gradients], ids.size)
    assert_close(weight_gradients, (rows * gradients[bag_indices]).sum(1))


@pytest.mark.parametrize("length", [256, 257, 513, 1_000_000])
def test_pooling_of_a_long_bag_has_a_small_rounding_error(length):
    random = np.random.RandomState(0)
    table = create_host_table(3)
    rows = np.float32(random.uniform(1, 2, (50, 3)))
    table.register_update_rule(ASSIGN)
    table.apply_gradients(table.prepare_batch(np.arange(50)), rows, ASSIGN, np.ones(1, np.float32))
    ids = random.randint(50, size=length + 2)
    plan = prepare_bags(table, ids, np.array([0, length, length + 2]))
    sums = table.gather_rows(plan, AccessMode.EVALUATE, np.empty((2, 3), np.float32))
    expected = [part.sum(0, np.float64) for part in np.split(rows[ids], [length])]
    np.testing.assert_allclose(sums, expected, rtol=2e-6)


def test_unsorted_plan_pools_like_a_sorted_one_and_is_refused_for_gradients():
    table = create_host_table(2)
    ids = np.array([5, -1, 7, 5, -1, -1, 9])
    plans = [prepare_bags(table, ids, np.array([0, 4, 4, 6, 7]), is_sorted) for is_sorted in (True, False)]
    sums = [table.gather_rows(plan, AccessMode.TRAIN, np.empty((4, 2), np.float32)) for plan in plans]
    assert np.array_equal(*sums) and sums[0][0].all()
    assert run_kernel(table, KernelId.BAG_SIZES, [plans[1].buffer], 4).tolist() == [3, 1, 1, 1]
    with pytest.raises(KernelError, match="not a batch plan of this table"):
        sum_gradients(table, plans[1], np.ones((4, 2)))


@pytest.mark.parametrize("row_splits", [[1, 3], [0, 2], [0, 4], [0, 2, 1, 3], [0, -1, 3]])
def test_prepare_with_invalid_row_splits_raises(row_splits):
    with pytest.raises(KernelError, match=r"row.splits"):
        prepare_bags(create_host_table(1), np.arange(3), np.array(row_splits))
