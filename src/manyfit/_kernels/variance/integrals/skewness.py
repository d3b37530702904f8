"""How far a likelihood of trials or counts falls short of Wald's quadratic along each term.

With a rare exposure or few events, the likelihood is far flatter on one side of the estimate than
its curvature there implies, and Wald's test rejects too often. In the terms of `laplace.py`, move
a term by δ standard errors, and the other terms and the modes as the linearised model would. That
changes η by δh and u by δv. Less its tangent, D rises by

    R(δ) = 2·Σ weight·(b(η + δh) − b(η) − b′(η)·δh) + δ²·|v|²

where b is the family's cumulant. The signed root of the likelihood ratio is about δ·√(R/Q), where Q
is R's quadratic. A straight line can only overstate a profile, so R is used only where it is less.
"""

from ...._jit.decorators import inlined, kernel
from ...._jit.lanes import lane_sum, minimum, sqrt, where
from ...._jit.views import Vector, add_multiple, as_triangle, cells, fill, part
from ...inference.model import whiten_term
from ...linalg.dense import inner
from ...linalg.triangular import multiply_lower, multiply_upper
from ...math.elementary import log1p
from ...math.exponential import expm1
from ...math.families import LOGIT, inverse_link
from ...refit.newton import ETA
from ...refit.resident import RESPONSE, WEIGHT
from ..components import Components, weighted_product
from ..problem import Problem, factor_effects, take_out_effects
from .dispersion import Observation, canonical_link, canonical_row

MOVES = -10.0, -4.5, -2.0, 2.0, 4.5, 10.0  # the δ at which R is found
_LARGEST_EXPONENT = 600.0


@inlined
def _find_direction(problem: Problem, parts: Components, term: int, step: Vector) -> None:
    """Leave h in the first of the `residuals`, and v in the first of the `solved`."""
    inverse = as_triangle(cells(parts.inverse), step.size)
    column = problem.residuals[0]
    whiten_term(parts.model.inverse, parts.model.origin, term, step)
    error = sqrt(multiply_lower(inverse, step, step))
    multiply_upper(inverse, step, step)
    fill(column, 0.0)
    for j in range(step.size):
        add_multiple(step[j] / error, problem.rows.basis[j], column, column.size)
    take_out_effects(problem, parts, 0)


@inlined
def _add_rises(problem: Problem, rises: Vector) -> None:
    """Each lane's part of R's first sum, at each of the MOVES."""
    data = problem.rows.data
    link = canonical_link(problem.family)
    is_logit = link == LOGIT
    for i in range(data.width):
        given = Observation(data[RESPONSE, i], data[WEIGHT, i], data[ETA, i])
        row = canonical_row(problem.family, problem.dispersion, given)
        mean = inverse_link(link, row.centre)
        mirrored = (row.centre > 0.0) & is_logit  # so that the mean is at most a half
        small = where(mirrored, mean.complement, mean.value)
        change = where(mirrored, -1.0, 1.0) * problem.residuals[0, i]
        for k in range(len(MOVES)):
            rise = small * expm1(minimum(MOVES[k] * change, _LARGEST_EXPONENT))
            rise = (log1p(rise) if is_logit else rise) - small * MOVES[k] * change
            rises[k] += where(row.weight != 0.0, 2.0 * row.weight * rise, 0.0)


@kernel
def find_shortfalls(problem: Problem, parts: Components, step: Vector, out: Vector) -> None:
    """√(R/Q) or 1, for each of the last terms and each of the MOVES. The modes must be found.

    `step` is workspace, with a place for each term.
    """
    count = out.size // len(MOVES)
    change = problem.residuals[0]
    factor_effects(problem.system, parts)
    for j in range(count):
        own = part(out, j * len(MOVES), (j + 1) * len(MOVES))
        _find_direction(problem, parts, step.size - count + j, step)
        prior = inner(problem.solved[0], problem.solved[0], problem.solved.width)
        curvature = weighted_product(parts, problem.system.weights, change, change) + prior
        fill(own, 0.0)
        _add_rises(problem, own)
        for k in range(len(MOVES)):
            ratio = (lane_sum(own[k]) / MOVES[k] ** 2 + prior) / curvature
            own[k] = where(ratio < 1.0, sqrt(ratio), 1.0)
