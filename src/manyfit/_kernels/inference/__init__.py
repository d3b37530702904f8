"""Fitted models read back: contrasts, rows and robust covariances."""
