"""Numba kernels. They know nothing of labels or threads, and neither allocate nor raise."""
