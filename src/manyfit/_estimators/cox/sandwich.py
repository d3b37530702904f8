"""Robust and clustered errors, and what their tests are referred to."""

import numpy as np

from ..._engine.data import Data
from ..._engine.runner import Runner
from ..._engine.solving.covariance import Covariance
from ..._engine.tables import Tables, packed, unpack
from ..._engine.tracing.likelihood import use_meat
from ..likelihoods.sandwiches import refer_sandwich


def use_sandwich(
    runner: Runner,
    data: Data,
    tables: Tables,
    covariance: Covariance,
    meats: np.ndarray,
    clusters: np.ndarray,
) -> None:
    """A term's score is made of its events, however many rows are censored. So its bias and degrees
    of freedom are those of least squares on the events alone.
    """
    tables.outputs["parameters"] = tables.rank.astype(float)
    weights = tables.nobs * np.exp(tables.log_weights / tables.nobs)
    use_meat(
        runner, tables, covariance, packed(unpack(meats, data.width), False), clusters, weights
    )
    if covariance.calibrated:
        events = data.without_rows(data.named["event"].values != 1)
        events = events.using(*covariance.columns).replace(intercept=True, min_obs=1)
        refer_sandwich(runner, tables, covariance, [(events, range(1, data.width + 1))])
