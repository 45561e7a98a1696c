"""The callbacks of `mx_rec.keras`. Pass each of them to `fit` on every rank."""

import numbers
import os
from typing import Dict, Optional, Union

import numpy as np

from mx_rec.common.log import logger
from mx_rec.common.validation import check_integer, check_number, check_path
from mx_rec.keras.embedding import Embedding
from mx_rec.keras.internals import Logs, find_running_loop, keras, list_layers
from mx_rec.runtime.eviction_schedule import EvictionSchedule
from mx_rec.tf.initialize import get_or_start_runtime
from mx_rec.tf.monitor import Monitor
from mx_rec.tf.table import Table


def _find_tables(model: keras.Model) -> Dict[str, Table]:
    """Returns the tables of `model` by layer name, or by their unique name where layer names collide."""
    layers = [layer for layer in list_layers(model) if isinstance(layer, Embedding)]
    names = [layer.name for layer in layers]
    return {layer.name if names.count(layer.name) == 1 else layer.table.unique_name: layer.table for layer in layers}


def _get_step_count(model: keras.Model) -> int:
    return int(model.optimizer.iterations.numpy())


class Evict(keras.callbacks.Callback):
    """A callback that periodically runs an eviction pass on the model's tables, before other callbacks save them.

    Args:
        every_steps: The interval in training steps. None uses only `every_seconds`.
        every_seconds: The interval in seconds. The time of the last pass is saved with each table.
    """

    def __init__(self, every_steps: Optional[int] = None, every_seconds: float = 86400) -> None:
        super().__init__()
        interval_steps = None if every_steps is None else check_integer("every_steps", every_steps, 1)
        interval_seconds = check_number("every_seconds", every_seconds, 0, interval="(]")
        self._schedule = EvictionSchedule("the Evict callback", interval_seconds, interval_steps)
        self._is_started = False

    def _start_schedule(self) -> None:
        get_or_start_runtime()
        tables = [table for table in _find_tables(self.model).values() if table.has_eviction]
        if not tables:
            logger.warning("Evict has nothing to do: no layer has an eviction_threshold or a policy that evicts")
        self._schedule.start(tables, _get_step_count(self.model))
        self._is_started = True

    def on_train_begin(self, logs: Optional[Logs] = None) -> None:
        """Moves this callback to the front of the callback list.

        Args:
            logs: Ignored.
        """
        self._is_started = False
        loop = find_running_loop()
        if loop is not None and loop.callbacks is not None:
            # This callback runs first, so that a checkpoint includes the pass that is due.
            loop.callbacks.callbacks = sorted(loop.callbacks.callbacks, key=lambda callback: callback is not self)

    def on_train_batch_begin(self, batch: int, logs: Optional[Logs] = None) -> None:
        """Starts the schedule before the first step, if the model is built.

        Args:
            batch: Ignored.
            logs: Ignored.
        """
        # By now BackupAndRestore has loaded the tables, and the ranks have rank 0's step count.
        if not self._is_started and self.model.built:
            self._start_schedule()

    def on_train_batch_end(self, batch: int, logs: Optional[Logs] = None) -> None:
        """Runs the eviction passes that are due.

        Args:
            batch: Ignored.
            logs: Ignored.
        """
        if not self._is_started:  # the first step has built the model
            self._start_schedule()
        self._schedule.evict_if_due(_get_step_count(self.model))


class TensorBoard(keras.callbacks.Callback):
    """A callback that reports on the model's tables through an `mx_rec.Monitor`.

    Args:
        log_dir: The directory of the event files.
        every_steps: The interval between reports, in training steps.
        projector_rows: The maximum number of rows per table for the embedding projector.
    """

    def __init__(self, log_dir: Union[str, os.PathLike], every_steps: int = 100, projector_rows: int = 2000) -> None:
        super().__init__()
        self._log_directory = check_path("log_dir", log_dir)
        self._every_steps = every_steps
        self._projector_rows = projector_rows

    def on_train_begin(self, logs: Optional[Logs] = None) -> None:
        """Opens the monitor.

        Args:
            logs: Ignored.
        """
        get_or_start_runtime()
        self._monitor = Monitor(self._log_directory, _find_tables(self.model), self._every_steps, self._projector_rows)
        self._step_count = _get_step_count(self.model)

    def on_train_batch_begin(self, batch: int, logs: Optional[Logs] = None) -> None:
        """Notifies the monitor of the start of a step.

        Args:
            batch: Ignored.
            logs: Ignored.
        """
        self._monitor.before_step()

    def on_train_batch_end(self, batch: int, logs: Optional[Logs] = None) -> None:
        """Writes a report if one is due.

        Args:
            batch: Ignored.
            logs: Ignored.
        """
        previous_step_count = self._step_count
        self._step_count = _get_step_count(self.model)
        self._monitor.after_step(self._step_count, self._step_count - previous_step_count)

    def on_train_end(self, logs: Optional[Logs] = None) -> None:
        """Closes the monitor.

        Args:
            logs: Ignored.
        """
        self._monitor.close()


class AverageMetrics(keras.callbacks.Callback):
    """A callback that averages each epoch's logs over the ranks.

    Only entries that earlier callbacks add need it: the metrics of a model with tables are already equal on all ranks.
    """

    def on_epoch_end(self, epoch: int, logs: Optional[Logs] = None) -> None:
        """Replaces each number in `logs` with its mean over the ranks.

        Args:
            epoch: Ignored.
            logs: The epoch's logs, which are modified in place.
        """
        logs = logs or {}
        local_values = {name: float(value) for name, value in logs.items() if isinstance(value, numbers.Real)}
        by_rank = get_or_start_runtime().communicator.all_gather_object("the AverageMetrics callback", local_values)
        for name in local_values:
            logs[name] = float(np.mean([values[name] for values in by_rank if name in values]))
