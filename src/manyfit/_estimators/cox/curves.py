"""Survival curves of new rows, from the baseline hazards that a fit keeps (`baseline.py`)."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._checks import check_level
from ..._engine.machine import check_memory
from ..._engine.tables import unpack
from ..._inputs.containers.source import read_block
from ..._inputs.further import single_columns
from ..._kernels.inference.model import STRAY
from ..._results.description import Description
from ..._results.records import plain_repr
from ..._results.rows.new_rows import NewRows
from ..._results.statistics import Statistics
from ..._results.tables import by_row
from ..._warnings import warn
from .arguments import read_strata
from .baseline import EVENT_TIME, LOG_HAZARD, MEANS, RELATIVE_VARIANCE, STRATUM_MARK
from .influence import CROSS, SQUARES, UNITS
from .tables import BASELINE, stratum_marks

_CHUNK_CELLS = 1 << 18
_ARRAYS = 6  # of the curves' shape, that exist at once


@dataclasses.dataclass(frozen=True, repr=False)
class Survival:
    """What `CoxFit.survival` returns. Its arrays have the shape of `predict`'s, and then the times.

    Attributes
    ----------
    times : (times,) array
    estimate, stderr : arrays
        The chance of no event up to and including each time, and its standard error.
    cumulative_hazard : array
        Minus the estimate's logarithm.
    """

    times: np.ndarray
    estimate: np.ndarray
    stderr: np.ndarray
    cumulative_hazard: np.ndarray
    _log_error: np.ndarray  # of the cumulative hazard's logarithm
    _critical: Callable[[float], np.ndarray]  # from a level, each row's quantile
    _places: tuple[Description, np.ndarray, int]  # as `by_row` takes them

    __repr__ = plain_repr

    @np.errstate(all="ignore")
    def conf_int(self, level: float = 0.95) -> np.ndarray:
        """Pointwise intervals, which are symmetric about log(−log(estimate)).

        Parameters
        ----------
        level : float
            The confidence level.

        Returns
        -------
        array
            Of the shape of `estimate`, with a last axis of the two limits.

        Examples
        --------
        >>> fit = mf.cox([1, 1, 0, 1, 0, 0], [1, 2, 3, 4, 5, 6], event=[1, 1, 1, 1, 0, 1])
        >>> fit.survival([0], times=3).conf_int().round(2)
        array([[[0.15, 0.97]]])
        """
        ratio = np.exp(self._critical(check_level(level))[..., None] * self._log_error)
        hazard = self.cumulative_hazard
        return np.exp(-np.stack([hazard * ratio, hazard / ratio], axis=-1))

    def tidy(self, level: float = 0.95) -> Any:
        """A table with a row for each `row`, fit and time.

        Parameters
        ----------
        level : float
            The confidence level of the columns "lower" and "upper".

        Returns
        -------
        frame
            In the input's frame library, with the fits' keys.

        Examples
        --------
        >>> fit = mf.cox([1, 1, 0, 1, 0, 0], [1, 2, 3, 4, 5, 6], event=[1, 1, 1, 1, 0, 1])
        >>> list(fit.survival([0, 1], times=[2, 4]).tidy())
        ['row', 'time', 'estimate', 'stderr', 'lower', 'upper']
        """
        description, fits, axis = self._places
        lower, upper = np.moveaxis(self.conf_int(level), -1, 0)
        columns = {
            "time": np.broadcast_to(self.times, lower.shape),
            "estimate": self.estimate,
            "stderr": self.stderr,
            "lower": lower,
            "upper": upper,
        }
        return by_row(description, fits[..., None], axis, columns)


def _read_times(times: Any, unit: str) -> np.ndarray:
    if times is None or isinstance(times, str | bool | np.bool_):
        raise TypeError(f"times is {times!r:.40}; pass a time, or a list of them.")
    values = np.array(read_block(times, "times", unit).floats(), ndmin=1)
    if values.ndim > 1 or np.isnan(values).any():
        raise ValueError("times must be one list, without gaps, that serves every row.")
    return values


def _row_marks(rows: NewRows, given: Any) -> np.ndarray:
    """Of each row's stratum; NaN if it has none."""
    strata = read_strata(rows, given)
    if strata is None:
        return np.zeros(())
    keys, numbers = strata
    places = rows.as_given(numbers)
    return np.append(stratum_marks(keys), np.nan)[np.nan_to_num(places, nan=-1).astype(np.int64)]


def _find_strata(
    statistics: Statistics, fits: np.ndarray, marks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Where the baseline of each fit and stratum starts and stops. Both are 0 if it has none."""
    kept = statistics.tables.outputs[BASELINE.name]
    known = kept.values[:, STRATUM_MARK]
    edges = np.cumsum(kept.sizes)
    changes = np.flatnonzero((known[1:] != known[:-1]) & ~np.isnan(known[:-1])) + 1
    cuts = np.union1d(changes, np.append(0, edges))
    is_used = ~np.isnan(known[cuts[:-1]])
    starts = cuts[:-1][is_used]
    stops = cuts[1:][is_used]
    # Complex numbers sort by their real parts, and then by the others.
    keys = np.searchsorted(edges, starts, "right") + 1j * known[starts]
    order = np.argsort(keys)
    wanted = fits + 1j * np.nan_to_num(marks, nan=-1)
    places = np.append(order, len(order))[np.searchsorted(keys[order], wanted)]
    is_found = np.append(keys, np.nan)[places] == wanted
    return np.append(starts, 0)[places] * is_found, np.append(stops, 0)[places] * is_found


def _last_event(
    event_times: np.ndarray, starts: np.ndarray, stops: np.ndarray, times: np.ndarray
) -> np.ndarray:
    """By bisection, as (rows, times): the first row of the table that is not after the time."""
    low = np.repeat(starts[:, None], len(times), axis=1)
    high = np.repeat(stops[:, None], len(times), axis=1)
    while (is_open := low < high).any():
        middle = (low + high) // 2
        is_later = is_open & (event_times[np.minimum(middle, len(event_times) - 1)] > times)
        low = np.where(is_later, middle + 1, low)
        high = np.where(is_later, high, middle)
    return low


def _log_hazards(
    statistics: Statistics, fits: np.ndarray, x: np.ndarray, baseline: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """And their errors, from the rows of the table as (rows, times, columns)."""
    tables = statistics.tables
    size = tables.regressors + 1
    inverse = unpack(tables.results.factors[tables.slots()[fits], size - 1 :], size)[:, 1:, 1:]
    is_dependence = np.diagonal(inverse, 0, 1, 2)[:, None] < 0
    means, sums = np.split(baseline[..., MEANS:], [tables.regressors], axis=-1)
    gaps = np.vecdot(inverse, x[:, None])[:, None] - means
    strays = np.max(np.abs(gaps), axis=2, initial=0, where=is_dependence)
    gaps = np.where(is_dependence, 0, gaps)
    leverages = np.vecdot(gaps, gaps)
    if "meat" in tables.outputs:
        lower = unpack(tables.outputs["meat"][fits], size)[:, 1:, 1:]
        meat = lower + np.tril(lower, -1).mT
        variances = sums[..., SQUARES] + np.vecdot(gaps @ meat + 2 * sums[..., CROSS:], gaps)
    else:
        variances = baseline[..., RELATIVE_VARIANCE] + leverages
    logs = baseline[..., LOG_HAZARD] + np.vecdot(np.nan_to_num(tables.coef[fits]), x)[:, None]
    is_identified = strays <= STRAY * np.sqrt(np.maximum(leverages, 1))
    errors = np.sqrt(variances)
    return np.where(is_identified, logs, np.nan), np.where(is_identified, errors, np.nan)


def _units_of_strata(statistics: Statistics, starts: np.ndarray, usable: np.ndarray) -> np.ndarray:
    """For each row, the clusters or the rows on which a sandwich rests. Otherwise infinity."""
    tables = statistics.tables
    units = np.full(len(starts), np.inf)
    if "meat" in tables.outputs:
        table = tables.outputs[BASELINE.name].values
        units[usable] = table[starts[usable], MEANS + tables.regressors + UNITS]
    if alone := np.count_nonzero(units == 1):
        warn(
            f"{alone:,} rows are in a stratum of one cluster or one row, which cannot show how its "
            "hazard varies. Their curves' errors are NaN. Use smaller clusters, or fewer strata."
        )
    return units


def _at_rows(
    statistics: Statistics, fits: np.ndarray, marks: np.ndarray, x: np.ndarray, times: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The log cumulative hazards and their errors, as (2, rows, times); and the strata's units."""
    table = statistics.tables.outputs[BASELINE.name].values
    found = np.full((2, len(fits), len(times)), np.nan)
    starts, stops = _find_strata(statistics, fits, marks)
    is_fitted = np.append(statistics.error_scale > 0, False)[fits]
    if lacking := np.count_nonzero(is_fitted & (starts == stops) & ~np.isnan(marks)):
        warn(f"{lacking:,} rows are in a stratum where the fit saw no event. Their curves are NaN.")
    usable = np.flatnonzero(is_fitted & (starts < stops) & np.isfinite(x).all(axis=1))
    step = _CHUNK_CELLS // (table.shape[1] * (len(times) + table.shape[1])) + 1

    @np.errstate(all="ignore")
    def fill(first: int) -> None:
        some = usable[first : first + step]
        places = _last_event(table[:, EVENT_TIME], starts[some], stops[some], times)
        baseline = table[np.minimum(places, len(table) - 1)]
        has_begun = (places < stops[some, None]) & (baseline[..., LOG_HAZARD] > -np.inf)
        logs, errors = _log_hazards(statistics, fits[some], x[some], baseline)
        found[0, some] = np.where(has_begun, logs, -np.inf)
        found[1, some] = np.where(has_begun, errors, 0)

    statistics.runner().map(fill, range(0, len(usable), step))
    return found, _units_of_strata(statistics, starts, usable)


@np.errstate(all="ignore")
def survival_curves(rows: NewRows, times: Any, strata: Any) -> Survival:
    statistics = rows.statistics
    description = statistics.description
    times = _read_times(times, description.coding.time_unit)
    columns = list(map(rows.as_given, single_columns(rows.data.regressors)))
    offset = rows.as_given(rows.offset or rows.data.constant(0.0))
    fits, marks, offset, *columns = np.broadcast_arrays(
        rows.fits(), _row_marks(rows, strata), offset, *columns
    )
    check_memory(8 * fits.size * (_ARRAYS * len(times) + len(columns)), "These survival curves")
    x = np.reshape(columns, (len(columns), fits.size)).T
    found, units = _at_rows(statistics, fits.ravel(), marks.ravel(), x, times)
    logs, errors = found.reshape(2, *fits.shape, len(times))
    hazard = np.exp(logs + offset[..., None])
    estimate = np.exp(-hazard)
    stderr = np.where(estimate == 0, 0, estimate * hazard * errors)

    def critical(level: float) -> np.ndarray:
        of_terms = rows.per_row(statistics.critical_of_means(level))
        if "meat" not in statistics.tables.outputs or description.tests == "textbook":
            return of_terms
        return np.maximum(of_terms, statistics.critical(level, units - 1).reshape(fits.shape))

    places = description, rows.fits(), len(rows.shapes.batch)
    return Survival(times, estimate, stderr, hazard, errors, critical, places)
