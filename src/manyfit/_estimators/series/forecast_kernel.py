"""Forecasts, and the mean square of their errors.

An error is a sum of independent parts: the shocks to come, and the errors of the coefficients,
taken to first order (Lütkepohl, New Introduction to Multiple Time Series Analysis, 2005, 3.5).
The forecast, its response to a shock and its derivatives all follow the model's own recursion, so
they are the columns of one *path*.

That variance is too small for a persistent series, whose persistence is underestimated and far from
certain. So it is found twice, at the coefficients that go with distances from a unit root of one
standard error more and one less, each without its bias (`persistence.py`). That is Gauss and
Hermite's rule of two points, and the new value is given the mean and the variance of the mixture.
"""

from typing import NamedTuple

from ..._jit.decorators import entry, inlined, kernel
from ..._jit.lanes import (
    WIDTH,
    Integers,
    Lanes,
    Mask,
    any_lane,
    fma,
    is_number,
    maximum,
    no_lanes,
    splat,
    sqrt,
    where,
)
from ..._jit.memory import load_cells, load_rows, next_eight, store_rows, take_int32s
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Matrix,
    Table,
    Triangle,
    Vector,
    add_multiple,
    cells,
    copy,
    dot,
    fill,
    new_matrix,
    new_triangle,
    new_vector,
    overdrawn,
    part,
)
from ..._kernels.batch.results import ALIASED, FAILED, Results, factor_slots
from ..._kernels.math.elementary import NAN
from ..._kernels.ols.scaled import scale_for
from ..._kernels.series.channels import FIRST_DATA_CHANNEL, ONES_CHANNEL, TREND_CHANNEL
from ..._kernels.series.lag_fit import LagModel, regressor_count
from ..._kernels.series.lag_products import CHANNEL, LAG
from .ends import series_channel
from .persistence import EXCESS, FIRST_MODE, mode_width, without_excess

# The columns of a table of scales: the trend in the last row; what the fit's triangle is to be
# multiplied by; and what its errors' root is, for a row to come.
PERIOD, COEF_SCALE, SHOCK_SCALE = range(3)
_STRAY = 1e-6  # of its terms' sizes: a row that misses a dependence by more is not identified


class Origins(NamedTuple):
    """Each has a row for each fit, but one row of `future` may serve all."""

    recent: Table  # as (lag, series)
    error_root: Table
    modes: Table  # with no columns, the coefficients are taken as known
    scales: Table
    future: Table  # X, as (step, column)


class Forecasts(NamedTuple):
    """Each has a row for each fit, as (series, step)."""

    estimate: Table
    centre: Table  # the mean of the new value
    deviation: Table  # its standard deviation


class _Given(NamedTuple):
    """The rows of eight fits' `Origins`, and their terms' triangle."""

    recent: Vector
    error_root: Vector
    modes: Vector
    scales: Vector
    future: Vector
    inverse: Triangle


class _Path(NamedTuple):
    ring: Matrix  # (step, series) for as many steps as the lags reach, and one more
    point: Vector  # the regressors of a step
    shocks: Vector  # for each series, the variance from the shocks so far
    units: Vector  # for each series, a power of two that keeps its squares in range


@inlined
def _ring_row(model: LagModel, place: int, lag: int, series: int) -> int:
    """Of a series, so many steps before the one at this place."""
    place -= lag
    return (place + (model.reach + 1 if place < 0 else 0)) * model.responses + series


@inlined
def _fill_point(model: LagModel, given: _Given, step: int, place: int, path: _Path) -> None:
    first_series = series_channel(model, 0)
    for j in range(path.point.size):
        c = model.columns[j, CHANNEL]
        if c >= first_series:
            row = _ring_row(model, place, model.columns[j, LAG], c - first_series)
            path.point[j] = path.ring[row, 0]
        elif c == ONES_CHANNEL:
            path.point[j] = 1.0
        elif c == TREND_CHANNEL:
            path.point[j] = given.scales[PERIOD] + (step + 1.0)
        else:
            columns = first_series - FIRST_DATA_CHANNEL
            path.point[j] = given.future[step * columns + c - FIRST_DATA_CHANNEL]


@inlined
def _strays(given: _Given, series: int, point: Vector) -> Mask:
    """Whether a step's regressors lack a dependence that the fitted rows had."""
    first = given.inverse.size - series * point.size
    strays = no_lanes()
    for b in range(point.size):
        row = part(given.inverse[first + b], first, first + b + 1)
        size = splat(0.0)
        for j in range(b + 1):
            size += abs(row[j] * point[j])
        strays |= (row[b] < 0.0) & (abs(dot(row, point, b + 1)) > _STRAY * size)
    return strays


@inlined
def _add_derivatives(given: _Given, series: int, point: Vector, derivatives: Vector) -> None:
    """Of one equation's fitted value, by coefficients that are whitened."""
    first = given.inverse.size - derivatives.size
    start = series * point.size
    for a in range(start, derivatives.size):
        row = given.inverse[first + a]
        width = min(a - start + 1, point.size)
        value = dot(part(row, first + start, first + start + width), point, width)
        derivatives[a] += where(row[first + a] > 0.0, given.scales[COEF_SCALE] * value, 0.0)


@inlined
def _squares(unit: Lanes, values: Vector) -> Lanes:
    total = splat(0.0)
    for j in range(values.size):
        total = fma(unit * values[j], unit * values[j], total)
    return total


@kernel
def _follow(
    model: LagModel,
    given: _Given,
    coef: Vector,
    width: int,
    checks: bool,
    path: _Path,
    means: Vector,
    variances: Vector,
) -> None:
    """The first `width` columns of the path: the forecast, the shocks', and the coefficients'.

    The variances are in the path's units. If it `checks`, what is not identified is NaN.
    """
    series = model.responses
    terms = regressor_count(model)
    steps = means.size // series
    first_series = series_channel(model, 0)
    fill(path.shocks, 0.0)
    for lag in range(1, model.reach + 1):
        for i in range(series):
            row = path.ring[_ring_row(model, 0, lag, i)]
            fill(part(row, 0, width), 0.0)
            row[0] = given.recent[(lag - 1) * series + i]
    place = 0
    for step in range(steps):
        _fill_point(model, given, step, place, path)
        strays = _strays(given, series, path.point) if checks else no_lanes()
        for i in range(series):
            own = part(coef, i * terms, (i + 1) * terms)
            row = part(path.ring[_ring_row(model, place, 0, i)], 0, width)
            fill(row, 0.0)
            for j in range(terms * (width > 1)):
                source = model.columns[j, CHANNEL] - first_series
                if source >= 0:
                    earlier = path.ring[_ring_row(model, place, model.columns[j, LAG], source)]
                    add_multiple(own[j], earlier, row, width)
            row[0] = means[i * steps + step] = where(strays, NAN, dot(own, path.point, terms))
            if width == 1:
                continue
            for a in range(series * (step == 0)):
                row[1 + a] = given.scales[SHOCK_SCALE] * given.error_root[a * series + i]
            if width > 1 + series:
                _add_derivatives(given, i, path.point, part(row, 1 + series, width))
            path.shocks[i] += _squares(path.units[i], part(row, 1, 1 + series))
            estimation = _squares(path.units[i], part(row, 1 + series, width))
            variances[i * steps + step] = path.shocks[i] + estimation
        place = 0 if place == model.reach else place + 1


@inlined
def _move(model: LagModel, given: _Given, errors: float, coef: Vector) -> None:
    """To the unbiased distances that go with estimates of so many standard errors more."""
    series = model.responses
    terms = regressor_count(model)
    for mode in range(series):
        start = FIRST_MODE + mode * mode_width(series, terms)
        distance = given.modes[start]
        closer = distance - without_excess(distance + errors, given.modes[EXCESS])
        moves = part(given.modes, start + 1 + series, start + 1 + series + terms)
        for i in range(series):
            own = part(coef, i * terms, (i + 1) * terms)
            add_multiple(closer * given.modes[start + 1 + i], moves, own, terms)


@inlined
def _load(results: Results, origins: Origins, fits: Integers, given: _Given, coef: Vector) -> None:
    load_rows(origins.recent, fits, 0, given.recent)
    load_rows(origins.error_root, fits, 0, given.error_root)
    load_rows(origins.modes, fits, 0, given.modes)
    load_rows(origins.scales, fits, 0, given.scales)
    load_rows(origins.future, fits * int(origins.future.size > 1), 0, given.future)
    slots = factor_slots(results, fits)
    load_rows(results.factors, slots, given.inverse.size - 1, cells(given.inverse))
    load_rows(results.coef, fits, 0, coef)
    failed = (take_int32s(results.flags, fits) & FAILED) != 0
    for j in range(coef.size):
        coef[j] = where(is_number(coef[j]) | failed, coef[j], 0.0)  # an aliased term is left out


@inlined
def _mix(units: Vector, means: Matrix, variances: Matrix) -> None:
    """The first rows get the mean and the standard deviation of the two rows' mixture."""
    steps = means.width // units.size
    for i in range(units.size):
        for k in range(i * steps, (i + 1) * steps):
            half = 0.5 * (means[1, k] - means[0, k])
            between = (half * units[i]) * (half * units[i])
            means[0, k] += half
            variances[0, k] = sqrt(0.5 * (variances[0, k] + variances[1, k]) + between) / units[i]


@entry
def forecast_series(
    arena: Arena,
    model: LagModel,
    results: Results,
    regressors: int,
    origins: Origins,
    first: int,
    stop: int,
    forecasts: Forecasts,
) -> int:
    """`regressors` are as `Tables` counts them."""
    series = model.responses
    terms = results.coef.width
    given = _Given(
        new_vector(arena, origins.recent.width),
        new_vector(arena, origins.error_root.width),
        new_vector(arena, origins.modes.width),
        new_vector(arena, origins.scales.width),
        new_vector(arena, origins.future.width),
        new_triangle(arena, regressors + 1),
    )
    path = _Path(
        new_matrix(arena, (model.reach + 1) * series, 1 + series + terms),
        new_vector(arena, regressor_count(model)),
        new_vector(arena, series),
        new_vector(arena, series),
    )
    coef = new_vector(arena, terms)
    moved = new_vector(arena, terms)
    means = new_matrix(arena, 2, forecasts.estimate.width)
    variances = new_matrix(arena, 2, forecasts.estimate.width)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    calibrated = origins.modes.width > 0
    for position in range(first, stop, WIDTH):
        fits = next_eight(position, stop)
        _load(results, origins, fits, given, coef)
        for i in range(series):
            largest = splat(0.0)
            for a in range(series):
                largest = maximum(largest, abs(given.error_root[a * series + i]))
            path.units[i] = scale_for(largest)
        checks = any_lane((take_int32s(results.flags, fits) & ALIASED) != 0)
        width = 1 if calibrated else 1 + series
        _follow(model, given, coef, width, checks, path, means[0], variances[0])
        store_rows(forecasts.estimate, fits, 0, means[0])
        if calibrated:
            for side in range(2):
                copy(coef, moved)
                _move(model, given, 2.0 * side - 1.0, moved)
                width = path.ring.width
                _follow(model, given, moved, width, False, path, means[side], variances[side])
        else:
            copy(means[0], means[1])
            copy(variances[0], variances[1])
        _mix(path.units, means, variances)
        for k in range(means.width * checks):
            is_identified = is_number(load_cells(forecasts.estimate, fits, k))
            variances[0, k] = where(is_identified, variances[0, k], NAN)
        store_rows(forecasts.centre, fits, 0, means[0])
        store_rows(forecasts.deviation, fits, 0, variances[0])
    return 0
