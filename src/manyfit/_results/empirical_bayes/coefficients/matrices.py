"""What each fit says of its coefficients, and the kernels that weigh and sum it."""

import functools
from typing import Any, NamedTuple

import numpy as np

from ...._engine.data import NO_TABLE
from ...._engine.runner import Runner, call
from ...._engine.tables import unpack
from .kernel import (
    Priors,
    Solved,
    Updated,
    Weighed,
    project_each,
    solve_each,
    update_each,
    weigh_each,
)


class Evidence(NamedTuple):
    """For each fit, z = Lᵀβ plus standard normal noise.

    L has a column of zeros for each direction of β that the fit knows nothing of.
    """

    roots: np.ndarray  # L, packed
    values: np.ndarray  # z
    df: np.ndarray  # on which the size of the noise was estimated
    own_df: np.ndarray  # those of them that are the fit's own
    # Where it approximates a likelihood near some point:
    excess: Any = 0.0  # by how much |z − Lᵀβ|² there overstates the rise in the deviance
    can_keep: Any = True  # for each term, whether it has a finite estimate without the other fits

    @classmethod
    def of_sums(cls, solved: Solved) -> "Evidence":
        """From an information that is taken as known."""
        known = np.full(len(solved.values), np.inf)
        return cls(solved.roots, solved.values, known, known)

    @property
    def terms(self) -> int:
        return self.values.shape[1]

    @property
    def rank(self) -> np.ndarray:
        return np.count_nonzero(diagonals(self.roots, self.terms), axis=1)

    def take(self, fits: Any) -> "Evidence":
        return Evidence(*(table[fits] if np.ndim(table) else table for table in self))

    def less(self, coef: np.ndarray) -> "Evidence":
        """The same about β − coef."""
        return self._replace(values=self.values - whiten(self.roots, coef))


@functools.cache
def places(terms: int) -> np.ndarray:
    """Of each cell of a symmetric matrix, in its packed triangle."""
    lower = unpack(np.arange(terms * (terms + 1) // 2)[None], terms)[0].astype(np.int64)
    return np.maximum(lower, lower.T)


def triangles(squares: np.ndarray) -> np.ndarray:
    """The lower ones, packed by rows."""
    terms = squares.shape[1]
    return squares.reshape(-1, terms * terms).take(np.flatnonzero(np.tri(terms)), axis=1)


def diagonals(triangles: np.ndarray, terms: int) -> np.ndarray:
    return triangles[:, np.diagonal(places(terms))]


def whiten(roots: np.ndarray, coef: np.ndarray) -> np.ndarray:
    """Lᵀβ."""
    return np.einsum("fjk,fj->fk", unpack(roots, coef.shape[1]), coef)


def _cycles(terms: int) -> float:
    return 30 + terms**3 / 2


def weigh(runner: Runner, evidence: Evidence, spreads: np.ndarray, families: Any = 0) -> Weighed:
    """`spreads` is one Σ, or a Σ for each of the `families`."""
    count, terms = evidence.values.shape
    out = Weighed(np.empty(evidence.roots.shape), np.empty((count, terms)), *np.empty((2, count)))
    given = (
        np.ascontiguousarray(evidence.roots),
        np.ascontiguousarray(evidence.values),
        triangles(spreads.reshape(-1, terms, terms)),
        np.full(count, families),
    )
    runner.split(lambda i, j: call(weigh_each, *given, i, j, out), count, _cycles(terms))
    return out


def _solve(runner: Runner, products: np.ndarray, sums: np.ndarray, out: Solved) -> Solved:
    cycles = _cycles(sums.shape[1])
    runner.split(lambda i, j: call(solve_each, products, sums, i, j, out), len(products), cycles)
    return out


def solve(runner: Runner, products: np.ndarray, sums: np.ndarray) -> Solved:
    shapes = products.shape, sums.shape, sums.shape, products.shape
    return _solve(runner, products, sums, Solved(*map(np.empty, shapes)))


def upper_roots(runner: Runner, squares: np.ndarray) -> np.ndarray:
    """U with UUᵀ equal to each square, which may be singular: Cholesky's, from the last term."""
    terms = squares.shape[1]
    products = triangles(squares[:, ::-1, ::-1])
    out = Solved(np.empty(products.shape), NO_TABLE, NO_TABLE, NO_TABLE)
    return unpack(_solve(runner, products, np.empty((0, terms)), out).roots, terms)[:, ::-1, ::-1]


def project(runner: Runner, weighed: Weighed, means: Solved, families: np.ndarray) -> np.ndarray:
    """As `project_each`."""
    count, terms = weighed.scores.shape
    out = np.empty(weighed.weights.shape)
    given = weighed, means, families
    runner.split(lambda i, j: call(project_each, *given, i, j, out), count, _cycles(terms))
    return out


def update(runner: Runner, evidence: Evidence, priors: Priors, families: np.ndarray) -> Updated:
    """As `update_each`."""
    count, terms = evidence.values.shape
    out = Updated(np.empty((count, terms)), *np.empty((2, *evidence.roots.shape)))
    roots, values = map(np.ascontiguousarray, (evidence.roots, evidence.values))
    given = roots, values, priors, families
    runner.split(lambda i, j: call(update_each, *given, i, j, out), count, terms * _cycles(terms))
    return out


class Families:
    """Each fit's number among `count` families."""

    def __init__(self, codes: np.ndarray, count: int) -> None:
        self.codes = np.ascontiguousarray(codes, np.int64)
        self.count = count

    @classmethod
    def one(cls, fits: int) -> "Families":
        return cls(np.zeros(fits, np.int64), 1)

    def take(self, fits: np.ndarray) -> "Families":
        return Families(self.codes[fits], self.count)

    def sizes(self) -> np.ndarray:
        return np.bincount(self.codes, minlength=self.count)

    @functools.cached_property
    def _members(self) -> Any:
        from scipy.sparse import csc_array

        fits = len(self.codes)
        return csc_array((np.ones(fits), self.codes, np.arange(fits + 1)), (self.count, fits))

    def total(self, table: np.ndarray) -> np.ndarray:
        return self._members @ table

    def means(self, runner: Runner, weighed: Weighed) -> Solved:
        """By generalised least squares: (ΣW)⁻¹ΣWb, of covariance (ΣW)⁻¹."""
        return solve(runner, self.total(weighed.weights), self.total(weighed.scores))
