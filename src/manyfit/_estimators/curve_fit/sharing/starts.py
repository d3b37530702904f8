"""Where a set's descent begins: at what its curves give when they are fitted apart, or as one."""

from typing import NamedTuple

import numpy as np

from ...._engine.data import Data
from ...._engine.solving.iteration import extents
from ...._engine.tables import Tables
from ...._kernels.batch.results import STATUS_BITS
from ..driver import LEAST_SEARCHING_ITERATIONS, Method, fit_curves
from ..search import POOR
from .coding import SharedCoding
from .descent import Point, Solver
from .sets import Sets

_LEADERS = 3  # of a set's curves, whose search gives the others a start
_FOLLOWING_STEPS = 25  # from there. A curve that needs more has a search of its own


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


def have_one_x(solver: Solver, sets: Sets) -> np.ndarray:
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


def _typical(coding: SharedCoding, sets: Sets, apart: Tables) -> np.ndarray:
    """Each parameter's median over a set's curves, weighed by precision; NaN if none has any."""
    weights = np.nan_to_num(apart.stderr**-2, nan=0, posinf=1)
    medians = apart.coef[sets.firsts]
    for k in np.flatnonzero(np.less(*coding.bounds)):
        medians[:, k] = _weighted_medians(sets, apart.coef[:, k], weights[:, k])
    return medians


def fit_apart(solver: Solver, coding: SharedCoding, sets: Sets, start: Start) -> Tables:
    """Each curve on its own.

    A search costs many descents, and a set's curves are often alike. So those that vary most are
    searched first, and their result is the others' start. It serves where it would as a `p0`: if
    it leads to a close fit, and changes no sign, which might turn the curve round.
    """
    model = coding.prepared()

    def search(curves: np.ndarray) -> Tables:
        values = sets.each_curve(start.values)[curves]
        return _fit_plainly(solver, coding, sets.curves(curves), start._replace(values=values))

    if start.trusted or model.cycles or sets.sizes.max() <= _LEADERS:
        return search(np.arange(sets.data.count))
    leads = sets.ranks(-sets.variation()) < _LEADERS
    leaders = search(np.flatnonzero(leads))
    typical = sets.each_curve(_typical(coding, sets.with_only(leads), leaders))
    following = Start(typical, True, min(start.max_iter, _FOLLOWING_STEPS))
    apart = _fit_plainly(solver, coding, sets.data, following)
    apart.put(np.flatnonzero(leads), leaders)

    is_close = (apart.flags & STATUS_BITS == 0) & (apart.outputs["r2"] > 1 - POOR)
    same_signs = (np.sign(apart.coef) == np.sign(typical))[:, model.nonlinear()].all(axis=1)
    if len(others := np.flatnonzero(~leads & ~(is_close & same_signs))):
        apart.put(others, search(others))
    return apart


def from_separate_curves(solver: Solver, coding: SharedCoding, sets: Sets, apart: Tables) -> Point:
    medians = _typical(coding, sets, apart)
    own = np.where(have_one_x(solver, sets)[:, None], sets.each_curve(medians), apart.coef)
    return Point(medians[:, coding.shared], own[:, coding.own])


def from_one_curve(solver: Solver, coding: SharedCoding, sets: Sets, start: Start) -> Point:
    pooled = _fit_plainly(solver, coding, sets.pooled(), start).coef
    return Point(pooled[:, coding.shared], sets.each_curve(pooled[:, coding.own]))
