"""Times only the memory traffic of a step, with its real access pattern, on all cores.

The table is static and compact, and each batch's unique rows are known in advance. A step gathers a row per id or a
sum per bag. In training it also reads the gradients in order, and reads and writes each unique row with its state.
"""

from typing import Dict

import numba
import numpy as np
from measurement import measure_steps, serve_requests
from workload import generate_gradient, read_batches

from mx_rec.native.intrinsics import CACHE_LINE_BYTES, prefetch_range
from mx_rec.native.row_ops import (
    MIN_STREAMING_BYTES,
    add_row,
    allocate_stack_row,
    clear_accumulator,
    copy_row,
    stream_row,
)

_PREFETCH_DISTANCE = 24
_CHUNK_COUNT = 32
_VECTOR_COUNTS = {"gradient_descent": 1, "rowwise_adagrad": 1, "adagrad": 2, "lazy_adam": 3, "adamw": 3, "ftrl": 3}


@numba.njit
def _gather_chunk(
    table: int, stride: int, dim: int, ids: np.ndarray, splits: np.ndarray, output: int, is_streamed: bool
) -> None:
    accumulator = allocate_stack_row()
    for bag in range(splits.size - 1):
        row = accumulator
        is_pooled = splits[bag + 1] - splits[bag] > 1
        if is_pooled:
            clear_accumulator(dim, (accumulator,))
        for position in range(splits[bag], splits[bag + 1]):
            prefetch_range(table + stride * ids[min(position + _PREFETCH_DISTANCE, ids.size - 1)], min(4 * dim, 256))
            if is_pooled:
                add_row(dim, (accumulator, table + stride * ids[position]))
            else:
                row = table + stride * ids[position]
        if is_streamed:
            stream_row(dim, (output + 4 * dim * bag, row))
        else:
            copy_row(dim, (output + 4 * dim * bag, row))


@numba.njit(parallel=True)
def _gather_rows(
    table: int, stride: int, dim: int, ids: np.ndarray, splits: np.ndarray, output: int, is_streamed: bool
) -> None:
    for chunk in numba.prange(_CHUNK_COUNT):
        start = (splits.size - 1) * np.int64(chunk) // _CHUNK_COUNT
        stop = (splits.size - 1) * np.int64(chunk + 1) // _CHUNK_COUNT
        _gather_chunk(table, stride, dim, ids, splits[start : stop + 1], output + 4 * dim * start, is_streamed)


@numba.njit
def _update_chunk(table: int, stride: int, row_indices: np.ndarray, gradients: np.ndarray) -> None:
    accumulator = allocate_stack_row()
    clear_accumulator(max(stride // 4, 256), (accumulator,))
    for start in range(0, gradients.size, 256):
        add_row(min(gradients.size - start, 256), (accumulator, np.int64(gradients.ctypes.data) + 4 * start))
    for position in range(row_indices.size):
        prefetch_range(table + stride * row_indices[min(position + 12, row_indices.size - 1)], min(stride, 1024))
        value = table + stride * row_indices[position]
        add_row(stride // 4, (accumulator, value))
        copy_row(stride // 4, (value, accumulator))


@numba.njit(parallel=True)
def _update_rows(table: int, stride: int, row_indices: np.ndarray, gradients: np.ndarray) -> None:
    for chunk in numba.prange(_CHUNK_COUNT):
        start = np.int64(chunk)
        _update_chunk(
            table,
            stride,
            row_indices[row_indices.size * start // _CHUNK_COUNT : row_indices.size * (start + 1) // _CHUNK_COUNT],
            gradients[gradients.size * start // _CHUNK_COUNT : gradients.size * (start + 1) // _CHUNK_COUNT],
        )


def _allocate_aligned(value_count: int) -> np.ndarray:
    values = np.ones(value_count + CACHE_LINE_BYTES, np.float32)
    return values[-values.ctypes.data % CACHE_LINE_BYTES // 4 :]


def measure(directory: str, dim: int, optimizer: str, is_train: bool, **_: object) -> Dict[str, float]:
    batches, row_counts, row_splits = read_batches(directory, uses_keys=False)
    gradients = generate_gradient(batches, row_splits, dim).ravel()
    splits = np.arange(batches[0].size + 1) if row_splits is None else row_splits
    stride = 4 * dim * _VECTOR_COUNTS[optimizer]
    table = _allocate_aligned(int(row_counts.sum()) * stride // 4)
    output = _allocate_aligned(gradients.size)
    is_streamed = dim % 4 == 0 and gradients.nbytes >= MIN_STREAMING_BYTES
    steps = iter([(ids.ravel(), np.unique(ids)) for ids in batches])

    def run_step() -> np.ndarray:
        ids, row_indices = next(steps)
        _gather_rows(table.ctypes.data, stride, dim, ids, splits, output.ctypes.data, is_streamed)
        if is_train:
            _update_rows(table.ctypes.data, stride, row_indices, gradients)
        return output[:1]

    return {"milliseconds": measure_steps(len(batches), run_step, run_step, 0)["milliseconds"]}


if __name__ == "__main__":
    serve_requests(measure)
