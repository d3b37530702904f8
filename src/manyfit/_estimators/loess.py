import itertools
import warnings
from typing import Any, NamedTuple

import numpy as np

from .._engine.data import Block
from .._engine.machine import check_memory
from .._engine.runner import TASK_CYCLES, Runner, call
from .._inputs.arrays import masked
from .._inputs.frames import library_of
from .._inputs.options import Options
from .._inputs.sample import read_sample
from .._inputs.shapes import broadcast
from .._inputs.source import read_block
from .._kernels.loess import Smoothed, Smoothing, smooth
from .._options import is_count
from .._status import FitWarning, user_stacklevel
from .common import check_positive


class Smooth(NamedTuple):
    """What `mf.loess` returns."""

    values: np.ndarray
    stderr: np.ndarray


def _smooth(runner: Runner, job: Smoothing) -> Smoothed:
    series, points = len(job.y), job.at.shape[1]
    check_memory(48 * series * points, f"{points:,} points for each of {series:,} series")
    out = Smoothed(*np.full((3, series, points), np.nan))
    cycles = 3 * min(job.span, 1) * job.x.shape[1] + 50
    width = max(int(TASK_CYCLES / cycles) & -8, 64)
    height = max(width // max(points, 1), 1)

    def work(corner: tuple[int, int]) -> None:
        top, left = corner
        call(smooth, job, top, min(top + height, series), left, min(left + width, points), out)

    runner.map(
        work,
        list(itertools.product(range(0, series, height), range(0, points, width))),
        width * cycles,
    )
    return out


def _bisquare_trust(residuals: np.ndarray, size: np.ndarray) -> np.ndarray:
    ordered = np.sort(np.abs(residuals), axis=1)
    count = (~np.isnan(residuals)).sum(axis=1, keepdims=True)
    middle = np.take_along_axis(ordered, np.maximum(count - 1, 0) // 2, 1) + np.take_along_axis(
        ordered, count // 2, 1
    )
    reach = np.maximum(3 * middle, 1e-12 * size)  # residuals below that are rounding
    return np.where(
        np.abs(residuals) > 0, np.square(1 - np.square(np.minimum(np.abs(residuals) / reach, 1))), 1
    )


def _measured_from(block: Block, origin: Block) -> np.ndarray:
    """Dates and long integers keep their digits if they are subtracted before conversion."""
    kinds = {block.values.dtype.kind, origin.values.dtype.kind}
    if kinds not in ({"M"}, {"i"}) or not origin.values.size or origin.values.itemsize < 8:
        return block.floats()
    first = origin.values.flat[np.argmin(origin.missing())]
    return read_block(masked(block.values - first, block.mask), "at", "D").floats()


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
    degree : {0, 1, 2}
    at : (m,) or (*batch, m) array, optional
        Where to smooth. By default at `x`, which fills the gaps in `y`.
    robust_iterations : int
        Refits that weigh rows down by the bisquare of their residuals.
    weights, missing, threads, progress
        As for `ols`.

    Returns
    -------
    values, stderr : (*batch, m, *responses) arrays
        The errors take the noise to have one variance. A series with an infinity or a negative
        weight is NaN, with a `FitWarning`.

    Examples
    --------
    >>> x = np.arange(20.0)
    >>> mf.loess(x, x**2, at=[2.5, 10]).values.round(6)
    array([  6.25, 100.  ])
    """
    if degree not in (0, 1, 2):
        raise ValueError(f"degree is {degree!r}; pass 0, 1 or 2.")
    if not is_count(robust_iterations, 0):
        raise ValueError(
            f"robust_iterations is {robust_iterations!r}; pass a whole number, 0 or more."
        )
    span = check_positive(span, "span")
    if "xarray" in (library_of(x), library_of(y)):
        raise TypeError("loess takes arrays or columns; pass a DataArray's .values.")
    sample = read_sample(
        x,
        y,
        Options(weights=weights, missing=missing, threads=threads, progress=progress),
        vector=True,
    )
    data, batch = sample.data, sample.shapes.batch
    if len(sample.source.names) != 1:
        raise ValueError("loess takes one x. For several, use ols with window=mf.Nearest(...).")
    design = data.regressors[0].at((..., 0))
    points = design
    if at is not None:
        points = read_block(at, "at", "D").map(np.atleast_1d)
        given = points.values.shape[:-1] or (1,) * len(batch)
        if len(given) != len(batch) or broadcast(given, batch) != batch:
            raise ValueError(
                f"at has shape {points.values.shape}; it must be (m,) or {(*batch, 'm')}."
            )
        points = points.map(lambda a: a.reshape(*given, *[1] * sample.response_axes, a.shape[-1]))

    def table(values: np.ndarray, order: np.ndarray, shareable: bool = True) -> np.ndarray:
        """A row per series, or one for all, in this order."""
        lead = np.broadcast_shapes(values.shape[:-1], order.shape[:-1])
        lead = lead if shareable and np.prod(lead) == 1 else data.axes
        values, order = (np.broadcast_to(a, (*lead, a.shape[-1])) for a in (values, order))
        taken = np.take_along_axis(values, order, -1)
        return np.ascontiguousarray(taken).reshape(int(np.prod(lead)), order.shape[-1])

    x, at = _measured_from(design, design), _measured_from(points, design)
    at = np.where(np.isinf(at), np.nan, at)
    rows, places = np.argsort(x, kind="stable"), np.argsort(at, kind="stable")
    x, y = table(x, rows), table(data.response.floats()[..., 0], rows, False)
    weights = (
        np.ones((1, data.rows))
        if data.weights is None
        else table(data.weights.floats()[..., 0], rows)
    )
    usable = ~np.isnan(x) & ~np.isnan(y) & ~np.isnan(weights) & (weights != 0)
    invalid = (usable & (np.isinf(x) | np.isinf(y) | np.isinf(weights) | (weights < 0))).any(axis=1)
    if invalid.any():
        message = (
            f"{invalid.sum():,} of {len(y):,} series have an infinity or a negative weight, and "
            "are NaN."
        )
        warnings.warn(message, FitWarning, stacklevel=user_stacklevel())
    y[invalid[:, None] | ~usable] = np.nan
    job = Smoothing(
        x, y, weights, np.ones((1, data.rows)), np.where(np.isinf(x), np.nan, x), span, int(degree)
    )
    own, roots = _smooth(sample.runner, job), np.sqrt(weights)
    for _ in range(robust_iterations if data.rows else 0):
        size = np.fmax.reduce(np.abs(y) * roots, axis=1, keepdims=True)
        job = job._replace(trust=_bisquare_trust((y - own.value) * roots, size))
        own = _smooth(sample.runner, job)
    # The residuals' expected sum of squares is σ² times the trace of (I − L)ᵀ(I − L).
    trust = np.where(np.isnan(y - own.value), np.nan, job.trust)
    spare = np.nansum(
        trust * (1 + weights * (own.variance - 2 * trust * own.influence)), axis=1, keepdims=True
    )
    variance = np.nansum(trust * weights * (y - own.value) ** 2, axis=1, keepdims=True) / np.where(
        spare > 1e-8, spare, np.nan
    )
    found = own if points is design else _smooth(sample.runner, job._replace(at=table(at, places)))
    back = np.argsort(places)
    answers = (
        v.reshape(*data.axes, at.shape[-1])
        for v in (found.value, np.sqrt(variance * found.variance))
    )
    return Smooth(
        *(np.moveaxis(table(v, back, False).reshape(v.shape), -1, len(batch)) for v in answers)
    )
