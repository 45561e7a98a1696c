import importlib
import re
import shutil
from pathlib import Path

import numpy as np
import plain_serving
import pytest
import tensorflow.compat.v1 as tf
from cluster import run_python
from sklearn.metrics import roc_auc_score

import mx_rec

ROOT = Path(__file__).parent.parent
MMOE = ROOT / "examples" / "mmoe"


def train_mmoe(*options, ranks=2):
    run = run_python(MMOE / "train.py", *options, ranks=ranks)
    assert run.returncode == 0, run.stderr
    return run.stdout


@pytest.fixture(scope="module")
def mmoe_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mmoe")
    return directory, train_mmoe("--model-dir", directory / "run", "--export", directory / "float32")


def test_mmoe_one_epoch_on_two_ranks_learns():
    output = train_mmoe("--epochs", 1)
    assert "tested on 99,762 examples" in output and float(output.splitlines()[-1].split("=")[-1]) > 0.98


@pytest.mark.slow
def test_mmoe_on_two_ranks_reaches_target_auc(mmoe_run):
    assert "tested on 99,762 examples" in mmoe_run[1]
    scores = re.fullmatch(r"test AUC income=(0\.\d{4}) marital=(0\.\d{4})", mmoe_run[1].splitlines()[-1])
    assert float(scores[1]) >= 0.944 and float(scores[2]) >= 0.994


@pytest.mark.slow
def test_mmoe_resumed_or_exported_gives_same_predictions(mmoe_run, graph, monkeypatch):
    directory, output = mmoe_run
    shutil.copytree(str(directory / "run"), str(directory / "interrupted"))
    tf.train.update_checkpoint_state(str(directory / "interrupted"), str(directory / "interrupted" / "model-2000"))
    resumed = train_mmoe("--model-dir", directory / "interrupted", "--export", directory / "int8", "--quantize", "int8")
    assert "with 338 of 2,338 steps left" in resumed and resumed.splitlines()[-1] == output.splitlines()[-1]

    monkeypatch.syspath_prepend(str(MMOE))
    census, model = map(importlib.import_module, ("census", "model"))
    test = census.load_examples()[1]
    table = mx_rec.create_table(tf.int64, 8, "census", tf.zeros_initializer())
    logits = model.build_mmoe(mx_rec.sparse_lookup(table, test["keys"], is_train=False), test["dense"], census.TASKS)
    trained = []
    with tf.Session() as session:
        for name in ("run", "interrupted"):
            tf.train.Saver().restore(session, tf.train.latest_checkpoint(str(directory / name)))
            trained.append(session.run(logits))
    assert np.array_equal(*trained)
    np.savez(str(directory / "in"), keys=test["keys"], dense=test["dense"])
    served = {}
    for kind in ("float32", "int8"):
        run = run_python(plain_serving.__file__, directory / kind, directory / "in.npz", directory / f"{kind}.npz")
        assert run.returncode == 0, run.stderr
        served[kind] = np.load(str(directory / f"{kind}.npz"))["logits"]
    np.testing.assert_allclose(served["float32"], trained[0], atol=1e-5, rtol=1e-5)
    aucs = [roc_auc_score(test["labels"], scores, average=None) for scores in served.values()]
    print("AUCs as float32 and int8:", *aucs, "largest difference:", np.abs(served["float32"] - trained[0]).max())
    assert 0 < np.abs(aucs[0] - aucs[1]).max() < 0.001


@pytest.mark.slow
def test_mmoe_feature_spec_and_ssd_give_same_auc():
    shared = "--epochs", 1, "--multi-lookup", "--evict"
    plain, tiered = (
        train_mmoe(*shared, *options).splitlines() for options in ((), ("--feature-spec", "--tier", "ssd"))
    )
    assert plain[-1] == tiered[-1] and float(plain[-1].split("=")[-1]) > 0.98
    _, _, on_ssd, evicted = map(int, re.findall(r"\d+", tiered[-3]))
    assert on_ssd and evicted


def run_stream_example(directory, lines):
    (directory / "ratings.csv").write_bytes(
        "\r\n".join(["userId,movieId,rating,timestamp", *lines]).encode("utf-8-sig")
    )
    return run_python(ROOT / "examples" / "movielens" / "stream.py", directory)


def test_stream_example_with_policies_learns_with_fewer_rows(tmp_path):
    # Three popular movies, of which the first is liked, and a new user every ten days with two ratings.
    movies = np.random.RandomState(0).randint(3, size=4000)
    run = run_stream_example(
        tmp_path, [f"{n // 2},{movie},{2 if movie else 5},{1 + n * 432_000}" for n, movie in enumerate(movies)]
    )
    assert run.returncode == 0, run.stderr
    results = {line.split()[0]: line.replace(",", "").split()[1:] for line in run.stdout.splitlines()[1:]}
    assert [results[name][0] for name in ("keep_all", "admit", "admit_and_evict")] == ["2003", "3", "3"]
    assert int(results["evict"][0]) < 700 and all(float(auc) > 0.95 for *_, auc in results.values())


def test_stream_example_invalid_rating_reports_line(tmp_path):
    run = run_stream_example(tmp_path, ["1,1,4.0,100", "", "1,2,good,101"])
    assert run.returncode == 2 and "line 4: invalid rating 'good'" in run.stderr


@pytest.mark.slow
def test_deepfm_on_two_ranks_matches_builtin_embeddings_and_exports(tmp_path):
    pytest.importorskip("keras", "3.0")
    random = np.random.RandomState(0)
    users, movies = random.randint(100, size=(2, 30000))
    liked = random.logistic(size=30000) < 2 * np.sin(users) + 2 * np.cos(movies)
    lines = [f"{user},{movie},{2 + 3 * likes},1" for user, movie, likes in zip(users, movies, liked)]
    (tmp_path / "ratings.csv").write_text("\n".join(["userId,movieId,rating,timestamp", *lines]))
    example = ROOT / "examples" / "movielens" / "deepfm.py", tmp_path
    runs = run_python(*example, "--builtin"), run_python(*example, "--export", tmp_path / "export", ranks=2)
    assert not any(run.returncode for run in runs), [run.stderr for run in runs]
    builtin_auc, auc = (float(re.search(r"test AUC (\S+)", run.stdout)[1]) for run in runs)
    assert auc > 0.8 and abs(auc - builtin_auc) < 0.005
    np.savez(str(tmp_path / "in"), userId=users, movieId=movies)
    assert not run_python(
        plain_serving.__file__, tmp_path / "export", tmp_path / "in.npz", tmp_path / "out.npz"
    ).returncode
    assert roc_auc_score(liked, np.load(str(tmp_path / "out.npz"))["output_0"]) > 0.8
