"""Using the fits of a traced likelihood: intervals, comparisons and predictions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._checks import check_choice
from ..._engine.data import Block
from ..._engine.pvalues import tails
from ..._engine.tracing.likelihood import summed
from ..._engine.tracing.programs import assemble, evaluate_program
from ..._engine.tracing.symbols import symbol
from ..._inputs.further import single_columns
from ..._results.inference.comparison import Comparison, refusal
from ..._results.rows.prediction import Predictor
from ..._results.statistics import Statistics
from .shared import SCALE_BIAS


class WithCorrelations(Statistics):
    """The intervals of the terms that are named for ρ are on Fisher's scale."""

    @np.errstate(all="ignore")
    def bounds(self, level: float) -> np.ndarray:
        bounds, places = super().bounds(level), self.description.memory["correlations"]
        rho = self.coef[:, places]
        bounds[..., places] = np.tanh(np.arctanh(rho) + (bounds[..., places] - rho) / (1 - rho**2))
        return bounds


class LikelihoodTest(Comparison):
    def check_sizes(self, small: Statistics) -> None:
        if small.description.estimator != self.big.description.estimator:
            raise refusal("they are of different estimators")
        super().check_sizes(small)

    def regular(self, small: Statistics) -> np.ndarray:
        return np.ones(len(small.tables), bool)

    def nested(self, small: Statistics, wanted: np.ndarray) -> np.ndarray:
        return wanted & ({*small.description.terms} < {*self.big.description.terms})

    def test(self, small: Statistics, tested: np.ndarray) -> tuple[np.ndarray, ...]:
        big, gain = self.big, 2 * (self.big.loglik - small.loglik)
        squares = ratio = self.positive(gain) + 0 * tested
        df = big.df_test * (
            1 + SCALE_BIAS * (big.parameters - 1)
        )  # the spare rows, if it has a scale
        squares = np.where(df < np.inf, df * np.expm1(ratio / (df + big.parameters - 1)), squares)
        return gain, ratio, tails(big.runner(), squares / tested, df, tested), df


class IndexPredictor(Predictor):
    """Arrays are (*batch, rows, *responses), and then any axis of outcomes."""

    def columns(self, blocks: list[Block] | None = None, intercept: bool | None = None) -> list:
        """The design's, after 1 for an intercept."""
        rows, description = self.rows, self.statistics.description
        intercept = description.memory["intercept"] if intercept is None else intercept
        columns = single_columns(rows.data.regressors if blocks is None else blocks)
        return [1.0] * intercept + list(map(rows.as_given, columns))

    def per_row(self, values: np.ndarray) -> np.ndarray:
        """With their last axis first."""
        return np.moveaxis(self.rows.per_row(values), -1, 0)

    def each_coef(self) -> np.ndarray:
        """An aliased term is 0, and an infinite one as far out as its fit went."""
        statistics = self.statistics
        return np.where(statistics.failed[:, None], np.nan, np.nan_to_num(statistics.tables.coef))

    def coef(self) -> np.ndarray:
        return self.per_row(self.each_coef())

    def index(self, coef: np.ndarray, columns: list) -> np.ndarray:
        blank = 0 * coef[0] + 0 * self.rows.as_given(self.rows.data.constant(0.0))
        return summed([blank, *(b * column for b, column in zip(coef, columns, strict=False))])

    def evaluate_symbols(self, function: Callable[..., Sequence], *inputs: Any) -> np.ndarray:
        program = assemble(function(*map(symbol, range(len(inputs)))), len(inputs))
        return evaluate_program(self.statistics.runner(), program, inputs)

    def choice_of(self, keyword: str, *allowed: str) -> str:
        return check_choice(self.rows.own.get(keyword, allowed[0]), keyword, allowed)
