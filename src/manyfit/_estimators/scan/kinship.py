"""A scan with a random effect whose covariance is a multiple of a given matrix.

The model is y = Cγ + b·g + u + e, with Var u = σ²·h·K and Var e = σ²·(1 − h)·I. In K's eigenvectors
the rows are independent, with variances 1 − h + h·λᵢ, so each test is weighted least squares. The
share h is estimated by REML for each response without the predictor, and then held, as in EMMAX
(Kang and others, 2010).
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._engine.data import Block, Data
from ..._engine.machine import check_memory
from ..._engine.runner import Runner
from ..._inputs.containers.source import read_block
from ..._kernels.batch.results import (
    ALIASED,
    FAILED,
    INVALID_DATA,
    NO_RESIDUAL_DF,
    NOT_CONVERGED,
    PERFECT_FIT,
    RANK_SHIFT,
    TOO_FEW_ROWS,
)
from ..._kernels.variance.components import Pattern
from ..mixed.solving import Estimation, solve
from .pairs import Pairs
from .responses import Responses, dense_rows

_ASYMMETRY = 1e-6  # as a share of the largest cell: any more is no rounding
# Rounding, thresholds and markers that some rows lack leave negative eigenvalues. Setting them to
# zero gives the nearest covariance (Higham, 1988). A matrix of distances has as much below zero as
# above, and one that is halfway to that is refused.
_MOST_NEGATIVE = 0.5
_LEAST_NOISE = 1e-8  # of the residual variance, beside the effect's
_TINY = 1e-300  # keeps a divisor from zero
_RANK_CUTOFF = 1e-11  # for singular values of unit columns
_ALIASED_SHARE = 1e-12  # a predictor with less of its squares left follows from the covariates
# A fit is perfect if its residuals are within these shares of ỹ's length and of y's.
_CANCELLATION = 1e-7
_ROUNDING = 1e-13
_MANY_PREDICTORS = 256  # they repay the making of a triangle
_TRIANGLE_ROWS = 128  # at a time


class _Responses(NamedTuple):
    """Rotated and weighted, with ỹ for what the covariates leave of each."""

    projections: np.ndarray  # for each, rows that give coordinates along the covariates and ỹ
    norms: np.ndarray  # ‖ỹ‖
    sizes: np.ndarray  # ‖y‖
    rank: np.ndarray  # of the covariates


class _Sums(NamedTuple):
    """Beside the covariates, with ‖ỹ‖ = 1 before any gaps. Each is (responses, predictors)."""

    gg: np.ndarray
    gy: np.ndarray
    yy: np.ndarray
    raw_gg: np.ndarray  # before the covariates are taken out


def _is_symmetric(matrix: np.ndarray) -> bool:
    return np.abs(matrix - matrix.T).max(initial=0) <= _ASYMMETRY * np.abs(matrix).max(initial=0)


def read_kinship(kinship: Any, rows: int) -> np.ndarray:
    matrix = read_block(kinship, "kinship", "D").floats()
    if matrix.shape != (rows, rows):
        raise ValueError(f"kinship has shape {matrix.shape}; it must be ({rows}, {rows}).")
    check_memory(40 * rows**2, "The eigenvectors of kinship")
    if not (np.isfinite(matrix).all() and _is_symmetric(matrix)):
        raise ValueError("kinship must be symmetric, with no missing or infinite value.")
    return matrix


@np.errstate(all="ignore")
def _spectrum(kinship: np.ndarray, rows: bytes, weights: bytes) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues and the rotation, for a mask of the rows and the roots of their weights.

    Those come as bytes, so that a cache can know them again.
    """
    used = np.frombuffer(rows, bool)
    roots = np.frombuffer(weights)
    valid = np.where(np.isfinite(roots), roots, 0)
    values, vectors = np.linalg.eigh(kinship[np.ix_(used, used)] * np.outer(valid, valid))
    if -values[values < 0].sum() > _MOST_NEGATIVE * values[values > 0].sum():
        raise ValueError(
            "kinship is far from positive semidefinite: its eigenvalues run from "
            f"{values[0]:.3g} to {values[-1]:.3g}. Pass similarities, not distances."
        )
    return values.clip(0), vectors.T * roots


class _Rotation:
    """For responses with the same usable rows and weights."""

    @np.errstate(all="ignore")
    def __init__(self, runner: Runner, data: Data, spectrum: Callable) -> None:
        covariates, Y, weights = dense_rows(data)
        X = np.hstack([np.ones((data.rows, int(data.intercept))), covariates])
        self.used = ~(np.isnan(X).any(axis=1) | np.isnan(Y[0]) | np.isnan(weights)) & (weights != 0)
        X = X[self.used]
        Y = Y[:, self.used]
        roots = np.sqrt(weights[self.used])
        self.centres = bool(data.intercept and self.used.any())
        if self.centres:  # before the rotation rounds them
            X[:, 1:] = X[:, 1:] - X[0, 1:]
            Y = Y - Y[:, :1]
        self._lock = threading.Lock()
        self.eigenvalues, self.rotation = spectrum(self.used.tobytes(), roots.tobytes())
        self.X = self.rotation @ X
        self.Y = Y @ self.rotation.T
        self.weights, self.flags = self._null_model(runner)

    def _null_model(self, runner: Runner) -> tuple[np.ndarray, np.ndarray]:
        """Each response's precisions of the rotated rows, and its status.

        It is a mixed model in which each row is a group, with a random slope on √λ.
        """
        rows = len(self.eigenvalues)
        column = Block(np.sqrt(self.eigenvalues)[None, :, None])
        named = {"levels": Block(np.arange(rows).view(float)[None, :, None]), "z": column}
        X = self.X if self.X.size else np.zeros((rows, 1))
        data = Data(
            [Block(X[None])], Block(self.Y[..., None]), (len(self.Y),), rows, False, None, named
        )
        zero = np.zeros(1, np.int64)
        pattern = Pattern(zero, zero, zero + 1, np.array([0, rows]), rows, True, False, 300)
        tables = solve(runner, data, Estimation(pattern, list(named)))
        share = np.nan_to_num(tables.outputs["icc"]).clip(0, 1 - _LEAST_NOISE)[:, None]
        of_mean_one = np.nan_to_num(self.eigenvalues / self.eigenvalues.sum() * rows)
        variances = 1 - share + share * of_mean_one
        return 1 / variances, tables.flags & (FAILED | NOT_CONVERGED)

    @functools.cached_property
    def _responses(self) -> _Responses:
        roots = np.sqrt(self.weights)
        X = np.nan_to_num(self.X, posinf=0, neginf=0)
        X = X / np.abs(X).max(axis=0, initial=_TINY)
        X = X / np.maximum(np.linalg.norm(X, axis=0), _TINY)
        axes, singular, _ = np.linalg.svd(X, full_matrices=False)
        basis = np.linalg.qr(roots[..., None] * axes[:, singular > _RANK_CUTOFF]).Q

        y = np.nan_to_num(self.Y * roots, posinf=0, neginf=0)
        unit = np.abs(y).max(axis=1, initial=_TINY)
        residuals = y = y / unit[:, None]
        for _ in range(2):  # the second pass removes the first one's rounding
            residuals = residuals - (basis @ (basis.mT @ residuals[..., None]))[..., 0]
        norms = np.linalg.norm(residuals, axis=1)
        directions = residuals / np.maximum(norms, _TINY)[:, None]
        columns = np.concatenate([basis, directions[..., None]], axis=2)
        count, rows, width = columns.shape
        projections = (columns * roots[..., None]).mT.reshape(count * width, rows)
        sizes = np.linalg.norm(y, axis=1) * unit
        return _Responses(projections, norms * unit, sizes, np.array(basis.shape[2]))

    def _coordinates(self, rotated: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of these columns, under each response's weights: along its covariates, and along ỹ."""
        projections = self._responses.projections
        count = len(self.Y)
        along = (projections @ rotated).reshape(count, len(projections) // count, rotated.shape[1])
        return along[:, :-1], along[:, -1]

    @functools.cached_property
    def _whitening(self) -> tuple[np.ndarray, np.ndarray]:
        """For one response: R, with RᵀR its precision; and its projections of plain rows."""
        triangle: Any = np.linalg.qr(np.sqrt(self.weights.T) * self.rotation, mode="r")
        return triangle, self._responses.projections @ self.rotation

    def _sums_of_one_response(self, G: np.ndarray) -> _Sums:
        """A product with a triangle is half the work of a rotation."""
        with self._lock:
            triangle, projections = self._whitening
        raw_gg = np.zeros(G.shape[1])
        for first in range(0, len(G), _TRIANGLE_ROWS):
            whitened = triangle[first : first + _TRIANGLE_ROWS, first:] @ G[first:]
            raw_gg += np.einsum("nm,nm->m", whitened, whitened)
        along = projections @ G
        gg = raw_gg - np.sum(along[:-1] ** 2, axis=0)
        return _Sums(gg[None], along[-1:], np.ones((1, len(gg))), raw_gg[None])

    def _sums(self, G: np.ndarray, gaps: np.ndarray) -> _Sums:
        """A gap gives its row a dummy regressor, which drops it without a new rotation."""
        if len(self.Y) == 1 and G.shape[1] >= _MANY_PREDICTORS and not gaps.any():
            return self._sums_of_one_response(G)
        rotated = self.rotation @ G
        along_covariates, gy = self._coordinates(rotated)
        raw_gg = self.weights @ (rotated * rotated)
        gg = raw_gg - np.sum(along_covariates**2, axis=1)
        yy = np.ones(gy.shape)
        for k in np.flatnonzero(gaps.any(axis=0) & ~gaps.all(axis=0)):
            columns = np.column_stack([rotated[:, k], self.rotation[:, gaps[:, k]]])
            along_covariates, with_y = self._coordinates(columns)
            products = (self.weights[:, None] * columns.T) @ columns
            products -= along_covariates.mT @ along_covariates
            with_dummies = np.stack([products[:, 0, 1:], with_y[:, 1:]], axis=1)  # of g, and of y
            inverse = np.linalg.pinv(products[:, 1:, 1:], _RANK_CUTOFF, hermitian=True)
            explained = with_dummies @ inverse @ with_dummies.mT
            gg[:, k] -= explained[:, 0, 0]
            gy[:, k] -= explained[:, 0, 1]
            yy[:, k] -= explained[:, 1, 1]
        return _Sums(gg, gy, yy, raw_gg)

    @np.errstate(all="ignore")
    def pairs(self, predictors: Block) -> Pairs:
        """As (predictors, responses)."""
        G = predictors.at(self.used).floats()
        gaps = np.isnan(G)
        highest = np.fmax.reduce(G, axis=0, initial=-np.inf)
        lowest = np.fmin.reduce(G, axis=0, initial=np.inf)
        invalid = (highest == np.inf) | (lowest == -np.inf)
        origin = highest if self.centres else np.zeros_like(highest)
        units = np.fmax(np.fmax(highest - origin, origin - lowest), _TINY)
        G -= origin
        G /= units
        G[gaps] = 0
        G[:, invalid] = 0
        gg, gy, yy, raw_gg = self._sums(G, gaps)
        norms = self._responses.norms[:, None]
        sizes = self._responses.sizes[:, None]

        aliased = ~(gg > _ALIASED_SHARE * raw_gg)
        rank = self._responses.rank + np.where(aliased, 0, 1)
        nobs = np.broadcast_to(len(G) - gaps.sum(axis=0), gy.shape)
        df = (nobs - rank).astype(float)
        slope = np.where(aliased, np.nan, gy / gg)
        residual = np.sqrt(np.maximum(yy - np.nan_to_num(slope) * gy, 0)) * norms
        perfect = residual <= _CANCELLATION * norms + _ROUNDING * sizes
        unit_error = 1 / np.sqrt(gg) / units
        stderr = np.where(perfect, 0, residual) / np.sqrt(df) * unit_error
        stderr[(df <= 0) | aliased] = np.nan
        residual = np.where(perfect, -_ROUNDING * (sizes + _TINY) * unit_error, residual)

        failure = self.flags[:, None] | np.where(invalid, INVALID_DATA, 0)
        failure = failure | np.where(df < 0, TOO_FEW_ROWS, 0)
        flags = np.where(df <= 0, NO_RESIDUAL_DF, np.where(perfect, PERFECT_FIT, 0))
        flags |= np.where(aliased, ALIASED, 0) | rank << RANK_SHIFT
        flags = np.where(failure, failure, flags)
        coef, stderr, residual, df = (
            np.where(failure, np.nan, values).T
            for values in (slope * norms / units, stderr, residual, df)
        )
        return Pairs(coef[..., None], stderr[..., None], nobs.T, residual, flags.T, df, df)


def related_fits(given: Responses, kinship: np.ndarray) -> Callable[[Block, np.ndarray], Pairs]:
    """From predictors and the numbers of some responses that are alike, to their pairs."""
    sample = given.sample
    lock = threading.Lock()
    spectrum = functools.lru_cache(sample.runner.threads)(functools.partial(_spectrum, kinship))

    @functools.lru_cache(2 * sample.runner.threads)
    def rotation(responses: tuple) -> _Rotation:
        data = given.take(np.array(responses)).data
        return _Rotation(sample.runner.within_task(False), data, spectrum)

    def fit(predictors: Block, responses: np.ndarray) -> Pairs:
        with lock:
            if sample.runner.stop[0]:
                raise InterruptedError
            rotated = rotation(tuple(responses))
        return rotated.pairs(predictors)

    return fit
