"""Variance components, by the profiled likelihood or its restricted form."""
