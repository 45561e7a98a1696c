"""Writes the device's part of a step as StableHLO, with TensorFlow's results on the CPU.

Usage: `gpu_export.py DIRECTORY`. `gpu_check.py` runs the programs on a machine that has JAX and no TensorFlow.
"""

import sys
from pathlib import Path
from typing import Optional, Tuple

import numpy as np
import tensorflow as tf
from gpu_inputs import SPILLED_COUNT, generate_inputs, sample_outputs

from mx_rec.numerics.rounding import BFLOAT16, Float16Format
from mx_rec.numerics.update_rules import ADAGRAD, ASSIGN, UPDATE_RULES, UpdateRule
from mx_rec.tf.ops import device_compute
from mx_rec.tf.ops.pooling import Bags, Combiner, pool_rows


def export_program(
    directory: Path, rule: UpdateRule, dim: int, is_pooled: bool = False, row_format: Optional[Float16Format] = None
) -> None:
    vector_count = 1 + len(rule.state_names)
    *inputs, initial_cache = generate_inputs(dim, vector_count, is_pooled)
    cache = tf.Variable(initial_cache)

    def run_step(
        first_rows: tf.Tensor, key_indices: tf.Tensor, spilled_values: tf.Tensor, gradient: tf.Tensor
    ) -> Tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        batch_size, field_count = key_indices.shape
        # The first key is the default row, which is spilled too.
        spilled_rows = tf.concat([tf.zeros([1, dim]), spilled_values[:, 0]], 0)
        padded_first_rows = tf.pad(first_rows, [[1, 0]])
        key_rows = device_compute.gather_rows(
            cache.handle, padded_first_rows, tf.range(SPILLED_COUNT + 1), spilled_rows
        )
        rows = device_compute.expand_rows(key_rows, key_indices)
        outputs = rows
        if is_pooled:
            bags = Bags(tf.range(batch_size + 1, dtype=tf.int64) * field_count, [batch_size], None, Combiner.MEAN, None)
            outputs = pool_rows(rows, tf.reshape(tf.cast(key_indices, tf.int64), [-1]), bags, dim)
            (gradient,) = tf.gradients(outputs, rows, gradient)
        _, new_spilled_values, is_finite = device_compute.apply_update_rule(
            cache.handle,
            first_rows,
            tf.range(SPILLED_COUNT),
            spilled_values,
            device_compute.sum_by_key(gradient, key_indices, tf.size(first_rows), dim),
            rule,
            tf.constant([1.0] + [0.3] * rule.hyperparameter_count),
            range(dim),
            row_format,
            tf.cast(first_rows, tf.int64) * 0x2545F4914F6CDD1D,
        )
        return outputs, new_spilled_values, is_finite

    tensors = list(map(tf.constant, inputs))
    name = "-".join(filter(None, [rule.name, str(dim), "pooled" if is_pooled else "", row_format and row_format.name]))
    program = tf.function(run_step, jit_compile=True).experimental_get_compiler_ir(*tensors)(stage="stablehlo")
    (directory / f"{name}.mlir").write_text(program)
    outputs, spilled_values, _ = tf.function(run_step)(*tensors)
    expected = sample_outputs(inputs[0], outputs.numpy(), spilled_values.numpy(), cache.numpy())
    # A difference in the last bit of a float32 can make a 16-bit value round the other way.
    tolerance = 1e-5 if row_format is None else row_format.relative_step
    np.savez_compressed(directory / name, *expected, shape=[dim, vector_count, is_pooled], tolerance=tolerance)


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    output_directory.mkdir(parents=True, exist_ok=True)
    for update_rule in UPDATE_RULES:
        if update_rule is not ASSIGN:
            export_program(output_directory, update_rule, 16)
    export_program(output_directory, ADAGRAD, 64)
    export_program(output_directory, ADAGRAD, 128)
    export_program(output_directory, ADAGRAD, 16, is_pooled=True)
    export_program(output_directory, ADAGRAD, 16, row_format=BFLOAT16)
