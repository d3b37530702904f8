"""Scores of predictions, and least squares on folds."""
