"""Loess: a local polynomial with tricube weights at each point (Cleveland, 1979).

This file reads, sorts and checks the series. `smoothing.py` runs the passes, and `kernel.py` has
the formulas.
"""

import dataclasses
from typing import Any, NamedTuple, cast

import numpy as np

from ..._checks import check_positive, is_count
from ..._engine.data import Block, Data
from ..._inputs.containers.arrays import masked
from ..._inputs.containers.frames import library_of
from ..._inputs.containers.shapes import broadcast
from ..._inputs.containers.source import PlainCoding, read_block
from ..._inputs.options import Options
from ..._inputs.parsing import read_sample
from ..._inputs.reading import choose_coding
from ..._inputs.sample import Sample
from ..._results.records import plain_repr
from ..._warnings import warn
from .kernel import Smoothing
from .smoothing import fit_series, smooth_at

_TINY = 2.0**-800  # a power of two, so that rescaling by it is exact


class Smooth(NamedTuple):
    """What `mf.loess` returns.

    Attributes
    ----------
    values, stderr : (*batch, m, *responses) arrays
        The smooth at each point, and its standard error.
    """

    values: np.ndarray
    stderr: np.ndarray

    def __repr__(self) -> str:
        return plain_repr(self)


def _measured_from(block: Block, origin: Block) -> np.ndarray:
    """Dates and long integers keep their digits if they are subtracted before conversion."""
    kinds = {block.values.dtype.kind, origin.values.dtype.kind}
    if kinds not in ({"M"}, {"i"}) or not origin.values.size or origin.values.itemsize < 8:
        return block.floats()
    first = origin.values.flat[np.argmin(origin.missing())]
    return read_block(masked(block.values - first, block.mask), "at", "D").floats()


def _read_series(x: Any, y: Any, options: Options) -> Sample:
    if isinstance(x, str):
        raise TypeError("loess takes no formula; pass the columns, as in frame['x'], frame['y'].")
    coding, x, y = choose_coding(x, y, options)
    sample = read_sample(x, y, options, dataclasses.replace(cast(PlainCoding, coding), vector=True))
    if len(sample.source.names) != 1:
        raise ValueError("loess takes one x. For several, use ols with window=mf.Nearest(...).")
    return sample


def _read_points(at: Any, sample: Sample) -> Block:
    """With the axes of the sample's series, and then one of points."""
    batch = sample.shapes.batch
    points = read_block(at, "at", "D").map(np.atleast_1d)
    given = points.values.shape[:-1] or (1,) * len(batch)
    if len(given) != len(batch) or broadcast(given, batch) != batch:
        raise ValueError(f"at has shape {points.values.shape}; it must be (m,) or {(*batch, 'm')}.")
    return points.map(lambda a: a.reshape(*given, *[1] * sample.response_axes, a.shape[-1]))


def _coordinates(design: Block, points: Block) -> tuple[np.ndarray, np.ndarray]:
    """The rows' x and the points, as floats on one scale. An infinite point is NaN."""
    x = _measured_from(design, design)
    at = _measured_from(points, design)
    size = np.fmax.reduce(np.abs(x), axis=-1, keepdims=True, initial=0)
    tiny = (size > 0) & (size < _TINY)
    if tiny.any():  # their reciprocals would overflow
        x = np.where(tiny, x / _TINY, x)
        at = np.where(tiny, at / _TINY, at)
    return x, np.where(np.isinf(at), np.nan, at)


def _table(values: np.ndarray, order: np.ndarray, axes: tuple, shares: bool = True) -> np.ndarray:
    """A row for each series, in this order. If it `shares`, one row may serve them all."""
    lead = np.broadcast_shapes(values.shape[:-1], order.shape[:-1])
    if not shares or np.prod(lead) != 1:
        lead = axes
    values, order = (np.broadcast_to(a, (*lead, a.shape[-1])) for a in (values, order))
    taken = np.take_along_axis(values, order, -1)
    return np.ascontiguousarray(taken).reshape(int(np.prod(lead)), order.shape[-1])


def _warn(failed: np.ndarray, cause: str) -> None:
    if failed.any():
        warn(f"{failed.sum():,} of {len(failed):,} series have {cause}, and are NaN.")


def _sorted_job(data: Data, x: np.ndarray, span: float, degree: int, has_points: bool) -> Smoothing:
    """To smooth at the rows' own x. Unusable rows, and all of an invalid series, get NaN for y."""
    order = np.argsort(x, kind="stable")
    x = _table(x, order, data.axes)
    y = _table(data.response.floats()[..., 0], order, data.axes, shares=False)
    ones = np.ones((1, data.rows))
    weights = ones
    if data.weights is not None:
        weights = _table(data.weights.floats()[..., 0], order, data.axes)
    usable = ~np.isnan(x) & ~np.isnan(y) & ~np.isnan(weights) & (weights != 0)
    invalid = (usable & (np.isinf(x) | np.isinf(y) | np.isinf(weights) | (weights < 0))).any(axis=1)
    y[invalid[:, None] | ~usable] = np.nan
    _warn(invalid, "an infinity or a negative weight")
    if has_points:
        _warn(~invalid & (usable.sum(axis=1) <= degree), f"too few rows for degree {degree}")
    at = np.where(np.isinf(x), np.nan, x)
    return Smoothing(x, y, weights, ones, at, span, degree, min_neighbours=degree + 2)


@np.errstate(all="ignore")
def loess(
    x: Any,
    y: Any,
    span: float = 0.75,
    degree: int = 2,
    at: Any = None,
    robust_iterations: int = 0,
    *,
    weights: Any = None,
    missing: str = "drop",
    threads: int | None = None,
    progress: bool | None = None,
) -> Smooth:
    """Local polynomial smoothing with tricube weights, fitted exactly at every point.

    Parameters
    ----------
    x : (*batch, n) array or column, in any order
    y : (*batch, n, *responses) array
    span : float
        The share of a series' usable rows that is nearest each point and takes part in its fit.
        Where ties or outliers leave too few distinct x for the degree, it reaches further.
    degree : {0, 1, 2}
        Of the local polynomial.
    at : (m,) or (*batch, m) array, optional
        Where to smooth. By default at `x`, which fills the gaps in `y`.
    robust_iterations : int
        Refits that weigh rows down by the bisquare of their residuals.
    weights, missing, threads, progress
        As for `ols`.

    Returns
    -------
    values, stderr : (*batch, m, *responses) arrays
        The errors take the noise to have one variance. With few rows they are widened, so that
        values ± 1.96·stderr is still a 95% band. A series with an infinity, a negative weight or
        no more rows than the degree is NaN, with a `FitWarning`.

    References
    ----------
    Cleveland (1979). Robust locally weighted regression and smoothing scatterplots. Journal of the
    American Statistical Association 74, 829–836.

    Examples
    --------
    >>> x = np.arange(20.0)
    >>> mf.loess(x, x**2, at=[2.5, 10]).values.round(6)
    array([  6.25, 100.  ])
    """
    if not is_count(degree, 0) or degree > 2:
        raise ValueError(f"degree is {degree!r}; pass 0, 1 or 2.")
    if not is_count(robust_iterations, 0):
        raise ValueError(
            f"robust_iterations is {robust_iterations!r}; pass a whole number, 0 or more."
        )
    span = check_positive(span, "span")
    if "xarray" in (library_of(x), library_of(y)):
        raise TypeError("loess takes arrays or columns; pass a DataArray's .values.")
    options = Options(weights=weights, missing=missing, threads=threads, progress=progress)
    sample = _read_series(x, y, options)
    data = sample.data
    design = data.regressors[0].at((..., 0))
    row_x, points = _coordinates(design, design if at is None else _read_points(at, sample))
    order = np.argsort(points, kind="stable")

    job = _sorted_job(data, row_x, span, int(degree), has_points=points.size > 0)
    job, smoothed, noise = fit_series(sample.runner, job, robust_iterations if data.rows else 0)
    if at is not None:
        smoothed = smooth_at(sample.runner, job._replace(at=_table(points, order, data.axes)))

    back = np.argsort(order)
    shape = (*data.axes, points.shape[-1])

    def as_given(table: np.ndarray) -> np.ndarray:
        unsorted = _table(table.reshape(shape), back, data.axes, shares=False)
        return np.moveaxis(unsorted.reshape(shape), -1, len(sample.shapes.batch))

    return Smooth(as_given(smoothed.value), as_given(noise * np.sqrt(smoothed.variance)))
