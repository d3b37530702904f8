"""The specification curve (Simonsohn, Simmons and Nelson 2020, Nature Human Behaviour 4)."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._checks import check_level
from .._estimators.specifications.results import SpecificationsFit, control_marks, without_subsets
from .._extras import require
from .._results.term import Term
from ._drawing import GUIDE, LINE, POINTS, STRESS, new_axes, plain_text
from ._intervals import estimates_of, term_label

_MOST_COLUMNS = 256  # more fits are drawn as so many runs of neighbours
_MOST_POINTS = 128  # more would merge, and are drawn as a line
_MARGIN = 0.01  # of the width, or the frame would hide the curve's steep ends
_CURVE_INCHES = 2.8
_ROW_INCHES = 0.2  # for each control


def _one_curve(result: Any, term: str | int | None) -> Term:
    whole = result._whole if isinstance(result, Term) else result
    if not isinstance(whole, SpecificationsFit):
        raise TypeError("plot.specifications draws what mf.specifications returns.")
    if len(whole.shape) != 1:
        raise ValueError(
            f"A curve is of one axis of subsets, and these fits have shape {whole.shape}. Choose "
            "a group or a response with fit.group(key)."
        )
    without_subsets(whole._statistics.description, "A curve")
    return result.term(term)


def _means_of_runs(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Along the first axis, of those that are finite."""
    is_finite = np.isfinite(values)
    sums = np.add.reduceat(np.where(is_finite, values, 0), edges[:-1], dtype=float)
    with np.errstate(invalid="ignore"):
        return sums / np.add.reduceat(is_finite, edges[:-1], dtype=float)


def _draw_curve(ax: Any, coef: np.ndarray, limits: np.ndarray, edges: np.ndarray) -> None:
    """The estimates are in order."""
    if len(coef) <= _MOST_POINTS:
        ranks = edges[1:]
        ax.vlines(ranks, *limits.T, color=LINE, alpha=0.4, lw=min(100 / len(coef), 2))
        ax.plot(ranks, coef, "o", color=LINE, ms=min(250 / len(coef), 5))
        return
    middles = [1, *(edges[:-1] + edges[1:] + 1) / 2, len(coef)]
    band = np.vstack([limits[0], _means_of_runs(limits, edges), limits[-1]])
    ax.fill_between(middles, *band.T, color=LINE, alpha=0.25, lw=0)
    drawn = np.minimum(edges, len(coef) - 1)  # each run's first, and the greatest of all
    ax.plot(drawn + 1, coef[drawn], color=LINE)


def _draw_shares(ax: Any, rows: list[tuple[str, str, np.ndarray]], edges: np.ndarray) -> None:
    """A strip for each name, colour and mask, as dark as the mask's share of each run."""
    colors = require("matplotlib.colors", "plot")
    for k, (_, color, marks) in enumerate(rows):
        shares = np.add.reduceat(marks, edges[:-1], dtype=np.int64) / np.diff(edges)
        shades = colors.LinearSegmentedColormap.from_list("", ["white", color])
        strip = edges + 0.5, [k - 0.4, k + 0.4], shares[None]
        ax.pcolormesh(*strip, cmap=shades, vmin=0, vmax=1, rasterized=True)
    ax.set_yticks(range(len(rows)), [plain_text(name) for name, _, _ in rows], fontsize="small")
    ax.set_ylim(len(rows) - 0.5, -0.5)
    ax.locator_params(axis="x", integer=True, nbins=6)
    ax.xaxis.set_major_formatter("{x:,.0f}")


def specifications(
    result: SpecificationsFit | Term,
    term: str | int | None = None,
    *,
    level: float = 0.95,
    axes: Any = None,
) -> Any:
    """One term's estimates in order, above the controls that each fit has.

    More than 256 fits are drawn as runs of neighbours. The band is then the mean of a run's
    intervals, and a strip is as dark as the share of the run that has its control.

    Parameters
    ----------
    result : SpecificationsFit
        Of one group and one response. Fits that cannot estimate the term are left out.
    term : str or int, optional
        By default the first slope.
    level : float
        The confidence level. The first strip marks the intervals that exclude zero.
    axes : two matplotlib Axes, optional
        For the curve and for the controls. By default, those of a new figure.

    Returns
    -------
    array of matplotlib Axes

    Examples
    --------
    >>> frame = dict(zip("yxab", np.random.default_rng(0).normal(size=(4, 30))))
    >>> curve, controls = mf.plot.specifications(mf.specifications("y ~ x", frame, ["a", "b"]))
    >>> [label.get_text() for label in controls.get_yticklabels()]
    ['p < 0.05', 'a', 'b']
    """
    check_level(level)
    result = _one_curve(result, term)
    if axes is not None and np.size(axes) != 2:
        raise ValueError(f"axes must hold two axes, and holds {np.size(axes)}.")
    coef = estimates_of(result)
    count = int(np.count_nonzero(~np.isnan(coef)))
    if not count:
        raise ValueError(f"No fit has an estimate of {result.terms[0]}; see fit.status.")
    order = np.argsort(coef)[:count]  # NaN sorts last
    edges = np.linspace(0, count, min(count, _MOST_COLUMNS) + 1).round().astype(np.int64)
    rows = [(f"p < {1 - level:g}", STRESS, result.pvalue[order] < 1 - level)]
    marks = control_marks(result._statistics.description)
    rows += [(control, POINTS, has_it[order]) for control, has_it in marks.items()]

    if axes is None:
        heights = [_CURVE_INCHES, _ROW_INCHES * len(rows)]
        axes = new_axes(2, 1, sharex=True, height_ratios=heights, figsize=(8, sum(heights) + 0.8))
    curve, strips = np.ravel(axes)
    _draw_curve(curve, coef[order], result.conf_int(level)[order], edges)
    curve.axhline(0, color=GUIDE, lw=1, zorder=0)
    curve.set_ylabel(term_label(result))
    _draw_shares(strips, rows, edges)
    margin = _MARGIN * count
    for ax in curve, strips:
        ax.set_xlim(0.5 - margin, count + 0.5 + margin)
    shown = f"{count:,}" if count == len(coef) else f"{count:,} of {len(coef):,}"
    strips.set_xlabel(f"{shown} specifications, in order of the estimate")
    return axes
