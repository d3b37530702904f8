"""Partial pooling of one coefficient: the normal–normal model, by REML."""

import dataclasses
from typing import Any

import numpy as np

from ..._checks import check_level
from ..description import Description
from ..inference.hypotheses import shaped
from ..records import Keyed
from ..statistics import Statistics

_GRID = np.append(0, np.logspace(-8, 0, 9))  # shares of the greatest variance that can be right


@dataclasses.dataclass(frozen=True, repr=False)
class Pooled(Keyed):
    """What `Fit.shrink` returns. The errors allow for the uncertainty of `mean`, not of `tau`."""

    estimate: Any
    stderr: Any
    mean: float
    mean_stderr: float
    tau: float
    _description: Description

    def conf_int(self, level: float = 0.95) -> np.ndarray:
        """As (*shape, 2)."""
        from scipy.special import ndtri

        margin = self.stderr * ndtri((1 + check_level(level)) / 2)
        return np.stack([self.estimate - margin, self.estimate + margin], axis=-1)

    def _columns(self) -> dict[str, Any]:
        lower, upper = np.moveaxis(self.conf_int(), -1, 0)
        return {"estimate": self.estimate, "stderr": self.stderr, "lower": lower, "upper": upper}


def _between(values: np.ndarray, variances: np.ndarray) -> float:
    """The variance of the true values, at the highest peak of the restricted likelihood."""
    from scipy.optimize import brentq

    def parts(between: float) -> tuple[np.ndarray, float, np.ndarray]:
        weights = 1 / (variances + between)
        total = weights.sum()
        return weights, total, weights * (values - np.sum(weights * values) / total) ** 2

    def slope(between: float) -> float:
        weights, total, squares = parts(between)
        return np.sum(weights * (squares + weights / total)) - total

    def loss(between: float) -> float:
        weights, total, squares = parts(between)
        return np.log(total) + np.sum(squares - np.log(weights))

    grid = _GRID * 2 * (np.ptp(values) ** 2 + variances.max())
    rising = [slope(between) > 0 for between in grid]
    peaks = [
        brentq(slope, *grid[k : k + 2], xtol=1e-300, rtol=1e-12)
        for k in range(len(grid) - 1)
        if rising[k] > rising[k + 1]
    ]
    return min([0.0] * (not rising[0]) + peaks, key=loss)


@np.errstate(all="ignore")
def pool(statistics: Statistics, term: int) -> Pooled:
    """A perfect fit keeps its own estimate, and a fit with no error has none."""
    coef = np.where(statistics.estimable[:, term], statistics.coef[:, term], np.nan)
    stderr = statistics.stderr[:, term] + 0 * coef
    usable = (stderr > 0) & (stderr < np.inf)
    if (count := np.count_nonzero(usable)) < 2:
        raise ValueError(f"shrink needs two fits with a standard error, and there are {count}.")
    centre, unit = np.median(coef[usable]), np.median(stderr[usable])
    values, variances = (coef - centre) / unit, (stderr / unit) ** 2
    between = _between(values[usable], variances[usable])
    weights = 1 / (variances[usable] + between)
    mean, uncertainty = np.sum(weights * values[usable]) / weights.sum(), 1 / weights.sum()
    pull = np.where(variances == 0, 0, variances / (variances + between))
    estimate = centre + unit * (values + pull * (mean - values))
    errors = unit * np.sqrt((1 - pull) * variances + pull**2 * uncertainty)
    return Pooled(
        shaped(statistics, estimate),
        shaped(statistics, errors),
        float(centre + unit * mean),
        float(unit * np.sqrt(uncertainty)),
        float(unit * np.sqrt(between)),
        statistics.description,
    )
