"""P-values from each statistic's null distribution, at the series' own length and lags.

`nulls.npz` holds quantiles at the normal scores `SCORES`, from `benchmarks/unit_root_tables`. Short
series have their own for each number of lags. Longer ones have a response surface, as in MacKinnon
(2010), but with terms for the lags and for a criterion's choice among them. Each statistic is put
on a scale that is nearly linear in the score, and read between the quantiles or beyond them.
"""

import functools
import importlib.resources
import io
from typing import Any, NamedTuple

import numpy as np

from .limits import LEAST_FREE_ROWS, ROWS_FOR_A_LAG, most_lags

SCORES = np.arange(-5, 3.25, 0.5)  # from p = 3e-7 to 0.9987
SHORT = range(LEAST_FREE_ROWS, 16)  # free rows
SHORT_CELLS = [(free, lags) for free in SHORT for lags in range(most_lags(free) + 1)]
_FIRST_CELLS = np.array([SHORT_CELLS.index((free, 0)) for free in SHORT])
MOST_REGRESSORS = 5


class Null(NamedTuple):
    """A family of distributions, over the free rows and the lags."""

    test: str  # "adf", of a series or of residuals, or "kpss"
    trend: str
    regressors: int
    rule: str  # for the lags: "fixed", "aic", "bic" or KPSS's "automatic"

    def key(self, part: str) -> str:
        return " ".join(map(str, (*self, part)))


@functools.cache
def _tables() -> dict[str, np.ndarray]:
    content = importlib.resources.files(__package__).joinpath("nulls.npz").read_bytes()
    with np.load(io.BytesIO(content)) as file:
        return {key: file[key].astype(float) for key in file}


def on_scale(test: str, stat: np.ndarray, free: np.ndarray, lags: np.ndarray) -> np.ndarray:
    """Low values reject. A t ratio becomes the signed root of its likelihood ratio."""
    if test == "kpss":
        return -np.sqrt(stat)
    df = free - 2 * lags - 2
    return np.sign(stat) * np.sqrt(df * np.log1p(stat * stat / df))


def surface_terms(null: Null, free: np.ndarray, lags: np.ndarray) -> list[np.ndarray]:
    """Each is at most about 1. In a long series with few lags, all vanish but the first.

    They are those that best predicted simulations which were left out of the fit.
    """
    short = SHORT.stop / free
    if null.test == "kpss":
        width = ROWS_FOR_A_LAG * (lags + 1) / free
        return [width**j * short**k for k in range(3) for j in range(8 - 2 * k)]
    share = ROWS_FOR_A_LAG * lags / free
    first_lags = lags / (lags + 2)  # it levels off after a few
    terms = [np.ones_like(short), short, short**2, share * short, share * short**2]
    if null.rule == "fixed":
        odd = lags % 2 * short  # the bias of an autoregression alternates with its order
        terms += [share**j * short**k for j, k in ((1, 0), (2, 0), (3, 0), (2, 1), (3, 1))]
        return [*terms, odd, odd * first_lags * short]
    terms += [first_lags * short, first_lags**2 * short, (first_lags * short) ** 2]
    terms += [own * np.sqrt(short) for own in (first_lags, share**2, share**3)]
    return [*terms, (share * short) ** 2]


def _automatic_quantiles(null: Null, free: np.ndarray) -> np.ndarray:
    """They depend on the length alone, and are tabulated up to an infinite one."""
    tables = _tables()
    places = -1 / np.sqrt(tables[null.key("free")])
    columns = tables[null.key("quantiles")].T
    return np.column_stack([np.interp(-1 / np.sqrt(free), places, own) for own in columns])


def quantiles(null: Null, free: np.ndarray, lags: np.ndarray) -> np.ndarray:
    """On the scale, as (cases, scores). For a criterion, `lags` are the most on offer."""
    if null.rule == "automatic":
        return _automatic_quantiles(null, free)
    tables = _tables()
    surface = zip(surface_terms(null, free, lags), tables[null.key("surface")], strict=True)
    found: Any = sum(np.outer(term, coef) for term, coef in surface)  # in one order, for any batch
    short = free < SHORT.stop
    cells = _FIRST_CELLS[free[short].astype(int) - SHORT.start] + lags[short].astype(int)
    found[short] = tables[null.key("short")][cells]
    return found


def calibrated_pvalues(
    null: Null, stat: np.ndarray, free: np.ndarray, lags: np.ndarray
) -> np.ndarray:
    from scipy.special import ndtr

    # Most series share their length and lags, so each distinct pair is looked up once.
    _, first, case = np.unique(free * (lags.max(initial=0) + 1) + lags, True, True)
    knots = quantiles(null, free[first], lags[first])
    value = on_scale(null.test, stat, free, lags)
    place = sum(value > inner[case] for inner in knots.T[1:-1])
    below = knots[case, place]
    above = knots[case, place + 1]
    return ndtr(SCORES[place] + (value - below) / (above - below) * (SCORES[1] - SCORES[0]))
