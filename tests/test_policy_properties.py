"""Jobs with admission and eviction on real ranks, compared with the reference table."""

import pytest
from helpers import PHASES_WITHOUT_SHRINKING, convert_to_bytes
from hypothesis import given, settings
from hypothesis import strategies as st
from policy_jobs import JobConfig, assert_job_matches_reference, run_job
from workloads import EDGE_CASE_KEYS, OPTIMIZERS, POLICIES, PolicyCase, generate_examples

KEYS = [*range(-1, 25), *EDGE_CASE_KEYS]


@pytest.mark.parametrize(
    ("policy", "placement", "rank_count"),
    [
        ("admission", "run_on_device_ranks", 1),
        ("expiry_in_steps", "run_on_ranks", 2),
        pytest.param("admission_and_expiry", "run_on_ranks", 1, marks=pytest.mark.all_versions),
        ("show_click", "run_on_ranks", 1),
        ("lru", "run_on_device_ranks", 1),
        ("lfu_with_admission", "run_on_ranks", 1),
        pytest.param("all_at_once", "run_on_device_ranks", 2, marks=pytest.mark.all_versions),
    ],
)
def test_policy_options_with_tiers_and_prefetch_match_reference(request, policy, placement, rank_count):
    examples = generate_examples(0, rank_count, 14, 6 // rank_count, KEYS)
    job = JobConfig(POLICIES[policy], "adam", (3,), eviction_interval=3, host_rows=5, examples=examples, device_rows=9)
    assert_job_matches_reference(job, request.getfixturevalue(placement)(rank_count, run_job, job, 4))


@pytest.mark.slow
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("rank_count", [1, 2, 3])
@pytest.mark.parametrize("placement", ["run_on_ranks", "run_on_device_ranks"])
@settings(max_examples=2, phases=PHASES_WITHOUT_SHRINKING)
@given(data=st.data())
def test_policy_matches_reference_and_prefetch_and_tiers_are_bit_identical(
    request, placement, rank_count, policy, data
):
    run_on_ranks = request.getfixturevalue(placement)
    seed = data.draw(st.integers(0, 2**20))
    examples = generate_examples(seed, rank_count, 14, 6 // rank_count, KEYS)
    optimizer = sorted(OPTIMIZERS)[(seed + rank_count + len(policy)) % len(OPTIMIZERS)]
    eviction_interval = data.draw(st.sampled_from([3, 1, 4]))
    job = JobConfig(POLICIES[policy], optimizer, (3,), eviction_interval, host_rows=0, examples=examples)
    results = run_on_ranks(rank_count, run_job, job, None)
    assert_job_matches_reference(job, results)

    device_rows = [2, 9, 20, 30][(seed + rank_count + len(policy)) % 4]  # a batch has about 13 unique keys
    tiered_job = job._replace(host_rows=1 + seed % 12, device_rows=device_rows)
    assert convert_to_bytes(run_on_ranks(rank_count, run_job, tiered_job, None)) == convert_to_bytes(results)

    prefetching_job = job._replace(device_rows=device_rows) if seed % 2 else tiered_job
    depth = data.draw(st.sampled_from([4, 1, 64]))
    assert convert_to_bytes(run_on_ranks(rank_count, run_job, prefetching_job, depth)) == convert_to_bytes(results)


@pytest.mark.slow
@pytest.mark.parametrize("placement", ["run_on_ranks", "run_on_device_ranks"])
def test_show_click_over_500_steps_matches_reference(request, placement):
    policy = PolicyCase(alpha=1, beta=3, threshold=4, decay=0.95, eviction_fraction=0.2)
    examples = generate_examples(0, 2, 500, 8, range(3000))
    job = JobConfig(policy, "adagrad", (128, 128), 125, host_rows=0, examples=examples, device_rows=300)
    assert_job_matches_reference(job, request.getfixturevalue(placement)(2, run_job, job, 4), tolerance=1e-4)
