"""Estimators that need only the cross-products that least squares leaves."""
