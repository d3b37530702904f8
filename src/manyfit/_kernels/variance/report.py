"""From the fit without effects to the search, and from its optimum to a mixed model's results."""

import math
from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import (
    WIDTH,
    Integers,
    Lanes,
    Mask,
    choose,
    fma,
    is_nan,
    maximum,
    minimum,
    no_lanes,
    splat,
    sqrt,
    to_float,
    where,
)
from ..._jit.views import (
    Arena,
    Ints,
    Matrix,
    Table,
    Triangle,
    Vector,
    cells,
    copy,
    dot,
    fill,
    new_ints,
    new_matrix,
    new_vector,
    part,
    rescale,
)
from ..batch.problems import Problems, lane_total
from ..batch.results import (
    BOUNDARY,
    COV_UNDEFINED,
    EXPLAINED,
    FAILED,
    INVALID_DATA,
    LOG_WEIGHTS,
    NO_RESIDUAL_DF,
    NOBS,
    NOT_CONVERGED,
    PERFECT_FIT,
    RANK_SHIFT,
    RESIDUAL_NORM,
    TOO_FEW_ROWS,
    Results,
)
from ..inference.model import bilinear, mark_columns, whiten_term
from ..linalg.triangular import eliminate, factor_independent, invert_row, solve_lower
from ..math.elementary import INF, NAN, log
from ..refit.resident import Solver, close_fits, open_fits, rebase, sized_solver
from .banerjee import SHARE_ROWS, find_shares
from .components import (
    FEWEST_LEVELS,
    NOISE_SHARE,
    RESIDUAL_UNIT,
    RESTRICTED,
    ROWS,
    ROWS_LESS_RANK,
    Components,
    counted_rows,
    largest_cell,
    residual_sd,
    set_root,
)
from .optimum import (
    BEST,
    BEST_BY_ML,
    BEST_PROPAGATED,
    SETTLED,
    TAKEN,
    Found,
    difference_step,
    on_edge,
    return_to_best,
)
from .satterthwaite import LEAST_DF, degrees_of_freedom, separate_changes
from .strata import StrataWork, as_strata, new_strata_work

# A fit's row of statistics has one place for each of the first names, and a run for each other.
REPORTED = (
    *("error_scale", "loglik", "loglik_ml", "icc", "iterations", "df_resid", "response_checksum"),
    *("loglik_in_basis", "loglik_propagated", "dispersion"),
    *("df_terms", "column_marks", "effect_cov", "variance_changes", "variance_moves"),
    *("shortfalls", "strata"),
)
SCALE, LOGLIK, LOGLIK_ML, ICC, STEPS_TAKEN, DF_RESID, CHECKSUM = range(7)
IN_BASIS, PROPAGATED, DISPERSION, PER_TERM = range(7, 11)
_LARGE = 27.0  # beyond this Λ, a flat criterion means that the residual variance is zero
_NO_NOISE = 3.6e10  # and beyond this the residuals are rounding
LARGEST_SD = 1e153  # whose square a float holds


class EffectRows(NamedTuple):
    """Each fit's rows of a level's number, its effect and that one's error."""

    values: Table
    starts: Ints
    sizes: Ints


class Report(NamedTuple):
    solver: Solver
    out: Vector  # the row of statistics
    square: Matrix  # workspace, as is the next
    vector: Vector
    counts: Ints  # of the effects written in each lane
    strata: StrataWork
    shares: Matrix  # of one contrast


@inlined
def new_report(arena: Arena, problems: Problems, parts: Components, width: int) -> Report:
    size = max(parts.products.size, parts.root.size)
    square = new_matrix(arena, size, size)
    vector = new_vector(arena, size)
    strata = new_strata_work(arena, parts)
    return Report(
        sized_solver(arena, problems, parts.products.size - 1),
        new_vector(arena, width),
        square,
        vector,
        new_ints(arena, WIDTH),
        strata,
        new_matrix(arena, SHARE_ROWS, strata.first_cells.size),
    )


@kernel
def open_components(start: Results, fits: Integers, parts: Components, report: Report) -> Integers:
    """Read the fits without effects. Returns their flags."""
    solution = report.solver.solution
    terms = parts.model.coef.size
    solution.summary[LOG_WEIGHTS] = 0.0
    fill(report.out, NAN)
    flags = open_fits(start, fits, parts.model, solution)
    parts.tallies[ROWS] = parts.tallies[NOISE_SHARE] = solution.summary[NOBS]
    parts.tallies[ROWS_LESS_RANK] = solution.summary[NOBS] - to_float(flags >> RANK_SHIFT)
    parts.tallies[RESIDUAL_UNIT] = 1.0
    first = PER_TERM + start.coef.width
    mark_columns(parts.model, parts.lower, part(report.out, first, first + terms - 1))
    for lane in range(WIDTH):
        report.counts[lane] = 0
    return flags


@kernel
def check_sum(spread: bool, weights: Vector, y: Vector, offsets: Vector) -> Lanes:
    """A number by which two fits can be seen to have the same rows. `offsets` may be empty."""
    total = splat(0.0)
    for i in range(weights.size):
        offset = abs(offsets[i]) if offsets.size else splat(0.0)
        total = fma(weights[i], abs(y[i]) + y[i] * y[i] + offset, total)
    return lane_total(spread, total)


@kernel
def scale_residuals(
    parts: Components, report: Report, flags: Integers, residuals: Vector
) -> Integers:
    """To a length of 1. Returns the flags, among which a perfect fit has nothing to search for."""
    norm = maximum(report.solver.solution.summary[RESIDUAL_NORM], 0.0)
    parts.tallies[RESIDUAL_UNIT] = norm
    rescale(where(norm > 0.0, 1.0 / norm, 0.0), residuals)
    return flags & ~NO_RESIDUAL_DF


@kernel
def judge_levels(parts: Components, flags: Integers, invalid: Mask, noisy: Mask) -> Integers:
    """Returns the flags. Where rows are `noisy`, a level needs two to show its effect."""
    fewest = splat(INF)
    most = splat(0.0)
    for j in range(parts.levels.size):
        fewest = minimum(fewest, parts.levels[j])
        most = maximum(most, parts.levels[j])
    parts.tallies[FEWEST_LEVELS] = fewest
    no_repeats = (most >= parts.tallies[ROWS]) & parts.pattern.needs_repeats
    too_few = (fewest < 2.0) | (noisy & (no_repeats | (parts.tallies[ROWS_LESS_RANK] < 2.0)))
    failure = choose(invalid, INVALID_DATA, choose(too_few, TOO_FEW_ROWS, 0))
    return choose((flags & FAILED) != 0, flags, flags | failure)


@inlined
def profiled_step(parts: Components, step: Vector) -> None:
    """From least squares to the coefficients that the products give."""
    row = parts.inverse[step.size]
    for j in range(step.size):
        step[j] = -row[j] / row[step.size] * parts.tallies[RESIDUAL_UNIT]


@inlined
def _loading(parts: Components, j: int, k: int) -> Lanes:
    """Column j's effect in the data's units, for a unit of the k-th independent one."""
    total = splat(0.0)
    for m in range(max(j, k), parts.root.size):
        total = fma(parts.basis[m, j], parts.root[m, k], total)
    return total * parts.tallies[RESIDUAL_UNIT]


@kernel
def write_effects(
    parts: Components,
    report: Report,
    rows: EffectRows,
    fits: Integers,
    first: int,
    keys: Lanes,
    modes: Vector,
    cov: Triangle,
    sd: Lanes,
) -> None:
    """For a level in each lane that has a key. Its factor's columns start at `first`, and its
    independent effects have these modes and the covariance sd²·cov.
    """
    loadings = part(report.vector, 0, modes.size)
    size = modes.size
    for j in range(size):
        for k in range(size):
            loadings[k] = _loading(parts, first + j, first + k)
        value = dot(loadings, modes, size)
        error = sd * sqrt(bilinear(cov, loadings, loadings))
        number = keys + parts.pattern.numbers[first + j]
        for lane in range(WIDTH):
            if keys[lane] >= 0:
                owner = 0 if parts.spread else lane
                row = rows.values[rows.starts[fits[lane]] + report.counts[owner]]
                row[0], row[1], row[2] = number[lane], value[lane], error[lane]
                report.counts[owner] += 1


@inlined
def _write_variances(parts: Components, sd: Lanes, cov: Vector) -> Mask:
    """The effects' covariances, in the data's units. Returns where one is beyond a float."""
    lost = no_lanes()
    cell = 0
    for j in range(parts.root.size):
        for k in range(parts.pattern.blocks[j], j + 1):
            total = splat(0.0)
            largest = splat(0.0)
            for m in range(parts.pattern.blocks[j], parts.root.size):
                loading = sd * _loading(parts, j, m)
                total = fma(loading, sd * _loading(parts, k, m), total)
                largest = maximum(largest, abs(loading))
            beyond = (largest > LARGEST_SD) | ((largest > 0.0) & (largest * LARGEST_SD < 1.0))
            lost |= beyond
            cov[cell] = where(beyond | (parts.basis[j, j] * parts.basis[k, k] == 0.0), NAN, total)
            cell += 1
    return lost


@inlined
def _take_information(parts: Components, found: Found, unit: Lanes, solver: Solver) -> None:
    """The factor of a GLM's information on its coefficients, allowing for the other parameters.

    It continues the Hessian's factor, in which a parameter is a coefficient over `unit`.
    """
    lower = parts.newton.region.lower
    first = found.point.size - solver.lower.size
    for j in range(found.changes.size, first):  # a dispersion
        pivot = eliminate(lower, found.hessian[j], j)
        lower[j, j] = where(pivot > 0.0, 1.0 / sqrt(pivot), 0.0)
    for j in range(solver.lower.size):
        row = lower[first + j]
        used = parts.model.inverse[j, j] > 0.0
        pivot = eliminate(lower, found.hessian[first + j], first + j)
        row[first + j] = where(used, 1.0 / sqrt(pivot), 1.0)
        scale = math.sqrt(2.0) * unit  # the information is half the Hessian
        for k in range(j):
            solver.lower[j, k] = row[first + k] / scale
        solver.lower[j, j] = row[first + j] * scale
        invert_row(solver.lower, j, solver.lower[j, j], solver.inverse[j])


@inlined
def _judge_optimum(parts: Components, found: Found, report: Report) -> tuple[Mask, Mask, Mask]:
    """Where it can be trusted, where it is on the boundary, and where the criterion is flat."""
    edge = on_edge(parts, found)
    flat = separate_changes(parts, found, report.square)
    largest = largest_cell(parts.root)
    edge |= (flat & (largest > _LARGE)) | (largest > _NO_NOISE)
    one_factor = parts.pattern.factors[parts.root.size - 1] == 0
    in_reach = (largest < parts.reach) | (flat & one_factor) | (found.point.size == 1)
    return in_reach, edge, flat & ~edge


@inlined
def _gaussian_constant(parts: Components, log_weights: Lanes, mode: int) -> Lanes:
    """The log-likelihood plus half the criterion."""
    rows = counted_rows(parts, mode)
    logs = log(parts.tallies[RESIDUAL_UNIT]) + 0.5 * (1.0 + math.log(2 * math.pi))
    return 0.5 * log_weights - rows * (logs - 0.5 * log(rows))


@inlined
def _write_logliks(parts: Components, found: Found, report: Report, has_noise: bool) -> None:
    out = report.out
    model = parts.model
    constant = plain_constant = out[LOGLIK]
    out[IN_BASIS] = NAN
    if has_noise:
        log_weights = report.solver.solution.summary[LOG_WEIGHTS]
        constant = plain_constant = _gaussian_constant(parts, log_weights, 0)
        if parts.pattern.reml:
            constant = _gaussian_constant(parts, log_weights, RESTRICTED)
        out[IN_BASIS] = constant - 0.5 * found.outcome[BEST]  # which owes nothing to X's units
        if parts.pattern.reml:
            for j in range(model.coef.size):
                constant += where(model.inverse[j, j] > 0.0, log(model.inverse[j, j]), 0.0)
    out[LOGLIK] = constant - 0.5 * found.outcome[BEST]
    out[LOGLIK_ML] = plain_constant - 0.5 * found.outcome[BEST_BY_ML]
    out[PROPAGATED] = plain_constant - 0.5 * found.outcome[BEST_PROPAGATED]


@kernel
def _write_moves(parts: Components, work: StrataWork, sd: Lanes, moves: Vector) -> None:
    """L⁻¹g for each effect, where g is its variance's change along the axes of the strata."""
    count = work.order.size
    unit = sd * parts.tallies[RESIDUAL_UNIT]
    changes = work.gradient  # which has served
    for j in range(parts.root.size):
        for place in range(count):
            loading = splat(0.0)
            for m in range(j, parts.root.size):
                loading = fma(parts.basis[m, j], work.axes[work.order[place], m], loading)
            changes[place] = (unit * loading) * (unit * loading)
        solve_lower(work.lower, changes, changes, count)
        for place in range(count):
            moves[j * count + work.order[place]] = changes[place]


@kernel
def _effect_variance(parts: Components, j: int) -> Lanes:
    total = splat(0.0)
    for m in range(parts.pattern.blocks[j], parts.root.size):
        total = fma(_loading(parts, j, m), _loading(parts, j, m), total)
    return total


@kernel
def _write_observed(parts: Components, found: Found, out: Vector) -> None:
    """For each effect of a GLM, gᵀH⁻¹g: half the variance of its variance, by the criterion itself.

    The strata are those of a linearisation, which overrates what a few trials say of it.
    """
    newton = parts.newton
    slopes = newton.gradient
    step = difference_step(found)
    factor_independent(found.hessian, newton.region.lower, slopes.size, 0.0, 0.0)
    for j in range(parts.root.size):
        fill(slopes, 0.0)
        for cell in range(found.changes.size):
            for side in range(-1, 2, 2):
                return_to_best(parts, found)
                newton.trial[cell] += side * step
                set_root(parts, newton.trial)
                slopes[cell] += side * _effect_variance(parts, j) / (2.0 * step)
        out[j] = solve_lower(newton.region.lower, slopes, slopes, slopes.size)
    return_to_best(parts, found)
    set_root(parts, newton.trial)


@inlined
def _write_random_part(
    parts: Components, found: Found, out: Vector, first: int, sd: Lanes, known: Mask
) -> Mask:
    """The `icc`, and from `first` the covariances and the changes. Returns where one is missing."""
    count = found.changes.size
    lost = _write_variances(parts, where(known, sd, NAN), part(out, first, first + count))
    between = splat(0.0)
    dependent = no_lanes()
    for j in range(parts.root.size):
        between += dot(parts.root[j], parts.root[j], j + 1) * parts.levels[j]
        dependent |= parts.basis[j, j] == 0.0
    out[ICC] = where(known & ~dependent, between / (between + parts.tallies[NOISE_SHARE]), NAN)
    for cell in range(count):
        copy(found.changes[cell], part(out, first + count + cell * found.changes.width, out.size))
    return lost | dependent


@inlined
def _write_df_terms(
    parts: Components, found: Found, report: Report, width: int, settled: Mask
) -> Mask:
    """Of the last `width` terms. Returns where one has too few for a standard error."""
    solution = report.solver.solution
    terms = parts.model.coef.size
    contrast = part(report.vector, 0, terms)
    is_linear = found.point.size == found.changes.size  # or else β is searched for
    arbitrary = no_lanes()
    for j in range(terms - width, terms):
        whiten_term(solution.inverse, parts.model.origin, j, contrast)
        df = degrees_of_freedom(found.changes, contrast, report.out[DF_RESID])
        tested_df = df if is_linear else splat(INF)
        if parts.pattern.calibrated:
            strata = as_strata(report.out, report.strata.first_cells, terms)
            tested_df = find_shares(strata, contrast, part(contrast, 0, 0), report.shares)
        has_test = settled & (df > LEAST_DF) & (tested_df > 0.0)
        report.out[PER_TERM + j + width - terms] = where(has_test, tested_df, NAN)
        solution.stderr[j] = where(df > LEAST_DF, solution.stderr[j], NAN)
        arbitrary |= (df <= LEAST_DF) | (tested_df == 0.0)
    return arbitrary


@kernel
def close_components(
    parts: Components,
    found: Found,
    report: Report,
    step: Vector,
    unit: Lanes,
    has_noise: bool,
    fits: Integers,
    flags: Integers,
    results: Results,
    statistics: Table,
    rows: EffectRows,
) -> int:
    """`step` leads to the coefficients in the basis. Without noise, the caller has left the
    likelihood's constant in LOGLIK, and `unit` is that of the optimiser's coefficients.
    """
    solver = report.solver
    solution = solver.solution
    out = report.out
    width = results.coef.width
    perfect = (flags & PERFECT_FIT) != 0
    in_reach, edge, flat = _judge_optimum(parts, found, report)
    settled = ((found.outcome[SETTLED] > 0.0) | perfect) & in_reach
    if has_noise:
        sd = residual_sd(parts)
        out[DF_RESID] = counted_rows(parts, int(parts.pattern.reml))
        copy(part(cells(parts.lower), 0, cells(solver.lower).size), cells(solver.lower))
        copy(part(cells(parts.inverse), 0, cells(solver.lower).size), cells(solver.inverse))
    else:
        sd = splat(1.0)
        out[DF_RESID] = INF
        _take_information(parts, found, unit, solver)
    out[SCALE] = where(settled, sd * parts.tallies[RESIDUAL_UNIT], NAN)
    out[STEPS_TAKEN] = found.outcome[TAKEN]
    _write_logliks(parts, found, report, has_noise)
    if not has_noise:
        settled &= ~is_nan(out[LOGLIK])  # the modes were lost on returning to the optimum
    for k in (LOGLIK, LOGLIK_ML):
        out[k] = where(perfect, INF, where(settled, out[k], NAN))
    after_marks = PER_TERM + width + step.size - 1
    undefined = flat | _write_random_part(parts, found, out, after_marks, sd, settled & ~flat)
    if parts.pattern.calibrated:
        after_changes = after_marks + found.changes.size * (1 + found.changes.width)
        after_moves = after_changes + parts.root.size * found.changes.size
        _write_moves(parts, report.strata, sd, part(out, after_changes, after_moves))
        observed = part(out, after_moves, after_moves + parts.root.size)
        fill(observed, 0.0)
        if not has_noise:
            _write_observed(parts, found, observed)

    rebase(parts.model, solver, True, step, out[SCALE])
    undefined |= _write_df_terms(parts, found, report, width, settled)
    for k in (RESIDUAL_NORM, EXPLAINED):
        solution.summary[k] = where(perfect, solution.summary[k], NAN)
    remarks = choose(edge, BOUNDARY, 0) | choose(undefined, COV_UNDEFINED, 0)
    flags |= choose(settled, remarks, NOT_CONVERGED)
    for lane in range(1 if parts.spread else WIDTH):
        failed = flags[lane] & (FAILED | NOT_CONVERGED)
        rows.sizes[fits[lane]] = 0 if failed else report.counts[lane]
    return close_fits(results, fits, parts.model, flags, solution, out, statistics)
