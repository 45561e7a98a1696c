"""The TensorFlow 1 API that `mxrec run` gives scripts on TensorFlow 2."""

import functools
import importlib.util

import numpy as np
import pytest
import tensorflow
from cluster import run_python, run_script
from helpers import open_session

from mx_rec.compat.script_analysis import TF1_ONLY_NAMES
from mx_rec.compat.tf1_api import tf1_module as tf
from mx_rec.tf.internals.estimators import HAS_ESTIMATORS
from mx_rec.tf.internals.version import IS_TF1

HAS_KERAS_3 = not HAS_ESTIMATORS
needs_tf2 = pytest.mark.skipif(IS_TF1, reason="needs TensorFlow 2")

# This module uses only names that TensorFlow 2 has too, with other meanings.
TF1_HELPER = """
import tensorflow as tf
from tensorflow.nn import dropout

def count_retained_values():
    return tf.math.count_nonzero(dropout(tf.ones([50]), 1.0))
"""
TF1_SCRIPT = """
import tensorflow as tf
import tensorflow.contrib.layers as contrib_layers
from tensorflow.core.protobuf.rewriter_config_pb2 import RewriterConfig
from tensorflow.compat.v1.train import Optimizer
from npu_bridge.npu_init import *
import helper, installed_library, mx_rec

assert hasattr(installed_library.tf, "Session") == tf.__version__.startswith("1.")
mx_rec.init()
iterator = tf.data.Dataset.range(8).batch(2, drop_remainder=True).make_initializable_iterator()
table = mx_rec.create_table(tf.int64, 3, "items", tf.ones_initializer())
rows = mx_rec.sparse_lookup(table, iterator.get_next())
assert rows.shape[1].value == 3
with tf.compat.v1.variable_scope("model"):
    outputs = contrib_layers.fully_connected(rows, 1, None, weights_initializer=tf.zeros_initializer())
loss = tf.losses.mean_squared_error(tf.ones([2, 1]), outputs)
tf.summary.scalar("loss", loss)
train = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
with tf.Session(config=tf.ConfigProto()) as session:
    session.run([tf.global_variables_initializer(), iterator.initializer])
    for _ in range(3):
        session.run([train, tf.summary.merge_all()])
    assert session.run(loss) < 0.01 and session.run(helper.count_retained_values()) == 50
assert (table.get(list(range(8))) == 1).all()
"""
TF2_SCRIPT = """
import os, sys
import tensorflow as tf

assert tf is sys.modules["tensorflow"] and "TF_USE_LEGACY_KERAS" not in os.environ
assert isinstance(tf.TensorShape([2])[0], int)
if tf.__version__.startswith("1."):
    tf.Session()
getattr(tf, "placeholder")
"""
LAYERS_SCRIPT = """
import sys
import tensorflow as tf
from tensorflow.keras import losses

outputs = tf.layers.dense(tf.ones([1, 2]), 1, kernel_initializer=tf.ones_initializer())
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    assert session.run(losses.MeanSquaredError()([[0.0]], outputs)) == 4
assert "tf_keras" not in sys.modules or "keras" not in sys.modules, "TensorFlow was imported with Keras 3"
"""


@pytest.mark.all_versions
def test_run_tf1_script_gets_tf1_api_and_constant_table_with_one_warning(tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "installed_library.py").write_text("import tensorflow as tf")
    (tmp_path / "helper.py").write_text(TF1_HELPER)
    (tmp_path / "main.py").write_text(f"import sys\nsys.path.append('site-packages'){TF1_SCRIPT}")
    assert run_script("main.py", cwd=tmp_path).stderr.count("table 'items' stays constant") == 1


@needs_tf2
def test_run_tf2_script_keeps_tf2_api_and_error_suggests_option(tmp_path):
    (tmp_path / "main.py").write_text(TF2_SCRIPT)
    stderr = run_python("-m", "mx_rec", "run", "main.py", cwd=tmp_path).stderr
    assert "tf.placeholder belongs to the TensorFlow 1 API; select it with `mxrec run --tf-api 1`" in stderr


@needs_tf2
@pytest.mark.parametrize(("api", "name"), [("1", "getattr(tf, 'Session')"), ("2", "lambda: tf.Session")])
def test_run_tf_api_option_overrides_detection(tmp_path, api, name):
    (tmp_path / "main.py").write_text(f"import tensorflow as tf\n{name}\nprint(hasattr(tf, 'placeholder'))")
    assert run_script("--tf-api", api, "main.py", cwd=tmp_path).stdout.split() == [str(api == "1")]


@needs_tf2
@pytest.mark.skipif(HAS_KERAS_3 and not importlib.util.find_spec("tf_keras"), reason="tf-keras is not installed")
def test_run_script_with_layers_gets_legacy_keras(tmp_path):
    (tmp_path / "main.py").write_text(LAYERS_SCRIPT)
    run_script("main.py", cwd=tmp_path, use_new_interpreter=True)


@pytest.mark.skipif(not HAS_KERAS_3, reason="needs Keras 3")
def test_run_script_with_layers_without_tf_keras_names_the_package(tmp_path):
    (tmp_path / "main.py").write_text("import tensorflow as tf\ntf.layers.dense")
    code = "import sys; sys.modules['tf_keras'] = None; from mx_rec.__main__ import main; main(['run', 'main.py'])"
    last_line = run_python("-c", code, cwd=tmp_path).stderr.splitlines()[-1]
    assert last_line.startswith("ImportError: tf.layers") and "tf-keras" in last_line


@needs_tf2
def test_tf1_only_names_exist_only_in_tf1_api():
    def has_attribute(module, dotted_name):
        *parent_names, name = dotted_name.split(".")
        return name in dir(functools.reduce(getattr, parent_names, module))

    assert [name for name in TF1_ONLY_NAMES if has_attribute(tensorflow, name) or not has_attribute(tf, name)] == []


@pytest.mark.all_versions  # on TensorFlow 1.15, this checks the expected values against the real tf.contrib
def test_contrib_symbols_match_tf1(graph):
    layers = tf.contrib.layers
    initializers = [
        layers.xavier_initializer(seed=1),
        layers.xavier_initializer(uniform=False, seed=1),
        layers.variance_scaling_initializer(factor=2.0, mode="FAN_IN", uniform=False, seed=1),
    ]
    deviations = [tf.math.reduce_std(initializer([300, 100])) for initializer in initializers]
    weights = tf.constant([[1.0], [-2.0]])
    penalties = [layers.l1_regularizer(0.5)(weights), layers.l2_regularizer(0.5)(weights)]
    outputs = layers.fully_connected([[1.0, 2.0], [-3.0, 1.0]], 1, weights_initializer=tf.ones_initializer(), scope="a")
    with open_session() as session:
        np.testing.assert_allclose(session.run(deviations), np.sqrt([1 / 200, 1.006 / 200, 2.012 / 300]), rtol=0.015)
        assert session.run(penalties) == [1.5, 1.25] and session.run(outputs).tolist() == [[3], [0]]
    assert [variable.name for variable in tf.trainable_variables()] == ["a/weights:0", "a/biases:0"]
    assert layers.l1_regularizer(0.0)(weights) is None

    parameters = tf.contrib.training.HParams(size=1, logger=None)
    parameters.size = 2
    parameters.unlisted = 3
    parameters.add_hparam("rate", 0.5)
    assert parameters.values() == {"size": 2, "logger": None, "rate": 0.5}


@needs_tf2
def test_contrib_absent_symbol_error_lists_available_names():
    with pytest.raises(AttributeError, match=r"contrib\.layers\.conv2d needs TensorFlow 1\.15.*l1_regularizer"):
        _ = tf.contrib.layers.conv2d
