"""Levenberg–Marquardt with bounds, on QR of the Jacobian."""

from typing import NamedTuple

from .curve_model import RESPONSE, ROOT, Curve, Points, differentiate, evaluate
from .elementary import INF
from .jit import inlined, kernel
from .lanes import Lanes, Mask, any_lane, fma, maximum, minimum, splat, sqrt, where
from .problems import Problems
from .qr import absorb, absorb_triangle, column_norm
from .triangular import solve_upper
from .views import (
    Arena,
    Matrix,
    Triangle,
    Vector,
    cells,
    columns_of,
    copy,
    dot,
    fill,
    new_matrix,
    new_triangle,
    part,
    submatrix,
)

# Bates and Watts' relative offset: the share of the residual's length that a full step would
# remove.
_OFFSET, _STALLED_OFFSET = 1e-9, 1e-5
_CENTRAL_OFFSET = 1e-3  # from here on, differences are central
NOISE = 4 * 2.0**-52  # of the response's length
_FIRST_DAMPING, _MOST_DAMPING = 1e-3, 1e30


class State(NamedTuple):
    parameters: Vector
    candidate: Vector
    step: Vector
    scales: Vector  # the largest length that each column of the Jacobian has had
    sizes: Vector  # of the parameters, for differences
    typical: Vector
    fitted: Matrix  # at the parameters, and at the candidate
    columns: Matrix  # the Jacobian and the residuals
    lower: Triangle  # of those columns
    fresh: Triangle
    damped: Triangle


@inlined
def new_state(arena: Arena, count: int, capacity: int) -> State:
    v = new_matrix(arena, 6, count)
    fitted = new_matrix(arena, 2, capacity)
    columns = new_matrix(arena, count + 1, capacity)
    lower = new_triangle(arena, count + 1)
    fresh = new_triangle(arena, count + 1)
    damped = new_triangle(arena, count + 1)
    return State(v[0], v[1], v[2], v[3], v[4], v[5], fitted, columns, lower, fresh, damped)


@inlined
def _rss(points: Points, fitted: Vector, rows: int) -> Lanes:
    total = splat(0.0)
    for i in range(rows):
        residual = where(
            points.data[ROOT, i] != 0.0,
            (points.data[RESPONSE, i] - fitted[i]) * points.data[ROOT, i],
            0.0,
        )
        total = fma(residual, residual, total)
    return total


@kernel
def _linearise(
    curve: Curve, points: Points, rows: int, size: Lanes, active: Mask, central: Mask, state: State
) -> None:
    """Factor the active lanes' weighted Jacobian and residuals."""
    count = state.step.size
    columns = columns_of(state.columns, 0, rows)
    fitted = part(state.fitted[0], 0, rows)
    differentiate(
        curve,
        points,
        state.parameters,
        fitted,
        state.sizes,
        active,
        central,
        submatrix(columns, 0, count, rows),
    )
    for i in range(rows):
        root, columns[count, i] = points.data[ROOT, i], points.data[RESPONSE, i] - fitted[i]
        for k in range(count + 1):
            columns[k, i] = where(active & (root != 0.0), columns[k, i] * root, 0.0)
    fill(cells(state.fresh), 0.0)
    absorb(state.fresh, columns, 0, count, False)
    for k in range(cells(state.lower).size):
        cells(state.lower)[k] = where(active, cells(state.fresh)[k], cells(state.lower)[k])
    for k in range(count):
        length, here = column_norm(state.lower, k), abs(state.parameters[k])
        state.scales[k] = maximum(state.scales[k], length)
        # A change that would move the curve by its own size, within what the parameter suggests.
        natural = minimum(maximum(size / length, 1e-6 * here), maximum(here, state.typical[k]))
        state.sizes[k] = where(active & (natural > 0.0), natural, state.sizes[k])


@kernel
def _solve(curve: Curve, damping: Lanes, state: State) -> Lanes:
    """The damped step, with a parameter held if it presses on a bound.

    Returns its undamped gain.
    """
    count, lower, damped = state.step.size, state.lower, state.damped
    copy(cells(lower), cells(damped))
    fill(cells(state.fresh), 0.0)
    for k in range(count):
        pull, here = dot(lower[k], lower[count], k + 1), state.parameters[k]
        held = ((here <= curve.bounds[0, k]) & (pull < 0.0)) | (
            (here >= curve.bounds[1, k]) & (pull > 0.0)
        )
        scale = where(state.scales[k] > 0.0, state.scales[k], 1.0)
        state.fresh[k, k] = scale * where(held, 1e30, sqrt(damping))
    absorb_triangle(damped, state.fresh)
    for k in range(count):
        damped[k, k], state.step[k] = 1.0 / damped[k, k], damped[count, k]
    gain = dot(state.step, state.step, count)
    solve_upper(damped, state.step, count)
    return gain


@inlined
def _take_step(curve: Curve, state: State) -> Lanes:
    """Set the candidate, within the bounds. Returns the gain that the linear model predicts."""
    count, predicted = state.step.size, splat(0.0)
    for k in range(count):
        state.candidate[k] = minimum(
            maximum(state.parameters[k] + state.step[k], curve.bounds[0, k]), curve.bounds[1, k]
        )
    for k in range(count):
        moved = splat(0.0)
        for j in range(k, count):
            moved = fma(state.lower[j, k], state.candidate[j] - state.parameters[j], moved)
        predicted = fma(moved, 2.0 * state.lower[count, k] - moved, predicted)
    return predicted


@kernel
def minimise(
    problems: Problems,
    curve: Curve,
    points: Points,
    rows: int,
    size: Lanes,
    max_iter: int,
    active: Mask,
    state: State,
) -> tuple[Lanes, Lanes, Mask]:
    """Returns the residual sum of squares, the iterations, and where they converged."""
    evaluate(curve, points, state.parameters, active, state.fitted[0])
    rss, iterations, offset = _rss(points, state.fitted[0], rows), splat(0.0), splat(INF)
    active &= rss < INF
    moved = active
    central = active & (curve.jacobian != 0)
    converged = rss < 0.0
    floor = (NOISE * size) * (NOISE * size)
    damping, growth = splat(_FIRST_DAMPING), splat(2.0)
    while any_lane(active) and not problems.stop[0]:
        last = offset
        if any_lane(moved):
            _linearise(curve, points, rows, size, moved, central, state)
            offset = where(moved, _solve(curve, 0.0, state), offset)
        # Near the end the sum of squares cannot see a gain, and the offset has to judge.
        close = offset <= fma(_STALLED_OFFSET**2, rss, 1e4 * floor)
        stalled = (moved & (offset > 0.99 * last) & (offset <= fma(1e-13, rss, floor))) | (
            damping > _MOST_DAMPING
        )
        converged |= (
            active & central & ((offset <= fma(_OFFSET**2, rss, floor)) | (close & stalled))
        )
        sharpen = (
            active & ~central & (stalled | (offset <= fma(_CENTRAL_OFFSET**2, rss, 1e4 * floor)))
        )
        active &= ~converged & (iterations < max_iter) & ~(central & (damping > _MOST_DAMPING))
        central, offset = central | sharpen, where(sharpen, INF, offset)
        damping = where(sharpen & stalled, _FIRST_DAMPING, damping)
        _solve(curve, damping, state)
        predicted = _take_step(curve, state)
        evaluate(curve, points, state.candidate, active, state.fitted[1])
        trial = _rss(points, state.fitted[1], rows)
        unseen = abs(predicted) <= fma(1e-14, rss, NOISE * size * sqrt(rss))
        better = active & (
            (trial < rss)
            | (unseen & close & (trial <= fma(1e-12, rss, rss) + NOISE * size * sqrt(rss)))
        )
        excess = where(unseen, 1.0, 2.0 * (rss - trial) / predicted - 1.0)
        damping *= where(better, maximum(1.0 - excess * excess * excess, 0.1), growth)
        damping = where(active, damping, 1.0)
        growth = where(better, 2.0, 2.0 * growth)
        rss = where(better, trial, rss)
        iterations, moved = iterations + where(better, 1.0, 0.0), better | (sharpen & active)
        for k in range(state.step.size):
            state.parameters[k] = where(better, state.candidate[k], state.parameters[k])
        for i in range(rows):
            state.fitted[0, i] = where(better, state.fitted[1, i], state.fitted[0, i])
    return rss, iterations, converged
