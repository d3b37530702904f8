"""Estimators that are little more than a row's likelihood, and what they share."""
