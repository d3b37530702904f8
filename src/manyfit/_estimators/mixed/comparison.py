"""The likelihood-ratio test of a mixed model against a smaller one, mixed or not."""

import numpy as np

from ..._engine.pvalues import tails
from ..._kernels.batch.results import SEPARATED
from ..._results.description import Description
from ..._results.inference.comparison import Comparison, refusal
from ..._results.inference.hypotheses import test
from ..._results.inference.nesting import are_nested
from ..._results.statistics import Statistics
from ..._spec import LEAST_SQUARES
from ..curve_fit.results import is_special_curve
from .earlier import earlier_df, earlier_ratio_df
from .reference import pooled_df
from .separation import least_stratum
from .solving import cell_places, has_grid

AUTOMATIC = "auto"  # the default `points`. Such a fit keeps Laplace's maximum as `loglik_ml`
_WORSE = 1e-4  # a ratio further below zero is no rounding
# An automatic fit may stay a fifth of a standard error from its optimum, and grids differ.
_WORSE_AUTOMATIC = 0.1
_SAME_MARK = 1e-7  # of a column in two fits, as a share


def _cells(description: Description) -> set:
    """Its variances and covariances, by their terms and by how their factors group the rows."""
    effects = description.effects
    if not effects:
        return set()
    marks = description.memory.get("partitions") or [effect.name() for effect in effects]
    known = {id(effect): mark for effect, mark in zip(effects, marks, strict=True)}
    return {
        (known[id(e)], frozenset([e.slopes[j], e.slopes[k]])) for e, j, k in cell_places(effects)
    }


def _visits(description: Description) -> tuple | None:
    """The covariance of repeated measures, and how its subjects group the rows."""
    settings = description.settings
    if "residual" not in settings:
        return None
    return settings["residual"], len(settings["visits"]), description.memory.get("partitions")


class VarianceRatio(Comparison):
    def check_sizes(self, small: Statistics) -> None:
        a = small.description
        b = self.big.description
        families = [
            (d.settings.get("family", "gaussian"), d.settings.get("link", "identity"))
            for d in (a, b)
        ]
        plain = a.spec is LEAST_SQUARES or "estimates_dispersion" in a.settings or a.spec.vector
        if _visits(a) != _visits(b):
            raise refusal(
                "repeated measures must have the same subjects, visits and residual=. Choose "
                "between covariances by the aic of fits with the same terms"
            )
        if (
            "absorb" in a.used
            or a.spec.vector != b.spec.vector
            or not (a.effects or plain or _visits(a))
        ):
            raise refusal(f"mf.{a.estimator} is no special case of mf.{b.estimator} here")
        if families[0] != families[1]:
            raise refusal(
                f"their families and links are {families[0]} and {families[1]}. "
                "Choose between those by aic"
            )
        if families[0][0] == "negative_binomial" and not a.settings.get(
            "estimates_dispersion", True
        ):
            raise refusal("the first has a given dispersion, and the second estimates its own")
        points = {d.settings.get("points") for d in (a, b)}
        if a.effects and len(points) > 1 and points != {AUTOMATIC, None}:
            raise refusal("their points differ")
        sizes = [len(d.terms) + len(_cells(d)) for d in (a, b)]
        if sizes[0] >= sizes[1]:
            raise refusal(
                f"the first must be the smaller, and has {sizes[0]} parameters against {sizes[1]}"
            )

    def added(self, small: Statistics) -> np.ndarray:
        cells = len(_cells(self.big.description)) - len(_cells(small.description))
        return self.big.rank - small.rank + cells

    def regular(self, small: Statistics) -> np.ndarray:
        return np.ones(len(small.tables), bool)

    def can_nest(self, small: Statistics) -> bool:
        return _cells(small.description) <= _cells(self.big.description)

    def nested(self, small: Statistics, wanted: np.ndarray) -> np.ndarray:
        if self.big.description.spec.vector:
            same = small.description.terms == self.big.description.terms
            return wanted & (
                same or is_special_curve(self.big.runner(), small.description, self.big.description)
            )
        return are_nested(small, self.big, wanted)

    def _gain(self, small: Statistics) -> np.ndarray:
        """In log-likelihood, by a method that both fits have."""
        big = self.big
        a, b = small.description, big.description
        gain = big.loglik_ml - small.tables.outputs.get("loglik_ml", small.loglik)
        if b.settings.get("points") == AUTOMATIC and (not a.effects or "points" in a.settings):
            if a.effects and not has_grid(b.effects):
                return big.loglik - small.tables.outputs.get("loglik_propagated", small.loglik)
            return big.loglik - small.loglik
        if a.settings.get("method") == b.settings.get("method") == "REML":
            same_terms = (small.rank == big.rank) & np.isfinite(gain)
            return np.where(same_terms, big.loglik_in_basis - small.loglik_in_basis, gain)
        return gain

    def _as_f_test(
        self, added: np.ndarray, ratio: np.ndarray, tested: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """q·F for a ratio that tests these terms, and its denominator's degrees of freedom.

        It is exact in a balanced design, where the ratio is n·log(1 + q·F/df).
        """
        big = self.big
        df, divisor = np.full((2, len(ratio)), np.nan)
        if (np.isfinite(big.error_scale) & ~big.stratified).any():
            axes = big.independent_directions(added)
            df = pooled_df(earlier_df(big, axes, big.satterthwaite_df(axes), False))
            df, divisor = earlier_ratio_df(big, axes, df, tested)
        if big.stratified.any():
            df = np.where(big.stratified, big.df_of(added), df)
            divisor = np.where(big.stratified, big.ratio_divisor(added), divisor)
        if (infinite := big.stratified & big.has(SEPARATED)).any():
            least = least_stratum(big.strata, big.description.effects)
            df, divisor = np.where(infinite, least, (df, divisor))
        return np.where(df == np.inf, ratio, df * np.expm1(ratio / divisor)), df

    def _added_terms(self, small: Statistics) -> tuple[np.ndarray, np.ndarray]:
        """A contrast for each, and the fits whose smaller model is known to lack just those.

        Arrays name their columns by place, so columns are known by their marks where that can be.
        """
        a = small.description
        b = self.big.description
        added = ~np.isin(b.terms, a.terms)
        known = np.zeros(len(small.tables), bool)
        marks = [fit.tables.outputs.get("column_marks") for fit in (small, self.big)]
        comparable = a.intercept == b.intercept and self.big.stratified.any()
        if comparable and marks[0] is not None and marks[1] is not None:
            same = np.isclose(marks[1][..., None], marks[0][:, None], _SAME_MARK, 0).any(axis=2)
            usual = same[self.big.stratified].mean(axis=0) > 0.5
            if usual.sum() == marks[0].shape[1]:
                added = np.pad(~usual, (int(b.intercept), 0))
            known = (same == ~added[b.intercept :]).all(axis=1)
            known &= same.sum(axis=1) == marks[0].shape[1]
        return np.eye(len(added))[added], known

    def test(self, small: Statistics, tested: np.ndarray) -> tuple[np.ndarray, ...]:
        """The statistic is the ratio. Terms that are added to a linear model get the p-value of
        their own test in it, as in pbkrtest, so that the two cannot disagree.
        """
        big = self.big
        gain = 2 * self._gain(small)
        automatic = big.description.settings.get("points") == AUTOMATIC
        worse = _WORSE_AUTOMATIC if automatic else _WORSE
        ratio = np.where((gain < -worse) | np.isnan(tested), np.nan, np.maximum(gain, 0))
        added, known = self._added_terms(small)
        same_effects = _cells(small.description) == _cells(big.description)
        squares = ratio
        df = np.full(len(ratio), np.inf)
        if len(added) and big.description.tests != "textbook":
            as_f = same_effects | (big.stratified & (big.rank > small.rank))
            squares, df = np.where(as_f, self._as_f_test(added, ratio, tested), (squares, df))
        pvalue = tails(big.runner(), squares / tested, df, tested)
        is_linear = big.description.settings["method"] != "Laplace"
        if is_linear and same_effects and (direct := big.stratified & known).any():
            own = test(big, added, 0)
            direct &= np.isfinite(ratio) & (np.ravel(own.df) == tested)
            pvalue = np.where(
                direct & ~np.isnan(np.ravel(own.pvalue)), np.ravel(own.pvalue), pvalue
            )
        return gain, ratio, pvalue, df
