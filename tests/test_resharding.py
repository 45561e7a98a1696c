"""Checkpoints that are restored with other owners than they were saved with."""

import shutil
from pathlib import Path

import pytest
from saving import CheckpointModel

import mx_rec
from mx_rec.storage.batch_plan import compute_key_owners

# Two ranks saved a base and a delta, with abs(key) % 2 as a key's owner. Its files must never change.
# The Bloom filters count each key of FILTERED_KEYS twice.
MODULO_CHECKPOINT = Path(__file__).parent / "data" / "format_1_counts"
SAVED_ROWS = {**{key: [key, -key] for key in range(21)}, 3: [30, 30]}
FILTERED_KEYS = list(range(100, 110))


def create_model(threshold=3, filter_size=200):
    model = CheckpointModel(None, {"access_threshold": threshold}, dim=2, policy=mx_rec.BloomFilter(filter_size))
    with model.graph.as_default():
        model.saver = type(model.saver)({"items": model.table.variable})
    return model


def get_local_rows(model):
    keys, rows = model.table.items()
    assert (compute_key_owners(keys, mx_rec.get_rank_size()) == mx_rec.get_rank_id()).all()
    return dict(zip(keys.tolist(), rows.tolist()))


def merge_rows(rows_by_rank):
    return {key: row for rows in rows_by_rank for key, row in rows.items()}


@pytest.mark.parametrize("rank_count", [1, 2])
def test_restore_modulo_checkpoint_keeps_rows_and_filter_counts(run_on_ranks, rank_count):
    def restore_and_train(rank):
        model = create_model().restore(MODULO_CHECKPOINT / "model-2")
        restored = get_local_rows(model)
        return restored, get_local_rows(model.train_on_keys([*FILTERED_KEYS, 500] if rank == 0 else []))

    restored, trained = map(merge_rows, zip(*run_on_ranks(rank_count, restore_and_train)))
    assert restored == SAVED_ROWS
    assert sorted(trained) == [*SAVED_ROWS, *FILTERED_KEYS]


def test_restore_new_delta_on_modulo_base_keeps_rows_and_filter_counts(run_on_ranks, tmp_path):
    directory = tmp_path / "run"
    shutil.copytree(str(MODULO_CHECKPOINT), str(directory))

    def save_delta(rank):
        model = create_model()
        model.save(tmp_path / "other", save_delta=True, write_meta_graph=False)  # starts the tracking of dirty keys
        model.restore(directory / "model-2").table.assign([4, 5], [[1, 1], [2, 2]])
        model.train_on_keys([600] if rank == 0 else []).save(directory, 3, save_delta=True, write_meta_graph=False)

    def restore_and_train(rank, filter_size):
        model = create_model(filter_size=filter_size).restore(directory / "model-3")
        restored = get_local_rows(model)
        return restored, get_local_rows(model.train_on_keys([*FILTERED_KEYS, 500, 500, 600, 600] if rank == 0 else []))

    run_on_ranks(2, save_delta)
    assert (directory / "delta-sparse-model-3").is_dir()
    for rank_count, filter_size in [(2, 200), (1, 200), (2, 1000)]:
        restored, trained = map(merge_rows, zip(*run_on_ranks(rank_count, restore_and_train, filter_size)))
        assert restored == {**SAVED_ROWS, 4: [1, 1], 5: [2, 2]}
        assert sorted(trained) == [*SAVED_ROWS, *FILTERED_KEYS, 600]
