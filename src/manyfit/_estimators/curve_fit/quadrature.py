"""The integral of a curve, and of its derivative by each parameter.

A panel is halved until Clenshaw and Curtis's rule of 33 points agrees with that of 17. Both take
the panel's ends, so no step can hide beside one. A narrow peak is where some parameter says, and
the first panels end there.

Clenshaw and Curtis (1960), Numerische Mathematik 2, 197–205.
"""

from typing import NamedTuple

import numpy as np

from ..._engine.runner import Runner
from ..._kernels.math.elementary import EPSILON
from .models import Model

_ORDER = 32
_TOLERANCE = 1e-11  # of the integral of the absolute value. A smooth panel's own error is far less
_ROUNDING = 16 * EPSILON  # of how far the curve moves with its parameters, Σ |θ·∂f/∂θ|
_SPARSE = 8  # that is measured at every so many nodes
_MOST_HALVINGS = 100
_MOST_PANELS = 512  # of one curve at a time
_OUTWARD = 4.0 ** np.arange(31)  # further ends of panels, in widths of the fitted range beyond it
_CHUNK = 256  # curves


def _weights(order: int) -> np.ndarray:
    """For a panel of width 1: those that integrate each Chebyshev polynomial exactly."""
    degrees = np.arange(order + 1)
    integrals = np.zeros(order + 1)
    integrals[::2] = 1 / (1 - degrees[::2] ** 2.0)
    return np.linalg.solve(np.cos(np.outer(degrees, degrees) * np.pi / order), integrals)


_NODES = np.sin(np.arange(_ORDER + 1) * np.pi / (2 * _ORDER)) ** 2
_FINE = _weights(_ORDER)
_COARSE = _weights(_ORDER // 2)


class Integral(NamedTuple):
    """∫ (f(x) − level) du from `low` to `high`, where x is u, or 10ᵘ if `log`."""

    model: Model
    low: float
    high: float
    log: bool
    level: float
    level_term: int | None  # a parameter that is added to the level

    def _first_edges(self, coef: np.ndarray, extents: np.ndarray) -> np.ndarray:
        """As (curves, edges), rising. Some repeat."""
        if self.log:
            inner = [np.log10(coef), np.full((len(coef), 1), (self.low + self.high) / 2)]
            ends = [self.low, self.high]
        else:
            steps = np.diff(extents) * _OUTWARD
            inner = [coef, extents, extents.mean(axis=1, keepdims=True)]
            inner += [extents[:, :1] - steps] * bool(self.low < extents[:, 0].max())
            inner += [extents[:, 1:] + steps] * bool(self.high > extents[:, 1].min())
            ends = [end for end in (self.low, self.high) if np.isfinite(end)]
        edges = np.hstack([*inner, np.tile(ends, (len(coef), 1))])
        edges = np.where(np.isfinite(edges), edges, edges[:, -1:])
        return np.sort(edges.clip(self.low, self.high), axis=1)

    def _integrands(
        self, runner: Runner, coef: np.ndarray, u: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """As (the value and each derivative, panels, nodes); and the value's rounding."""
        found = self.model.linearise(runner, [10**u if self.log else u, *coef.T[..., None]])
        level = np.full(len(coef), self.level)
        size = np.sum(np.abs(found[1:, :, ::_SPARSE]).max(axis=2) * np.abs(coef.T), axis=0)
        if self.level_term is not None:
            level += coef[:, self.level_term]
            found[1 + self.level_term] -= 1
        found[0] -= level[:, None]
        ends = found[..., ::_ORDER]
        ends[:, ~np.isfinite(ends[0])] = 0  # a pole there may still have an integral
        return found, _ROUNDING * (size + np.abs(level))

    def _of_chunk(self, runner: Runner, coef: np.ndarray, extents: np.ndarray) -> np.ndarray:
        count = len(coef)
        edges = self._first_edges(coef, extents)
        curves, places = np.nonzero(np.diff(edges) > 0)
        starts = edges[curves, places]
        widths = edges[curves, places + 1] - starts
        is_last = (starts + widths == edges[curves, -1]) & np.isinf(self.high)
        is_last |= (starts == edges[curves, 0]) & np.isinf(self.low)
        totals = np.zeros((count, 1 + coef.shape[1]))
        cancelling = EPSILON * np.abs(coef[:, self.model.is_linear()]).sum(axis=1)
        tolerance = None
        for _ in range(_MOST_HALVINGS):
            nodes = starts[:, None] + widths[:, None] * _NODES
            values, rounding = self._integrands(runner, coef[curves], nodes)
            fine = np.vecdot(values, _FINE) * widths
            if tolerance is None:
                sizes = np.vecdot(np.abs(values[0]), _FINE) * widths
                tolerance = _TOLERANCE * np.bincount(curves, sizes, count)
                totals[curves[is_last & (sizes > tolerance[curves])]] = np.nan  # it diverges
            error = np.abs(fine[0] - np.vecdot(values[0, :, ::2], _COARSE) * widths)
            # A curve that stays rough all over may be a difference of huge linear terms.
            crowded = np.bincount(curves, minlength=count) > _MOST_PANELS // 4
            rounding += (crowded * cancelling)[curves]
            rough = error > tolerance[curves] + rounding * widths
            np.add.at(totals, curves[~rough], fine.T[~rough])

            totals[np.bincount(curves[rough], minlength=count) > _MOST_PANELS // 2] = np.nan
            rough &= ~np.isnan(totals[curves, 0])
            curves = np.repeat(curves[rough], 2)
            starts = (starts[rough, None] + widths[rough, None] * [0, 0.5]).ravel()
            widths = np.repeat(widths[rough] / 2, 2)
            if not len(curves):
                break
        totals[curves] = np.nan
        return totals

    def of(self, runner: Runner, coef: np.ndarray, extents: np.ndarray) -> np.ndarray:
        """As (curves, the value and each derivative). `extents` are the fitted ranges of x."""
        totals = np.full((len(coef), 1 + coef.shape[1]), np.nan)
        known = np.flatnonzero(np.isfinite(coef).all(axis=1))
        chunks = [known[first : first + _CHUNK] for first in range(0, len(known), _CHUNK)]

        @np.errstate(all="ignore")
        def fill(chunk: np.ndarray) -> None:
            totals[chunk] = self._of_chunk(runner.within_task(False), coef[chunk], extents[chunk])

        runner.map(fill, chunks)
        return np.where(np.isfinite(totals[:, :1]), totals, np.nan)
