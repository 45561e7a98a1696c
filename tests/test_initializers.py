"""The distributions of new rows, compared with TensorFlow's initializers."""

import numpy as np
import pytest
import scipy.stats
import tensorflow.compat.v1 as tf
import tensorflow.compat.v2 as tf2
from helpers import create_test_table, open_session

import mx_rec

pytestmark = [pytest.mark.usefixtures("graph"), pytest.mark.all_versions]

DIM = 20
RANDOM_INITIALIZERS = {
    "uniform": lambda: tf.random_uniform_initializer(-1, 3, seed=1),
    "uniform_by_default": lambda: tf.random_uniform_initializer(seed=1),
    "normal": lambda: tf.random_normal_initializer(1, 2, seed=1),
    "truncated_normal": lambda: tf.truncated_normal_initializer(1, 2, seed=1),
    "variance_scaling": lambda: tf.variance_scaling_initializer(2, seed=1),
    "untruncated_scaling": lambda: tf.variance_scaling_initializer(2, "fan_out", "untruncated_normal", seed=1),
    "glorot_uniform": lambda: tf.glorot_uniform_initializer(seed=1),
    "v2_uniform": lambda: tf2.random_uniform_initializer(seed=1),
    "keras_truncated_normal": lambda: tf2.keras.initializers.TruncatedNormal(seed=1),
    "keras_glorot_normal": lambda: tf2.keras.initializers.GlorotNormal(seed=1),
}


def sample_rows(table, row_count=2000):
    with open_session() as session:
        return session.run(mx_rec.sparse_lookup(table, np.arange(row_count)))


@pytest.mark.parametrize("name", RANDOM_INITIALIZERS)
def test_random_initializer_matches_tensorflow_distribution_for_square_matrix(name):
    rows = sample_rows(mx_rec.create_table(tf.int64, DIM, name, RANDOM_INITIALIZERS[name]()))
    matrix_size = 400
    with open_session() as session:
        expected = session.run(RANDOM_INITIALIZERS[name]()([matrix_size, matrix_size]))
    if "scaling" in name or "glorot" in name:
        expected *= np.sqrt(matrix_size / DIM)
    assert scipy.stats.ks_2samp(rows.ravel(), expected.ravel()).statistic < 0.015
    column_correlations = np.corrcoef(rows.T) - np.eye(DIM)
    adjacent_key_correlation = np.corrcoef(rows[1:].ravel(), rows[:-1].ravel())[0, 1]
    assert abs(column_correlations).max() < 0.1 and abs(adjacent_key_correlation) < 0.02


@pytest.mark.parametrize(
    ("initializer", "factor", "row"),
    [
        (tf.zeros_initializer(), 1, [0, 0]),
        (tf.ones_initializer(), -2, [-2, -2]),
        (tf.constant_initializer(0.5), 1, [0.5, 0.5]),
        (tf2.constant_initializer([1, 2]), 2, [2, 4]),
    ],
)
def test_constant_initializer_is_scaled_by_init_param(initializer, factor, row):
    assert sample_rows(create_test_table(2, initializer, init_param=factor), 2).tolist() == [row, row]


def test_tables_with_different_names_sample_different_rows():
    rows = [sample_rows(create_test_table(DIM, tf.random_normal_initializer()), 1) for _ in range(2)]
    assert (rows[0] != rows[1]).all()


class DoubledNormal(tf.random_normal_initializer):
    def __call__(self, *args, **kwargs):
        return 2 * super().__call__(*args, **kwargs)


@pytest.mark.parametrize(
    ("initializer", "name"), [(tf.orthogonal_initializer(), "Orthogonal"), (DoubledNormal(), "DoubledNormal")]
)
def test_unsupported_initializer_raises_with_class_name(initializer, name):
    with pytest.raises(ValueError, match=f"emb_initializer must be a zeros, .* but is .*{name}"):
        create_test_table(initializer=initializer)
