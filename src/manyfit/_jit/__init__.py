"""Numba's compiler, the types that kernels compute with, and the cache of their machine code."""
