"""The sandwich variance of a cumulative hazard, from each unit's influence on it (Lin 2000).

A unit is a cluster, or else a row. In the notation of `partial.py`, and at fixed coefficients, row
i's influence on its stratum's Λ = Σ ω/S is, with sums over the events up to that time,

    aᵢ = δᵢ/Sᵢ − rᵢ·Σ ω/S²,    of which the first counts from its event, the second while at risk.

With A a unit's sum of those and U its score (`residuals.py`), its influence on the logarithm of the
cumulative hazard at x is A/Λ + gᵀU, where g is Tx − m̄ as in `baseline.py`. So the variance is

    ΣA²/Λ² + 2·gᵀΣAU/Λ + gᵀMg.

The second sum is linear in the rows, and is a running one. The first is kept up to date by a
*sweep* from the earliest time to the latest. The A of a stratum add up to zero, so the factor
G/(G − 1) of their squares counts that stratum's clusters alone.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import WIDTH, Mask, fma, lane_numbers, minimum, splat, to_integers, where
from ..._jit.views import (
    Arena,
    Floats,
    IntegerVector,
    Matrix,
    as_floats,
    columns_of,
    copy,
    fill,
    lanes_as_ints,
    new_floats,
    new_integers,
    new_matrix,
    part,
    submatrix,
)
from ..._kernels.inference.clusters import cluster_factor
from ..._kernels.math.elementary import INF, NAN
from .ordering import Positions, all_positions, cell_at, fits_in_tile, gather
from .partial import HAZARD, PER_RISK, RISK, State, risk_set_means
from .residuals import sum_clusters
from .risk_sets import (
    DECAY,
    ENTRY,
    EVENT_WEIGHT,
    FURTHER,
    LEFT_SHARE,
    SAME_STRATUM,
    TIED,
    TIME,
    WEIGHT,
    RiskSets,
    average_ties,
    has_late_entry,
    run_down,
    run_up,
    sum_ties,
)

# What is found for each time: ΣA²/Λ², the stratum's units, and from CROSS on, ΣAU/Λ.
SQUARES, UNITS, CROSS = range(3)
# Rows of `Influences.rows`. The first is δ/S, and the second has what Efron's rule adds to it. The
# third is Σ ω/S² over one time's events, at the first of them that the sweep meets.
_OWN, _JUMP, _STEP, _WAY_SQUARES, _WAY_UNITS, _WORK, _ROWS_END = range(7)
_MOST_LOSS = 1e-8  # ΣR² is summed afresh once it is this share of its peak, with half its digits


class Influences(NamedTuple):
    found: Matrix
    rows: Matrix
    cells: IntegerVector  # of each row's cluster, in the table of their scores
    influence: Floats  # each unit's A, when it last changed
    risk: Floats  # R, the sum of r over its rows that are at risk
    stamp: Floats  # the clock at that change


class _Sweep(NamedTuple):
    """Sums over the units. Each A falls by R times the clock's advance."""

    clock: float  # Σ ω/S²
    squares: float  # ΣA²
    products: float  # ΣAR
    risks: float  # ΣR²
    peak: float  # the greatest ΣR² so far


class _Fit(NamedTuple):
    sets: RiskSets
    risks: Floats
    clusters: Floats  # each cell's; or empty, if each row is a unit
    positions: Positions
    lane: int


@inlined
def new_influences(arena: Arena, terms: int, capacity: int, span: int, spread: bool) -> Influences:
    units = max(span, capacity * (WIDTH if spread else 1))
    return Influences(
        new_matrix(arena, CROSS + terms, capacity),
        new_matrix(arena, _ROWS_END, capacity),
        new_integers(arena, capacity),
        new_floats(arena, units),
        new_floats(arena, units),
        new_floats(arena, units),
    )


@inlined
def _find_steps(state: State, rows: Matrix) -> None:
    sets = state.sets
    copy(state.rows[PER_RISK], rows[_OWN])
    average_ties(sets, rows[_OWN])
    for i in range(rows.width):
        rows[_OWN, i] *= sets.data[EVENT_WEIGHT, i]
        rows[_STEP, i] = state.rows[HAZARD, i] * state.rows[PER_RISK, i]
        rows[_JUMP, i] = sets.data[LEFT_SHARE, i] * rows[_STEP, i] if sets.has_ties else splat(0.0)
    sum_ties(sets, rows[_JUMP], rows[_JUMP])
    run_down(sets.spread, sets.data[TIED], rows[_STEP], rows[_STEP])
    for i in range(rows.width):
        rows[_JUMP, i] = fma(state.rows[RISK, i], rows[_JUMP, i], rows[_OWN, i])


@inlined
def _cell(fit: _Fit, k: int) -> int:
    return cell_at(fit.positions, fit.lane, k)


@inlined
def _unit(fit: _Fit, cell: int) -> int:
    if fit.clusters.size:
        return int(fit.clusters[cell])
    return cell if fit.positions.spread else cell // WIDTH


@inlined
def _influence_now(sweep: _Sweep, unit: int, own: Influences) -> float:
    return own.influence[unit] - own.risk[unit] * (sweep.clock - own.stamp[unit])


@inlined
def _change(sweep: _Sweep, unit: int, jump: float, added_risk: float, own: Influences) -> _Sweep:
    """Add to one unit's A and R."""
    before = _influence_now(sweep, unit, own)
    risk_before = own.risk[unit]
    after = own.influence[unit] = before + jump
    risk_after = own.risk[unit] = risk_before + added_risk
    own.stamp[unit] = sweep.clock
    squares = sweep.squares + jump * (before + after)
    products = sweep.products + (after * risk_after - before * risk_before)
    risks = sweep.risks + added_risk * (risk_before + risk_after)
    return _Sweep(sweep.clock, squares, products, risks, max(sweep.peak, risks))


@inlined
def _advance(sweep: _Sweep, step: float) -> _Sweep:
    products = sweep.products - step * sweep.risks
    squares = sweep.squares - step * (sweep.products + products)
    return _Sweep(sweep.clock + step, squares, products, sweep.risks, sweep.peak)


@inlined
def _clear(unit: int, own: Influences) -> None:
    own.influence[unit] = 0.0
    own.risk[unit] = 0.0
    own.stamp[unit] = 0.0


@inlined
def _open_stratum(fit: _Fit, first: int, stop: int, own: Influences) -> float:
    """Clear its units. Returns their number."""
    weights = as_floats(fit.sets.given[WEIGHT])
    count = 0.0
    for k in range(first, stop):
        own.stamp[_unit(fit, _cell(fit, k))] = 1.0
    for k in range(first, stop):
        cell = _cell(fit, k)
        if weights[cell] != 0.0:
            count += own.stamp[_unit(fit, cell)]
            own.stamp[_unit(fit, cell)] = 0.0
    for k in range(first, stop):
        _clear(_unit(fit, _cell(fit, k)), own)
    return count


@kernel
def _sum_afresh(
    fit: _Fit, first: int, now: int, stop: int, decay: float, sweep: _Sweep, own: Influences
) -> _Sweep:
    """For the stratum at these positions, and the time at `now`. `decay` rescales the A."""
    sets = fit.sets
    carried = as_floats(own.rows[_WORK])
    for k in range(first, stop):
        cell = _cell(fit, k)
        carried[cell] = decay * _influence_now(sweep, _unit(fit, cell), own)
        _clear(_unit(fit, cell), own)
    time = as_floats(sets.given[TIME])[_cell(fit, now)]
    sweep = _Sweep(0.0, 0.0, 0.0, 0.0, 0.0)
    scale = 1.0  # from a row's SHIFT to the present one
    for k in range(stop - 1, first - 1, -1):
        cell = _cell(fit, k)
        has_entered = not has_late_entry(sets) or as_floats(sets.given[ENTRY])[cell] < time
        risk = scale * fit.risks[cell] if k <= now and has_entered else 0.0
        sweep = _change(sweep, _unit(fit, cell), carried[cell], risk, own)
        if k <= now:
            scale *= as_floats(sets.data[DECAY])[cell]
    return sweep


@inlined
def _sweep_stratum(fit: _Fit, first: int, stop: int, own: Influences) -> None:
    """Fill its rows of _WAY_SQUARES and _WAY_UNITS."""
    sets = fit.sets
    count = _open_stratum(fit, first, stop, own)
    sweep = _Sweep(0.0, 0.0, 0.0, 0.0, 0.0)
    waiting = stop - 1 if has_late_entry(sets) else -1  # in the order of the entries
    decay = 1.0 if has_late_entry(sets) else 0.0  # without those, all rows are summed at first
    is_tied = False
    for k in range(stop - 1, first - 1, -1):
        cell = _cell(fit, k)
        while waiting >= first:
            row = lanes_as_ints(sets.entries.order)[_cell(fit, waiting)]
            if as_floats(sets.given[ENTRY])[row] >= as_floats(sets.given[TIME])[cell]:
                break
            sweep = _change(sweep, _unit(fit, row), 0.0, fit.risks[row], own)
            waiting -= 1
        step = 0.0 if is_tied else as_floats(own.rows[_STEP])[cell]
        if decay != 1.0 or (step > 0.0 and sweep.risks < _MOST_LOSS * sweep.peak):
            sweep = _sum_afresh(fit, first, k, stop, decay, sweep, own)
        sweep = _advance(sweep, step)
        jump = as_floats(own.rows[_JUMP])[cell]
        sweep = _change(sweep, _unit(fit, cell), jump, -fit.risks[cell], own)
        as_floats(own.rows[_WAY_SQUARES])[cell] = sweep.squares
        as_floats(own.rows[_WAY_UNITS])[cell] = count
        is_tied = as_floats(sets.data[TIED])[cell] != 0.0
        decay = as_floats(sets.data[DECAY])[cell]


@kernel
def _sweep_fits(state: State, clusters: Floats, fitted: Mask, own: Influences) -> None:
    sets = state.sets
    positions = all_positions(sets.data.width, sets.spread)
    fill(own.rows[_WAY_SQUARES], 0.0)
    fill(own.rows[_WAY_UNITS], 0.0)
    for lane in range(fits_in_tile(positions)):
        fit = _Fit(sets, as_floats(state.rows[RISK]), clusters, positions, lane)
        stop = positions.count if fitted[lane] else 0
        for first in range(stop - 1, -1, -1):
            if not (as_floats(sets.data[SAME_STRATUM])[_cell(fit, first)] or state.stop[0]):
                _sweep_stratum(fit, first, stop, own)
                stop = first


@inlined
def _add_cluster_scores(
    state: State, scores: Matrix, way: int, sums: Matrix, own: Influences
) -> None:
    """To each row's place for ΣAU: its cluster's U, times the way's factor."""
    sets = state.sets
    work = part(own.rows[_WORK], 0, scores.width)
    factor = cluster_factor(way, sum_clusters(state, scores, way, sums))
    for i in range(scores.width):
        cluster = to_integers(sets.given[FURTHER + way, i])
        own.cells[i] = cluster if sets.spread else cluster * WIDTH + lane_numbers()
    for j in range(scores.size):
        gather(own.cells, sums[j], 0.0, work)
        for i in range(scores.width):
            own.found[CROSS + j, i] = fma(factor, work[i], own.found[CROSS + j, i])


@inlined
def _sum_products(state: State, rows: Matrix, products: Matrix) -> None:
    """In place, from each row's U to ΣAU."""
    sets = state.sets
    means = rows[_WORK]
    for j in range(products.size):
        risk_set_means(state, products[j], means)
        for i in range(products.width):
            products[j, i] = rows[_OWN, i] * products[j, i] - state.rows[HAZARD, i] * means[i]
        run_up(sets.spread, sets.data[DECAY], products[j], products[j])


@kernel
def find_influences(
    state: State, scores: Matrix, ways: int, sums: Matrix, fitted: Mask, own: Influences
) -> Matrix:
    """The first arguments are `find_meat`'s. A stratum of one unit gets NaN."""
    sets = state.sets
    rows = columns_of(own.rows, 0, scores.width)
    found = columns_of(own.found, 0, scores.width)
    products = submatrix(found, CROSS, found.size, found.width)
    _find_steps(state, rows)
    for j in range(found.size):
        fill(found[j], INF if j == UNITS else 0.0)
    for j in range(0 if ways else scores.size):
        copy(scores[j], products[j])
    for way in range(max(ways, 1)):
        clusters = sets.given[FURTHER + way] if ways else part(rows[_WORK], 0, 0)
        _sweep_fits(state, as_floats(clusters), fitted, own)
        for i in range(found.width):
            count = rows[_WAY_UNITS, i]
            factor = cluster_factor(way, count) if ways else where(count > 1.0, 1.0, NAN)
            found[SQUARES, i] = fma(factor, rows[_WAY_SQUARES, i], found[SQUARES, i])
            found[UNITS, i] = minimum(found[UNITS, i], count)
        if ways:
            _add_cluster_scores(state, scores, way, sums, own)
    _sum_products(state, rows, products)

    hazards = rows[_WORK]
    run_up(sets.spread, sets.data[DECAY], state.rows[HAZARD], hazards)
    for i in range(found.width):
        found[SQUARES, i] = found[SQUARES, i] / hazards[i] / hazards[i]
        for j in range(products.size):
            products[j, i] /= hazards[i]
    return found
