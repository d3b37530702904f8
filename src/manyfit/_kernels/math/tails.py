"""Tail probabilities of t and F statistics.

With x = v / (v + t²), r = |t|·√x and s = r / (r + BEND), the two-sided tail of t on v degrees of
freedom is x^(v/2)·g(s) / (r + BEND). Since g is smooth, a polynomial for each whole v gives it.
"""

from ..._jit.decorators import entry, inlined
from ..._jit.lanes import (
    WIDTH,
    Integers,
    Lanes,
    Mask,
    any_lane,
    fma,
    minimum,
    splat,
    splat_int,
    sqrt,
    to_bits,
    where,
)
from ..._jit.memory import load_cells, load_rows, next_eight, store_cells, store_rows, take_floats
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Floats,
    Table,
    Vector,
    new_matrix,
    new_vector,
    overdrawn,
    part,
)
from .beta import beta_tail, log_beta_of
from .elementary import exp, plain_log
from .ranks import rounded

NORMAL_DF = 1e24  # stands for infinity: the difference is below rounding for |t| < 10,000
BEND, TERMS = 3.5, 24
_LARGEST = 1e50  # the square of a larger t might overflow on the way
_STAGED = 64  # vectors that pass through each stage together, so that their latencies overlap


@inlined
def _row_of(df: Lanes, polynomials: Table) -> tuple[Integers, Mask]:
    """Row 0 is the normal's. Also returns whether there is a row."""
    whole = (df > 0.0) & (df < polynomials.size) & (rounded(df) == df)
    rows = to_bits(where(whole, df, 0.0) + 2.0**52) & 0xFFFFFFFF
    return rows, whole | (df == NORMAL_DF)


@inlined
def _evaluate(polynomial: Vector, s: Lanes) -> Lanes:
    """The last cell stretches s to [−1, 1]."""
    u = minimum(fma(s, polynomial[TERMS], -1.0), 1.0)
    square, even, odd = u * u, polynomial[TERMS - 2], polynomial[TERMS - 1]
    for k in range(TERMS - 4, -1, -2):
        even, odd = fma(even, square, polynomial[k]), fma(odd, square, polynomial[k + 1])
    return fma(odd, u, even)


@entry
def whole_tails(
    arena: Arena,
    estimates: Table,
    errors: Table,
    df: Floats,
    polynomials: Table,
    first: int,
    stop: int,
    out: Table,
) -> int:
    """For estimates over their errors, or over 1 if there are none.

    Writes −1 where no polynomial serves, and returns whether it did.
    """
    width = estimates.width
    step = max(_STAGED // width, 1) * WIDTH
    stages, polynomial = new_matrix(arena, 4, step // WIDTH * width), new_vector(arena, TERMS + 1)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    t, power, s, factor = stages[0], stages[1], stages[2], stages[3]
    loaded, left = splat_int(-1), False
    for start in range(first, stop, step):
        end, k = min(start + step, stop), 0
        for position in range(start, end, WIDTH):
            fits = next_eight(position, stop)
            v = minimum(take_floats(df, fits), NORMAL_DF)
            load_rows(estimates, fits, 0, part(t, k, k + width))
            if errors.size:
                load_rows(errors, fits, 0, part(s, k, k + width))
            for j in range(k, k + width):
                t[j], power[j] = abs(t[j] / s[j] if errors.size else t[j]), v
            k += width
        for j in range(k):
            odds = t[j] * t[j] / power[j]
            x = 1.0 / (1.0 + odds)
            s[j], factor[j] = t[j] * sqrt(x), 1.0 + odds
            factor[j] = -0.5 * power[j] * fma(odds - (factor[j] - 1.0), x, plain_log(factor[j]))
        for j in range(k):
            reciprocal = 1.0 / (s[j] + BEND)
            s[j], factor[j] = s[j] * reciprocal, exp(factor[j]) * reciprocal
        k = 0
        for position in range(start, end, WIDTH):
            rows, served = _row_of(power[k], polynomials)
            if any_lane(rows != loaded):
                load_rows(polynomials, rows, 0, polynomial)
                loaded = rows
            for j in range(k, k + width):
                tail = minimum(factor[j] * _evaluate(polynomial, s[j]), 1.0)
                hard = (t[j] == t[j]) & (~served | (t[j] > _LARGEST))
                t[j] = where(hard, -1.0, where(served & (t[j] == 0.0), 1.0, tail))
                left |= any_lane(hard)
            store_rows(out, next_eight(position, stop), 0, part(t, k, k + width))
            k += width
    return int(left)


@entry
def tail_probabilities(
    statistics: Table,
    tested: Floats,
    df: Floats,
    logarithm: bool,
    first: int,
    stop: int,
    out: Table,
) -> int:
    """For a row of t statistics per fit, or with numerator degrees of freedom `tested`, of F."""
    a, b, log_beta = splat(0.0), splat(0.5), splat(0.0)
    for position in range(first, stop, WIDTH):
        fits = next_eight(position, stop)
        new_a = 0.5 * minimum(take_floats(df, fits), NORMAL_DF)
        new_b = 0.5 * take_floats(tested, fits) if tested.size else b
        if any_lane((new_a != a) | (new_b != b)):
            a, b, log_beta = new_a, new_b, log_beta_of(new_a, new_b)
        scale = sqrt(b / a)
        for j in range(statistics.width):
            statistic = load_cells(statistics, fits, j)
            root_odds = (sqrt(statistic) if tested.size else abs(statistic)) * scale
            store_cells(out, fits, j, beta_tail(root_odds, a, b, log_beta, logarithm))
    return 0
