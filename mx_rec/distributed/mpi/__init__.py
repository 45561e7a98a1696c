"""The MPI implementation of `Communicator`, on mpi4py."""
