"""How far a resident row pulls the fit towards itself."""

from ..._jit.decorators import inlined
from ..._jit.lanes import Lanes, fma, splat
from ..._jit.views import Vector
from ..linalg.triangular import multiply_lower
from .resident import Resident, Solver


@inlined
def squared_length(rows: Resident, i: int) -> Lanes:
    """Of a row in the basis: its leverage for each unit of its prior weight."""
    length = splat(0.0)
    for j in range(rows.basis.size):
        length = fma(rows.basis[j, i], rows.basis[j, i], length)
    return length


@inlined
def leverage_of(rows: Resident, solver: Solver, i: int, root: Lanes, scratch: Vector) -> Lanes:
    """hᵢ = wᵢ·zᵢᵀH⁻¹zᵢ, where `root` is √wᵢ."""
    for j in range(scratch.size):
        scratch[j] = rows.basis[j, i] * root
    return multiply_lower(solver.inverse, scratch, scratch)
