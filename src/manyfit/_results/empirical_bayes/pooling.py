"""Partial pooling of one coefficient: the model of `coefficients`, with that term alone."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from ..._engine.models import unit_contrasts
from ..._engine.profiles import has_profiles
from ..._engine.solving.covariance import DF_JOINT
from ..._kernels.batch.results import INVALID_DATA, NOT_CONVERGED, SEPARATED
from ..estimates.estimate import Estimate, wald_fields
from ..statistics import Statistics
from .coefficients.evidence import read_evidence
from .coefficients.hierarchy import Shrunk, draw_together
from .coefficients.matrices import Evidence, Families
from .coefficients.noise import noise_of_rows, own_df, root_mean_square, with_own_moderation
from .likelihoods.choice import is_plain_glm, means_suffice
from .likelihoods.glm_rows import FamilyRows
from .likelihoods.iteration import settle
from .likelihoods.profiles import ProfileLikelihood
from .moderation import has_one_scale, is_moderated

_MANY_INFINITE = 0.01  # the share of separated fits from which Wald's errors are far from normal


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Pooled(Estimate):
    """What `Fit.shrink` returns: an `Estimate` of each fit's true coefficient.

    Attributes
    ----------
    estimate, stderr : arrays of the fits' shape
        The pooled coefficients. The errors allow for the uncertainty of `mean` and `tau`.
    pvalue
        Twice the chance that the true coefficient has the other sign, given all the fits. It is
        no test of one fit alone.
    mean, mean_stderr : float
        The mean of the true coefficients, and its error.
    tau : float
        Their standard deviation.
    """

    mean: float
    mean_stderr: float
    tau: float

    def _values(self, level: float) -> dict[str, Any]:
        return {name: own for name, own in super()._values(level).items() if name != "df"}


def _sampling_errors(statistics: Statistics, term: int) -> tuple[np.ndarray, np.ndarray]:
    """Each estimate's root mean squared error, from its moderated standard error, and its df."""
    from .priors import squeeze  # it imports much of SciPy

    is_term = np.arange(statistics.coef.shape[1]) == term
    stderr = statistics.stderr[:, term] * statistics.error_factor_of(is_term)
    df = statistics.df_terms[:, term]
    estimated = np.isfinite(stderr) & (df > 0) & (df < np.inf)
    if not is_moderated(statistics) and np.count_nonzero(stderr[estimated]) > estimated.sum() / 2:
        if has_one_scale(statistics):
            unit = stderr / statistics.error_scale
        elif DF_JOINT in statistics.tables.outputs and statistics.description.spec.squares:
            # A term that few rows carry has few degrees of freedom, and leans on its design.
            ones = np.ones(len(stderr))
            plain = unit_contrasts(statistics.runner(), statistics.tables, ones, ["stderr"], False)
            unit = plain.stderr[:, term]
        else:
            unit = statistics.count**-0.5
        estimated &= unit > 0
        posterior = squeeze(stderr / unit, np.where(estimated, df, 0), None, robust=True)
        stderr = np.where(estimated, unit * posterior.scales, stderr)
        df = np.where(estimated, posterior.df, df)
    return np.where(stderr == 0, 0, root_mean_square(stderr, df)), df


class _Drawn(NamedTuple):
    """The term is centre + unit·γ, and `found` is about γ."""

    found: Shrunk
    centre: float
    unit: float
    is_unheard: np.ndarray
    is_unsettled: np.ndarray | bool = False


def _draw_means(statistics: Statistics) -> _Drawn:
    """GLMs of an intercept alone, exactly as `pool` takes them."""
    rows = FamilyRows.of_means(statistics)
    statistics = with_own_moderation(statistics)
    own, weighting = read_evidence(statistics, noise_of_rows(statistics))
    unit = float(1 / np.median(own.roots[own.roots > 0]))
    likelihood = rows.likelihood(statistics, own, weighting, np.full((rows.count, 1, 1), unit))
    found, evidence, is_unsettled = settle(rows.runner, likelihood, Families.one(rows.count), True)
    return _Drawn(found, 0.0, unit, evidence.rank == 0, is_unsettled)


def _check_wald_errors(statistics: Statistics, coef: np.ndarray) -> None:
    """A sandwich leaves no profiles, and with few events its errors go with the estimates."""
    description = statistics.description
    if description.cov == "classical" or description.tests == "textbook":
        return
    is_infinite = statistics.has(SEPARATED) & np.isnan(coef)
    if is_plain_glm(statistics) and is_infinite.mean() > _MANY_INFINITE:
        raise ValueError(
            f"The term is infinite in {is_infinite.sum():,} of these fits, so their events are too "
            "few to shrink by sandwich errors. Use pool(X=...), which takes their rows again."
        )


def _draw_term(statistics: Statistics, term: int, coef: np.ndarray) -> _Drawn:
    """By its profiles if the fits have them, and otherwise by its estimates and their errors."""
    runner = statistics.runner()
    stderr, df = _sampling_errors(statistics, term)
    usable = np.isfinite(coef) & (stderr > 0) & (stderr < np.inf)
    if np.count_nonzero(usable) < 2:
        raise ValueError("These fits have too few spare rows between them to be pooled.")

    # In units of the median error, so that no square overflows.
    centre = np.median(coef[usable])
    unit = np.median(stderr[usable])
    roots, values = np.where(usable, [unit / stderr, (coef - centre) / stderr], 0)[..., None]
    evidence = Evidence(roots, values, df, np.fmin(own_df(statistics), df))
    families = Families.one(len(df))
    if not has_profiles(statistics.tables):
        _check_wald_errors(statistics, coef)
        return _Drawn(draw_together(runner, evidence, families), centre, unit, ~usable)
    scales = statistics.error_scale * stderr / statistics.stderr[:, term]
    if statistics.has(SEPARATED).any():
        scales = np.where(np.isfinite(scales), scales, noise_of_rows(statistics).scales)
    likelihood = ProfileLikelihood(statistics, term, evidence, scales, unit, centre)
    found, evidence, is_unsettled = settle(runner, likelihood, families, False)
    return _Drawn(found, centre, unit, evidence.rank == 0, is_unsettled)


@np.errstate(all="ignore")
def shrink(statistics: Statistics, term: int) -> Pooled:
    """A fit that says nothing of the term gets the mean, and a perfect one keeps its own."""
    if "recent" in statistics.tables.outputs:  # the last values, from which a series is forecast
        raise ValueError(
            "Regressions on their own lags share a bias, which shrinking would not remove, though "
            "it would narrow the intervals. pool() gives pooled coefficients and forecasts."
        )
    coef = np.where(statistics.estimable[:, term], statistics.coef[:, term], np.nan)
    stderr = statistics.stderr[:, term]
    if (count := np.count_nonzero(np.isfinite(coef) & (stderr > 0))) < 2:
        raise ValueError(f"shrink needs two fits with a standard error, and there are {count}.")
    drawn = (
        _draw_means(statistics) if means_suffice(statistics) else _draw_term(statistics, term, coef)
    )
    found, centre, unit, is_unheard, is_unsettled = drawn

    both = np.array([centre + unit * found.coef[:, 0], unit * np.sqrt(found.cov[:, 0, 0])])
    both = np.where(is_unheard & np.isfinite(coef) & (stderr == 0), [coef, stderr], both)
    unknown = statistics.has(INVALID_DATA | NOT_CONVERGED) | is_unsettled
    if not has_profiles(statistics.tables):  # with a flat one, the fit does say nothing
        unknown |= statistics.has(SEPARATED) & np.isnan(coef) & is_unheard
    both = np.where(unknown, np.nan, both)[..., None]
    description = statistics.description
    return Pooled(
        **wald_fields(description, description.shape, both[0], both[1], np.full(len(coef), np.inf)),
        terms=(description.terms[term],),
        mean=float(centre + unit * found.prior.means.item()),
        mean_stderr=float(unit * np.sqrt(found.prior.mean_covs.item())),
        tau=float(unit * np.sqrt(found.prior.spreads.item())),
    )
