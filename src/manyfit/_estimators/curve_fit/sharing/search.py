"""Finds each set's optimum: from its first start, and then from any further ones."""

import numpy as np

from ...._engine.tables import Tables
from ...._kernels.batch.results import NOT_CONVERGED
from ..driver import LEAST_SEARCHING_ITERATIONS
from ..search import POOR
from .coding import SharedCoding
from .descent import Descended, Point, Solver
from .doubts import Doubts, Starts
from .sets import Sets
from .starts import Start, fit_apart, from_one_curve, from_separate_curves, have_one_x

_ENOUGH = 1e-14  # a gain on offer, in variances: φ is then within 1e-7 of its errors
_ROUGHLY = 1e-3  # the same, before a review
_MOST_STEPS = 50  # of φ
_MOST_REVIEWS = 4
_SAME = 1e-6  # the share by which two descents to one optimum may differ
_NEW_VALLEY = 0.1  # in variances. A review that gains more is followed by another
_MOST_RETRIES = 3
_LARGE_SET = 32  # curves
_RETRY_STEPS = 6  # of φ, before the further starts are compared
_LOWER = 5 * _ROUGHLY  # a further start must gain so much


def _fit_without_search(solver: Solver, sets: Sets, point: Point, start: Start) -> Tables:
    return solver.fit_own(sets, point, min(start.max_iter, LEAST_SEARCHING_ITERATIONS - 1))


def _review(
    solver: Solver, sets: Sets, point: Point, start: Start, every_curve: bool = False
) -> tuple[Point, np.ndarray]:
    """Search again for the curves that fit poorly, or have no optimum. Also returns the sets' sums
    of squares.
    """
    own = _fit_without_search(solver, sets, point, start)
    doubtful = own.has(NOT_CONVERGED) | (own.outputs["r2"] < 1 - POOR) | every_curve
    if doubtful.any() and len(curves := np.flatnonzero(doubtful & ~have_one_x(solver, sets))):
        alone = Sets(sets.curves(curves), np.ones(len(curves), np.int64))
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
        found.put(going, curves, again)
        going = going[reviewed - again.rss > _NEW_VALLEY * again.rss / rows[going]]
        if not len(going):
            break
    return found


def _descend_briefly(solver: Solver, sets: Sets, point: Point) -> Descended:
    held = np.zeros(point.shared.shape, bool)
    return solver.descend(sets, point, held, np.full(len(held), _ROUGHLY), _RETRY_STEPS)


def _are_turned_round(solver: Solver, sets: Sets, before: Point, after: Point) -> np.ndarray:
    """The sets in which a nonlinear parameter has become negative for most curves.

    A negative slope swaps a sigmoid's levels. The set would then share its other level, which may
    fit better but is not what was asked.
    """
    nonlinear = solver.forms.whole.prepared().nonlinear()
    old, new = (np.hstack([own, sets.each_curve(shared)]) for shared, own in (before, after))
    turned = sets.total(1 * ((old > 0) & (new < 0))[:, nonlinear])
    return (2 * turned > sets.sizes[:, None]).any(axis=1)


def _better_points(
    solver: Solver, sets: Sets, found: Descended, further: Starts, start: Start, misfits: bool
) -> tuple[np.ndarray, Point]:
    """The sets in which some start soon beats what was found, and the best point of each."""
    owners, shared = further
    copies, curves = sets.take(owners)
    before = found.point.take(owners, curves)
    point, _ = _review(solver, copies, Point(shared, before.own), start, every_curve=misfits)
    tried = _descend_briefly(solver, copies, point)
    if misfits:
        tried.rss[_are_turned_round(solver, copies, before, tried.point)] = np.inf
    _, firsts = np.unique(owners, return_index=True)
    best = np.lexsort([tried.rss, owners])[firsts]
    to_beat = found.rss * (1 - _LOWER / sets.total(sets.data.lengths()))
    best = best[tried.rss[best] < to_beat[owners[best]]]
    return owners[best], tried.point.take(best, copies.take(best)[1])


def _promising(solver: Solver, doubts: Doubts, further: Starts, start: Start) -> Starts | None:
    """A misfit's starts cost a search of every curve. So a large set tries them on a few first."""
    is_large = doubts.sets.sizes > _LARGE_SET
    chosen = np.flatnonzero(~is_large)
    if (of_large := further.of_sets(np.flatnonzero(is_large))) is not None:
        kept = doubts.witnesses()
        few = doubts.sets.with_only(kept)
        point = doubts.found.point
        found = _descend_briefly(solver, few, Point(point.shared, point.own[kept]))
        chosen = np.append(chosen, _better_points(solver, few, found, of_large, start, True)[0])
    return further.of_sets(chosen)


def _retry(
    solver: Solver, coding: SharedCoding, sets: Sets, found: Descended, apart: Tables, start: Start
) -> None:
    """Replace what was found by any better optimum, and then look about that one."""
    going = np.arange(len(sets.sizes))
    for _ in range(_MOST_RETRIES):
        some, curves = sets.take(going)
        here = found.take(going, curves)
        own = _fit_without_search(solver, some, here.point, start)
        doubts = Doubts(solver, coding, some, here, own, apart.take(curves))
        for_flat_curves, for_misfits = doubts.further_starts()
        for_misfits = for_misfits and _promising(solver, doubts, for_misfits, start)

        improved = np.zeros(len(going), bool)
        for further, misfits in (for_flat_curves, False), (for_misfits, True):
            if further is None:
                continue
            better, point = _better_points(solver, some, here, further, start, misfits)
            if len(better):
                moved, its_curves = some.take(better)
                here.put(better, its_curves, _descend_and_review(solver, moved, point, start))
                improved[better] = True
        found.put(going, curves, here._replace(steps=here.steps - found.steps[going]))
        if not len(going := going[improved]):
            return


def find_optima(solver: Solver, coding: SharedCoding, sets: Sets, start: Start) -> Descended:
    """A set that does not converge from its separate curves tries one through all its rows."""
    apart = fit_apart(solver, coding, sets, start)
    point = from_separate_curves(solver, coding, sets, apart)
    found = _descend_and_review(solver, sets, point, start)
    lost = np.flatnonzero(~found.converged)
    if len(lost):
        some, curves = sets.take(lost)
        point = from_one_curve(solver, coding, some, start._replace(values=start.values[lost]))
        again = _descend_and_review(solver, some, point, start)
        better = ~(again.rss > found.rss[lost] * (1 + _SAME))
        its_curves = some.each_curve(better)
        found.put(lost[better], curves[its_curves], again.take(better, its_curves))
    can_move = np.less(*solver.forms.shared_bounds).any()
    if can_move and not start.trusted and len(coding.prepared().nonlinear()):
        _retry(solver, coding, sets, found, apart, start)
    return found
