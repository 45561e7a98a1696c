"""Checkpoints that Ascend mx_rec wrote or that its scripts name, and those that an evaluation job saved again."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from helpers import create_test_table
from saving import CheckpointModel, write_ascend_table

import mx_rec

pytestmark = pytest.mark.usefixtures("graph")


def write_dense(prefix, values):
    with tf.Graph().as_default(), tf.Session() as session:
        session.run([tf.Variable(value, name=name).initializer for name, value in values.items()])
        return tf.train.Saver().save(session, str(prefix), write_meta_graph=False)


def test_restore_ascend_checkpoint_continues_adam_bias_correction(tmp_path):
    powers = {"beta1_power_1": 0.9**20, "beta2_power_1": 0.999**20}
    prefix = write_dense(tmp_path / "model-7", {"beta1_power": 0.5, "beta2_power": 0.5, **powers})
    ones = np.ones((1, 1), np.float32)
    arrays = {"embedding": 0 * ones, "LazyAdam_momentum": ones, "LazyAdam_velocity": ones}
    write_ascend_table(tmp_path / "sparse-model-7" / "items", [1], arrays)
    for name in ("beta1_power", "beta2_power"):  # a dense optimizer's
        tf.Variable(0.0, name=name, trainable=False)
    table = create_test_table(1, name="items")
    loss = tf.reduce_sum(mx_rec.sparse_lookup(table, np.array([1])))  # a gradient of 1 keeps both moments at 1
    train_op = mx_rec.lazy_adam.create_hash_optimizer(1.0).minimize(loss)
    with tf.Session() as session:
        tf.train.Saver().restore(session, prefix)
        session.run(train_op)
    np.testing.assert_allclose(table.get([1]), [[-np.sqrt(1 - 0.999**20) / (1 - 0.9**20)]], rtol=1e-4)


def test_restore_of_an_evaluation_jobs_save_continues_adam_bias_correction(tmp_path):
    expected = CheckpointModel().train_on_keys([1, 2], [2], [1])
    evaluation = CheckpointModel(None).restore(expected.save(tmp_path / "training"))
    actual = CheckpointModel().restore(evaluation.save(tmp_path / "evaluation"))
    np.testing.assert_allclose(
        actual.train_on_keys([1]).table.get([1]), expected.train_on_keys([1]).table.get([1]), atol=1e-5
    )


def test_save_with_the_rank_in_the_prefix_restores_and_prunes(run_on_ranks, tmp_path):
    def save_and_restore(rank):
        model = CheckpointModel(None, saver={"max_to_keep": 1})
        with model.session:
            for step in (6, 7):
                model.train_on_keys(range(step)).saver.save(model.session, f"{tmp_path}/model-{rank}", step)
        return CheckpointModel(None).restore(f"{tmp_path}/model-{rank}-7").contents == model.contents != {}

    assert run_on_ranks(2, save_and_restore) == [True, True]
    assert sorted(path.name for path in tmp_path.glob("sparse-*")) == ["sparse-model-0-7", "sparse-model-1-7"]


def test_restore_ascend_checkpoint_gives_merged_tables_their_groups_rows(tmp_path):
    prefix = write_dense(tmp_path / "model-7", {"weight": 0.0})
    for index, dim in enumerate([2, 1]):
        rows = np.full((1, dim), index + 1, np.float32)
        write_ascend_table(tmp_path / "sparse-model-7" / f"mergeable_table_{index}", [5], {"embedding": rows})
    tables = [create_test_table(dim, name=name, enable_merge=True) for name, dim in [("z", 2), ("a", 1), ("b", 2)]]
    with tf.Session() as session:
        tf.train.Saver().restore(session, prefix)
        assert [table.get([5]).tolist() for table in tables] == [[[1, 1]], [[2]], [[1, 1]]]
        create_test_table(2, name="unmerged")
        with pytest.raises(mx_rec.CheckpointError, match="has no table 'unmerged'"):
            tf.train.Saver().restore(session, prefix)
