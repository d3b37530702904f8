"""What the tests of a fit with random effects are referred to.

By default that is its strata (`_kernels/variance/banerjee.py`). The textbook's is lmerTest's
Satterthwaite for a linear model, and the normal for any other.
"""

from typing import Any

import numpy as np

from ..._engine import profiles
from ..._engine.data import NO_FLOATS, NO_TABLE
from ..._engine.models import contrast_maps
from ..._engine.runner import call
from ..._kernels.batch.results import SEPARATED
from ..._kernels.variance.banerjee import (
    FIND_BIAS,
    FIND_DF,
    FROM_REFERENCE,
    TO_REFERENCE,
    StratifiedContrasts,
    judge_contrasts,
)
from ..._kernels.variance.satterthwaite import degrees_of_contrasts
from ..._results.inference.joint_roots import wald_multiplier
from ..._results.statistics import Statistics, cached
from .earlier import earlier_df
from .repeated import first_cells
from .solving import cell_places

_DEPENDENT = 1e-13  # a contrast's singular value, as a share of the largest
_CYCLES = 300  # to judge one contrast, roughly


def _as_rows(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values.reshape(len(values), np.prod(values.shape[1:])), float)


def pooled_df(df: np.ndarray) -> np.ndarray:
    """Of q independent contrasts, so that F keeps its mean: 2 + q/Σ 1/(dfᵢ − 2).

    Fai and Cornelius (1996), Journal of Statistical Computation and Simulation 54, 363–378.
    """
    least = np.fmin.reduce(df, axis=1)
    pooled = 2 + np.sum(~np.isnan(df), axis=1) / np.nansum(1 / (df - 2), axis=1)
    return np.where(least > 2, pooled, least)


class StratifiedTests(Statistics):
    """Directions are contrasts in each fit's basis, as (fits, contrasts, terms)."""

    roots_are_ratios = False  # each is on its own degrees of freedom, and bounds no joint test

    @cached
    def stratified(self) -> np.ndarray:
        """The fits that have strata. Textbook ones have none, nor do those of earlier releases."""
        if "strata" not in self.tables.outputs:
            return np.zeros(len(self.tables), bool)
        return ~np.isnan(self.strata[:, 0])

    @cached
    def _maps(self) -> np.ndarray:
        return contrast_maps(self.tables)

    @cached
    def _first_cells(self) -> np.ndarray:
        """Of each factor's stratum, and the end."""
        settings = self.description.settings
        if "residual" in settings:
            return first_cells(settings["residual"], self.error_cov.shape[1])
        return np.cumsum([0, *(len(cell_places((own,))) for own in self.description.effects)])

    def _with_constant(self, directions: np.ndarray) -> np.ndarray:
        """The basis always has a place for an intercept."""
        if self.tables.has_intercept:
            return directions
        return np.pad(directions, [(0, 0), (0, 0), (1, 0)])

    def independent_directions(self, weights: np.ndarray, given: int = 0) -> np.ndarray:
        """Orthonormal, and less the first `given` ones' span. Any that is left over is NaN."""
        axes = self._with_constant((self._maps @ weights.mT).mT)
        if given:
            held, axes = axes[:, :given], axes[:, given:]
            axes = axes - axes @ np.linalg.pinv(held) @ held
        if axes.shape[1] > 1:
            _, sizes, axes = np.linalg.svd(axes, full_matrices=False)
            axes = np.where((sizes > _DEPENDENT * sizes[:, :1])[..., None], axes, np.nan)
        axes = axes / np.abs(axes).max(axis=2, keepdims=True)
        return axes / np.linalg.norm(axes, axis=2, keepdims=True)

    def _strongest(self, axes: np.ndarray, weights: np.ndarray, targets: Any) -> np.ndarray:
        """The one direction in the span of these whose t² is Wald's statistic of them all."""
        if axes.shape[1] == 1:
            return axes
        gaps = np.nan_to_num(self.tables.coef)
        if targets is not None:
            gaps = gaps - np.linalg.lstsq(weights, targets)[0]
        is_aliased = np.diagonal(self._maps, 0, 1, 2) == 0
        maps = self._maps + is_aliased[:, None] * np.eye(gaps.shape[1])
        whitened = self._with_constant(np.linalg.solve(maps.mT, gaps[..., None]).mT)
        axes = np.nan_to_num(axes)
        strongest = whitened @ axes.mT @ axes
        return np.where(strongest.any(axis=2, keepdims=True), strongest, axes[:, :1])

    def _judge(
        self,
        task: int,
        directions: np.ndarray,
        values: np.ndarray | None = None,
        spans: np.ndarray | None = None,
        df: np.ndarray = NO_TABLE,
    ) -> np.ndarray:
        """As (fits, contrasts). The arguments are those of `judge_contrasts`."""
        count, each, terms = directions.shape
        contrasts = StratifiedContrasts(
            strata=_as_rows(self.strata),
            additions=_as_rows(self.additions) if "additions" in self.tables.outputs else NO_TABLE,
            first_cells=self._first_cells,
            terms=terms,
            directions=_as_rows(directions),
            spans=NO_TABLE if spans is None else _as_rows(np.nan_to_num(spans)),
            tested=NO_FLOATS if spans is None else np.isfinite(spans[..., 0]).sum(1, float),
            df=np.ascontiguousarray(df),
        )
        found = np.zeros((count, each)) if values is None else np.array(values, float, order="C")
        self.runner().split(
            lambda first, stop: call(judge_contrasts, contrasts, task, first, stop, found),
            count,
            each * (_CYCLES + self.strata.shape[1]),
        )
        return found

    def satterthwaite_df(self, axes: np.ndarray) -> np.ndarray:
        """Of each of these directions."""
        found = np.empty(axes.shape[:2])
        df_resid = np.ascontiguousarray(self.df_resid, float)
        if "residual" in self.description.settings:  # no σ² is profiled out of its parameters
            df_resid = np.full(len(axes), np.inf)
        call(degrees_of_contrasts, _as_rows(self.variance_changes), df_resid, _as_rows(axes), found)
        return found

    def _unstratified_df(self, axes: np.ndarray) -> np.ndarray:
        is_linear = self.description.settings["method"] != "Laplace"
        if self.description.tests != "textbook":
            return pooled_df(earlier_df(self, axes, self.satterthwaite_df(axes), not is_linear))
        return pooled_df(self.satterthwaite_df(axes)) if is_linear else np.full(len(axes), np.inf)

    @np.errstate(all="ignore")
    def df_of(self, weights: np.ndarray, given: int = 0) -> np.ndarray:
        df = np.full(len(self.tables), np.nan)
        if not len(df) or weights.shape[-2] == given:
            return df
        axes = self.independent_directions(weights, given)
        settled = np.isfinite(self.error_scale)
        if (settled & ~self.stratified).any():
            df = self._unstratified_df(axes)
        if self.stratified.any():
            own = self._judge(FIND_DF, self._strongest(axes, weights, None), spans=axes)
            df = np.where(self.stratified, own[:, 0], df)
            if weights.ndim == 2 and self.tables.seen & SEPARATED:
                involved = np.flatnonzero(weights[given:].any(axis=0))
                df = np.where(self.untestable(involved), self.df_involving(involved), df)
        return np.where(settled, df, np.nan)

    def df_each(self, weights: np.ndarray) -> np.ndarray:
        return np.where(weights.any(axis=1), self.df_of(weights[:, None]), self.df_test)

    @np.errstate(all="ignore")
    def ratio_divisor(self, weights: np.ndarray) -> np.ndarray:
        """The n of a likelihood ratio n·log(1 + q·F/df) for these contrasts, in a balanced design.

        It is their stratum's degrees of freedom, and the terms that X takes from it.
        """
        strongest = self._strongest(self.independent_directions(weights), weights, None)
        return (self._judge(FIND_DF, strongest) * (1 + self._judge(FIND_BIAS, strongest)))[:, 0]

    @property
    def has_curved_roots(self) -> bool:
        return "strata" in self.tables.outputs

    def _convert_terms(self, task: int, roots: np.ndarray) -> np.ndarray:
        if not self.has_curved_roots:
            return roots
        roots = np.broadcast_to(roots, self.coef.shape)
        squares = self._judge(task, self._with_constant(self._maps.mT), roots**2)
        has_shares = self.stratified[:, None] & ~np.isnan(self.coef)
        return np.where(has_shares, np.copysign(np.sqrt(squares), roots), roots)

    @np.errstate(all="ignore")
    def roots_at(self, values: np.ndarray) -> np.ndarray:
        return self._convert_terms(TO_REFERENCE, super().roots_at(values))

    @np.errstate(all="ignore")
    def values_at(self, roots: np.ndarray) -> np.ndarray:
        return super().values_at(self._convert_terms(FROM_REFERENCE, roots))

    def _convert_joint(
        self, stat: np.ndarray, weights: np.ndarray, targets: Any, given: int
    ) -> np.ndarray:
        """From Wald's F."""
        if profiles.has_profiles(self.tables):
            roots_at = super().roots_at
            stat = stat * wald_multiplier(self.coef, self.cov, roots_at, weights, targets, given)
        axes = self.independent_directions(weights, given)
        tested = np.isfinite(axes[..., 0]).sum(axis=1)
        strongest = self._strongest(axes, weights, targets)
        df = self.df_of(weights, given)[:, None] if np.any(targets) else NO_TABLE
        wald = self._judge(TO_REFERENCE, strongest, (stat * tested)[:, None], axes, df)
        return np.where(self.stratified, wald[:, 0] / tested, stat)

    @np.errstate(all="ignore")
    def calibrated_f(
        self, stat: np.ndarray, weights: np.ndarray, targets: Any = None, given: int = 0
    ) -> np.ndarray:
        if not self.stratified.any() or np.count_nonzero(weights) == 1:
            return super().calibrated_f(stat, weights, targets, given)
        return self._convert_joint(stat, weights, targets, given)

    def root_of_several(self, stat: np.ndarray, weights: np.ndarray, targets: Any) -> np.ndarray:
        if not self.stratified.any():
            return super().root_of_several(stat, weights, targets)
        squares = stat**2
        if profiles.has_profiles(self.tables):
            hypothesis = weights[:, None], targets[:, None]
            squares *= wald_multiplier(self.coef, self.cov, super().roots_at, *hypothesis)
        axes = self.independent_directions(weights[:, None])
        squares = self._judge(TO_REFERENCE, axes, squares[:, None])[:, 0]
        return np.where(self.stratified, np.copysign(np.sqrt(squares), stat), stat)
