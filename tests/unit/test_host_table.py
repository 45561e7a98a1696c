"""`HostTable` by itself, at sizes that split the index, chain its buckets and use several threads."""

import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_close

from mx_rec.native.thread_pool import ThreadPool
from mx_rec.numerics.initializers import Distribution, Initializer
from mx_rec.numerics.update_rules import ADAGRAD, FTRL
from mx_rec.storage.base import StorageLayout
from mx_rec.storage.batch_plan import AccessMode, compute_key_owners
from mx_rec.storage.errors import KernelError
from mx_rec.storage.host.table import HostTable
from mx_rec.storage.kernel_set import KernelId

pytestmark = pytest.mark.all_versions

ONE_THREAD = ThreadPool(1)
THREE_THREADS = ThreadPool(3)
NORMAL = Initializer(Distribution.NORMAL, (0.0,), 0.1)


def create_host_table(dim, thread_pool=ONE_THREAD, owner_count=1, seed=0):
    return HostTable("items", StorageLayout.from_dim(dim, owner_count), NORMAL, thread_pool, seed)


@settings(max_examples=30)
@given(
    batch_sizes=st.lists(st.integers(0, 30_000), min_size=1, max_size=5),
    key_stride=st.sampled_from([1, -3, 2**20, 2**32, 2**47, 0x1234567891234567]),
    key_count=st.sampled_from([10, 5000, 60_000]),
)
def test_assign_rows_while_the_index_grows_keeps_every_row(batch_sizes, key_stride, key_count):
    table = create_host_table(2)
    random = np.random.RandomState(0)
    expected_rows = {}
    for batch_index, batch_size in enumerate(batch_sizes):
        key_indices = random.randint(key_count, size=batch_size)
        rows = np.stack([key_indices, np.full(batch_size, batch_index)], 1).astype(np.float32)
        table.assign_rows(key_indices * key_stride, rows)
        expected_rows.update(zip((key_indices * key_stride).tolist(), rows.tolist()))
    keys = np.arange(key_count + 5) * key_stride
    actual_rows = table.gather_rows(table.prepare_batch(keys), AccessMode.EVALUATE)
    assert actual_rows.tolist() == [expected_rows.get(key, [0, 0]) for key in keys.tolist()]
    assert sorted(table.list_keys().tolist()) == sorted(expected_rows)


@given(ids=st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(-3, 9)), owner_count=st.integers(1, 5))
def test_prepare_batch_with_routing_lists_each_key_once_under_its_owner(ids, owner_count):
    table = create_host_table(1, owner_count=owner_count)
    plan = table.prepare_batch(np.array(ids, np.int64), is_routed=True)
    unique_keys = np.array([key for key in dict.fromkeys(ids) if key != -1], np.int64)
    key_owners = compute_key_owners(unique_keys, owner_count)
    for owner, (start, stop) in enumerate(zip(plan.owner_offsets, plan.owner_offsets[1:])):
        assert plan.keys[start:stop].tolist() == unique_keys[key_owners == owner].tolist()
    key_indices = table.expand_rows(plan, np.arange(1, unique_keys.size + 1, dtype=np.float32))
    assert [[-1, *plan.keys.tolist()][int(index)] for index in key_indices[:, 0]] == ids


@pytest.mark.parametrize(("dim", "id_count"), [(1, 300_000), (17, 40_000), (64, 40_000), (1280, 2000)])
def test_apply_gradients_on_large_batches_matches_numpy_for_any_thread_count(dim, id_count):
    random = np.random.RandomState(0)
    ids = random.zipf(1.2, id_count) % 50_000
    gradients = (random.standard_normal((id_count, dim)) / 100).astype(np.float32)
    results = []
    for thread_pool in (ONE_THREAD, THREE_THREADS):
        table = create_host_table(dim, thread_pool)
        table.register_update_rule(ADAGRAD, [0.5])
        plan = table.prepare_batch(ids)
        initial_rows = table.gather_rows(plan, AccessMode.TRAIN)
        table.apply_gradients(plan, gradients, ADAGRAD, np.array([1, 0.1, 0], np.float32))
        results.append(table.gather_rows(plan, AccessMode.EVALUATE))
    key_indices = np.unique(ids, return_inverse=True)[1]
    sums = np.zeros((key_indices.max() + 1, dim))
    np.add.at(sums, key_indices, gradients)
    assert_close(results[0], initial_rows - (0.1 * sums / np.sqrt(0.5 + sums**2))[key_indices])
    assert np.array_equal(*results)


def test_prepare_batch_while_the_table_grows_gives_valid_plans():
    table = create_host_table(4, THREE_THREADS)
    batches = [np.arange(20_000) + 5000 * index for index in range(40)]
    plans = []
    prepare_thread = threading.Thread(target=lambda: plans.extend(map(table.prepare_batch, reversed(batches))))
    prepare_thread.start()
    expected = [table.gather_rows(table.prepare_batch(ids), AccessMode.TRAIN) for ids in batches]
    prepare_thread.join()
    assert np.array_equal([table.gather_rows(plan, AccessMode.TRAIN) for plan in reversed(plans)], expected)
    assert table.row_count == batches[-1][-1] + 1


def test_gather_rows_with_a_plan_of_another_table_or_after_close_raises():
    table = create_host_table(1)
    other_table = create_host_table(1, seed=1)
    plan = table.prepare_batch(np.arange(3))
    with pytest.raises(KernelError, match="not a batch plan of this table"):
        other_table.gather_rows(plan, AccessMode.TRAIN)
    table.close()
    with pytest.raises(KernelError, match="after terminate_config_initializer"):
        table.gather_rows(plan, AccessMode.TRAIN)


def test_apply_gradients_with_an_unregistered_rule_raises():
    table = create_host_table(1)
    with pytest.raises(ValueError, match="call register_update_rule for 'ftrl'"):
        table.apply_gradients(table.prepare_batch(np.arange(3)), np.ones(3, np.float32), FTRL, np.ones(6, np.float32))


def test_prepare_kernel_with_too_many_ids_raises_before_reading_any():
    ids = np.broadcast_to(np.int64(1), 2**31)
    with pytest.raises(KernelError, match=f"got {2**31} ids in one lookup; the limit is {2**31 - 2}"):
        create_host_table(1).kernels.run(KernelId.PREPARE_BATCH, [ids, np.zeros(1, np.int64)])
