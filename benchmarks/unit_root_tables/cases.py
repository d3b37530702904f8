"""Which null distributions are simulated, and with how much effort."""

from collections.abc import Iterator

from manyfit._estimators.unit_roots.limits import most_chosen_lags, most_lags
from manyfit._estimators.unit_roots.nulls import MOST_REGRESSORS, SHORT

from .statistics import AIC, AUTOMATIC, BIC, FIXED, Case

STEPS = 24  # of each series, in each round of splitting
# The free rows to which surfaces are fitted. Short series are simulated with every number of lags.
_MIDDLE = 16, 17, 19, 21, 24, 28, 33, 40, 50, 65, 90, 130
_LONG = 250, 600
# The automatic lags of KPSS start from ⌊n^(2/9)⌋ autocovariances, which steps up between the pairs.
AUTOMATIC_ROWS = (*range(5, 41), 48, 60, 80, 110, 140, 141, 250, 512, 513, 1397, 1398, 4000)


def _lags_at(free: int, rule: int) -> list[int]:
    most = most_lags(free)
    usual = round(12 * (free / 100) ** 0.25)
    if free in SHORT:
        lags = {*range(most + 1)}
    elif free in _LONG:
        lags = {0, 50} if rule == FIXED else {usual}
    else:
        shift = _MIDDLE.index(free) % 2  # so that neighbouring lengths try other lags
        lags = {0, 1 + shift, round(most * (0.45 + 0.3 * shift)), most}
        lags |= set() if rule == FIXED else {min(usual, free // 4)}
    return sorted(lags if rule == FIXED else lags - {0})


def dickey_fuller_cases(trend: int, regressors: int) -> Iterator[Case]:
    for free in (*SHORT, *_MIDDLE, *_LONG):
        for rule in FIXED, AIC, BIC:
            for lags in _lags_at(free, rule):
                yield Case(False, trend, regressors, rule, free + trend + regressors, lags)


def kpss_cases(trend: int) -> Iterator[Case]:
    for free in (*SHORT, *range(16, 24), *_MIDDLE[4:], *_LONG):
        most = most_lags(free)
        shares = 0.05, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1
        for lags in sorted({0, min(most, 1), *(round(most * share) for share in shares)}):
            yield Case(True, trend, 0, FIXED, free + trend, lags)
    for rows in AUTOMATIC_ROWS:
        if (free := rows - trend) >= SHORT.start:
            yield Case(True, trend, 0, AUTOMATIC, rows, most_chosen_lags(free))


def all_cases() -> Iterator[Case]:
    for trend in 1, 2:
        yield from kpss_cases(trend)
    for regressors in range(MOST_REGRESSORS + 1):
        for trend in 1, 2, 0:
            yield from dickey_fuller_cases(trend, regressors)


def population(case: Case) -> int:
    """More series where they are cheap, where no surface pools them, and for the usual tests."""
    free = case.rows - case.trend - case.regressors
    series = 2048 if case.kpss else 1536 if case.regressors < 2 else 640
    if free in SHORT:
        return 2 * series
    if case.rows > 1000:
        return series // 4
    return series // 2 if free > 100 else series
