"""Repeated measures with no random effects: the errors of a subject's visits have a covariance."""
