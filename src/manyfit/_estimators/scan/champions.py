"""For each of many permuted responses, the predictor that is most correlated with it.

This search is nearly all the work of a permutation scan, so it is done in single precision. Only
the names of its winners are used: their statistics are found again in double precision.
"""

import threading

import numpy as np

from ..._engine.data import Block
from .products import Partialled

_TILE_CELLS = 1 << 19  # of the correlations at a time, which then stay in cache


def as_rivals(null: Partialled, moved: np.ndarray) -> np.ndarray:
    """From residuals that were moved among the usable rows, in single precision, to what a
    predictor's own values multiply. They are overwritten.
    """
    roots = null.design[0, null.usable]
    basis = null.basis[:, null.usable].astype(np.float32)
    moved -= (moved @ basis.T) @ basis
    moved *= (roots / roots.max()).astype(np.float32)
    return moved


def _standardised(null: Partialled, predictors: Block, lengths: np.ndarray) -> np.ndarray:
    """The rivals are orthogonal to the covariates, so those need not be taken out of these."""
    if len(null.usable) < len(predictors.values):
        predictors = predictors.at(null.usable)
    values = predictors.values
    is_short = values.dtype.kind in "iub" and values.itemsize <= 2
    values = values.astype(np.float32) if is_short else predictors.floats().copy()
    if null.intercept:
        values -= values[0].copy()
    values *= (null.design[0].max() / lengths).astype(values.dtype)
    return values.astype(np.float32, copy=False)


class Champions:
    """Each draw's best predictor so far, or -1. Threads may challenge them in any order."""

    def __init__(self, draws: int) -> None:
        self.numbers = np.full(draws, -1)
        self._scores = np.full(draws, -1, np.float32)
        self._lock = threading.Lock()

    def _keep_better(self, first: int, scores: np.ndarray, numbers: np.ndarray) -> None:
        own = slice(first, first + len(scores))
        with self._lock:
            wins_tie = (scores == self._scores[own]) & (numbers < self.numbers[own])
            better = (scores > self._scores[own]) | wins_tie
            self._scores[own][better] = scores[better]
            self.numbers[own][better] = numbers[better]

    def challenge(
        self,
        null: Partialled,
        first: int,
        rivals: np.ndarray,
        predictors: Block,
        lengths: np.ndarray,
        numbers: np.ndarray,
    ) -> None:
        """Those of the draws from `first` on. The predictors have no gaps, and these ‖g̃‖."""
        columns = _standardised(null, predictors, lengths)
        step = max(_TILE_CELLS // len(rivals), 1)
        for start in range(0, len(numbers), step):
            scores = rivals @ columns[:, start : start + step]
            best = np.abs(scores, out=scores).argmax(axis=1)
            self._keep_better(first, scores[np.arange(len(best)), best], numbers[start + best])
