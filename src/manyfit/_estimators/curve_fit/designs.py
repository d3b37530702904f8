"""The fitted rows again, sorted by their design: a curve's values of x and its weights.

What depends on the design alone is then computed once for all the curves that have it.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from ..._engine.data import Block, Data
from ..._engine.panels.dense import gather
from ..._engine.runner import Runner
from ..._engine.solving.iteration import for_each_resident
from ..._results.statistics import Statistics
from .coding import CurveCoding
from .draws import draw_parameters
from .models import Model
from .profiles import NoRowsError, fitted_rows
from .sharing.sets import Rows, runs
from .starts import plan_recipes

DRAWS = 512
_CHUNK_CELLS = 1 << 18  # of the rows that a task takes
_DRAWN_CELLS = 1 << 18  # of the draws at the rows of a batch of designs
_DRAW_EFFORT = 100  # in least-squares fits
_SAME_SQUARES = 1e-8


class Designs(NamedTuple):
    """Curves with equally many rows."""

    X: np.ndarray  # (designs, rows, predictors), sorted by the first
    roots: np.ndarray  # (designs, rows), of the weights
    curves: np.ndarray  # their numbers
    design: np.ndarray  # of each
    y: np.ndarray  # (curves, rows)

    def slices(self, cells: int) -> Iterator[slice]:
        """Of the curves, if each needs so many cells."""
        size = max(_DRAWN_CELLS // cells, 1)
        return (slice(first, first + size) for first in range(0, len(self.curves), size))


@functools.lru_cache(16)
def _recipes(model: Model) -> np.ndarray:
    drawn = np.ones(model.count, bool)
    return plan_recipes(model.evaluate, model.inputs, drawn, (), blind_share=0)[
        : DRAWS * model.count
    ]


def drawn_parameters(runner: Runner, coding: CurveCoding, X: np.ndarray) -> np.ndarray:
    """As (designs, draws, parameters). They keep within the bounds."""
    model = coding.prepared()
    recipes = _recipes(model)
    count, rows, _ = X.shape
    data = Data([Block(X)], Block(np.ones((1, rows, 1))), (count,), rows)
    out = np.empty((count, len(recipes)))
    arguments = draw_parameters, coding.curve(), recipes, out
    for_each_resident(runner, data, *arguments, effort=_DRAW_EFFORT, spreads=False)
    return out.reshape(count, -1, model.count)


def _by_design(rows: Rows) -> Iterator[Designs]:
    curves, firsts, sizes = np.unique(rows.curves, return_index=True, return_counts=True)
    columns = np.column_stack([rows.X, np.sqrt(rows.weights_or_ones())])
    for size in np.unique(sizes).tolist():
        alike = np.flatnonzero(sizes == size)
        at = runs(firsts[alike], sizes[alike]).reshape(len(alike), size)
        at = np.take_along_axis(at, np.argsort(columns[at, 0], axis=1, kind="stable"), axis=1)
        tables = columns[at]
        as_bytes = tables.reshape(len(alike), -1).view(f"V{tables[0].nbytes}")[:, 0]
        _, examples, design = np.unique(as_bytes, return_index=True, return_inverse=True)
        most = max(_DRAWN_CELLS // (DRAWS * size), 1)
        for first in range(0, len(examples), most):
            own = np.flatnonzero((design >= first) & (design < first + most))
            table = tables[examples[first : first + most]]
            X = np.ascontiguousarray(table[..., :-1])
            yield Designs(
                X, table[..., -1], curves[alike[own]], design[own] - first, rows.y[at[own]]
            )


def for_each_design(
    statistics: Statistics,
    given: dict[str, Any],
    wanted: np.ndarray,
    work: Callable[[Runner, Designs], None],
) -> None:
    """For the curves in the mask, which is (fits, groups). `given` has X, y and what goes with
    them, unless the fit has kept its rows.
    """
    data, places = fitted_rows(statistics, **given)
    runner = statistics.runner()
    groups = wanted.shape[1]
    fits = np.flatnonzero(wanted.any(axis=1))
    size = max(_CHUNK_CELLS // int(data.lengths().max(initial=1) or 1), 1)
    chunks = [fits[first : first + size] for first in range(0, len(fits), size)]

    @np.errstate(all="ignore")
    def work_on(chunk: np.ndarray) -> None:
        rows = Rows.of(gather(data, places[chunk]), groups)
        owners, group = np.divmod(rows.curves, groups)
        rows = rows._replace(curves=chunk[owners] * groups + group)
        _check_rows(statistics, rows, chunk, owners)
        batches = list(_by_design(rows.take(wanted.ravel()[rows.curves])))
        inner = runner.within_task(len(chunks) == 1)
        inner.map(
            functools.partial(np.errstate(all="ignore")(work), inner.within_task(False)), batches
        )

    runner.map(work_on, chunks)


def _check_rows(statistics: Statistics, rows: Rows, fits: np.ndarray, owners: np.ndarray) -> None:
    was_fitted = ~np.isnan(cast(Any, statistics).curves.tables.coef[rows.curves, 0])
    squares = np.bincount(owners, rows.weights_or_ones() * rows.y**2 * was_fitted, len(fits))
    expected = statistics.response_norm[fits] ** 2
    if (np.abs(squares - expected) > _SAME_SQUARES * expected).any():
        raise NoRowsError(
            "These are not the rows that were fitted; pass the same X=, y= and any weights."
        )
