"""A linear model with one grouping factor, eight problems at a time.

Each group's rows are reduced once to [R | S], the first rows of the QR triangle of [Z | X y]. With
N = I + RΛΛᵀRᵀ for each group, the parts of the criterion in `components.py` are

    log|V| = Σ log|N|        [X y]ᵀV⁻¹[X y] = the products within the groups + Σ SᵀN⁻¹S

in which nothing cancels. Every loop runs over the groups innermost, so its cost does not depend on
how small the blocks are.
"""

from typing import NamedTuple

from ..._jit.decorators import entry, inlined, kernel
from ..._jit.lanes import Integers, Lanes, Mask, any_lane, choose, fma, maximum, splat, sqrt, where
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Matrix,
    Table,
    Triangle,
    Vector,
    add_multiple,
    add_product,
    as_triangle,
    columns_of,
    dot,
    fill,
    new_matrix,
    new_triangle,
    new_vector,
    overdrawn,
    part,
    submatrix,
    subtract_product,
)
from ..batch.problems import Problems, Work, batch_size, lane_total, locate
from ..batch.results import FAILED, PERFECT_FIT, POSTPONED, Results
from ..linalg.qr import long_dot
from ..linalg.triangular import eliminate, invert_products, symmetric
from ..math.elementary import NAN, log_of_product, multiply_in
from ..refit.grouped import (
    Grouping,
    arrange,
    arrange_groups,
    arranged_rows,
    from_id_bits,
    is_used,
    load_columns,
    most_groups,
    new_grouping,
    padded_capacity,
    stretch,
)
from ..refit.resident import RESIDUAL, RESPONSE, WEIGHT, Resident, load_resident, new_resident
from .components import (
    NO_GRADIENT,
    REACH_OF_SQUARES,
    Components,
    Pattern,
    column_weight,
    every_lane,
    first_weighted_column,
    new_components,
    profile,
    residual_sd,
    shift_column,
    standardise,
)
from .optimum import new_found
from .report import (
    CHECKSUM,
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
from .strata import stratifier

_VARIES_WITHIN = 1e-4  # the share of a column of X that must lie within the groups to be a pivot
_LITTLE_NOISE = 1e-4  # a share of y within the groups, below which the basis is changed
_LEAST_SQUARES = 1e-280  # of a group's column of Z. Any less is zero, and would underflow
_LEAST_PIVOT = 1e-300
_LEAST_NOISE = 1e-23  # of y's squares. With less, the rounding of X within the groups would count


class ReducedGroups(NamedTuple):
    """Each row of these is a cell of a small matrix, by rows, with a value for each group."""

    reduced: Matrix  # [R | S]
    whitened: Matrix  # L⁻¹[R | S], where N = LLᵀ
    scaled: Matrix  # RΛ
    lower: Matrix  # L, with the reciprocals of its diagonal
    along: Matrix  # a whitened column of S, then ZᵀV⁻¹ of it
    within: Triangle  # the products of what Z leaves of [X y]


_MODES, _EQUATIONS, _COVARIANCE, _WORKSPACE, _PER_LEVEL = range(5)


class _Buffers(NamedTuple):
    rows: Resident
    grouping: Grouping
    loaded: Matrix  # the levels, and the columns of Z
    arranged: Matrix  # [Z | X y] and the weights, by group
    groups: ReducedGroups
    keys: Vector  # of the groups
    level: Matrix  # for writing one level's effects
    step: Vector  # from least squares to the coefficients


@inlined
def new_groups(arena: Arena, size: int, columns: int, count: int) -> ReducedGroups:
    reduced = new_matrix(arena, size * (size + columns), count)
    whitened = new_matrix(arena, size * (size + columns), count)
    scaled = new_matrix(arena, size * size, count)
    lower = new_matrix(arena, size * size, count)
    return ReducedGroups(
        reduced,
        whitened,
        scaled,
        lower,
        new_matrix(arena, 2 * size, count),
        new_triangle(arena, columns),
    )


@inlined
def first_groups(groups: ReducedGroups, count: int) -> ReducedGroups:
    return ReducedGroups(
        columns_of(groups.reduced, 0, count),
        columns_of(groups.whitened, 0, count),
        columns_of(groups.scaled, 0, count),
        columns_of(groups.lower, 0, count),
        columns_of(groups.along, 0, count),
        groups.within,
    )


@kernel
def reduce_groups(
    parts: Components, grouping: Grouping, columns: Matrix, groups: ReducedGroups
) -> None:
    """Gram–Schmidt within each group, which leaves the columns what Z does not explain."""
    size = parts.root.size
    width = columns.size
    for j in range(size):
        pivot = columns[j]
        norms = groups.reduced[j * width + j]
        scales = groups.along[0]
        for k in range(j):
            fill(groups.reduced[j * width + k], 0.0)
        for g in range(norms.size):
            start, stop = stretch(grouping, g)
            squares = dot(part(pivot, start, stop), part(pivot, start, stop), stop - start)
            norms[g] = where(squares > _LEAST_SQUARES, sqrt(squares), 0.0)
            scales[g] = where(squares > _LEAST_SQUARES, 1.0 / norms[g], 0.0)
        for k in range(j + 1, width):
            target = groups.reduced[j * width + k]
            for g in range(norms.size):
                start, stop = stretch(grouping, g)
                axis = part(pivot, start, stop)
                other = part(columns[k], start, stop)
                target[g] = dot(axis, other, axis.size) * scales[g]
                add_multiple(-target[g] * scales[g], axis, other, axis.size)


@kernel
def find_within(parts: Components, columns: Matrix, groups: ReducedGroups) -> None:
    size = parts.root.size
    for j in range(columns.size - size):
        for k in range(j + 1):
            groups.within[j, k] = lane_total(
                parts.spread, dot(columns[size + j], columns[size + k], columns.width)
            )


@inlined
def _separate(parts: Components, columns: Matrix, groups: ReducedGroups, constant: Vector) -> None:
    """Where X leaves next to nothing of y within the groups, what lies between them would be lost
    in rounding. There the basis is changed to one whose columns are orthogonal within the groups.
    """
    size = parts.root.size
    within = groups.within
    last = within.size - 1
    lower = parts.lower
    for j in range(last + 1):
        pivot = eliminate(lower, within[j], j)
        kept = (pivot > _VARIES_WITHIN) | (j == last)
        lower[j, j] = where(kept, 1.0 / sqrt(maximum(pivot, _LEAST_PIVOT)), 0.0)
    tight = lower[last, last] * lower[last, last] * _LITTLE_NOISE > 1.0
    if not any_lane(tight):
        return
    for j in range(1, last + 1):
        for k in range(j):
            share = where(tight, -lower[j, k] * lower[k, k], 0.0)
            add_multiple(share, columns[size + k], columns[size + j], columns.width)
            for first in range(size, groups.reduced.size, columns.size):
                add_multiple(
                    share,
                    groups.reduced[first + k],
                    groups.reduced[first + j],
                    groups.reduced.width,
                )
            shift_column(parts, constant, j, k, share)
    find_within(parts, columns, groups)


@inlined
def _accumulate(factor: Lanes, source: Vector, target: Vector, first: bool) -> None:
    """A term of a sum, of which the `first` overwrites the target."""
    if first:
        for g in range(target.size):
            target[g] = factor * source[g]
    else:
        add_multiple(factor, source, target, target.size)


@inlined
def _accumulate_product(a: Vector, b: Vector, target: Vector, first: bool) -> None:
    if first:
        for g in range(target.size):
            target[g] = a[g] * b[g]
    else:
        add_product(a, b, target)


@inlined
def _factor_groups(parts: Components, groups: ReducedGroups) -> Lanes:
    """Form each group's N and factor it, a cell at a time. Returns Σ log|N|."""
    size = parts.root.size
    count = groups.reduced.width
    width = groups.reduced.size // size
    pivots = (splat(1.0), splat(0.0))
    for j in range(size):
        for k in range(size):
            target = groups.scaled[j * size + k]
            for m in range(max(j, k), size):
                _accumulate(parts.root[m, k], groups.reduced[j * width + m], target, m == max(j, k))
        for k in range(j + 1):
            cell = groups.lower[j * size + k]
            reciprocal = groups.lower[k * size + k]
            for m in range(size):
                _accumulate_product(
                    groups.scaled[j * size + m], groups.scaled[k * size + m], cell, m == 0
                )
            for m in range(k):
                subtract_product(groups.lower[j * size + m], groups.lower[k * size + m], cell)
            if j == k:
                for g in range(count):
                    pivot = maximum(cell[g], 0.0) + 1.0  # the I comes last, so rounding keeps it
                    pivots = multiply_in(pivots, pivot)
                    cell[g] = 1.0 / sqrt(pivot)
            else:
                for g in range(count):
                    cell[g] *= reciprocal[g]
    return lane_total(parts.spread, log_of_product(pivots))


@inlined
def _whiten_groups(size: int, groups: ReducedGroups) -> None:
    width = groups.reduced.size // size
    for j in range(size):
        reciprocal = groups.lower[j * size + j]
        for c in range(width):
            source = groups.reduced[j * width + c]
            target = groups.whitened[j * width + c]
            for k in range(j):
                a = groups.lower[j * size + k]
                b = groups.whitened[k * width + c]
                for g in range(target.size):
                    target[g] = fma(-a[g], b[g], source[g])
                source = target
            for g in range(target.size):
                target[g] = source[g] * reciprocal[g]


@inlined
def _differentiate(parts: Components, groups: ReducedGroups, mode: int) -> None:
    """Leave the derivative by ΛΛᵀ in the workspace.

    Over the groups it is G = Σ (ZᵀV⁻¹Z − Σ ω·aaᵀ), with an a = ZᵀV⁻¹[X y]·c for each row c of the
    products' inverse factor. ω is the counted rows for y's; for X's, 1 under REML and 0 under ML.
    The derivative by Λ is 2GΛ.
    """
    size = parts.root.size
    gradient = parts.workspace
    width = groups.reduced.size // size
    whitened = groups.whitened
    along = groups.along
    for j in range(size):
        for k in range(j + 1):
            gradient[j, k] = 0.0
            for m in range(size):
                gradient[j, k] += long_dot(whitened[m * width + j], whitened[m * width + k], False)
    for c in range(first_weighted_column(parts, mode), width - size):
        if c == 0 and not any_lane(parts.model.inverse[0, 0] > 0.0):
            continue  # there is no intercept
        for j in range(size):
            for k in range(c + 1):
                _accumulate(parts.inverse[c, k], whitened[j * width + size + k], along[j], k == 0)
        for j in range(size):
            for m in range(size):
                _accumulate_product(whitened[m * width + j], along[m], along[size + j], m == 0)
            for k in range(j + 1):
                gradient[j, k] -= column_weight(parts, mode, c) * long_dot(
                    along[size + j], along[size + k], False
                )


@kernel
def _criterion(groups: ReducedGroups, parts: Components, mode: int, active: Mask) -> Lanes:
    size = parts.root.size
    products = parts.products
    width = size + products.size
    whitened = groups.whitened
    cell = 0
    value = _factor_groups(parts, groups)
    _whiten_groups(size, groups)
    for j in range(products.size):
        for k in range(j + 1):
            total = splat(0.0)
            for m in range(size):
                total += long_dot(
                    whitened[m * width + size + j], whitened[m * width + size + k], False
                )
            products[j, k] = groups.within[j, k] + lane_total(parts.spread, total)
    value += profile(parts, mode)
    if mode & NO_GRADIENT:
        return value
    _differentiate(parts, groups, mode)
    for j in range(size):
        for k in range(parts.pattern.blocks[j], j + 1):
            total = splat(0.0)
            for m in range(k, size):
                total = fma(symmetric(parts.workspace, j, m), parts.root[m, k], total)
            parts.newton.gradient[cell] = 2.0 * lane_total(parts.spread, total)
            cell += 1
    return value


_search = searcher(_criterion, ReducedGroups)
find_group_strata = stratifier(_criterion, ReducedGroups)


@inlined
def _write_levels(
    parts: Components,
    groups: ReducedGroups,
    keys: Vector,
    report: Report,
    rows: EffectRows,
    fits: Integers,
    buffers: _Buffers,
) -> None:
    """A group's modes are ΛᵀZᵀV⁻¹r, and their covariance is σ²(I + ΛᵀRᵀRΛ)⁻¹.

    The last evaluation has left ZᵀV⁻¹r, over the length of the residuals r.
    """
    size = parts.root.size
    last = parts.lower.size - 1
    sd = residual_sd(parts)
    modes = part(buffers.level[_MODES], 0, size)
    lower = as_triangle(buffers.level[_EQUATIONS], size)
    cov = as_triangle(buffers.level[_COVARIANCE], size)
    length = 1.0 / parts.lower[last, last]
    for g in range(groups.reduced.width):
        for j in range(size):
            modes[j] = 0.0
            for k in range(j, size):
                modes[j] = fma(parts.root[k, j] * length, groups.along[size + k, g], modes[j])
            for k in range(j + 1):
                lower[j, k] = 1.0 if j == k else 0.0
                for m in range(size):
                    lower[j, k] = fma(
                        groups.scaled[m * size + j, g], groups.scaled[m * size + k, g], lower[j, k]
                    )
        cov[0, 0] = 1.0 / lower[0, 0]
        if size > 1:
            invert_products(lower, part(buffers.level[_WORKSPACE], 0, size), cov)
        write_effects(parts, report, rows, fits, 0, keys[g], modes, cov, sd)


@kernel
def count_levels(parts: Components, grouping: Grouping, weights: Vector, keys: Vector) -> None:
    """A group with no usable row gets no key."""
    levels = splat(0.0)
    for g in range(keys.size):
        present = is_used(grouping, weights, g)
        keys[g] = where(present, grouping.keys[g], NAN)
        levels = levels + where(present, 1.0, 0.0)
    fill(parts.levels, lane_total(parts.spread, levels))


@inlined
def _new_buffers(
    arena: Arena, problems: Problems, work: Work, capacity: int, pattern: Pattern
) -> _Buffers:
    terms = problems.regressors + 1
    size = pattern.blocks.size
    most = most_groups(capacity, pattern.levels, work)
    return _Buffers(
        rows=new_resident(arena, terms, 0, capacity, work.spread),
        grouping=new_grouping(arena, capacity, pattern.levels, work),
        loaded=new_matrix(arena, problems.columns - terms - 1, capacity),
        arranged=new_matrix(arena, size + terms + 2, padded_capacity(capacity, work)),
        groups=new_groups(arena, size, terms + 1, most),
        keys=new_vector(arena, most),
        level=new_matrix(arena, _PER_LEVEL, size * size),
        step=new_vector(arena, terms),
    )


@inlined
def _arrange_columns(
    pattern: Pattern, rows: Resident, given: Matrix, buffers: _Buffers
) -> tuple[Matrix, Vector]:
    """[Z | X y] and the weights, with each group's rows together."""
    grouping = buffers.grouping
    size = pattern.blocks.size
    last = buffers.arranged.size - 1
    columns = submatrix(buffers.arranged, 0, last, arranged_rows(grouping))
    weights = part(buffers.arranged[last], 0, columns.width)
    arrange(grouping, rows.data[WEIGHT], weights)
    for j in range(size):
        if pattern.sources[j] < 0:
            fill(columns[j], 1.0)
        else:
            arrange(grouping, given[pattern.sources[j]], columns[j])
    for j in range(rows.basis.size):
        arrange(grouping, rows.basis[j], columns[size + j])
    arrange(grouping, rows.data[RESIDUAL], columns[last - 1])
    return columns, weights


@inlined
def apply_weights(weights: Vector, columns: Matrix) -> None:
    for i in range(weights.size):
        root = sqrt(weights[i])
        for j in range(columns.size):
            columns[j, i] *= root


@entry
def fit_one_factor(
    arena: Arena,
    problems: Problems,
    work: Work,
    capacity: int,
    pattern: Pattern,
    start: Results,
    results: Results,
    statistics: Table,
    effects: EffectRows,
) -> int:
    """`start` is least squares. The columns after y are the levels, then those of Z."""
    terms = problems.regressors + 1
    size = pattern.blocks.size
    parts = new_components(arena, pattern, terms, 0, work.spread, REACH_OF_SQUARES)
    found = new_found(arena, parts)
    report = new_report(arena, problems, parts, statistics.width)
    buffers = _new_buffers(arena, problems, work, capacity, pattern)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    seen = 0
    solver = report.solver
    step = buffers.step
    no_offsets = part(step, 0, 0)
    for position in range(work.first, work.stop, batch_size(work)):
        batch = locate(problems, work, position, solver.tile.places)
        flags = open_components(start, batch.fits, parts, report)
        failed = (flags & FAILED) != 0
        rows = load_resident(problems, batch, parts.model, failed, solver, buffers.rows)
        given = load_columns(problems, batch, solver.tile, terms + 1, buffers.loaded)
        report.out[CHECKSUM] = check_sum(
            parts.spread, rows.data[WEIGHT], rows.data[RESPONSE], no_offsets
        )
        flags = scale_residuals(parts, report, flags, rows.data[RESIDUAL])

        from_id_bits(given[0])
        count = arrange_groups(batch, given[0], buffers.grouping)
        columns, weights = _arrange_columns(pattern, rows, given, buffers)
        keys = part(buffers.keys, 0, count)
        count_levels(parts, buffers.grouping, weights, keys)
        invalid = standardise(parts, weights, submatrix(columns, 0, size, columns.width))
        flags = judge_levels(parts, flags, invalid, every_lane())
        if problems.weighted:
            apply_weights(weights, columns)

        groups = first_groups(buffers.groups, count)
        reduce_groups(parts, buffers.grouping, columns, groups)
        find_within(parts, columns, groups)
        _separate(parts, columns, groups, solver.solution.constant)
        groups.within[terms, terms] += _LEAST_NOISE
        live = (flags & (FAILED | PERFECT_FIT)) == 0
        flags |= choose(_search(problems, groups, parts, found, live, False), POSTPONED, 0)

        _write_levels(parts, groups, keys, report, effects, batch.fits, buffers)
        if pattern.calibrated:
            find_group_strata(groups, parts, found, report.strata, report.out, True)
        profiled_step(parts, step)
        seen |= close_components(
            parts, found, report, step, 0.0, True, batch.fits, flags, results, statistics, effects
        )
    return seen
