"""Statistics derived from a solver's tables, each on first use, with a row per fit."""

import math
from typing import Any

import numpy as np

from .._engine import models
from .._engine.runner import Runner
from .._engine.solving.covariance import LINEAR, residual_scale
from .._engine.tables import Tables
from .._kernels.batch import results as fields
from .._kernels.inference.model import DEPENDENT
from .._spec import Output
from . import collinearity
from .caching import cached, derived
from .description import Description
from .inference.reference import Referred

__all__ = ["Statistics", "cached", "derived"]


class Statistics(Referred):
    """A solver's output takes the place of the derivation of the same name.

    The tests and the intervals are in `Referred`.
    """

    family = LINEAR  # whose scores a sandwich takes

    def __init__(
        self, tables: Tables, description: Description, threads: int | None = None
    ) -> None:
        self.__dict__.update(tables.outputs)
        self.tables = tables
        self.description = description
        self.threads = threads

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise self.description.unavailable(name)

    def public_outputs(self) -> list[Output]:
        """Those that these fits have."""
        undefined = self.description.undefined
        outputs = [k for k in self.description.spec.public_outputs() if k.name not in undefined]
        return [own for own in outputs if own.name in vars(self) or hasattr(type(self), own.name)]

    def shown_terms(self) -> np.ndarray:
        """Those that a summary lists."""
        return np.arange(len(self.description.terms))

    def as_shown(self, term: int, value: float) -> Any:
        """A value of this term, as a summary gives it."""
        return value

    def own_tables(self) -> list[list[list]]:
        """Further parts of a single fit's summary, each as a header and rows."""
        return []

    def runner(self) -> Runner:
        return Runner(self.threads)

    def of_fits(self, fits: np.ndarray) -> "Statistics":
        """For some of the fits' numbers. Their description is still that of all."""
        return type(self)(self.tables.take(fits), self.description, self.threads)

    def has(self, flag: int) -> np.ndarray:
        return self.tables.has(flag)

    @cached
    def contiguous_scale(self) -> np.ndarray:
        """`error_scale` as kernels take it, which a few rows should not have to copy."""
        return np.ascontiguousarray(self.error_scale)

    def _reported(self, values: np.ndarray) -> np.ndarray:
        return values if self._misleading is None else np.where(self._misleading, np.nan, values)

    @cached
    def _misleading(self) -> np.ndarray | None:
        """Terms that a missing reference level has re-based, or that have no finite estimate."""
        rebased = None
        if self.tables.seen & fields.ALIASED:
            rebased = collinearity.rebased_terms(self.tables, self.description)
        if not self.tables.seen & fields.SEPARATED:
            return rebased
        infinite = self._unidentified & self.has(fields.SEPARATED)[:, None]
        return infinite if rebased is None else infinite | rebased

    @cached
    def _unidentified(self) -> np.ndarray:
        unidentified = np.zeros(self.tables.coef.shape, bool)
        fits = np.flatnonzero(self.has(DEPENDENT))
        if len(fits):
            tests = models.unit_contrasts(
                self.runner(), self.tables.take(fits), np.ones(len(fits)), ["identified"]
            )
            unidentified[fits] = tests.identified == 0
        return unidentified

    @cached
    def status(self) -> np.ndarray:
        return self.tables.status()

    @cached
    def failed(self) -> np.ndarray:
        return self.has(fields.TOO_FEW_ROWS | fields.INVALID_DATA)

    @cached
    def count(self) -> np.ndarray:
        return self.tables.nobs

    @derived
    def nobs(self) -> np.ndarray:
        return self.count.astype(np.int64)

    @cached
    def effective_nobs(self) -> np.ndarray:
        return self.count

    @cached
    def rank(self) -> np.ndarray:
        return self.tables.rank

    @derived
    def fitted_rank(self) -> np.ndarray:
        """With any absorbed effects."""
        return self.rank + self.absorbed if "absorbed" in self.tables.outputs else self.rank

    @cached
    def df_resid(self) -> np.ndarray:
        if self.tables.rows is not None:  # which saves a pass over a million summaries
            df = self.tables.rows - len(self.description.terms)
            # One number with a stride of 0, as from np.broadcast_to, which is slower to call.
            return np.ndarray(len(self.tables), float, np.array([df], float), 0, (0,))
        df = self.count - self.rank
        if self.tables.seen & (fields.TOO_FEW_ROWS | fields.INVALID_DATA):
            df[self.failed] = np.nan
        return df

    @cached
    def error_scale(self) -> np.ndarray:
        return residual_scale(self.runner(), self.tables)

    @derived
    def _in_powers(self) -> Any:
        return models.unit_contrasts(
            self.runner(), self.tables, self.error_scale, ["estimate", "stderr"]
        )

    def _per_term(self, table: np.ndarray, field: str) -> np.ndarray:
        if self.tables.power_basis is not None:
            table = np.where(np.isnan(self.tables.coef), np.nan, getattr(self._in_powers, field))
        return self._reported(table)

    @cached
    def coef(self) -> np.ndarray:
        return self._per_term(self.tables.coef, "estimate")

    @cached
    def stderr(self) -> np.ndarray:
        return self._per_term(self.tables.stderr, "stderr")

    def perfect_fits(self) -> tuple[np.ndarray, Tables, np.ndarray]:
        """Their numbers, their tables, and the size of their residuals' rounding noise."""
        fits = np.flatnonzero(self.has(fields.PERFECT_FIT))
        tables = self.tables.take(fits)
        return fits, tables, -tables.residual_norm

    @derived
    def estimable(self) -> np.ndarray:
        return ~(np.isnan(self.coef) | self._unidentified)

    @derived
    def cov(self) -> np.ndarray:
        terms = self.coef.shape[1]
        tests = models.unit_contrasts(self.runner(), self.tables, self.error_scale, ["covariance"])
        cov = tests.covariance.reshape(len(self.tables), terms, terms)
        unknown = np.isnan(self.stderr)
        if unknown.any():
            cov[unknown[:, :, None] | unknown[:, None, :]] = np.nan
        return cov

    @derived
    def residual_norm(self) -> np.ndarray:
        return np.maximum(self.tables.residual_norm, 0)

    @cached
    def explained_norm(self) -> np.ndarray:
        return self.tables.explained_norm

    @derived
    def total_norm(self) -> np.ndarray:
        return self.runner().rowwise(np.hypot, self.residual_norm, self.explained_norm)

    @derived
    def rss(self) -> np.ndarray:
        return self.residual_norm**2

    @cached
    def scale(self) -> np.ndarray:
        return self.error_scale

    @cached
    def sigma(self) -> np.ndarray:
        return self.error_scale

    @derived
    def r2(self) -> np.ndarray:
        return (self.explained_norm / self.total_norm) ** 2

    @derived
    def r2_adj(self) -> np.ndarray:
        if "r2" in self.tables.outputs:
            unexplained = 1 - self.r2
        else:
            unexplained = (self.residual_norm / self.total_norm) ** 2  # which does not cancel
        centred = self.has(fields.CENTRED) | ("absorbed" in self.tables.outputs)
        adjusted = 1 - (self.effective_nobs - centred) / self.df_resid * unexplained
        return np.where(self.df_resid > 0, adjusted, np.nan)

    @derived
    def df_model(self) -> np.ndarray:
        centred = self.has(fields.CENTRED)
        return np.where(self.rank > centred, self.rank - centred, np.nan)

    @derived
    def loglik(self) -> np.ndarray:
        """Of normal errors: −n/2·(log(2π·RSS / n) + 1) + ½·Σ log w."""
        count = self.count
        value = -count * (np.log(self.residual_norm) + 0.5 * (np.log(2 * math.pi / count) + 1))
        return np.where(self.error_scale >= 0, value + 0.5 * self.tables.log_weights, np.nan)

    @derived
    def parameters(self) -> np.ndarray:
        """As the information criteria count them."""
        return self.fitted_rank

    @derived
    def aic(self) -> np.ndarray:
        return 2 * self.parameters - 2 * self.loglik

    @derived
    def bic(self) -> np.ndarray:
        return np.log(self.count) * self.parameters - 2 * self.loglik

    @derived
    def column_norms(self) -> np.ndarray:
        """About the mean if the terms span a constant, and otherwise about zero."""
        return collinearity.column_norms(self.runner(), self.tables)

    @derived
    def vif(self) -> np.ndarray:
        """1 / (1 − R²) of each column on the others: (XᵀWX)⁻¹ⱼⱼ times its sum of squares."""
        unit = np.ones(len(self.tables))
        errors = models.unit_contrasts(
            self.runner(), self.tables, unit, ["stderr"], robust=False
        ).stderr
        return np.where(np.isnan(self.coef), np.nan, (errors * self.column_norms) ** 2)

    @derived
    def standardized_coef(self) -> np.ndarray:
        return self.coef * (self.column_norms / self.total_norm[:, None])

    @derived
    def condition_number(self) -> np.ndarray:
        return collinearity.condition_numbers(self.runner(), self.tables)
