"""Errors that are correlated in time."""
