"""Least squares for many pairs from one product, once the covariates are out of the responses.

With g̃ and ỹ what the covariates leave of a predictor and a response, and r their correlation,

    b = r·‖ỹ‖/‖g̃‖,    and its standard error is √((1 − r²)/df)·‖ỹ‖/‖g̃‖.

Since ỹ is orthogonal to the covariates, g̃ᵀỹ = gᵀỹ, so g̃ is never formed.

`gaps.py` corrects these for a predictor's gaps. A pair whose sums lose too many digits is left for
a whole fit.
"""

import copy
import functools
from typing import Any, NamedTuple

import numpy as np

from ..._engine import models
from ..._engine.data import NO_INTS, Block, Data
from ..._engine.describe import describe
from ..._engine.runner import Runner, call
from ..._engine.solving.least_squares import as_panels, least_squares
from ..._jit.lanes import WIDTH
from ..._kernels.batch.problems import Problems, Work
from ..._kernels.batch.results import ALIASED, RANK_SHIFT, STATUS_BITS
from ..._kernels.ols.cholesky import LEAST_SUM, MIN_RESIDUAL_SHARE, MOST_SUM
from . import kernel
from .gaps import Gappy, multiply_with_gaps
from .pairs import Pairs
from .responses import dense_rows

_NOISE = 1e6  # squared multiples of a column's storage precision, under which it is in doubt
_RESPONSE_NOISE = 16  # the same for a response, after the least share that a predictor may leave
_SAMPLE = 32  # the predictors of a task that are searched for gaps
_FEWEST_WITH_GAPS = 0.1  # of the predictors; whole fits of fewer take no longer than the correction
_MARGIN = 0.999  # pairs this near the threshold get their exact p-value


def _regress_on_covariates(
    runner: Runner, data: Data, X: np.ndarray, usable: np.ndarray, roots: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The responses' residuals, which of them fitted, and the covariates as orthonormal rows."""
    tables = least_squares(runner, data.replace(min_obs=1))
    residuals = models.evaluate_rows(runner, data, tables, ["residual"])["residual"]
    fitted = tables.flags & STATUS_BITS & ~ALIASED == 0
    first = tables.take(np.array([fitted.argmax()]))
    X = np.where(usable[:, None], X, 0)
    basis = models.orthonormal_rows(first, X[None], roots[None])[0][0]
    kept = np.nan_to_num(basis[basis.any(axis=1)])  # an aliased covariate's row is zero
    return residuals, fitted, np.linalg.qr(kept.T).Q.T * usable


def _directions(rows: np.ndarray) -> np.ndarray:
    """Of length 1 though their squares may overflow, or else zero."""
    scaled = rows / np.abs(rows).max(axis=1, keepdims=True, initial=0)
    return np.nan_to_num(scaled / np.linalg.norm(scaled, axis=1, keepdims=True))


class Panels(NamedTuple):
    """Predictors as the kernels take them: at least eight, so some may be repeats."""

    problems: Problems
    work: Work
    noise: float

    def multiply(
        self, design: np.ndarray, weight: float, count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `multiply_predictors`, for a design whose last rows are so many responses."""
        products = np.empty((self.work.stop, count))
        squares = np.empty(self.work.stop)
        arguments = design, weight, self.noise, products, squares
        call(kernel.multiply_predictors, self.problems, self.work, *arguments)
        return products, squares


def storage_noise(predictors: Block) -> float:
    """The share of a predictor's squares about zero, under which what is left of it is in doubt."""
    dtype = predictors.values.dtype
    return _NOISE * float(np.finfo(dtype).eps) ** 2 if dtype.kind == "f" else 0.0


def read_panels(runner: Runner, predictors: Block, intercept: bool) -> Panels:
    rows, count = predictors.values.shape
    noise = storage_noise(predictors)
    given = predictors.values.dtype
    size = max(count, WIDTH)
    if given.kind in "iub" and given.itemsize <= 2:  # floats are packed several times faster
        predictors = predictors._replace(values=predictors.values.astype(np.float32))
    if count < WIDTH:
        predictors = predictors.at((slice(None), np.arange(WIDTH) % count))
    response = predictors.map(lambda values: values.T[..., None])
    problems = describe(Data([], response, (size,), rows, intercept), runner.stop)
    return Panels(as_panels(problems), Work(NO_INTS, 0, size, False), noise)


class Products(NamedTuple):
    """Each broadcasts to (predictors, responses)."""

    correlations: np.ndarray  # partial
    lengths: np.ndarray  # ‖g̃‖
    norms: np.ndarray  # ‖ỹ‖
    nobs: Any

    def pick(self, i: np.ndarray, j: np.ndarray) -> "Products":
        def at(values: Any) -> Any:
            """By one index, which is several times faster than by two."""
            if np.ndim(values) < 2:
                return values[j] if np.ndim(values) else values
            return values.ravel()[i * values.shape[1] + j if values.shape[1] > 1 else i]

        return Products(*map(at, self))


class Partialled:
    """Responses that share their rows, without the covariates.

    `norms` has each ‖ỹ‖, or NaN if it needs whole fits. `basis` has the covariates as orthonormal
    rows, `usable` has the numbers of the rows, and `design` is as the kernel takes it.
    """

    @np.errstate(all="ignore")
    def __init__(self, runner: Runner, data: Data) -> None:
        X, y, weights = dense_rows(data)
        usable = (weights > 0) & ~np.isnan(X).any(axis=1) & ~np.isnan(y[0])
        roots = np.sqrt(np.where(usable, weights, 0))
        if data.width or data.intercept:
            residuals, sound, basis = _regress_on_covariates(runner, data, X, usable, roots)
        else:
            residuals = y
            sound = np.full(len(y), not (weights < 0).any())
            basis = np.empty((0, data.rows))
        residuals = np.where(usable, residuals * roots, 0)
        # A large mean is rounded in the fit, and would leave a constant in them.
        residuals -= np.einsum("kj,jn->kn", np.einsum("kn,jn->kj", residuals, basis), basis)

        self.intercept = data.intercept
        self.weight = np.sum(roots**2)
        self.nobs = np.float64(usable.sum())
        self.rank = len(basis) + 1
        self.df = self.nobs - self.rank
        self.norms = np.sqrt(np.sum(residuals**2, axis=1))

        precision = max(np.max(describe(data, runner.stop).precision), 2.0**-52)
        about_zero = np.sum(np.where(usable, y * roots, 0) ** 2, axis=1)
        sound &= MIN_RESIDUAL_SHARE * self.norms**2 > _RESPONSE_NOISE * precision**2 * about_zero
        sound &= (self.norms > LEAST_SUM**0.5) & (about_zero < MOST_SUM)
        sound &= (self.df > 0) & (self.nobs >= data.width + 2)
        self.norms[~sound] = np.nan
        units = residuals / self.norms[:, None]
        units[~sound] = _directions(residuals[~sound])
        covariates = basis[1:] if self.intercept else basis  # the roots stand for the constant
        self.design = np.ascontiguousarray(np.vstack([roots, covariates, units]))
        self.usable = np.flatnonzero(usable)
        self.basis = basis
        self.fewest_rows = data.width + 3  # with fewer, only a whole fit can tell the status

    @property
    def units(self) -> np.ndarray:
        """Each ỹ/‖ỹ‖."""
        return self.design[-len(self.norms) :]

    def _with_units(self, norms: np.ndarray) -> "Partialled":
        """On the same rows, with room for the units of responses that have these norms."""
        other = copy.copy(self)
        vars(other).pop("_design_for_gaps", None)
        first = len(self.design) - len(self.norms)
        other.norms = norms
        other.design = np.empty((first + len(norms), self.design.shape[1]))
        other.design[:first] = self.design[:first]
        return other

    def part(self, responses: slice) -> "Partialled":
        if len(self.norms[responses]) == len(self.norms):
            return self
        other = self._with_units(self.norms[responses])
        other.units[:] = self.units[responses]
        return other

    @np.errstate(all="ignore")
    def with_responses(self, weighted: np.ndarray) -> "Partialled":
        """Others on the same rows, already times the roots of the weights. They are overwritten."""
        before = np.einsum("kn,kn->k", weighted, weighted)
        weighted -= (weighted @ self.basis.T) @ self.basis
        squares = np.einsum("kn,kn->k", weighted, weighted)
        has_residuals = squares > MIN_RESIDUAL_SHARE**2 * before
        other = self._with_units(np.sqrt(squares))
        scales = np.where(has_residuals, 1 / other.norms, 0)
        np.multiply(weighted, scales[:, None], out=other.units)
        return other

    def multiply(self, runner: Runner, predictors: Block) -> Products:
        """A few of the predictors show whether enough have gaps to be worth correcting for."""
        sample = predictors.at((slice(None), slice(_SAMPLE)))
        has_gaps = np.mean(sample.missing()[self.design[0] != 0].any(axis=0)) > _FEWEST_WITH_GAPS
        count = predictors.values.shape[1]
        panels = read_panels(runner, predictors, self.intercept)
        if has_gaps and not panels.problems.long_integers:
            return self._multiply_with_gaps(panels, count)
        products, squares = panels.multiply(self.design, self.weight, len(self.norms))
        lengths = np.sqrt(squares[:count, None])
        products[:count] *= 1 / lengths
        return Products(products[:count], lengths, self.norms, self.nobs)

    @functools.cached_property
    def _design_for_gaps(self) -> tuple[np.ndarray, np.ndarray]:
        """The `design` and `rows` of `multiply_with_gaps`."""
        design = np.vstack([self.design[:1], self.basis, self.units])
        return np.ascontiguousarray(design), design[1:].T.copy()

    def _multiply_with_gaps(self, panels: Panels, count: int) -> Products:
        problems, work, noise = panels
        responses = len(self.norms)
        design, rows = self._design_for_gaps
        out = Gappy(*(np.empty((work.stop, width)) for width in (responses, responses, 1, 1)))
        call(multiply_with_gaps, problems, work, design, rows, self.weight, noise, out)
        correlations, kept, lengths, gaps = (table[:count] for table in out)
        nobs = self.nobs - gaps
        correlations[nobs[:, 0] < self.fewest_rows] = np.nan
        return Products(correlations, lengths, kept * self.norms, nobs)

    def fit(self, runner: Runner, predictors: Block) -> tuple[Pairs, np.ndarray]:
        """As (predictors, responses), and which of them need a whole fit."""
        products = self.multiply(runner, predictors)
        return self.pairs(products), self.doubtful(products.correlations)

    def doubtful(self, correlations: np.ndarray) -> np.ndarray:
        """The pairs that need a whole fit: r is NaN, or so near ±1 that 1 − r² loses digits."""
        found = ~(np.abs(correlations) < (1 - MIN_RESIDUAL_SHARE) ** 0.5)
        return found | np.isnan(self.norms) if np.isnan(self.norms).any() else found

    @np.errstate(all="ignore")
    def greatest_squares(self, runner: Runner, predictors: Block) -> tuple[np.ndarray, np.ndarray]:
        """Each response's greatest t², and the places of the predictors that it may leave out."""
        correlations, _, _, nobs = self.multiply(runner, predictors)
        shares = np.square(correlations, out=correlations)
        squares = (nobs - self.rank) * shares / np.maximum(1 - shares, 0)
        return np.fmax.reduce(squares, axis=0), np.flatnonzero(np.isnan(shares).any(axis=1))

    def least_correlation(self, pvalue: float) -> float:
        """A little under that which has this p-value."""
        from scipy.special import stdtrit

        t = -_MARGIN * stdtrit(max(self.df, 1), max(pvalue, 1e-100) / 2)
        return min(t / np.hypot(t, max(self.df, 1) ** 0.5), _MARGIN)

    @np.errstate(all="ignore")
    def pairs(self, products: Products) -> Pairs:
        correlations, lengths, norms, nobs = products
        df = nobs - self.rank
        left = np.sqrt(1 - correlations * correlations)
        ratios = norms * (1 / lengths)
        flags = np.int32(self.rank << RANK_SHIFT)
        stderr = left * ratios
        stderr *= df**-0.5
        left *= norms
        coef = correlations * ratios
        return Pairs(coef[..., None], stderr[..., None], nobs, left, flags, df, df)  # type: ignore[arg-type]
