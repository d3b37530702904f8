"""`mf.compare` for an additive model, against a smaller one or a fit of `ols` or `glm`.

The smaller fit says only which hypothesis is meant, and the bigger fit tests it. The textbook's
test is instead of the fall in the deviance, on the difference of the ranks tr(2F − F²).
"""

import numpy as np

from ..._engine.pvalues import tails
from ..._engine.solving.covariance import LINEAR
from ..._inputs.formula.coding import FormulaCoding
from ..._results.inference import hypotheses
from ..._results.inference.comparison import Comparison, refusal
from ..._results.statistics import Statistics
from ..families.names import canonical_family
from .curve_tests import Hypothesis
from .layout import Smooth
from .nulls import Null
from .results import AdditiveStatistics
from .textbook_tests import whole_rank
from .working_model import in_chunks

_SAME = 1e-9  # two fits agree on a column's mark to within this share
_SMALLER = "gam", "glm", "ols"


def _regressors(fit: Statistics) -> list[tuple[str, Smooth | None]]:
    """Each one's name, and its smooth if it has any."""
    terms = fit.description.terms
    if not isinstance(fit, AdditiveStatistics):
        return [(name, None) for name in terms[1:]]
    layout = fit.layout
    smooths = [layout.of_column.get(k) for k in range(len(layout.sizes))]
    return [
        (own.variable if own else terms[1 + layout.columns.index(k)], own)
        for k, own in enumerate(smooths)
    ]


def _marks(fit: Statistics) -> np.ndarray | None:
    """What tells the columns apart, as (fits, regressors, 3)."""
    outputs = fit.tables.outputs
    return np.dstack([outputs["ranges"], outputs["marks"]]) if "marks" in outputs else None


def _holds(big: Smooth | None, small: Smooth | None) -> bool:
    """For the same variable. None stands for a linear term."""
    if small is None or big is None:
        return small is None and (big is None or big.has_line)
    has_its_levels = not small.levels or len(small.levels) == len(big.levels)
    return (small.size, small.period) == (big.size, big.period) and has_its_levels


class SmoothComparison(Comparison):
    same_weights = False  # it keeps no sum of their logarithms
    big: AdditiveStatistics
    _found: np.ndarray | None = None

    def _same_columns(self, small: Statistics) -> np.ndarray | None:
        """As (fits, the small one's, the big one's), if both fits can tell."""
        ours, theirs = _marks(small), _marks(self.big)
        if ours is None or theirs is None:
            return None
        return np.isclose(ours[:, :, None], theirs[:, None], _SAME, 0).all(axis=3)

    def _matches(self, small: Statistics) -> list[int]:
        """For each of its regressors, the big fit's. In arrays a name is only a place."""
        offered = _regressors(self.big)
        same = None if _has_formulas(small, self.big) else self._same_columns(small)
        votes = None if same is None else same.sum(axis=0)
        matches: list[int] = []
        for j, (name, smooth) in enumerate(_regressors(small)):
            places = [k for k, own in enumerate(offered) if own[0] == name]
            if votes is not None and votes[j].any():
                alike = np.flatnonzero(votes[j] == votes[j].max()).tolist()
                places = sorted(alike, key=lambda k: k not in places)
            places = [k for k in places if k not in matches and _holds(offered[k][1], smooth)]
            if not places:
                raise refusal(
                    f"the second lacks the first's {f's({name})' if smooth else name}. It must "
                    "have each linear term or a smooth of it, and each smooth with the same k and "
                    "period"
                )
            matches.append(places[0])
        return matches

    def _hypothesis(self, small: Statistics) -> Hypothesis:
        layout = self.big.layout
        smooths = [smooth for _, smooth in _regressors(small)]
        kept = dict(zip(self._matches(small), smooths, strict=True))
        nulls = []
        for smooth in layout.smooths:
            if smooth.column not in kept:
                nulls.append(Null(smooth, "nothing"))
            elif (own := kept[smooth.column]) is None:
                nulls.append(Null(smooth, "line"))
            elif smooth.levels and not own.levels:
                nulls.append(Null(smooth, "curve"))
            elif [list(kept)[k] for k in own.by] != list(smooth.by):
                raise refusal(f"their smooths of {smooth.variable} are by different factors")
        linear = [
            j for j, k in enumerate(layout.columns, 1) if k not in kept and not layout.sizes[k]
        ]
        return Hypothesis(nulls, linear)

    def check_sizes(self, small: Statistics) -> None:
        description = small.description
        is_plain = description.intercept and not description.effects
        if description.estimator not in _SMALLER or not is_plain:
            raise refusal(
                "the first must be a fit of gam, glm or ols, with an intercept and nothing absorbed"
            )
        family = (
            canonical_family({"family": "gaussian"}) if small.family == LINEAR else small.family
        )
        if family != self.big.family:
            raise refusal("their families or links differ")
        if description.estimator == "gam" and description.tests != self.big.description.tests:
            raise refusal("pass both the same tests=")
        if len(description.terms) >= len(self.big.description.terms):
            raise refusal(
                f"the first must be the smaller, and has {len(description.terms)} terms against "
                f"{len(self.big.description.terms)}"
            )
        self._hypothesis(small)

    def can_nest(self, small: Statistics) -> bool:
        return True

    def nested(self, small: Statistics, wanted: np.ndarray) -> np.ndarray:
        if (same := self._same_columns(small)) is None:
            return wanted & _has_formulas(small, self.big)
        matches = self._matches(small)
        return wanted & same[:, np.arange(len(matches)), matches].all(axis=1)

    def _textbook(self, small: Statistics) -> np.ndarray:
        big = self.big
        ranks = [
            in_chunks(fit, whole_rank)[0] if isinstance(fit, AdditiveStatistics) else fit.rank
            for fit in (small, big)
        ]
        tested = np.where(ranks[1] > ranks[0], ranks[1] - ranks[0], np.nan)
        gain = small.rss - big.rss if big.family.free else small.deviance - big.deviance
        stat = np.maximum(gain, 0) / tested / big.error_scale**2
        df = big.count - ranks[1] if big.family.free else big.df_test
        return np.array([gain, stat, tested, df, tails(big.runner(), stat, df, tested)])

    def _calibrated(self, small: Statistics) -> np.ndarray:
        hypothesis = self._hypothesis(small)
        if hypothesis.nulls:
            return self.big.test_curves(hypothesis)
        contrasts = np.eye(self.big.layout.terms)[list(hypothesis.linear)]
        test = hypotheses.test(self.big, contrasts, 0)
        stat = np.ravel(test.stat) ** (2 if len(contrasts) == 1 else 1)
        tested, df, pvalue = (np.ravel(own) for own in (test.df, test.df_resid, test.pvalue))
        return np.array([stat * tested * self.big.error_scale**2, stat, tested, df, pvalue])

    def _findings(self, small: Statistics) -> np.ndarray:
        """As `test_curves`."""
        if self._found is None:
            is_textbook = self.big.description.tests == "textbook"
            self._found = self._textbook(small) if is_textbook else self._calibrated(small)
        return self._found

    def added(self, small: Statistics) -> np.ndarray:
        return self._findings(small)[2]

    def test(self, small: Statistics, tested: np.ndarray) -> tuple[np.ndarray, ...]:
        """With a known scale the statistic is a χ², as a GLM's is."""
        gain, stat, _, df, pvalue = np.where(tested > 0, self._findings(small), np.nan)
        return gain, stat if self.big.family.free else stat * tested, pvalue, df


def _has_formulas(*fits: Statistics) -> bool:
    return all(isinstance(fit.description.coding, FormulaCoding) for fit in fits)
