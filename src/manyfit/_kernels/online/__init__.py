"""Least squares from summaries that merge, for windows and streams."""
