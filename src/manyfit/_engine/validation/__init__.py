"""Runs the kernels that score predictions and fit folds."""
