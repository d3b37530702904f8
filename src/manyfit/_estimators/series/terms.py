"""The terms of an autoregression: the trend's, the lags, and X's."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._checks import check_choice, is_count
from ..._inputs.containers.source import INTERCEPT
from ..._kernels.series.channels import FIRST_DATA_CHANNEL
from ..._kernels.series.lag_fit import LagModel
from ..._results.description import Description
from .models import TRENDS, LagColumn, lag_model

_LONGEST_LAG = 10_000  # a year has fewer hours


def read_lags(lags: Any) -> list[int]:
    """In rising order."""
    if is_count(lags, 0) and lags <= _LONGEST_LAG:
        return list(range(1, int(lags) + 1))
    is_listed = isinstance(lags, list | tuple | range) or (type(lags) is np.ndarray and lags.ndim)
    if is_listed and all(is_count(lag, 1) and lag <= _LONGEST_LAG for lag in lags):
        if len(set(lags)) == len(lags):
            return sorted(map(int, lags))
    raise ValueError(
        f"lags is {lags!r:.60}; pass their number, or a list of distinct ones such as [1, 2, 12], "
        f"up to {_LONGEST_LAG:,}. A frame goes after its column's name: ('sales', frame, lags=2)."
    )


def read_trend(trend: Any) -> str:
    return check_choice(trend, "trend", TRENDS)


class Layout(NamedTuple):
    trend: str
    lags: Sequence[int]
    series: int
    exogenous: int  # X's columns

    @classmethod
    def of(cls, description: Description) -> "Layout":
        settings = description.settings
        series = len(settings.get("outcomes", [None]))
        return cls(settings["trend"], settings["lags"], series, description.inputs or 0)

    @property
    def reach(self) -> int:
        return max(self.lags, default=0)

    @property
    def width(self) -> int:
        """The terms of one equation."""
        return len(self.trend_columns()) + self.series * len(self.lags) + self.exogenous

    def trend_columns(self) -> list[LagColumn]:
        return TRENDS[self.trend]

    def lag_terms(self, series: int) -> np.ndarray:
        """The places of one series' lags in an equation."""
        return len(self.trend_columns()) + series + self.series * np.arange(len(self.lags))

    def model(self, nested: bool = False) -> LagModel:
        """If it is `nested`, X comes before the lags, which all orders then have in common."""
        first = FIRST_DATA_CHANNEL + self.exogenous
        responses = range(first, first + self.series)
        X = [LagColumn(channel) for channel in range(FIRST_DATA_CHANNEL, first)]
        lags = [
            LagColumn(channel, lag, order)
            for order, lag in enumerate(self.lags, 1)
            for channel in responses
        ]
        return lag_model([*self.trend_columns(), *(X + lags if nested else lags + X)], responses)

    def names(self, regressors: Sequence[str], outcomes: Sequence[str]) -> tuple[str, ...]:
        """`outcomes` name the series, if there are several."""
        trend = [INTERCEPT, "trend"][: len(self.trend_columns())]
        sources = [f"[{name}]" for name in outcomes] or [""]
        own = [
            *trend,
            *(f"lag{lag}{source}" for lag in self.lags for source in sources),
            *regressors,
        ]
        if not own:
            raise ValueError("There is nothing to fit: there are no lags, no trend and no X.")
        for name, count in [
            *collections.Counter(own).items(),
            *collections.Counter(outcomes).items(),
        ]:
            if count > 1:
                raise ValueError(f"Two terms would be named {name!r}; rename that column.")
        return tuple([f"{outcome}:{name}" for outcome in outcomes for name in own] or own)
