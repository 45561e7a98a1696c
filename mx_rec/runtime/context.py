"""The state of one process from initialization to termination: its communicator, its threads and its tables."""

import functools
import weakref
from typing import Any, Dict, Optional

import numpy as np

from mx_rec.common.log import configure_logging
from mx_rec.common.validation import make_argument_error, read_integer_variable
from mx_rec.distributed.collectives import Allocator
from mx_rec.distributed.communicator import Communicator, LocalCommunicator
from mx_rec.distributed.kernels.interop import LIBC_BUFFER_FUNCTIONS, BufferFunctions
from mx_rec.distributed.launcher import ProcessGroup, get_node_group, get_world
from mx_rec.distributed.mpi.communicator import MpiCommunicator
from mx_rec.distributed.mpi.watchdog import install_interrupt_handler
from mx_rec.distributed.topology import NodeTopology, claim_cores, detect_topology
from mx_rec.native.thread_pool import ThreadPool
from mx_rec.runtime.registry import TableRegistry

_DEFAULT_TIMEOUT_SECONDS = 1800
_MAX_THREAD_COUNT = 1024
_MAX_DEFAULT_THREAD_COUNT = 16  # the kernels are memory-bound, so more threads would mostly wait

# A pool's threads never end, so successive runtimes of a process share it.
_get_thread_pool = functools.lru_cache(maxsize=None)(ThreadPool)


class FrontEnd:
    """The framework-specific steps of start-up. `Runtime` calls them in this order, and the defaults need none."""

    def get_shared_settings(self) -> Dict[str, object]:
        """Returns, by argument name, the settings that must be equal on all ranks."""
        return {}

    def select_device(self, world: ProcessGroup, node: NodeTopology) -> Optional[str]:
        """Returns the name of the device that caches rows, or None for host placement.

        It runs on all ranks, before they are bound to cores, and may also start the framework's collective library.

        Args:
            world: All ranks.
            node: The ranks on this node.
        """
        return None

    def limit_thread_count(self, thread_count: int) -> None:
        """Limits the framework's thread pools. It is not called for a single rank that may use all its cores.

        Args:
            thread_count: The number of threads that this rank may run.
        """

    def get_allocator(self) -> Allocator:
        """Returns the allocator of message buffers. It is called only in a job of several ranks."""
        return np.empty

    def get_buffer_functions(self) -> BufferFunctions:
        """Returns the counterpart of `get_allocator` for native code."""
        return LIBC_BUFFER_FUNCTIONS

    def create_communicator(self, world: ProcessGroup, timeout: float) -> Communicator:
        """Returns the job's communicator.

        Args:
            world: All ranks.
            timeout: The seconds within which the job must end if a rank stops responding.
        """
        if world.size == 1:
            return LocalCommunicator()
        communicator = MpiCommunicator(world, timeout, self.get_allocator(), self.get_buffer_functions())
        install_interrupt_handler(communicator.abort_job)
        return communicator


def _agree_on_settings(world: ProcessGroup, settings: Dict[str, object], timeout: int) -> int:
    """Checks that `settings` are equal on all ranks, and returns the timeout of rank 0."""
    settings_by_rank, timeouts = zip(*world.all_gather_object((settings, timeout)))
    for name in settings:
        values = [rank_settings[name] for rank_settings in settings_by_rank]
        if len(set(values)) > 1:
            raise make_argument_error(name, values, "the same on all ranks")
    return int(timeouts[0])  # a launcher may not have passed MXREC_TIMEOUT on to other hosts


class Runtime:
    """The resources that all tables of a process share. All ranks must create it together, through `start_runtime`.

    Args:
        seed: Seeds the row initializers of all tables. It must be equal on all ranks.
        bind_cpu: Whether the ranks on a node are bound to disjoint sets of cores.
        front_end: The framework-specific steps of start-up.
    """

    def __init__(self, seed: int, bind_cpu: bool, front_end: FrontEnd) -> None:
        timeout = read_integer_variable("MXREC_TIMEOUT", _DEFAULT_TIMEOUT_SECONDS, 1)
        requested_thread_count = read_integer_variable("MXREC_THREADS", 0, 1, _MAX_THREAD_COUNT)
        world = get_world()
        configure_logging(world.rank, world.size)
        self.seed = seed
        self.is_closed = False
        # The tables in these two have the front end's subclass of `Table`.
        self.live_tables: weakref.WeakSet[Any] = weakref.WeakSet()
        self.eager_registry: TableRegistry[Any] = TableRegistry()
        timeout = _agree_on_settings(world, {"seed": seed, **front_end.get_shared_settings()}, timeout)
        node = detect_topology(get_node_group())
        self.device = front_end.select_device(world, node)
        thread_count = claim_cores(node, bind_cpu and world.size > 1)
        if world.size > 1 or thread_count < len(node.local_cores):
            front_end.limit_thread_count(thread_count)
        self.thread_pool = _get_thread_pool(requested_thread_count or min(thread_count, _MAX_DEFAULT_THREAD_COUNT))
        self.communicator = front_end.create_communicator(world, timeout)

    def close(self) -> None:
        """Frees all tables, and tells the other ranks not to wait for this one."""
        self.is_closed = True
        self.communicator.close()
        for table in list(self.live_tables):
            table.close()

    def shut_down(self) -> None:
        """Releases what a closed runtime still holds, so that another can start. All ranks must call it."""
        self.communicator.shut_down()


class _Process:
    runtime: Optional[Runtime] = None  # the latest, which may be closed


def start_runtime(seed: int = 0, bind_cpu: bool = True, front_end: Optional[FrontEnd] = None) -> Runtime:
    """Creates the runtime of this process, after shutting down the previous one. All ranks must call it.

    Args:
        seed: Seeds the row initializers of all tables. It must be equal on all ranks.
        bind_cpu: Whether the ranks on a node are bound to disjoint sets of cores.
        front_end: The framework-specific steps of start-up, if there are any.
    """
    if _Process.runtime is not None:
        _Process.runtime.shut_down()
    _Process.runtime = Runtime(seed, bind_cpu, front_end or FrontEnd())
    return _Process.runtime


def get_runtime() -> Runtime:
    """Returns the runtime of this process.

    Raises:
        OSError: If none has been started, or if it has been closed.
    """
    if _Process.runtime is None:
        raise OSError("call mx_rec.init() first")
    if _Process.runtime.is_closed:
        raise OSError("mx_rec was used after terminate_config_initializer()")
    return _Process.runtime
