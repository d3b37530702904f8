"""What differs from a linear model once a GLM is fitted."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..._engine import models
from ..._engine.pvalues import tails
from ..._kernels.math.families import FAMILIES, LINKS, Family, Means
from ..._results.inference.comparison import Comparison
from ..._results.rows.prediction import Predictor
from ..._results.statistics import Statistics, derived

_RANGES = {
    "binomial": (
        lambda y: (y < 0) | (y > 1),
        "{} is outside 0 to 1; pass proportions, with the trials as weights",
    ),
    "poisson": (lambda y: y < 0, "{} has a negative value, which a count cannot be"),
    "gamma": (
        lambda y: y <= 0,
        "{} has a value of 0 or less, which the gamma family does not allow",
    ),
}
_RANGES["negative_binomial"] = _RANGES["poisson"]


def response_range(settings: dict) -> tuple[Callable, str] | None:
    return _RANGES.get(settings["family"])


class FamilyStatistics(Statistics):
    @derived
    def pseudo_r2(self) -> np.ndarray:
        return 1 - self.deviance / self.null_deviance

    @derived
    def parameters(self) -> np.ndarray:
        return self.rank + self.description.settings["estimates_dispersion"]


class FamilyPredictor(Predictor):
    """On the response's scale."""

    def _means(self, eta: np.ndarray, *response: Any) -> Means:
        settings = self.statistics.description.settings
        family = Family(FAMILIES.index(settings["family"]), LINKS.index(settings["link"]))
        return models.family_means(self.statistics.runner(), family, eta, *response)

    def predict(self) -> np.ndarray:
        return self._means(super().predict()).mean

    def interval(self, new_observation: bool, level: float) -> tuple[np.ndarray, ...]:
        eta, low, high, stderr, leverage = super().interval(new_observation, level)
        means, lower, upper = self._means(eta), self._means(low).mean, self._means(high).mean
        if self.statistics.description.settings["link"] == "inverse":  # they swap, or pass the pole
            lower, upper = upper, np.where((low <= 0) & (high > 0), np.inf, lower)
        return means.mean, lower, upper, stderr * np.abs(means.slope), leverage

    def from_response(self, y: np.ndarray, kind: str) -> np.ndarray:
        counts = self.statistics.description.settings["family"] == "negative_binomial"
        dispersion = self.rows.per_row(self.statistics.dispersion) if counts else None
        found = self._means(super().predict(), y, dispersion)
        return y - found.mean if kind == "response" else getattr(found, kind)


class LikelihoodRatio(Comparison):
    def _as_squares(self, ratio: np.ndarray) -> np.ndarray:
        """Undoes the logarithm that estimating a variance puts in a likelihood ratio.

        `slack` is what the Poisson variance absorbs before the dispersion has to grow.
        """
        count, scale = self.big.count, self.big.error_scale**2
        slack = np.clip(count - scale * self.big.df_resid, 0, ratio)
        return (slack + count * np.expm1((ratio - slack) / count)) / scale

    def test(self, small: Statistics, tested: np.ndarray) -> tuple[np.ndarray, ...]:
        big, df = self.big, self.big.df_test
        if big.description.settings["estimates_dispersion"]:
            gain = 2 * (big.loglik - small.loglik)
            ratio = self.positive(gain)
            squares = np.where(np.isinf(df), ratio, self._as_squares(ratio))
        else:
            gain = small.deviance - big.deviance
            squares = ratio = self.positive(gain / big.error_scale**2 + 0 * small.error_scale)
        return (gain, ratio + 0 * tested, tails(big.runner(), squares / tested, df, tested), df)
