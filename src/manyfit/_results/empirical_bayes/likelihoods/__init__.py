"""Evidence from likelihoods that are not quadratic, taken again near the pooled coefficients."""
