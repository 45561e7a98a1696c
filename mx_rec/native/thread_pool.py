"""A thread pool for kernels. The calling thread runs chunks too, so a late or absent worker only costs time."""

import ctypes
import threading

import numpy as np

from mx_rec.native.intrinsics import (
    PTHREAD_OBJECT_WORDS,
    Address,
    atomic_add,
    broadcast_condition,
    call_address,
    define_struct,
    get_field_offset,
    jit_function,
    libc,
    lock_mutex,
    make_struct_cast,
    unlock_mutex,
    wait_condition,
)
from mx_rec.native.kernel_cache import get_function_address

_THREAD_POOL = define_struct(
    ("mutex", PTHREAD_OBJECT_WORDS),  # comes first, so that the address of the pool is also that of its mutex
    ("job_posted", PTHREAD_OBJECT_WORDS),
    ("worker_finished", PTHREAD_OBJECT_WORDS),
    "worker_count",
    "is_busy",
    "job_id",
    "task",
    "argument",
    "chunk_count",
    "next_chunk",
    "active_worker_count",
)
_as_thread_pool = make_struct_cast(_THREAD_POOL)
_JOB_POSTED_OFFSET = get_field_offset(_THREAD_POOL, "job_posted")
_WORKER_FINISHED_OFFSET = get_field_offset(_THREAD_POOL, "worker_finished")
_NEXT_CHUNK_OFFSET = get_field_offset(_THREAD_POOL, "next_chunk")
_ACTIVE_WORKER_COUNT_OFFSET = get_field_offset(_THREAD_POOL, "active_worker_count")
_SPIN_COUNT = 20000  # tens of microseconds, about the cost of sleeping on a condition variable and waking up


@jit_function
def _run_chunks(pool_address: Address) -> None:
    pool = _as_thread_pool(pool_address)
    while True:
        chunk = atomic_add(pool_address + _NEXT_CHUNK_OFFSET, 1)
        if chunk >= pool.chunk_count:
            return
        call_address(pool.task, (pool.argument, chunk, pool.chunk_count))


def _run_worker_loop(pool_address: Address) -> int:
    pool = _as_thread_pool(pool_address)
    last_job_id = 0
    lock_mutex(pool_address)
    while pool.worker_count:
        if pool.job_id == last_job_id or pool.next_chunk >= pool.chunk_count:
            wait_condition(pool_address + _JOB_POSTED_OFFSET, pool_address)
            continue
        last_job_id = pool.job_id
        atomic_add(pool_address + _ACTIVE_WORKER_COUNT_OFFSET, 1)
        unlock_mutex(pool_address)
        _run_chunks(pool_address)
        atomic_add(pool_address + _ACTIVE_WORKER_COUNT_OFFSET, -1)
        lock_mutex(pool_address)
        broadcast_condition(pool_address + _WORKER_FINISHED_OFFSET)
    unlock_mutex(pool_address)
    return 0


@jit_function
def parallel_for(pool_address: Address, task: Address, argument: Address, chunk_count: int) -> None:
    """Calls `task(argument, chunk, chunk_count)` for every chunk, and returns when all have finished.

    If the pool is busy or has no workers, the calling thread runs `task(argument, 0, 1)` instead.
    """
    pool = _as_thread_pool(pool_address)
    is_parallel = False
    if chunk_count > 1 and pool.worker_count:
        lock_mutex(pool_address)
        is_parallel = not pool.is_busy
        if is_parallel:
            pool.is_busy = 1
            pool.task = task
            pool.argument = argument
            pool.chunk_count = chunk_count
            pool.next_chunk = 0
            pool.job_id += 1
        unlock_mutex(pool_address)
    if not is_parallel:
        call_address(task, (argument, 0, 1))
        return
    broadcast_condition(pool_address + _JOB_POSTED_OFFSET)
    _run_chunks(pool_address)
    for _ in range(_SPIN_COUNT):
        if not atomic_add(pool_address + _ACTIVE_WORKER_COUNT_OFFSET, 0):
            break
    lock_mutex(pool_address)
    while atomic_add(pool_address + _ACTIVE_WORKER_COUNT_OFFSET, 0):
        wait_condition(pool_address + _WORKER_FINISHED_OFFSET, pool_address)
    pool.is_busy = 0
    unlock_mutex(pool_address)


class ThreadPool:
    """Daemon threads that run the chunks of `parallel_for` without the GIL.

    Args:
        thread_count: The number of threads that run a job, including the one that calls `parallel_for`.
    """

    def __init__(self, thread_count: int) -> None:
        self.thread_count = thread_count
        self._struct = np.zeros(1, _THREAD_POOL)
        self.address: Address = self._struct.ctypes.data
        self._struct["worker_count"] = thread_count - 1
        libc.pthread_mutex_init(ctypes.c_void_p(self.address), None)
        for offset in (_JOB_POSTED_OFFSET, _WORKER_FINISHED_OFFSET):
            libc.pthread_cond_init(ctypes.c_void_p(self.address + offset), None)
        for _ in range(thread_count - 1):
            loop_address = get_function_address(_run_worker_loop)
            threading.Thread(target=self._run_worker, args=(loop_address,), name="mx_rec-kernels", daemon=True).start()

    def _run_worker(self, loop_address: Address) -> None:
        ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(loop_address)(self.address)
