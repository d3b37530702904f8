"""Σ, the covariance of the true coefficients about their families' means, by REML.

With weights W = (V + Σ)⁻¹ and residuals r from those means, the restricted deviance is

    Σ rᵀWr − Σ log|W| + the sum over the families of log|ΣW|.

Its minimum is found by Fisher scoring (Harville 1977, Journal of the American Statistical
Association 72, 320–338), with each step kept among the positive semidefinite matrices.
"""

from typing import NamedTuple

import numpy as np

from ...._engine.runner import Runner
from .matrices import Evidence, Families, diagonals, places, project, weigh

_MOST_STEPS = 100
_MOST_HALVINGS = 20
_MOST_PROJECTIONS = 200
PRECISE_SPREAD = 1e-8  # a step that changes V + Σ by a smaller share is the last
ROUGH_SPREAD = 1e-3  # the same, for evidence that is itself taken in steps
_NEAR_ENOUGH = 1e-3  # of a step: the next one mends what is left
_ROUNDING = 1e-12  # of the deviance, for each fit and term
_NEGLIGIBLE = 1e-4  # of V + Σ: a smaller shortfall changes no error
_MOST_WIDENINGS = 4  # with very few fits, the shortfall could grow without end
_WIDE_ENOUGH = 1.05  # the growth of the shortfall at which it has settled
_RIDGE = 1e-9  # of the greatest information: it holds still what the fits say nothing of


class _Point(NamedTuple):
    spread: np.ndarray
    deviance: float
    gradient: np.ndarray  # of the log-likelihood
    weights: np.ndarray  # each fit's W, packed
    projected: np.ndarray  # the same, less what its family's mean takes


class Spread(NamedTuple):
    covariance: np.ndarray  # Σ
    shortfall: np.ndarray  # what errors must add to it, since it may be too near zero
    uncertainty: (
        np.ndarray
    )  # of its estimate, with that added: the covariance of cells [a, b] and [c, d]
    df: int  # the fits that it rests on, less their families


def _evaluate(runner: Runner, evidence: Evidence, families: Families, spread: np.ndarray) -> _Point:
    weighed = weigh(runner, evidence, spread)
    means = families.means(runner, weighed)
    projected = project(runner, weighed, means, families.codes)
    pivots = diagonals(means.roots, evidence.terms)
    deviance = weighed.squares.sum() - np.sum(means.values**2)
    deviance += weighed.log_determinants.sum() + 2 * np.log(pivots[pivots > 0]).sum()
    expected = np.einsum("fk->k", projected)[places(evidence.terms)]
    gradient = (weighed.scores.T @ weighed.scores - expected) / 2
    return _Point(spread, deviance, gradient, weighed.weights, projected)


def _directions(weights: np.ndarray, terms: int) -> tuple[np.ndarray, np.ndarray]:
    """An orthonormal basis of the symmetric matrices, as columns, and a root of (mean W)⁻¹.

    In the units of that root the information is near a multiple of the identity.
    """
    basis = np.eye(weights.shape[1])[places(terms).ravel()]
    values, vectors = np.linalg.eigh(np.einsum("fk->k", weights)[places(terms)] / len(weights))
    unit = vectors / np.sqrt(np.maximum(values, _RIDGE**2 * values.max()))
    return basis / np.linalg.norm(basis, axis=0), unit


def _information(weights: np.ndarray, others: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """½·Σ tr(W·D·W′·E), for each two directions D and E."""
    terms = int(np.sqrt(len(directions)))
    cells = places(terms)
    products = (weights.T @ others)[cells[:, None, :, None], cells[None, :, None, :]]
    information = directions.T @ products.reshape(terms**2, -1) @ directions / 2
    return information + _RIDGE * len(weights) * np.eye(len(information))


def _nearest_semidefinite(matrix: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * np.maximum(values, 0)) @ vectors.T


def _best_semidefinite(
    start: np.ndarray, gradient: np.ndarray, information: np.ndarray, basis: np.ndarray
) -> np.ndarray:
    """The peak of the quadratic model among such matrices, in the coordinates of the basis.

    If the plain step leaves them, it is found by alternating directions (Boyd and others 2011,
    Foundations and Trends in Machine Learning 3, 1–122).
    """
    terms = int(np.sqrt(len(basis)))
    free = start + np.linalg.solve(information, gradient)
    if np.linalg.eigvalsh((basis @ free).reshape(terms, terms))[0] >= 0:
        return free
    penalty = np.trace(information) / len(information)
    inverse = np.linalg.inv(information + penalty * np.eye(len(information)))
    held = start
    dual = gradient / penalty  # with which the optimum is a fixed point from the first round
    for _ in range(_MOST_PROJECTIONS):
        free = start + inverse @ (gradient + penalty * (held - start - dual))
        before = held
        held = _nearest_semidefinite((basis @ (free + dual)).reshape(terms, terms)).ravel() @ basis
        dual = dual + free - held
        change = np.linalg.norm(free - held) + np.linalg.norm(held - before)
        if change <= _NEAR_ENOUGH * max(float(np.linalg.norm(held - start)), PRECISE_SPREAD):
            break
    return held


def _propose(point: _Point) -> tuple[np.ndarray, float]:
    """The next Σ, and the step's size as a share of V + Σ."""
    terms = len(point.spread)
    basis, unit = _directions(point.weights, terms)
    directions = np.kron(unit, unit) @ basis
    information = _information(point.weights, point.projected, directions)
    start = np.linalg.solve(unit, np.linalg.solve(unit, point.spread).T).ravel() @ basis
    end = _best_semidefinite(start, point.gradient.ravel() @ directions, information, basis)
    return (directions @ end).reshape(terms, terms), float(np.linalg.norm(end - start))


def _uncertainty(weights: np.ndarray, terms: int) -> np.ndarray:
    basis, unit = _directions(weights, terms)
    directions = np.kron(unit, unit) @ basis
    inverse = np.linalg.pinv(_information(weights, weights, directions), 10 * _RIDGE, True)
    return (directions @ inverse @ directions.T).reshape((terms,) * 4)


def _shortfall(point: _Point, uncertainty: np.ndarray) -> np.ndarray:
    """A variance that is estimated near zero is more likely larger than smaller, and intervals
    that took it as known would shrink to nothing.

    Along each axis of Σ, this is the mean of its normal approximation when that is cut at zero,
    less its peak: s·φ(λ/s) / Φ(λ/s), for an estimate λ with the error s.
    """
    from scipy.special import ndtr

    unit = _directions(point.weights, len(point.spread))[1]
    inverse = np.linalg.inv(unit)
    values, axes = np.linalg.eigh(inverse @ point.spread @ inverse.T)
    contrasts = axes.T @ inverse
    squares = contrasts[:, :, None] * contrasts[:, None]
    errors = np.sqrt(np.sum(np.tensordot(squares, uncertainty) * squares, axis=(1, 2)))
    ratios = values / errors
    added = errors * np.exp(-(ratios**2) / 2) / np.sqrt(2 * np.pi) / ndtr(ratios)
    return (unit @ axes * np.where(added > _NEGLIGIBLE, added, 0)) @ (unit @ axes).T


def estimate_spread(
    runner: Runner, evidence: Evidence, families: Families, start: np.ndarray, tolerance: float
) -> Spread:
    """It is zero if no two fits share a family."""
    terms = evidence.terms
    sizes = families.sizes()
    if not (df := int(np.maximum(sizes - 1, 0).sum())):
        none = np.zeros((terms, terms))
        return Spread(none, none, np.zeros((terms,) * 4), 0)
    if (sizes == 1).any():
        has_company = sizes[families.codes] > 1
        evidence = evidence.take(has_company)
        families = families.take(has_company)
    # From near the means, so that the deviance does not cancel.
    means = families.means(runner, weigh(runner, evidence, start))
    evidence = evidence.less(means.solutions[families.codes])

    point = _evaluate(runner, evidence, families, start)
    for _ in range(_MOST_STEPS):
        spread, size = _propose(point)
        if size < tolerance:
            break
        for _ in range(_MOST_HALVINGS):
            trial = _evaluate(runner, evidence, families, spread)
            if trial.deviance <= point.deviance + _ROUNDING * evidence.values.size:
                break
            spread = (spread + point.spread) / 2
        else:
            break
        point = trial
    uncertainty = _uncertainty(point.weights, terms)
    shortfall = _shortfall(point, uncertainty)
    for _ in range(_MOST_WIDENINGS if shortfall.any() else 0):  # a larger Σ would be less certain
        before = shortfall
        uncertainty = _uncertainty(weigh(runner, evidence, point.spread + before).weights, terms)
        shortfall = _shortfall(point, uncertainty)
        if (np.diagonal(shortfall) <= _WIDE_ENOUGH * np.diagonal(before)).all():
            break
    return Spread(point.spread, shortfall, uncertainty, df)
