"""The x at which a curve takes a value, and its interval.

Grids bracket the solution of f(x, θ) = y, and SciPy's root finder closes in on it. By the delta
method its variance is (gᵀVg + σ²/mw) / f′(x)², where g = ∂f/∂θ, V is the covariance of θ, and y is
the mean of m new rows of weight w.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np

from ..._checks import check_level, is_number
from ..._engine.data import Block, Data
from ..._kernels.batch.results import FAILED, NOT_CONVERGED, SEPARATED
from ..._results.estimates.estimate import Estimate, wald_fields
from ..._results.statistics import Statistics
from ..._types import PerRow, Values
from .coding import CurveCoding
from .driver import apply_curves
from .unknowns import read_readings

EXTENT = "extent"  # an output: the least and the greatest x that were fitted
_EVEN_SHARES = np.linspace(0, 1, 65)  # of the fitted range
_SMALL_SHARES = 2.0 ** -np.arange(7, 60)  # for doses that span many decades
_OUTWARD_SHARES = np.append(0, 2.0 ** np.arange(-8, 40))
_TOWARDS_ZERO = 2.0 ** -np.arange(60)  # of the least x
_MOST_STEPS = 80
_SOLVED = 1e-6  # of the curve's change over a bracket. A greater miss is a pole or a jump
_STEP = 1e-6  # of a difference in x, as a share of x or of the fitted range
_LEAST_STEP = 1e-15  # of x, so that x changes


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Inverse(Estimate):
    """What `invert_interval` returns: an `Estimate`, with a term for each value of y.

    Attributes
    ----------
    lower, upper
        The limits at the level that was asked for.
    """

    lower: Any
    upper: Any


def _evaluate(statistics: Statistics, x: np.ndarray, derivatives: bool) -> np.ndarray:
    """As (fits, the value and any derivatives, points), at each fit's own points."""
    data = Data([Block(x[..., None])], Block(np.zeros((1, x.shape[1], 1))), (len(x),), x.shape[1])
    curve = cast(CurveCoding, statistics.description.coding).curve()
    fits = np.arange(len(x))
    return apply_curves(statistics.runner(), data, curve, statistics.tables.coef, fits, derivatives)


def _values(statistics: Statistics, x: np.ndarray) -> np.ndarray:
    return _evaluate(statistics, x, derivatives=False)[:, 0]


def fitted_range(statistics: Statistics) -> tuple[np.ndarray, np.ndarray]:
    """The ends of the fitted range, each as a column. An old file has none, and gets 0 and 1."""
    ends = statistics.tables.outputs.get(EXTENT)
    if ends is None:
        ends = np.tile([0.0, 1.0], (len(statistics.tables), 1))
    return ends[:, :1], ends[:, 1:]


def _grids(statistics: Statistics) -> Iterator[np.ndarray]:
    """Over the fitted range, then below it and above it, each going outwards."""
    low, high = fitted_range(statistics)
    width = high - low
    peaks = statistics.tables.coef.clip(low, high)  # a narrow one is where some parameter says
    yield np.sort(np.hstack([low + width * _EVEN_SHARES, low + width * _SMALL_SHARES, peaks]))
    below = np.hstack([low - width * _OUTWARD_SHARES, np.minimum(low * _TOWARDS_ZERO, low)])
    yield -np.sort(-below)
    yield high + width * _OUTWARD_SHARES


def _first_crossings(statistics: Statistics, grid: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The ends of each curve's first cell that holds y, or NaN, as (2, fits, values)."""
    values = _values(statistics, grid)
    ends = np.full((2, *y.shape), np.nan)
    for k in reversed(range(grid.shape[1] - 1)):
        signs = np.sign(values[:, k, None] - y) * np.sign(values[:, k + 1, None] - y)
        np.copyto(ends, grid.T[k : k + 2, :, None], where=signs <= 0)
    return ends


def _roots_between(statistics: Statistics, ends: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Shaped like y. NaN where there are no ends, or the curve jumps past y between them."""
    from scipy.optimize.elementwise import find_root

    roots = np.full(y.shape, np.nan)
    if not len(cells := np.flatnonzero(~np.isnan(ends[0]))):
        return roots
    lower = ends.min(axis=0)
    upper = ends.max(axis=0)
    points = lower.copy()

    def miss(x: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """The root finder passes only the cells that it has not finished."""
        points.flat[cells] = x
        return (_values(statistics, points) - y).ravel()[cells]

    change = np.abs(_values(statistics, upper) - _values(statistics, lower)).ravel()[cells]
    bracket = lower.ravel()[cells], upper.ravel()[cells]
    found = find_root(miss, bracket, args=(cells,), maxiter=_MOST_STEPS)
    roots.flat[cells] = np.where(np.abs(found.f_x) <= _SOLVED * change, found.x, np.nan)
    return roots


@np.errstate(all="ignore")
def _solve(statistics: Statistics, y: np.ndarray) -> np.ndarray:
    x = np.full(y.shape, np.nan)
    fitted = ~statistics.has(FAILED | NOT_CONVERGED)[:, None]
    for grid in _grids(statistics):
        wanted = np.isnan(x) & ~np.isnan(y) & fitted
        if not wanted.any():
            break
        ends = _first_crossings(statistics, grid, np.where(wanted, y, np.nan))
        x = np.where(wanted, _roots_between(statistics, ends, y), x)
    return x


def _slopes(statistics: Statistics, x: np.ndarray) -> np.ndarray:
    """Of each curve in x, by central differences."""
    low, high = fitted_range(statistics)
    size = np.minimum(high - low, np.where(x != 0, np.abs(x), 1))
    step = np.maximum(_STEP * size, _LEAST_STEP * np.abs(x))
    before = x - step
    after = x + step
    return (_values(statistics, after) - _values(statistics, before)) / (after - before)


def _names(y: np.ndarray) -> tuple[str, ...]:
    """By their values, if all the fits share those."""
    if len(y) and (y == y[0]).all():
        return tuple(f"x | y={value:g}" for value in y[0])
    return tuple(f"x | y[{k}]" for k in range(y.shape[1]))


def invert(fit: Any, y: Any, *, by: Values | None = None) -> np.ndarray:
    """The x at which each curve takes these values.

    Parameters
    ----------
    y : number, (values,) array for all fits, or (*fit.shape, values) array
        Or a frame of readings, with the response's column and any keys.
    by : keys, optional
        Each value's group, as for `predict`. By default the frame's columns that the fit named.

    Returns
    -------
    (*fit.shape, values) array, without the last axis for a number
        NaN where a curve never takes the value. Of several solutions it is the lowest within the
        fitted range, and otherwise one outside. With `groups`, the last axis has each group's
        values in turn. Readings that have keys give (readings,), each by its own group's curve.

    Examples
    --------
    >>> dose = np.array([0, 1, 2, 4, 8, 16])
    >>> fit = mf.curve_fit(mf.curves.michaelis_menten, dose, [0.1, 3.2, 5.1, 6.6, 8.1, 8.8])
    >>> fit.invert([5, 8]).round(1)
    array([2. , 8.1])
    """
    readings = read_readings(fit, y, by)
    return _solve(readings.statistics.curves, readings.y).reshape(readings.shape)[()]


@np.errstate(all="ignore")
def invert_interval(
    fit: Any,
    y: Any,
    level: float = 0.95,
    *,
    replicates: float = 1,
    weights: PerRow | Callable | None = None,
    by: Values | None = None,
) -> Inverse:
    """`invert`, with Wald bounds.

    Parameters
    ----------
    y, by
        As for `invert`.
    level : float
        The interval's coverage.
    replicates : float
        Each y is the mean of so many new rows. Pass `np.inf` for a level that is known exactly.
    weights : number, array shaped like y, column name or function, optional
        The precision of one new row, which a weighted fit needs in the unit of its own weights. A
        function, such as ``lambda x: 1 / x**2``, is given the result of `invert`.

    Returns
    -------
    Inverse
        Its `estimate`, `lower`, `upper` and `stderr` are each shaped as from `invert`.

    References
    ----------
    Greenwell, B. M. and Schubert Kabban, C. M. (2014). investr: an R package for inverse
    estimation. The R Journal 6(1), 90–100.

    Examples
    --------
    >>> dose = np.array([0, 1, 2, 4, 8, 16])
    >>> fit = mf.curve_fit(mf.curves.michaelis_menten, dose, [0.1, 3.2, 5.1, 6.6, 8.1, 8.8])
    >>> found = fit.invert_interval(5)
    >>> np.round([found.lower, found.upper], 1)
    array([1.7, 2.3])
    """
    if not is_number(replicates) or not float(replicates) > 0:
        raise ValueError(f"replicates is {replicates!r}; pass a positive number, or np.inf.")
    readings = read_readings(fit, y, by)
    statistics = readings.statistics.curves
    layout = readings.layout
    y = readings.y
    shape = readings.shape
    x = _solve(statistics, y)
    columns = _evaluate(statistics, x, derivatives=True)
    gradient = columns[:, 1:]
    variance = np.einsum("fjm,fjk,fkm->fm", gradient, np.nan_to_num(statistics.cov), gradient)
    if replicates < np.inf or weights is not None:
        poisson = "family" in statistics.description.settings
        noise = columns[:, 0] if poisson else statistics.scale[:, None] ** 2
        variance += noise / (float(replicates) * readings.weights(weights, x))
    stderr = np.sqrt(variance) / np.abs(_slopes(statistics, x))
    stderr[~np.isfinite(statistics.error_scale)] = np.nan
    stderr[statistics.has(SEPARATED)] = np.nan  # a step has no tangent
    by_fit = len(readings.statistics.tables), layout.groups * y.shape[1]
    df = readings.statistics.df_test
    fields = wald_fields(layout.description, shape, x.reshape(by_fit), stderr.reshape(by_fit), df)
    fields |= {"terms": _names(y)} | layout.fields(*_names(y))
    lower, upper = (own.reshape(shape)[()] for own in fields["_limits"](check_level(level)))
    return Inverse(**fields, lower=lower, upper=upper)
