"""Finds each set's optimum, from starts that its curves give when they are fitted apart."""

from typing import NamedTuple

import numpy as np

from ...._engine.data import Data
from ...._engine.tables import Tables
from ..driver import LEAST_SEARCHING_ITERATIONS, Method, fit_curves
from .coding import SharedCoding
from .descent import Descended, Point, Solver
from .sets import Sets

_ENOUGH = 1e-14  # a gain on offer, in variances: φ is then within 1e-7 of its errors
_ROUGHLY = 1e-3  # the same, before a review
_MOST_STEPS = 100  # of φ
_MOST_REVIEWS = 4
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


def _first_point(solver: Solver, coding: SharedCoding, sets: Sets, start: Start) -> Point:
    """The shared parameters' medians over separate curves, each weighed by its precision.

    Where no curve has an optimum of its own, they come from one curve through all the rows.
    """

    def fit(data: Data, starts: np.ndarray) -> Tables:
        max_iter = min(start.max_iter, LEAST_SEARCHING_ITERATIONS)
        method = Method(coding.prepared(), coding.bounds, starts, start.trusted, max_iter)
        return fit_curves(solver.runner, solver.spec, data, method)

    given = sets.each_curve(start.values)
    apart = fit(sets.data, given)
    own = np.where(np.isfinite(apart.coef), apart.coef, given)[:, coding.own]
    shared = start.values[:, coding.shared]
    weights = np.nan_to_num(apart.stderr**-2, nan=0, posinf=1)
    for place, k in enumerate(coding.shared):
        if coding.bounds[0, k] < coding.bounds[1, k]:
            shared[:, place] = _weighted_medians(sets, apart.coef[:, k], weights[:, k])
    if len(lost := np.flatnonzero(np.isnan(shared).any(axis=1))):
        some, curves = sets.take(lost)
        pooled = fit(some.pooled(), start.values[lost]).coef
        pooled = np.where(np.isfinite(pooled), pooled, start.values[lost])
        shared[lost] = pooled[:, coding.shared]
        own[curves] = some.each_curve(pooled[:, coding.own])
    return Point(shared, own)


def find_optima(solver: Solver, coding: SharedCoding, sets: Sets, start: Start) -> Descended:
    """As φ moves, a curve may be left in a valley that is no longer its best. So each descent is
    followed by a review: the usual search of every curve, given φ.
    """
    count = len(sets.sizes)
    held = np.zeros((count, len(coding.shared)), bool)
    max_steps = min(start.max_iter, _MOST_STEPS)
    rows = sets.total(sets.data.lengths())
    point = _first_point(solver, coding, sets, start)
    found = solver.descend(sets, point, held, np.full(count, _ROUGHLY), max_steps)
    going = np.arange(count)
    for _ in range(_MOST_REVIEWS):
        some, curves = sets.take(going)
        point = found.point.take(going, curves)
        own = solver.fit_own(some, point, start.max_iter, start.trusted)
        reviewed = some.total(own.residual_norm**2)
        point = Point(point.shared, own.coef)
        again = solver.descend(some, point, held[going], np.full(len(going), _ENOUGH), max_steps)

        found.point.shared[going] = again.point.shared
        found.point.own[curves] = again.point.own
        found.rss[going] = again.rss
        found.converged[going] = again.converged
        found.steps[going] += again.steps
        going = going[reviewed - again.rss > _NEW_VALLEY * again.rss / rows[going]]
        if not len(going):
            break
    return found
