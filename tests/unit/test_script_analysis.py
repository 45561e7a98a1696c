"""How `mxrec run` decides which TensorFlow API a script is written for."""

import os

import pytest

import mx_rec
from mx_rec.compat.script_analysis import find_requirements, is_program_file

IMPORT = "import tensorflow as tf\n"
STAR_IMPORT = "from npu_bridge.npu_init import *\n"


def analyze_program(directory, sources):
    for name, source in sources.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(source)
    search_path = [str(directory), str(directory / "venv" / "site-packages")]
    return find_requirements([str(directory / "main.py")], str(directory.resolve()), search_path)


@pytest.mark.parametrize(
    ("source", "needs_tf1_api", "needs_legacy_keras"),
    [
        (IMPORT + "tf.Session()", True, False),
        (IMPORT + "def build():\n    return tf.layers.dense", True, True),
        ("import tensorflow\ntensorflow.train.AdamOptimizer", True, False),
        ("from tensorflow import train\ntrain.Saver", True, False),
        ("from tensorflow.contrib import layers", True, False),
        (STAR_IMPORT + "tf.placeholder", True, False),
        (IMPORT + "tf.compat.v1.layers.dense", False, True),
        ("import tensorflow.compat.v1 as tf\ntf.Session", False, False),
        (IMPORT + "from npu_device.compat.v1.npu_init import *\ntf.Session", False, False),
        (IMPORT + "tf.keras.layers.Dense, tf.train.Checkpoint, tf.random_normal_initializer", False, False),
        (IMPORT + "# tf.Session\n'tf.Session'\nother.Session", False, False),
        (IMPORT + "if tf.__version__ < '2':\n    tf.Session", False, False),
        (IMPORT + "try:\n    tf.Session\nexcept AttributeError:\n    pass", False, False),
        (IMPORT + "try:\n    tf.Session\nexcept KeyboardInterrupt:\n    pass", True, False),
        (IMPORT + "tf.Session(", False, False),
    ],
)
def test_find_requirements_single_file_detects_api(tmp_path, source, needs_tf1_api, needs_legacy_keras):
    requirements = analyze_program(tmp_path, {"main.py": source})
    assert [reference is not None for reference in requirements] == [needs_tf1_api, needs_legacy_keras]


def test_find_requirements_imported_modules_are_followed(tmp_path):
    sources = {
        "main.py": "def main():\n    import namespace.package.first",
        "namespace/package/__init__.py": "import main",
        "namespace/package/first.py": "from .. import second",
        "namespace/second.py": IMPORT + "tf.get_variable",
    }
    expected = ("tensorflow.get_variable", str(tmp_path / "namespace" / "second.py"), 2)
    assert analyze_program(tmp_path, sources).tf1_api == expected


def test_find_requirements_installed_and_unused_modules_are_ignored(tmp_path):
    tf1_source = IMPORT + "tf.Session"
    sources = {"main.py": "import library", "venv/site-packages/library.py": tf1_source, "unused.py": tf1_source}
    assert analyze_program(tmp_path, sources).tf1_api is None


def test_is_program_file_libraries_are_excluded_unless_they_contain_the_program():
    assert not is_program_file(mx_rec.__file__, os.path.dirname(mx_rec.__path__[0]))
    assert not is_program_file(os.__file__, "/")
    assert not is_program_file("/env/site-packages/other/model.py", "/env/site-packages/trainer")
    assert is_program_file("/env/site-packages/trainer/model.py", "/env/site-packages/trainer")
    assert is_program_file("/project/common.py", "/project/model")
