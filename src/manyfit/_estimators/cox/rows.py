"""A tile's rows, in the order of their times and in the basis that least squares has left."""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Mask, no_lanes, where
from ..._jit.views import (
    Arena,
    IntegerVector,
    Ints,
    Matrix,
    Vector,
    columns_of,
    fill,
    new_integers,
    new_matrix,
    submatrix,
)
from ..._kernels.batch.moments import pack_weighed
from ..._kernels.batch.pack import Tile
from ..._kernels.batch.problems import BLOCK, Batch, Problems, anywhere
from ..._kernels.inference.evaluate import centre_rows, whiten_rows
from ..._kernels.inference.model import Model
from ..._kernels.math.elementary import INF
from .ordering import Keys, Positions, Sorter, find_order, gather, new_sorter, take_order
from .risk_sets import ENTRY, EVENT, FURTHER, OFFSET, STRATUM, TIME, WEIGHT

NO_COLUMN = -1


class Layout(NamedTuple):
    columns: Ints  # for each row of `RiskSets.given`, its column of a tile, or NO_COLUMN
    order: Ints  # of the rows, if all fits share it


class Loader(NamedTuple):
    cells: Matrix  # a spare row, the given columns and the basis. Ordering moves each up by one
    whitened: Matrix
    sources: IntegerVector
    sorter: Sorter


@inlined
def new_loader(
    arena: Arena, layout: Layout, regressors: int, capacity: int, spread: bool
) -> Loader:
    return Loader(
        new_matrix(arena, 1 + layout.columns.size + regressors, capacity),
        new_matrix(arena, regressors + 1, BLOCK),
        new_integers(arena, capacity),
        new_sorter(arena, capacity, spread),
    )


@inlined
def _copy_keys(layout: Layout, tile: Tile, target: Matrix) -> Mask:
    """The order must not depend on the regressors, so a row with a gap in those keeps its place.

    One that has no time goes last. Returns where a row's event or entry is out of range.
    """
    values = tile.values
    columns = layout.columns
    invalid = no_lanes()
    for i in range(target.width):
        time = values[columns[TIME], i]
        event = values[columns[EVENT], i]
        has_time = abs(time) < INF
        stratum = values[columns[STRATUM], i] if columns[STRATUM] != NO_COLUMN else 0.0 * time
        is_wrong = (event != 0.0) & (event != 1.0)
        target[TIME, i] = where(has_time, time, 0.0)
        target[EVENT, i] = where(has_time & (event == 1.0), 1.0, 0.0)
        target[STRATUM, i] = where(has_time, stratum, INF)
        if columns[ENTRY] != NO_COLUMN:
            entry = values[columns[ENTRY], i]
            is_at_risk = (entry < time) & (entry > -INF)
            is_wrong |= ~is_at_risk & ((entry != time) | (event != 0.0))
            target[WEIGHT, i] = where(is_at_risk, target[WEIGHT, i], 0.0)
            target[ENTRY, i] = where(has_time & is_at_risk, entry, target[TIME, i])
        invalid |= is_wrong & (values[0, i] != 0.0)
    return invalid


@inlined
def _copy_present(source: Vector, weights: Vector, usable: Mask, target: Vector) -> None:
    for i in range(target.size):
        target[i] = where(usable & (weights[i] != 0.0), source[i], 0.0)


@inlined
def _copy_block(
    layout: Layout, model: Model, failed: Mask, tile: Tile, loader: Loader, target: Matrix
) -> Mask:
    """The block is in the tile. Returns where it has a value out of range."""
    terms = model.coef.size
    values = submatrix(tile.values, 0, terms + 1, target.width)
    weights = target[WEIGHT]
    _copy_present(values[0], values[0], ~failed, weights)
    invalid = _copy_keys(layout, tile, target)
    for j in range(OFFSET, layout.columns.size):
        if layout.columns[j] != NO_COLUMN:
            _copy_present(tile.values[layout.columns[j]], weights, ~failed, target[j])
    for i in range(target.width if layout.columns[OFFSET] != NO_COLUMN else 0):
        invalid |= abs(target[OFFSET, i]) == INF
    centre_rows(tile, model, values, False, loader.whitened[0])
    whiten_rows(model.inverse, values, loader.whitened)
    for j in range(1, terms):
        column = target[layout.columns.size + j - 1]
        _copy_present(loader.whitened[j], weights, model.inverse[j, j] > 0.0, column)
    return invalid


@inlined
def _put_in_order(layout: Layout, batch: Batch, loader: Loader, cells: Matrix) -> None:
    given = Positions(batch.longest, batch.height, batch.spread)
    if layout.order.size:
        take_order(layout.order, given, cells.width, loader.sorter, loader.sources)
    else:
        for i in range(cells.width):
            cells[0, i] = -cells[1 + TIME, i]
        keys = Keys(cells[1 + STRATUM], cells[0], cells[1 + EVENT])
        find_order(keys, given, loader.sorter, loader.sources)
    for j in range(cells.size - 1):
        if j <= STRATUM or j >= FURTHER or layout.columns[j] != NO_COLUMN:
            gather(loader.sources, cells[j + 1], INF if j == STRATUM else 0.0, cells[j])
        else:
            fill(cells[j], 0.0)


@kernel
def load_rows_in_order(
    problems: Problems,
    batch: Batch,
    layout: Layout,
    model: Model,
    failed: Mask,
    tile: Tile,
    loader: Loader,
) -> tuple[Matrix, Matrix, Mask]:
    """Returns the given columns, the basis without its constant, and the fits that are invalid."""
    room = submatrix(loader.cells, 1, loader.cells.size, loader.cells.width)
    invalid = no_lanes()
    filled = 0
    for block in range(batch.blocks):
        rows = pack_weighed(problems, batch, block, tile).width
        target = columns_of(room, filled, filled + rows)
        invalid |= _copy_block(layout, model, failed, tile, loader, target)
        filled += rows
    if problems.stop[0]:
        filled = 0
    cells = columns_of(loader.cells, 0, filled)
    if filled:
        _put_in_order(layout, batch, loader, cells)
    given = submatrix(cells, 0, layout.columns.size, filled)
    basis = submatrix(cells, layout.columns.size, cells.size - 1, filled)
    return given, basis, anywhere(batch, invalid)
