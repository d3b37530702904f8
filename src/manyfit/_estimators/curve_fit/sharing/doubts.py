"""The sets that may have a better optimum, and further starts for their shared parameters φ.

A *flat* curve is only noise. It has many valleys, and which is best depends on φ, so its set has
several optima near each other. They are not sought if a flat curve has no optimum, which the set's
status then says. Lower sums of squares then have a φ that suits the noise: for ten flat curves
beside two others, a search for them makes a baseline's error two thirds larger.

A *misfit* is much worse than it was on its own. Perhaps the curves share nothing. But a model may
give one curve in two ways, as by swapping its levels or its rates, and only one suits the others.
"""

import itertools
from typing import NamedTuple

import numpy as np

from ...._engine.pvalues import tails
from ...._engine.tables import Tables
from ...._kernels.batch.results import NOT_CONVERGED
from .coding import SharedCoding
from .descent import Descended, Normal, Solver
from .optima import flat_pvalues, shared_inverse
from .sets import Sets
from .starts import have_one_x

_SURELY_ACTIVE = 1e-4  # for the F test, which does not allow for the search among shapes
_MISFIT = 0.01  # the share of sound sets in which each test finds one
_MOVES = np.outer([-1, 1], [0.5, 1, 1.5, 2.25, 3, 4.5]).ravel()  # of φ, in standard errors
# The most curves whose own φ is a start.
_FLAT_SOURCES = 6
_MISFIT_SOURCES = 2
_WITNESSES = 8  # of each kind


class Starts(NamedTuple):
    owners: np.ndarray  # each one's set
    shared: np.ndarray

    @classmethod
    def joined(cls, parts: list["Starts"], bounds: np.ndarray) -> "Starts | None":
        """In the order of their sets, and within the bounds."""
        if not any(len(part.owners) for part in parts):
            return None
        owners, shared = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(owners, kind="stable")
        return cls(owners[order], shared[order].clip(*bounds))

    def of_sets(self, chosen: np.ndarray) -> "Starts | None":
        kept = np.isin(self.owners, chosen)
        return Starts(self.owners[kept], self.shared[kept]) if kept.any() else None


class Doubts(NamedTuple):
    solver: Solver
    coding: SharedCoding
    sets: Sets
    found: Descended
    own: Tables  # each curve, given φ
    apart: Tables  # and on its own

    @property
    def _is_free(self) -> np.ndarray:
        return np.less(*self.solver.forms.shared_bounds)

    def _scale(self) -> tuple[np.ndarray, np.ndarray]:
        """Each set's, and its degrees of freedom."""
        spare = self.sets.data.lengths() - self.solver.forms.own
        df = self.sets.total(spare) - self._is_free.sum()
        return np.sqrt(self.found.rss / df), df

    def _rise(self) -> np.ndarray:
        """In each curve's sum of squares, since it was fitted apart."""
        return self.own.residual_norm**2 - self.apart.residual_norm**2

    def _of_curves(self, chosen: np.ndarray) -> Starts:
        """The φ that each curve in this mask has on its own."""
        owners = self.sets.each_curve(np.arange(len(self.sets.sizes)))
        return Starts(owners[chosen], self.apart.coef[chosen][:, self.coding.shared])

    def _for_flat_curves(self, is_flat: np.ndarray) -> list[Starts]:
        """To both sides of the optimum, as far as the other curves allow. If those leave φ open,
        the curves that fit best give theirs too.
        """
        sets = self.sets
        shared = self.found.point.shared
        doubtful = self.found.converged & sets.any(is_flat)
        doubtful &= ~sets.any(is_flat & self.own.has(NOT_CONVERGED))
        if not doubtful.any():
            return []
        held = np.broadcast_to(~self._is_free, shared.shape)
        linearised = self.solver.linearise(sets, shared, self.own)
        of_all, determined = shared_inverse(Normal.of(sets, linearised), held)
        of_others, is_pinned = shared_inverse(Normal.of(sets, linearised.without(is_flat)), held)
        doubtful &= determined

        scale, _ = self._scale()
        axes = np.where(is_pinned[:, None, None], of_others, of_all) * scale[:, None, None]
        owners, terms = np.nonzero(doubtful[:, None] & ~held)
        around = [Starts(owners, shared[owners] + move * axes[owners, terms]) for move in _MOVES]
        fit_best = sets.ranks(-self.apart.explained_norm) < _FLAT_SOURCES
        return [*around, self._of_curves(fit_best & sets.each_curve(doubtful & ~is_pinned))]

    def _have_misfit(self, judged: np.ndarray, rise: np.ndarray) -> np.ndarray:
        """By the F test against the separate curves: of all the `judged` ones together, or of the
        worst with Bonferroni's allowance. `rise` is that in each one's sum of squares.
        """
        sets = self.sets
        df = sets.total(np.where(judged, self.apart.nobs - self.apart.rank, 0.0))
        variance = sets.total(np.where(judged, self.apart.residual_norm**2, 0)) / df
        curves = sets.total(1.0 * judged)

        def pvalue(squares: np.ndarray, multiple: np.ndarray) -> np.ndarray:
            tested = self._is_free.sum() * np.maximum(multiple, 1)
            fstat = squares / tested / variance
            return tails(self.solver.runner, fstat, np.where(df > 0, df, np.nan), tested)

        together = pvalue(sets.total(rise), curves - 1)
        worst = curves * pvalue(np.maximum.reduceat(rise, sets.firsts), np.ones(len(df)))
        return np.minimum(together, worst) < _MISFIT

    def _for_misfits(self, judged: np.ndarray) -> list[Starts]:
        """φ itself; φ after each swap with a like parameter; and that of the worst misfits."""
        sets = self.sets
        rise = self._rise()
        judged = judged & np.isfinite(rise)
        rise = np.where(judged, np.maximum(rise, 0), 0)
        doubtful = self._have_misfit(judged, rise)
        if not len(owners := np.flatnonzero(doubtful)):
            return []
        ranks = sets.ranks(-rise)
        starts = [Starts(owners, self.found.point.shared[owners])]
        starts.append(
            self._of_curves(judged & sets.each_curve(doubtful) & (ranks < _MISFIT_SOURCES))
        )

        whole = self.solver.forms.whole
        own = self.solver.forms.own
        is_linear = whole.prepared().is_linear()
        strongest = np.flatnonzero(sets.ranks(-self.own.explained_norm) == 0)[owners]
        point = np.hstack([self.own.coef[strongest], self.found.point.shared[owners]])
        for j, k in itertools.combinations(np.flatnonzero(np.less(*whole.bounds)), 2):
            if k >= own and is_linear[j] == is_linear[k]:
                swapped = point.copy()
                swapped[:, [j, k]] = point[:, [k, j]]
                starts.append(Starts(owners, swapped[:, own:]))
        return starts

    def further_starts(self) -> tuple[Starts | None, Starts | None]:
        """For the flat curves, and for the misfits."""
        is_curve = ~have_one_x(self.solver, self.sets)
        is_flat = flat_pvalues(self.solver, self.sets, self.apart, *self._scale()) > _SURELY_ACTIVE
        bounds = self.solver.forms.shared_bounds
        return (
            Starts.joined(self._for_flat_curves(is_curve & is_flat), bounds),
            Starts.joined(self._for_misfits(is_curve & ~is_flat), bounds),
        )

    def witnesses(self) -> np.ndarray:
        """A few curves on which to try a misfit's starts: the worst misfits, and the strongest."""
        worst = self.sets.ranks(-self._rise())
        strongest = self.sets.ranks(-self.own.explained_norm)
        return np.minimum(worst, strongest) < _WITNESSES
