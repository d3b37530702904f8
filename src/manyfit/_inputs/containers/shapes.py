"""The rules for shapes: X is (*batch, n, p) and y is (*batch, n, *responses)."""

from typing import Any, NamedTuple

import numpy as np

from ..._engine.data import Block
from .frames import check_indexes, is_frame, is_tabular, wrap
from .source import Source, read_block


class Shapes(NamedTuple):
    batch: tuple[int, ...]
    rows: int
    responses: tuple[int, ...]

    def rows_last(self, block: Block) -> Block:
        """From (*batch, n, *responses) to the engine's (*batch, *responses, n, 1)."""
        if self.responses:
            block = block.map(lambda array: np.moveaxis(array, len(self.batch), -1))
        return block.at((..., None))

    def broadcast_with(self, block: Block) -> "Shapes":
        """Batch axes of length 1 take the lengths that the block has."""
        given = block.values.shape[:-1][: len(self.batch)]
        joint = broadcast(self.batch, given) if len(given) == len(self.batch) else None
        return self._replace(batch=joint) if joint else self

    def beside_responses(self, block: Block) -> Block:
        """From (*batch, n, p) to the engine's (*batch, *responses, n, p)."""
        if not self.responses:
            return block
        return block.at((..., *[None] * len(self.responses), slice(None), slice(None)))


def broadcast(first: tuple, second: tuple) -> tuple | None:
    if first == second:
        return first
    if any(a != b and 1 not in (a, b) for a, b in zip(first, second, strict=True)):
        return None
    return tuple(b if a == 1 else a for a, b in zip(first, second, strict=True))


def design_shape(source: Source) -> tuple[tuple[int, ...], int]:
    """The regressors' batch and rows."""
    shape = source.regressors[0].values.shape
    batch = shape[:-2]
    for block in source.regressors[1:]:
        batch = np.broadcast_shapes(batch, block.values.shape[:-2])
    return batch, shape[-2]


def _mismatch(source: Source, batch: tuple, rows: int, shape: tuple) -> ValueError:
    full = (*batch, rows, len(source.names))
    expected = (*batch, rows)
    rule = f"With X of shape {full}, y must be {expected} or ({', '.join(map(str, expected))}, k)"
    advice = "."
    if len(shape) == 2 and shape[::-1][: len(expected)] == expected:
        advice = "; did you mean y.T?"
    elif not batch and shape == full[1:]:
        advice = "; did you mean X.T?"
    axis = len(batch) if len(shape) > 1 else 0
    if len(shape) > axis and shape[axis] != rows:
        return ValueError(f"y has {shape[axis]} rows but X has {rows}. {rule}{advice}")
    return ValueError(f"y has shape {shape}. {rule}{advice}")


def match_response(source: Source) -> tuple[Shapes, Block]:
    """The batch's shapes, and the response as (*batch, n, *responses)."""
    assert source.response is not None
    batch, rows = design_shape(source)
    response = source.response
    shape = response.values.shape
    axes = len(batch)
    if axes and shape == (rows,):
        return Shapes(batch, rows, ()), response.at((None,) * axes)
    joint = broadcast(batch, shape[:axes]) if len(shape) > axes and shape[axes] == rows else None
    if joint is None:
        raise _mismatch(source, batch, rows, shape)
    return Shapes(joint, rows, shape[axes + 1 :]), response


def fit_rows(block: Block, name: str, shapes: Shapes) -> Block:
    """A number for all rows, or (n,), (*batch, n) or y's shape, in the engine's layout."""
    batch, rows, responses = shapes
    given = block.values.shape
    full = (*batch, rows, *responses)
    if len(given) <= 1:
        block = block.map(lambda array: array.reshape((1,) * len(batch) + (array.size,)))
    if block.values.ndim == len(batch) + 1:
        block = block.at((..., *[None] * len(responses)))
    shape = block.values.shape
    if (
        len(shape) != len(full)
        or broadcast(shape, full) != full
        or (given and shape[len(batch)] != rows)
    ):
        options = dict.fromkeys([(rows,), (*batch, rows), full])
        raise ValueError(f"{name} has shape {given}; it must be {' or '.join(map(str, options))}.")
    if not given:  # one number, which is repeated for each row
        repeated = (*shape[: len(batch)], rows, *shape[len(batch) + 1 :])
        block = block.map(lambda array: np.broadcast_to(array, repeated))
    return shapes.rows_last(block)


def resolve(source: Source, value: Any, name: str) -> Any:
    """An argument that goes with the rows, looked up if it is a name. Checks its index."""
    value = source.resolve(value, name)
    source.indexed.append((name, value))
    check_indexes(source.indexed)
    return value


def read_numbers(source: Source, value: Any, name: str, dated: bool = False) -> Block:
    """A `dated` argument may be dates, if the response is."""
    value = resolve(source, value, name)
    responses = source.responses
    if responses is not None and is_tabular(value) and is_frame(frame := wrap(value, name)):
        value = frame[list(responses)] if set(frame.columns) == set(responses) else value
    block = read_block(value, name, source.coding.time_unit)
    takes_dates = dated and source.response is not None and source.response.values.dtype.kind == "M"
    if block.values.dtype.kind == "M" and not takes_dates:
        raise TypeError(f"{name} holds dates, where numbers are needed.")
    return block


def read_rows(source: Source, value: Any, name: str, shapes: Shapes, dated: bool = False) -> Block:
    """A number for each row."""
    return fit_rows(read_numbers(source, value, name, dated), name, shapes)
