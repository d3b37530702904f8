"""`Fit`, and everything derived from it."""
