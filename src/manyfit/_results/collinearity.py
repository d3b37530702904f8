"""What a fit's triangle says about its design: dependence among the terms, and their spread."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from .._engine import models
from .._engine.minimum_norm import singular_values
from .._engine.runner import Runner
from .._engine.tables import Tables
from .._inputs.formulas import FormulaCoding
from .._kernels.model import SLACK
from .._kernels.results import ALIASED, CENTRED, LEVEL

if TYPE_CHECKING:
    from .statistics import Statistics

_CHUNK_CELLS = 1 << 18


def unpack(packed: np.ndarray, size: int) -> np.ndarray:
    square = np.zeros((len(packed), size, size))
    square[:, *np.tril_indices(size)] = packed
    return square


def _norms(vectors: np.ndarray) -> np.ndarray:
    """Along the last axis, without overflow."""
    norms = np.sqrt(np.einsum("...k,...k", vectors, vectors))
    extreme = (norms > 1e140) | (norms < 1e-140)
    norms[extreme] = np.hypot.reduce(vectors[extreme], axis=-1, initial=0)
    return norms


def in_chunks(tables: Tables, compute: Callable[[Tables], np.ndarray]) -> np.ndarray:
    step = max(_CHUNK_CELLS // (tables.regressors + 1) ** 2, 1)
    starts = range(0, max(len(tables), 1), step)
    return np.concatenate([compute(tables.take(slice(i, i + step))) for i in starts])


def _has_intercept(tables: Tables) -> bool:
    return tables.results.coef.shape[1] > tables.regressors


def inverse_factors(tables: Tables) -> np.ndarray:
    return unpack(
        tables.results.factors[tables.slots(), tables.regressors :], tables.regressors + 1
    )


def lower_factors(runner: Runner, tables: Tables) -> np.ndarray:
    """L with LLᵀ = XᵀWX for the terms as the user sees them, after a place for the intercept."""
    size, lower = tables.regressors + 1, models.lower_factors(runner, tables)
    if (tables.results.flags & ALIASED).any():  # such a term is made of the earlier ones
        inverse = unpack(tables.results.factors[:, size - 1 :], size)
        diagonal = np.diagonal(inverse, axis1=1, axis2=2)[:, :, None]
        lower -= np.divide(inverse, diagonal, np.zeros_like(lower), where=diagonal < 0) @ lower
    if _has_intercept(tables):
        lower[:, 1:, 0] += tables.results.factors[:, : size - 1] * lower[:, :1, 0]
    lower = lower[tables.slots()] if len(tables.results.slots) else lower
    if "basis" not in tables.extras:
        return lower
    centre, scale = (column[:, None, None] for column in tables.extras["basis"].T)
    power, lesser = np.arange(size)[:, None], np.arange(size)
    binomials = np.array([[float(math.comb(k, j)) for j in range(size)] for k in range(size)])
    return (binomials * centre ** np.maximum(power - lesser, 0) / scale**lesser) @ lower


def _constant(tables: Tables) -> np.ndarray:
    """Without an intercept: the unit vector along a constant, in orthonormal coordinates."""
    along = np.pad(tables.results.factors[tables.slots(), : tables.regressors], ((0, 0), (1, 0)))
    return np.where(tables.results.flags[:, None] & CENTRED, along / _norms(along)[:, None], 0)


def column_norms(statistics: "Statistics") -> np.ndarray:
    def compute(tables: Tables) -> np.ndarray:
        lower = lower_factors(statistics.runner(), tables)
        if _has_intercept(tables):
            norms = np.pad(_norms(lower[:, 1:, 1:]), ((0, 0), (1, 0)))
            return np.where(norms > 0, norms, np.nan)
        constant = _constant(tables)[:, None]
        norms = _norms(lower - (lower * constant).sum(axis=2, keepdims=True) * constant)
        return np.where(norms > 1e-12 * _norms(lower), norms, np.nan)[:, 1:]

    return in_chunks(statistics.tables, compute)


def condition_numbers(statistics: "Statistics") -> np.ndarray:
    def compute(tables: Tables) -> np.ndarray:
        first = 0 if _has_intercept(tables) else 1
        singular = singular_values(
            statistics.runner(), lower_factors(statistics.runner(), tables)[:, first:, first:].mT
        )
        dependent = (np.diagonal(inverse_factors(tables), 0, 1, 2) < 0).any(axis=1)
        return np.where(dependent, np.inf, singular[:, 0] / singular[:, -1])

    return in_chunks(statistics.tables, compute)


def fitted_coordinates(runner: Runner, tables: Tables) -> np.ndarray:
    """The weighted fitted values, in the orthonormal coordinates of `lower_factors`."""
    coef = np.nan_to_num(tables.results.coef)
    slopes = coef[:, coef.shape[1] - tables.regressors :]
    coef = np.column_stack([tables.results.summary[:, LEVEL], slopes])
    return np.einsum("fjk,fj->fk", models.lower_factors(runner, tables)[tables.slots()], coef)


def fitted_norms(statistics: "Statistics") -> np.ndarray:
    """The length of each fit's weighted fitted values, about zero."""
    runner = statistics.runner()
    return in_chunks(statistics.tables, lambda tables: _norms(fitted_coordinates(runner, tables)))


def ones(tables: Tables, lower: np.ndarray) -> np.ndarray:
    """The part of a column of ones that the terms span, in the same coordinates."""
    if _has_intercept(tables):
        return lower[:, 0]
    return np.pad(tables.results.factors[tables.slots(), : tables.regressors], ((0, 0), (1, 0)))


def _dependences(inverse: np.ndarray) -> np.ndarray:
    """[fit, j, k]: whether j is aliased, and k is part of its dependence."""
    aliased = np.diagonal(inverse, axis1=1, axis2=2)[:, :, None] < 0
    aliased[:, 0] = False
    return aliased & (np.abs(inverse) > SLACK * _norms(np.where(aliased, 0, inverse).mT)[:, None])


@np.errstate(all="ignore")
def constant_terms(tables: Tables) -> np.ndarray:
    """The value of each regressor that is aliased for being constant, and NaN for the others."""
    alone = _dependences(inverse_factors(tables))[:, 1:, 1:].sum(axis=2) == 1
    origin = tables.results.factors[tables.slots(), : tables.regressors]
    return np.where(alone, origin if _has_intercept(tables) else 0, np.nan)


def non_constant_contrasts(statistics: "Statistics") -> np.ndarray:
    """Contrasts that are all zero just when the fitted values are constant, or zero if they
    must be.
    """
    identity = np.eye(statistics.tables.results.coef.shape[1])
    if _has_intercept(statistics.tables):
        return identity[1:]

    def compute(tables: Tables) -> np.ndarray:
        inverse, constant = inverse_factors(tables), _constant(tables)
        makes_one = np.einsum("fjk,fj->fk", inverse, constant)[:, 1:]  # coefficients of a constant
        shares = np.abs(makes_one) * _norms(lower_factors(statistics.runner(), tables))[:, 1:]
        pivot = identity[np.nan_to_num(shares).argmax(axis=1)]
        ratios = makes_one / (makes_one * pivot).sum(axis=1, keepdims=True)
        ratios = np.where(tables.results.flags[:, None] & CENTRED, np.where(pivot, 1, ratios), 0)
        return identity - ratios[:, :, None] * pivot[:, None, :]

    return in_chunks(statistics.tables, compute) if statistics.has(CENTRED).any() else identity


def _parents(coding: FormulaCoding, intercept: bool) -> np.ndarray:
    """[j, k]: whether column k would take up the effect of a reference level that j's term
    lacks.
    """
    parts: list[list] = [[]] + [column.parts for column in coding.columns or []]
    numeric = [{(f, k) for f, _, k in part if coding.factors[f].levels is None} for part in parts]
    reduced = [
        {f for f, loses, _ in part if loses and coding.factors[f].levels is not None}
        for part in parts
    ]
    pairs = list(zip(numeric, reduced, strict=True))
    return np.array(
        [[bool(r) and n == other and lesser <= r for other, lesser in pairs] for n, r in pairs]
    )


@np.errstate(all="ignore")
def rebased_terms(statistics: "Statistics") -> np.ndarray | None:
    """The terms in a dependence that a factor's missing reference level has made."""
    coding, intercept = statistics.description.coding, statistics.description.intercept
    if not isinstance(coding, FormulaCoding) or not (parents := _parents(coding, intercept)).any():
        return None

    def compute(tables: Tables) -> np.ndarray:
        inverse = inverse_factors(tables)
        if intercept:
            origin = tables.results.factors[tables.slots(), : tables.regressors]
            inverse[:, :, 0] -= np.einsum("fjk,fk->fj", inverse[:, :, 1:], origin)
        involved = _dependences(inverse)
        by_reference = ~(involved & ~parents).any(axis=2, keepdims=True)
        return (involved & by_reference).any(axis=1)[:, 0 if intercept else 1 :]

    rebased = np.zeros(statistics.tables.results.coef.shape, bool)
    fits = np.flatnonzero(statistics.has(ALIASED))
    rebased[fits] = in_chunks(statistics.tables.take(fits), compute)
    return rebased
