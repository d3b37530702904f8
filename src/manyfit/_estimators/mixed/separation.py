"""Tests of the infinite terms of a binomial or Poisson mixed model, by the likelihood ratio.

Such a term has no error, and no share in any stratum. So the model is fitted again without it, and
the ratio is read as if the term lay wholly in the stratum with the fewest degrees of freedom ν. In
a balanced design it would then be n·log(1 + t²/ν), where n is ν and the terms of that stratum.

A level's term gets a profile too, for its contrasts and its limit. One more fit holds it part of
the way out. The ratio is concave in exp(−|θ|), so from there on it falls no faster than that.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._engine import models
from ..._engine.data import Block, Data
from ..._engine.runner import Runner
from ..._engine.tables import Tables
from ..._inputs.further import single_columns
from ..._kernels.batch.results import SEPARATED
from ..._kernels.variance.strata import PER_RESIDUAL
from ..._spec import PROFILE_KNOTS, ROOT_AT_ZERO
from .solving import cell_places

_PART_WAY = 2.0  # a factor of 7 in a level's mean or its odds
_FURTHER = np.array([0, 0.5, 1, np.inf])  # shares of the way from there to a ratio of 1


def least_stratum(strata: np.ndarray, effects: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Each fit's ν, and its n with one more term. The layout is that of `as_strata`."""
    counts = [len(cell_places((effect,))) for effect in effects]
    firsts = np.cumsum([0, *counts[:-1]])
    sizes = [len(effect.slopes) for effect in effects]  # a matrix of mean squares has ν for each
    root_df, biases = np.split(strata[:, PER_RESIDUAL : PER_RESIDUAL + 2 * sum(counts)], 2, axis=1)
    df = np.maximum(np.add.reduceat(root_df**2, firsts, axis=1) / sizes, 1)
    terms = np.add.reduceat(root_df * biases, firsts, axis=1) / sizes
    least = np.arange(len(df)), np.nan_to_num(df).argmin(axis=1)
    return df[least], (df + terms + 1)[least]


def _column_of(data: Data, term: int) -> np.ndarray:
    return single_columns(data.regressors)[term - data.intercept].floats()


def _is_level(data: Data, term: int) -> bool:
    if data.intercept and term == 0:
        return False
    column = _column_of(data, term)
    return not (np.abs(column * (1 - column)) > 0).any()


def _holding_term(data: Data, term: int, value: float) -> Data:
    """Its column moves to the offset, and leaves zeros, so that its gaps still drop their rows."""
    if data.intercept and term == 0:  # which is only held at 0
        return data.replace(intercept=False)
    column = _column_of(data, term)
    columns = list(single_columns(data.regressors))
    columns[term - data.intercept] = Block(0 * column)
    offset = data.named["offset"].floats() if "offset" in data.named else 0.0
    return data.replace(regressors=columns).adding({"offset": Block(offset + value * column)})


def add_infinite_roots(
    runner: Runner,
    data: Data,
    tables: Tables,
    effects: Sequence[Any],
    refit: Callable[[Data, np.ndarray], Tables],
) -> None:
    """`refit(data, fits)` solves those fits of other data."""
    outputs = tables.outputs
    roots = outputs[ROOT_AT_ZERO.name] = np.full(tables.coef.shape, np.nan)
    if not tables.seen & SEPARATED:
        return
    separated = np.flatnonzero(tables.has(SEPARATED) & np.isfinite(outputs["loglik"]))
    if not len(separated):
        return
    some = tables.take(separated)
    identified = models.unit_contrasts(runner, some, np.ones(len(some)), ["identified"]).identified
    infinite = (identified == 0) & ~np.isnan(some.coef)
    df, divisor = least_stratum(outputs["strata"], effects)
    knots = outputs[PROFILE_KNOTS.name].reshape(len(tables), -1, tables.coef.shape[1], 2)

    def ratio_at(value: float, fits: np.ndarray, term: int) -> np.ndarray:
        null = refit(_holding_term(data, term, value), fits)
        ratio = 2 * np.maximum(outputs["loglik"][fits] - null.outputs["loglik"][fits], 0)
        return np.where(null.rank[fits] < tables.rank[fits], ratio, np.nan)

    def as_root(ratio: np.ndarray, fits: np.ndarray, term: int) -> np.ndarray:
        size = np.sqrt(df[fits] * np.expm1(ratio / divisor[fits]))
        return np.copysign(size, tables.coef[fits, term])

    for term in np.flatnonzero(infinite.any(axis=0)).tolist():
        fits = separated[infinite[:, term]]
        roots[fits, term] = as_root(ratio_at(0.0, fits, term), fits, term)
        outputs["df_terms"][fits, term] = df[fits]
        for side in (-1, 1) if _is_level(data, term) else ():
            if len(own := fits[side * tables.coef[fits, term] > 0]):
                ratio = ratio_at(side * _PART_WAY, own, term)
                further = _FURTHER[:, None] * np.maximum(np.log(ratio), 1)
                found = side * (_PART_WAY + further), as_root(ratio / np.exp(further), own, term)
                knots[own, :, term] = np.nan
                knots[own, : len(_FURTHER), term] = np.transpose(found)
    outputs[PROFILE_KNOTS.name] = knots.reshape(len(tables), -1)
