"""The SSD tier and the device cache, at sizes that fill segments and replace entries."""

import numpy as np
from grids import parametrize_pairwise
from local_table import LocalTable, LocalTableConfig
from reference import assert_close
from workloads import create_reference, train_reference

from mx_rec.storage.batch_plan import AccessMode

# Keys that return one to three steps later, with all-hit and all-miss batches, and then random ones.
BATCHES = [np.arange(40) + 40 * group for group in (0, 0, 1, 0, 2, 3, 1, 0, 4, 5, 6, 4, 2)]
BATCHES += list(np.random.RandomState(0).randint(300, size=(25, 80)))


def train_with_prefetch(table, batches, depth):
    """Yields each batch after its step."""
    steps = [np.array_split(ids, table.config.rank_count) for ids in batches]
    for all_ids in steps[:depth]:
        table.prefetch(all_ids, depth)
    for index, all_ids in enumerate(steps):
        if depth and index + depth < len(steps):
            table.prefetch(steps[index + depth], depth)
        table.train(all_ids)
        yield batches[index]


@parametrize_pairwise(device_rows=[0, 2, 40, 100], host_rows=[1, 60], dim=[3, 1280], depth=[0, 64], rank_count=[1, 2])
def test_tiers_with_returning_keys_keep_rows_and_state(device_rows, host_rows, dim, depth, rank_count):
    config = LocalTableConfig(rank_count, dim=dim, host_rows=host_rows, device_rows=device_rows)
    reference = create_reference(dim)
    with LocalTable(config) as table:
        for ids in train_with_prefetch(table, BATCHES, depth):
            train_reference(reference, [ids])
        for storage in table.storages:
            stats = storage.get_stats()
            assert stats["rows_on_ssd"] > 50 and (dim == 3 or stats["ssd_bytes"])
            assert stats["rows_on_device"] == device_rows
        reference.assert_items_match(table.get_items())


@parametrize_pairwise(device_rows=[30, 200], depth=[0, 1, 4], rank_count=[1, 2])
def test_device_cache_with_get_and_assign_between_steps_matches_reference(device_rows, depth, rank_count):
    reference = create_reference()
    with LocalTable(LocalTableConfig(rank_count, device_rows=device_rows)) as table:
        for ids, next_ids in zip(train_with_prefetch(table, BATCHES, depth), BATCHES[1:] + BATCHES[:1]):
            train_reference(reference, [ids])
            rows = table.look_up([range(300)] * rank_count, AccessMode.INSPECT)[-1]
            assert_close(rows, reference.look_up(range(300), is_train=False))
            assigned_rows = np.cos(next_ids[:9, None] + [0, 1, 2])
            table.assign([next_ids[:9]] * rank_count, [assigned_rows] * rank_count)
            reference.assign(next_ids[:9], assigned_rows)
        reference.assert_items_match(table.get_items())


def test_ssd_tier_under_random_access_is_bit_identical_and_bounds_its_files():
    batches = np.random.RandomState(0).randint(50_000, size=(60, 10_000))
    file_sizes = []
    config = LocalTableConfig(dim=16)
    with LocalTable(config._replace(host_rows=15_000)) as tiered, LocalTable(config) as in_memory:
        (storage,) = tiered.storages
        for ids in train_with_prefetch(tiered, batches, 4):
            in_memory.train([ids])
            file_sizes.append(storage.get_stats()["ssd_bytes"])
        assert np.array_equal(tiered.get_items()[1], in_memory.get_items()[1])
        value_bytes = 3 * 16 * 4
        assert storage.get_stats()["row_bytes"] <= 15_000 * value_bytes
        assert file_sizes[-1] <= 1.05 * file_sizes[40] < 3 * 50_000 * value_bytes
