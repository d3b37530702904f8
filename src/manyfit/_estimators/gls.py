from collections.abc import Callable
from typing import Any, Unpack

import numpy as np

from .._engine.data import NO_FLOATS, NO_INTS
from .._engine.iteration import capacity, first_pass
from .._engine.runner import call
from .._engine.schedule import for_each
from .._engine.tables import Tables
from .._inputs.frames import library_of
from .._inputs.options import Keywords, Options
from .._inputs.sample import Sample, add_column, read_sample, series_of
from .._inputs.shapes import resolve
from .._inputs.source import read_block
from .._inputs.steps import count_steps
from .._kernels.correlation import DF, RATE, SIGN, estimate_correlations
from .._kernels.gls import Errors, fit_gls
from .._kernels.problems import Problems, Work
from .._kernels.results import EXPLAINED, FAILED, INVALID_DATA, RANK_SHIFT, RESIDUAL
from .._pipelines.dispatch import accepts_dask
from .._results.finish import describe_sample, finish
from .._results.fit import Fit
from .common import per_fit


def _read_covariance(error_cov: Any) -> np.ndarray:
    matrices = np.ascontiguousarray(read_block(error_cov, "error_cov", "D").floats())
    if matrices.ndim < 2 or matrices.shape[-1] != matrices.shape[-2]:
        raise ValueError(
            f"error_cov has shape {matrices.shape}; it must be (n, n) or (*batch, n, n). For "
            "independent errors, pass their precisions as weights= to ols."
        )
    with np.errstate(all="ignore"):
        deviations = np.sqrt(np.diagonal(matrices, axis1=-2, axis2=-1))
        correlations = matrices / deviations[..., None] / deviations[..., None, :]
        symmetric = (np.abs(correlations - correlations.mT) < 1e-10).all()
    try:
        if symmetric:
            pivots = np.diagonal(np.linalg.cholesky(correlations), axis1=-2, axis2=-1)
            if (pivots > 1e-7).all():
                return matrices
    except np.linalg.LinAlgError:
        pass
    raise ValueError("error_cov must be finite, symmetric and positive definite, and is not.")


def _covariance_errors(sample: Sample, error_cov: Any, matrices: np.ndarray) -> Errors:
    resolve(sample.source, error_cov, "error_cov")
    (*batch, rows, _), axes = matrices.shape, sample.data.axes
    if rows != sample.shapes.rows or (batch and tuple(batch) != sample.shapes.batch):
        raise ValueError(
            f"error_cov has shape {matrices.shape}, for a batch of {sample.shapes.batch} with "
            f"{sample.shapes.rows} rows."
        )
    choices = np.arange(np.prod(batch, dtype=int)).reshape(
        *batch, *[1] * (len(axes) - len(batch)), 1
    )
    choices = np.broadcast_to(choices, (*axes, 1)).ravel()
    return Errors(NO_FLOATS, NO_FLOATS, False, matrices.ravel(), max(rows, 1), choices)


def _time_coordinate(y: Any, dim: Any, in_order: bool) -> Any:
    """A cube's `dim`, if its coordinate holds distinct dates or numbers."""
    index = y.indexes.get(dim) if library_of(y) == "xarray" else None
    if index is None or not index.is_unique or (in_order and not index.is_monotonic_increasing):
        return None
    timed = index.dtype.kind in "iufmM" or type(index).__name__ in ("CFTimeIndex", "PeriodIndex")
    return dim if timed and not index.hasnans else None


def _read_correlations(sample: Sample, ar1: Any) -> np.ndarray:
    correlations = np.array(np.nan) if isinstance(ar1, str) else per_fit(sample, ar1, "ar1")
    if not (np.abs(correlations) < 1).all():
        raise ValueError(
            f"ar1 is {ar1!r:.40}; pass a correlation strictly between -1 and 1, or 'estimate'."
        )
    return correlations


def _add_times(sample: Sample, on: Any) -> np.ndarray | None:
    """Make each row's time in steps an extra column, if there are times."""
    if sample.series is None or (series := series_of(sample, on)).times is None:
        return None
    add_column(sample, steps := count_steps(series))
    return steps


def _each_fit(
    sample: Sample, kernel: Callable, problems: Problems, effort: float, *arguments: Any
) -> int:
    """Whitening runs along the rows, so a long fit cannot be spread over the lanes."""

    def run(work: Work) -> int:
        work = work._replace(spread=False)
        return call(kernel, problems, work, capacity(sample.data, work), *arguments)

    return for_each(sample.runner, sample.data, run, effort=effort)


def _solve(sample: Sample, tables: Tables, problems: Problems, errors: Errors) -> Tables:
    data = sample.data
    longest = int(data.lengths().max(initial=0)) if data.starts is not None else data.rows
    effort = 8 + bool(errors.size) * (longest / 4 + longest**2 / 400)
    nothing = np.empty((data.count, 0))
    tables.seen = _each_fit(sample, fit_gls, problems, effort, errors, tables.results, nothing)
    return tables


def _estimate(
    sample: Sample, tables: Tables, problems: Problems, timed: bool
) -> tuple[np.ndarray, np.ndarray]:
    """ρ's rates and signs. The tables get what tests and criteria need to allow for it."""
    results = tables.results
    found = np.empty((len(tables), DF + results.coef.shape[1]))
    marks = np.empty((len(tables), sample.data.width))
    _each_fit(sample, estimate_correlations, problems, 60, timed, results, found, marks)
    tables.extras |= {
        "df_terms": found[:, DF:].copy(),
        "parameters": (results.flags >> RANK_SHIFT) + 1,
        "response_checksum": np.hypot(results.summary[:, RESIDUAL], results.summary[:, EXPLAINED]),
        "column_marks": marks,
    }
    return found[:, RATE].copy(), found[:, SIGN].copy()


@np.errstate(all="ignore")
def _fit_ar1(sample: Sample, correlations: np.ndarray | None, on: Any) -> Tables:
    """No correlations are for estimating them."""
    steps = _add_times(sample, on)
    tables, problems = first_pass(sample.runner, sample.data, weighted=True)
    if correlations is None:
        rates, signs = _estimate(sample, tables, problems, steps is not None)
        correlations = signs * np.exp(rates)
    else:
        rates, signs = np.log(np.abs(correlations)), np.where(correlations < 0, -1.0, 1.0)
    _solve(sample, tables, problems, Errors(rates, signs, steps is not None, NO_FLOATS, 0, NO_INTS))
    flags = tables.results.flags
    tables.extras["ar1"] = np.where(flags & FAILED, np.nan, correlations)
    alone = steps is not None and sample.keys is None and sample.windows is None
    if alone and len(flags) and (flags & INVALID_DATA).all() and (np.diff(steps) == 0).any():
        raise ValueError(
            "on has tied times, and AR(1) errors need one row for each. If the rows are several "
            "series, name them with by=; otherwise average the rows of each time."
        )
    return tables


@accepts_dask
def gls(
    X: Any,
    y: Any = None,
    *,
    error_cov: Any = None,
    ar1: Any = None,
    on: Any = None,
    **options: Unpack[Keywords],
) -> Fit:
    """Generalised least squares, with each fit using the covariance of its own usable rows.

    Parameters
    ----------
    X, y, **options
        As for `ols`, without `cov`. Weights divide the errors' variances.
    error_cov : (n, n) or (*batch, n, n) array
        The errors' covariance up to a scale, over all the rows.
    ar1 : float, one per fit, or "estimate"
        Or else the correlation of errors one step apart; rows d steps apart have its d-th power.
        "estimate" finds each fit's by restricted maximum likelihood, corrected for its median
        bias, and lowers each term's degrees of freedom to allow for the doubt about it.
    on : array or column name, optional
        Each row's time, in any order. Whole numbers count steps. For dates and fractions a step
        is the interval at which the series is sampled, such as a day, 16 days or a month. The
        default is a window's `on` or a cube's coordinate, and otherwise each row is one step,
        whether it is dropped or not.

    Returns
    -------
    Fit
        With `ar1` too, if that was used. Tied times make a fit `INVALID_DATA`.

    Examples
    --------
    >>> mf.gls([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7], ar1=0.5).coef.round(4)
    array([0.9375, 1.125 ])
    """
    if (error_cov is None) == (ar1 is None):
        raise TypeError("gls needs one of error_cov= and ar1=.")
    matrices = None if error_cov is None else _read_covariance(error_cov)
    order = on
    if on is None and matrices is None and getattr(options.get("window"), "on", None) is None:
        windowed = options.get("window") is not None
        on = _time_coordinate(y, options.get("dim"), windowed)
        order = None if windowed else on  # windows stay in the order of their rows
    settings = Options.of(
        "gls", options, without=("cov",), kernels=False, on=order, numbered=matrices is not None
    )
    sample = read_sample(X, y, settings)
    if matrices is not None:
        errors = _covariance_errors(sample, error_cov, matrices)
        tables = _solve(sample, *first_pass(sample.runner, sample.data, weighted=True), errors)
        return finish(sample, tables, describe_sample(sample, "gls"))
    if isinstance(ar1, str) and ar1 == "estimate":
        description = describe_sample(sample, "gls", estimates_correlation=True)
        return finish(sample, _fit_ar1(sample, None, on), description)
    tables = _fit_ar1(sample, _read_correlations(sample, ar1), on)
    return finish(sample, tables, describe_sample(sample, "gls"))
