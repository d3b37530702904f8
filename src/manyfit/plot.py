"""Pictures of fits. Each function draws on the matplotlib axes it is given, and returns them."""

import re
from typing import Any

import numpy as np

from ._engine.runner import Runner
from ._extras import require
from ._inputs.containers import frames
from ._inputs.containers.source import read_block
from ._inputs.formula.coding import FormulaCoding
from ._inputs.keys.groups import as_key_column, find_groups, plain_keys, take
from ._results.description import TESTS, name_fit
from ._results.fit import Fit
from ._results.inference.multiple import adjust_pvalues
from ._results.records import Keyed
from ._results.statistics import check_level
from ._results.term import Term
from ._spec import NEW_ROW

__all__ = ["fit", "forest", "manhattan", "qq", "residuals", "volcano"]

_LINE, _POINTS, _GUIDE, _STRESS = "C0", "0.35", "0.6", "C3"
_GRID = 400  # cells along a side; a crowd is thinned to one point in each
_FEW_POINTS = 2000
_ROW_INCHES = 0.22


def _new_axes(rows: int = 1, columns: int = 1, **options: Any) -> Any:
    return require("matplotlib.pyplot", "plot").subplots(
        rows, columns, layout="constrained", **options
    )[1]


def _text(name: Any) -> str:
    """matplotlib would read dollar signs as maths."""
    return str(name).replace("$", r"\$")


def _require_one(result: Fit) -> None:
    if result.shape:
        raise ValueError(
            f"This picture is of one fit, and these have shape {result.shape}; select one, as in "
            "fit[0]."
        )


def _scatter(ax: Any, x: np.ndarray, y: np.ndarray, color: str = _POINTS, **style: Any) -> None:
    """Points that would cover each other are drawn once, so a million take a moment."""
    shown, size = np.isfinite(x) & np.isfinite(y), 14
    x, y = (x, y) if shown.all() else (x[shown], y[shown])
    if len(x) > _FEW_POINTS:
        across, up = (((v - v.min()) * (_GRID / (np.ptp(v) or 1))).astype(np.int64) for v in (x, y))
        last = np.full((_GRID + 1) ** 2, -1)
        last[across * (_GRID + 1) + up] = np.arange(len(x))
        x, y, size = x[last[last >= 0]], y[last[last >= 0]], 3
    size = style.pop("s", size)
    ax.scatter(x, y, s=size, color=color, linewidths=0, rasterized=size < 14, **style)


@np.errstate(all="ignore")
def _heights(result: Any, term: str | int | None) -> tuple[np.ndarray, np.ndarray]:
    """The p-values of a fit, a test or an array, and −log₁₀ of each. A p of 0 is put on top."""
    result = result.term(term) if isinstance(result, Fit | Term) else result
    given = result if frames.is_tabular(result) else getattr(result, "pvalue", result)
    pvalue = read_block(given, "The p-values", "D").floats().ravel()
    height = -np.log10(pvalue)
    if np.fmin.reduce(height, initial=0) < 0 or np.fmin.reduce(pvalue, initial=0) < 0:
        raise ValueError("The p-values must lie in [0, 1]; do not pass their logarithms.")
    if len(lost := np.flatnonzero(pvalue == 0)):
        if isinstance(result, Term) and result.shape:
            height[lost] = result[np.unravel_index(lost, result.shape)].log_pvalue / -np.log(10)
        height[height == np.inf] = 1.05 * height[np.isfinite(height)].max(initial=1)
    return pvalue, height


def _description(result: Any) -> Any:
    """Of a fit or a test."""
    if isinstance(result, Fit | Term):
        return result._statistics.description
    return result._description if isinstance(result, Keyed) else None


def _tests(result: Any, pvalue: np.ndarray) -> tuple[int, bool]:
    """How many there were, and whether the result has only the hits among them."""
    memory = getattr(_description(result), "memory", {})
    return memory.get(TESTS, max(np.count_nonzero(pvalue == pvalue), 1)), TESTS in memory


def _regressors(X: Any, y: Any) -> Any:
    """What `predict` takes. With xarray, X may only name a coordinate of y."""
    return y if isinstance(X, str) else X


def _abscissa(result: Fit, X: Any) -> tuple[str, np.ndarray, Any]:
    """The one regressor's name and values, and a function from new values to a new X."""
    description = result._statistics.description
    coding, cube = description.coding, description.cube
    is_formula = isinstance(coding, FormulaCoding)
    if isinstance(coding, FormulaCoding):
        names = coding.columns_used(with_response=False)
    else:
        names = list(
            cube.names
            if cube
            else getattr(getattr(coding, "reader", coding), "columns", None) or ["x"]
        )
    if len(names) == 1 and frames.is_tabular(X) and frames.is_frame(table := frames.wrap(X, "X")):
        X = frames.get_column(table, names[0], "X")
    elif len(names) == 1 and frames.library_of(X) == "xarray":
        X = X[names[0]] if names[0] in {*X.coords, *getattr(X, "data_vars", ())} else X
    if len(names) != 1 or (block := read_block(X, "X", coding.time_unit)).values.size != len(
        block.values
    ):
        raise ValueError("plot.fit needs a model of one variable; for others, use plot.residuals.")
    values = block.values.ravel() if block.values.dtype.kind == "M" else block.floats().ravel()
    return str(names[0]), values, (lambda grid: {names[0]: grid}) if is_formula else np.asarray


def fit(result: Fit, X: Any, y: Any = None, *, level: float = 0.95, ax: Any = None) -> Any:
    """One fit on one variable: the rows, the curve, and its confidence and prediction bands.

    `X` and `y` are as for `Fit.residuals`. With weights, the prediction band is for weight 1. A GLM
    is drawn at an offset of 0.
    """
    _require_one(result)
    description = result._statistics.description
    (name, x, as_input) = _abscissa(result, _regressors(X, y))
    ax, present = ax or _new_axes(), x[x == x]
    grid = present.min() + np.linspace(0, 1, 200) * (present.max() - present.min())
    options: dict[str, Any] = {"offset": 0.0} if "offset" in description.used else {}
    rows = np.asarray(
        result.predict(_regressors(X, y), **options) + result.residuals(X, y, **options)
    )
    if x.dtype.kind == "M":
        ax.plot(x, rows, ".", color=_POINTS)
    else:
        _scatter(ax, x, rows, zorder=3)
    ax.plot(grid, result.predict(as_input(grid), **options), color=_LINE, label="fit", zorder=4)
    kind: Any
    for kind, opacity in ("confidence", 0.3), ("prediction", 0.12):
        needs = "predict_interval", NEW_ROW
        if not any(map(description.lacks, needs[: 1 + (kind == "prediction")])):
            band = result.predict_interval(as_input(grid), kind, level, weights=1.0, **options)
            ax.fill_between(
                grid,
                band.lower,
                band.upper,
                color=_LINE,
                alpha=opacity,
                lw=0,
                label=f"{100 * level:g}% {kind}",
            )
    ax.set(xlabel=_text(name), ylabel=_text(description.response_name))
    ax.legend(frameon=False)
    return ax


def residuals(result: Fit, X: Any, y: Any = None, *, weights: Any = None, axes: Any = None) -> Any:
    """The four classic panels for one least-squares fit, on a 2 × 2 array of axes."""
    from scipy.special import ndtri

    _require_one(result)
    found = result.diagnostics(X, y, weights=weights)
    fitted = np.asarray(result.predict(_regressors(X, y)))
    axes = _new_axes(2, 2, figsize=(8, 6.5)) if axes is None else axes
    if np.size(axes) != 4:
        raise ValueError(f"axes must hold four axes, and holds {np.size(axes)}.")
    trend, normal, spread, influence = np.ravel(axes)
    standard, leverage = np.asarray(found.standardized), np.asarray(found.leverage)
    _scatter(trend, fitted, np.asarray(found.residuals))
    trend.set(title="Residuals and fitted values", xlabel="fitted value", ylabel="residual")
    ordered = np.sort(standard[np.isfinite(standard)])
    _scatter(normal, ndtri((np.arange(len(ordered)) + 0.5) / max(len(ordered), 1)), ordered)
    normal.axline((0, 0), slope=1, color=_GUIDE, lw=1)
    normal.set(title="Normal Q–Q", xlabel="normal quantile", ylabel="standardized residual")
    _scatter(spread, fitted, np.sqrt(np.abs(standard)))
    spread.set(title="Scale and location", xlabel="fitted value", ylabel="√|standardized residual|")
    _scatter(influence, leverage, standard)
    limits = {"xlim": (0, influence.get_xlim()[1]), "ylim": influence.get_ylim()}
    h = np.linspace(1e-3, 1, 200) * min(limits["xlim"][1], 0.999)
    for distance, dashes in (0.5, ":"), (1, "--"):
        bound = np.sqrt(distance * result.rank * (1 - h) / h)
        influence.plot(h, bound, dashes, color=_STRESS, lw=1, label=f"Cook's distance {distance}")
        influence.plot(h, -bound, dashes, color=_STRESS, lw=1)
    influence.set(
        title="Residuals and leverage", xlabel="leverage", ylabel="standardized residual", **limits
    )
    influence.legend(frameon=False, fontsize="small")
    for ax in trend, influence:
        ax.axhline(0, color=_GUIDE, lw=1)
    return axes


def forest(
    result: Fit | Term,
    term: str | int | None = None,
    *,
    level: float = 0.95,
    most: int = 25,
    ax: Any = None,
) -> Any:
    """One term's estimate and interval in each fit, sorted. By default the term is the first slope.

    Of more than `most` fits, that many are shown, at even ranks from the least to the greatest.
    """
    result = result.term(term)
    coef = np.where(result.estimable, result.coef, np.nan).ravel()
    order = np.argsort(coef)[: np.count_nonzero(coef == coef)]
    shown = order[np.linspace(0, len(order) - 1, min(most, len(order))).round().astype(int)]
    chosen = result[np.unravel_index(shown, result.shape)] if result.shape else result
    places = np.arange(len(shown))
    ax = ax or _new_axes(figsize=(7, 1.2 + _ROW_INCHES * max(len(shown), 3)))
    if has_intervals := not result._statistics.description.lacks("conf_int"):
        ax.hlines(places, *chosen.conf_int(level).reshape(-1, 2)[: len(shown)].T, color=_LINE)
    ax.plot(coef[shown], places, "o", color=_LINE, ms=4)
    ax.axvline(0, color=_GUIDE, lw=1)
    names = [_text(name_fit(result._statistics.description, number)) for number in shown]
    ax.set_yticks(places, names, fontsize="small")
    ax.set_ylim(-0.7, max(len(shown), 1) - 0.3)
    ax.set_xlabel(_text(result.terms[0]) + f", with {100 * level:g}% intervals" * has_intervals)
    if len(shown) < len(order):
        ax.set_title(f"{len(shown)} of {len(order):,} fits, at even ranks")
    return ax


def volcano(
    result: Fit | Term,
    term: str | int | None = None,
    *,
    alpha: float = 0.05,
    method: str = "bh",
    ax: Any = None,
) -> Any:
    """One term's estimates against −log₁₀ p, marking those significant after `adjust_pvalues`."""
    result, ax = result.term(term), ax or _new_axes()
    coef, (pvalue, height) = np.ravel(result.coef), _heights(result, None)
    significant = adjust_pvalues(pvalue, method) <= alpha
    _scatter(ax, coef[~significant], height[~significant], _GUIDE)
    label = f"{significant.sum():,} of {np.sum(~np.isnan(pvalue)):,} with adjusted p ≤ {alpha:g}"
    _scatter(ax, coef[significant], height[significant], _STRESS, label=label)
    ax.set(xlabel=_text(result.terms[0]), ylabel="−log₁₀ p")
    ax.margins(y=0.12)
    ax.legend(frameon=False, loc="upper center", markerscale=2)
    return ax


def _along_genome(chromosome: Any, position: np.ndarray) -> tuple[np.ndarray, np.ndarray, list]:
    """Each predictor's place and its chromosome's number, and each one's middle and name."""
    column = as_key_column(chromosome, "chromosome")
    groups = find_groups(Runner(), [column])
    names = [str(name) for name in plain_keys(take(column, groups.rows))]
    natural = [re.sub(r"\d+", lambda digits: digits[0].zfill(20), name) for name in names]
    order, codes = np.argsort(natural), groups.codes()
    lows, highs = np.full(len(names), np.inf), np.full(len(names), -np.inf)
    np.fmin.at(lows, codes, position)
    np.fmax.at(highs, codes, position)
    spans = np.maximum(highs - lows, 0)
    spans += spans.sum() * 0.1 / len(names) or 1
    ranks = np.argsort(order)
    starts = (np.cumsum(spans[order]) - spans[order])[ranks]
    ticks = [(starts[k] + max(highs[k] - lows[k], 0) / 2, names[k]) for k in order]
    return position + (starts - lows)[codes], ranks[codes], ticks


def manhattan(
    result: Any,
    term: str | int | None = None,
    *,
    chromosome: Any = None,
    position: Any = None,
    alpha: float = 0.05,
    ax: Any = None,
) -> Any:
    """−log₁₀ p along the first axis of a fit, a test or an array, with Bonferroni's line.

    `chromosome` and `position` have a value for each place on that axis. For a scan's hits among
    numbered predictors, they are indexed by those numbers.
    """
    pvalue, height = _heights(result, term)
    (tests, only_hits), shape = _tests(result, pvalue), np.shape(getattr(result, "pvalue", result))
    count, places = (getattr(result, "shape", shape) or (1,))[0], None
    if only_hits and (keys := _description(result).labels[0].values).dtype.kind == "i":
        places = keys
    sizes = {len(given) for given in (chromosome, position) if given is not None}
    size = max(sizes, default=count if places is None else places.max(initial=0) + 1)
    places = None if places is not None and size <= places.max(initial=-1) else places
    if len(sizes) > 1 or (places is None and size != count):
        raise ValueError(
            f"chromosome and position must each have {count:,} values, one for each fit."
        )
    x = (
        np.arange(float(size))
        if position is None
        else read_block(position, "position", "D").floats()
    )
    ax, bands = ax or _new_axes(figsize=(10, 3.5)), np.zeros(size, int)
    if chromosome is not None:
        x, bands, ticks = _along_genome(chromosome, x)
        shown = ticks[:: len(ticks) // 30 + 1]
        ax.set_xticks([at for at, _ in shown], [_text(name) for _, name in shown], fontsize="small")
    ax.set_xlim(np.nanmin(x, initial=np.inf) - 1, np.nanmax(x, initial=0) + 1) if size else None
    x, odd = (
        np.repeat(v if places is None else v[places], len(height) // max(count, 1))
        for v in (x, bands % 2 == 1)
    )
    line = -np.log10(alpha / tests)
    above, small = height >= line, {"s": 4} if len(x) > _FEW_POINTS else {}
    _scatter(ax, x[~odd & ~above], height[~odd & ~above], _POINTS, **small)
    _scatter(ax, x[odd & ~above], height[odd & ~above], _GUIDE, **small)
    _scatter(ax, x[above], height[above], _STRESS)
    label = f"{above.sum():,} of {tests:,} with p ≤ {alpha / tests:.2g}"
    ax.axhline(line, color=_STRESS, lw=1, ls="--", label=label)
    top = max(line, np.fmax.reduce(height, initial=0))
    name = (
        "chromosome" if chromosome is not None else "predictor" if position is None else "position"
    )
    ax.set(xlabel=name, ylabel="−log₁₀ p", ylim=(0, 1.15 * top))
    ax.legend(frameon=False, loc="upper right")
    return ax


def qq(result: Any, term: str | int | None = None, *, level: float = 0.95, ax: Any = None) -> Any:
    """The p-values of a fit, a test or an array against uniform ones, on −log₁₀ scales.

    The band holds each point with this chance if the tests are independent and all null. λ is
    their median χ² over the null's.
    """
    from scipy.special import betaincinv, chdtri

    pvalue, height = _heights(result, term)
    (tests, only_hits), ax = _tests(result, pvalue), ax or _new_axes(figsize=(4.5, 4.5))
    ordered = np.sort(height)[: np.count_nonzero(height == height)][::-1]
    ranks = np.arange(1, min(len(ordered), _FEW_POINTS // 2) + 1)  # and then ever fewer
    if len(ordered) > len(ranks):
        ranks = np.union1d(
            ranks, np.geomspace(len(ranks), len(ordered), len(ranks)).round().astype(int)
        )
    expected, tail = -np.log10((ranks - 0.5) / tests), (1 - check_level(level)) / 2
    band = (-np.log10(betaincinv(ranks, tests + 1 - ranks, p)) for p in (tail, 1 - tail))
    ax.fill_between(
        expected, *band, color=_LINE, alpha=0.2, lw=0, label=f"{100 * level:g}% under the null"
    )
    ax.axline((0, 0), slope=1, color=_GUIDE, lw=1)
    label = f"{tests:,} tests"
    if len(ordered) and not only_hits:
        middle = np.mean(10 ** -ordered[[(len(ordered) - 1) // 2, len(ordered) // 2]])
        label += f", λ = {chdtri(1, middle) / chdtri(1, 0.5):.3f}"
    _scatter(ax, expected, ordered[ranks - 1], label=label)
    ax.set(xlabel="expected −log₁₀ p", ylabel="observed −log₁₀ p", xlim=(0, None), ylim=(0, None))
    ax.legend(frameon=False, loc="upper left")
    return ax
