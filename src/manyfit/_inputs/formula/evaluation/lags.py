"""Which row a lag takes its value from."""

import dataclasses
from typing import Any

import numpy as np

from ...keys.groups import key_array
from ...keys.series import Series
from ..layout import Layout
from ..rounding import Value


def _earlier_in_series(series: Series, steps: np.ndarray | None, k: int, rows: int) -> np.ndarray:
    """For each row, the one that is k `steps` before it in its series, or else k rows; or -1."""
    order = series.row_numbers()
    earlier = np.full(rows, -1)
    if not len(order):
        return earlier
    numbers = np.repeat(np.arange(len(series.edges) - 1), np.diff(series.edges))
    if steps is None:
        found = np.arange(len(order)) - max(min(k, rows), -rows)
        exists = (found >= 0) & (found < len(order)) & (numbers.take(found, mode="clip") == numbers)
    else:
        count = int(steps.max()) + 1
        places = numbers * 2 * count + steps[order]  # too far apart for a lag to join two series
        wanted = places - max(min(k, count), -count)
        found = np.searchsorted(places, wanted)
        exists = places.take(found, mode="clip") == wanted
    earlier[order] = np.where(exists, order.take(found, mode="clip"), -1)
    return earlier


@dataclasses.dataclass
class Lags:
    """The last three are a `FormulaCoding`'s."""

    layout: Layout
    periods: bool
    times: dict[str, np.ndarray]  # it gains those of each `on` that is new
    refuses_ties: bool

    def earlier_rows(self, keys: list | None, on: Any, name: str, k: int) -> np.ndarray:
        """For each row, or -1. `keys` are the lag's `by` and `name` the text of its `on`, if any.

        With times of its own, or in periods, it goes back k times. Otherwise it goes back k rows.
        """
        layout = self.layout
        by = keys or []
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
            return np.arange(layout.rows)

        allow_ties = on is None and not self.refuses_ties
        if on is None:
            on = layout.column("on")
        if on is None and not by and (dates := layout.column("times")) is not None:
            layout.series(by, dates, False)  # they order nothing, but their ties betray a panel
        series = layout.series(by, on, self.periods, allow_ties)
        earlier = _earlier_in_series(series, steps, k, layout.rows)
        for column in by:  # a row of no known firm has no past
            if (null := key_array(column)[1]) is not None:
                earlier[null] = -1
        if layout.hidden is not None:
            earlier[layout.hidden[earlier]] = -1
        if keys is None:
            layout.lags_without_keys.append(earlier)
        return earlier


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
