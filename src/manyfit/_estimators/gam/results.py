"""What differs from a linear model once an additive model is fitted."""

import dataclasses
import functools
from typing import Any

import numpy as np

from ..._engine.data import Block
from ..._engine.tables import Tables
from ..._kernels.batch.results import SEPARATED
from ..._kernels.math.families import Family
from ..._results.description import Description
from ..._results.rows.indices import Index, Summand
from ..._results.rows.prediction import Predictor
from ..._results.saving.schema import expect_array
from ..._results.statistics import Statistics, cached, derived
from ..families.names import canonical_family
from ..families.prediction import FamilyPredictor
from .crowding import knots_width
from .curve_tests import Hypothesis, test_stages
from .design import basis_columns, for_each_curve, keep_own_levels, move_knots
from .layout import Layout
from .linear_terms import with_infinite_directions
from .nulls import Null
from .textbook_tests import test_as_mgcv
from .working_model import in_chunks


class AdditiveStatistics(Statistics):
    """The splines' coefficients are shrunk, so they have no tests of their own."""

    def __init__(
        self, tables: Tables, description: Description, threads: int | None = None
    ) -> None:
        """Kernels trust the sizes and the knots, which may come from a file."""
        super().__init__(tables, description, threads)
        self.layout = layout = Layout.of_settings(description.settings, description.terms)
        if len(layout.sizes) != (description.inputs or 1):
            raise ValueError("This fit is damaged: its smooths do not match its columns.")
        if "knots" in tables.outputs:
            width = sum(knots_width(smooth.size) for smooth in layout.smooths)
            expect_array(tables.outputs["knots"], (len(tables), width))

    @cached
    def family(self) -> Family:  # type: ignore[override]
        return canonical_family(self.description.settings)

    @cached
    def _smooth(self) -> np.ndarray:
        return self.layout.owners >= 0

    def shown_terms(self) -> np.ndarray:
        return np.flatnonzero(~self._smooth)

    def own_tables(self) -> list[list[list]]:
        """Each curve's degrees of freedom and p-value, in place of its basis."""
        columns = {"smooth": [curve.name for curve in self.layout.curves], "df": self.df_smooths[0]}
        if "information" in self.tables.outputs and self.layout.curves:
            columns["pvalue"] = self.tests_of_curves[-1, 0]
        return [[list(columns), *map(list, zip(*columns.values(), strict=True))]]

    def test_curves(self, hypothesis: Hypothesis) -> np.ndarray:
        """The gain in fit, F, its two degrees of freedom and the p-value, as (5, fits).

        The textbook's hypothesis must be that terms are zero.
        """
        gaussian = self.family.free
        if self.description.tests == "calibrated":
            runner = self.runner().within_task(False)
            test = functools.partial(test_stages, runner, self.layout, hypothesis, gaussian)
        else:
            zeros = [np.flatnonzero(null.ties(self.layout) < 0) for null in hypothesis.nulls]
            terms = [*hypothesis.linear, *np.concatenate(zeros).tolist()]
            has_lines = bool((self.layout.blocks[terms] < 0).any())
            test = functools.partial(test_as_mgcv, terms, has_lines, gaussian)
        return in_chunks(self, test)

    @cached
    def tests_of_curves(self) -> np.ndarray:
        """`test_curves` of each one being zero, on a last axis."""
        nulls = map(Null.without, self.layout.curves)
        return np.stack([self.test_curves(Hypothesis([null])) for null in nulls], axis=-1)

    @derived
    def df_test(self) -> np.ndarray:
        """The textbook's are the residuals' ν. But e degrees of freedom that the smooths chose
        from the noise lower its variance by about ν / (ν + e), and Satterthwaite's rule takes the
        square of such a factor.
        """
        df = df_resid = self.df_resid
        if self.description.tests == "calibrated":
            lines = np.minimum(self.df_smooths, [own.smooth.has_line for own in self.layout.curves])
            chosen = np.sum(self.df_smooths - lines, axis=1)
            df = df_resid * (df_resid / (df_resid + chosen)) ** 2
        return df if self.family.free else np.where(np.isnan(df), np.nan, np.inf)

    @cached
    def loglik(self) -> np.ndarray:
        """The solver's output takes its place, but in a fit that was saved without one."""
        return np.full(len(self.tables), np.nan)

    @cached
    def parameters(self) -> np.ndarray:
        return self.df_effective

    @derived
    def stderr(self) -> np.ndarray:
        return np.where(self._smooth, np.nan, self._reported(self.tables.stderr))

    @cached
    def _unidentified(self) -> np.ndarray:
        """The tables keep a huge value for an infinite term, with which to predict."""
        return super()._unidentified | (self.tables.outputs.get("infinite", 0) > 0)

    @cached
    def tested_tables(self) -> Tables:  # type: ignore[override]
        if not self.tables.seen & SEPARATED:
            return self.tables
        return with_infinite_directions(self.tables)

    def is_shrunk(self, terms: np.ndarray | list[int]) -> bool:
        return bool(self._smooth[terms].any())


class SmoothPredictor(FamilyPredictor):
    statistics: AdditiveStatistics

    @np.errstate(all="ignore")
    def _curves(self, with_slopes: bool) -> tuple[np.ndarray, Any]:
        """The centred design and, if wanted, its slopes; as (*batch, rows, *responses, columns).

        Each level's curve is still in all the rows.
        """
        rows = self.rows
        statistics = self.statistics
        layout = statistics.layout
        columns = [x.values for x in self.design()]
        ranges = rows.per_row(statistics.ranges)
        basis = basis_columns(layout, columns, ranges)
        slopes = basis_columns(layout, columns, ranges, slopes=True) if with_slopes else None
        if (knots := statistics.tables.outputs.get("knots")) is not None and len(knots):
            fits = np.nan_to_num(rows.per_row(np.arange(float(len(knots))))).astype(np.int64)
            move_knots(basis, layout, fits, knots, slopes)
        design = for_each_curve(layout, basis)
        design -= rows.per_row(statistics.centres)
        return design, None if slopes is None else for_each_curve(layout, slopes)

    @np.errstate(all="ignore")
    def _keep_own_levels(self, design: np.ndarray) -> np.ndarray:
        keep_own_levels(self.statistics.layout, design, [x.values for x in self.design()])
        return design

    def evaluate(self, wanted: list[str], interval: Any = None) -> dict[str, np.ndarray]:
        design = self._keep_own_levels(self._curves(False)[0])
        block = Block(np.moveaxis(design, len(self.rows.shapes.batch), -2))
        rows = dataclasses.replace(self.rows, data=self.rows.data.replace(regressors=[block]))
        return Predictor(rows).evaluate(wanted, interval)

    def _slopes_by_levels(self, design: np.ndarray) -> Index:
        """Summands of zero, which say that a curve's terms depend on what picks its level.

        A number that does so has a slope too, as between its 0 and its 1.
        """
        variables = self.design()
        source = self.rows.source
        coding = source.coding if source else None
        factors = {own.text for own in getattr(coding, "factors", ()) if own.levels is not None}
        found = []
        for _, smooth, level, terms in self.statistics.layout.curves:
            weights = smooth.decoding[level][1:] if smooth.levels else ()
            columns = [variables[k].column for k in smooth.by]
            for column, weight in zip(columns, weights, strict=True):
                if not weight:
                    continue
                for term in terms:
                    slope = 0.0 if smooth.factor in factors else weight * design[..., term - 1]
                    found.append(Summand(0.0, term, column, slope))
        return found

    def indices(self) -> list[Index]:
        design, slopes = self._curves(True)
        by_levels = self._slopes_by_levels(design)
        self._keep_own_levels(design)
        self._keep_own_levels(slopes)
        variables = self.design()
        columns = [
            variables[k]._replace(values=design[..., j], slope=slopes[..., j])
            for j, k in enumerate(self.statistics.layout.columns)
        ]
        return [self.linear_index(columns, True) + by_levels + self.offset()]
