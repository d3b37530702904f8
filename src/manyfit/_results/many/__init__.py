"""What only a batch of fits can tell, and tests that draw the rows again."""
