"""The statistic of Kwiatkowski, Phillips, Schmidt and Shin (1992): ΣSₜ² / (n²·s²).

S are the partial sums of the residuals from the trend, and s² is their long-run variance by
Bartlett's kernel over l lags. That equals Σ(Sₜ − Sₜ₋ₗ₋₁)² / (n·(l + 1)), with S = 0 outside the
series, so its cost does not depend on l.

Gaps are closed up. A stationary series stays stationary without some of its values.
"""

from ..._jit.decorators import entry, inlined, kernel
from ..._jit.lanes import (
    WIDTH,
    Integers,
    Lanes,
    Mask,
    any_lane,
    fma,
    greatest,
    is_nan,
    maximum,
    minimum,
    splat,
    sqrt,
    to_integers,
    where,
)
from ..._jit.memory import own_element
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Vector,
    as_floats,
    dot,
    new_vector,
    overdrawn,
    part,
)
from ..._kernels.batch.pack import new_tile
from ..._kernels.batch.problems import Problems, Work, locate
from ..._kernels.math.elementary import exp, log
from ..._kernels.series.channels import (
    TREND_CHANNEL,
    count_periods,
    data_channels,
    lagged,
    load_channels,
    new_channels,
    response_channel,
)
from ..._kernels.series.lag_fit import LagModel, new_lag_fit
from .steps import (
    AUTOMATIC,
    Outcome,
    Outcomes,
    Search,
    bearable_lags,
    floor,
    regress_levels,
    store_outcome,
    too_few,
)

_BARTLETT_CONSTANT = 1.1447  # in the best bandwidth for that kernel (Newey and West, 1994)


@kernel
def _close_gaps(values: Vector, used: Vector) -> None:
    """Move each lane's values in the used rows to the front, and put zeros behind them."""
    cells = as_floats(values)
    marks = as_floats(used)
    for lane in range(WIDTH):
        filled = lane
        for cell in range(lane, cells.size, WIDTH):
            if marks[cell] > 0.0:
                cells[filled] = cells[cell]
                filled += WIDTH
        for cell in range(filled, cells.size, WIDTH):
            cells[cell] = 0.0


@inlined
def _centred_place(t: int, count: Lanes) -> Lanes:
    return where(count > t, t - (count - 1.0) / 2.0, 0.0)


@kernel
def _rotate_to_even_times(residuals: Vector, times: Vector, count: Lanes, uneven: Mask) -> None:
    """In the `uneven` lanes. The times are centred, and closed up like the residuals.

    Residuals from a line in uneven times have another null distribution, so they are given the
    least rotation that takes those times a to even ones b: e − (e·b)·(a + b) / (1 + a·b), for a
    and b of length 1. Independent normal errors then give just what they would without gaps.
    """
    a_unit = 1.0 / sqrt(dot(times, times, times.size))
    b_unit = 1.0 / sqrt(count * (count * count - 1.0) / 12.0)
    with_residuals = with_times = splat(0.0)
    for t in range(times.size):
        b = b_unit * _centred_place(t, count)
        with_residuals = fma(b, residuals[t], with_residuals)
        with_times = fma(b, a_unit * times[t], with_times)
    factor = with_residuals / (1.0 + with_times)
    for t in range(times.size):
        both = a_unit * times[t] + b_unit * _centred_place(t, count)
        residuals[t] = where(uneven, residuals[t] - factor * both, residuals[t])


@kernel
def _automatic_lags(residuals: Vector, count: Lanes) -> Lanes:
    """⌊1.1447·(n·s₁² / s₀²)^⅓⌋, where sₖ sums |j|ᵏ times the autocovariance at j over
    |j| < n^(2/9) (Hobijn, Franses and Ooms, 2004).
    """
    rows = residuals.size
    total = dot(residuals, residuals, rows)
    moment = splat(0.0)
    for lag in range(1, rows):
        within = count * count > float(lag) ** 9
        if not any_lane(within):
            break
        product = 2.0 * dot(residuals, part(residuals, lag, rows), rows - lag)
        total += where(within, product, 0.0)
        moment += where(within, lag * product, 0.0)
    ratio = moment / total
    lags = _BARTLETT_CONSTANT * exp(log(count * ratio * ratio) / 3.0)
    return where(is_nan(lags), 0.0, floor(minimum(lags, count)))


@kernel
def _statistic(residuals: Vector, count: Lanes, lags: Integers, sums: Vector) -> Lanes:
    """`sums` has one more row than the residuals."""
    rows = residuals.size
    total = squares = sums[0] = splat(0.0)
    for t in range(1, rows + 1):
        total = sums[t] = where(count > t, total + residuals[t - 1], 0.0)
        squares = fma(total, total, squares)
    windows = splat(0.0)
    for t in range(1, rows + greatest(lags) + 1):
        window = sums[min(t, rows)] - own_element(sums, minimum(t - 1 - lags, rows))
        windows = fma(window, window, windows)
    return squares / (count * windows)


@kernel
def _test_residuals(
    search: Search, residuals: Vector, count: Lanes, flags: Integers, sums: Vector
) -> Outcome:
    free = count - search.spent
    most = bearable_lags(search, free) if search.calibrated else count - 1.0
    lags = _automatic_lags(residuals, count) if search.lags == AUTOMATIC else splat(search.lags)
    short = most < (0.0 if search.lags == AUTOMATIC else float(search.lags))
    lags = minimum(lags, floor(maximum(most, 0.0)))
    stat = (lags + 1.0) * _statistic(residuals, count, to_integers(lags), sums)
    return Outcome(too_few(short, flags), stat, lags, lags, free)


@entry
def test_stationarity(
    arena: Arena,
    problems: Problems,
    work: Work,
    capacity: int,
    model: LagModel,
    search: Search,
    out: Outcomes,
) -> int:
    tile = new_tile(arena, problems)
    target = data_channels(problems)
    channels = new_channels(arena, target + 1, 0, capacity, False)
    fit = new_lag_fit(arena, model, channels)
    coef = new_vector(arena, model.columns.size)
    sums = new_vector(arena, capacity)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    for position in range(work.first, work.stop, WIDTH):
        batch = locate(problems, work, position, tile.places)
        rows = batch.longest
        load_channels(problems, batch, tile, channels)
        count_periods(channels, response_channel(problems), rows)
        times = lagged(channels, TREND_CHANNEL, 0, rows)
        span = splat(0.0)
        for t in range(rows):
            span = maximum(span, times[t])
        flags, count = regress_levels(model, channels, rows, fit, coef, target)

        residuals = lagged(channels, target, 0, rows)
        if any_lane(count < rows):
            _close_gaps(residuals, fit.used)
        if search.spent > 1 and any_lane(span > count):
            _close_gaps(times, fit.used)
            _rotate_to_even_times(residuals, times, count, span > count)
        outcome = _test_residuals(search, residuals, count, flags, sums)
        store_outcome(out, batch.fits, outcome, count, splat(search.spent))
    return 0
