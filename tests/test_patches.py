"""The table of patches on TensorFlow, and the dispatcher of session runs."""

import collections

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from cluster import run_python
from tensorflow.core.protobuf.config_pb2 import CallableOptions

from mx_rec.tf import run_dispatch
from mx_rec.tf.patches import list_patches
from mx_rec.tf.run_dispatch import RunStage, add_callable_listener, add_close_listener, add_run_interceptor

pytestmark = pytest.mark.all_versions

PATCHING_PROGRAM = """
import inspect
import tensorflow

def count_wrappers(function):
    count = 0
    while function is not None:
        count += "mx_rec" in getattr(function, "__globals__", {}).get("__name__", "")
        function = getattr(function, "__wrapped__", None)
    return count

def list_wrapper_counts():
    return [count_wrappers(inspect.getattr_static(patch.owner, patch.attribute, None)) for patch in all_patches]

import mx_rec
from mx_rec.tf import patches

all_patches = patches.list_patches(is_distributed=True, has_gpus=True)
assert mx_rec.create_table and not any(list_wrapper_counts())

patches.install_session_patches()
for _ in range(2):
    mx_rec.init()
    mx_rec.terminate_config_initializer()
expected_patches = patches.list_patches(is_distributed=True, has_gpus=bool(patches.gpus.get_visible_gpus()))
assert list_wrapper_counts() == [int(patch in expected_patches) for patch in all_patches]
for patch in expected_patches:
    assert all(getattr(module, patch.attribute) is getattr(patch.owner, patch.attribute) for module in patch.aliases)
"""


def test_patch_table_has_one_row_per_attribute():
    patches = list_patches(is_distributed=True, has_gpus=True)
    row_counts = collections.Counter((patch.owner, patch.attribute) for patch in patches)
    assert [target for target, row_count in row_counts.items() if row_count > 1] == []


def test_import_patches_nothing_and_repeated_init_wraps_each_attribute_once():
    result = run_python("-c", PATCHING_PROGRAM, ranks=2)
    assert result.returncode == 0, result.stderr


@pytest.fixture
def session(graph, monkeypatch):
    """A session that is patched, but has no interceptors or listeners."""
    monkeypatch.setattr(run_dispatch, "_registry", run_dispatch._Registry())
    with tf.Session() as session:
        yield session


def add_recording_interceptors():
    """Adds an interceptor for each stage, innermost first, and returns the list in which they record their calls."""
    calls = []

    def add_interceptor(stage):
        def record_call(run):
            calls.append((stage, run.op_names))
            return run.proceed()

        add_run_interceptor(stage, record_call)
        add_run_interceptor(stage, record_call)  # has no effect

    for stage in reversed(RunStage):
        add_interceptor(stage)
    return calls


def test_run_calls_each_interceptor_once_in_stage_order(session):
    calls = add_recording_interceptors()
    assert session.run([tf.constant(3, name="value"), tf.no_op("target")]) == [3, None]
    assert calls == [(stage, ("value", "target")) for stage in RunStage]


def test_callable_skips_stages_that_change_the_run(session):
    calls = add_recording_interceptors()
    listener_calls = []
    add_callable_listener(lambda *arguments: listener_calls.append(arguments))
    tf.negative(tf.placeholder(tf.float32, [], "input"), "output")
    negate = session._make_callable_from_options(CallableOptions(feed=["input:0"], fetch=["output:0"]))
    assert negate(np.array(2, np.float32)) == [-2]
    assert listener_calls == [(session, ("output",), {"input:0"})]
    expected_stages = [RunStage.TABLE_CHECKS, RunStage.DEADLINES, RunStage.END_OF_DATA, RunStage.DEVICE_CACHE]
    assert calls == [(stage, ("output",)) for stage in expected_stages]


def test_repeated_run_starts_each_iteration_without_earlier_extensions(session):
    counter = tf.Variable(0, use_resource=True)
    amount = tf.placeholder_with_default(1, [], "amount")
    increment = tf.group(counter.assign_add(amount), tf.no_op(), name="increment")
    target = tf.no_op("target")
    session.run(counter.initializer)
    inner_runs = []

    def repeat_run(run):
        return run.proceed_repeatedly(3)

    def extend_run(run):
        if "target" in run.op_names:
            assert not run.fed_names
            run.extend({amount: np.array(10, np.int32)}, [increment])
        return run.proceed()

    def record_run(run):
        inner_runs.append((run.op_names, run.fed_names))
        return run.proceed()

    add_run_interceptor(RunStage.REPETITION, repeat_run)
    add_run_interceptor(RunStage.ORDERING, extend_run)
    add_run_interceptor(RunStage.DENSE_SYNC, record_run)
    session.run(target)
    assert inner_runs == [(("target", "increment"), {"amount:0"})] * 3
    assert session.run(counter) == 30


def test_close_with_failing_listener_calls_other_listeners_and_closes_session(session):
    closing_session = tf.Session()
    calls = []

    def record_call(session):
        if session is closing_session:
            calls.append("before")

    def raise_error(session):
        if session is closing_session and not session._closed:
            assert not calls
            raise ValueError("the listener failed")

    add_close_listener(before=record_call)
    add_close_listener(before=raise_error)
    with pytest.raises(ValueError, match="the listener failed"):
        closing_session.close()
    assert calls == ["before"] and closing_session._closed
