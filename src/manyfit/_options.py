"""The values that `window=`, `cov=` and `folds=` take."""

from __future__ import annotations

import dataclasses
import datetime
import fractions
import numbers
import re
import typing
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from ._checks import check_choice, check_count, is_count, is_number
from ._types import PerRow, Span

_SECOND = 10**9
_SPAN_UNITS = {
    "w": 604800 * _SECOND,
    "d": 86400 * _SECOND,
    "h": 3600 * _SECOND,
    "min": 60 * _SECOND,
    "s": _SECOND,
    "ms": 10**6,
    "us": 10**3,
    "ns": 1,
}
_SPAN_NAMES = {"week": "w", "day": "d", "hour": "h", "minute": "min", "second": "s", "sec": "s"}
_MONTHS = {"mo": 1, "month": 1, "q": 3, "quarter": 3, "y": 12, "year": 12}
_LONGEST_SPAN = 200  # characters
_DECIMAL = r"\d+(\.\d+)?"
_MOST_TIMES = 10**12
MOST_FOLDS = 10_000  # each is a fit of the whole batch
KERNELS = ("bisquare", "tricube", "gaussian", "uniform")


def is_span(size: Any) -> bool:
    return isinstance(size, str | datetime.timedelta | np.timedelta64)


def _pieces(span: str, name: str) -> Iterator[tuple[str, int]]:
    """Each unit in text such as "1h30min", with its nanoseconds."""
    if len(span) > _LONGEST_SPAN:
        raise ValueError(f"{name} has {len(span):,} characters, and {_LONGEST_SPAN} is the most.")
    for piece in filter(str.strip, re.findall(r"[\d.]*\s*[^\d.\s]*", span)):
        number, unit = re.fullmatch(r"([\d.]*)\s*(.*)", piece).groups()  # type: ignore[union-attr]
        unit = _SPAN_NAMES.get(unit.lower().removesuffix("s"), unit.lower())
        if unit not in _SPAN_UNITS or piece.endswith("MS") or not re.fullmatch(_DECIMAL, number):
            raise ValueError(
                f"{name} is {span!r}; write a positive span in {', '.join(_SPAN_UNITS)}, such as "
                "'365d' or '1h30min'. A Rolling window also takes whole months, quarters or years "
                "alone, as in '60mo', '2q' or '1y'."
            )
        yield unit, int(fractions.Fraction(number) * _SPAN_UNITS[unit])


def calendar_months(span: Any) -> int:
    """Of text such as "60mo" or "1y6mo", and otherwise 0."""
    if not isinstance(span, str) or len(span) > _LONGEST_SPAN:
        return 0
    if not re.fullmatch(r"(\s*\d{1,6}\s*[A-Za-z]+)+\s*", span):
        return 0
    pieces = re.findall(r"(\d+)\s*([a-z]+)", span.lower())
    sizes = [int(number) * _MONTHS.get(unit.removesuffix("s"), 0) for number, unit in pieces]
    return sum(sizes) if all(sizes) else 0


def calendar_days(span: Any) -> int:
    """The whole days that text gives as days or weeks. A timedelta has none: it is elapsed time."""
    pieces = _pieces(span, "The span") if isinstance(span, str) else ()
    return sum(length for unit, length in pieces if unit in ("d", "w")) // _SPAN_UNITS["d"]


def span_nanoseconds(span: Any, name: str) -> int:
    """From a timedelta, or text such as "365d" or "1h30min"."""
    if isinstance(span, str):
        total = sum(length for _, length in _pieces(span, name))
    else:
        span = np.timedelta64(span.to_numpy() if hasattr(span, "to_numpy") else span)
        unit, count = np.datetime_data(span.dtype)
        unit = {"m": "min", "W": "w", "D": "d"}.get(unit, unit)
        total = int(span.astype(np.int64)) * count * _SPAN_UNITS.get(unit, 0)
    if total <= 0:
        raise ValueError(f"{name} is {span!r}; it must be a positive span of fixed length.")
    return total


def _check_length(length: Any, name: str, on: Any, whole: bool) -> None:
    if is_span(length):
        if not (whole and calendar_months(length)):
            span_nanoseconds(length, name)
        if on is None:
            raise ValueError(f"{name} is the time span {length!r}, so pass the rows' dates as on=.")
    elif not (is_count(length, 1) if whole else is_number(length) and 0 < float(length) < np.inf):
        kind = "whole number" if whole else "number"
        raise ValueError(
            f"{name} is {length!r}; pass a positive {kind} of rows, or a span like '30d'."
        )


def _check_step(step: Any, on: Any) -> None:
    if calendar_months(step):
        _check_length(step, "step", on, whole=True)
    elif step is not None and not is_count(step, 1):
        raise ValueError(
            f"step is {step!r}; pass a positive integer, or a period of the calendar such as "
            "'1mo', '1q' or '1y'."
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Rolling:
    """A window of the last `size` rows, or of a time span, that ends at each row.

    Parameters
    ----------
    size : int, str or timedelta
        A number of rows, or a span such as "365d" or "1h30min". Days and weeks in text follow
        the calendar of the dates' zone; hours and timedeltas are elapsed time. Months, quarters
        and years ("60mo", "2q", "1y") reach back to the same day of the month, or the nearest
        before it. While a series has only dates from the 25th on, or only dates up to the 4th, it
        is monthly, and counts whole months.
    on : array or column name, optional
        The rows' dates, in any order; numbers too if `size` counts rows. Tied rows share a window,
        and enter and leave it together, so it may hold more than `size` rows.
    closed : {"right", "left", "both", "neither"}
        Which ends of the window belong to it, as in pandas.
    step : int or str, optional
        Fit only every `step`-th window of each series, starting with the first. With months,
        quarters or years, fit at the last row of each such period of the calendar.

    Examples
    --------
    >>> fit = mf.ols([0, 1, 2, 3, 4], [1, 3, 2, 5, 4], window=mf.Rolling(3))
    >>> fit.coef[:, 1].round(2)
    array([nan, nan, 0.5, 1. , 1. ])
    """

    size: int | Span
    on: PerRow | None = None
    closed: Literal["right", "left", "both", "neither"] = "right"
    step: int | str | None = None

    def __post_init__(self) -> None:
        _check_length(self.size, "The window's size", self.on, whole=True)
        check_choice(self.closed, "closed", ("right", "left", "both", "neither"))
        _check_step(self.step, self.on)


@dataclasses.dataclass(frozen=True, eq=False)
class Expanding:
    """A window of each row and all earlier ones.

    Parameters
    ----------
    on : array or column name, optional
        The rows' dates or numbers, in any order. By default the rows are in order already.
    step : int or str, optional
        As for `Rolling`.

    Examples
    --------
    >>> fit = mf.ols([0, 1, 2, 3, 4], [1, 3, 2, 5, 4], window=mf.Expanding(), min_obs=3)
    >>> fit.coef[:, 1].round(2)
    array([nan, nan, 0.5, 1.1, 0.8])
    """

    on: PerRow | None = None
    step: int | str | None = None

    def __post_init__(self) -> None:
        _check_step(self.step, self.on)


@dataclasses.dataclass(frozen=True, eq=False)
class Decay:
    """An expanding window in which a row weighs 2^(−age / halflife).

    Parameters
    ----------
    halflife : float, str or timedelta
        A number of rows, or a span of elapsed time such as "30d".
    on : array or column name, optional
        The rows' dates or numbers, in any order. A span needs dates.

    Examples
    --------
    >>> fit = mf.ols([0, 1, 2, 3, 4], [1, 3, 2, 5, 4], window=mf.Decay(2), min_obs=3)
    >>> fit.coef[:, 1].round(2)
    array([ nan,  nan, 0.33, 1.19, 0.72])
    """

    halflife: float | Span
    on: PerRow | None = None

    def __post_init__(self) -> None:
        _check_length(self.halflife, "halflife", self.on, whole=False)


@dataclasses.dataclass(frozen=True, eq=False)
class Nearest:
    """Geographically weighted regression: each row is fitted on its `k` nearest, itself included.

    Parameters
    ----------
    coords : (n, d) array or frame, or a list of column names
        Positions, compared by Euclidean distance.
    k : int
        Rows that are just as far as the k-th count too.
    kernel : {"bisquare", "tricube", "gaussian", "uniform"}
        The weight of a neighbour, by its distance over that of the k-th.

    References
    ----------
    Brunsdon, Fotheringham and Charlton (1996). Geographically weighted regression: a method for
    exploring spatial nonstationarity. Geographical Analysis 28, 281–298.

    Examples
    --------
    A slope that grows from 0 in the west to 1 in the east:

    >>> rng = np.random.default_rng(0)
    >>> coords, x = rng.random((500, 2)), rng.normal(size=500)
    >>> slopes = mf.ols(x, x * coords[:, 0], window=mf.Nearest(coords, 30)).coef[:, 1]
    >>> bool(np.corrcoef(slopes, coords[:, 0])[0, 1] > 0.99)
    True
    """

    coords: Any
    k: int
    kernel: Literal["bisquare", "tricube", "gaussian", "uniform"] = "bisquare"

    def __post_init__(self) -> None:
        if not is_count(self.k, 1):
            raise ValueError(f"k is {self.k!r}; pass a positive number of neighbours.")
        check_choice(self.kernel, "kernel", KERNELS)


@dataclasses.dataclass(frozen=True, eq=False)
class Cluster:
    """Errors that allow any correlation among rows with the same id, in one way or two.

    Parameters
    ----------
    ids, ids2 : arrays or column names
        Each row's cluster, and its cluster of a second way if there is one. "a^b" makes a cluster
        of each combination of two columns.
    kind : {"CR1", "CR2", "CR3"}
        The usual errors; Bell and McCaffrey's, which are unbiased; or the jackknife's. The last two
        are for one way. Under each, a term's test has the degrees of freedom that the design
        leaves it, and one that rests on a single cluster has a p-value of 1. `tests="textbook"`
        gives G − 1 for G clusters, and Satterthwaite's for CR2.

    References
    ----------
    Bell and McCaffrey (2002). Bias reduction in standard errors for linear regression with
    multi-stage samples. Survey Methodology 28, 169–181.

    Cameron, Gelbach and Miller (2011). Robust inference with multiway clustering. Journal of
    Business & Economic Statistics 29, 238–249.

    Examples
    --------
    >>> x, y = np.arange(8), [1, 3, 2, 5, 4, 3, 7, 5]
    >>> mf.ols(x, y, cov=mf.Cluster([1, 1, 2, 2, 3, 3, 4, 4])).stderr.round(3)
    array([0.068, 0.089])
    """

    ids: PerRow
    ids2: PerRow | None = None
    kind: Literal["CR1", "CR2", "CR3"] = dataclasses.field(default="CR1", kw_only=True)

    def __post_init__(self) -> None:
        check_choice(self.kind, "kind", ("CR1", "CR2", "CR3"))
        if self.kind != "CR1" and self.ids2 is not None:
            raise ValueError(f"{self.kind} is for one way of clustering; with two, use 'CR1'.")
        if isinstance(self.ids, list | tuple) and len(self.ids) == 2 and self.ids2 is None:
            if all(isinstance(way, str) or np.ndim(way) for way in self.ids) and not isinstance(
                self.ids[0], list
            ):
                raise ValueError(
                    "For two-way clusters, pass mf.Cluster(first, second). For one way whose ids "
                    "start again in each stratum, pass mf.Cluster('stratum^unit')."
                )


@dataclasses.dataclass(frozen=True, eq=False)
class HAC:
    """Newey–West errors, with Bartlett weights over `lags` periods.

    More lags leave the tests fewer degrees of freedom, unless `tests="textbook"`.

    Parameters
    ----------
    lags : int
        Scores that are j periods apart weigh 1 − j / (lags + 1).
    on : array or column name, optional
        The rows' dates or numbers, in any order. Each distinct one is a period, and rows that
        share one add their scores (Driscoll–Kraay). By default each row is a period, in order.
    within : array or column name, optional
        Each row's unit, such as its firm. Lags then stay inside a unit (panel Newey–West).

    References
    ----------
    Newey and West (1987). A simple, positive semi-definite, heteroskedasticity and autocorrelation
    consistent covariance matrix. Econometrica 55, 703–708.

    Driscoll and Kraay (1998). Consistent covariance matrix estimation with spatially dependent
    panel data. Review of Economics and Statistics 80, 549–560.

    Examples
    --------
    >>> t = np.arange(40)
    >>> mf.ols(t, t + np.sin(t / 2), cov=mf.HAC(3)).stderr.round(3)
    array([0.325, 0.014])
    """

    lags: int
    on: PerRow | None = None
    within: PerRow | None = None

    def __post_init__(self) -> None:
        if not is_count(self.lags, 0):
            raise ValueError(f"lags is {self.lags!r}; pass a number of periods, 0 or more.")


@dataclasses.dataclass(frozen=True, eq=False)
class Forward:
    """The folds of a backtest: each trains on all earlier times, and tests on the next `size`.

    The last fold ends with each series' last time that has a response. A series needs more than
    folds × size + gap such times, and is otherwise `TOO_FEW_ROWS`.

    Parameters
    ----------
    folds : int
        How many there are.
    size : int
        The distinct times that each tests.
    on : array or column name, optional
        The rows' dates or numbers, in any order. By default those of the estimator or its window,
        or else the rows are in order already. A row with a null time is absent.
    gap : int
        The times that each fold leaves out between its training and its test.

    References
    ----------
    Tashman (2000). Out-of-sample tests of forecasting accuracy: an analysis and review.
    International Journal of Forecasting 16, 437–450.

    Examples
    --------
    >>> x, y = [0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7]
    >>> mf.cross_validate(mf.ols, x, y, folds=mf.Forward(2, 1)).predictions.round(2)
    array([nan, nan, nan, nan, 5.5, 5.4])
    """

    folds: int = 3
    size: int = 1
    on: PerRow | None = None
    gap: int = 0

    def __post_init__(self) -> None:
        check_count(self.folds, "folds", 1, MOST_FOLDS)
        check_count(self.size, "size", 1, _MOST_TIMES)
        check_count(self.gap, "gap", 0, _MOST_TIMES)


Window = Rolling | Expanding | Decay | Nearest
_CovName = Literal["classical", "HC0", "HC1", "HC2", "HC3"]
Cov = _CovName | Cluster | HAC
COV_NAMES = typing.get_args(_CovName)


def as_window(window: Any) -> Window | None:
    if window is None or isinstance(window, Window):
        return window
    if isinstance(window, numbers.Real) or is_span(window):
        return Rolling(window)
    raise TypeError(
        f"window is {window!r:.40}; pass a number of rows, or mf.Rolling, mf.Expanding, mf.Decay "
        "or mf.Nearest."
    )


def check_cov(cov: Any) -> None:
    if not (cov in COV_NAMES if isinstance(cov, str) else isinstance(cov, Cluster | HAC)):
        raise ValueError(
            f"cov is {cov!r:.40}; pass one of {', '.join(COV_NAMES)}, mf.Cluster(ids) or "
            "mf.HAC(lags)."
        )
