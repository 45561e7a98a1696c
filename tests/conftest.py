"""Options, markers and fixtures. TensorFlow is imported inside fixtures only, so that tests/unit runs without it."""

import argparse
import collections
import contextlib
import gc
import itertools
import os
import re
import sys
import zlib
from pathlib import Path

import hypothesis
import pytest
from cluster import Cluster, start_warm_python_servers

import mx_rec
from mx_rec.compat import shims

UNIT_TEST_DIRECTORY = Path(__file__).resolve().parent / "unit"
# Their tests start whole jobs, or train on many ranks. They run with --extended, as in CI, or when they are named.
EXTENDED_FILES = {
    f"test_{name}.py"
    for names in (
        ("ascend_script", "background", "checkpoint_faults", "example", "faults", "gpu_machines", "grouping", "job"),
        ("keras_ranks", "policy_properties", "precision", "job_properties", "resuming", "run", "script_optimizers"),
        ("sharding", "shims", "shard_embeddings", "tf1_api"),
    )
    for name in names
}

sys.path += shims.__path__
os.environ.setdefault("MXREC_DEVICE", "host")  # also on a machine that has GPUs
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


def parse_shard(text):
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"expected I/N with 1 <= I <= N, but got {text!r}")
    return int(match[1]), int(match[2])


def pytest_addoption(parser):
    parser.addoption("--extended", action="store_true", help="also run the end-to-end files, as CI does")
    parser.addoption("--all", action="store_true", help="also run those, and the cases that are marked as slow")
    parser.addoption(
        "--shard", type=parse_shard, default=(1, 1), metavar="I/N", help="run the Ith of N fixed subsets of the files"
    )


def pytest_collection_modifyitems(config, items):
    shard_number, shard_count = config.getoption("shard")
    named_files = {Path(argument.split("::")[0]).name for argument in config.args}
    omitted_files = set() if config.getoption("extended") or config.getoption("all") else EXTENDED_FILES - named_files
    case_counts = collections.Counter()
    selected = []
    deselected = []
    for item in items:
        mark = item.get_closest_marker("slow")
        case_counts[item.function] += 1
        is_sampled = mark and mark.kwargs and case_counts[item.function] % mark.kwargs["sample_every"] == 0
        is_enabled = mark is None or is_sampled or config.getoption("all")
        is_enabled = is_enabled and item.path.name not in omitted_files
        is_in_shard = zlib.crc32(item.path.name.encode()) % shard_count == shard_number - 1
        (selected if is_enabled and is_in_shard else deselected).append(item)
    config.hook.pytest_deselected(items=deselected)
    items[:] = selected


def pytest_terminal_summary(terminalreporter, config):
    """Extends `--durations N` with the N slowest files."""
    if config.getoption("durations") is None:
        return
    file_seconds = collections.Counter()
    for report in itertools.chain(*terminalreporter.stats.values()):
        if isinstance(report, pytest.TestReport):
            file_seconds[report.nodeid.split("::")[0]] += report.duration
    terminalreporter.section("slowest files")
    for path, seconds in file_seconds.most_common(config.getoption("durations") or None):
        terminalreporter.line(f"{seconds:.2f}s {path}")


def selects_only_unit_tests(config):
    paths = [Path(argument.split("::")[0]).resolve() for argument in config.args]
    return all(UNIT_TEST_DIRECTORY in (path, *path.parents) for path in paths)


def pytest_configure(config):
    if selects_only_unit_tests(config):
        sys.modules["tensorflow"] = None  # importing it raises ImportError
    elif "MXREC_TEST_WARM_PYTHON" not in os.environ:  # a worker of pytest-xdist inherits the servers
        servers = contextlib.ExitStack()
        servers.enter_context(start_warm_python_servers())
        config.add_cleanup(servers.close)


def pytest_collection_finish():
    gc.freeze()  # a garbage collection that visits TensorFlow's modules takes most of a second


@pytest.fixture(scope="session")
def initialized():
    mx_rec.init()


@pytest.fixture
def graph(initialized):
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default() as graph:
        yield graph


def _start_clusters(**environment):
    with contextlib.ExitStack() as stack:
        clusters = {size: stack.enter_context(Cluster(size, **environment)) for size in (1, 2, 3, 4)}
        yield lambda size, *call: clusters[size].run(*call)


@pytest.fixture(scope="session")
def run_on_ranks():
    """`run_on_ranks(size, function, *arguments)`. A test that ends its job needs a Cluster of its own."""
    yield from _start_clusters()


@pytest.fixture(scope="module")
def run_on_eager_ranks():
    """The same, with eager execution in place of a new graph."""
    yield from _start_clusters(EAGER_RANKS=1)


@pytest.fixture(scope="module")
def run_on_new_ranks():
    """The same, in other processes."""
    yield from _start_clusters()


@pytest.fixture(scope="session")
def run_on_device_ranks():
    """The same, with device placement."""
    yield from _start_clusters(MXREC_DEVICE="/CPU:0")
