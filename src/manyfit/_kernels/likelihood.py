"""The parts of a GLM's likelihood that the iteration does not need."""

import math

from .elementary import log, log1p, polynomial
from .families import BINOMIAL, GAMMA, GAUSSIAN, NEGATIVE_BINOMIAL, POISSON
from .jit import inlined, kernel
from .lanes import (
    WIDTH,
    Lanes,
    all_lanes,
    any_lane,
    fma,
    lane_numbers,
    splat,
    to_bits,
    to_float,
    where,
)
from .memory import take_floats
from .tails import log_gamma_ratio
from .views import Arena, Floats, as_floats, new_vector, overdrawn

_TABULATED = 256
_SHIFT = 8  # from here on the asymptotic series are exact to 1e-14
_digamma_series = polynomial([1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760])
_trigamma_series = polynomial([1 / 6, -1 / 30, 1 / 42, -1 / 30])


@inlined
def _x_log_x(x: Lanes) -> Lanes:
    return where(x > 0.0, x * log(x), 0.0)


@inlined
def _saturated_poisson(y: Lanes) -> Lanes:
    return _x_log_x(y) - y - log_gamma_ratio(1.0, y)


@kernel
def new_poisson_table(arena: Arena, family: int) -> Floats:
    """`saturated` for the small counts, if the family is Poisson."""
    table = new_vector(arena, _TABULATED // WIDTH if family == POISSON else 0)
    for k in range(0 if overdrawn(arena) else table.size):
        table[k] = _saturated_poisson(to_float(lane_numbers() + k * WIDTH))
    return as_floats(table)


@inlined
def saturated(family: int, y: Lanes, weight: Lanes, dispersion: Lanes, table: Floats) -> Lanes:
    """A row's log-likelihood when its mean is its response."""
    if family == GAUSSIAN:
        return -0.5 * log(2 * math.pi * dispersion / weight)
    if family == GAMMA:
        shape = weight / dispersion
        return _x_log_x(shape) - shape - log_gamma_ratio(1.0, shape) + log(shape / y)
    if family == BINOMIAL:
        if not any_lane((y > 0.0) & (y < 1.0)):
            return splat(0.0)
        ways = log_gamma_ratio(fma(weight, 1.0 - y, 1.0), weight * y) - log_gamma_ratio(
            1.0, weight * y
        )
        return where((y > 0.0) & (y < 1.0), fma(weight, _x_log_x(y) + _x_log_x(1.0 - y), ways), 0.0)
    if family == POISSON:
        count = to_bits(y + 2.0**52) & (_TABULATED - 1)
        if all_lanes(to_float(count) == y):
            return weight * take_floats(table, count)
    excess = splat(0.0)
    if family == NEGATIVE_BINOMIAL:
        size = 1.0 / dispersion
        spread = log_gamma_ratio(size, y) - y * log(size + y) - size * log1p(y * dispersion)
        excess = where(dispersion > 0.0, spread + y, 0.0)
    return weight * (_saturated_poisson(y) + excess)


@inlined
def size_derivatives(y: Lanes, mean: Lanes, size: Lanes) -> tuple[Lanes, Lanes]:
    """The first two derivatives of a negative binomial row's log-likelihood by 1 / dispersion."""
    first, second = splat(0.0), splat(0.0)
    for k in range(_SHIFT):
        a, b = size + k, size + y + k
        both = 1.0 / (a * b)
        first, second = fma(y, both, first), fma(-y * (a + b) * both, both, second)
    a, b = 1.0 / (size + _SHIFT), 1.0 / (size + y + _SHIFT)
    first += (
        log1p(y * a)
        + 0.5 * y * a * b
        + (_digamma_series(a * a) * a * a - _digamma_series(b * b) * b * b)
    )
    second -= y * a * b * fma(0.5, a + b, 1.0) + (
        _trigamma_series(a * a) * a * a * a - _trigamma_series(b * b) * b * b * b
    )
    whole = 1.0 / (size + mean)
    first += (mean - y) * whole - log1p(mean / size)
    return first, second + mean * whole / size - (mean - y) * whole * whole
