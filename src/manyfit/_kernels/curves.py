"""Entry points for nonlinear curves: fitting them, and applying them to rows."""

from .curve_model import (
    PLACE,
    RESPONSE,
    ROOT,
    Curve,
    Points,
    differentiate,
    evaluate,
    load_points,
    new_points,
)
from .elementary import NAN, log
from .jit import entry, inlined
from .lanes import WIDTH, Lanes, Mask, choose, fma, greatest, maximum, splat, sqrt, to_float, where
from .marquardt import NOISE, State, minimise, new_state
from .memory import load_rows, take_ints
from .model import new_plain_model
from .problems import Problems, Work, locate
from .qr import column_norm
from .resident import close_fits, from_origin
from .results import (
    CENTRED,
    EXPLAINED,
    INVALID_DATA,
    LOG_WEIGHTS,
    NO_RESIDUAL_DF,
    NOBS,
    NOT_CONVERGED,
    PERFECT_FIT,
    RANK_SHIFT,
    RESIDUAL,
    TOO_FEW_ROWS,
    Results,
    Solution,
    new_solution,
)
from .triangular import invert_row
from .views import (
    ARENA_TOO_SMALL,
    Arena,
    Ints,
    Table,
    as_floats,
    cells,
    dot,
    fill,
    new_vector,
    overdrawn,
    part,
    submatrix,
)

STATISTICS = ("error_scale", "r2", "iterations", "response_norm")
_MOST_CONDITION = 1e9  # beyond it a differenced Jacobian cannot be told from a singular one


@inlined
def _invert(state: State, solution: Solution) -> Mask:
    """T, after an empty place for the intercept. Returns where the Jacobian has full rank."""
    count, lower, inflation = state.step.size, state.lower, splat(0.0)
    fill(cells(solution.inverse), 0.0)
    for k in range(count):
        state.scales[k], solution.coef[k + 1] = column_norm(lower, k), state.parameters[k]
        lower[k, k] = 1.0 / lower[k, k]
        row = part(solution.inverse[k + 1], 1, k + 2)
        invert_row(lower, k, lower[k, k], row)
        for j in range(k + 1):
            inflation = fma(row[j] * state.scales[j], row[j] * state.scales[j], inflation)
    return inflation < _MOST_CONDITION**2


@inlined
def _response_sums(points: Points, rows: int, weighted: bool) -> tuple[Lanes, Lanes, Lanes]:
    """The response's length, its sum of squares about the mean, and the log weights."""
    roots, y = points.data[ROOT], points.data[RESPONSE]
    mean, squares, tss, logs = splat(0.0), splat(0.0), splat(0.0), splat(0.0)
    for i in range(rows):
        mean = fma(roots[i] * roots[i], y[i], mean)
        squares = fma(roots[i] * y[i], roots[i] * y[i], squares)
        logs += where(roots[i] > 0.0, 2.0 * log(roots[i]), 0.0) if weighted else splat(0.0)
    mean /= dot(roots, roots, rows)
    for i in range(rows):
        tss = fma(roots[i] * (y[i] - mean), roots[i] * (y[i] - mean), tss)
    return sqrt(squares), tss, logs


@entry
def fit_curves(
    arena: Arena,
    problems: Problems,
    work: Work,
    capacity: int,
    curve: Curve,
    max_iter: int,
    results: Results,
    statistics: Table,
) -> int:
    """`results.coef` holds the starts. The work must not be spread."""
    count = results.coef.width
    points, state = new_points(arena, problems, count, capacity), new_state(arena, count, capacity)
    model = new_plain_model(arena, count + 1)
    solution = new_solution(arena, count + 1)
    out = new_vector(arena, len(STATISTICS))
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    fill(model.origin, 0.0)
    fill(solution.constant, 0.0)
    seen, summary = 0, solution.summary
    for position in range(work.first, work.stop, WIDTH):
        batch = locate(problems, work, position, points.tile.places)
        counts, invalid = load_points(problems, batch, points)
        flags = choose(
            invalid, INVALID_DATA, choose(counts < max(problems.min_obs, count), TOO_FEW_ROWS, 0)
        )
        rows, spare = greatest(counts), to_float(counts) - count
        size, tss, summary[LOG_WEIGHTS] = _response_sums(points, rows, problems.weighted)
        load_rows(results.coef, batch.fits, 0, state.parameters)
        fill(state.scales, 0.0)
        fill(cells(state.lower), 0.0)
        for k in range(count):
            state.sizes[k] = state.typical[k] = where(
                state.parameters[k] != 0.0, abs(state.parameters[k]), 1.0
            )
        rss, out[2], converged = minimise(
            problems, curve, points, rows, size, max_iter, flags == 0, state
        )
        converged &= _invert(state, solution)
        exact = converged & (sqrt(rss) <= 2.0 * NOISE * size)
        rss = where(exact, 0.0, rss)
        out[0] = where(converged & (spare > 0.0), sqrt(rss / spare), NAN)
        out[1] = where(tss > 0.0, 1.0 - rss / tss, NAN)
        out[3] = size
        summary[NOBS], summary[EXPLAINED] = to_float(counts), sqrt(maximum(tss - rss, 0.0))
        summary[RESIDUAL] = where(exact & (spare > 0.0), -2.0 * NOISE * size, sqrt(rss))
        solution.coef[0] = 0.0
        from_origin(model, out[0], model.coef, solution)
        flags |= choose(
            converged,
            choose(spare == 0.0, NO_RESIDUAL_DF, choose(exact, PERFECT_FIT, 0)),
            NOT_CONVERGED,
        )
        seen |= close_fits(
            results,
            batch.fits,
            model,
            flags | CENTRED | (count << RANK_SHIFT),
            solution,
            out,
            statistics,
        )
    return seen


@entry
def apply_curves(
    arena: Arena,
    problems: Problems,
    work: Work,
    capacity: int,
    curve: Curve,
    coef: Table,
    models: Ints,
    lines: Ints,
    out: Table,
) -> int:
    """Each problem's line of `out`, which starts as NaN, gets the values of its model and, if it
    has room, their derivatives.
    """
    count, wanted = coef.width, out.width // problems.rows
    points, state = new_points(arena, problems, count, capacity), new_state(arena, count, capacity)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    for position in range(work.first, work.stop, WIDTH):
        batch = locate(problems, work, position, points.tile.places)
        rows = greatest(load_points(problems, batch, points)[0])
        fits = take_ints(models, batch.fits)
        load_rows(coef, maximum(fits, 0), 0, state.parameters)
        active = (fits >= 0) & (state.parameters[0] == state.parameters[0])
        fitted = part(state.fitted[0], 0, rows)
        evaluate(curve, points, state.parameters, active, fitted)
        if wanted > 1:
            for k in range(count):
                state.sizes[k] = where(state.parameters[k] != 0.0, abs(state.parameters[k]), 1.0)
            differentiate(
                curve,
                points,
                state.parameters,
                fitted,
                state.sizes,
                active,
                active,
                submatrix(state.columns, 0, count, rows),
            )
        for lane in range(WIDTH):
            for k in range(wanted):
                source = as_floats(state.columns[k - 1] if k else fitted)
                for i in range(points.counts[lane] if active[lane] else 0):
                    place = int(as_floats(points.data[PLACE])[i * WIDTH + lane])
                    out[lines[batch.fits[lane]], k * problems.rows + batch.start[lane] + place] = (
                        source[i * WIDTH + lane]
                    )
    return 0
