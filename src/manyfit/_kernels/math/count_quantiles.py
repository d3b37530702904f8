"""Quantiles of the negative binomial and the beta-binomial, by adding up their probabilities.

Each probability follows from the one before:

    negative binomial    P(0) = (1 − q)ᵃ            P(k + 1) / P(k) = (k + a) / (k + 1) · q
    beta-binomial        P(0) = B(a, b + n) / B(a, b)
                         P(k + 1) / P(k) = (k + a) / (k + 1) · (n − k) / (n − k − 1 + b)
"""

from typing import NamedTuple

from ..._jit.decorators import entry, inlined
from ..._jit.lanes import WIDTH, Lanes, any_lane, splat, where
from ..._jit.memory import next_eight, put_floats, take_floats
from ..._jit.views import Floats
from .beta import log_gamma_ratio
from .elementary import INF, NAN, exp, log1p

_MOST_COUNT = 1000  # a quantile beyond this is left NaN, as is one whose P(0) underflows
_LEAST_START = 1e-305


class CountLaws(NamedTuple):
    a: Floats
    b: Floats  # for a negative binomial, the odds q / (1 − q)
    trials: Floats  # empty for a negative binomial


@inlined
def _chance_of_no_success(a: Lanes, b: Lanes, trials: Lanes) -> Lanes:
    of_one_trial = b / (a + b)
    if not any_lane(trials > 1.0):
        return of_one_trial
    of_several = exp(log_gamma_ratio(b, a) - log_gamma_ratio(b + trials, a))
    return where(trials > 1.0, of_several, of_one_trial)


@entry
def central_counts(
    laws: CountLaws, tail: float, first: int, stop: int, lower: Floats, upper: Floats
) -> int:
    """The least counts at which the distribution function reaches `tail` and 1 − `tail`."""
    is_binomial = laws.trials.size > 0
    for position in range(first, stop, WIDTH):
        places = next_eight(position, stop)
        a = take_floats(laws.a, places)
        b = take_floats(laws.b, places)
        trials = take_floats(laws.trials, places) if is_binomial else splat(INF)
        q = b / (1.0 + b)
        chance = _chance_of_no_success(a, b, trials) if is_binomial else exp(-a * log1p(b))
        is_known = (chance > _LEAST_START) & (trials > 0.0)
        total = where(is_known, chance, 1.0)
        low = splat(0.0)
        high = splat(0.0)
        for k in range(_MOST_COUNT):
            is_short = (total < 1.0 - tail) & (trials > k)
            if not any_lane(is_short):
                break
            low += where(total < tail, 1.0, 0.0)
            high += where(is_short, 1.0, 0.0)
            if is_binomial:
                chance *= (a + k) * (trials - k) / ((trials - (k + 1) + b) * (k + 1))
            else:
                chance *= (a + k) * q * (1.0 / (k + 1))
            total = where(is_short, total + chance, total)
        is_known &= high < _MOST_COUNT
        put_floats(lower, places, where(is_known, low, NAN))
        put_floats(upper, places, where(is_known, high, NAN))
    return 0
