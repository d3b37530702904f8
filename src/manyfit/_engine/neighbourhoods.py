"""Fits on rows weighed by age or distance, gathered into stacks."""

import math
from collections.abc import Callable

import numpy as np

from .data import NO_INTS, Block, Data
from .tables import Tables, concatenate
from .windows import Windows

_GATHERED_CELLS = 1 << 20


def _gather(data: Data, axis: int, rows: np.ndarray, kernel: np.ndarray) -> Data:
    """A stack of neighbourhoods, with the kernel weights as its last extra column."""

    def take(array: np.ndarray) -> np.ndarray:
        taken = np.take(array.squeeze(axis), rows, axis=-2)
        return np.moveaxis(taken, -3, axis)

    stack = data.map(lambda block: block.map(take))
    shaped = Block(
        kernel.reshape((1,) * axis + (len(rows),) + (1,) * (len(data.axes) - axis - 1) + (-1, 1))
    )
    with np.errstate(invalid="ignore"):
        weights = (
            shaped
            if stack.weights is None
            else Block(np.where(shaped.values > 0, stack.weights.floats() * shaped.values, 0))
        )
    axes = (*data.axes[:axis], len(rows), *data.axes[axis + 1 :])
    return stack.replace(
        axes=axes,
        rows=rows.shape[1],
        starts=None,
        stops=None,
        weights=weights,
        extras=(*stack.extras, shaped),
    )


def on_neighbourhoods(
    data: Data,
    axis: int,
    windows: Windows,
    solve: Callable[[Data, np.ndarray], Tables],
    chosen: np.ndarray | None = None,
) -> Tables:
    """Fit these results or all from their gathered rows. `solve` also gets the fits' numbers."""
    ends = windows.by_result(np.arange(len(windows.starts)))
    chosen = np.arange(len(ends)) if chosen is None else chosen
    find = windows.neighbours or windows.decayed
    grid = np.arange(math.prod(data.axes[:axis]))[:, None, None] * len(ends)
    parts: list[Tables] = []
    numbers, first, step = [], 0, 8
    while first < len(chosen) or not parts:
        places = chosen[first : first + step]
        rows, kernel = find(ends[places])
        numbers.append(((grid + places[:, None]) * data.repeats + np.arange(data.repeats)).ravel())
        stack = (
            _gather(data, axis, rows, kernel)
            if len(places)
            else data.with_ranges_along(axis, NO_INTS, NO_INTS)
        )
        parts.append(solve(stack, numbers[-1]))
        cells = rows.shape[1] * (data.width + 3) * max(grid.size * data.repeats, 1)
        first, step = first + step, max(min(_GATHERED_CELLS // cells, 2 * step), 1)
    tables = concatenate(parts)
    return tables.take(np.argsort(np.concatenate(numbers))) if grid.size > 1 else tables
