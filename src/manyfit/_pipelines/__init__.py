"""Data that exceeds memory or one machine: streams, Dask and saved results."""
