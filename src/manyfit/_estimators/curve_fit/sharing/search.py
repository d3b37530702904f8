"""Finds each set's optimum.

A curve that is only noise has many valleys, and which is best depends on the shared parameters φ.
So a set that has such a curve has several optima in φ, and gets further starts.

That is not done if a flat curve has no optimum, which the set's status then says. Lower sums of
squares then have a φ that suits the noise: for ten flat curves beside two others, a search for them
makes a baseline's error two thirds larger.
"""

import numpy as np

from ...._engine.tables import Tables
from ...._kernels.batch.results import NOT_CONVERGED
from ..driver import LEAST_SEARCHING_ITERATIONS
from ..search import POOR
from .coding import SharedCoding
from .descent import Descended, Normal, Point, Solver
from .optima import flat_pvalues, shared_inverse
from .sets import Sets
from .starts import Start, fit_apart, from_one_curve, from_separate_curves, have_one_x

_ENOUGH = 1e-14  # a gain on offer, in variances: φ is then within 1e-7 of its errors
_ROUGHLY = 1e-3  # the same, before a review
_MOST_STEPS = 50  # of φ
_MOST_REVIEWS = 4
_SAME = 1e-6  # the share by which two descents to one optimum may differ
_NEW_VALLEY = 0.1  # in variances. A review that gains more is followed by another
_SURELY_ACTIVE = 1e-4  # for the F test, which does not allow for the search among shapes
_MOVES = np.outer([-1, 1], [0.5, 1, 1.5, 2.25, 3, 4.5]).ravel()  # to further starts, in errors
_FAVOURED = 6  # the most curves whose own φ is a further start
_MOST_RETRIES = 3
_RETRY_STEPS = 6  # of φ, before the further starts are compared
_LOWER = 1e-3  # in variances. A further start must gain so much


def _review(solver: Solver, sets: Sets, point: Point, start: Start) -> tuple[Point, np.ndarray]:
    """Search again for the curves that fit poorly, or have no optimum. Also returns the sets' sums
    of squares.
    """
    own = solver.fit_own(sets, point, min(start.max_iter, LEAST_SEARCHING_ITERATIONS - 1))
    doubtful = own.has(NOT_CONVERGED) | (own.outputs["r2"] < 1 - POOR)
    curves = np.flatnonzero(doubtful & ~have_one_x(solver, sets))
    if len(curves):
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


def _flat_curves(
    solver: Solver, sets: Sets, found: Descended, apart: Tables
) -> tuple[np.ndarray, np.ndarray]:
    """Those that may be only noise, and each set's scale."""
    free = np.count_nonzero(np.less(*solver.forms.shared_bounds))
    df = sets.total(sets.data.lengths() - solver.forms.own) - free
    scale = np.sqrt(found.rss / df)
    is_flat = flat_pvalues(solver, sets, apart, scale, df) > _SURELY_ACTIVE
    return is_flat & ~have_one_x(solver, sets), scale


def _further_starts(
    solver: Solver, coding: SharedCoding, sets: Sets, found: Descended, apart: Tables
) -> tuple[np.ndarray, np.ndarray]:
    """For the sets that have converged with a flat curve: each start's set, in order, and its φ.

    They lie to both sides of the optimum, as far as the other curves allow. If those leave φ open,
    the values of the curves that fit best on their own are starts too.
    """
    shared = found.point.shared
    is_flat, scale = _flat_curves(solver, sets, found, apart)
    if not is_flat.any():
        return np.empty(0, np.int64), shared[:0]

    held = np.broadcast_to(np.equal(*solver.forms.shared_bounds), shared.shape)
    own = solver.fit_own(sets, found.point, LEAST_SEARCHING_ITERATIONS - 1)
    linearised = solver.linearise(sets, shared, own)
    from_all, determined = shared_inverse(Normal.of(sets, linearised), held)
    from_others, is_pinned = shared_inverse(Normal.of(sets, linearised.without(is_flat)), held)
    doubtful = found.converged & determined & sets.any(is_flat)
    doubtful &= ~sets.any(is_flat & own.has(NOT_CONVERGED))

    axes = np.where(is_pinned[:, None, None], from_others, from_all) * scale[:, None, None]
    owners, terms = np.nonzero(doubtful[:, None] & ~held)
    moved = shared[owners, None] + _MOVES[:, None] * axes[owners, terms, None]
    favoured = sets.each_curve(doubtful & ~is_pinned)
    favoured &= sets.ranks(-apart.explained_norm) < _FAVOURED

    set_of_curve = sets.each_curve(np.arange(len(shared)))
    owners = np.append(np.repeat(owners, len(_MOVES)), set_of_curve[favoured])
    starts = np.vstack([moved.reshape(-1, shared.shape[1]), apart.coef[favoured][:, coding.shared]])
    order = np.argsort(owners, kind="stable")
    return owners[order], starts[order].clip(*solver.forms.shared_bounds)


def _best_of_starts(
    solver: Solver,
    sets: Sets,
    found: Descended,
    owners: np.ndarray,
    shared: np.ndarray,
    start: Start,
) -> tuple[np.ndarray, Descended]:
    """The sets that have these starts, and for each the best point that a few steps reach."""
    copies, curves = sets.take(owners)
    point, _ = _review(solver, copies, Point(shared, found.point.own[curves]), start)
    held = np.zeros(shared.shape, bool)
    tried = solver.descend(copies, point, held, np.full(len(owners), _ROUGHLY), _RETRY_STEPS)
    chosen, firsts = np.unique(owners, return_index=True)
    best = np.lexsort([tried.rss, owners])[firsts]
    return chosen, tried.take(best, copies.take(best)[1])


def _retry(
    solver: Solver, coding: SharedCoding, sets: Sets, found: Descended, apart: Tables, start: Start
) -> None:
    """Replace what was found by any better optimum, and then look about that one."""
    going = np.arange(len(sets.sizes))
    rows = sets.total(sets.data.lengths())
    for _ in range(_MOST_RETRIES):
        some, curves = sets.take(going)
        here = found.take(going, curves)
        owners, shared = _further_starts(solver, coding, some, here, apart.take(curves))
        if not len(owners):
            return
        chosen, best = _best_of_starts(solver, some, here, owners, shared, start)
        going = going[chosen]
        is_lower = best.rss < found.rss[going] * (1 - _LOWER / rows[going])
        if not is_lower.any():
            return
        point = best.point.take(is_lower, np.repeat(is_lower, sets.sizes[going]))
        going = going[is_lower]
        some, curves = sets.take(going)
        found.put(going, curves, _descend_and_review(solver, some, point, start))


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
