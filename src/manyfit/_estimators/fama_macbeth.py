"""Fama and MacBeth's regression (1973, Journal of Political Economy 81).

With bₜ the least-squares coefficients of period t, the estimate is their mean b over T periods, and
its covariance is Σ (bₜ − b)(bₜ − b)ᵀ / (T(T − 1)). With lags, the products of nearby periods are
added under Bartlett's weights, and the tests are those of a mean under `HAC`.
"""

from __future__ import annotations

import dataclasses
from typing import Unpack

import numpy as np

from .._checks import is_count
from .._engine.data import Block, Data
from .._engine.frequencies import as_weights
from .._engine.models import bartlett_sums
from .._engine.runner import Runner
from .._engine.solving.covariance import DF_JOINT, Covariance, reference_of_design
from .._engine.solving.least_squares import least_squares
from .._engine.tables import Tables, from_covariance
from .._inputs.formula.text.parts import OneSided, is_one_sided
from .._inputs.keys.groups import key_array
from .._inputs.keys.series import read_times
from .._inputs.options import Keywords, Options
from .._inputs.parsing import read_sample
from .._inputs.reading import by_periods
from .._kernels.batch.results import ALIASED, COV_UNDEFINED, NO_RESIDUAL_DF, TOO_FEW_ROWS
from .._kernels.inference.scores import LAGS
from .._results.description import Description
from .._results.finish import describe_sample
from .._results.fit import Fit
from .._results.statistics import Statistics
from .._results.trouble import find_trouble, warn_of_trouble
from .._spec import ERROR_FACTOR, F_TEST, PREDICTS, WALD, Spec
from .._types import Design, PerRow, Values

_MOST_LAGS = 1 << 20
SPEC = Spec(
    "fama_macbeth",
    "Fama–MacBeth regression",
    PREDICTS | WALD | F_TEST | {"r2"},
    without=("by", "window", "cov", "dim"),
)


def _covariance(deviations: np.ndarray, number: np.ndarray, lags: int) -> tuple[np.ndarray, ...]:
    """Of the means, from their periods' scaled deviations. Also returns the terms whose
    variance is beyond a float's range.
    """
    sums = np.moveaxis(np.where(number > 1, deviations, np.nan), 0, -1)
    if lags:
        sums = bartlett_sums(sums, lags)
    cov = sums @ sums.mT
    variance = np.diagonal(cov, 0, 1, 2)
    in_range = (variance > np.finfo(float).tiny) & (variance < np.inf) | ~sums.any(axis=-1)
    lost = (number > 1) & ~in_range
    cov[lost[:, :, None] | lost[:, None, :]] = np.nan
    return cov, lost


def _status(number: np.ndarray) -> np.ndarray:
    """From the number of periods that estimate each term, as (responses, terms)."""
    most = number.max(axis=1)
    status = np.where((number == 0).any(axis=1), ALIASED, 0)
    status[most == 1] |= NO_RESIDUAL_DF
    status[(most > 1) & (number == 1).any(axis=1)] |= COV_UNDEFINED
    return np.where(most > 0, status, TOO_FEW_ROWS)


@np.errstate(all="ignore")
def _average(periods: Statistics, used: np.ndarray, lags: int, intercept: bool) -> Tables:
    """`used` says which coefficients count, as (periods, responses, terms)."""
    number = used.sum(axis=0)
    coef = periods.coef.reshape(used.shape)
    mean = coef.sum(axis=0, where=used) / number
    deviations = np.where(used, (coef - mean) / np.sqrt(number * (number - 1.0)), 0)
    cov, out_of_range = _covariance(deviations, number, lags)
    status = _status(number)
    status[out_of_range.any(axis=1)] |= COV_UNDEFINED
    counted = used.any(axis=2)
    count = counted.sum(axis=0)
    nobs = periods.count.reshape(counted.shape).sum(0, where=counted)
    r2 = periods.r2.reshape(counted.shape)
    has_r2 = counted & ~np.isnan(r2)
    tables = from_covariance(mean, cov, nobs, status, intercept)
    tables.outputs |= {
        "periods": count.astype(float),
        "df_resid": np.where(count, count - 1.0, np.nan),
        "df_terms": np.where(number > 1, number - 1.0, np.nan),
        "hotelling": np.ones(len(count)),
        "r2": r2.sum(axis=0, where=has_r2) / has_r2.sum(axis=0),
    }
    return tables


def _allow_for_lags(runner: Runner, used: np.ndarray, lags: int, tables: Tables) -> None:
    """The bias and the degrees of freedom depend only on which periods count, so any series with
    those gaps has them.
    """
    series = np.where(np.moveaxis(used, 0, -1), np.arange(len(used)), np.nan)[..., None]
    data = Data([Block(series[..., :0])], Block(series), used.shape[1:], len(used))
    means = reference_of_design(runner, data, Covariance(LAGS, lags))
    number = used.sum(axis=0)
    df = means["df_terms"].reshape(number.shape)
    factor = means[ERROR_FACTOR.name].reshape(number.shape)
    outputs = tables.outputs
    outputs["df_terms"] = np.where(number > 1, df, np.nan)
    outputs[ERROR_FACTOR.name] = np.where(
        number > 1, factor * np.sqrt(1 - 1 / number.clip(1)), np.nan
    )
    outputs[DF_JOINT] = np.fmin.reduce(outputs["df_terms"], axis=1)
    del outputs["hotelling"]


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
        shape=description.shape[1:],
        labels=[dataclasses.replace(label, codes=label.codes - 1) for label in responses],
        used={name: column for name, column in description.used.items() if name != "by"},
        cov=f"HAC({lags})" if lags else "classical",
    )


def fama_macbeth(
    formula: Design,
    frame: Values,
    time: PerRow,
    lags: int = 0,
    *,
    y: Values | None = None,
    **options: Unpack[Keywords],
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
        Newey–West lags for the series of coefficients. Unless `tests="textbook"`, they cost degrees
        of freedom: about 1.5·T / (lags + 1) − 1 are left.
    y : array or frame, optional
        The responses, after a formula that has none.
    **options
        `weights`, `min_obs`, `missing`, `intercept`, `tests`, `time_unit`, `threads` and
        `progress`.

    Returns
    -------
    Fit
        A period counts for each term that it can estimate, and keeps its place in time for the
        others. A term with T periods has T − 1 degrees of freedom, in `df_terms`, and joint tests
        are Hotelling's. `periods` counts those that estimate any term, and `r2` is their mean.

    References
    ----------
    Fama and MacBeth (1973). Risk, return, and equilibrium: empirical tests. Journal of Political
    Economy 81, 607–636.

    Examples
    --------
    >>> x, y = [0, 1, 2] * 3, [0, 1, 2, 1, 3, 5, 5, 8, 11]
    >>> fit = mf.fama_macbeth(x, y, time=np.arange(9) // 3)
    >>> fit.coef.round(3), fit.stderr.round(3)
    (array([2., 2.]), array([1.528, 0.577]))
    """
    if not is_count(lags, 0):
        raise ValueError(f"lags is {lags!r}; pass a number of periods, 0 or more.")
    if lags > _MOST_LAGS:
        raise ValueError(f"lags is {lags:,}; pass at most {_MOST_LAGS:,}.")
    if time is None:
        raise TypeError("fama_macbeth needs time=, each row's period.")
    settings = Options.of(SPEC, options)
    settings.by = time
    design = by_periods(formula, frame, settings)
    if y is not None and not is_one_sided(formula):
        raise TypeError("y= goes with a formula that has no response, such as '~ a + b'.")
    design, response = (design, frame) if y is None else (OneSided(design, frame), y)
    sample = read_sample(design, response, settings)
    if sample.shapes.batch:
        raise ValueError("fama_macbeth takes one table of rows, and X has batch axes.")
    each = describe_sample(sample)
    periods = Statistics(least_squares(sample.runner, as_weights(sample.data)), each)
    dated = _dated(each, lags)[:, None, None]
    estimable = periods.estimable.reshape(len(dated), sample.data.repeats, len(each.terms))
    tables = _average(periods, dated & estimable, lags, each.intercept)
    if lags and settings.calibrated:
        _allow_for_lags(sample.runner, dated & estimable, lags, tables)
    description = _without_periods(each, lags)
    partial = (dated & ~estimable).any(axis=2).ravel()
    if partial.any():
        trouble = find_trouble(
            periods.tables, each, periods.status * partial, sample, excuses_levels=False
        )
        warn_of_trouble(each, trouble, "A period counts only for the terms that it can estimate.")
    else:
        warn_of_trouble(description, tables.status())
    return Fit(tables, description, sample.options.threads)
