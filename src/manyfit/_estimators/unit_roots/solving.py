"""From a call's arguments to the kernels' models, and from their outcomes to tables."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..._checks import check_choice, is_count
from ..._engine.data import Data
from ..._engine.machine import check_memory
from ..._engine.runner import Runner
from ..._engine.solving.iteration import for_each_resident
from ..._engine.tables import Tables, without_factors
from ..._inputs.sample import Sample
from ..._kernels.batch.results import INVALID_DATA, TOO_FEW_ROWS
from ..._kernels.series.channels import FIRST_DATA_CHANNEL
from ..._kernels.series.lag_fit import LagModel
from ..series.models import CRITERIA, TRENDS, LagColumn, lag_model
from .dickey_fuller import test_unit_roots
from .engle_granger import Models, Relations, test_cointegration
from .kpss import test_stationarity
from .nulls import Null, calibrated_pvalues
from .steps import AUTOMATIC, NO_CRITERION, Outcomes, Search
from .textbook import textbook_pvalues

_EFFORT = 12  # of a test, beside one least-squares fit of the same rows
_BYTES_OF_A_TEST = 104  # without its coefficients
_MOST_LAGS = 1 << 40  # more than any series has rows, and few enough for a kernel's integers


class Plan(NamedTuple):
    """The test that a call asks for."""

    null: Null
    search: Search


def read_rule(test: str, lags: Any, select: Any) -> str:
    """How the lags are chosen, as `Null` names it."""
    if lags is not None and not is_count(lags, 0):
        raise ValueError(
            f"lags is {lags!r:.60}; pass a whole number, 0 or more, or None to have it chosen."
        )
    if test == "kpss":
        if select is not None:
            raise ValueError("KPSS has no criterion to select=. Without lags=, it finds its own.")
        return "automatic" if lags is None else "fixed"
    if select is not None:
        return check_choice(select, "select", CRITERIA)
    return "aic" if lags is None else "fixed"


def make_plan(null: Null, lags: int | None, sample: Sample) -> Plan:
    search = Search(
        AUTOMATIC if lags is None else min(int(lags), _MOST_LAGS),
        CRITERIA.get(null.rule, NO_CRITERION),
        len(TRENDS[null.trend]) + null.regressors,
        sample.options.calibrated,
    )
    return Plan(null, search)


def _changes_model(search: Search, data: Data, trend: str, level: int) -> LagModel:
    """Dickey and Fuller's, for the channel `level`. The next one holds its changes."""
    longest = int(data.lengths().max(initial=0))
    lags = math.ceil(12 * (longest / 100) ** 0.25) if search.lags == AUTOMATIC else search.lags
    lags = min(lags, longest // 2)  # which leave too few rows already
    changes = [LagColumn(level + 1, lag, lag) for lag in range(1, lags + 1)]
    return lag_model([*TRENDS[trend], LagColumn(level, 1), *changes], [level + 1])


def _new_outcomes(count: int, terms: int) -> Outcomes:
    """`terms` counts an intercept as it does any other."""
    check_memory(count * (_BYTES_OF_A_TEST + 16 * terms), f"The results of {count:,} tests")
    return Outcomes(np.empty(count, np.int32), *(np.empty(count) for _ in Outcomes._fields[1:]))


def _pvalues(runner: Runner, plan: Plan, found: Outcomes) -> np.ndarray:
    if not plan.search.calibrated:
        return runner.rowwise(lambda stat: textbook_pvalues(plan.null, stat), found.stat)
    return runner.rowwise(
        lambda *own: calibrated_pvalues(plan.null, *own), found.stat, found.free, found.most
    )


def _fill(tables: Tables, sample: Sample, plan: Plan, found: Outcomes, invalid: Any) -> Tables:
    """`invalid` marks the fits whose times are at fault."""
    tables.outputs["stat"] = found.stat
    tables.outputs["pvalue"] = _pvalues(sample.runner, plan, found)
    tables.outputs["lags"] = found.lags.astype(np.int64)
    tables.stderr[:] = tables.results.summary[:] = np.nan
    tables.nobs[:] = found.nobs
    tables.flags[:] = found.flags
    tables.set_rank(found.rank)
    tables.seen = int(np.bitwise_or.reduce(found.flags))
    if sample.options.min_obs is not None:
        short = (found.nobs < sample.options.min_obs) & ~tables.has(INVALID_DATA)
        tables.fail(short, TOO_FEW_ROWS)
    tables.fail(np.asarray(invalid), INVALID_DATA)
    return tables


def solve_unit_roots(sample: Sample, plan: Plan, invalid: np.ndarray) -> Tables:
    data = sample.data
    trend = plan.null.trend
    if plan.null.test == "kpss":
        kernel = test_stationarity
        model = lag_model(TRENDS[trend], [FIRST_DATA_CHANNEL])
    else:
        kernel = test_unit_roots
        model = _changes_model(plan.search, data, trend, FIRST_DATA_CHANNEL)
    found = _new_outcomes(data.count, 0)
    arguments = model, plan.search, found
    for_each_resident(sample.runner, data, kernel, *arguments, effort=_EFFORT, spreads=False)
    return _fill(without_factors(data.count, 0, False), sample, plan, found, invalid)


class CointegrationTests:
    """Room for so many tests, which batches of series like `data` fill."""

    def __init__(self, plan: Plan, data: Data, count: int) -> None:
        null = plan.null
        response = FIRST_DATA_CHANNEL + null.regressors
        regressors = [*TRENDS[null.trend], *map(LagColumn, range(FIRST_DATA_CHANNEL, response))]
        intercept = null.trend != "n"
        self._plan = plan
        self._models = Models(
            lag_model(regressors, [response]), _changes_model(plan.search, data, "n", response + 1)
        )
        self._found = _new_outcomes(count, len(regressors))
        self._tables = without_factors(count, len(regressors) - intercept, intercept)
        self._relations = Relations(self._tables.coef, np.empty(count))

    def run(self, runner: Runner, data: Data, first: int = 0) -> None:
        """The batch's results go in the rows from `first` on."""
        found = Outcomes(*(column[first:] for column in self._found))
        relations = Relations(*(column[first:] for column in self._relations))
        arguments = self._models, self._plan.search, found, relations
        for_each_resident(
            runner, data, test_cointegration, *arguments, effort=_EFFORT, spreads=False
        )

    def close(self, sample: Sample, invalid: Any = False) -> Tables:
        self._tables.outputs["half_life"] = self._relations.half_life
        return _fill(self._tables, sample, self._plan, self._found, invalid)
