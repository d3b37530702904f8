"""A smooth function q of the terms, with its error, its test and its limits.

Its error is the delta method's, √(∇qᵀ·cov·∇q). But q over that error is a poor statistic where q
is curved, as a difference of two probabilities is. So q is tested through a pivot: a contrast that
has its null value just when q is zero, and is nearer to linear. A linear q is its own pivot.

The limits of q are those of the pivot, carried over by a monotone curve. With d for the pivot's
distance from its estimate, in errors, that curve is

    q − stderr·d·stretch(b·d),    stretch(x) = 1 + x from 0 upwards, and 1 / (1 − x) below.

It has the delta method's slope at the estimate. Its bend b takes it through zero at the pivot's
null value, so the test and the interval agree.
"""

import dataclasses
from typing import Protocol, cast

import numpy as np

from ..rows.links import mean_and_slope, to_link_scale
from ..statistics import Statistics
from .averages import Average
from .contrasts import FitContrast

_LEAST_WALD = 1e-3  # nearer to its null value, a pivot shows nothing of the bend


class Quantity(Protocol):
    """Each array has a value for each fit."""

    @property
    def value(self) -> np.ndarray: ...

    @property
    def stderr(self) -> np.ndarray: ...

    @property
    def df(self) -> np.ndarray: ...

    @property
    def root(self) -> np.ndarray:
        """The statistic of the test of zero, which is referred to t."""

    def limits(self, level: float) -> np.ndarray:
        """As (2, fits)."""


@dataclasses.dataclass
class Pivoted:
    value: np.ndarray
    stderr: np.ndarray
    pivot: FitContrast

    @property
    def df(self) -> np.ndarray:
        return self.pivot.df

    @property
    def _direction(self) -> np.ndarray:
        """1 if q rises with its pivot, and −1 if it falls."""
        return np.where(self.value * self.pivot.wald < 0, -1, 1)

    @property
    def root(self) -> np.ndarray:
        roots = self._direction * self.pivot.root
        infinite_term = np.isnan(self.pivot.stderr)
        return np.where(np.isnan(self.stderr) & ~infinite_term, np.nan, roots)

    @np.errstate(all="ignore")
    def limits(self, level: float) -> np.ndarray:
        pivot = self.pivot
        distances = self._direction * (pivot.estimate - pivot.limits(level)) / pivot.stderr
        at_zero = self._direction * pivot.wald
        ratio = self.value / self.stderr / at_zero
        bend = np.where(ratio > 1, ratio - 1, 1 - 1 / ratio) / at_zero
        is_bent = np.isfinite(bend) & (np.abs(at_zero) > _LEAST_WALD) & ~np.isclose(ratio, 1)
        grown = distances * (1 + bend * distances)
        shrunk = 1 / (1 / distances - bend)
        bent = np.where(bend * distances > 0, grown, shrunk)
        limits = self.value - self.stderr * np.where(is_bent, bent, distances)
        return np.where(self.stderr == 0, self.value, np.sort(limits, axis=0))


@dataclasses.dataclass
class Linked:
    """A mean, which is tested and bounded on its link's scale, and so stays in its range."""

    value: np.ndarray
    stderr: np.ndarray
    link: str
    on_link: FitContrast  # whose gap is the mean on that scale

    @property
    def df(self) -> np.ndarray:
        return self.on_link.df

    @property
    def root(self) -> np.ndarray:
        """Only the square root's link reaches a mean of zero."""
        if self.link == "sqrt":
            return self.on_link.root
        return np.where(np.isnan(self.stderr), np.nan, np.inf)

    @np.errstate(all="ignore")
    def limits(self, level: float) -> np.ndarray:
        contrast = self.on_link
        assert contrast.gap is not None
        eta = contrast.gap + (contrast.limits(level) - contrast.estimate)
        if self.link in ("sqrt", "inverse", "inverse_squared"):  # their η is positive
            eta = np.maximum(eta, 0)
        means = mean_and_slope(contrast.statistics.runner(), self.link, eta)[0]
        return np.where(np.isnan(self.stderr), np.nan, np.sort(means, axis=0))


def _own_contrast(statistics: Statistics, average: Average, cell: int) -> FitContrast:
    return FitContrast(statistics, average.gradient[:, cell], average.value[:, cell])


def quantities_of(
    statistics: Statistics,
    average: Average,
    pivot: Average | None = None,
    exact: np.ndarray | bool = False,
    ceiling: np.ndarray | None = None,
) -> list[Quantity]:
    """One for each cell. An `exact` pivot is a contrast of the terms alone, and is tested at 0.

    It and the `ceiling` of the other pivots broadcast to (fits, cells).
    """
    found: list[Quantity] = []
    exact = np.broadcast_to(exact, average.value.shape)
    if ceiling is not None:
        ceiling = np.where(exact, np.inf, ceiling)
    for cell in range(average.value.shape[1]):
        own = tested = _own_contrast(statistics, average, cell)
        if pivot is not None:
            tested = _own_contrast(statistics, pivot, cell)
        is_exact = exact[:, cell]
        if is_exact.all():
            tested = dataclasses.replace(tested, gap=None)
        elif is_exact.any() or ceiling is not None:
            gap = np.where(is_exact, tested.estimate, cast(np.ndarray, tested.gap))
            most = None if ceiling is None else ceiling[:, cell]
            tested = dataclasses.replace(tested, gap=gap, ceiling=most)
        found.append(Pivoted(average.value[:, cell], own.stderr, tested))
    return found


def on_link_scale(statistics: Statistics, link: str, mean: Average) -> Average:
    eta = to_link_scale(link, mean.value)
    slope = mean_and_slope(statistics.runner(), link, eta)[1]
    return Average(eta, mean.gradient / slope[..., None])


def on_response_scale(statistics: Statistics, link: str, eta: Average) -> Average:
    mean, slope = mean_and_slope(statistics.runner(), link, eta.value)
    return Average(mean, eta.gradient * slope[..., None])


def means_of(statistics: Statistics, link: str, mean: Average) -> list[Quantity]:
    """One for each cell."""
    if link == "identity":
        return quantities_of(statistics, mean)
    eta = on_link_scale(statistics, link, mean)
    return [
        Linked(
            mean.value[:, cell],
            _own_contrast(statistics, mean, cell).stderr,
            link,
            _own_contrast(statistics, eta, cell),
        )
        for cell in range(mean.value.shape[1])
    ]
