"""Fits on moving windows and on neighbourhoods."""
