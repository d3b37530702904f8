"""One linear contrast of the terms in each fit: its error, degrees of freedom, test and limits."""

import dataclasses
from typing import Any

import numpy as np

from ..._engine import models
from ..._kernels.batch.results import BOUNDARY, PERFECT_FIT, SEPARATED
from ..caching import cached, derived
from ..statistics import Statistics

# A limit is sought on the logarithm of its distance from the estimate, in standard errors.
_TOLERANCE = 1e-9
_LONGEST_STEP = 3.0
_OPEN = 18.0  # with no limit within e¹⁸ errors, an interval is open
_MOST_STEPS = 40


def is_identified(statistics: Statistics, weights: np.ndarray) -> np.ndarray:
    """For weights of (fits, contrasts, terms), in the basis that was fitted."""
    unit = np.ones(len(weights))
    known = np.nan_to_num(weights)
    found = models.apply(
        statistics.runner(), statistics.tested_tables, unit, ["identified"], known, in_basis=True
    )
    return found.identified != 0


@dataclasses.dataclass
class FitContrast:
    """The hypothesis that w·β is `gap` less than its estimate.

    A gradient may go on, past the terms, with loadings on absorbed effects. Those are independent
    of the terms, and of each other, with the variance of a row of weight 1.
    """

    statistics: Statistics
    gradient: np.ndarray  # (fits, terms and loadings)
    gap: np.ndarray | None = None  # None tests that w·β is zero
    in_basis: bool = True  # as for `models.apply`
    ceiling: np.ndarray | None = None  # the most that the size of its root can be

    @cached
    def weights(self) -> np.ndarray:
        terms = self.statistics.tables.coef.shape[1]
        return np.nan_to_num(self.gradient[:, :terms], posinf=0, neginf=0)

    @cached
    def _in_terms(self) -> np.ndarray:
        """Each of a polynomial's fitted powers involves all those that are reported."""
        if self.in_basis and self.statistics.tables.power_basis is not None:
            return np.ones(self.weights.shape)
        return self.weights

    def _errors(self, tables: Any, scale: np.ndarray, weights: np.ndarray, robust: bool) -> Any:
        runner = self.statistics.runner()
        found = models.apply(
            runner,
            tables,
            scale,
            ["stderr"],
            weights[:, None],
            robust=robust,
            in_basis=self.in_basis,
        )
        return found.stderr[:, 0]

    @derived
    def estimate(self) -> np.ndarray:
        tables = self.statistics.tables
        coef = tables.coef if self.in_basis or tables.power_basis is None else self.statistics.coef
        return np.vecdot(self.weights, np.nan_to_num(coef))

    @derived
    def _from_effects(self) -> np.ndarray:
        loadings = self.gradient[:, self.weights.shape[1] :]
        if not loadings.shape[1]:
            return np.zeros(len(loadings))
        return self.statistics.error_scale * np.linalg.norm(loadings, axis=1)

    def _is_held(self) -> np.ndarray:
        """Whether it rests on a term that is on a bound, or is infinite."""
        statistics = self.statistics
        if not statistics.tables.seen & (BOUNDARY | SEPARATED):
            return np.zeros(len(self.weights), bool)
        involves = (np.isnan(statistics.stderr) & (self.weights != 0)).any(axis=1)
        finite = is_identified(statistics, self.weights[:, None])[:, 0]
        return involves & (statistics.has(BOUNDARY) | (statistics.has(SEPARATED) & ~finite))

    @derived
    def stderr(self) -> np.ndarray:
        statistics = self.statistics
        if statistics.description.lacks("stderr") or not self.gradient.size:
            return np.full(len(self.weights), np.nan)
        errors = np.zeros(len(self.weights))
        if self.weights.size:  # absorbed effects may be all that the model has
            tables = statistics.tested_tables
            errors = self._errors(tables, statistics.error_scale, self.weights, True)
        unknown = ~np.isfinite(self.gradient).all(axis=1) | self._is_held()
        return np.where(unknown, np.nan, np.hypot(errors, self._from_effects))

    @derived
    def df(self) -> np.ndarray:
        """An infinite contrast has the least of its terms', as in `test`."""
        statistics = self.statistics
        df = statistics.df_each(self._in_terms)
        if not (statistics.tables.seen & SEPARATED and statistics.has_curved_roots):
            return df
        least = np.fmin.reduce(statistics.df_terms, 1, initial=np.nan, where=self.weights != 0)
        return np.where(self._is_held() & statistics.has(SEPARATED), least, df)

    @derived
    def _restraint(self) -> np.ndarray | float:
        """What brings the root under its ceiling. It widens the limits too, so they agree."""
        if self.ceiling is None or self.gap is None:
            return 1.0
        return np.fmin(self.ceiling / np.abs(self._own_root(self.gap, self.estimate - self.gap)), 1)

    def _root_at(self, gap: np.ndarray, target: Any) -> np.ndarray:
        return self._restraint * self._own_root(gap, target)

    def _own_root(self, gap: np.ndarray, target: Any) -> np.ndarray:
        statistics = self.statistics
        stat = gap / self.stderr
        if not self._from_effects.any():
            return statistics.calibrated_t(stat, self._in_terms, target)
        plain = stat / statistics.error_factor_each(self._in_terms)  # profiles know no effects
        if not self.weights.size:
            return plain
        roots = statistics.calibrated_t(stat, self._in_terms, target)
        return np.where(self._from_effects > 0, plain, roots)

    @derived
    def wald(self) -> np.ndarray:
        return (self.estimate if self.gap is None else self.gap) / self.stderr

    @derived
    def root(self) -> np.ndarray:
        """The statistic that is referred to t on `df`."""
        statistics = self.statistics
        if statistics.description.lacks("stderr"):
            return self.stderr
        gap = self.estimate if self.gap is None else self.gap
        roots = self._root_at(gap, 0.0 if self.gap is None else self.estimate - gap)
        if statistics.tables.seen & PERFECT_FIT:  # a gap that is only rounding has no test
            fits, perfect, noise = statistics.perfect_fits()
            floor = self._errors(perfect, noise, self.weights[fits], False)
            roots[fits[np.isinf(roots[fits]) & (np.abs(gap[fits]) <= floor)]] = np.nan
        return roots

    def _distance(self, side: int, critical: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """The standard errors from the estimate to its lower limit (side 1) or its upper (−1).

        The root is nearly in proportion to that distance, so the secant method on the logarithms
        of both takes a few steps. The test itself bounds the search, so the two cannot disagree.
        """
        tested = np.log(side * self.wald)
        rejects = side * self.root > critical
        low = np.where(~rejects & (tested > -np.inf), tested, -np.inf)
        high = np.where(rejects & (tested > -np.inf), tested, np.inf)
        place = np.log(critical).clip(low, high)
        last_place = last_miss = np.nan
        for _ in range(_MOST_STEPS):
            gap = side * np.exp(place) * self.stderr
            root = side * self._root_at(gap, self.estimate - gap)
            miss = np.log(np.maximum(root, 0) / critical)
            low = np.where(miss < 0, place, low)
            high = np.where(miss > 0, place, high)
            moving = wanted & (np.abs(miss) > _TOLERANCE) & (high - low > _TOLERANCE)
            moving &= low < _OPEN
            if not moving.any():
                break
            slope = np.nan_to_num((miss - last_miss) / (place - last_place), nan=1.0)
            step = (-miss / np.maximum(slope, _TOLERANCE)).clip(-_LONGEST_STEP, _LONGEST_STEP)
            inside = (low < place + step) & (place + step < high)
            last_place, last_miss = place, miss
            place = np.where(moving, np.where(inside, place + step, (low + high) / 2), place)
        return np.where(low < _OPEN, np.exp(place), np.inf)

    @np.errstate(all="ignore")
    def limits(self, level: float) -> np.ndarray:
        """The least and the greatest w·β that are not rejected. A term's are the fit's own."""
        statistics = self.statistics
        if statistics.description.lacks("conf_int") or not self.gradient.size:
            return np.full((2, len(self.weights)), np.nan)
        involved = self._in_terms != 0
        is_term = (involved.sum(axis=1) == 1) & (self._from_effects == 0) & (self._restraint == 1)
        critical = statistics.critical(level, self.df)
        if statistics.has_curved_roots and not is_term.all():
            wanted = ~is_term & (self.stderr > 0)
            distances = np.stack([self._distance(side, critical, wanted) for side in (1, -1)])
        else:
            distances = critical * statistics.error_factor_each(self._in_terms)
        limits = self.estimate + np.array([[-1], [1]]) * distances * self.stderr
        if is_term.any():
            own = np.sum(statistics.bounds(level) * self.weights, axis=2, where=involved)
            limits = np.where(is_term, np.sort(own, axis=0), limits)
        return limits
