"""From the caller's arrays to tiles, and from lanes to the result tables."""
