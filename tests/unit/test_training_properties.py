"""Seeded random jobs without a framework, compared with the reference: optimizers, policies, tiers and snapshots."""

import zlib

import numpy as np
import pytest
from grids import parametrize_pairwise
from local_table import LocalTable, LocalTableConfig, build_reference, read_contents
from reference import assert_close
from workloads import EDGE_CASE_KEYS, OPTIMIZERS, POLICIES, generate_examples, train_reference

from mx_rec.native.float16 import downcast, upcast
from mx_rec.numerics.initializers import Distribution, Initializer
from mx_rec.numerics.rounding import FLOAT16_FORMATS
from mx_rec.storage.batch_plan import compute_key_owners

STEP_COUNT = 14
EVICTION_INTERVAL = 3
KEYS = [*range(-1, 25), *EDGE_CASE_KEYS]
SHARDINGS = ["row", "column", "table", "replicated"]
# (host_rows, device_rows). A step has about 13 unique keys, so the small capacities spill within a step.
TIERS = {"host": (0, 0), "ssd": (3, 0), "device": (0, 20), "small_device_and_ssd": (5, 4)}


def build_config(tiers, **options):
    host_rows, device_rows = TIERS[tiers]
    return LocalTableConfig(host_rows=host_rows, device_rows=device_rows, **options)


def generate_steps(config):
    """Returns for each step one array per rank of shape [example, (click, timestamp, *ids)]. Some are empty."""
    seed = zlib.crc32(repr(config).encode())
    examples = generate_examples(seed, 1, STEP_COUNT, 6, KEYS)[0]
    random = np.random.RandomState(seed)
    return [np.split(step, np.sort(random.randint(7, size=config.rank_count - 1))) for step in examples]


def get_ids(batches):
    return [batch[:, 2:].ravel() for batch in batches]


def get_clicks(batches):
    return [batch[:, [0, 0, 0]].ravel() for batch in batches]


def train_table(table, steps, depth=0, stop=None):
    """Trains on steps[table.step : stop], with `depth` batches prefetched. Returns the rows that each step read."""
    all_rows = []
    prefetched_count = table.step
    for batches in steps[table.step : stop]:
        while depth and prefetched_count < min(table.step + depth + 1, len(steps)):
            table.prefetch(get_ids(steps[prefetched_count]), depth)
            prefetched_count += 1
        clicks = get_clicks(batches) if table.policy.beta else None
        timestamps = [batch[:, 1] for batch in batches] if table.policy.has_timestamps else None
        all_rows.append(np.concatenate(table.train(get_ids(batches), clicks, timestamps)))
        if table.step % EVICTION_INTERVAL == 0:
            table.evict()
    return all_rows


def run_job(config, steps, depth=0):
    """Returns the rows that each step and a final evaluation read, and then the table's keys and rows."""
    with LocalTable(config) as table:
        all_rows = train_table(table, steps, depth)
        return [*all_rows, *table.look_up([[*KEYS, 99]] * config.rank_count), *table.get_items()]


def assert_matches_reference(config, steps, results, tolerance=1e-5):
    reference = build_reference(config)
    expected = []
    for step, batches in enumerate(steps, 1):
        reference.record_accesses(zip(get_ids(batches), get_clicks(batches)), np.concatenate(batches)[:, 1])
        expected.append(np.concatenate(train_reference(reference, get_ids(batches))))
        if step % EVICTION_INTERVAL == 0:
            reference.evict()
    expected += [reference.look_up([*KEYS, 99], is_train=False)] * config.rank_count
    assert len(results) == len(expected) + 2
    for actual_rows, expected_rows in zip(results, expected):
        assert_close(actual_rows, expected_rows, tolerance)
    reference.assert_items_match(results[-2:], tolerance=tolerance)


def get_bytes(arrays):
    return [array.tobytes() for array in arrays]


@pytest.mark.all_versions
@parametrize_pairwise(
    optimizer=OPTIMIZERS, policy=POLICIES, tiers=TIERS, sharding=SHARDINGS, rank_count=[1, 2, 3], dim=[1, 3, 16, 21]
)
def test_training_with_any_options_matches_reference(optimizer, policy, tiers, sharding, rank_count, dim):
    config = build_config(tiers, optimizer=optimizer, policy=policy, sharding=sharding, rank_count=rank_count, dim=dim)
    steps = generate_steps(config)
    assert_matches_reference(config, steps, run_job(config, steps))


@parametrize_pairwise(policy=POLICIES, tiers=TIERS, sharding=SHARDINGS, rank_count=[1, 2, 3], depth=[1, 4, 64])
def test_training_with_prefetch_other_capacities_or_other_sharding_is_bit_identical(
    policy, tiers, sharding, rank_count, depth
):
    optimizer = ["adam", "rowwise_adagrad", "ftrl"][(len(policy) + rank_count) % 3]
    config = build_config(tiers, optimizer=optimizer, policy=policy, sharding=sharding, rank_count=rank_count, dim=5)
    baseline = config._replace(sharding="row", host_rows=0, device_rows=100 if config.device_rows else 0)
    steps = generate_steps(config)
    assert get_bytes(run_job(config, steps, depth)) == get_bytes(run_job(baseline, steps))


@parametrize_pairwise(policy=["none", "all_at_once"], tiers=TIERS, rank_count=[1, 3])
def test_prefetch_of_unused_batches_changes_no_contents(policy, tiers, rank_count):
    config = build_config(tiers, policy=policy, rank_count=rank_count)
    steps = generate_steps(config)
    all_contents = []
    for depth in (0, 8):
        with LocalTable(config) as table:
            train_table(table, steps, depth, stop=2)
            all_contents.append([read_contents(storage) for storage in table.storages])
    assert any(all_contents[0]) and all_contents[0] == all_contents[1]


@pytest.mark.all_versions
@parametrize_pairwise(
    format_name=FLOAT16_FORMATS,
    optimizer=["adam", "adagrad", "rowwise_adagrad"],
    sharding=["row", "column"],
    rank_count=[1, 3],
    tiers=["host", "ssd"],
)
def test_training_in_16_bits_is_near_reference_and_repeatable(format_name, optimizer, sharding, rank_count, tiers):
    float16_format = FLOAT16_FORMATS[format_name]
    config = build_config(
        tiers, float16_format=format_name, optimizer=optimizer, sharding=sharding, rank_count=rank_count, dim=19
    )
    steps = generate_steps(config)[:8]
    results = run_job(config, steps)
    assert_matches_reference(config, steps, results, 5 * float16_format.relative_step)
    assert get_bytes(run_job(config._replace(host_rows=0), steps, depth=4)) == get_bytes(results)
    rows = results[-1]
    encoded = downcast(float16_format, rows, np.empty(rows.shape, np.uint16))
    assert np.array_equal(upcast(float16_format, encoded, np.empty_like(rows)), rows)


def copy_snapshot(source, target):
    """Loads every key of `source` into its owner in `target`. Both are sharded by row."""
    for storage in source.storages:
        with storage.pause_tier_movement():
            blocks = [block for _, block in storage.export_blocks()]
        for rank, target_storage in enumerate(target.storages):
            for block in blocks:
                local_block = block.select(compute_key_owners(block.keys, len(target.storages)) == rank)
                target_storage.import_blocks(target_storage.prepare_import(local_block, source.step))
            target_storage.set_counters(storage.get_counters())
    target.step = source.step


def read_all_contents(table):
    return {key: entry for storage in table.storages for key, entry in read_contents(storage).items()}


@parametrize_pairwise(policy=POLICIES, source_tiers=TIERS, target_tiers=TIERS, rank_counts=[(1, 1), (3, 2), (1, 4)])
def test_snapshot_loaded_into_other_tiers_and_ranks_resumes_training(policy, source_tiers, target_tiers, rank_counts):
    optimizer = sorted(OPTIMIZERS)[list(POLICIES).index(policy)]
    source_config = build_config(source_tiers, policy=policy, optimizer=optimizer, rank_count=rank_counts[0])
    config = build_config(target_tiers, policy=policy, optimizer=optimizer, rank_count=rank_counts[1])
    steps = generate_steps(config)
    source_steps = [np.array_split(np.concatenate(batches), rank_counts[0]) for batches in steps]
    with LocalTable(source_config) as source, LocalTable(config) as target:
        all_rows = train_table(source, source_steps, depth=4, stop=7)
        copy_snapshot(source, target)
        assert read_all_contents(target) == read_all_contents(source)
        all_rows += train_table(target, steps)
        results = [*all_rows, *target.look_up([[*KEYS, 99]] * config.rank_count), *target.get_items()]
    assert_matches_reference(config, steps, results)


@parametrize_pairwise(policy=POLICIES, tiers=TIERS, depth=[0, 4])
def test_dirty_keys_applied_to_their_base_equal_full_snapshot(policy, tiers, depth):
    config = build_config(tiers, policy=policy)
    steps = generate_steps(config)
    with LocalTable(config) as table:
        (storage,) = table.storages
        train_table(table, steps[:2])  # the first timestamps replace the clock, which dirty keys cannot record
        contents = read_contents(storage)
        for stop in (4, 5, 6, 9, STEP_COUNT):
            storage.restart_dirty_tracking(stop, storage.write_count)
            train_table(table, steps[:stop], depth)
            table.assign([[100 + stop, 3]], [np.full((2, config.dim), stop)])
            assert storage.get_dirty_key_status() == (stop, True)
            delta = read_contents(storage, only_dirty_keys=True)
            contents = {key: entry for key, entry in {**contents, **delta}.items() if entry is not None}
            assert contents == read_contents(storage)
            assert 104 not in delta or stop == 4 or delta[104] is None


@pytest.mark.parametrize("distribution", [Distribution.UNIFORM, Distribution.NORMAL, Distribution.TRUNCATED_NORMAL])
def test_initial_rows_in_any_order_ranks_sharding_or_tiers_are_bit_identical(distribution):
    keys = np.unique([key for key in KEYS if key != -1])
    random = np.random.RandomState(0)
    results = []
    for rank_count, sharding, tiers in zip([1, 2, 3, 3, 2], ["row", *SHARDINGS], ["host", *TIERS]):
        initializer = Initializer(distribution, (0.0,), 0.1)
        config = build_config(tiers, rank_count=rank_count, sharding=sharding, dim=5, initializer=initializer)
        with LocalTable(config) as table:
            shuffled_keys = random.permutation(keys)
            rows = [table.train(np.array_split(part, rank_count)) for part in np.array_split(shuffled_keys, 3)]
        results.append(np.concatenate([part for step in rows for part in step])[np.argsort(shuffled_keys)])
    assert len(set(get_bytes(results[0]))) == keys.size
    assert len(set(get_bytes(results))) == 1


@parametrize_pairwise(policy=["none", "admission", "lru"], host_rows=[0, 3000], optimizer=["adam", "rowwise_adagrad"])
def test_training_on_large_batches_with_any_thread_count_is_bit_identical(policy, host_rows, optimizer):
    steps = [[step] for step in generate_examples(0, 1, 3, 8000, range(20_000))[0]]
    config = LocalTableConfig(policy=policy, host_rows=host_rows, optimizer=optimizer, dim=16)
    assert get_bytes(run_job(config._replace(thread_count=3), steps)) == get_bytes(run_job(config, steps))
