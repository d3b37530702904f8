"""Predictions one step ahead, from the lags of the series that are given; and a backtest's."""

import dataclasses
import functools
from typing import Any

import numpy as np

from ..._engine.data import Block
from ..._engine.machine import check_memory
from ..._engine.validation.scores import SCORED_LEVEL, is_inside
from ..._inputs.containers.shapes import fit_rows
from ..._inputs.formula.coding import FormulaCoding
from ..._results.rows.matching import read_new_rows
from ..._results.rows.new_rows import NewRows
from ..._results.rows.prediction import Predictor, ScoredRows
from .future_rows import groups_of_fits, regressors_at
from .given_rows import Placed, check_trend, place_in_time
from .paths import degrees_of_freedom, from_last_values, limits_of, shock_scales
from .statistics import SeriesStatistics

HELD_OUT = "held_out"  # in the memory of a fold's fit, which is scored by its forecasts


def _with_response(rows: NewRows) -> NewRows:
    """Shared code reads none for a prediction."""
    source = rows.source
    assert source is not None
    if source.response is not None:
        return rows
    if not isinstance(rows.statistics.description.coding, FormulaCoding) or source.frame is None:
        raise TypeError("A prediction from lags needs the series itself; call its fit's predict.")
    frame = source.frame.to_native()
    given = {"with_response": True, "positions": rows.positions, **rows.own}
    return read_new_rows(rows.statistics, frame, **given)


def _refuse_own_lags(coding: Any) -> None:
    """A backtest takes X as known, so these would show it the values that it forecasts."""
    if not isinstance(coding, FormulaCoding):
        return
    series = {name for k in coding.responses for name in coding.factors[k].columns_read()}
    if shown := series & {*coding.columns_used(with_response=False)}:
        raise ValueError(
            f"A regressor is made of the series {min(shown)!r}, whose later values a forecast "
            "cannot know. Put its lags in lags=."
        )


class LagPredictor(Predictor):
    """Its arrays are (*batch, rows, *responses), and a joint fit's have a last axis of series."""

    keywords = ("on",)
    reads_series = True  # so a lazy engine keeps each one's rows together
    statistics: SeriesStatistics

    def __init__(self, rows: NewRows) -> None:
        super().__init__(_with_response(rows))
        self.layout = self.statistics.layout
        self._axis = len(rows.shapes.batch)

    @functools.cached_property
    def placed(self) -> Placed:
        rows = self.rows
        assert rows.source is not None
        on = rows.own.get("on")
        return place_in_time(self.statistics, rows.source, rows.shapes.rows, rows.positions, on)

    @functools.cached_property
    def _series(self) -> list[np.ndarray]:
        rows = self.rows
        assert rows.source is not None and rows.source.response is not None
        blocks = [rows.source.response]
        if self.statistics.description.spec.joint:
            if (shape := blocks[0].values.shape)[1:][-1:] != (self.layout.series,):
                raise ValueError(f"y has shape {shape}; its last axis needs each fitted series.")
            blocks = [blocks[0].at((..., k)) for k in range(self.layout.series)]
        found = (rows.as_given(fit_rows(block, "y", rows.shapes)) for block in blocks)
        return [np.where(np.isinf(own), np.nan, own) for own in found]

    def _joined(self, each: list[np.ndarray]) -> np.ndarray:
        return np.stack(each, axis=-1) if self.statistics.description.spec.joint else each[0]

    def _along_rows(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(*[1] * self._axis, -1, *[1] * len(self.rows.shapes.responses))

    def _since_last_value(self) -> np.ndarray:
        """Each row's periods since its fit's."""
        return self._along_rows(self.placed.periods) + self.rows.per_row(self.statistics.skipped)

    def _lags(self) -> list[np.ndarray]:
        """In the order of the terms. One that a fit has not chosen is 0, and so costs no row."""
        is_chosen = self.statistics.description.settings["select"] is not None
        longest = self.rows.per_row(self.statistics.lags) if is_chosen else None
        is_placed = ~np.isnan(self.placed.periods)
        columns = []
        for lag in self.layout.lags:
            earlier = self.placed.earlier_rows(lag)
            exists = self._along_rows(is_placed & (earlier >= 0))
            for series in self._series:
                column = np.where(exists, series.take(earlier, self._axis), np.nan)
                columns.append(column if longest is None else np.where(lag > longest, 0, column))
        return columns

    def with_design(self) -> NewRows:
        """The rows, with one equation's terms as their regressors, but for an intercept."""
        rows = self.rows
        cells = sum(own.size for own in self._series) * len(self.layout.lags)
        check_memory(8 * cells, "The lags of these series")
        columns = self._lags()
        if self.layout.trend == "ct":
            check_trend(self.placed)
            columns.insert(0, self._since_last_value() + rows.per_row(self.statistics.period))
        design = [rows.shapes.rows_last(Block(column)) for column in columns]
        if self.layout.trend != "n" and not rows.data.intercept:
            design.insert(0, rows.data.constant(1.0))
        data = rows.data.replace(regressors=[*design, *rows.data.regressors])
        return dataclasses.replace(rows, data=data)

    def predict(self) -> np.ndarray:
        rows = self.with_design()
        data = rows.without_response()
        zeros = [data.constant(0.0)] * self.layout.width
        found = []
        for k in range(self.layout.series):
            design = [*zeros * k, *data.regressors, *zeros * (self.layout.series - 1 - k)]
            found.append(rows.evaluate(["fitted"], data=data.replace(regressors=design))["fitted"])
        return self._joined(found)

    def unit_residuals(self, kind: str) -> np.ndarray:
        return self._joined(self._series) - self.predict()

    @np.errstate(all="ignore")
    def residuals(self, kind: str) -> np.ndarray:
        values = self.unit_residuals(kind)
        weights = self.rows.data.weights
        if weights is None or kind == "response":
            return values
        return values * self._joined([np.sqrt(self.rows.as_given(weights))] * self.layout.series)

    def _future(self, steps: int) -> np.ndarray:
        """As in `Origins`, from the fits' last values. What X lacks stays as it was before."""
        if not self.layout.exogenous:
            return np.empty((1, 0))
        periods = np.arange(steps + 1) - self.statistics.skipped[:, None]
        chosen = self.placed.latest_rows(groups_of_fits(self.statistics)[0][:, None], periods)
        X = regressors_at(self.rows, chosen)
        for step in range(1, steps + 1):
            X[:, step] = np.where(np.isnan(X[:, step]), X[:, step - 1], X[:, step])
        return X[:, 1:].reshape(len(X), steps * self.layout.exogenous)

    def _forecast_rows(self) -> list[np.ndarray]:
        """Each row's forecast from its fit's last value, and the limits of its interval."""
        statistics = self.statistics
        _refuse_own_lags(statistics.description.coding)
        ahead = np.where(np.isnan(self._series).all(axis=0), np.nan, self._since_last_value())
        is_later = ahead > 0
        steps = int(ahead.max(initial=1, where=is_later))
        count = len(statistics.tables) * self.layout.series
        check_memory(8 * count * steps * (5 + self.layout.exogenous), "A fold's forecasts")
        shocks = shock_scales(statistics, 1 if "weights" in statistics.description.used else None)
        found = from_last_values(statistics, self._future(steps), shocks, steps)
        estimate, centre, deviation = (own.reshape(count, steps) for own in found)
        df = degrees_of_freedom(statistics)
        limits = limits_of(centre, deviation, df, statistics.threads, SCORED_LEVEL)
        step = np.where(is_later, ahead - 1, 0).astype(np.int64)
        first_series = self.rows.fits() * self.layout.series

        def at_rows(values: np.ndarray) -> np.ndarray:
            each = (values[first_series + k, step] for k in range(self.layout.series))
            return self._joined([np.where(is_later, own, np.nan) for own in each])

        return [at_rows(values) for values in (estimate, *limits)]

    @np.errstate(all="ignore")
    def score_rows(self) -> ScoredRows:
        description = self.statistics.description
        y = self._joined(self._series)
        if not description.memory.get(HELD_OUT) or not len(self.statistics.tables):
            return ScoredRows(y, self.predict())
        predicted, lower, upper = self._forecast_rows()
        covered = None if "weights" in description.used else is_inside(y, lower, upper)
        return ScoredRows(y, predicted, covered=covered)
