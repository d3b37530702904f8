"""Cox's (1972) partial likelihood, and Newton's method on it.

With Z the basis, a row has η = offset + zᵀθ and the risk r = weight·exp(η). For event k, let Sₖ be
the sum of the risks in its risk set, mₖ the mean of z there, weighted by risk, and ωₖ the mean
weight of the events at its time. Row i then expects Hᵢ = rᵢ·Σ ωₖ/Sₖ events while it is at risk, and

    deviance = 2·Σ ωₖ·log Sₖ − 2·Σ δᵢηᵢ,    g = Σ (δᵢ − Hᵢ)·zᵢ,    J = Σ Hᵢzᵢzᵢᵀ − Σ ωₖmₖmₖᵀ,

where δᵢ is the row's weight if it is an event, and otherwise 0.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import (
    Lanes,
    Mask,
    any_lane,
    fma,
    lane_max,
    maximum,
    minimum,
    no_lanes,
    splat,
    sqrt,
    where,
)
from ..._jit.views import (
    Ints,
    Matrix,
    Triangle,
    Vector,
    cells,
    columns_of,
    copy,
    dot,
    fill,
    largest_size,
    part,
    rescale,
    submatrix,
)
from ..._kernels.batch.problems import BLOCK, lane_total
from ..._kernels.linalg.products import add_cross_products
from ..._kernels.linalg.triangular import eliminate, invert_lower
from ..._kernels.math.elementary import INF, NAN, exp, log, log_of_product, multiply_in, plain_log
from ..._kernels.refit.fixed_term import FixedTerm, solve_with_fixed
from ..._kernels.refit.halving import conclude_step, judge_trial, start_iteration, take_step
from ..._kernels.refit.resident import Resident, Solver, combine, project, solve_weighted
from ..._kernels.refit.separation import LONGEST_STEP
from .risk_sets import (
    EVENT_WEIGHT,
    OFFSET,
    SHIFT,
    TIE_WEIGHT,
    WEIGHT,
    RiskSets,
    over_risk_sets,
    shift_risks,
    while_at_risk,
)

# Rows of `State.rows`: η, r, 1/S, ω/S and H, of which the third and fourth are 0 but for events.
ETA, RISK, PER_RISK, HAZARD, EXPECTED, WORK, OTHER_WORK, ROWS_END = range(8)
_WIDEST = 250.0  # up to this |η|, even the square of a sum of risks is within a float's range
_LEAST_AT_RISK = 1e-290  # only with late entry can a sum be smaller, and about to underflow
PIVOT_FLOOR = 1e-13  # of Σ Hz², from which J is a difference: a smaller pivot is rounding
_ROUNDING = 1e-13  # the share of the deviance and of its size by which it may seem to rise
_SLOW = 0.05  # near a finite optimum, each decrement is a far smaller share of the last
_LEVELLED = 1e-8  # a slow decrement this small is what is left of a monotone likelihood's rise


class State(NamedTuple):
    """A tile's fits. All but the coefficients are as `evaluate` last left them."""

    sets: RiskSets
    basis: Matrix
    means: Matrix  # m, and 0 for a row that is no event
    rows: Matrix
    solver: Solver  # J, and its factor
    coef: Vector  # θ
    step: Vector
    proposal: Vector  # g, and then the step from there
    in_model: Vector  # 0 for a column that is aliased, and otherwise 1
    squares: Vector  # Σ Hz²
    pivots: Vector  # of J
    stop: Ints
    weighted: bool
    unit: Lanes  # the mean weight of an event, which the deviance and J go by


class Descended(NamedTuple):
    deviance: Lanes
    steps: Lanes
    failed: Mask
    levelled: Mask  # the likelihood was still rising, towards a limit
    score: Lanes  # the score statistic of a term that is held
    largest: Lanes  # |η|


@inlined
def greatest(spread: bool, value: Lanes) -> Lanes:
    """Completes a maximum over rows."""
    return lane_max(value) if spread else value


@kernel
def largest_over_rows(spread: bool, values: Vector) -> Lanes:
    return greatest(spread, largest_size(values))


@kernel
def combine_columns(columns: Matrix, coef: Vector, start: Vector, values: Vector) -> None:
    """values = start + columns·coef. An empty start is zero."""
    combine(Resident(columns, columns, False), coef, start, values)
    if not coef.size:
        fill(values, 0.0)
        copy(start, values)


@kernel
def project_columns(spread: bool, columns: Matrix, values: Vector, products: Vector) -> None:
    project(Resident(columns, columns, spread), values, products)


@inlined
def risk_set_means(state: State, values: Vector, means: Vector) -> None:
    """It may be in place."""
    over_risk_sets(state.sets, state.rows[RISK], values, state.rows[PER_RISK], means)


@inlined
def expected_sums(state: State, values: Vector, sums: Vector) -> None:
    """As H, with each event's ω/S multiplied by its value. It may be in place."""
    while_at_risk(state.sets, state.rows[HAZARD], values, state.rows[RISK], sums)


@kernel
def _add_squares(solver: Solver, columns: Matrix, weights: Vector, products: Triangle) -> None:
    """Add Σ weight·xxᵀ. Empty weights are all 1."""
    for start in range(0, columns.width, BLOCK):
        block = columns_of(columns, start, min(start + BLOCK, columns.width))
        if weights.size and columns.size:
            scaled = submatrix(solver.block, 0, block.size, block.width)
            for i in range(block.width):
                scaled[0, i] = sqrt(maximum(weights[start + i], 0.0))
            for j in range(block.size - 1, -1, -1):
                for i in range(block.width):
                    scaled[j, i] = block[j, i] * scaled[0, i]
            block = scaled
        add_cross_products(block, 0, products, solver.tile.ahead)


@kernel
def sum_information(state: State, expected: Vector, tie_weights: Vector, total: Triangle) -> None:
    """J, for these H and ω. Overwrites the solver's factor, and sets `squares`."""
    spread = state.sets.spread
    of_means = state.solver.lower
    fill(cells(total), 0.0)
    fill(cells(of_means), 0.0)
    _add_squares(state.solver, state.basis, expected, total)
    _add_squares(state.solver, state.means, tie_weights, of_means)
    for j in range(total.size):
        state.squares[j] = lane_total(spread, total[j, j])
        for k in range(j + 1):
            total[j, k] = lane_total(spread, total[j, k] - of_means[j, k])


@inlined
def _factor_information(state: State) -> None:
    solver = state.solver
    for j in range(state.coef.size):
        state.pivots[j] = eliminate(solver.lower, solver.products[j], j)
        pivot = maximum(state.pivots[j], fma(PIVOT_FLOOR, state.squares[j], 1e-200))
        solver.lower[j, j] = where(state.in_model[j] != 0.0, 1.0 / sqrt(pivot), 0.0)
    invert_lower(solver.lower, solver.inverse, state.coef.size)


@inlined
def _find_risks(state: State) -> tuple[Lanes, Lanes]:
    """Returns Σ δ·(η − SHIFT), and the largest |η|."""
    sets = state.sets
    rows = state.rows
    combine_columns(state.basis, state.coef, sets.given[OFFSET], rows[ETA])
    largest = largest_over_rows(sets.spread, rows[ETA])
    shift_risks(sets, largest > _WIDEST, rows[ETA])
    of_events = splat(0.0)
    if not any_lane(largest != 0.0):  # as at the start
        copy(sets.given[WEIGHT], rows[RISK])
        return of_events, largest
    for i in range(rows.width):
        eta = minimum(rows[ETA, i] - sets.data[SHIFT, i], _WIDEST)  # only an absent row's is more
        rows[RISK, i] = sets.given[WEIGHT, i] * exp(eta)
        of_events = fma(sets.data[EVENT_WEIGHT, i], eta, of_events)
    return of_events, largest


@inlined
def _find_hazards(state: State) -> Lanes:
    """Returns Σ ω·log S, or NaN if some S has been lost to rounding."""
    sets = state.sets
    rows = state.rows
    tie_weights = sets.data[TIE_WEIGHT]
    none = part(tie_weights, 0, 0)
    over_risk_sets(sets, rows[RISK], none, none, rows[PER_RISK])
    logs = splat(0.0)
    product = (splat(1.0), splat(0.0))  # without weights, it saves the logarithms
    lost = no_lanes()
    for i in range(rows.width):
        is_event = tie_weights[i] != 0.0
        at_risk = where(is_event, rows[PER_RISK, i], 1.0)
        lost |= is_event & ~(at_risk > _LEAST_AT_RISK)
        rows[PER_RISK, i] = where(is_event, 1.0 / at_risk, 0.0)
        rows[HAZARD, i] = tie_weights[i] * rows[PER_RISK, i]
        if state.weighted:
            logs = fma(tie_weights[i], plain_log(at_risk), logs)
        else:
            product = multiply_in(product, at_risk)
    return where(lost, NAN, logs + log_of_product(product))


@kernel
def evaluate(state: State) -> tuple[Lanes, Lanes, Lanes]:
    """Returns the deviance at the coefficients, the size that its rounding goes by, and the
    largest |η|. Leaves g in the proposal.
    """
    sets = state.sets
    rows = state.rows
    of_events, largest = _find_risks(state)
    of_risk_sets = _find_hazards(state)
    expected_sums(state, part(rows[WORK], 0, 0), rows[EXPECTED])
    events = splat(0.0)
    for i in range(rows.width):
        rows[WORK, i] = sets.data[EVENT_WEIGHT, i] - rows[EXPECTED, i]
        events += sets.data[EVENT_WEIGHT, i]
    project_columns(sets.spread, state.basis, rows[WORK], state.proposal)
    for j in range(state.coef.size):
        risk_set_means(state, state.basis[j], state.means[j])
    tie_weights = part(sets.data[TIE_WEIGHT], 0, rows.width if state.weighted else 0)
    sum_information(state, rows[EXPECTED], tie_weights, state.solver.products)
    _factor_information(state)
    deviance = 2.0 * lane_total(sets.spread, of_risk_sets - of_events)
    size = lane_total(sets.spread, events) * (1.0 + largest + abs(log(state.unit)))
    return deviance, size, largest


@kernel
def safe_share(state: State, move: Vector, largest: Lanes) -> Lanes:
    """The share of a move that changes no η by more than LONGEST_STEP, or than the largest |η|.

    The deviance alone would let a rare exposure overshoot until its information is lost.
    """
    changes = state.rows[WORK]
    combine_columns(state.basis, move, part(changes, 0, 0), changes)
    return minimum(
        1.0, maximum(largest, LONGEST_STEP) / largest_over_rows(state.sets.spread, changes)
    )


@kernel
def descend(
    state: State,
    fixed: FixedTerm,
    active: Mask,
    tolerance: Lanes,
    max_steps: int,
    first: tuple[Lanes, Lanes, Lanes],
) -> Descended:
    """Iterate the active lanes until Newton's decrement is within the tolerance.

    `first` is what `evaluate` gave at the start. Each lane stays where it was before its last step,
    which is left in `step`.
    """
    proposal = state.proposal
    deviance, size, largest = first
    iteration = start_iteration(active, INF)
    last_decrement = splat(INF)
    levelled = no_lanes()
    score = splat(0.0)
    # In the basis of least squares, with no weights, no row is longer than 1.
    longest = INF if fixed.axis.size or state.weighted else 1.0
    for j in range(proposal.size):
        state.step[j] = where(active, 0.0, state.step[j])
    while not state.stop[0]:
        if fixed.axis.size:
            decrement, score = solve_with_fixed(state.solver, fixed, proposal)
        else:
            decrement = solve_weighted(state.solver, proposal)
        iteration = judge_trial(iteration, where(decrement < INF, deviance, NAN), size, _ROUNDING)
        accepted = iteration.accepted
        is_slow = accepted & (decrement > _SLOW * last_decrement)
        levelled |= is_slow & (decrement < _LEVELLED * state.unit)
        last_decrement = where(accepted, decrement, last_decrement)
        finished = levelled | (accepted & (decrement <= tolerance))
        iteration = conclude_step(iteration, finished, max_steps)
        onward = accepted & iteration.active
        is_long = onward & ~(dot(proposal, proposal, proposal.size) * longest < LONGEST_STEP**2)
        if any_lane(is_long):
            rescale(where(is_long, safe_share(state, proposal, largest), 1.0), proposal)
        take_step(iteration, proposal, state.step, state.coef)
        if not any_lane(iteration.active):
            break
        deviance, size, largest = evaluate(state)
    return Descended(iteration.loss, iteration.steps, iteration.failed, levelled, score, largest)
