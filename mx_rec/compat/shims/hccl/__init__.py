"""The shim for the Python interface of HCCL."""
