"""Segmented regression: y = a + b·x + Σₖ cₖ·max(x − τₖ, 0), by an exact search (Hudson, 1966)."""

import math
from typing import Any, Literal, Unpack

import numpy as np

from ..._checks import is_count
from ..._engine.data import Data
from ..._engine.pvalues import tails
from ..._engine.runner import Runner
from ..._engine.solving.iteration import OutputTable, for_each_resident
from ..._engine.tables import Tables, allocate
from ..._inputs.containers.dates import as_dates, units_in_a_day
from ..._inputs.containers.source import INTERCEPT
from ..._inputs.options import Keywords, Options
from ..._inputs.parsing import read_sample
from ..._jit.lanes import WIDTH
from ..._kernels.batch.results import NOT_CONVERGED
from ..._pipelines.dispatch import estimator
from ..._results.finish import finish
from ..._results.fit import Fit, Statistic
from ..._results.rows.indices import Index
from ..._results.rows.prediction import LinearisedPredictor
from ..._results.statistics import Statistics, derived
from ..._spec import ERRORS, NEW_ROW, PREDICTS, SQUARES, Output, Spec
from ..._types import Design, Values
from ..arguments import require_one_regressor
from ..common import run
from ..serial import is_estimated
from .kernel import STATISTICS, fit_segments
from .limits import LEVEL
from .serial import allow_for_correlation

_MOST_CANDIDATES = 3e10  # over all fits: some minutes' work
_RULED_OUT = 20  # the bounds leave about one candidate in so many where they do worst, on steps
_MOST_BREAKS = 20


_BREAKS = slice(3, None, 2)  # among the terms


class _BreakStatistics(Statistics):
    @property
    def _has_dates(self) -> bool:
        return any(self.description.memory.get("dates", {}).values())

    def as_given(self, x: np.ndarray) -> np.ndarray:
        """As dates, to the second, if x was."""
        return as_dates(x, self.description.coding.time_unit) if self._has_dates else x

    def as_shown(self, term: int, value: float) -> Any:
        is_break = term in range(len(self.description.terms))[_BREAKS]
        if not (is_break and self._has_dates and np.isfinite(value)):
            return value
        is_coarse = np.fmin.reduce(self.stderr[:, term]) > units_in_a_day(
            self.description.coding.time_unit
        )
        return self.as_given(np.array(value)).astype("M8[D]" if is_coarse else "M8[s]")[()]

    @derived
    def pvalue_break(self) -> np.ndarray:
        """Hotelling's (1939) tube: the chance that noise comes so near to some hinge.

        Beside the line, the hinges trace an arc on a sphere. With r the share of the line's squares
        that the best break leaves, p = P(|t| ≥ √(df·(1/r − 1))) + arc/π · r^((df − 1)/2).
        """
        df = np.where(self.count > 4, self.tables.outputs.get("df_break", self.count - 3), np.nan)
        r = self.one_break
        at_one_place = tails(self.runner(), np.sqrt(df * np.maximum(1 / r - 1, 0)), df)
        return np.minimum(at_one_place + self.arc / np.pi * r ** ((df - 1) / 2), 1)

    @np.errstate(all="ignore")
    def bounds(self, level: float) -> np.ndarray:
        """Wald's, widened to hold the profile likelihood's where a break is faint. A fit holds no
        rows, so it keeps those at one level, and stretches them to any other.
        """
        bounds = super().bounds(level)
        if "lowest" in self.tables.outputs:
            stretch = (self.critical(level) / self.critical(LEVEL))[:, None]
            np.fmin(bounds[0], self.coef + stretch * (self.lowest - self.coef), out=bounds[0])
            np.fmax(bounds[1], self.coef + stretch * (self.highest - self.coef), out=bounds[1])
        return bounds


class _Hinges(LinearisedPredictor):
    has_delta_method = False  # the slope at a row jumps as a break passes it

    def indices(self) -> list[Index]:
        (x,) = self.design()
        coef = np.moveaxis(self.rows.per_row(self.statistics.coef), -1, 0)
        slope = coef[1]
        for change, place in zip(coef[2::2], coef[3::2], strict=True):
            slope = slope + change * np.heaviside(x.values - place, 0.5)
        return [self.tangent([slope])]

    @np.errstate(all="ignore")
    def linearise(self, derivatives: bool) -> tuple[np.ndarray, list]:
        rows = self.rows
        x = rows.as_given(rows.data.regressors[0])
        coef = np.moveaxis(rows.per_row(self.statistics.coef), -1, 0)
        tables = self.statistics.tables
        level = rows.per_row(tables.level)
        origin = rows.per_row(tables.origins()[:, 0])
        value = level + coef[1] * (x - origin)
        columns = [x]
        for change, place in zip(coef[2::2], coef[3::2], strict=True):
            hinge = np.maximum(x - place, 0)
            columns += [hinge, -change * (hinge > 0)]
            value = value + change * hinge
        return value, columns


class SegmentedFit(Fit):
    """What `mf.segmented` returns."""

    pvalue_break = Statistic("The test of a straight line, allowing for the search.")
    rho = Statistic("The correlation of errors one step apart, if it was estimated.")

    @property
    def breaks(self) -> np.ndarray:
        """The places of the breaks, as (*shape, breaks). They are dates if x was."""
        return self._statistics.as_given(self.coef[..., _BREAKS])


SPEC = Spec(
    "segmented",
    "Segmented regression",
    PREDICTS | ERRORS | SQUARES | {NEW_ROW},
    (
        Output("pvalue_break", public=True, headline=True),
        Output("one_break"),
        Output("arc"),
        Output("df_break"),
        Output("rho", public=True),
        Output("lowest", per="term", absent=np.nan),
        Output("highest", per="term", absent=np.nan),
    ),
    without=("intercept", "cov"),
    vector=True,
    derives=_BreakStatistics,
    predictor=_Hinges,
    returns=SegmentedFit,
)


def _most_candidates(data: Data, breaks: int) -> int:
    """Of any one fit. Raises if the search of all would take too long."""
    lengths, counts = np.unique(data.lengths(), return_counts=True)
    ruled_out = _RULED_OUT if breaks > 2 else 1
    candidates = [math.comb(2 * int(length), breaks) // ruled_out for length in lengths]
    fits = [max(int(count), WIDTH) for count in counts]  # empty lanes take as long as full ones
    if sum(k * each for k, each in zip(fits, candidates, strict=True)) > _MOST_CANDIDATES:
        raise ValueError(
            f"{breaks} breaks among {lengths[-1]:,} rows are too many to search, for "
            f"{data.count:,} fits. Use fewer, or average the rows in bins and pass their counts as "
            "weights."
        )
    return max(candidates, default=0)


def _solve(runner: Runner, data: Data, breaks: int) -> Tables:
    effort = 10 + 2 * _most_candidates(data, breaks) / max(data.rows, 1)
    results = allocate(data.count, 1 + 2 * breaks, True, False)
    output_table = OutputTable(SPEC, [*STATISTICS, "lowest", "highest"], Tables(results, {}))
    seen = for_each_resident(
        runner, data, fit_segments, results, output_table.values, effort=effort, spreads=False
    )
    tables = output_table.close(seen)
    tables.fail(tables.has(NOT_CONVERGED), NOT_CONVERGED)
    return tables


@estimator(SPEC)
def segmented(
    x: Design,
    y: Values | None = None,
    breaks: int = 1,
    *,
    ar1: Literal["estimate"] | None = None,
    **options: Unpack[Keywords],
) -> SegmentedFit:
    """Straight lines that join at the breaks with the least squares of all.

    The model is y = intercept + slope·x + Σₖ changeₖ·max(x − breakₖ, 0).

    Parameters
    ----------
    x : (*batch, n) array or column, in any order; or a formula of one regressor
    y : (*batch, n, *responses) array
        After a formula, the frame.
    breaks : int
        Their number, from 1 to 20. The work grows at worst as the rows to this power, as it
        does if the data have fewer breaks.
    ar1 : "estimate", optional
        Allow for errors that have the correlation ρᵈ when they are d steps of x apart, as in `gls`.
        The lines stay as they are, and the test and the intervals allow for the error of `rho`
        too. A fit in which two rows share an x is `INVALID_DATA`.
    **options
        Those of `ols`, without `intercept` and `cov`.

    Returns
    -------
    SegmentedFit
        Its terms are "intercept", "slope", and then "change1", "break1" and so on. Their errors
        suppose that the breaks are real, so the terms have no p-values; `conf_int` also allows for
        every other place that a faint break could have. `pvalue_break` tests one line against the
        best single break. If too few rows lie beside a break to place it, the fit is
        `COV_UNDEFINED`.

    References
    ----------
    Hudson (1966). Fitting segmented curves whose join points have to be estimated. Journal of the
    American Statistical Association 61, 1097–1129.

    Hotelling (1939). Tubes and spheres in n-spaces, and a class of statistical problems. American
    Journal of Mathematics 61.

    Examples
    --------
    >>> mf.segmented([0, 1, 2, 3, 4, 5], [1, 1.1, 0.9, 2, 4.1, 6]).coef.round(2)
    array([ 1.05, -0.05,  2.05,  2.45])
    """
    if not is_count(breaks, 1) or breaks > _MOST_BREAKS:
        raise ValueError(f"breaks is {breaks!r}; pass their number, from 1 to {_MOST_BREAKS}.")
    is_serial = is_estimated(ar1)
    sample = read_sample(x, y, Options.of(SPEC, options))
    require_one_regressor(sample, with_intercept=True)
    terms = [f"{name}{k + 1}" for k in range(breaks) for name in ("change", "break")]

    def solve(data: Data, _: Any) -> Tables:
        tables = _solve(sample.runner, data, int(breaks))
        if is_serial:
            first = tables if breaks == 1 else _solve(sample.runner, data, 1)
            allow_for_correlation(sample, data, tables, first)
        return tables

    settings: dict[str, Any] = {"ar1": ar1} if is_serial else {}
    return finish(sample, run(sample, solve), (INTERCEPT, "slope", *terms), **settings)
