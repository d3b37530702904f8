"""An estimator's arguments, validated and arranged for the engine."""

import dataclasses
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from .._engine.data import FREQUENCY, Block, Data
from .._engine.grouping import gather_groups, take_rows
from .._engine.runner import Runner
from .._engine.windows.bounds import Windows
from .._options import HAC, Cluster, Nearest
from . import window_rows
from .containers.cubes import CubeCoding
from .containers.labels import Label, position_labels
from .containers.shapes import Shapes, fit_rows, match_response, read_numbers, read_rows
from .containers.source import Coding, Source
from .further import add_endogenous, read_frequencies, read_second, with_formula_offset
from .keys.by import Keys, key_name, read_column, read_keys
from .keys.clusters import WAYS, read_clusters, read_ids
from .keys.effects import Effect, Given, read_effects, read_factor
from .keys.groups import Groups, plain_keys, take
from .keys.periods import number_periods
from .keys.series import Series, in_order, read_times, sort_rows
from .keys.zones import zone_of
from .options import Options
from .pairing import check_pairing, check_sequence
from .random_terms import read_random
from .reading import choose_coding, read_fitted
from .repeated import read_once

_LONGEST_LAG = 10_000  # more lags than this and than the rows must be a mistake


class Sample(NamedTuple):
    runner: Runner
    options: Options
    source: Source
    shapes: Shapes
    data: Data
    labels: list[Label]
    response_axes: int
    keys: Keys | None = None
    windows: Windows | None = None
    spans: Mapping[str, int] = MappingProxyType({})  # bounds on columns of ids
    series: Series | None = None  # how the rows were sorted, if by time or for windows in time
    effects: tuple[Effect, ...] = ()
    clusters: Block | None = None  # their numbers, with the rows as they were given
    levels: Mapping[str, Label] = MappingProxyType(
        {}
    )  # of the arguments that are numbered in order

    def replace(self, **changes: Any) -> "Sample":
        return self._replace(**changes)

    def with_column(self, name: str, values: np.ndarray) -> "Sample":
        """From a number for each of the arranged rows that has a time."""
        column = np.pad(np.asarray(values, np.float64), (0, self.data.rows - len(values)))
        block = Block(column.reshape(*(1,) * len(self.data.axes), -1, 1))
        return self.replace(data=self.data.adding({name: block}))

    def with_setting(self, name: str, values: np.ndarray) -> "Sample":
        """With a last axis of fits, one for each value of an option."""
        data = self.data.map(lambda block: block.at((..., None, slice(None), slice(None))))
        labels = [
            k if isinstance(k.codes, int) else dataclasses.replace(k, codes=k.codes[..., None])
            for k in self.labels
        ]
        cube = self.source.coding
        coding = cube.with_last_dim(name, values) if isinstance(cube, CubeCoding) else cube
        return self.replace(
            data=data.replace(axes=(*data.axes, len(values)), repeats=data.repeats * len(values)),
            labels=[*labels, Label(name, "setting", len(data.axes), values)],
            response_axes=self.response_axes + 1,
            source=dataclasses.replace(self.source, coding=coding),
        )

    def with_joint_responses(self) -> tuple["Sample", list[str]]:
        """The last axis of responses becomes the named columns "response 0" and so on, and the
        response is the first. Also gives their names.
        """
        data = self.data
        name = self.options.spec.name
        if not self.response_axes or not data.axes[-1]:
            raise ValueError(
                f"mf.{name} needs several responses: a last axis of y, or y1 + y2 ~ x."
            )
        *axes, count = data.axes
        last = len(axes)
        if any(
            b.values.shape[-3] > 1 for b in (data.weights, *data.named.values()) if b is not None
        ):
            raise ValueError(f"mf.{name} fits its responses together, so they share their weights.")
        named = {
            f"response {k}": data.response.at((..., k, slice(None), slice(None)))
            for k in range(count)
        }
        data = data.map(lambda block: block.at((..., 0, slice(None), slice(None)))).adding(named)
        own = [k for k in self.labels if isinstance(k.codes, int) and k.codes == last]
        labels = [
            k if isinstance(k.codes, int) else dataclasses.replace(k, codes=k.codes[..., 0])
            for k in self.labels
            if k is not own[0]
        ]
        names = (
            [f"y{k + 1}" for k in range(count)]
            if own[0].values is None
            else plain_keys(own[0].values)
        )
        coding = self.source.coding
        if isinstance(coding, CubeCoding):
            coding = coding.without_last_dim()
        return self.replace(
            data=data.replace(axes=tuple(axes), repeats=max(data.repeats // max(count, 1), 1)),
            labels=labels,
            response_axes=self.response_axes - 1,
            source=dataclasses.replace(self.source, coding=coding),
        ), list(map(str, names))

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
    source = sample.source
    data = sample.data
    single = len(source.regressors) == len(source.names) and source.library is not None
    named = [
        (f"The column {source.names[k]!r}" if single else "X", b)
        for k, b in enumerate(data.regressors)
    ]
    named.append((source.response_name, data.response))
    named += [("weights", data.weights)] if data.weights is not None else []
    return named + list(data.named.items())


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


def _with_ids(sample: Sample, groups: Groups | None) -> Sample:
    runner = sample.runner
    source = sample.source
    shapes = sample.shapes
    cov = sample.options.cov
    found = read_clusters(runner, source, cov, shapes, groups) if isinstance(cov, Cluster) else {}
    for name, ids in sample.options.given("key").items():
        found[name] = read_ids(runner, source, ids, name, shapes, groups)
    if not found:
        return sample
    data = sample.data.adding({name: block for name, (block, _) in found.items()})
    spans = {name: span for name, (_, span) in found.items()}
    return sample.replace(data=data, spans=spans, clusters=data.named.get(WAYS[0]))


def _with_periods(sample: Sample, cov: HAC, groups: Groups | None) -> Sample:
    """The rows stay where they are, so that the fit is the same as under any other `cov`."""
    rows = sample.shapes.rows
    if cov.lags > max(rows, _LONGEST_LAG):
        raise ValueError(f"HAC has {cov.lags:,} lags, and there are only {rows:,} rows.")
    if cov.on is None and cov.within is None:
        return sample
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
    spans = {**sample.spans, "period": int(periods.max(initial=0)) + 2}  # -1 takes a place too
    return sample.with_column("period", periods).replace(spans=spans)


def _checked_coding(X: Any, y: Any, options: Options, coding: Coding | None) -> tuple:
    """As `choose_coding`, unless there is one. A lazy query must keep any order that is needed."""
    may_be_lazy = type(X) is not np.ndarray or type(y) is not np.ndarray
    if may_be_lazy:
        check_pairing(X, y, options)
    chosen = choose_coding(X, y, options) if coding is None else (coding, X, y)
    if may_be_lazy:
        check_sequence(X, y, chosen[0], options)
    return chosen


def _read_own_arguments(
    runner: Runner, source: Source, options: Options, shapes: Shapes, intercept: bool
) -> tuple[dict[str, Block], dict[str, Label]]:
    """The estimator's own that go with the rows, as named columns; and the levels of some."""
    named: dict[str, Block] = {}
    levels: dict[str, Label] = {}
    for name, value in options.own.items():
        match options.spec.arguments[name]:
            case "row":
                named[name] = read_rows(source, value, name, shapes)
            case "level":
                keys = Given([(key_name(value, value), value)], [])
                (levels[name],), named[name] = read_factor(runner, source, keys, shapes, name, name)
            case "equation":
                named |= read_second(source, value, name, shapes, intercept)
            case "pairs":
                named["row"] = fit_rows(Block(np.arange(float(shapes.rows))), "rows", shapes)
    return named, levels


def read_columns(
    X: Any,
    y: Any,
    options: Options,
    coding: Coding | None = None,
    chunk: bool = True,
    may_be_empty: bool = False,
) -> Sample:
    """The rows as they were given, not yet arranged into groups or windows."""
    runner = Runner(options.threads, options.progress)
    design = X
    coding, X, y = _checked_coding(X, y, options, coding)
    source = read_once(design, y, lambda: read_fitted(runner, coding, X, y, options, chunk))
    shapes, response = match_response(source)
    intercept = bool(options.intercept) if source.intercept is None else source.intercept
    absorb = getattr(coding, "effects", None) or options.absorb
    absorbs = absorb is not None and not (isinstance(absorb, list | tuple) and not absorb)
    if not (intercept or source.names or absorbs or may_be_empty or options.given("regressors")):
        raise ValueError("There is nothing to fit: X has no columns, and there is no intercept.")
    weights = None
    if options.weights is not None:
        weights = read_numbers(source, options.weights, "weights")
        shapes = shapes.broadcast_with(weights)
    named = add_endogenous(source, options, shapes) if options.own or source.endogenous else {}
    effects: tuple[Effect, ...] = ()
    if absorbs:
        effects, columns = read_effects(runner, source, absorb, shapes)
        intercept = False
        named = named | columns
    elif options.spec.has_random_effects:
        effects, columns = read_random(runner, source, options, shapes)
        named |= columns
    if options.freq_weights is not None:
        named[FREQUENCY] = read_frequencies(source, options.freq_weights, shapes)
    columns, levels = _read_own_arguments(runner, source, options, shapes, intercept)
    named |= columns
    data = Data(
        [shapes.beside_responses(block) for block in source.regressors],
        shapes.rows_last(response),
        shapes.batch + shapes.responses,
        shapes.rows,
        intercept,
        None if weights is None else fit_rows(weights, "weights", shapes),
        named,
        options.min_obs,
        noise=source.noise,
    )
    keys = None if options.by is None else read_keys(source, options.by, shapes.rows)
    data = with_formula_offset(source, options, shapes, data)
    responses = len(shapes.responses)
    return Sample(
        runner, options, source, shapes, data, [], responses, keys, effects=effects, levels=levels
    )


def _read_and_group(
    X: Any, y: Any, options: Options, coding: Coding | None, may_be_empty: bool
) -> Sample:
    """A gap in a named column is a gap in its row."""
    sample = read_columns(X, y, options, coding, False, may_be_empty)
    groups = None if sample.keys is None else sample.keys.groups(sample.runner)
    if options.own or options.cov != "classical":
        sample = _with_ids(sample, groups)
    refuse_gaps(sample)
    for block in sample.data.named.values():
        if block.has_gaps():
            gaps = block.missing().any(axis=-1, keepdims=True)
            sample = sample.replace(data=sample.data.without_rows(gaps))
    if isinstance(options.cov, HAC):
        sample = _with_periods(sample, options.cov, groups)
    return sample


def read_unarranged(
    X: Any, y: Any, options: Options, coding: Coding | None = None, may_be_empty: bool = False
) -> Sample:
    """Parse and group, and leave the rows in place."""
    holdout = options.holdout
    if holdout is None:
        return _read_and_group(X, y, options, coding, may_be_empty)
    if holdout.sample is None or coding is not None:  # an estimator's own learns as it reads
        holdout.sample = _read_and_group(X, y, options, coding, may_be_empty)
    data = holdout.hide(holdout.sample.data, options.spec.with_role("equation"))
    return holdout.sample.replace(options=options, data=data)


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


def read_sample(
    X: Any, y: Any, options: Options, coding: Coding | None = None, may_be_empty: bool = False
) -> Sample:
    """Parse, group and arrange."""
    return arrange(read_unarranged(X, y, options, coding, may_be_empty))
