"""Series in any spelling, as a `Sample` in which each fit's rows are its consecutive periods."""

import dataclasses
import datetime
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..._engine.data import Block, Data
from ..._engine.machine import check_memory
from ..._engine.tables import Tables
from ..._inputs.arranging import arrange, series_of
from ..._inputs.containers.dates import holds_dates, is_cftime
from ..._inputs.containers.frames import is_tabular, library_of, wrap
from ..._inputs.containers.lazy_tables import as_lazy_table, collected
from ..._inputs.folds import fit_groups
from ..._inputs.keys.by import key_name, read_column
from ..._inputs.keys.groups import as_key_column
from ..._inputs.keys.series import Series, sort_rows
from ..._inputs.keys.zones import zone_of
from ..._inputs.options import Options
from ..._inputs.parsing import read_unarranged
from ..._inputs.sample import Sample
from ..._kernels.batch.results import INVALID_DATA, TOO_FEW_ROWS
from ..._results.trouble import blame
from ..._spec import Spec
from .formula_lags import lags_in_periods
from .own_times import own_times, refuse_disorder
from .periods import IRREGULAR, TIED, Periods, find_periods

# The shared options that no estimator of series takes. `trend` stands for the intercept.
NOT_FOR_SERIES = "cov", "intercept", "freq_weights"


class Timeline(NamedTuple):
    """The times of a sample's rows."""

    series: Series  # the rows that were given, sorted
    periods: Periods
    zone: datetime.tzinfo | None
    name: str | None  # of their column


class SeriesSample(NamedTuple):
    sample: Sample  # a period that has no row is a gap in it
    faults: np.ndarray  # for each fit, those of its times, as in `Periods`
    places: np.ndarray | None = None  # among its rows, of those that were given, if some were not
    timeline: Timeline | None = None  # None without times, and for a climate model's calendar

    def blame_times(self, tables: Tables, data: Data) -> None:
        """Tell the warning of these fits which of them have failed because of their times."""
        is_invalid = tables.has(INVALID_DATA) if self.faults.any() else False
        blame(tables, is_invalid & (self.faults == TIED), "tied")
        blame(tables, is_invalid & (self.faults == IRREGULAR), "irregular")
        if self.places is not None and tables.seen & TOO_FEW_ROWS:
            ranges = [[0], [data.rows]] if data.starts is None else [data.starts, data.stops]
            first, stop = np.searchsorted(self.places, ranges)  # type: ignore[arg-type]
            lacks_periods = data.per_fit(stop - first) < data.lengths()
            blame(tables, tables.has(TOO_FEW_ROWS) & lacks_periods, "sparse")


def stand_in(y: Any, dim: Any, joint: bool) -> Any:
    """An X for series that have no regressors. A cube's must have a column, to be dropped."""
    if library_of(y) != "xarray":
        return np.empty((len(wrap(y, "y") if is_tabular(y) else y), 0))
    if not hasattr(y, "dtype"):
        raise TypeError("Of a Dataset, name the series first, as in ('ndvi', cube, dim='time').")
    others = [own for own in y.dims if own != dim]
    if joint and others and dim in y.dims:  # so that only the last dimension is of responses
        return y.isel({others[-1]: 0}, drop=True)
    return type(y)(np.zeros(y.sizes[dim]), dims=[dim]) if dim in y.dims else y


def _without_regressors(sample: Sample) -> Sample:
    empty = [block.at((..., slice(0))) for block in sample.data.regressors[:1]]
    source = dataclasses.replace(sample.source, names=())
    return sample.replace(data=sample.data.replace(regressors=empty), source=source)


def _refuse_faults(sample: Sample, faults: np.ndarray) -> None:
    """Where the times are those of all the fits, their fault is the call's."""
    if sample.keys is not None or not faults.any():
        return
    if faults[0] == TIED:
        raise ValueError(
            "Some rows share a time, and a series has one row for each. If the rows are several "
            "series, name them with by=; otherwise average the rows of each time, or pass "
            "finer times as on=."
        )
    raise ValueError(
        "The times are not whole periods apart, so a lag has no meaning. Round them to days, "
        "months or another period; or, to take the rows in turn, pass their numbers as on=."
    )


def _with_gaps(block: Block, gaps: np.ndarray) -> Block:
    """Of a block that is a copy."""
    gaps = gaps[:, None]
    if block.values.dtype.kind == "f":
        np.copyto(block.values, np.nan, where=gaps)
        return block
    mask = np.broadcast_to(gaps, block.values.shape)
    return block._replace(mask=mask if block.mask is None else mask | block.mask)


def fill_periods(data: Data, series: Series, numbers: np.ndarray) -> tuple[Data, np.ndarray]:
    """With a row for every period; and the place of each of the rows that there were."""
    steps = np.diff(numbers, prepend=0)
    steps[series.edges[:-1][np.diff(series.edges) > 0]] = 1
    places = np.cumsum(steps) - 1
    rows = int(places[-1]) + 1
    size = sum(block.values.nbytes for _, block in data.columns()) * rows // data.rows
    check_memory(size, "A copy of the series with their missing periods")
    gaps = np.ones(rows, bool)
    gaps[places] = False
    sources = np.cumsum(~gaps) - 1
    filled = data.map(lambda block: block.map(lambda array: array.take(sources, axis=-2)))
    regressors = [_with_gaps(block, gaps) for block in filled.regressors]
    response = _with_gaps(filled.response, gaps)
    filled = filled.replace(regressors=regressors, response=response, rows=rows)
    if data.starts is None or data.stops is None:
        return filled, places
    starts = places.take(data.starts, mode="clip")
    stops = np.where(data.stops > data.starts, places.take(data.stops - 1, mode="clip") + 1, starts)
    return filled.replace(starts=starts, stops=stops), places


def _faults_of_fits(data: Data, series: Series, periods: Periods) -> np.ndarray:
    if data.starts is None or data.stops is None or not periods.faults.any():
        return np.zeros(data.count, np.int8)
    owners = np.searchsorted(series.edges, data.starts, side="right") - 1
    return data.per_fit(periods.faults.take(owners, mode="clip") * (data.stops > data.starts))


def _in_one_unit(series: Series, column: Any) -> Series:
    """Dates that were text or objects have a unit that depends on their values. A part of a lazy
    frame must agree with the others, even if it has none.
    """
    assert series.times is not None
    dtype = as_key_column(column, "on").dtype
    if isinstance(dtype, np.dtype):
        is_spelt = dtype.kind in "OSUT"
    else:
        is_spelt = not (dtype.is_temporal() or dtype.is_numeric())
    if is_spelt and (series.times.dtype.kind == "M" or not len(series.times)):
        return dataclasses.replace(series, times=series.times.astype("M8[us]"))
    return series


def _in_periods(sample: Sample, on: Any) -> SeriesSample:
    given = sample.options.on if on is None else on
    column = sample.source.resolve(given, "on")
    series = _in_one_unit(series_of(sample, on), column)
    zone = zone_of(column)
    periods = find_periods(sample.runner, series, zone)
    _refuse_faults(sample, periods.faults)
    faults = _faults_of_fits(sample.data, series, periods)
    places = None
    if periods.numbers is not None:
        if sample.options.missing == "raise":
            raise ValueError(
                "A series has no row for one of its periods, and missing='raise'. Add the row, or "
                "pass missing='drop' to leave out the rows whose lags need it."
            )
        data, places = fill_periods(sample.data, series, periods.numbers)
        sample = sample.replace(data=data)
    if isinstance(column, np.ndarray) and any(map(is_cftime, column[:1])):
        return SeriesSample(sample, faults, places)
    name = key_name(given, column)
    timeline = Timeline(series, periods, zone, str(name) if name else None)
    return SeriesSample(sample, faults, places, timeline)


def _refuse_later_training(sample: Sample) -> None:
    """In a cross-validation, each series' held-out values must come after all its others."""
    holdout = sample.options.holdout
    assert holdout is not None and holdout.hidden is not None
    rows = sample.shapes.rows
    on = sample.options.on
    times = None if on is None else read_column(sample.source, on, "on", rows)
    series = sort_rows(sample.runner, rows, fit_groups(sample), times)
    has_value = ~holdout.sample.data.response.missing()[..., 0]
    is_held = (has_value & holdout.hidden)[..., series.rows()]
    trains = (has_value & ~holdout.hidden)[..., series.rows()]
    numbers = np.arange(series.edges[-1])
    latest_held = np.maximum.accumulate(np.where(is_held, numbers, -1), axis=-1)
    if (trains & (latest_held >= np.repeat(series.edges[:-1], np.diff(series.edges)))).any():
        raise ValueError(
            "These folds would fit a series to rows that come after those they test. Pass "
            "folds=mf.Forward(...) for a backtest, and the rows' times as the estimator's on=."
        )


def _read_rows(y: Any, X: Any, options: Options) -> Sample:
    """Not yet arranged."""
    if X is not None:
        return read_unarranged(X, y, options, may_be_empty=True)
    y = collected(y)
    X = stand_in(y, options.dim, options.spec.joint)
    try:
        return _without_regressors(read_unarranged(X, y, options, may_be_empty=True))
    finally:  # a cross-validation ends its first call as soon as the rows are read, and keeps them
        if options.holdout is not None and options.holdout.sample is not None:
            options.holdout.sample = _without_regressors(options.holdout.sample)


def read_series(spec: Spec, y: Any, X: Any, on: Any, keywords: Mapping[str, Any]) -> SeriesSample:
    """`y` and `X` are as `series_estimator` passes them, and `keywords` are the shared options.

    The spec's arguments must give "on" the role "order".
    """
    dim = keywords.get("dim")
    if on is None and getattr(keywords.get("window"), "on", None) is None:
        on = own_times(y, dim)
    options = Options.of(spec, keywords, on=on)
    table = as_lazy_table(y)
    if (
        options.on is None
        and table is not None
        and not (table.keeps_order() or table.ends_sorted())
    ):
        raise ValueError("This query keeps no order of its rows; name their times as on=.")
    with lags_in_periods(y, options.on if on is None else on, options):
        sample = _read_rows(y, X, options)
    if sample.source.intercept is False:
        raise ValueError("Leave '- 1' out of the formula; for no constant, pass trend='n'.")
    if holds_dates(sample.data.response):
        raise TypeError("A series holds dates. If they are the rows' times, name them as on=.")
    if options.holdout is not None:
        _refuse_later_training(sample)
    if options.on is not None:
        return _in_periods(arrange(sample), on)
    refuse_disorder(sample.runner, sample.source, fit_groups(sample))
    sample = arrange(sample)
    return SeriesSample(sample, np.zeros(sample.data.count, np.int8))
