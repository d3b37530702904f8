"""Adaptive Gauss–Hermite quadrature over each group's effects, for a model of one factor.

In the terms of `laplace.py`, let a group's H be LLᵀ. A grid of nodes x and weights w for N(0, I) is
moved to u = û + L⁻ᵀx, and the group adds to Laplace's criterion

    −2·log Σ w·exp(|x|²/2)·exp(−(D(u) − D(û))/2)

(Pinheiro and Chao 2006, Journal of Computational and Graphical Statistics 15, 58–81). The terms of
that sum, as shares of it, are the posterior that E[·] averages over.

At a node, row i has η = η̂ᵢ + bᵢᵀx, where bᵢ = L⁻¹aᵢ, and a score sᵢ. The prior of effect j is like
one more row, with a = eⱼ, η = uⱼ and s = −uⱼ. Summing over both kinds, the gradient is exact for
the grid as it moves: the criterion changes

    with ηᵢ by −2·E[sᵢ], and with aᵢ by −2·E[sᵢ·u];
    with û by −2·Σ aᵢ·E[sᵢ];
    with H by L⁻ᵀML⁻¹, where M is symmetric and its lower triangle is that of I + Σ E[sᵢ·x]·bᵢᵀ.

The last two vanish as the grid becomes exact.
"""

import math

from ...._jit.decorators import inlined, kernel
from ...._jit.lanes import WIDTH, fma, lane_sum, minimum, splat
from ...._jit.views import (
    Arena,
    Floats,
    Matrix,
    Table,
    Vector,
    add_multiple,
    as_floats,
    columns_of,
    dot,
    fill,
    floats_from,
    new_matrix,
    new_table,
    overdrawn,
    rescale,
)
from ...linalg.dense import solve_backward, solve_forward
from ...math.elementary import NAN, exp
from ...math.families import cumulant, inverse_link
from ...refit.newton import ETA
from ...refit.resident import RESPONSE, WEIGHT
from ..crossing import GROUP_COUNT, group_cells
from ..equations import group_block
from ..problem import ADJOINT, BY_PREDICTOR, MEAN_SCORE, MODES, TEMPORARY, Problem, Quadrature
from .dispersion import (
    ALPHA,
    BY_ALPHA,
    Observation,
    canonical_link,
    canonical_row,
    deviance_by_dispersion,
    is_overdispersed,
)

# The rows of `Quadrature.per_node`.
_POSTERIOR, _AT_NODES, _PER_NODE = range(3)
# The rows of `Quadrature.per_effect`: b, E[s·x] or another product, and then the rows of M.
_WHITENED, _PRODUCT, _MIDDLE = range(3)
_LARGEST_MEAN = 1e150  # a node with a larger one has no weight, and 0 × ∞ would be NaN


@inlined
def new_quadrature(arena: Arena, grid: Table) -> Quadrature:
    """From a grid whose nodes fill the lanes."""
    size = grid.size - 1
    width = grid.width // WIDTH
    quadrature = Quadrature(
        new_matrix(arena, grid.size, width),
        new_matrix(arena, _PER_NODE, width),
        new_table(arena, _MIDDLE + size, size),
    )
    if not overdrawn(arena):
        for j in range(grid.size):
            for node in range(grid.width):
                as_floats(quadrature.grid[j])[node] = grid[j, node]
    return quadrature


@inlined
def without_nodes(quadrature: Quadrature) -> Quadrature:
    return Quadrature(columns_of(quadrature.grid, 0, 0), quadrature.per_node, quadrature.per_effect)


@inlined
def has_nodes(quadrature: Quadrature) -> bool:
    return quadrature.grid.width > 0


@inlined
def _total(values: Vector) -> float:
    total = splat(0.0)
    for k in range(values.size):
        total += values[k]
    return lane_sum(total)[0]


@kernel
def _place_nodes(quadrature: Quadrature, factor: Table, at_mode: float) -> None:
    """Turn the row a in _WHITENED into b, and leave its η at each node in _AT_NODES."""
    whitened = quadrature.per_effect[_WHITENED]
    etas = quadrature.per_node[_AT_NODES]
    solve_forward(factor, whitened)
    fill(etas, at_mode)
    for j in range(whitened.size):
        add_multiple(whitened[j], quadrature.grid[j], etas, etas.size)


@inlined
def _load_row(scaled: Matrix, cell: int, row: Floats) -> None:
    for j in range(row.size):
        row[j] = as_floats(scaled[j])[cell]


@inlined
def _load_prior(effect: int, row: Floats) -> None:
    for j in range(row.size):
        row[j] = 1.0 if j == effect else 0.0


@inlined
def _observation(problem: Problem, cell: int) -> Observation:
    """One row, in every lane."""
    data = problem.rows.data
    given = Observation(
        splat(as_floats(data[RESPONSE])[cell]),
        splat(as_floats(data[WEIGHT])[cell]),
        splat(as_floats(data[ETA])[cell]),
    )
    return canonical_row(problem.family, problem.dispersion, given)


@inlined
def _find_posterior(problem: Problem, group: int, factor: Table) -> float:
    """Returns the sum over the nodes."""
    crossing = problem.system.crossing
    quadrature = problem.quadrature
    data = problem.rows.data
    link = canonical_link(problem.family)
    row = quadrature.per_effect[_WHITENED]
    etas = quadrature.per_node[_AT_NODES]
    rise = posterior = quadrature.per_node[_POSTERIOR]  # first (D(u) − D(û))/2
    fill(rise, 0.0)
    for j in range(row.size):
        mode = problem.vectors[MODES, group * row.size + j]
        _load_prior(j, row)
        _place_nodes(quadrature, factor, mode)
        for k in range(rise.size):
            rise[k] += 0.5 * (etas[k] * etas[k] - mode * mode)
    start, stop = group_cells(crossing, group)
    for at in range(start, stop):
        cell = crossing.cells[at]
        y, weight, eta = _observation(problem, cell)
        at_mode = as_floats(data[TEMPORARY])[cell]
        _load_row(problem.system.scaled, cell, row)
        _place_nodes(quadrature, factor, eta[0])
        for k in range(rise.size):
            rise[k] += weight * (cumulant(link, etas[k]) - at_mode - y * (etas[k] - eta))
    for k in range(rise.size):
        posterior[k] = quadrature.grid[row.size, k] * exp(-rise[k])
    total = _total(posterior)
    rescale(1.0 / total, posterior)
    return total


@kernel
def _average_scores(quadrature: Quadrature) -> float:
    """From a row's s in _AT_NODES: leave E[s·x] in _PRODUCT, add to M, and return E[s]."""
    scores = quadrature.per_node[_AT_NODES]
    small = quadrature.per_effect
    for k in range(scores.size):
        scores[k] *= quadrature.per_node[_POSTERIOR, k]
    for j in range(small.width):
        moment = small[_PRODUCT, j] = lane_sum(dot(scores, quadrature.grid[j], scores.size))[0]
        for k in range(j + 1):
            small[_MIDDLE + j, k] += moment * small[_WHITENED, k]
    return _total(scores)


@inlined
def _differentiate_dispersion(problem: Problem, cell: int) -> None:
    """From a row's logits in _AT_NODES: add the mean of its deviance's derivative to BY_ALPHA."""
    data = problem.rows.data
    per_node = problem.quadrature.per_node
    state = problem.dispersion.state
    y = as_floats(data[RESPONSE])[cell]
    total = splat(0.0)
    for k in range(per_node.width):
        mean = minimum(exp(per_node[_AT_NODES, k]) / state[ALPHA], _LARGEST_MEAN)
        total = fma(per_node[_POSTERIOR, k], deviance_by_dispersion(y, mean, state[ALPHA]), total)
    state[BY_ALPHA] += as_floats(data[WEIGHT])[cell] * lane_sum(total)[0]


@inlined
def _differentiate_scores(problem: Problem, group: int, factor: Table) -> None:
    """Find M, MEAN_SCORE, the derivative by û, and that by each aᵢ less its part −2·E[sᵢ]·û."""
    system = problem.system
    quadrature = problem.quadrature
    data = problem.rows.data
    small = quadrature.per_effect
    size = small.width
    values = quadrature.per_node[_AT_NODES]
    by_mode = floats_from(problem.vectors[ADJOINT], group * size, size)
    for j in range(size):
        _load_prior(j, small[_MIDDLE + j])  # M starts as I
    for j in range(size):
        _load_prior(j, small[_WHITENED])
        _place_nodes(quadrature, factor, problem.vectors[MODES, group * size + j])
        rescale(-1.0, values)
        by_mode[j] = -2.0 * _average_scores(quadrature)
    start, stop = group_cells(system.crossing, group)
    for at in range(start, stop):
        cell = system.crossing.cells[at]
        y, weight, eta = _observation(problem, cell)
        _load_row(system.scaled, cell, small[_WHITENED])
        _place_nodes(quadrature, factor, eta[0])
        if is_overdispersed(problem.family):
            _differentiate_dispersion(problem, cell)
        for k in range(values.size):
            mean = inverse_link(canonical_link(problem.family), values[k]).value
            values[k] = weight * (y - minimum(mean, _LARGEST_MEAN))
        score = _average_scores(quadrature)
        as_floats(data[MEAN_SCORE])[cell] = score
        solve_backward(factor, small[_PRODUCT])
        for j in range(size):
            by_mode[j] -= 2.0 * score * as_floats(system.scaled[j])[cell]
            as_floats(system.row_gradients[j])[cell] = -2.0 * small[_PRODUCT, j]


@inlined
def _differentiate_scale(problem: Problem, group: int, factor: Table) -> None:
    """Through H, the criterion changes with aᵢ by 2wᵢL⁻ᵀMbᵢ, and with wᵢ by bᵢᵀMbᵢ."""
    system = problem.system
    small = problem.quadrature.per_effect
    row = small[_WHITENED]
    product = small[_PRODUCT]
    start, stop = group_cells(system.crossing, group)
    for at in range(start, stop):
        cell = system.crossing.cells[at]
        _load_row(system.scaled, cell, row)
        solve_forward(factor, row)
        by_weight = 0.0
        for j in range(row.size):
            product[j] = 0.0
            for k in range(row.size):
                product[j] += small[_MIDDLE + max(j, k), min(j, k)] * row[k]
            by_weight += row[j] * product[j]
        as_floats(problem.rows.data[BY_PREDICTOR])[cell] = by_weight
        solve_backward(factor, product)
        weight = as_floats(system.weights)[cell]
        for j in range(row.size):
            as_floats(system.row_gradients[j])[cell] += 2.0 * weight * product[j]


@kernel
def integrate_groups(problem: Problem) -> float:
    """At the modes, with H factored. Returns what quadrature adds to Laplace's criterion.

    The derivatives by A are left in the `row_gradients`, those by the weights in BY_PREDICTOR,
    and those by the modes in ADJOINT.
    """
    system = problem.system
    data = problem.rows.data
    fill(data[MEAN_SCORE], 0.0)
    for i in range(data.width):
        given = Observation(data[RESPONSE, i], data[WEIGHT, i], data[ETA, i])
        centre = canonical_row(problem.family, problem.dispersion, given).centre
        data[TEMPORARY, i] = cumulant(canonical_link(problem.family), centre)
    change = 0.0
    for group in range(system.crossing.counts[GROUP_COUNT]):
        if system.stop[0]:
            return NAN
        factor = group_block(system.blocks, group, system.z.size)
        change -= 2.0 * math.log(_find_posterior(problem, group, factor))
        _differentiate_scores(problem, group, factor)
        _differentiate_scale(problem, group, factor)
    return change
