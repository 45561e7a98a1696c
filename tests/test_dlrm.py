import gzip
import importlib
import re
from pathlib import Path

import numpy as np
import pytest
from cluster import run_python

DLRM = Path(__file__).parent.parent / "examples" / "dlrm"
SMALL = "--bottom", 32, "--top", 64, "--batch", 512
HEADER = "\t".join(["label", *(f"I{n}" for n in range(13)), *(f"C{n}" for n in range(26))])


def format_line(label, key):
    return "\t".join([str(label), "-2", "", *["7"] * 11, f"{key:08x}", *["0abc1e05"] * 23, "", ""])


def train_dlrm(*options, ranks):
    run = run_python(DLRM / "train.py", *SMALL, *options, ranks=ranks)
    assert run.returncode == 0, run.stderr
    return float(re.search(r"test AUC (\S+)", run.stdout)[1]), run.stdout + run.stderr


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("--float16", "--cross-layers", 2, "--multi-hot", 4)])
def test_dlrm_on_synthetic_data_learns_and_says_so(options):
    auc, output = train_dlrm(*options, "--steps", 450, "--batch", 2048, ranks=2)
    assert auc > 0.8 and "synthetic" in output and "sharded over 2 ranks" in output


@pytest.mark.slow
def test_dlrm_on_files_learns_and_reports_invalid_line(tmp_path):
    lines = [format_line(key % 2, key) for key in np.random.RandomState(0).randint(10, size=20000)]
    (tmp_path / "a.txt").write_text("\n".join(lines[:777]))
    (tmp_path / "b.gz").write_bytes(gzip.compress("\n".join(lines[777:]).encode()))
    auc, output = train_dlrm(tmp_path / "a.txt", tmp_path / "b.gz", ranks=2)
    assert auc > 0.99 and "on 1,000 examples" in output and "synthetic" not in output
    (tmp_path / "a.txt").write_text("\n".join([*lines[:777], "1\t2"]))
    run = run_python(DLRM / "train.py", tmp_path / "a.txt", *SMALL, ranks=2)
    assert run.returncode and "a.txt, line 778: 2 tab-separated" in run.stderr and "Traceback" not in run.stderr


@pytest.fixture
def read_batch(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(str(DLRM))

    def read_bytes(data, name="day"):
        (tmp_path / name).write_bytes(data)
        (batch,) = importlib.import_module("criteo").generate_batches([tmp_path / name], True, 9, 0, 1)
        return {name: values.tolist() for name, values in batch.items()}

    return read_bytes


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: "\n" + text.replace("\n", "\n \n" + "\t" * 39 + "\n"),
        lambda text: "\ufeff" + HEADER + "\r\n" + text,
        lambda text: text.rstrip("\n").upper(),
        lambda text: text.replace("1\t-2", '"1.0"\t"-2"'),
        lambda text: text.replace("\t7", "\t7.0").replace("\t0abc", "\t abc"),
    ],
)
def test_criteo_reader_reformatted_file_gives_same_batch(read_batch, transform):
    text = f"{format_line(1, 2**32 - 1)}\n{format_line(0, 5)}\n"
    clean = read_batch(text.encode())
    assert clean["labels"] == [1, 0] and clean["keys"][0] == [2**32 - 1, *[0x0ABC1E05] * 23, 2**32, 2**32]
    assert clean["dense"][1][:3] == pytest.approx([-np.log(3), 0, np.log(8)])
    assert read_batch(transform(text).encode()) == clean


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (format_line(2, 1), "line 3: field 1 must be a label of 0 or 1, but is '2'"),
        (format_line(1, 1).replace("-2", "1.5"), "line 3: field 2 must be an integer"),
        (format_line(1, 1).replace("0abc1e05", "1.00E+05", 1), "line 3: field 16 must be up to 8 hexadecimal"),
        (format_line(1, 1).rstrip(), "line 3: 38 tab-separated"),
        (HEADER, "line 3: field 1"),
    ],
)
def test_criteo_reader_invalid_line_reports_cause(read_batch, line, message):
    with pytest.raises(ValueError, match=message):
        read_batch(f"{format_line(1, 1)}\n\n{line}".encode())


def test_criteo_reader_truncated_archive_reports_file(read_batch):
    with pytest.raises(ValueError, match=r"day\.gz cannot be read"):
        read_batch(gzip.compress(format_line(1, 1).encode())[:-9], "day.gz")
