import dataclasses
from typing import Any, Unpack

import numpy as np

from .._engine.least_squares import least_squares
from .._engine.tables import Tables, allocate
from .._inputs.formulas import FormulaCoding
from .._inputs.keys import key_array
from .._inputs.options import Keywords, Options
from .._inputs.sample import read_sample
from .._inputs.series import read_times
from .._kernels import results as fields
from .._options import is_count
from .._results.display import warn_of_trouble
from .._results.finish import describe_sample
from .._results.fit import Fit
from .._results.statistics import Statistics


@np.errstate(all="ignore")
def _average(periods: Statistics, used: np.ndarray, lags: int, intercept: bool) -> Tables:
    """`used` is (periods, responses).

    The covariance is kept as unit errors and their correlations.
    """
    (count, responses), terms = used.shape, periods.coef.shape[1]
    coef = np.where(used[..., None], periods.coef.reshape(count, responses, terms), 0)
    number = used.sum(axis=0)
    mean = coef.sum(axis=0) / number[:, None]
    scores = np.moveaxis((coef - mean) * used[..., None], 0, -1)
    cov = scores @ scores.mT
    for lag in range(1, min(lags, count) + 1):
        products = scores[..., lag:] @ scores[..., :-lag].mT
        cov += (1 - lag / (lags + 1)) * (products + products.mT)
    cov /= (number * (number - 1.0))[:, None, None]
    stderr = np.sqrt(np.diagonal(cov, axis1=1, axis2=2))
    unit, size = np.where(stderr > 0, stderr, 1), terms + (not intercept)
    inverse, meat = np.zeros((2, responses, size, size))
    inverse[:, -terms:, -terms:] = unit[:, None] * np.eye(terms)
    meat[:, -terms:, -terms:] = cov / unit[:, None] / unit[..., None]
    results, lower = allocate(responses, size - 1, intercept, False), np.tril_indices(size)
    results.coef[:], results.stderr[:], results.summary[:] = mean, stderr, np.nan
    results.summary[:, fields.NOBS] = (periods.count.reshape(used.shape) * used).sum(axis=0)
    results.summary[:, fields.LEVEL] = mean[:, 0] * intercept
    results.factors[:] = np.pad(inverse[:, *lower], ((0, 0), (size - 1, 0)))
    fitted = terms << fields.RANK_SHIFT | fields.CENTRED * intercept
    results.flags[:] = np.select(
        [number == 0, number == 1], [fields.TOO_FEW_ROWS, fitted | fields.NO_RESIDUAL_DF], fitted
    )
    r2 = np.where(used, periods.r2.reshape(used.shape), 0).sum(axis=0) / number
    extras = {
        "error_scale": np.where(number > 1, 1.0, np.nan),
        "df_resid": np.where(number, number - 1.0, np.nan),
        "r2": r2,
    }
    return Tables(results, extras | {"meat": np.ascontiguousarray(meat[:, *lower])})


def fama_macbeth(
    formula: Any, frame: Any, time: Any, lags: int = 0, **options: Unpack[Keywords]
) -> Fit:
    """The mean over periods of each period's cross-sectional regression.

    Parameters
    ----------
    formula, frame
        As for `ols`; or X of (n, p) and y.
    time : column name or array
        Each row's period. Rows with none are left out.
    lags : int
        Newey–West lags for the series of coefficients.
    **options
        `weights`, `min_obs`, `missing`, `intercept`, `time_unit`, `threads` and `progress`.

    Returns
    -------
    Fit
        Over T periods the errors have T − 1 degrees of freedom, and `r2` is their mean. A period
        that does not estimate every term is left out, and keeps its place in time.
    """
    if not is_count(lags, 0):
        raise ValueError(f"lags is {lags!r}; pass a number of periods, 0 or more.")
    if time is None:
        raise TypeError("fama_macbeth needs time=, each row's period.")
    sample = read_sample(
        formula,
        frame,
        Options.of("fama_macbeth", options, without=("by", "window", "cov", "dim"), by=time),
    )
    if isinstance(coding := sample.source.coding, FormulaCoding) and coding.calls("lag"):
        raise ValueError(
            "Within a period, lag would take another row's value; compute it as a column."
        )
    if sample.shapes.batch:
        raise ValueError("fama_macbeth takes one table of rows, and X has batch axes.")
    description = describe_sample(sample, "ols")
    periods = Statistics(least_squares(sample.runner, sample.data), description)
    shape = (description.shape[0], sample.data.repeats)
    dated = np.ones(shape, bool)
    for label in description.varying("group"):
        values, null = key_array(label.values)
        if null is not None:
            dated[null] = False
        if lags and values.dtype.kind in "OUS":
            read_times(
                label.values, "time"
            )  # lags need the periods' order, which only ISO text sorts into
    used = dated & ~np.isnan(periods.coef).any(axis=1).reshape(shape)
    warn_of_trouble(
        description, periods.status * (dated & ~used).ravel(), "They are left out of the mean."
    )
    labels = [
        dataclasses.replace(k, codes=k.codes - 1)
        for k in description.labels
        if k.role == "response"
    ]
    kept = {name: column for name, column in description.used.items() if name != "by"}
    description = description.replace(
        estimator="fama_macbeth",
        shape=description.shape[1:],
        labels=labels,
        used=kept,
        cov=f"HAC({lags})" if lags else "classical",
    )
    return Fit(
        _average(periods, used, lags, description.intercept), description, sample.options.threads
    )
