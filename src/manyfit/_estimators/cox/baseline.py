"""What a fit keeps for its survival curves: a row for each time at which a stratum has events.

In the notation of `partial.py`, with sums over the events up to that time, a row at x has the
cumulative hazard Λ·exp(xᵀβ), where Λ = Σ ω/S. Its logarithm has the variance (Tsiatis 1981)

    Σ (ω/S²) / Λ² + |Tx − m̄|²,    where m̄ = Σ m·(ω/S) / Λ, from the origin of x.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Integers, Mask, fma
from ..._jit.views import Floats, Ints, Matrix, Table, Vector, as_floats, dot
from ..._kernels.math.elementary import NAN, log
from .ordering import all_positions, cell_at, fits_in_tile
from .partial import HAZARD, OTHER_WORK, PER_RISK, WORK, State
from .risk_sets import DECAY, EVENT, SHIFT, STRATUM, TIED, TIME, run_up

# The table's columns. m̄ comes last. A stratum's times fall, and rows that are not needed are NaN.
STRATUM_MARK, EVENT_TIME, LOG_HAZARD, LOG_VARIANCE, MEANS = range(5)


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


@kernel
def store_baselines(
    state: State, centre: Vector, fits: Integers, fitted: Mask, means: Matrix, out: Baselines
) -> None:
    """`means` is scratch."""
    sets = state.sets
    positions = all_positions(state.rows.width, sets.spread)
    _accumulate(state, centre, means)
    for lane in range(fits_in_tile(positions)):
        filled = out.edges[fits[lane]]
        stop = out.edges[fits[lane] + 1]
        for k in range(positions.count if fitted[lane] else 0):
            if filled == stop:
                break
            cell = cell_at(positions, lane, k)
            row = out.table[filled]
            # Every row is written, and only a time's first event is kept, which saves a branch.
            row[STRATUM_MARK] = out.marks[
                int(min(as_floats(sets.given[STRATUM])[cell], out.marks.size - 1))
            ]
            row[EVENT_TIME] = as_floats(sets.given[TIME])[cell]
            row[LOG_HAZARD] = as_floats(state.rows[WORK])[cell]
            row[LOG_VARIANCE] = as_floats(state.rows[OTHER_WORK])[cell]
            for j in range(means.size):
                row[MEANS + j] = as_floats(means[j])[cell]
            filled += int(as_floats(sets.given[EVENT])[cell] - as_floats(sets.data[TIED])[cell])
        for unused in range(filled, stop):
            for j in range(out.table.width):
                out.table[unused, j] = NAN
