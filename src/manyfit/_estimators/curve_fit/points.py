"""A user's compiled model, called one lane at a time on that lane's usable rows."""

from typing import NamedTuple

from llvmlite import ir

from ..._jit.decorators import Builder, inlined, kernel, native
from ..._jit.lanes import (
    I64,
    WIDTH,
    Integers,
    Lanes,
    Mask,
    choose,
    fma,
    lane_numbers,
    maximum,
    minimum,
    splat,
    splat_int,
    where,
)
from ..._jit.views import (
    Arena,
    Ints,
    Matrix,
    Table,
    Vector,
    as_floats,
    as_row,
    dot,
    fill,
    new_ints,
    new_matrix,
    new_table,
    new_vector,
    part,
)
from ..._kernels.batch.moments import pack_weighed
from ..._kernels.batch.pack import Tile, new_tile
from ..._kernels.batch.problems import Batch, Problems

ROOT_WEIGHT, OBSERVED, PLACE, _FIELDS = range(4)


class Curve(NamedTuple):
    """Addresses of functions of (predictors, rows, parameters, output). `jacobian` may be 0."""

    function: int
    jacobian: int
    bounds: Table  # lower and upper
    linear: Ints  # 1 for the parameters that the model is jointly linear in


class Points(NamedTuple):
    """Each lane's usable rows, closed up."""

    tile: Tile
    counts: Ints
    predictors: Table  # a row per lane, holding (predictors, count)
    data: Matrix  # root weight, response and original place
    scalars: Table  # room for one lane's parameters, predictors and output
    trial: Vector
    behind: Vector


@native
def _call(builder: Builder, function: int, x: int, rows: int, parameters: int, out: int) -> None:
    kind = ir.FunctionType(
        ir.VoidType(), [ir.IntType(8).as_pointer(), I64, *[ir.IntType(8).as_pointer()] * 2]
    )
    x, parameters, out = (
        builder.inttoptr(address, kind.args[0]) for address in (x, parameters, out)
    )
    builder.call(builder.inttoptr(function, kind.as_pointer()), [x, rows, parameters, out])


@inlined
def new_points(arena: Arena, problems: Problems, parameters: int, capacity: int) -> Points:
    inputs = problems.regressors
    predictors = new_table(arena, WIDTH, inputs * capacity)
    scalars = new_table(arena, 3, max(inputs, parameters) * capacity)
    data, trial = new_matrix(arena, _FIELDS, capacity), new_vector(arena, parameters)
    return Points(
        new_tile(arena, problems),
        new_ints(arena, WIDTH),
        predictors,
        data,
        scalars,
        trial,
        new_vector(arena, capacity),
    )


@kernel
def load_points(problems: Problems, batch: Batch, points: Points) -> tuple[Integers, Mask]:
    """Returns each lane's rows, and where a value is infinite or a weight negative."""
    inputs = problems.regressors
    capacity = points.data.width
    counts = splat_int(0)
    invalid = batch.fits < 0
    for k in range(_FIELDS):
        fill(points.data[k], 0.0)
    for lane in range(WIDTH):
        points.counts[lane] = 0
    for block in range(batch.blocks):
        values = pack_weighed(problems, batch, block, points.tile)
        for i in range(values.width):
            invalid |= values[0, i] < 0.0
            for j in range(values.size):
                invalid |= (values[0, i] != 0.0) & (values[j, i] - values[j, i] != 0.0)
            for lane in range(WIDTH):
                cell, count = i * WIDTH + lane, points.counts[lane]
                if as_floats(values[0])[cell] > 0.0:
                    for j in range(inputs):
                        points.predictors[lane, j * capacity + count] = as_floats(values[j + 1])[
                            cell
                        ]
                    as_floats(points.data[ROOT_WEIGHT])[count * WIDTH + lane] = (
                        as_floats(values[0])[cell] ** 0.5
                    )
                    as_floats(points.data[OBSERVED])[count * WIDTH + lane] = as_floats(
                        values[inputs + 1]
                    )[cell]
                    as_floats(points.data[PLACE])[count * WIDTH + lane] = block * batch.height + i
                    points.counts[lane] = count + 1
    for lane in range(WIDTH):
        counts = choose(lane_numbers() == lane, points.counts[lane], counts)
    return counts, invalid


@kernel
def run_on_lanes(
    function: int, points: Points, parameters: Vector, active: Mask, outputs: Matrix
) -> None:
    """Fill the active lanes of each row of `outputs`.

    The model gets a copy of x, which it may change.
    """
    capacity = points.data.width
    (own, x, out) = (points.scalars[0], points.scalars[1], points.scalars[2])
    for lane in range(WIDTH):
        rows = points.counts[lane]
        if not active[lane] or not rows:
            continue
        for k in range(parameters.size):
            own[k] = as_floats(parameters)[k * WIDTH + lane]
        for j in range(points.predictors.width // capacity):
            for i in range(rows):
                x[j * rows + i] = points.predictors[lane, j * capacity + i]
        _call(function, x.address, rows, own.address, out.address)
        for k in range(outputs.size):
            target = as_floats(outputs[k])
            for i in range(rows):
                target[i * WIDTH + lane] = out[i * outputs.size + k]


@inlined
def evaluate(
    curve: Curve, points: Points, parameters: Vector, active: Mask, values: Vector
) -> None:
    run_on_lanes(curve.function, points, parameters, active, as_row(values))


@inlined
def weighed(points: Points, i: int, value: Lanes) -> Lanes:
    """Zero beyond a lane's rows, whatever the value."""
    return where(points.data[ROOT_WEIGHT, i] != 0.0, value * points.data[ROOT_WEIGHT, i], 0.0)


@inlined
def residual_squares(points: Points, fitted: Vector) -> Lanes:
    total = splat(0.0)
    for i in range(fitted.size):
        residual = weighed(points, i, points.data[OBSERVED, i] - fitted[i])
        total = fma(residual, residual, total)
    return total


@inlined
def weighted_mean(points: Points, values: Vector) -> Lanes:
    roots, total = points.data[ROOT_WEIGHT], splat(0.0)
    for i in range(values.size):
        total = fma(roots[i], weighed(points, i, values[i]), total)
    return total / dot(roots, roots, values.size)


@inlined
def response_squares(points: Points, rows: int) -> tuple[Lanes, Lanes]:
    """The response's sums of squares about zero and about its mean."""
    roots, y = points.data[ROOT_WEIGHT], part(points.data[OBSERVED], 0, rows)
    mean, squares, tss = weighted_mean(points, y), splat(0.0), splat(0.0)
    for i in range(rows):
        squares = fma(roots[i] * y[i], roots[i] * y[i], squares)
        tss = fma(roots[i] * (y[i] - mean), roots[i] * (y[i] - mean), tss)
    return squares, tss


@inlined
def clip(curve: Curve, k: int, value: Lanes) -> Lanes:
    return minimum(maximum(value, curve.bounds[0, k]), curve.bounds[1, k])
