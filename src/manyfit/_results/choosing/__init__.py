"""The best of several models, for each key."""
