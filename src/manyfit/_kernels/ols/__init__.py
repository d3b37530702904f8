"""Least squares: Cholesky, and QR with refinement."""
