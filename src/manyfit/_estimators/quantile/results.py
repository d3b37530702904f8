"""What differs from a linear model once a quantile is fitted."""

from typing import Any

import numpy as np

from ..._results.description import Description
from ..._results.rows.prediction import Predictor, ScoredRows
from ..._results.statistics import Statistics, cached, derived

_ROUNDING = 1e-6  # so that n·q = 1 counts as a whole row


def open_sides(q: np.ndarray, count: np.ndarray) -> np.ndarray:
    """−1 or 1 where less than one row is expected below or above the quantile, and otherwise 0."""
    return np.where(np.minimum(q, 1 - q) * count < 1 - _ROUNDING, np.sign(q - 0.5), 0.0)


def quantiles_of(description: Description, fits: np.ndarray, purpose: str) -> Any:
    """These fits' q. Several values are an axis of the fits, and a single one is stored."""
    q = description.memory.get("q")
    for label in description.labels:
        if label.role == "setting":
            codes = np.broadcast_to(label.code_array(description.shape), description.shape)
            q = label.values[codes.flat[fits]]
    if q is None:
        raise ValueError(f"These fits do not hold their q, which {purpose} needs; fit them again.")
    return q


class QuantilePredictor(Predictor, is_linear=True):
    @property
    def loss(self) -> str:
        description = self.statistics.description
        fits = np.arange(len(self.statistics.tables))
        return f"pinball loss at {np.unique(quantiles_of(description, fits, 'a score'))}"

    def against(self, y: np.ndarray) -> ScoredRows:
        """Twice the loss that was minimised, which at the median is the absolute error."""
        q = quantiles_of(self.statistics.description, self.rows.fits(), "a score")
        predicted = self.predict()
        error = y - predicted
        return ScoredRows(y, predicted, 2 * error * (q - (error < 0)))


class QuantileStatistics(Statistics):
    """All n rows lie inside a tail of share q with chance (1 − q)ⁿ, whatever the noise's law. With
    nq < 1 that is common, and the rows cannot tell how far out the quantile is. So the intercept
    has no limit on that side, and no value there is rejected. The slopes do not depend on it.
    """

    @cached
    def _open(self) -> np.ndarray:
        """The side on which each fit's intercept has no limit: −1, 1, or 0 for neither."""
        if "open_side" not in self.tables.outputs or not self.description.intercept:
            return np.zeros(len(self.tables))
        return np.where(self.stderr[:, 0] > 0, self.open_side, 0)

    @derived
    def tstat(self) -> np.ndarray:
        ratio = super().tstat
        ratio[self._open * ratio[:, 0] < 0, 0] = 0
        return ratio

    @cached
    def has_curved_roots(self) -> bool:  # type: ignore[override]
        return bool(self._open.any())

    def roots_at(self, values: np.ndarray) -> np.ndarray:
        roots = super().roots_at(values)
        roots[self._open * roots[:, 0] < 0, 0] = 0
        return roots

    def values_at(self, roots: np.ndarray) -> np.ndarray:
        values = super().values_at(roots)
        endless = (self._open * roots[:, 0] < 0) & ~np.isnan(values[:, 0])
        values[endless, 0] = np.inf * self._open[endless]
        return values

    def root_of_several(self, stat: np.ndarray, weights: np.ndarray, targets: Any) -> np.ndarray:
        """A contrast that involves the intercept, such as the quantile at some x, is as open."""
        return np.where(self._open * weights[:, 0] * stat < 0, 0, stat)
