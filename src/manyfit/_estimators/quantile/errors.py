"""A quantile fit's covariance, the sandwich q(1 − q)·J⁻¹MJ⁻¹ with M = Σw²zzᵀ and J = Σw·f·zzᵀ.

Each row's density f at the fit is the product of four estimates, from the steadiest to the least:

1. the spacing of all the residuals about zero (`sparsity.py`);
2. their scale as a linear function of x (`local_scale.py`);
3. the scale's remaining trend with weight and leverage (`_standardise_residuals`);
4. which rows lie near the fit (`_weigh_by_density`).

The first is common to all rows, so it comes out of J, as τ = √(q(1 − q)) / f. In full,

    covariance = (F·τ)²·(J⁻¹MJ⁻¹ + (E − 1)·(M₀₀ / J₀₀²)·e₀e₀ᵀ)

F and E widen a thin tail's errors (`thin_tail_factors`). Coordinate 0 of the basis is the fit's
height at the weighted mean of x, whose variance is M₀₀ / J₀₀²; with no intercept it is not used.
In τ, q is no further out than the rows can show, and τ has a floor if y is on a lattice.
Weights that depend on the noise change M, and the q at which f is sought (`sampling.py`).

The degrees of freedom are those of the first two, less what `tail_df` takes. The constants
that are called tuned have no source: they were set by simulation, to hold the tests' levels
(benchmarks/calibration.py).
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, Mask, any_lane, fma, maximum, minimum, splat, sqrt, where
from ..._jit.views import Triangle, cells, copy, fill
from ..._kernels.batch.problems import lane_total
from ..._kernels.linalg.triangular import add_square
from ..._kernels.math.elementary import INF, exp, log
from ..._kernels.math.ranks import order_statistic
from ..._kernels.refit.leverage import squared_length
from ..._kernels.refit.resident import RESIDUAL, WEIGHT, Resident, solve_weighted
from .local_scale import LOCAL_SCALE, fit_local_scale
from .sampling import (
    LOG_WEIGHT,
    judge_sampling,
    rescaling,
    uninformative,
    weigh_by_side,
    weight_at_fit,
)
from .sparsity import (
    TIE_ROUNDING,
    Counts,
    clip,
    logit_span,
    tail_df,
    thin_tail_factors,
    window_ranks,
)
from .workspace import (
    DUAL_STEP,
    ROOT_WEIGHT,
    SCRATCH,
    SLACK,
    Workspace,
    factor_rows,
    is_off_fit,
    is_present,
    lane_greatest,
)

_LOG_LEVERAGE = SLACK
_INVERSE_SCALE = DUAL_STEP  # estimates 2 and 3 together
_STANDARDISED = SCRATCH  # the residual times that, and infinity for an absent row

_MEDIAN_GUESS = 0.9  # in units of the mean residual; it only starts a search
_NEGLIGIBLE = 1e-6  # of the mean weight and the mean leverage, as in a kernel's far tail

# Tuned.
_INFORMATIVE = 8.0  # a residual tells of the noise only within this factor of the median one
_FEWEST_TAIL_ROWS = 0.75  # expected beyond the fit: with fewer it is the rows' envelope
_ROWS_PER_TERM = 5.0  # near the fit, for their pattern to count half
_TREND_RIDGE = 3.0  # shrinks the powers of weight and leverage towards 0
_MOST_WEIGHT_POWER = 1.0
_MOST_LEVERAGE_POWER = 0.5
_LEAST_LOG_LEVERAGE = -2.0  # about the mean, so that rows of hardly any do not decide the trend
_LATTICE_SHARE = 0.3  # of the lattice's step: the least error of a fit that has ties
_LATTICE_ROWS = 1000.0  # beyond this many rows, that least error falls as 1/√n


class Sandwich(NamedTuple):
    score_factor: Triangle  # of M, with its reciprocal diagonal
    covariance: Triangle  # J⁻¹MJ⁻¹ in the basis, without the common scale


class _Residuals(NamedTuple):
    below: Lanes  # how many rows are under the fit
    on: Lanes
    typical: Lanes  # the median size of those that are not 0
    least: Lanes  # and the least


@inlined
def _drop_negligible_rows(rows: Resident, count: Lanes) -> tuple[Lanes, Lanes]:
    """Make absent those that cannot move the fit. Returns the count left, and the mean weight."""
    data = rows.data
    weight = splat(0.0)
    leverage = splat(0.0)
    for i in range(data.width):
        data[SCRATCH, i] = where(
            is_present(rows, i), squared_length(rows, i) / data[WEIGHT, i], 0.0
        )
        weight += data[WEIGHT, i]
        leverage += data[SCRATCH, i]
    mean_weight = lane_total(rows.spread, weight) / count
    mean_leverage = lane_total(rows.spread, leverage) / count
    dropped = splat(0.0)
    for i in range(data.width):
        negligible = is_present(rows, i) & (data[WEIGHT, i] < _NEGLIGIBLE * mean_weight)
        negligible &= data[SCRATCH, i] < _NEGLIGIBLE * mean_leverage
        data[WEIGHT, i] = where(negligible, 0.0, data[WEIGHT, i])
        data[RESIDUAL, i] = where(negligible, 0.0, data[RESIDUAL, i])
        dropped += where(negligible, 1.0, 0.0)
    return count - lane_total(rows.spread, dropped), mean_weight


@inlined
def _unweight_residuals(
    rows: Resident, count: Lanes, mean_weight: Lanes, active: Mask
) -> _Residuals:
    """Take the weights out of them, make those on the fit exactly 0, and summarise them."""
    data = rows.data
    below = splat(0.0)
    off = splat(0.0)
    least = splat(INF)
    for i in range(data.width):
        off_fit = is_off_fit(rows, i, mean_weight)
        residual = data[RESIDUAL, i] = where(off_fit, data[RESIDUAL, i] / data[WEIGHT, i], 0.0)
        data[SCRATCH, i] = where(off_fit, abs(residual), INF)
        below += where(residual < 0.0, 1.0, 0.0)
        off += where(off_fit, 1.0, 0.0)
        least = minimum(least, data[SCRATCH, i])
    off = lane_total(rows.spread, off)
    least = -lane_greatest(rows, -least)
    active &= off > 0.0
    middle = 0.5 * (off - 1.0)
    typical = order_statistic(data[SCRATCH], off, middle, _MEDIAN_GUESS, active, rows.spread)
    return _Residuals(lane_total(rows.spread, below), count - off, typical, least)


@inlined
def _measure_leverages(rows: Resident, count: Lanes, rank: Lanes) -> Lanes:
    """Fill LOG_WEIGHT, and _LOG_LEVERAGE with log |z|², which leaves the weight out.

    Returns the count of equal rows that would be as informative: (Σ|wz|²)² / Σ|wz|⁴, times
    1 + 1/rank since even normal regressors have unequal leverages, and at most the true count.
    """
    data = rows.data
    total = splat(0.0)
    squares = splat(0.0)
    for i in range(data.width):
        influence = where(is_present(rows, i), squared_length(rows, i), 0.0)
        total += influence
        squares = fma(influence, influence, squares)
        data[LOG_WEIGHT, i] = log(data[WEIGHT, i])
        data[_LOG_LEVERAGE, i] = fma(-2.0, data[LOG_WEIGHT, i], log(influence))
    total = lane_total(rows.spread, total)
    return minimum(total * total / lane_total(rows.spread, squares) * (1.0 + 1.0 / rank), count)


@inlined
def _mean_logarithms(rows: Resident) -> tuple[Lanes, Lanes]:
    """Of weight and of leverage, over the rows off the fit, which get a 1 in SCRATCH."""
    data = rows.data
    count = splat(0.0)
    log_weight = splat(0.0)
    log_leverage = splat(0.0)
    for i in range(data.width):
        used = (data[RESIDUAL, i] != 0.0) & (data[_LOG_LEVERAGE, i] > -INF)
        data[SCRATCH, i] = where(used, 1.0, 0.0)
        count += data[SCRATCH, i]
        log_weight += where(used, data[LOG_WEIGHT, i], 0.0)
        log_leverage += where(used, data[_LOG_LEVERAGE, i], 0.0)
    count = maximum(lane_total(rows.spread, count), 1.0)
    log_weight = lane_total(rows.spread, log_weight)
    log_leverage = lane_total(rows.spread, log_leverage)
    return log_weight / count, log_leverage / count


@inlined
def _fit_powers(rows: Resident, typical: Lanes, trust: Lanes) -> tuple[Lanes, Lanes]:
    """The a and b of |residual| ∝ weightᵃ·leverageᵇ. Leaves those two logarithms centred.

    They are ridge regressions of r = log |residual|: on the log weight w, and then of what is left
    on the log leverage h. Only a rise with leverage is heeded. Informative weights go with the
    residuals themselves and not with their scale, so a is 0 as far as the trust in that goes.
    """
    data = rows.data
    mean_w, mean_h = _mean_logarithms(rows)
    ww = wh = hh = wr = hr = splat(0.0)
    for i in range(data.width):
        data[LOG_WEIGHT, i] = where(is_present(rows, i), data[LOG_WEIGHT, i] - mean_w, 0.0)
        data[_LOG_LEVERAGE, i] = maximum(data[_LOG_LEVERAGE, i] - mean_h, _LEAST_LOG_LEVERAGE)
        w = data[LOG_WEIGHT, i] * data[SCRATCH, i]
        h = where(data[SCRATCH, i] > 0.0, data[_LOG_LEVERAGE, i], 0.0)
        r = log(clip(abs(data[RESIDUAL, i]) / typical, 1.0 / _INFORMATIVE, _INFORMATIVE))
        ww = fma(w, w, ww)
        wh = fma(w, h, wh)
        hh = fma(h, h, hh)
        wr = fma(w, r, wr)
        hr = fma(h, r, hr)
    a = lane_total(rows.spread, wr) / (lane_total(rows.spread, ww) + _TREND_RIDGE)
    a = (1.0 - trust) * clip(a, -_MOST_WEIGHT_POWER, _MOST_WEIGHT_POWER)
    b = lane_total(rows.spread, fma(-a, wh, hr)) / (lane_total(rows.spread, hh) + _TREND_RIDGE)
    return a, clip(b, 0.0, _MOST_LEVERAGE_POWER)


@inlined
def _standardise_residuals(rows: Resident, typical: Lanes, trust: Lanes) -> None:
    """Divide them by their local scale, and by a power of the weight times one of the leverage."""
    data = rows.data
    for i in range(data.width):
        data[RESIDUAL, i] /= data[LOCAL_SCALE, i]
    weight_power, leverage_power = _fit_powers(rows, typical, trust)
    for i in range(data.width):
        trend = fma(weight_power, data[LOG_WEIGHT, i], leverage_power * data[_LOG_LEVERAGE, i])
        inverse = exp(-trend)
        data[_INVERSE_SCALE, i] = inverse / data[LOCAL_SCALE, i]
        data[_STANDARDISED, i] = where(is_present(rows, i), data[RESIDUAL, i] * inverse, INF)


@inlined
def _weigh_by_density(rows: Resident, low: Lanes, high: Lanes, counts: Counts) -> Lanes:
    """Fill ROOT_WEIGHT for J, from which residuals lie between `low` and `high`.

    That pattern is blended with an even one, which is worth `prior_rows`. Unless other rows tie
    with them, the fit's own zeros say nothing of where the noise is dense.

    Returns the weights' mean under that blend, over their plain mean.
    """
    data = rows.data
    has_ties = counts.on > counts.rank
    prior_rows = _ROWS_PER_TERM * counts.rank * counts.rows / counts.effective
    low *= 1.0 + TIE_ROUNDING
    high *= 1.0 + TIE_ROUNDING
    total = splat(0.0)
    near_weight = splat(0.0)
    weight = splat(0.0)
    for i in range(data.width):
        value = data[_STANDARDISED, i]
        near = (value >= low) & (value <= high) & (has_ties | (value != 0.0))
        data[ROOT_WEIGHT, i] = where(near, counts.rows, 0.0)
        total += data[ROOT_WEIGHT, i]
        near_weight += where(near, data[WEIGHT, i], 0.0)
        weight += data[WEIGHT, i]
    near_rows = lane_total(rows.spread, total) / counts.rows
    near_share = lane_total(rows.spread, near_weight) / lane_total(rows.spread, weight)
    to_mean_one = 1.0 / (near_rows + prior_rows)
    for i in range(data.width):
        density = to_mean_one * (data[ROOT_WEIGHT, i] + prior_rows) * data[_INVERSE_SCALE, i]
        data[ROOT_WEIGHT, i] = where(is_present(rows, i), sqrt(density / data[WEIGHT, i]), 0.0)
    return to_mean_one * fma(near_share, counts.rows, prior_rows)


@inlined
def factor_scores(space: Workspace, active: Mask, sandwich: Sandwich) -> None:
    """M, which has the ROOT_WEIGHTs."""
    factor_rows(space, active)
    copy(cells(space.solver.lower), cells(sandwich.score_factor))


@kernel
def multiply_out(space: Workspace, active: Mask, sandwich: Sandwich) -> None:
    """J⁻¹MJ⁻¹ = Σ (J⁻¹c)(J⁻¹c)ᵀ over the columns c of M's factor. J has the ROOT_WEIGHTs."""
    factor_rows(space, active)
    solver = space.solver
    column = space.step
    factor = sandwich.score_factor
    fill(cells(sandwich.covariance), 0.0)
    for k in range(factor.size):
        for j in range(factor.size):
            column[j] = factor[j, k] if j > k else splat(0.0)
        column[k] = 1.0 / factor[k, k]
        solve_weighted(solver, column)
        add_square(splat(1.0), column, sandwich.covariance)


@kernel
def estimate_errors(
    space: Workspace,
    q: Lanes,
    count: Lanes,
    rank: Lanes,
    weighted: bool,
    active: Mask,
    sandwich: Sandwich,
) -> tuple[Lanes, Lanes]:
    """Fill the sandwich. Returns its scale and degrees of freedom. Uses up the residuals.

    Rows that are `weighted` must have their sides marked.
    """
    rows = space.rows
    solver = space.solver
    count, mean_weight = _drop_negligible_rows(rows, count)
    residuals = _unweight_residuals(rows, count, mean_weight, active)
    typical = residuals.typical
    effective = _measure_leverages(rows, count, rank)
    counts = Counts(count, effective, rank, residuals.below, residuals.on)
    sampling = judge_sampling(space, q, typical, counts, active) if weighted else uninformative(q)
    share = sampling.share

    # With an intercept, a fit too far out is the envelope of the rows, and shows a wider tail.
    tail = minimum(share, 1.0 - share)
    has_intercept = space.model.inverse[0, 0] > 0.0
    seen_tail = where(has_intercept, clip(_FEWEST_TAIL_ROWS / effective, tail, 0.5), tail)
    seen_q = where(share < 0.5, seen_tail, 1.0 - seen_tail)

    scale_inverse_df = fit_local_scale(space, typical, tail, rank, active)
    _standardise_residuals(rows, typical, sampling.trust)

    # The common scale, √(q(1 − q)) / f. Counted among all rows, the upper rank passes the zeros.
    first, last = window_ranks(seen_q, counts)
    values = rows.data[_STANDARDISED]
    low = order_statistic(values, count, first - 1.0, -typical, active, rows.spread)
    high = order_statistic(values, count, last + rank - 2.0, typical, active, rows.spread)
    span, df = logit_span(first, last, counts)
    # An end that is a gross outlier says nothing of the density at the fit, so it is drawn in.
    distance = minimum(high, _INFORMATIVE * typical) - maximum(low, -(_INFORMATIVE * typical))
    scale = distance / (span * sqrt(seen_q * (1.0 - seen_q)))
    # A response on a lattice makes the fit jump by whole steps, which many rows barely prevent.
    lattice_scale = _LATTICE_SHARE * residuals.least * sqrt(minimum(count, _LATTICE_ROWS))
    scale = maximum(scale, where(residuals.on > rank, lattice_scale, 0.0))

    weigh_by_side(rows, q, sampling)
    factor_scores(space, active, sandwich)
    near_weight = _weigh_by_density(rows, low, high, counts)
    multiply_out(space, active, sandwich)
    if any_lane(sampling.trust > 0.0):
        excess = near_weight / weight_at_fit(rows, values, low, high, q, share, counts)
        scale *= rescaling(q, excess, sampling)

    scale_factor, height_factor = thin_tail_factors(tail, seen_tail, counts)
    # √M₀₀ / J₀₀, since both factors hold the reciprocals of their diagonals.
    height_error = solver.lower[0, 0] * solver.lower[0, 0] / sandwich.score_factor[0, 0]
    sandwich.covariance[0, 0] += (height_factor - 1.0) * height_error * height_error
    df = tail_df(tail, seen_tail, df / fma(df, scale_inverse_df, 1.0), counts)
    return scale_factor * scale, minimum(df, count - rank)
