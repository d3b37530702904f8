"""Wald tests, analysis of variance, and the comparison of nested fits."""

import dataclasses
from typing import Any

import numpy as np

from .._engine import models
from .._inputs.keys import plain_keys
from .._kernels.results import ALIASED, CENTRED, LOG_WEIGHTS, PERFECT_FIT
from . import collinearity, tables
from .description import Description
from .restrictions import read_restrictions, term_columns, term_factors
from .statistics import Statistics

_SAME = 1e-8  # two fits of the same rows agree on a sum of squares to within this share


@dataclasses.dataclass(frozen=True)
class Test:
    """What `Fit.test` and `mf.compare` return. Each field has a value per fit.

    `estimate` and `stderr` are of Rβ, with a last axis if there are several contrasts. `stat` is t
    (or z) for one contrast and F for several; from `compare`, F or the likelihood ratio.
    """

    __test__ = False  # not one of pytest's

    estimate: Any
    stderr: Any
    stat: Any
    pvalue: Any
    df: Any  # the number of independent restrictions
    df_resid: Any


@dataclasses.dataclass(frozen=True)
class Anova:
    """What `Fit.anova` returns. The arrays are (*fits, terms), and the last two are per fit."""

    terms: tuple[str, ...]
    sum_sq: Any
    df: Any
    stat: Any
    pvalue: Any
    rss: Any
    df_resid: Any
    _description: Description = dataclasses.field(repr=False)

    def tidy(self) -> Any:
        """A row per fit and term, in the input's frame library."""
        columns = {name: getattr(self, name).ravel() for name in ("sum_sq", "df", "stat", "pvalue")}
        return tables.build(self._description, columns, self.terms)


def _shaped(statistics: Statistics, values: np.ndarray) -> Any:
    return values.reshape((*statistics.description.shape, *values.shape[1:]))[()]


def _wald(
    statistics: Statistics,
    weights: np.ndarray,
    targets: np.ndarray | None,
    wanted: list[str],
    given: int = 0,
) -> Any:
    """As `models.apply`. A perfect fit's statistic is infinite, or NaN if within rounding of 0."""
    runner = statistics.runner()
    tests = models.apply(
        runner, statistics.tables, statistics.error_scale, wanted, weights, targets, given=given
    )
    if statistics.tables.seen & PERFECT_FIT and "joint" in wanted:
        fits, perfect, noise = statistics.perfect_fits()
        size = models.apply(
            runner, perfect, noise, ["joint"], weights, targets, robust=False, given=given
        ).joint[:, 0]
        tests.joint[fits, 0] = np.where(
            (size > 1) & (statistics.error_scale[fits] == 0), np.inf, np.nan
        )
    return tests


@np.errstate(all="ignore")
def test(statistics: Statistics, R: Any, q: Any) -> Test:
    weights, targets, single = read_restrictions(statistics.description, R, q)
    seen, df = statistics.tables.seen, statistics.df_involving(weights.any(axis=0))
    wanted = ["estimate", "stderr"] + ["identified"] * bool(seen & ALIASED)
    tests = _wald(
        statistics,
        weights,
        targets,
        wanted + ["joint"] * bool(len(weights) > 1 or seen & PERFECT_FIT),
    )
    estimate, stderr = tests.estimate, tests.stderr
    if seen & ALIASED:
        estimate[tests.identified == 0] = stderr[tests.identified == 0] = np.nan
    if len(weights) == 1:
        stat, tested = (estimate[:, 0] - targets[0]) / stderr[:, 0], np.broadcast_to(1.0, len(df))
        if seen & PERFECT_FIT:
            stat[np.isnan(tests.joint[:, 0])] = np.nan
        pvalue = models.tails(statistics.runner(), stat, df)
    else:
        stat, tested = tests.joint[:, 0] / tests.joint[:, 1], tests.joint[:, 1]
        if seen & ALIASED:
            stat[~tests.identified.all(axis=1)] = np.nan
        pvalue = models.tails(statistics.runner(), stat, df, tested)
    fields = (estimate[:, 0], stderr[:, 0]) if single else (estimate, stderr)
    return Test(*(_shaped(statistics, values) for values in (*fields, stat, pvalue, tested, df)))


def _after(
    statistics: Statistics, own: list[int], later: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """The Wald statistic and count for these coefficients in the model without the later ones."""
    identity = np.eye(len(statistics.description.terms))
    return _wald(statistics, identity[later + own], None, ["joint"], len(later)).joint.T


@np.errstate(all="ignore")
def anova(statistics: Statistics, kind: int) -> Anova:
    if kind not in (1, 2, 3):
        raise ValueError(f"type is {kind!r}; pass 1, 2 or 3.")
    description = statistics.description
    columns, factors = term_columns(description), term_factors(description)
    names = list(columns)
    stat, df, df_test = np.empty((3, len(statistics.tables), len(names)))
    for k, name in enumerate(names):
        left_out = {1: names[k + 1 :], 2: [n for n in names if factors[name] < factors[n]], 3: []}[
            kind
        ]
        stat[:, k], df[:, k] = _after(
            statistics, columns[name], [j for n in left_out for j in columns[n]]
        )
        df_test[:, k] = statistics.df_involving(columns[name])
    df[statistics.failed] = np.nan
    squares, stat = stat * statistics.error_scale[:, None] ** 2, stat / np.where(df > 0, df, np.nan)
    pvalue = models.tails(statistics.runner(), stat.ravel(), df_test.ravel(), df.ravel())
    rss = np.full(len(stat), np.nan) if description.lacks("rss") else statistics.rss
    squares = np.full_like(stat, np.nan) if description.lacks("rss") else squares
    fields = squares, df, stat, pvalue.reshape(stat.shape), rss, statistics.df_test
    return Anova(tuple(names), *(_shaped(statistics, values) for values in fields), description)  # type: ignore


def _refuse(reason: str) -> ValueError:
    return ValueError(f"The two fits cannot be compared: {reason}.")


def _check_same_rows(small: Statistics, big: Statistics, both: np.ndarray) -> None:
    if small.description.family is not None:
        pairs = [(small.response_checksum, big.response_checksum)]
    else:
        pairs = [(small.total_norm, big.total_norm)]
        if (small.has(CENTRED) != big.has(CENTRED))[both].any():
            pairs = [
                tuple(np.hypot(collinearity.fitted_norms(s), s.residual_norm) for s in (small, big))
            ]
        if small.description.estimator == "curve_fit" or big.description.estimator == "curve_fit":
            pairs = (
                [(small.response_norm, big.response_norm)]
                if small.description.estimator == big.description.estimator
                else []
            )
    logs = [s.tables.results.summary[:, LOG_WEIGHTS:].sum(axis=1) for s in (small, big)]
    differs = (small.count != big.count) | (np.abs(logs[0] - logs[1]) > _SAME * small.count)
    for a, b in pairs:
        differs |= np.abs(a - b) > _SAME * np.maximum(np.abs(a), np.abs(b))
    if (differs & both).any():
        raise _refuse(
            f"in {np.count_nonzero(differs & both):,} of them the rows, responses, offsets or "
            "weights "
            "differ. A gap in a "
            "column that only one uses drops that row from it alone; drop such rows from both"
        )


def _check_comparable(small: Statistics, big: Statistics) -> np.ndarray:
    """Returns where both have a fit."""
    a, b = small.description, big.description
    for description in (a, b):
        description.require("compare")
        if description.cov != "classical":
            raise _refuse(
                f"the test assumes classical errors, not {description.cov}. Use big.test(...)"
            )
    if a.family != b.family or a.settings.get("estimates_dispersion") != b.settings.get(
        "estimates_dispersion"
    ):
        raise _refuse("their families differ")
    if a.shape != b.shape:
        raise _refuse(f"their shapes are {a.shape} and {b.shape}")
    keys = [[plain_keys(k.values).astype(str).tolist() for k in d.varying("group")] for d in (a, b)]
    if keys[0] != keys[1]:
        raise _refuse("their groups differ")
    both = ~(small.failed | big.failed)
    _check_same_rows(small, big, both)
    if len(a.terms) >= len(b.terms):
        raise _refuse(
            f"the first must be the smaller, and has {len(a.terms)} terms against {len(b.terms)}"
        )
    return both


@np.errstate(all="ignore")
def compare(small: Statistics, big: Statistics) -> Test:
    both = _check_comparable(small, big)
    tested = np.where(both & (big.rank > small.rank), big.rank - small.rank, np.nan)
    df = big.df_test
    if big.description.family is None:
        gain = small.rss - big.rss
        ratio = (small.residual_norm / big.error_scale) ** 2 - (
            big.residual_norm / big.error_scale
        ) ** 2
        ratio = np.where(big.error_scale == 0, small.residual_norm / big.error_scale, ratio)
    elif big.description.settings.get("estimates_dispersion"):
        gain = ratio = 2 * (big.loglik - small.loglik)
    else:
        gain = small.deviance - big.deviance
        ratio = gain / big.error_scale**2 + 0 * small.error_scale
    ratio = np.where(
        ratio < -1e-6 * big.count, np.nan, np.maximum(ratio, 0)
    )  # they were not nested
    pvalue = models.tails(big.runner(), ratio / tested, df, tested)
    stat = ratio / tested if big.description.family is None else ratio + 0 * tested
    return Test(
        *(_shaped(big, v) for v in (gain, np.full(len(gain), np.nan), stat, pvalue, tested, df))
    )
