"""Granger's test: whether some series' lags help to predict another, beside all the other terms."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._engine.pvalues import tails
from ..._results.description import Description
from ..._results.inference.joint_roots import _wald_gradient
from ..._results.records import Keyed
from .statistics import SeriesStatistics


@dataclasses.dataclass(frozen=True, repr=False)
class Granger(Keyed):
    """What `VARFit.granger` returns.

    Attributes
    ----------
    terms : tuple of str
        The hypotheses, such as "rate -> output".
    stat, pvalue : (*shape, terms) arrays
        Wald's F, and the p-value of the hypothesis that the cause's lags all have coefficients
        of 0. They are NaN where a fit has none of those lags, or one is not estimable.
    df, df_resid : (*shape, terms) arrays
        The degrees of freedom of its numerator and its denominator.

    Examples
    --------
    >>> mf.var(np.random.default_rng(0).normal(size=(40, 2)), 1).granger().terms
    ('y1 -> y2', 'y2 -> y1')
    """

    terms: tuple[str, ...]
    stat: Any
    df: Any
    df_resid: Any
    pvalue: Any
    _description: Description

    def _terms(self) -> tuple[str, ...]:
        return self.terms

    def _columns(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("stat", "df", "df_resid", "pvalue")}


def _places(given: Any, names: Sequence[str], argument: str) -> list[int]:
    listed = list(given) if isinstance(given, list | tuple) else [given]
    if not listed or not all(isinstance(name, str) and name in names for name in listed):
        raise ValueError(f"{argument} is {given!r:.60}; the series are {', '.join(names[:20])}.")
    return sorted(set(map(names.index, listed)))


def _hypotheses(names: Sequence[str], cause: Any, effect: Any) -> list[tuple[list[int], int]]:
    """Each has its causes, and the series that they would predict."""
    every = range(len(names))
    causes = [[k] for k in every] if cause is None else [_places(cause, names, "cause")]
    effects = every if effect is None else _places(effect, names, "effect")
    pairs = [(own, k) for own in causes for k in effects if k not in own]
    if not pairs:
        raise ValueError("A series cannot be its own cause; name another as the effect.")
    return pairs


@np.errstate(all="ignore")
def _test(statistics: SeriesStatistics, causes: list[int], effect: int) -> list[np.ndarray]:
    """F, its two degrees of freedom, and its p-value."""
    layout = statistics.layout
    terms = effect * layout.width + np.concatenate([layout.lag_terms(k) for k in causes])
    errors = statistics.stderr[:, terms]
    coef = np.where(errors > 0, statistics.coef[:, terms], 0)
    cov = np.nan_to_num(statistics.cov[:, terms[:, None], terms])
    contrast = _wald_gradient(coef, cov, np.eye(len(terms)), np.zeros(len(terms)))
    tested = 1.0 * np.count_nonzero(errors > 0, axis=1)
    has_test = (tested > 0) & statistics.estimable[:, terms].all(axis=1)
    wald = np.where(has_test, np.vecdot(contrast, coef), np.nan)
    if statistics.has_curved_roots:
        df = statistics.df_resid
        referred = statistics.root_along(np.sqrt(wald), contrast, terms) ** 2
    else:
        df = statistics.df_resid * layout.series  # Lütkepohl's, of all the equations
        referred = wald
    return [wald / tested, tested, df, tails(statistics.runner(), referred / tested, df, tested)]


def granger(statistics: SeriesStatistics, cause: Any, effect: Any) -> Granger:
    description = statistics.description
    names = description.settings["outcomes"]
    if not statistics.layout.lags:
        raise ValueError("The fit has no lags to test; pass lags=1 or more to mf.var.")
    pairs = _hypotheses(names, cause, effect)
    terms = tuple(f"{', '.join(names[k] for k in own)} -> {names[to]}" for own, to in pairs)
    found = zip(*(_test(statistics, *pair) for pair in pairs), strict=True)
    shape = (*description.shape, len(terms))
    stat, df, df_resid, pvalue = (np.column_stack(own).reshape(shape) for own in found)
    return Granger(terms, stat, df, df_resid, pvalue, description)
