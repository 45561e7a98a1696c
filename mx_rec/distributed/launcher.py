"""Determines this process's rank from its launcher. A process that no launcher started never loads MPI."""

import functools
import os
import platform
import sys
from typing import Any, Callable, List, NamedTuple, Optional, TypeVar

from mx_rec.common.log import logger

MpiComm = Any  # mpi4py.MPI.Comm; importing that module loads MPI

_Value = TypeVar("_Value")

_SLURM_SIZE_VARIABLE = "SLURM_STEP_NUM_TASKS"
_LAUNCHER_NAMES = {  # by the environment variable in which each gives the number of ranks
    "OMPI_COMM_WORLD_SIZE": "Open MPI's mpirun",
    "PMI_SIZE": "MPICH's mpirun or another PMI launcher",
    "MV2_COMM_WORLD_SIZE": "MVAPICH's launcher",
    _SLURM_SIZE_VARIABLE: "Slurm's srun",
    "HOROVOD_SIZE": "horovodrun --gloo",
}


class ProcessGroup(NamedTuple):
    """A set of processes that the launcher has started, and this one's rank in it."""

    rank: int
    size: int
    mpi_communicator: Optional[MpiComm]  # None in a job of one process

    def all_gather_object(self, value: _Value) -> List[_Value]:
        """Returns every member's `value`. It has no timeout, and is meant for start-up."""
        return [value] if self.mpi_communicator is None else list(self.mpi_communicator.allgather(value))


class _Launcher(NamedTuple):
    size_variable: str
    size: int


def _has_process_manager() -> bool:
    return any(name.startswith(("PMI_", "PMIX_RANK")) for name in os.environ)


def _detect_launcher() -> Optional[_Launcher]:
    """Returns the launcher of this process, if it has one.

    Launchers nest. An MPI launcher overrides the Slurm step around it; otherwise the largest size takes precedence.
    """
    sizes = {variable: int(os.environ[variable]) for variable in _LAUNCHER_NAMES if os.environ.get(variable)}
    # An interactive step (srun --pty) runs a shell in one task, and a process without a task id is no task.
    is_slurm_task = "SLURM_PROCID" in os.environ and "SLURM_PTY_PORT" not in os.environ
    if len(sizes) > 1 or not (is_slurm_task or _has_process_manager()):
        sizes.pop(_SLURM_SIZE_VARIABLE, None)
    return max(map(_Launcher._make, sizes.items()), key=lambda launcher: launcher.size, default=None)


def _make_mismatch_error(launcher: _Launcher, library: str) -> RuntimeError:
    return RuntimeError(
        f"{_LAUNCHER_NAMES[launcher.size_variable]} started {launcher.size} ranks, but mpi4py uses another MPI "
        f"({library}), so they cannot reach each other. Use that MPI's own mpirun (the mpich package puts one in "
        f"{os.path.dirname(sys.executable)}), or uninstall it and install mpi4py for the launcher's MPI. "
        f"To run one independent process, unset {launcher.size_variable}"
    )


def _check_single_process(launcher: _Launcher, library: str) -> None:
    """Raises unless a process that MPI has not connected to the launcher's other processes may run alone.

    In a Slurm step without PMI, only a descendant of task 0 may. If all tasks run the program, the others fail.
    """
    if launcher.size_variable != _SLURM_SIZE_VARIABLE or _has_process_manager():
        raise _make_mismatch_error(launcher, library)
    message = (
        f"this Slurm step has {launcher.size} tasks ({_SLURM_SIZE_VARIABLE}), but srun provides no PMI that connects "
        f"them. Use srun --mpi=pmi2 or --mpi=pmix for one job of {launcher.size} ranks, or unset "
        f"{_SLURM_SIZE_VARIABLE} for independent processes"
    )
    if os.environ["SLURM_PROCID"] != "0" or os.environ.get("SLURM_TASK_PID") == str(os.getpid()):
        raise RuntimeError(message)
    logger.warning("running as a job of 1 rank: %s", message)


@functools.lru_cache(maxsize=None)
def get_world() -> ProcessGroup:
    """Returns the group of all ranks. The first call initializes MPI if a launcher has started several."""
    launcher = _detect_launcher()
    if "mpi4py.MPI" not in sys.modules:
        is_single_process = launcher.size == 1 if launcher else "PMIX_RANK" not in os.environ
        if is_single_process:
            return ProcessGroup(0, 1, None)
        import mpi4py

        platform.uname()  # its first call forks on Python 3.7, which some networks forbid once MPI is initialized
        # The library is checked first: under the wrong launcher, initializing MPI may crash.
        mpi4py.rc(initialize=False, finalize=True)
    from mpi4py import MPI

    library = " ".join(MPI.Get_library_version().splitlines()[0].split(",")[0].split())
    if not MPI.Is_initialized():
        if launcher and launcher.size_variable == "OMPI_COMM_WORLD_SIZE" and library.startswith(("MPICH", "Intel")):
            raise _make_mismatch_error(launcher, library)
        MPI.Init_thread(MPI.THREAD_MULTIPLE)
    size = MPI.COMM_WORLD.Get_size()
    if launcher and size == 1 < launcher.size:
        _check_single_process(launcher, library)
    if size > 1 and MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise RuntimeError(f"mx_rec needs MPI_THREAD_MULTIPLE, but {library} was started with a lower thread level")
    return ProcessGroup(MPI.COMM_WORLD.Get_rank(), size, MPI.COMM_WORLD if size > 1 else None)


@functools.lru_cache(maxsize=None)
def get_node_group() -> ProcessGroup:
    """Returns the ranks on this node. All ranks must make the first call together, as `init` and `mxrec run` do."""
    world = get_world()
    if world.mpi_communicator is None:
        return world
    from mpi4py import MPI

    node_communicator = world.mpi_communicator.Split_type(MPI.COMM_TYPE_SHARED)
    return ProcessGroup(node_communicator.Get_rank(), node_communicator.Get_size(), node_communicator)


def register_finalize_callback(callback: Callable[[], None]) -> Callable[[], None]:
    """Runs `callback` when the program finalizes MPI itself, which begins by deleting the attributes of COMM_SELF.

    Returns a function that runs `callback` immediately and unregisters it.
    """
    from mpi4py import MPI

    keyval = MPI.Comm.Create_keyval(delete_fn=lambda *_: callback())
    MPI.COMM_SELF.Set_attr(keyval, True)

    def unregister_callback() -> None:
        MPI.COMM_SELF.Delete_attr(keyval)
        MPI.Comm.Free_keyval(keyval)

    return unregister_callback


def get_rank_id() -> int:
    """Returns this process's rank, from 0. It may be called before `init`."""
    return get_world().rank


def get_rank_size() -> int:
    """Returns the number of ranks in the job. It may be called before `init`."""
    return get_world().size
