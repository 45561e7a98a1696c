"""Freezes the import paths and signatures that programs rely on. Changing a line here breaks those programs."""

import importlib
import inspect
import operator
import re
from pathlib import Path

import pytest
from helpers import create_test_table

import mx_rec

FROZEN = [line for line in Path(__file__).with_name("public_names.txt").read_text("utf-8").splitlines() if line]
KERAS_LINES = [line for line in FROZEN if line.startswith("mx_rec.keras ")]


def describe_name(module, name):
    value = operator.attrgetter(name)(importlib.import_module(module))
    if isinstance(value, (str, int)):
        return f"{module} {name} = {value!r}"
    if not callable(value) or (isinstance(value, type) and (issubclass(value, Exception) or hasattr(value, "mapping"))):
        return f"{module} {name}"
    is_plain_class = isinstance(value, type) and not issubclass(value, tuple)
    parameters = inspect.signature(value.__init__ if is_plain_class else value).parameters.values()
    unannotated = [
        parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"
    ]
    return f"{module} {name}{inspect.Signature(unannotated)}"


def describe_lines(lines):
    return [describe_name(*re.match(r"(\S+) ([\w.]+)", line).groups()) for line in lines]


@pytest.mark.all_versions
@pytest.mark.usefixtures("initialized")
def test_paths_and_signatures_are_frozen():
    lines = [line for line in FROZEN if line not in KERAS_LINES]
    assert describe_lines(lines) == lines


def test_keras_paths_and_signatures_are_frozen():
    pytest.importorskip("keras", "3.0")
    assert describe_lines(KERAS_LINES) == KERAS_LINES
    assert set(mx_rec.keras.__all__) <= {re.split("[ (]", line)[1] for line in KERAS_LINES}


def test_every_exported_name_is_frozen():
    frozen = {re.split("[ (]", line)[1] for line in FROZEN if line.startswith("mx_rec ")}
    assert frozen == set(mx_rec.__all__) - {"__version__"}


def test_table_has_ascend_attributes(graph):
    sizes = {"device_vocabulary_size": 5, "host_vocabulary_size": 9}
    table = create_test_table(4, name="frozen", padding_keys=[3], padding_keys_mask=True, padding_keys_len=64, **sizes)
    assert (table.send_count, table.is_grad) == (None, False)
    mx_rec.sparse_lookup(table, [1], send_count=7)
    expected = {
        "table_name": "frozen",
        "emb_size": 4,
        "embedding_size": [4],
        "init_param": 1.0,
        "is_save": True,
        "is_dp": False,
        "is_hbm": False,
        "is_grad": True,
        "send_count": 7,
        "slice_device_vocabulary_size": 5,
        "slice_host_vocabulary_size": 9,
        "slice_ssd_vocabulary_size": 0,
        "padding_keys": [3],
        "padding_keys_mask": True,
        "padding_keys_len": 64,
    }
    assert {name: getattr(table, name) for name in expected} == expected
