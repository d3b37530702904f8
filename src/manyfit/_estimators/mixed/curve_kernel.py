"""Nonlinear mixed effects by Laplace's method, with the Gauss–Newton information at the modes.

A row of group g has y = f(x, φ) + ε, with φ = β + M·u_g. The effects u_g are independent with the
noise's variance σ², and M takes them to the parameters that vary. Given β and M, each group's mode
minimises its penalised squares, and with σ² profiled out the criterion over n rows is

    n·log Σ S_g + Σ log |H_g|,    S_g = min over u of Σ w·(y − f)² + ‖u‖²,    H_g = I + MᵀB_g·M.

B = JᵀWJ is the expected information, where J = ∂f/∂φ over the varying parameters. The observed one
is less by Σ w·(y − f)·∂²f/∂φ². Residuals and effects are in units of the pooled fit's residual
length. The modes are in `curve_modes.py` and the criterion in `curve_criterion.py`. This file has
the search for other modes, and the entry.

Pinheiro and Bates (1995), Journal of Computational and Graphical Statistics 4, 12–35.
"""

from ..._jit.decorators import entry, inlined, kernel
from ..._jit.lanes import Integers, Lanes, Mask, any_lane, fma, splat, sqrt, where
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Ints,
    Matrix,
    Table,
    Triangle,
    Vector,
    add_multiple,
    cells,
    columns_of,
    copy,
    fill,
    new_matrix,
    new_triangle,
    new_vector,
    overdrawn,
    part,
)
from ..._kernels.batch.moments import weigh_rows
from ..._kernels.batch.problems import Batch, Problems, Work, batch_size, lane_total, locate
from ..._kernels.batch.results import FAILED, NOT_CONVERGED, PERFECT_FIT, Results
from ..._kernels.interpreter.program import Program, new_machine
from ..._kernels.linalg.triangular import compose, factor_lower, invert_products
from ..._kernels.math.elementary import INF, log
from ..._kernels.refit.grouped import (
    arrange,
    arrange_groups,
    arranged_rows,
    from_id_bits,
    load_columns,
    most_groups,
    new_grouping,
    padded_capacity,
)
from ..._kernels.variance.components import (
    RESIDUAL_UNIT,
    ROWS,
    Components,
    Pattern,
    new_components,
    residual_sd,
    standardise,
)
from ..._kernels.variance.one_factor import (
    ReducedGroups,
    apply_weights,
    count_levels,
    find_group_strata,
    find_within,
    first_groups,
    new_groups,
    reduce_groups,
)
from ..._kernels.variance.optimum import new_found
from ..._kernels.variance.report import (
    CHECKSUM,
    EffectRows,
    Report,
    check_sum,
    close_components,
    judge_levels,
    new_report,
    open_components,
    scale_residuals,
    write_effects,
)
from ..._kernels.variance.search import searcher
from .curve_criterion import laplace_criterion, set_parameters
from .curve_modes import (
    FOUND,
    SLOPE,
    Curves,
    Groups,
    Scratch,
    evaluate_curves,
    find_information,
    find_modes,
    rows_of,
)

# A group whose observed and expected information differ by this, in their log determinants, has a
# curve that bends within the doubt about its effects. It may have several modes.
_BENT = 0.25
_RARE = 0.01  # about the share of sound fits that seem to have an outlying group
_OTHER_STARTS = 2.0  # for the modes, in standard deviations along each effect
_OTHER_MODE = 1e-4  # a fall in a group's squares, over σ², that is no rounding
_REACH = 1e7  # of Λ. The residuals' rounding then hides the curvature


@inlined
def _may_have_other_modes(curves: Curves, parts: Components, variance: Lanes) -> Mask:
    """Whether some group's curve bends within the doubt about its effects, or those are too far
    out to be normal, as they are on a wrong peak.
    """
    modes = curves.groups.modes
    h = curves.scratch.factor
    # χ²'s tail falls as exp(−x/2).
    limit = (modes.size + 2.0 * log(parts.levels[0] / _RARE)) * variance
    suspects = splat(0.0)
    for g in range(modes.width):
        rows = rows_of(curves, g)
        find_information(curves, rows, True, h)
        observed = factor_lower(h, h)
        find_information(curves, rows, False, h)
        straight = abs(observed - factor_lower(h, h)) < _BENT
        squares = splat(0.0)
        for k in range(modes.size):
            squares = fma(modes[k, g], modes[k, g], squares)
        suspects += where(~straight | (squares > limit), 1.0, 0.0)
    return lane_total(parts.spread, suspects) > 0.0


@kernel
def _review_modes(curves: Curves, parts: Components, live: Mask, again: bool) -> tuple[Mask, Mask]:
    """The modes follow the search, and may stay on a lower peak. Seek each from other starts.

    Returns where there is cause for that, and where a group has moved to a better mode.
    """
    groups = curves.groups
    size = curves.varying.size
    set_parameters(curves, parts)
    squares = find_modes(curves, parts, live)
    variance = where(squares < INF, squares, 1.0) / parts.tallies[ROWS]
    suspect = live
    if not again:
        suspect = live & (squares < INF) & _may_have_other_modes(curves, parts, variance)
    if not any_lane(suspect):
        return suspect, suspect

    for g in range(groups.modes.width):
        groups.lowest_squares[g] = where(groups.progress[g] == FOUND, groups.squares[g], INF)
    for k in range(size):
        copy(groups.starts[k], groups.lowest_modes[k])
    moves = splat(0.0)
    for start in range(2 * size + 1):  # each way along each effect, and last from zero
        distance = (_OTHER_STARTS if start % 2 else -_OTHER_STARTS) * sqrt(variance)
        for k in range(size):
            fill(groups.starts[k], distance if k == start // 2 else splat(0.0))
        find_modes(curves, parts, suspect)
        for g in range(groups.modes.width):
            fall = groups.lowest_squares[g] - groups.squares[g]
            better = suspect & (groups.progress[g] == FOUND) & (fall > _OTHER_MODE * variance)
            groups.lowest_squares[g] = where(better, groups.squares[g], groups.lowest_squares[g])
            moves += where(better, 1.0, 0.0)
            for k in range(size):
                lowest = groups.lowest_modes[k]
                lowest[g] = where(better, groups.modes[k, g], lowest[g])
    for k in range(size):
        copy(groups.lowest_modes[k], groups.starts[k])
    mended = lane_total(parts.spread, moves) > 0.0
    curves.best[0] = where(mended | (live & again), INF, curves.best[0])
    return suspect, mended


_search = searcher(laplace_criterion, Curves, review=_review_modes, scales_coefficients=True)


@inlined
def _new_curves(
    arena: Arena,
    problems: Problems,
    work: Work,
    capacity: int,
    pattern: Pattern,
    program: Program,
    varying: Ints,
    count: int,
) -> Curves:
    """With room for the most rows and groups that a batch can have."""
    size = varying.size
    most = most_groups(capacity, pattern.levels, work)
    length = padded_capacity(capacity, work)
    groups = Groups(
        modes=new_matrix(arena, size, most),
        starts=new_matrix(arena, size, most),
        steps=new_matrix(arena, size, most),
        lowest_modes=new_matrix(arena, size, most),
        squares=new_vector(arena, most),
        lowest_squares=new_vector(arena, most),
        decrements=new_vector(arena, most),
        progress=new_vector(arena, most),
    )
    scratch = Scratch(
        row=new_vector(arena, count + 1),
        step=new_vector(arena, size),
        adjoint=new_vector(arena, size),
        scores=new_vector(arena, count),
        by_parameter=new_vector(arena, count),
        factor=new_triangle(arena, size),
        inverse=new_triangle(arena, size),
        posterior=new_matrix(arena, size, size),
    )
    return Curves(
        machine=new_machine(arena, program),
        parameters=count,
        varying=varying,
        grouping=new_grouping(arena, capacity, pattern.levels, work),
        rows=new_matrix(arena, problems.columns - 1, length),
        row_parameters=new_matrix(arena, size, length),
        outputs=new_matrix(arena, program.outputs.size, length),
        groups=groups,
        coef=new_vector(arena, count + 1),
        loading=new_matrix(arena, size, size),
        by_coef=new_vector(arena, count + 1),
        by_loading=new_matrix(arena, size, size),
        best=new_vector(arena, 1),
        scratch=scratch,
    )


@inlined
def _arrange(room: Curves, batch: Batch, given: Matrix) -> Curves:
    """Sort the given rows by their levels, which are last. Returns the room, cut to fit them."""
    width = room.rows.size
    from_id_bits(given[width])
    count = arrange_groups(batch, given[width], room.grouping)
    length = arranged_rows(room.grouping)
    rows = columns_of(room.rows, 0, length)
    for j in range(width):
        for i in range(given.width):
            given[j, i] = where(given[0, i] != 0.0, given[j, i], 0.0)
        arrange(room.grouping, given[j], rows[j])
    groups = Groups(
        columns_of(room.groups.modes, 0, count),
        columns_of(room.groups.starts, 0, count),
        columns_of(room.groups.steps, 0, count),
        columns_of(room.groups.lowest_modes, 0, count),
        part(room.groups.squares, 0, count),
        part(room.groups.lowest_squares, 0, count),
        part(room.groups.decrements, 0, count),
        part(room.groups.progress, 0, count),
    )
    return Curves(
        room.machine,
        room.parameters,
        room.varying,
        room.grouping,
        rows,
        columns_of(room.row_parameters, 0, length),
        columns_of(room.outputs, 0, length),
        groups,
        room.coef,
        room.loading,
        room.by_coef,
        room.by_loading,
        room.best,
        room.scratch,
    )


@inlined
def _start_at_pooled(curves: Curves, parts: Components) -> None:
    """With no effects. The curve's slopes there are the columns Z that give the effects a basis."""
    for k in range(curves.varying.size):
        fill(curves.groups.modes[k], 0.0)
        fill(curves.groups.starts[k], 0.0)
        fill(curves.loading[k], 0.0)
    copy(parts.model.coef, curves.coef)
    evaluate_curves(curves, parts)
    z = curves.row_parameters
    for j in range(z.size):
        copy(curves.outputs[SLOPE + curves.varying[j]], z[j])
    standardise(parts, curves.rows[0], z)
    curves.best[0] = INF
    parts.model.coef[0] = 0.0


@inlined
def _write_levels(
    curves: Curves,
    parts: Components,
    keys: Vector,
    report: Report,
    effects: EffectRows,
    fits: Integers,
) -> None:
    """Each group's mode, with H⁻¹ as its covariance over σ²."""
    mode = curves.scratch.step
    h = curves.scratch.factor
    cov = curves.scratch.inverse
    for g in range(keys.size):
        find_information(curves, rows_of(curves, g), False, h)
        invert_products(h, mode, cov)
        for k in range(mode.size):
            mode[k] = curves.groups.modes[k, g]
        write_effects(parts, report, effects, fits, 0, keys[g], mode, cov, residual_sd(parts))


@kernel
def _linearise(
    curves: Curves, parts: Components, basis: Triangle, columns: Matrix, groups: ReducedGroups
) -> None:
    """Reduce the [Z | X y] of the curve's tangent at the modes, in which y is of no account.

    X is whitened by its information, so that large effects do not make its products cancel.
    """
    size = curves.varying.size
    copy(part(cells(parts.inverse), 0, cells(basis).size), cells(basis))
    compose(basis, parts.model.inverse)
    for j in range(columns.size):
        fill(columns[j], 0.0)
    for j in range(size):
        for m in range(j + 1):
            slope = curves.outputs[SLOPE + curves.varying[m]]
            add_multiple(parts.basis[j, m], slope, columns[j], slope.size)
    for j in range(1, basis.size):
        for m in range(1, j + 1):
            add_multiple(
                basis[j, m], curves.outputs[SLOPE + m - 1], columns[size + j], columns.width
            )
    apply_weights(curves.rows[0], columns)
    reduce_groups(parts, curves.grouping, columns, groups)
    find_within(parts, columns, groups)
    groups.within[basis.size, basis.size] = 1.0


@entry
def fit_mixed_curves(
    arena: Arena,
    problems: Problems,
    work: Work,
    capacity: int,
    pattern: Pattern,
    program: Program,
    varying: Ints,
    start: Results,
    results: Results,
    statistics: Table,
    effects: EffectRows,
) -> int:
    """`start` is the pooled fit. The column after y holds the levels."""
    count = results.coef.width
    parts = new_components(arena, pattern, count + 1, count + 1, work.spread, _REACH)
    found = new_found(arena, parts)
    report = new_report(arena, problems, parts, statistics.width)
    room = _new_curves(arena, problems, work, capacity, pattern, program, varying, count)
    loaded = new_matrix(arena, problems.columns, capacity)
    all_keys = new_vector(arena, room.groups.modes.width)
    step = new_vector(arena, count + 1)
    tangent = new_matrix(arena, varying.size + count + 2, room.rows.width)
    reduced = new_groups(arena, varying.size, count + 2, all_keys.size)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    seen = 0
    tile = report.solver.tile
    empty = part(step, 0, 0)
    intercept = found.changes.size  # its place among the optimiser's parameters, which is unused
    parts.newton.region.lowest[intercept] = parts.newton.region.highest[intercept] = 0.0
    for position in range(work.first, work.stop, batch_size(work)):
        batch = locate(problems, work, position, tile.places)
        flags = open_components(start, batch.fits, parts, report)
        given = load_columns(problems, batch, tile, 0, loaded)
        weigh_rows(given, problems.weighted)
        curves = _arrange(room, batch, given)
        weights = curves.rows[0]
        keys = part(all_keys, 0, curves.groups.modes.width)
        report.out[CHECKSUM] = check_sum(
            parts.spread, weights, curves.rows[curves.rows.size - 1], empty
        )
        flags = scale_residuals(parts, report, flags, empty)
        count_levels(parts, curves.grouping, weights, keys)
        flags = judge_levels(parts, flags, False, True)  # none is invalid, and all have noise

        _start_at_pooled(curves, parts)
        live = (flags & (FAILED | PERFECT_FIT | NOT_CONVERGED)) == 0
        _search(problems, curves, parts, found, live, False)

        _write_levels(curves, parts, keys, report, effects, batch.fits)
        if pattern.calibrated:
            groups = first_groups(reduced, keys.size)
            columns = columns_of(tangent, 0, weights.size)
            _linearise(curves, parts, report.strata.square, columns, groups)
            find_group_strata(groups, parts, found, report.strata, report.out, True)
        for j in range(count + 1):
            step[j] = found.point[intercept + j] * parts.tallies[RESIDUAL_UNIT]
        seen |= close_components(
            parts, found, report, step, 0.0, True, batch.fits, flags, results, statistics, effects
        )
    return seen
