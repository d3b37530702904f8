"""The rows of some sets, as a batch that has a problem for each curve."""

from typing import NamedTuple

import numpy as np

from ...._engine.data import Block, Data
from ...._engine.panels.dense import Dense
from .coding import GROUPS


def runs(firsts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """So many successive numbers from each first, end to end."""
    ends = np.cumsum(sizes)
    return np.repeat(firsts - (ends - sizes), sizes) + np.arange(sizes.sum())


def as_batch(X: np.ndarray, y: np.ndarray, weights: np.ndarray | None, sizes: np.ndarray) -> Data:
    """Each problem has the next so many rows."""
    stops = np.cumsum(sizes)
    return Data(
        regressors=[Block(X[None])],
        response=Block(y[None, :, None]),
        axes=(len(sizes),),
        rows=len(y),
        intercept=False,
        weights=None if weights is None else Block(weights[None, :, None]),
        starts=stops - sizes,
        stops=stops,
    )


class Rows(NamedTuple):
    """Usable ones, sorted by curve. Curve number f·groups + g is group g of fit f."""

    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None
    curves: np.ndarray

    @classmethod
    def of(cls, dense: Dense, groups: int) -> "Rows":
        """Without `GROUPS`, each fit is one curve."""
        fits, rows = np.nonzero(dense.usable())
        curves = fits * groups
        if GROUPS in dense.named:
            curves += dense.named[GROUPS][fits, rows, 0].astype(np.int64)
        order = np.argsort(curves, kind="stable")
        at = fits[order], rows[order]
        weights = None if dense.like.weights is None else dense.weights[at]
        return cls(dense.X[at], dense.y[at], weights, curves[order])

    def take(self, rows: np.ndarray) -> "Rows":
        weights = None if self.weights is None else self.weights[rows]
        return Rows(self.X[rows], self.y[rows], weights, self.curves[rows])

    def weights_or_ones(self) -> np.ndarray:
        return np.ones(len(self.y)) if self.weights is None else self.weights

    def are_invalid(self) -> np.ndarray:
        weights = self.weights_or_ones()
        finite = np.isfinite(self.X).all(axis=1) & np.isfinite(self.y) & np.isfinite(weights)
        return ~finite | (weights < 0)


class Sets(NamedTuple):
    data: Data
    sizes: np.ndarray  # each set has the next so many curves, and at least one

    @property
    def firsts(self) -> np.ndarray:
        return np.cumsum(self.sizes) - self.sizes

    def each_curve(self, per_set: np.ndarray) -> np.ndarray:
        return np.repeat(per_set, self.sizes, axis=0)

    def total(self, per_curve: np.ndarray) -> np.ndarray:
        return np.add.reduceat(per_curve, self.firsts)

    def any(self, per_curve: np.ndarray) -> np.ndarray:
        return np.logical_or.reduceat(per_curve, self.firsts)

    def take(self, chosen: np.ndarray) -> tuple["Sets", np.ndarray]:
        """Some sets, which may repeat; and the numbers of their curves."""
        curves = runs(self.firsts[chosen], self.sizes[chosen])
        return Sets(self.curves(curves), self.sizes[chosen]), curves

    def with_only(self, kept: np.ndarray) -> "Sets":
        """The curves in this mask, which has some of every set."""
        return Sets(self.curves(kept), self.total(kept.astype(np.int64)))

    def curves(self, chosen: np.ndarray) -> Data:
        """With a problem for each of these."""
        data = self.data
        assert data.starts is not None and data.stops is not None
        return data.with_ranges_along(0, data.starts[chosen], data.stops[chosen])

    def ranks(self, per_curve: np.ndarray) -> np.ndarray:
        """Within each set, from 0 for the least."""
        order = np.lexsort([per_curve, self.each_curve(self.firsts)])
        return np.argsort(order) - self.each_curve(self.firsts)

    def variation(self) -> np.ndarray:
        """Each curve's squares of y about its mean. The curves' rows must follow each other."""
        data = self.data
        assert data.starts is not None
        y = data.response.values.ravel()
        means = np.add.reduceat(y, data.starts) / data.lengths()
        return np.add.reduceat((y - np.repeat(means, data.lengths())) ** 2, data.starts)

    def pooled(self) -> Data:
        """With a problem for each set. Its curves' rows must follow each other."""
        data = self.data
        assert data.starts is not None and data.stops is not None
        lasts = self.firsts + self.sizes - 1
        return data.with_ranges_along(0, data.starts[self.firsts], data.stops[lasts])

    def given(self, shared: np.ndarray) -> Data:
        """With each set's values as further predictors, which take no memory for the rows."""
        data = self.data
        if not shared.shape[1]:
            return data
        shape = data.count, data.rows, shared.shape[1]
        block = Block(np.broadcast_to(self.each_curve(shared)[:, None], shape))
        return data.replace(regressors=[*data.regressors, block])
