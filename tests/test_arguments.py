"""The error for an invalid argument names the argument, the allowed values and the actual value."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from helpers import create_optimizer, create_test_table

import mx_rec

pytestmark = pytest.mark.usefixtures("graph")


def create_table(**overrides):
    defaults = {"key_dtype": tf.int64, "dim": 3, "name": "invalid", "emb_initializer": tf.zeros_initializer()}
    return mx_rec.create_table(**{**defaults, **overrides})


def sparse_lookup(**overrides):
    return mx_rec.sparse_lookup(**{"hashtable": create_test_table(), "ids": [1], **overrides})


def allreduce(**overrides):
    return mx_rec.allreduce(**{"tensor": 1.0, **overrides})


def create_ftrl(**overrides):
    return mx_rec.ftrl.create_hash_optimizer(**{"learning_rate": 0.1, **overrides})


def create_distributed_optimizer(**overrides):
    return mx_rec.DistributedOptimizer(**{"dense": tf.train.AdamOptimizer(), "sparse": create_optimizer(), **overrides})


def get_rows(keys):
    return create_test_table().get(keys)


@pytest.mark.parametrize(
    ("function", "argument", "value", "allowed"),
    [
        (create_table, "key_dtype", tf.float32, "tf.int64 or tf.int32 or tf.string"),
        (create_table, "dim", 0, "an integer from 1 to 65536"),
        (create_table, "dim", "8", "an integer from 1 to 65536"),
        (create_table, "name", "a/b", "letters, digits"),
        (create_table, "emb_initializer", tf.zeros_initializer, "an instance"),
        (create_table, "emb_initializer", 0.1, "a zeros, ones, constant"),
        (create_table, "device_vocabulary_size", 0, "an integer from 1"),
        (create_table, "host_vocabulary_size", 1.5, "an integer from 0"),
        (create_table, "init_param", float("nan"), "a number in [-10, 10]"),
        (create_table, "is_save", "yes", "True or False"),
        (create_table, "value_dtype", tf.float64, "tf.float32 or tf.float16"),
        (create_table, "row_dtype", "float16", "tf.float32 or tf.float16"),
        (create_table, "sharding", "rows", "one of 'row', 'table'"),
        (create_table, "all2all_gradients_op", "mean", "one of 'sum_gradients'"),
        (sparse_lookup, "hashtable", "users", "a table from create_table"),
        (sparse_lookup, "ids", None, "a tensor of integers"),
        (sparse_lookup, "is_train", 1, "True or False"),
        (sparse_lookup, "send_count", -5, "an integer from 1"),
        (allreduce, "reduction", "median", "one of 'sum', 'mean'"),
        (mx_rec.modify_graph_and_start_emb_cache, "depth", 0, "an integer from 1 to 1024"),
        (mx_rec.modify_graph_and_start_emb_cache, "full_graph", "graph", "a tf.Graph"),
        (mx_rec.GraphModifierHook, "dump_graph", "no", "True or False"),
        (mx_rec.gradient_descent.create_hash_optimizer, "learning_rate", -1, "a number in [0, inf)"),
        (mx_rec.adagrad.create_hash_optimizer, "initial_accumulator_value", 0.0, "above 0 unless epsilon is"),
        (mx_rec.lazy_adam.create_hash_optimizer, "beta1", 1, "a number in [0, 1)"),
        (create_ftrl, "learning_rate", 0, "a number in (0, inf)"),
        (create_ftrl, "learning_rate_power", 0.5, "a number in (-inf, 0]"),
        (create_distributed_optimizer, "dense", "adam", "a built-in optimizer"),
        (create_distributed_optimizer, "sparse", None, "an optimizer from mx_rec.optimizers"),
        (get_rows, "keys", [1.5], "integers"),
    ],
)
def test_invalid_argument_raises_with_name_allowed_values_and_value(function, argument, value, allowed):
    with pytest.raises(ValueError) as error:
        function(**{argument: value})
    message = str(error.value)
    assert message.startswith(f"{argument} must be") and allowed in message and message.endswith(repr(value))


@pytest.mark.parametrize(
    ("keys", "rows", "message"),
    [
        ([1, 2], [[1, 2, 3]], r"must be \(2, 3\)"),
        ([1, -1], np.ones((2, 3)), "no key"),
        ([1], [[1, np.nan, 3]], "finite"),
    ],
)
def test_assign_with_invalid_arguments_raises_and_changes_nothing(keys, rows, message):
    table = create_test_table()
    with pytest.raises(ValueError, match=message):
        table.assign(keys, rows)
    assert table.size() == 0


def test_init_while_running_raises():
    with pytest.raises(OSError, match="only once"):
        mx_rec.init()
