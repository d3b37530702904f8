"""Fits that another fit keeps among its outputs, each as one row of numbers."""

import numpy as np

from ..._engine.data import NO_INTS
from ..._engine.tables import Tables, factor_width
from ..._kernels.batch.results import LOG_WEIGHTS, TOO_FEW_ROWS, Results

_SUMMARY = LOG_WEIGHTS + 1


def as_rows(tables: Tables) -> np.ndarray:
    """Without their outputs."""
    coef, stderr, summary, flags, factors, slots = tables.results
    summary = np.pad(summary, [(0, 0), (0, _SUMMARY - summary.shape[1])])  # if it had no weights
    factors = factors[slots] if len(slots) else factors
    return np.column_stack([coef, stderr, summary, flags, factors])


def as_tables(rows: np.ndarray, regressors: int) -> Tables:
    """A fit whose row is NaN has too few rows."""
    terms = (rows.shape[1] - factor_width(regressors) - _SUMMARY - 1) // 2
    parts = np.split(rows, np.cumsum([terms, terms, _SUMMARY, 1]), axis=1)
    coef, stderr, summary, flags, factors = map(np.array, parts)
    flags = np.nan_to_num(flags[:, 0], nan=TOO_FEW_ROWS).astype(np.int32)
    return Tables(Results(coef, stderr, summary, flags, factors, NO_INTS), {})
