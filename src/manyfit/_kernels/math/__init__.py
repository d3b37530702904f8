"""Functions and distributions, in lanes."""
