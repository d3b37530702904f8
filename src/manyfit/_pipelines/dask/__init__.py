"""Estimators on Dask collections."""
