"""Lookups that pool their rows, and ids that are sparse, ragged or strings."""

from typing import NamedTuple

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from grids import parametrize_pairwise
from helpers import (
    PHASES_WITHOUT_SHRINKING,
    create_optimizer,
    create_test_table,
    is_prepared_in_step,
    open_session,
    run_to_end,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from plain_serving import run_saved_model
from policy_jobs import get_local_items
from reference import assert_close, sum_by_key
from workloads import EDGE_CASE_KEYS, create_reference

import mx_rec

COMBINERS = ["sum", "mean", "sqrtn"]
TENSOR_FORMATS = ["dense", "sparse", "ragged"]
MAX_BAG_SIZE = 6


class PoolingCase(NamedTuple):
    dim: int
    tensor_format: str
    combiner: str
    is_weighted: bool
    optimizer: str
    sharding: str
    uses_modifier: bool


def convert_to_format(tensor_format, ids, values):
    """Returns `values` in `tensor_format`. A sparse or ragged result omits those whose id is -1."""
    if tensor_format == "dense":
        return values
    indices = tf.where(tf.not_equal(ids, -1))
    sparse = tf.SparseTensor(indices, tf.gather_nd(values, indices), tf.shape(ids, out_type=tf.int64))
    return sparse if tensor_format == "sparse" else tf.ragged.boolean_mask(values, tf.not_equal(ids, -1))


def pool_reference_rows(rows, ids, weights, combiner):
    """Returns the pooled rows, and each row's factor in them."""
    weights = np.where(ids == -1, 0, weights)
    divisors = {"sum": 1, "mean": weights.sum(-1, keepdims=True), "sqrtn": np.linalg.norm(weights, axis=-1)[..., None]}
    factors = weights / np.where(divisors[combiner], divisors[combiner], 1)
    return (rows * factors[..., None]).sum(-2), factors


def train_on_bags(rank, batches, case):
    local_batches = [batch[rank] for batch in batches]
    dataset = tf.data.Dataset.from_generator(
        lambda: iter(local_batches), (tf.int64, tf.float32), ([None, MAX_BAG_SIZE],) * 2
    )
    iterator = tf.data.make_initializable_iterator(dataset)
    table = create_test_table(case.dim, sharding=case.sharding)
    ids, weights = iterator.get_next()
    lookup_weights = convert_to_format(case.tensor_format, ids, weights) if case.is_weighted else None
    lookup_ids = convert_to_format(case.tensor_format, ids, ids)
    pooled = mx_rec.sparse_lookup(table, lookup_ids, combiner=case.combiner, weights=lookup_weights)
    assert pooled.shape.as_list() == [None, case.dim]
    loss = tf.reduce_sum(tf.sin(pooled)) + tf.reduce_sum(mx_rec.sparse_lookup(table, ids[:, 0])) / 4
    weight_gradients = tf.gradients(loss, weights)[0] if case.is_weighted else weights
    fetches = [pooled, tf.convert_to_tensor(weight_gradients), create_optimizer(case.optimizer).minimize(loss)]
    if case.uses_modifier:
        mx_rec.modify_graph_and_start_emb_cache()
    with open_session(iterator.initializer) as session:
        return run_to_end(session, fetches), get_local_items(table, rank)


def estimate_weight_gradients(rows, ids, weights, combiner):
    """Returns the central differences of the loss."""

    def compute_loss(offset):
        return np.sin(pool_reference_rows(rows, ids, weights + offset, combiner)[0]).sum(-1)

    offsets = 1e-6 * np.eye(MAX_BAG_SIZE)
    return np.stack([(compute_loss(offset) - compute_loss(-offset)) / 2e-6 for offset in offsets], -1)


def assert_pooled_training_matches_reference(run_on_ranks, rank_count, random, case):
    keys = [-1] * 12 + [*range(1, 9), *EDGE_CASE_KEYS]
    shapes_by_step = [[(random.randint(7), MAX_BAG_SIZE) for _ in range(rank_count)] for _ in range(4)]
    batches = [
        [(random.choice(keys, shape), np.float32(random.uniform(0.5, 2, shape))) for shape in shapes]
        for shapes in shapes_by_step
    ]
    results_by_rank, items_by_rank = zip(*run_on_ranks(rank_count, train_on_bags, batches, case))
    reference = create_reference(case.dim, case.optimizer)
    for step, batch in enumerate(batches):
        gradients = []
        for results, (ids, weights) in zip(results_by_rank, batch):
            actual_rows, actual_weight_gradients, _ = results[step]
            rows = reference.look_up(ids)
            weights = np.float64(weights) if case.is_weighted else 1.0
            expected_rows, factors = pool_reference_rows(rows, ids, weights, case.combiner)
            assert_close(actual_rows, expected_rows)
            if case.is_weighted:
                assert_close(
                    actual_weight_gradients, estimate_weight_gradients(rows, ids, weights, case.combiner), 1e-4
                )
            gradients += [
                (ids, factors[..., None] * np.cos(expected_rows)[:, None]),
                (ids[:, 0], np.full((len(ids), case.dim), 0.25)),
            ]
        reference.apply_gradients(sum_by_key(gradients))
    reference.assert_items_match(*items_by_rank)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("runner_name", "rank_count"),
    [("run_on_ranks", 1), ("run_on_ranks", 3), ("run_on_device_ranks", 1), ("run_on_device_ranks", 2)],
)
@settings(max_examples=14, phases=PHASES_WITHOUT_SHRINKING)
@given(st.integers(0, 2**31))
def test_pooled_training_with_random_options_matches_reference(request, runner_name, rank_count, seed):
    random = np.random.RandomState(seed)
    choices_by_field = {
        "dim": [1, 3, 16, 41],
        "tensor_format": TENSOR_FORMATS,
        "combiner": COMBINERS,
        "is_weighted": [False, True],
        "optimizer": ["sgd", "adagrad", "rowwise_adagrad"],
        "sharding": ["row", "table", "column", "replicated"],
        "uses_modifier": [False, True],
    }
    case = PoolingCase(**{field: choices[random.randint(len(choices))] for field, choices in choices_by_field.items()})
    assert_pooled_training_matches_reference(request.getfixturevalue(runner_name), rank_count, random, case)


@pytest.mark.all_versions
@parametrize_pairwise(
    tensor_format=TENSOR_FORMATS,
    combiner=COMBINERS,
    is_weighted=[False, True],
    runner_name=["run_on_ranks", "run_on_device_ranks"],
    rank_count=[1, 2],
)
def test_pooled_training_in_each_format_matches_reference(
    request, tensor_format, combiner, is_weighted, runner_name, rank_count
):
    sharding = "column" if tensor_format == "sparse" else "row"
    case = PoolingCase(3, tensor_format, combiner, is_weighted, "adagrad", sharding, uses_modifier=combiner != "sum")
    random = np.random.RandomState(0)
    assert_pooled_training_matches_reference(request.getfixturevalue(runner_name), rank_count, random, case)


def create_filled_table():
    """Returns a table in which the row of each key below 10 is [key, 1]."""
    table = create_test_table(2)
    table.assign(range(10), [[key, 1] for key in range(10)])
    return table


@pytest.mark.all_versions
def test_pooling_reduces_last_axis_and_keeps_others(graph):
    table = create_filled_table()
    nested_ids = [[[1, 2], [], [3]], [], [[4, 5, 9]]]
    ragged = tf.ragged.constant(nested_ids, tf.int64)
    ragged_with_dense_axis = tf.RaggedTensor.from_row_lengths([[1, 2], [3, -1], [4, 4]], [1, 0, 2])
    empty = tf.zeros([2, 0], tf.int64)
    all_ids = [ragged, ragged.to_sparse(), ragged.to_tensor(-1), ragged_with_dense_axis, [7, 8], empty]
    with tf.Session() as session:
        results = session.run([mx_rec.sparse_lookup(table, ids, is_train=False, combiner="sum") for ids in all_ids])
        unpooled = session.run(mx_rec.sparse_lookup(table, ragged, is_train=False))
    assert results[0].to_list() == [[[3, 2], [0, 0], [3, 1]], [], [[18, 3]]]
    assert results[1][..., 0].tolist() == results[2][..., 0].tolist() == [[3, 0, 3], [0, 0, 0], [18, 0, 0]]
    assert results[3].to_list() == [[[3, 2]], [], [[3, 1], [8, 2]]]
    assert (results[4].tolist(), results[5].tolist()) == ([15, 2], [[0, 0], [0, 0]])
    assert unpooled.to_list() == [[[[key, 1] for key in bag] for bag in example] for example in nested_ids]


def test_pooling_counts_default_row_of_absent_key_but_not_padding(graph):
    options = {"is_train": False, "combiner": "mean", "serving_default_value": 4}
    table = create_filled_table()
    ids = [[2, 77, -1], [-1, -1, -1]]
    all_weights = [None, [[1, 3, np.nan], [np.inf] * 3], [[1, -1, 0]] * 2]
    with tf.Session() as session:
        results = session.run([mx_rec.sparse_lookup(table, ids, weights=weights, **options) for weights in all_weights])
    assert np.array(results).tolist() == [[[3, 2.5], [0, 0]], [[3.5, 3.25], [0, 0]], [[0, 0], [0, 0]]]


def test_pooled_training_creates_no_tensor_with_row_per_id(graph):
    ids = tf.placeholder(tf.int64, [None, 50])
    weight_variable = tf.Variable(tf.ones([20, 50]))
    table = create_test_table(64)
    pooled = [mx_rec.sparse_lookup(table, ids, combiner="mean", weights=weights) for weights in (None, weight_variable)]
    optimizer = mx_rec.DistributedOptimizer(tf.train.GradientDescentOptimizer(1), create_optimizer())
    train_op = optimizer.minimize(tf.reduce_sum(pooled[0] * pooled[1]))
    trace = tf.RunMetadata()
    with open_session() as session:
        feeds = {ids: np.arange(1000).reshape(20, 50) % 30}
        session.run(train_op, feeds, tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE), trace)
    outputs = [output for device in trace.step_stats.dev_stats for node in device.node_stats for output in node.output]
    sizes = [np.prod([axis.size for axis in output.tensor_description.shape.dim]) for output in outputs]
    assert 20 * 64 in sizes and max(sizes) < 1000 * 64 / 8


@pytest.mark.parametrize("tensor_format", TENSOR_FORMATS)
def test_string_bags_are_prefetched_counted_and_exported(graph, tmp_path, tensor_format):
    words = [["red", "", "grün"], ["red", "blue", "red"], ["", "", ""]]

    def convert_strings(strings):
        return convert_to_format(tensor_format, tf.where_v2(tf.equal(strings, ""), -1, 0), strings)

    dataset = tf.data.Dataset.from_tensors((words, [1, 0, 0])).repeat()
    dataset = dataset.map(lambda strings, clicks: (convert_strings(strings), clicks))
    iterator = tf.data.make_initializable_iterator(dataset)
    policy = mx_rec.ShowClick(0, 1, admit_threshold=1)
    table = mx_rec.create_table(tf.string, 2, f"words_{tensor_format}", tf.random_normal_initializer(), policy=policy)
    ids, clicks = iterator.get_next()
    pooled = mx_rec.sparse_lookup(table, ids, combiner="sqrtn", clicks=clicks)
    train_op = create_optimizer().minimize(tf.reduce_sum(pooled))
    serving_input = tf.placeholder(tf.string, [None, None])
    serving_output = mx_rec.sparse_lookup(table, convert_strings(serving_input), combiner="mean", is_train=False)
    mx_rec.modify_graph_and_start_emb_cache()
    with open_session(iterator.initializer) as session:
        assert not is_prepared_in_step(session, train_op)
        assert session.run(serving_output, {serving_input: np.zeros((0, 0), object)}).shape == (0, 2)
        expected = session.run(serving_output, {serving_input: words})
        mx_rec.export_saved_model(session, tmp_path / "export", {"words": serving_input}, {"bags": serving_output})
    red, green, blue = table.get(["red", "grün".encode(), "blue"])
    assert table.size() == 2 and red.all() and green.all() and not blue.any()
    assert_close(expected, [(red + green) / 2, red * 2 / 3, [0, 0]])
    assert_close(run_saved_model(tmp_path / "export", {"words": words})["bags"], expected)


@pytest.mark.all_versions
def test_string_key_is_its_stable_fingerprint(graph):
    table = mx_rec.create_table(tf.string, 1, "fingerprints", tf.zeros_initializer(), padding_keys="Hello")
    table.assign(["Hello"], [[1]])
    assert table.items()[0].tolist() == table.padding_keys
    assert table.items()[0].view(np.uint64).tolist() == [15404698994557526151]  # FarmHash's Fingerprint64


@pytest.mark.all_versions
@pytest.mark.parametrize(
    ("build_arguments", "message"),
    [
        (lambda: {"ids": [1], "combiner": "max"}, "combiner must be one of None, 'sum'"),
        (lambda: {"ids": [1], "weights": [1]}, "combiner must be 'sum'"),
        (lambda: {"ids": tf.SparseTensor([[0]], [1], [1])}, "combiner must be 'sum'"),
        (lambda: {"ids": 1, "combiner": "sum"}, "an axis for the combiner"),
        (lambda: {"ids": ["a"]}, "strings need key_dtype=tf.string"),
        (lambda: {"ids": [[1, 2]], "combiner": "sum", "weights": [[1], [2]]}, "weights must be numbers in a dense"),
        (lambda: {"ids": tf.ragged.constant([[1]]), "combiner": "sum", "weights": [[1]]}, "in a RaggedTensor"),
        (
            lambda: {"ids": tf.ragged.constant([[1], []]), "combiner": "sum", "weights": tf.ragged.constant([[], [1]])},
            "arranged like the ids",
        ),
        (lambda: {"ids": tf.SparseTensor([[1, 0], [0, 0]], [1, 2], [2, 1]), "combiner": "sum"}, "tf.sparse.reorder"),
        (lambda: {"ids": tf.SparseTensor([[2, 0]], [1], [2, 1]), "combiner": "sum"}, "within their dense_shape"),
        (
            lambda: {"ids": tf.RaggedTensor.from_row_splits([1, 2], [0, 9, 2], validate=False), "combiner": "sum"},
            "invalid row splits",
        ),
    ],
)
def test_lookup_with_invalid_bags_raises(graph, build_arguments, message):
    table = create_test_table()
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=message), tf.Session() as session:
        session.run(mx_rec.sparse_lookup(table, **build_arguments()))


@pytest.mark.parametrize("use_resource", [True, False])
def test_table_update_uses_pooling_weights_from_before_their_update(graph, use_resource):
    table = create_test_table(1)
    weights = tf.Variable([[1.0, 2.0]], use_resource=use_resource)
    loss = tf.reduce_sum(mx_rec.sparse_lookup(table, [[1, 2]], combiner="sum", weights=weights))
    optimizer = mx_rec.DistributedOptimizer(tf.train.GradientDescentOptimizer(0.5), create_optimizer("sgd"))
    train_op = optimizer.minimize(loss)
    with open_session() as session:
        for _ in range(100):
            session.run(weights.initializer)
            table.assign([1, 2], [[1], [1]])
            session.run(train_op)
            assert_close(table.get([1, 2]), [[0.95], [0.9]])


def test_second_derivative_of_pooled_lookup_raises(graph):
    table = create_test_table()
    weights = tf.Variable([[1.0, 2.0]])
    loss = tf.reduce_sum(mx_rec.sparse_lookup(table, [[1, 2]], combiner="sum", weights=weights))
    table_gradient, weight_gradient = tf.gradients(loss, [table.variable, weights])
    for gradient, source in ((table_gradient.values, weights), (weight_gradient, table.variable)):
        with pytest.raises(NotImplementedError, match="differentiated again"):
            tf.gradients(loss + tf.reduce_sum(gradient**2), source)
