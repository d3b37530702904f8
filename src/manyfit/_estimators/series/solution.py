"""From the triangle of a regression on lags to the tables of a fit, in the caller's units.

Each of k series has its own coefficients on the same m regressors Z, and the terms run through
the series in turn. Their covariance is Σ ⊗ (ZᵀZ)⁻¹. With TᵀT = (ZᵀZ)⁻¹ and CᵀC = Σ, both lower
triangles, the fit keeps C ⊗ T. One series keeps T alone, as least squares does.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Integers, Lanes, any_lane, fma, splat, sqrt, to_integers, where
from ..._jit.memory import load_cells, put_int32s, store_cells, store_rows
from ..._jit.views import (
    Arena,
    Matrix,
    Table,
    Triangle,
    Vector,
    copy,
    dot,
    fill,
    new_matrix,
    new_triangle,
    new_vector,
    part,
)
from ..._kernels.batch.results import (
    ALIASED,
    CENTRED,
    EXPLAINED,
    LEVEL,
    LOG_WEIGHTS,
    NO_RESIDUAL_DF,
    NOBS,
    PERFECT_FIT,
    RANK_SHIFT,
    RESIDUAL_NORM,
    Results,
)
from ..._kernels.linalg.triangular import factor_independent, invert_row
from ..._kernels.math.elementary import NAN, log
from ..._kernels.series.channels import Channels
from ..._kernels.series.lag_fit import (
    LagFit,
    LagModel,
    has_constant,
    lag_rank,
    regressor_count,
    residual_product,
    solve_lags,
)
from ..._kernels.series.lag_products import CHANNEL, ORDER
from .ends import series_channel

DEPENDENT_SHARE = 1e-14  # of a square: a pivot of Cholesky's method that is less is rounding


class Equations(NamedTuple):
    """In standardised units."""

    coef: Matrix  # (series, regressor)
    deviations: Vector  # of each series' errors; 0 for a perfect fit
    root: Triangle  # Cᵀ with its rows and its columns reversed, kept as a Cholesky factor is
    inverse: Triangle  # T, for columns that are measured from zero
    row: Vector


@inlined
def new_equations(arena: Arena, model: LagModel) -> Equations:
    series = model.responses
    terms = regressor_count(model)
    return Equations(
        new_matrix(arena, series, terms),
        new_vector(arena, series),
        new_triangle(arena, series),
        new_triangle(arena, terms),
        new_vector(arena, series * terms + 1),
    )


@inlined
def from_zero(model: LagModel, fit: LagFit, values: Vector) -> None:
    """Coefficients of the centred columns become those of columns that are only scaled."""
    for j in range(1, values.size * has_constant(model)):
        values[0] = fma(-fit.units.origins[model.columns[j, CHANNEL]], values[j], values[0])


@inlined
def _factor_errors(model: LagModel, df: Lanes, fit: LagFit, equations: Equations) -> None:
    terms = regressor_count(model)
    last = model.responses - 1
    for i in range(model.responses):
        squares = residual_product(fit.lower, terms, terms + i, terms + i)
        is_dropped = fit.lower[terms + i, terms + i] == 0.0
        is_noise = is_dropped & (sqrt(squares) <= fit.tolerance[terms + i])
        equations.deviations[i] = where(df > 0.0, where(is_noise, 0.0, sqrt(squares / df)), NAN)
        for j in range(i + 1):
            covariance = residual_product(fit.lower, terms, terms + i, terms + j) / df
            varies = equations.deviations[i] * equations.deviations[j] > 0.0
            equations.root[last - j, last - i] = where(varies, covariance, 0.0)
    factor_independent(equations.root, equations.root, last + 1, DEPENDENT_SHARE, splat(0.0))


@kernel
def solve_equations(
    model: LagModel, order: Lanes, count: Lanes, flags: Integers, fit: LagFit, equations: Equations
) -> None:
    """An aliased column's row of T holds its dependence on the earlier ones, as in `Results`."""
    for i in range(model.responses):
        solve_lags(model, i, fit, equations.coef[i])
    _factor_errors(model, count - lag_rank(model, fit), fit, equations)
    for j in range(regressor_count(model)):
        row = equations.inverse[j]
        copy(fit.inverse[j], row)
        if any_lane((flags & ALIASED) != 0):
            aliased = (fit.lower[j, j] == 0.0) & (order >= model.columns[j, ORDER])
            invert_row(fit.lower, j, where(aliased, -1.0 / fit.tolerance[j], fit.lower[j, j]), row)
        from_zero(model, fit, row)


@inlined
def _root_entry(model: LagModel, fit: LagFit, equations: Equations, a: int, i: int) -> Lanes:
    """C[a, i], for a ≥ i."""
    last = model.responses - 1
    value = equations.root[last - i, last - a]
    if a == i:
        value = where(value != 0.0, 1.0 / value, 0.0)
    value = where(equations.deviations[i] >= 0.0, value, NAN)
    return value / fit.units.scales[series_channel(model, i)]


@inlined
def _store_coefficients(
    model: LagModel, order: Lanes, fit: LagFit, equations: Equations, fits: Integers, out: Results
) -> None:
    """A lag past the chosen order is 0, and has no error. Nor has an exact equation of several."""
    terms = regressor_count(model)
    inverse = equations.inverse
    coef = part(equations.row, 0, terms)
    for i in range(model.responses):
        own = series_channel(model, i)
        copy(equations.coef[i], coef)
        from_zero(model, fit, coef)
        if has_constant(model):
            coef[0] += fit.units.origins[own]
        deviation = equations.deviations[i]
        deviation = deviation if model.responses == 1 else where(deviation > 0.0, deviation, NAN)
        for j in range(terms):
            variance = splat(0.0)
            for a in range(j, terms):
                variance += where(inverse[a, a] > 0.0, inverse[a, j] * inverse[a, j], 0.0)
            unit = fit.units.scales[model.columns[j, CHANNEL]] / fit.units.scales[own]
            is_fitted = fit.lower[j, j] != 0.0
            dropped = where(order >= model.columns[j, ORDER], NAN, 0.0)
            stderr = deviation * sqrt(variance) * unit
            store_cells(out.coef, fits, i * terms + j, where(is_fitted, coef[j] * unit, dropped))
            store_cells(out.stderr, fits, i * terms + j, where(is_fitted, stderr, NAN))


@inlined
def _store_factor(
    model: LagModel, fit: LagFit, equations: Equations, fits: Integers, factors: Table
) -> None:
    """The origin is zero. Without an intercept among the terms, so is its row and its column."""
    series = model.responses
    terms = regressor_count(model)
    first = 0 if series == 1 and has_constant(model) else 1
    row = equations.row
    place = series * terms + 2 * first - 1
    fill(row, 0.0)
    store_rows(factors, fits, 0, part(row, 0, place))
    for a in range(series):
        own_scale = equations.deviations[a] / fit.units.scales[series_channel(model, a)]
        own_scale = where((own_scale > 0.0) & (series > 1), own_scale, 1.0)
        for b in range(terms):
            aliased = equations.inverse[b, b] < 0.0
            fill(row, 0.0)
            for i in range(a + 1):
                share = _root_entry(model, fit, equations, a, i) if series > 1 else splat(1.0)
                share = where(aliased, own_scale if i == a else splat(0.0), share)
                for j in range(b + 1):
                    unit = fit.units.scales[model.columns[j, CHANNEL]]
                    row[first + i * terms + j] = share * unit * equations.inverse[b, j]
            width = first + a * terms + b + 1
            store_rows(factors, fits, place, part(row, 0, width))
            place += width


@inlined
def _store_summary(
    model: LagModel, count: Lanes, flags: Integers, fit: LagFit, fits: Integers, out: Results
) -> None:
    """Of the first series' equation."""
    terms = regressor_count(model)
    scale = fit.units.scales[series_channel(model, 0)]
    slopes = part(fit.lower[terms], int(has_constant(model)), terms)
    residual = sqrt(residual_product(fit.lower, terms, terms, terms))
    residual = where((flags & PERFECT_FIT) != 0, -fit.tolerance[terms], residual)
    residual = where((flags & NO_RESIDUAL_DF) != 0, 0.0, residual)
    level = splat(0.0)
    if model.responses == 1 and has_constant(model):
        level = load_cells(out.coef, fits, 0)
        flags |= CENTRED
    store_cells(out.summary, fits, NOBS, count)
    store_cells(out.summary, fits, LEVEL, level)
    store_cells(out.summary, fits, RESIDUAL_NORM, residual / scale)
    store_cells(out.summary, fits, EXPLAINED, sqrt(dot(slopes, slopes, slopes.size)) / scale)
    rank = to_integers(lag_rank(model, fit) * model.responses)
    put_int32s(out.flags, fits, flags | (rank << RANK_SHIFT))


@kernel
def store_equations(
    model: LagModel,
    order: Lanes,
    count: Lanes,
    flags: Integers,
    fit: LagFit,
    equations: Equations,
    fits: Integers,
    results: Results,
    error_root: Table,
) -> None:
    """`error_root` gets C, as a square."""
    _store_coefficients(model, order, fit, equations, fits, results)
    _store_factor(model, fit, equations, fits, results.factors)
    _store_summary(model, count, flags, fit, fits, results)
    series = model.responses
    for a in range(series):
        for i in range(series):
            entry = _root_entry(model, fit, equations, a, i) if a >= i else splat(0.0)
            store_cells(error_root, fits, a * series + i, entry)


@inlined
def store_log_weights(
    channels: Channels, rows: int, fit: LagFit, fits: Integers, results: Results
) -> None:
    total = splat(0.0)
    for t in range(rows):
        total += where(fit.used[t] > 0.0, 2.0 * log(channels.roots[t]), 0.0)
    store_cells(results.summary, fits, LOG_WEIGHTS, total)
