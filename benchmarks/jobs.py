"""The table of jobs and baselines. Importing a module of jobs adds them to it."""

from . import (  # noqa: F401
    array_jobs,
    break_jobs,
    cliff_jobs,
    curve_jobs,
    estimator_jobs,
    grouped_jobs,
    inference_jobs,
    likelihood_jobs,
    panel_jobs,
    pooling_jobs,
    repeated_jobs,
    scan_jobs,
    series_jobs,
    shape_jobs,
    smooth_jobs,
    specification_jobs,
    startup_jobs,
    survival_jobs,
    table_jobs,
    unit_root_jobs,
    validation_jobs,
    variant_jobs,
    wide_jobs,
)
from .job import JOBS

__all__ = ["JOBS"]
