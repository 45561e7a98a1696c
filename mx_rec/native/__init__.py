"""Tools for Numba kernels: intrinsics, SIMD, allocators, the thread pool and the kernel cache."""
