"""Finds the least deviance of a traced likelihood: Newton's method from each of its starts.

A robust curve's last parameter is its scale, which is not maximised. It alternates with the
descents instead, and is reset each time to the residuals' median size. Such a model has one start.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import (
    Integers,
    Lanes,
    Mask,
    any_lane,
    fma,
    is_nan,
    maximum,
    minimum,
    splat,
    splat_int,
    where,
)
from ..._jit.memory import load_rows
from ..._jit.views import (
    Arena,
    Table,
    Triangle,
    Vector,
    cells,
    copy,
    copy_where,
    dot,
    fill,
    new_vector,
    part,
)
from ..batch.problems import lane_total
from ..interpreter.program import Machine, result
from ..math.elementary import INF, NAN, exp, log
from ..math.mad import MAD_OF_NORMAL
from ..math.ranks import order_statistic
from ..optimise.driver import ARRIVED, LEAST, Goal, Newton, advance, new_newton, start_newton
from ..optimise.trust import take_step
from .rows import RowCounts
from .sums import (
    BASIS_COLUMN,
    NO_COLUMN,
    Likelihood,
    Workspace,
    evaluate_trial,
    run_chunk,
    set_shared,
)

_SAME_SCALE = 1e-7  # a smaller relative change ends the rescaling
_LONGEST_RESCALING = 1.0  # in the scale's logarithm
_MOST_DOUBLINGS = 30  # enough to make the least change that long
_TOO_SMALL, _TOO_LARGE = range(2)
# These two are in units of `deviance_unit`.
_SAME_PEAK = 1e-7  # deviances that differ by less are one optimum, reached twice
_HIGHER_GROUND = 1e-3  # a descent that stops this far below an optimum shows it to be local
# The rounding of a sum of squares, and of a deviance, as shares of their rows' absolute values.
_SQUARES_ROUNDING = 1e-13
_DEVIANCE_ROUNDING = 2e-15
# A wild trial must not widen that, so its sum is capped by so many times the least deviance, plus
# so much for each unit of weight.
_CAP_PER_DEVIANCE = 4.0
_CAP_PER_WEIGHT = 100.0
_LAST_STEP_LOSS = 1e-10  # the share of those absolute values by which a last step may do worse
# A parameter is on a bound if the gap is within these shares of the deviance and of the largest.
_UNSEEN = 1e-20
_TOUCHING = 1e-9


class Search(NamedTuple):
    current: Newton  # from one start
    best: Newton  # over the starts so far
    aliased: Vector  # 1 for such a parameter
    residual_sizes: Vector  # one for each row, if the model rescales
    bracket: Vector  # a scale that was too small and one that was too large, or NaN


class End(NamedTuple):
    """Of a descent."""

    deviance: Lanes
    converged: Mask


@inlined
def new_search(arena: Arena, parameters: int, residuals: int) -> Search:
    return Search(
        new_newton(arena, parameters, True),
        new_newton(arena, parameters, True),
        new_vector(arena, parameters),
        new_vector(arena, residuals),
        new_vector(arena, 2),
    )


@inlined
def compute_starts(
    model: Likelihood,
    space: Workspace,
    starts: Machine,
    given: Table,
    fits: Integers,
    scratch: Vector,
) -> None:
    """`given` holds the parameters that they are made from: no row, one, or one for each fit."""
    if given.size:
        load_rows(given, fits if given.size > 1 else splat_int(0), 0, scratch)
    set_shared(model, space, starts, scratch)


@inlined
def set_start(
    model: Likelihood,
    starts: Machine,
    number: int,
    basis: Triangle,
    aliased: Vector,
    newton: Newton,
) -> None:
    """Set the trial to the start of this number, and set its bounds.

    A parameter that is aliased, or that starts at ∞, is held at zero. One whose bounds are NaN is
    held at its start.
    """
    size = newton.trial.size
    for p in range(size):
        output = result(starts, number * size + p, 1)
        start = output[0] if output.size else splat(0.0)
        column = model.parameters[p, BASIS_COLUMN]
        is_aliased = start == INF if column == NO_COLUMN else basis[column, column] < 0.0
        aliased[p] = where(is_aliased, 1.0, 0.0)
        lowest = splat(model.bounds[0, p])
        highest = splat(model.bounds[1, p])
        unused = is_aliased | (start == INF)
        held = unused | is_nan(lowest)
        start = newton.trial[p] = where(unused, 0.0, minimum(maximum(start, lowest), highest))
        newton.region.lowest[p] = where(held, start, lowest)
        newton.region.highest[p] = where(held, start, highest)


@inlined
def deviance_unit(model: Likelihood, counts: RowCounts, least: Lanes) -> Lanes:
    """A change in the deviance that is like a χ² of 1: a mean square, or else the mean weight."""
    return (least if model.squares else counts.weight) / counts.nobs


@inlined
def goal_of(
    model: Likelihood, counts: RowCounts, newton: Newton, deviance: Lanes, magnitude: Lanes
) -> Goal:
    """For the trial that `evaluate_trial` gave these."""
    # An infinite likelihood is rejected, and must not widen the allowance for rounding.
    least = minimum(newton.state[LEAST], where(deviance > -INF, deviance, INF))
    unit = deviance_unit(model, counts, least)
    if model.squares:
        rounding = _SQUARES_ROUNDING * least
    else:
        cap = _CAP_PER_DEVIANCE * abs(least) + _CAP_PER_WEIGHT * counts.weight
        rounding = _DEVIANCE_ROUNDING * minimum(magnitude, cap)
    return Goal(model.tolerance * unit, rounding, unit, model.max_iter)


@kernel
def _descend(
    model: Likelihood,
    space: Workspace,
    machine: Machine,
    newton: Newton,
    active: Mask,
    counts: RowCounts,
) -> None:
    """Newton's method, from the trial."""
    start_newton(newton, INF, False)
    while any_lane(active) and not space.stop[0]:
        deviance, magnitude = evaluate_trial(model, space, machine, newton)
        goal = goal_of(model, counts, newton, deviance, magnitude)
        active = advance(newton, deviance, active, goal)


@inlined
def _hold_first(model: Likelihood, newton: Newton) -> None:
    for k in range(model.held_first.size):
        p = model.held_first[k]
        newton.region.lowest[p] = newton.region.highest[p] = newton.trial[p]


@inlined
def _release_first(model: Likelihood, aliased: Vector, newton: Newton) -> None:
    """The next descent starts where the last one ended."""
    for k in range(model.held_first.size):
        p = model.held_first[k]
        newton.region.lowest[p] = where(aliased[p] > 0.0, 0.0, model.bounds[0, p])
        newton.region.highest[p] = where(aliased[p] > 0.0, 0.0, model.bounds[1, p])
    copy(newton.region.point, newton.trial)


@inlined
def _residual_scale(
    model: Likelihood,
    space: Workspace,
    machine: Machine,
    point: Vector,
    active: Mask,
    sizes: Vector,
) -> Lanes:
    """The residuals' MAD. The point's last parameter is the scale so far."""
    count = splat(0.0)
    set_shared(model, space, machine, point)
    for start in range(0, sizes.size, machine.program.chunk):
        rows = run_chunk(model, space, machine, point, start)
        residuals = result(machine, machine.program.outputs.size - 1, rows)
        for i in range(rows):
            used = space.rows[0, start + i] != 0.0
            sizes[start + i] = where(used & active, abs(residuals[i]), INF)
            count += where(used, 1.0, 0.0)
    count = lane_total(space.spread, count)

    # The curve's parameters can make as many residuals zero, so this is the median of the rest.
    curve_parameters = point.size - 1
    position = minimum(0.5 * (count - 1.0 + curve_parameters), count - 1.0)
    guess = point[point.size - 1] * MAD_OF_NORMAL
    return order_statistic(sizes, count, position, guess, active, space.spread) / MAD_OF_NORMAL


@inlined
def _next_scale(old: Lanes, mad: Lanes, bracket: Vector, hurry: int) -> Lanes:
    """Towards a scale that equals its own residuals' MAD. Without `hurry` that is the MAD itself.

    Such steps may crawl, or go back and forth. In a hurry they are doubled so many times, until
    there has been one each way, and from then on the bracket that those make is halved.
    """
    if hurry <= 0:
        return mad
    bracket[_TOO_SMALL] = where(mad > old, old, bracket[_TOO_SMALL])
    bracket[_TOO_LARGE] = where(mad < old, old, bracket[_TOO_LARGE])
    middle = 0.5 * (bracket[_TOO_SMALL] + bracket[_TOO_LARGE])
    step = log(mad / old) * float(1 << min(hurry, _MOST_DOUBLINGS))
    longer = old * exp(minimum(maximum(step, -_LONGEST_RESCALING), _LONGEST_RESCALING))
    return where(is_nan(middle), longer, middle)


@inlined
def _rescale(
    model: Likelihood, space: Workspace, machine: Machine, search: Search, active: Mask, turn: int
) -> Mask:
    """Reset the last parameter to the residuals' robust scale. Returns where that changed it."""
    newton = search.current
    region = newton.region
    last = newton.trial.size - 1
    old = region.point[last]
    sizes = part(search.residual_sizes, 0, space.rows.width)
    mad = _residual_scale(model, space, machine, region.point, active, sizes)
    scale = _next_scale(old, mad, search.bracket, turn - model.rescales // 3)
    active &= (minimum(abs(mad - old), abs(scale - old)) > _SAME_SCALE * old) & (mad > 0.0)
    copy(region.point, newton.trial)
    newton.trial[last] = region.lowest[last] = region.highest[last] = where(active, scale, old)
    return active


@inlined
def end_of(newton: Newton) -> End:
    return End(newton.state[LEAST], newton.state[ARRIVED] > 0.0)


@inlined
def improves(model: Likelihood, counts: RowCounts, new: End, old: End) -> Mask:
    """Of two descents that end at about the same deviance, one that converged is the better."""
    margin = where(
        old.converged,
        where(new.converged, _SAME_PEAK, _HIGHER_GROUND),
        where(new.converged, -_HIGHER_GROUND, 0.0),
    )
    unit = deviance_unit(model, counts, minimum(new.deviance, old.deviance))
    return new.deviance < old.deviance - margin * unit


@inlined
def _keep(better: Mask, current: Newton, best: Newton) -> None:
    copy_where(better, current.state, best.state)
    copy_where(better, current.region.point, best.region.point)
    copy_where(better, current.region.step, best.region.step)
    copy_where(better, cells(current.region.hessian), cells(best.region.hessian))
    copy_where(better, current.region.lowest, best.region.lowest)
    copy_where(better, current.region.highest, best.region.highest)


@inlined
def forget_best(best: Newton) -> None:
    """A fit that no descent improves stays at the trial."""
    start_newton(best, 0.0, False)
    fill(best.region.step, 0.0)


@inlined
def try_start(
    model: Likelihood,
    space: Workspace,
    machine: Machine,
    search: Search,
    active: Mask,
    counts: RowCounts,
) -> None:
    """Descend from the current trial, and keep the end where it is the best so far."""
    current = search.current
    if model.held_first.size:
        _hold_first(model, current)
        _descend(model, space, machine, current, active, counts)
        _release_first(model, search.aliased, current)
    best = search.best
    fill(search.bracket, NAN)
    for turn in range(model.rescales + 1):
        _descend(model, space, machine, current, active, counts)
        # Deviances at different scales cannot be compared, so the latest is kept.
        better = improves(model, counts, end_of(current), end_of(best)) | (turn > 0)
        _keep(active & better, current, best)
        if not model.rescales:
            return
        active &= current.state[ARRIVED] > 0.0
        active = _rescale(model, space, machine, search, active, turn)
        if not any_lane(active):
            return
    best.state[ARRIVED] = where(active, 0.0, best.state[ARRIVED])  # its scale is still moving


@inlined
def _stay_on_bounds(best: Newton) -> None:
    """Put the trial on each bound that the point is on, or that it misses only by rounding.

    A standard deviation has no slope at zero, so there rounding alone would decide.
    """
    region = best.region
    largest = splat(0.0)
    for p in range(region.point.size):
        largest = maximum(largest, abs(region.point[p]))
    for p in range(region.point.size):
        for bound in (region.lowest[p], region.highest[p]):
            gap = abs(best.trial[p] - bound)
            is_unseen = gap * gap * abs(region.hessian[p, p]) < _UNSEEN * abs(best.state[LEAST])
            stays = (region.point[p] == bound) | (is_unseen & (gap < _TOUCHING * largest))
            best.trial[p] = where(stays, bound, best.trial[p])


@inlined
def take_last_step(model: Likelihood, space: Workspace, machine: Machine, best: Newton) -> None:
    """The step that a converged fit had found, but not taken. It squares the error."""
    region = best.region
    take_step(region, best.trial)
    _stay_on_bounds(best)
    deviance, magnitude = evaluate_trial(model, space, machine, best)
    hessian = cells(best.hessian)
    taken = (best.state[ARRIVED] > 0.0) & ~is_nan(dot(hessian, hessian, hessian.size))
    taken &= abs(deviance) < INF
    taken &= deviance <= fma(_LAST_STEP_LOSS, magnitude, best.state[LEAST])
    copy_where(taken, best.trial, region.point)
    copy_where(taken, hessian, cells(region.hessian))
    best.state[LEAST] = where(taken, deviance, best.state[LEAST])
