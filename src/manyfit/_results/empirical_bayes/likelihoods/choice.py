"""Which fits are pooled by their likelihoods, and where those come from."""

from typing import Any

from ...._engine.solving.covariance import LINEAR
from ...._kernels.batch.results import SEPARATED
from ...._kernels.math.families import GAUSSIAN, IDENTITY, LOG, POISSON
from ...rows.matching import read_new_rows
from ...rows.prediction import LinearisedPredictor, Predictor
from ...statistics import Statistics
from .curve_rows import CurveRows
from .glm_rows import FamilyRows, has_offset
from .sources import RowSource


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


def _without_rows(statistics: Statistics) -> RowSource:
    description = statistics.description
    if means_suffice(statistics):
        return FamilyRows.of_means(statistics)
    raise ValueError(
        f"What a fit of mf.{description.estimator} says of its coefficients depends on where they "
        "are, so pool needs the fitted rows again, as residuals takes them: pool(X=frame) after a "
        "formula, or pool(X=X, y=y). shrink(term) pools one term without them."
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
    if not rows:
        return _without_rows(statistics)
    if "X" not in rows:
        raise TypeError(f"{min(rows)}= was passed without X=, the fitted rows that it goes with.")
    again = read_new_rows(statistics, with_response=True, needs_weights=True, **rows)
    return FamilyRows.read(again) if is_glm else CurveRows(again)
