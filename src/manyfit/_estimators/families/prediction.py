"""Predictions on the response's scale, through a family's link."""

from typing import Any

import numpy as np

from ..._engine import models
from ..._kernels.math.families import BINOMIAL, GAUSSIAN, IDENTITY, LINKS, NEGATIVE_BINOMIAL, Means
from ..._results.rows.links import INVERSE_LINKS
from ..._results.rows.prediction import SQUARED_ERROR, Predictor, ScoredRows
from .new_counts import NewCounts, count_bounds


class FamilyPredictor(Predictor, serves=True):
    """On the response's scale."""

    _found_index: np.ndarray | None = None

    def _means(self, eta: np.ndarray, *response: Any) -> Means:
        family = self.statistics.family
        return models.family_means(self.statistics.runner(), family, eta, *response)

    def _index(self) -> np.ndarray:
        """The linear predictor, which an interval may have found already."""
        return super().predict() if self._found_index is None else self._found_index

    def predict(self) -> np.ndarray:
        return self._means(self._index()).mean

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
        self._found_index = eta
        means = self._means(eta)
        stderr = stderr * np.abs(means.slope)
        if new_observation:
            return means.mean, *self._new_count(means.mean, stderr, level), leverage
        lower = self._means(low).mean
        upper = self._means(high).mean
        if "inverse" in LINKS[family.link]:  # they swap, or pass the pole
            lower, upper = upper, np.where((low <= 0) & (high > 0), np.inf, lower)
        return means.mean, lower, upper, stderr, leverage

    def _new_count(self, mean: np.ndarray, error: np.ndarray, level: float) -> tuple:
        """The bounds of `count_bounds`, and the standard error. A row's weight is its size."""
        statistics = self.statistics
        rows = self.rows
        size = 1.0 if rows.data.weights is None else rows.as_given(rows.data.weights)
        normal = statistics.critical(level, np.array([np.inf]))
        widening = rows.per_row(statistics.critical(level)) / normal
        new = NewCounts(mean, error, size, rows.per_row(statistics.dispersion), widening)
        return count_bounds(statistics.runner(), statistics.family, new, (1 - level) / 2)

    def from_response(self, y: np.ndarray, kind: str) -> np.ndarray:
        counts = self.statistics.description.settings["family"] == "negative_binomial"
        dispersion = self.rows.per_row(self.statistics.dispersion) if counts else None
        found = self._means(self._index(), y, dispersion)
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

    def against(self, y: np.ndarray) -> ScoredRows:
        found = super().against(y)
        if self.loss == SQUARED_ERROR:
            return found
        family = self.statistics.family
        is_impossible = (y < 0) | ((y > 1) & (family.family == BINOMIAL))
        deviance = np.where(is_impossible, np.nan, self.from_response(y, "deviance") ** 2)
        return found._replace(deviance=deviance, are_shares=family.family == BINOMIAL)
