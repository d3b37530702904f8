"""Upper tail probabilities of Student's t (two-sided) and of F, in lanes and in logarithms.

Both are the regularised incomplete beta function, by the continued fraction of DiDonato and
Morris, whose terms do not cancel however many the degrees of freedom.
"""

from ..._jit.decorators import entry, inlined, kernel
from ..._jit.lanes import WIDTH, Lanes, any_lane, fma, maximum, minimum, splat, sqrt, where
from ..._jit.memory import load_cells, next_eight, store_cells, take_floats
from ..._jit.views import Floats, Table
from .elementary import INF, exp, log, log1p, power_series

_NORMAL_DF = 1e24  # stands for infinity: the difference is below rounding for |t| < 10,000
_TOLERANCE = 2e-15
_MOST_TERMS = 20_000  # about the square root of the smaller degrees of freedom are needed
_SHIFT = 10  # from here on, seven terms of Stirling's series are exact to rounding
_stirling = power_series([1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156])


@kernel
def log_gamma_ratio(a: Lanes, b: Lanes) -> Lanes:
    """log Γ(a + b) − log Γ(a), without the cancellation of a large a."""
    lower, upper = splat(1.0), splat(1.0)
    for k in range(_SHIFT):
        lower, upper = lower * (a + k), upper * (a + b + k)
    start, end = a + _SHIFT, a + _SHIFT + b
    series = _stirling(1.0 / (end * end)) / end - _stirling(1.0 / (start * start)) / start
    return (start - 0.5) * log1p(b / start) + b * (log(end) - 1.0) + series + log(lower / upper)


@inlined
def _log_beta(a: Lanes, b: Lanes) -> Lanes:
    small = minimum(a, b)
    return log_gamma_ratio(1.0, small) - log(small) - log_gamma_ratio(maximum(a, b), small)


@inlined
def _continued_fraction(a: Lanes, b: Lanes, x: Lanes, y: Lanes) -> Lanes:
    """Iₓ(a, b) over xᵃyᵇ / B(a, b). Each lane stops at its own term."""
    excess, reciprocal = fma(a, y, fma(-b, x, 1.0)), 1.0 / (a + 1.0)
    value = a * excess * reciprocal
    result, earlier_top, earlier_bottom, step = value, splat(1.0), splat(0.0), splat(INF)
    for k in range(1, _MOST_TERMS):
        m = splat(k)
        shared = m * (b - m) * x * reciprocal
        numerator = shared * ((a + (m - 1.0)) * reciprocal) * ((a + b + (m - 1.0)) * x)
        reciprocal = 1.0 / (a + fma(2.0, m, 1.0))
        denominator = fma((a + m) * reciprocal, fma(m, 1.0 + y, excess), m + shared)
        earlier = 1.0 / fma(numerator, earlier_bottom, denominator)
        top = fma(numerator, earlier_top, denominator * value)
        earlier_top, earlier_bottom = value * earlier, earlier
        active, change = step > 0.0, top * earlier - value
        value = top * earlier
        result = where(active, value, result)
        step = where(active, abs(change) - _TOLERANCE * abs(value), step)
        if not any_lane(step > 0.0):
            break
    return 1.0 / result


@inlined
def _tail(root_odds: Lanes, a: Lanes, b: Lanes, log_beta: Lanes, logarithm: bool) -> Lanes:
    """Iₓ(a, b), where (1 − x) / x is the square of `root_odds`, which might overflow."""
    huge, odds, log_odds = root_odds > 1e100, root_odds * root_odds, 2.0 * log(root_odds)
    x = 1.0 / (1.0 + odds)
    y = where(huge, 1.0, odds * x)
    log_x = -where(huge, log_odds, log1p(odds))
    log_power = where(root_odds == INF, -INF, fma(a, log_x, b * (log_odds + log_x)) - log_beta)
    # The fraction converges fastest on the near side of the mean. The complement is stretched to
    # p ≈ 0.01, which costs two digits and halves the worst count of terms.
    swap = fma(a, y, -b * x) < 3.0 * a / (a + 6.0)
    fraction = _continued_fraction(
        where(swap, b, a), where(swap, a, b), where(swap, y, x), where(swap, x, y)
    )
    tail = exp(log_power) * fraction
    if logarithm:
        return where(swap, log1p(-tail), log_power + log(fraction))
    return where(swap, 1.0 - tail, tail)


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
        new_a = 0.5 * minimum(take_floats(df, fits), _NORMAL_DF)
        new_b = 0.5 * take_floats(tested, fits) if tested.size else b
        if any_lane((new_a != a) | (new_b != b)):
            a, b, log_beta = new_a, new_b, _log_beta(new_a, new_b)
        scale = sqrt(b / a)
        for j in range(statistics.width):
            statistic = load_cells(statistics, fits, j)
            root_odds = (sqrt(statistic) if tested.size else abs(statistic)) * scale
            store_cells(out, fits, j, _tail(root_odds, a, b, log_beta, logarithm))
    return 0
