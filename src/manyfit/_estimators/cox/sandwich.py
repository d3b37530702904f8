"""Robust and clustered errors, and what tests that rest on a few events are referred to."""

import numpy as np

from ..._engine.data import Data
from ..._engine.runner import Runner
from ..._engine.solving.covariance import DF_JOINT, Covariance, reference_of_design
from ..._engine.tables import Tables, packed, unpack
from ..._engine.tracing.likelihood import small_sample_factor, use_meat
from ..._spec import ERROR_FACTOR
from .baseline import MEANS
from .influence import CROSS, SQUARES
from .tables import BASELINE


def reference_of_events(
    runner: Runner, data: Data, covariance: Covariance
) -> dict[str, np.ndarray]:
    """A term's score is made of its events, however many rows are censored. So its bias and degrees
    of freedom are those of least squares on the events alone. If that is aliased, p is 1.
    """
    events = data.without_rows(data.named["event"].values != 1)
    events = events.using(*covariance.columns).replace(intercept=True, min_obs=1)
    found = reference_of_design(runner, events, covariance)
    df = found["df_terms"][:, 1:]
    factors = found[ERROR_FACTOR.name][:, 1:]
    has_test = (df > 0) & (factors > 0)
    return {
        "df_terms": np.where(has_test, df, 1),
        ERROR_FACTOR.name: np.where(has_test, factors, np.inf),
        DF_JOINT: np.where(found[DF_JOINT] > 0, found[DF_JOINT], 1),
    }


def _correct_baselines(tables: Tables, kind: int) -> None:
    """The sums of `influence.py` take the meat's factor for few rows."""
    baselines = tables.outputs[BASELINE.name]
    factors = small_sample_factor(kind, tables.nobs, tables.rank).repeat(baselines.sizes)
    sums = baselines.values[:, MEANS + tables.regressors :]
    sums[:, SQUARES] *= factors
    sums[:, CROSS:] *= factors[:, None]


@np.errstate(all="ignore")
def use_sandwich(
    runner: Runner,
    data: Data,
    tables: Tables,
    covariance: Covariance,
    meats: np.ndarray,
    clusters: np.ndarray,
) -> None:
    """Replace the classical errors. `meats` have no place for an intercept."""
    outputs = tables.outputs
    outputs["parameters"] = tables.rank.astype(float)
    weights = tables.nobs * np.exp(tables.log_weights / tables.nobs)  # their sum, roughly
    use_meat(
        runner, tables, covariance, packed(unpack(meats, data.width), False), clusters, weights
    )
    if BASELINE.name in outputs:
        _correct_baselines(tables, covariance.kind)
    if covariance.calibrated:
        outputs |= reference_of_events(runner, data, covariance)
        df = np.fmin(outputs["df_terms"], outputs["df_test"][:, None])
        outputs["df_terms"] = np.where(np.isnan(tables.stderr), np.nan, df)
        outputs[ERROR_FACTOR.name][np.isnan(tables.stderr)] = np.nan
