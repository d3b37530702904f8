"""Triangles, reflections and sums of products, in lanes."""
