"""A user's compiled model, called one lane at a time on that lane's usable rows."""

from typing import NamedTuple

from llvmlite import ir

from .jit import Builder, inlined, kernel, native
from .lanes import (
    I64,
    WIDTH,
    Integers,
    Mask,
    choose,
    lane_numbers,
    maximum,
    minimum,
    splat_int,
    where,
)
from .moments import pack_weighed
from .pack import Tile, new_tile
from .problems import Batch, Problems
from .views import (
    Arena,
    Ints,
    Matrix,
    Table,
    Vector,
    as_floats,
    as_row,
    copy,
    fill,
    new_ints,
    new_matrix,
    new_table,
    new_vector,
)

# The relative steps that balance truncation and rounding.
_FORWARD_STEP, _CENTRAL_STEP = 1.5e-8, 6e-6
ROOT, RESPONSE, PLACE, _FIELDS = range(4)


class Curve(NamedTuple):
    """Addresses of functions of (predictors, rows, parameters, output). `jacobian` may be 0."""

    function: int
    jacobian: int
    bounds: Table  # lower and upper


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
                    as_floats(points.data[ROOT])[count * WIDTH + lane] = (
                        as_floats(values[0])[cell] ** 0.5
                    )
                    as_floats(points.data[RESPONSE])[count * WIDTH + lane] = as_floats(
                        values[inputs + 1]
                    )[cell]
                    as_floats(points.data[PLACE])[count * WIDTH + lane] = block * batch.height + i
                    points.counts[lane] = count + 1
    for lane in range(WIDTH):
        counts = choose(lane_numbers() == lane, points.counts[lane], counts)
    return counts, invalid


@kernel
def _run(function: int, points: Points, parameters: Vector, active: Mask, outputs: Matrix) -> None:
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
    _run(curve.function, points, parameters, active, as_row(values))


@kernel
def differentiate(
    curve: Curve,
    points: Points,
    parameters: Vector,
    values: Vector,
    sizes: Vector,
    active: Mask,
    central: Mask,
    jacobian: Matrix,
) -> None:
    """`values` are the model's at the parameters. No difference steps outside the bounds."""
    if curve.jacobian:
        _run(curve.jacobian, points, parameters, active, jacobian)
        return
    copy(parameters, points.trial)
    for k in range(parameters.size):
        here, step = parameters[k], sizes[k] * where(central, _CENTRAL_STEP, _FORWARD_STEP)
        fits_both = (here - step >= curve.bounds[0, k]) & (here + step <= curve.bounds[1, k])
        step = where(central & ~fits_both, sizes[k] * _FORWARD_STEP, step)
        ahead = minimum(here + step, curve.bounds[1, k])
        ahead = where(ahead - here < 0.5 * step, maximum(here - step, curve.bounds[0, k]), ahead)
        behind = where(central & fits_both, here - step, here)
        points.trial[k] = ahead
        evaluate(curve, points, points.trial, active, jacobian[k])
        points.trial[k] = behind
        copy(values, points.behind)
        evaluate(curve, points, points.trial, active & central & fits_both, points.behind)
        points.trial[k], reciprocal = here, 1.0 / (ahead - behind)
        for i in range(jacobian.width):
            jacobian[k, i] = where(
                active, (jacobian[k, i] - points.behind[i]) * reciprocal, jacobian[k, i]
            )
