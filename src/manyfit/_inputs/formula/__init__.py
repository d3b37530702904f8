"""A formula and a frame, as columns."""
