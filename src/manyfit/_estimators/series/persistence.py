"""How far a fit is from a unit root, which decides the bias of least squares.

Let ρ be the sum of the lags' coefficients, and τ = |ρ − 1| / stderr its *distance* from a unit
root. The bias of an autoregression is nearly all in ρ, and reaches the other terms as far as they
are correlated with it. With r trend terms it is −(r + 1)(1 + ρ) / n near a unit root (Kendall,
Biometrika 41, 1954; Shaman and Stine, JASA 83, 1988), which is (r + 1) / τ standard errors. So the
estimated τ² exceeds the true one by an *excess* of 2(r + 1). Taking that off, down to zero, bounds
the bias as the Dickey–Fuller distribution does, much as in the estimator of Roy and Fuller (Journal
of Business and Economic Statistics 19, 2001).

For k series, Π = ΣAⱼ − I takes the place of ρ − 1. The singular values of its standardised estimate
are the distances of k independent *modes*. Each other mode adds at most 1 to r (Pope, Journal of
Time Series Analysis 11, 1990), and a regressor of autocorrelation γ adds (1 − ρ)γ / (1 − ργ).
"""

from ..._jit.decorators import entry, inlined, kernel
from ..._jit.lanes import (
    WIDTH,
    Integers,
    Lanes,
    any_lane,
    fma,
    maximum,
    minimum,
    splat,
    sqrt,
    where,
)
from ..._jit.memory import load_cells, load_rows, next_eight, store_cells, store_rows
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Matrix,
    Table,
    Vector,
    add_multiple,
    as_triangle,
    cells,
    dot,
    fill,
    new_matrix,
    new_vector,
    overdrawn,
    part,
    rescale,
)
from ..._kernels.linalg.triangular import multiply_upper, solve_lower
from ..._kernels.series.channels import FIRST_DATA_CHANNEL, Channels, lagged
from ..._kernels.series.lag_fit import LagFit, LagModel, regressor_count
from ..._kernels.series.lag_products import CHANNEL
from .ends import series_channel
from .solution import DEPENDENT_SHARE, Equations, from_zero

# A fit's row of modes has the excess; then for each mode its distance, a number for each series and
# one for each regressor. The outer product of those two is how far the coefficients move as that
# distance shrinks by 1.
EXCESS = 0
FIRST_MODE = 1
_SWEEPS = 30  # Jacobi's method needs fewer than ten
_ORTHOGONAL = 1e-14  # a cosine that is rounding
_ROOT_TOLERANCE = 1e-13
_MOST_STEPS = 100  # each at least halves a root's bracket


@inlined
def mode_width(series: int, terms: int) -> int:
    return 1 + series + terms


@inlined
def new_modes(arena: Arena, model: LagModel) -> Matrix:
    """A row for each mode: its row of the standardised Π, of Π, and of the whitened contrasts."""
    return new_matrix(arena, model.responses, 2 * model.responses + regressor_count(model))


@inlined
def _sum_lags(model: LagModel, fit: LagFit, equations: Equations, modes: Matrix) -> None:
    """Row l is for the sum of series l's lags."""
    series = model.responses
    terms = regressor_count(model)
    for source in range(series):
        row = modes[source]
        fill(row, 0.0)
        row[series + source] = -1.0
        for j in range(terms):
            if model.columns[j, CHANNEL] == series_channel(model, source):
                for i in range(series):
                    row[series + i] += equations.coef[i, j]
                for a in range(j, terms):
                    row[2 * series + a] += fit.inverse[a, j]


@inlined
def _standardise(series: int, equations: Equations, modes: Matrix) -> None:
    """Gram–Schmidt makes the sums' estimates independent, and Σ's root does so for the errors."""
    for source in range(series):
        row = modes[source]
        contrast = part(row, 2 * series, row.size)
        whole = dot(contrast, contrast, contrast.size)
        for earlier in range(source):
            other = part(modes[earlier], 2 * series, row.size)
            add_multiple(-dot(contrast, other, other.size), modes[earlier], row, row.size)
        left = dot(contrast, contrast, contrast.size)
        rescale(where(left > DEPENDENT_SHARE * whole, 1.0 / sqrt(left), 0.0), row)
        for i in range(series):
            row[i] = row[2 * series - 1 - i]  # reversed, as the root is
        solve_lower(equations.root, row, row, series)


@inlined
def _rotate(series: int, one: Vector, other: Vector) -> bool:
    """One step of Jacobi's one-sided method. Returns whether any lane turned."""
    first = dot(one, one, series)
    second = dot(other, other, series)
    product = dot(one, other, series)
    turns = abs(product) > _ORTHOGONAL * sqrt(first * second)
    ratio = (second - first) / (2.0 * product)
    tangent = where(ratio < 0.0, -1.0, 1.0) / (abs(ratio) + sqrt(fma(ratio, ratio, 1.0)))
    tangent = where(turns, tangent, 0.0)
    cosine = 1.0 / sqrt(fma(tangent, tangent, 1.0))
    for j in range(one.size):
        kept = one[j]
        one[j] = cosine * fma(-tangent, other[j], kept)
        other[j] = cosine * fma(tangent, kept, other[j])
    return any_lane(turns)


@inlined
def _separate(series: int, modes: Matrix) -> None:
    for _ in range(_SWEEPS):
        turned = False
        for a in range(series):
            for b in range(a):
                turned |= _rotate(series, modes[b], modes[a])
        if not turned:
            break


@inlined
def _excess(
    model: LagModel, channels: Channels, rows: int, count: Lanes, fit: LagFit, modes: Matrix
) -> Lanes:
    """`modes` are as `_sum_lags` leaves them."""
    series = model.responses
    rho = splat(0.0)
    for i in range(series):
        rho = maximum(rho, modes[i, series + i] + 1.0)
    rho = minimum(rho, 1.0 - 1.0 / count)
    total = splat(series)
    for j in range(regressor_count(model)):
        c = model.columns[j, CHANNEL]
        if c < FIRST_DATA_CHANNEL:
            total += 1.0
        elif c < series_channel(model, 0):
            product = dot(lagged(channels, c, 0, rows), lagged(channels, c, 1, rows), rows)
            gamma = maximum(splat(0.0), product / fit.units.squares[c])
            total += where(fit.lower[j, j] != 0.0, (1.0 - rho) * gamma / (1.0 - rho * gamma), 0.0)
    return 2.0 * total


@kernel
def store_modes(
    model: LagModel,
    channels: Channels,
    rows: int,
    count: Lanes,
    fit: LagFit,
    equations: Equations,
    modes: Matrix,
    fits: Integers,
    table: Table,
) -> None:
    series = model.responses
    terms = regressor_count(model)
    _sum_lags(model, fit, equations, modes)
    store_cells(table, fits, EXCESS, _excess(model, channels, rows, count, fit, modes))
    _standardise(series, equations, modes)
    _separate(series, modes)
    for mode in range(series):
        row = modes[mode]
        distance = sqrt(dot(row, row, series))
        row[series - 1] = distance
        for i in range(series):
            unit = distance * fit.units.scales[series_channel(model, i)]
            row[series + i] = where(distance > 0.0, -row[series + i] / unit, 0.0)
        moves = part(row, 2 * series, row.size)
        multiply_upper(as_triangle(cells(fit.inverse), terms), moves, moves)
        from_zero(model, fit, moves)
        for j in range(terms):
            moves[j] *= fit.units.scales[model.columns[j, CHANNEL]]
        start = FIRST_MODE + mode * mode_width(series, terms)
        store_rows(table, fits, start, part(row, series - 1, row.size))


@inlined
def without_excess(distance: Lanes, excess: Lanes) -> Lanes:
    """The distance at which one would expect to estimate this one."""
    distance = maximum(distance, 0.0)
    return sqrt(maximum(fma(distance, distance, -excess), 0.0))


@inlined
def _greatest_bias(root: Lanes, loadings: Vector, distances: Vector, excess: Lanes) -> Lanes:
    """In standard errors, towards the side of a contrast that its positive loadings favour.

    Where the contrast is `root` errors from its estimate, a distance is its loading times that much
    less than its own estimate, and the bias is the one that goes with that smaller distance.
    """
    total = splat(0.0)
    for mode in range(distances.size):
        loading = maximum(loadings[mode], 0.0)
        distance = maximum(fma(-root, loading, distances[mode]), sqrt(excess))
        total = fma(loading, excess / (distance + without_excess(distance, excess)), total)
    return total


@inlined
def _root_of(wald: Lanes, loadings: Vector, distances: Vector, excess: Lanes) -> Lanes:
    """The root that with its bias makes up `wald`, or 0 if the bias alone would.

    The bias rises with the root, so the answer lies between any guess and `wald` less its bias.
    """
    low = splat(0.0)
    high = guess = wald
    for _ in range(_MOST_STEPS):
        is_open = high - low > _ROOT_TOLERANCE * wald
        if not any_lane(is_open):
            break
        other = maximum(wald - _greatest_bias(guess, loadings, distances, excess), 0.0)
        low = where(is_open, maximum(low, minimum(guess, other)), low)
        high = where(is_open, minimum(high, maximum(guess, other)), high)
        guess = 0.5 * (low + high)
    return guess


@entry
def allow_for_bias(
    arena: Arena,
    given: Table,
    loadings: Table,
    distances: Table,
    inverse: bool,
    first: int,
    stop: int,
    found: Table,
) -> int:
    """From Wald's statistics to signed roots, or back if `inverse`, with a row for each fit.

    `loadings` are as (contrast, mode): the errors that a contrast gains as a distance grows by 1.
    `distances` has the excess, and then each mode's distance.
    """
    modes = distances.width - 1
    own = new_vector(arena, modes)
    apart = new_vector(arena, modes)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    for position in range(first, stop, WIDTH):
        fits = next_eight(position, stop)
        excess = load_cells(distances, fits, 0)
        load_rows(distances, fits, 1, apart)
        for j in range(given.width):
            value = load_cells(given, fits, j)
            sign = where(value < 0.0, -1.0, 1.0)
            load_rows(loadings, fits, j * modes, own)
            rescale(sign, own)
            if inverse:
                size = abs(value) + _greatest_bias(abs(value), own, apart, excess)
            else:
                size = _root_of(abs(value), own, apart, excess)
            store_cells(found, fits, j, sign * size)
    return 0
