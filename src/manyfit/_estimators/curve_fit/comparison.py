"""Tests one curve against a bigger one, or a set of curves against one that shares less."""

import itertools
from typing import cast

import numpy as np

from ..._engine.data import Block, Data
from ..._engine.pvalues import tails
from ..._engine.runner import Runner
from ..._results.description import Description
from ..._results.inference.comparison import Comparison, refusal
from ..._results.statistics import Statistics
from .activity import activity_of
from .coding import CurveCoding
from .driver import apply_curves
from .results import is_special_curve
from .sharing.coding import SharedCoding

_TRIAL_ROWS = 24
_MOST_SETTINGS = 20_000
_ROUNDING = 1e-9
_USE_ACTIVITY = (
    "a flat line leaves some of the curve's parameters without meaning, so the usual test does not "
    "hold. big.test_activity() allows for that, and needs the rows of a fit by least squares; "
    "tests='textbook' gives the usual test all the same"
)


def _has_more_fixed(small: Description, big: Description) -> bool:
    """Whether it is the same model, within narrower bounds."""
    a = small.coding
    b = big.coding
    if not (isinstance(a, CurveCoding) and isinstance(b, CurveCoding)) or a.model is not b.model:
        return False
    if a.bounds.shape != b.bounds.shape:
        return False
    within = (a.bounds[0] >= b.bounds[0]).all() and (a.bounds[1] <= b.bounds[1]).all()
    return bool(
        within
        and small.settings == big.settings
        and np.sum(a.bounds[0] == a.bounds[1]) > np.sum(b.bounds[0] == b.bounds[1])
    )


def _shares_more(small: Description, big: Description) -> bool:
    """Whether it is the same model and groups, and all that differs between them may in the big."""
    a = small.coding
    b = big.coding
    assert isinstance(b, SharedCoding)
    if not isinstance(a, CurveCoding) or a.model is not b.model or a.bounds.shape != b.bounds.shape:
        return False
    if (a.bounds[0] < b.bounds[0]).any() or (a.bounds[1] > b.bounds[1]).any():
        return False
    if not isinstance(a, SharedCoding):
        return True
    return bool(b.is_own[a.own].all()) and {*a.group_names()} == {*b.group_names()}


def _trial_curves(runner: Runner, coding: CurveCoding, coef: np.ndarray) -> np.ndarray:
    """At made-up rows, as (curves, the value and the derivative by each free parameter, rows)."""
    x = np.random.default_rng(0).uniform(0.5, 2, (1, _TRIAL_ROWS, coding.inputs))
    data = Data([Block(x)], Block(np.zeros((1, _TRIAL_ROWS, 1))), (len(coef),), _TRIAL_ROWS)
    free = np.less(*coding.bounds)
    coef = np.where(free, coef, coding.bounds[0])
    found = apply_curves(runner, data, coding.curve(), coef, np.arange(len(coef)), True)
    return found[:, np.append(True, free)]


def _are_constant(values: np.ndarray) -> np.ndarray:
    return np.ptp(values, axis=-1) <= _ROUNDING * np.abs(values).max(axis=-1)


def _is_flat(fit: Statistics) -> bool:
    """Whether its model is one constant, which is fitted."""
    coding = fit.description.coding
    if not isinstance(coding, CurveCoding):
        return fit.description.intercept and len(fit.description.terms) == 1
    if (
        coding.model is None
        or isinstance(coding, SharedCoding)
        or np.less(*coding.bounds).sum() > 1
    ):
        return False
    coef = np.full((1, coding.bounds.shape[1]), 0.7)
    return bool(_are_constant(_trial_curves(fit.runner(), coding, coef)).all())


def _is_regular_when_flat(runner: Runner, coding: CurveCoding) -> bool:
    """Whether it is flat at some 0s, 1s and a height, and all its parameters still matter there."""
    settings = itertools.product((0, 1, 0.7), repeat=coding.bounds.shape[1])
    found = _trial_curves(
        runner, coding, np.array(list(itertools.islice(settings, _MOST_SETTINGS)))
    )
    slopes = found[_are_constant(found[:, 0]) & np.isfinite(found).all(axis=(1, 2)), 1:]
    return bool(
        len(slopes) and (np.linalg.matrix_rank(slopes, rtol=_ROUNDING) == slopes.shape[1]).any()
    )


class CurveComparison(Comparison):
    def _tests_activity(self, small: Statistics) -> bool:
        """Whether the usual test would be against a flat line, and would not hold."""
        description = self.big.description
        coding = cast(CurveCoding, description.coding)
        if description.tests != "calibrated" or coding.model is None or not _is_flat(small):
            return False
        return not _is_regular_when_flat(self.big.runner(), coding)

    def regular(self, small: Statistics) -> np.ndarray:
        return super().regular(small) | self._tests_activity(small)

    def nested(self, small: Statistics, wanted: np.ndarray) -> np.ndarray:
        pair = small.description, self.big.description
        if isinstance(self.big.description.coding, SharedCoding):
            return wanted & _shares_more(*pair)
        if isinstance(small.description.coding, SharedCoding):
            return np.zeros_like(wanted)
        return wanted & (_has_more_fixed(*pair) or is_special_curve(self.big.runner(), *pair))

    def _usual_test(self, small: Statistics, tested: np.ndarray) -> tuple[np.ndarray, ...]:
        """Where no scale is estimated, it is the likelihood ratio's."""
        big = self.big
        if not big.description.settings.keys() & {"family", "weights"}:
            return super().test(small, tested)
        gain = 2 * (big.loglik - small.loglik)
        ratio = np.where(np.isnan(tested), np.nan, self.positive(gain))
        return gain, ratio, tails(big.runner(), ratio / tested, big.df_test, tested), big.df_test

    def test(self, small: Statistics, tested: np.ndarray) -> tuple[np.ndarray, ...]:
        gain, stat, pvalue, df = self._usual_test(small, tested)
        if self._tests_activity(small):
            description = self.big.description
            coding = cast(CurveCoding, description.coding)
            if (
                isinstance(coding, SharedCoding)
                or "family" in description.settings
                or coding._rows is None
            ):
                raise refusal(_USE_ACTIVITY)
            pvalue = activity_of(self.big, {"X": None, "y": None})["pvalue"]
        return gain, stat, np.where(np.isnan(tested), np.nan, pvalue), df

    def check_sizes(self, small: Statistics) -> None:
        if not _has_more_fixed(small.description, self.big.description):
            super().check_sizes(small)
