"""A formula's text, before it meets any data."""
