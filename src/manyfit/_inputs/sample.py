"""An estimator's arguments, validated and arranged for the engine."""

import dataclasses
import math
from typing import Any

import numpy as np

from .._engine.data import Block, Data
from .._engine.grouping import gather_groups, take_rows
from .._engine.runner import Runner
from .._engine.windows import Windows
from .._options import HAC, Cluster, Nearest
from . import windows
from .clusters import Clusters, read_clusters
from .keys import Groups, take
from .labels import Label, position_labels
from .options import Options
from .ordering import Keys, read_column, read_keys
from .periods import number_periods
from .reading import choose_coding, read_fitted
from .series import Series, in_order, read_times, sort_rows
from .shapes import Shapes, fit_rows, match_response, read_numbers, read_rows
from .source import Coding, Source
from .zones import zone_of

_LONGEST_LAG = 10_000  # more lags than this and than the rows must be a mistake


@dataclasses.dataclass(slots=True)
class Sample:
    """`data.extras` holds the offset if there is one, then the numbers of clusters or periods."""

    runner: Runner
    options: Options
    source: Source
    shapes: Shapes
    data: Data
    labels: list[Label]
    response_axes: int
    keys: Keys | None = None
    windows: Windows | None = None
    clusters: Clusters | None = None
    series: Series | None = None  # how the rows were sorted, if by time or for windows in time
    alike: bool = True  # no argument has a value for each fit

    @property
    def has_kernel(self) -> bool:
        """Whether rows are weighed by age or distance."""
        found = self.windows
        return found is not None and (found.clock is not None or found.neighbours is not None)


def refuse_gaps(sample: Sample) -> None:
    """If the options ask for that."""
    for name, block in _named_blocks(sample) if sample.options.missing == "raise" else ():
        shape = block.values.shape
        axis = int(np.argmax(shape))
        step = max(shape[axis] * (1 << 20) // max(block.values.size, 1), 1)
        for start in range(0, shape[axis], step):
            gaps = block.at((*[slice(None)] * axis, slice(start, start + step))).missing()
            if gaps.any():
                row = np.unravel_index(gaps.argmax(), gaps.shape)[-2] + start * (
                    axis == len(shape) - 2
                )
                raise ValueError(
                    f"{name} has a missing value in row {row}, and missing='raise'. Fill it, or "
                    "pass missing='drop' to leave the row out of its fit."
                )


def _named_blocks(sample: Sample) -> list[tuple[str, Block]]:
    source, data, options = sample.source, sample.data, sample.options
    single = len(source.regressors) == len(source.names) and source.library is not None
    named = [
        (f"The column {source.names[k]!r}" if single else "X", b)
        for k, b in enumerate(data.regressors)
    ]
    named.append((source.response_name, data.response))
    named += [("weights", data.weights)] if data.weights is not None else []
    extras = ["offset"] * (options.offset is not None) + ["A cluster id"] * 3
    return named + list(zip(extras, data.extras, strict=False))


def without_rows(data: Data, gaps: np.ndarray) -> Data:
    values, mask, ticks = data.response
    shape = np.broadcast_shapes(values.shape, gaps.shape)
    mask = np.broadcast_to(gaps, shape) if mask is None else mask | gaps
    return data.replace(response=Block(np.broadcast_to(values, shape), mask, ticks))


def add_column(sample: Sample, values: np.ndarray) -> None:
    """A last extra column, from a number for each of the arranged rows that has a time."""
    data = sample.data
    column = np.pad(np.asarray(values, np.float64), (0, data.rows - len(values)))
    data.extras += (Block(column.reshape(*(1,) * len(data.axes), -1, 1)),)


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


def with_ranges(data: Data, axis: int, starts: np.ndarray, stops: np.ndarray) -> Data:
    """Add a batch axis whose fits own these ranges of rows."""
    data = data.map(lambda block: block.at((*[slice(None)] * axis, None)))
    axes = (*data.axes[:axis], len(starts), *data.axes[axis:])
    return data.replace(
        axes=axes, starts=starts, stops=stops, repeats=max(math.prod(data.axes[axis:]), 1)
    )


def axis_labels(source: Source, shapes: Shapes, middle: list[Label]) -> list[Label]:
    """`middle` labels the axis of groups or windows, between the batch's and the responses'."""
    batch, shift = len(shapes.batch), bool(middle)
    if source.labels is not None:
        after = [
            dataclasses.replace(label, codes=label.codes + shift) for label in source.labels[batch:]
        ]
        return [*source.labels[:batch], *middle, *after]
    after = position_labels("response", "response", batch + shift, len(shapes.responses))
    if source.responses is not None:
        after = [Label("response", "response", batch + shift, source.responses)]
    return [*position_labels("fit", "batch", 0, batch), *middle, *after]


def _arrange_groups(sample: Sample, shapes: Shapes, groups: Groups | None, on: Any) -> list[Label]:
    """Bring each fit's rows together, in the order of `on` if there is one."""
    runner, data, axis = sample.runner, sample.data, len(shapes.batch)
    starts, stops = (None, None) if groups is None else (groups.starts, groups.stops)
    if on is not None:
        codes = None if groups is None else Groups(groups.rows, _codes=groups.codes())
        series = sample.series = sort_rows(runner, shapes.rows, codes, on)
        data = data if series.order is None else take_rows(data, series.order[: series.edges[-1]])
        starts, stops = series.edges[:-1], series.edges[1:]
    elif groups is not None and starts is None:
        data, edges = gather_groups(runner, data, groups.codes(), len(groups))
        starts, stops = edges[:-1], edges[1:]
    if groups is None or sample.keys is None:
        sample.data = data
        return []
    assert starts is not None and stops is not None
    sample.data = with_ranges(data, axis, starts, stops)
    keys = zip(sample.keys.names, sample.keys.columns, strict=True)
    return [Label(name, "group", axis, take(column, groups.rows)) for name, column in keys]


def read_columns(
    X: Any,
    y: Any,
    options: Options,
    coding: Coding | None = None,
    vector: bool = False,
    chunk: bool = True,
) -> Sample:
    """The rows as they were given, not yet arranged into groups or windows."""
    runner = Runner(options.threads, options.progress)
    if coding is None:
        coding, X, y = choose_coding(X, y, options, vector)
    source = read_fitted(runner, coding, X, y, options, chunk)
    shapes, response = match_response(source)
    intercept = bool(options.intercept) if source.intercept is None else source.intercept
    if not intercept and not source.names:
        raise ValueError("There is nothing to fit: X has no columns, and there is no intercept.")
    weights = None
    if options.weights is not None:
        weights = read_numbers(source, options.weights, "weights")
        shapes = shapes.broadcast_with(weights)
    data = Data(
        [shapes.beside_responses(block) for block in source.regressors],
        shapes.rows_last(response),
        shapes.batch + shapes.responses,
        shapes.rows,
        intercept,
        None if weights is None else fit_rows(weights, "weights", shapes),
        () if options.offset is None else (read_rows(source, options.offset, "offset", shapes),),
        options.min_obs,
        noise=source.noise,
    )
    if options.numbered:
        data.extras = (fit_rows(Block(np.arange(float(shapes.rows))), "rows", shapes),)
    keys = None if options.by is None else read_keys(source, options.by, shapes.rows)
    return Sample(runner, options, source, shapes, data, [], len(shapes.responses), keys)


def read_sample(
    X: Any, y: Any, options: Options, coding: Coding | None = None, vector: bool = False
) -> Sample:
    sample = read_columns(X, y, options, coding, vector, chunk=False)
    runner, source, shapes, data = sample.runner, sample.source, sample.shapes, sample.data
    groups = None if sample.keys is None else sample.keys.groups(runner)
    if isinstance(options.cov, Cluster):
        sample.clusters, numbers = read_clusters(runner, source, options.cov, shapes, groups)
        data.extras += numbers
    refuse_gaps(sample)
    for block in data.extras:
        if (gaps := block.missing()).any():
            sample.data = without_rows(sample.data, gaps)
    if isinstance(options.cov, HAC):
        _add_periods(sample, options.cov, groups)
    on = None if options.on is None else read_column(source, options.on, "on", shapes.rows)
    middle: list[Label] = []
    if options.window is not None:
        middle = _arrange_windows(sample, shapes, groups, on)
    elif groups is not None or on is not None:
        middle = _arrange_groups(sample, shapes, groups, on)
    if sample.data.axes:
        sample.labels = axis_labels(source, shapes, middle)
    return sample


def _add_periods(sample: Sample, cov: HAC, groups: Groups | None) -> None:
    """The rows stay where they are, so that the fit is the same as under any other `cov`."""
    rows = sample.shapes.rows
    if cov.lags > max(rows, _LONGEST_LAG):
        raise ValueError(f"HAC has {cov.lags:,} lags, and there are only {rows:,} rows.")
    if cov.on is None and cov.within is None:
        return
    on, within = (
        None if value is None else read_column(sample.source, value, name, rows)
        for name, value in (("on", cov.on), ("within", cov.within))
    )
    periods = number_periods(sample.runner, rows, groups, on, within, int(cov.lags))
    if sample.options.missing == "raise" and (periods < 0).any():
        raise ValueError(
            f"HAC's on= or within= has a missing value in row {periods.argmin()}, and "
            "missing='raise'. Fill it, or leave the row out."
        )
    sample.clusters = Clusters(1, int(periods.max(initial=0)) + 2)  # -1 takes a place too
    add_column(sample, periods)


def _arrange_windows(sample: Sample, shapes: Shapes, groups: Groups | None, on: Any) -> list[Label]:
    options, axis = sample.options, len(shapes.batch)
    if isinstance(options.window, Nearest):
        found = windows.nearest(sample.runner, sample.source, options.window, shapes.rows, groups)
    else:
        series = sample.series = sort_rows(sample.runner, shapes.rows, groups, on)
        zone = None if on is None else zone_of(sample.source.resolve(options.on, "on"))
        found = windows.in_time(
            sample.runner, series, options.window, shapes.rows, options.min_obs is None, zone
        )
    data = sample.data if found.order is None else take_rows(sample.data, found.order)
    sample.windows, sample.data = found, with_ranges(data, axis, *found.ranges_by_result())
    return windows.label(found, axis, len(sample.data.axes), sample.keys, groups, options.on, on)
