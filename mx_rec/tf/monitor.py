"""`Monitor`, which writes the tables' metrics and a sample of their rows for TensorBoard."""

import io
import itertools
import os
import re
import time
from typing import Dict, Optional, Sequence, Union

import numpy as np

from mx_rec.checkpoint import files
from mx_rec.common.log import logger
from mx_rec.common.validation import check_integer, check_path, make_argument_error
from mx_rec.distributed.communicator import Communicator
from mx_rec.runtime.metrics import compute_imbalance, compute_table_metrics
from mx_rec.tf.context import ConfigInitializer
from mx_rec.tf.ops.op_builder import get_stage_seconds
from mx_rec.tf.table import Table
from mx_rec.tf.types import tf

_WHOLE_STEP = "whole_step"  # part of a TensorBoard tag


def _read_timers() -> np.ndarray:
    """Returns the wall clock, followed by the cumulative time of each stage, in seconds."""
    return np.array([time.perf_counter(), *get_stage_seconds().values()])


def _parse_tables(tables: object) -> Dict[str, Table]:
    """Returns the tables by names that are valid in tags and file names."""
    table_list = list(tables.values()) if isinstance(tables, dict) else tables
    if not isinstance(table_list, (list, tuple)) or not all(isinstance(table, Table) for table in table_list):
        raise make_argument_error("tables", tables, "a list of tables, or a dict from names to tables")
    names = list(tables) if isinstance(tables, dict) else [table.table_name for table in table_list]
    return {re.sub(r"[^\w-]", "_", name): table for name, table in zip(names, table_list)}


def _format_tsv(values: np.ndarray, number_format: str) -> bytes:
    buffer = io.BytesIO()
    np.savetxt(buffer, values, number_format, "\t")
    return buffer.getvalue()


def write_projector(directory: str, tables: Dict[str, Table], max_rows: int, communicator: Communicator) -> None:
    """Writes the files of TensorBoard's embedding projector on rank 0. All ranks must call it.

    It samples each rank's earliest keys, which tend to be the frequent ones.
    """
    entries = []
    for name, table in tables.items():
        max_local_rows = -(-max_rows // table.storage.layout.owner_count)
        local_keys = table.storage.list_keys()[:max_local_rows].tolist()
        keys_by_rank = communicator.all_gather_object("the embedding projector", local_keys)
        unique_keys = list(dict.fromkeys(itertools.chain(*keys_by_rank)))
        keys = np.array(unique_keys[:max_rows] if communicator.rank == 0 else [], np.int64)
        rows = table.get(keys)
        if keys.size:
            files.write_atomically(os.path.join(directory, f"{name}-rows.tsv"), _format_tsv(rows, "%.6g"))
            files.write_atomically(os.path.join(directory, f"{name}-keys.tsv"), _format_tsv(keys, "%d"))
            entries.append(f'tensor_name: "{name}" tensor_path: "{name}-rows.tsv" metadata_path: "{name}-keys.tsv"')
    if entries:
        config = "".join(f"embeddings {{ {entry} }}\n" for entry in entries)
        files.write_atomically(os.path.join(directory, "projector_config.pbtxt"), config.encode())


class Monitor:
    """A reporter of table metrics and stage times to TensorBoard. All ranks make the same calls, and rank 0 writes.

    Call `after_step` after each training step, and `close` at the end.

    Args:
        log_dir: The event files go to its subdirectory `mx_rec`.
        tables: A list of tables, or a dict from the names to report to tables.
        every_steps: The training steps between reports.
        projector_rows: The number of rows per table that `close` writes for the embedding projector.
    """

    def __init__(
        self,
        log_dir: Union[str, "os.PathLike[str]"],
        tables: Union[Sequence[Table], Dict[str, Table]],
        every_steps: int = 100,
        projector_rows: int = 2000,
    ) -> None:
        self._communicator = ConfigInitializer.get_instance().runtime.communicator
        self._tables = _parse_tables(tables)
        self._directory = os.path.join(check_path("log_dir", log_dir), "mx_rec")
        self._every_steps = check_integer("every_steps", every_steps, 1)
        self._projector_rows = check_integer("projector_rows", projector_rows, 0, 1_000_000)
        self._writer: Optional[tf.summary.FileWriter] = None
        self._step = 0  # the position on TensorBoard's step axis
        self._step_count = 0
        self._start_times = _read_timers()
        # The timed steps since the last report, and those of all earlier reports.
        self._recent_seconds = np.zeros_like(self._start_times)
        self._recent_step_count = 0
        self._total_seconds = np.zeros_like(self._start_times)
        self._total_step_count = 0

    def before_step(self) -> None:
        """Starts the timing of a step. Without this call, a step's time starts at the previous `after_step`."""
        self._start_times = _read_timers()

    def after_step(self, step: Optional[int] = None, steps_made: int = 1) -> None:
        """Records a training step, and writes a report if one is due.

        Args:
            step: The position on TensorBoard's step axis. The default is the previous one plus `steps_made`.
            steps_made: The number of steps since the previous call.
        """
        end_times = _read_timers()
        self._step = self._step + steps_made if step is None else int(step)
        previous_step_count = self._step_count
        if previous_step_count:  # the first step compiles kernels, so it is not timed
            self._recent_seconds += end_times - self._start_times
            self._recent_step_count += steps_made
        self._start_times = end_times
        self._step_count += steps_made
        if self._step_count // self._every_steps > previous_step_count // self._every_steps:
            self._report_metrics()
            self._start_times = _read_timers()

    def close(self) -> None:
        """Writes the last report and the projector's rows, and logs the mean time of each stage."""
        if self._step_count % self._every_steps or not self._step_count:
            self._report_metrics()
        if self._projector_rows:
            write_projector(self._directory, self._tables, self._projector_rows, self._communicator)
        if self._writer is not None:
            self._writer.close()
            self._writer = None
            if self._total_step_count:
                logger.info("%s", self._format_stage_times())

    def _report_metrics(self) -> None:
        local_report = (self._recent_seconds.tolist(), [table.stats() for table in self._tables.values()])
        reports = self._communicator.all_gather_object("the report for TensorBoard", local_report)
        seconds_by_rank, all_stats = zip(*reports)
        metrics: Dict[str, float] = {}
        for (name, table), stats_by_rank in zip(self._tables.items(), zip(*all_stats)):
            if table.holders:
                metrics.update(compute_table_metrics(name, table, list(stats_by_rank)))
        metrics.update(self._compute_time_metrics(seconds_by_rank))
        self._total_seconds += np.mean(seconds_by_rank, 0)
        self._total_step_count += self._recent_step_count
        self._recent_seconds[:] = 0
        self._recent_step_count = 0
        if self._communicator.rank == 0:
            self._write_metrics(metrics)

    def _compute_time_metrics(self, seconds_by_rank: Sequence[Sequence[float]]) -> Dict[str, float]:
        metrics = {}
        stage_seconds = dict(zip([_WHOLE_STEP, *get_stage_seconds()], np.transpose(seconds_by_rank)))
        for stage, seconds in stage_seconds.items():
            if seconds.any():
                metrics[f"milliseconds_per_step/{stage}"] = 1000 * seconds.mean() / self._recent_step_count
        if len(seconds_by_rank) > 1:  # the rank that the others wait for spends the least time in collectives
            collective_seconds = np.maximum(stage_seconds["exchange"], stage_seconds["allreduce"])
            busy_seconds = np.maximum(stage_seconds[_WHOLE_STEP] - collective_seconds, 0)
            metrics["imbalance/time"] = compute_imbalance(busy_seconds)
        return metrics

    def _write_metrics(self, metrics: Dict[str, float]) -> None:
        if self._writer is None:
            with tf.Graph().as_default():  # the constructor raises under eager execution
                self._writer = tf.summary.FileWriter(self._directory, flush_secs=10)
        values = [tf.Summary.Value(tag=tag, simple_value=value) for tag, value in metrics.items()]
        self._writer.add_summary(tf.Summary(value=values), self._step)

    def _format_stage_times(self) -> str:
        step_ms, *stage_ms = 1000 * self._total_seconds / self._total_step_count
        lines = [f"{self._step_count:,} steps took {step_ms:.2f} ms each. Stages can overlap the model and each other:"]
        for milliseconds, stage in sorted(zip(stage_ms, get_stage_seconds()), reverse=True):
            if milliseconds:
                lines.append(f"  {stage.replace('_', ' '):20}{milliseconds:9.2f} ms{milliseconds / step_ms:6.0%}")
        return "\n".join(lines)
