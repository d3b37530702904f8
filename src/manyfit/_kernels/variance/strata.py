"""The error strata of a fitted mixed model, from which its tests are calibrated.

A balanced design has a mean square for each factor and one for the residual. They are independent,
and each is a multiple of a χ². Any other design has approximate ones, by Cholesky's factor of the
information on its variances, with the factors in order of their number of levels (Thompson 1980,
Maximum likelihood estimation of variance components, Series Statistics 11, 545–561).

In the terms of `components.py`, let Vₖ be the change of V when one covariance of the effects moves,
Φ = (XᵀV⁻¹X)⁻¹, and P = V⁻¹ − V⁻¹XΦXᵀV⁻¹. The determinants in the restricted criterion have

    the gradient γₖ = tr(PVₖ)        and the Hessian −J, where Jₖₗ = tr(PVₖPVₗ)

J is twice the expected information, which Kenward and Roger (1997, Biometrics 53, 983–997) use. It
owes nothing to y, and a variance of zero has as much as any other. With J = LLᵀ, and Eₖ for the
change of Φ in the basis where Φ = I, a fit keeps

    the `changes` L⁻¹E,    the `root_df` L⁻¹γ,    and the `biases` L⁻¹·tr(E)

Over a factor's cells, the squares of `root_df` sum to its stratum's degrees of freedom, and their
products with the `biases` to the terms that X takes from it. The residual has the rest of both.

Tests need the mean squares themselves. Maximum likelihood understates them, and a variance that is
held at zero overstates its own. One step of Fisher's scoring of the restricted likelihood, with no
bound, undoes both, and in a balanced design exactly. Its score, times L⁻¹, is the `steps`. Only the
first stratum of a linear model may go under its bound, and only if it has a single variance: that
mean square alone is sure to be positive.

A contrast that two strata measure can do without either, so its variance levels off as one of
theirs grows. For each factor, Φ's slope and its chord to far larger effects show by how much.

A GLM's or a curve's strata are those of its linearisation at the optimum.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, fma, maximum, splat, sqrt, where
from ..._jit.views import (
    Arena,
    Ints,
    Matrix,
    Triangle,
    Vector,
    add_multiple,
    cells,
    copy,
    dot,
    fill,
    new_ints,
    new_matrix,
    new_triangle,
    new_vector,
    overdrawn,
    part,
    rescale,
    triangle_at,
)
from ..inference.model import bilinear
from ..linalg.triangular import compose, eliminate, solve_lower, symmetric
from ..math.elementary import INF
from .components import (
    DESIGN,
    FIXED_BASIS,
    NO_GRADIENT,
    RESTRICTED,
    ROUGH,
    ROWS,
    ROWS_LESS_RANK,
    Components,
    add_outer_product,
    cell_of,
    count_cells,
    every_lane,
    factor_with_floors,
)
from .optimum import Found

# The places in `Strata.residual`. The last two are shares of its variance.
RESIDUAL_DF, RESIDUAL_BIAS, RESIDUAL_STEP, PER_RESIDUAL = range(4)

# Steps of the effects' covariance, as multiples of their stratum's.
_NUDGE = 1e-9  # makes Λ invertible, so that its derivatives give those by ΛΛᵀ
_STEP = 1e-4  # of a difference, which is exact in a balanced design whatever its size
FAR_STEP = 1e3  # about the t²/z² of three degrees of freedom at 1e-6

_LEAST_LEFT = 1e-7  # of tr(V⁻¹Vₖ). With less in γₖ, X has absorbed the factor
_LEAST_OWN = 1e-3  # of Jₖₖ. With a smaller pivot, the variance is one with the earlier ones
_MODE = RESTRICTED | DESIGN | FIXED_BASIS


class Strata(NamedTuple):
    """Views of one row of numbers. The last three have a triangle for each cell or factor."""

    first_cells: Ints  # of each factor, and the end
    residual: Vector
    root_df: Vector
    biases: Vector
    steps: Vector
    changes: Vector
    slopes: Vector
    chords: Vector


class Additions(NamedTuple):
    """Parts of the coefficients' covariance that Φ lacks, each a multiple of one mean square."""

    df: Vector
    variances: Vector  # a triangle for each, in the basis where Φ = I


class StrataWork(NamedTuple):
    first_cells: Ints
    order: Ints  # of the cells, with those of the factor with the fewest levels first
    axes: Matrix  # for each cell a column w of Z's effects: its step adds a multiple of wwᵀ to ΛΛᵀ
    base: Triangle  # the Λ from which the steps are taken
    factor: Triangle  # of Φ⁻¹ there, with its own diagonal
    by_covariance: Triangle  # the determinants' derivatives by ΛΛᵀ
    gradient: Vector  # γ, in that order, as is the next
    lower: Triangle  # L
    square: Triangle
    kept: Matrix  # the triangles of the fit itself, meanwhile


@inlined
def strata_width(first_cells: Ints, terms: int) -> int:
    factors = first_cells.size - 1
    count = first_cells[factors]
    return PER_RESIDUAL + 3 * count + (count + 2 * factors) * (terms * (terms + 1) // 2)


@inlined
def as_strata(values: Vector, first_cells: Ints, terms: int) -> Strata:
    """The last of these values."""
    factors = first_cells.size - 1
    count = first_cells[factors]
    triangle = terms * (terms + 1) // 2
    residual = values.size - strata_width(first_cells, terms)
    root_df = residual + PER_RESIDUAL
    biases = root_df + count
    steps = biases + count
    changes = steps + count
    slopes = changes + count * triangle
    chords = slopes + factors * triangle
    return Strata(
        first_cells,
        part(values, residual, root_df),
        part(values, root_df, biases),
        part(values, biases, steps),
        part(values, steps, changes),
        part(values, changes, slopes),
        part(values, slopes, chords),
        part(values, chords, values.size),
    )


@inlined
def as_additions(values: Vector, terms: int) -> Additions:
    count = values.size // (1 + terms * (terms + 1) // 2)
    return Additions(part(values, 0, count), part(values, count, values.size))


@kernel
def new_strata_work(arena: Arena, parts: Components) -> StrataWork:
    pattern = parts.pattern
    size = parts.root.size
    count = count_cells(pattern)
    terms = parts.products.size - 1
    work = StrataWork(
        first_cells=new_ints(arena, pattern.factors[size - 1] + 2),
        order=new_ints(arena, count),
        axes=new_matrix(arena, count, size),
        base=new_triangle(arena, size),
        factor=new_triangle(arena, terms),
        by_covariance=new_triangle(arena, size),
        gradient=new_vector(arena, count),
        lower=new_triangle(arena, count),
        square=new_triangle(arena, terms),
        kept=new_matrix(arena, 4, max(cells(parts.root).size, cells(parts.products).size)),
    )
    if not overdrawn(arena):
        for cell in range(count):  # a fit that fails is reported with no strata found
            work.order[cell] = cell
        work.first_cells[0] = 0
        for j in range(size):
            work.first_cells[pattern.factors[j] + 1] = cell_of(pattern, j, j) + 1
    return work


@kernel
def _exchange(parts: Components, kept: Matrix, restores: bool) -> None:
    """Put aside what the steps will overwrite, or take it back."""
    triangles = parts.root, parts.products, parts.lower, parts.inverse
    for k in range(kept.size):
        own = cells(triangles[k])
        aside = part(kept[k], 0, own.size)
        if restores:
            copy(aside, own)
        else:
            copy(own, aside)


@inlined
def _choose_axes(parts: Components, work: StrataWork) -> None:
    """Each is a column of the strata's own factor, or the sum of two. So no step leaves the
    covariances, even from their edge.
    """
    pattern = parts.pattern
    scales = parts.workspace
    factor_with_floors(parts, scales)
    for j in range(scales.size):
        for k in range(pattern.blocks[j], j + 1):
            axis = work.axes[cell_of(pattern, j, k)]
            for m in range(scales.size):
                axis[m] = scales[m, k] if m >= k else splat(0.0)
                if k < j <= m:
                    axis[m] += scales[m, j]


@inlined
def _order_cells(parts: Components, work: StrataWork) -> None:
    """Several factors come only with one problem in all the lanes."""
    pattern = parts.pattern
    for j in range(parts.root.size):
        place = 0
        for m in range(parts.root.size):
            margin = parts.levels[j][0] - parts.levels[m][0]
            if margin > 0.0 or (m < j and not margin < 0.0):
                place += m + 1 - pattern.blocks[m]
        for k in range(pattern.blocks[j], j + 1):
            work.order[place + k - pattern.blocks[j]] = cell_of(pattern, j, k)


@kernel
def _add_along(parts: Components, work: StrataWork, cell: int, step: float) -> None:
    copy(work.axes[cell], parts.column)
    rescale(math.sqrt(step), parts.column)
    add_outer_product(parts.root, parts.column)


@kernel
def _widen_factor(parts: Components, work: StrataWork, factor: int, step: float) -> None:
    """Add this multiple of its stratum's covariance to that of a factor's effects."""
    for j in range(parts.root.size):
        if parts.pattern.factors[j] == factor:
            _add_along(parts, work, cell_of(parts.pattern, j, j), step)


@kernel
def _find_by_covariance(parts: Components, target: Triangle) -> None:
    """Solve for G, when the optimiser's gradient holds the lower triangle of 2GΛ."""
    root = parts.root
    pattern = parts.pattern
    fill(cells(target), 0.0)
    for k in range(root.size - 1, -1, -1):
        for j in range(root.size - 1, k - 1, -1):
            if pattern.blocks[j] <= k:
                total = 0.5 * parts.newton.gradient[cell_of(pattern, j, k)]
                for m in range(k + 1, root.size):
                    total -= symmetric(target, j, m) * root[m, k]
                target[j, k] = total / root[k, k]


@inlined
def _keep_factor(parts: Components, factor: Triangle) -> None:
    for j in range(factor.size):
        copy(parts.lower[j], factor[j])
        factor[j, j] = 1.0 / factor[j, j]


@kernel
def _find_change(parts: Components, work: StrataWork, step: float, change: Triangle) -> Lanes:
    """Of Φ since the base, over the step that led here. Returns its trace."""
    square = work.square
    trace = splat(0.0)
    copy(part(cells(parts.inverse), 0, cells(square).size), cells(square))
    compose(square, work.factor)
    for j in range(square.size):
        for k in range(j + 1):
            total = splat(-1.0 if j == k else 0.0)
            for m in range(j, square.size):
                total = fma(square[m, j], square[m, k], total)
            change[j, k] = total / step
        trace += change[j, j]
    return trace


@inlined
def _eliminate_cell(work: StrataWork, strata: Strata, place: int, trace: Lanes) -> None:
    """After a step along this cell's axis: its row of L, and its parts of the strata.

    A step h of rank one lowers γₗ by h·Jₖₗ/(1 + h·Jₖₖ/γₖ) in a balanced design, and the fall of γₖ
    itself gives that divisor.
    """
    cell = work.order[place]
    row = work.lower[place]
    terms = work.square.size
    own = work.gradient[place]
    moved = splat(0.0)
    for m in range(place + 1):
        axis = work.axes[work.order[m]]
        moved = bilinear(work.by_covariance, axis, axis)
        row[m] = (work.gradient[m] - moved) / _STEP
    is_left = own > _LEAST_LEFT * (own + abs(trace))
    rescale(where(is_left, own / moved, 0.0), row)

    least = _LEAST_OWN * row[place]
    pivot = eliminate(work.lower, row, place)
    scale = row[place] = where(is_left & (pivot > least) & (pivot > 0.0), 1.0 / sqrt(pivot), 0.0)
    change = cells(triangle_at(strata.changes, cell, terms))
    for m in range(place):
        other = work.order[m]
        own -= row[m] * strata.root_df[other]
        trace -= row[m] * strata.biases[other]
        add_multiple(-row[m], cells(triangle_at(strata.changes, other, terms)), change, change.size)
    strata.root_df[cell] = own * scale
    strata.biases[cell] = trace * scale
    rescale(where(is_left, scale, 1.0), change)  # with no `root_df`, it shows what has no test


@inlined
def _add_to_slope(parts: Components, strata: Strata, cell: int) -> None:
    """A variance's change is part of its factor's slope, and a covariance's is not."""
    terms = parts.products.size - 1
    for j in range(parts.root.size):
        if cell_of(parts.pattern, j, j) == cell:
            slope = cells(triangle_at(strata.slopes, parts.pattern.factors[j], terms))
            add_multiple(1.0, cells(triangle_at(strata.changes, cell, terms)), slope, slope.size)


@inlined
def _score_at_bound(parts: Components, found: Found, work: StrataWork) -> Lanes:
    """Of the first stratum's variance, if that is alone and at zero.

    There the criterion goes as the square of its parameter, so the Hessian holds its slope.
    """
    pattern = parts.pattern
    cell = work.order[0]
    score = splat(0.0)
    for j in range(parts.root.size):
        first = work.first_cells[pattern.factors[j]]
        if first == cell and work.first_cells[pattern.factors[j] + 1] == cell + 1:
            scale = work.axes[cell, j] / found.anchor[j, j]
            slope = 0.5 * found.hessian[cell, cell] * scale * scale
            score = where(found.point[cell] == 0.0, -maximum(slope, 0.0), 0.0)
    return score


@inlined
def _find_steps(parts: Components, found: Found, work: StrataWork, strata: Strata) -> None:
    scores = work.gradient  # which has served
    fill(scores, 0.0)
    if found.point.size == scores.size:  # a linear model, whose β is not searched for
        scores[0] = _score_at_bound(parts, found, work)
    solve_lower(work.lower, scores, scores, scores.size)
    for place in range(scores.size):
        cell = work.order[place]
        strata.steps[cell] = scores[place] + (
            splat(0.0) if parts.pattern.reml else strata.biases[cell]
        )


@inlined
def _find_residual(parts: Components, strata: Strata, has_noise: bool) -> None:
    count = strata.root_df.size
    left = parts.tallies[ROWS_LESS_RANK]
    rank = parts.tallies[ROWS] - left
    own = left - dot(strata.root_df, strata.root_df, count) if has_noise else splat(INF)
    df = maximum(own, 1.0)
    step = (splat(0.0) if parts.pattern.reml else rank) - dot(strata.root_df, strata.steps, count)
    strata.residual[RESIDUAL_DF] = own
    strata.residual[RESIDUAL_BIAS] = (
        maximum(rank - dot(strata.root_df, strata.biases, count), 0.0) / df
    )
    strata.residual[RESIDUAL_STEP] = maximum(step, 0.0) / df


def stratifier(criterion: Callable, State: Any) -> Any:
    """A kernel that finds the strata at the Λ of the last evaluation, and leaves that as it was.

    `criterion` is as for `searcher`, and must be that of a linear model in the mode DESIGN.
    """

    @kernel
    def find_strata(
        state: State,
        parts: Components,
        found: Found,
        work: StrataWork,
        out: Vector,
        has_noise: bool,
    ) -> None:
        """They end the row `out`."""
        terms = work.square.size
        factors = work.first_cells.size - 1
        strata = as_strata(out, work.first_cells, terms)
        _exchange(parts, work.kept, False)
        _choose_axes(parts, work)
        _order_cells(parts, work)

        for factor in range(factors):
            _widen_factor(parts, work, factor, _NUDGE)
        copy(cells(parts.root), cells(work.base))
        criterion(state, parts, _MODE, every_lane())
        _keep_factor(parts, work.factor)
        _find_by_covariance(parts, work.by_covariance)
        for place in range(work.order.size):
            axis = work.axes[work.order[place]]
            work.gradient[place] = bilinear(work.by_covariance, axis, axis)

        fill(strata.slopes, 0.0)
        for place in range(work.order.size):
            cell = work.order[place]
            copy(cells(work.base), cells(parts.root))
            _add_along(parts, work, cell, _STEP)
            criterion(state, parts, _MODE, every_lane())
            _find_by_covariance(parts, work.by_covariance)
            trace = _find_change(parts, work, _STEP, triangle_at(strata.changes, cell, terms))
            _add_to_slope(parts, strata, cell)
            _eliminate_cell(work, strata, place, trace)
        _find_steps(parts, found, work, strata)
        _find_residual(parts, strata, has_noise)

        for factor in range(factors):
            copy(cells(work.base), cells(parts.root))
            _widen_factor(parts, work, factor, FAR_STEP)
            criterion(state, parts, _MODE | NO_GRADIENT | ROUGH, every_lane())
            chord = triangle_at(strata.chords, factor, terms)
            _find_change(parts, work, FAR_STEP, chord)
        _exchange(parts, work.kept, True)

    return find_strata
