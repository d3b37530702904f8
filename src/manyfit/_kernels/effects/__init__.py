"""Partialling out: what absorbed effects leave of each column, one fit at a time."""
