"""The CPU back end: Numba kernels on explicit SIMD lanes, shared among threads."""
