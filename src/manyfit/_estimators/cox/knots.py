"""What is kept of each term's signed root: its value at zero, and four knots."""

from typing import NamedTuple

from ..._jit.decorators import inlined
from ..._jit.lanes import Integers, Lanes, Mask, where
from ..._jit.memory import load_cells, store_cells
from ..._jit.views import Table

KNOTS = 4  # an inner and an outer one below the estimate, and then the same above it
_INNER_ROOT = 2.0  # near the limits of 95% intervals
_OUTER_ROOT = 4.5
# What a term still needs. Each includes those before it.
NOTHING, REFIT_AT_ZERO, REFIT_KNOTS = range(3)


class Roots(NamedTuple):
    """Each table has a row for each fit, or none if no tests are wanted."""

    first: int  # the terms before this one are not tested
    trusted_move: float  # how far `expansion.py` is trusted
    at_zero: Table  # r*
    plain: Table  # r there
    knots: Table  # as `_kernels/inference/profiles.py` reads them


@inlined
def root_of_knot(k: int) -> float:
    """About where it lies."""
    size = _OUTER_ROOT if k & 1 else _INNER_ROOT
    return size if k < 2 else -size


@inlined
def store_where(chosen: Mask, table: Table, fits: Integers, column: int, values: Lanes) -> None:
    store_cells(table, fits, column, where(chosen, values, load_cells(table, fits, column)))


@inlined
def knot_column(roots: Roots, term: int, k: int) -> int:
    """Of its value. Its root comes next."""
    return 2 * (k * roots.at_zero.width + term)
