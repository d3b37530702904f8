"""Further starts, for the two likelihoods that can have more than one peak.

They are the negative binomial's with its dispersion estimated, and Firth's logit. Each function
takes the first peak, and leaves the highest that it finds in the state. `best` is scratch.
"""

from ..._jit.decorators import inlined
from ..._jit.lanes import Lanes, any_lane, choose, fma, lane_max, maximum, splat, where
from ..._jit.views import Vector, as_floats, copy, copy_where, part, rescale
from ..._kernels.batch.problems import Problems
from ..._kernels.batch.results import BOUNDARY, POSTPONED
from ..._kernels.math.elementary import INF
from ..._kernels.refit.leverage import leverage_of
from ..._kernels.refit.newton import LOG_Y, ROOT, SCORE, Descent, Method, Progress
from ..._kernels.refit.resident import RESPONSE, WEIGHT, Resident
from .optimum import STOPPED, climb
from .statistics import saturated_loglik

_ROWS_FOR_ONE_PEAK = 20  # for each term
_HIGH_START = 4.0  # times 1 + the first dispersion: a start above any second peak
# The search from above is abandoned once it is back within this factor of the first dispersion, or
# once the dispersion adds less than this share to the variance of the largest count.
_SAME_PEAK = 1.5
_LEAST_EXCESS = 0.3
_HIGH_LEVERAGE = 0.2  # the most that Huber (1981) counts as safe
_FULL_LEVERAGE = 1.0 - 1e-6  # without such a row, the others would not identify the terms
_STEEPER = 4.0  # times the first peak's coefficients: a start beyond any second one
_CLEAR_GAIN = 1e-6  # in the loss: with less, it is the same peak
_LEVERAGE = SCORE  # the rows of the data that a finished logit leaves free
_OTHER_WEIGHT = LOG_Y


@inlined
def _largest(rows: Resident, values: Vector) -> Lanes:
    largest = splat(0.0)
    for i in range(values.size):
        largest = maximum(largest, values[i])
    return lane_max(largest) if rows.spread else largest


@inlined
def try_from_above(
    problems: Problems,
    method: Method,
    state: Descent,
    first: Progress,
    mean: Lanes,
    count: Lanes,
    best: Vector,
) -> Progress:
    """A few large counts can make a peak at a dispersion near zero, below the highest one."""
    rows = state.rows
    largest = _largest(rows, rows.data[RESPONSE])
    floor = maximum(_SAME_PEAK * first.dispersion, _LEAST_EXCESS / largest)
    doubtful = (first.dispersion * mean < 1.0) | (count < _ROWS_FOR_ONE_PEAK * best.size)
    doubtful &= state.live & ((first.flags & STOPPED) == 0) & (floor < INF)
    if not any_lane(doubtful):
        return first
    copy(state.coef, best)
    high = fma(_HIGH_START, first.dispersion, _HIGH_START)
    start = Progress(splat(INF), high, first.iterations, first.flags & ~BOUNDARY)
    second = climb(problems, method, state, doubtful, start, mean, floor)
    better = doubtful & (second.dispersion >= floor) & ((second.flags & STOPPED) == 0)
    if any_lane(better):
        no_table = as_floats(part(best, 0, 0))
        family = method.family.family
        new = saturated_loglik(family, rows, second.dispersion, no_table) - 0.5 * second.loss
        old = saturated_loglik(family, rows, first.dispersion, no_table) - 0.5 * first.loss
        better &= new > old
    copy_where(~better, best, state.coef)
    return Progress(
        where(better, second.loss, first.loss),
        where(better, second.dispersion, first.dispersion),
        second.iterations,
        choose(better, second.flags, first.flags | (second.flags & POSTPONED)),
    )


@inlined
def _swap_weights(rows: Resident) -> None:
    data = rows.data
    for i in range(data.width):
        data[WEIGHT, i], data[_OTHER_WEIGHT, i] = data[_OTHER_WEIGHT, i], data[WEIGHT, i]


@inlined
def try_further_out(
    problems: Problems, method: Method, state: Descent, first: Progress, mean: Lanes, best: Vector
) -> Progress:
    """Firth's penalty rewards the information of a row of high leverage. That can make a peak where
    the row is in doubt, below one where it is fitted. So start again from steeper slopes, and
    from the fit without that row.
    """
    rows = state.rows
    data = rows.data
    for i in range(data.width):
        data[_LEVERAGE, i] = leverage_of(rows, state.solver, i, data[ROOT, i], best)
    most = _largest(rows, data[_LEVERAGE])
    doubtful = (most > _HIGH_LEVERAGE) & state.live & ((first.flags & STOPPED) == 0)
    if not any_lane(doubtful):
        return first
    can_omit = doubtful & (most < _FULL_LEVERAGE)
    for i in range(data.width):
        omitted = can_omit & (data[_LEVERAGE, i] == most)
        data[_OTHER_WEIGHT, i] = where(omitted, 0.0, data[WEIGHT, i])
    copy(state.coef, best)
    loss, dispersion, iterations, flags = first
    start = Progress(splat(INF), dispersion, splat(0.0), flags)
    for without_row in (False, True):
        active = can_omit if without_row else doubtful
        if without_row:
            _swap_weights(rows)
            flags |= climb(problems, method, state, active, start, mean, 0.0).flags & POSTPONED
            _swap_weights(rows)
        else:
            rescale(_STEEPER, state.coef)
        other = climb(problems, method, state, active, start, mean, 0.0)
        better = active & ((other.flags & STOPPED) == 0) & (other.loss < loss - _CLEAR_GAIN)
        copy_where(better, state.coef, best)
        copy(best, state.coef)
        loss = where(better, other.loss, loss)
        iterations += other.iterations
        flags |= other.flags & POSTPONED
    return Progress(loss, dispersion, iterations, flags)
