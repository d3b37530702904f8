"""What a fit's triangle says about its design: dependence among the terms, and their lengths.

If XᵀWX = LLᵀ, row j of L is the weighted column j in orthonormal coordinates. So lengths and angles
among the columns need no rows. A fit keeps T = L⁻¹, in which an aliased term has a negative
diagonal, and a row that holds its dependence on the earlier ones.
"""

import math
from collections.abc import Callable

import numpy as np

from .._engine import models
from .._engine.runner import Runner
from .._engine.solving.minimum_norm import singular_values
from .._engine.tables import Tables
from .._inputs.formula.coding import FormulaCoding
from .._kernels.batch.results import ALIASED, CENTRED
from .._kernels.inference.model import STRAY
from .description import SOURCES, Description

_CHUNK_CELLS = 1 << 18
_SAFE_NORMS = 1e-140, 1e140  # between these, no square that matters leaves a float's range
_CONSTANT = 1e-12  # a column is constant if centring leaves less than this share of its length


def _norms(vectors: np.ndarray) -> np.ndarray:
    """Along the last axis, without overflow."""
    norms = np.sqrt(np.einsum("...k,...k", vectors, vectors))
    extreme = (norms < _SAFE_NORMS[0]) | (norms > _SAFE_NORMS[1])
    norms[extreme] = np.hypot.reduce(vectors[extreme], axis=-1, initial=0)
    return norms


def in_chunks(tables: Tables, compute: Callable[[Tables], np.ndarray]) -> np.ndarray:
    step = max(_CHUNK_CELLS // (tables.regressors + 1) ** 2, 1)
    starts = range(0, max(len(tables), 1), step)
    return np.concatenate([compute(tables.take(slice(i, i + step))) for i in starts])


def design_factors(runner: Runner, tables: Tables) -> np.ndarray:
    """L with LLᵀ = XᵀWX for the terms as the user sees them, after a place for the intercept."""
    size = tables.regressors + 1
    lower = models.lower_factors(runner, tables)[tables.slots()]
    if tables.has(ALIASED).any():  # such a term is made of the earlier ones
        inverse = tables.inverse_factors()
        diagonal = np.diagonal(inverse, axis1=1, axis2=2)[:, :, None]
        lower -= np.divide(inverse, diagonal, np.zeros_like(lower), where=diagonal < 0) @ lower
    if tables.has_intercept:
        lower[:, 1:, 0] += tables.origins() * lower[:, :1, 0]
    if tables.power_basis is None:
        return lower
    # By the binomial theorem, from powers of u = (x − centre)·scale to those of x.
    centre, scale = (column[:, None, None] for column in tables.power_basis.T)
    power = np.arange(size)[:, None]
    lesser = np.arange(size)
    binomials = np.array([[float(math.comb(k, j)) for j in range(size)] for k in range(size)])
    return (binomials * centre ** np.maximum(power - lesser, 0) / scale**lesser) @ lower


def _constant(tables: Tables) -> np.ndarray:
    """Without an intercept: the unit vector along a constant, in orthonormal coordinates."""
    along = np.pad(tables.origins(), ((0, 0), (1, 0)))
    return np.where(tables.has(CENTRED)[:, None], along / _norms(along)[:, None], 0)


def column_norms(runner: Runner, whole: Tables) -> np.ndarray:
    def compute(tables: Tables) -> np.ndarray:
        lower = design_factors(runner, tables)
        if tables.has_intercept:
            norms = np.pad(_norms(lower[:, 1:, 1:]), ((0, 0), (1, 0)))
            return np.where(norms > 0, norms, np.nan)
        constant = _constant(tables)[:, None]
        norms = _norms(lower - (lower * constant).sum(axis=2, keepdims=True) * constant)
        return np.where(norms > _CONSTANT * _norms(lower), norms, np.nan)[:, 1:]

    return in_chunks(whole, compute)


def condition_numbers(runner: Runner, whole: Tables) -> np.ndarray:
    def compute(tables: Tables) -> np.ndarray:
        first = 0 if tables.has_intercept else 1
        singular = singular_values(runner, design_factors(runner, tables)[:, first:, first:].mT)
        dependent = (np.diagonal(tables.inverse_factors(), 0, 1, 2) < 0).any(axis=1)
        return np.where(dependent, np.inf, singular[:, 0] / singular[:, -1])

    return in_chunks(whole, compute)


def fitted_coordinates(runner: Runner, tables: Tables) -> np.ndarray:
    """The weighted fitted values, in the orthonormal coordinates of `design_factors`."""
    coef = np.nan_to_num(tables.coef)
    slopes = coef[:, coef.shape[1] - tables.regressors :]
    coef = np.column_stack([tables.level, slopes])
    return np.einsum("fjk,fj->fk", models.lower_factors(runner, tables)[tables.slots()], coef)


def fitted_norms(runner: Runner, whole: Tables) -> np.ndarray:
    """The length of each fit's weighted fitted values, about zero."""
    return in_chunks(whole, lambda tables: _norms(fitted_coordinates(runner, tables)))


def ones(tables: Tables, lower: np.ndarray) -> np.ndarray:
    """The part of a column of ones that the terms span, in the same coordinates."""
    if tables.has_intercept:
        return lower[:, 0]
    return np.pad(tables.origins(), ((0, 0), (1, 0)))


def _dependences(inverse: np.ndarray) -> np.ndarray:
    """[fit, j, k]: whether j is aliased, and k is part of its dependence."""
    aliased = np.diagonal(inverse, axis1=1, axis2=2)[:, :, None] < 0
    aliased[:, 0] = False
    return aliased & (np.abs(inverse) > STRAY * _norms(np.where(aliased, 0, inverse).mT)[:, None])


@np.errstate(all="ignore")
def constant_terms(tables: Tables) -> np.ndarray:
    """The value of each regressor that is aliased for being constant, and NaN for the others."""
    alone = _dependences(tables.inverse_factors())[:, 1:, 1:].sum(axis=2) == 1
    origin = tables.origins()
    return np.where(alone, origin if tables.has_intercept else 0, np.nan)


def non_constant_contrasts(runner: Runner, whole: Tables) -> np.ndarray:
    """Contrasts that are all zero just when the fitted values are constant, or zero if they
    must be.
    """
    identity = np.eye(whole.coef.shape[1])
    if whole.has_intercept:
        return identity[1:]

    def compute(tables: Tables) -> np.ndarray:
        inverse = tables.inverse_factors()
        constant = _constant(tables)
        makes_one = np.einsum("fjk,fj->fk", inverse, constant)[:, 1:]  # coefficients of a constant
        shares = np.abs(makes_one) * _norms(design_factors(runner, tables))[:, 1:]
        pivot = identity[np.nan_to_num(shares).argmax(axis=1)]
        ratios = makes_one / (makes_one * pivot).sum(axis=1, keepdims=True)
        ratios = np.where(tables.has(CENTRED)[:, None], np.where(pivot, 1, ratios), 0)
        return identity - ratios[:, :, None] * pivot[:, None, :]

    return in_chunks(whole, compute) if whole.has(CENTRED).any() else identity


def column_parents(coding: FormulaCoding) -> np.ndarray:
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


def rebased_among(tables: Tables, parents: np.ndarray) -> np.ndarray:
    """As `rebased_terms`, from the `column_parents` of all these fits or of each."""
    inverse = tables.inverse_factors()
    if tables.has_intercept:
        origin = tables.origins()
        inverse[:, :, 0] -= np.einsum("fjk,fk->fj", inverse[:, :, 1:], origin)
    involved = _dependences(inverse)
    by_reference = ~(involved & ~parents).any(axis=2, keepdims=True)
    return (involved & by_reference).any(axis=1)[:, 0 if tables.has_intercept else 1 :]


@np.errstate(all="ignore")
def rebased_terms(whole: Tables, description: Description) -> np.ndarray | None:
    """The terms in a dependence that a factor's missing reference level has made."""
    coding = description.coding
    if not isinstance(coding, FormulaCoding) or not (parents := column_parents(coding)).any():
        return None
    sources = description.memory.get(SOURCES)
    if description.inputs is not None and not sources:
        return None
    columns = list(range(len(parents)))
    if sources:  # a term of no column is an intercept, or in no dependence
        numbers = {column.name: k for k, column in enumerate(coding.columns or [], 1)}
        columns = [0, *(numbers.get(name, 0) for name in sources)]
    parents = parents[np.ix_(columns, columns)]
    rebased = np.zeros(whole.coef.shape, bool)
    fits = np.flatnonzero(whole.has(ALIASED))
    rebased[fits] = in_chunks(whole.take(fits), lambda tables: rebased_among(tables, parents))
    return rebased
