"""Benchmarks: `jobs` is the table that `compare`, pytest-benchmark and asv all read."""
