"""Pictures of many fits or p-values."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from .._checks import check_level
from .._engine.runner import Runner
from .._inputs.containers import frames
from .._inputs.containers.source import read_block
from .._inputs.keys.groups import as_key_column, find_groups, plain_keys, take
from .._results.description import description_of, hits_among
from .._results.estimates.estimate import Estimate, as_estimate
from .._results.fit import Fit
from .._results.inference.multiple import adjust_pvalues
from .._results.term import Term
from ._drawing import FEW_POINTS, GUIDE, LINE, POINTS, STRESS, new_axes, plain_text, scatter
from ._intervals import estimates_of, term_label

_LETTER_INCHES = 0.08
_CHROMOSOME_GAP = 0.1  # of their mean length


@np.errstate(all="ignore")
def _heights(result: Any, term: str | int | None) -> tuple[np.ndarray, np.ndarray]:
    """The p-values of a fit, a test or an array, and −log₁₀ of each. A p of 0 is put on top."""
    result = as_estimate(result)
    if isinstance(result, Fit) and result._statistics.description.spec.output("pvalue"):
        result = result.pvalue  # each fit is one test, of no term
    if isinstance(result, Fit | Term | Estimate):
        result = result.term(term)
    elif term is not None:
        raise ValueError("term= chooses among the terms of a fit, and these are p-values.")
    given = result if frames.is_tabular(result) else getattr(result, "pvalue", result)
    pvalue = read_block(given, "The p-values", "D").floats().ravel()
    height = -np.log10(pvalue)
    if np.fmin.reduce(height, initial=0) < 0 or np.fmin.reduce(pvalue, initial=0) < 0:
        raise ValueError("The p-values must lie in [0, 1]; do not pass their logarithms.")
    underflowed = np.flatnonzero(pvalue == 0)
    if len(underflowed):
        if isinstance(result, Term) and result.shape:
            fits = result[np.unravel_index(underflowed, result.shape)]
            height[underflowed] = fits.log_pvalue / -np.log(10)
        height[height == np.inf] = 1.05 * height[np.isfinite(height)].max(initial=1)
    return pvalue, height


def _count_numbers(values: np.ndarray) -> int:
    return int(np.count_nonzero(~np.isnan(values)))


def _tests(result: Any, pvalue: np.ndarray) -> tuple[int, bool]:
    """How many there were, and whether the result has only the hits among them."""
    if (tests := hits_among(result)) is not None:
        return tests, True
    return max(_count_numbers(pvalue), 1), False


def volcano(
    result: Fit | Term | Estimate,
    term: str | int | None = None,
    *,
    alpha: float = 0.05,
    method: str = "bh",
    ax: Any = None,
) -> Any:
    """One term's estimates against −log₁₀ p, marking those that are significant.

    Parameters
    ----------
    result : Fit or Estimate
    term : str or int, optional
        By default as for `Fit.term`, or an estimate's first term.
    alpha : float
        A fit is marked if its adjusted p-value is at most this.
    method : {"bh", "by", "holm", "bonferroni"}
        As for `mf.adjust_pvalues`.
    ax : matplotlib Axes, optional
        By default, those of a new figure.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> x, y = np.arange(10), np.random.default_rng(0).normal(size=(10, 100))
    >>> y[:, :5] += x[:, None]
    >>> mf.plot.volcano(mf.ols(x, y)).get_legend_handles_labels()[1]
    ['5 of 100 with adjusted p ≤ 0.05']
    """
    check_level(alpha, "alpha", 0.05)
    result = as_estimate(result).term(term)
    ax = ax or new_axes()
    coef = np.ravel(estimates_of(result))
    pvalue, height = _heights(result, None)
    tests, _ = _tests(result, pvalue)
    significant = adjust_pvalues(pvalue, method, tests=tests) <= alpha
    scatter(ax, coef[~significant], height[~significant], GUIDE)
    label = f"{significant.sum():,} of {tests:,} with adjusted p ≤ {alpha:g}"
    scatter(ax, coef[significant], height[significant], STRESS, label=label)
    ax.set(xlabel=term_label(result), ylabel="−log₁₀ p")
    ax.margins(y=0.12)
    ax.legend(loc="upper center", markerscale=2)
    return ax


def _along_genome(chromosome: Any, position: np.ndarray) -> tuple[np.ndarray, np.ndarray, list]:
    """Lay the chromosomes end to end, with "chr2" before "chr10".

    Returns each predictor's place and its chromosome's rank, and each chromosome's middle and name.
    """
    column = as_key_column(chromosome, "chromosome")
    groups = find_groups(Runner(), [column])
    codes = groups.codes()
    names = [str(name) for name in plain_keys(take(column, groups.rows))]
    order = np.argsort([re.sub(r"\d+", lambda digits: digits[0].zfill(20), name) for name in names])
    ranks = np.argsort(order)

    lows = np.full(len(names), np.inf)
    highs = np.full(len(names), -np.inf)
    np.fmin.at(lows, codes, position)
    np.fmax.at(highs, codes, position)
    lengths = np.maximum(highs - lows, 0)
    spans = lengths + (lengths.sum() * _CHROMOSOME_GAP / len(names) or 1)
    starts = (np.cumsum(spans[order]) - spans[order])[ranks]
    ticks = [(starts[k] + lengths[k] / 2, names[k]) for k in order]
    return position + (starts - lows)[codes], ranks[codes], ticks


def _places_on_axis(
    result: Any, only_hits: bool, fits: int, chromosome: Any, position: Any
) -> tuple[int, np.ndarray | None]:
    """The number of predictors, and which of them these `fits` are; None if they are all."""
    places = None
    if only_hits and (description := description_of(result)) is not None:
        keys = description.labels[0].values
        places = keys if keys.dtype.kind == "i" else None
    sizes = {len(given) for given in (chromosome, position) if given is not None}
    size = max(sizes, default=fits if places is None else places.max(initial=0) + 1)
    if places is not None and size <= places.max(initial=-1):
        places = None  # the arguments can only list the hits themselves
    if len(sizes) > 1 or (places is None and size != fits):
        raise ValueError(
            f"chromosome and position must each have {fits:,} values, one for each fit."
        )
    return size, places


def _apart(ax: Any, ticks: list, span: float) -> list:
    """Those of these places and names that have room on the axis."""
    inches = ax.get_position().width * ax.figure.get_figwidth()
    shown = []
    free_from = -np.inf
    for at, name in ticks:
        half = (len(name) + 1) * _LETTER_INCHES / inches * span / 2
        if at - half >= free_from:
            shown.append((at, name))
            free_from = at + half
    return shown


def _draw_genome_axis(ax: Any, x: np.ndarray, chromosome: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns each predictor's place, and whether its chromosome has the lighter shade."""
    ranks = np.zeros(len(x), int)
    if chromosome is not None:
        x, ranks, ticks = _along_genome(chromosome, x)
        shown = _apart(ax, ticks, np.ptp(x[~np.isnan(x)]))
        names = [plain_text(name) for _, name in shown]
        ax.set_xticks([at for at, _ in shown], names, fontsize="small")
    if len(x):
        ax.set_xlim(np.nanmin(x, initial=np.inf) - 1, np.nanmax(x, initial=0) + 1)
    return x, ranks % 2 == 1


def manhattan(
    result: Any,
    term: str | int | None = None,
    *,
    chromosome: Any = None,
    position: Any = None,
    alpha: float = 0.05,
    ax: Any = None,
) -> Any:
    """−log₁₀ p along the first axis of the fits, with Bonferroni's line.

    Parameters
    ----------
    result : Fit, test or array of p-values
    term : str or int, optional
        Of a fit. By default as for `Fit.term`.
    chromosome, position : arrays, optional
        With a value for each place on that axis. For a scan's hits among numbered predictors, they
        are indexed by those numbers.
    alpha : float
        The line is at this, over the number of tests.
    ax : matplotlib Axes, optional
        By default, those of a new figure.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> ax = mf.plot.manhattan([0.5, 1e-9, 0.2, 0.04], chromosome=[1, 1, 2, 2])
    >>> ax.get_legend_handles_labels()[1]
    ['1 of 4 with p ≤ 0.013']
    """
    check_level(alpha, "alpha", 0.05)
    pvalue, height = _heights(result, term)
    tests, only_hits = _tests(result, pvalue)
    shape = getattr(result, "shape", np.shape(getattr(result, "pvalue", result)))
    fits = shape[0] if shape else 1
    size, places = _places_on_axis(result, only_hits, fits, chromosome, position)
    if position is None:
        x, name = np.arange(float(size)), "predictor"
    else:
        x, name = read_block(position, "position", "D").floats(), "position"

    ax = ax or new_axes(figsize=(10, 3.5))
    x, is_light = (
        np.repeat(values if places is None else values[places], len(height) // max(fits, 1))
        for values in _draw_genome_axis(ax, x, chromosome)
    )
    line = -np.log10(alpha / tests)
    above = height >= line
    style = {"s": 4} if len(x) > FEW_POINTS else {}
    for shown, color in (~is_light & ~above, POINTS), (is_light & ~above, GUIDE):
        scatter(ax, x[shown], height[shown], color, **style)
    scatter(ax, x[above], height[above], STRESS)
    label = f"{above.sum():,} of {tests:,} with p ≤ {alpha / tests:.2g}"
    ax.axhline(line, color=STRESS, lw=1, ls="--", label=label)
    top = max(line, np.fmax.reduce(height, initial=0))
    xlabel = name if chromosome is None else "chromosome"
    ax.set(xlabel=xlabel, ylabel="−log₁₀ p", ylim=(0, 1.15 * top))
    ax.legend(frameon=False, loc="upper right")
    return ax


def qq(result: Any, term: str | int | None = None, *, level: float = 0.95, ax: Any = None) -> Any:
    """P-values against uniform ones, on −log₁₀ scales.

    The legend's λ is their median χ² over the null's.

    Parameters
    ----------
    result : Fit, test or array of p-values
    term : str or int, optional
        Of a fit. By default as for `Fit.term`.
    level : float
        The band holds each point with this chance, if the tests are independent and all null.
    ax : matplotlib Axes, optional
        By default, those of a new figure.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> mf.plot.qq(np.linspace(0.001, 0.999, 999)).get_legend_handles_labels()[1]
    ['95% under the null', '999 tests, λ = 1.000']
    """
    from scipy.special import betaincinv, chdtri

    pvalue, height = _heights(result, term)
    tests, only_hits = _tests(result, pvalue)
    ax = ax or new_axes(figsize=(4.5, 4.5))
    ordered = np.sort(height)[: _count_numbers(height)][::-1]
    ranks = np.arange(1, min(len(ordered), FEW_POINTS // 2) + 1)  # and then ever fewer
    if len(ordered) > len(ranks):
        ranks = np.union1d(
            ranks, np.geomspace(len(ranks), len(ordered), len(ranks)).round().astype(int)
        )
    expected = -np.log10((ranks - 0.5) / tests)
    tail = (1 - check_level(level)) / 2
    # The k-th least of n uniform numbers is Beta(k, n + 1 − k).
    band = (-np.log10(betaincinv(ranks, tests + 1 - ranks, p)) for p in (tail, 1 - tail))
    ax.fill_between(
        expected, *band, color=LINE, alpha=0.2, lw=0, label=f"{100 * level:g}% under the null"
    )
    ax.axline((0, 0), slope=1, color=GUIDE, lw=1)
    label = f"{tests:,} tests"
    if len(ordered) and not only_hits:
        middle = np.mean(10 ** -ordered[[(len(ordered) - 1) // 2, len(ordered) // 2]])
        label += f", λ = {chdtri(1, middle) / chdtri(1, 0.5):.3f}"
    scatter(ax, expected, ordered[ranks - 1], label=label)
    ax.set(xlabel="expected −log₁₀ p", ylabel="observed −log₁₀ p", xlim=(0, None), ylim=(0, None))
    ax.legend(frameon=False, loc="upper left")
    return ax
