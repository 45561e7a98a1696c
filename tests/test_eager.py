"""Eager execution, tf.function, gradient tapes and tf.train.Checkpoint."""

import gc

import numpy as np
import pytest
import tensorflow as tf
from helpers import build_loss, create_optimizer, create_test_table
from policy_jobs import get_local_items
from reference import assert_close
from saving import read_table_contents
from workloads import EDGE_CASE_KEYS, capture_log, create_reference, train_reference

import mx_rec
from mx_rec.tf.ops.op_builder import get_stage_seconds

pytestmark = [
    pytest.mark.skipif(tf.__version__.startswith("1."), reason="eager execution needs TensorFlow 2"),
    pytest.mark.usefixtures("initialized"),
]
IDS_SPEC = tf.TensorSpec([None, 3], tf.int64)
EAGER_AND_TRACED = pytest.mark.parametrize("wrap", [lambda function: function, tf.function], ids=["eager", "function"])


def create_dataset(batches):
    return tf.data.Dataset.from_generator(lambda: iter(batches), output_signature=IDS_SPEC)


def train_eagerly(rank, batches, style, optimizer_name, sharding):
    table = create_test_table(sharding=sharding)
    optimizer = create_optimizer(optimizer_name)

    def look_up_parts(ids):
        return [(part, mx_rec.sparse_lookup(table, part)) for part in (ids[:, :2], ids[:, 2])]

    def train_step(ids):
        with tf.GradientTape() as tape:
            lookups = look_up_parts(ids)
            loss = sum(build_loss(*pair) for pair in lookups)
        optimizer.apply_gradients([(tape.gradient(loss, table.variable), table.variable)])
        return lookups[0][1]

    if "inner" in style:
        look_up_parts = tf.function(look_up_parts, input_signature=[IDS_SPEC])
    if "function" in style:
        train_step = tf.function(train_step, input_signature=[IDS_SPEC])
    dataset = create_dataset([batch[rank] for batch in batches])
    if "prefetch" in style:
        dataset = mx_rec.prefetch(dataset, lambda ids: [(table, ids[:, :2]), (table, ids[:, 2])])
    return [train_step(ids).numpy() for ids in dataset], get_local_items(table, rank)


@pytest.mark.parametrize(
    ("rank_count", "style", "optimizer", "sharding"),
    [
        (1, "eager", "adam", "row"),
        (1, "function", "ftrl", "row"),
        (1, "inner", "adagrad", "row"),
        (1, "inner function", "adamw", "row"),
        (1, "prefetch function", "adam", "row"),
        (2, "eager prefetch", "adam", "column"),
        (2, "function", "rowwise_adagrad", "row"),
        (2, "prefetch function", "sgd", "table"),
    ],
)
def test_eager_training_matches_reference(run_on_eager_ranks, rank_count, style, optimizer, sharding):
    random = np.random.RandomState(rank_count)
    keys = [*range(-1, 12), *EDGE_CASE_KEYS]
    batches = [[random.choice(keys, (random.randint(6), 3)) for _ in range(rank_count)] for _ in range(10)]
    arguments = batches, style, optimizer, sharding
    if rank_count == 1:
        results = [train_eagerly(0, *arguments)]
    else:
        results = run_on_eager_ranks(rank_count, train_eagerly, *arguments)
    fetched_rows, items = zip(*results)
    reference = create_reference(3, optimizer)
    for index, step in enumerate(batches):
        expected = train_reference(reference, [*(ids[:, :2] for ids in step), *(ids[:, 2] for ids in step)])
        for rank_rows, rows in zip(fetched_rows, expected):
            assert_close(rank_rows[index], rows)
    reference.assert_items_match(*items)


def test_minimize_inside_traced_loop_finds_tables():
    table = create_test_table()
    optimizer = create_optimizer()
    reference = create_reference()

    @tf.function
    def train(dataset):
        for ids in dataset:
            optimizer.minimize(lambda: build_loss(ids, mx_rec.sparse_lookup(table, ids)))  # noqa: B023

    batches = np.arange(24).reshape(4, 2, 3) % 7
    train(create_dataset(batches))
    for ids in batches:
        train_reference(reference, [ids])
    reference.assert_items_match(table.items())


@EAGER_AND_TRACED
def test_pooled_lookup_has_weight_gradients_and_evaluation_has_no_table_gradient(wrap):
    table = create_test_table(1, value_dtype=tf.float16)
    weights = tf.Variable([1.0, 3.0, 2.0])
    table.assign([1, 2], [[2], [6]])

    @wrap
    def compute_gradients(is_train):
        ids = tf.ragged.constant([[1, 2], [], [2]], tf.int64)
        with tf.GradientTape() as tape:
            bags = mx_rec.sparse_lookup(
                table, ids, is_train=is_train, combiner="mean", weights=ids.with_values(weights)
            )
        return bags, tape.gradient(bags, [weights, table.variable])

    bags, (weight_gradient, table_gradient) = compute_gradients(True)
    assert bags.numpy().tolist() == [[5], [0], [6]] and weight_gradient.numpy().tolist() == [-0.75, 0.25, 0]
    assert table_gradient.indices.numpy().tolist() == [1, 2]
    assert table_gradient.values.numpy().tolist() == [[0.25], [1.75]]
    assert compute_gradients(False)[1][1] is None


@EAGER_AND_TRACED
def test_eager_lookups_with_policy_count_steps(wrap):
    table = create_test_table()
    config = {"access_threshold": 2, "eviction_threshold": 2}
    look_up = wrap(lambda ids: mx_rec.sparse_lookup(table, ids, access_and_evict_config=config))
    for ids in ([1, 2], [1, 2], [1, 3], [3, 4]):
        look_up(tf.constant(ids))
    table.evict()
    assert table.step_count == 4 and table.items()[0].tolist() == [1, 3]


@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16])
@pytest.mark.parametrize("wrap_lookup", [lambda function: function, tf.function], ids=["plain", "inner_function"])
@EAGER_AND_TRACED
def test_tape_sums_gradients_by_key(wrap, wrap_lookup, dtype):
    table = create_test_table(1, value_dtype=dtype)
    look_up = wrap_lookup(lambda ids: tf.reduce_sum(mx_rec.sparse_lookup(table, ids)))

    @wrap
    def compute_gradients():
        with tf.GradientTape() as tape:
            loss = look_up(tf.constant([7, 8])) + 2 * look_up(tf.constant([7, 7]))
        return tape.gradient(loss, {"table": table.variable})["table"]

    gradient = compute_gradients()
    pairs = zip(gradient.indices.numpy().tolist(), tf.cast(gradient.values[:, 0], tf.float32).numpy().tolist())
    assert sorted(pairs) == [(7, 5), (8, 1)] and gradient.dtype == dtype


def test_lookup_of_inexact_numpy_ids_raises():
    table = create_test_table()
    with pytest.raises(tf.errors.InvalidArgumentError, match="must be whole"):
        mx_rec.sparse_lookup(table, np.float64([2**60]))
    assert table.size() == 0


def test_create_table_with_used_name_returns_independent_table(tmp_path):
    tables = [create_test_table(1, name="items") for _ in range(2)]
    optimizer = mx_rec.gradient_descent.create_hash_optimizer(1.0)

    @tf.function
    def train():
        optimizer.minimize(lambda: mx_rec.sparse_lookup(tables[0], [1]) + mx_rec.sparse_lookup(tables[1], [2]))

    train()
    prefix = tf.train.Checkpoint(tables=tables).save(tmp_path / "model")
    restored_tables = [create_test_table(1, name="items") for _ in range(2)]
    tf.train.Checkpoint(tables=restored_tables).restore(prefix)
    assert [list(read_table_contents(table)) for table in restored_tables] == [[1], [2]]


def test_dropped_table_is_freed():
    table = create_test_table()
    optimizer = create_optimizer()
    optimizer.minimize(lambda: mx_rec.sparse_lookup(table, [1]))  # noqa: F821
    storage = table.storage
    del table, optimizer
    create_optimizer()  # the newest one is kept for `optimizer_instance`
    gc.collect()
    assert storage.is_closed


def test_create_table_in_every_trace_raises():
    with pytest.raises(ValueError, match="runs in every trace"):
        tf.function(lambda: mx_rec.sparse_lookup(create_test_table(), [1]))()


def test_prefetch_keeps_batches_and_moves_prepare_stage_out_of_step():
    table = create_test_table()
    dataset = tf.data.Dataset.range(3).map(lambda n: ({"bags": tf.ragged.range([n, 9], dtype=tf.int64)}, n))
    prefetched = mx_rec.prefetch(dataset, lambda features, _: [(table, features["bags"], "sum")], depth=1)
    assert prefetched.element_spec == dataset.element_spec and len(prefetched) == 3
    look_up = tf.function(lambda ids: mx_rec.sparse_lookup(table, ids, combiner="sum"))
    initial_wait_seconds = get_stage_seconds()["waiting_for_batches"]
    batches = list(prefetched)
    assert [int(index) for _, index in batches] == [0, 1, 2]
    assert get_stage_seconds()["waiting_for_batches"] > initial_wait_seconds
    for ids, is_prepared_in_step in ((batches[2][0]["bags"], False), (tf.ragged.constant([[7]], tf.int64), True)):
        table.storage.context.struct["unique_count_hint"] = 1000  # which the prepare stage overwrites
        look_up(ids)
        assert (table.storage.context.struct["unique_count_hint"] != 1000) == is_prepared_in_step
    assert table.size() == 9


def test_prefetch_with_uneven_data_ends_all_ranks_together(run_on_eager_ranks):
    def run_rank(rank):
        table = create_test_table()
        dataset = create_dataset([[[rank, 5, 6]]] * (3 * rank))
        with capture_log() as log:
            step_count = len(list(mx_rec.prefetch(create_dataset([[[1, 2, 3]]] * (2 + rank)))))
        table.assign([5], [[1, 2, 3]])
        evaluation = mx_rec.prefetch(dataset, lambda ids: [(table, ids)], is_train=False)
        rows = [mx_rec.sparse_lookup(table, ids, is_train=False).numpy() for ids in evaluation]
        return step_count, len(log), len(rows), np.concatenate(rows).sum()

    assert run_on_eager_ranks(2, run_rank) == [(2, 0, 3, 0), (2, 1, 3, 18)]


def test_eager_allreduce_has_gradients(run_on_eager_ranks):
    def run_rank(rank):
        def differentiate(value):
            with tf.GradientTape() as tape:
                tape.watch(value)
                total, count = mx_rec.allreduce([value**2, 1])
            return total, count, tape.gradient(total, value)

        return [
            [float(value) for value in run(tf.constant(rank + 1.0))]
            for run in (differentiate, tf.function(differentiate))
        ]

    assert run_on_eager_ranks(2, run_rank) == [[[5, 2, 4]] * 2, [[5, 2, 8]] * 2]


class Model(tf.Module):
    def __init__(self):
        self.table = create_test_table(3, tf.random_normal_initializer())
        self.optimizer = create_optimizer()
        self.weight = tf.Variable(1.0)

    def train_on_keys(self, ids):
        self.optimizer.minimize(lambda: build_loss(tf.constant(ids), mx_rec.sparse_lookup(self.table, ids)))
        self.weight.assign_add(1)
        return self


def test_checkpoint_manager_saves_prunes_and_resumes_on_other_rank_count(run_on_eager_ranks, tmp_path):
    def run_rank(rank, rank_count, steps):
        model = Model()
        manager = tf.train.CheckpointManager(tf.train.Checkpoint(model=model), tmp_path, max_to_keep=2)
        if manager.latest_checkpoint:
            manager.checkpoint.restore(manager.latest_checkpoint).assert_consumed()
        for step in steps:
            model.train_on_keys(np.array([[step, 9], [step + 1, 9]][rank::rank_count]))
            if step < 4:
                manager.save()
        return read_table_contents(model.table), float(model.weight)

    (first, _), (second, _) = run_on_eager_ranks(2, run_rank, 2, range(6))
    assert sorted(path.name for path in tmp_path.glob("sparse-*")) == ["sparse-ckpt-3", "sparse-ckpt-4"]
    resumed, weight = run_rank(0, 1, range(4, 6))
    uninterrupted = {**first, **second}
    assert weight == 7 and sorted(resumed) == sorted(uninterrupted)
    assert_close([resumed[key][1] for key in uninterrupted], [values for _, values in uninterrupted.values()])


def test_restore_of_table_attached_later_by_its_variable_loads_rows(tmp_path):
    saved = Model().train_on_keys(np.array([1, 2]))
    late_table = create_test_table()
    prefix = tf.train.Checkpoint(rows=saved.table.variable).save(tmp_path / "model")
    checkpoint = tf.train.Checkpoint()
    checkpoint.restore(prefix)
    checkpoint.rows = late_table.variable
    assert read_table_contents(late_table) == read_table_contents(saved.table) != {}


def test_graph_only_functions_in_eager_program_raise(tmp_path):
    model = Model()
    gradient = tf.IndexedSlices(tf.ones([1, 3]), tf.constant([1]))
    optimizer = mx_rec.DistributedOptimizer(tf.compat.v1.train.AdamOptimizer(), model.optimizer)
    with pytest.raises(RuntimeError, match=r"mx_rec\.keras\.DistributedOptimizer"):
        optimizer.apply_gradients([(gradient, model.table.variable)])
    with pytest.raises(RuntimeError, match="prefetch"):
        mx_rec.modify_graph_and_start_emb_cache()
    with pytest.raises(ValueError, match=r"built-in optimizer|holds no rows"):
        tf.keras.optimizers.SGD().apply_gradients([(gradient, model.table.variable)])
    model.serve = tf.function(lambda ids: mx_rec.sparse_lookup(model.table, ids), input_signature=[IDS_SPEC])
    model.serve([[1, 2, 3]])
    with pytest.raises(ValueError, match="cannot export table"):
        tf.saved_model.save(model, tmp_path)


@pytest.mark.parametrize(("lookup_count", "is_weight_gradient"), [(1, False), (2, False), (1, True)])
def test_second_derivative_through_lookup_raises(lookup_count, is_weight_gradient):
    table = create_test_table()
    weights = tf.Variable([[1.0, 2.0]])

    @tf.function
    def compute_penalty_gradient():
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                pooled = [
                    mx_rec.sparse_lookup(table, [[1, 2]], combiner="sum", weights=weights) for _ in range(lookup_count)
                ]
                loss = tf.reduce_sum(sum(pooled) ** (1 if is_weight_gradient else 3))
            gradient = (
                inner.gradient(loss, weights) if is_weight_gradient else inner.gradient(loss, table.variable).values
            )
            loss += tf.reduce_sum(gradient**2)
        return outer.gradient(loss, table.variable)

    with pytest.raises(NotImplementedError, match="differentiated again"):
        compute_penalty_gradient()


@pytest.mark.parametrize(
    "access",
    [
        tf.nn.l2_loss,
        tf.reduce_sum,
        lambda variable: tf.multiply(variable, 2),
        lambda variable: variable.assign(np.ones(variable.shape, np.float32)),
        lambda variable: variable.scatter_add(tf.IndexedSlices(tf.ones(variable.shape), [0])),
    ],
)
def test_table_variable_as_operand_of_an_eager_op_raises(access):
    with pytest.raises(ValueError, match="holds no rows"):
        access(create_test_table().variable)


def test_evaluation_after_a_restore_without_the_table_raises_until_it_is_trained(tmp_path):
    table = create_test_table(1, tf.ones_initializer())
    prefix = tf.train.Checkpoint(weight=tf.Variable(1.0)).save(str(tmp_path / "model"))
    tf.train.Checkpoint(weight=tf.Variable(0.0), table=table).restore(prefix).expect_partial()
    with pytest.raises(tf.errors.FailedPreconditionError, match="has no table at the same object path"):
        mx_rec.sparse_lookup(table, [1], is_train=False)
    mx_rec.sparse_lookup(table, [1])
    assert mx_rec.sparse_lookup(table, [1, 2], is_train=False).numpy().tolist() == [[1], [0]]
