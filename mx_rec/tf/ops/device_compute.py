"""The device's part of a step. It uses only built-in ops, so it runs on any device that TensorFlow supports.

`handle` is that of a matrix variable in which a key's row and optimizer state are consecutive rows, and `first_rows`
has the index of each key's first one. A key without a cache entry is *spilled*: its values come from the host, and
replace whatever its element of `first_rows` points to.
"""

from typing import ContextManager, Optional, Tuple

import numpy as np

from mx_rec.numerics.initializers import generate_uniform_noise
from mx_rec.numerics.rounding import Float16Format, round_stochastically
from mx_rec.numerics.update_rules import UpdateRule
from mx_rec.tf.ops.math_ops import TensorFlowMathOps
from mx_rec.tf.types import Operation, Tensor, tf

_MATH_OPS = TensorFlowMathOps()


def _exclude_from_xla() -> ContextManager[None]:
    """Returns a scope outside XLA's clusters, which write a whole variable back and so would undo the host's loads."""
    return tf.xla.experimental.jit_scope(compile_ops=False)


def read_rows(handle: Tensor, row_indices: Tensor) -> Tensor:
    row_indices = tf.cast(row_indices, tf.int64)  # GPU kernels compute a value's offset in the type of the indices
    with _exclude_from_xla():
        return tf.raw_ops.ResourceGather(resource=handle, indices=row_indices, dtype=tf.float32)


def write_rows(handle: Tensor, row_indices: Tensor, values: Tensor) -> Operation:
    row_indices = tf.cast(row_indices, tf.int64)
    with _exclude_from_xla():
        return tf.raw_ops.ResourceScatterUpdate(resource=handle, indices=row_indices, updates=values)


def gather_rows(handle: Tensor, first_rows: Tensor, spilled_indices: Tensor, spilled_rows: Tensor) -> Tensor:
    """Returns one row per key: from the variable, or for the keys at `spilled_indices` from `spilled_rows`."""
    return tf.tensor_scatter_nd_update(read_rows(handle, first_rows), tf.expand_dims(spilled_indices, 1), spilled_rows)


def expand_rows(rows: Tensor, key_indices: Tensor) -> Tensor:
    """Returns one row per id. `rows` has the default row, for key index -1, followed by one row per key."""
    return tf.gather(rows, key_indices + 1)


def sum_by_key(gradients: Tensor, key_indices: Tensor, key_count: Tensor, dim: int) -> Tensor:
    """Returns each key's sum of `gradients`, which has one row per id."""
    flat_gradients = tf.reshape(gradients, [tf.size(key_indices), dim])
    return tf.unsorted_segment_sum(flat_gradients, tf.reshape(key_indices, [-1]), key_count)


def round_rows(rows: Tensor, row_format: Float16Format, columns: range, noise_seeds: Tensor) -> Tensor:
    """Rounds `rows` stochastically, with the same noise as the host's update kernel.

    Args:
        rows: One float32 row per key.
        row_format: The 16-bit format in which the result is representable.
        columns: The indices of the rows' columns within the table.
        noise_seeds: One int64 per key, from `DeviceCachedTable.compute_rounding_seeds`.
    """
    column_indices = tf.constant(np.arange(columns.start, columns.stop, dtype=np.int64))
    low_bits = tf.expand_dims(noise_seeds, 1)
    high_bits = tf.bitwise.right_shift(low_bits, tf.constant(32, tf.int64))
    noise = generate_uniform_noise(_MATH_OPS, column_indices, low_bits, high_bits)
    return round_stochastically(_MATH_OPS, rows, noise, row_format.relative_step, row_format.min_binade)


def apply_update_rule(
    handle: Tensor,
    first_rows: Tensor,
    spilled_indices: Tensor,
    spilled_values: Tensor,
    gradients: Tensor,
    rule: UpdateRule,
    hyperparameters: Tensor,
    columns: Optional[range] = None,
    row_format: Optional[Float16Format] = None,
    noise_seeds: Optional[Tensor] = None,
) -> Tuple[Operation, Tensor, Tensor]:
    """Updates the rows and the optimizer state of a step's keys.

    Args:
        handle: Of the variable.
        first_rows: One per key.
        spilled_indices: The indices of the spilled keys.
        spilled_values: Their values, with the axes [key, vector, column].
        gradients: One per key. For a row-wise rule they have all of the table's columns.
        rule: The optimizer's arithmetic.
        hyperparameters: The gradient scale, followed by the rule's hyperparameters.
        columns: The table's columns that the variable stores; None for all, which requires no `row_format`.
        row_format: The 16-bit format to which new rows are rounded, if any.
        noise_seeds: With `row_format`, see `round_rows`.

    Returns:
        The op that writes the variable, the new `spilled_values`, and whether all gradients were finite.
    """
    gradient_scale, *rule_hyperparameters = tf.unstack(hyperparameters, 1 + rule.hyperparameter_count)
    indices_by_vector = [first_rows + vector_index for vector_index in range(1 + len(rule.state_names))]
    rows, *state = [
        gather_rows(handle, row_indices, spilled_indices, spilled_values[:, vector_index])
        for vector_index, row_indices in enumerate(indices_by_vector)
    ]
    gradients = gradients * gradient_scale
    if rule.is_rowwise:
        state.append(tf.reduce_mean(tf.square(gradients), -1, keepdims=True))
        if columns is not None:
            gradients = gradients[:, columns.start : columns.stop]
    gradients = tf.reshape(gradients, tf.shape(rows))
    vectors, is_finite = rule.apply_if_finite(_MATH_OPS, rows, gradients, state, rule_hyperparameters)
    if row_format is not None:
        assert columns is not None
        vectors[0] = round_rows(vectors[0], row_format, columns, noise_seeds)
    with tf.control_dependencies(vectors):
        writes = [write_rows(handle, row_indices, values) for row_indices, values in zip(indices_by_vector, vectors)]
        write_op = tf.group(*writes)
    new_spilled_values = tf.stack([tf.gather(values, spilled_indices) for values in vectors], 1)
    return write_op, new_spilled_values, tf.reduce_all(is_finite)
