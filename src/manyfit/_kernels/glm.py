"""Generalised linear models: the dispersion, and the statistics of the finished fit."""

from .elementary import INF, NAN, exp, log
from .families import (
    BINOMIAL,
    GAUSSIAN,
    IDENTITY,
    LOG,
    NEGATIVE_BINOMIAL,
    POISSON,
    Family,
    has_free_scale,
    inverse_link,
    is_canonical,
    rough_link,
    saturated,
    variance,
)
from .glm_start import choose_start, first_step, null_model, survey_response
from .iterate import ETA, LOG_Y, ROOT, STATES, Method, Progress, descend, new_steps, weigh
from .jit import entry, kernel
from .lanes import (
    Lanes,
    Mask,
    any_lane,
    choose,
    fma,
    maximum,
    minimum,
    splat,
    sqrt,
    to_float,
    where,
)
from .likelihood import new_poisson_table, size_derivatives
from .model import new_plain_model
from .problems import Problems, Work, batch_size, locate
from .resident import (
    EXTRA,
    RESPONSE,
    WEIGHT,
    Resident,
    close_fits,
    combine,
    factor_weighted,
    load_resident,
    new_resident,
    new_solver,
    open_fits,
    over_rows,
    rebase,
)
from .results import (
    FAILED,
    INVALID_DATA,
    NOBS,
    NOT_CONVERGED,
    PERFECT_FIT,
    POSTPONED,
    RANK_SHIFT,
    SEPARATED,
    Results,
)
from .results import RESIDUAL as RESIDUAL_NORM
from .views import (
    ARENA_TOO_SMALL,
    Arena,
    Floats,
    Table,
    Vector,
    cells,
    dot,
    fill,
    new_vector,
    overdrawn,
)

STATISTICS = (
    "error_scale",
    "deviance",
    "null_deviance",
    "loglik",
    "dispersion",
    "iterations",
    "response_checksum",
)
_SCALE, _DEVIANCE, _NULL_DEVIANCE, _LOGLIK, _DISPERSION, _ITERATIONS, _CHECKSUM, _STATISTICS = (
    range(8)
)
_TOLERANCE = 1e-14  # on Newton's decrement: steps under 1e-7 standard errors end the iteration
_MOST_LOG_ERROR = 1e3  # a log mean this uncertain is on its way to −∞
_LEAST_DISPERSION = 1e-7  # below it the negative binomial is the Poisson, and its score is noise


@kernel
def _update_dispersion(family: Family, rows: Resident, dispersion: Lanes) -> Lanes:
    """From zero a moment estimate, and from there one Newton step in its logarithm."""
    data, size = rows.data, 1.0 / maximum(dispersion, _LEAST_DISPERSION)
    first, second, excess, squares = splat(0.0), splat(0.0), splat(0.0), splat(0.0)
    for i in range(data.width):
        weight, y = data[WEIGHT, i], data[RESPONSE, i]
        mean = where(weight != 0.0, inverse_link(family.link, data[ETA, i]).value, 1.0)
        slope, bend = size_derivatives(y, mean, size)
        first, second = fma(weight, slope, first), fma(weight, bend, second)
        excess = fma(weight, (y - mean) * (y - mean) - y, excess)
        squares = fma(weight * mean, mean, squares)
    slope = over_rows(rows, first) * size
    bend = fma(over_rows(rows, second) * size, size, slope)
    change = minimum(
        maximum(where(bend < 0.0, slope / bend, where(slope > 0.0, -2.0, 2.0)), -2.0), 2.0
    )
    moved = where(
        dispersion > 0.0,
        dispersion * exp(change),
        over_rows(rows, excess) / over_rows(rows, squares),
    )
    return where(moved > _LEAST_DISPERSION, moved, 0.0)


@kernel
def _describe(
    family: Family,
    rows: Resident,
    count: Lanes,
    spare: Lanes,
    deviance: Lanes,
    noise: Lanes,
    dispersion: Lanes,
    table: Floats,
    out: Vector,
) -> Mask:
    """Fill the statistics that need the rows. Returns where the fit is perfect."""
    data, kind, pearson = rows.data, family.family, splat(0.0)
    free = has_free_scale(kind)
    for i in range(data.width if free else 0):
        mean = inverse_link(family.link, data[ETA, i])
        residual = data[RESPONSE, i] - mean.value
        pearson += where(
            data[WEIGHT, i] != 0.0,
            data[WEIGHT, i] * residual * residual / variance(kind, mean, 0.0)[0],
            0.0,
        )
    pearson = over_rows(rows, pearson)
    perfect = (pearson <= noise * noise) & (spare > 0.0) & free
    scale = where(perfect, 0.0, pearson / spare) if free else splat(1.0)
    out[_SCALE] = where(spare > 0.0, sqrt(scale), NAN)
    out[_DISPERSION] = dispersion if kind == NEGATIVE_BINOMIAL else scale
    if kind == GAUSSIAN and family.link == IDENTITY:
        scale = deviance / count
    loglik, checksum = splat(0.0), splat(0.0)
    for i in range(data.width):
        weight, y = data[WEIGHT, i], data[RESPONSE, i]
        loglik += where(
            weight != 0.0, saturated(kind, y, weight, scale if free else dispersion, table), 0.0
        )
        checksum = fma(weight, abs(y) + y * y + abs(data[EXTRA, i]), checksum)
    out[_LOGLIK] = where(perfect, INF, over_rows(rows, loglik) - 0.5 * deviance / scale)
    out[_DEVIANCE], out[_CHECKSUM] = deviance, over_rows(rows, checksum)
    return perfect


@entry
def fit_glm(
    arena: Arena,
    problems: Problems,
    work: Work,
    capacity: int,
    method: Method,
    results: Results,
    statistics: Table,
) -> int:
    """Continues from least squares."""
    terms = problems.regressors + 1
    family, given = method.family, method.tuning
    has_offset = problems.columns > problems.regressors + 2
    room = new_resident(arena, terms, STATES, capacity, work.spread)
    solver = new_solver(arena, problems)
    model = new_plain_model(arena, terms)
    steps = new_steps(arena, terms)
    coef = new_vector(arena, terms)
    out, solution = new_vector(arena, _STATISTICS), solver.solution
    table = new_poisson_table(arena, family.family == POISSON)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    seen = 0
    for position in range(work.first, work.stop, batch_size(work)):
        batch = locate(problems, work, position, solver.tile.places)
        flags = open_fits(results, batch.fits, model, solution) & ~(PERFECT_FIT | POSTPONED)
        rows = load_resident(problems, batch, model, (flags & FAILED) != 0, solver, room)
        count = solution.summary[NOBS]
        for i in range(rows.data.width if family.link == LOG else 0):
            rows.data[LOG_Y, i] = log(rows.data[RESPONSE, i])
        weight, mean, offset, invalid = survey_response(family.family, rows)
        flags |= choose(invalid, INVALID_DATA, 0)
        live, dispersion = (flags & FAILED) == 0, splat(max(given, 0.0))
        inside = where(
            mean > 0.0, where((mean < 1.0) | (family.family != BINOMIAL), mean, 0.99), 0.01
        )
        flat = rough_link(family.link, mean if family.link == IDENTITY else inside)
        level, null = null_model(
            problems, method, rows, model, solver, mean, flat - offset, dispersion, live, steps
        )
        choose_start(method, rows, has_offset, flat, level, dispersion, coef, steps[2])
        unit = where(null > 0.0, null, 0.0) / count
        unit = unit if has_free_scale(family.family) else minimum(unit, weight / count)
        stepped = (
            live
            & (mean == inside)
            & (is_canonical(family) and problems.intercept and not has_offset)
        )
        first_step(family.link, rows, weight, mean, stepped, coef, steps[0])
        state = Progress(splat(NAN), dispersion, splat(0.0), flags)
        bound = where(stepped, null * (1 + 1e-9), INF)
        active, total_steps = live, where(stepped, 1.0, 0.0)
        for _ in range(method.max_iter):
            start = Progress(bound, dispersion, splat(0.0), state.flags)
            end = descend(
                problems,
                method,
                rows,
                model,
                solver,
                count,
                _TOLERANCE * unit,
                active,
                start,
                coef,
                steps,
            )
            state = Progress(
                where(active, end.loss, state.loss), dispersion, end.iterations, end.flags
            )
            total_steps += end.iterations
            active &= ((state.flags & (NOT_CONVERGED | SEPARATED | POSTPONED)) == 0) & (given < 0.0)
            if not any_lane(active):
                break
            moved = _update_dispersion(family, rows, dispersion)
            active &= ~(abs(moved - dispersion) <= 1e-8 * dispersion + 1e-12)
            dispersion = where(active, moved, dispersion)
        flags = state.flags | choose(active, NOT_CONVERGED, 0)
        unsure = (flags & (NOT_CONVERGED | SEPARATED)) != 0
        for j in range(terms):
            coef[j] += where(unsure, 0.0, steps[0, j])
        if given < 0.0:
            null = null_model(
                problems, method, rows, model, solver, mean, level, dispersion, live, steps
            )[1]
        noise = splat(0.0)
        if not is_canonical(family):
            combine(rows, coef, rows.data[EXTRA], rows.data[ETA])
            deviance, size = weigh(method, rows, dispersion, True)
            factor_weighted(rows, rows.data[ROOT], model, live, solver)
            state, noise = Progress(deviance, dispersion, total_steps, flags), 1e-15 * sqrt(size)
        perfect = (
            _describe(
                family,
                rows,
                count,
                count - to_float(flags >> RANK_SHIFT),
                state.loss,
                noise,
                dispersion,
                table,
                out,
            )
            & ~unsure
        )
        if family.family == GAUSSIAN and family.link == LOG:
            spread = dot(cells(solver.inverse), cells(solver.inverse), cells(solver.inverse).size)
            ran_off = ~unsure & (spread * out[_DISPERSION] > _MOST_LOG_ERROR**2 * weight)
            flags, unsure = flags | choose(ran_off, SEPARATED, 0), unsure | ran_off
        out[_SCALE] = where(unsure, NAN, out[_SCALE])
        out[_NULL_DEVIANCE] = null
        out[_ITERATIONS] = total_steps
        out[_LOGLIK] = where((flags & NOT_CONVERGED) != 0, NAN, out[_LOGLIK])
        solution.summary[RESIDUAL_NORM] = -noise
        fill(model.coef, 0.0)
        rebase(model, solver, True, coef, out[_SCALE])
        seen |= close_fits(
            results,
            batch.fits,
            model,
            flags | choose(perfect, PERFECT_FIT, 0),
            solution,
            out,
            statistics,
        )
    return seen
