"""Tests and diagnostics of finished fits."""
