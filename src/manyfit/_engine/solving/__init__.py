"""Least squares for a batch, and the passes that start from it."""
