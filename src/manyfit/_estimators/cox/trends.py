"""The score and the information for letting each effect change with a function g of time.

Adding the columns z·g(t) to the model multiplies each event's part in the score by its g, and its
part in the information by g or by g² (Grambsch and Therneau 1994).
"""

from ..._jit.decorators import kernel
from ..._jit.lanes import Integers, fma, splat
from ..._jit.memory import store_cells, store_rows
from ..._jit.views import Table, Triangle, cells
from ..._kernels.batch.problems import lane_total
from .partial import OTHER_WORK, WORK, State, expected_sums, sum_information
from .risk_sets import EVENT_WEIGHT, FURTHER, TIE_WEIGHT


@kernel
def store_trends(state: State, fits: Integers, information: Triangle, trends: Table) -> None:
    """g is the first further column, and is not negative. A row of the table gets the score, and
    then the triangles of the information with g and with g².
    """
    rows = state.rows
    data = state.sets.data
    g = state.sets.given[FURTHER]
    terms = state.coef.size
    for j in range(terms):
        score = splat(0.0)
        for i in range(rows.width):
            residual = data[EVENT_WEIGHT, i] * state.basis[j, i]
            residual -= data[TIE_WEIGHT, i] * state.means[j, i]
            score = fma(g[i], residual, score)
        store_cells(trends, fits, j, lane_total(state.sets.spread, score))
    for power in range(2):
        for i in range(rows.width):
            rows[OTHER_WORK, i] = g[i] * g[i] if power else g[i]
        expected_sums(state, rows[OTHER_WORK], rows[OTHER_WORK])
        for i in range(rows.width):
            rows[WORK, i] = data[TIE_WEIGHT, i] * (g[i] * g[i] if power else g[i])
        sum_information(state, rows[OTHER_WORK], rows[WORK], information)
        store_rows(trends, fits, terms + power * cells(information).size, cells(information))
