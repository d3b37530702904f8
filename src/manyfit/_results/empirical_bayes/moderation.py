"""Errors that borrow strength from the other fits (Smyth 2004).

A fit's variance s² on d degrees of freedom becomes (d·s² + d₀·s₀²) / (d + d₀), on d + d₀ of them.
`priors` estimates d₀ and s₀² from all the fits, and `widening` allows for their errors.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..._engine import models
from ..._engine.tables import Tables
from ..._inputs.containers.source import read_block
from ..._kernels.batch.results import NO_RESIDUAL_DF, PERFECT_FIT
from ..._spec import ERROR_FACTOR
from ..description import Description
from ..statistics import Statistics

if TYPE_CHECKING:
    from .priors import Posterior, VariancePrior

_SETTING = "variances"


def is_moderated(statistics: Statistics) -> bool:
    return _SETTING in statistics.description.settings


def has_one_scale(statistics: Statistics) -> bool:
    """Whether each fit's errors are known numbers times one estimated scale."""
    description = statistics.description
    if description.cov != "classical" or description.settings.get("estimates_correlation"):
        return False
    return not statistics.tables.outputs.keys() & {"meat", "df_terms"}


def mean_responses(statistics: Statistics) -> np.ndarray:
    """The weighted means of least-squares fits' responses, if their terms span a constant."""
    tables = statistics.tables
    lowers = models.lower_factors(statistics.runner(), tables)
    coef = tables.coef
    if tables.has_intercept:
        offsets = lowers[:, 1:, 0] / lowers[:, :1, 0]  # of the regressors' means
        return tables.level + np.nansum(coef[:, 1:] * offsets[tables.slots()], axis=1)
    constant = tables.origins()
    means = np.einsum("fjk,fk->fj", lowers[tables.slots(), 1:, 1:], constant)
    return np.nansum(coef * means, axis=1) / np.sum(constant**2, axis=1)


class Learned(NamedTuple):
    """A prior, after what it was estimated from."""

    scales: np.ndarray
    df: np.ndarray
    trend: np.ndarray | None
    robust: bool
    prior: VariancePrior


class Moderation:
    """Of a model whose errors are one estimated scale times known numbers."""

    def __init__(self, statistics: Statistics) -> None:
        self.statistics = statistics
        if is_moderated(statistics):
            raise ValueError("These fits are moderated already.")
        if not has_one_scale(statistics):
            raise ValueError(
                "moderate shrinks one variance for each fit, so it needs classical errors, with "
                "any correlation known."
            )

    def scales(self) -> np.ndarray:
        """The roots of what is shrunk."""
        return self.statistics.error_scale

    def outputs(self, scales: np.ndarray) -> dict[str, np.ndarray]:
        """What follows from the shrunk ones."""
        return {"error_scale": scales, "sigma": self.statistics.sigma}

    def prior(
        self, scales: np.ndarray, df: np.ndarray, trend: np.ndarray | None, robust: bool
    ) -> VariancePrior:
        from . import priors  # it imports much of SciPy

        return priors.estimate(scales, df, trend, robust)

    def for_tests(self, learned: Learned) -> Posterior | None:
        """The scales and degrees of freedom of calibrated tests, if not those of the errors."""
        from . import priors, trends, widening

        prior = learned.prior
        used = learned.df[learned.df > 0]
        terms = 1 if learned.trend is None else trends.SPLINE_TERMS
        added = widening.spread_for_estimation(np.max(prior.df), used.mean(), len(used), terms)
        if not added:
            return None
        widened = prior._replace(df=1 / (np.reciprocal(prior.df) + added))
        return priors.update(widened, learned.scales, learned.df)

    def root_outputs(self, new: dict[str, np.ndarray], scales: np.ndarray) -> dict[str, np.ndarray]:
        """Any signed roots, once these scales divide them. `new` has the other outputs."""
        return {}

    def means(self) -> np.ndarray:
        """What a trend follows: the weighted mean of the response."""
        if self.statistics.description.effects:
            raise ValueError("With absorbed effects, pass each fit's mean response as trend=.")
        return mean_responses(self.statistics)

    def _read_trend(self, trend: Any) -> np.ndarray | None:
        if isinstance(trend, bool | np.bool_):
            return self.means() if trend else None
        values = read_block(trend, "trend", "D").floats()
        shape = self.statistics.description.shape
        if values.shape != shape:
            raise ValueError(
                f"trend has shape {values.shape}; pass a bool, or a number for each fit: {shape}."
            )
        return values.ravel()

    @np.errstate(all="ignore")
    def apply(self, trend: Any, robust: bool) -> tuple[Tables, Description]:
        from . import priors  # it imports much of SciPy

        statistics = self.statistics
        scales = self.scales()
        means = self._read_trend(trend)
        df = np.where((scales < np.inf) & (statistics.df_test > 0), statistics.df_test, 0)
        if means is not None and not np.isfinite(means[df > 0]).all():
            raise ValueError("trend has a gap or an infinity for a fit that has a variance.")
        if (count := np.count_nonzero(df)) < 2:
            raise ValueError(f"moderate needs two fits with spare rows, and there are {count}.")
        prior = self.prior(scales, df, means, robust)
        posterior = priors.update(prior, scales, df)
        moderated = (df > 0) | statistics.has(NO_RESIDUAL_DF)  # these take the prior's variance
        outputs = self.outputs(np.where(moderated, posterior.scales, np.nan))
        outputs["df_prior"] = np.where(moderated, prior.df, np.nan)
        outputs["var_prior"] = np.where(moderated, prior.scales**2, np.nan)

        is_textbook = statistics.description.tests == "textbook"
        tested = None if is_textbook else self.for_tests(Learned(scales, df, means, robust, prior))
        outputs["df_test"] = np.where(moderated, (tested or posterior).df, np.nan)
        tested_scales = outputs["error_scale"]
        if tested is not None:
            factor = np.where(posterior.scales > 0, tested.scales / posterior.scales, 1)
            outputs[ERROR_FACTOR.name] = factor[:, None].repeat(statistics.coef.shape[1], axis=1)
            tested_scales = tested_scales * factor
        outputs |= self.root_outputs(outputs, tested_scales)
        settings = statistics.description.settings | {_SETTING: "moderated"}
        return self._rescaled(outputs), statistics.description.replace(settings=settings)

    def _rescaled(self, outputs: dict[str, np.ndarray]) -> Tables:
        statistics = self.statistics
        old = statistics.tables
        scale = outputs["error_scale"]
        stderr = old.stderr * (scale / statistics.error_scale)[:, None]
        fits = np.flatnonzero(~(statistics.error_scale > 0))  # they have no errors to rescale
        if len(fits):
            found = models.apply(
                statistics.runner(),
                old.take(fits),
                scale[fits],
                ["stderr"],
                np.eye(stderr.shape[1]),
                in_basis=True,
            )
            stderr[fits] = np.where(np.isfinite(old.coef[fits]), found.stderr, np.nan)
        cured = PERFECT_FIT | NO_RESIDUAL_DF
        results = old.results._replace(stderr=stderr, flags=old.flags & ~cured)
        return Tables(results, old.outputs | outputs, old.seen & ~cured, old.rows)
