"""The search for the visits' covariance: a start from the residuals, and Newton's method."""

from typing import NamedTuple

from ...._jit.decorators import inlined, kernel
from ...._jit.lanes import (
    Lanes,
    Mask,
    any_lane,
    fma,
    maximum,
    minimum,
    no_lanes,
    splat,
    sqrt,
    where,
)
from ...._jit.views import Ints, Triangle, add_multiple, cells, copy, copy_where, fill
from ...inference.model import Model
from ...linalg.qr import long_dot
from ...linalg.triangular import eliminate, factor_independent, solve_upper
from ...math.elementary import EPSILON, INF, log
from ...optimise.driver import ARRIVED, LEAST, STEPS, Goal, Newton, advance, start_newton
from ...refit.resident import Solver
from ..components import RESTRICTED
from .criterion import (
    EXPECTED,
    Sums,
    cancellation,
    find_criterion,
    find_curvature,
    find_slope,
    trace_with,
)
from .structures import (
    AR1,
    UNSTRUCTURED,
    ErrorCov,
    add_own_curvature,
    scale_parameter,
    set_covariance,
)
from .subjects import Subjects, over_subjects, response_at

# The least-squares residuals have a mean square of 1, which is the unit of these two.
_LEAST_SD = 1e-6  # of a visit, given the earlier ones. Below it the likelihood has no maximum
_LEAST_START = 1e-11  # a smaller variance is rounding, and is no guide
_DEPENDENT = 1e-6  # the share of its squares that an innovation must keep, to join a regression
_MOST_START = 0.9999  # of ρ
_UNMEASURED_START = 0.5  # of ρ, where no subject has two visits in a row
_ROUNDINGS = 16.0  # of the criterion for each row, in ε
_MOST_ROUNDING = 1e-4
# Added curvature, which holds a parameter of which the data say nothing. A subject gives about 1.
_RIDGE = 1e-5


class Repeated(NamedTuple):
    """A batch of fits."""

    subjects: Subjects
    cov: ErrorCov
    sums: Sums
    newton: Newton
    model: Model  # least squares, whose basis makes X orthonormal
    solver: Solver
    rows: Lanes
    max_iter: int
    stop: Ints


@inlined
def _start_unstructured(subjects: Subjects, root: Triangle, products: Triangle) -> None:
    """Regress each visit's residuals on the earlier visits' innovations, which gives its row of L.

    Under dropout that is nearly the optimum (Anderson 1957, Journal of the American Statistical
    Association 52, 200–203). A visit with too few subjects for it starts as uncorrelated.
    """
    innovations = subjects.row
    masked = subjects.square[0]
    for a in range(root.size):
        present = subjects.present[a]
        own = innovations[a]
        row = root[a]
        copy(response_at(subjects, subjects.given, a), own)
        for b in range(a + 1):
            for i in range(own.size):
                masked[i] = present[i] * innovations[b, i]
            for c in range(b + 1):
                products[b, c] = long_dot(masked, innovations[c], subjects.spread)
        count = over_subjects(subjects, present)
        factor_independent(products, products, a, _DEPENDENT, 0.0)
        plain = products[a, a] / count
        variance = eliminate(products, products[a], a) / (count - a)
        regressed = (count > a + 1.0) & (variance > _LEAST_START)
        for b in range(a):
            row[b] = where(regressed, products[a, b], 0.0)
        solve_upper(products, row, a)
        row[a] = sqrt(where(regressed, variance, where(plain > _LEAST_START, plain, 1.0)))
        for b in range(a):
            add_multiple(-row[b], innovations[b], own, own.size)
        for i in range(own.size):
            own[i] *= present[i] / row[a]


@inlined
def _start_autoregressive(subjects: Subjects, cov: ErrorCov, newton: Newton) -> None:
    """From the residuals' mean squares, and their correlation at neighbouring visits."""
    products = splat(0.0)
    squares = splat(0.0)
    for a in range(cov.root.size):
        own = response_at(subjects, subjects.given, a)
        variance = long_dot(own, own, subjects.spread) / over_subjects(
            subjects, subjects.present[a]
        )
        variance = where((variance > _LEAST_START) & (cov.structure != AR1), variance, 1.0)
        newton.trial[scale_parameter(cov, a)] = 0.5 * log(variance)
        cov.deviations[a] = sqrt(variance)
    both = subjects.row[0]
    for a in range(1, cov.root.size):
        later = response_at(subjects, subjects.given, a)
        earlier = response_at(subjects, subjects.given, a - 1)
        for i in range(both.size):
            u = later[i] / cov.deviations[a] * subjects.present[a - 1, i]
            v = earlier[i] / cov.deviations[a - 1] * subjects.present[a, i]
            both[i] = fma(u, u, v * v)
        squares += over_subjects(subjects, both)
        scale = cov.deviations[a] * cov.deviations[a - 1]
        products += 2.0 * long_dot(later, earlier, subjects.spread) / scale
    rho = where(squares > 0.0, products / squares, _UNMEASURED_START)
    rho = minimum(maximum(rho, -_MOST_START), _MOST_START)
    newton.trial[0] = 0.5 * log((1.0 + rho) / (1.0 - rho))


@inlined
def _hold_absent_visits(subjects: Subjects, newton: Newton) -> None:
    """So that no later visit comes to load on the innovation of one that nobody has."""
    region = newton.region
    cell = 0
    for a in range(subjects.present.size):
        attended = over_subjects(subjects, subjects.present[a]) > 0.0
        for b in range(a + 1):
            both = attended & (over_subjects(subjects, subjects.present[b]) > 0.0)
            region.highest[cell] = where(both, INF, 0.0)
            region.lowest[cell] = -region.highest[cell]
            cell += 1


@inlined
def choose_start(fits: Repeated) -> None:
    cov = fits.cov
    fill(fits.newton.trial, 0.0)
    if cov.structure == UNSTRUCTURED:
        _start_unstructured(fits.subjects, cov.anchor, cov.factor)
        _hold_absent_visits(fits.subjects, fits.newton)
    else:
        _start_autoregressive(fits.subjects, cov, fits.newton)


@kernel
def evaluate(fits: Repeated, mode: int) -> Lanes:
    """The criterion and its derivatives, at the optimiser's trial."""
    cov = fits.cov
    sums = fits.sums
    newton = fits.newton
    reml = (mode & RESTRICTED) != 0
    set_covariance(cov, newton)
    value = find_criterion(fits.subjects, cov.root, fits.model, fits.solver, sums, reml)
    find_slope(fits.subjects, sums, reml)
    for k in range(cov.directions.size):
        newton.gradient[k] = trace_with(sums.slope, cov.directions[k])
    find_curvature(fits.subjects, cov.directions, sums, mode, newton.hessian)
    if not mode & EXPECTED:
        add_own_curvature(cov, sums.slope, newton.hessian)
    return value


@inlined
def _is_singular(root: Triangle) -> Mask:
    singular = no_lanes()
    for a in range(root.size):
        singular |= root[a, a] < _LEAST_SD
    return singular


class Ending(NamedTuple):
    value: Lanes
    steps: Lanes
    settled: Mask


@kernel
def descend(fits: Repeated, live: Mask, reml: bool, tolerance: float) -> Ending:
    """From the optimiser's trial and the anchor, which both end at the best point."""
    newton = fits.newton
    cov = fits.cov
    start_newton(newton, sqrt(fits.rows), False)
    active = live
    singular = no_lanes()
    while any_lane(active) and not fits.stop[0]:
        value = evaluate(fits, RESTRICTED if reml else 0)
        for k in range(newton.trial.size):
            newton.hessian[k, k] += _RIDGE
        rounding = EPSILON * fma(fits.rows, _ROUNDINGS * cancellation(fits.sums), abs(value))
        rounding = where(rounding < _MOST_ROUNDING, rounding, _MOST_ROUNDING)
        steps = newton.state[STEPS]
        active = advance(
            newton, value, active, Goal(splat(tolerance), rounding, splat(1.0), fits.max_iter)
        )
        moved = newton.state[STEPS] > steps
        copy_where(moved, cells(cov.root), cells(cov.anchor))
        singular |= moved & _is_singular(cov.root)
        active &= ~singular
    copy(newton.region.point, newton.trial)
    state = newton.state
    return Ending(state[LEAST], state[STEPS], (state[ARRIVED] > 0.0) & ~singular)
