"""Least squares on the lags of series, which are read in place."""
