"""`folds=`: which rows each fold of a cross-validation trains on, and which it tests."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._checks import is_count, is_number
from .._engine.data import FREQUENCY, Block, as_ids
from .._engine.validation.segments import NO_SEGMENT, FoldPlan, Sizes, number_segments, run_sizes
from .._options import MOST_FOLDS, Forward
from .containers.source import is_expression
from .holdout import equation_columns
from .keys.by import read_column
from .keys.groups import Groups, find_groups, has_null_group
from .keys.series import Series, in_order, sort_rows
from .pairing import lags_by_position
from .sample import Sample


class Folds(NamedTuple):
    segments: np.ndarray  # each row's, as (*axes, rows); an axis of length 1 serves all along it
    usable: np.ndarray  # the rows that have no gap, in that shape
    plan: FoldPlan

    def column(self) -> Block:
        """The segments, as kernels read them fastest."""
        return Block(self.segments[..., None].astype(np.float32))

    def training_rows(self, fold: int) -> np.ndarray:
        return self.plan.trains(fold, self.segments)

    def tested_rows(self, fold: int) -> np.ndarray:
        return self.plan.tests(fold, self.segments) & self.usable

    def apart(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Training and tested rows: of each fold, for each set of fits that train on the same rows.

        Responses that have other gaps have other folds.
        """
        for fold in range(self.plan.folds):
            training = self.training_rows(fold)
            tested = self.tested_rows(fold)
            lines = training.shape[:-1]
            distinct = {training[k].tobytes(): training[k] for k in np.ndindex(lines)}
            for rows in distinct.values():
                is_member = (training == rows).all(axis=-1, keepdims=True)
                yield np.expand_dims(rows, tuple(range(len(lines)))), tested & is_member


def is_leave_one_out(folds: Any) -> bool:
    return isinstance(folds, str) and folds == "loo"


def column_of(folds: Any) -> str | None:
    """The name of the one that decides them. Without one, the order of the table's rows does."""
    column = folds.on if isinstance(folds, Forward) else folds
    return column if isinstance(column, str) and not is_leave_one_out(folds) else None


def check_folds(folds: Any) -> None:
    is_known = isinstance(folds, str | Forward) or is_expression(folds) or hasattr(folds, "__len__")
    if not (is_known or is_count(folds, 2)):
        raise ValueError(
            f"folds is {folds!r:.60}; pass a whole number from 2, 'loo', a key for each row, or "
            "mf.Forward."
        )
    if is_number(folds):
        _check_count(folds)


def _check_count(count: int) -> None:
    if count > MOST_FOLDS:
        raise ValueError(
            f"These are {count:,} folds, each of which needs its own fit, and {MOST_FOLDS:,} is "
            "the most. Pass a number of folds, such as 10."
        )


def fit_groups(sample: Sample) -> Groups | None:
    """Those that each have a fit. An estimator may have other keys, as for its periods."""
    if sample.keys is None or not sample.options.spec.takes("by"):
        return None
    return sample.keys.groups(sample.runner)


def _complete_rows(sample: Sample, needed: list[Block]) -> np.ndarray:
    """As (*axes, rows): those that have a weight and these columns.

    Under a second equation, a row needs that equation's columns instead.
    """
    data = sample.data
    spec = sample.options.spec
    needed = [*equation_columns(data, spec.with_role("equation")).values()] or needed
    gaps = [block.missing().any(axis=-1) for block in needed if block.has_gaps()]
    for block in filter(None, [data.weights, data.named.get(FREQUENCY)]):
        weights = block.floats()[..., 0]
        gaps.append(np.isnan(weights) | (weights == 0))
    nowhere = np.zeros((*[1] * len(data.axes), data.rows), bool)
    complete = ~functools.reduce(np.logical_or, [own for own in gaps if own.any()], nowhere)
    is_joint = spec.joint and data.axes
    return np.logical_and.reduce(complete, -2, keepdims=True) if is_joint else complete


def _single_sizes(counts: np.ndarray) -> np.ndarray:
    most = int(counts.max(initial=0))
    _check_count(most)
    return (np.arange(max(most, 1)) < counts[..., None]).astype(np.int64)


def _forward_cuts(forward: Forward) -> np.ndarray:
    """Where a fold's test or its training ends, in times before the series' end; falling."""
    ends = forward.size * np.arange(forward.folds + 1)
    return np.union1d(ends, ends[1:] + forward.gap)[::-1]


def _forward_sizes(cuts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The first segment is all that comes before the first cut."""
    sizes = np.diff(counts[..., None] - cuts, prepend=0)
    return np.where(sizes[..., :1] > 0, sizes, 0)


def _cut_series(usable: np.ndarray, series: Series, cut: Sizes) -> np.ndarray:
    """Each row's segment. Rows that share a time count once, and stay together."""
    rows = series.rows()
    in_order = usable[..., rows]
    if series.times is None or (fresh := series.new_times()).all():
        found = number_segments(in_order, series.edges, cut)
    else:
        firsts = np.flatnonzero(fresh)
        times = np.logical_or.reduceat(in_order, firsts[:-1], axis=-1)
        found = number_segments(times, np.searchsorted(firsts, series.edges), cut)
        found = np.repeat(found, np.diff(firsts), axis=-1)
    segments = np.full(usable.shape, NO_SEGMENT, np.int16)
    segments[..., rows] = found
    return segments


def _units(sample: Sample) -> np.ndarray | None:
    """Each row's number, if several rows make one observation."""
    if (name := sample.options.spec.unit) is None:
        return None
    block = as_ids(sample.data.named[name])
    if block.values.size != sample.data.rows:
        raise ValueError(f"The fits' rows differ in {name}=, so pass a key for each row as folds.")
    return np.ma.array(block.values.ravel(), mask=sample.data.named[name].missing().ravel())


def _runs(sample: Sample, usable: np.ndarray, folds: Any) -> Folds:
    series = sort_rows(sample.runner, sample.shapes.rows, fit_groups(sample), _units(sample))
    if is_leave_one_out(folds):
        segments = _cut_series(usable, series, _single_sizes)
        return Folds(segments, usable, FoldPlan.each_in_turn(segments.max(initial=0) + 1))
    segments = _cut_series(usable, series, functools.partial(run_sizes, folds))
    return Folds(segments, usable, FoldPlan.each_in_turn(folds))


def _by_keys(sample: Sample, usable: np.ndarray, keys: Any) -> Folds:
    """A row with a null key is absent."""
    column = read_column(sample.source, keys, "folds", sample.shapes.rows)
    groups = find_groups(sample.runner, [column])
    count = len(groups) - has_null_group(column, groups)
    _check_count(count)
    codes = groups.codes()
    segments = np.where(codes < count, codes, NO_SEGMENT).astype(np.int16)
    return Folds(
        segments.reshape(*[1] * len(sample.data.axes), -1),
        usable,
        FoldPlan.each_in_turn(max(count, 1)),
    )


def _forward_times(sample: Sample, forward: Forward) -> Any:
    """The argument that has the rows' times, if any."""
    own = sample.options.on
    if forward.on is None:
        return own
    is_same = forward.on is own or (isinstance(own, str) and own == str(forward.on))
    if sample.options.window is not None and not is_same:
        raise ValueError("The window's on= orders the rows; pass the same to Forward, or none.")
    return forward.on


def _check_rows_are_in_time(series: Series) -> None:
    """Or a lag that takes the row before would take a later time."""
    if not in_order(series.row_numbers(), series.edges):
        raise ValueError(
            "The rows are not in the order of Forward's on=, and a lag with no on= of its own "
            "takes the row before. Give it the times too, as in lag(y, on=week), or sort the rows."
        )


def _forward(sample: Sample, usable: np.ndarray, forward: Forward) -> Folds:
    rows = sample.shapes.rows
    on = _forward_times(sample, forward)
    times = _units(sample) if on is None else read_column(sample.source, on, "on", rows)
    series = sort_rows(sample.runner, rows, fit_groups(sample), times)
    if on is not sample.options.on and lags_by_position(sample.source.coding):
        _check_rows_are_in_time(series)
    cuts = _forward_cuts(forward)
    counted = np.ones(rows, bool)  # as windows count them
    if sample.options.window is None:  # a gap in a regressor moves no fold, so models compare
        counted = _complete_rows(sample, [sample.data.response])
    segments = _cut_series(counted, series, functools.partial(_forward_sizes, cuts))
    segments = np.expand_dims(segments, tuple(range(usable.ndim - counted.ndim)))

    def after(times: np.ndarray) -> np.ndarray:
        """The segment that starts so many times before the end."""
        return np.searchsorted(-cuts, -times) + 1

    tests = forward.size * np.arange(forward.folds, -1, -1)
    return Folds(segments, usable, FoldPlan(after(tests), after(tests[:-1] + forward.gap)))


def read_folds(sample: Sample, folds: Any) -> Folds:
    """For rows that are not yet arranged."""
    usable = _complete_rows(sample, [*sample.data.regressors, sample.data.response])
    if isinstance(folds, Forward):
        return _forward(sample, usable, folds)
    if is_number(folds) or is_leave_one_out(folds):
        return _runs(sample, usable, folds)
    return _by_keys(sample, usable, folds)
