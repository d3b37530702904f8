"""Models of series in time, and how any estimator reads such series."""
