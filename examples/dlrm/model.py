"""DLRM (Naumov et al., 2019), and its variant with the cross layers of DCN V2 (Wang et al., 2021)."""

from typing import List, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

_CROSS_RANK = 64
_MAX_PADDED_WIDTH = 128  # up to this width, zero weights for the unused products cost less than a gather


def _get_weights(name: str, *shape: int) -> tf.Tensor:
    initializer = tf.zeros_initializer() if len(shape) == 1 else None
    return tf.get_variable(name, shape, initializer=initializer, use_resource=True)


def _build_linear(inputs: tf.Tensor, width: int, name: str) -> tf.Tensor:
    return inputs @ _get_weights(f"{name}/weights", inputs.shape[-1], width) + _get_weights(f"{name}/biases", width)


def _build_mlp(inputs: tf.Tensor, widths: Sequence[int], name: str) -> tf.Tensor:
    for index, width in enumerate(widths):
        inputs = tf.nn.relu(_build_linear(inputs, width, f"{name}_{index}"))
    return inputs


def _build_dot_interaction(vectors: List[tf.Tensor], width: int) -> tf.Tensor:
    """Returns a linear layer on the first vector and the dot product of each pair."""
    count = len(vectors)
    stacked = tf.stack(vectors, 1)
    products = tf.reshape(tf.matmul(stacked, stacked, transpose_b=True), [-1, count * count])
    pairs = np.flatnonzero(np.tri(count, k=-1))
    weights = _get_weights("pairs", pairs.size, width)
    if width <= _MAX_PADDED_WIDTH:
        weights = tf.scatter_nd(pairs[:, None], weights, [count * count, width])
    else:
        products = tf.gather(products, pairs, axis=1)
    return _build_linear(vectors[0], width, "first") + products @ weights


def _build_cross_interaction(vectors: List[tf.Tensor], layer_count: int) -> tf.Tensor:
    first = tf.concat(vectors, 1)
    crossed = first
    for index in range(layer_count):
        projected = _build_linear(crossed, _CROSS_RANK, f"cross_{index}_down")
        crossed += first * _build_linear(projected, first.shape[-1], f"cross_{index}_up")
    return crossed


def build_dlrm(
    dense: tf.Tensor,
    rows: List[tf.Tensor],
    bottom_widths: Sequence[int],
    top_widths: Sequence[int],
    cross_layer_count: int,
) -> tf.Tensor:
    """Returns a logit for each example. `rows` has each categorical field's vectors."""
    with tf.variable_scope("dlrm", reuse=tf.AUTO_REUSE):
        vectors = [_build_mlp(dense, [*bottom_widths, rows[0].shape[-1]], "bottom"), *rows]
        if cross_layer_count:
            hidden = _build_linear(_build_cross_interaction(vectors, cross_layer_count), top_widths[0], "crossed")
        else:
            hidden = _build_dot_interaction(vectors, top_widths[0])
        return _build_linear(_build_mlp(tf.nn.relu(hidden), top_widths[1:], "top"), 1, "logit")[:, 0]
