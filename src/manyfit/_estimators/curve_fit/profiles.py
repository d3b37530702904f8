"""Intervals from a curve's profile likelihood.

Hold one parameter away from its estimate and fit the others again. The *rise* is the growth in the
sum of squares over s², or for counts in the deviance. The interval ends where the root of the
rise, the profile t, reaches the critical value.

Bates and Watts (1988), Nonlinear Regression Analysis and Its Applications.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from ..._checks import check_level
from ..._engine.data import Data
from ..._engine.grouping import take_rows
from ..._engine.panels.dense import gather
from ..._engine.runner import Runner
from ..._engine.tables import Tables
from ..._engine.tracing.likelihood import fit_likelihood
from ..._kernels.batch.results import FAILED
from ..._results.rows.matching import read_new_rows
from ..._results.statistics import Statistics
from .chunks import CHUNK_CELLS
from .limits import INFINITE, REFIT_STEPS
from .losses import as_key, poisson_likelihood, squares_likelihood

ROW_NUMBER = "row_number"  # an output: each fit's place among the rows that the call kept
_MOST_STEPS = 60
_SAME_ROWS = 1e-3  # the most that the fitted rows can rise at the estimate
_FARTHEST = 1e6  # beyond so many standard errors an interval has no end
_T_TOLERANCE = 1e-8  # as a share of the critical value
_WIDTH_TOLERANCE = 1e-10  # of a bracket, as a share of the distance, should the profile jump
_OVERSHOOT = 0.05  # times the square of the steps so far, so that a flattening profile is passed
_MOST_GROWTH = 4  # of the distance, in one step
_RESCALINGS = 1 / 8, 8  # of another parameter, in search of another valley
_BEYOND = 1.001  # that search is made just past an end
_MOST_VALLEYS = 4
_SLIGHT_RISE = 0.05  # its root is under the least gap between knots
_SECANTS = 3  # between bisections, which keep one end of a bracket from sticking
# Without a standard error, the unit of distance is a share of the largest parameter. At a step
# that is huge, and a multiple of the parameter itself stands in for it.
_UNIT_SHARE = 1e-3
_STEP_MULTIPLE = 100
_NOT_KEPT = "This fit has not kept its rows; pass them again, as X= and y=."
_OTHER_ROWS = "These are not the rows that were fitted; pass the same x, y and weights."


class NoRowsError(ValueError):
    """The fitted rows are not at hand. Fits that were joined keep those of only one call."""


@np.errstate(all="ignore")
def profile_bounds(statistics: Statistics, level: float, X: Any, y: Any, **rows: Any) -> np.ndarray:
    """As (lower and upper, fits, parameters)."""
    description = statistics.description
    coding: Any = description.coding
    coding.prepared().require_traced("A profile")
    if "loss" in description.settings or description.cov != "classical":
        raise ValueError("A profile needs a likelihood, and so no loss= or cov=.")
    data, places = fitted_rows(statistics, X, y, **rows)
    everything = _Profile.of(statistics, data, places, check_level(level))
    stderr = statistics.stderr
    bounds = np.full((2, *statistics.coef.shape), np.nan)
    perfect = statistics.error_scale == 0
    bounds[:, perfect] = statistics.coef[perfect]

    @np.errstate(all="ignore")
    def follow(fits: np.ndarray) -> None:
        profile = everything.take(fits)._replace(runner=everything.runner.within_task(False))
        if (np.abs(profile.rise(0, profile.coef)[0]) > _SAME_ROWS).any():
            raise ValueError(_NOT_KEPT if X is None else _OTHER_ROWS)
        _soften_steps(profile, 1)
        for k in np.flatnonzero(np.less(*coding.bounds)).tolist():
            bounds[:, fits, k] = _interval(profile, k, stderr[fits, k])

    noisy = np.flatnonzero(statistics.error_scale > 0)
    longest = data.rows if data.starts is None else int(data.lengths().max(initial=1))
    size = max(CHUNK_CELLS // max(longest, 1), 1)
    everything.runner.map(follow, [noisy[k : k + size] for k in range(0, len(noisy), size)])
    return bounds


def fitted_rows(statistics: Statistics, X: Any, y: Any, **rows: Any) -> tuple[Data, np.ndarray]:
    """A batch, and each fit's place in it."""
    coding: Any = statistics.description.coding
    if X is None:
        if y is not None or rows:
            raise ValueError("The fitted rows need X= as well; or pass none of them.")
        if (kept := coding._rows) is None:
            raise NoRowsError(_NOT_KEPT)
        return kept, np.nan_to_num(statistics.row_number).astype(np.int64) % max(kept.count, 1)
    if statistics.description.varying("row"):
        raise ValueError("For windows, this method needs the rows that a small call keeps.")
    new = read_new_rows(statistics, X, y, with_response=True, needs_weights=True, **rows)
    data = statistics.as_fitted(new)
    if (grouped := new.by_group()) is not None:
        order, edges = grouped
        data = take_rows(data, order).with_ranges(len(new.shapes.batch), edges[:-1], edges[1:])
    if data.count != len(statistics.tables):
        raise ValueError("This method needs the rows that were fitted: one set for each fit.")
    return data, np.arange(data.count)


class _Profile(NamedTuple):
    """Some fits, and the means to fit them again. Each array has a row for each."""

    runner: Runner
    coding: Any
    poisson: bool
    data: Data
    places: np.ndarray  # in the data
    coef: np.ndarray
    least: np.ndarray  # the criterion there
    variance: np.ndarray
    critical: np.ndarray
    infinite: np.ndarray  # whether each parameter is, as at a step

    @classmethod
    def of(cls, statistics: Statistics, data: Data, places: np.ndarray, level: float) -> "_Profile":
        tables = statistics.tables
        poisson = "family" in statistics.description.settings
        infinite = tables.outputs.get(INFINITE, np.full(len(tables), np.nan))
        return cls(
            runner=statistics.runner(),
            coding=statistics.description.coding,
            poisson=poisson,
            data=data,
            places=places,
            coef=tables.coef,
            least=-2 * statistics.loglik if poisson else statistics.rss,
            variance=statistics.error_scale**2,
            critical=statistics.critical(level),
            infinite=infinite[:, None] == np.arange(tables.coef.shape[1]),
        )

    def take(self, fits: np.ndarray) -> "_Profile":
        fields: list[Any] = [part[fits] if isinstance(part, np.ndarray) else part for part in self]
        return _Profile(*fields)

    def rise(self, k: int, start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """With parameter k held at its start. Also returns the parameters that are found."""
        model = self.coding.prepared()
        build = poisson_likelihood if self.poisson else squares_likelihood
        likelihood = build(model, as_key(self.coding.bounds, held=k))
        rows = gather(self.data, self.places).data(named={})
        found = fit_likelihood(self.runner, rows, likelihood, model.count, REFIT_STEPS, None, start)
        criterion = np.where(found.tables.has(FAILED), np.nan, found.deviance)
        return (criterion - self.least) / self.variance, found.tables.coef

    def t(self, k: int, start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The root of the rise, which is infinite where there is no fit; and the parameters.

        A path can end in a step that it cannot leave. So where the estimate is a step and the
        rise seems too great, the estimate is a second start.
        """
        rise, found = self.rise(k, start)
        rise = np.where(np.isnan(rise), np.inf, rise)
        if len(again := np.flatnonzero(self.infinite.any(axis=1) & (rise > self.critical**2))):
            second = self.coef[again]
            second[:, k] = start[again, k]
            other_rise, other = self.take(again).rise(k, second)
            lower = other_rise < rise[again]
            rise[again[lower]] = other_rise[lower]
            found[again[lower]] = other[lower]
        return np.sqrt(np.maximum(rise, 0)), found


def _soften_steps(profile: _Profile, most_rise: float) -> None:
    """A step gives no gradient to follow. So halve each infinite parameter in `profile.coef`, for
    as long as the rise stays under this limit.
    """
    for k in np.flatnonzero(profile.infinite.any(axis=0)).tolist():
        going = np.flatnonzero(profile.infinite[:, k])
        for _ in range(_MOST_STEPS):
            start = profile.coef[going]
            start[:, k] /= 2
            rise, found = profile.take(going).rise(k, start)
            going = going[rise < most_rise]
            profile.coef[going] = found[rise < most_rise]
            if not len(going):
                break


def softened_steps(
    runner: Runner, coding: Any, data: Data, tables: Tables, fits: np.ndarray
) -> np.ndarray:
    """For these least-squares fits, each a step: finite parameters that fit almost as well."""
    coef = tables.coef[fits]
    profile = _Profile(
        runner=runner,
        coding=coding,
        poisson=False,
        data=data,
        places=fits,
        coef=coef,
        least=tables.residual_norm[fits] ** 2,
        variance=tables.outputs["error_scale"][fits] ** 2,
        critical=np.ones(len(fits)),
        infinite=tables.outputs[INFINITE][fits, None] == np.arange(coef.shape[1]),
    )
    _soften_steps(profile, _SLIGHT_RISE)
    return coef


def _interval(profile: _Profile, k: int, stderr: np.ndarray) -> np.ndarray:
    """Parameter k's lower and upper ends."""
    estimate = profile.coef[:, k]
    size = np.where(
        profile.infinite.any(axis=1),
        _STEP_MULTIPLE * np.abs(estimate),
        np.abs(profile.coef).max(axis=1),
    )
    unit = np.where(stderr > 0, stderr, _UNIT_SHARE * size)
    ends = []
    for direction, bound in zip((-1, 1), profile.coding.bounds[:, k], strict=True):
        endless = profile.infinite[:, k] & ((estimate > 0) == (direction > 0))
        room = np.where(endless, 0, np.abs(bound - estimate) / unit)
        distance = _distance_to_end(profile, k, direction * unit, room)
        ends.append(estimate + direction * unit * np.where(endless, np.inf, distance))
    return np.array(ends)


def _distance_to_end(profile: _Profile, k: int, unit: np.ndarray, room: np.ndarray) -> np.ndarray:
    """In signed units, and at most `room`.

    A weak curve can also be fitted much steeper or much flatter, past a ridge. Where such a valley
    is still inside the interval just beyond the end of this one, the profile goes on along it.
    """
    distance = np.zeros(len(unit))
    going = np.arange(len(unit))
    start = profile.coef
    for _ in range(_MOST_VALLEYS):
        left = room[going] - distance[going]
        distance[going] += _climb(profile.take(going), k, start, unit[going], left)
        going = going[distance[going] * _BEYOND < room[going]]
        if not len(going):
            break
        place = profile.coef[going, k] + unit[going] * distance[going] * _BEYOND
        rise, start = _lowest_valley(profile.take(going), k, place)
        inside = rise < profile.critical[going] ** 2
        going = going[inside]
        start = start[inside]
        distance[going] *= _BEYOND
    return distance


def _lowest_valley(profile: _Profile, k: int, place: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least rise with parameter k at a place, from the others made larger and smaller."""
    least = np.full(len(place), np.inf)
    best = profile.coef.copy()
    others = np.setdiff1d(profile.coding.prepared().nonlinear(), k)
    for j, factor in itertools.product(others, _RESCALINGS):
        start = profile.coef.copy()
        start[:, j] *= factor
        start[:, k] = place
        rise, found = profile.rise(k, start.clip(*profile.coding.bounds))
        best[rise < least] = found[rise < least]
        least = np.fmin(least, rise)
    return least, best


def _climb(
    profile: _Profile, k: int, start: np.ndarray, unit: np.ndarray, room: np.ndarray
) -> np.ndarray:
    """How many units parameter k can go from its start along one valley, at most `room`.

    Each fit starts from its last point inside the interval, so t depends on the path taken. It is
    also nearly a straight line, on which secants are quicker than SciPy's bracketing root finder.
    """
    count = len(unit)
    bracket = _Bracket(*np.zeros((2, count)), *np.full((2, count), np.inf))
    last_inside = start.copy()
    distance = np.minimum(profile.critical, room)
    going = np.flatnonzero(room > 0)
    for step in range(_MOST_STEPS):
        if not len(going):
            break
        here = distance[going]
        critical = profile.critical[going]
        point = last_inside[going]
        point[:, k] = start[going, k] + unit[going] * here
        t, found = profile.take(going).t(k, point)
        inside = t < critical
        last_inside[going[inside]] = found[inside]
        bracket.narrow(going, here, t, inside)

        inner = bracket.inner[going]
        done = np.abs(t / critical - 1) < _T_TOLERANCE
        done |= inside & (here >= room[going])
        done |= bracket.outer[going] - inner < _WIDTH_TOLERANCE * inner
        endless = inside & (here > _FARTHEST)
        distance[going[endless]] = room[going[endless]]
        going = going[~(done | endless)]
        guess = bracket.guess(going, profile.critical[going], step)
        distance[going] = np.minimum(guess, room[going])
    return distance


class _Bracket(NamedTuple):
    """For each fit, the distances that are known to be inside and outside, and the t at each."""

    inner: np.ndarray
    inner_t: np.ndarray
    outer: np.ndarray  # infinite until one is found
    outer_t: np.ndarray

    def narrow(self, fits: np.ndarray, at: np.ndarray, t: np.ndarray, inside: np.ndarray) -> None:
        self.inner[fits[inside]] = at[inside]
        self.inner_t[fits[inside]] = t[inside]
        self.outer[fits[~inside]] = at[~inside]
        self.outer_t[fits[~inside]] = t[~inside]

    def guess(self, fits: np.ndarray, critical: np.ndarray, step: int) -> np.ndarray:
        """On the secant between the ends or, without an outer end, on that through zero."""
        inner, inner_t, outer, outer_t = (values[fits] for values in self)
        secant = (outer_t < np.inf) & (step % (_SECANTS + 1) < _SECANTS)
        share = np.where(secant, (critical - inner_t) / (outer_t - inner_t), 0.5)
        growth = np.clip(critical / inner_t * (1 + _OVERSHOOT * step**2), 1, _MOST_GROWTH)
        return np.where(outer < np.inf, inner + (outer - inner) * share, inner * growth)
