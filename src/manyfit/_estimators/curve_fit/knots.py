"""Gives a curve's fits the profiles that their tests and intervals read.

By what `curvature.py` measures, a term keeps Wald's statistic, or gets a parabola through three
knots, or has its profile followed by `traces.py`.
"""

import numpy as np

from ..._engine.data import Data
from ..._engine.pvalues import critical_values
from ..._engine.runner import Runner
from ..._engine.solving.iteration import for_each_resident
from ..._engine.tables import Tables, packed
from ..._kernels.batch.results import BOUNDARY, SEPARATED, STATUS_BITS
from ..._spec import PROFILE_KNOTS, ROOT_AT_ZERO
from .coding import CurveCoding
from .curvature import Optima, measure_departures
from .profiles import softened_steps
from .traces import MOST_KNOTS, Wanted, follow_profiles

LOGARITHMIC = "logarithmic"  # an output: 1 for each term whose knots are of its logarithm
_LEAST_LEVEL = 1e-6
_MOST_REACH = 200.0  # with under three degrees of freedom, the spline goes on from here
# Roots too large by this share on one side, and too small on the other, multiply the least level
# by cosh(4.9² × 0.06) = 2.2 at most. They move a 95% limit by a fortieth of its margin.
_NEGLIGIBLE_SKEW = 0.06
# A parabola's error is of the order of the skew's square, so this keeps it within the same limit.
_MOST_SKEW = 0.2
_MOST_BEND = 0.2  # it is mostly curvature that the other parameters absorb, and of that same order
_MOST_REFITTED = 20.0  # standard errors. Within them, counts get r* at zero itself: to p = 1e-88
_FIRST_MOVE = 0.1  # of a parameter that has no error, as a share of itself; later moves adapt
_CHECK_EFFORT = 10  # for each parameter, in least-squares fits
_PROFILE_EFFORT = 500


def reach_of(runner: Runner, df: np.ndarray) -> np.ndarray:
    """The largest critical value that is to hold."""
    whole_df = np.fmax(np.floor(df), 1)
    return np.minimum(critical_values(runner, whole_df, 1 - _LEAST_LEVEL), _MOST_REACH)


def _optima(runner: Runner, tables: Tables, df: np.ndarray, poisson: bool) -> Optima:
    scale = tables.outputs["error_scale"]
    tested = (tables.flags & STATUS_BITS & ~BOUNDARY == 0) & (scale > 0)
    reach = reach_of(runner, df)
    deviance = tables.outputs["deviance"] if poisson else tables.residual_norm**2
    return Optima(tables.results, deviance, np.where(tested, scale, np.nan), reach, poisson)


def _with_steps(
    runner: Runner,
    coding: CurveCoding,
    data: Data,
    tables: Tables,
    optima: Optima,
    fits: np.ndarray,
) -> Optima:
    """A step has no gradient, and few errors. Its profiles start from a softer curve, by a move of
    one parameter alone.
    """
    coef = tables.coef.copy()
    coef[fits] = softened_steps(runner, coding, data, tables, fits)
    scale = optima.scale.copy()
    scale[fits] = tables.outputs["error_scale"][fits]
    errors = np.where(tables.stderr[fits] > 0, tables.stderr[fits], _FIRST_MOVE * abs(coef[fits]))
    inverse = np.eye(coef.shape[1]) * (errors / scale[fits, None])[:, None]
    factors = tables.results.factors.copy()
    factors[fits, tables.regressors :] = packed(inverse, False)
    return optima._replace(results=tables.results._replace(coef=coef, factors=factors), scale=scale)


def _measure(
    runner: Runner, coding: CurveCoding, data: Data, optima: Optima
) -> tuple[np.ndarray, np.ndarray]:
    """Each term's skew and bend."""
    model = coding.prepared()
    skews, bends = np.empty((2, data.count, model.count))
    arguments = measure_departures, coding.curve(), optima, skews, bends
    effort = _CHECK_EFFORT * model.count
    spreads = not model.obstacle  # a compiled model must see all its rows
    for_each_resident(runner, data, *arguments, effort=effort, spreads=spreads)
    return skews, bends


def _follow(
    runner: Runner,
    coding: CurveCoding,
    data: Data,
    optima: Optima,
    fits: np.ndarray,
    profiled: np.ndarray,
) -> Wanted:
    """The profiles of the listed fits."""
    model = coding.prepared()
    slots = np.zeros(data.count, np.int64)
    slots[fits] = np.arange(len(fits))
    wanted = Wanted(
        slots=slots,
        profiled=profiled,
        logarithmic=1.0 * (model.positive & (optima.results.coef[fits] > 0)),
        knots=np.full((len(fits), 2 * MOST_KNOTS * model.count), np.nan),
        root_at_zero=np.empty((len(fits), model.count)),
    )
    if len(fits):
        arguments = follow_profiles, coding.curve(), optima, wanted
        effort = _PROFILE_EFFORT * model.count
        for_each_resident(runner, data, *arguments, effort=effort, spreads=False, fits=fits)
    return wanted


def _add_parabolas(
    knots: np.ndarray, tables: Tables, reach: np.ndarray, skews: np.ndarray, chosen: np.ndarray
) -> None:
    """Three knots of the profile's expansion to second order, for the terms in the mask."""
    fits, terms = np.nonzero(chosen)
    coef, stderr, skew = (table[fits, terms] for table in (tables.coef, tables.stderr, skews))
    for knot, side in enumerate((0, -1, 1)):
        move = side * reach[fits]
        knots[fits, knot, terms, 0] = coef + move * stderr
        knots[fits, knot, terms, 1] = -move * (1 + side * skew)


@np.errstate(all="ignore")
def find_profiles(
    runner: Runner,
    coding: CurveCoding,
    data: Data,
    tables: Tables,
    df: np.ndarray,
    poisson: bool = False,
    with_steps: bool = True,
) -> dict[str, np.ndarray]:
    """The outputs for fits of least squares or of counts, whose tests have `df`."""
    count, terms = tables.coef.shape
    optima = _optima(runner, tables, df, poisson)
    skews, bends = _measure(runner, coding, data, optima)
    tested = (tables.stderr > 0) & ~np.isnan(bends)
    skewed = np.abs(skews) > _NEGLIGIBLE_SKEW
    near = (np.abs(skews) < _MOST_SKEW) & (bends > -_NEGLIGIBLE_SKEW / 2) & (bends < _MOST_BEND)
    if poisson:  # a parabola lacks the correction of r*, which is of the order of the skew
        near &= np.abs(skews) < _MOST_SKEW / 2
    # Once one term is far from linear, Wald's line may miss the valleys of the others. His errors
    # also take a parameter on a bound to be known.
    nonlinear = tables.has(BOUNDARY)
    nonlinear[np.flatnonzero(tested & ~near) // terms] = True
    if tables.seen & SEPARATED and with_steps and not poisson:
        steps = np.flatnonzero(tables.has(SEPARATED) & (tables.outputs["error_scale"] > 0))
        optima = _with_steps(runner, coding, data, tables, optima, steps)
        lowest, highest = coding.bounds
        tested[steps] = (lowest < tables.coef[steps]) & (tables.coef[steps] < highest)
        nonlinear[steps] = True
    curved = tested & nonlinear[:, None]

    needed = curved
    if poisson:
        needed = curved | tested & (np.abs(tables.coef) < _MOST_REFITTED * tables.stderr)
    fits = np.unique(np.flatnonzero(needed) // terms)
    fits = fits[np.argsort(nonlinear[fits], kind="stable")]  # a tile waits for its slowest lane
    found = _follow(
        runner, coding, data, optima, fits, np.where(needed[fits], curved[fits], np.nan)
    )
    followed = found.knots.reshape(len(fits), MOST_KNOTS, terms, 2)
    width = np.flatnonzero(~np.isnan(followed).all(axis=(0, 2, 3))).max(initial=2) + 1
    knots = np.full((count, width, terms, 2), np.nan)
    knots[fits] = followed[:, :width]
    _add_parabolas(knots, tables, optima.reach, skews, tested & ~curved & skewed)

    outputs = {PROFILE_KNOTS.name: knots.reshape(count, 2 * width * terms)}
    outputs[LOGARITHMIC] = np.zeros((count, terms))
    outputs[LOGARITHMIC][fits] = found.logarithmic * curved[fits]
    if poisson:
        outputs[ROOT_AT_ZERO.name] = np.full((count, terms), np.nan)
        outputs[ROOT_AT_ZERO.name][fits] = found.root_at_zero
    return outputs


@np.errstate(all="ignore")
def for_other_errors(profiles: dict[str, np.ndarray], ratios: np.ndarray) -> dict[str, np.ndarray]:
    """The same shapes, for errors that are these multiples of those that they were found with."""
    knots = profiles[PROFILE_KNOTS.name]
    pairs = knots.reshape(len(knots), knots.shape[1] // (2 * ratios.shape[1]), ratios.shape[1], 2)
    pairs[..., 1] /= ratios[:, None]
    known = (ratios > 0) & (ratios < np.inf)
    np.copyto(pairs, np.nan, where=~known[:, None, :, None])
    return {PROFILE_KNOTS.name: knots, LOGARITHMIC: profiles[LOGARITHMIC] * known}
