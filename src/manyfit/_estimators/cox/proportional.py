"""The score test that effects stay the same over time (Grambsch and Therneau 1994).

With u, C and D as `trends.py` finds them where the information is the identity, u has the variance
V = D − C². A term's statistic is u's square over V, along that term's own columns of X.

That is χ² with many events. But V rests on those that inform the term, which for a rare exposure
are few, so a calibrated test is an F, on the degrees of freedom that a sandwich would have.
"""

import dataclasses
import functools
from typing import Any

import numpy as np

from ..._engine.data import FREQUENCY, Data
from ..._engine.frequencies import as_copies
from ..._engine.panels.dense import Dense, fit_densely
from ..._engine.pvalues import tails
from ..._engine.runner import Runner
from ..._engine.solving.covariance import Covariance
from ..._engine.tables import Tables, unpack
from ..._kernels.batch.results import SEPARATED
from ..._kernels.inference.scores import HC0
from ..._results.description import Description
from ..._results.inference.hypotheses import shaped
from ..._results.inference.restrictions import term_columns
from ..._results.records import Keyed
from ..._results.rows.new_rows import NewRows
from ..._results.rows.own_arguments import recall_frequencies
from ..._results.statistics import Statistics
from .arguments import read_own_columns
from .sandwich import reference_of_events
from .solving import OWN_COLUMNS, TREND, Wanted, events_at_entry, fit_hazards

TRANSFORMS = "km", "rank", "identity", "log"
_ALL_TERMS = "all"
_SAME_FIT = 1e-6  # the share by which two fits of the same rows may differ in their likelihood
_NO_VARIANCE = 1e-9  # of g, whose range is 1. Less is rounding, as when all events are tied


@dataclasses.dataclass(frozen=True, repr=False)
class Proportionality(Keyed):
    """What `CoxFit.test_proportional` returns.

    Attributes
    ----------
    terms : tuple of str
        The model's, of which a factor is one; and last "all", for the test of all together.
    stat, df, pvalue : (*shape, terms) arrays
        The score statistic, the number of columns that it tests, and its p-value.
    df_resid : (*shape, terms) array
        The p-value is that of `stat / df`, as F on `df` and these. They are infinite under
        `tests="textbook"`, which gives χ².
    """

    terms: tuple[str, ...]
    stat: Any
    df: Any
    pvalue: Any
    df_resid: Any
    _description: Description

    def _terms(self) -> tuple[str, ...]:
        return self.terms

    def _columns(self) -> dict[str, Any]:
        return {"stat": self.stat, "df": self.df, "df_resid": self.df_resid, "pvalue": self.pvalue}


def _tied_sums(keys: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For sorted keys: the sum of the counts before each run of equal ones, and through it."""
    through = np.cumsum(counts, axis=1)
    is_first = np.diff(keys, axis=1, prepend=np.nan) != 0
    is_last = np.diff(keys, axis=1, append=np.nan) != 0
    before = np.maximum.accumulate(np.where(is_first, through - counts, 0), axis=1)
    later = np.where(is_last, through, np.inf)[:, ::-1]
    return before, np.minimum.accumulate(later, axis=1)[:, ::-1]


def _by_order(transform: str, dense: Dense, usable: np.ndarray) -> np.ndarray:
    """Each time's mean rank, or one less the Kaplan–Meier curve just before it.

    Both pool the strata and ignore the weights, as R's cox.zph does.
    """
    rows = usable.shape[1]
    times = np.where(usable, dense.y, np.inf)
    if "entry" in dense.named:  # entries are moments too, which come after the exits at their time
        times = np.hstack([times, np.where(usable, dense.named["entry"][..., 0], np.inf)])
    order = np.argsort(times, axis=1, kind="stable")
    times = np.take_along_axis(times, order, 1)

    def in_order(values: np.ndarray, first: int = 0) -> np.ndarray:
        padded = np.pad(values, [(0, 0), (first, order.shape[1] - rows - first)])
        return np.take_along_axis(padded, order, 1)

    left, left_through = _tied_sums(times, in_order(1.0 * usable))
    if transform == "rank":
        values = left + left_through
    else:
        entered = usable.sum(axis=1, keepdims=True)
        if "entry" in dense.named:
            entered = _tied_sums(times, in_order(1.0 * usable, rows))[0]
        events = in_order(usable * (dense.named["event"][..., 0] == 1) * 1.0)
        earlier_ties = np.cumsum(events, axis=1) - events - _tied_sums(times, events)[0]
        shares = np.where(events > 0, 1 / (entered - left - earlier_ties), 0)
        hazards = -np.log1p(-np.minimum(shares, 1 - np.finfo(float).eps))
        values = -np.expm1(-_tied_sums(times, hazards)[0])
    found = np.empty(order.shape)
    np.put_along_axis(found, order, values, 1)
    return found[:, :rows]


def _time_scale(transform: str, dense: Dense) -> np.ndarray:
    """g, from 0 to 1 over each fit's events. The test is the same for any linear function of it."""
    usable = dense.usable()
    if transform in ("identity", "log"):
        g = np.log(dense.y) if transform == "log" else dense.y
    else:
        g = _by_order(transform, dense, usable)
    is_event = usable & (dense.named["event"][..., 0] == 1)
    low = np.min(g, axis=1, keepdims=True, initial=np.inf, where=is_event)
    high = np.max(g, axis=1, keepdims=True, initial=-np.inf, where=is_event)
    return np.where(is_event, (g - low) / np.where(high > low, high - low, 1), 0)


def _refit(transform: str, runner: Runner, dense: Dense) -> Tables:
    g = _time_scale(transform, dense)
    data = dense.data(named=dense.named | {TREND: g[..., None]})
    tables = fit_hazards(runner, data, Wanted())
    tables.outputs["df_terms"] = reference_of_events(runner, data, Covariance(HC0))["df_terms"]
    return tables


def _fitted_rows(rows: NewRows, own: dict[str, Any]) -> Data:
    """As the solver takes them."""
    named = read_own_columns(rows, own)
    if rows.offset is not None:
        named["offset"] = rows.offset
    named |= recall_frequencies(rows, own[FREQUENCY])
    data = rows.data.replace(named=named, min_obs=1).using(*OWN_COLUMNS, FREQUENCY)
    for block in data.named.values():
        if block.has_gaps():
            data = data.without_rows(block.missing())
    if (early := events_at_entry(data)).any():
        data = data.without_rows(early)
    return as_copies(rows.as_fitted(data))


def _check_same_rows(statistics: Statistics, again: Tables) -> None:
    fitted = statistics.tables
    if len(again) == len(fitted):
        ours = fitted.outputs["loglik"]
        agrees = np.isclose(again.outputs["loglik"], ours, _SAME_FIT, _SAME_FIT)
        if ((agrees & (again.nobs == fitted.nobs)) | np.isnan(ours)).all():
            return
    raise ValueError(
        "These are not the rows that were fitted. test_proportional needs those, with their times, "
        "events, strata, entries and weights."
    )


def _score_test(
    scores: np.ndarray, variances: np.ndarray, columns: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The statistic and its degrees of freedom. `columns` are X's, as (fits, columns, basis)."""
    lengths = np.linalg.norm(columns, axis=2, keepdims=True)
    axes, sizes, _ = np.linalg.svd(np.nan_to_num(columns / lengths).mT, full_matrices=False)
    axes = axes * (sizes > _NO_VARIANCE)[:, None]
    values, vectors = np.linalg.eigh(axes.mT @ variances @ axes)
    along = (scores[:, None] @ axes @ vectors)[:, 0]
    counts = values > _NO_VARIANCE
    df = counts.sum(axis=1)
    return np.sum(along**2 / values, axis=1, where=counts), np.where(df > 0, df, np.nan)


@np.errstate(all="ignore")
def check_proportionality(rows: NewRows, transform: str, own: dict[str, Any]) -> Proportionality:
    statistics = rows.statistics
    description = statistics.description
    runner = statistics.runner()
    tables = fit_densely(runner, _fitted_rows(rows, own), functools.partial(_refit, transform), 2)
    _check_same_rows(statistics, tables)

    size = tables.regressors
    trends = tables.outputs[TREND]
    is_usable = np.isfinite(trends).all(axis=1) & (statistics.error_scale > 0)
    is_usable &= ~tables.has(SEPARATED)
    trends = np.where(is_usable[:, None], trends, 0)
    inverse = np.where(is_usable[:, None, None], tables.inverse_factors()[:, 1:, 1:], np.eye(size))
    is_kept = np.diagonal(inverse, 0, 1, 2) > 0
    columns = np.linalg.inv(inverse) * is_kept[:, None] * is_kept[..., None]
    lowers = [unpack(part, size) for part in np.split(trends[:, size:], 2, axis=1)]
    mixed, squared = (lower + np.tril(lower, -1).mT for lower in lowers)
    variances = squared - mixed @ mixed

    terms = term_columns(description)
    places = [*terms.values(), list(range(size))]
    tests = [_score_test(trends[:, :size], variances, columns[:, own]) for own in places]
    stat, df = np.stack(tests, axis=-1)
    stat[np.isnan(df)] = np.nan
    each = np.where(is_kept, tables.outputs["df_terms"], np.inf)
    df_resid = np.column_stack([each[:, own].min(axis=1) for own in places])
    if description.tests == "textbook":
        df_resid[:] = np.inf
    df_resid[np.isnan(df)] = np.nan
    pvalue = tails(runner, stat / df, df_resid.ravel(), df.ravel())
    fields = (shaped(statistics, values) for values in (stat, df, pvalue, df_resid))
    return Proportionality((*terms, _ALL_TERMS), *fields, description)  # type: ignore[call-arg]
