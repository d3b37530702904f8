"""Hides rows from an estimator, which then learns nothing from them.

Every estimator reads its rows in one place, so none needs to know of cross-validation. A hidden row
keeps its place in time, and is a gap: to the solver, to a formula's transforms and to its lags.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from .._engine.data import Block, Data
from .._engine.tables import Tables

HOLDOUT = "_holdout"  # the private keyword by which an estimator is given one


class RowsAreRead(Exception):
    """Ends a call that was made only to have its rows read."""


@dataclasses.dataclass
class Holdout:
    named: str | None = None  # the column that decides the folds, which is no regressor by default
    hidden: np.ndarray | None = None  # as (*axes, rows); None for a call that only reads
    # The unarranged `Sample`. A call that finds one here need not read its rows again.
    sample: Any = None
    # The least squares of that sample's arranged rows, by a shorter way than reading them.
    squares: Callable[[Data], Tables] | None = None

    def hidden_from_any(self) -> np.ndarray | None:
        """For a formula, whose columns serve all the responses."""
        if self.hidden is None:
            return None
        return in_any_fit(self.hidden)

    def hide(self, data: Data, equations: list[str]) -> Data:
        """A second equation has rows of its own, which need no response."""
        if self.hidden is None:
            raise RowsAreRead
        gaps = self.hidden[..., None]
        further = equation_columns(data, equations)
        masked = {name: block.with_gaps(gaps) for name, block in further.items()}
        return data.without_rows(gaps).adding(masked)


def in_any_fit(rows: np.ndarray) -> np.ndarray:
    """From a mask of (*axes, rows) to one of the rows."""
    return np.logical_or.reduce(rows, axis=tuple(range(rows.ndim - 1)))


def equation_columns(data: Data, equations: list[str]) -> dict[str, Block]:
    """The regressors of the arguments that have these names."""
    return {name: own for name, own in data.named.items() if name.split()[0] in equations}
