"""Freezes checkpoint format 1. The literals here are stored in released checkpoints, and must never change."""

import json
import os
import struct
from pathlib import Path

import numpy as np
import pytest
import xxhash
from checkpoint_tables import create_table, read_contents, restore_checkpoint, save_checkpoint, train_table

from mx_rec.checkpoint import commit, manifest
from mx_rec.checkpoint.deltas import SaveOptions
from mx_rec.checkpoint.discovery import find_checkpoint, open_checkpoint, verify_dense_files
from mx_rec.checkpoint.paths import CheckpointPath
from mx_rec.checkpoint.reader import verify_blocks
from mx_rec.config import PolicyConfig
from mx_rec.storage.blocks import BlockKind

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
DELTA_SAVE = SaveOptions(accepts_delta_base=lambda base: True, starts_chain=True)

# Each field has a distinct value, so that two swapped keys fail the comparison.
MANIFEST = manifest.Manifest(
    id="0123456789abcdef",
    save_time=1_800_000_000,
    rank_count=2,
    base=manifest.BaseReference(name="model-1", id="fedcba9876543210"),
    dense_files=[manifest.DenseFile(suffix=".index", byte_count=11, checksum="1" * 16)],
    tables=[
        manifest.TableEntry(
            name="items",
            dim=4,
            optimizer_state=(("accumulator", 0.5),),
            metadata_word_count=7,
            row_count=12,
            pending_key_count=13,
            progress=manifest.TableProgress(
                seed=-14,
                clock=15,
                clock_has_timestamps=True,
                step_count=16,
                update_count=17,
                threshold_history=[18.0],
                last_eviction_check_step=19,
                last_eviction_time=20.5,
            ),
            shard_files=[
                manifest.ShardFile(rank=1, kind=BlockKind.PENDING, key_count=5, byte_count=21, checksum="2" * 16)
            ],
            is_sharded_by_hash=True,
            filter_line_count=22,
        )
    ],
)
MANIFEST_JSON = {
    "id": "0123456789abcdef",
    "time": 1_800_000_000,
    "ranks": 2,
    "base": {"name": "model-1", "id": "fedcba9876543210"},
    "dense": [{"suffix": ".index", "bytes": 11, "checksum": "1" * 16}],
    "tables": [
        {
            "name": "items",
            "dim": 4,
            "state": [["accumulator", 0.5]],
            "record_words": 7,
            "rows": 12,
            "waiting_keys": 13,
            "progress": {
                "seed": -14,
                "clock": 15,
                "clock_has_timestamps": True,
                "steps": 16,
                "last_hooked_step": 19,
                "thresholds_set": [18.0],
                "updates": 17,
                "last_eviction_time": 20.5,
            },
            "parts": [{"rank": 1, "kind": "waiting", "keys": 5, "bytes": 21, "checksum": "2" * 16}],
            "is_by_owner": False,
            "is_by_hash": True,
            "filter_lines": 22,
        }
    ],
}


def open_prefix(prefix):
    return open_checkpoint(CheckpointPath.from_prefix(str(prefix)))


def test_encode_manifest_writes_the_released_json_keys():
    checksum = xxhash.xxh3_64_hexdigest(json.dumps(MANIFEST_JSON, sort_keys=True, separators=(",", ":")).encode())
    expected = {"format": 1, "checksum": checksum, "content": MANIFEST_JSON}
    assert manifest.encode_manifest(MANIFEST).decode() == json.dumps(expected, indent=1)


def test_read_manifest_returns_the_encoded_manifest(tmp_path):
    (tmp_path / "manifest.json").write_bytes(manifest.encode_manifest(MANIFEST))
    assert manifest.read_manifest(str(tmp_path / "manifest.json")) == MANIFEST


def test_manifest_mapping_covers_every_attribute():
    for record_type, fields in manifest._FIELDS.items():
        assert sorted(field.attribute for field in fields) == sorted(record_type._fields)


def test_save_writes_the_released_file_names(tmp_path):
    policy = PolicyConfig(admission_threshold=2, time_to_live=1)
    tables = {
        "items": train_table(create_table(policy=policy), [1, 1, 2]),
        "users": train_table(create_table("users", policy=policy._replace(bloom_filter_keys=8)), [3, 3]),
    }
    save_checkpoint(tmp_path / "model-1", tables, options=DELTA_SAVE)
    train_table(tables["items"], [4], [4], [4], [4]).evict()
    save_checkpoint(tmp_path / "model-2", tables, options=DELTA_SAVE)
    delta_id, base_id = [entry.manifest.id for entry in open_prefix(tmp_path / "model-2").chain]
    base_names = {f"{base_id}-{suffix}" for suffix in ("0-0.rows", "0-0.waiting", "1-0.rows", "1-0.filter")}
    delta_names = {f"{delta_id}-{suffix}" for suffix in ("0-0.rows", "0-0.removed", "1-0.filter")}
    assert set(os.listdir(tmp_path)) == {"sparse-model-1", "delta-sparse-model-2"}
    assert set(os.listdir(tmp_path / "sparse-model-1")) == {"manifest.json", *base_names}
    assert set(os.listdir(tmp_path / "delta-sparse-model-2")) == {"manifest.json", *delta_names}
    commit.mark_deleted(CheckpointPath(str(tmp_path), "model-1"))
    assert set(os.listdir(tmp_path / "sparse-model-1")) == {"retired", f"{base_id}.json", *base_names}


def test_save_writes_the_released_block_layout(tmp_path):
    table = create_table(dim=2)
    table.assign([7], [[1.5, -2]])
    save_checkpoint(tmp_path / "model", {"items": table})
    (path,) = tmp_path.glob("sparse-model/*.rows")
    body = struct.pack("<qff", 7, 1.5, -2)
    checksum = xxhash.xxh3_64_intdigest(body, xxhash.xxh3_64_intdigest(path.name.encode()))
    assert path.read_bytes() == struct.pack("<QQ", 1, checksum) + body


@pytest.mark.parametrize(
    "prefix",
    [
        "format_1/model-1",
        "format_1/model-2",
        "format_1/waiting/model",
        "format_1_counts/model-1",
        "format_1_counts/model-2",
    ],
)
def test_released_checkpoint_passes_all_checks(prefix):
    checkpoint = open_checkpoint(find_checkpoint(str(DATA_DIRECTORY / prefix)))
    verify_dense_files(checkpoint)
    table = checkpoint.get_table("items")
    for reader in table.readers:
        reader.check_size()
    verify_blocks(table.readers)
    assert sum(keys.size for keys, _ in table.iterate_rows()) == table.entry.row_count > 0


def test_released_delta_of_two_ranks_restores_the_expected_keys():
    expected = json.loads((DATA_DIRECTORY / "format_1" / "expected.json").read_text())
    table = create_table(policy=PolicyConfig(admission_threshold=3, time_to_live=2, max_keys=100, bloom_filter_keys=8))
    checkpoint = restore_checkpoint(DATA_DIRECTORY / "format_1" / "model-2", {table: "items"})
    expected_contents = {key: (metadata, values) for key, metadata, values in expected["keys"]}
    assert read_contents(checkpoint.get_table("items").iterate_blocks()) == expected_contents
    assert read_contents(table.storage.export_blocks()) == expected_contents
    assert table.storage.get_counters().seed == 2976562941701339866


def test_released_checkpoint_with_modulo_owners_restores_the_expected_rows():
    table = create_table(dim=2)
    restore_checkpoint(DATA_DIRECTORY / "format_1_counts" / "model-2", {table: "items"})
    keys, rows = table.items()
    assert np.array_equal(keys, np.arange(21))
    assert rows.tolist() == [[30, 30] if key == 3 else [key, -key] for key in range(21)]
