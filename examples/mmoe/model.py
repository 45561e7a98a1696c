"""Multi-gate Mixture-of-Experts (Ma et al., KDD 2018): each task has its own gate over shared experts."""

from typing import Sequence

import tensorflow.compat.v1 as tf

EXPERT_COUNT = 8
EXPERT_UNITS = 16
TOWER_UNITS = 8


def _build_linear(inputs: tf.Tensor, units: int, name: str) -> tf.Tensor:
    weights = tf.get_variable(f"{name}/weights", [inputs.shape[-1], units])
    return tf.matmul(inputs, weights) + tf.get_variable(f"{name}/bias", [units], initializer=tf.zeros_initializer())


def build_mmoe(rows: tf.Tensor, dense: tf.Tensor, tasks: Sequence[str]) -> tf.Tensor:
    """Turns [batch, field, dim] rows and [batch, feature] dense values into [batch, task] logits."""
    with tf.variable_scope("mmoe", reuse=tf.AUTO_REUSE):
        inputs = tf.concat([tf.reshape(rows, [-1, rows.shape[1] * rows.shape[2]]), dense], 1)
        experts = tf.nn.relu(_build_linear(inputs, EXPERT_COUNT * EXPERT_UNITS, "experts"))
        experts = tf.reshape(experts, [-1, EXPERT_COUNT, EXPERT_UNITS])
        logits = []
        for task in tasks:
            gate = tf.nn.softmax(_build_linear(inputs, EXPERT_COUNT, f"{task}/gate"))
            mixture = tf.reduce_sum(experts * gate[:, :, None], 1)
            tower = tf.nn.relu(_build_linear(mixture, TOWER_UNITS, f"{task}/tower"))
            logits.append(_build_linear(tower, 1, f"{task}/logit"))
        return tf.concat(logits, 1)
