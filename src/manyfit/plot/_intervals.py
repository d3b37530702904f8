"""Pictures of estimates with their intervals."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._checks import check_count, check_level
from .._engine.runner import Runner
from .._inputs.containers.labels import Label
from .._inputs.containers.source import INTERCEPT
from .._inputs.keys.groups import find_groups, plain_keys, take
from .._results.description import Description, key_text, labels_of, name_fit
from .._results.estimates.estimate import Estimate, as_estimate
from .._results.fit import Fit
from .._results.selection import matching_terms
from .._results.term import Term
from .._status import Status
from ._drawing import GUIDE, LINE, concise_dates, new_axes, plain_text

_ROW_INCHES = 0.22
_MOST_ROWS = 10_000
_MOST_LINES = 10
_WIDEST = 5  # times the median interval: a longer one runs off the axis


def _description(result: Any) -> Description:
    return result._description if isinstance(result, Estimate) else result._statistics.description


def _drawable(result: Any) -> Any:
    result = as_estimate(result)
    if not isinstance(result, Fit | Term | Estimate):
        raise TypeError(f"This picture takes a Fit or an Estimate, not a {type(result).__name__}.")
    return result


def estimates_of(result: Any) -> np.ndarray:
    """NaN for any that the data do not identify, or at which a fit merely stopped."""
    if isinstance(result, Estimate):
        if np.ndim(result.estimate) > np.ndim(result.pvalue):
            raise ValueError("A joint test has no one estimate to draw; test one contrast.")
        return np.asarray(result.estimate)
    converged = np.asarray(result.status & Status.NOT_CONVERGED == 0)
    converged = converged[..., None] if isinstance(result, Fit) else converged
    return np.where(result.estimable & converged, result.coef, np.nan)


def term_label(result: Any) -> str:
    return plain_text(result.terms[0]) if result.terms else "estimate"


def _limits_of(result: Any, level: float) -> np.ndarray | None:
    """As (estimates, 2)."""
    return None if _description(result).lacks("conf_int") else result.conf_int(level).reshape(-1, 2)


def _in_view(values: np.ndarray, limits: np.ndarray) -> tuple[float, float]:
    """A range that holds zero, the estimates, and every interval but a far longer one."""
    widths = np.diff(limits)[:, 0]
    finite = widths[np.isfinite(widths)]
    usual = widths <= _WIDEST * np.median(finite) if len(finite) else np.isfinite(widths)
    shown = np.concatenate([[0], values[np.isfinite(values)], limits[usual].ravel()])
    margin = 0.05 * np.ptp(shown) or 1
    return shown.min() - margin, shown.max() + margin


def _draw_forest(ax: Any, values: np.ndarray, limits: np.ndarray | None, names: list[str]) -> Any:
    places = np.arange(len(values))
    ax = ax or new_axes(figsize=(7, 1.2 + _ROW_INCHES * max(len(values), 3)))
    if limits is not None:
        low, high = _in_view(values, limits)
        ax.hlines(places, *limits.clip(low, high).T, color=LINE)
        for edge, beyond, arrow in (low, limits[:, 0] < low, "<"), (high, limits[:, 1] > high, ">"):
            if beyond.any():
                edges = np.full(beyond.sum(), edge)
                ax.scatter(edges, places[beyond], s=20, c=LINE, marker=arrow, clip_on=False)
        ax.set_xlim(low, high)
    ax.plot(values, places, "o", color=LINE, ms=4)
    if limits is not None and (unbounded := np.isnan(limits).any(axis=1)).any():
        ax.plot(values[unbounded], places[unbounded], "o", color=LINE, mfc="white", ms=4)
    ax.set_yticks(places, list(map(plain_text, names)), fontsize="small")
    ax.set_ylim(-0.7, max(len(values), 1) - 0.3)
    return ax


def _forest_of_terms(result: Any, term: Any, level: float, ax: Any) -> Any:
    terms = list(result.terms)
    if term is None:
        chosen = [name for name in terms if name != INTERCEPT] or terms
    else:
        is_names = isinstance(term, list | tuple | str)
        chosen = matching_terms(terms, term, "term") if is_names else result.term(term).terms
    shown = [terms.index(name) for name in reversed(chosen)]
    limits = _limits_of(result, level)
    values = np.atleast_1d(estimates_of(result))[shown]
    return _draw_forest(ax, values, None if limits is None else limits[shown], [*reversed(chosen)])


def _forest_of_fits(result: Any, level: float, most: int, ax: Any) -> Any:
    values = estimates_of(result).ravel()
    order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]
    shown = order[np.linspace(0, len(order) - 1, min(most, len(order))).round().astype(int)]
    chosen = result[np.unravel_index(shown, result.shape)] if result.shape else result
    limits = _limits_of(chosen, level)
    names = [name_fit(_description(result), number) for number in shown]
    ax = _draw_forest(ax, values[shown], None if limits is None else limits[: len(shown)], names)
    if len(shown) < len(order):
        ax.set_title(f"{len(shown)} of {len(order):,} fits, at even ranks")
    return ax


def _with_intervals(label: str, result: Any, level: float) -> str:
    lacks = _description(result).lacks("conf_int")
    return label if lacks else f"{label}, with {100 * level:g}% intervals"


def forest(
    result: Fit | Term | Estimate,
    term: str | int | Sequence[str] | None = None,
    *,
    level: float = 0.95,
    most: int = 25,
    ax: Any = None,
) -> Any:
    """Estimates and their intervals: one fit's terms in order, or one term in each fit, sorted.

    An interval that is far longer than the others, or is open, ends in an arrow. An estimate
    that has none is hollow.

    Parameters
    ----------
    result : Fit or Estimate
    term : str, int or list of str, optional
        Of one fit, by default all but the intercept; a factor's name stands for all its levels.
        Of many, by default as for `Fit.term`, or an estimate's first term.
    level : float
        The intervals' confidence level.
    most : int
        Of more fits, this many are shown, at even ranks from the least to the greatest.
    ax : matplotlib Axes, optional
        By default, those of a new figure.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> fit = mf.ols(np.arange(10), np.random.default_rng(0).normal(size=(10, 100)))
    >>> mf.plot.forest(fit, most=5).get_title()
    '5 of 100 fits, at even ranks'
    """
    result = _drawable(result)
    check_level(level)
    check_count(most, "most", 1, _MOST_ROWS)
    label = "estimate"
    if not result.shape and len(result.terms or ()) > 1:
        ax = _forest_of_terms(result, term, level, ax)
    else:
        result = result.term(term)  # type: ignore[arg-type]
        ax = _forest_of_fits(result, level, most, ax)
        label = term_label(result)
    ax.axvline(getattr(result, "null", 0), color=GUIDE, lw=1)
    ax.set_xlabel(_with_intervals(label, result, level))
    return ax


def _keys(label: Label, shape: tuple[int, ...]) -> Any:
    """Each fit's."""
    codes = np.broadcast_to(label.code_array(shape), shape).ravel()
    return codes if label.values is None else take(label.values, codes)


def _times_and_series(description: Description) -> tuple[Any, np.ndarray, np.ndarray]:
    """The name of the time, and each fit's time and the number of its series."""
    times = description.varying("date") or description.varying("row")
    times = times or description.varying("group")[-1:]
    if not times:
        raise ValueError("over_time needs fits of windows, or of groups that are periods.")
    shape = description.shape
    when = plain_keys(_keys(times[0], shape))
    others = [k for k in description.labels if k is not times[0] and k.role not in ("date", "row")]
    keys = [_keys(label, shape) for label in others] or [np.zeros(len(when), np.int64)]
    return times[0].name, when, find_groups(Runner(), keys).codes()


def over_time(
    result: Fit | Term | Estimate,
    term: str | int | None = None,
    *,
    level: float = 0.95,
    ax: Any = None,
) -> Any:
    """One term of rolling fits, or of a fit for each period, as a line with its band.

    Parameters
    ----------
    result : Fit or Estimate
        Of windows, or of groups whose last key is the time. Each other group or response has a
        line of its own, up to ten.
    term : str or int, optional
        By default as for `Fit.term`, or an estimate's first term.
    level : float
        The band's confidence level, at each time alone.
    ax : matplotlib Axes, optional
        By default, those of a new figure.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> x, y = np.random.default_rng(0).normal(size=(2, 100))
    >>> mf.plot.over_time(mf.ols(x, x + y, window=30)).get_ylabel()
    'x1, with 95% intervals'
    """
    result = _drawable(result)
    check_level(level)
    result = result.term(term)
    description = _description(result)
    name, when, series = _times_and_series(description)
    if len(numbers := np.unique(series)) > _MOST_LINES:
        raise ValueError(
            f"These are {len(numbers):,} series; select a few, as with fit.group(key)."
        )
    values = estimates_of(result).ravel()
    limits = _limits_of(result, level)
    ax = ax or new_axes(figsize=(8, 3.5))
    if limits is not None:
        ax.set_ylim(view := _in_view(values, limits))
        limits = limits.clip(*view)
    for number in numbers:
        fits = np.flatnonzero(series == number)
        if when.dtype.kind in "iufM":  # other keys are in their own order already
            fits = fits[np.argsort(when[fits], kind="stable")]
        keys = labels_of(description, fits[0]).items()
        label = " ".join(f"{key}={key_text(own)}" for key, own in keys if key != name)
        (line,) = ax.plot(when[fits], values[fits], label=plain_text(label))
        if limits is not None:
            ax.fill_between(when[fits], *limits[fits].T, color=line.get_color(), alpha=0.2, lw=0)
    ax.axhline(getattr(result, "null", 0), color=GUIDE, lw=1)
    concise_dates(ax, when)
    ax.set(xlabel=plain_text(name), ylabel=_with_intervals(term_label(result), result, level))
    if len(numbers) > 1:
        ax.legend(frameon=False)
    return ax
