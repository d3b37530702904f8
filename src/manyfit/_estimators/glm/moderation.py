"""Moderates a GLM: its free scale, or a negative binomial's variation.

A likelihood's signed root is divided by the moderated scale in place of the fit's own. That is the
quasi-likelihood F test of Lund, Nettleton, McCarthy and Smyth (2012), Statistical Applications in
Genetics and Molecular Biology 11(5), article 8.

A negative binomial's variance is not one scale times known numbers, but near the mean count it is
v·μ², where v = 1/μ + α is the squared coefficient of variation. So v is shrunk. Its estimate is
that of maximum likelihood, times the rows over the spare rows. At α = 0 Pearson's statistic takes
the place of the rows, so that it can fall under a Poisson's by chance.

Rows that separation fits exactly are not spare (Lun and Smyth 2017, Statistical Applications in
Genetics and Molecular Biology 16, 83–93).
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ..._engine.tables import Tables
from ..._kernels.batch.results import SEPARATED
from ..._results.empirical_bayes.moderation import Learned, Moderation
from ..._results.statistics import Statistics
from ..._spec import PROFILE_KNOTS, ROOT_AT_ZERO
from .dispersion import LEAST_DISPERSION
from .roots import TESTED_SCALE

if TYPE_CHECKING:
    from ..._results.empirical_bayes.priors import Posterior, VariancePrior


class _ScaleModeration(Moderation):
    def __init__(self, statistics: Statistics) -> None:
        super().__init__(statistics)
        if "pearson" not in statistics.tables.outputs:
            raise ValueError("These fits were saved without what moderate needs; fit them again.")

    def outputs(self, scales: np.ndarray) -> dict[str, np.ndarray]:
        return {"error_scale": scales, "dispersion": scales**2}

    def for_tests(self, learned: Learned) -> Posterior | None:
        """They have a scale of their own (`scales.py`), which is moderated in the same way."""
        from ..._results.empirical_bayes import priors  # it imports much of SciPy

        tested = self.statistics.tables.outputs.get(TESTED_SCALE.name, learned.scales)
        if not (tested > learned.scales).any():
            return super().for_tests(learned)
        scales = np.fmax(tested, learned.scales)
        prior = self.prior(scales, learned.df, learned.trend, learned.robust)
        widened = super().for_tests(learned._replace(scales=scales, prior=prior))
        return widened or priors.update(prior, scales, learned.df)

    def _root_changes(self, new: dict[str, np.ndarray]) -> np.ndarray | float:
        """Any that do not follow from the scale, as multiples for (fits, terms)."""
        return 1.0

    def root_outputs(self, new: dict[str, np.ndarray], scales: np.ndarray) -> dict[str, np.ndarray]:
        old = self.statistics.tables.outputs
        if TESTED_SCALE.name not in old:
            return {}
        multiples = (old[TESTED_SCALE.name] / scales)[:, None] * self._root_changes(new)
        at_zero = old[ROOT_AT_ZERO.name] * multiples
        knots = old[PROFILE_KNOTS.name].copy()
        knots.reshape(len(knots), -1, at_zero.shape[1], 2)[..., 1] *= multiples[:, None]
        return {ROOT_AT_ZERO.name: at_zero, PROFILE_KNOTS.name: knots, TESTED_SCALE.name: scales}

    def means(self) -> np.ndarray:
        means = self.statistics.mean_response
        return np.log(means) if self.statistics.family.power else means


def _switched_off(zeros: np.ndarray, mean: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
    """Half the likelihood ratio for each row, of a group of zeros against one that has all the
    counts. `zeros` is the first group's share of the rows.
    """
    size = 1 / np.maximum(dispersion, LEAST_DISPERSION)
    rest = mean / (1 - zeros)
    shift = (rest + size) * np.log1p((rest - mean) / (mean + size))
    return zeros * size * np.log1p(mean / size) + (1 - zeros) * (rest * np.log(rest / mean) - shift)


class _CountModeration(_ScaleModeration):
    def _variation(self, dispersion: np.ndarray) -> np.ndarray:
        return 1 / self.statistics.mean_response + dispersion

    def _rows_left(self) -> np.ndarray:
        """Those whose means are not zero."""
        fit = self.statistics
        rows = fit.count.copy()
        separated = np.flatnonzero(fit.has(SEPARATED))
        diagonals = np.diagonal(fit.tables.take(separated).inverse_factors(), 0, 1, 2)
        finite_rank = np.count_nonzero(diagonals > 0, axis=1)
        rows[separated] = finite_rank + (fit.df_test + fit.fitted_rank - fit.rank)[separated]
        return rows

    def scales(self) -> np.ndarray:
        fit = self.statistics
        squares = np.where(fit.dispersion > 0, self._rows_left(), fit.pearson)
        variation = self._variation(fit.dispersion) * squares / fit.df_test
        return np.where(np.isfinite(fit.error_scale), np.sqrt(variation), np.nan)

    def prior(
        self, scales: np.ndarray, df: np.ndarray, trend: np.ndarray | None, robust: bool
    ) -> VariancePrior:
        from ..._results.empirical_bayes import count_priors  # it imports much of SciPy

        fit = self.statistics
        totals = fit.mean_response * fit.count / fit.fitted_rank
        counts = count_priors.Counts(scales**2, df, 1 / fit.mean_response, totals)
        return count_priors.estimate(counts, self.means() if trend is None else trend, robust)

    def for_tests(self, learned: Learned) -> None:
        """The prior is widened already."""

    def outputs(self, scales: np.ndarray) -> dict[str, np.ndarray]:
        fit = self.statistics
        dispersion = np.maximum(scales**2 - 1 / fit.mean_response, 0)  # never under a Poisson's
        ratios = self._variation(dispersion) / self._variation(fit.dispersion)
        dispersion = np.where(np.isnan(scales), fit.dispersion, dispersion)
        return {"error_scale": np.sqrt(ratios), "dispersion": dispersion}

    def _root_changes(self, new: dict[str, np.ndarray]) -> np.ndarray:
        """An infinite term's rows are far from the mean count, so its likelihood ratio does not go
        as 1/v. It is taken to change with α as that of two groups does.
        """
        fit = self.statistics
        fits = np.flatnonzero(fit.has(SEPARATED))
        zeros = 1 - self._rows_left()[fits] / fit.count[fits]
        after, before = (
            _switched_off(zeros, fit.mean_response[fits], dispersion[fits])
            for dispersion in (new["dispersion"], fit.dispersion)
        )
        change = np.ones(len(fit.tables))
        change[fits] = np.sqrt(after / before) * new["error_scale"][fits]
        return np.where(np.isnan(fit.coef), change[:, None], 1)


def moderation_of(statistics: Statistics) -> Moderation:
    return (_ScaleModeration if statistics.family.free else _CountModeration)(statistics)


class _Moderated(np.ndarray):
    """Owns the memory of moderated dispersions. Callers get plain views of it, by which a refit
    knows that they were estimated.
    """

    df: np.ndarray

    def part(self, shape: tuple, index: tuple) -> np.ndarray:
        """For a call that cuts its fits, which have this shape, into blocks."""
        values, df = (np.asarray(own).reshape(shape)[index] for own in (self, self.df))
        return with_df(values.ravel(), df.ravel()).reshape(values.shape)


def with_df(dispersion: np.ndarray, df: np.ndarray) -> np.ndarray:
    """The same numbers, which remember these degrees of freedom."""
    owner = _Moderated(dispersion.shape)
    owner[:] = dispersion
    owner.df = df
    return np.asarray(owner)


def allow_for_moderation(tables: Tables, dispersion: Any) -> None:
    """If the fits were given a moderated fit's dispersions, test them on its degrees of freedom."""
    owner = dispersion
    while isinstance(owner, np.ndarray) and not isinstance(owner, _Moderated):
        owner = owner.base
    if isinstance(owner, _Moderated) and np.array_equal(owner, dispersion.ravel(), equal_nan=True):
        df = tables.outputs["df_test"]
        tables.outputs["df_test"] = np.minimum(df, owner.df)
