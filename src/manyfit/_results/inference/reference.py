"""What a fit's tests are referred to: degrees of freedom, signed roots and confidence limits."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._checks import check_level
from ..._engine import models, profiles
from ..._engine.pvalues import critical_values, tails
from ..._engine.solving.covariance import (
    DF_JOINT,
    ONE_WAY_MEATS,
    bias_factor,
    greatest_of,
    two_way_ratios,
)
from ..._engine.solving.joint_df import joint_test, sandwich_multiplier
from ..._engine.tables import Tables
from ..._kernels.batch import results as fields
from ..._spec import ERROR_FACTOR
from .. import collinearity
from ..caching import cached, derived
from .joint_roots import root_with_infinite_term, wald_multiplier

_NEGLIGIBLE_SHARE = 0.05  # a term with no test and less of a contrast's variance leaves it its own


class Referred:
    """The part of `Statistics` that tests. It reads the estimates and errors from the rest."""

    roots_are_ratios = True  # so that a term's square bounds the statistic of a joint test

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    @property
    def tested_tables(self) -> Tables:
        """Those that contrasts read. Their triangles mark each direction that is not identified."""
        return self.tables

    def is_shrunk(self, terms: np.ndarray | list[int]) -> bool:
        """Whether one of these terms is penalised in every fit, and so has no test of its own."""
        return False

    def untestable(self, terms: np.ndarray | list[int]) -> np.ndarray:
        """The fits in which one of these terms is infinite, is held on a bound or is shrunk."""
        if self.is_shrunk(terms):
            return np.ones(len(self.tables), bool)
        if not self.tables.seen & (fields.SEPARATED | fields.BOUNDARY):
            return np.zeros(len(self.tables), bool)
        return self.has(fields.SEPARATED | fields.BOUNDARY) & np.isnan(self.stderr[:, terms]).any(1)

    @cached
    def df_test(self) -> np.ndarray:
        """Of the t and F distributions. Infinite for z and χ²."""
        if self.tables.outputs.keys() & {"df_terms", DF_JOINT} == {"df_terms"}:
            return np.fmin.reduce(self.df_terms, axis=1)
        return self.df_resid

    @cached
    def df_terms(self) -> np.ndarray:
        return np.broadcast_to(self.df_test[:, None], self.tables.coef.shape)

    def df_involving(self, terms: np.ndarray | list[int]) -> np.ndarray:
        """For a test of these terms: the least of theirs."""
        if "df_terms" not in self.tables.outputs:
            return self.df_test
        return np.fmin.reduce(self.df_terms[:, terms], axis=1, initial=np.nan)

    def df_of(self, weights: np.ndarray, given: int = 0) -> np.ndarray:
        """For a test of these contrasts, after the first few are taken as known."""
        if DF_JOINT in self.tables.outputs and len(weights) == 1:
            return self.df_each(np.broadcast_to(weights, self.tables.coef.shape))
        if DF_JOINT in self.tables.outputs:
            return joint_test(self.runner(), self.tables, weights[given:]).df
        return self.df_involving(np.flatnonzero(weights[given:].any(axis=0)))

    @np.errstate(all="ignore")
    def df_each(self, weights: np.ndarray) -> np.ndarray:
        """For one contrast in each fit, as (fits, terms)."""
        if "df_terms" not in self.tables.outputs:
            return self.df_test
        least = np.fmin.reduce(self.df_terms, axis=1, initial=np.nan, where=weights != 0)
        if DF_JOINT in self.tables.outputs:
            pooled = 1 / self._mean_over_terms(1 / self._df_in_contrast(weights), weights)
            is_pooled = (np.count_nonzero(weights, axis=1) > 1) & (pooled > 0)
            least = np.where(is_pooled & ~np.isnan(self.tables.outputs[DF_JOINT]), pooled, least)
        return np.where(weights.any(axis=1), least, self.df_test)

    @cached
    def _design_cov(self) -> np.ndarray:
        fits, terms = self.tables.coef.shape
        found = models.unit_contrasts(
            self.runner(), self.tables, np.ones(fits), ["covariance"], False
        )
        return np.nan_to_num(found.covariance, posinf=0, neginf=0).reshape(fits, terms, terms)

    def _df_in_contrast(self, weights: np.ndarray) -> np.ndarray:
        """Each term's. A contrast that keeps the share ρ of a term's variance may rest on fewer
        rows, as one group's mean does beside the difference of two. By Satterthwaite's rule that
        mean has ρ² + (1 − ρ)³/ρ of the difference's degrees of freedom. The loss applies as far as
        the term carries the contrast alone, as that difference does.
        """
        cov = self._design_cov
        variance = np.einsum("fj,fjk,fk->f", weights, cov, weights)[:, None]
        kept = np.fmin(variance / (weights**2 * np.diagonal(cov, 0, 1, 2)), 1)
        lost = 1 - np.fmin(kept**2 + (1 - kept) ** 3 / kept, 1)
        return self.df_terms * (1 - lost * self._shares(weights) ** 2)

    def _shares(self, weights: np.ndarray) -> np.ndarray:
        """Each term's part |wⱼ(Vw)ⱼ| in a contrast's variance, as a share of their sum."""
        parts = np.abs(weights * np.vecdot(self._design_cov, weights[:, None]))
        return parts / parts.sum(axis=1, keepdims=True)

    @np.errstate(all="ignore")
    def _mean_over_terms(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Under a sandwich, a contrast is as uncertain as its terms, each in its share
        of the variance. So a rare level's few rows hardly touch a mean over all levels.
        """
        shares = self._shares(weights)
        counts = (shares > 0) & (np.isfinite(values) | (shares > _NEGLIGIBLE_SHARE))
        return np.sum(shares * values, axis=1, where=counts) / np.sum(shares, axis=1, where=counts)

    def _df_of_each(self) -> np.ndarray:
        """For each term if they differ, and otherwise for each fit."""
        return self.df_terms.ravel() if "df_terms" in self.tables.outputs else self.df_test

    @np.errstate(all="ignore")
    def f_test(
        self, wald: np.ndarray, tested: np.ndarray, df: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """F and its denominator's degrees of freedom, for a Wald statistic of `tested` contrasts.

        Inverting a covariance that was estimated from few periods or clusters inflates the
        statistic, by as much as Hotelling's T² allows for.
        """
        if "hotelling" not in self.tables.outputs:
            return wald / tested, df
        lost = self.hotelling * (tested - 1)
        lost = np.where(lost >= df, np.nan, np.fmax(lost, 0))
        return wald / tested * (1 - lost / df), df - lost

    @cached
    def tstat(self) -> np.ndarray:
        ratio = self.runner().rowwise(np.divide, self.coef, self.stderr)
        if self.tables.seen & fields.PERFECT_FIT:
            # A coefficient that is itself only rounding noise has no test.
            fits, tables, noise = self.perfect_fits()
            floor = models.unit_contrasts(
                self.runner(), tables, noise, ["stderr"], robust=False
            ).stderr
            ratio[fits] = np.where(np.abs(self.coef[fits]) <= floor, np.nan, ratio[fits])
        return self._where_estimable(ratio)

    def _where_estimable(self, inference: np.ndarray) -> np.ndarray:
        """In place. A term in a dependence has a coefficient only by the order of the terms."""
        if self.tables.seen & fields.ALIASED:
            np.copyto(inference, np.nan, where=~self.estimable)
        return inference

    @property
    def has_curved_roots(self) -> bool:
        """Whether `roots_at` may be other than a straight line."""
        return profiles.has_profiles(self.tables)

    @property
    def has_wald_tests(self) -> bool:
        """Whether `tstat` itself is referred to t."""
        return not self.has_curved_roots and ERROR_FACTOR.name not in self.tables.outputs

    def error_factor_of(self, involved: Any) -> np.ndarray | float:
        """For a test of the terms in this mask, which may have a row for each fit: their greatest.

        The factor undoes the bias of an error that keeps its textbook value.
        """
        if ERROR_FACTOR.name not in self.tables.outputs:
            return 1.0
        return greatest_of(self.error_factor, involved)

    def error_factor_each(self, weights: np.ndarray) -> np.ndarray:
        """For one contrast in each fit, as (fits, terms)."""
        involved = weights != 0
        if ONE_WAY_MEATS in self.tables.outputs:
            ratios = two_way_ratios(self.runner(), self.tables, weights[:, None])
            return bias_factor(self.runner(), self.tables, involved) * ratios[:, 0]
        greatest = np.broadcast_to(self.error_factor_of(involved), len(weights))
        if not self.tables.outputs.keys() >= {DF_JOINT, ERROR_FACTOR.name}:
            return greatest
        return np.fmin(np.sqrt(self._mean_over_terms(self.error_factor**2, weights)), greatest)

    @cached
    def _tested_errors(self) -> np.ndarray:
        factor = self.tables.outputs.get(ERROR_FACTOR.name)
        return self.stderr if factor is None else self.stderr * factor

    def _with_profiles(self, given: np.ndarray, inverse: bool, wald: np.ndarray) -> np.ndarray:
        """In place. An infinite term has a profile, though it has no estimate."""
        self._where_estimable(wald)
        if profiles.has_profiles(self.tables):
            if self.tables.seen & fields.ALIASED:
                infinite = self.has(fields.SEPARATED)[:, None] & np.isnan(self.coef)
                given = np.where(self.estimable | infinite, given, np.nan)
            kept = profiles.profiles_of(self.tables, self.coef, self.stderr)
            profiles.overlay(self.runner(), kept, given, inverse, wald)
        return wald

    @np.errstate(all="ignore")
    def roots_at(self, values: np.ndarray) -> np.ndarray:
        """The statistic of the test that each term equals its value, to be referred to t on
        `df_terms`. Every test and interval of a term comes from this or from its inverse.

        It is Wald's unless the solver left a profile. An estimator that tests on another scale
        overrides this, `values_at` and `has_curved_roots`.
        """
        return self._with_profiles(values, False, (self.coef - values) / self._tested_errors)

    @np.errstate(all="ignore")
    def values_at(self, roots: np.ndarray) -> np.ndarray:
        """The inverse of `roots_at`. A positive root gives a lower confidence limit."""
        return self._with_profiles(roots, True, self.coef - roots * self._tested_errors)

    @cached
    def _roots(self) -> np.ndarray:
        """Of the tests of zero."""
        if self.has_wald_tests:
            return self.tstat
        roots = self.roots_at(np.zeros(self.coef.shape))
        if self.tables.seen & fields.PERFECT_FIT:
            roots = np.where(self.has(fields.PERFECT_FIT)[:, None], self.tstat, roots)
        return roots

    @cached
    def pvalue(self) -> np.ndarray:
        if self.has_curved_roots or self.tables.seen & (fields.PERFECT_FIT | fields.ALIASED):
            return tails(self.runner(), self._roots, self._df_of_each())
        return tails(self.runner(), self.coef, self._df_of_each(), errors=self._tested_errors)

    @cached
    def log_pvalue(self) -> np.ndarray:
        return tails(self.runner(), self._roots, self._df_of_each(), logarithm=True)

    def critical(self, level: float, df: np.ndarray | None = None) -> np.ndarray:
        """Each fit's two-sided quantile."""
        if df is not None:
            return critical_values(self.runner(), df, level)
        return self._for_level("critical", level, lambda: self.critical(level, self.df_test))

    def _for_level(self, name: str, level: float, compute: Callable[[], Any]) -> np.ndarray:
        """The last level's is kept, so that an interval for one row need not visit every fit."""
        level = check_level(level)
        kept = vars(self).get(f"_last_{name}")
        if kept is None or kept[0] != level:
            kept = vars(self)[f"_last_{name}"] = level, np.ascontiguousarray(compute())
        return kept[1]

    def critical_of_means(self, level: float) -> np.ndarray:
        """Each fit's multiple of a fitted mean's named error, from its least certain term.

        One that has no test is left out, or it would leave no row an interval.
        """
        if ERROR_FACTOR.name not in self.tables.outputs:
            return self.critical(level)
        return self._for_level("of_means", level, lambda: self._critical_under_sandwich(level))

    def _critical_under_sandwich(self, level: float) -> np.ndarray:
        testable = (self.error_factor < np.inf) & (self.df_terms > 0)
        df = np.fmin.reduce(self.df_terms, axis=1, initial=np.nan, where=testable)
        df = np.where(testable.any(axis=1), np.maximum(df, 1), self.df_test)
        return self.critical(level, df) * self.error_factor_of(testable)

    def _critical_of_terms(self, level: float) -> np.ndarray:
        critical = self.critical(level, self._df_of_each())
        if len(critical) > len(self.coef):
            return critical.reshape(self.coef.shape)
        return critical[:, None]

    def bounds(self, level: float) -> np.ndarray:
        """The lower and the upper confidence limits."""
        if not self.has_curved_roots:
            return self.wald_bounds(level, self._tested_errors)
        critical = self._critical_of_terms(level)
        return np.stack([self.values_at(critical), self.values_at(-critical)])

    def wald_bounds(self, level: float, errors: np.ndarray | None = None) -> np.ndarray:
        """The estimate ± a t quantile times `stderr`, or times these errors."""
        coef = self.coef
        stderr = self.stderr if errors is None else errors
        critical = self._critical_of_terms(level)
        bounds = np.empty((2, *coef.shape))

        @np.errstate(all="ignore")
        def fill(first: int, stop: int) -> None:
            margin = stderr[first:stop] * critical[first:stop]
            np.subtract(coef[first:stop], margin, out=bounds[0, first:stop])
            np.add(coef[first:stop], margin, out=bounds[1, first:stop])

        self.runner().split(fill, len(coef), 30 * coef.shape[1])
        return self._where_estimable(bounds)

    def _model_wald(self) -> np.ndarray:
        if self.description.spec.squares and "meat" not in self.tables.outputs:
            return (self.explained_norm / self.error_scale) ** 2
        weights = collinearity.non_constant_contrasts(self.runner(), self.tables)
        if not weights.shape[-2]:
            return self.df_model
        joint = models.apply(
            self.runner(), self.tables, self.error_scale, ["joint"], weights, in_basis=True
        ).joint
        perfect = self.has(fields.PERFECT_FIT) & (self.error_scale == 0)
        return np.where(perfect, self.explained_norm / self.error_scale, joint[:, 0])

    @cached
    def _slopes(self) -> np.ndarray:
        """A contrast for each term but the intercept."""
        return np.eye(len(self.description.terms))[int(self.description.intercept) :]

    @derived
    def _model_test(self) -> tuple[np.ndarray, np.ndarray]:
        df = self.df_of(self._slopes)
        stat, df = self.f_test(self._model_wald(), self.df_model, df)
        stat[self.untestable(self._slopes.any(axis=0))] = np.nan
        return stat, df

    @cached
    def fstat(self) -> np.ndarray:
        return self._model_test[0]

    @cached
    def f_pvalue(self) -> np.ndarray:
        stat = self.fstat
        if not self.has_wald_tests and len(self._slopes):
            stat = self.calibrated_f(stat, self._slopes)
        return tails(self.runner(), stat, self._model_test[1], self.df_model)

    @np.errstate(all="ignore")
    def calibrated_f(
        self, stat: np.ndarray, weights: np.ndarray, targets: Any = None, given: int = 0
    ) -> np.ndarray:
        """What is referred to F in place of Wald's `stat`. One term's is its root, squared."""
        if self.has_wald_tests:
            return stat
        if np.count_nonzero(weights) == 1 or len(weights) == 1:
            target = 0.0 if targets is None else targets[0]
            return self.calibrated_t(np.sqrt(stat), weights.sum(axis=0), target) ** 2
        return stat * self._wald_multiplier(weights, targets, given)

    def _wald_multiplier(self, weights: np.ndarray, targets: Any, given: int = 0) -> Any:
        if self.has_curved_roots:
            return wald_multiplier(self.coef, self.cov, self.roots_at, weights, targets, given)
        if DF_JOINT in self.tables.outputs:
            return sandwich_multiplier(self.runner(), self.tables, weights, targets, given)
        return self.error_factor_of(weights[given:].any(axis=0)) ** -2.0

    @np.errstate(all="ignore")
    def calibrated_t(self, stat: np.ndarray, weights: np.ndarray, target: Any) -> np.ndarray:
        """What is referred to t in place of Wald's `stat`, for one contrast in each fit.

        The weights broadcast to (fits, terms), and the target to (fits,).
        """
        if self.has_wald_tests:
            return stat
        is_term = np.count_nonzero(weights, axis=-1) == 1
        weights = np.broadcast_to(weights, self.coef.shape)
        targets = np.broadcast_to(target, stat.shape)
        if np.all(is_term):
            return self.root_of_term(stat, weights, targets)
        roots = self.root_of_several(stat, weights, targets)
        if self.has_curved_roots and self.tables.seen & fields.SEPARATED:
            self._add_infinite_contrasts(roots, weights, targets)
        if np.any(is_term):
            roots = np.where(is_term, self.root_of_term(stat, weights, targets), roots)
        return roots

    def root_of_term(self, stat: np.ndarray, weights: np.ndarray, targets: Any) -> np.ndarray:
        """`calibrated_t` of a multiple of one term."""
        involved = weights != 0
        roots = self.roots_at(np.where(involved, targets[:, None] / weights, np.nan))
        roots = np.sum(np.sign(weights) * roots, axis=1, where=involved)
        return np.where(self.has_only_rounding(), stat, roots)

    def has_only_rounding(self) -> np.ndarray:
        """The fits whose residuals show no noise, so that Wald's statistic stands."""
        return self.has(fields.PERFECT_FIT)

    def root_of_several(self, stat: np.ndarray, weights: np.ndarray, targets: Any) -> np.ndarray:
        """`calibrated_t` of a contrast of several terms."""
        if not self.has_curved_roots:
            return stat / self.error_factor_each(weights)
        hypothesis = weights[:, None], targets[:, None]
        return stat * np.sqrt(wald_multiplier(self.coef, self.cov, self.roots_at, *hypothesis))

    def _add_infinite_contrasts(self, roots: np.ndarray, weights: np.ndarray, targets: Any) -> None:
        """The other terms need errors: a level with no events says nothing of its own slopes."""
        involved = weights != 0
        has_one = (involved & np.isnan(self.coef)).any(axis=1)
        has_one &= np.count_nonzero(involved & np.isnan(self.stderr), axis=1) == 1
        wanted = has_one & (involved.sum(axis=1) > 1) & self.has(fields.SEPARATED)
        if len(fits := np.flatnonzero(wanted & np.isnan(roots))):
            roots[fits] = root_with_infinite_term(self.of_fits(fits), weights[fits], targets[fits])
