import dataclasses
from typing import Any, Unpack

import numpy as np

from .._engine.least_squares import least_squares
from .._engine.tables import Tables, allocate
from .._inputs.keys import key_array
from .._inputs.options import Keywords, Options
from .._inputs.reading import by_periods
from .._inputs.sample import read_sample
from .._inputs.series import read_times
from .._kernels import results as fields
from .._options import is_count
from .._results.description import Description
from .._results.finish import describe_sample
from .._results.fit import Fit
from .._results.statistics import Statistics
from .._results.trouble import find_trouble, warn_of_trouble

_NEVER_ESTIMATED = -1e100  # on T's diagonal: whatever involves the term at all is not identified


def _covariance(scores: np.ndarray, lags: int) -> np.ndarray:
    """Newey and West's, from scores of (responses, terms, periods)."""
    cov = scores @ scores.mT
    for lag in range(1, min(lags, scores.shape[-1]) + 1):
        products = scores[..., lag:] @ scores[..., :-lag].mT
        cov += (1 - lag / (lags + 1)) * (products + products.mT)
    return cov


def _flags(number: np.ndarray, intercept: bool) -> np.ndarray:
    """From the number of periods for each response and term."""
    most = number.max(axis=1)
    flags = np.count_nonzero(number, axis=1) << fields.RANK_SHIFT
    flags |= fields.CENTRED * intercept * (number[:, 0] > 0)
    flags |= fields.ALIASED * (number == 0).any(axis=1)
    alone = np.where(most == 1, fields.NO_RESIDUAL_DF, fields.COV_UNDEFINED)
    return np.where(most, flags | alone * (number == 1).any(axis=1), fields.TOO_FEW_ROWS)


def _triangles(squares: np.ndarray, intercept: bool) -> np.ndarray:
    """Packed, after a place for the intercept."""
    squares = np.pad(squares, [(0, 0), *[(int(not intercept), 0)] * 2])
    return np.ascontiguousarray(squares[:, *np.tril_indices(squares.shape[1])])


@np.errstate(all="ignore")
def _average(periods: Statistics, used: np.ndarray, lags: int, intercept: bool) -> Tables:
    """`used` is (periods, responses, terms).

    The covariance is kept as unit errors and their correlations.
    """
    (_, responses, terms), number = used.shape, used.sum(axis=0)
    coef, identity = periods.coef.reshape(used.shape), np.eye(terms)
    mean = coef.sum(axis=0, where=used) / number
    scores = np.where(used & (number > 1), (coef - mean) / np.sqrt(number * (number - 1.0)), 0)
    cov = _covariance(np.moveaxis(scores, 0, -1), lags)
    stderr = np.where(number > 1, np.sqrt(np.diagonal(cov, axis1=1, axis2=2)), np.nan)
    unit, counted = np.where(stderr > 0, stderr, 1), used.any(axis=2)
    count, r2 = counted.sum(axis=0), periods.r2.reshape(counted.shape)
    results = allocate(responses, terms - intercept, intercept, False)
    results.coef[:], results.stderr[:], results.summary[:] = mean, stderr, np.nan
    results.summary[:, fields.NOBS] = periods.count.reshape(counted.shape).sum(0, where=counted)
    results.summary[:, fields.LEVEL] = np.nan_to_num(mean[:, 0]) * intercept
    inverse = np.where(number, unit, _NEVER_ESTIMATED)[:, None] * identity
    results.factors[:] = np.pad(_triangles(inverse, intercept), ((0, 0), (terms - intercept, 0)))
    results.flags[:] = _flags(number, intercept)
    explains = counted & ~np.isnan(r2)
    extras = {
        "error_scale": np.where(number.max(axis=1) > 1, 1.0, np.nan),
        "meat": _triangles(cov / unit[:, None] / unit[..., None], intercept),
        "unknown": _triangles((number == 1)[:, None] * identity, intercept),
        "periods": count,
        "df_resid": np.where(count, count - 1.0, np.nan),
        "df_terms": np.where(number > 1, number - 1.0, np.nan),
        "hotelling": np.ones(responses),
        "r2": r2.sum(axis=0, where=explains) / explains.sum(axis=0),
    }
    return Tables(results, extras)


def _dated(description: Description, lags: int) -> np.ndarray:
    """False for the group of the rows that have no period."""
    dated = np.ones(description.shape[0], bool)
    for label in description.varying("group"):
        values, null = key_array(label.values)
        if null is not None:
            dated[null] = False
        if lags and values.dtype.kind in "OUS":  # lags need an order, which only ISO text has
            read_times(label.values, "time")
    return dated


def _without_periods(description: Description, lags: int) -> Description:
    responses = [label for label in description.labels if label.role == "response"]
    return description.replace(
        estimator="fama_macbeth",
        shape=description.shape[1:],
        labels=[dataclasses.replace(label, codes=label.codes - 1) for label in responses],
        used={name: column for name, column in description.used.items() if name != "by"},
        cov=f"HAC({lags})" if lags else "classical",
    )


def fama_macbeth(
    formula: Any, frame: Any, time: Any, lags: int = 0, **options: Unpack[Keywords]
) -> Fit:
    """The mean over periods of each period's cross-sectional regression.

    Parameters
    ----------
    formula, frame
        As for `ols`; or X of (n, p) and y. Transforms such as scale(x) are learned in each period.
        A lag needs its own `by=`, as in lag(x, by=firm), and steps through the periods.
    time : column name or array
        Each row's period. Rows with none are left out.
    lags : int
        Newey–West lags for the series of coefficients.
    **options
        `weights`, `min_obs`, `missing`, `intercept`, `time_unit`, `threads` and `progress`.

    Returns
    -------
    Fit
        A period counts for each term that it can estimate, and keeps its place in time for the
        others. A term with T periods has T − 1 degrees of freedom, in `df_terms`, and joint tests
        are Hotelling's. `periods` counts those that estimate any term, and `r2` is their mean.
    """
    if not is_count(lags, 0):
        raise ValueError(f"lags is {lags!r}; pass a number of periods, 0 or more.")
    if time is None:
        raise TypeError("fama_macbeth needs time=, each row's period.")
    settings = Options.of("fama_macbeth", options, without=("by", "window", "cov", "dim"), by=time)
    sample = read_sample(by_periods(formula, frame, settings), frame, settings)
    if sample.shapes.batch:
        raise ValueError("fama_macbeth takes one table of rows, and X has batch axes.")
    each = describe_sample(sample, "ols")
    periods = Statistics(least_squares(sample.runner, sample.data), each)
    dated = _dated(each, lags)[:, None, None]
    estimable = periods.estimable.reshape(len(dated), sample.data.repeats, len(each.terms))
    tables = _average(periods, dated & estimable, lags, each.intercept)
    description, partial = _without_periods(each, lags), (dated & ~estimable).any(axis=2).ravel()
    if partial.any():
        trouble = find_trouble(periods.tables, each, periods.status * partial, sample)
        warn_of_trouble(each, trouble, "A period counts only for the terms that it can estimate.")
    else:
        warn_of_trouble(description, tables.status())
    return Fit(tables, description, sample.options.threads)
