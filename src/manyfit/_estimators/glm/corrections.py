"""The u and ρ of a GLM's modified root (`_kernels/inference/modified_root.py`), from two fits.

Hats mark the estimate, and tildes the fit with a term ψ held. J is the observed information, I the
expected, and ϑ a row's canonical parameter. For a matrix M, Mλ is its block of the other terms and
Mψ = |M| / |Mλ|. With

    S = Σ w·μ̂′·ϑ̃′·xxᵀ   and   Q = Σ w·μ̂′·(ϑ̂ − ϑ̃)·x,

Skovgaard's (1996) correction, which here is also that of Davison, Fraser and Reid (2006), has

    u = (S⁻¹Q)ψ · Sψ / Îψ · √Ĵψ   and   ρ = |Sλ| / |Îλ| · √(|Ĵλ| / |J̃λ|).

Under a canonical link S = Î = Ĵ, so u is Wald's statistic. For a gamma or an inverse Gaussian, w in
S, Q and Î is multiplied by `response_slope`.

ρ is a ratio of saddlepoint densities, each 1 / √|2π·Jλ|. Under separation Jλ may vanish, but the
density of counts cannot pass 1 over the volume between neighbouring outcomes. With q other terms,
those differ in q rows. By the Cauchy–Binet formula, such rows span a squared volume of about
|XλᵀXλ|·q! / n^q. So in ρ a row's information is at least q!^(1/q) / 2π times its share of the
leverage. For a two-by-two table, that gives the exact probability of complete separation.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import (
    Lanes,
    fma,
    lane_max,
    maximum,
    minimum,
    splat,
    sqrt,
    to_float,
    to_integers,
    where,
)
from ..._jit.views import Arena, Matrix, Triangle, Vector, as_triangle, dot, new_matrix, new_vector
from ..._kernels.inference.model import Model
from ..._kernels.inference.modified_root import on_lattice
from ..._kernels.linalg.triangular import add_square, factor_lower, solve_lower
from ..._kernels.math.elementary import INF, exp, log
from ..._kernels.math.families import (
    BINOMIAL,
    Family,
    Mean,
    inverse_link,
    is_canonical,
    is_exponential,
    variance,
    working,
)
from ..._kernels.math.normal import DENSITY_AT_ZERO
from ..._kernels.refit.leverage import squared_length
from ..._kernels.refit.newton import ETA, LOG_Y, ROOT, STATES_END, Descent
from ..._kernels.refit.resident import RESIDUAL, RESPONSE, WEIGHT, Resident, basis_times, project
from .edges import needs_barrier
from .information import response_slope, sum_information

# Further rows of the data: each row's least information, w·μ̂′ and ϑ̂.
_FLOOR, _SLOPE, _CANONICAL, ROWS_END = range(STATES_END, STATES_END + 4)
_WEIGHTS = RESIDUAL  # scratch
# The kinds of information. The first five are factored at the estimate.
_OBSERVED, _OBSERVED_FLOORED, _EXPECTED, _EXPECTED_FLOORED, _OF_COUNTS, _MIXED = range(6)
_STIFFNESS = 100.0  # times the trace, added along the held term, where J̃ need not be positive
_SAME_VALUE = 1e-9  # as a share of a column's range
_OFF_LATTICE = 1e-4  # in steps. Float32 columns are rounded by less


class Corrections(NamedTuple):
    factors: Matrix  # a row for each kind of information, which holds a triangle
    log_determinants: Vector
    along_term: Vector
    other: Vector


class AtEstimate(NamedTuple):
    """What one term's corrections take from the estimate. They measure it along a unit axis."""

    u_factor: Lanes  # √Ĵψ, over Îψ unless the link is canonical
    log_rho: Lanes  # the hatted part
    spread: Lanes  # of its count, in the steps of its lattice; infinite if there is none


@inlined
def new_corrections(arena: Arena, terms: int) -> Corrections:
    return Corrections(
        new_matrix(arena, _MIXED + 1, terms * (terms + 1) // 2),
        new_vector(arena, _MIXED + 1),
        new_vector(arena, terms),
        new_vector(arena, terms),
    )


@inlined
def set_floors(rows: Resident, model: Model) -> None:
    """While the basis is orthonormal under the weights."""
    data = rows.data
    rank = splat(0.0)
    log_factorial = splat(0.0)  # of one less
    for j in range(rows.basis.size):
        counts = model.inverse[j, j] > 0.0
        log_factorial += where(counts, log(maximum(rank, 1.0)), 0.0)
        rank += where(counts, 1.0, 0.0)
    share = exp(log_factorial / maximum(rank - 1.0, 1.0)) * DENSITY_AT_ZERO**2 / rank
    for i in range(data.width):
        data[_FLOOR, i] = share * data[WEIGHT, i] * squared_length(rows, i)


@inlined
def _canonical_parameter(family: Family, mean: Mean, v: Lanes) -> Lanes:
    """The integral of 1 / V(μ)."""
    if family.power != 1.0:
        return mean.value / (v * (1.0 - family.power))
    return log(
        mean.value / mean.complement if family.family == BINOMIAL else mean.value * (mean.value / v)
    )


@kernel
def _weigh_rows(family: Family, rows: Resident, dispersion: Lanes, kind: int) -> None:
    """At ETA. For S, each row's part in Q goes to ROOT."""
    data = rows.data
    has_atom = is_exponential(family.link) and 1.0 <= family.power < 2.0
    floored = has_atom and (
        kind == _OBSERVED_FLOORED or kind == _EXPECTED_FLOORED or kind == _MIXED
    )
    responses = data[LOG_Y if needs_barrier(family) else RESPONSE]  # without the barrier
    for i in range(data.width):
        prior = data[WEIGHT, i]
        mean = inverse_link(family.link, data[ETA, i])
        v = variance(family, mean, dispersion)[0]
        moving = prior * response_slope(family, responses[i], mean.value)
        if kind == _MIXED:
            weight = data[_SLOPE, i] * mean.slope / v
            gap = data[_CANONICAL, i] - _canonical_parameter(family, mean, v)
            data[ROOT, i] = where(prior != 0.0, data[_SLOPE, i] * gap, 0.0)
        elif kind == _OF_COUNTS:
            weight = prior * v
            data[_SLOPE, i] = moving * mean.slope
            data[_CANONICAL, i] = _canonical_parameter(family, mean, v)
        else:
            row = working(family, responses[i], mean, dispersion)
            weight = prior * row.curvature if kind < _EXPECTED else moving * row.weight
        if floored:
            weight = maximum(weight, data[_FLOOR, i])
        data[_WEIGHTS, i] = where(prior != 0.0, weight, 0.0)


@kernel
def _factor(
    family: Family, state: Descent, dispersion: Lanes, kind: int, held: bool, lower: Triangle
) -> Lanes:
    """Returns the log determinant. What is added along a `held` term leaves Mλ as it is."""
    _weigh_rows(family, state.rows, dispersion, kind)
    sum_information(state, state.rows.data[_WEIGHTS], lower)
    if held:
        trace = splat(0.0)
        for j in range(lower.size):
            trace += where(state.model.inverse[j, j] > 0.0, abs(lower[j, j]), 0.0)
        add_square(_STIFFNESS * trace, state.fixed.axis, lower)
    return factor_lower(lower, lower)


@kernel
def _term_variance(lower: Triangle, axis: Vector, whitened: Vector) -> Lanes:
    """1 / Mψ."""
    return solve_lower(lower, axis, whitened, axis.size)


@inlined
def factor_at_estimate(
    family: Family, state: Descent, dispersion: Lanes, work: Corrections
) -> None:
    for kind in range(_EXPECTED if is_canonical(family) else _MIXED):
        lower = as_triangle(work.factors[kind], state.coef.size)
        work.log_determinants[kind] = _factor(family, state, dispersion, kind, False, lower)


@inlined
def _greatest(rows: Resident, value: Lanes) -> Lanes:
    return lane_max(value) if rows.spread else value


@kernel
def _lattice_step(rows: Resident, column: Vector) -> Lanes:
    """Of the regressor that has these coordinates in the basis; 0 if it is on no lattice."""
    data = rows.data
    x = data[_WEIGHTS]
    basis_times(rows, column, x)
    top = splat(-INF)
    bottom = splat(INF)
    for i in range(x.size):
        top = maximum(top, where(data[WEIGHT, i] != 0.0, x[i], -INF))
        bottom = minimum(bottom, where(data[WEIGHT, i] != 0.0, x[i], INF))
    top = _greatest(rows, top)
    bottom = -_greatest(rows, -bottom)
    same = _SAME_VALUE * (abs(top) + abs(bottom))
    step = top - bottom
    for i in range(x.size):
        gap = minimum(top - x[i], x[i] - bottom)
        step = minimum(step, where((data[WEIGHT, i] != 0.0) & (gap > same), gap, INF))
    step = -_greatest(rows, -step)
    off = splat(0.0)
    for i in range(x.size):
        steps = (x[i] - bottom) / step
        off = maximum(
            off, where(data[WEIGHT, i] != 0.0, abs(steps - to_float(to_integers(steps))), 0.0)
        )
    on_it = _greatest(rows, off) < _OFF_LATTICE
    return where(top - bottom > same, where(on_it, step, 0.0), abs(top))


@inlined
def measure_term(
    family: Family, state: Descent, column: Vector, unit: Lanes, work: Corrections
) -> AtEstimate:
    """For the fixed term, of which `unit` is one along its axis. `column` is its regressor."""
    canonical = is_canonical(family)
    u_factor = splat(1.0)
    log_rho = splat(0.0)
    information = splat(INF)
    for kind in range(_EXPECTED if canonical else _MIXED):
        lower = as_triangle(work.factors[kind], state.coef.size)
        inverse = _term_variance(lower, state.fixed.axis, work.along_term)
        if kind == _OBSERVED:
            u_factor /= sqrt(inverse)
        if kind == _EXPECTED:
            u_factor *= inverse
        if kind == _OBSERVED_FLOORED or kind == _EXPECTED_FLOORED:
            power = 0.5 if kind == _OBSERVED_FLOORED else -1.0
            log_rho = fma(power, work.log_determinants[kind] + log(inverse), log_rho)
        if kind == _OBSERVED or kind == _OF_COUNTS:
            information = 1.0 / inverse
    step = splat(0.0) if family.free else _lattice_step(state.rows, column)
    return AtEstimate(u_factor, log_rho, sqrt(information) / (unit * step))


@kernel
def corrections_at(
    family: Family,
    state: Descent,
    dispersion: Lanes,
    estimate: AtEstimate,
    distance: Lanes,
    work: Corrections,
) -> tuple[Lanes, Lanes]:
    """u and log ρ at ETA, where the fixed term is this far below its estimate."""
    axis = state.fixed.axis
    lower = as_triangle(work.factors[_MIXED], axis.size)
    log_observed = _factor(family, state, dispersion, _OBSERVED_FLOORED, True, lower)
    log_observed += log(_term_variance(lower, axis, work.along_term))
    log_rho = estimate.log_rho - 0.5 * log_observed
    if not is_canonical(family):
        log_rho += _factor(family, state, dispersion, _MIXED, True, lower)
        inverse = _term_variance(lower, axis, work.along_term)
        log_rho += log(inverse)
        project(state.rows, state.rows.data[ROOT], work.other)
        _term_variance(lower, work.other, work.other)
        distance = dot(work.along_term, work.other, axis.size) / inverse
    return on_lattice(distance * estimate.u_factor, estimate.spread), log_rho
