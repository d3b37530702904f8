"""The profiles of a set's terms, as knots.

A shared parameter is held at a few values, and the whole set is fitted again. An own parameter
moves its curve a long way, and the others only through the shared parameters. So its profile is
that of its curve alone, with the others' sum of squares taken as a quadratic in those.
"""

from typing import NamedTuple

import numpy as np

from ...._engine.data import Data
from ...._engine.tables import Tables, allocate, packed
from ...._kernels.batch.results import NOT_CONVERGED, SEPARATED
from ...._spec import PROFILE_KNOTS
from ..knots import LOGARITHMIC, find_profiles, reach_of
from ..limits import INFINITE
from ..traces import (
    EACH_SIDE,
    FAR_ENOUGH,
    FIRST_ROOT,
    FLAT,
    GROWTH,
    LEAST_GAP,
    MOST_KNOTS,
    WIDEST_LOGARITHM,
)
from .descent import Point, Solver
from .optima import Optima, conclude, flat_pvalues
from .sets import Rows, as_batch, runs

_UNSEEN = 1e-12  # the share of the information in some direction that is only rounding
_ENOUGH = 5e-3  # the gain on offer at the end of a refit, as a share of the rise that is aimed at
_ACTIVE = 0.01  # the level at which a curve must beat a constant
_REFIT_STEPS = 12
_MOST_MOVES = 16  # along one side
_OVERSHOOT = 2.0  # a move that raises the root by so many times its aim is shortened


class Knots(NamedTuple):
    pairs: np.ndarray  # (curves or sets, knots, parameters, θ and r)
    logarithmic: np.ndarray


def _other_curves(optima: Optima) -> tuple[np.ndarray, np.ndarray]:
    """For each curve, R and z such that the others' sum of squares is ‖z − R·(φ − φ̂)‖² and a
    constant. They are found where the whole set's information is the identity.
    """
    own = optima.linearised.own
    information, pull = optima.linearised.products()
    held = optima.sets.each_curve(optima.held)
    identity = np.eye(held.shape[1])
    whiten = optima.inverse[:, own:, own:]
    left = np.nan_to_num(identity * ~held[:, None] - whiten @ information @ whiten.mT)
    shares, directions = np.linalg.eigh(left)
    roots = np.sqrt(np.where(shares > _UNSEEN, shares, 0))
    rows = roots[..., None] * directions.mT @ np.linalg.inv(whiten + identity * held[:, None]).mT
    # At the optimum the others pull as hard as this curve does, the other way.
    targets = -np.vecdot(directions.mT @ whiten, pull[:, None]) / roots
    return rows, np.where(roots > 0, targets, 0)


def _with_other_curves(optima: Optima, rows: Rows) -> tuple[Data, np.ndarray]:
    """Each curve's rows, and one more for each shared parameter; and their sum of squares."""
    factors, targets = _other_curves(optima)
    count, extra = targets.shape
    sizes = optima.sets.data.lengths()
    firsts = np.cumsum(sizes) - sizes
    longer = rows.take(np.repeat(firsts, sizes + extra))  # any x of the curve's will do
    moved = firsts + extra * np.arange(count)
    real = runs(moved, sizes)
    added = runs(moved + sizes, np.full(count, extra))
    further = np.zeros((len(longer.y), 1 + extra))
    further[real, 0] = 1
    further[added, 1:] = factors.reshape(len(added), extra)
    longer.X[real] = rows.X
    longer.y[real] = rows.y
    shared = optima.sets.each_curve(optima.shared)
    longer.y[added] = (targets + np.vecdot(factors, shared[:, None])).ravel()
    if longer.weights is not None:
        longer.weights[real] = rows.weights
        longer.weights[added] = 1
    data = as_batch(np.hstack([longer.X, further]), longer.y, longer.weights, sizes + extra)
    return data, optima.linearised.rss + np.vecdot(targets, targets)


def own_profiles(
    solver: Solver, optima: Optima, rows: Rows, scale: np.ndarray, df: np.ndarray
) -> Knots:
    """`scale` and `df` are each set's."""
    sets = optima.sets
    own = solver.forms.own
    count, size, _ = optima.inverse.shape
    data, rss = _with_other_curves(optima, rows)
    scale = sets.each_curve(scale)
    errors = scale[:, None] * np.linalg.norm(optima.inverse, axis=1)

    outputs = {"error_scale": scale, INFINITE: optima.infinite()}
    tables = Tables(allocate(count, size, False, False), outputs, optima.own.seen & SEPARATED)
    tables.coef[:] = np.hstack([optima.own.coef, sets.each_curve(optima.shared)])
    tables.stderr[:] = np.nan  # so that the shared parameters are passed over
    tables.stderr[:, :own] = np.where(optima.has_error, errors[:, :own], np.nan)
    tables.residual_norm[:] = np.sqrt(rss)
    tables.flags[:] = optima.curve_status()
    tables.results.factors[:, :size] = 0
    tables.results.factors[:, size:] = packed(optima.inverse, False)
    found = find_profiles(
        solver.runner, solver.forms.with_others, data, tables, sets.each_curve(df)
    )
    pairs = found[PROFILE_KNOTS.name].reshape(count, -1, size, 2)
    return Knots(pairs[:, :, :own], found[LOGARITHMIC][:, :own])


class _Sides(NamedTuple):
    """Each array has an element for each side of each profile."""

    sets: np.ndarray
    terms: np.ndarray  # among the shared parameters
    signs: np.ndarray
    logarithmic: np.ndarray
    centres: np.ndarray  # on that scale, as is the next
    units: np.ndarray  # the standard errors
    room: np.ndarray  # to the bound, in those

    def value(self, chosen: np.ndarray, distance: np.ndarray) -> np.ndarray:
        return self.centres[chosen] + self.signs[chosen] * self.units[chosen] * distance


def _list_sides(solver: Solver, optima: Optima, errors: np.ndarray) -> _Sides:
    sets, terms = (np.repeat(places, 2) for places in np.nonzero(errors > 0))
    signs = np.resize([-1, 1], len(sets))
    coef = optima.shared[sets, terms]
    logarithmic = solver.forms.whole.prepared().positive[solver.forms.own + terms] & (coef > 0)
    units = errors[sets, terms] / np.where(logarithmic, coef, 1)
    centres = np.where(logarithmic, np.log(coef), coef)
    bounds = solver.forms.shared_bounds[(signs > 0) * 1, terms]
    bounds = np.where(logarithmic, np.log(np.maximum(bounds, 0)), bounds)
    return _Sides(sets, terms, signs, logarithmic, centres, units, abs(bounds - centres) / units)


def _follow(
    solver: Solver, optima: Optima, sides: _Sides, scale: np.ndarray, reach: np.ndarray
) -> np.ndarray:
    """Outwards along all the sides, by the rules of `traces.py`. Returns (sides, knots, 2)."""
    count = len(sides.sets)
    sets, curves = optima.sets.take(sides.sets)
    anchor = optima.point.take(sides.sets, curves)
    held = sides.terms[:, None] == np.arange(anchor.shared.shape[1])
    least = optima.rss[sides.sets]
    farthest = np.where(sides.logarithmic, WIDEST_LOGARITHM / sides.units, np.inf)
    longest = np.where(sides.logarithmic, 1 / sides.units, np.inf)
    distance, root, last_knot = np.zeros((3, count))
    slope = np.ones(count)
    kept = np.zeros(count, np.int64)
    knots = np.full((count, EACH_SIDE + 1, 2), np.nan)
    is_open = np.ones(count, bool)
    going = np.arange(count)
    for _ in range(_MOST_MOVES):
        if not len(going):
            break
        here = root[going]
        aim = np.maximum(np.minimum(2 * here, reach[going] + LEAST_GAP), here + FIRST_ROOT)
        length = np.minimum((aim - here) / np.maximum(slope[going], 0), longest[going])
        length = np.minimum(length, np.minimum(sides.room, farthest)[going] - distance[going])
        value = sides.value(going, distance[going] + length)

        some, curves = sets.take(going)
        start = anchor.take(going, curves)
        start.shared[held[going]] = np.where(sides.logarithmic[going], np.exp(value), value)
        refit = solver.descend(some, start, held[going], _ENOUGH * aim**2, _REFIT_STEPS)
        found = np.sqrt(np.maximum(refit.rss - least[going], 0)) / scale[going]

        accepted = found - here < _OVERSHOOT * (aim - here)
        flat = accepted & (length >= distance[going]) & (abs(found - here) <= FLAT * here)
        longest[going] = np.where(accepted, length * GROWTH, length / GROWTH)
        moved = going[accepted]
        its_curves = some.each_curve(accepted)
        anchor.shared[moved] = refit.point.shared[accepted]
        anchor.own[curves[its_curves]] = refit.point.own[its_curves]
        slope[moved] = ((found - here) / length)[accepted]
        distance[moved] += length[accepted]
        root[moved] = found[accepted]

        new = moved[root[moved] >= last_knot[moved] + LEAST_GAP]
        place = np.minimum(kept[new], EACH_SIDE - 1)
        knots[new, place, 0] = sides.value(new, distance[new])
        knots[new, place, 1] = -sides.signs[new] * root[new]
        last_knot[new] = root[new]
        kept[new] += 1

        at_bound = np.isclose(distance, sides.room)
        is_open &= (root < FAR_ENOUGH * reach) & ~(at_bound & (root > LEAST_GAP))
        going = going[(is_open & ~at_bound & ~np.isclose(distance, farthest))[going] & ~flat]

    # Zero is infinitely far on a logarithmic scale. Its test goes on along the last tangent in θ.
    ends = is_open | (sides.logarithmic & (sides.signs < 0))
    level = root + np.where(is_open, 0, np.maximum(slope, 0) / sides.units)
    knots[ends, -1] = (sides.signs[:, None] * np.column_stack([np.full(count, np.inf), -level]))[
        ends
    ]
    return knots


def _without_flat_curves(
    solver: Solver, optima: Optima, scale: np.ndarray, df: np.ndarray
) -> Optima:
    """A curve that is only noise seems to fix a baseline, by whichever of its rows lie nearest. But
    it would fix another as well. So a set is fitted again without the curves that do not beat a
    constant by the F test, if it has any others.
    """
    sets = optima.sets
    if optima.held.all() or not len(solver.forms.conditional.prepared().nonlinear()):
        return optima
    pvalue = flat_pvalues(solver, sets, optima.own, scale, df)
    kept = (pvalue < _ACTIVE) & ~optima.own.has(NOT_CONVERGED)
    kept |= ~sets.each_curve(sets.any(kept))
    kept |= optima.linearised.are_controls()
    if kept.all():
        return optima
    fewer = sets.with_only(kept)
    start = Point(optima.shared, optima.own.coef[kept])
    enough = np.full(len(scale), _ENOUGH)
    return conclude(solver, fewer, solver.descend(fewer, start, optima.held, enough, _REFIT_STEPS))


def shared_profiles(solver: Solver, whole: Optima, scale: np.ndarray, df: np.ndarray) -> Knots:
    """They have the shapes that the curves which are not flat give them, about the estimates."""
    optima = _without_flat_curves(solver, whole, scale, df)
    own = solver.forms.own
    count, size = optima.shared.shape
    errors = scale[:, None] * np.linalg.norm(optima.inverse[optima.sets.firsts, :, own:], axis=1)
    sides = _list_sides(solver, optima, errors)
    knots = Knots(np.full((count, MOST_KNOTS, size, 2), np.nan), np.zeros((count, size)))
    reach = reach_of(solver.runner, df)
    followed = _follow(solver, optima, sides, scale[sides.sets], reach[sides.sets])
    knots.pairs[sides.sets, 0, sides.terms] = np.column_stack([sides.centres, 0 * sides.centres])
    places = 1 + (sides.signs > 0)[:, None] + 2 * np.arange(EACH_SIDE + 1)
    knots.pairs[sides.sets[:, None], places, sides.terms[:, None]] = followed
    knots.logarithmic[sides.sets, sides.terms] = sides.logarithmic
    ratios = np.log(whole.shared / optima.shared)
    shifts = np.where(knots.logarithmic > 0, ratios, whole.shared - optima.shared)
    knots.pairs[..., 0] += shifts[:, None]
    return knots
