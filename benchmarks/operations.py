"""Times what happens outside a steady step: growth, checkpoints, export, eviction and compilation."""

import os
import resource
import subprocess
import tempfile
from pathlib import Path
from typing import Callable, Dict

import numpy as np
import tensorflow.compat.v1 as tf
from measurement import get_resident_bytes, serve_requests, time_calls, touch_free_memory
from tensorflow_tables import BACKENDS, MxRecBackend

_BATCH_SIZE = 100_000
_KEY_MULTIPLIER = 0x2545F4914F6CDD1D  # odd, so it maps indices to unique keys


class _Trainer:
    """A table and a session that trains it on the keys with given indices."""

    def __init__(self, backend: str, variant: str, dim: int, optimizer: str, key_count: int) -> None:
        self.backend = BACKENDS[backend](variant)
        self.ids = tf.placeholder(tf.int64, [_BATCH_SIZE] if variant == "show-click" else [None])
        self.table = self.backend.create_table("table", dim, key_count)
        self.rows = self.backend.build_lookup(self.table, self.ids)
        loss = tf.nn.l2_loss(self.rows)
        self._train_op = self.backend.create_optimizer(optimizer).minimize(loss, var_list=self.backend.variables)
        self.session = tf.Session()
        self.session.run(tf.global_variables_initializer())

    def train_keys(self, indices: np.ndarray) -> None:
        for start in range(0, indices.size, _BATCH_SIZE):
            self.session.run(self._train_op, {self.ids: indices[start : start + _BATCH_SIZE] * _KEY_MULTIPLIER})


def _measure_growth(backend: str, variant: str, key_count: int) -> Dict[str, float]:
    """Returns the peak bytes per key and the milliseconds per step, while each step adds 100,000 keys."""
    initial_bytes = get_resident_bytes()
    trainer = _Trainer(backend, variant, 16, "lazy_adam", key_count)
    trainer.train_keys(np.arange(_BATCH_SIZE))
    if variant != "unique":  # that table has allocated its final size already
        initial_bytes = get_resident_bytes()
    starts = iter(range(_BATCH_SIZE, key_count, _BATCH_SIZE))
    step_times = [
        time_calls(lambda: trainer.train_keys(next(starts) + np.arange(_BATCH_SIZE)))
        for _ in range(key_count // _BATCH_SIZE - 1)
    ]
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "peak bytes per key": (peak_bytes - initial_bytes) / key_count,
        "median step, ms": float(np.median(step_times)),
        "slowest step, ms": max(step_times),
    }


def _measure_saving(dim: int, table_bytes: int) -> Dict[str, float]:
    """Returns the seconds to save, copy, restore and export a table with Adagrad's state."""
    key_count = table_bytes // (8 * dim)
    trainer = _Trainer("mx_rec", "no-modifier", dim, "adagrad", key_count)
    assert isinstance(trainer.backend, MxRecBackend)
    export_saved_model = trainer.backend.mx_rec.export_saved_model
    session = trainer.session
    saver = tf.train.Saver(max_to_keep=None)
    result = {}

    def record_seconds(name: str, function: Callable[..., object], *args: object, **kwargs: object) -> None:
        os.sync()
        touch_free_memory(2 * table_bytes)
        result[name] = time_calls(lambda: function(*args, **kwargs)) / 1000

    with tempfile.TemporaryDirectory() as directory:
        # The first round compiles the kernels, and the second overwrites its results.
        for count in (1000, key_count):
            root = Path(directory, str(count))
            trainer.train_keys(np.arange(count))
            record_seconds("save", saver.save, session, root / "model", 0, is_incremental_checkpoint=True)
            copy = ["sh", "-c", 'cp --reflink=never "$0" "$1" && sync "$1"', next(root.glob("*/*.rows")), root / "copy"]
            record_seconds("`cp` and `sync` of its file", subprocess.check_call, copy)
            session.run(trainer.table.variable.initializer)
            record_seconds("restore", saver.restore, session, root / "model-0")
            assert trainer.table.size() == count
            trainer.train_keys(np.arange(0, count, 100))
            record_seconds("save a delta of 1% of the keys", saver.save, session, root / "model", 1, save_delta=True)
            signature = ({"ids": trainer.ids}, {"rows": trainer.rows})
            record_seconds("export", export_saved_model, session, root / "float32", *signature)
            record_seconds("export as int8", export_saved_model, session, root / "int8", *signature, "int8")
    return result


def _measure_eviction(key_count: int) -> Dict[str, float]:
    """Returns the seconds of a pass that evicts the 30% of the rows with the lowest scores."""
    trainer = _Trainer("mx_rec", "show-click", 1, "gradient_descent", key_count)
    trainer.table.evict()  # compiles the kernels
    for _ in range(3):  # the admission threshold
        trainer.train_keys(np.arange(key_count))
    assert trainer.table.size() == key_count
    touch_free_memory(512 << 20)
    return {"evict": time_calls(trainer.table.evict) / 1000}


def _measure_startup() -> Dict[str, float]:
    """Returns the seconds from `init` to the end of the first step."""
    milliseconds = time_calls(lambda: _Trainer("mx_rec", "no-modifier", 16, "lazy_adam", 0).train_keys(np.arange(9)))
    return {"start": milliseconds / 1000}


_OPERATIONS: Dict[str, Callable[..., Dict[str, float]]] = {
    "growth": _measure_growth,
    "saving": _measure_saving,
    "eviction": _measure_eviction,
    "startup": _measure_startup,
}


def measure(operation: str, **arguments: object) -> Dict[str, float]:
    tf.disable_eager_execution()
    return _OPERATIONS[operation](**arguments)


if __name__ == "__main__":
    serve_requests(measure)
