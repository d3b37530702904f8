"""The numbers of a forecast, from the arguments of `forecast`: of one fit's series, or of those
that `mf.best` has chosen among several.
"""

from typing import Any, NamedTuple

import numpy as np

from ..._checks import check_count
from ..._engine.machine import check_memory
from ..._inputs.containers.lazy_tables import collected
from ..._warnings import quietly, warn
from .future_rows import count_steps_in, is_labelled, read_future, times_ahead
from .paths import check_widths, degrees_of_freedom, from_last_rows, shock_scales
from .pooled import for_intervals
from .statistics import SeriesStatistics

_MOST_STEPS = 1_000_000
_ARRAYS = 7  # of a forecast and its interval, each with a number for each fit and step


class Outlook(NamedTuple):
    """Each has a row for each fit. The first three are as in `Forecasts`."""

    estimate: np.ndarray
    centre: np.ndarray
    deviation: np.ndarray
    df: np.ndarray  # for each series, as is the next
    last_values: np.ndarray
    times: np.ndarray | None  # for each step


@np.errstate(all="ignore")
def outlook_of(statistics: SeriesStatistics, steps: Any, X: Any, weights: Any) -> Outlook:
    own = for_intervals(statistics)
    check_widths(own)
    X = collected(X)
    steps = count_steps_in(statistics, X) if steps is None else steps
    steps = check_count(steps, "steps", 1, _MOST_STEPS)
    shape = len(statistics.tables), statistics.layout.series
    count = shape[0] * shape[1]
    check_memory(8 * _ARRAYS * count * steps, f"{steps:,} forecasts of {count:,} series")
    times = times_ahead(statistics, steps)
    shocks = shock_scales(own, weights)
    future = read_future(statistics, X, steps, times)
    found = from_last_rows(own, future, shocks, steps)
    if own is not statistics:
        check_widths(statistics)
        found = found._replace(estimate=from_last_rows(statistics, future, 1.0, steps).estimate)
    last_values = statistics.recent[:, : shape[1]] if statistics.layout.reach else np.nan
    df = degrees_of_freedom(own).reshape(shape)
    return Outlook(*found, df, np.broadcast_to(last_values, shape), times)


def _gathered(arrays: list[Any], numbers: np.ndarray) -> np.ndarray | None:
    """For each key, the row of its candidate's array; NaN or NaT if it has none."""
    if any(own is None for own in arrays):
        return None
    dtype = np.result_type(*arrays)
    if dtype.kind not in "mM" and (numbers < 0).all(axis=0).any():
        dtype = np.dtype(float)
    found = np.empty((numbers.shape[1], arrays[0].shape[1]), dtype)
    if dtype.kind != "i":
        found[:] = "NaT" if dtype.kind in "mM" else np.nan
    for array, fits in zip(arrays, numbers, strict=True):
        found[fits >= 0] = array[fits[fits >= 0]]
    return found


def outlook_of_chosen(
    candidates: list[SeriesStatistics], numbers: np.ndarray, steps: Any, X: Any, weights: Any
) -> Outlook:
    """`numbers` has each candidate's fit for each key, or −1 where it was not chosen."""
    X = collected(X)
    is_in_turn = ((numbers == np.arange(numbers.shape[1])) | (numbers < 0)).all()
    if not is_in_turn and (np.ndim(weights) or not (X is None or is_labelled(X))):
        raise TypeError(
            "The candidates' keys are in different orders; pass X as a frame with the keys, and "
            "weights as one number."
        )
    if X is not None and not any(own.layout.exogenous for own in candidates):
        raise ValueError("X was passed, but no candidate has regressors beside its lags.")
    if steps is None:
        steps = max(count_steps_in(own, X) for own in candidates)
    used = np.flatnonzero((numbers >= 0).any(axis=1)).tolist() or [0]
    with quietly():  # a series that lacks X may be another candidate's
        each = [
            outlook_of(own, steps, X if own.layout.exogenous else None, weights)
            for own in (candidates[k] for k in used)
        ]
    found = Outlook(*(_gathered(list(field), numbers[used]) for field in zip(*each, strict=True)))  # type: ignore[arg-type]
    if lacking := np.count_nonzero(np.isnan(found.estimate).any(axis=1)):
        warn(
            f"{lacking:,} series have no best fit, or lack X at some step. Such forecasts are NaN."
        )
    return found
