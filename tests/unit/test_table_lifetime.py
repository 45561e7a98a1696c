"""Listing a host table that grows, clearing it, resetting it and closing it."""

import gc
import os
import tracemalloc

import numpy as np
import pytest

from mx_rec.config import PolicyConfig
from mx_rec.native.thread_pool import ThreadPool
from mx_rec.numerics.initializers import Distribution, Initializer
from mx_rec.storage.base import StorageLayout
from mx_rec.storage.batch_plan import AccessMode
from mx_rec.storage.errors import KernelError
from mx_rec.storage.host.ssd_tier import SsdConfig
from mx_rec.storage.host.table import HostTable
from mx_rec.storage.kernel_set import EMPTY

THREAD_POOL = ThreadPool(1)


def create_host_table(**options):
    initializer = Initializer(Distribution.NORMAL, (0.0,), 0.1)
    return HostTable("items", StorageLayout.from_dim(1), initializer, THREAD_POOL, **options)


def assign_range(table, start, stop):
    table.assign_rows(np.arange(start, stop), np.zeros((stop - start, 1), np.float32))


@pytest.mark.parametrize("added_per_block", [10_000, 150_000])
def test_iterate_index_while_the_index_grows_lists_each_key_once(added_per_block):
    table = create_host_table()
    assign_range(table, 0, 150_000)
    blocks = []
    for keys, _ in table.context.iterate_index():
        blocks.append(keys)
        if len(blocks) < 4:
            assign_range(table, table.row_count, table.row_count + added_per_block)
    listed_keys = np.sort(np.concatenate(blocks))
    assert len(blocks) > 2 and np.diff(listed_keys).all()
    assert np.array_equal(listed_keys[:150_000], np.arange(150_000))


def test_clear_with_a_bloom_filter_zeroes_the_filter():
    table = create_host_table(policy=PolicyConfig(admission_threshold=3, bloom_filter_keys=100))
    table.record_accesses(table.prepare_batch(np.arange(10)), EMPTY, EMPTY, EMPTY, 0)
    assert table.bloom_filter.get_state().words.any()
    table.clear()
    key_count, words = table.bloom_filter.get_state()
    assert not words.any() and key_count == 0


def test_reset_after_training_restores_counters_and_threshold():
    table = create_host_table(policy=PolicyConfig(admission_threshold=1))
    initial_counters = table.get_counters()
    plan = table.prepare_batch(np.arange(10))
    table.record_accesses(plan, EMPTY, EMPTY, EMPTY, 0)
    table.gather_rows(plan, AccessMode.TRAIN)
    table.key_metadata.set_threshold(5)
    table.set_counters(table.get_counters()._replace(seed=7))
    assert table.row_count == 10 and table.get_counters().step_count == 1
    table.reset()
    assert table.row_count == 0 and table.get_stats()["hit_rate"] is None
    assert table.get_counters() == initial_counters
    assert table.key_metadata.policy.admission_threshold == 1 and not table.key_metadata.threshold_history


def test_close_with_a_bloom_filter_and_an_ssd_tier_frees_both(tmp_path):
    def create_closed_table():
        policy = PolicyConfig(admission_threshold=3, bloom_filter_keys=10**6)
        table = create_host_table(policy=policy, ssd_config=SsdConfig(10, [str(tmp_path)]))
        table.close()
        table.close()
        return table

    create_closed_table()  # loads the kernels
    gc.collect()
    descriptor_count = len(os.listdir("/proc/self/fd"))
    tracemalloc.start()
    try:
        table = create_closed_table()
        assert tracemalloc.get_traced_memory()[0] < 100_000
    finally:
        tracemalloc.stop()
    assert len(os.listdir("/proc/self/fd")) == descriptor_count
    with pytest.raises(KernelError):
        table.prepare_batch(np.arange(3))
