"""The profile of an area, for a curve whose parameters the data leave undetermined.

Given its nonlinear parameters, a curve is a linear model, and its area a contrast with an estimate
a and a variance v·σ². If the sum of squares there is higher than the least by d·σ², then the areas
whose profile t is at most r include

    a ± σ·√(v·(r² − d)).

The profile is the union of those intervals over many draws of the nonlinear parameters. Unlike a
descent, that needs no gradient, which a step or a flat curve lacks.
"""

import functools
from typing import Any, NamedTuple, cast

import numpy as np

from ..._engine.runner import Runner
from ..._results.description import Description
from .coding import CurveCoding
from .designs import Designs, drawn_parameters, for_each_design
from .inversion import fitted_range
from .models import Model
from .quadrature import Integral
from .sharing.coding import layout_of
from .units import find_units

_ROOTS = np.array([1, 1.7, 2.2, 3, 4.5, 8, 30])  # of the knots on each side
_SHARPER = 20.0
_INSIDE = 0.005  # of a gap
_NOISY = 1e-13  # a variance under this share of the squares is lost in their rounding
_DISTINCT = 1e-7  # the share of a column that the earlier ones must leave


class _LinearModels(NamedTuple):
    """For each design and draw: the weighted curve with its linear parameters at zero, and an
    orthonormal basis of what they add. Each has its area.
    """

    offset: np.ndarray
    offset_area: np.ndarray
    basis: np.ndarray  # with a first axis over the linear parameters, as has the next
    areas: np.ndarray

    def fit(self, design: Any, y: np.ndarray) -> np.ndarray:
        """The sum of squares, a and v, each as (curves, draws). y is weighted."""
        own = slice(None) if len(self.offset) == 1 else design
        offset = self.offset[own]
        basis = self.basis[:, own]
        coef = (basis @ y[..., None])[..., 0] - np.vecdot(basis, offset)
        squares = np.vecdot(y, y)[:, None] - 2 * (offset @ y[..., None])[..., 0]
        rss = squares + np.vecdot(offset, offset) - np.sum(coef**2, axis=0)
        area = self.offset_area[own] + np.sum(coef * self.areas[:, own], axis=0)
        return np.stack(np.broadcast_arrays(rss, area, np.sum(self.areas[:, own] ** 2, axis=0)))


def _linear_models(
    runner: Runner, integral: Integral, X: np.ndarray, roots: np.ndarray, coef: np.ndarray
) -> _LinearModels:
    """`coef` is (designs, draws, parameters). By Gram and Schmidt."""
    linear = integral.model.is_linear()
    coef = np.where(linear, 0, coef)
    count, draws, size = coef.shape
    inputs = [X[:, None, :, 0], *np.moveaxis(coef, -1, 0)[..., None]]
    columns = integral.model.linearise(runner, inputs) * roots[:, None]
    extents = np.repeat(X[:, [0, -1], 0], draws, axis=0)
    totals = integral.of(runner, coef.reshape(-1, size), extents).T.reshape(-1, count, draws)
    basis = columns[1:][linear]
    areas = totals[1:][linear]
    for k, column in enumerate(basis):
        whole = np.sqrt(np.vecdot(column, column))
        for j in range(k):
            share = np.vecdot(basis[j], column)
            column -= share[..., None] * basis[j]
            areas[k] -= share * areas[j]
        length = np.sqrt(np.vecdot(column, column))
        length = np.where(length > _DISTINCT * whole, length, np.inf)
        column /= length[..., None]
        areas[k] /= length
    return _LinearModels(columns[0], totals[0], basis, areas)


def _knots(fits: np.ndarray, estimate: np.ndarray, df: float) -> np.ndarray:
    """As `_kernels/inference/profiles.py` reads them. The first draw is the fit's own."""
    rss, area, unit_variance = fits
    least = np.fmin.reduce(rss, axis=1, keepdims=True)
    variance = least / df if df < np.inf else np.ones(least.shape)
    knots = np.zeros((len(rss), 1 + 2 * len(_ROOTS), 2))
    knots[:, 0, 0] = estimate
    for k, root in enumerate(_ROOTS):
        margin = np.sqrt(unit_variance * (least + root**2 * variance - rss))
        own = root * np.sqrt(unit_variance[:, 0] * variance[:, 0])
        lowest = np.fmin(np.fmin.reduce(area - margin, axis=1), estimate - own)
        highest = np.fmax(np.fmax.reduce(area + margin, axis=1), estimate + own)
        knots[:, 2 * k + 1 : 2 * k + 3, 0] = np.column_stack([lowest, highest])
        knots[:, 2 * k + 1 : 2 * k + 3, 1] = root, -root
    knots[~(variance[:, 0] > _NOISY * np.fmax.reduce(rss, axis=1))] = np.nan
    return knots.reshape(len(rss), -1)


@functools.lru_cache(16)
def _sharpening(model: Model) -> np.ndarray | None:
    """The factors that make a drawn curve nearly a step: its rates grow, and its widths shrink.

    None if draws cannot serve. They know nothing of y, so linear parameters must carry its scale.
    """
    factors = np.ones(model.count)
    found = find_units(model.evaluate, model.inputs, model.count)
    for k in model.nonlinear():
        units = found[k]
        if units is None or units.location:
            continue
        if units.response_power:
            return None
        if units.power <= 0 or units.any_origin:
            factors[k] = _SHARPER if units.power <= 0 else 1 / _SHARPER
    return factors if model.is_linear().any() else None


def _is_place(model: Model) -> np.ndarray:
    """The parameters that say where a curve changes."""
    return ~model.is_linear() & (_sharpening(model) == 1)


def _with_steps(coding: CurveCoding, drawn: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The draws; the same made steep; and steps just inside both ends of the gaps between the x."""
    model = coding.prepared()
    factors = cast(np.ndarray, _sharpening(model))
    count = min(x.shape[1], drawn.shape[1] // 2)
    x = x[:, np.linspace(0, x.shape[1] - 1, count).astype(np.int64)]
    inside = _INSIDE * np.diff(x)
    places = np.hstack([x[:, :-1] + inside, x[:, 1:] - inside])
    steps = np.abs(drawn[:, : places.shape[1]]) * factors**3
    steps[..., _is_place(model)] = places[..., None]
    return np.hstack([drawn, drawn * factors, steps]).clip(*coding.bounds)


def widen_for_steps(
    statistics: Any, integral: Integral, open_terms: np.ndarray, knots: np.ndarray
) -> None:
    """A step may pass through a dose at any height, which draws are too sparse to show. So the
    area of a curve that may be one goes at least as far as the limits of its place take it.

    `open_terms` marks each curve's parameters whose own intervals are open.
    """
    curves = statistics.curves
    factors = _sharpening(integral.model)
    is_place = _is_place(integral.model)
    may_be_step = open_terms[:, factors != 1].any(axis=1) & ~open_terms[:, is_place].any(axis=1)
    steps = np.flatnonzero(may_be_step & ~np.isnan(knots[:, 0]))
    if not len(steps):
        return
    layout = layout_of(statistics.description)
    extents = np.hstack(fitted_range(curves))[steps]
    limits = knots[steps, ::2]
    for k, root in enumerate(_ROOTS):
        for signed in root, -root:
            values = layout.by_curve(statistics.values_at(np.full(statistics.coef.shape, signed)))
            coef = np.where(is_place & ~np.isnan(values), values, curves.tables.coef)[steps]
            area = integral.of(statistics.runner(), coef, extents)[:, 0]
            limits[:, 2 * k + 1] = np.fmin(limits[:, 2 * k + 1], area)
            limits[:, 2 * k + 2] = np.fmax(limits[:, 2 * k + 2], area)
    limits[:, 1::2] = np.minimum.accumulate(limits[:, 1::2], axis=1)
    limits[:, 2::2] = np.maximum.accumulate(limits[:, 2::2], axis=1)
    knots[steps, ::2] = limits


def can_profile(description: Description) -> bool:
    is_normal = description.cov == "classical" and not description.settings.keys() & {
        "loss",
        "family",
    }
    model = cast(CurveCoding, description.coding).prepared()
    return is_normal and description.tests == "calibrated" and _sharpening(model) is not None


def profile_areas(
    statistics: Any,
    given: dict[str, Any],
    wanted: np.ndarray,
    integral: Integral,
    estimate: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The knots of the `wanted` curves, and their degrees of freedom; NaN for the others.

    A curve is profiled on its own rows, with every linear parameter free, even one that is fixed or
    shared. Otherwise a flat curve's area would be all in its height, which the fit has made as
    large as the noise allows.
    """
    curves = statistics.curves
    coding = curves.description.coding
    df = np.full(len(estimate), np.nan)
    knots = np.full((len(estimate), 2 + 4 * len(_ROOTS)), np.nan)
    free = np.count_nonzero(np.less(*coding.bounds) | integral.model.is_linear())
    known = "weights" in statistics.description.settings

    def profile(runner: Runner, designs: Designs) -> None:
        rows = designs.y.shape[1]
        spare = np.inf if known else rows - free
        if spare <= 0:
            return
        df[designs.curves] = spare
        drawn = _with_steps(coding, drawn_parameters(runner, coding, designs.X), designs.X[..., 0])
        models = _linear_models(runner, integral, designs.X, designs.roots, drawn)
        X = designs.X[designs.design]
        roots = designs.roots[designs.design]
        y = designs.y * roots
        coef = curves.tables.coef[designs.curves, None]
        own = _linear_models(runner, integral, X, roots, coef).fit(slice(None), y)
        for some in designs.slices(drawn.shape[1] * (rows if len(drawn) > 1 else free)):
            fits = np.concatenate([own[:, some], models.fit(designs.design[some], y[some])], axis=2)
            knots[designs.curves[some]] = _knots(fits, estimate[designs.curves[some]], spare)

    for_each_design(statistics, given, wanted, profile)
    return knots, df
