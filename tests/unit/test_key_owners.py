"""The key hash, and what is derived from it: owners, rounding seeds and the lines of the Bloom filter."""

import numpy as np
import pytest

from mx_rec.config import PolicyConfig
from mx_rec.native.thread_pool import ThreadPool
from mx_rec.numerics.initializers import Distribution, Initializer, generate_uniform_noise
from mx_rec.numerics.math_ops import NumpyMathOps
from mx_rec.numerics.rounding import BFLOAT16, round_stochastically
from mx_rec.numerics.update_rules import GRADIENT_DESCENT
from mx_rec.storage.base import StorageLayout
from mx_rec.storage.batch_plan import AccessMode, compute_key_owners
from mx_rec.storage.blocks import FilterShard, SavedFilter
from mx_rec.storage.host.table import HostTable
from mx_rec.storage.host.values import compute_rounding_seeds
from mx_rec.storage.kernel_set import EMPTY

THREAD_POOL = ThreadPool(1)
KEY_COUNT = 40_000
KEY_PATTERNS = {
    "consecutive": np.arange(KEY_COUNT),
    "negative": -2 - np.arange(KEY_COUNT),
    "multiples_of_840": 840 * np.arange(KEY_COUNT),
    "high_bits": np.arange(KEY_COUNT) << 47,
    "snowflake": np.random.RandomState(0).randint(2**40, size=KEY_COUNT) << 22,
}


def create_table(owner_count=1, filter_keys=0):
    policy = PolicyConfig(admission_threshold=3, bloom_filter_keys=filter_keys) if filter_keys else None
    initializer = Initializer(Distribution.NORMAL, (0.0,), 0.1)
    return HostTable("items", StorageLayout.from_dim(1, owner_count), initializer, THREAD_POOL, policy=policy)


def create_shards(owner_count, filter_keys):
    return [create_table(owner_count, filter_keys) for _ in range(owner_count)]


def count_keys(shards, keys):
    """Counts each key once on its owner. Returns the keys that have left the filter and have metadata."""
    keys_with_metadata = set()
    for owner, table in enumerate(shards):
        plan = table.prepare_batch(keys[compute_key_owners(keys, len(shards)) == owner])
        table.record_accesses(plan, EMPTY, EMPTY, EMPTY, 0)
        for _, block in table.export_blocks():
            keys_with_metadata.update(block.keys.tolist())
    return keys_with_metadata


def copy_filters(sources, targets):
    """Merges the filters of `sources` into `targets`, in blocks whose size is not a multiple of a line."""
    for owner, target in enumerate(targets):
        saved_filters = []
        for source_owner, source in enumerate(sources):
            words = np.concatenate([block.keys for _, block in source.bloom_filter.export_blocks()])
            shard = source.bloom_filter.shard._replace(owner=source_owner)
            saved_filters.append(SavedFilter(shard, np.split(words, range(101, words.size, 101))))
        target.bloom_filter.merge(owner, saved_filters)


@pytest.mark.parametrize("owner_count", [2, 3, 8])
@pytest.mark.parametrize("pattern", KEY_PATTERNS)
def test_key_owners_for_structured_keys_are_balanced(pattern, owner_count):
    counts = np.bincount(compute_key_owners(KEY_PATTERNS[pattern], owner_count), minlength=owner_count)
    assert np.abs(counts / counts.mean() - 1).max() < 0.06


def test_key_owners_match_the_documented_formula():
    def compute_owner(key, owner_count):
        bits = key % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return ((bits ^ bits >> 31) >> 32) * owner_count >> 32

    keys = [0, 1, 2, -2, 12345, 2**63 - 1, -(2**63)]
    assert compute_key_owners(np.array(keys), 1000).tolist() == [compute_owner(key, 1000) for key in keys]


def test_prepare_routes_keys_to_the_numpy_owners():
    plan = create_table(owner_count=7).prepare_batch(np.concatenate(list(KEY_PATTERNS.values())), is_routed=True)
    assert np.array_equal(compute_key_owners(plan.keys, 7), np.repeat(np.arange(7), np.diff(plan.owner_offsets)))


def test_rounding_seeds_from_numpy_reproduce_the_kernel_update():
    dim = 5
    keys = np.array([0, 7, -2, 2**63 - 1, -(2**63)])
    layout = StorageLayout.from_dim(dim)._replace(row_format=BFLOAT16)
    table = HostTable("items", layout, Initializer(Distribution.CONSTANT, (0.0,)), THREAD_POOL)
    table.register_update_rule(GRADIENT_DESCENT)
    plan = table.prepare_batch(keys)
    gradients = np.random.RandomState(0).randn(keys.size, dim).astype(np.float32)
    table.apply_gradients(plan, gradients, GRADIENT_DESCENT, np.array([1, 1, 0], np.float32))

    counters = table.get_counters()
    seeds = compute_rounding_seeds(keys, counters.seed, counters.update_count)[:, None]
    ops = NumpyMathOps()
    columns = np.arange(dim, dtype=np.uint32)
    noise = generate_uniform_noise(ops, columns, seeds.astype(np.uint32), (seeds >> 32).astype(np.uint32))
    expected = round_stochastically(ops, -gradients, noise, BFLOAT16.relative_step, BFLOAT16.min_binade)
    assert np.array_equal(table.gather_rows(plan, AccessMode.INSPECT), expected)


def test_index_of_one_owner_has_no_more_overflow_than_unsharded():
    keys = np.arange(8 * KEY_COUNT)
    tables = [create_table(), create_table()]
    for table, stored_keys in zip(tables, [keys[:KEY_COUNT], keys[compute_key_owners(keys, 8) == 3]]):
        table.assign_rows(stored_keys, np.zeros((stored_keys.size, 1), np.float32))
    assert tables[1].get_stats()["index_bytes"] < 1.05 * tables[0].get_stats()["index_bytes"]


@pytest.mark.parametrize(
    ("saved_owner_count", "saved_size", "owner_count", "size"),
    [
        (1, 4001, 3, 4001),
        (3, 4001, 1, 4001),
        (7, 4001, 5, 4001),
        (2, 4001, 3, 9999),
        (3, 9999, 2, 2500),
        (9, 8, 5, 9999),
    ],
)
def test_merged_filter_keeps_every_count(saved_owner_count, saved_size, owner_count, size):
    keys = np.arange(min(saved_size, size) // 4)
    sources = create_shards(saved_owner_count, saved_size)
    targets = create_shards(owner_count, size)
    count_keys(sources, keys)
    keys_with_metadata = count_keys(sources, keys)
    copy_filters(sources, targets)
    filtered_keys = np.setdiff1d(keys, list(keys_with_metadata))
    # A key that leaves the filter lowers the counters that it shares with others.
    assert filtered_keys.size > 0.9 * keys.size and len(count_keys(targets, filtered_keys)) > 0.75 * filtered_keys.size
    assert len(count_keys(targets, np.arange(10**6, 10**6 + keys.size)) - set(keys.tolist())) <= 0.1 * keys.size


@pytest.mark.parametrize("owner_count", [1, 2, 7])
def test_merged_filter_after_resharding_equals_the_unsharded_filter(owner_count):
    sources = create_shards(owner_count, 40_001)
    expected = create_table(1, 40_001)
    actual = create_table(1, 40_001)
    for shards in (sources, [expected]):
        count_keys(shards, np.arange(20_000))
    copy_filters(sources, [actual])
    assert np.array_equal(actual.bloom_filter.words, expected.bloom_filter.words)


def test_merged_filter_with_the_same_layout_is_bit_identical():
    sources = create_shards(3, 1001)
    targets = create_shards(3, 1001)
    count_keys(sources, np.arange(900))
    copy_filters(sources, targets)
    for source, target in zip(sources, targets):
        assert np.array_equal(source.bloom_filter.words, target.bloom_filter.words)
        assert source.bloom_filter.get_state().key_count == target.bloom_filter.get_state().key_count > 0


def test_filter_shard_covers_the_lines_of_its_hash_range():
    for total_lines in range(1, 40):
        for owner_count in range(1, 12):
            for owner in range(owner_count):
                shard = FilterShard(total_lines, owner_count, owner)
                assert shard.first_line * owner_count <= owner * total_lines
                assert (shard.first_line + shard.line_count) * owner_count >= (owner + 1) * total_lines
