"""Fits applied to new rows."""
