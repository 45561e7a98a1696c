"""Saves, restores and exports without a framework."""

from pathlib import Path

import numpy as np
import pytest
from checkpoint_tables import create_table, read_table_state, restore_checkpoint, save_checkpoint, train_table
from workloads import EDGE_CASE_KEYS

from mx_rec.checkpoint import manifest, restore
from mx_rec.checkpoint.deltas import SaveOptions
from mx_rec.checkpoint.errors import CheckpointError
from mx_rec.checkpoint.row_export import count_exported_rows, export_rows
from mx_rec.config import PolicyConfig
from mx_rec.storage.blocks import Block

DELTA_SAVE = SaveOptions(accepts_delta_base=lambda base: True, starts_chain=True)
ADMIT_AT_2 = PolicyConfig(admission_threshold=2, time_to_live=1)


@pytest.mark.parametrize("scheme", ["", "file://"])
@pytest.mark.parametrize("policy", [None, ADMIT_AT_2, ADMIT_AT_2._replace(bloom_filter_keys=64)])
def test_restore_of_a_full_save_continues_like_the_saved_table(tmp_path, scheme, policy):
    expected = train_table(create_table(policy=policy), EDGE_CASE_KEYS, EDGE_CASE_KEYS, [50, 51, 51])
    actual = train_table(create_table("other", policy=policy), [99, 99])
    save_checkpoint(f"{scheme}{tmp_path}/model", {"items": expected})
    restore_checkpoint(f"{scheme}{tmp_path}/model", {actual: "items"})
    assert read_table_state(actual) == read_table_state(expected)
    for table in (actual, expected):
        train_table(table, [50, 51, 52, 52])
    assert read_table_state(actual) == read_table_state(expected)


def test_restore_of_a_delta_applies_changes_and_evictions(tmp_path):
    expected = train_table(create_table(policy=ADMIT_AT_2), [1, 1, 2, 3, 3])
    save_checkpoint(tmp_path / "model-1", {"items": expected}, options=DELTA_SAVE)
    train_table(expected, [3], [3], [3, 4, 5, 5]).evict()
    save_checkpoint(tmp_path / "model-2", {"items": expected}, options=DELTA_SAVE)
    actual = create_table(policy=ADMIT_AT_2)
    assert len(restore_checkpoint(tmp_path / "model-2", {actual: "items"}).chain) == 2
    assert read_table_state(actual) == read_table_state(expected)
    assert actual.items()[0].tolist() == [3, 5]


def save_chain(directory, table, steps):
    for step in steps:
        save_checkpoint(directory / f"model-{step}", {"items": train_table(table, [step])}, options=DELTA_SAVE)


def test_save_of_a_delta_parses_only_its_base_manifest(tmp_path, monkeypatch):
    table = create_table()
    save_chain(tmp_path, table, range(6))
    parsed_paths = []
    read_manifest = manifest.read_manifest
    monkeypatch.setattr(manifest, "read_manifest", lambda path: parsed_paths.append(path) or read_manifest(path))
    save_chain(tmp_path, table, [6])
    assert [Path(path).parent.name for path in parsed_paths] == ["delta-sparse-model-5"]
    actual = create_table()
    assert len(restore_checkpoint(tmp_path / "model-6", {actual: "items"}).chain) == 7
    assert read_table_state(actual) == read_table_state(table)


@pytest.mark.parametrize("pattern", ["*-0/*.rows", "*-2/*.rows", "*-0/manifest.json", "*-2/manifest.json"])
@pytest.mark.parametrize("damage", ["removed", "truncated"])
def test_save_of_a_delta_on_a_chain_that_was_damaged_after_its_verification_is_full(tmp_path, pattern, damage):
    table = create_table()
    save_chain(tmp_path, table, range(5))
    (path,) = tmp_path.glob(pattern)
    if damage == "removed":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:-9])
    save_chain(tmp_path, table, [5])
    actual = create_table()
    assert len(restore_checkpoint(tmp_path / "model-5", {actual: "items"}).chain) == 1
    assert read_table_state(actual) == read_table_state(table)


def test_save_over_a_checkpoint_replaces_its_tables_and_dense_part(tmp_path):
    table = create_table()
    for key, dense_data in [(1, b"first"), (2, b"second")]:

        def save_dense(prefix, data=dense_data):
            Path(prefix + ".index").write_bytes(data)

        save_checkpoint(tmp_path / "model", {"items": train_table(table, [key])}, save_dense=save_dense)
    actual = create_table()
    restored_data = []
    restore_checkpoint(
        tmp_path / "model",
        {actual: "items"},
        restore_dense=lambda checkpoint: restored_data.append(Path(checkpoint.dense_prefix + ".index").read_bytes()),
    )
    assert restored_data == [b"second"]
    assert read_table_state(actual) == read_table_state(table)


def test_restore_of_a_damaged_file_raises_and_keeps_the_contents(tmp_path):
    table = train_table(create_table(), [1, 2])
    save_checkpoint(tmp_path / "model", {"items": table})
    expected = read_table_state(train_table(table, [3]))
    (path,) = tmp_path.glob("sparse-model/*.rows")
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(CheckpointError, match=r"\.rows is damaged: a checksum does not match"):
        restore_checkpoint(tmp_path / "model", {table: "items"})
    assert read_table_state(table) == expected


def test_concatenate_blocks_with_a_repeated_key_keeps_its_last_entry():
    keys_by_block = [[1, 2], [3, 1]]
    blocks = [Block.from_keys(np.array(keys), None, np.full((2, 1), index)) for index, keys in enumerate(keys_by_block)]
    result = restore._concatenate_blocks(blocks, may_repeat_keys=True)
    assert dict(zip(result.keys, result.values[:, 0])) == {2: 0, 3: 1, 1: 1} and result.keys.size == 3


@pytest.mark.parametrize(
    ("options", "expected_keys"),
    [({}, [-5, 1, 7]), ({"policy": ADMIT_AT_2}, [-5, 1]), ({"vocabulary_size": 3}, [-5, 0, 1, 2, 7])],
)
def test_export_rows_yields_each_readable_key_once(options, expected_keys):
    table = train_table(create_table(**options), [-5, -5, 1, 1, 7])
    with table.storage.pause_tier_movement():
        assert count_exported_rows(table.sharded_table) == len(expected_keys)
        keys, rows = map(np.concatenate, zip(*export_rows(table.sharded_table)))
    assert sorted(keys.tolist()) == expected_keys
    assert np.array_equal(rows, table.get(keys))
