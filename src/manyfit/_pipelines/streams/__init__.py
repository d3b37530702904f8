"""Rows that come a chunk at a time."""
