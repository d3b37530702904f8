"""The picture of one series and its breaks."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._checks import check_level
from .._estimators.breaks.prediction import RegimePredictor
from .._estimators.breaks.results import BreaksFit
from .._estimators.breaks.times import CALENDAR
from .._estimators.series.own_rows import own_rows, some_rows
from .._results.rows.matching import read_new_rows
from ._drawing import LINE, POINTS, STRESS, concise_dates, new_axes, plain_text, scatter
from ._one_fit import _CURVE_POINTS, _abscissa, _regressors, _require_one

_DAY = np.timedelta64(1, "D")


def _as_axis(result: BreaksFit, times: np.ndarray) -> np.ndarray:
    """matplotlib has no axis of durations, which become days, or of a model's dates: years."""
    if (calendar := result._statistics.description.memory.get(CALENDAR)) is not None:
        return 1970 + (times - np.datetime64("1970")) / _DAY / calendar[-1]
    return times / _DAY if times.dtype.kind == "m" else times


def _curve_rows(result: BreaksFit, X: Any, times: np.ndarray) -> tuple[Any, np.ndarray]:
    """An X and its times: a fine grid if time is the only variable, and else the rows as given."""
    x = _abscissa(result._statistics.description, X)
    if x is None or x.values.dtype.kind != times.dtype.kind.replace("i", "f"):
        return X, times
    if not np.array_equal(x.values, times) or np.isnan(times).any():
        return X, times
    grid = times.min() + np.linspace(0, 1, _CURVE_POINTS) * (times.max() - times.min())
    grid = np.union1d(grid, times)
    return x.as_input(grid), grid


def _draw_regimes(ax: Any, result: BreaksFit, X: Any, times: np.ndarray, level: float) -> None:
    regimes = np.searchsorted(result._statistics.instants[0, :, 0], times, "right")
    for regime in range(int(result.n_breaks) + 1):
        band = result.predict_interval(X, "confidence", level, regime=regime)
        mean, lower, upper = (np.asarray(values) for values in band[:3])
        rows = np.flatnonzero((regimes == regime) & ~np.isnan(mean) & (times == times))
        rows = rows[np.argsort(times[rows], kind="stable")]
        x = _as_axis(result, times[rows])
        ax.plot(x, mean[rows], color=LINE, label=None if regime else "fit", zorder=4)
        ax.fill_between(x, lower[rows], upper[rows], color=LINE, alpha=0.25, lw=0)


def _draw_breaks(ax: Any, result: BreaksFit) -> None:
    for k, (time, *bounds) in enumerate(_as_axis(result, result._statistics.instants[0])):
        ax.axvline(time, color=STRESS, lw=1.2, label=None if k else "break")
        ax.axvspan(*bounds, color=STRESS, alpha=0.15, lw=0, label=None if k else "its interval")


def breaks(
    result: BreaksFit, X: Any, y: Any = None, *, on: Any = None, level: float = 0.95, ax: Any = None
) -> Any:
    """One series from `mf.breaks` over time: its rows, each regime's fit, and the breaks.

    Parameters
    ----------
    result : BreaksFit
        Of shape ().
    X, y
        The rows, as for `Fit.residuals`. Of a table with several groups, it takes the fit's own.
    on : array or column name, optional
        Their times, unless the fit can find them again.
    level : float
        Of the regimes' confidence bands. The breaks' intervals have the fit's own level.
    ax : matplotlib Axes, optional
        By default, those of a new figure.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> frame = {"y": [1, 2, 1, 2, 1, 8, 9, 8, 9, 8]}
    >>> mf.plot.breaks(mf.breaks("y ~ 1", frame), frame).get_legend_handles_labels()[1]
    ['fit', 'break', 'its interval']
    """
    if not isinstance(result, BreaksFit):
        raise TypeError(f"plot.breaks draws a fit from mf.breaks, and got {result!r:.60}.")
    _require_one(result)
    check_level(level)
    description = result._statistics.description
    is_own = own_rows(result._statistics, X)
    X, y, on = (some_rows(given, is_own) for given in (X, y, on))
    rows = read_new_rows(result._statistics, X, y, with_response=True, on=on)
    times, null = RegimePredictor(rows).times()
    if null is not None:
        blank = np.array("NaT", times.dtype) if times.dtype.kind in "mM" else np.nan
        times = np.where(null, blank, times)
    response = rows.as_given(rows.data.response)

    ax = ax or new_axes(figsize=(8, 3.6))
    x = _as_axis(result, times)
    concise_dates(ax, x)
    if x.dtype.kind == "M":
        ax.plot(x, response, ".", color=POINTS, zorder=3)
    else:
        scatter(ax, x, response, zorder=3)
    _draw_regimes(ax, result, *_curve_rows(result, _regressors(X, y), times), level)
    _draw_breaks(ax, result)
    name = description.used.get("on") or ("time" if "on" in description.used else "row")
    ax.set(xlabel=plain_text(name), ylabel=plain_text(description.response_name))
    ax.legend(frameon=False, ncols=3, loc="lower right", bbox_to_anchor=(1, 1))
    return ax
