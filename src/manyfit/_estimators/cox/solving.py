"""From a sample to a Cox model's tables."""

from typing import NamedTuple

import numpy as np

from ..._engine.data import NO_FLOATS, NO_INTS, NO_TABLE, Block, Data, as_ids
from ..._engine.machine import check_memory
from ..._engine.runner import Runner
from ..._engine.solving.covariance import Covariance
from ..._engine.solving.iteration import first_pass, for_each_resident
from ..._engine.solving.overflow import fail_overflows
from ..._engine.tables import Tables, allocate
from ..._inputs.sample import Sample
from ..._kernels.batch.results import FAILED, NOT_CONVERGED, POSTPONED
from ..._spec import PROFILE_KNOTS, ROOT_AT_ZERO
from ..._warnings import warn
from ..likelihoods.calibration import PLAIN_ROOT
from ..likelihoods.shared import prepared, read_covariance
from .baseline import Baselines
from .kernel import STATISTICS, Method, Outputs, fit_cox
from .knots import KNOTS, Roots
from .rows import NO_COLUMN, Layout
from .sandwich import use_sandwich
from .tables import BASELINE, as_ragged, new_baselines, stratum_marks

MAX_ITER = 100
TREND = "trend"  # the named column of the function of time that `test_proportional` takes
OWN_COLUMNS = "event", "strata", "entry", "offset"  # in the order of `RiskSets.given`
_TRUSTED_MOVE = 1.5  # up to it, the expansion is within a few hundredths of the refitted root
_EFFORT = 25  # of a fit, in fits by least squares
_REFIT_EFFORT = 60  # and of one term's refits
NO_BASELINES = Baselines(NO_TABLE, NO_INTS, NO_FLOATS)


class Wanted(NamedTuple):
    """What to find beside the estimates."""

    covariance: Covariance | None = None
    first_tested: int | None = None  # the terms from this one on get signed roots
    concordance: bool = False
    marks: np.ndarray | None = None  # those of the strata, if the baseline hazards are kept


def _shared_order(data: Data) -> np.ndarray:
    """Of the rows, as the kernel would find it for each fit, if all have the same."""
    keys = [data.response, *data.using("event", "strata").named.values()]
    if data.starts is not None or data.count < 2 or any(k.values.size > data.rows for k in keys):
        return NO_INTS
    time, event, *strata = (key.floats().ravel() for key in keys)
    has_time = np.isfinite(time)
    stratum = np.where(has_time, strata[0] if strata else 0, np.inf)
    return np.lexsort([has_time & (event == 1), np.where(has_time, -time, 0), stratum])


def _layout(data: Data) -> Layout:
    places = {name: k for k, name in enumerate(data.named, data.width + 2)}
    own = [places.pop(name, NO_COLUMN) for name in OWN_COLUMNS]
    return Layout(np.array([0, data.width + 1, *own, *places.values()]), _shared_order(data))


def _new_roots(count: int, terms: int, first: int | None) -> Roots:
    if first is None:
        return Roots(0, 0.0, NO_TABLE, NO_TABLE, NO_TABLE)
    check_memory(16 * count * terms * (KNOTS + 1), f"The profiles of {count:,} fits")
    at_zero, plain = np.empty((2, count, terms))
    knots = np.empty((count, KNOTS, terms, 2))
    at_zero[:, :first] = plain[:, :first] = np.nan
    knots[:, :, :first] = np.nan
    return Roots(first, _TRUSTED_MOVE, at_zero, plain, knots.reshape(count, 2 * KNOTS * terms))


def _new_outputs(data: Data, wanted: Wanted) -> Outputs:
    count = data.count
    terms = data.width
    triangle = terms * (terms + 1) // 2
    has_sandwich = wanted.covariance is not None
    return Outputs(
        allocate(count, terms, False, data.weights is not None),
        np.empty((count, len(STATISTICS))),
        _new_roots(count, terms, wanted.first_tested),
        np.empty((count, triangle)) if has_sandwich else NO_TABLE,
        NO_BASELINES if wanted.marks is None else new_baselines(data, wanted.marks, has_sandwich),
        np.empty((count, terms + 2 * triangle)) if TREND in data.named else NO_TABLE,
    )


def _as_tables(outputs: Outputs, wanted: Wanted, seen: int) -> Tables:
    named = dict(zip(STATISTICS, outputs.statistics.T, strict=True))
    for name in "events", "iterations":
        named[name] = np.nan_to_num(named[name]).astype(np.int64)
    tables = Tables(outputs.results, named, seen)
    named["error_scale"] = np.where(tables.has(FAILED | NOT_CONVERGED), np.nan, 1.0)
    named["df_test"] = np.full(len(tables), np.inf)
    if wanted.first_tested is not None:
        named[ROOT_AT_ZERO.name] = outputs.roots.at_zero
        named[PROFILE_KNOTS.name] = outputs.roots.knots
        named[PLAIN_ROOT.name] = outputs.roots.plain
    if wanted.marks is not None:
        named[BASELINE.name] = as_ragged(outputs.baselines)
    if outputs.trends is not NO_TABLE:
        named[TREND] = outputs.trends
    return tables


def fit_hazards(runner: Runner, data: Data, wanted: Wanted, max_iter: int = MAX_ITER) -> Tables:
    """The data's named columns are some of `OWN_COLUMNS`, and then any clusters or a `TREND`.

    Fits that are slow, or that need refits, are left at first, and then go again together.
    """
    covariance = wanted.covariance
    ways, span = (0, 0) if covariance is None else (len(covariance.columns), covariance.span)
    outputs = _new_outputs(data, wanted)
    least = max(data.width, 1) if data.min_obs is None else data.min_obs
    least_squares = first_pass(runner, data.replace(intercept=True, min_obs=least)).results
    method = Method(_layout(data), max_iter, False, wanted.concordance, ways, span)

    def run(method: Method, effort: float, fits: np.ndarray | None = None) -> int:
        arguments = method, least_squares, outputs
        return for_each_resident(runner, data, fit_cox, *arguments, effort=effort, fits=fits)

    seen = run(method, _EFFORT)
    if seen & POSTPONED:
        tested = 0 if wanted.first_tested is None else data.width - wanted.first_tested
        postponed = np.flatnonzero(outputs.results.flags & POSTPONED)
        seen |= run(method._replace(patient=True), _EFFORT + _REFIT_EFFORT * tested, postponed)
    tables = _as_tables(outputs, wanted, seen & ~POSTPONED)
    clusters = tables.outputs.pop("clusters")
    if covariance is not None:
        use_sandwich(runner, data, tables, covariance, outputs.meats, clusters)
    return fail_overflows(tables)


def events_at_entry(data: Data) -> np.ndarray:
    """The rows whose event comes before they are at risk."""
    if "entry" not in data.named:
        return np.zeros((1, 1), bool)
    is_empty = data.named["entry"].floats() == data.response.floats()
    return is_empty & (data.named["event"].floats() == 1)


def _rows_of(sample: Sample) -> Data:
    if (early := events_at_entry(sample.data)).any():
        count = np.count_nonzero(early.reshape(-1, early.shape[-2]).any(axis=0))
        warn(
            f"In {count:,} of the rows the event is at the time of entry. Such a row is never at "
            "risk, and is left out. To count its event, make its entry a little earlier."
        )
        sample = sample.replace(data=sample.data.without_rows(early))
    data = prepared(sample, *OWN_COLUMNS)
    if "strata" in data.named:  # floats are packed several times faster than integers
        data = data.adding({"strata": Block(as_ids(data.named["strata"]).values.astype(float))})
    return data


def solve(
    sample: Sample, max_iter: int = MAX_ITER, baseline: bool = False, last_only: bool = False
) -> Tables:
    """With `last_only`, the other terms get no calibrated tests, and no fit its concordance."""
    covariance = read_covariance(sample)
    first = max(sample.data.width - 1, 0) if last_only else 0
    by_roots = covariance is None and sample.options.calibrated
    marks = stratum_marks(sample.levels.get("strata")) if baseline else None
    wanted = Wanted(covariance, first if by_roots else None, not last_only, marks)
    return fit_hazards(sample.runner, _rows_of(sample), wanted, max_iter)
