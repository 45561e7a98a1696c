"""`mxrec inspect`."""

import numpy as np
import pyarrow.parquet
import pytest
from cluster import run_python
from saving import CheckpointModel, write_ascend_table

from mx_rec.__main__ import main

pytestmark = pytest.mark.usefixtures("graph")

MAIN_WITHOUT_TENSORFLOW = (
    "import sys; sys.modules['tensorflow'] = None; from mx_rec.__main__ import main; sys.exit(main(sys.argv[1:]))"
)


@pytest.fixture
def model(tmp_path):
    model = CheckpointModel(thresholds={"access_threshold": 2, "eviction_threshold": 2}).train_on_keys(
        [1, 1, 2, -3, -3]
    )
    model.save(tmp_path, 1, save_delta=True)
    model.train_on_keys([-3, 5], [6, 6]).table.evict()
    model.save(tmp_path, 2, save_delta=True)
    return model


def test_inspect_lists_tables_and_delta_chain(model, tmp_path):
    run = run_python("-m", "mx_rec", "inspect", tmp_path, "--verify")
    lines = [line.split() for line in run.stdout.splitlines()]
    assert run.returncode == 0, run.stderr
    assert lines[0] == [str(tmp_path / "model-2")] and lines[-1] == ["All", "checksums", "match."]
    assert lines[3][:6] == ["items", "3", "2", "1", "momentum,", "velocity"]
    assert lines[6][:5] == ["sparse-model-1", "full", "1", "3", "0"]
    assert lines[7][:5] == ["delta-sparse-model-2", "delta", "1", "3", "2"]


@pytest.mark.parametrize("name", ["model-2", "model-2.index", "delta-sparse-model-2/", ""])
def test_inspect_key_prints_row_and_metadata(model, tmp_path, capsys, name):
    assert main(["inspect", f"{tmp_path}/{name}", "--key", "-3", "5"]) == 0
    lines = capsys.readouterr().out.splitlines()
    row = lines[lines.index("key -3") + 1].split()
    assert np.array_equal(np.array(row[1:], np.float32), model.table.get(-3))
    assert "key 5 is waiting for admission" in lines and "  shows: 3" in lines


def test_inspect_export_writes_all_rows(model, tmp_path):
    for name in ("rows.npz", "rows.parquet"):
        assert main(["inspect", str(tmp_path), "--export", str(tmp_path / name)]) == 0
    arrays = np.load(str(tmp_path / "rows.npz"))
    columns = pyarrow.parquet.read_table(tmp_path / "rows.parquet").to_pydict()
    expected = dict(zip(*(array.tolist() for array in model.table.items())))
    assert dict(zip(arrays["keys"], arrays["rows"].tolist())) == dict(zip(columns["key"], columns["row"])) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model-2", "--key", "1"], "has no key 1"),
        (["model-2", "--table", "users"], "has no table 'users'"),
        (["model-3"], "there is no checkpoint model-3"),
        (["model-1", "--verify"], "checksum does not match"),
        (["model-2", "--export", "absent/rows.npz"], "could not write absent/rows.npz"),
    ],
)
def test_inspect_invalid_request_prints_error(model, tmp_path, capsys, monkeypatch, arguments, message):
    if "--verify" in arguments:
        for path in tmp_path.glob("sparse-model-1/*.rows"):
            path.write_bytes(path.read_bytes()[:-1] + b"\x55")
    monkeypatch.chdir(tmp_path)
    assert main(["inspect", *arguments]) == 1 and message in capsys.readouterr().err


def test_inspect_reads_ascend_format(tmp_path, capsys):
    write_ascend_table(tmp_path / "sparse-model-4" / "users", [8], {"embedding": np.array([[0.5, 2]], np.float32)})
    assert main(["inspect", str(tmp_path / "model-4"), "--key", "8"]) == 0
    assert capsys.readouterr().out == "key 8\n  row: 0.5 2.0\n"


def inspect_without_tensorflow(*arguments):
    return run_python("-c", MAIN_WITHOUT_TENSORFLOW, "inspect", *arguments, use_new_interpreter=True)


@pytest.mark.parametrize("options", [["--verify"], ["--key", "-3", "5"]])
def test_inspect_local_checkpoint_without_tensorflow_prints_same_output(model, tmp_path, capsys, options):
    run = inspect_without_tensorflow(tmp_path, *options)
    assert run.returncode == 0, run.stderr
    assert main(["inspect", str(tmp_path), *options]) == 0 and run.stdout == capsys.readouterr().out


def test_inspect_url_without_tensorflow_names_the_package():
    run = inspect_without_tensorflow("ram://job/model-1")
    assert run.returncode == 1 and "Traceback" not in run.stderr
    assert "ram://job/model-1" in run.stderr and "pip install tensorflow-cpu" in run.stderr


def test_inspect_url_reads_through_tensorflow():
    """In a new process, where no `init` has registered TensorFlow's file system."""
    run = run_python("-m", "mx_rec", "inspect", "ram://job/model-1")
    assert run.returncode == 1 and "there is no checkpoint ram://job/model-1" in run.stderr
