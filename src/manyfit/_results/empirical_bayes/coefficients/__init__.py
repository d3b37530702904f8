"""Drawing the fits' coefficients together."""
