"""Arithmetic on unevaluated sums (high, low) of two float64, good to about 31 digits."""

from .jit import Builder, inlined, native
from .lanes import Lanes, exact_fma, fma

Extended = tuple[Lanes, Lanes]


@native
def two_sum(builder: Builder, a: Lanes, b: Lanes) -> Extended:
    """a + b and its rounding error."""
    total = builder.fadd(a, b)
    from_b = builder.fsub(total, a)
    error = builder.fadd(builder.fsub(a, builder.fsub(total, from_b)), builder.fsub(b, from_b))
    return [total, error]  # type: ignore[return-value]


@inlined
def multiply(a: Extended, b: Extended) -> Extended:
    product = a[0] * b[0]
    return product, fma(a[0], b[1], fma(a[1], b[0], exact_fma(a[0], b[0], -product)))


@inlined
def add(a: Extended, b: Extended) -> Extended:
    """The parts of the result may overlap; `two_sum` separates them."""
    total, error = two_sum(a[0], b[0])
    return total, a[1] + (error + b[1])


@inlined
def divide(a: Extended, divisor: Lanes) -> Extended:
    quotient = a[0] / divisor
    return quotient, (exact_fma(-quotient, divisor, a[0]) + a[1]) / divisor
