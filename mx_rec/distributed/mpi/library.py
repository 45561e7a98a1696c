"""The addresses and handles with which native code calls the MPI library that mpi4py has loaded."""

import ctypes
import time
from typing import NamedTuple

import numpy as np

from mx_rec.distributed.kernels.interop import get_ctypes_address
from mx_rec.distributed.launcher import MpiComm
from mx_rec.native.intrinsics import Address

_EXIT_POLL_SECONDS = 0.005


class MpiHandles(NamedTuple):
    """The fields of `ENGINE` that describe the MPI library."""

    mpi_isend: Address
    mpi_irecv: Address
    mpi_test: Address
    mpi_communicator: int
    mpi_byte: int
    mpi_any_source: int


def _get_handle(mpi_object: object) -> int:
    """Returns the C handle of an object of mpi4py. It is an int in MPICH, and a pointer in Open MPI."""
    from mpi4py import MPI

    handle_type = ctypes.c_int32 if MPI._sizeof(mpi_object) == 4 else ctypes.c_int64
    return handle_type.from_address(MPI._addressof(mpi_object)).value


class MpiLibrary:
    """A private duplicate of a communicator, so that the program's messages never match those of the exchange."""

    def __init__(self, mpi_communicator: MpiComm) -> None:
        from mpi4py import MPI

        self._communicator = mpi_communicator.Dup()
        extension = ctypes.CDLL(MPI.__file__)  # its dependencies include the MPI library
        self.handles = MpiHandles(
            mpi_isend=get_ctypes_address(extension.MPI_Isend),
            mpi_irecv=get_ctypes_address(extension.MPI_Irecv),
            mpi_test=get_ctypes_address(extension.MPI_Test),
            mpi_communicator=_get_handle(self._communicator),
            mpi_byte=_get_handle(MPI.BYTE),
            mpi_any_source=MPI.ANY_SOURCE,
        )

    def free_communicator(self, is_exiting: bool) -> int:
        """Waits for all ranks to call it, and returns how many of them are exiting."""
        local_count = np.array([is_exiting], np.int64)
        total_count = np.zeros(1, np.int64)
        request = self._communicator.Iallreduce(local_count, total_count)
        while not request.Test():  # a blocking call would spin for as long as another rank's program runs
            time.sleep(_EXIT_POLL_SECONDS)
        self._communicator.Free()
        return int(total_count[0])
