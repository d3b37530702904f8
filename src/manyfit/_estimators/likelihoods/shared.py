"""Running a traced likelihood on a sample, and using its fits."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._engine.covariance import Covariance
from ..._engine.data import FREQUENCY, NO_TABLE, Block, Data
from ..._engine.pvalues import tails
from ..._engine.tables import Tables
from ..._engine.tracing.likelihood import Maximised, fit_likelihood, summed
from ..._engine.tracing.programs import assemble, evaluate_program
from ..._engine.tracing.symbols import symbol
from ..._inputs.containers.source import INTERCEPT
from ..._inputs.further import single_columns
from ..._inputs.sample import Sample
from ..._kernels.batch.results import BOUNDARY, SEPARATED
from ..._kernels.inference import scores as kinds
from ..._kernels.optimise.likelihood import Likelihood
from ..._options import is_count
from ..._results.description import SOURCES
from ..._results.finish import finish
from ..._results.fit import Fit
from ..._results.inference.comparison import Comparison, refusal
from ..._results.rows.prediction import Predictor
from ..._results.statistics import Statistics
from ..._spec import LIKELIHOOD, WALD
from ..common import check_max_iter, counted, covariance_of

DEFINED = (WALD - {"predict_interval", "scale"}) | LIKELIHOOD | {"predict"}
_MOST_DRAWS = 1 << 16
NEARLY_ONE = 1 - 1e-6  # the bound of a correlation
_ML_BIAS = 0.4  # as 1/df gains, for each coefficient, over the spare rows


def read_covariance(sample: Sample) -> Covariance | None:
    covariance = covariance_of(sample)
    if covariance is not None and covariance.kind not in (kinds.HC0, kinds.HC1, kinds.CLUSTER):
        raise ValueError(
            f"mf.{sample.options.spec.name} takes as cov= 'classical', 'HC0', 'HC1' or mf.Cluster "
            "with CR1."
        )
    return covariance


def prepared(sample: Sample, *names: str) -> Data:
    """With these named columns, then any clusters and frequencies."""
    covariance = read_covariance(sample)
    return counted(sample, sample.data).using(
        *names, *(covariance.columns if covariance else ()), FREQUENCY
    )


def maximise(
    sample: Sample,
    data: Data,
    model: Likelihood,
    terms: int,
    max_iter: Any,
    given: np.ndarray = NO_TABLE,
) -> Maximised:
    return fit_likelihood(
        sample.runner, data, model, terms, check_max_iter(max_iter), read_covariance(sample), given
    )


def design_names(sample: Sample) -> list[str]:
    return [INTERCEPT] * sample.data.intercept + list(sample.source.names)


def conclude(
    sample: Sample,
    tables: Tables,
    terms: Sequence[str],
    sources: Sequence[str | None] = (),
    **settings: Any,
) -> Fit:
    """`sources` are the columns of X that the first terms belong to."""
    if len(set(terms)) < len(terms):
        twice = next(term for term in terms if terms.count(term) > 1)
        raise ValueError(f"Two terms would be named {twice!r}; rename the column.")
    owners = [None if name == INTERCEPT else name for name in sources]
    memory = {SOURCES: owners + [None] * (len(terms) - len(owners)), **settings.pop("memory", {})}
    memory["correlations"] = [
        k for k, term in enumerate(terms) if k >= len(owners) and term[:3] == "rho"
    ]
    memory["intercept"] = sample.data.intercept
    return finish(sample, tables, tuple(terms), memory=memory, **settings)


@np.errstate(all="ignore")
def allow_for_scale(tables: Tables, rows: np.ndarray, slopes: Any = None) -> None:
    """Maximum likelihood understates a scale, by more the fewer the `rows` that measure it. The
    errors stay as they are, and t gets the degrees of freedom that keep its level.
    """
    slopes = tables.outputs["parameters"] - 1 if slopes is None else slopes
    df = np.maximum(rows - slopes, 0.5) / (1 + _ML_BIAS * slopes)
    tables.outputs["df_test"] = np.minimum(df, tables.outputs["df_test"])


def settle_correlation(tables: Tables, term: int) -> None:
    """One that runs towards ±1, or has reached its bound, is ±1 and on the boundary."""
    rho = tables.coef[:, term]
    edge = np.isnan(tables.stderr[:, term]) & (np.abs(rho) > 0.5) & tables.has(SEPARATED | BOUNDARY)
    alone = edge & (np.isnan(tables.stderr).sum(axis=1) == 1)
    rho[edge], tables.seen = np.sign(rho[edge]), tables.seen | BOUNDARY * bool(edge.any())
    tables.flags[edge] |= BOUNDARY
    tables.flags[alone] &= ~SEPARATED
    tables.results.factors[edge, tables.regressors + (term + 2) * (term + 3) // 2 - 1] = 0


class WithCorrelations(Statistics):
    """The intervals of the terms that are named for ρ are on Fisher's scale."""

    @np.errstate(all="ignore")
    def bounds(self, level: float) -> np.ndarray:
        bounds, places = super().bounds(level), self.description.memory["correlations"]
        rho = self.coef[:, places]
        bounds[..., places] = np.tanh(np.arctanh(rho) + (bounds[..., places] - rho) / (1 - rho**2))
        return bounds


def quasi_random(draws: Any, seed: Any, dimensions: int) -> np.ndarray:
    """Scrambled Sobol' points, as (draws, dimensions); none if there is nothing to draw."""
    if not is_count(draws, 1) or draws > _MOST_DRAWS:
        raise ValueError(f"draws is {draws!r}; pass a whole number from 1 to {_MOST_DRAWS:,}.")
    if not is_count(seed, 0):
        raise ValueError(f"seed is {seed!r}; pass a whole number, 0 or more.")
    if not dimensions:
        return NO_TABLE
    from scipy.stats import qmc

    rng = np.random.default_rng(int(seed))
    return (
        qmc.Sobol(dimensions, rng=rng).random_base2(int(draws - 1).bit_length())[:draws] + 2.0**-31
    )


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
            1 + _ML_BIAS * (big.parameters - 1)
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

    def coef(self) -> np.ndarray:
        """An aliased term is 0, and an infinite one as far out as its fit went."""
        statistics = self.statistics
        return self.per_row(
            np.where(statistics.failed[:, None], np.nan, np.nan_to_num(statistics.tables.coef))
        )

    def index(self, coef: np.ndarray, columns: list) -> np.ndarray:
        blank = 0 * coef[0] + 0 * self.rows.as_given(self.rows.data.constant(0.0))
        return summed([blank, *(b * column for b, column in zip(coef, columns, strict=False))])

    def evaluate_symbols(self, function: Callable[..., Sequence], *inputs: Any) -> np.ndarray:
        program = assemble(function(*map(symbol, range(len(inputs)))), len(inputs))
        return evaluate_program(self.statistics.runner(), program, inputs)

    def choice_of(self, keyword: str, *allowed: str) -> str:
        if (kind := self.rows.own.get(keyword, allowed[0])) not in allowed:
            raise ValueError(f"{keyword} is {kind!r}; pass one of {', '.join(allowed)}.")
        return kind
