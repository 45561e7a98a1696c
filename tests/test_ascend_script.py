"""A script modelled on Ascend mx_rec's MMoE example, run unchanged with combinations of its flags."""

import functools
import itertools
import json
import os
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from cluster import run_script

from mx_rec.storage.batch_plan import compute_key_owners

SCRIPT = Path(__file__).parent / "scripts" / "ascend_mmoe" / "main.py"
MODEL_FLAGS = ("MULTI_LOOKUP", "FAAE")
EXECUTION_FLAGS = ("DYNAMIC", "DYNAMIC_EXPANSION", "MODIFY_GRAPH", "DP")  # these must not change the losses
FLAGS = MODEL_FLAGS + EXECUTION_FLAGS
EXAMPLES_PER_RANK = 1650
FIELD_COUNT = 29
VALUES_PER_FIELD = 17
COVERING_CASES = [
    (2, "HBM", "000000"),
    (2, "SSD", "001111"),
    (1, "DDR", "010110"),
    (2, "HBM", "111010"),
    (2, "DDR", "110101"),
    (1, "SSD", "101100"),
    (1, "HBM", "100011"),
]
PAIRWISE_CASES = [
    (rank_count, mode, "".join(str(int(flag in pair)) for flag in FLAGS))
    for rank_count in (1, 2)
    for mode in ("HBM", "DDR", "SSD")
    for pair in itertools.combinations(FLAGS, 2)
]


def write_examples(path, count, seed):
    """Writes examples whose labels depend only on the sparse features."""
    random = np.random.RandomState(seed)
    path.parent.mkdir()
    with tf.io.TFRecordWriter(str(path)) as writer:
        for values in random.randint(VALUES_PER_FIELD, size=(count, FIELD_COUNT)):
            example = tf.train.Example()
            columns = example.features.feature
            columns["label"].int64_list.value.extend(map(int, values[:2] % 2))
            columns["dense_feature"].float_list.value.extend(random.normal(0, 0.1, 11))
            columns["sparse_feature"].int64_list.value.extend(values + VALUES_PER_FIELD * np.arange(FIELD_COUNT))
            writer.write(example.SerializeToString())


@pytest.fixture(scope="module")
def run_case(tmp_path_factory):
    @functools.lru_cache(maxsize=None)
    def run(rank_count, mode, flags):
        directory = tmp_path_factory.mktemp("script")
        write_examples(directory / "train" / "0.tfrecord", EXAMPLES_PER_RANK * rank_count, 0)
        write_examples(directory / "test" / "0.tfrecord", 1000, 1)
        environment = {f"USE_{flag}": value for flag, value in zip(FLAGS, flags)}
        environment.update(CACHE_MODE=mode, TRAIN_RANK_SIZE=rank_count, DLRM_CRITEO_DATA_PATH=directory)
        log = run_script(SCRIPT, ranks=rank_count, environment=environment, cwd=directory).stderr
        assert f"rank 0 of {rank_count} starts" in log and "runs in the step" not in log
        return json.loads((directory / "result.json").read_text())

    return run


def test_covering_cases_include_all_values_of_each_flag_pair():
    for first, second in itertools.combinations(range(len(FLAGS)), 2):
        assert len({(flags[first], flags[second]) for _, _, flags in COVERING_CASES}) == 4


def check_result(result, rank_count, mode, flags):
    assert len(result["losses"]) == EXAMPLES_PER_RANK * 6 // 32 // 10 and len(result["aucs"]) == 3
    assert result["aucs"][-1] > 0.95 and result["losses"][-1] < 0.6 * result["losses"][0]
    keys = np.arange(FIELD_COUNT * VALUES_PER_FIELD)
    assert result["sizes"][-1][0] == (
        keys.size if flags[-1] == "1" else (compute_key_owners(keys, rank_count) == 0).sum()
    )
    assert (result["rows_on_ssd"] > 0) == (mode == "SSD")


@pytest.mark.all_versions
def test_ascend_script_on_two_ranks_learns(run_case):
    check_result(run_case(2, "HBM", "111010"), 2, "HBM", "111010")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank_count", "mode", "flags"), PAIRWISE_CASES if os.getenv("MXREC_TEST_ALL_FLAGS") else COVERING_CASES
)
def test_ascend_script_learns_and_execution_flags_change_no_loss(run_case, rank_count, mode, flags):
    result = run_case(rank_count, mode, flags)
    baseline = run_case(rank_count, "HBM", flags[:2] + "0000")
    check_result(result, rank_count, mode, flags)
    assert (result["losses"], result["aucs"]) == (baseline["losses"], baseline["aucs"])
