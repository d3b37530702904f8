"""Serial correlation along x, for the estimators of a trend whose one regressor is the time."""

import numpy as np

from .._engine.panels.dense import Dense
from .._inputs.containers.dates import as_dates, holds_dates
from .._inputs.keys.series import Series
from .._inputs.sample import Sample
from .gls.steps import count_steps
from .serial import TIME


def in_time_order(sample: Sample, dense: Dense) -> Dense:
    """Each fit's usable rows by their x, with their `TIME`. Its other rows come last, as gaps."""
    x = np.where(dense.usable(), dense.X[..., 0], np.nan)
    order = np.argsort(x, axis=1, kind="stable")
    x = np.take_along_axis(x, order, 1)
    is_used = ~np.isnan(x)

    def in_order(values: np.ndarray) -> np.ndarray:
        return np.where(is_used, np.take_along_axis(values, order, 1), np.nan)

    times = x[is_used]
    source = sample.source
    if any((source.dates or {}).values()) or holds_dates(source.regressors[0]):
        times = as_dates(times, source.coding.time_unit)
    steps = np.full(x.shape, np.nan)
    steps[is_used] = count_steps(Series(None, np.append(0, is_used.sum(axis=1).cumsum()), times))
    named = {name: in_order(own[..., 0])[..., None] for name, own in dense.named.items()}
    return dense._replace(
        X=x[..., None],
        y=in_order(dense.y),
        weights=np.nan_to_num(in_order(dense.weights)),
        named=named | {TIME: steps[..., None]},
    )


def tied_times(dense: Dense) -> np.ndarray:
    """For rows `in_time_order`: the fits in which two share a time, and so have no order."""
    return (np.diff(dense.X[..., 0], axis=1) == 0).any(axis=1)
