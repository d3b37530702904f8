"""Predictions, their intervals, and residuals."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._engine.data import Block
from ..._engine.tracing.symbols import symbol
from ..._engine.validation.scores import SCORED_LEVEL, is_inside
from ..._inputs.further import single_columns
from ..._spec import ERROR_FACTOR, NEW_COUNT, NEW_ROW
from ..description import Description
from ..tables import by_row
from .indices import OFFSET, Index, Summand
from .links import INVERSE_LINKS
from .new_rows import NewRows

RESIDUAL_KINDS = ("response", "pearson", "deviance")
SQUARED_ERROR = "squared error"


class _Fields(NamedTuple):
    mean: Any
    lower: Any
    upper: Any
    stderr: Any
    leverage: Any


class Prediction(_Fields):
    """What `Fit.predict_interval` returns. Each field has the shape of `Fit.predict`'s answer.

    Attributes
    ----------
    mean, lower, upper
        The prediction and its bounds.
    stderr
        The standard error that the bounds rest on.
    leverage
        Of the new point. Above the fitted rows' largest, it is an extrapolation.
    """

    _places: tuple

    @classmethod
    def _at_rows(cls, rows: NewRows, fields: tuple) -> "Prediction":
        found = cls(*map(rows.label, fields))
        found._places = rows.statistics.description, rows.fits(), len(rows.shapes.batch), fields
        return found

    def tidy(self) -> Any:
        """The fields as a table, with the fits' keys.

        Returns
        -------
        frame
            With a row for each `row` and fit. A row with no fit is left out.

        Examples
        --------
        >>> mf.ols([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7]).predict_interval([2, 6]).tidy().round(2)
           row  mean  lower  upper  stderr  leverage
        0    0  3.15  -0.16   6.46    1.19      0.18
        1    1  7.27   3.10  11.43    1.50      0.87
        """
        description, fits, axis, fields = self._places
        return by_row(description, fits, axis, dict(zip(self._fields, fields, strict=True)))


class ScoredRows(NamedTuple):
    """How each row was predicted. The arrays broadcast to (*batch, rows, *responses)."""

    observed: np.ndarray  # NaN for a row that is not to be scored
    predicted: np.ndarray
    deviance: np.ndarray | None = None  # if it is not the squared error; NaN for a y out of range
    covered: np.ndarray | None = None  # 1 inside its interval, 0 outside, and NaN if it has none
    are_shares: bool = False  # y is a share of successes, and need not be 0 or 1
    has_errors: bool = True  # observed − predicted means something
    chances: np.ndarray | None = None  # with a last axis over the `levels` of a response
    levels: tuple[str, ...] = ()
    # For rows that are scored against each other: from a runner, their batch with these further
    # columns, and the table of scores, which it corrects, to the AUC.
    jointly: Callable | None = None
    further: dict[str, np.ndarray] | None = None

    @property
    def predictions(self) -> np.ndarray:
        return self.predicted if self.chances is None else self.chances


def new_row_statistic(description: Description) -> str:
    """What a fit must define in order to bound a new observation."""
    return NEW_COUNT if NEW_COUNT in description.spec.statistics else NEW_ROW


class Predictor:
    """Applies fits to rows. This one is for a linear model, with its offset."""

    keywords: tuple[str, ...] = ()  # that `Fit.predict` passes on
    score_keywords: tuple[str, ...] = ()  # that `Fit.score` takes as well
    has_delta_method = True  # a slope's error follows from its gradient by the terms
    # A subclass must claim these two itself.
    serves = True  # it needs no `source` of its rows
    is_linear = True  # it predicts as this class does

    def __init_subclass__(cls, serves: bool = False, is_linear: bool = False) -> None:
        cls.serves = serves or is_linear
        cls.is_linear = is_linear

    def __init__(self, rows: NewRows) -> None:
        self.rows = rows
        self.statistics = rows.statistics

    @staticmethod
    def reading(
        statistics: Any, matcher: Any, table: Any, own: dict[str, Any]
    ) -> contextlib.AbstractContextManager:
        """What must hold while a table of new rows is read."""
        return contextlib.nullcontext()

    def evaluate(self, wanted: list[str], interval: Any = None) -> dict[str, np.ndarray]:
        """As `NewRows.evaluate`."""
        found = self.rows.evaluate(wanted, interval)
        if self.rows.offset is not None:
            for name in found.keys() & {"fitted", "lower", "upper"}:
                found[name] += self.rows.as_given(self.rows.offset)
        return found

    def predict(self) -> np.ndarray:
        return self.evaluate(["fitted"])["fitted"]

    def design(self) -> list[Summand]:
        """The columns of X, each with its name and no term."""
        assert self.rows.source is not None
        columns = map(self.rows.as_given, single_columns(self.rows.data.regressors))
        names = self.rows.source.names
        return [Summand(own, None, name) for own, name in zip(columns, names, strict=True)]

    def linear_index(self, design: list[Summand], intercept: bool, first: int = 0) -> Index:
        """These columns times the terms from `first` on."""
        parts = [Summand(), *design] if intercept else design
        return [part._replace(term=k) for k, part in enumerate(parts, first)]

    def offset(self) -> Index:
        offset = self.rows.offset
        return [] if offset is None else [Summand(self.rows.as_given(offset), None, OFFSET)]

    def tangent(self, slopes: list[np.ndarray]) -> Index:
        """For a prediction that is no function of the terms: itself, with its slopes by X."""
        pairs = zip(self.design(), slopes, strict=True)
        return [Summand(self.predict()), *(x._replace(values=0.0, slope=own) for x, own in pairs)]

    def parameters(self) -> list[Index]:
        """Each term on its own."""
        return [[Summand(term=k)] for k in range(len(self.statistics.description.terms))]

    def indices(self) -> list[Index]:
        """The linear predictors that `mean` takes."""
        intercept = self.statistics.tables.has_intercept
        return [self.linear_index(self.design(), intercept) + self.offset()]

    def mean(self, *indices: Any) -> list:
        """What `predict` gives for each outcome, as a function of traced indices."""
        return [indices[0]]

    @property
    def link(self) -> str:
        """The scale on which a mean is bounded, and differences of means are tested."""
        description = self.statistics.description
        return "logit" if len(description.spec.outcomes(description.settings)) else "identity"

    @functools.cached_property
    def has_one_index(self) -> bool:
        """Whether the prediction is the link's inverse, of one linear predictor."""
        if len(self.indices()) != 1:
            return False
        mean, *others = self.mean(symbol(0))
        return not others and mean.node is INVERSE_LINKS[self.link](symbol(0)).node

    def working_weights(self) -> np.ndarray:
        """μ′² / V(μ), which is the information about its index in a row of weight 1."""
        return np.where(np.isnan(self.predict()), np.nan, 1.0)

    def interval(self, new_observation: bool, level: float) -> tuple[np.ndarray, ...]:
        """The fields of `Prediction`."""
        names = ["fitted", "lower", "upper", "stderr", "leverage"]
        statistics = self.statistics
        critical = statistics.critical_of_means(level)
        found = self.evaluate(names, (statistics.contiguous_scale, critical, new_observation))
        if new_observation and ERROR_FACTOR.name in statistics.tables.outputs:
            margin = self._margin_of_new_row(found["stderr"], critical, level)
            found["lower"] = found["fitted"] - margin
            found["upper"] = found["fitted"] + margin
        return tuple(found[name] for name in names)

    @np.errstate(all="ignore")
    def _margin_of_new_row(
        self, stderr: np.ndarray, critical: np.ndarray, level: float
    ) -> np.ndarray:
        """The mean's margin and the noise's are squared and added, each with its own quantile."""
        statistics = self.statistics
        interval = statistics.contiguous_scale, critical, False
        of_mean = self.evaluate(["stderr"], interval)["stderr"]
        of_noise = np.sqrt(np.maximum(stderr - of_mean, 0)) * np.sqrt(stderr + of_mean)
        per_row = self.rows.per_row
        return np.hypot(per_row(critical) * of_mean, per_row(statistics.critical(level)) * of_noise)

    def unit_residuals(self, kind: str) -> np.ndarray:
        """Of rows of weight 1."""
        if self.is_linear and self.rows.offset is None:
            return self.evaluate(["residual"])["residual"]
        y = self.rows.as_given(self.rows.data.response)
        self.rows = dataclasses.replace(self.rows, data=self.rows.without_response())
        return self.from_response(y, kind)

    def from_response(self, y: np.ndarray, kind: str) -> np.ndarray:
        return y - self.predict()

    @np.errstate(invalid="ignore")
    def residuals(self, kind: str) -> np.ndarray:
        values = self.unit_residuals(kind)
        weights = self.rows.data.weights
        if weights is None or kind == "response":
            return values
        return values * np.sqrt(self.rows.as_given(weights))

    @property
    def loss(self) -> str | None:
        """The name of its rows' deviance, or None if it cannot be compared between fits."""
        return SQUARED_ERROR

    @staticmethod
    def read_labels(y: Any) -> tuple[Any, np.ndarray | None]:
        """A response that is to be scored, as numbers; and the levels that they stand for."""
        return y, None

    @np.errstate(all="ignore")
    def score_rows(self) -> ScoredRows:
        y = self.rows.as_given(self.rows.data.response)
        self.rows = dataclasses.replace(self.rows, data=self.rows.without_response())
        return self.against(y)

    def against(self, y: np.ndarray) -> ScoredRows:
        """Its predictions, beside these responses."""
        description = self.statistics.description
        if any(map(description.lacks, ["predict_interval", new_row_statistic(description)])):
            return ScoredRows(y, self.predict())
        predicted, lower, upper, _, _ = self.interval(True, SCORED_LEVEL)
        return ScoredRows(y, predicted, covered=is_inside(y, lower, upper))


class LinearisedPredictor(Predictor):
    """Its errors are those of the linear model of its derivatives."""

    def linearise(self, derivatives: bool) -> tuple[np.ndarray, list]:
        """The value and, if wanted, its derivative by each term but an intercept; as given."""
        raise NotImplementedError

    def evaluate(self, wanted: list[str], interval: Any = None) -> dict[str, np.ndarray]:
        rows = self.rows
        value, slopes = self.linearise(interval is not None)
        if interval is None:
            return {"fitted": value}
        columns = np.moveaxis(
            np.stack(np.broadcast_arrays(*slopes), -1), len(rows.shapes.batch), -2
        )
        found = rows.evaluate(
            ["stderr", "leverage"], interval, rows.data.replace(regressors=[Block(columns)])
        )
        margin = found["stderr"] * rows.per_row(interval[1])
        return found | {"fitted": value, "lower": value - margin, "upper": value + margin}


def predictor_of(rows: NewRows) -> Predictor:
    return (rows.statistics.description.spec.predictor or Predictor)(rows)
