from typing import Any, Unpack

import numpy as np

from .._engine.data import NO_FLOATS, NO_INTS, Data
from .._engine.iteration import capacity, first_pass, with_statistics
from .._engine.runner import Runner, call
from .._engine.schedule import for_each
from .._engine.tables import Tables
from .._inputs.options import Keywords, Options
from .._inputs.sample import read_sample
from .._inputs.shapes import resolve
from .._inputs.source import read_block
from .._kernels import gls as kernels
from .._kernels.gls import Errors
from .._kernels.problems import Work
from .._pipelines.dispatch import accepts_dask
from .._results.finish import describe_sample, finish
from .._results.fit import Fit
from .common import per_fit, run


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


def _fit(runner: Runner, data: Data, errors: Errors) -> Tables:
    (tables, problems) = first_pass(runner, data, weighted=True)
    names = () if errors.size else kernels.STATISTICS
    statistics = np.empty((data.count, len(names)))

    def run(work: Work) -> int:
        work = work._replace(spread=False)
        return call(
            kernels.fit_gls,
            problems,
            work,
            capacity(data, work),
            errors,
            tables.results,
            statistics,
        )

    longest = int(data.lengths().max(initial=0)) if data.starts is not None else data.rows
    tables.seen = for_each(
        runner, data, run, effort=8 + bool(errors.size) * (longest / 4 + longest**2 / 400)
    )
    return with_statistics(tables, names, statistics)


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
        Or else the correlation of neighbouring errors; rows d apart have its d-th power, and a
        dropped row keeps its place. "estimate" takes each fit's from its least-squares residuals.
    on : array or column name, optional
        Orders each fit's rows for `ar1`. By default they are in order.

    Returns
    -------
    Fit
        With `ar1` too, if that was used.

    Examples
    --------
    >>> mf.gls([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7], ar1=0.5).coef.round(4)
    array([0.9375, 1.125 ])
    """
    if (error_cov is None) == (ar1 is None):
        raise TypeError("gls needs one of error_cov= and ar1=.")
    matrices = None if error_cov is None else _read_covariance(error_cov)
    sample = read_sample(
        X,
        y,
        Options.of(
            "gls", options, without=("cov",), kernels=False, on=on, numbered=matrices is not None
        ),
    )
    if matrices is None:
        estimated = isinstance(ar1, str) and ar1 == "estimate"
        correlations = per_fit(sample, np.nan if estimated else ar1, "ar1")
        if not estimated and not (np.abs(correlations) < 1).all():
            raise ValueError(
                f"ar1 is {ar1!r:.40}; pass a correlation strictly between -1 and 1, or 'estimate'."
            )
        errors = Errors(correlations, NO_FLOATS, 0, NO_INTS)
    else:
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
        errors = Errors(
            NO_FLOATS, matrices.ravel(), max(rows, 1), np.broadcast_to(choices, (*axes, 1)).ravel()
        )
    return finish(
        sample,
        run(sample, lambda data, _: _fit(sample.runner, data, errors)),
        describe_sample(sample, "gls"),
    )
