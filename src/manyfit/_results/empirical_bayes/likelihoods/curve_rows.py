"""A curve's likelihood, from its rows.

With the curve f and its gradient g, a row of weight w has the score w·g·(y − f)/V and the
information w·ggᵀ/V, where V is f for counts and otherwise 1. Both are averaged over 2p points that
have the parameters' mean and covariance (Stroud 1971, Approximate Calculation of Multiple
Integrals).
"""

import copy
import dataclasses
from typing import Self, cast

import numpy as np

from ...._engine.tables import Tables
from ...._kernels.batch.results import STATUS_BITS
from ...rows.new_rows import NewRows
from ...rows.prediction import SQUARED_ERROR, LinearisedPredictor, predictor_of
from ...statistics import Statistics
from ..coefficients.evidence import Weighting
from ..coefficients.matrices import Evidence, Families, upper_roots
from .iteration import LocalLikelihood, ScoringStep
from .sources import RowSource, check_same_rows

_ROUNDING = 1e-9  # of a deviance, as a share of the responses' squares


class CurveRows(RowSource):
    """Its arrays have a cell for each usable row of each fit."""

    @np.errstate(all="ignore")
    def __init__(self, rows: NewRows) -> None:
        statistics = rows.statistics
        data = rows.data
        self.rows = dataclasses.replace(rows, data=rows.without_response())
        self.are_counts = predictor_of(rows).loss != SQUARED_ERROR
        self.fits = np.arange(len(statistics.tables))  # their numbers in the call

        y = rows.as_given(data.response)
        weights = 1.0 if data.weights is None else rows.as_given(data.weights)
        usable = (rows.fits() >= 0) & np.isfinite(y) & (weights > 0)
        for block in data.regressors:
            gaps = np.asarray(block.missing().any(axis=-1))
            usable = usable & ~np.moveaxis(gaps, -1, len(rows.shapes.batch))
        self.usable = usable
        self.y = self._cells(y)
        self.weights = self._cells(weights)
        self.owners = Families(self._cells(rows.fits()), len(self.fits))

        fitted = statistics.deviance if self.are_counts else statistics.rss
        fitted = np.where(statistics.has(STATUS_BITS), np.nan, fitted)
        sizes = _ROUNDING * self.owners.total(self.weights * self.y**2)
        check_same_rows(self.deviances(statistics.tables.coef), fitted, sizes)

    def _cells(self, values: np.ndarray | float) -> np.ndarray:
        return np.broadcast_to(values, self.usable.shape)[self.usable]

    def _linearised(self, coef: np.ndarray, derivatives: bool) -> tuple[np.ndarray, np.ndarray]:
        """Each cell's f, and any derivatives as (terms, cells)."""
        old = self.rows.statistics
        whole = old.tables.coef.copy()
        whole[self.fits] = coef
        results = old.tables.results._replace(coef=whole, flags=old.tables.flags & ~STATUS_BITS)
        moved = type(old)(Tables(results, old.tables.outputs, 0), old.description, old.threads)
        predictor = predictor_of(dataclasses.replace(self.rows, statistics=moved))
        values, slopes = cast(LinearisedPredictor, predictor).linearise(derivatives)
        return self._cells(values), np.array([self._cells(slope) for slope in slopes])

    def deviances(self, coef: np.ndarray) -> np.ndarray:
        from scipy.special import kl_div

        values = self._linearised(coef, False)[0]
        each = 2 * kl_div(self.y, values) if self.are_counts else (self.y - values) ** 2
        return self.owners.total(self.weights * each)

    def sums(self, coef: np.ndarray, basis: np.ndarray) -> np.ndarray:
        """Each fit's information about γ, packed, and then its scores."""
        values, slopes = self._linearised(coef, True)
        slopes = basis.T @ slopes
        variances = np.where(values > 0, values, np.nan) if self.are_counts else 1.0
        weighted = np.where(slopes == 0, 0, slopes * self.weights / variances)
        products = [
            weighted[j] * slopes[k] for j, k in zip(*np.tril_indices(len(basis)), strict=True)
        ]
        products.extend(weighted * (self.y - values))
        return np.column_stack([self.owners.total(own) for own in products])

    def take(self, fits: np.ndarray) -> Self:
        numbers = np.full(len(self.fits), -1)
        numbers[fits] = np.arange(len(fits))
        owners = numbers[self.owners.codes]
        chosen = owners >= 0
        some = copy.copy(self)
        some.fits = fits
        some.usable = self.usable.copy()
        some.usable[self.usable] = chosen
        some.y = self.y[chosen]
        some.weights = self.weights[chosen]
        some.owners = Families(owners[chosen], len(fits))
        return some

    def likelihood(
        self, statistics: Statistics, own: Evidence, weighting: Weighting, bases: np.ndarray
    ) -> LocalLikelihood:
        return _CurveLikelihood(self, statistics, own, weighting, bases[0])


class _CurveLikelihood(LocalLikelihood):
    def __init__(
        self,
        rows: CurveRows,
        statistics: Statistics,
        own: Evidence,
        weighting: Weighting,
        basis: np.ndarray,
    ) -> None:
        self.rows = rows
        self.runner = statistics.runner()
        self.own = own
        self.weighting = weighting
        self.basis = basis
        self.least = np.nan_to_num(rows.deviances(statistics.tables.coef), posinf=0)
        self.can_keep = ~statistics.has(STATUS_BITS)[:, None]

    def start(self) -> Evidence:
        return self.own

    def near(self, coef: np.ndarray, cov: np.ndarray) -> Evidence:
        """A fit with a point outside its model's domain is taken at the centre alone."""
        terms = coef.shape[1]
        arms = np.sqrt(terms) * np.moveaxis(upper_roots(self.runner, cov), 2, 0)
        points = np.concatenate([coef - arms, coef + arms]) @ self.basis.T
        sums = np.mean([self.rows.sums(point, self.basis) for point in points], axis=0)
        centre = coef @ self.basis.T
        if (is_outside := ~np.isfinite(sums).all(axis=1)).any():
            sums[is_outside] = self.rows.sums(centre, self.basis)[is_outside]
        scoring = ScoringStep(*map(np.ascontiguousarray, np.split(sums, [-terms], axis=1)))
        rises = self.rows.deviances(centre) - self.least
        evidence = scoring.evidence(self.runner, self.weighting, coef, rises)
        return evidence._replace(can_keep=self.can_keep)
