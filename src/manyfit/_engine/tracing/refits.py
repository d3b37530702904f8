"""Tests a likelihood's terms by r*, refitting only those whose Wald tests would mislead.

A term gets its whole profile if few rows inform it, and so its limits too need correcting. Others
are refitted only at zero, where the size of Wald's z and the skewness γ of the estimate say that
it matters: to first order z is off by γ·z²/6, and by z·(z² + 2·parameters) / (4·rows).
"""

from typing import NamedTuple

import numpy as np

from ..._kernels.batch.problems import Work
from ..._kernels.batch.results import BOUNDARY, FAILED, NOT_CONVERGED, SEPARATED
from ..._kernels.likelihood import knots, profiling
from ..._kernels.likelihood.adjustment import Tangent
from ..._kernels.likelihood.influence import CUBES, FOURTH_POWERS, LEVERED, SQUARES
from ..._kernels.likelihood.profiling import AT_ZERO, EXTREME, NO_REFIT, POINTS, WHOLE_PROFILE
from ..describe import describe
from ..machine import check_memory
from ..runner import Runner, call
from ..schedule import for_each
from ..solving.iteration import capacity
from ..tables import Tables
from .likelihood import Maximised, effort_of, in_lanes
from .tail_areas import as_student, integrated_roots

# A shift of δ in a root multiplies a tail at z by about exp(z·δ), so these allow 1.5 times the
# level at 0.05, and 3 times at 1e-6.
_MOST_SHIFT = 0.2
_MOST_BIAS = 0.5  # in standard errors. Its two tails' errors offset each other
_ROWS_PER_PARAMETER = 10  # with fewer, the second error at z = 2 is over a tenth
_TINY = 3  # rows for each parameter. With fewer, a refit may find another peak
_MOST_FOURTH_POWERS = 1 / 3  # as if three events were all that informed the term
_LEAST_SQUARES = 0.25  # the rows' scores show so little of its variance only if they are very few
_MOST_SHARE = 1 / 12  # of z at one in a million, that the second error may be
_FAR_TAIL = 4.9  # that z
_INTERESTING = 1.5  # a smaller z is significant by no test
_TAIL = 3.0  # from here on the skewness of an unbounded response is too noisy to rely on
_BEYOND_DOUBT = 8.0  # a p-value under 1e-15 is not refined
_MOST_FOR_SKEWNESS = 0.5  # in r, as `modified_root` allows
_LEAST_POINTS = 3  # for the integral of a profile
_LOPSIDED = 2.0  # the ratio of the distances to a profile's two inner knots, for each unit of r
_REFIT_EFFORT = 0.7  # as a share of a fit's time
_READ_CYCLES = 1000  # for a term's points, or less so that NumPy's calls are long
_TERMS_AT_ONCE = 1 << 18


class Refitting(NamedTuple):
    """How a model's terms are tested."""

    tangent: Tangent
    bounded: bool = False  # its response is a level, and its parameters are nearly canonical
    continuous: bool = False  # its tail areas are integrated
    empirical: bool = False  # its q is estimated from the rows' scores
    chances: int = 1  # the outcomes that a row may have, less 1


class Profiled(NamedTuple):
    at_zero: np.ndarray  # (fits, terms)
    knots: np.ndarray  # (fits, knots, terms, 2), each a value and its root
    plain_roots: np.ndarray  # (fits, terms): r at zero, or 0 if it was not found


class OtherTerms(NamedTuple):
    """To be profiled in place of the kernel's. Each array has a row for each fit, and either of the
    last two defines them.
    """

    coef: np.ndarray
    jacobians: np.ndarray | None = None  # (fits, parameters, terms), by the first parameters
    contrasts: np.ndarray | None = None  # (fits, terms, the kernel's terms)


def no_profiles(count: int, terms: int) -> Profiled:
    check_memory(16 * POINTS * count * terms, f"The profiles of {count:,} fits")
    empty = np.full((count, POINTS - 1, terms, 2), np.nan)
    return Profiled(np.full((count, terms), np.nan), empty, np.zeros((count, terms)))


@np.errstate(all="ignore")
def find_needs(found: Maximised, method: Refitting, tables: Tables | None = None) -> np.ndarray:
    """What each term needs, as (fits, terms). `tables` may hold other terms than the kernel's."""
    assert found.optimum is not None
    tables = found.tables if tables is None else tables
    sums = found.optimum.influences
    parameters = tables.outputs["parameters"][:, None]
    measuring_scale = tables.outputs["df_test"][:, None] + parameters
    rows = np.minimum(np.minimum(tables.nobs, found.weight)[:, None], measuring_scale)
    z = tables.coef / tables.stderr
    size = np.abs(z)

    squares = sums[..., SQUARES]
    scale = np.maximum(squares, 1)  # more is a poor model, which no refit mends
    well_informed = (
        (rows >= _ROWS_PER_PARAMETER * (parameters + 2))
        & (squares > _LEAST_SQUARES)
        & (sums[..., FOURTH_POWERS] < _MOST_FOURTH_POWERS * squares**2)
    )
    bias = 0.5 * np.abs(sums[..., LEVERED]) / scale**1.5
    if not method.bounded:  # whose bias, away from zero, comes with a larger error
        well_informed &= bias < _MOST_BIAS

    # In a canonical model, z overstates the evidence if it has the sign of the skewness.
    skewness = sums[..., CUBES] / scale**1.5
    skewness = skewness * np.sign(z) if method.bounded else np.abs(skewness)
    matters = skewness * z**2 / 6 > _MOST_SHIFT
    matters |= (_FAR_TAIL**2 + 2 * parameters) / (4 * rows) > _MOST_SHARE
    if not method.bounded:
        matters |= (size > _TAIL) | (bias > 2 * _MOST_SHIFT)
    least_root = size / (1 + np.maximum(skewness, 0) * size / 6)
    matters &= (size > _INTERESTING) & (least_root < _BEYOND_DOUBT)

    needs = np.where(well_informed, np.where(matters, AT_ZERO, NO_REFIT), WHOLE_PROFILE)
    needs = np.where(tables.stderr > 0, needs, NO_REFIT)
    needs[(squares == np.inf) & ~np.isnan(tables.coef)] = EXTREME
    needs[tables.has(FAILED | NOT_CONVERGED)] = NO_REFIT
    return needs


@np.errstate(all="ignore")
def _least_shares(
    found: Maximised, method: Refitting, needs: np.ndarray, fits: np.ndarray
) -> np.ndarray:
    """Of the information under the hypothesis, that a separated fit keeps at its optimum.

    A saddlepoint density 1/√(2πJ) of counts is a probability, so at most 1. Each of a row's chances
    therefore keeps h/(2π) of information, where h is its leverage, and has at most 1/4 otherwise.
    """
    tables = found.tables
    leverage = tables.outputs["parameters"][fits] / (method.chances * found.weight[fits])
    separated = tables.has(SEPARATED | BOUNDARY)[fits] | (needs == EXTREME).any(axis=1)
    return np.where(separated, np.minimum(4 * leverage / (2 * np.pi), 1), 0)


def _find_points(
    runner: Runner,
    found: Maximised,
    method: Refitting,
    fits: np.ndarray,
    needs: np.ndarray,
    terms: OtherTerms,
) -> np.ndarray:
    """As (fits, terms, points, 4). `needs` has a row for each of the listed fits."""
    assert found.optimum is not None
    data, model, given, parameters, *_ = found.optimum
    slots = np.zeros(data.count, np.int64)
    slots[fits] = np.arange(len(fits))
    points = np.empty((*needs.shape, POINTS, knots.POINT_SIZE))
    least_shares = _least_shares(found, method, needs, fits)[:, None]
    is_tiny = (found.weight < _TINY * found.tables.outputs["parameters"])[fits, None]

    def rows_of(values: np.ndarray | None) -> np.ndarray:
        return np.empty((len(fits), 0)) if values is None else values[fits].reshape(len(fits), -1)

    request = profiling.ProfileRequest(
        slots=slots,
        parameters=parameters[fits],
        needs=needs.astype(float),
        zeros=-terms.coef[fits],
        least_shares=least_shares,
        doubts=1.0 * ((least_shares > 0) | is_tiny | method.empirical),
        jacobians=rows_of(terms.jacobians),
        contrasts=rows_of(terms.contrasts),
        points=points.reshape(len(fits), -1),
    )
    problems = describe(data, runner.stop)

    def work_on(work: Work) -> int:
        work = in_lanes(model, work)
        arguments = capacity(data, work), model, method.tangent, given, request
        return call(profiling.profile_likelihoods, problems, work, *arguments)

    refits = np.where(needs == AT_ZERO, 1, POINTS * (needs != NO_REFIT)).sum() / len(fits)
    for_each(runner, data, work_on, fits, effort_of(model, data) * _REFIT_EFFORT * refits)
    return points


def _open_level_sides(points: np.ndarray, values: np.ndarray) -> None:
    """A knot at which the likelihood has levelled off stands for an infinite value."""
    sides = points[:, 1:].reshape(len(points), 2, knots.KNOTS_A_SIDE, -1)
    offsets = sides[..., knots.DISPLACEMENT]
    rises = np.diff(np.abs(sides[..., knots.PLAIN_ROOT]))
    is_stride = offsets[..., 1:] / offsets[..., :-1] > profiling.LEVEL_STRIDE
    term, side, step = np.nonzero(is_stride & (rises < profiling.LEVEL_RISE))
    values[term, 2 + side * knots.KNOTS_A_SIDE + step] = np.where(side, np.inf, -np.inf)


def _close_ends(needs: np.ndarray, coef: np.ndarray, values: np.ndarray, roots: np.ndarray) -> None:
    """Give a side that has no knots one at the estimate, which for an extreme term is infinite."""
    tested = ~np.isnan(roots[:, 0])
    for first, side in (1, -1), (1 + knots.KNOTS_A_SIDE, 1):
        empty = np.isnan(roots[:, first : first + knots.KNOTS_A_SIDE]).all(axis=1)
        finite = empty & (needs == WHOLE_PROFILE)
        infinite = empty & (needs == EXTREME) & tested & (side * roots[:, 0] >= 0)
        values[finite, first] = coef[finite]
        values[infinite, first] = side * np.inf
        roots[finite | infinite, first] = 0


class _Ceilings(NamedTuple):
    """|r*| is at most share·|r| + gain."""

    shares: np.ndarray
    gains: np.ndarray


@np.errstate(all="ignore")
def _ceilings(found: Maximised, method: Refitting) -> _Ceilings:
    """How far each fit's corrections may strengthen the evidence of r.

    Beside skewness, the most that is known to be right is the bias of a normal's log scale. More
    comes of a second peak, or of a parameter that is running off.

    An empirical q is too noisy for that. Such a fit gets no more than a normal regression with the
    same r, whose t on n − p degrees of freedom has about the normal score r·√((n − p − ½) / n).
    """
    parameters = found.tables.outputs["parameters"]
    none = np.zeros(len(parameters))
    if method.empirical:
        rows = found.tables.nobs
        return _Ceilings(np.sqrt(np.maximum(rows - parameters + 0.5, 0.5) / rows), none)
    bias = none if method.bounded else parameters / np.sqrt(2 * found.weight)
    return _Ceilings(1 + none, _MOST_FOR_SKEWNESS + bias)


@np.errstate(all="ignore")
def _read_points(
    points: np.ndarray, needs: np.ndarray, coef: np.ndarray, ceilings: _Ceilings, continuous: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The values and their roots. Each row is one term of one fit."""
    values = coef[:, None] + points[..., knots.DISPLACEMENT]
    plain = points[..., knots.PLAIN_ROOT]
    roots = points[..., knots.MODIFIED_ROOT].copy()
    if continuous:
        log_ratio = points[..., knots.LOG_RATIO]
        whole = (needs == WHOLE_PROFILE) & (np.isfinite(log_ratio).sum(axis=1) >= _LEAST_POINTS)
        integrated = integrated_roots(plain[whole], log_ratio[whole])
        is_covered = ~np.isnan(integrated).all(axis=1, keepdims=True)
        roots[whole] = np.where(is_covered, integrated, roots[whole])
    most = ceilings.shares[:, None] * plain
    gains = ceilings.gains[:, None]
    roots = np.clip(roots, np.minimum(most, 0) - gains, np.maximum(most, 0) + gains)
    _open_level_sides(points, values)
    _close_ends(needs, coef, values, roots)
    return values, roots


def _is_lopsided(points: np.ndarray) -> np.ndarray:
    """Whether a profile rises much faster on one side. Each row is one term of one fit."""
    sides = points[:, 1:].reshape(len(points), 2, knots.KNOTS_A_SIDE, -1)
    heights = np.abs(sides[..., knots.PLAIN_ROOT])
    nearest = np.nan_to_num(np.abs(heights - knots.INNER), nan=np.inf).argmin(axis=2)
    with np.errstate(all="ignore"):
        reaches = np.abs(sides[..., knots.DISPLACEMENT]) / heights
    reaches = np.take_along_axis(reaches, nearest[..., None], 2)[..., 0]
    return reaches.max(axis=1) > _LOPSIDED * reaches.min(axis=1)


def refit_terms(
    runner: Runner,
    found: Maximised,
    method: Refitting,
    needs: np.ndarray,
    df: np.ndarray,
    out: Profiled,
    terms: OtherTerms | None = None,
    may_be_normal: np.ndarray | None = None,
) -> None:
    """Profile the terms as they need, with roots that are referred to t on `df`.

    Both are (fits, terms). As t, a profile like a normal regression's is straight, but a lopsided
    one is bent too sharply for a spline. In the fits that `may_be_normal`, its `df` becomes ∞.
    """
    terms = terms or OtherTerms(found.tables.coef)
    coef = terms.coef
    shares, gains = _ceilings(found, method)
    listed = np.flatnonzero(needs.any(axis=1))
    listed = listed[np.lexsort(needs[listed].T)]  # the lanes of a tile then work on the same terms
    at_once = max(_TERMS_AT_ONCE // needs.shape[1], 1)

    def refit(fits: np.ndarray) -> None:
        points = _find_points(runner, found, method, fits, needs[fits], terms)
        places, columns = np.nonzero(needs[fits])

        def read(first: int, stop: int) -> None:
            place = places[first:stop]
            term = columns[first:stop]
            fit = fits[place]
            own = points[place, term]
            ceilings = _Ceilings(shares[fit], gains[fit])
            values, roots = _read_points(
                own, needs[fit, term], coef[fit, term], ceilings, method.continuous
            )
            if may_be_normal is not None:
                is_normal = may_be_normal[fit] & _is_lopsided(own)
                df[fit[is_normal], term[is_normal]] = np.inf
            student = df[fit, term] < np.inf
            if student.any():
                roots[student] = as_student(roots[student], df[fit, term][student, None])
            out.at_zero[fit, term] = roots[:, 0]
            out.knots[fit, :, term] = np.dstack([values, roots])[:, 1:]
            out.plain_roots[fit, term] = np.nan_to_num(own[:, 0, knots.PLAIN_ROOT])

        runner.split(read, len(places), _READ_CYCLES)

    for first in range(0, len(listed), at_once):
        refit(listed[first : first + at_once])
