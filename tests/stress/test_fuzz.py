"""A corrupt checkpoint either raises CheckpointError, or loads into a table that works.

Checksums are disabled, because they would detect nearly all corruption before it reached a parser.
"""

import contextlib
import json
import random

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import xxhash
from saving import CheckpointModel, write_ascend_table
from scale import IS_LONG, SEED

import mx_rec
from mx_rec.checkpoint import manifest
from mx_rec.checkpoint.discovery import open_checkpoint
from mx_rec.checkpoint.paths import CheckpointPath

ITERATION_COUNT = 5000 if IS_LONG else 300
EDGE_CASE_INTEGERS = [0, 1, -1, 2, 3, 255, 2**16, 2**31 - 1, 2**31, 2**32, -(2**31), 2**62, 2**63 - 1, -(2**63)]
EDGE_CASE_VALUES = [*EDGE_CASE_INTEGERS, 2**80, 0.5, float("nan"), None, True, "", "rows", "../x", [], {}, [[]], [1, 2]]
THRESHOLDS = {"access_threshold": 2, "eviction_threshold": 2}


def iterate_json_nodes(value):
    """Yields (container, key or index) for each value that is nested in `value`."""
    if not isinstance(value, (dict, list)):
        return
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        yield from iterate_json_nodes(value[key])


def corrupt_json(data, rng):
    document = json.loads(data)
    container, key = rng.choice(list(iterate_json_nodes(document)))
    if rng.random() < 0.2:
        del container[key]
    else:
        document_values = [parent[child] for parent, child in iterate_json_nodes(json.loads(data))]
        replacements = rng.choice([EDGE_CASE_VALUES, EDGE_CASE_VALUES + document_values])
        container[key] = rng.choice(replacements)
    return json.dumps(document).encode()


def corrupt_bytes(data, rng):
    data = bytearray(data)
    offset = rng.randrange(len(data))
    word_offset = offset & -8
    other_word_offset = rng.randrange(len(data)) & -8
    mutation = rng.randrange(5)
    if mutation == 0:
        data[offset] ^= 1 << rng.randrange(8)
    elif mutation == 1:
        del data[offset : offset + rng.randrange(1, 64)]
    elif mutation == 2:
        data[word_offset : word_offset + 8] = data[other_word_offset : other_word_offset + 8]
    else:
        data[word_offset : word_offset + 8] = np.int64(rng.choice(EDGE_CASE_INTEGERS)).tobytes()
    return bytes(data)


def save_delta_chain(directory, **options):
    model = CheckpointModel(**options).train_on_keys([1, 1, 2, 3, 3], [4, 4])
    model.save(directory, 1, save_delta=True, write_meta_graph=False)
    model.train_on_keys([4, 5], [6, 6])
    if model.table.has_eviction:
        model.table.evict()
    return model.save(directory, 2, save_delta=True, write_meta_graph=False)


def save_ascend_checkpoint(directory, **_):
    rows = np.ones((4, 3), np.float32)
    write_ascend_table(directory / "sparse-model-2" / "items", [1, 2, 3, 4], {"embedding": rows})
    return str(directory / "model-2")


@pytest.mark.timeout(300 + ITERATION_COUNT)
@pytest.mark.usefixtures("graph")
@pytest.mark.parametrize(
    ("save_checkpoint", "options"),
    [(save_delta_chain, {}), (save_delta_chain, {"thresholds": THRESHOLDS}), (save_ascend_checkpoint, {})],
    ids=["plain", "with_metadata", "ascend_format"],
)
def test_restore_with_corrupt_file_raises_or_gives_valid_table(tmp_path, monkeypatch, save_checkpoint, options):
    monkeypatch.setattr(manifest, "_compute_checksum", lambda _: "")
    monkeypatch.setattr(xxhash, "xxh3_64_intdigest", lambda *_: 0)
    prefix = save_checkpoint(tmp_path, **options)
    rng = random.Random(SEED)
    model = CheckpointModel(**options)
    paths = sorted(path for path in tmp_path.rglob("*") if path.is_file() and "sparse-" in str(path))

    def read_rows():
        for table in open_checkpoint(CheckpointPath.from_prefix(prefix)).tables.values():
            list(table.iterate_rows())

    def restore_checkpoint():
        if save_checkpoint is save_ascend_checkpoint:
            with model.graph.as_default():
                mx_rec.warm_start(prefix, {model.table.table_name: "items"})
        else:
            model.restore(prefix)

    restore_checkpoint()
    error_count = 0
    for _ in range(ITERATION_COUNT):
        path = rng.choice(paths)
        original_content = path.read_bytes()
        corrupt_content = corrupt_json if path.suffix == ".json" and rng.random() < 0.9 else corrupt_bytes
        path.write_bytes(corrupt_content(original_content, rng))
        with contextlib.suppress(mx_rec.CheckpointError):
            read_rows()
        has_failed = False
        try:
            restore_checkpoint()
        except mx_rec.CheckpointError:
            has_failed = True
            error_count += 1
        path.write_bytes(original_content)
        try:
            model.train_on_keys([1, 2, 7, 7])
        except tf.errors.FailedPreconditionError as error:
            # A restore that fails after it has cleared the table disables lookups until the next restore.
            assert has_failed and "Restore again" in error.message
            restore_checkpoint()
            model.train_on_keys([1, 2, 7, 7])
        if model.table.has_eviction:
            model.table.evict()
        keys = model.table.items()[0].tolist()
        assert len(keys) == len(set(keys)) == model.table.size() and -1 not in keys
    assert 0 < error_count < ITERATION_COUNT
