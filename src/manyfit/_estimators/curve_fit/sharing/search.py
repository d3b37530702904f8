"""Finds each set's optimum, from starts that its curves give when they are fitted apart."""

from typing import NamedTuple

import numpy as np

from ...._engine.data import Data
from ...._engine.solving.iteration import extents
from ...._engine.tables import Tables
from ...._kernels.batch.results import NOT_CONVERGED
from ..driver import LEAST_SEARCHING_ITERATIONS, Method, fit_curves
from ..search import POOR
from .coding import SharedCoding
from .descent import Descended, Point, Solver
from .sets import Sets

_ENOUGH = 1e-14  # a gain on offer, in variances: φ is then within 1e-7 of its errors
_ROUGHLY = 1e-3  # the same, before a review
_MOST_STEPS = 50  # of φ
_MOST_REVIEWS = 4
_SAME = 1e-6  # the share by which two descents to one optimum may differ
_NEW_VALLEY = 0.1  # in variances. A review that gains more is followed by another


class Start(NamedTuple):
    """The call's."""

    values: np.ndarray  # a row for each set, over the model's parameters
    trusted: bool
    max_iter: int


def _weighted_medians(sets: Sets, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Over each set's curves; NaN if none has weight."""
    owners = sets.each_curve(np.arange(len(sets.sizes)))
    order = np.lexsort([values, owners])
    table = np.zeros((len(sets.sizes), sets.sizes.max()))
    table[owners, np.arange(len(owners)) - sets.each_curve(sets.firsts)] = weights[order]
    sums = np.cumsum(table, axis=1)
    middle = np.argmax(sums >= sums[:, -1:] / 2, axis=1)
    return np.where(sums[:, -1] > 0, values[order][sets.firsts + middle], np.nan)


def _have_one_x(solver: Solver, sets: Sets) -> np.ndarray:
    """The curves that are a plate's controls. They are never searched: a search would find some
    curve, such as one that is turned round, that frees them from the shared level which they show.
    """
    lowest, highest = extents(solver.runner, sets.data).T
    return (lowest == highest) & (sets.data.width == 1)


def _fit_plainly(solver: Solver, coding: SharedCoding, data: Data, start: Start) -> Tables:
    """Where there is no fit, its coefficients are the start."""
    max_iter = min(start.max_iter, LEAST_SEARCHING_ITERATIONS)
    method = Method(coding.prepared(), coding.bounds, start.values, start.trusted, max_iter)
    tables = fit_curves(solver.runner, solver.spec, data, method)
    np.copyto(tables.coef, start.values, where=~np.isfinite(tables.coef))
    return tables


def _from_separate_curves(solver: Solver, coding: SharedCoding, sets: Sets, start: Start) -> Point:
    """A shared parameter starts at their median, weighed by precision; or NaN, if none has any."""
    apart = _fit_plainly(
        solver, coding, sets.data, start._replace(values=sets.each_curve(start.values))
    )
    weights = np.nan_to_num(apart.stderr**-2, nan=0, posinf=1)
    medians = start.values.copy()
    for k in np.flatnonzero(np.less(*coding.bounds)):
        medians[:, k] = _weighted_medians(sets, apart.coef[:, k], weights[:, k])
    own = np.where(_have_one_x(solver, sets)[:, None], sets.each_curve(medians), apart.coef)
    return Point(medians[:, coding.shared], own[:, coding.own])


def _from_one_curve(solver: Solver, coding: SharedCoding, sets: Sets, start: Start) -> Point:
    pooled = _fit_plainly(solver, coding, sets.pooled(), start).coef
    return Point(pooled[:, coding.shared], sets.each_curve(pooled[:, coding.own]))


def _put(found: Descended, sets: np.ndarray, curves: np.ndarray, other: Descended) -> None:
    found.point.shared[sets] = other.point.shared
    found.point.own[curves] = other.point.own
    found.rss[sets] = other.rss
    found.converged[sets] = other.converged
    found.steps[sets] += other.steps


def _review(solver: Solver, sets: Sets, point: Point, start: Start) -> tuple[Point, np.ndarray]:
    """Search again for the curves that fit poorly, or have no optimum. Also returns the sets' sums
    of squares.
    """
    own = solver.fit_own(sets, point, min(start.max_iter, LEAST_SEARCHING_ITERATIONS - 1))
    doubtful = own.has(NOT_CONVERGED) | (own.outputs["r2"] < 1 - POOR)
    curves = np.flatnonzero(doubtful & ~_have_one_x(solver, sets))
    if len(curves):
        alone, _ = Sets(sets.data, np.ones(len(own), np.int64)).take(curves)
        here = Point(sets.each_curve(point.shared)[curves], own.coef[curves])
        own.put(curves, solver.fit_own(alone, here, start.max_iter, start.trusted))
    return Point(point.shared, own.coef), sets.total(own.residual_norm**2)


def _descend_and_review(solver: Solver, sets: Sets, point: Point, start: Start) -> Descended:
    """As φ moves, a curve may be left in a valley that is no longer its best. So each descent is
    followed by a review: the usual search, given φ.
    """
    count = len(sets.sizes)
    held = np.zeros(point.shared.shape, bool)
    max_steps = min(start.max_iter, _MOST_STEPS)
    rows = sets.total(sets.data.lengths())
    found = solver.descend(sets, point, held, np.full(count, _ROUGHLY), max_steps)
    going = np.arange(count)
    for _ in range(_MOST_REVIEWS):
        some, curves = sets.take(going)
        point = found.point.take(going, curves)
        point, reviewed = _review(solver, some, point, start)
        again = solver.descend(some, point, held[going], np.full(len(going), _ENOUGH), max_steps)
        _put(found, going, curves, again)
        going = going[reviewed - again.rss > _NEW_VALLEY * again.rss / rows[going]]
        if not len(going):
            break
    return found


def find_optima(solver: Solver, coding: SharedCoding, sets: Sets, start: Start) -> Descended:
    """A set that does not converge from its separate curves tries one through all its rows."""
    point = _from_separate_curves(solver, coding, sets, start)
    found = _descend_and_review(solver, sets, point, start)
    lost = np.flatnonzero(~found.converged)
    if len(lost):
        some, curves = sets.take(lost)
        point = _from_one_curve(solver, coding, some, start._replace(values=start.values[lost]))
        again = _descend_and_review(solver, some, point, start)
        better = ~(again.rss > found.rss[lost] * (1 + _SAME))
        its_curves = some.each_curve(better)
        chosen = Descended(
            again.point.take(better, its_curves), *(own[better] for own in again[1:])
        )
        _put(found, lost[better], curves[its_curves], chosen)
    return found
