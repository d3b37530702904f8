"""The triangle of each curve's derivatives and residuals, at parameters that are given."""

from ..._jit.decorators import entry
from ..._jit.lanes import WIDTH, greatest, splat, where
from ..._jit.memory import load_rows, store_cells, store_rows
from ..._jit.views import ARENA_TOO_SMALL, Arena, Table, cells, overdrawn, part, submatrix
from ..._kernels.batch.problems import Problems, Work, locate
from ..._kernels.linalg.qr import column_norm
from ..._kernels.math.elementary import INF, NAN
from .marquardt import Fitting, begin, damp, factor, new_state
from .points import Curve, load_points, new_points, run_traced


@entry
def factor_curves(
    arena: Arena,
    problems: Problems,
    work: Work,
    capacity: int,
    curve: Curve,
    coef: Table,
    penalties: Table,
    lowers: Table,
    lengths: Table,
) -> int:
    """Of a traced model: L, with LLᵀ = [J r]ᵀ[J r] + diag(penalties)², packed by rows.

    Its last cell is replaced by rᵀr. An infinite penalty holds its parameter, whose row is then
    that of the identity. `lengths` gets those of J's columns.
    """
    count = coef.width
    points = new_points(arena, problems, curve, capacity)
    state = new_state(arena, count, capacity)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    for position in range(work.first, work.stop, WIDTH):
        batch = locate(problems, work, position, points.tile.places)
        counts, _ = load_points(problems, batch, points)
        rows = greatest(counts)
        active = counts > 0
        load_rows(coef, batch.fits, 0, state.parameters)
        rss = begin(Fitting(curve, points, rows, state), active)
        jacobian = submatrix(state.columns, 0, count, rows)
        run_traced(points.slopes, points, state.parameters, active, jacobian)
        factor(points, part(state.fitted, 0, rows), active, state, state.lower)

        load_rows(penalties, batch.fits, 0, state.scales)
        for k in range(count):
            store_cells(lengths, batch.fits, k, column_norm(state.lower, k))
            state.held_at[k] = where(state.scales[k] < INF, NAN, state.parameters[k])
        damp(state.lower, state.parameters, state.scales, splat(1.0), state)
        for k in range(count):
            state.damped[k, k] = 1.0 / state.damped[k, k]  # `damp` leaves reciprocals
        state.damped[count, count] = rss
        store_rows(lowers, batch.fits, 0, cells(state.damped))
    return 0
