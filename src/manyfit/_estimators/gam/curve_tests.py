"""The calibrated test that curves are flat, straight or alike.

A test at the chosen penalty is biased, since noise that looks like a curve also lowers the penalty.
This one takes nothing from that choice. A curve's *modes* are the eigenvectors of its penalty, from
the smoothest to the roughest, after its line. The first 1, 2, 4, ... and then all of them are each
given an unpenalised F test (Baraud, Huet and Laurent 2003, Annals of Statistics 31), and the
p-values of those *stages* are combined by the rule of Simes (1986, Biometrika 73).

The other curves are unpenalised too, or else a tested curve could stand in for what their penalties
take from them. With few rows they keep only their first modes.

For a binomial or a Poisson each F is a χ² of the working model, corrected by `null_fits.py`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._engine.pvalues import tails
from ..._engine.runner import Runner
from ..._engine.tables import Tables
from ..._spec import ROOT_AT_ZERO
from .crowding import crowded_modes
from .design import knots_of_smooths
from .kernel import MEAN_ROUNDING, PERFECT
from .layout import Layout
from .null_fits import EXCESS, FINDINGS, REACH
from .nulls import Null, all_nulls
from .splines import modes
from .working_model import Working

_INDEPENDENT = 1e-9  # the share of its square that earlier columns must leave of one that counts
_ROUNDING = 1e-14  # of the largest square among a curve's modes
_COIN = 0.25 + 1e-9  # the most information that a yes or a no can have, and its rounding


class Hypothesis(NamedTuple):
    nulls: Sequence[Null]
    linear: Sequence[int] = ()  # terms that are zero as well


class _Plan(NamedTuple):
    """The part that each term plays, once a curve's terms are its modes."""

    ties: np.ndarray  # as `Null.ties`
    free: list[int]  # the null model's unpenalised terms
    others: list[list[int]]  # the penalised modes of each of its curves
    stages: list[list[int]]  # the terms that each adds to the last


class _Stages(NamedTuple):
    """As (stages, fits)."""

    gains: np.ndarray  # the fall in the working squares from the null model's
    tested: np.ndarray  # the terms that gave it
    rss: np.ndarray  # a Gaussian's
    df: np.ndarray  # the spare rows


def _stage_ends(count: int, first: int) -> list[int]:
    """They double. The last takes all the modes, and has at least half as many again."""
    ends = [first << k for k in range(count.bit_length()) if 3 * (first << k) <= 2 * count]
    return [*ends, count]


def _plan(layout: Layout, hypothesis: Hypothesis) -> _Plan:
    terms = np.arange(layout.terms)
    ties = terms.copy()
    for null in hypothesis.nulls:
        ties = np.minimum(ties, null.ties(layout))
    ties[list(hypothesis.linear)] = -1
    stays = ties == terms
    stages = [list(hypothesis.linear)]
    others = []
    for curve in layout.curves:
        if tested := [term for term in curve.terms if not stays[term]]:
            ends = _stage_ends(
                len(tested), 1 if curve.smooth.has_line else 2
            )  # waves come in pairs
            stages += [[] for _ in range(len(ends) - len(stages))]
            for stage, start, end in zip(stages, [0, *ends], ends, strict=False):
                stage += tested[start:end]
        else:
            others.append(list(curve.wiggles))
    return _Plan(ties, np.flatnonzero(stays & (layout.blocks < 0)).tolist(), others, stages)


def _cross_products(tables: Tables, linear: np.ndarray) -> np.ndarray:
    """Of the terms and then the working response, less what these untested terms have fitted."""
    model = Working.of(tables)
    coef = model.coef
    coef[:, linear] = 0
    fitted = np.vecdot(model.information, coef[:, None])
    products = np.pad(model.information, [(0, 0), (0, 1), (0, 1)])
    products[:, -1, :-1] = products[:, :-1, -1] = fitted + model.scores
    products[:, -1, -1] = np.vecdot(fitted + 2 * model.scores, coef) + tables.residual_norm**2
    return products


def _to_modes(layout: Layout, tables: Tables, products: np.ndarray) -> None:
    """A cycle's terms are its modes already."""
    knots = knots_of_smooths(layout, tables.outputs["knots"])
    for smooth, table in zip(layout.smooths, knots, strict=True):
        if not smooth.has_line:
            continue
        rotation = modes(smooth.size)
        if (is_crowded := ~np.isnan(table[:, :1, None])).any():
            rotation = np.where(is_crowded, crowded_modes(smooth.size), rotation)
        for curve in layout.curves_of(smooth):
            own = slice(curve.wiggles.start, curve.wiggles.stop)
            products[:, :, own] = products[:, :, own] @ rotation
            products[:, own] = rotation.mT @ products[:, own]


def _join_tied(ties: np.ndarray, products: np.ndarray) -> None:
    """The first of some equal terms becomes their sum, and so the rest are departures from it."""
    for term in np.flatnonzero((ties >= 0) & (ties < np.arange(len(ties)))):
        products[:, ties[term]] += products[:, term]
        products[:, :, ties[term]] += products[:, :, term]


def _least_pivots(layout: Layout, products: np.ndarray) -> np.ndarray:
    """What earlier terms must leave of each one's square, if it is to count; as (fits, terms).

    A mode that is zero at a variable's few values holds only the rounding of the curve's others.
    """
    squares = np.diagonal(products, 0, 1, 2)[:, :-1]
    least = _INDEPENDENT * squares
    for curve in layout.curves:
        least[:, curve.wiggles] += _ROUNDING * squares[:, curve.wiggles].max(axis=1, keepdims=True)
    return least


def _modes_allowed(layout: Layout, plan: _Plan, gaussian: bool, tables: Tables) -> np.ndarray:
    """As (fits, terms). The other curves share a third of the spare rows, or up to half if their
    fits have that many degrees of freedom.

    What they then miss passes for noise. That is safe only where the scale is estimated, or where
    a row tells no more than a coin's toss. Larger counts need all the modes.
    """
    allowed = np.ones(tables.coef.shape, bool)
    spare = (tables.nobs - len(plan.free) - len(plan.stages[0])) / max(len(plan.others), 1)
    needs_all = (tables.outputs["information"][:, 0] > _COIN * tables.nobs) & (not gaussian)
    for own in plan.others:
        fitted = tables.outputs["df_smooths"][:, layout.owners[own[0]]]
        count = np.where(needs_all, len(own), np.clip(fitted, spare / 3, spare / 2))
        allowed[:, own] = np.arange(1, len(own) + 1) <= count[:, None]
    return allowed


def _sequential_squares(products: np.ndarray, least: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What each column explains after the earlier ones, and whether it counts; as (columns, fits).

    By Cholesky's method, on (columns + 1, columns + 1, fits), with the response last. A column
    counts if its pivot exceeds `least`. It is elementwise, so no bit depends on the other fits.
    """
    left = products.copy()
    squares = np.empty(least.shape)
    counts = np.empty(least.shape, bool)
    for j in range(len(least)):
        counts[j] = left[j, j] > least[j]
        column = np.where(counts[j], left[j + 1 :, j] / np.sqrt(left[j, j]), 0)
        left[j + 1 :, j + 1 :] -= column[:, None] * column
        squares[j] = column[-1] ** 2
    return squares, counts


def _corrected(
    layout: Layout, hypothesis: Hypothesis, tables: Tables, gains: np.ndarray
) -> np.ndarray:
    """Each stage takes the null models' excess, as far as it reaches towards the fit."""
    nulls = all_nulls(layout)
    findings = tables.outputs["null_fits"].reshape(len(tables), len(nulls), FINDINGS)
    total = findings[:, [nulls.index(null) for null in hypothesis.nulls]].sum(axis=1)
    excess, reach = total[:, EXCESS], total[:, REACH]
    for term in hypothesis.linear:
        is_finite = tables.outputs["infinite"][:, term] == 0
        wald = (
            np.where(is_finite, np.nan_to_num(tables.coef[:, term] / tables.stderr[:, term]), 0)
            ** 2
        )
        excess += np.nan_to_num(tables.outputs[ROOT_AT_ZERO.name][:, term] ** 2 - wald)
        reach += wald
    return np.maximum(gains + excess * np.where(gains < reach, gains / reach, 1), 0)


def _simes(pvalues: np.ndarray) -> np.ndarray:
    """The least of m·p / rank, over the m on the first axis that are not NaN."""
    ranks = np.arange(1, len(pvalues) + 1)[:, None]
    count = np.count_nonzero(~np.isnan(pvalues), axis=0)
    return np.fmin.reduce(np.sort(pvalues, axis=0) * (count / ranks), axis=0)


def _fit_stages(layout: Layout, plan: _Plan, gaussian: bool, tables: Tables) -> _Stages:
    products = _cross_products(tables, np.flatnonzero((plan.ties >= 0) & (layout.owners < 0)))
    _to_modes(layout, tables, products)
    _join_tied(plan.ties, products)
    allowed = _modes_allowed(layout, plan, gaussian, tables)
    least = np.where(allowed, _least_pivots(layout, products), np.inf)

    given = plan.free + [term for own in plan.others for term in own]
    order = given + [term for stage in plan.stages for term in stage]
    ordered = np.moveaxis(products, 0, -1)[np.ix_([*order, -1], [*order, -1])]
    squares, counts = _sequential_squares(ordered, least.T[order])
    first = len(given)
    lasts = np.cumsum([len(stage) for stage in plan.stages]) - 1
    return _Stages(
        gains=squares[first:].cumsum(axis=0)[lasts],
        tested=counts[first:].cumsum(axis=0, dtype=float)[lasts],
        rss=ordered[-1, -1] - squares.cumsum(axis=0)[first + lasts],
        df=tables.nobs - counts.cumsum(axis=0)[first + lasts],
    )


def _perfect_rss(tables: Tables) -> np.ndarray:
    """The fit has stopped once its own was this small, so any less is only rounding."""
    total_weight = tables.outputs["information"][:, 0]
    return PERFECT * tables.explained_norm**2 + MEAN_ROUNDING * total_weight * tables.level**2


def test_stages(
    runner: Runner, layout: Layout, hypothesis: Hypothesis, gaussian: bool, tables: Tables
) -> np.ndarray:
    """The gain in fit, F and its two degrees of freedom, of the stage with the least p-value; and
    the combined p-value. They are (5, fits).
    """
    gains, tested, rss, df = _fit_stages(layout, _plan(layout, hypothesis), gaussian, tables)
    # A stage must add something and, unless it is the first, leave as many rows as it takes.
    added = np.diff(tested, axis=0, prepend=0)
    is_used = (added > 0) & (df >= np.where(added == tested, 1, tested))
    if gaussian:
        variance = np.maximum(rss, _perfect_rss(tables)) / df
    else:
        gains = _corrected(layout, hypothesis, tables, gains)
        variance = np.ones_like(df)
        df = np.full_like(df, np.inf)
    stat = np.where(is_used, gains / tested / variance, np.nan)
    logs = tails(runner, stat.ravel(), df.ravel(), tested.ravel(), True).reshape(stat.shape)
    best = np.where(np.isnan(logs), np.inf, logs).argmin(axis=0)
    shown = [own[best, np.arange(len(tables))] for own in (gains, stat, tested, df)]
    return np.array([*shown, _simes(np.exp(logs))])
