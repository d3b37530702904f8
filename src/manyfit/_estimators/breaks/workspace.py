"""What the steps of the search share, and the tables that they fill."""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes
from ..._jit.views import Ints, Matrix, Table, Vector
from .correlation import Likelihood
from .extremes import Terms
from .partition import Partitions, find_edges
from .scan import Scan

# The columns of `Found.statistics`. BREAKS is NaN if there is no room, and infinite if the times
# allow no AR(1) errors. SHORTEST is in rows, and SUP_F on TESTED degrees of freedom.
BREAKS, PVALUE, SUP_F, TESTED, SHORTEST, RATE, SIGN, STATISTICS = range(8)


class Found(NamedTuple):
    """A row for each fit. Breaks and regimes are listed from the last, and rows count as given."""

    statistics: Table
    criteria: Table  # for each number of breaks, up to a constant
    positions: Table
    before: Table  # the last usable row before each break's interval
    latest: Table  # the interval's last row
    extremes: Table  # for each regime, as in `extremes.py`, with a place for the intercept


class Workspace(NamedTuple):
    likelihood: Likelihood
    partitions: Partitions
    scan: Scan
    edges: Vector  # as `find_edges` leaves them
    fewer: Vector  # those of the partition before
    terms: Terms
    extremes: Matrix  # a row for each regime, from the last
    shortest: Lanes
    noise: Lanes  # in the squares
    correlated: bool
    stop: Ints


@kernel
def choose_edges(work: Workspace, breaks: Lanes) -> None:
    series, _, running, _, _, _ = work.likelihood
    find_edges(series, work.shortest, breaks, running, work.partitions, work.edges)


@inlined
def residual_df(work: Workspace, breaks: Lanes) -> Lanes:
    series = work.likelihood.series
    return series.count - (breaks + 1.0) * series.rank
