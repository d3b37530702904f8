"""`ar1="estimate"` for estimators other than `gls`, whose model and solvers these steps use.

Errors d steps apart have the correlation ρᵈ, so a gap or an uneven date weakens it as it should.
"""

from typing import Any, NamedTuple

import numpy as np

from .._engine.data import NO_FLOATS, NO_INTS, Data
from .._engine.runner import Runner
from .._engine.solving.iteration import first_pass, for_each_resident
from .._engine.tables import Tables
from .._inputs.arranging import series_of
from .._inputs.sample import Sample
from .gls.correlation import DF, RATE, SIGN, Estimates, estimate_correlations
from .gls.kernel import Errors, fit_gls
from .gls.profile import KNOTS
from .gls.steps import count_steps

TIME = "time"  # the named column of each row's steps since the first of its series


class Correlation(NamedTuple):
    """Each has a row for each fit. ρ is sign·exp(rate), which keeps its digits for any step."""

    rate: np.ndarray
    sign: np.ndarray
    df: np.ndarray  # of the t to which `roots` and `errors` are referred
    roots: np.ndarray  # each term's signed root at zero, profiled over ρ
    errors: np.ndarray  # with these, Wald's 95% intervals are as wide as the profile's


def is_estimated(ar1: Any) -> bool:
    if ar1 is not None and not (isinstance(ar1, str) and ar1 == "estimate"):
        raise ValueError(
            f"ar1 is {ar1!r:.40}; pass 'estimate' to allow for serial correlation, or None."
        )
    return ar1 is not None


def with_steps(sample: Sample, on: Any = None) -> Data:
    """The rows with their `TIME`, if they have times. Otherwise each row is one step."""
    if sample.series is None or (series := series_of(sample, on)).times is None:
        return sample.data
    return sample.with_column(TIME, count_steps(series)).data


def estimate_correlation(runner: Runner, data: Data) -> Correlation:
    """By the restricted likelihood of the linear model of these rows, as in `gls`."""
    data = data.using(TIME)
    tables = first_pass(runner, data, weighted=True)
    terms = tables.coef.shape[1]
    widths = DF + 1, data.width, terms, terms, 2 * KNOTS * terms
    found = Estimates(*(np.empty((data.count, width)) for width in widths))
    arguments = TIME in data.named, tables.results, found
    for_each_resident(runner, data, estimate_correlations, *arguments, effort=60, spreads=False)
    rate, sign, df = (found.correlations[:, k].copy() for k in (RATE, SIGN, DF))
    return Correlation(rate, sign, df, found.roots_at_zero, found.errors)


def fit_whitened(runner: Runner, data: Data, rate: np.ndarray, sign: np.ndarray) -> Tables:
    """Generalised least squares at each fit's own ρ. Tied times make a fit `INVALID_DATA`."""
    data = data.using(TIME)
    tables = first_pass(runner, data, weighted=True)
    errors = Errors(rate, sign, TIME in data.named, NO_FLOATS, 0, NO_INTS)
    arguments = errors, tables.results, np.empty((data.count, 0))
    tables.seen = for_each_resident(runner, data, fit_gls, *arguments, effort=8, spreads=False)
    return tables
