"""Brings the rows of each group or window together, and labels the fits."""

import dataclasses
from typing import Any

import numpy as np

from .._engine.data import Data
from .._engine.grouping import gather_groups, take_rows
from .._engine.runner import Runner
from .._options import Nearest
from . import window_rows
from .containers.labels import Label, position_labels
from .containers.shapes import Shapes
from .containers.source import Source
from .keys.by import read_column
from .keys.groups import Groups, take
from .keys.series import Series, in_order, read_times, sort_rows
from .keys.zones import zone_of
from .sample import Sample


def series_of(sample: Sample, on: Any) -> Series:
    """The arranged rows with the times in `on`, which need not be the window's."""
    series = sample.series
    assert series is not None
    if on is None or on is sample.options.on:
        return series
    times, null = read_times(read_column(sample.source, on, "on", sample.shapes.rows))
    rows = series.rows()
    if (null is not None and null[rows].any()) or not in_order(times[rows], series.edges):
        raise ValueError(
            "on= and the window's on= order the rows differently; pass the same times to both."
        )
    return dataclasses.replace(series, times=times[rows])


def axis_labels(source: Source, shapes: Shapes, middle: list[Label]) -> list[Label]:
    """`middle` labels the axis of groups or windows, between the batch's and the responses'."""
    batch = len(shapes.batch)
    shift = bool(middle)
    if source.labels is not None:
        after = [
            dataclasses.replace(label, codes=label.codes + shift) for label in source.labels[batch:]
        ]
        return [*source.labels[:batch], *middle, *after]
    after = position_labels("response", "response", batch + shift, len(shapes.responses))
    if source.responses is not None:
        after = [Label("response", "response", batch + shift, source.responses)]
    return [*position_labels("fit", "batch", 0, batch), *middle, *after]


def with_groups(runner: Runner, data: Data, groups: Groups) -> tuple[Data, np.ndarray, np.ndarray]:
    """With each group's rows together; and their starts and stops."""
    if groups.starts is not None and groups.stops is not None:
        return data, groups.starts, groups.stops
    data, edges = gather_groups(runner, data, groups.codes(), len(groups))
    return data, edges[:-1], edges[1:]


def by_groups(sample: Sample, data: Data) -> Sample:
    """With these rows, which have an axis of its groups, and with their labels."""
    assert sample.keys is not None
    rows = sample.keys.groups(sample.runner).rows
    axis = len(sample.shapes.batch)
    keys = zip(sample.keys.names, sample.keys.columns, strict=True)
    labels = [Label(name, "group", axis, take(column, rows)) for name, column in keys]
    return _labelled(sample.replace(data=data), labels)


def _labelled(sample: Sample, middle: list[Label]) -> Sample:
    if not sample.data.axes:
        return sample
    return sample.replace(labels=axis_labels(sample.source, sample.shapes, middle))


def _in_groups(sample: Sample, groups: Groups | None, on: Any) -> Sample:
    """Bring each fit's rows together, in the order of `on` if there is one."""
    runner = sample.runner
    data = sample.data
    axis = len(sample.shapes.batch)
    series = None
    if on is not None:
        series = sort_rows(runner, sample.shapes.rows, groups, on)
        data = data if series.order is None else take_rows(data, series.order[: series.edges[-1]])
        starts, stops = series.ranges()
    elif groups is not None:
        data, starts, stops = with_groups(runner, data, groups)
    if groups is None or sample.keys is None:
        return _labelled(sample.replace(data=data, series=series), [])
    return by_groups(sample.replace(series=series), data.with_ranges(axis, starts, stops))


def _in_windows(sample: Sample, groups: Groups | None, on: Any) -> Sample:
    runner = sample.runner
    options = sample.options
    (batch, rows, _) = sample.shapes
    series = None
    if isinstance(options.window, Nearest):
        found = window_rows.nearest(runner, sample.source, options.window, rows, groups)
    else:
        series = sort_rows(runner, rows, groups, on)
        zone = None if on is None else zone_of(sample.source.resolve(options.on, "on"))
        found = window_rows.in_time(
            runner, series, options.window, rows, options.min_obs is None, zone
        )
    data = sample.data if found.order is None else take_rows(sample.data, found.order)
    data = data.with_ranges(len(batch), *found.ranges_by_result())
    labels = window_rows.label(
        found, len(batch), len(data.axes), sample.keys, groups, options.on, on
    )
    return _labelled(sample.replace(data=data, series=series, windows=found), labels)


def arrange(sample: Sample) -> Sample:
    """Bring the rows of each group or window together."""
    options = sample.options
    groups = None if sample.keys is None else sample.keys.groups(sample.runner)
    on = options.on
    on = None if on is None else read_column(sample.source, on, "on", sample.shapes.rows)
    if options.window is not None:
        return _in_windows(sample, groups, on)
    if groups is not None or on is not None:
        return _in_groups(sample, groups, on)
    return _labelled(sample, [])
