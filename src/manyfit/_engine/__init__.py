"""Drivers that describe problems to the kernels and run them on threads."""
