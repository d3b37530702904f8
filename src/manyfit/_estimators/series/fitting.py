"""The steps that `autoregression` and `var` share, from their series to their fit."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._checks import check_choice
from ..._engine.data import Data
from ..._engine.machine import check_memory
from ..._engine.solving.iteration import for_each_resident
from ..._engine.tables import Tables, allocate
from ..._inputs.sample import Sample
from ..._kernels.batch.results import FAILED, INVALID_DATA, TOO_FEW_ROWS
from ..._results.finish import finish
from ..._spec import Output
from .backtests import HELD_OUT
from .clocks import CLOCK_OUTPUTS, read_clocks
from .ends import FIRST, LAST, SETTLED
from .fit_kernel import Findings, Method, fit_series
from .last_values import guess_gaps
from .models import CRITERIA
from .persistence import FIRST_MODE
from .pooled import OWN_FIT
from .reading import SeriesSample
from .skipped import keep_regressors
from .terms import Layout

OUTPUTS = (
    Output("lags", public=True, whole=True),
    Output("recent", per="any"),  # the last values, as (lag, series)
    Output("guesses", per="any"),  # of the gaps among those, as in `last_values.py`
    Output("error_root", per="any"),  # a square C, with CᵀC the errors' covariance
    Output("modes", per="any"),  # as in `persistence.py`
    Output("skipped_rows", per="ragged"),  # X after the last value, as in `skipped.py`
    Output(OWN_FIT, per="any"),
    *CLOCK_OUTPUTS,
)


def read_criterion(select: Any) -> int:
    return 0 if select is None else CRITERIA[check_choice(select, "select", CRITERIA)]


def _first_response_once(data: Data) -> Data:
    """Joint responses are all named columns, and the first is the response as well."""
    return data.using(*list(data.named)[1:])


def _solve(sample: Sample, layout: Layout, criterion: int) -> tuple[Tables, np.ndarray]:
    """The tables, and each fit's `ends`."""
    data = _first_response_once(sample.data)
    count = data.count
    series = layout.series
    terms = series * layout.width
    intercept = series == 1 and bool(layout.trend_columns())
    modes = (FIRST_MODE + math.prod(layout.modes)) * sample.options.calibrated
    widths = 1, SETTLED + 1, series * layout.reach, series**2, modes
    check_memory(8 * count * sum(widths), f"The last values of {count:,} series")
    results = allocate(count, terms - intercept, intercept, data.weights is not None)
    found = Findings(*(np.empty((count, width)) for width in widths))
    method = Method(layout.model(), layout.model(nested=True), criterion)
    effort = layout.width * series
    seen = for_each_resident(
        sample.runner, data, fit_series, method, results, found, effort=effort, spreads=False
    )
    ends = found.ends.astype(np.int64)
    outputs = {
        "lags": np.array([0, *layout.lags])[found.orders[:, 0].astype(np.int64)],
        "period": found.ends[:, LAST] - found.ends[:, FIRST] + 1,
        "recent": found.recent,
        "error_root": found.error_root,
        "modes": found.modes,
    }
    return Tables(results, outputs, seen), ends


def _leave_failures_blank(
    tables: Tables, invalid: np.ndarray, min_obs: int | None, is_current: np.ndarray
) -> None:
    """A series that is too short can be forecast once it is pooled. So it keeps its last values, if
    it `is_current`: if its last row has one.
    """
    if tables.seen & FAILED or min_obs is not None or invalid.any():
        invalid = invalid | tables.has(INVALID_DATA)
        too_few = (tables.has(TOO_FEW_ROWS) | (tables.nobs < (min_obs or 0))) & ~invalid
        poolable = too_few & is_current
        kept = {name: tables.outputs[name][poolable] for name in ("recent", "period")}
        tables.fail(too_few, TOO_FEW_ROWS)
        tables.fail(invalid, INVALID_DATA)
        for name, values in kept.items():
            tables.outputs[name][poolable] = values


def fit_autoregressions(
    given: SeriesSample, layout: Layout, select: str | None, outcomes: Sequence[str] = ()
) -> Any:
    """`outcomes` name the series of a joint fit."""
    sample = given.sample
    runner = sample.runner
    terms = layout.names(sample.source.names, outcomes)
    tables, ends = _solve(sample, layout, read_criterion(select))
    outputs = tables.outputs
    if outcomes:
        outputs["df_resid"] = tables.nobs - tables.rank // layout.series
        outputs["error_scale"] = np.where(outputs["df_resid"] > 0, 1.0, np.nan)
    data = sample.data
    skipped = data.lengths() - 1 - ends[:, LAST]
    _leave_failures_blank(tables, given.faults != 0, sample.options.min_obs, skipped == 0)
    has_gaps = (ends[:, SETTLED] < ends[:, LAST]) & ~tables.has(FAILED) & (layout.reach > 0)
    outputs["guesses"] = guess_gaps(
        runner, sample.data, layout, tables.coef, outputs, ends, np.flatnonzero(has_gaps)
    )
    settings: dict[str, Any] = {"trend": layout.trend, "lags": list(layout.lags), "select": select}
    if outcomes:
        settings["outcomes"] = list(outcomes)
    skipped = np.where(tables.has(FAILED), 0, skipped)
    outputs["skipped"] = skipped.astype(float)
    if layout.exogenous:
        outputs["skipped_rows"] = keep_regressors(runner, data, ends[:, LAST], skipped)
    clocks, clock_settings = read_clocks(given, data)
    outputs |= clocks
    given.blame_times(tables, data)
    memory = None if sample.options.holdout is None else {HELD_OUT: True}
    return finish(sample, tables, terms, memory=memory, **settings, **clock_settings)
