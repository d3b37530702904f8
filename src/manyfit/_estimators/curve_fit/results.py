"""What differs from a linear model once a curve is fitted."""

import itertools
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from ..._engine.data import NO_INTS, Block, Data
from ..._engine.grouping import order_by_group, take_rows
from ..._engine.numbering import number_integers
from ..._engine.runner import Runner
from ..._inputs.further import single_columns
from ..._kernels.batch.results import SEPARATED
from ..._results.description import Description
from ..._results.rows.indices import Index
from ..._results.rows.new_rows import NewRows
from ..._results.rows.prediction import SQUARED_ERROR, LinearisedPredictor, ScoredRows
from ..._results.statistics import Statistics, cached
from .coding import CurveCoding
from .driver import apply_curves
from .knots import LOGARITHMIC
from .limits import INFINITE
from .profiles import profile_bounds

# To see whether one curve is a special case of another, both are tried on made-up rows.
_TRIAL_ROWS = 8
_MOST_SETTINGS = 50_000
_SAME_CURVE = 1e-7


def refuse_groups(rows: NewRows) -> None:
    if rows.own.get("groups") is not None:
        raise TypeError("groups= was passed, but the curves were fitted without it.")


class CurvePredictor(LinearisedPredictor):
    def linearise(self, derivatives: bool) -> tuple[np.ndarray, list]:
        value, *slopes = map(
            self.rows.as_given, single_columns([Block(self._columns(derivatives))])
        )
        if derivatives and self.statistics.tables.seen & SEPARATED:  # a step has no tangent
            unknown = self.rows.per_row(np.where(self.statistics.has(SEPARATED), np.nan, 0))
            slopes = [slope + unknown for slope in slopes]
        return value, slopes

    @property
    def loss(self) -> str:
        are_counts = self.statistics.description.settings.get("family") == "poisson"
        return "Tweedie(1) deviance" if are_counts else SQUARED_ERROR

    def against(self, y: np.ndarray) -> ScoredRows:
        from scipy.special import kl_div

        found = super().against(y)
        if self.loss == SQUARED_ERROR:
            return found
        return found._replace(deviance=np.where(y < 0, np.nan, 2 * kl_div(y, found.predicted)))

    def indices(self) -> list[Index]:
        return [[x] for x in self.design()] + self.parameters()

    def mean(self, *indices: Any) -> list:
        model = cast(CurveCoding, self.statistics.description.coding).prepared()
        model.require_traced("marginal_effects")
        return [model.at(indices)[0]]

    def _columns(self, derivatives: bool) -> np.ndarray:
        """As (*axes, rows, the value and then each derivative).

        A model sees its group's rows at once.
        """
        rows = self.rows
        coding = cast(CurveCoding, self.statistics.description.coding)
        runner = self.statistics.runner()
        axis = len(rows.shapes.batch)
        fits = rows.fits()
        data = rows.without_response().replace(weights=None)
        order = None
        if rows.positions is not None and data.rows:
            owners = number_integers(runner, rows.positions)
            order, edges = order_by_group(runner, owners.codes, len(owners.rows))
            data = take_rows(data, order).with_ranges(axis, edges[:-1], edges[1:])
            fits = fits.take(owners.rows, axis)
        elif rows.positions is None:
            fits = fits.squeeze(axis)
        chosen = np.broadcast_to(fits, data.axes).ravel() if data.rows else NO_INTS
        columns = apply_curves(
            runner, data, coding.curve(), self.statistics.tables.coef, chosen, derivatives
        )
        columns = columns if order is None else columns[..., np.argsort(order)]
        return columns.reshape(*rows.data.axes, *columns.shape[1:]).mT


def _settings(small: int, big: int) -> Iterator[np.ndarray]:
    """The big curve's parameters, as places among the small one's followed by 0 and 1."""
    for places in itertools.permutations(range(big), small):
        for rest in itertools.product((small, small + 1), repeat=big - small):
            setting = np.empty(big, int)
            setting[list(places)] = range(small)
            setting[[k for k in range(big) if k not in places]] = rest
            yield setting


def is_special_curve(runner: Runner, small: Description, big: Description) -> bool:
    """Whether the big curve becomes the small one when its further parameters are 0 or 1."""
    a = small.coding
    b = big.coding
    if not (isinstance(a, CurveCoding) and isinstance(b, CurveCoding) and a.inputs <= b.inputs):
        return False
    rng = np.random.default_rng(0)
    count = len(small.terms)
    x = rng.uniform(0.5, 2, (1, _TRIAL_ROWS, b.inputs))
    values = np.append(rng.uniform(0.5, 2, count), [0, 1])

    def curves(coding: CurveCoding, coef: np.ndarray) -> np.ndarray:
        response = Block(np.zeros((1, _TRIAL_ROWS, 1)))
        data = Data([Block(x[..., : coding.inputs])], response, (len(coef),), _TRIAL_ROWS)
        return apply_curves(runner, data, coding.curve(), coef, np.arange(len(coef)), False)[:, 0]

    settings = list(itertools.islice(_settings(count, len(big.terms)), _MOST_SETTINGS))
    reached = curves(b, values[np.array(settings)])
    target = curves(a, values[None, :count].copy())
    return bool(np.isclose(reached, target, rtol=_SAME_CURVE, atol=0).all(axis=1).any())


class CurveStatistics(Statistics):
    @cached
    def coef(self) -> np.ndarray:
        """The tables keep a huge value for an infinite parameter, with which to predict."""
        coef = self._per_term(self.tables.coef, "estimate")
        if not self.tables.seen & SEPARATED or INFINITE not in self.tables.outputs:
            return coef
        place = self.tables.outputs[INFINITE][:, None]
        limit = np.where(place == np.arange(coef.shape[1]), np.nan, self.tables.coef)
        return np.where(np.isnan(place), coef, limit)

    @cached
    def estimable(self) -> np.ndarray:
        """A step's place has a value, though no error."""
        return ~np.isnan(self.coef) & (~self._unidentified | self.has(SEPARATED)[:, None])

    @property
    def curves(self) -> "CurveStatistics":
        """With a fit for each curve."""
        return self

    def as_fitted(self, rows: NewRows) -> Data:
        """The rows that were given again, with the columns that the solver had."""
        refuse_groups(rows)
        return rows.data

    @property
    def term_bounds(self) -> np.ndarray:
        return cast(CurveCoding, self.description.coding).bounds

    @np.errstate(all="ignore")
    def _with_profiles(self, given: np.ndarray, inverse: bool, wald: np.ndarray) -> np.ndarray:
        """A positive parameter's knots are of its logarithm. No limit passes a bound."""
        if LOGARITHMIC not in self.tables.outputs:
            return super()._with_profiles(given, inverse, wald)
        logarithmic = self.tables.outputs[LOGARITHMIC] > 0
        if not inverse:
            given = np.where(logarithmic, np.log(np.maximum(given, 0)), given)
            return super()._with_profiles(given, inverse, wald)
        values = super()._with_profiles(given, inverse, wald)
        return np.where(logarithmic, np.exp(values), values).clip(*self.term_bounds)

    def calibrated_t(self, stat: np.ndarray, weights: np.ndarray, target: Any) -> np.ndarray:
        """The data say nothing of fixed parameters. Beside a free one they are constants."""
        is_fixed = np.all(np.equal(*self.term_bounds) | (weights == 0), axis=-1)
        return np.where(is_fixed, np.nan, super().calibrated_t(stat, weights, target))

    def profile(self, level: float, X: Any, y: Any, **rows: Any) -> np.ndarray:
        return profile_bounds(self, level, X, y, **rows)
