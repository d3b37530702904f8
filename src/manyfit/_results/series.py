"""The series that a fit's windows belong to, and the last window of each."""

import math
from typing import NamedTuple

import numpy as np

from .._engine.runner import Runner
from .._inputs.containers.labels import Label
from .._inputs.formula.coding import FormulaCoding
from .._inputs.keys.groups import find_groups, take
from .description import Description
from .selection import along_keyed_axis, keyed_axis, select


class WindowSeries(NamedTuple):
    description: Description  # of plain fits, with an axis of groups if the windows had any
    latest: np.ndarray  # the number of each one's fit among the windows'
    numbers: np.ndarray  # each window's place on that axis, or -1 if its row has no time


def window_places(description: Description) -> np.ndarray:
    """Each window's place among the rows, once those are sorted by series and time."""
    assert description.row_order is not None
    rows, order, _, _ = description.row_order
    ends = along_keyed_axis(description, description.varying("row")[0])
    if order is None:
        return np.asarray(ends)
    places = np.empty(rows, np.int64)
    places[order] = np.arange(rows)
    return places[ends]


def _lasts(windows: np.ndarray, owners: np.ndarray, places: np.ndarray, count: int) -> np.ndarray:
    """For each of so many owners, its window that has the greatest place, or −1."""
    greatest = np.full(count, -1)
    np.maximum.at(greatest, owners, places)
    is_last = places == greatest[owners]
    lasts = np.full(count, -1)
    lasts[owners[is_last]] = windows[is_last]
    return lasts


def _as_plain(description: Description, keys: list[Label]) -> Description:
    """A selection of one window for each series, without all that makes them windows."""
    kept = [label for label in description.labels if label.role not in ("group", "date", "row")]
    before = sum(label.role == "batch" for label in kept)
    coding = description.coding
    has_lags = isinstance(coding, FormulaCoding) and coding.calls("lag")
    needs_times = has_lags or description.spec.with_role("order")
    return description.replace(
        labels=[*kept[:before], *keys, *kept[before:]],
        row_order=None,
        used={name: own for name, own in description.used.items() if needs_times or name != "on"},
        memory={name: own for name, own in description.memory.items() if name != "marks"},
    )


def window_series(description: Description) -> WindowSeries:
    if not description.varying("row"):
        raise ValueError("These fits are not those of a window=, so they have no series.")
    assert description.row_order is not None
    edges = description.row_order.edges
    if edges is None:
        raise ValueError("This needs windows in time, and these are neighbourhoods.")
    places = window_places(description)
    dated = np.flatnonzero(places < edges[-1])
    runs = np.searchsorted(edges, places[dated], "right") - 1  # joined fits may repeat a series
    lasts = _lasts(dated, runs, places[dated], len(edges) - 1)
    present = np.flatnonzero(lasts >= 0)

    axis = keyed_axis(description)
    before = (slice(None),) * axis
    labels = description.varying("group")
    codes = np.zeros(len(lasts), np.int64)
    if labels:
        _, at_lasts = select(description, (*before, lasts[present]))
        columns = [
            along_keyed_axis(at_lasts, label) for label in at_lasts.labels if label.role == "group"
        ]
        groups = find_groups(Runner(), columns)
        codes[present] = groups.codes()
        chosen = np.zeros(len(groups), np.int64)
        np.maximum.at(chosen, codes[present], present)
        fits, plain = select(description, (*before, lasts[chosen]))
        keys = [
            Label(label.name, "group", axis, take(column, groups.rows))
            for label, column in zip(labels, columns, strict=True)
        ]
    elif len(present):
        fits, plain = select(description, (*before, int(lasts[present[-1]])))
        keys = [label for label in plain.labels if label.role == "group"]
    else:
        raise ValueError("No window has a time, so there is no series.")
    numbers = np.full(len(places), -1)
    numbers[dated] = codes[runs]
    return WindowSeries(_as_plain(plain, keys), fits, numbers)


def last_fits(description: Description, series: WindowSeries, rows: np.ndarray) -> np.ndarray:
    """As `series.latest`, among the windows that end at these rows; −1 where there is none."""
    axis = keyed_axis(description)
    ends = along_keyed_axis(description, description.varying("row")[0])
    windows = np.flatnonzero(rows[ends] & (series.numbers >= 0))
    count = series.description.shape[axis] if description.varying("group") else 1
    lasts = _lasts(windows, series.numbers[windows], window_places(description)[windows], count)
    before = np.arange(math.prod(description.shape[:axis]))[:, None, None]
    after = np.arange(math.prod(description.shape[axis + 1 :]))
    fits = (before * description.shape[axis] + lasts[:, None]) * len(after) + after
    return np.where(lasts[:, None] < 0, -1, fits).ravel()
