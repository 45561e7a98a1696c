"""The programs in the docs run, their other code parses, and their links resolve."""

import ast
import json
import re
from pathlib import Path

import pytest
import tensorflow.compat.v1 as tf
from cluster import run_python

import mx_rec

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]


def find_code_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def find_programs(page):
    return [code for code in find_code_blocks(page) if "import mx_rec\n" in code]


def test_readme_programs_are_short():
    keras_length, graph_length = (code.count("\n") for code in find_programs("README.md"))
    assert keras_length <= 10 and graph_length <= 20


@pytest.mark.skipif(tf.__version__.startswith("1."), reason="these programs need TensorFlow 2")
@pytest.mark.parametrize(
    ("page", "ranks"),
    [
        ("README.md", None),
        pytest.param("docs/keras.md", 2, marks=pytest.mark.slow),
        pytest.param("docs/eager.md", 2, marks=pytest.mark.slow),
    ],
)
def test_documented_program_runs(tmp_path, page, ranks):
    if "import keras" in find_programs(page)[0]:
        pytest.importorskip("keras", "3.0")
    run = run_python("-c", find_programs(page)[0], ranks=ranks, cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert page != "README.md" or float(re.search(r"loss (\S+)", run.stdout)[1]) < 0.1


@pytest.mark.all_versions
def test_readme_graph_program_without_a_launcher_converges(tmp_path):
    run = run_python("-c", find_programs("README.md")[1], cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert float(re.search(r"loss (\S+)", run.stdout)[1]) < 0.1


@pytest.mark.skipif(tf.__version__.startswith("1."), reason="the last block needs TensorFlow 2")
def test_tutorial_on_one_rank_then_two_resumes_and_serves(tmp_path):
    *training_blocks, serving_block = find_code_blocks("docs/tutorial.md")
    outputs = []
    for program, ranks in (("".join(training_blocks), None), ("".join(training_blocks), 2), (serving_block, None)):
        run = run_python("-c", program, ranks=ranks, cwd=tmp_path)
        assert run.returncode == 0, run.stderr
        outputs.append(run.stdout)
    assert "step 200" in outputs[0] and outputs[1].count("step 400") == 2
    assert all(float(loss) < 0.1 for loss in re.findall(r"loss (\d\.\d{3})", outputs[1]))
    assert json.loads(outputs[2]) == pytest.approx([1, 0], abs=0.1)


def test_documented_programs_are_all_tested():
    counts = {page: len(find_programs(page)) for page in PAGES if find_programs(page)}
    assert counts == {"README.md": 2, "docs/keras.md": 1, "docs/eager.md": 1, "docs/tutorial.md": 1}


@pytest.mark.parametrize("page", PAGES)
def test_code_parses_and_names_and_links_exist(page):
    for code in find_code_blocks(page):
        ast.parse(code)
        assert all(name == "keras" or hasattr(mx_rec, name) for name in re.findall(r"(?<!from )\bmx_rec\.(\w+)", code))
    for target, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", (ROOT / page).read_text("utf-8")):
        text = ((ROOT / page).parent / target if target else ROOT / page).read_text("utf-8", "replace")
        headings = [re.sub(r"[^\w -]", "", line).lower().replace(" ", "-") for line in re.findall("(?m)^#+ (.*)", text)]
        assert not anchor or anchor in headings, (target, anchor)
