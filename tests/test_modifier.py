"""The modifier and the host pipeline, in one process."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from helpers import (
    build_training,
    create_dataset,
    create_iterator,
    create_test_table,
    is_prepared_in_step,
    open_session,
    run_to_end,
)
from reference import assert_close
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from workloads import capture_log, create_reference, train_reference

import mx_rec

pytestmark = [pytest.mark.usefixtures("graph"), pytest.mark.all_versions]

BATCHES = [np.array([step, step + 1, 3, 3]) for step in range(9)]


def assert_trained_on(table, batches):
    reference = create_reference()
    for ids in batches:
        train_reference(reference, [ids])
    reference.assert_items_match(table.items())


def make_initializable_iterator(dataset):
    iterator = tf.data.make_initializable_iterator(dataset)
    return iterator.get_next(), [iterator.initializer]


def make_one_shot_iterator(dataset):
    return tf.data.make_one_shot_iterator(dataset).get_next(), []


def make_from_structure(dataset):
    iterator = tf.data.Iterator.from_structure(tf.data.get_output_types(dataset), tf.data.get_output_shapes(dataset))
    return iterator.get_next(), [iterator.make_initializer(dataset)]


@pytest.mark.parametrize("make_iterator", [make_initializable_iterator, make_one_shot_iterator, make_from_structure])
@pytest.mark.parametrize("modify", [True, False])
def test_modifier_with_any_iterator_moves_prepare_stage_and_keeps_batch_tensors(make_iterator, modify):
    dataset = create_dataset(BATCHES).map(lambda ids: {"text": tf.as_string(ids), "pair": (ids, tf.size(ids))})
    batch, initializers = make_iterator(dataset)
    table = create_test_table()
    train = build_training(table, 2 * tf.strings.to_number(batch["text"], tf.int64) + batch["pair"][0])[1]
    if modify:
        mx_rec.modify_graph_and_start_emb_cache()
    with open_session(*initializers) as session:
        assert is_prepared_in_step(session, train) != modify
        fetched = run_to_end(session, [batch, train])
    assert np.array_equal([step[0]["pair"][0] for step in fetched], BATCHES[1:])
    assert_trained_on(table, 3 * np.array(BATCHES))


def test_modifier_with_alternating_training_and_evaluation_matches_reference():
    table = create_test_table()
    reference = create_reference()
    ids, initializer = create_iterator(BATCHES)
    test_ids, test_initializer = create_iterator(BATCHES[::-1])
    rows, train = build_training(table, ids)
    test_rows = mx_rec.sparse_lookup(table, test_ids, is_train=False)
    mx_rec.modify_graph_and_start_emb_cache(depth=4)
    config = mx_rec.ConfigInitializer.get_instance().train_params_config
    assert (config.get_initializer(True), config.get_initializer(False)) == (initializer, test_initializer)
    train_batches = iter(BATCHES)
    test_batches = reversed(BATCHES)
    with open_session(initializer, test_initializer) as session:
        for _ in range(3):
            for _ in range(3):
                assert_close(session.run([rows, train])[0], train_reference(reference, [next(train_batches)])[0])
            for _ in range(2):
                assert_close(session.run(test_rows), reference.look_up(next(test_batches), is_train=False))
    reference.assert_items_match(table.items())


@pytest.mark.parametrize(("depth", "has_ssd_tier"), [(1, False), (4, False), (4, True)])
def test_pipeline_with_batches_for_worker_threads_matches_reference(tmp_path, depth, has_ssd_tier):
    batches = [np.arange(size) % 50 + step for step, size in enumerate([5000, 3, 9000, 4096, 0, 6000] * 2)]
    tier_options = {"host_vocabulary_size": 20, "ssd_vocabulary_size": 100, "ssd_data_path": str(tmp_path)}
    table = create_test_table(**(tier_options if has_ssd_tier else {}))
    ids, initializer = create_iterator(batches)
    train = build_training(table, ids)[1]
    mx_rec.modify_graph_and_start_emb_cache(depth=depth)
    with open_session(initializer) as session:
        session.run(train)
        session.run(initializer)  # discards the plans in progress
        assert not any(is_prepared_in_step(session, train) for _ in batches)
    assert_trained_on(table, batches[:1] + batches)


def test_pipeline_with_a_failure_on_a_worker_thread_raises_in_that_step():
    table = create_test_table()
    shapes = [[5000], [1] * 7 + [5000], [5000]]
    dataset = tf.data.Dataset.from_generator(lambda: (np.ones(shape, np.int64) for shape in shapes), tf.int64)
    iterator = tf.data.make_initializable_iterator(dataset)
    rows = mx_rec.sparse_lookup(table, iterator.get_next())
    mx_rec.modify_graph_and_start_emb_cache()
    with open_session(iterator.initializer) as session:
        assert session.run(rows).shape == (5000, 3)
        with pytest.raises(tf.errors.InvalidArgumentError, match="the limit is 7"):
            session.run(rows)
        assert session.run(rows).shape == (5000, 3)


def test_pipeline_after_interrupted_epoch_yields_all_batches():
    table = create_test_table()
    ids, initializer = create_iterator(BATCHES)
    train = build_training(table, ids)[1]
    mx_rec.modify_graph_and_start_emb_cache()
    with open_session(initializer) as session:
        session.run(train)
        for _ in range(3):
            session.run(initializer)
            assert len(run_to_end(session, train)) == len(BATCHES)
    assert_trained_on(table, BATCHES[:1] + 3 * BATCHES)


def test_pipeline_with_skipped_or_fed_batch_matches_reference():
    table = create_test_table()
    ids, initializer = create_iterator(BATCHES)
    train = build_training(table, ids)[1]
    mx_rec.modify_graph_and_start_emb_cache()
    with open_session(initializer) as session:
        session.run(ids)
        session.run(train, {ids: [70, 71, 72, 73]})
        session.run(train)
    assert_trained_on(table, [[70, 71, 72, 73], BATCHES[1]])


def test_feed_of_moved_ids_raises():
    ids = create_iterator(BATCHES)[0] + 100
    train = build_training(create_test_table(), ids)[1]
    mx_rec.modify_graph_and_start_emb_cache()
    with open_session() as session, pytest.raises(ValueError, match="may not be fed"):
        session.run(train, {ids: [70, 71]})


def test_modifier_with_vocabulary_lookup_moves_prepare_stage():
    table = create_test_table()
    batch, initializer = create_iterator(BATCHES)
    vocabulary = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["3"], np.array([30])), -1)
    train = build_training(table, vocabulary.lookup(tf.as_string(batch)))[1]
    mx_rec.modify_graph_and_start_emb_cache()
    with open_session(initializer) as session:
        assert not is_prepared_in_step(session, train)
    assert_trained_on(table, [[30, 30]])


@pytest.mark.parametrize(
    ("make_offset", "reason"),
    [
        (lambda: tf.placeholder_with_default(np.int64(5), []), "is fed"),
        (lambda: tf.Variable(np.int64(5)), "has state"),
        (lambda: tf.random_uniform([], 5, 6, tf.int64), "has state"),
        (lambda: tf.cond(tf.constant(True), lambda: np.int64(5), lambda: np.int64(6)), "control flow"),
        (lambda: make_one_shot_iterator(tf.data.Dataset.range(5, 6).repeat())[0], "2 get_next() calls"),
    ],
)
def test_modifier_with_unsupported_ids_logs_reason_and_keeps_lookup_in_step(make_offset, reason):
    table = create_test_table()
    batch, initializer = create_iterator(BATCHES)
    train = build_training(table, batch + make_offset())[1]
    with capture_log() as log:
        mx_rec.modify_graph_and_start_emb_cache()
    assert len(log) == 1 and "runs in the step" in log[0] and reason in log[0]
    with open_session(initializer) as session:
        run_to_end(session, train)
    assert_trained_on(table, np.array(BATCHES) + 5)


def test_modifier_on_growing_non_default_graph_moves_new_lookups():
    tables = []
    steps = []
    with tf.Graph().as_default() as graph:
        ids, initializer = create_iterator(BATCHES)
    for _ in range(2):
        with graph.as_default():
            tables.append(create_test_table())
            steps.append(build_training(tables[-1], ids)[1])
        mx_rec.modify_graph_and_start_emb_cache(graph)
    with graph.as_default(), open_session(initializer) as session:
        assert not is_prepared_in_step(session, steps)
        run_to_end(session, steps)
    for table in tables:
        assert_trained_on(table, BATCHES)


def test_id_computation_error_is_raised_in_step_of_its_batch():
    table = create_test_table()
    text, initializers = make_initializable_iterator(tf.data.Dataset.from_tensor_slices([["1"], ["two"], ["3"]]))
    train = build_training(table, tf.strings.to_number(text, tf.int64))[1]
    mx_rec.modify_graph_and_start_emb_cache()
    with open_session(*initializers) as session:
        session.run(train)
        with pytest.raises(tf.errors.InvalidArgumentError, match="two"):
            session.run(train)
        session.run(train)
    assert_trained_on(table, [[1], [3]])


def test_max_steps_limits_training_data(monkeypatch):
    monkeypatch.setattr(mx_rec.ConfigInitializer.get_instance(), "max_steps", 4)
    ids, initializer = create_iterator(BATCHES)
    train = build_training(create_test_table(), ids)[1]
    mx_rec.modify_graph_and_start_emb_cache()
    with open_session(initializer) as session:
        assert len(run_to_end(session, train)) == 4


@pytest.mark.parametrize("make_iterator", [make_initializable_iterator, make_one_shot_iterator])
def test_modifier_hook_rewrites_graph_and_initializes_iterator(make_iterator):
    table = create_test_table()
    train = build_training(table, make_iterator(create_dataset(BATCHES))[0])[1]
    with tf.train.MonitoredTrainingSession(hooks=[mx_rec.GraphModifierHook()]) as session:
        assert not is_prepared_in_step(session, train)
        while not session.should_stop():
            session.run(train)
    assert_trained_on(table, BATCHES)


def test_iterator_shared_by_both_modes_works_but_rejects_two_limits(monkeypatch):
    iterator = tf.data.Iterator.from_structure(tf.int64, [None])
    table = create_test_table()
    initializers = [iterator.make_initializer(create_dataset(data)) for data in (BATCHES, [[3]])]
    ids = iterator.get_next()
    train = build_training(table, tf.reshape(ids, [2, 2]))[1]
    test_rows = mx_rec.sparse_lookup(table, ids, is_train=False)
    mx_rec.modify_graph_and_start_emb_cache()
    with open_session() as session:
        for initializer, fetches, step_count in zip(initializers, (train, test_rows), (9, 1)):
            session.run(initializer)
            assert len(run_to_end(session, fetches)) == step_count
    config = mx_rec.ConfigInitializer.get_instance()
    with pytest.raises(ValueError, match="several initializers"):
        config.train_params_config.get_initializer(False)
    monkeypatch.setattr(config, "max_steps", 4)
    mx_rec.sparse_lookup(table, ids, is_train=False)
    with pytest.raises(ValueError, match="cannot both limit one iterator"):
        mx_rec.modify_graph_and_start_emb_cache()


def test_dump_graph_writes_graphs_for_tensorboard(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build_training(create_test_table(), create_iterator(BATCHES)[0])
    mx_rec.modify_graph_and_start_emb_cache(dump_graph=True)
    types_before, types_after = (
        {node.op for node in EventAccumulator(f"export_graph/{stage}").Reload().Graph().node}
        for stage in ("before", "after")
    )
    assert "MxRecFetch" in types_before and {"ZipDataset", "PrefetchDataset"} <= types_after - types_before
