"""Wald tests of Rβ = q.

With V for the coefficients' covariance, one contrast has t = (Rb − q) / √(RVRᵀ). Several have
W = (Rb − q)ᵀ(RVRᵀ)⁻¹(Rb − q), and F is W over the number of them that are independent.
Those are the statistics reported. A p-value is that of their calibrated forms, which `Statistics`
gives.
"""

import dataclasses
import functools
from typing import Any

import numpy as np

from ..._checks import check_choice
from ..._engine import models
from ..._engine.pvalues import tails
from ..._kernels.batch.results import BOUNDARY, PERFECT_FIT
from ..._kernels.inference.model import DEPENDENT
from ..estimates.contrasts import FitContrast
from ..estimates.estimate import Estimate, Limits
from ..statistics import Statistics
from .joint_roots import joint_statistic
from .restrictions import names_a_term, read_restrictions

_SIDES = {"two-sided": 0, "greater": 1, "less": -1}


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Test(Estimate):
    """What `Fit.test` and `mf.compare` return: an `Estimate` with a value for each fit.

    Only a single contrast has `conf_int`, which is open on one side if its test is one-sided.

    Attributes
    ----------
    estimate, stderr
        Of Rβ, with a last axis if there are several contrasts.
    stat, pvalue
        t (or z) for one contrast and F for several; from `compare`, F or the likelihood ratio.
    df
        The number of independent restrictions.
    df_resid
        The degrees of freedom of t, or of F's denominator.
    """

    __test__ = False  # not one of pytest's

    stat: Any
    df_resid: Any

    def _values(self, level: float) -> dict[str, Any]:
        names = "estimate", "stderr", "stat", "pvalue", "df", "df_resid"
        found = {name: getattr(self, name) for name in names}
        if self._limits is not None:
            found["lower"], found["upper"] = np.moveaxis(self.conf_int(level), -1, 0)
        return {name: own for name, own in found.items() if np.ndim(own) == len(self.shape)}


def as_test(statistics: Statistics, *flat: np.ndarray, limits: Limits | None = None) -> Test:
    """From the estimate, its error, the statistic, its p-value and its two degrees of freedom."""
    names = "estimate", "stderr", "stat", "pvalue", "df", "df_resid"
    fields = {name: shaped(statistics, own) for name, own in zip(names, flat, strict=True)}
    return Test(**fields, _description=statistics.description, _limits=limits)


def _limits(contrast: FitContrast, unknown: np.ndarray, side: int, level: float) -> np.ndarray:
    """A one-sided limit is a two-sided one that leaves as much in its tail."""
    if side and level <= 0.5:
        raise ValueError(f"level is {level}; a one-sided interval needs more than 0.5.")
    limits = contrast.limits(2 * level - 1 if side else level)
    if side:
        limits[int(side > 0)] = side * np.inf
    return np.where(unknown, np.nan, limits)[..., None]


def shaped(statistics: Statistics, values: np.ndarray) -> Any:
    """From a row for each fit, to the fits' own axes."""
    return values.reshape((*statistics.description.shape, *values.shape[1:]))[()]


def wald_tests(
    statistics: Statistics,
    weights: np.ndarray,
    targets: np.ndarray | None,
    wanted: list[str],
    given: int = 0,
) -> Any:
    """As `models.apply`. A perfect fit's statistic is infinite, or NaN if within rounding of 0."""
    runner = statistics.runner()
    tables = statistics.tested_tables
    tests = models.apply(
        runner, tables, statistics.error_scale, wanted, weights, targets, given=given
    )
    if statistics.tables.seen & PERFECT_FIT and "joint" in wanted:
        fits, perfect, noise = statistics.perfect_fits()
        in_noise = models.apply(
            runner, perfect, noise, ["joint"], weights, targets, robust=False, given=given
        ).joint[:, 0]
        tests.joint[fits, 0] = np.where(
            (in_noise > 1) & (statistics.error_scale[fits] == 0), np.inf, np.nan
        )
    return tests


def estimates(statistics: Statistics, weights: np.ndarray) -> np.ndarray:
    """Of these contrasts; NaN where the data do not identify one."""
    found = wald_tests(statistics, weights, None, ["estimate", "identified"])
    return np.where(found.identified == 0, np.nan, found.estimate)


def _evaluate(statistics: Statistics, weights: np.ndarray, targets: np.ndarray) -> Any:
    """`wald_tests`, with NaN for a contrast that is not identified, or that has no error."""
    seen = statistics.tables.seen
    wanted = ["estimate", "stderr"]
    if seen & DEPENDENT:
        wanted.append("identified")
    if len(weights) > 1 or seen & PERFECT_FIT:
        wanted.append("joint")
    tests = wald_tests(statistics, weights, targets, wanted)
    if seen & DEPENDENT:
        unidentified = tests.identified == 0
        tests.estimate[unidentified] = tests.stderr[unidentified] = np.nan
    if seen & BOUNDARY:
        held = np.column_stack([statistics.untestable(row != 0) for row in weights])
        tests.stderr[held & statistics.has(BOUNDARY)[:, None]] = np.nan
    tests.stderr[:, [statistics.is_shrunk(row != 0) for row in weights]] = np.nan
    return tests


def _t_statistic(statistics: Statistics, tests: Any, target: float) -> np.ndarray:
    stat = (tests.estimate[:, 0] - target) / tests.stderr[:, 0]
    if statistics.tables.seen & PERFECT_FIT:
        stat[np.isnan(tests.joint[:, 0])] = np.nan
    return stat


def _without_f_test(
    statistics: Statistics, tests: Any, weights: np.ndarray, whole_terms: bool
) -> np.ndarray:
    """The fits that have none. Of a formula's whole terms, each tests the levels that it has."""
    has_fixed_parameter = (tests.stderr == 0).any(axis=1) & (statistics.error_scale > 0)
    if whole_terms:
        involved = np.flatnonzero(weights.any(axis=0))
        _, tested = tests.joint.T
        return has_fixed_parameter | statistics.untestable(involved) | (tested == 0)
    if statistics.tables.seen & (DEPENDENT | BOUNDARY):
        return has_fixed_parameter | np.isnan(tests.stderr).any(axis=1)
    return has_fixed_parameter


@np.errstate(all="ignore")
def test(statistics: Statistics, R: Any, q: Any, alternative: str = "two-sided") -> Test:
    weights, targets, single = read_restrictions(statistics.description, R, q)
    check_choice(alternative, "alternative", _SIDES)
    side = _SIDES[alternative]
    if side and len(weights) > 1:
        raise ValueError(f"A one-sided test takes one contrast, and this has {len(weights)}.")
    df = statistics.df_of(weights)
    limits = None
    tests = _evaluate(statistics, weights, targets)
    if len(weights) == 1:
        stat = _t_statistic(statistics, tests, targets[0])
        tested = np.broadcast_to(1.0, len(df))
        root = statistics.calibrated_t(stat, weights[0], targets[0])
        pvalue = tails(statistics.runner(), root, df)
        each = np.broadcast_to(weights, statistics.tables.coef.shape)
        contrast = FitContrast(statistics, each, in_basis=False)
        limits = functools.partial(
            _limits, contrast, np.isnan(tests.stderr[:, 0]) & np.isnan(pvalue), side
        )
        if side:
            pvalue = np.where(side * root > 0, pvalue / 2, 1 - pvalue / 2)
    else:
        wald, tested = tests.joint.T
        stat, df = statistics.f_test(wald, tested, df)
        whole_terms = names_a_term(statistics.description, R)
        stat[_without_f_test(statistics, tests, weights, whole_terms)] = np.nan
        calibrated, tested = joint_statistic(statistics, stat, tested, weights, targets)
        pvalue = tails(statistics.runner(), calibrated, df, tested)
    shown = 0 if single else slice(None)
    fields = tests.estimate[:, shown], tests.stderr[:, shown], stat, pvalue, tested, df
    return as_test(statistics, *fields, limits=limits)
