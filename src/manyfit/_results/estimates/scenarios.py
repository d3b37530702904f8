"""The mean prediction over some rows, once variables are set; and the difference of two such.

With a link g, the difference μ̄₂ − μ̄₁ is zero just when g(μ̄₂) − g(μ̄₁) is, which is nearer to
linear and so is its pivot. Where every row's index moves by one contrast of the terms, that
contrast is the pivot, and the effect has the test that `Fit.test` would give it.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._engine.tracing.symbols import summed, symbol
from ..._kernels.batch.results import SEPARATED
from ..._kernels.inference.model import DEPENDENT
from ..inference.hypotheses import wald_tests
from ..inference.joint_roots import joint_statistic
from ..rows.indices import Summand
from ..rows.prediction import Predictor, predictor_of
from ..statistics import Statistics
from .absorbed import AbsorbedAverager
from .averages import Average, Averager, Functions
from .cells import read_shares
from .contrasts import is_identified
from .quantities import Quantity, on_link_scale, on_response_scale, quantities_of
from .variables import Variables


def functions_of(predictor: Predictor) -> Functions:
    """Each outcome's mean and, as a contrast, the one index of a model that has just one."""
    indices = predictor.indices()
    inputs = list(map(symbol, range(len(indices))))
    means = predictor.mean(*inputs)
    prediction = summed(means)
    if predictor.statistics.tables.seen & DEPENDENT:  # only `predict` knows what is identified
        finite = np.isfinite(predictor.predict())
        has_value = finite.all(axis=tuple(range(predictor.rows.fits().ndim, finite.ndim)))
        prediction = prediction + symbol(len(indices))
        indices = [*indices, [Summand(np.where(has_value, 0.0, np.nan))]]
    return Functions(indices, prediction, means, inputs[:1] if predictor.has_one_index else [])


def averager_of(
    variables: Variables, weights: Any, cell: np.ndarray | None, cells: int, needed: Collection[str]
) -> Averager:
    """Over the rows of these variables, but for those that lack a `needed` one."""
    rows = variables.rows
    shares = read_shares(rows, weights)
    for name in needed:
        if variables.has(name) and (missing := variables.is_missing(name)).any():
            shares = np.where(missing, 0, shares)
    if "absorb" in variables.statistics.description.used:
        return AbsorbedAverager(rows, shares, cell, cells, variables)
    return Averager(rows, shares, cell, cells)


class Ceiling(NamedTuple):
    """The root of the likelihood ratio for all the terms through which a variable acts.

    Without them it has no effect, so no test of an effect has more evidence. A pivot may claim
    more where the fit is so steep that its means have stopped moving.
    """

    root: np.ndarray | None = None
    is_understated: Any = False  # with an infinite term, only a lower bound of the ratio is known

    def over(self, statistics: Statistics, change: Average | None) -> np.ndarray | None:
        """As (fits, cells or 1). Where the index's `change` is finite, no such bound holds it."""
        if self.root is None:
            return None
        if change is None or not np.any(self.is_understated):
            return self.root[:, None]
        is_free = self.is_understated[:, None] & is_identified(statistics, change.gradient)
        return np.where(is_free, np.inf, self.root[:, None])


@np.errstate(all="ignore")
def ceiling_of(variables: Variables, name: str) -> Ceiling:
    statistics = variables.statistics
    predictor = predictor_of(variables.rows)
    is_linear = predictor.link == "identity" and predictor.has_one_index
    if is_linear or not (statistics.has_curved_roots and statistics.roots_are_ratios):
        return Ceiling()
    if not (terms := variables.terms_of(name)):
        return Ceiling()
    weights = np.eye(statistics.coef.shape[1])[terms]
    wald, tested = wald_tests(statistics, weights, None, ["joint"]).joint.T
    stat, tested = joint_statistic(statistics, wald / tested, tested, weights)
    has_infinite = statistics.has(SEPARATED) & np.isnan(statistics.coef[:, terms]).any(axis=1)
    return Ceiling(np.sqrt(stat * tested), has_infinite)


class Scenario(NamedTuple):
    """What the rows predict under one setting of the variables."""

    means: list[Average]  # one for each outcome
    eta: Average | None  # the mean of the linear predictor, if there is just one


@dataclasses.dataclass
class Scenarios:
    """For each level of one variable, or for no variable."""

    statistics: Statistics
    each: list[Scenario]
    link: str
    is_additive: bool  # a change of level moves every row's index by one contrast of the terms
    has_pivots: bool
    ceiling: Ceiling

    def difference(self, earlier: int, later: int, outcome: int) -> list[Quantity]:
        """One for each cell."""
        statistics = self.statistics
        before, after = self.each[earlier], self.each[later]
        change = after.means[outcome] - before.means[outcome]
        shift = None
        if after.eta is not None and before.eta is not None:
            shift = after.eta - before.eta
            if self.link == "identity":
                return quantities_of(statistics, shift, exact=self.is_additive)
            if self.is_additive and self.has_pivots:
                return quantities_of(statistics, change, shift, exact=True)
        ceiling = self.ceiling.over(statistics, shift)
        if self.link == "identity" or not self.has_pivots:
            return quantities_of(statistics, change, ceiling=ceiling)
        high, low = (
            on_link_scale(statistics, self.link, s.means[outcome]) for s in (after, before)
        )
        return quantities_of(statistics, change, high - low, ceiling=ceiling)


def run_scenarios(
    averager: Averager,
    variables: Variables,
    settings: Sequence[Mapping[str, Any]],
    is_additive: bool,
    on_link: bool = False,
    through_link: bool = False,
) -> Scenarios:
    """The means are `on_link`'s scale; or are taken there, and brought back `through_link`."""
    statistics = variables.statistics
    first = predictor_of(averager.rows)
    through_link &= first.has_one_index and not on_link
    if on_link and not first.has_one_index:
        raise ValueError(
            f"mf.{statistics.description.estimator} has no one linear predictor, so its means "
            'have no scale="link".'
        )

    def functions(setting: Mapping[str, Any]) -> Functions:
        found = functions_of(predictor_of(variables.with_values(setting).rows))
        return found._replace(quantities=found.contrasts) if on_link or through_link else found

    each = []
    moved = {name for own in settings for name in own} | {*variables.settings}
    for means, indices in averager.averages(map(functions, settings), moved):
        if through_link:
            means = [on_response_scale(statistics, first.link, means[0])]
        if not first.has_delta_method:
            means, indices = [own.without_error() for own in means], []
        each.append(Scenario(means, indices[0] if indices else None))
    has_pivots = through_link or statistics.description.tests != "textbook"
    link = "identity" if on_link else first.link
    is_exact = on_link or (is_additive and first.has_one_index)
    ceiling = Ceiling() if is_exact or len(each) < 2 else ceiling_of(variables, *settings[0])
    return Scenarios(statistics, each, link, is_additive, has_pivots, ceiling)
