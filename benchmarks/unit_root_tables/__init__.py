"""Simulates the null distributions of `unit_root` and `cointegration`; see `__main__`."""
