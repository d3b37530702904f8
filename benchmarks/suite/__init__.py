"""asv's view of the jobs: time, peak memory and first call."""
