"""Which fits are pooled by their likelihoods, and where those come from."""

from typing import Any

import numpy as np

from ...._engine.solving.covariance import LINEAR
from ...._engine.tables import unpack
from ...._kernels.batch.results import BOUNDARY, SEPARATED
from ...._kernels.math.families import GAUSSIAN, IDENTITY, LINKS, LOG, POISSON
from ...rows.matching import read_new_rows
from ...rows.prediction import LinearisedPredictor, Predictor
from ...statistics import Statistics
from ..coefficients.matrices import Evidence
from .curve_rows import CurveRows
from .glm_rows import FamilyRows, has_offset
from .sources import RowSource

# In pooled errors. At twice this, which one term may reach, a 95% interval still covers 94%.
_MOST_BIAS = 0.15


def _has_family(statistics: Statistics) -> bool:
    family = statistics.family
    return family != LINEAR and (family.family, family.link) != (GAUSSIAN, IDENTITY)


def is_plain_glm(statistics: Statistics) -> bool:
    """Whether its rows are independent and unpenalised, so that they give its likelihood."""
    description = statistics.description
    can_refit = description.spec.refit is not None and not description.effects
    return can_refit and _has_family(statistics) and "kernel" not in description.settings


def _is_curve(statistics: Statistics) -> bool:
    return issubclass(statistics.description.spec.predictor or Predictor, LinearisedPredictor)


def means_suffice(statistics: Statistics) -> bool:
    """Whether these are GLMs of an intercept alone, whose rows add up to one."""
    tables = statistics.tables
    if not (is_plain_glm(statistics) and tables.has_intercept and tables.regressors == 0):
        return False
    if not has_offset(statistics):
        return "mean_response" in tables.outputs
    if "penalty" in statistics.description.settings:  # its estimate is not the mean rate
        return False
    knows_exposures = "deviance_root" in tables.outputs or not statistics.has(SEPARATED).any()
    family = statistics.family
    return (family.family, family.link) == (POISSON, LOG) and knows_exposures


def _asking_for_rows(statistics: Statistics) -> ValueError:
    return ValueError(
        f"What these fits of mf.{statistics.description.estimator} say of their coefficients "
        "depends on where those are, so pool needs the fitted rows again, as residuals takes them: "
        "pool(X=frame) after a formula, or pool(X=X, y=y). shrink(term) needs no rows."
    )


def _without_rows(statistics: Statistics) -> RowSource | None:
    """None for GLMs that may be near enough to normal, which `check_near_normal` then decides."""
    if means_suffice(statistics):
        return FamilyRows.of_means(statistics)
    tables = statistics.tables
    is_regular = tables.has_intercept and not tables.seen & (SEPARATED | BOUNDARY)
    is_classical = "meat" not in tables.outputs and "penalty" not in statistics.description.settings
    if is_plain_glm(statistics) and LINKS[statistics.family.link] in ("log", "logit"):
        if is_regular and is_classical:
            return None
    raise _asking_for_rows(statistics)


def check_near_normal(
    statistics: Statistics, precisions: np.ndarray, evidence: Evidence, pooled_cov: np.ndarray
) -> None:
    """For fits that were pooled without their rows. `precisions` are each one's Σ w / scale².

    A GLM's linear predictor is biased by up to half its variance, which averages p / Σ w over the
    rows (Cordeiro and McCullagh 1991, Journal of the Royal Statistical Society B 53, 629–643).
    Pooling keeps that bias, and lowers the variance to tr(cov·LLᵀ) / Σ w.
    """
    informs = evidence.rank > 0
    if not _has_family(statistics) or not informs.any():
        return
    roots = unpack(evidence.roots, evidence.terms)
    variances = np.sum(roots * (pooled_cov @ roots), axis=(1, 2)) / precisions
    biases = evidence.rank / (2 * precisions)
    if not np.mean(biases / np.sqrt(variances), where=informs) < _MOST_BIAS:
        raise _asking_for_rows(statistics)


def _check_sandwiches(statistics: Statistics) -> None:
    """The slopes' design effect comes from the fits with finite estimates, which must be most."""
    has_slopes = statistics.tables.regressors > 0
    if (
        "meat" in statistics.tables.outputs
        and has_slopes
        and statistics.has(SEPARATED).mean() > 0.5
    ):
        raise ValueError(
            "Most of these fits have too few events for a finite estimate, so their sandwich "
            "errors are no guide to pooling. Pool the fits made without cov=."
        )


def likelihood_source(statistics: Statistics, rows: dict[str, Any]) -> RowSource | None:
    """None for fits whose estimates and covariances say all. `rows` are as for `residuals`."""
    description = statistics.description
    is_glm = is_plain_glm(statistics)
    if (_has_family(statistics) and not is_glm) or (
        _is_curve(statistics) and "loss" in description.settings
    ):
        raise ValueError(
            f"These fits of mf.{description.estimator} are neither linear nor of a plain "
            "likelihood, so pool would bias them. shrink(term) pools one term."
        )
    if "status_of_curves" in statistics.tables.outputs:
        raise ValueError(
            "Each of these fits is a set of curves, so they cannot be pooled. shrink(term) pools "
            "one term."
        )
    if not (is_glm or _is_curve(statistics)):
        if rows:
            raise TypeError(f"These fits are pooled without their rows; leave out {min(rows)}=.")
        return None
    if is_glm:
        _check_sandwiches(statistics)
    if not rows:
        return _without_rows(statistics)
    if "X" not in rows:
        raise TypeError(f"{min(rows)}= was passed without X=, the fitted rows that it goes with.")
    again = read_new_rows(statistics, with_response=True, needs_weights=True, **rows)
    return FamilyRows.read(again) if is_glm else CurveRows(again)
