"""How far a regime's coefficients move as its breaks take each row that they may have.

A coefficient's interval is the union of its intervals at those rows (Berger and Boos 1994). A fit
keeps no rows, so it keeps the estimate and the error of the two that reach furthest.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, Mask, any_lane, fma, splat, sqrt, where
from ..._jit.views import Arena, Matrix, Vector, copy, new_matrix, new_vector, part
from ..._kernels.inference.model import Model, whiten_term
from ..._kernels.math.elementary import INF
from .scan import Filter, Stretch, add_whitened, may_break
from .series import Running, Series, restart, try_row

CELLS = 4  # for each term: the shift and the error at the lowest limit, and those at the highest
_USUAL_QUANTILE = 2.0  # at which the furthest are chosen
_UNIDENTIFIED = 1e16  # a leverage that only an aliased direction has


class Terms(NamedTuple):
    contrasts: Matrix  # each term's, in the series' basis, and a zero for the response
    units: Vector  # of those


@inlined
def new_terms(arena: Arena, terms: int) -> Terms:
    return Terms(new_matrix(arena, terms, terms + 1), new_vector(arena, terms))


@inlined
def load_terms(model: Model, terms: Terms) -> None:
    count = terms.units.size
    for j in range(count):
        contrast = part(terms.contrasts[j], 0, count)
        terms.units[j] = whiten_term(model.inverse, model.origin, j, contrast)
        terms.contrasts[j, count] = 0.0


@inlined
def _widen(terms: Terms, running: Running, chosen: Mask, scale: Lanes, extremes: Vector) -> None:
    for j in range(terms.units.size):
        copy(terms.contrasts[j], running.row)
        shortfall, leverage = try_row(running)
        error = where(leverage < _UNIDENTIFIED, sqrt(leverage), INF)
        for side in range(2):
            at = CELLS * j + 2 * side
            sign = splat(2.0 * side - 1.0)
            reach = fma(_USUAL_QUANTILE * scale, error, -sign * shortfall)
            so_far = fma(_USUAL_QUANTILE * scale, extremes[at + 1], sign * extremes[at])
            further = chosen & ~(reach <= so_far)
            extremes[at] = where(further, -shortfall, extremes[at])
            extremes[at + 1] = where(further, error, extremes[at + 1])


@kernel
def find_extremes(
    series: Series,
    whitening: Filter,
    stretch: Stretch,
    plausible: Vector,
    backwards: bool,
    terms: Terms,
    scale: Lanes,
    running: Running,
    extremes: Vector,
) -> None:
    """For the regime before a break, or `backwards` for the one after it. They start as NaN."""
    restart(running)
    rows = series.rows.size
    for step in range(rows - 1):
        i = rows - 1 - step if backwards else step
        add_whitened(series, whitening, stretch, i, backwards, running)
        row = i if backwards else i + 1  # the break's
        chosen = (plausible[row] > 0.0) & may_break(series, stretch, row)
        if any_lane(chosen):
            _widen(terms, running, chosen, scale, extremes)


@inlined
def to_units(terms: Terms, response_unit: Lanes, extremes: Vector) -> None:
    """Shifts become those of the coefficients, and errors those for a scale of 1."""
    for at in range(0, extremes.size, 2):
        unit = terms.units[at // CELLS]
        extremes[at] *= unit * response_unit
        extremes[at + 1] *= unit
