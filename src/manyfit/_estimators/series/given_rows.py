"""Series that are given again to a fit's methods, with each row's period on its fit's clock."""

import contextlib
from typing import Any, NamedTuple

import numpy as np

from ..._engine.grouping import positions_within
from ..._engine.numbering import Coded
from ..._inputs.containers.frames import is_tabular, library_of
from ..._inputs.containers.lazy_tables import collected, require_order
from ..._inputs.containers.source import Source
from ..._inputs.formula.coding import FormulaCoding
from ..._inputs.formula.evaluation.lags import RowPeriods, counting_periods
from ..._inputs.formula.layout import Layout
from ..._inputs.keys.by import read_column
from ..._inputs.keys.groups import Groups
from ..._inputs.keys.series import Series, _read_order, sort_rows
from ..._results.description import Description
from ..._results.rows.positions import Matcher, recall_argument
from ..._results.rows.prediction import Predictor
from ..._results.selection import along_keyed_axis, keyed_axis
from ..._results.statistics import Statistics
from ..._warnings import quietly, warn
from .calendars import NO_CLOCK
from .calls import with_batch_axes
from .clocks import CALENDAR, periods_since
from .formula_lags import source_of
from .own_rows import own_rows
from .own_times import given_times, refuse_disorder
from .periods import as_widest, find_periods
from .reading import stand_in
from .runs import Runs
from .statistics import with_series_axis
from .zones import check_zone, zone_of_times

_KINDS = {"M": "dates", "m": "durations"}


def refuse_windows(description: Description) -> None:
    if description.varying("row"):
        raise ValueError("These are the fits of windows; select one, or take fit.latest().")


def as_arguments(description: Description, y: Any, X: Any) -> dict[str, Any]:
    """For `read_new_rows`, from series and their regressors as the estimator took them."""
    if isinstance(description.coding, FormulaCoding):
        if X is not None:
            raise TypeError("The fit came from a table's columns; pass one table, with no X.")
        return {"X": y, "y": None}
    if (X is None) == bool(description.inputs):
        raise TypeError(
            "The fit has regressors; pass them too."
            if X is None
            else "X was passed, but the fit has no regressors beside its lags."
        )
    require_order(y, "y")
    y = collected(y)
    joint = description.spec.joint
    cube = with_series_axis(description).cube
    if cube is not None and library_of(y) == "xarray":
        source = cube.read(stand_in(y, cube.dim, joint) if X is None else X, y, True)
        if X is None:
            source.regressors = [source.regressors[0].at((..., slice(0)))]
            source.names = ()
        return {"X": None, "y": None, "source": source}
    if not is_tabular(y):
        return {"X": with_batch_axes(y, X, joint), "y": y}
    return {"X": stand_in(y, None, joint) if X is None else X, "y": y}


class Placed(NamedTuple):
    """The rows in time. Series k is that of the fits' group k, unless they are windows."""

    series: Series
    numbers: np.ndarray  # each sorted row's period, from its series' first
    periods: np.ndarray  # for each row as given, those since its fit's last row; or NaN
    is_dated: bool  # or else the rows are taken to start where the fitted ones did

    def has_gaps(self) -> bool:
        return bool((self.numbers != positions_within(np.diff(self.series.edges))).any())

    def for_lags(self) -> RowPeriods:
        numbers = self.numbers if self.has_gaps() else None
        return RowPeriods(self.series, numbers, np.isnan(self.periods))

    def rows_at(self, series: np.ndarray, periods: np.ndarray) -> np.ndarray:
        """The row of each of these series that has this period; or −1."""
        edges = self.series.edges
        order = np.append(self.series.row_numbers(), -1)
        first_periods = self.periods[order[edges[series]]]
        count = self.numbers.max(initial=0) + 1
        numbers = np.nan_to_num(periods - first_periods, nan=-1).astype(np.int64)
        places = np.repeat(count * np.arange(len(edges) - 1), np.diff(edges)) + self.numbers
        wanted = np.where((numbers >= 0) & (numbers < count), count * series + numbers, -2)
        found = np.searchsorted(places, wanted)
        return np.where(np.append(places, -1)[found] == wanted, order[found], -1)


def _of_groups(statistics: Statistics, values: np.ndarray, is_grouped: bool) -> np.ndarray:
    """From an output that all the fits of a group share, because they have the same rows."""
    description = statistics.description
    values = values.reshape(description.shape + values.shape[1:])
    ndim = len(description.shape)
    values = np.moveaxis(values, keyed_axis(description), 0) if is_grouped else values[None]
    values = values.reshape(len(values), -1, *values.shape[ndim + (not is_grouped) :])
    if (values != values[:, :1]).any():
        raise ValueError("These fits had different times; select those that had the same.")
    return values[:, 0]


def _given_times(description: Description, source: Source, on: Any, rows: int) -> tuple[Any, Any]:
    """Their column and their zone, if the fit's rows had times."""
    if "on" not in description.used:
        if on is not None:
            raise ValueError("on= was passed, but the fit's rows had no times.")
        return None, None
    if on is None:
        name = description.settings.get("clock", {}).get("name", description.used["on"])
        found = (given_times(name, value) for _, value in source.indexed if is_tabular(value))
        on = next((own for own in found if own is not None), None)
    on = recall_argument(description, source, "on", on, True)
    return read_column(source, on, "on", rows), zone_of_times(source, on)


def check_times(setting: dict[str, Any], times: np.ndarray, zone: Any) -> None:
    """They must be of the kind that the clock was set by."""
    fitted = _KINDS.get(np.dtype(setting["dtype"]).kind, "numbers")
    now = _KINDS.get(times.dtype.kind, "numbers")
    if fitted != now and len(times):
        raise TypeError(f"The fit's times were {fitted}, and these are {now}. Pass {fitted} again.")
    check_zone(setting["zone"] is not None, zone, times)


def _sorted(
    statistics: Statistics, source: Source, rows: int, positions: np.ndarray | None, on: Any
) -> Series:
    """Without the rows of groups that the fits lack."""
    description = statistics.description
    runner = statistics.runner()
    count = 1 if positions is None else description.shape[keyed_axis(description)]
    if positions is None:
        is_own = own_rows(statistics, source.frame)
        positions = np.zeros(rows, np.int64) if is_own is None else is_own - 1
    firsts = np.zeros(count + 1, np.int64)
    groups = Groups(firsts, coded=Coded(np.where(positions < 0, count, positions), firsts))
    times, zone = _given_times(description, source, on, rows)
    if times is None:
        refuse_disorder(runner, source, groups)
    series = sort_rows(runner, rows, groups, times)
    if series.times is not None and "clock" in description.settings:
        check_times(description.settings["clock"], series.times, zone)
    edges = series.edges[:-1]
    return Series(series.order, edges, None if series.times is None else series.times[: edges[-1]])


def _by_clocks(statistics: Statistics, series: Series, clocks: np.ndarray) -> np.ndarray:
    """The sorted rows' periods."""
    setting = statistics.description.settings["clock"]
    assert series.times is not None
    lengths = np.diff(series.edges)
    runs = Runs(lengths[lengths > 0])
    times = as_widest(series.times)
    return periods_since(statistics.runner(), times, runs, clocks[lengths > 0], setting)


def _from_starts(statistics: Statistics, series: Series, fitted: np.ndarray) -> np.ndarray:
    """The sorted rows' periods, if each series starts where the `fitted` ones of it did."""
    lengths = np.diff(series.edges)
    numbers = positions_within(lengths)
    if series.times is not None:  # a climate model's, which no clock keeps
        found = find_periods(statistics.runner(), series, None)
        numbers = numbers if found.numbers is None else found.numbers
        numbers = np.where(np.repeat(found.faults, lengths), np.nan, numbers)
    return numbers - np.repeat(fitted - 1, lengths)


def _place_windows(
    statistics: Statistics, source: Source, rows: int, positions: np.ndarray | None, on: Any
) -> Placed:
    """The rows are those that were fitted. Without `positions`, each is its own window's last."""
    description = statistics.description
    row_order = description.row_order
    assert row_order is not None and row_order.edges is not None
    if not rows:
        none = np.zeros(0, np.int64)
        return Placed(Series(None, np.zeros(1, np.int64)), none, none.astype(float), True)
    if rows != row_order.rows:
        raise ValueError(
            f"There are {rows:,} rows, and the windows' lags need all the {row_order.rows:,} that "
            "were fitted. For other rows, use each series' last window, fit.latest()."
        )
    series = Series(row_order.order, row_order.edges)
    lengths = np.diff(series.edges)
    numbers = positions_within(lengths)
    is_sound: Any = True
    times, zone = _given_times(description, source, on, rows)
    if times is not None:
        series.times = _read_order(times)[0][series.rows()]
        found = find_periods(statistics.runner(), series, zone)
        numbers = numbers if found.numbers is None else found.numbers
        is_sound = np.repeat(found.faults == 0, lengths)
    periods = np.full(rows, np.nan)
    periods[series.rows()] = np.where(is_sound, numbers, np.nan)
    lasts: Any = slice(None)
    if positions is not None:
        lasts = np.append(along_keyed_axis(description, description.varying("row")[0]), 0)[
            positions
        ]
    return Placed(series, numbers, periods - np.nan_to_num(periods[lasts]), True)


def place_in_time(
    statistics: Statistics, source: Source, rows: int, positions: np.ndarray | None, on: Any
) -> Placed:
    """`positions` are as in `NewRows`. A series whose times are at fault has no periods."""
    if statistics.description.varying("row"):
        return _place_windows(statistics, source, rows, positions, on)
    series = _sorted(statistics, source, rows, positions, on)
    lengths = np.diff(series.edges)
    is_dated = "clock" in statistics.description.settings
    periods = np.full(rows, np.nan)
    if not series.edges[-1] or not len(statistics.tables):
        return Placed(series, positions_within(lengths), periods, is_dated)
    is_grouped = positions is not None
    if is_dated:
        clocks = _of_groups(statistics, statistics.clock, is_grouped)
        found = _by_clocks(statistics, series, clocks)
        is_fitted = clocks[lengths > 0, CALENDAR] != NO_CLOCK
    else:
        found = _from_starts(
            statistics, series, _of_groups(statistics, statistics.length, is_grouped)
        )
        is_fitted = True
    runs = Runs(lengths[lengths > 0])
    is_sound = runs.all(np.isfinite(found) & (runs.distances(found, 1) > 0))
    if faulty := np.count_nonzero(is_fitted & ~is_sound):
        fault = "rows that share a period, or times that are not on the calendar that was fitted"
        if not is_grouped:
            raise ValueError(f"The series has {fault}. Pass one row for each of its periods.")
        warn(f"{faulty:,} series have {fault}. Their results are NaN.")
    is_sound = runs.spread(is_sound)
    periods[series.rows()] = np.where(is_sound, found, np.nan)
    numbers = np.where(is_sound, runs.since_first(found), positions_within(lengths))
    return Placed(series, numbers.astype(np.int64), periods, is_dated)


class ClockPredictor(Predictor):
    """For fits that keep a clock, by which their formula's lags count in new rows."""

    keywords = ("on",)

    @staticmethod
    def reading(
        statistics: Statistics, matcher: Matcher, table: Any, own: dict[str, Any]
    ) -> contextlib.AbstractContextManager:
        description = statistics.description

        def number(layout: Layout) -> RowPeriods:
            source = source_of(layout, table)
            positions = None
            if description.varying("group") and not description.varying("row"):
                positions = matcher.group_positions(source, layout.rows)
            with quietly():  # whoever uses the rows warns of their times
                placed = place_in_time(statistics, source, layout.rows, positions, own.get("on"))
            return placed.for_lags()

        return counting_periods(number if "on" in description.used else None)


def check_trend(placed: Placed) -> None:
    """Rows with no times that stop before the fitted ones did may be any stretch of the series."""
    edges = placed.series.edges
    lasts = placed.series.row_numbers()[edges[1:][np.diff(edges) > 0] - 1]
    if not placed.is_dated and (placed.periods[lasts] < 0).any():
        raise ValueError(
            "The trend counts from each series' start, and these rows are fewer than were fitted. "
            "Pass the series from its first row, or fit it with its times as on=."
        )
