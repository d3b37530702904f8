"""Predictions on the response's scale, through a family's link."""

from typing import Any

import numpy as np

from ..._engine import models
from ..._kernels.math.families import BINOMIAL, GAUSSIAN, IDENTITY, LINKS, NEGATIVE_BINOMIAL, Means
from ..._results.rows.links import INVERSE_LINKS
from ..._results.rows.prediction import SQUARED_ERROR, Predictor, RowScores
from .new_counts import LEAST_EXCESS, binomial_bounds, negative_binomial_bounds


class FamilyPredictor(Predictor, serves=True):
    """On the response's scale."""

    def _means(self, eta: np.ndarray, *response: Any) -> Means:
        family = self.statistics.family
        return models.family_means(self.statistics.runner(), family, eta, *response)

    def predict(self) -> np.ndarray:
        return self._means(super().predict()).mean

    @property
    def link(self) -> str:
        return LINKS[self.statistics.family.link]

    def mean(self, *indices: Any) -> list:
        return [INVERSE_LINKS[self.link](indices[0])]

    def working_weights(self) -> np.ndarray:
        """A response of μ + μ′ has their root as its Pearson residual."""
        means = self._means(super().predict())
        return self.from_response(means.mean + means.slope, "pearson") ** 2

    def interval(self, new_observation: bool, level: float) -> tuple[np.ndarray, ...]:
        family = self.statistics.family
        if (family.family, family.link) == (GAUSSIAN, IDENTITY):
            return super().interval(new_observation, level)
        eta, low, high, stderr, leverage = super().interval(False, level)
        means = self._means(eta)
        stderr = stderr * np.abs(means.slope)
        if new_observation:
            return means.mean, *self._new_count(means.mean, stderr, level), leverage
        lower = self._means(low).mean
        upper = self._means(high).mean
        if "inverse" in LINKS[family.link]:  # they swap, or pass the pole
            lower, upper = upper, np.where((low <= 0) & (high > 0), np.inf, lower)
        return means.mean, lower, upper, stderr, leverage

    @np.errstate(all="ignore")
    def _new_count(self, mean: np.ndarray, error: np.ndarray, level: float) -> tuple:
        """Quantiles of the negative binomial or beta-binomial that has the variance of a new row
        and of the fitted mean together. A row's weight is its exposure, or its trials.

        A scale under 1 makes the law's steps that much finer, and the bounds lie between steps.
        """
        statistics = self.statistics
        rows = self.rows
        tail = (1 - level) / 2
        family = statistics.family
        size = 1.0 if rows.data.weights is None else rows.as_given(rows.data.weights)
        unit = mean * (1 - mean) if family.family == BINOMIAL else mean
        dispersion = rows.per_row(statistics.dispersion)
        if family.family == NEGATIVE_BINOMIAL:
            dispersion = 1 + dispersion * mean
        finer = family.free & (dispersion < 1)
        size = np.where(finer, size / dispersion, size)
        dispersion = np.where(finer, 1, dispersion)
        normal = statistics.critical(level, np.array([np.inf]))
        widening = rows.per_row(statistics.critical(level)) / normal  # for an estimated dispersion
        variance = unit * dispersion / size + error**2
        widened = widening**2 * variance
        excess = np.maximum(widened * size / unit - 1, LEAST_EXCESS)
        runner = statistics.runner()
        if family.family == BINOMIAL:
            size = np.where(finer, np.maximum(np.rint(size), 1), size)
            low, high = binomial_bounds(runner, mean, size, excess, widened, tail)
        else:
            low, high = negative_binomial_bounds(runner, mean * size, excess, tail)
        most = np.where(finer & (family.family == BINOMIAL), size, np.inf)
        low = np.maximum(low - finer / 2, 0)
        high = np.minimum(high + finer / 2, most)
        return low / size, high / size, np.sqrt(variance)

    def from_response(self, y: np.ndarray, kind: str) -> np.ndarray:
        counts = self.statistics.description.settings["family"] == "negative_binomial"
        dispersion = self.rows.per_row(self.statistics.dispersion) if counts else None
        found = self._means(super().predict(), y, dispersion)
        return y - found.mean if kind == "response" else getattr(found, kind)

    @property
    def loss(self) -> str | None:
        """A negative binomial's deviance depends on its own dispersion."""
        family = self.statistics.family
        if family.family == GAUSSIAN:
            return SQUARED_ERROR
        if family.family == NEGATIVE_BINOMIAL:
            return None
        name = "binomial" if family.family == BINOMIAL else f"Tweedie({family.power:g})"
        return f"{name} deviance"

    def against(self, y: np.ndarray) -> RowScores:
        found = super().against(y)
        if self.loss == SQUARED_ERROR:
            return found
        family = self.statistics.family
        is_impossible = (y < 0) | ((y > 1) & (family.family == BINOMIAL))
        deviance = np.where(is_impossible, np.nan, self.from_response(y, "deviance") ** 2)
        return found._replace(deviance=deviance, are_shares=family.family == BINOMIAL)
