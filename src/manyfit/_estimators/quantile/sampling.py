"""Weights that depend on the noise, as do those which undo sampling by the outcome.

Other weights leave each row the chance q of lying below the fit. These are *informative*
(Pfeffermann and Sverchkov 1999): a row's chance depends on its weight, and the share of the rows
below is not q. The density must then be measured at that share, and a score's variance by the side
that its row is on. Both are noisy in a tail, so they are used as far as a test calls for them.

The test is n·R² on the log weight, less its regression on x: of each row's side, or of its bounded
residual if that gives more, as it does where the tail has few rows. Its root passes through a firm
threshold (Gao and Bruce 1997), which gives the *trust*, from 0 to 1.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, Mask, any_lane, fma, maximum, minimum, splat, sqrt, where
from ..._jit.views import Vector
from ..._kernels.batch.problems import lane_total
from ..._kernels.math.elementary import exp, log
from ..._kernels.refit.resident import RESIDUAL, WEIGHT, Resident
from .scores import BELOW
from .sparsity import TIE_ROUNDING, Counts, clip
from .workspace import (
    DUAL,
    DUAL_STEP,
    ROOT_WEIGHT,
    SCRATCH,
    Workspace,
    factor_rows,
    is_present,
    solve_step,
    step_on_rows,
)

LOG_WEIGHT = DUAL
_EXCESS = DUAL_STEP  # what a regression on x leaves of that

_SAME_WEIGHTS = 1e-10  # a smaller variance of their logarithms is rounding
# The root of the test, at each end of the threshold. These have no source.
_NO_TRUST, _FULL_TRUST = 1.5, 3.0
# A tail of so many rows gives the scores' variance to a tenth, and its sides then count half with
# no test. So the errors are right in large samples for any weights, whatever the test has missed.
_STEADY_TAIL = 100.0


class Sampling(NamedTuple):
    trust: Lanes
    share: Lanes  # of the rows that lie below the fit: q, moved by the trust to what is seen
    trust_in_sides: Lanes  # for the scores' variance


@inlined
def uninformative(q: Lanes) -> Sampling:
    return Sampling(splat(0.0), q, splat(0.0))


@inlined
def _mean_of(rows: Resident, values: Vector, count: Lanes) -> Lanes:
    total = splat(0.0)
    for i in range(values.size):
        total += where(is_present(rows, i), values[i], 0.0)
    return lane_total(rows.spread, total) / count


@inlined
def _centre_log_weights(rows: Resident, count: Lanes) -> Mask:
    """Into _EXCESS. Returns where they vary."""
    data = rows.data
    mean = _mean_of(rows, data[LOG_WEIGHT], count)
    squares = splat(0.0)
    for i in range(data.width):
        data[_EXCESS, i] = where(is_present(rows, i), data[LOG_WEIGHT, i] - mean, 0.0)
        squares = fma(data[_EXCESS, i], data[_EXCESS, i], squares)
    return lane_total(rows.spread, squares) > _SAME_WEIGHTS * count


@inlined
def _regress_log_weights(space: Workspace, active: Mask) -> None:
    """Take from _EXCESS its regression on x. The basis carries the weights, which divide out."""
    rows = space.rows
    data = rows.data
    for i in range(data.width):
        data[ROOT_WEIGHT, i] = where(is_present(rows, i), 1.0 / data[WEIGHT, i], 0.0)
        data[SCRATCH, i] = data[_EXCESS, i] * data[ROOT_WEIGHT, i]
    factor_rows(space, active)
    solve_step(rows, space.solver, space.step)
    step_on_rows(rows, space.step)
    for i in range(data.width):
        data[_EXCESS, i] -= data[SCRATCH, i] * data[ROOT_WEIGHT, i]


@kernel
def _root_of_test(rows: Resident, values: Vector) -> Lanes:
    """√(n·R²) of these u on the excess v. It leaves out the rows on the fit, which are heavy."""
    data = rows.data
    count = u = v = uu = uv = vv = splat(0.0)
    for i in range(data.width):
        off_fit = data[RESIDUAL, i] != 0.0
        value = where(off_fit, values[i], 0.0)
        excess = where(off_fit, data[_EXCESS, i], 0.0)
        count += where(off_fit, 1.0, 0.0)
        u += value
        v += excess
        uu = fma(value, value, uu)
        uv = fma(value, excess, uv)
        vv = fma(excess, excess, vv)
    count = lane_total(rows.spread, count)
    u = lane_total(rows.spread, u) / count
    v = lane_total(rows.spread, v) / count
    uu = lane_total(rows.spread, uu) / count - u * u
    uv = lane_total(rows.spread, uv) / count - u * v
    vv = lane_total(rows.spread, vv) / count - v * v
    return where(minimum(uu, vv) > _SAME_WEIGHTS, abs(uv) * sqrt(count / (uu * vv)), 0.0)


@kernel
def judge_sampling(
    space: Workspace, q: Lanes, typical: Lanes, counts: Counts, active: Mask
) -> Sampling:
    """From BELOW, LOG_WEIGHT, and residuals that are 0 on the fit and have this typical size."""
    rows = space.rows
    data = rows.data
    active &= _centre_log_weights(rows, counts.rows)
    if not any_lane(active):
        return uninformative(q)
    _regress_log_weights(space, active)
    for i in range(data.width):
        data[SCRATCH, i] = data[RESIDUAL, i] / (abs(data[RESIDUAL, i]) + typical)
    root = maximum(_root_of_test(rows, data[BELOW]), _root_of_test(rows, data[SCRATCH]))
    trust = where(active, clip((root - _NO_TRUST) / (_FULL_TRUST - _NO_TRUST), 0.0, 1.0), 0.0)
    share = where(active, fma(trust, _mean_of(rows, data[BELOW], counts.rows) - q, q), q)
    tail_rows = counts.effective * minimum(q, 1.0 - q)
    by_size = where(active, tail_rows / (tail_rows + _STEADY_TAIL), 0.0)
    return Sampling(trust, share, maximum(trust, by_size))


@inlined
def _span_of_window(
    rows: Resident, values: Vector, low: Lanes, high: Lanes, counts: Counts, weighted: bool
) -> Lanes:
    """The distance between the logits of its ends' shares. A row at an end is half inside, and the
    fit's own zeros count as one.
    """
    of_zero = where(counts.on > counts.rank, 1.0, 1.0 / counts.rank)
    slack = TIE_ROUNDING * (high - low)
    under = over = total = splat(0.0)
    for i in range(values.size):
        weight = rows.data[WEIGHT, i] if weighted else where(is_present(rows, i), 1.0, 0.0)
        weight *= where(values[i] == 0.0, of_zero, 1.0)
        under += where(values[i] < low - slack, weight, 0.0)
        under += where(values[i] <= low + slack, weight, 0.0)
        over += where(values[i] > high + slack, weight, 0.0)
        over += where(values[i] >= high - slack, weight, 0.0)
        total += weight
    twice_total = 2.0 * lane_total(rows.spread, total)
    under = lane_total(rows.spread, under) / twice_total
    over = lane_total(rows.spread, over) / twice_total
    return log((1.0 - under) * (1.0 - over) / (under * over))


@kernel
def weight_at_fit(
    rows: Resident, values: Vector, low: Lanes, high: Lanes, q: Lanes, share: Lanes, counts: Counts
) -> Lanes:
    """Over the mean weight: the population's density there, over the sample's.

    Each is taken on its own logit scale (`sparsity.py`), from the `values` between these ends.
    """
    population = q * (1.0 - q) * _span_of_window(rows, values, low, high, counts, True)
    sample = share * (1.0 - share) * _span_of_window(rows, values, low, high, counts, False)
    return population / sample


@inlined
def rescaling(q: Lanes, excess: Lanes, sampling: Sampling) -> Lanes:
    """The factor for a τ that was found at the share, and from a J whose weights are `excess` times
    `weight_at_fit`. The scores' variance goes by q itself.
    """
    share = sampling.share
    is_trusted = (sampling.trust > 0.0) & (excess > 0.0)
    of_density = where(is_trusted, exp(sampling.trust * log(excess)), 1.0)
    return of_density * sqrt(q * (1.0 - q) / (share * (1.0 - share)))


@inlined
def weigh_by_side(rows: Resident, q: Lanes, sampling: Sampling) -> None:
    """Fill ROOT_WEIGHT for M. With the chance π of lying below, the mean of (q − b)² is
    q(1 − q) + (1 − 2q)(π − q), and π − q is taken as the trust times b − q.
    """
    data = rows.data
    is_trusted = sampling.trust_in_sides > 0.0
    slope = sampling.trust_in_sides * (1.0 - 2.0 * q) / (q * (1.0 - q))
    for i in range(data.width):
        data[ROOT_WEIGHT, i] = where(is_trusted, sqrt(fma(slope, data[BELOW, i] - q, 1.0)), 1.0)
