"""The table of jobs and baselines. Importing a module of jobs adds them to it."""

from . import array_jobs, estimator_jobs, inference_jobs, panel_jobs, startup_jobs, table_jobs  # noqa: F401
from .job import JOBS

__all__ = ["JOBS"]
