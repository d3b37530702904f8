"""Predictions one step ahead, from the lags of the series that are given."""

import dataclasses
import functools

import numpy as np

from ..._engine.data import Block
from ..._engine.machine import check_memory
from ..._engine.validation.scores import is_inside
from ..._inputs.containers.shapes import fit_rows
from ..._inputs.formula.coding import FormulaCoding
from ..._results.rows.matching import read_new_rows
from ..._results.rows.new_rows import NewRows
from ..._results.rows.prediction import ScoredRows
from .backtests import HELD_OUT, forecast_rows
from .given_rows import ClockPredictor, Placed, check_trend, place_in_time
from .intervals import in_equation, interval_of
from .statistics import SeriesStatistics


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


class LagPredictor(ClockPredictor):
    """Its arrays are (*batch, rows, *responses), and a joint fit's have a last axis of series."""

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
        periods = self.placed.for_lags()
        columns = []
        for lag in self.layout.lags:
            earlier = periods.earlier_rows(lag, self.rows.shapes.rows)
            exists = self._along_rows(earlier >= 0)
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
        design = self.with_design()
        equations = (in_equation(design, k) for k in range(self.layout.series))
        return self._joined([design.evaluate(["fitted"], data=own)["fitted"] for own in equations])

    def interval(self, new_observation: bool, level: float) -> tuple[np.ndarray, ...]:
        design = self.with_design()
        each = [interval_of(design, k, new_observation, level) for k in range(self.layout.series)]
        return tuple(self._joined(list(field)) for field in zip(*each, strict=True))

    def unit_residuals(self, kind: str) -> np.ndarray:
        return self._joined(self._series) - self.predict()

    @np.errstate(all="ignore")
    def residuals(self, kind: str) -> np.ndarray:
        values = self.unit_residuals(kind)
        weights = self.rows.data.weights
        if weights is None or kind == "response":
            return values
        return values * self._joined([np.sqrt(self.rows.as_given(weights))] * self.layout.series)

    @np.errstate(all="ignore")
    def score_rows(self) -> ScoredRows:
        description = self.statistics.description
        y = self._joined(self._series)
        if not description.memory.get(HELD_OUT) or not len(self.statistics.tables):
            return self.against(y)
        ahead = np.where(np.isnan(self._series).all(axis=0), np.nan, self._since_last_value())
        predicted, lower, upper = map(self._joined, forecast_rows(self.rows, self.placed, ahead))
        covered = None if "weights" in description.used else is_inside(y, lower, upper)
        return ScoredRows(y, predicted, covered=covered)
