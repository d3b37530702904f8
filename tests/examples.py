"""A call of each estimator on one regressor x and counts y, for the tests that run them all."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Example(NamedTuple):
    # An argument that goes with the rows is given as a function of x and y.
    keywords: dict = {}  # noqa: RUF012
    recode_x: Callable | None = None
    recode_y: Callable = lambda y: y
    repeats: bool = True  # a whole weight acts as that many copies of a row
    copies: bool = True  # a row may be repeated at all
    null: dict = {}  # noqa: RUF012  (other keywords for the test of its level)

    def x(self, values):
        return values if self.recode_x is None else self.recode_x(values)

    def y(self, values):
        return self.recode_y(values)


def growth(x, height, rate):
    return height * np.exp(rate * x)


def mean_count(x, level, rate):
    return np.exp(level + rate * x)


def counts(y, x, level, rate):
    return y * (level + rate * x) - np.exp(level + rate * x)


def _digits(x):
    """Arbitrary, but a function of the row, so that it follows the row into any layout."""
    return np.nan_to_num(x, posinf=0) * 1e3


def _keys(count):
    return lambda x, y: np.floor(_digits(x)) % count


def _selected(x, y):
    noise = np.sin(np.nan_to_num(x, posinf=0) * 777)
    return (np.sin(_digits(x)) + noise > -0.6) | np.isnan(y)


def _in_three(low, high):
    return lambda values: np.where(
        np.isfinite(values), 1.0 * (values > low) + (values > high), values
    )


EXAMPLES = defaultdict(
    Example,
    breaks=Example({"breaks": 1}, repeats=False, copies=False),
    censored=Example({"lower": lambda x, y: np.full_like(x, 9)}),
    choice=Example({"case": _keys(12), "counts": True}, copies=False),
    constrained=Example({"bounds": (0, 5)}),
    cox=Example({"event": lambda x, y: 1.0 * (np.sin(_digits(x)) > -0.6)}, repeats=False),
    curve_fit=Example({"model": growth, "p0": [1, 0.1]}),
    gam=Example({"smooth": {0: 5}}, repeats=False, null={"smooth": ()}),
    gee=Example({"groups": _keys(8), "family": "poisson"}, repeats=False),
    glm=Example({"family": "poisson", "offset": lambda x, y: x / 9}),
    gls=Example({"ar1": "estimate"}, repeats=False),
    heckman=Example(
        {"selection": lambda x, y: np.sin(_digits(x)), "selected": _selected, "method": "twostep"}
    ),
    iv=Example({"endog": lambda x, y: x * x + (abs(x) < 0.5), "instruments": lambda x, y: x * x}),
    kernel_regression=Example({"metric": 4.0}, repeats=False),
    lasso=Example({"alpha": 0.3, "l1_ratio": 0.7}),
    mixed=Example({"groups": _keys(8)}, repeats=False),
    mixed_curve=Example(
        {"model": growth, "p0": [10, 0.1], "random": ["height"], "groups": _keys(8)}, repeats=False
    ),
    mle=Example({"logpdf": counts, "p0": [1, 0], "mean": mean_count}),
    multinomial=Example(
        {"levels": [0, 1, 2]},
        recode_y=lambda y: np.where(np.isfinite(y), np.nan_to_num(y) // 2 % 3, y),
    ),
    necessity=Example({"draws": 99}),
    ordered=Example(
        {"levels": [3, 4, 5]},
        recode_y=lambda y: np.where(np.isfinite(y), np.floor(y / 3).clip(3, 5), y),
    ),
    polychoric=Example({"levels": [0, 1, 2]}, _in_three(-0.5, 0.5), _in_three(10, 14)),
    polynomial=Example({"degree": 2}),
    polyserial=Example({"levels": [0, 1, 2]}, recode_y=_in_three(10, 14)),
    robust=Example(repeats=False),
    spectrum=Example({"frequencies": (0.1, 0.35, 0.7)}),
)
