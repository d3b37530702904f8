"""Partial pooling of one coefficient: the model of `coefficients`, with that term alone."""

import dataclasses
from typing import Any

import numpy as np

from ..._engine.models import unit_contrasts
from ..._engine.solving.covariance import DF_JOINT
from ..._kernels.batch.results import INVALID_DATA, NOT_CONVERGED, SEPARATED
from ..estimates.estimate import Estimate, wald_fields
from ..statistics import Statistics
from .coefficients.evidence import own_df, root_mean_square
from .coefficients.hierarchy import draw_together
from .coefficients.matrices import Evidence, Families
from .moderation import has_one_scale, is_moderated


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


@np.errstate(all="ignore")
def shrink(statistics: Statistics, term: int) -> Pooled:
    """A fit that says nothing of the term gets the mean, and a perfect one keeps its own."""
    coef = np.where(statistics.estimable[:, term], statistics.coef[:, term], np.nan)
    has_error = np.isfinite(coef) & (statistics.stderr[:, term] > 0)
    if (count := np.count_nonzero(has_error)) < 2:
        raise ValueError(f"shrink needs two fits with a standard error, and there are {count}.")
    stderr, df = _sampling_errors(statistics, term)
    usable = np.isfinite(coef) & (stderr > 0) & (stderr < np.inf)
    if np.count_nonzero(usable) < 2:
        raise ValueError("These fits have too few spare rows between them to be pooled.")

    # In units of the median error, so that no square overflows.
    centre = np.median(coef[usable])
    unit = np.median(stderr[usable])
    roots, values = np.where(usable, [unit / stderr, (coef - centre) / stderr], 0)[..., None]
    evidence = Evidence(roots, values, df, np.fmin(own_df(statistics), df))
    found = draw_together(statistics.runner(), evidence, Families.one(len(df)))

    both = np.array([centre + unit * found.coef[:, 0], unit * np.sqrt(found.cov[:, 0, 0])])
    both = np.where(np.isfinite(coef) & (stderr == 0), [coef, stderr], both)
    unknown = statistics.has(INVALID_DATA | NOT_CONVERGED)
    unknown |= statistics.has(SEPARATED) & np.isnan(coef)
    both = np.where(unknown, np.nan, both)[..., None]
    description = statistics.description
    return Pooled(
        **wald_fields(description, description.shape, both[0], both[1], np.full(len(coef), np.inf)),
        terms=(description.terms[term],),
        mean=float(centre + unit * found.prior.means.item()),
        mean_stderr=float(unit * np.sqrt(found.prior.mean_covs.item())),
        tau=float(unit * np.sqrt(found.prior.spreads.item())),
    )
