"""Measures the heap of this process."""

import ctypes


class MallocInfo(ctypes.Structure):
    """The result of glibc's mallinfo2."""

    _names = "arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in _names)


def get_allocated_bytes():
    """Returns the bytes in use. Unlike resident memory, they do not vary with fragmentation, so a small leak shows."""
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocInfo
    info = mallinfo2()
    return info.uordblks + info.hblkhd
