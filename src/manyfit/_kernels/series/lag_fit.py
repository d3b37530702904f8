"""Least squares on lags, and the choice of their number.

A model is a table of columns, of which the last are its responses. One triangle over them all
holds every response's coefficients and residuals, and those of each model that stops at an earlier
column. It comes from Cholesky's method where that keeps 11 digits, and otherwise from QR.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import (
    Integers,
    Lanes,
    Mask,
    any_lane,
    choose,
    fma,
    is_nan,
    is_number,
    lane_max,
    maximum,
    minimum,
    no_lanes,
    splat,
    sqrt,
    where,
)
from ..._jit.views import (
    Arena,
    IntTable,
    Matrix,
    Triangle,
    Vector,
    cells,
    copy,
    copy_where,
    fill,
    new_matrix,
    new_triangle,
    new_vector,
    part,
    submatrix,
)
from ..batch.problems import BLOCK
from ..batch.results import ALIASED, INVALID_DATA, NO_RESIDUAL_DF, PERFECT_FIT, TOO_FEW_ROWS
from ..linalg.qr import absorb, reveal_rank
from ..linalg.triangular import eliminate, invert_row, solve_upper
from ..math.elementary import INF, log
from ..ols.cholesky import INFLATION_PER_TERM, MAX_INFLATION, MIN_RESIDUAL_SHARE, NOISE_MULTIPLE
from ..ols.scaled import scale_for
from .channels import ONES_CHANNEL, Channels, lagged, rounding_in
from .lag_products import CHANNEL, LAG, ORDER, column_of, multiply_lags

AKAIKE = 1
SCHWARZ = 2
_SUM_SCALE = 2.0**-40  # so that a sum of the largest floats does not overflow
_QR_ROUNDINGS = 4.0  # that centring and reflections add to the rounding of the cells


class LagModel(NamedTuple):
    columns: IntTable  # as in `lag_products.py`; a constant comes first
    responses: int
    reach: int  # the longest lag
    highest: int  # order


class Units(NamedTuple):
    """A standardised channel is its values times `scales`, less `origins`."""

    scales: Vector
    origins: Vector  # zero in a model without a constant
    noise: Vector  # the rounding in a standardised cell
    squares: Vector  # of the standardised cells


class LagFit(NamedTuple):
    """In standardised units. A column that is aliased, or past its lane's order, is dropped."""

    lower: Triangle  # L, with the reciprocals of its diagonal, which are 0 for dropped columns
    inverse: Triangle  # L⁻¹
    units: Units
    depth: Vector  # for each row, the highest order at which it has no gap; −1 if none
    used: Vector  # 1 in the fit's rows, and 0 in the others
    spare: Triangle
    block: Matrix
    scratch: Vector
    noise: Vector  # in each column's norm
    tolerance: Vector


@inlined
def new_lag_fit(arena: Arena, model: LagModel, channels: Channels) -> LagFit:
    size = model.columns.size
    count = channels.cells.size
    capacity = channels.cells.width - channels.reach
    units = Units(
        new_vector(arena, count),
        new_vector(arena, count),
        new_vector(arena, count),
        new_vector(arena, count),
    )
    return LagFit(
        new_triangle(arena, size),
        new_triangle(arena, size),
        units,
        new_vector(arena, capacity),
        new_vector(arena, capacity),
        new_triangle(arena, size),
        new_matrix(arena, size, BLOCK),
        new_vector(arena, max(capacity, size)),
        new_vector(arena, size),
        new_vector(arena, size),
    )


@inlined
def regressor_count(model: LagModel) -> int:
    """The constant is one."""
    return model.columns.size - model.responses


@inlined
def has_constant(model: LagModel) -> bool:
    return model.columns[0, CHANNEL] == ONES_CHANNEL


@inlined
def _mark_gap(columns: IntTable, channel: int, t: int, missing: Mask, depth: Vector) -> None:
    for j in range(columns.size):
        row = t + columns[j, LAG]
        if columns[j, CHANNEL] == channel and row < depth.size:
            depth[row] = where(missing, minimum(depth[row], columns[j, ORDER] - 1.0), depth[row])


@inlined
def _standardise(model: LagModel, channels: Channels, c: int, units: Units, depth: Vector) -> Mask:
    """One channel, whose gaps become zeros. Returns whether it has an infinity."""
    values = lagged(channels, c, 0, depth.size)
    largest = total = count = splat(0.0)
    for t in range(values.size):
        present = is_number(values[t])
        largest = maximum(largest, abs(values[t]))
        total += where(present, _SUM_SCALE * values[t], 0.0)
        count += where(present, 1.0, 0.0)
    scale = scale_for(largest)
    origin = total * scale / (_SUM_SCALE * maximum(count, 1.0))
    origin = origin if has_constant(model) else splat(0.0)
    squares = splat(0.0)
    for t in range(values.size):
        missing = is_nan(values[t])
        if any_lane(missing):
            _mark_gap(model.columns, c, t, missing, depth)
        values[t] = where(missing, 0.0, values[t] * scale - origin)
        squares = fma(values[t], values[t], squares)
    fill(lagged(channels, c, channels.reach, channels.reach), 0.0)
    units.scales[c] = scale
    units.origins[c] = origin
    units.noise[c] = rounding_in(channels, c, largest) * scale
    units.squares[c] = squares
    return largest == INF


@kernel
def prepare_lags(model: LagModel, channels: Channels, rows: int, fit: LagFit) -> Mask:
    """Standardise the model's channels in place, and find the rows that each order can use.

    Returns whether the data are invalid.
    """
    columns = model.columns
    units = fit.units
    depth = part(fit.depth, 0, rows)
    fill(depth, model.highest)
    fill(units.scales, 0.0)
    fill(lagged(channels, ONES_CHANNEL, 0, rows + 1), 1.0)
    units.scales[ONES_CHANNEL] = 1.0
    units.origins[ONES_CHANNEL] = units.noise[ONES_CHANNEL] = units.squares[ONES_CHANNEL] = 0.0
    invalid = no_lanes()
    for j in range(columns.size):
        c = columns[j, CHANNEL]
        if not any_lane(units.scales[c] != 0.0):
            invalid |= _standardise(model, channels, c, units, depth)
        for t in range(min(columns[j, LAG], rows)):
            depth[t] = minimum(depth[t], columns[j, ORDER] - 1.0)
    for t in range(min(rows, channels.roots.size)):
        root = channels.roots[t]
        invalid |= ~(root < INF)
        depth[t] = where(root > 0.0, depth[t], -1.0)
    return invalid


@inlined
def select_order(order: Lanes, rows: int, fit: LagFit) -> Lanes:
    """Mark the rows that each lane's order can use. Returns their number."""
    count = splat(0.0)
    for t in range(rows):
        fit.used[t] = where(fit.depth[t] >= order, 1.0, 0.0)
        count += fit.used[t]
    return count


@inlined
def _invert(fit: LagFit) -> None:
    for j in range(fit.lower.size):
        if any_lane(fit.lower[j, j] != 0.0):
            invert_row(fit.lower, j, fit.lower[j, j], fit.inverse[j])
        else:
            fill(fit.inverse[j], 0.0)


@inlined
def _passes_gate(model: LagModel, count: Lanes, fit: LagFit) -> Mask:
    """As for `ols`. A column's size is that of its channel, since the recurrence subtracts."""
    columns = model.columns
    allowed = MAX_INFLATION + INFLATION_PER_TERM * columns.size
    # Whatever passes is far from QR's threshold for rounding noise.
    margin = 2.0 * columns.size * (NOISE_MULTIPLE * _QR_ROUNDINGS) ** 2 / MIN_RESIDUAL_SHARE
    sizes = fit.scratch
    inflation = splat(0.0)
    passes = count > 0.0
    for j in range(columns.size):
        c = columns[j, CHANNEL]
        noise = fit.units.noise[c]
        sizes[j] = count if c == ONES_CHANNEL else fit.units.squares[c]
        sizes[j] = fma(margin * count, noise * noise, sizes[j])
        own = splat(0.0)
        for k in range(j + 1):
            own = fma(sizes[k] * fit.inverse[j, k], fit.inverse[j, k], own)
        if j < regressor_count(model):
            inflation += own
        else:
            passes &= own * MIN_RESIDUAL_SHARE < 1.0
    return passes & (inflation < allowed)


@kernel
def _factor_carefully(
    model: LagModel, channels: Channels, rows: int, order: Lanes, fit: LagFit
) -> None:
    """By QR, into `fit.spare`. A column that is rounding noise beside earlier ones is dropped."""
    columns = model.columns
    roots = fit.scratch
    weight = splat(0.0)
    for t in range(rows):
        roots[t] = fit.used[t] * channels.roots[t] if channels.roots.size else fit.used[t]
        weight = fma(roots[t], roots[t], weight)
    fill(cells(fit.spare), 0.0)
    for first in range(0, rows, BLOCK):
        block = submatrix(fit.block, 0, columns.size, min(BLOCK, rows - first))
        for j in range(columns.size):
            values = column_of(channels, columns, j, rows)
            inside = order >= columns[j, ORDER]
            for i in range(block.width):
                block[j, i] = where(inside, roots[first + i] * values[first + i], 0.0)
        absorb(fit.spare, block, 0, columns.size, False)
    for j in range(columns.size):
        noise = fit.units.noise[columns[j, CHANNEL]]
        fit.noise[j] = NOISE_MULTIPLE * _QR_ROUNDINGS * noise * sqrt(weight)
    reveal_rank(fit.spare, fit.noise, fit.tolerance, fit.scratch)


@kernel
def factor_lags(model: LagModel, channels: Channels, rows: int, order: Lanes, fit: LagFit) -> Lanes:
    """Each lane's model of its own order, on all the rows that it can use. Returns their number."""
    columns = model.columns
    lower = fit.lower
    count = select_order(order, rows, fit)
    top = int(lane_max(order)[0])
    multiply_lags(channels, columns, top, part(fit.used, 0, rows), count, fit.scratch, lower)
    for j in range(columns.size):
        if columns[j, ORDER] <= top:
            pivot = eliminate(lower, lower[j], j)
            lower[j, j] = where(order >= columns[j, ORDER], 1.0 / sqrt(pivot), 0.0)
    _invert(fit)
    doubtful = ~_passes_gate(model, count, fit) | (channels.roots.size > 0)
    if any_lane(doubtful):
        _factor_carefully(model, channels, rows, order, fit)
        copy_where(doubtful, cells(fit.spare), cells(lower))
        _invert(fit)
    return count


@inlined
def terms_at(model: LagModel, order: Lanes) -> Lanes:
    terms = splat(0.0)
    for j in range(regressor_count(model)):
        terms += where(order >= model.columns[j, ORDER], 1.0, 0.0)
    return terms


@inlined
def lag_rank(model: LagModel, fit: LagFit) -> Lanes:
    rank = splat(0.0)
    for j in range(regressor_count(model)):
        rank += where(fit.lower[j, j] != 0.0, 1.0, 0.0)
    return rank


@inlined
def lag_flags(model: LagModel, order: Lanes, count: Lanes, invalid: Mask, fit: LagFit) -> Integers:
    """The status bits of a factored model."""
    terms = terms_at(model, order)
    rank = lag_rank(model, fit)
    perfect = no_lanes()
    for j in range(regressor_count(model), model.columns.size):
        perfect |= fit.lower[j, j] == 0.0
    flags = choose(count <= rank, NO_RESIDUAL_DF, choose(perfect, PERFECT_FIT, 0))
    flags |= choose(rank < terms, ALIASED, 0)
    flags = choose(count < maximum(terms, 1.0), TOO_FEW_ROWS, flags)
    return choose(invalid, INVALID_DATA, flags)


@inlined
def true_entry(lower: Triangle, j: int, k: int) -> Lanes:
    """L[j, k], whose diagonal is kept as reciprocals."""
    if j != k:
        return lower[j, k]
    return where(lower[j, j] != 0.0, 1.0 / lower[j, j], 0.0)


@inlined
def residual_product(lower: Triangle, first: int, j: int, k: int) -> Lanes:
    """Of the columns j ≥ k, once each is regressed on those before `first`."""
    total = splat(0.0)
    for i in range(first, k + 1):
        inner = true_entry(lower, j, i) * true_entry(lower, k, i)
        total += where(lower[i, i] != 0.0, inner, 0.0)
    return total


@inlined
def solve_lags(model: LagModel, response: int, fit: LagFit, coef: Vector) -> None:
    """The standardised coefficients of the response with this number. A dropped column has 0."""
    terms = regressor_count(model)
    copy(part(fit.lower[terms + response], 0, terms), coef)
    solve_upper(fit.lower, coef, terms)


@inlined
def unit_variance(model: LagModel, j: int, fit: LagFit) -> Lanes:
    """(ZᵀZ)⁻¹ⱼⱼ, for the standardised regressors Z."""
    total = splat(0.0)
    for i in range(j, regressor_count(model)):
        total = fma(fit.inverse[i, j], fit.inverse[i, j], total)
    return total


@inlined
def _log_determinant(model: LagModel, first: int, fit: LagFit) -> Lanes:
    """Of the products of the responses' residuals on the columns before `first`."""
    terms = regressor_count(model)
    products = fit.spare
    total = splat(0.0)
    for j in range(model.responses):
        for k in range(j + 1):
            products[j, k] = residual_product(fit.lower, first, terms + j, terms + k)
        # What is left of a perfect fit is taken as its rounding noise, so that orders tie.
        noise = fit.tolerance[terms + j]
        pivot = eliminate(products, products[j], j)
        pivot = where(fit.lower[terms + j, terms + j] == 0.0, maximum(pivot, noise * noise), pivot)
        products[j, j] = 1.0 / sqrt(pivot)
        total += log(pivot)
    return total


@kernel
def choose_order(
    model: LagModel, channels: Channels, rows: int, most: Lanes, criterion: int, fit: LagFit
) -> Lanes:
    """The order from 0 to `most` with the least log det Σ + c·(coefficients) / n.

    c is 2 for `AKAIKE` and log n for `SCHWARZ`. All are fitted to the n rows that `most` can use,
    which is lowered if it would leave fewer spare rows than responses. The model's regressors must
    be listed by rising order.
    """
    columns = model.columns
    terms = regressor_count(model)
    while True:
        spare = select_order(most, rows, fit) - terms_at(model, most)
        crowded = (spare < model.responses) & (most > 0.0)
        if not any_lane(crowded):
            break
        most = where(crowded, most - 1.0, most)
    count = factor_lags(model, channels, rows, most, fit)
    penalty = (splat(2.0) if criterion == AKAIKE else log(count)) * model.responses / count
    best = splat(0.0)
    least = splat(INF)
    first = 0
    for order in range(int(lane_max(most)[0]) + 1):
        while first < terms and columns[first, ORDER] <= order:
            first += 1
        value = fma(penalty, first, _log_determinant(model, first, fit))
        better = (value < least) & (most >= order)
        best = where(better, order, best)
        least = where(better, value, least)
    return best
