"""A function of one row, as a graph with exact derivatives, and as a program for the lanes."""
