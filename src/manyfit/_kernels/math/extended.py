"""Arithmetic on unevaluated sums (high, low) of two float64, good to about 31 digits."""

from ..._jit.decorators import Builder, inlined, native
from ..._jit.lanes import WIDTH, Lanes, exact_fma, fma, splat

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
    high = a[0] / divisor
    return high, (exact_fma(-high, divisor, a[0]) + a[1]) / divisor


@inlined
def negate(a: Extended) -> Extended:
    return -a[0], -a[1]


@inlined
def quotient(a: Extended, b: Extended) -> Extended:
    high, low = divide(a, b[0])
    return high, low - high * b[1] / b[0]


@inlined
def sum_lanes(a: Extended) -> Extended:
    whole = splat(0.0), splat(0.0)
    for lane in range(WIDTH):
        whole = add(whole, (splat(a[0][lane]), splat(a[1][lane])))
    return two_sum(*whole)
