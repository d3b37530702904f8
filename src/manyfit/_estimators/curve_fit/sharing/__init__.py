"""Curves that share parameters. One fit is a *set* of curves, such as a plate's.

`fitting.py` gives the order of the work. No step solves for all of a set's terms at once, so the
time is in proportion to the curves.
"""
