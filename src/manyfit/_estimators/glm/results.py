"""What differs from a linear model once a GLM is fitted."""

from typing import Any

import numpy as np

from ..._engine import models
from ..._engine.pvalues import tails
from ..._kernels.math.families import BINOMIAL, NEGATIVE_BINOMIAL, Means
from ..._results.inference.comparison import Comparison
from ..._results.rows.prediction import Predictor
from ..._results.statistics import Statistics, derived
from .families import family_of

_LEAST_EXCESS = 1e-7  # of variance over a Poisson's or a binomial's


class FamilyStatistics(Statistics):
    @derived
    def pseudo_r2(self) -> np.ndarray:
        return 1 - self.deviance / self.null_deviance

    @derived
    def parameters(self) -> np.ndarray:
        return self.fitted_rank + self.description.settings["estimates_dispersion"]


class FamilyPredictor(Predictor):
    """On the response's scale."""

    def _means(self, eta: np.ndarray, *response: Any) -> Means:
        family = family_of(self.statistics.description.settings)
        return models.family_means(self.statistics.runner(), family, eta, *response)

    def predict(self) -> np.ndarray:
        return self._means(super().predict()).mean

    def interval(self, new_observation: bool, level: float) -> tuple[np.ndarray, ...]:
        eta, low, high, stderr, leverage = super().interval(False, level)
        means, lower, upper = self._means(eta), self._means(low).mean, self._means(high).mean
        if "inverse" in self.statistics.description.settings["link"]:  # they swap, or pass the pole
            lower, upper = upper, np.where((low <= 0) & (high > 0), np.inf, lower)
        stderr = stderr * np.abs(means.slope)
        if new_observation:
            lower, upper, stderr = self._new_count(means.mean, stderr, level)
        return means.mean, lower, upper, stderr, leverage

    @np.errstate(all="ignore")
    def _new_count(self, mean: np.ndarray, error: np.ndarray, level: float) -> tuple:
        """Quantiles of the negative binomial or beta-binomial that has the variance of a new row
        and of the fitted mean together. A row's weight is its exposure, or its trials.
        """
        from scipy.stats import betabinom, nbinom

        statistics, rows, tail = self.statistics, self.rows, (1 - level) / 2
        family = family_of(statistics.description.settings)
        size = 1.0 if rows.data.weights is None else rows.as_given(rows.data.weights)
        unit = mean * (1 - mean) if family.family == BINOMIAL else mean
        dispersion = rows.per_row(statistics.dispersion)
        if family.family == NEGATIVE_BINOMIAL:
            dispersion = 1 + dispersion * mean
        normal = statistics.critical(level, np.array([np.inf]))
        widening = rows.per_row(statistics.critical(level) / normal)  # for an estimated dispersion
        variance = unit * dispersion / size + error**2
        excess = np.maximum(widening**2 * variance * size / unit - 1, _LEAST_EXCESS)
        if family.family == BINOMIAL:
            total = np.maximum((size - 1) / excess - 1, _LEAST_EXCESS)
            total = np.where(size > 1, np.minimum(total, 1e7), 1)
            law = betabinom(np.ceil(size), mean * total, (1 - mean) * total)
        else:
            law = nbinom(mean * size / excess, 1 / (1 + excess))
        return law.ppf(tail) / size, law.ppf(1 - tail) / size, np.sqrt(variance)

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
