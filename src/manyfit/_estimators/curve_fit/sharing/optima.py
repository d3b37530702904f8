"""Each set at its optimum: what became of each curve, and the covariance of all the terms.

In the notation of `descent.py`, let SSᵀ = Σ CCᵀ. The inverse T of the whole set's triangle has

    [ A⁻¹        0   ]
    [−S⁻¹BA⁻¹    S⁻¹ ]

in the rows and columns of one curve's own parameters and the shared ones, and zeros between curves.
"""

from typing import NamedTuple

import numpy as np

from ...._engine.pvalues import tails
from ...._engine.tables import Tables
from ...._kernels.batch.results import BOUNDARY, FAILED, NOT_CONVERGED, SEPARATED
from ..driver import LEAST_SEARCHING_ITERATIONS
from ..limits import INFINITE, mark_infinite, mark_undefined
from .descent import Descended, Linearised, Normal, Point, Solver
from .sets import Sets

_LEAST_EIGENVALUE = 1e-14  # of the shared parameters' information, for columns of length 1


def lower_root(root: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """The lower triangle T with TᵀT = rootᵀ·root in the `kept` columns, and zeros elsewhere."""
    stand_ins = np.eye(kept.shape[1]) * ~kept[:, None]
    columns = np.hstack([np.where(kept[:, None], root, 0), stand_ins])
    lower = np.flip(np.linalg.qr(columns[..., ::-1], mode="r"), (1, 2))
    signs = np.where(np.diagonal(lower, 0, 1, 2) < 0, -1, 1)
    return np.where(kept[:, None] & kept[..., None], lower * signs[..., None], 0)


def _inverse_lower(lower: np.ndarray) -> np.ndarray:
    """By substitution, which passes on what is not finite."""
    inverse = np.zeros(lower.shape)
    for j in range(lower.shape[1]):
        inverse[:, j] = -np.sum(lower[:, j, :j, None] * inverse[:, :j], axis=1)
        inverse[:, j, j] = 1
        inverse[:, j] /= lower[:, j, j, None]
    return inverse


class Optima(NamedTuple):
    sets: Sets
    # A row for each set.
    shared: np.ndarray
    held: np.ndarray  # the shared parameters that are on a bound, or are fixed
    converged: np.ndarray
    steps: np.ndarray
    # A row for each curve.
    own: Tables  # given the shared parameters
    linearised: Linearised
    on_bound: np.ndarray  # of the own parameters
    has_error: np.ndarray
    inverse: np.ndarray  # T, as above

    @property
    def point(self) -> Point:
        return Point(self.shared, self.own.coef)

    @property
    def rss(self) -> np.ndarray:
        return self.sets.total(self.linearised.rss)

    def curve_status(self) -> np.ndarray:
        """A curve may be perfect, or use up its rows, without harm to its tests."""
        return self.own.flags & (FAILED | NOT_CONVERGED | SEPARATED | BOUNDARY)

    def infinite(self) -> np.ndarray:
        return self.own.outputs[INFINITE]


def shared_inverse(normal: Normal, held: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """S⁻¹, and whether the rows determine the shared parameters."""
    information = normal.holding(held).information
    determined = np.linalg.eigvalsh(information).min(axis=1, initial=1) > _LEAST_EIGENVALUE
    information[~determined] = np.eye(held.shape[1])
    inverse = _inverse_lower(np.linalg.cholesky(information)) / normal.lengths[:, None]
    return np.where(held[:, None], 0, inverse), determined


def flat_pvalues(
    solver: Solver, sets: Sets, own: Tables, scale: np.ndarray, df: np.ndarray
) -> np.ndarray:
    """Of each curve's F test against a constant. `scale` and `df` are each set's."""
    tested = np.full(sets.data.count, max(np.less(*solver.forms.whole.bounds).sum() - 1.0, 1))
    fstat = (own.explained_norm / sets.each_curve(scale)) ** 2 / tested
    return tails(solver.runner, fstat, sets.each_curve(np.where(df > 0, df, np.nan)), tested)


def _curve_inverses(found: Linearised, shared: np.ndarray, has_error: np.ndarray) -> np.ndarray:
    own = found.own
    inverse = np.zeros(found.lower[:, :-1, :-1].shape)
    conditional = np.where(has_error[:, None], _inverse_lower(found.lower[:, :own, :own]), 0)
    inverse[:, :own, :own] = conditional
    inverse[:, own:, :own] = -shared @ found.lower[:, own:-1, :own] @ conditional
    inverse[:, own:, own:] = shared
    partly = has_error.any(axis=1) & ~has_error.all(axis=1)
    inverse[partly, :own, :own] = lower_root(conditional[partly], has_error[partly])
    return inverse


def conclude(solver: Solver, sets: Sets, found: Descended) -> Optima:
    """Each curve is judged as a plain fit would be. One without an optimum has no errors, and a
    step has them only for its levels. Neither takes the others' errors away.
    """
    form = solver.forms.conditional
    shared = found.point.shared
    given = sets.given(shared)
    own = solver.fit_own(sets, found.point, LEAST_SEARCHING_ITERATIONS - 1)
    linearised = solver.linearise(sets, shared, own)
    mark_infinite(solver.runner, form, given, own)
    mark_undefined(solver.runner, form, given, own)

    # Such a curve fits its noise another way once φ moves, so its derivatives overstate its hold.
    linearised = linearised.without(own.has(NOT_CONVERGED) & ~linearised.are_controls())

    lowest, highest = solver.forms.shared_bounds
    held = (shared <= lowest) | (shared >= highest)
    inverse, determined = shared_inverse(Normal.of(sets, linearised), held)
    on_bound = (own.coef <= form.bounds[0]) | (own.coef >= form.bounds[1])
    has_error = ~own.has(FAILED | NOT_CONVERGED)[:, None] & ~on_bound
    has_error &= ~own.has(SEPARATED)[:, None] | (form.curve().linear > 0)
    has_error &= linearised.lengths[:, : linearised.own] > 0
    return Optima(
        sets=sets,
        shared=shared,
        held=held,
        converged=found.converged & determined,
        steps=found.steps,
        own=own,
        linearised=linearised,
        on_bound=on_bound,
        has_error=has_error,
        inverse=_curve_inverses(linearised, sets.each_curve(inverse), has_error),
    )
