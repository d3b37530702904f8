"""One term's likelihood, from the signed root r(θ) that its fit has kept.

| the term | its log-likelihood |
| --- | --- |
| is infinite | log Φ(±r): no sample is more extreme, so a tail probability is the sample's own |
| is of a logit or a log link | −r²/2 + log(u/r), where u is Wald's statistic |
| any other | −(r − r̂)²/2, where r̂ is the root at the estimate |

The second undoes the modification in r* (Barndorff-Nielsen 1986, Biometrika 73, 307–322), and
leaves the likelihood given the other terms' sufficient statistics. The slope and the curvature are
averaged over the pooled value's error (Opper and Archambeau 2009, Neural Computation 21, 786–792).
"""

import numpy as np

from ...._kernels.batch.results import FAILED, NOT_CONVERGED, SEPARATED
from ...._kernels.math.families import LINKS
from ...statistics import Statistics
from ..coefficients.matrices import Evidence
from .iteration import LocalLikelihood

_NODE = np.sqrt(3)  # in standard errors, of Gauss–Hermite quadrature at three points
_LONGEST_STEP = 3.0  # standard errors: a likelihood's tail is straight, and would allow any
_LEAST_REACH = 0.2  # of a fit's own error: nearer nodes would show the seams of its spline
_LEAST_ROOT = 1e-4  # nearer to zero, u/r is taken from just beside it


class ProfileLikelihood(LocalLikelihood):
    """Of γ, where the term is centre + units·γ. A fit with no profile keeps its `own` evidence."""

    def __init__(
        self,
        statistics: Statistics,
        term: int,
        own: Evidence,
        scales: np.ndarray,
        units: np.ndarray | float,
        centre: float = 0.0,
    ) -> None:
        """`scales` are the fits' moderated ones, which replace those that their roots have."""
        self.statistics = statistics
        self.is_term = np.arange(statistics.coef.shape[1]) == term
        self.own = own
        self.units = units
        self.centre = centre
        tested = statistics.tables.outputs.get("tested_scale", statistics.error_scale)
        self.powers = np.where(statistics.has(FAILED | NOT_CONVERGED), np.nan, tested / scales) ** 2

        coef = statistics.coef[:, term]
        self.is_infinite = statistics.has(SEPARATED) & np.isnan(coef)
        self.signs = np.sign(statistics.tables.coef[:, term])
        self.is_canonical = LINKS[statistics.family.link] in ("logit", "log")
        self.at_estimate = self._roots(coef)
        self.crossing = self._values(0.0)
        self.tangent = (self.crossing - self._values(_LEAST_ROOT)) / _LEAST_ROOT  # of u/r there

    def _roots(self, values: np.ndarray) -> np.ndarray:
        given = np.where(self.is_term, values[:, None], np.nan)
        return self.statistics.roots_at(given)[:, self.is_term][:, 0]

    def _values(self, root: float) -> np.ndarray:
        given = np.tile(np.where(self.is_term, root, np.nan), (len(self.powers), 1))
        return self.statistics.values_at(given)[:, self.is_term][:, 0]

    def _logs(self, coef: np.ndarray) -> np.ndarray:
        """Each fit's, which is about zero at its peak."""
        from scipy.special import log_ndtr

        values = self.centre + self.units * coef
        roots = self._roots(values)
        if self.is_canonical:
            ratios = (self.crossing - values) / (roots * self.tangent)
            logs = -(roots**2) / 2 + np.where(np.abs(roots) > _LEAST_ROOT, np.log(ratios), 0)
        else:
            logs = -((roots - self.at_estimate) ** 2) / 2
        infinite = self.is_infinite
        logs[infinite] = np.log(2) + log_ndtr(-self.signs[infinite] * roots[infinite])
        return self.powers * logs

    def start(self) -> Evidence:
        return self.own

    def near(self, coef: np.ndarray, cov: np.ndarray) -> Evidence:
        least = np.nan_to_num(_LEAST_REACH / self.own.roots[:, 0], posinf=0)
        errors = np.sqrt(cov[:, 0, 0])
        reach = np.maximum(_NODE * errors, np.minimum(least, _NODE * errors.max()))
        low, middle, high = (self._logs(coef[:, 0] + side * reach) for side in (-1, 0, 1))
        scores = (high - low) / (2 * reach)
        curvatures = (2 * middle - low - high) / reach**2
        squares = np.maximum(-2 * middle, _LONGEST_STEP**2)
        roots = np.sqrt(np.maximum(curvatures, scores**2 / squares))
        distances = scores / roots
        usable = np.isfinite(distances) & (roots < np.inf)
        return self.own._replace(
            roots=np.where(usable, roots, 0)[:, None],
            values=np.where(usable, roots * coef[:, 0] + distances, 0)[:, None],
            excess=np.where(usable, np.maximum(distances**2 + 2 * np.minimum(middle, 0), 0), 0),
            can_keep=~self.is_infinite[:, None],
        )
