"""Takes the covariates out of predictors, and out of their products with an exposure."""

from typing import NamedTuple

from ..._jit.decorators import entry, inlined
from ..._jit.lanes import WIDTH, Lanes, fma, lane_numbers, splat, where
from ..._jit.lookahead import new_lookahead
from ..._jit.memory import load_lanes, put_floats
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Floats,
    Matrix,
    Table,
    Vector,
    fill,
    new_matrix,
    overdrawn,
    part,
    vector_at,
)
from ..._kernels.inference.reference import joint_df
from ..._kernels.linalg.products import add_design_products
from ..._kernels.math.elementary import NAN
from ..._kernels.ols.cholesky import LEAST_SUM, MIN_RESIDUAL_SHARE, MOST_SUM

_LANE_BYTES = 8 * WIDTH


class Covariates(NamedTuple):
    """Of the usable rows."""

    design: Table  # the roots of the weights, and then the orthonormal covariates
    rows: Table  # those covariates, transposed
    leverages: Floats
    exposure: Floats
    intercept: bool


class _Squares(NamedTuple):
    """Of two columns, and between them."""

    first: Lanes
    crossed: Lanes
    second: Lanes


@inlined
def _no_squares() -> _Squares:
    return _Squares(splat(0.0), splat(0.0), splat(0.0))


@inlined
def _added(sums: _Squares, x: Lanes, xe: Lanes) -> _Squares:
    return _Squares(fma(x, x, sums.first), fma(x, xe, sums.crossed), fma(xe, xe, sums.second))


@inlined
def _read(G: Table, first: int, origin: Lanes, given: Covariates, columns: Matrix) -> _Squares:
    """Moving the origin adds only a constant and a multiple of e, which are covariates."""
    sums = _no_squares()
    for i in range(G.size):
        x = columns[0, i] = (load_lanes(G[i].address + 8 * first) - origin) * given.design[0, i]
        xe = columns[1, i] = x * given.exposure[i]
        sums = _added(sums, x, xe)
    return sums


@inlined
def _subtract(given: Covariates, columns: Matrix, along: Matrix, x: Vector, xe: Vector) -> _Squares:
    sums = _no_squares()
    for i in range(x.size):
        row = given.rows[i]
        main = columns[0, i]
        product = columns[1, i]
        for j in range(row.size):
            main = fma(along[0, j + 1], -row[j], main)
            product = fma(along[1, j + 1], -row[j], product)
        x[i] = main
        xe[i] = product
        sums = _added(sums, main, product)
    return sums


@inlined
def _df_of_whole_sandwich(given: Covariates, x: Vector, xe: Vector, left: _Squares) -> Lanes:
    """From the rows' leverages in the whole model."""
    slope = left.crossed / left.first
    per_first = 1.0 / left.first
    per_second = 1.0 / (left.second - slope * left.crossed)
    squares = splat(0.0)
    for i in range(x.size):
        rest = fma(-slope, x[i], xe[i])
        leverage = fma(x[i] * x[i], per_first, fma(rest * rest, per_second, given.leverages[i]))
        squares = fma(leverage, leverage, squares)
    return joint_df(2.0 * squares, given.rows.width + 2.0, float(x.size))


@entry
def partial_out(
    arena: Arena, G: Table, given: Covariates, noise: float, out: int, df_joint: Floats
) -> int:
    """G has whole vectors of predictors. For each vector in turn, the address `out` gets what is
    left of the predictors and then of their products, as (rows, lanes).

    A predictor's `df_joint` is NaN if either column is in doubt, as in `multiply_predictors`.
    """
    rows = G.size
    columns = new_matrix(arena, 2, rows)
    along = new_matrix(arena, 2, given.design.size + 1)
    ahead = new_lookahead(arena, rows)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    weight = 0.0
    for i in range(rows):
        weight += given.design[0, i] * given.design[0, i]
    for first in range(0, G.width, WIDTH):
        origin = load_lanes(G[0].address + 8 * first) if given.intercept else splat(0.0)
        total = _read(G, first, origin, given, columns)
        fill(along[0], 0.0)
        fill(along[1], 0.0)
        add_design_products(columns, given.design, part(along[0], 0, 0), along, ahead)
        start = out + 2 * rows * _LANE_BYTES * (first // WIDTH)
        x = vector_at(start, rows)
        xe = vector_at(start + rows * _LANE_BYTES, rows)
        left = _subtract(given, columns, along, x, xe)

        last_pivot = left.second - left.crossed / left.first * left.crossed
        share = fma(weight * origin, origin, total.first) / total.first * noise + MIN_RESIDUAL_SHARE
        sound = (left.first > share * total.first) & (last_pivot > share * total.second)
        sound &= (left.first > LEAST_SUM) & (last_pivot > LEAST_SUM)
        sound &= total.first + total.second < MOST_SUM
        df = _df_of_whole_sandwich(given, x, xe, left)
        put_floats(df_joint, first + lane_numbers(), where(sound, df, NAN))
    return 0
