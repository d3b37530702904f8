"""A GLM's evidence, taken near its pooled coefficients rather than at its own.

Its information depends on the coefficients. At its own estimate, a count that is high by chance
seems more precise, and so does a logit's slope that is flat by chance, which would bias the means.
Penalised quasi-likelihood (Breslow and Clayton 1993) takes the information at the pooled
coefficients instead, and its variational form (Ormerod and Wand 2012, Journal of Computational and
Graphical Statistics 21, 2–17) averages over their errors. That needs rows, and a fit keeps none. So
it gets stand-ins: normal points, weighted so that they have its estimate and its information.

A stand-in is x = Lu / L₀₀, where u is a 1 and then a standard normal point. Its linear predictor is
uᵀLᵀβ / L₀₀, and its response is its own fit's mean.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from ...._engine.models import family_means
from ...._engine.runner import Runner
from ...._engine.tables import unpack
from ...._kernels.batch.results import FAILED, NOT_CONVERGED, SEPARATED
from ...._kernels.math.families import BINOMIAL, LINKS, NEGATIVE_BINOMIAL, Family
from ...rows.links import to_link_scale
from ...statistics import Statistics
from .matrices import Evidence, places, solve, triangles, whiten

_CURVED = "log", "logit", "probit", "cloglog"  # the links that allow any linear predictor
_MOST_ON_GRID = 3  # regressors; more get a sample of points
_MOST_ON_FINE_GRID = 2  # which reaches the rows that a steep fit gives little weight
_FARTHEST = 10.0  # a fit whose stand-ins' linear predictors move further keeps its own evidence


@functools.cache
def _normal_points(regressors: int) -> tuple[np.ndarray, np.ndarray]:
    """Each u and its share. Their mean and covariance are exact."""
    if regressors <= _MOST_ON_GRID:
        count = 5 if regressors <= _MOST_ON_FINE_GRID else 3
        nodes, weights = np.polynomial.hermite_e.hermegauss(count)
        grid = np.array([*itertools.product(range(count), repeat=regressors)], np.int64)
        points = nodes[grid]
        shares = np.prod(weights[grid], axis=1)
    else:
        half = np.random.RandomState(0).standard_normal((8 * regressors, regressors))
        half = np.linalg.qr(half)[0] * np.sqrt(len(half))
        points = np.concatenate([half, -half])
        shares = np.ones(len(points))
    return np.column_stack([np.ones(len(points)), points]), shares / shares.sum()


def _has_offset(statistics: Statistics) -> bool:
    description = statistics.description
    return "offset" in description.used or bool(getattr(description.coding, "offsets", ()))


def is_curved(statistics: Statistics) -> bool:
    return statistics.tables.has_intercept and LINKS[statistics.family.link] in _CURVED


def only_means(statistics: Statistics, evidence: Evidence) -> np.ndarray:
    """The fits that separation has left with nothing but their mean response, as one of zeros.

    They get one stand-in, at their origin, with that response and the weight of all their rows.
    If they have both yeses and noes, it is instead one of each, on the boundary between them.
    """
    has_mean = "mean_response" in statistics.tables.outputs and not _has_offset(statistics)
    is_empty = statistics.has(SEPARATED) & ~statistics.has(FAILED | NOT_CONVERGED)
    return is_empty & (evidence.rank == 0) & (has_mean and is_curved(statistics))


def _on_boundary(points: np.ndarray, coef: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """The nearest points, by the regressors' covariance, whose linear predictors are zero."""
    root = np.linalg.inv(basis)[1:]
    directions = coef @ root.T @ root
    distances = np.vecdot(points, coef) / np.vecdot(directions, coef)
    return points - distances[:, None] * directions


class StandIns(NamedTuple):
    """Arrays have a row for each fit."""

    evidence: Evidence  # at the fits' own estimates
    heights: np.ndarray  # L₀₀, in the terms as they were fitted
    offsets: np.ndarray
    means: np.ndarray  # the response of a fit that has one stand-in, and otherwise NaN
    dispersion: np.ndarray
    family: Family
    is_firth: bool

    @classmethod
    def of(
        cls, statistics: Statistics, evidence: Evidence, scales: np.ndarray, basis: np.ndarray
    ) -> "StandIns":
        """`basis` makes the regressors of a typical fit uncorrelated."""
        tables = statistics.tables
        family = statistics.family
        means = tables.outputs.get("mean_response", np.full(len(tables), np.nan))
        is_lone = only_means(statistics, evidence)
        total = statistics.count * np.exp(np.nan_to_num(tables.log_weights) / statistics.count)
        points = np.insert(tables.origins()[is_lone], 0, 1, axis=1)
        is_split = is_lone & (family.family == BINOMIAL) & (means > 0) & (means < 1)
        moved = is_split[is_lone]
        points[moved] = _on_boundary(points[moved], tables.coef[is_split], basis)
        total[is_split] *= 2 / statistics.count[is_split]  # a yes and a no
        lone = np.zeros((len(points), evidence.terms, evidence.terms))
        lone[:, :, 0] = points
        roots = evidence.roots.copy()
        roots[is_lone] = triangles(lone) * (np.sqrt(total) / scales)[is_lone, None]

        heights = roots[:, 0]
        offsets = np.zeros(len(tables))
        if _has_offset(statistics):  # on average, what the mean response leaves of the level
            levels = to_link_scale(LINKS[family.link], means)
            offsets = np.nan_to_num(levels - evidence.values[:, 0] / heights, posinf=0, neginf=0)
        dispersion = np.zeros(len(tables))
        if family.family == NEGATIVE_BINOMIAL:
            dispersion = with_typical(statistics.dispersion)
        means = np.where(is_lone, np.where(is_split, 0.5, means), np.nan)
        is_firth = statistics.description.settings.get("penalty") == "Firth"
        evidence = evidence._replace(roots=roots)
        return cls(evidence, heights, offsets, means, dispersion, family, is_firth)

    def _at_predictors(self, runner: Runner, eta: np.ndarray) -> tuple[np.ndarray, ...]:
        """The means, the weights μ′²/V, and μ′/V, which turns a residual into a score."""
        found = family_means(runner, self.family, eta)
        shifted = found.mean + found.slope  # whose Pearson residual is the weight's root
        weights = (
            family_means(runner, self.family, eta, shifted, self.dispersion[:, None]).pearson ** 2
        )
        return found.mean, weights, weights / found.slope

    def _rows(self, runner: Runner, kept: np.ndarray) -> tuple[np.ndarray, ...]:
        """Their linear predictors at the fit's own estimate, their responses, and their weights
        over L₀₀².
        """
        points, shares = _normal_points(self.evidence.terms - 1)
        heights = self.heights[:, None]
        eta = self.evidence.values @ points.T / heights + self.offsets[:, None]
        y, weights, _ = self._at_predictors(runner, eta)
        if self.is_firth:  # which adds h/2 to a count and h to its trials, at the leverage h
            leverage_per_row = (kept @ points.T**2) * weights / heights**2
            y = y - leverage_per_row * (0.5 - y * (self.family.family == BINOMIAL))
        is_lone = ~np.isnan(self.means)[:, None]
        return (
            eta,
            np.where(is_lone, self.means[:, None], y),
            shares / np.where(is_lone, 1, weights),
        )

    def at(self, runner: Runner, coef: np.ndarray, cov: np.ndarray) -> Evidence:
        """That of a step of Fisher scoring, averaged over coefficients of this mean and covariance.

        The average is over each linear predictor, a standard deviation to either side.
        """
        evidence = self.evidence
        terms = evidence.terms
        points = _normal_points(terms - 1)[0]
        squares = points[:, :, None] * points[:, None]
        heights = self.heights[:, None]
        roots = unpack(evidence.roots, terms)
        kept = np.diagonal(roots, 0, 1, 2) > 0
        whitened = whiten(evidence.roots, coef)
        moves = (whitened - evidence.values) @ points.T / heights
        errors = np.sqrt(np.tensordot(roots.mT @ cov @ roots, squares, ([1, 2], [1, 2]))) / heights

        eta, y, sizes = self._rows(runner, kept)
        weights = scores = np.zeros(eta.shape)
        for side in -errors, errors:
            means, own_weights, slopes = self._at_predictors(runner, eta + moves + side)
            weights = weights + sizes * own_weights / 2
            scores = scores + sizes * slopes * (y - means) / 2
        information = weights @ triangles(squares) * triangles(kept[:, :, None] & kept[:, None])
        sums = heights * (scores @ points) * kept
        sums += np.einsum("fjk,fk->fj", information[:, places(terms)], whitened)
        found = solve(runner, information, sums)

        new_roots = triangles(roots @ unpack(found.roots, terms))
        is_lone = ~np.isnan(self.means)[:, None]
        usable = is_lone | (np.abs(moves) < _FARTHEST).all(axis=1, keepdims=True)
        usable &= np.isfinite(new_roots.sum(axis=1) + found.values.sum(axis=1))[:, None]
        return evidence._replace(
            roots=np.where(usable, new_roots, evidence.roots * ~is_lone),
            values=np.where(usable, found.values, evidence.values),
        )


def with_typical(values: np.ndarray) -> np.ndarray:
    """The median, for a fit that has none."""
    known = np.isfinite(values)
    return np.where(known, values, np.median(values[known]))
