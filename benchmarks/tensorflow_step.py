"""Times lookup, backward pass and optimizer through `Session.run`, alone or in one of the examples' models."""

import runpy
import tempfile
from pathlib import Path
from typing import Dict, List, Optional

import numpy as np
import tensorflow.compat.v1 as tf
from measurement import DENSE_FEATURE_COUNT, MODELS, measure_steps, serve_requests, time_calls
from tensorflow_tables import BACKENDS, MxRecBackend, Table, VariableBackend, split_into_bags
from workload import generate_gradient, read_batches, split_by_table

_EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
_SERVING_STEPS = 20


def _build_logits(model: str, rows: List[tf.Tensor], dense: tf.Tensor) -> tf.Tensor:
    if model == "MMoE":
        return runpy.run_path(str(_EXAMPLES / "mmoe" / "model.py"))["build_mmoe"](tf.concat(rows, 1), dense, "ab")
    vectors = [vector for table_rows in rows for vector in tf.unstack(table_rows, axis=1)]
    return runpy.run_path(str(_EXAMPLES / "dlrm" / "model.py"))["build_dlrm"](dense, vectors, *MODELS[model], 0)


def _build_gradients(
    rows: List[tf.Tensor], variables: List[tf.Variable], gradient: np.ndarray, feeds: Dict[tf.Tensor, np.ndarray]
) -> List[tf.IndexedSlices]:
    """Returns the gradients of `variables` for a constant `gradient` of the rows. Adds the initializer's `feeds`."""
    row_gradients = []
    for values in np.split(gradient, len(rows), -2):
        placeholder = tf.placeholder(tf.float32, values.shape)
        feeds[placeholder] = values
        row_gradients.append(tf.Variable(placeholder, trainable=False, use_resource=True))
    with tf.control_dependencies(rows):  # as in a model, the backward pass waits for all rows
        forward_pass = tf.no_op()
    with tf.control_dependencies([forward_pass]):
        return tf.gradients(rows, variables, grad_ys=[variable.read_value() for variable in row_gradients])


def _time_serving(
    backend: VariableBackend,
    session: tf.Session,
    model: str,
    tables: List[Table],
    dense: tf.Tensor,
    columns: List[np.ndarray],
    export_directory: str,
) -> float:
    """Returns the milliseconds of a forward pass: of its export for mx_rec, and of the training graph for a peer."""
    inputs = {f"ids{index}": tf.placeholder(tf.int64, column.shape[1:]) for index, column in enumerate(columns)}
    rows = [backend.build_lookup(table, ids, is_train=False) for table, ids in zip(tables, inputs.values())]
    logits = _build_logits(model, rows, dense)
    input_names = [tensor.name for tensor in inputs.values()]
    output_name = logits.name
    if isinstance(backend, MxRecBackend):
        backend.mx_rec.export_saved_model(session, export_directory, inputs, {"logits": logits})
        session = tf.Session(graph=tf.Graph())
        signature = tf.saved_model.load(session, ["serve"], export_directory).signature_def["serving_default"]
        input_names = [signature.inputs[name].name for name in inputs]
        output_name = signature.outputs["logits"].name
    feeds = (dict(zip(input_names, batch)) for batch in zip(*columns))
    session.run(output_name, next(feeds))
    return time_calls(lambda: session.run(output_name, next(feeds)), _SERVING_STEPS)


def measure(
    directory: str, backend: str, variant: str, dim: int, table_count: int, optimizer: str, is_train: bool, model: str
) -> Optional[Dict[str, float]]:
    tf.disable_eager_execution()
    tables_backend = BACKENDS[backend](variant)
    batches, field_row_counts, row_splits = read_batches(directory, tables_backend.uses_keys, tables_backend.rank)
    row_counts = [int(counts.sum()) for counts in np.split(field_row_counts, table_count)]
    offsets = [0] * table_count if tables_backend.uses_keys else np.cumsum([0, *row_counts])
    columns = [ids - offset for ids, offset in zip(split_by_table(batches, row_splits, table_count), offsets)]
    tables = [tables_backend.create_table(f"table_{index}", dim, count) for index, count in enumerate(row_counts)]

    placeholders = tuple(tf.placeholder(tf.int64, column.shape) for column in columns)
    feeds = dict(zip(placeholders, columns))
    dataset = tables_backend.transform_dataset(tf.data.Dataset.from_tensor_slices(placeholders)).prefetch(2)
    initializers = []

    def build_lookups(is_train: bool) -> List[tf.Tensor]:
        iterator = tf.data.make_initializable_iterator(dataset)
        initializers.append(iterator.initializer)
        batch = split_into_bags(iterator.get_next(), row_splits)
        return [tables_backend.build_lookup(table, ids, is_train) for table, ids in zip(tables, batch)]

    rows = build_lookups(is_train=True)
    sparse_optimizer = tables_backend.create_optimizer(optimizer)
    if model:
        dense = tf.constant(np.random.RandomState(0).random_sample((batches.shape[1], DENSE_FEATURE_COUNT)), tf.float32)
        signs = dense[:, :2] if model == "MMoE" else dense[:, 0]
        loss = tf.reduce_mean(tf.nn.softplus(_build_logits(model, rows, dense) * signs))
        train_op = tables_backend.minimize_loss(loss, tf.train.GradientDescentOptimizer(0.01), sparse_optimizer)
    else:
        variables = tables_backend.variables
        gradients = _build_gradients(rows, variables, generate_gradient(batches, row_splits, dim), feeds)
        train_op = sparse_optimizer.apply_gradients(zip(gradients, variables))
    step = train_op
    if not is_train:
        rows = build_lookups(is_train=False)
        step = [tensor.op for tensor in rows]
    tables_backend.finish_graph()

    with tf.Session() as session, tempfile.TemporaryDirectory() as scratch_directory:
        session.run([tf.global_variables_initializer(), initializers], feeds)
        tables_backend.prepare_session(session, scratch_directory)
        if not is_train:  # evaluation reads the batches that have been trained on
            time_calls(lambda: session.run(train_op), len(batches))
        result = measure_steps(
            len(batches),
            lambda: session.run(step),
            lambda: np.concatenate(session.run([rows, step])[0], None),
            dim * sum(row_counts),
        )
        if model:
            del result["displacement"]  # the models' initial weights differ
            if tables_backend.rank_count == 1:
                arguments = (model, tables, dense, columns, f"{scratch_directory}/export")
                result["serving"] = _time_serving(tables_backend, session, *arguments)
    return result if tables_backend.rank == 0 else None


if __name__ == "__main__":
    serve_requests(measure)
