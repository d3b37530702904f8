"""Solving again, from least squares, with other weights or a prior."""
