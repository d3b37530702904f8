"""Which row a lag takes its value from."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ...keys.groups import find_groups, key_array
from ...keys.series import Series, read_times
from ..layout import Layout
from ..rounding import Value


class RowPeriods(NamedTuple):
    """The rows in time. A period that has no row is a gap."""

    series: Series
    numbers: np.ndarray | None  # each sorted row's, from 0; None if each follows the one before
    unplaced: np.ndarray | None = None  # which of the rows as given have no past

    def earlier_rows(self, k: int, rows: int) -> np.ndarray:
        """For each row as given, the one that is k periods before it in its series; or -1."""
        order = self.series.row_numbers()
        earlier = np.full(rows, -1)
        if not len(order):
            return earlier
        owners = np.repeat(np.arange(len(self.series.edges) - 1), np.diff(self.series.edges))
        if self.numbers is None:
            found = np.arange(len(order)) - max(min(k, rows), -rows)
            exists = (found >= 0) & (found < len(order))
            exists &= owners.take(found, mode="clip") == owners
        else:
            count = int(self.numbers.max()) + 1
            places = owners * 2 * count + self.numbers  # too far apart for a lag to join two series
            wanted = places - max(min(k, count), -count)
            found = np.searchsorted(places, wanted)
            exists = places.take(found, mode="clip") == wanted
        earlier[order] = np.where(exists, order.take(found, mode="clip"), -1)
        if self.unplaced is not None:
            earlier[self.unplaced] = -1
        return earlier


Numbering = Callable[[Layout], RowPeriods]
_numbering = contextvars.ContextVar[Numbering | None]("numbering", default=None)


@contextlib.contextmanager
def counting_periods(numbering: Numbering | None) -> Iterator[None]:
    """For an estimator whose rows keep a calendar: a lag that is read meanwhile counts by that."""
    token = _numbering.set(numbering)
    try:
        yield
    finally:
        _numbering.reset(token)


def _check_same_series(layout: Layout, series: Series, by: list, on: Any) -> None:
    """A period with no row has no keys and no other times, so a lag could not count by those."""
    rows = series.rows()
    is_same = on is None or np.array_equal(read_times(on)[0][rows], series.times)  # type: ignore[arg-type]
    if by:
        codes = find_groups(layout.runner, by, sort=False).codes()[rows]
        is_same &= bool(np.isin(np.flatnonzero(np.diff(codes)) + 1, series.edges).all())
    if not is_same:
        raise ValueError(
            "here lag and diff count the periods of each series, so they take no other by= or on= "
            "than the estimator's. Leave those out, or compute the lag as a column first"
        )


@dataclasses.dataclass
class Lags:
    """The last three are a `FormulaCoding`'s."""

    layout: Layout
    periods: bool
    times: dict[str, np.ndarray]  # it gains those of each `on` that is new
    refuses_ties: bool

    @functools.cached_property
    def _on_calendar(self) -> RowPeriods | None:
        numbering = _numbering.get()
        return (
            None if numbering is None or self.layout.kind == "outline" else numbering(self.layout)
        )

    def _by_own_times(self, by: list, on: Any, name: str) -> RowPeriods | None:
        """None for rows that only show what the table holds."""
        layout = self.layout
        if self.periods and not by:
            raise ValueError(
                "within a period, lag would take another row's value. Say whose past it is, as in "
                "lag(x, by=firm)"
            )
        if self.periods and on is None:
            if layout.keys is None:
                raise ValueError("lag needs each row's period; pass the periods as by=")
            on = layout.keys.columns[0]
            name = ""
        steps = None
        if on is not None:
            times, steps = layout.steps(on, self.times.get(name))
            self.times.setdefault(name, times)
        if layout.kind == "outline":
            return None

        allow_ties = on is None and not self.refuses_ties
        if on is None:
            on = layout.column("on")
        if on is None and not by and (dates := layout.column("times")) is not None:
            layout.series(by, dates, False)  # they order nothing, but their ties betray a panel
        series = layout.series(by, on, self.periods, allow_ties)
        return RowPeriods(series, None if steps is None else steps[series.rows()])

    def earlier_rows(
        self, keys: list | None, on: Any, name: str, ks: list[int]
    ) -> list[np.ndarray]:
        """For each k: each row's, or -1. `keys` are the lag's `by`, and `name` its `on` as text.

        On an estimator's calendar it goes back k periods. With times of its own, or in groups that
        are periods, it goes back k of the table's times. Otherwise it goes back k rows.
        """
        layout = self.layout
        by = keys or []
        if (periods := self._on_calendar) is not None:
            _check_same_series(layout, periods.series, by, on)
        elif (periods := self._by_own_times(by, on, name)) is None:
            return [np.arange(layout.rows)] * len(ks)
        found = [periods.earlier_rows(k, layout.rows) for k in ks]
        nulls = [null for column in by if (null := key_array(column)[1]) is not None]
        for earlier in found:
            for null in nulls:  # a row of no known firm has no past
                earlier[null] = -1
            if layout.hidden is not None:
                earlier[layout.hidden[earlier]] = -1
        if keys is None:
            layout.lags_without_keys += found
        return found


def lagged(value: Value, earlier: np.ndarray) -> Value:
    """At each row's earlier row. One that has none has a gap."""
    absent = earlier < 0
    is_object = value.values.dtype.kind in "OUST"
    values = value.values.astype(object if is_object else float, copy=False)[earlier]
    values[absent] = None if is_object else np.nan

    def noise(rows: np.ndarray) -> np.ndarray:
        return value.noise_once(earlier[rows])

    return value.replace(
        values=values,
        gaps=absent if value.gaps is False else absent | value.gaps[earlier],
        find_noise=None if value.find_noise is None else noise,
        slopes=None if value.slopes is None else value.slopes[earlier],
        _asked=(None, None),
    )


def side_by_side(columns: list[Value], ks: list[int]) -> Value:
    """Several lags as one term. A row that lacks any has a gap."""
    first = columns[0]
    if first.values.ndim > 1 or first.values.dtype == object:
        raise ValueError("a list of lags is for one column of numbers; write a term for each")

    def noise(rows: np.ndarray) -> np.ndarray:
        return np.max([column.noise_once(rows) for column in columns], axis=0)

    slopes = [column.slopes for column in columns if column.slopes is not None]
    return first.replace(
        values=np.stack([column.values for column in columns]).T,
        gaps=np.any([column.gaps for column in columns], axis=0),
        find_noise=None if first.find_noise is None else noise,
        is_stored=False,
        fields=tuple(map(str, ks)),
        slopes=np.stack(slopes).T if slopes else None,
    )
