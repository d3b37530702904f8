"""The parts of a GLM's likelihood that the iteration does not need."""

import math

from .elementary import log, log1p, polynomial
from .families import BINOMIAL, GAMMA, GAUSSIAN, NEGATIVE_BINOMIAL
from .jit import inlined, kernel
from .lanes import Lanes, any_lane, fma, splat, where
from .tails import log_gamma_ratio

_SHIFT = 8  # from here on the asymptotic series are exact to 1e-14
_digamma_series = polynomial([1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760])
_trigamma_series = polynomial([1 / 6, -1 / 30, 1 / 42, -1 / 30])


@inlined
def _x_log_x(x: Lanes) -> Lanes:
    return where(x > 0.0, x * log(x), 0.0)


@kernel
def saturated(family: int, y: Lanes, weight: Lanes, dispersion: Lanes) -> Lanes:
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
    rest = -y
    if family == NEGATIVE_BINOMIAL:
        size = 1.0 / dispersion
        spread = log_gamma_ratio(size, y) - y * log(size + y) - size * log1p(y * dispersion)
        rest = where(dispersion > 0.0, spread, rest)
    return weight * (_x_log_x(y) + rest - log_gamma_ratio(1.0, y))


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
