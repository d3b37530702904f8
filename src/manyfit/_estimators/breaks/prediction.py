"""Predictions, each from the regime that its row's time falls in."""

import dataclasses
import sys
from typing import Any

import numpy as np

from ..._checks import is_count
from ..._engine.grouping import positions_within
from ..._inputs.keys.by import read_column
from ..._inputs.keys.series import read_times
from ..._results.rows.positions import recall_argument
from ..._results.rows.prediction import Predictor
from ..series.zones import check_zone, zone_of_times
from .times import HAS_ZONE, OWN_DATES, TIME_KIND, as_stamps, has_reached, own_dates

_KINDS = {"M": "dates", "m": "durations", None: "numbers"}


def _check_regime(regime: Any, on: Any) -> None:
    if not is_count(regime, -sys.maxsize) or regime > sys.maxsize:
        raise ValueError(
            f"regime is {regime!r:.40}; pass a whole number: 0 for the first, or -1 for the last."
        )
    if on is not None:
        raise ValueError("Pass on= to find each row's regime, or regime= for all of them.")


class RegimePredictor(Predictor):
    keywords = "on", "regime"

    def _along_rows(self, values: np.ndarray) -> np.ndarray:
        """With axes for the responses after the rows'."""
        return np.expand_dims(values, tuple(range(1, len(self.rows.shapes.responses) + 1)))

    def _row_numbers(self) -> np.ndarray:
        """Within each series, whose rows these must be."""
        rows = self.rows
        numbers = np.arange(rows.shapes.rows)
        lengths = np.full(len(numbers), len(numbers))
        if (groups := rows.by_group()) is not None:
            order, edges = groups
            sizes = np.diff(edges)
            numbers[order[: edges[-1]]] = positions_within(sizes)
            lengths[order[: edges[-1]]] = np.repeat(sizes, sizes)
        fitted = rows.per_row(np.where(self.statistics.n_breaks, self.statistics.length, np.nan))
        if (np.abs(fitted - self._along_rows(lengths)) > 0).any():
            raise ValueError(
                "The fit's rows had no times, and these are not as many, so their regimes are not "
                "known. Pass their row numbers in the series as on=, or regime=-1 for the last."
            )
        return numbers

    def times(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The rows', and where they are null."""
        description = self.statistics.description
        source = self.rows.source
        assert source is not None
        on = self.rows.own.get("on")
        if on is None and description.memory.get(OWN_DATES):
            on = own_dates(source)
        on = recall_argument(description, source, "on", on, True)
        if on is None:
            return self._row_numbers(), None
        times, null = read_times(read_column(source, on, "on", self.rows.shapes.rows))
        kind = times.dtype.kind if times.dtype.kind in "mM" else None
        if kind != (fitted := description.memory.get(TIME_KIND)):
            raise TypeError(
                f"The fit's times were {_KINDS[fitted]}, and on holds {_KINDS[kind]}. Pass "
                f"{_KINDS[fitted]} again."
            )
        if (had_zone := description.memory.get(HAS_ZONE)) is not None:
            check_zone(had_zone, zone_of_times(source, on), times)
        return times, null

    @np.errstate(invalid="ignore")
    def regimes(self) -> np.ndarray:
        """Each row's, or NaN, in a shape that broadcasts to the predictions'."""
        rows = self.rows
        breaks = rows.per_row(self.statistics.n_breaks)
        on, regime = map(rows.own.get, self.keywords)
        if regime is not None:
            _check_regime(regime, on)
            return regime + (breaks + 1) * (regime < 0)
        if on is None and self.statistics.description.varying("row"):
            return breaks  # a row is at its window's end, or after it
        times, null = self.times()
        stamps = self._along_rows(as_stamps(times))
        found = np.where(np.isnan(breaks), np.nan, np.zeros(stamps.shape[:-1]))
        for k in range(self.statistics.most):
            found += has_reached(stamps, rows.per_row(self.statistics.break_stamps[:, k, 0]))
        return found if null is None else np.where(self._along_rows(null), np.nan, found)

    def evaluate(self, wanted: list[str], interval: Any = None) -> dict[str, np.ndarray]:
        regimes = self.regimes()
        found: dict[str, np.ndarray] = {}
        for k, own in enumerate(self.statistics.each_regime):
            chosen = regimes == k
            if chosen.any() or not found:
                plain = Predictor(dataclasses.replace(self.rows, statistics=own))
                for name, values in plain.evaluate(wanted, interval).items():
                    found[name] = np.where(chosen, values, found.get(name, np.nan))
        return found
