"""Describes a regression on lags to the kernels in `_kernels/series`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._kernels.series.channels import ONES_CHANNEL, TREND_CHANNEL
from ..._kernels.series.lag_fit import AKAIKE, SCHWARZ, LagModel

CRITERIA = {"aic": AKAIKE, "bic": SCHWARZ}


class LagColumn(NamedTuple):
    channel: int
    lag: int = 0
    order: int = 0  # the least of the models that have it


TRENDS: dict[str, list[LagColumn]] = {
    "n": [],
    "c": [LagColumn(ONES_CHANNEL)],
    "ct": [LagColumn(ONES_CHANNEL), LagColumn(TREND_CHANNEL)],
}


def lag_model(regressors: Sequence[LagColumn], responses: Sequence[int]) -> LagModel:
    """`responses` are channels. A channel's lags must rise, and their orders must not fall."""
    columns = [*regressors, *map(LagColumn, responses)]
    places = {(own.channel, own.lag): j for j, own in enumerate(columns)}
    table = [
        (*own, j if own.channel == ONES_CHANNEL else places.get((own.channel, own.lag - 1), -1))
        for j, own in enumerate(columns)
    ]
    reach = max(own.lag for own in columns)
    highest = max(own.order for own in columns)
    return LagModel(np.array(table, np.int64), len(responses), reach, highest)
