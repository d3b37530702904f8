"""Fits whose rows are copied, so that absorbed effects can be taken out of them."""
