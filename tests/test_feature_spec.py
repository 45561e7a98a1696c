"""FeatureSpec mode, in one process."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from helpers import (
    build_loss,
    create_dataset,
    create_optimizer,
    create_test_table,
    is_prepared_in_step,
    open_session,
    run_to_end,
)
from test_modifier import assert_trained_on, make_from_structure, make_initializable_iterator, make_one_shot_iterator
from workloads import capture_log, create_reference, train_reference

import mx_rec
from mx_rec import FeatureSpec, get_asc_insert_func
from mx_rec.constants.constants import ASCEND_TIMESTAMP, LIBREC_EOS_OPS_SO
from mx_rec.graph import GraphModifierHook, LookupSubgraphSlicerHook, OrphanLookupKeySlicerHook
from mx_rec.graph.merge_lookup import do_merge_lookup
from mx_rec.util.ops import import_host_pipeline_ops

pytestmark = [pytest.mark.usefixtures("graph"), pytest.mark.all_versions]

BATCHES = [np.array([step, step + 1, 3, 3]) for step in range(6)]


def create_column_dataset(shape=(None,), batches=BATCHES):
    return create_dataset(batches, shape).map(lambda ids: {"a": ids + 100, "ids": ids, "time": 10 * ids[0] + 1})


def create_spec(table, **options):
    return FeatureSpec("ids", table_name=table.table_name, **options)


@pytest.fixture
def config():
    config = mx_rec.ConfigInitializer.get_instance()
    yield config
    config.max_steps = -1
    config.eval_steps = -1


@pytest.mark.parametrize("make_iterator", [make_initializable_iterator, make_one_shot_iterator, make_from_structure])
@pytest.mark.parametrize("shape", [(None,), (4,)])
@pytest.mark.parametrize("passes_batch", [True, False])
def test_feature_spec_with_any_iterator_finds_column_and_is_prefetched(make_iterator, shape, passes_batch):
    tables = create_test_table(), create_test_table()
    specs = [create_spec(tables[0], batch_size=9), create_spec(tables[1], index_key="a"), FeatureSpec("absent")]
    dataset = (
        create_column_dataset(shape).map(get_asc_insert_func(specs)).map(lambda batch: {"0": batch["a"] * 2, **batch})
    )
    batch, initializers = make_iterator(dataset.filter(lambda batch: batch["time"] > 0).prefetch(2))
    assert sorted(batch) == ["0", "a", "ids", "time", "time_read_emb_key"]
    rows = [
        mx_rec.sparse_lookup(table, spec, batch=batch if passes_batch else None) for table, spec in zip(tables, specs)
    ]
    assert rows[0].shape.as_list() == [*shape, 3] and specs[0].batch_size == shape[0]
    train = create_optimizer().minimize(build_loss(batch["ids"], rows[0]) + build_loss(batch["a"], rows[1]))
    mx_rec.start_asc_pipeline()
    mx_rec.start_asc_pipeline()
    with open_session(*initializers) as session:
        assert not is_prepared_in_step(session, train)
        run_to_end(session, train)
    assert_trained_on(tables[0], BATCHES)
    assert_trained_on(tables[1], np.array(BATCHES) + 100)


@pytest.mark.parametrize(
    ("build_element", "key", "expected_structure"),
    [
        (lambda ids: ids, 0, (0, 0)),
        (lambda ids: (-ids, ids), 1, (0, 0, 0)),
        (lambda ids: ((-ids, ids), -ids), 1, ((0, 0, 0), 0)),
        (lambda ids: ({"x": ids}, -ids), "x", ({"x": 0, "x_read_emb_key": 0}, 0)),
    ],
)
def test_insert_func_with_any_element_structure_adds_one_tensor(build_element, key, expected_structure):
    table = create_test_table()
    spec = create_spec(table, index_key=key)
    batch, _ = make_one_shot_iterator(create_dataset(BATCHES).map(build_element).map(get_asc_insert_func(spec)))
    tf.nest.assert_same_structure(batch, expected_structure)
    rows = mx_rec.sparse_lookup(table, spec, is_grad=False)
    with open_session() as session:
        session.run(rows)
    assert table.items()[0].tolist() == [0, 1, 3]


def test_insert_func_with_args_index_list_binds_by_index():
    table = create_test_table()
    make_one_shot_iterator(
        create_column_dataset().map(get_asc_insert_func(args_index_list=[0], table_names=[table.table_name]))
    )
    with pytest.raises(ValueError, match="names none of the columns"):
        mx_rec.sparse_lookup(table, create_spec(table))
    rows = mx_rec.sparse_lookup(table, FeatureSpec(table.table_name), is_grad=False)
    with open_session() as session:
        session.run(rows)
    assert table.items()[0].tolist() == [100, 101, 103]


def test_feature_spec_bound_to_several_iterators_uses_them_in_order():
    table = create_test_table(1)
    table.assign([1, 2, 3], [[1], [2], [3]])
    spec = create_spec(table)
    rows = []

    def bind_iterator(key, is_training):
        make_one_shot_iterator(
            create_column_dataset(batches=[[key]]).map(get_asc_insert_func(spec, is_training=is_training))
        )

    bind_iterator(1, True)
    bind_iterator(2, False)
    rows += [mx_rec.sparse_lookup(table, spec, is_grad=False), mx_rec.sparse_lookup(table, spec, is_train=False)]
    bind_iterator(3, False)
    rows += [mx_rec.sparse_lookup(table, spec, is_train=False) for _ in range(2)]
    with open_session() as session:
        assert np.ravel(session.run(rows)).tolist() == [1, 2, 3, 3]
    bind_iterator(1, False)
    bind_iterator(2, False)
    with pytest.raises(ValueError, match="pass batch="):
        mx_rec.sparse_lookup(table, spec, is_train=False)


@pytest.mark.parametrize(
    "transform",
    [
        lambda dataset: dataset.map(lambda batch: {**batch, "ids": batch["ids"] % 2}),
        lambda dataset: dataset.map(lambda batch: {"a": batch["a"]}),
        lambda dataset: dataset.flat_map(lambda batch: tf.data.Dataset.from_tensors({**batch, "ids": batch["a"]})),
    ],
)
def test_lookup_of_column_changed_after_binding_raises(transform):
    table = create_test_table()
    spec = create_spec(table)
    batch, _ = make_initializable_iterator(transform(create_column_dataset().map(get_asc_insert_func(spec))))
    with pytest.raises(ValueError, match="changes or drops"):
        mx_rec.sparse_lookup(table, spec, batch=batch)


def test_feature_spec_with_invalid_arguments_raises():
    table = create_test_table()
    with pytest.raises(ValueError, match="is in no batch"):
        mx_rec.sparse_lookup(table, create_spec(table))
    with pytest.raises(ValueError, match="table_name="):
        mx_rec.sparse_lookup(table, FeatureSpec("ids"))
    with pytest.raises(KeyError, match="timestamps"):
        create_column_dataset().map(get_asc_insert_func(FeatureSpec("timestamp", is_timestamp=True)))
    for keywords in ({}, {"tgt_key_specs": ["ids"]}, {"args_index_list": [0], "table_names": []}):
        with pytest.raises(ValueError, match="tgt_key_specs"):
            get_asc_insert_func(**keywords)
    with pytest.raises(ValueError, match="access_threshold"):
        FeatureSpec("ids", access_threshold=-2)


def test_feature_spec_supplies_thresholds_and_timestamps():
    table = create_test_table()
    specs = [create_spec(table, access_threshold=2, eviction_threshold=15), FeatureSpec("time", is_timestamp=True)]
    make_one_shot_iterator(create_column_dataset().map(get_asc_insert_func(specs)))
    tf.add_to_collection(ASCEND_TIMESTAMP, tf.constant(10**6, tf.int64))  # ignored in this mode
    rows = mx_rec.sparse_lookup(table, specs[0], is_grad=False)
    with open_session() as session:
        run_to_end(session, rows)
    assert table.items()[0].tolist() == [1, 2, 3, 4, 5]
    table.evict()
    assert table.items()[0].tolist() == [3, 4, 5]


@pytest.mark.parametrize(("channel", "expected"), [(0, 2), (1, 3)])
def test_eos_map_limits_each_epoch_and_max_steps_is_ignored(config, channel, expected):
    table = create_test_table()
    config.max_steps = 1
    spec = create_spec(table)
    librec = import_host_pipeline_ops(LIBREC_EOS_OPS_SO)
    _, initializers = make_initializable_iterator(
        create_column_dataset().eos_map(librec, channel, 2, 3).map(get_asc_insert_func(spec))
    )
    rows = mx_rec.sparse_lookup(table, spec, is_grad=False)
    mx_rec.start_asc_pipeline()
    with open_session() as session:
        for _ in range(2):
            session.run([initializers, librec.clear_channel(channel)])
            assert len(run_to_end(session, rows)) == expected


def test_start_asc_pipeline_after_session_creation_keeps_results():
    table = create_test_table()
    spec = create_spec(table)
    _, initializers = make_initializable_iterator(create_column_dataset().map(get_asc_insert_func(spec)))
    rows = mx_rec.sparse_lookup(table, spec, is_grad=False)
    with open_session(*initializers) as session:
        mx_rec.start_asc_pipeline()
        assert len(run_to_end(session, rows)) == len(BATCHES)


def test_modifier_mode_with_ascend_hooks_and_accessors_matches_reference(config):
    table = create_test_table()
    params = config.train_params_config
    config.max_steps = 4
    batch, _ = make_initializable_iterator(
        create_column_dataset().map(lambda batch: {"text": tf.as_string(batch["ids"]), "label": batch["a"]})
    )
    assert (params.get_target_batch(True), params.get_training_mode_channel_id(True)) == (None, None)
    ids = tf.strings.to_number(batch["text"], tf.int64)
    label = batch.pop("label")
    constant_ids = tf.constant([50], tf.int64)
    loss = sum(build_loss(keys, mx_rec.sparse_lookup(table, keys, modify_graph=True)) for keys in (ids, constant_ids))
    train = create_optimizer().apply_gradients(zip(tf.gradients(loss, [table.variable]), [table.variable]))
    do_merge_lookup(is_train=True)
    hooks = [LookupSubgraphSlicerHook(["StringToNumber"]), OrphanLookupKeySlicerHook(), GraphModifierHook()]
    with capture_log() as log, tf.train.MonitoredSession(hooks=hooks) as session:
        assert len(run_to_end(session, train)) == 4 and len(log) == 1 and "from 0 get_next" in log[0]
    assert params.get_target_batch(True).get("label") is label and params.get_target_batch(False) is None
    assert [params.get_training_mode_channel_id(mode) for mode in (True, False)] == [0, None]
    reference = create_reference()
    for keys in BATCHES[:4]:
        train_reference(reference, [keys, [50]])
    reference.assert_items_match(table.items())


def test_tables_with_enable_merge_keep_separate_rows():
    first = create_test_table(1, enable_merge=True)
    second = create_test_table(1, enable_merge=True)
    loss = mx_rec.sparse_lookup(first, [7]) - mx_rec.sparse_lookup(second, [7])
    train = mx_rec.gradient_descent.create_hash_optimizer(1.0).minimize(loss)
    with open_session() as session:
        session.run(train)
    assert (first.get(7).tolist(), second.get(7).tolist()) == ([-1.5], [0.5])


def test_evaluation_lookup_without_evaluation_batch_raises():
    table = create_test_table()
    spec = create_spec(table)
    make_one_shot_iterator(create_column_dataset().map(get_asc_insert_func(spec)))
    create_column_dataset().map(get_asc_insert_func(spec, is_training=False))  # and no get_next() yet
    with pytest.raises(ValueError, match="in no batch with is_training=False"):
        mx_rec.sparse_lookup(table, spec, is_train=False)


def test_feature_spec_selects_among_columns_bound_to_its_table():
    table = create_test_table(1)
    table.assign(range(200), np.arange(200)[:, None])
    bind_columns = get_asc_insert_func(args_index_list=[0, 1], table_names=[table.table_name] * 2)
    make_one_shot_iterator(create_column_dataset().map(bind_columns))
    rows = [mx_rec.sparse_lookup(table, create_spec(table, index_key=key), is_train=False) for key in ("a", "ids")]
    with open_session() as session:
        assert np.squeeze(session.run(rows)).tolist() == [[100, 101, 103, 103], [0, 1, 3, 3]]
