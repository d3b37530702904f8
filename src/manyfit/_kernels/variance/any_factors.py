"""Several factors, or a GLM: one problem at a time, with its rows spread over the lanes.

The criterion is that of `linear.py`, or for a GLM one of those in `integrals`.
"""

import math
from typing import NamedTuple

from ..._jit.decorators import entry, inlined, kernel
from ..._jit.lanes import (
    WIDTH,
    Integers,
    Lanes,
    Mask,
    any_lane,
    lane_numbers,
    lane_sum,
    no_lanes,
    splat,
    where,
)
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Floats,
    Matrix,
    Table,
    Vector,
    as_floats,
    as_triangle,
    columns_of,
    copy,
    fill,
    new_matrix,
    new_table,
    new_vector,
    overdrawn,
    part,
    submatrix,
)
from ..batch.problems import Batch, Problems, Work, locate
from ..batch.results import (
    BOUNDARY,
    FAILED,
    NO_RESIDUAL_DF,
    NOT_CONVERGED,
    PERFECT_FIT,
    SEPARATED,
    Results,
)
from ..linalg.dense import Lapack
from ..linalg.qr import long_dot
from ..linalg.triangular import factor_independent, solve_lower
from ..math.elementary import INF, NAN, log, log1p
from ..math.families import BINOMIAL, GAUSSIAN, Family, saturated
from ..refit.grouped import from_id_bits, load_columns
from ..refit.newton import ETA, LOG_Y, ROOT, weigh
from ..refit.resident import (
    EXTRA,
    RESIDUAL,
    RESPONSE,
    STATE,
    WEIGHT,
    Resident,
    load_resident,
    new_resident,
)
from .components import (
    DESIGN,
    NO_GRADIENT,
    NOISE_SHARE,
    REACH_OF_ROTATIONS,
    ROUGH,
    Components,
    Pattern,
    chain_slopes,
    count_cells,
    every_lane,
    new_components,
    residual_sd,
    standardise,
)
from .crossing import EFFECTS, GROUP_COUNT, Crossing, cross, group_cells, new_crossing
from .equations import (
    Equations,
    clear_floats,
    inverse_cell,
    new_equations,
    scale_columns,
    sum_row_gradients,
)
from .integrals.dispersion import (
    ALPHA,
    BY_ALPHA,
    MEAN_COUNT,
    Dispersion,
    first_parameter,
    is_overdispersed,
    new_dispersion,
    saturated_excess,
    set_dispersion,
    tally_counts,
)
from .integrals.laplace import glm_criterion
from .integrals.propagation import forget_sites, propagated_criterion
from .integrals.quadrature import has_nodes, new_quadrature, without_nodes
from .integrals.skewness import MOVES, find_shortfalls
from .large_effects import correct_large_slopes
from .linear import linear_criterion
from .optimum import BEST, BEST_BY_ML, BEST_PROPAGATED, NEARLY_ZERO, SETTLED, Found, new_found
from .problem import (
    MODES,
    PER_EFFECT,
    ROWS_END,
    Problem,
    Quadrature,
    find_floors,
    has_large_effects,
)
from .report import (
    CHECKSUM,
    DISPERSION,
    LOGLIK,
    EffectRows,
    Report,
    check_sum,
    close_components,
    judge_levels,
    new_report,
    open_components,
    profiled_step,
    scale_residuals,
    write_effects,
)
from .search import searcher
from .strata import strata_width, stratifier

_REACH_OF_COUNTS = 5e4  # their modes are found by iteration, which mends the equations' rounding
_HARMLESS_MOVE = 0.2  # in standard errors. Such a bias makes a 95% interval miss 5.5% of the time
_NEAR_MOVE = 1.0  # within this, a better criterion has its optimum on the same peak
_LOGISTIC_VARIANCE = math.pi**2 / 3


class MixedMethod(NamedTuple):
    family: Family
    grid: Table  # as for `Quadrature`; with no nodes for Laplace's method
    starts_by_laplace: bool  # and then the grid, or else propagation, only where it matters
    lapack: Lapack
    dispersions: Floats  # of a negative binomial's fits without effects


class _Buffers(NamedTuple):
    """Those whose sizes do not depend on how the rows join the levels."""

    rows: Resident
    loaded: Matrix  # the levels of each factor, and the columns of Z
    z: Matrix
    residuals: Matrix
    crossing: Crossing
    quadrature: Quadrature
    dispersion: Dispersion
    level_modes: Vector
    level_cov: Vector
    step: Vector  # from the coefficients without effects


@inlined
def _integrated_criterion(problem: Problem, parts: Components, mode: int) -> Lanes:
    """A GLM's. Any dispersion's parameter comes before the coefficients."""
    dispersion = problem.dispersion
    place = count_cells(parts.pattern)
    value = splat(0.0)
    alpha_slope = 0.0
    if is_overdispersed(problem.family):
        alpha_slope = set_dispersion(dispersion, parts.newton.trial[place][0])
        excess, dispersion.state[BY_ALPHA] = saturated_excess(dispersion)
        value += excess
    if problem.propagates:
        value += propagated_criterion(problem, parts, mode)
    else:
        value += glm_criterion(problem, parts, mode)
    if is_overdispersed(problem.family):
        parts.newton.gradient[place] = alpha_slope * dispersion.state[BY_ALPHA]
    return value


@kernel
def _criterion(problem: Problem, parts: Components, mode: int, active: Mask) -> Lanes:
    scale_columns(parts, problem.system)
    linear = problem.family.family == GAUSSIAN or (mode & DESIGN) != 0
    if linear:
        value = linear_criterion(problem, parts, mode)
    else:
        value = _integrated_criterion(problem, parts, mode)
    if mode & NO_GRADIENT:
        return value
    sum_row_gradients(parts, problem.system)
    if linear and has_large_effects(parts):
        correct_large_slopes(problem.system, parts)
    return value


_search = searcher(_criterion, Problem, find_floors)
_find_strata = stratifier(_criterion, Problem)


@inlined
def _first_level_column(problems: Problems, family: Family) -> int:
    """After the weights, X, y and a GLM's offset."""
    return problems.regressors + (2 if family.family == GAUSSIAN else 3)


@inlined
def _new_buffers(
    arena: Arena, problems: Problems, capacity: int, pattern: Pattern, method: MixedMethod
) -> _Buffers:
    terms = problems.regressors + 1
    size = pattern.blocks.size
    loaded = problems.columns - _first_level_column(problems, method.family)
    return _Buffers(
        rows=new_resident(arena, terms, ROWS_END - STATE, capacity, True),
        loaded=new_matrix(arena, loaded, capacity),
        z=new_matrix(arena, size, capacity),
        residuals=new_matrix(arena, terms + 1, capacity),
        crossing=new_crossing(arena, pattern, capacity * WIDTH),
        quadrature=new_quadrature(arena, method.grid),
        dispersion=new_dispersion(arena, method.family, capacity),
        level_modes=new_vector(arena, size),
        level_cov=new_vector(arena, size * size),
        step=new_vector(arena, terms),
    )


@inlined
def _load_random_part(
    batch: Batch, weights: Vector, given: Matrix, parts: Components, buffers: _Buffers
) -> int:
    """Fill Z and the crossing. Returns the size of the islands' matrices."""
    pattern = parts.pattern
    z = columns_of(buffers.z, 0, weights.size)
    factors = pattern.factors[z.size - 1] + 1
    for k in range(factors):
        for i in range(weights.size):
            given[k, i] = where(weights[i] != 0.0, given[k, i], NAN)
        from_id_bits(given[k])
    for j in range(z.size):
        if pattern.sources[j] < 0:
            fill(z[j], 1.0)
        else:
            copy(given[pattern.sources[j]], z[j])
    return cross(batch, submatrix(given, 0, factors, weights.size), parts, buffers.crossing)


@inlined
def _has_no_mixed_group(crossing: Crossing, y: Floats) -> bool:
    """If each group is all yes or all no, their variance has no finite estimate."""
    for g in range(crossing.counts[GROUP_COUNT]):
        start, stop = group_cells(crossing, g)
        for at in range(start, stop):
            if (
                0.0 < y[crossing.cells[at]] < 1.0
                or y[crossing.cells[at]] != y[crossing.cells[start]]
            ):
                return False
    return True


@inlined
def _open_linear(
    system: Equations, rows: Resident, parts: Components, report: Report, flags: Integers
) -> Integers:
    """Returns the flags."""
    flags = scale_residuals(parts, report, flags, rows.data[RESIDUAL])
    copy(rows.data[WEIGHT], system.weights)
    return judge_levels(parts, flags, standardise(parts, system.weights, system.z), every_lane())


@inlined
def _open_glm(
    family: Family,
    alpha: float,
    system: Equations,
    rows: Resident,
    parts: Components,
    report: Report,
    flags: Integers,
) -> tuple[Integers, float]:
    """EXTRA goes from the offset to the whole predictor of the fit without effects.

    Returns the flags, and the root of that fit's information, which is a coefficient's unit.
    """
    data = rows.data
    prior = splat(0.0)
    constant = splat(0.0)
    several_trials = no_lanes()
    no_table = as_floats(part(system.weights, 0, 0))
    for i in range(data.width):
        y = data[RESPONSE, i]
        weight = data[WEIGHT, i]
        data[ETA, i] = data[EXTRA, i] = data[EXTRA, i] + (y - data[RESIDUAL, i])
        data[LOG_Y, i] = log(y)
        data[RESIDUAL, i] = 0.0
        constant += where(weight != 0.0, saturated(family.family, y, weight, 0.0, no_table), 0.0)
        prior += weight
        several_trials |= weight > 1.0
    report.out[LOGLIK] = lane_sum(constant)
    weigh(family, rows, alpha, True)
    information = long_dot(data[ROOT], data[ROOT], True)
    typical = information / lane_sum(prior)
    for i in range(data.width):
        system.weights[i] = data[WEIGHT, i] * typical
    binomial = family.family == BINOMIAL
    latent_variance = splat(_LOGISTIC_VARIANCE) if binomial else log1p(1.0 / typical)
    parts.tallies[NOISE_SHARE] = information * latent_variance
    yes_or_no = binomial and not any_lane(several_trials)
    noisy = every_lane() if yes_or_no or is_overdispersed(family) else no_lanes()
    flags &= ~(PERFECT_FIT | NO_RESIDUAL_DF | BOUNDARY)
    flags = judge_levels(parts, flags, standardise(parts, system.weights, system.z), noisy)
    if binomial and _has_no_mixed_group(system.crossing, as_floats(data[RESPONSE])):
        flags |= SEPARATED | NOT_CONVERGED
    return flags, math.sqrt(information[0])


@inlined
def _first_coefficient(parts: Components) -> int:
    """Among the optimiser's parameters, or their end if it has none."""
    return max(parts.newton.trial.size - parts.model.coef.size, count_cells(parts.pattern))


@inlined
def _open_dispersion(problem: Problem, found: Found, alpha: float) -> None:
    """Its search starts from that of the fit without effects."""
    data = problem.rows.data
    tally_counts(problem.dispersion, data[RESPONSE], data[WEIGHT])
    found.start[found.changes.size] = first_parameter(problem.dispersion, alpha)


@inlined
def _close_dispersion(problem: Problem, parts: Components, found: Found, report: Report) -> None:
    """A row's own variance, for the `icc`, is log(1 + 1/mean + α) (Nakagawa, Johnson and
    Schielzeth 2017, Journal of the Royal Society Interface 14, 20170213).
    """
    state = problem.dispersion.state
    alpha = where(abs(found.point[found.changes.size]) < NEARLY_ZERO, 0.0, state[ALPHA])
    report.out[DISPERSION] = where(found.outcome[SETTLED] > 0.0, alpha, NAN)
    parts.tallies[NOISE_SHARE] = problem.unit**2 * log1p(alpha + 1.0 / state[MEAN_COUNT])


@inlined
def _hold_aliased_terms(parts: Components) -> None:
    """At zero."""
    region = parts.newton.region
    first = _first_coefficient(parts)
    for j in range(region.point.size - first):
        region.highest[first + j] = where(parts.model.inverse[j, j] > 0.0, INF, 0.0)
        region.lowest[first + j] = -region.highest[first + j]


@inlined
def _without_quadrature(problem: Problem, propagates: bool) -> Problem:
    """By expectation propagation, or else by Laplace's method."""
    return Problem(
        problem.system,
        problem.rows,
        problem.family,
        problem.residuals,
        problem.solved,
        problem.vectors,
        problem.unit,
        problem.constant,
        without_nodes(problem.quadrature),
        problem.dispersion,
        propagates,
    )


@kernel
def _evaluate_at_best(problem: Problem, parts: Components, found: Found) -> tuple[Lanes, Lanes]:
    """This criterion at another's optimum, and what a Newton step would take off it.

    That is also the step's squared length, in standard errors.
    """
    gradient = parts.newton.gradient
    lower = parts.newton.region.lower
    value = _criterion(problem, parts, ROUGH, every_lane())
    chain_slopes(parts)
    factor_independent(found.hessian, lower, gradient.size, 0.0, 0.0)
    return value, 0.5 * solve_lower(lower, gradient, gradient, gradient.size)


@inlined
def _check_laplace(problems: Problems, problem: Problem, parts: Components, found: Found) -> None:
    """From Laplace's optimum, go on by the better criterion if its first Newton step would matter.

    Laplace's variances can run away, so unless the step is short that search starts afresh.
    The criterion becomes the better one in either case.

    Fits are compared by a method that both have. So Laplace's least is kept, and beside quadrature
    that of propagation. Where even Laplace's error is harmless, quadrature's stands for that.
    """
    outcome = found.outcome
    laplace = splat(NAN)
    gain = splat(INF)
    if outcome[SETTLED][0] > 0.0:
        laplace = outcome[BEST]
        outcome[BEST], gain = _evaluate_at_best(problem, parts, found)
    outcome[BEST_PROPAGATED] = outcome[BEST]
    if not gain[0] <= _HARMLESS_MOVE**2:
        resumes = gain[0] <= _NEAR_MOVE**2
        _search(problems, problem, parts, found, every_lane(), resumes)
        outcome[BEST_PROPAGATED] = outcome[BEST]
        if not problem.propagates and outcome[SETTLED][0] > 0.0:
            value, gain = _evaluate_at_best(_without_quadrature(problem, True), parts, found)
            outcome[BEST_PROPAGATED] = value - gain
    outcome[BEST_BY_ML] = laplace


@inlined
def _solve(
    problems: Problems,
    problem: Problem,
    parts: Components,
    found: Found,
    starts_by_laplace: bool,
    flags: Integers,
) -> None:
    """Leaves the modes and H⁻¹ at the optimum."""
    clear_floats(problem.vectors[MODES])
    _hold_aliased_terms(parts)
    by_laplace = _without_quadrature(problem, False)
    first = by_laplace if starts_by_laplace else problem
    _search(problems, first, parts, found, (flags & PERFECT_FIT) == 0, False)
    if starts_by_laplace:
        if found.outcome[SETTLED][0] == 0.0 and parts.root.size == 1:
            return
        forget_sites(problem)
        _check_laplace(problems, problem, parts, found)
    if problem.propagates or has_nodes(problem.quadrature):
        _criterion(by_laplace, parts, 0, every_lane())


@inlined
def _write_levels(
    problem: Problem,
    parts: Components,
    report: Report,
    rows: EffectRows,
    fits: Integers,
    buffers: _Buffers,
) -> None:
    system = problem.system
    crossing = system.crossing
    sd = residual_sd(parts) if problem.family.family == GAUSSIAN else splat(1.0)
    first = 0
    while first < crossing.counts[EFFECTS]:
        column = crossing.effect_columns[first]
        size = crossing.columns[parts.pattern.factors[column] + 1] - column
        modes = part(buffers.level_modes, 0, size)
        cov = as_triangle(buffers.level_cov, size)
        for j in range(size):
            modes[j] = problem.vectors[MODES, first + j]
            for k in range(j + 1):
                cov[j, k] = inverse_cell(system, first, j, k)
        key = where(lane_numbers() == 0, crossing.keys[first], NAN)
        write_effects(parts, report, rows, fits, column, key, modes, cov, sd)
        first += size


@inlined
def _prepare_tests(
    problem: Problem, parts: Components, found: Found, report: Report, width: int
) -> None:
    """The strata, and before them a GLM's shortfalls for its last `width` terms.

    A dispersion is estimated from the residual stratum, as σ² is, and has its degrees of freedom.
    """
    terms = problem.rows.basis.size
    linear = problem.family.family == GAUSSIAN
    if not linear:
        stop = report.out.size - strata_width(report.strata.first_cells, terms)
        shortfalls = part(report.out, stop - width * len(MOVES), stop)
        find_shortfalls(problem, parts, part(report.vector, 0, terms), shortfalls)
    has_noise = linear or is_overdispersed(problem.family)
    _find_strata(problem, parts, found, report.strata, report.out, has_noise)


@inlined
def _find_step(parts: Components, found: Found, unit: float, step: Vector) -> None:
    """A linear model's coefficients are profiled, and a GLM's are the optimiser's last."""
    profiled_step(parts, step)
    first = _first_coefficient(parts)
    for j in range(found.point.size - first):
        step[j] = found.point[first + j] * unit


@entry
def fit_any_factors(
    arena: Arena,
    problems: Problems,
    work: Work,
    capacity: int,
    pattern: Pattern,
    method: MixedMethod,
    start: Results,
    results: Results,
    statistics: Table,
    effects: EffectRows,
) -> int:
    """`start` is the fit without effects. After y come a GLM's offset, the levels of each factor,
    and the columns of Z. The work must be spread.
    """
    terms = problems.regressors + 1
    family = method.family
    linear = family.family == GAUSSIAN
    reach = REACH_OF_ROTATIONS if linear else _REACH_OF_COUNTS
    searched = 0 if linear else terms + is_overdispersed(family)
    parts = new_components(arena, pattern, terms, searched, True, reach)
    found = new_found(arena, parts)
    report = new_report(arena, problems, parts, statistics.width)
    buffers = _new_buffers(arena, problems, capacity, pattern, method)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    seen = 0
    solver = report.solver
    mark = arena[0]
    for position in range(work.first, work.stop):
        batch = locate(problems, work, position, solver.tile.places)
        fits = batch.fits
        flags = open_components(start, fits, parts, report)
        failed = (flags & FAILED) != 0
        rows = load_resident(problems, batch, parts.model, failed, solver, buffers.rows)
        first = _first_level_column(problems, family)
        given = load_columns(problems, batch, solver.tile, first, buffers.loaded)
        data = rows.data
        offsets = part(data[EXTRA], 0, 0 if linear else data.width)
        report.out[CHECKSUM] = check_sum(parts.spread, data[WEIGHT], data[RESPONSE], offsets)
        dense = _load_random_part(batch, data[WEIGHT], given, parts, buffers)

        arena[0] = mark  # each fit's equations take the place of the last one's
        z = columns_of(buffers.z, 0, data.width)
        system = new_equations(arena, buffers.crossing, method.lapack, z, dense, problems.stop)
        solved = new_table(arena, terms + 1, buffers.crossing.counts[EFFECTS])
        vectors = new_table(arena, PER_EFFECT, solved.width)
        if overdrawn(arena):
            return ARENA_TOO_SMALL

        alpha = method.dispersions[fits[0]] if is_overdispersed(family) else 0.0
        buffers.dispersion.state[ALPHA] = alpha
        if linear:
            flags = _open_linear(system, rows, parts, report, flags)
            unit = 1.0
        else:
            flags, unit = _open_glm(family, alpha, system, rows, parts, report, flags)
        residuals = columns_of(buffers.residuals, 0, data.width)
        problem = Problem(
            system=system,
            rows=rows,
            family=family,
            residuals=residuals,
            solved=solved,
            vectors=vectors,
            unit=unit,
            constant=solver.solution.constant,
            quadrature=buffers.quadrature,
            dispersion=buffers.dispersion,
            propagates=method.starts_by_laplace and not has_nodes(buffers.quadrature),
        )
        # What a fit that is never searched reports.
        fill(found.outcome, 0.0)
        fill(found.point, NAN)
        if not flags[0] & (FAILED | NOT_CONVERGED):
            if is_overdispersed(family):
                _open_dispersion(problem, found, alpha)
            _solve(problems, problem, parts, found, method.starts_by_laplace, flags)
            if is_overdispersed(family):
                _close_dispersion(problem, parts, found, report)
            _write_levels(problem, parts, report, effects, fits, buffers)
            if pattern.calibrated:
                _prepare_tests(problem, parts, found, report, results.coef.width)

        step = buffers.step
        _find_step(parts, found, unit, step)
        seen |= close_components(
            parts, found, report, step, unit, linear, fits, flags, results, statistics, effects
        )
    return seen
