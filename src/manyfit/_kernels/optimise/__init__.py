"""Minimising any smooth function, and running the traced ones."""
