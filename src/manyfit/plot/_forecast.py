"""A series and its forecasts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._checks import check_level
from .._estimators.series.forecasts import Forecast
from .._estimators.series.own_times import own_times
from .._inputs.containers.frames import library_of
from .._inputs.containers.source import read_block
from .._inputs.keys.groups import as_key_column
from .._inputs.keys.series import read_times
from .._results.description import name_fit
from .._types import Values
from ._drawing import LINE, POINTS, concise_dates, new_axes, plain_text

_BAND_OPACITY = 0.18
_ROUNDING = 1e-6  # of a value that was stored as float32


def _read_past(y: Any, on: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """The values in the order of their times, and those times."""
    values = read_block(getattr(y, "values", y) if hasattr(y, "dims") else y, "y", "D").floats()
    if values.ndim != 1 or np.isnan(values).all():
        raise ValueError(f"y has shape {values.shape}; pass the values of the one series.")
    if on is None:
        dim = y.dims[0] if hasattr(y, "dims") else None
        on = own_times(y, dim)
        on = y[on].values if isinstance(on, str) else on
    times = None
    if on is not None:
        times, null = read_times(as_key_column(on, "on"))
        if len(times) != len(values):
            raise ValueError(f"on has {len(times)} times for {len(values)} values of y.")
        order = np.argsort(times, kind="stable")
        order = order if null is None else order[~null[order]]
        values = values[order]
        times = times[order]
        if (times[1:] == times[:-1]).any():
            raise ValueError("Some values of y share a time; pass those of the one series.")
    return values, times


def _check_turn(result: Forecast, y: Any, values: np.ndarray) -> None:
    """Values with no times are drawn in turn, so they must end as the fitted series did."""
    (fitted,) = result._last_values
    last = values[~np.isnan(values)][-1]
    index = y.index if library_of(y) == "pandas" and hasattr(y, "iloc") else None
    is_shuffled = index is not None and index.dtype.kind in "iuf"
    is_shuffled = is_shuffled and not index.is_monotonic_increasing  # type: ignore[union-attr]
    if is_shuffled or abs(last - fitted) > _ROUNDING * abs(fitted):
        raise ValueError(
            "y has no times, and its index is out of order or its last value is not the series' "
            "last. Pass the series that was fitted, with its times as on=."
        )


def _draw_past(ax: Any, result: Forecast, y: Any, on: Any) -> tuple[Any, np.ndarray, float]:
    """Returns the last value's time, the forecasts' times if both have any, and that value."""
    values, times = _read_past(y, on)
    ahead = result.times
    if times is None:
        _check_turn(result, y, values)
    if times is None or ahead is None:
        times = np.arange(1 - len(values), 1)
        ahead = None
    elif (times.dtype.kind == "M") != (ahead.dtype.kind == "M"):
        raise TypeError(
            "Of y's times and the forecasts', only one holds dates; pass the same kind."
        )
    last = np.flatnonzero(~np.isnan(values))[-1]
    ax.plot(times[: last + 1], values[: last + 1], color=POINTS, lw=1.2, marker=".", ms=2.5)
    return times[last], ahead, values[last]


def forecast(
    result: Forecast,
    y: Values | None = None,
    *,
    on: Values | None = None,
    level: float | Sequence[float] = (0.8, 0.95),
    ax: Any = None,
) -> Any:
    """One series' forecasts, as a line with its bands, after the series itself.

    Parameters
    ----------
    result : Forecast
        Of one series, as from ``fit.group(key).forecast(12)``.
    y : array, column or xarray object, optional
        The series that was fitted, or its last part.
    on : array or column, optional
        The times of `y`, unless its index or its coordinate has them. Without times, `y` must
        be in order, and the axis counts periods from its last row.
    level : float or list of float
        The confidence level of each band, at each step alone.
    ax : matplotlib Axes, optional
        By default, those of a new figure.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> y = np.random.default_rng(0).normal(size=60).cumsum()
    >>> mf.plot.forecast(mf.autoregression(y).forecast(12), y).get_ylabel()
    'y, with 80% and 95% intervals'
    """
    if not isinstance(result, Forecast) or not result._has_axis:
        raise TypeError("This picture takes forecasts of all steps, as from fit.forecast(12).")
    if (count := math.prod(result.shape)) != 1:
        raise ValueError(f"These are {count:,} series; select one, as with .group(key) or [0].")
    if on is not None and y is None:
        raise ValueError("on= holds the times of y; pass y too.")
    levels = sorted(map(check_level, level if isinstance(level, list | tuple) else [level]))
    result = result[(0,) * len(result.shape)] if result.shape else result
    ax = ax or new_axes(figsize=(8, 3.5))
    lines = np.vstack([result.estimate, *(result.conf_int(own).T for own in levels)])
    start, times, last = (None, result.times, None) if y is None else _draw_past(ax, result, y, on)
    x = np.arange(1, lines.shape[1] + 1) if times is None else times
    if start is not None:  # the bands open from the last value
        x = np.append(start, x)
        lines = np.column_stack([np.full(len(lines), last), lines])
    for lower, upper in zip(lines[1::2], lines[2::2], strict=True):
        ax.fill_between(x, lower, upper, color=LINE, alpha=_BAND_OPACITY, lw=0)
    ax.plot(x, lines[0], color=LINE, marker=".", markevery=slice(int(y is not None), None))
    concise_dates(ax, x)
    description = result._description
    name = result.responses[0] if result.responses else description.response_name
    percents = " and ".join(f"{100 * own:g}%" for own in levels)
    ax.set_xlabel("periods ahead" if times is None else plain_text(result._time_name))
    ax.set_ylabel(plain_text(f"{name}, with {percents} intervals" if levels else name))
    ax.set_title(plain_text(name_fit(description, 0)))
    return ax
