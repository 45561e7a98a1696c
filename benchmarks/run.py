"""Runs benchmark suites and prints their results as Markdown. Nothing else should be running."""

import argparse
import collections
import importlib.metadata
import math
import os
import platform
import re
import statistics
import tempfile
from pathlib import Path
from typing import Callable, Dict, List, Sequence

import cases
import numpy as np
from cases import ADDONS, FBGEMM, FLOOR, MX_REC, STATIC_TABLES, TORCHREC, TUNED_MALLOC, VARIABLE, Case, Implementation
from harness import (
    Result,
    check_displacements,
    measure_case,
    measure_case_on_ranks,
    print_header,
    print_row,
    run_worker,
)

_PEER_GROUPS = {"the fastest static table": STATIC_TABLES, "Addons": (ADDONS,)}


def _compute_speedup(times: Dict[str, float], peers: Sequence[Implementation]) -> float:
    return min((times[peer.name] for peer in peers if peer.name in times), default=math.nan) / times[MX_REC.name]


def _compare_with_peers(selected_cases: Sequence[Case], repeat_count: int) -> None:
    implementations = (MX_REC, FLOOR, *STATIC_TABLES, ADDONS)
    names = [implementation.name for implementation in implementations]
    print_header("Milliseconds per step:", ["case", *names, "vs static", "vs Addons"])
    large_case_speedups: Dict[str, List[float]] = collections.defaultdict(list)
    for case in selected_cases:
        results = {item.name: measure_case(case, item, repeat_count) for item in implementations if item.supports(case)}
        check_displacements(case, results)
        times = {name: result["milliseconds"] for name, result in results.items()}
        cells = []
        for group, peers in _PEER_GROUPS.items():
            speedup = _compute_speedup(times, peers)
            cells.append("" if math.isnan(speedup) else f"{speedup:.1f}x")
            if case.workload.id_count >= 100_000 and 8 <= case.dim <= 128 and not math.isnan(speedup):
                large_case_speedups[f"{group}, dims 8 to 128"].append(speedup)
                if case.dim <= 32:
                    large_case_speedups[f"{group}, dims 8 to 32"].append(speedup)
        print_row(case, *(times.get(name, "") for name in names), *cells)
    print("\nGeometric mean of the speedup, over the cases with at least 100,000 ids:\n")
    for group, speedups in large_case_speedups.items():
        extremes = f"{min(speedups):.1f}x to {max(speedups):.1f}x"
        print(f"- {statistics.geometric_mean(speedups):.1f}x over {group} ({len(speedups)} cases, {extremes})")


def run_peers(repeat_count: int) -> None:
    _compare_with_peers([*cases.MAIN_CASES, *cases.draw_random_cases(2)], repeat_count)


def run_grid(repeat_count: int) -> None:
    _compare_with_peers([*cases.GRID_CASES, *cases.draw_random_cases(3)], repeat_count)


def run_features(repeat_count: int) -> None:
    selected_cases = (cases.LARGE_CASE, cases.SMALL_CASE)
    print_header("Milliseconds per step:", ["", *map(str, selected_cases)])
    for feature in cases.FEATURES:
        print_row(feature.name, *(measure_case(case, feature, repeat_count)["milliseconds"] for case in selected_cases))


def run_ranks(repeat_count: int) -> None:
    def measure_best(case: Case, implementation: Implementation, rank_count: int) -> Result:
        results = [measure_case_on_ranks(case, implementation, rank_count) for _ in range(repeat_count)]
        return min(results, key=lambda result: result["milliseconds"])

    columns = ["case", "interface", "1 rank", "2 ranks", "ratio", "TorchRec, 2 ranks", "vs TorchRec"]
    print_header("Milliseconds per step, with one core and one batch per rank:", columns)
    for case, interface in cases.draw_rank_cases():
        mx_rec = next(feature for feature in cases.FEATURES if feature.variants == (interface,))
        one_rank = measure_best(case, mx_rec, 1)["milliseconds"]
        results = {item.name: measure_best(case, item, 2) for item in (mx_rec, TORCHREC) if item.supports(case)}
        check_displacements(case, results)
        two_ranks = results[mx_rec.name]["milliseconds"]
        cells = [one_rank, two_ranks, f"{two_ranks / one_rank:.2f}x", "", ""]
        if TORCHREC.name in results:
            peer_time = results[TORCHREC.name]["milliseconds"]
            cells[-2:] = [peer_time, f"{peer_time / two_ranks:.1f}x"]
        print_row(case, interface, *cells)


def run_rank_counts(_: int) -> None:
    """Measures the CPU time of one rank on tiny batches, which shows the cost per peer even if ranks share cores."""
    print_header(f"Milliseconds per step, for {cases.TINY_CASE}:", ["ranks", "elapsed", "CPU time of rank 0"])
    rank_counts = (2, 4, 8, 16)
    cpu_times = []
    for rank_count in rank_counts:
        result = measure_case_on_ranks(cases.TINY_CASE, MX_REC, rank_count)
        cpu_times.append(result["cpu_milliseconds"])
        print_row(rank_count, result["milliseconds"], cpu_times[-1])
    slope, intercept = np.polyfit(rank_counts, cpu_times, 1)
    print(f"\nLinear fit: {1000 * slope:.0f} us per peer, and {intercept + 256 * slope:.0f} ms at 256 ranks.")


def run_models(repeat_count: int) -> None:
    implementations = (
        MX_REC._replace(variables=TUNED_MALLOC),
        VARIABLE._replace(variants=("plain",)),
        FBGEMM._replace(variants=("table-per-field",)),
        ADDONS,
    )
    print_header("Milliseconds, with the faster of 1 and 26 tables:", ["model", "table", "training step", "serving"])
    for case in cases.MODEL_CASES:
        for item in implementations:
            results = [measure_case(case._replace(table_count=count), item, repeat_count) for count in (1, 26)]
            best = min(results, key=lambda result: result["milliseconds"])
            print_row(case.model, item.name, best["milliseconds"], best.get("serving", ""))


def run_growth(_: int) -> None:
    tables = {
        "mx_rec": ("current", "mx_rec", "no-modifier"),
        "Addons, growing": ("addons", "addons", "growing"),
        "Addons, sized in advance": ("addons", "addons", "unique"),
    }
    results = {}
    for name, (environment, backend, variant) in tables.items():
        arguments = {"operation": "growth", "backend": backend, "variant": variant, "key_count": 10**7}
        results[name] = run_worker("operations.py", arguments, environment)
    print_header("Growing to 10M keys of dim 16 with Adam, by 100,000 keys per step:", ["", *results["mx_rec"]])
    for name, result in results.items():
        print_row(name, *result.values())


def run_operations(_: int) -> None:
    print_header("Seconds, on one rank:", ["operation", "time"])
    for name, seconds in run_worker("operations.py", {"operation": "saving", "dim": 64, "table_bytes": 2**31}).items():
        print_row(f"2 GiB at dim 64: {name}", seconds)
    eviction = run_worker("operations.py", {"operation": "eviction", "key_count": 10**7})
    print_row("evict the 30% lowest scores of 10M keys", eviction["evict"])
    with tempfile.TemporaryDirectory() as cache_directory:
        for cache_state in ("empty", "filled"):
            result = run_worker(
                "operations.py", {"operation": "startup"}, variables={"MXREC_CACHE_DIR": cache_directory}
            )
            print_row(f"`init` to the end of the first step, kernel cache {cache_state}", result["start"])


def run_scaling(repeat_count: int) -> None:
    def measure_best(item: str, count: int, **variables: str) -> Result:
        arguments = {"item": item, "count": count}
        results = [run_worker("scaling.py", arguments, variables=variables) for _ in range(repeat_count)]
        return {phase: min(result[phase] for result in results) for phase in results[0]}

    print_header("CPU seconds:", ["", "phase", "n", "10 n", "ratio"])
    for item, count in (("tables", 40), ("lookups", 40), ("deltas", 10)):
        small = measure_best(item, count)
        for phase, seconds in measure_best(item, 10 * count).items():
            print_row(f"n = {count} {item}", phase, small[phase], seconds, f"{seconds / small[phase]:.1f}x")
    print_header(f"The prepare stage alone, on {cases.LARGE_CASE.workload}:", ["threads", "ms per batch"])
    for thread_count in [count for count in (1, 2, 4, 8, 16) if count <= len(os.sched_getaffinity(0))]:
        print_row(thread_count, measure_best("batches", 60, MXREC_THREADS=str(thread_count))["prepare"])


_SUITES: Dict[str, Callable[[int], None]] = {
    "peers": run_peers,
    "features": run_features,
    "ranks": run_ranks,
    "rank-counts": run_rank_counts,
    "operations": run_operations,
    "grid": run_grid,
    "models": run_models,
    "growth": run_growth,
    "scaling": run_scaling,
}
_DEFAULT_SUITES = ["peers", "features", "ranks", "rank-counts", "operations", "scaling"]  # those of docs/performance.md


def describe_machine() -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = [
        f"{package.name} {package.version}"
        for package in importlib.metadata.distributions()
        if package.name.lower() in ("tensorflow", "tensorflow-cpu", "tensorflow_cpu", "numba")
    ]
    cores = f"{len(os.sched_getaffinity(0))} cores of {processor[1] if processor else platform.machine()}"
    return ", ".join([cores, *versions])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--suites", nargs="+", choices=list(_SUITES), default=_DEFAULT_SUITES, help="default: %(default)s"
    )
    parser.add_argument("--repeat", type=int, default=1, help="time each step N times and report the best (default: 1)")
    options = parser.parse_args()
    if options.repeat < 1:
        parser.error(f"--repeat must be at least 1, but is {options.repeat}")
    print(describe_machine())
    for suite in options.suites:
        print(f"\n## {suite}")
        _SUITES[suite](options.repeat)
