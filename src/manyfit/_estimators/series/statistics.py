"""Tests and intervals that allow for the bias of an autoregression (`persistence.py`).

A value is rejected only if Wald's statistic exceeds its critical value by the bias that the
contrast would have there. A bias that would favour rejection is ignored, since a drift or an
explosive root removes it. So a test is never bolder than the textbook's.
"""

import dataclasses
from typing import Any

import numpy as np

from ..._engine.runner import call
from ..._inputs.containers.labels import Label, free_name
from ..._results.description import Description
from ..._results.inference.joint_roots import _wald_gradient
from ..._results.statistics import Statistics, cached, derived
from .persistence import EXCESS, FIRST_MODE, allow_for_bias
from .terms import Layout

_CYCLES = 60  # for each contrast and mode


def with_series_axis(description: Description) -> Description:
    """A joint fit's series become a last axis of responses."""
    if "outcomes" not in description.settings:
        return description
    names = np.array(description.settings["outcomes"], object)
    labels = [
        own if isinstance(own.codes, int) else dataclasses.replace(own, codes=own.codes[..., None])
        for own in description.labels
    ]
    name = free_name("response", [label.name for label in labels])
    if (cube := description.cube) is not None:
        name = next(dim for dim in cube.dims[::-1] if dim != cube.dim)
        longer = cube.with_last_dim(name, names)
        description = description.with_cube(responses=longer.responses, coords=longer.coords)
    return description.replace(
        shape=(*description.shape, len(names)),
        response_axes=description.response_axes + 1,
        labels=[*labels, Label(name, "response", len(description.shape), names)],
    )


class SeriesStatistics(Statistics):
    roots_are_ratios = False

    @cached
    def layout(self) -> Layout:
        return Layout.of(self.description)

    @cached
    def skipped(self) -> np.ndarray:
        return np.zeros(len(self.tables))

    @property
    def has_curved_roots(self) -> bool:
        return self.description.tests == "calibrated"

    @cached
    def _each_mode(self) -> np.ndarray:
        return self.modes[:, FIRST_MODE:].reshape(len(self.tables), *self.layout.modes)

    @derived
    def biases(self) -> np.ndarray:
        """What each term gains as a mode's distance grows by 1, as (fits, terms, modes)."""
        series = self.layout.series
        of_series = self._each_mode[..., 1 : 1 + series].mT
        of_regressors = self._each_mode[..., 1 + series :].mT
        moves = -of_series[:, :, None] * of_regressors[:, None]
        return moves.reshape(*self.tables.coef.shape, moves.shape[-1])

    @derived
    def mixture(self) -> tuple[np.ndarray, np.ndarray]:
        """The two sets of coefficients of `forecast_kernel.py`, as (fits, terms): their mean less
        the estimates, and half their difference.
        """
        excess = self.modes[:, EXCESS, None]
        distances = self._each_mode[..., 0]
        is_first_root = np.arange(distances.shape[1]) < self.layout.series
        moves = []
        for errors in -1, 1:
            supposed = (distances + errors * is_first_root).clip(0)
            unbiased = np.sqrt((supposed**2 - excess).clip(0))
            moves.append(np.vecdot(self.biases, (unbiased - distances)[:, None]))
        return (moves[1] + moves[0]) / 2, (moves[1] - moves[0]) / 2

    @derived
    def shock_deviations(self) -> np.ndarray:
        """Each series' standard deviation in a row of weight 1, as (fits, series)."""
        series = self.layout.series
        root = self.error_root.reshape(len(self.tables), series, series)
        return np.hypot.reduce(np.abs(root), axis=1)

    @cached
    def _distances(self) -> np.ndarray:
        return np.column_stack([self.modes[:, EXCESS], self._each_mode[..., 0]])

    def _convert(self, given: np.ndarray, loadings: np.ndarray, inverse: bool) -> np.ndarray:
        """As `allow_for_bias`, from (fits, contrasts) and (fits, contrasts, modes)."""
        count, contrasts, modes = loadings.shape
        given = np.ascontiguousarray(np.broadcast_to(given, (count, contrasts)), float)
        flat = np.ascontiguousarray(loadings).reshape(count, contrasts * modes)
        found = np.empty(given.shape)
        self.runner().split(
            lambda i, j: call(allow_for_bias, given, flat, self._distances, inverse, i, j, found),
            count,
            _CYCLES * contrasts * modes,
        )
        return found

    @derived
    def _loadings(self) -> np.ndarray:
        return np.where(self.stderr[..., None] > 0, self.biases / self.stderr[..., None], 0)

    @np.errstate(all="ignore")
    def roots_at(self, values: np.ndarray) -> np.ndarray:
        wald = super().roots_at(values)
        return self._convert(wald, self._loadings, False) if self.has_curved_roots else wald

    @np.errstate(all="ignore")
    def values_at(self, roots: np.ndarray) -> np.ndarray:
        wald = self._convert(roots, self._loadings, True) if self.has_curved_roots else roots
        return super().values_at(wald)

    @np.errstate(all="ignore")
    def root_along(self, wald: np.ndarray, weights: np.ndarray, terms: Any = slice(None)) -> Any:
        """Of one contrast of these terms in each fit, from its Wald statistic."""
        cov = np.nan_to_num(self.cov[:, terms][:, :, terms])
        stderr = np.sqrt(np.einsum("fj,fjk,fk->f", weights, cov, weights))[:, None]
        biases = np.einsum("fj,fjm->fm", weights, self.biases[:, terms])
        loadings = np.where(stderr > 0, biases / stderr, 0)
        return self._convert(wald[:, None], loadings[:, None], False)[:, 0]

    def root_of_several(self, stat: np.ndarray, weights: np.ndarray, targets: Any) -> np.ndarray:
        return self.root_along(stat, weights)

    @np.errstate(all="ignore")
    def _wald_multiplier(self, weights: np.ndarray, targets: Any, given: int = 0) -> Any:
        """A joint statistic is that of its most significant contrast, and has that one's bias."""
        targets = np.zeros(len(weights)) if targets is None else targets
        cov = np.nan_to_num(self.cov)
        contrast = _wald_gradient(np.nan_to_num(self.coef), cov, weights, targets)
        wald = np.sqrt(np.einsum("fj,fjk,fk->f", contrast, cov, contrast))
        return np.where(wald > 0, (self.root_along(wald, contrast) / wald) ** 2, 1)
