"""What differs from a plain curve once a set is fitted."""

from typing import Any, cast

import numpy as np

from ...._engine.data import Block, Data
from ...._engine.machine import check_memory
from ...._engine.tables import Tables, allocate, packed
from ...._inputs.keys.by import key_name
from ...._inputs.keys.effects import Effect, Given
from ...._kernels.batch.results import FAILED, NEVER, NOT_CONVERGED, SEPARATED, STATUS_BITS
from ...._results.rows.effects import match_levels
from ...._results.rows.indices import Index, Summand
from ...._results.rows.new_rows import NewRows
from ...._results.rows.positions import recall_argument
from ...._results.statistics import cached, derived
from ...._warnings import warn
from ..inversion import EXTENT
from ..limits import INFINITE
from ..results import CurvePredictor, CurveStatistics
from .coding import GROUPS, SharedCoding
from .fitting import CURVE_EXTENTS, CURVE_INFINITE, CURVE_STATUS, curve_cells
from .optima import lower_root


class SharedStatistics(CurveStatistics):
    @property
    def _coding(self) -> SharedCoding:
        return cast(SharedCoding, self.description.coding)

    @property
    def term_bounds(self) -> np.ndarray:
        return self._coding.bounds[:, self._coding.parameter_of_terms()]

    @cached
    def curve_status(self) -> np.ndarray:
        """A set's failure is all its curves'."""
        own = np.nan_to_num(self.tables.outputs[CURVE_STATUS]).astype(np.uint16)
        whole = self.status[:, None] & (FAILED | NOT_CONVERGED)
        return np.where(own & FAILED | (whole == 0), own, whole).astype(np.uint16)

    def _of_own_terms(self, chosen: np.ndarray) -> np.ndarray:
        """From a mask of (fits, groups, own parameters) to one of (fits, terms)."""
        coding = self._coding
        mask = np.zeros(self.tables.coef.shape, bool)
        mask[:, coding.places()[:, coding.own]] = chosen
        return mask

    @cached
    def coef(self) -> np.ndarray:
        """The tables keep the last values of those that are NaN here, with which to predict."""
        outputs = self.tables.outputs
        infinite = outputs[CURVE_INFINITE][..., None] == self._coding.own
        undetermined = (outputs[CURVE_STATUS] == NOT_CONVERGED) & ~self.has(NOT_CONVERGED)[:, None]
        return np.where(
            self._of_own_terms(infinite | undetermined[..., None]), np.nan, self.tables.coef
        )

    @cached
    def stderr(self) -> np.ndarray:
        return self.tables.stderr

    @cached
    def estimable(self) -> np.ndarray:
        return ~np.isnan(self.coef)

    def as_fitted(self, rows: NewRows) -> Data:
        groups = groups_of(rows)
        return rows.data.adding({GROUPS: groups}).without_rows(groups.missing())

    def profile(self, level: float, X: Any, y: Any, **rows: Any) -> np.ndarray:
        raise ValueError(
            "Curves with groups= have no method='profile'. Their default intervals follow the "
            "profiles already; leave method= out."
        )

    @derived
    def cov(self) -> np.ndarray:
        """By BLAS, since a plate has a thousand terms."""
        count, terms = self.coef.shape
        check_memory(24 * count * terms**2, f"The covariances of {count:,} fits")
        unknown = np.isnan(self.stderr)
        root = np.where(unknown[:, None], 0, self.tables.inverse_factors()[:, 1:, 1:])
        root *= self.error_scale[:, None, None]
        return np.where(unknown[:, None] | unknown[..., None], np.nan, root.mT @ root)

    @derived
    def curves(self) -> CurveStatistics:
        """Each group's curve as a plain fit without profiles, with the groups running fastest."""
        coding = self._coding
        outputs = self.tables.outputs
        count = len(self.tables) * coding.groups
        size = len(coding.names)
        places = coding.places()
        cells, indices = curve_cells(self.tables.regressors, places[:, coding.order])
        root = np.zeros((count, size, size))
        root[:, *indices] = self.tables.results.factors[:, cells].reshape(count, cells.shape[1])
        root = root[..., np.argsort(coding.order)]
        unknown = (root == NEVER).any(axis=1)
        inverse = lower_root(np.nan_to_num(root), root.any(axis=1) & ~unknown)
        inverse += NEVER * np.eye(size) * unknown[:, None]

        status = self.curve_status.ravel()
        scale = np.repeat(self.error_scale, coding.groups)
        own = {
            "error_scale": np.where(status & (FAILED | NOT_CONVERGED), np.nan, scale),
            "df_test": np.repeat(self.df_test, coding.groups),
            EXTENT: outputs[CURVE_EXTENTS].reshape(count, 2),
            INFINITE: outputs[CURVE_INFINITE].ravel(),
        }
        tables = Tables(allocate(count, size, False, False), own)
        tables.coef[:] = self.tables.coef[:, places].reshape(count, size)
        tables.coef[status & FAILED != 0] = np.nan
        tables.stderr[:] = self.stderr[:, places].reshape(count, size)
        tables.results.summary[:] = tables.results.factors[:, :size] = 0
        tables.results.factors[:, size:] = packed(inverse, False)
        tables.flags[:] = status & STATUS_BITS
        description = self.description.replace(
            shape=(count,), labels=[], terms=coding.names, coding=coding.of_one_curve()
        )
        return CurveStatistics(tables, description, self.threads)


def groups_of(rows: NewRows) -> Block:
    """Each row's place among the fit's groups, or NaN."""
    description = rows.statistics.description
    source = rows.source
    assert source is not None
    keys = recall_argument(description, source, GROUPS, rows.own.get(GROUPS), True)
    levels = Effect([cast(SharedCoding, description.coding).levels], ())
    given = Given([(key_name(keys, keys), keys)], [])
    runner = rows.statistics.runner()
    return Block(match_levels(runner, source, levels, given, rows.shapes, GROUPS))


class SharedPredictor(CurvePredictor):
    """Each row is predicted by its group's curve."""

    def __init__(self, rows: NewRows) -> None:
        super().__init__(rows)
        self._coding = cast(SharedCoding, self.statistics.description.coding)
        self._groups = rows.as_given(groups_of(rows))
        if unseen := np.count_nonzero(np.isnan(self._groups)):
            warn(f"{unseen:,} rows have a group that the fit has not seen. Their results are NaN.")

    def _per_row(self, per_curve: np.ndarray) -> np.ndarray:
        fits = self.rows.fits()
        curves = np.where(fits < 0, np.nan, fits * self._coding.groups + self._groups)
        return np.append(per_curve, np.nan)[np.nan_to_num(curves, nan=-1).astype(np.int64)]

    @np.errstate(all="ignore")
    def evaluate(self, wanted: list[str], interval: Any = None) -> dict[str, np.ndarray]:
        curves = self.statistics.curves
        model = self._coding.prepared()
        x = [column.values for column in self.design()]
        coef = list(map(self._per_row, curves.tables.coef.T))
        if interval is None:
            return {"fitted": model.evaluate(x, coef)}
        value, *slopes = model.linearise(curves.runner(), [*x, *coef])
        inverse = np.moveaxis(curves.tables.inverse_factors()[:, 1:, 1:], 0, -1)
        leverage = sum(
            sum(
                self._per_row(cell) * slope
                for cell, slope in zip(row[: j + 1], slopes, strict=False)
            )
            ** 2
            for j, row in enumerate(inverse)
        )
        has_tangent = ~curves.has(SEPARATED | NOT_CONVERGED)
        leverage = leverage + self._per_row(np.where(has_tangent, 0, np.nan)) + 0 * value
        scale, critical, is_new = interval
        weights = self.rows.data.weights
        noise = 1.0 if weights is None else 1 / self.rows.as_given(weights)
        stderr = self.rows.per_row(scale) * np.sqrt(leverage + (noise if is_new else 0))
        margin = stderr * self.rows.per_row(critical)
        bounds = {"lower": value - margin, "upper": value + margin}
        return bounds | {"fitted": value, "stderr": stderr, "leverage": leverage}

    def indices(self) -> list[Index]:
        coding = self._coding
        check_memory(8 * self._groups.size * coding.groups, "These rows, for each group,")
        marks = [
            np.where(np.isnan(self._groups), np.nan, self._groups == g)
            for g in range(coding.groups)
        ]
        parameters = [
            list(map(Summand, marks, terms)) if is_own else [Summand(term=terms[0])]
            for is_own, terms in zip(coding.is_own, coding.places().T.tolist(), strict=True)
        ]
        return [[x] for x in self.design()] + parameters
