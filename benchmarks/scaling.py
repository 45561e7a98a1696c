"""Times the work that must be linear in the number of tables, lookups or deltas, and the prepare stage's threads."""

import contextlib
import tempfile
import time
from typing import Dict, Iterator

import numpy as np
import tensorflow.compat.v1 as tf
from measurement import serve_requests, time_calls
from workload import Workload

import mx_rec


@contextlib.contextmanager
def _record_seconds(result: Dict[str, float], name: str) -> Iterator[None]:
    start = time.process_time()
    yield
    result[name] = time.process_time() - start


def _measure_graph(table_count: int, lookup_count: int, directory: str) -> Dict[str, float]:
    """Times the phases of a program whose lookups are spread evenly over tables with an admission threshold."""
    result: Dict[str, float] = {}
    columns = tuple(np.arange(64).reshape(4, 16) + index for index in range(lookup_count))
    iterator = tf.data.make_initializable_iterator(tf.data.Dataset.from_tensor_slices(columns))
    batch = iterator.get_next()
    with _record_seconds(result, "build"):
        tables = [
            mx_rec.create_table(tf.int64, 8, f"table_{index}", tf.ones_initializer()) for index in range(table_count)
        ]
        rows = [
            mx_rec.sparse_lookup(tables[index % table_count], ids, access_and_evict_config={"access_threshold": 1})
            for index, ids in enumerate(batch)
        ]
        optimizer = mx_rec.adagrad.create_hash_optimizer(0.1)
        train_op = optimizer.minimize(tf.reduce_sum(tf.add_n(rows)), var_list=[table.variable for table in tables])
    with _record_seconds(result, "rewrite"):
        mx_rec.modify_graph_and_start_emb_cache()
    with tf.Session() as session:
        with _record_seconds(result, "start"):
            session.run([tf.global_variables_initializer(), iterator.initializer])
            session.run(train_op)
        with _record_seconds(result, "save"):
            tf.train.Saver().save(session, f"{directory}/model")
    return result


def _measure_deltas(delta_count: int, directory: str) -> Dict[str, float]:
    """Times a chain of deltas of one key each."""
    result: Dict[str, float] = {}
    table = mx_rec.create_table(tf.int64, 8, "table", tf.ones_initializer())
    saver = tf.train.Saver([table.variable])
    with tf.Session() as session:
        saver.save(session, f"{directory}/model", 0, write_meta_graph=False, is_incremental_checkpoint=True)
        with _record_seconds(result, "save"):
            for step in range(1, delta_count + 1):
                table.assign([step], np.ones([1, 8]))
                saver.save(session, f"{directory}/model", step, write_meta_graph=False, save_delta=True)
    return result


def _measure_prepare(batch_count: int) -> Dict[str, float]:
    """Returns the milliseconds per batch of a pipeline whose consumer does not wait, on a table that has all keys."""
    keys = Workload(step_count=batch_count).generate_keys()[:batch_count]
    placeholder = tf.placeholder(tf.int64, keys.shape)
    iterator = tf.data.make_initializable_iterator(tf.data.Dataset.from_tensor_slices(placeholder).repeat())
    ids = iterator.get_next()
    rows = mx_rec.sparse_lookup(mx_rec.create_table(tf.int64, 1, "table", tf.ones_initializer()), ids, is_grad=False)
    mx_rec.modify_graph_and_start_emb_cache()
    with tf.Session() as session:
        session.run([tf.global_variables_initializer(), iterator.initializer], {placeholder: keys})
        time_calls(lambda: session.run(rows.op), batch_count)
        time_calls(lambda: session.run(ids.op), batch_count)
        return {"prepare": time_calls(lambda: session.run(ids.op), 5 * batch_count)}


def measure(item: str, count: int) -> Dict[str, float]:
    """Returns the CPU seconds of each phase for `count` "tables", "lookups" or "deltas", or times "batches"."""
    tf.disable_eager_execution()
    mx_rec.init()
    if item == "batches":
        return _measure_prepare(count)
    for size in (2, count):  # the first round loads the kernels
        with tf.Graph().as_default(), tempfile.TemporaryDirectory() as directory:
            if item == "deltas":
                result = _measure_deltas(size, directory)
            else:
                result = _measure_graph(size if item == "tables" else 1, size, directory)
    return result


if __name__ == "__main__":
    serve_requests(measure)
