"""Times mx_rec's step under a gradient tape. `variant` is "function", "keras" or "eager"."""

from typing import Dict, List, Optional, Sequence

import keras
import numpy as np
import tensorflow as tf
from measurement import INITIAL_ACCUMULATOR, LEARNING_RATE, measure_steps, serve_requests
from tensorflow_tables import INITIALIZER, split_into_bags
from workload import generate_gradient, read_batches, split_by_table

import mx_rec


def measure(directory: str, variant: str, dim: int, table_count: int, **_: object) -> Optional[Dict[str, float]]:
    mx_rec.init()
    batches, row_counts, row_splits = read_batches(directory, uses_keys=True, rank=mx_rec.get_rank_id())
    gradients = list(map(tf.Variable, np.split(generate_gradient(batches, row_splits, dim), table_count, -2)))
    combiner = None if row_splits is None else "sum"
    if variant == "keras":
        layers = [mx_rec.keras.Embedding(dim, combiner, "adagrad", LEARNING_RATE) for _ in range(table_count)]
        tables = [layer.table for layer in layers]
        variables = [layer.trainable_weights[0] for layer in layers]
        optimizer = keras.optimizers.SGD()
    else:
        tables = [mx_rec.create_table(tf.int64, dim, f"table_{index}", INITIALIZER) for index in range(table_count)]
        variables = [table.variable for table in tables]
        optimizer = mx_rec.adagrad.create_hash_optimizer(LEARNING_RATE, INITIAL_ACCUMULATOR)

    def train_on_batch(batch: Sequence[tf.Tensor]) -> List[tf.Tensor]:
        features = split_into_bags(batch, row_splits)
        with tf.GradientTape() as tape:
            if variant == "keras":
                rows = [layer(ids) for layer, ids in zip(layers, features)]
            else:
                rows = [mx_rec.sparse_lookup(table, ids, combiner=combiner) for table, ids in zip(tables, features)]
        row_gradients = [gradient.read_value() for gradient in gradients]
        optimizer.apply_gradients(zip(tape.gradient(rows, variables, row_gradients), variables))
        return rows

    dataset = mx_rec.prefetch(
        tf.data.Dataset.from_tensor_slices(tuple(split_by_table(batches, row_splits, table_count))),
        lambda *batch: [(table, ids, combiner) for table, ids in zip(tables, split_into_bags(batch, row_splits))],
    )
    iterator = iter(dataset)

    def run_step() -> List[tf.Tensor]:
        return train_on_batch(next(iterator))

    step = run_step if variant == "eager" else tf.function(run_step, autograph=False)
    result = measure_steps(len(batches), step, lambda: np.concatenate(step(), None), dim * int(row_counts.sum()))
    if variant == "keras":
        del result["displacement"]  # the layer averages the ranks' gradients, and the other tables sum them
    return None if mx_rec.get_rank_id() else result


if __name__ == "__main__":
    serve_requests(measure)
