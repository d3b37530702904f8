"""Least squares under penalties and constraints, from the cross-products alone."""
