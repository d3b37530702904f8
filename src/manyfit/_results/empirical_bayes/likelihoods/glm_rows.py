"""A GLM's likelihood, from its rows.

With the mean μ, its slope μ′ by the linear predictor and the variance V, a row of weight w has the
score w·x·(y − μ)·μ′/V and the information w·xxᵀ·μ′²/V. Both are averaged over the linear
predictor's error, a standard deviation to either side.
"""

from collections.abc import Callable
from typing import Self

import numpy as np

from ...._engine.models import family_means
from ...._engine.runner import Runner
from ...._kernels.batch.results import BOUNDARY, FAILED, NOT_CONVERGED, SEPARATED
from ...._kernels.math.families import BINOMIAL, GAUSSIAN, LINKS, NEGATIVE_BINOMIAL, Family
from ...resampling.bundles import bundles
from ...rows.links import to_link_scale
from ...rows.new_rows import NewRows
from ...statistics import Statistics
from ..coefficients.evidence import Weighting
from ..coefficients.matrices import Evidence, triangles
from ..coefficients.noise import with_typical
from ..moderation import is_moderated
from .batches import BATCH_CELLS, RowBatch, join_small
from .iteration import LocalLikelihood, ScoringStep
from .sources import RowSource, check_same_rows

_UNBOUNDED = "log", "logit", "probit", "cloglog"  # the links that allow any linear predictor
_LONGEST_STEP = 3.0  # of such a predictor: a mean's tail is exponential, and no quadratic holds
_ROUNDING = 1e-9  # of a deviance, for each unit of weight


def has_offset(statistics: Statistics) -> bool:
    description = statistics.description
    return "offset" in description.used or bool(getattr(description.coding, "offsets", ()))


def _dispersions(statistics: Statistics) -> np.ndarray:
    if statistics.family.family == NEGATIVE_BINOMIAL:
        return with_typical(statistics.dispersion)
    return np.zeros(len(statistics.tables))


class FamilyRows(RowSource):
    def __init__(self, runner: Runner, family: Family, batches: list[RowBatch], count: int) -> None:
        self.runner = runner
        self.family = family
        self.batches = batches
        self.count = count

    @classmethod
    def read(cls, rows: NewRows) -> Self:
        statistics = rows.statistics
        runner = statistics.runner()
        tasks = runner.map(lambda task: [*map(RowBatch.of, task())], bundles(rows, BATCH_CELLS))
        batches = join_small([batch for task in tasks for batch in task])
        found = cls(runner, statistics.family, batches, len(statistics.tables))
        found._check(statistics)
        return found

    @classmethod
    @np.errstate(all="ignore")
    def of_means(cls, statistics: Statistics) -> Self:
        """An intercept alone needs one row, with the mean response and all the rows' weight.

        The information gives that weight, which takes in a Poisson's exposure. A fit with no event
        has no information. Its exposure is half its deviance at an intercept of zero, and its
        weight otherwise follows from the weights' geometric mean, as it does in the other fits.
        """
        runner = statistics.runner()
        tables = statistics.tables
        family = statistics.family
        count = len(tables)
        is_inside = ~statistics.has(SEPARATED | BOUNDARY | FAILED | NOT_CONVERGED)
        eta = tables.coef[..., None]
        y = statistics.mean_response
        if has_offset(statistics):
            y = np.where(is_inside, family_means(runner, family, eta).mean.ravel(), y)
        ones = np.ones((count, 1, 1))
        batch = RowBatch(
            np.arange(count)[:, None], ones, y[:, None, None], ones, np.zeros(ones.shape)
        )
        found = cls(runner, family, [], count)
        of_one_row = found.terms(runner, batch, eta, _dispersions(statistics))[0].ravel()
        weights = np.where(
            is_inside, 1 / (tables.inverse_factors()[:, 0, 0] ** 2 * of_one_row), np.nan
        )

        if has_offset(statistics):
            others = tables.outputs.get("deviance_root", np.zeros((count, 1)))[:, 0] ** 2 / 2
        else:
            others = statistics.count * np.exp(tables.log_weights / statistics.count)
            others *= np.nanmedian(weights / others) if is_inside.any() else 1
        weights = np.where(is_inside, weights, others)
        is_known = np.isfinite(weights + y) & ~statistics.has(FAILED)
        y, weights = np.where(is_known, [y, weights], 0)[..., None, None]
        found.batches = [batch._replace(y=y, weights=weights)]
        return found

    def _check(self, statistics: Statistics) -> None:
        if is_moderated(statistics) and self.family.family == NEGATIVE_BINOMIAL:
            return  # its deviances are at dispersions that it no longer has
        has_optimum = ~statistics.has(FAILED | NOT_CONVERGED | BOUNDARY | SEPARATED)
        deviances = self.deviances(np.nan_to_num(statistics.tables.coef), _dispersions(statistics))
        sizes = statistics.null_deviance + _ROUNDING * self.total(lambda batch: 1.0)
        check_same_rows(deviances, np.where(has_optimum, statistics.deviance, np.nan), sizes)

    def each(self, work: Callable[[Runner, RowBatch], np.ndarray], *shape: int) -> np.ndarray:
        """Each fit's result, from those of the batches."""
        out = np.zeros((self.count, *shape))
        runner = self.runner.within_task(len(self.batches) == 1)

        @np.errstate(all="ignore")
        def fill(batch: RowBatch) -> None:
            out[batch.fits] = work(runner, batch)

        self.runner.map(fill, self.batches)
        return out

    def total(self, of_rows: Callable[[RowBatch], np.ndarray | float]) -> np.ndarray:
        return self.each(lambda _, batch: np.sum(batch.weights * of_rows(batch), axis=2))

    def deviances(self, coef: np.ndarray, dispersions: np.ndarray) -> np.ndarray:
        def deviance(runner: Runner, batch: RowBatch) -> np.ndarray:
            alpha = dispersions[batch.fits, None]
            means = family_means(runner, self.family, batch.predictors(coef), batch.y, alpha)
            return batch.weighted(means.deviance**2).sum(axis=2)

        return self.each(deviance)

    def terms(
        self, runner: Runner, batch: RowBatch, eta: np.ndarray, dispersions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's information and score about its linear predictor."""
        # A response of −1 is never near the mean, so its Pearson residual gives √V in full.
        means = family_means(runner, self.family, eta, -np.ones(1), dispersions[batch.fits, None])
        slopes = means.slope * (means.pearson / (1 + means.mean)) ** 2  # μ′/V
        slopes[(means.mean == batch.y) & ~np.isfinite(slopes)] = 0  # a mean on its bound
        if self.family.family != GAUSSIAN:
            slopes[means.mean < 0] = np.nan
        return batch.weighted(slopes * means.slope), batch.weighted(slopes * (batch.y - means.mean))

    def _with(self, batches: list[RowBatch], count: int) -> Self:
        return type(self)(self.runner, self.family, join_small(batches), count)

    def take(self, fits: np.ndarray) -> Self:
        numbers = np.full(self.count, -1)
        numbers[fits] = np.arange(len(fits))
        return self._with([batch.renumbered(numbers) for batch in self.batches], len(fits))

    def design(self, own: Evidence, weighting: Weighting) -> Evidence:
        """That of least squares, to which separation is nothing."""
        terms = own.terms

        def roots(_: Runner, batch: RowBatch) -> np.ndarray:
            upper = np.asarray(np.linalg.qr((batch.columns * np.sqrt(batch.weights)).mT, "r"))
            return np.pad(upper, [(0, 0), (0, terms - upper.shape[1]), (0, 0)]).mT[:, None]

        return weighting.evidence(self.each(roots, terms, terms), np.zeros(own.values.shape))

    def likelihood(
        self, statistics: Statistics, own: Evidence, weighting: Weighting, bases: np.ndarray
    ) -> LocalLikelihood:
        dispersions = _dispersions(statistics)
        least = self.deviances(np.nan_to_num(statistics.tables.coef), dispersions)
        least[statistics.has(FAILED | NOT_CONVERGED) | ~np.isfinite(least)] = 0
        batches = [
            batch._replace(columns=bases[batch.fits[:, 0]].mT @ batch.columns)
            for batch in self.batches
        ]
        return _FamilyLikelihood(self._with(batches, self.count), statistics, weighting, least)


class _FamilyLikelihood(LocalLikelihood):
    def __init__(
        self, rows: FamilyRows, statistics: Statistics, weighting: Weighting, least: np.ndarray
    ) -> None:
        self.rows = rows
        self.weighting = weighting
        self.least = least  # each fit's deviance, at its own estimate
        self.dispersions = _dispersions(statistics)
        self.link = LINKS[rows.family.link]
        self.terms = statistics.coef.shape[1]

        totals = rows.total(lambda batch: 1.0)
        means = rows.total(lambda batch: batch.y) / totals
        top = 1.0 if rows.family.family == BINOMIAL else np.inf
        half_an_event = np.minimum(weighting.errors**2 / totals, 1) / 2
        self.levels = np.where(means > 0, means, half_an_event)  # means, off their bounds
        self.levels = np.where(means < top, self.levels, 1 - half_an_event)

        may_be_infinite = statistics.has(SEPARATED | FAILED | NOT_CONVERGED)
        may_be_infinite |= "penalty" in statistics.description.settings  # which hides separation
        self.can_keep = np.repeat(~may_be_infinite[:, None], self.terms, axis=1)
        if statistics.tables.has_intercept:
            self.can_keep[:, 0] = (means > 0) & (means < top)

    def _evidence(
        self, sums: Callable[[Runner, RowBatch], np.ndarray], coef: np.ndarray, rises: np.ndarray
    ) -> Evidence:
        """`sums` gives a batch's information, and then its scores."""
        cells = self.terms * (self.terms + 1) // 2
        both = np.split(self.rows.each(sums, cells + self.terms), [cells], axis=1)
        scoring = ScoringStep(*map(np.ascontiguousarray, both))
        evidence = scoring.evidence(self.rows.runner, self.weighting, coef, rises)
        return evidence._replace(can_keep=self.can_keep)

    def start(self) -> Evidence:
        """From means that lie halfway between each response and the fit's mean response."""

        def sums(runner: Runner, batch: RowBatch) -> np.ndarray:
            means = (np.maximum(batch.y, 0) + self.levels[batch.fits, None]) / 2
            eta = to_link_scale(self.link, means)
            information, scores = self.rows.terms(runner, batch, eta, self.dispersions)
            scores += information * (eta - batch.offset)
            return np.dstack([information @ batch.products().mT, scores @ batch.columns.mT])

        count = self.rows.count
        return self._evidence(sums, np.zeros((count, self.terms)), np.full(count, np.inf))

    def near(self, coef: np.ndarray, cov: np.ndarray) -> Evidence:
        packed = triangles(cov * (2 - np.eye(self.terms)))  # a cell below stands for two

        def sums(runner: Runner, batch: RowBatch) -> np.ndarray:
            products = batch.products()
            eta = batch.predictors(coef)
            errors = np.sqrt(np.maximum(packed[batch.fits] @ products, 0))
            below = self.rows.terms(runner, batch, eta - errors, self.dispersions)
            above = self.rows.terms(runner, batch, eta + errors, self.dispersions)
            information = (below[0] + above[0]) / 2
            scores = (below[1] + above[1]) / 2
            return np.dstack([information @ products.mT, scores @ batch.columns.mT])

        return self._evidence(sums, coef, self.rows.deviances(coef, self.dispersions) - self.least)

    def safe_shares(self, steps: np.ndarray) -> np.ndarray | float:
        if self.link not in _UNBOUNDED:
            return 1.0
        longest = self.rows.each(lambda _, own: np.abs(steps[own.fits] @ own.columns).max(axis=2))
        return _LONGEST_STEP / longest
