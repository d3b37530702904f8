"""What differs from a linear model once a GLM is fitted."""

from typing import Any

import numpy as np

from ..._engine.pvalues import tails
from ..._kernels.batch.results import PERFECT_FIT
from ..._kernels.math.families import Family
from ..._results.empirical_bayes.moderation import is_moderated
from ..._results.inference.comparison import Comparison, refusal
from ..._results.inference.joint_roots import KnowsRatioOfSlopes, joint_statistic
from ..._results.statistics import Statistics, cached, derived
from ..._spec import POWER_BASIS
from ..families.names import family_of
from .moderation import with_df
from .ratios import calibrated_ratio
from .roots import DEVIANCE_ROOT, TESTED_SCALE


class OuterLimits(Statistics):
    """For Firth's fits in old files, which have an `outer_stretch` in place of knots."""

    @cached
    def _stretches(self) -> np.ndarray | None:
        """Of the error on the side of each estimate that is away from zero, so no test of zero
        changes. The profile knows nothing of a sandwich, or of terms in another basis.
        """
        outputs = self.tables.outputs
        return None if outputs.keys() & {"meat", POWER_BASIS.name} else outputs.get("outer_stretch")

    def calibrated_t(self, stat: np.ndarray, weights: np.ndarray, target: Any) -> np.ndarray:
        roots = super().calibrated_t(stat, weights, target)
        if self._stretches is None:
            return roots
        involved = np.broadcast_to(weights != 0, self.coef.shape)
        with np.errstate(all="ignore"):
            outward = (np.reshape(target, (-1, 1)) / weights < self.coef) == (self.coef < 0)
        stretch = np.prod(self._stretches, axis=1, where=involved & outward)
        return np.where(involved.sum(axis=1) == 1, roots / stretch, roots)

    def bounds(self, level: float) -> np.ndarray:
        bounds = super().bounds(level)
        if self._stretches is None:
            return bounds
        outward = np.stack([self.coef < 0, self.coef >= 0]) & (self._stretches > 1)
        return np.where(outward, self.coef + (bounds - self.coef) * self._stretches, bounds)


class FamilyStatistics(OuterLimits, KnowsRatioOfSlopes):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if is_moderated(self) and not self.family.free:
            self.dispersion = with_df(self.tables.outputs["dispersion"], self.df_test)

    @cached
    def family(self) -> Family:  # type: ignore[override]
        return family_of(self.description.settings)

    @cached
    def _tied(self) -> np.ndarray | None:
        """The perfect fits of whole counts, whose tests have a scale though their errors are 0."""
        if not self.tables.seen & PERFECT_FIT or TESTED_SCALE.name not in self.tables.outputs:
            return None
        return self.has(PERFECT_FIT) & (self.tested_scale > 0)

    @cached
    def _roots(self) -> np.ndarray:
        roots = super()._roots
        if self._tied is None:
            return roots
        return np.where(self._tied[:, None], self.roots_at(np.zeros(roots.shape)), roots)

    def has_only_rounding(self) -> np.ndarray:
        perfect = super().has_only_rounding()
        return perfect if self._tied is None else perfect & ~self._tied

    def root_of_several(self, stat: np.ndarray, weights: np.ndarray, targets: Any) -> np.ndarray:
        roots = super().root_of_several(stat, weights, targets)
        return roots if self._tied is None else np.where(self._tied, np.nan, roots)

    def calibrated_f(
        self, stat: np.ndarray, weights: np.ndarray, targets: Any = None, given: int = 0
    ) -> np.ndarray:
        """Tied counts have no Wald statistic, so their joint test rests on its terms' roots."""
        calibrated = super().calibrated_f(stat, weights, targets, given)
        if self._tied is None or np.count_nonzero(weights) == 1:
            return calibrated
        return np.where(self._tied, 0, calibrated)

    @derived
    def ratio_of_slopes(self) -> np.ndarray:
        if not self.description.intercept or DEVIANCE_ROOT.name not in self.tables.outputs:
            return np.full(len(self.tables), np.nan)
        ratio = np.maximum(self.null_deviance - self.deviance, 0) / self.tested_scale**2
        return calibrated_ratio(self, ratio, slice(1, None), self.df_model, self.null_deviance)

    @cached
    def f_pvalue(self) -> np.ndarray:
        if self.has_wald_tests or not len(self._slopes):
            return super().f_pvalue
        stat, tested = joint_statistic(self, self.fstat, self.df_model, self._slopes)
        return tails(self.runner(), stat, self._model_test[1], tested)

    @derived
    def pseudo_r2(self) -> np.ndarray:
        return 1 - self.deviance / self.null_deviance

    @derived
    def parameters(self) -> np.ndarray:
        return self.fitted_rank + self.description.settings["estimates_dispersion"]


class LikelihoodRatio(Comparison):
    """The fall in deviance, as χ²; or as F where a scale or a dispersion is estimated."""

    def check_sizes(self, small: Statistics) -> None:
        families = [fit.description.settings.get("family", "") for fit in (small, self.big)]
        if all(families) and families[0] != families[1]:
            raise refusal(
                f"their families are {' and '.join(families)}. Choose between them by aic"
            )
        super().check_sizes(small)

    def _as_squares(self, ratio: np.ndarray) -> np.ndarray:
        """Undoes the logarithm that estimating a variance puts in a likelihood ratio.

        `slack` is what the Poisson variance absorbs before the dispersion has to grow.
        """
        count = self.big.count
        scale = self.big.error_scale**2
        slack = np.clip(count - scale * self.big.df_resid, 0, ratio)
        return (slack + count * np.expm1((ratio - slack) / count)) / scale

    def _tested_scale(self) -> np.ndarray:
        scale = self.big.tables.outputs.get(TESTED_SCALE.name, np.nan)
        return np.where(scale > 0, scale, self.big.error_scale)

    def _calibrated(self, small: Statistics, squares: np.ndarray, tested: np.ndarray) -> np.ndarray:
        """One added term has its own test, and several have at least that of each."""
        big = self.big
        if DEVIANCE_ROOT.name not in big.tables.outputs:
            return squares
        known = set(small.description.terms)
        added = [term not in known for term in big.description.terms]
        lowered = calibrated_ratio(big, squares, added, tested, small.deviance)
        if not known <= set(big.description.terms):
            return lowered
        roots = big.root_at_zero[:, added]
        largest = np.fmax.reduce(roots**2, axis=1, initial=0)
        each_has_root = (np.isfinite(roots).sum(axis=1) == tested) & ~np.isnan(squares)
        return np.where(each_has_root & ((tested == 1) | (largest > lowered)), largest, lowered)

    def test(self, small: Statistics, tested: np.ndarray) -> tuple[np.ndarray, ...]:
        big = self.big
        df = big.df_test
        if big.description.settings["estimates_dispersion"]:
            gain = 2 * (big.loglik - small.loglik)
            ratio = self.positive(gain)
            squares = np.where(np.isinf(df), ratio, self._as_squares(ratio))
        else:
            gain = small.deviance - big.deviance
            usable = np.where(np.isfinite(small.error_scale), gain, np.nan)
            ratio = self.positive(usable / big.error_scale**2)
            squares = self.positive(usable / self._tested_scale() ** 2)
        squares = self._calibrated(small, squares, tested)
        pvalue = tails(big.runner(), squares / tested, df, tested)
        return gain, np.where(np.isnan(tested), np.nan, ratio), pvalue, df
