"""What a fit keeps for its survival curves: a row for each time at which a stratum has events.

In the notation of `partial.py`, with sums over the events up to that time, a row at x has the
cumulative hazard Λ·exp(xᵀβ), where Λ = Σ ω/S. Its logarithm has the variance (Tsiatis 1981)

    Σ (ω/S²) / Λ² + |Tx − m̄|²,    where m̄ = Σ m·(ω/S) / Λ, from the origin of x.

Under a sandwich it has that of `influence.py`, whose sums follow m̄ in the table.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import (
    WIDTH,
    Integers,
    Mask,
    choose,
    fma,
    lane_numbers,
    splat_int,
    to_integers,
    where,
)
from ..._jit.memory import store_cells, store_rows, take_floats, take_ints
from ..._jit.views import Floats, Ints, Matrix, Table, Vector, dot
from ..._kernels.math.elementary import NAN, log
from .partial import HAZARD, OTHER_WORK, PER_RISK, WORK, State
from .risk_sets import DECAY, EVENT, SHIFT, STRATUM, TIED, TIME, RiskSets, run_up

# The table's columns. m̄ has several. A stratum's times fall, and unneeded rows are NaN.
STRATUM_MARK, EVENT_TIME, LOG_HAZARD, RELATIVE_VARIANCE, MEANS = range(5)


class Baselines(NamedTuple):
    table: Table
    edges: Ints  # each fit's first row, and the end; or empty if none is wanted
    marks: Floats  # what stands for each stratum's number


@inlined
def _accumulate(state: State, centre: Vector, means: Matrix) -> None:
    """Leaves log Λ in WORK, and the first part of its variance in OTHER_WORK."""
    sets = state.sets
    rows = state.rows
    hazards = rows[WORK]
    variances = rows[OTHER_WORK]
    for i in range(rows.width):
        hazards[i] = sets.data[DECAY, i] * sets.data[DECAY, i]
        variances[i] = rows[HAZARD, i] * rows[PER_RISK, i]
    run_up(sets.spread, hazards, variances, variances)
    run_up(sets.spread, sets.data[DECAY], rows[HAZARD], hazards)
    for i in range(rows.width):
        hazards[i] = 1.0 / hazards[i]
        variances[i] *= hazards[i] * hazards[i]
    for j in range(means.size):
        for i in range(rows.width):
            means[j, i] = rows[HAZARD, i] * state.means[j, i]
        run_up(sets.spread, sets.data[DECAY], means[j], means[j])
        for i in range(rows.width):
            means[j, i] = fma(means[j, i], hazards[i], centre[j])
    level = dot(centre, state.coef, centre.size)
    for i in range(rows.width):
        hazards[i] = -log(hazards[i]) - (sets.data[SHIFT, i] + level)


@inlined
def _is_first_event(sets: RiskSets, fitted: Mask, i: int) -> Mask:
    """Of those at its time. Its sums hold them all."""
    return fitted & (sets.given[EVENT, i] > sets.data[TIED, i])


@inlined
def _first_rows(sets: RiskSets, fits: Integers, fitted: Mask, out: Baselines) -> Integers:
    """Of the table, for each lane. Those of a spread fit fill its rows in turn."""
    counts = splat_int(0)
    first = take_ints(out.edges, fits)
    for i in range(sets.data.width if sets.spread else 0):
        counts += choose(_is_first_event(sets, fitted, i), 1, 0)
    for lane in range(WIDTH):
        first += choose(lane_numbers() > lane, counts[lane], 0)
    return first


@kernel
def store_baselines(
    state: State,
    centre: Vector,
    fits: Integers,
    fitted: Mask,
    means: Matrix,
    row: Vector,
    out: Baselines,
) -> None:
    """`means` and `row` are scratch. Each fit has a spare last row, to write what it skips."""
    sets = state.sets
    _accumulate(state, centre, means)
    filled = _first_rows(sets, fits, fitted, out)
    spare = take_ints(out.edges, fits + 1) - 1
    row[STRATUM_MARK] = out.marks[0]
    for i in range(state.rows.width):
        is_kept = _is_first_event(sets, fitted, i) & (filled < spare)
        if out.marks.size > 1:
            strata = to_integers(where(is_kept, sets.given[STRATUM, i], 0.0))
            row[STRATUM_MARK] = take_floats(out.marks, strata)
        row[EVENT_TIME] = sets.given[TIME, i]
        row[LOG_HAZARD] = state.rows[WORK, i]
        row[RELATIVE_VARIANCE] = state.rows[OTHER_WORK, i]
        for j in range(means.size):
            row[MEANS + j] = means[j, i]
        store_rows(out.table, choose(is_kept, filled, spare), 0, row)
        filled += choose(is_kept, 1, 0)
    for lane in range(WIDTH - 1 if sets.spread else 0, WIDTH):
        for unused in range(filled[lane], spare[lane] + 1):
            for j in range(out.table.width):
                out.table[unused, j] = NAN


@inlined
def store_last_columns(
    sets: RiskSets, columns: Matrix, fits: Integers, fitted: Mask, out: Baselines
) -> None:
    """Of the rows that `store_baselines` has filled."""
    first = out.table.width - columns.size
    filled = _first_rows(sets, fits, fitted, out)
    spare = take_ints(out.edges, fits + 1) - 1
    for i in range(columns.width):
        is_kept = _is_first_event(sets, fitted, i) & (filled < spare)
        for j in range(columns.size):
            value = where(is_kept, columns[j, i], NAN)
            store_cells(out.table, choose(is_kept, filled, spare), first + j, value)
        filled += choose(is_kept, 1, 0)
