"""How to draw a model's starts: recipes, in terms of the features of a fit's data.

A parameter is drawn to suit its units, which `units.py` finds. No fit's data are seen here, so a
fit's search is the same in any batch. The shares below are empirical. A wrong guess can only cost
a worse start.
"""

from collections.abc import Callable, Sequence

import numpy as np

from . import features
from .cycles import Cycle
from .search import ROUNDS
from .units import Units, find_units

_DRAWS = 8  # in a round, for each parameter that is not linear
_SURE_ROUNDS = 4  # after these, a share of the draws ignores the units
_BLIND_SHARE = 0.25
_MOST_POWER = 10  # of a predictor, where another parameter is the exponent
# In successive rounds: the peak of the periodogram at which a sine starts, and as which harmonic.
_AIMS = (0, 1), (1, 1), (2, 1), (0, 1), (0, 2), None, (0, 1), None

# A location is drawn where y is greatest; then, up to the next share, where it is least; and
# otherwise anywhere in the range or just outside, where a threshold or a pole would lie.
_UP_TO_PEAK = 0.3
_UP_TO_TROUGH = 0.45
_MARGIN = 0.2
_WIDENED = 1.4  # the range with both margins
# Any other is drawn on a log scale: like the predictor's range, or like one of its values.
_RANGE_SHARE = 0.5
_RANGE_DECADES = 3.3  # down from 10 times the range, to a 200th
_NEGATIVE_WIDTHS = 0.1  # the share with a minus sign, among positive powers of the predictor
_NEGATIVE_OTHERS = 0.35

# Without units, a draw is the natural log of a predictor's value; then, up to the next share, the
# common log; and otherwise of some usual units. From the last share on, it is also rescaled.
_UP_TO_NATURAL_LOG = 0.08
_UP_TO_COMMON_LOG = 0.2
_NEGATIVE_LOGS = 0.2
_FROM_RESCALED = 0.8
_RESCALED_DECADES = 6  # either way
_NUMBER = Units(0, power=0)
_LOCATION = Units(0, power=1, location=True)
_WIDTH = Units(0, power=1)
_RATE = Units(0, power=-1)
_HEIGHT = Units(0, power=0, response_power=1)
_USUAL = _NUMBER, _NUMBER, _NUMBER, _LOCATION, _WIDTH, _RATE, _RATE, _HEIGHT

_FACTOR, _PLACE = -2, -1  # c and u, in a recipe (a, b, c, u)


def _parts(recipe: np.ndarray) -> np.ndarray:
    """Views of a and b, for the value a·features + c·exp(b·features)."""
    return recipe[:_FACTOR].reshape(2, -1)


def _first_feature(predictor: int) -> int:
    return features.SHARED_FEATURES + predictor * features.PREDICTOR_FEATURES


def _draw(rng: np.random.Generator, units: Units, recipe: np.ndarray) -> None:
    anchor, logs = _parts(recipe)
    first = _first_feature(units.predictor)
    kind, share, size, sign, recipe[_PLACE] = rng.random(5)
    if units.location:
        if kind < _UP_TO_PEAK:
            anchor[first + features.AT_PEAK] = 1
        elif kind < _UP_TO_TROUGH:
            anchor[first + features.AT_TROUGH] = 1
        else:
            share = _WIDENED * share - _MARGIN
            anchor[first + features.LOWEST] = 1 - share
            anchor[first + features.HIGHEST] = share
        return
    if units.power and (units.any_origin or kind < _RANGE_SHARE):
        logs[first + features.LOG_RANGE] = units.power
        decades = units.power * (1 - _RANGE_DECADES * size)
    else:
        logs[first + features.LOG_LEAST] = units.power * (1 - share)
        logs[first + features.LOG_MOST] = units.power * share
        decades = 2 * size - 1
    logs[features.LOG_RESPONSE] = units.response_power
    negative = sign < (_NEGATIVE_WIDTHS if units.power > 0 else _NEGATIVE_OTHERS)
    recipe[_FACTOR] = -(10**decades) if negative else 10**decades


def _draw_blindly(rng: np.random.Generator, inputs: int, recipe: np.ndarray) -> None:
    predictor = int(rng.integers(inputs))
    kind = rng.random()
    share = rng.random()
    if kind < _UP_TO_COMMON_LOG:
        anchor, _ = _parts(recipe)
        first = _first_feature(predictor)
        divisor = 1 if kind < _UP_TO_NATURAL_LOG else np.log(10)
        if rng.random() < _NEGATIVE_LOGS:
            divisor = -divisor
        anchor[first + features.LOG_LEAST] = (1 - share) / divisor
        anchor[first + features.LOG_MOST] = share / divisor
        recipe[_PLACE] = share
        return
    _draw(rng, _USUAL[rng.integers(len(_USUAL))]._replace(predictor=predictor), recipe)
    if kind > _FROM_RESCALED:
        recipe[_FACTOR] *= 10 ** (2 * _RESCALED_DECADES * share - _RESCALED_DECADES)


def _aim_at_peak(cycle: Cycle, peak: int, harmonic: int, recipe: np.ndarray) -> None:
    _, logs = _parts(recipe)
    recipe[:_PLACE] = 0
    logs[features.LOG_CYCLE + peak] = cycle.power
    recipe[_FACTOR] = (harmonic * cycle.factor) ** -cycle.power


def plan_recipes(
    evaluate: Callable,
    inputs: int,
    drawn: np.ndarray,
    cycles: Sequence[Cycle],
    blind_share: float = _BLIND_SHARE,
) -> np.ndarray:
    """A row for each round, draw and parameter. Those that are not `drawn` get zeros."""
    rng = np.random.default_rng(0)
    found = find_units(evaluate, inputs, len(drawn))
    exponents_first = sorted(
        np.flatnonzero(drawn), key=lambda k: getattr(found[k], "exponent", None) is not None
    )
    width = 2 * _first_feature(inputs) + 2
    table = np.zeros((ROUNDS, _DRAWS * len(exponents_first), len(drawn), width))
    for turn, number in np.ndindex(table.shape[:2]):
        recipes = table[turn, number]
        for k in exponents_first:
            units = found[k]
            if units is None or (turn >= _SURE_ROUNDS and rng.random() < blind_share):
                _draw_blindly(rng, inputs, recipes[k])
            elif units.exponent is None:
                _draw(rng, units, recipes[k])
            else:
                power = units.power * recipes[units.exponent, _FACTOR]
                power = np.clip(power, -_MOST_POWER, _MOST_POWER)
                _draw(rng, units._replace(power=power), recipes[k])
        if cycles and (aim := _AIMS[turn % len(_AIMS)]):
            cycle = cycles[number % len(cycles)]
            _aim_at_peak(cycle, *aim, recipes[cycle.parameter])
    return table.reshape(-1, width)
