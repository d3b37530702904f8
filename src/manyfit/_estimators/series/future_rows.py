"""X in the periods to come, as a row of (step, column) for each fit, or one for all."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..._engine.grouping import positions_within
from ..._engine.machine import check_memory
from ..._inputs.containers.arrays import as_block
from ..._inputs.containers.frames import is_tabular, library_of, narwhals
from ..._inputs.formula.coding import FormulaCoding
from ..._inputs.formula.layout import Layout
from ..._inputs.keys.groups import as_key_column, find_groups
from ..._inputs.keys.series import read_times
from ..._inputs.keys.zones import zone_of
from ..._results.description import Description, key_text, name_fit
from ..._results.rows.matching import read_new_rows
from ..._results.rows.new_rows import NewRows
from ..._results.selection import keyed_axis, learned_by
from ..._results.statistics import Statistics
from ..._warnings import quietly, warn
from .calendars import SLACK
from .clocks import future_times
from .given_rows import check_times
from .own_rows import own_rows, some_rows
from .own_times import given_times
from .zones import as_shown

_STEPS_OF_A_WEEK = 3  # so many show the shortest distance of any calendar


class _Plan(NamedTuple):
    """The rows of a labelled X."""

    rows: NewRows
    groups: np.ndarray  # each one's, or −1
    times: np.ndarray | None


def times_ahead(statistics: Statistics, steps: int, back: Any = 0) -> Any:
    """As `future_times`; or None if the series had no times."""
    setting = statistics.description.settings.get("clock")
    if setting is None:
        return None
    return future_times(statistics.runner(), statistics.clock, setting, steps, back)


def _time_text(description: Description, time: Any) -> str:
    return key_text(as_shown(time, description.settings["clock"]["zone"]))


def _steps_of_array(description: Description, X: Any) -> int:
    given = np.shape(X)
    one_column = [()] * (description.inputs == 1)
    choices = {
        given[len(before)]
        for before in ((), description.shape)
        for after in [(description.inputs,), *one_column]
        if len(given) > len(before) and given == (*before, given[len(before)], *after)
    }
    if len(choices) != 1:
        raise ValueError(f"X has shape {given}, which does not say how many steps; pass steps=.")
    return choices.pop()


def _from_array(statistics: Statistics, X: Any, steps: int) -> np.ndarray:
    description = statistics.description
    shape = description.shape
    columns = description.inputs or 0
    values = as_block(X, "X", description.coding.time_unit).floats()
    given = values.shape
    if columns == 1 and given in ((steps,), (*shape, steps)):
        values = values[..., None]
    if values.shape not in ((steps, columns), (*shape, steps, columns)):
        raise ValueError(
            f"X has shape {given}. For {steps} steps of {columns} regressors it must be "
            f"{(steps, columns)}" + (f", or {(*shape, steps, columns)}." if shape else ".")
        )
    return values.reshape(-1, steps * columns)


def _read_times_of(setting: dict[str, Any], X: Any) -> np.ndarray | None:
    """With NaN or NaT for a null."""
    if (column := given_times(setting["name"], X)) is None:
        return None
    times, null = read_times(as_key_column(column, "on"))
    check_times(setting, times, zone_of(column))
    if null is None or times.dtype.kind in "mM":
        return times if null is None else np.where(null, np.array("NaT", times.dtype), times)
    return np.where(null, np.nan, times)


def groups_of_fits(statistics: Statistics) -> tuple[np.ndarray, int]:
    """Each fit's group, and their number."""
    description = statistics.description
    if not description.varying("group"):
        return np.zeros(len(statistics.tables), np.int64), 1
    axis = keyed_axis(description)
    places = np.unravel_index(np.arange(len(statistics.tables)), description.shape)
    return places[axis], description.shape[axis]


def _rows_in_turn(groups: np.ndarray, count: int, steps: int) -> np.ndarray:
    """For each group its rows, as (groups, steps); −1 if it has none."""
    known = np.flatnonzero(groups >= 0)
    sizes = np.bincount(groups[known], minlength=count)
    if len(wrong := sizes[(sizes != steps) & (sizes > 0)]):
        raise ValueError(
            f"X has {wrong[0]:,} rows for a series, and there are {steps} steps. Pass one row for "
            "each step, in turn, or add the column of the rows' times."
        )
    rows = np.full((count, steps), -1)
    order = known[np.argsort(groups[known], kind="stable")]
    rows[groups[order], positions_within(sizes)] = order
    return rows


def is_labelled(X: Any) -> bool:
    return isinstance(X, dict) or is_tabular(X) or library_of(X) == "xarray"


def _read_plan(statistics: Statistics, X: Any) -> _Plan:
    description = statistics.description
    if description.varying("row"):
        raise TypeError("For fits of windows, pass X as an array of (*shape, steps, columns).")
    X = some_rows(X, own_rows(statistics, X))
    with quietly():  # only the rows that a forecast needs are worth a warning
        rows = read_new_rows(statistics, X)
    if not rows.data.rows:
        raise ValueError("X has no rows; pass one for each step.")
    groups = np.zeros(rows.data.rows, np.int64) if rows.positions is None else rows.positions
    if (clock := description.settings.get("clock")) is None:
        return _Plan(rows, groups, None)
    assert rows.source is not None
    table = rows.source.frame if isinstance(X, dict) else X
    return _Plan(rows, groups, _read_times_of(clock, table))


class _Search:
    """Finds rows of a plan by each fit's group and by their times, which may be a little off."""

    def __init__(self, statistics: Statistics, plan: _Plan) -> None:
        first_steps = times_ahead(statistics, _STEPS_OF_A_WEEK)
        given = plan.times
        assert given is not None and first_steps is not None
        known = np.flatnonzero((plan.groups >= 0) & (given == given))
        self._dtype = np.result_type(given, first_steps)
        self._origin = given[known[0] if len(known) else 0]
        self._distinct, codes = np.unique(self._offsets(given[known]), return_inverse=True)
        keys = plan.groups[known] * len(self._distinct) + codes
        self._keys, first = np.unique(keys, return_index=True)
        if len(self._keys) < len(known):
            raise ValueError("X has several rows of one series for the same time.")
        self._rows = np.append(known[first], -1)
        self._given = np.append(self._distinct[codes[first]], np.nan)
        self._owners = groups_of_fits(statistics)[0][:, None]
        self._next = self._offsets(first_steps[:, :1])
        self._slack = SLACK * np.diff(self._offsets(first_steps)).min(axis=1, keepdims=True)

    def _offsets(self, times: np.ndarray) -> np.ndarray:
        """As floats, which are NaN for no time."""
        if self._dtype.kind not in "mM":
            return (times - self._origin).astype(float)
        offsets = times.astype(self._dtype) - self._origin.astype(self._dtype)
        return np.where(np.isnat(offsets), np.nan, offsets.astype(np.int64))

    def _first_from(self, offsets: Any) -> np.ndarray:
        """The place among the sorted rows of each fit's first that is no earlier."""
        codes = np.searchsorted(self._distinct, offsets)
        return np.searchsorted(self._keys, self._owners * len(self._distinct) + codes)

    def count_to_come(self) -> np.ndarray:
        """Each fit's rows from the time of its first forecast."""
        return self._first_from(np.inf) - self._first_from(self._next - self._slack)

    def rows_at(self, times: np.ndarray) -> np.ndarray:
        """For each fit and step, the nearest row; or −1."""
        wanted = self._offsets(times)
        after = self._first_from(wanted)
        late = np.where(after < self._first_from(np.inf), self._given[after] - wanted, np.inf)
        early = np.where(after > self._first_from(-np.inf), wanted - self._given[after - 1], np.inf)
        is_near = np.minimum(early, late) <= self._slack
        return np.where(is_near, self._rows[after - (early < late)], -1)


def count_steps_in(statistics: Statistics, X: Any) -> int:
    """Those that X has rows for, in the series that has the most."""
    if X is None or not statistics.description.inputs:
        return 1
    if not is_labelled(X):
        return _steps_of_array(statistics.description, X)
    plan = _read_plan(statistics, X)
    if plan.times is None:
        return int(np.bincount(plan.groups[plan.groups >= 0]).max(initial=1))
    return int(_Search(statistics, plan).count_to_come().max(initial=1))


def regressors_at(rows: NewRows, chosen: np.ndarray) -> np.ndarray:
    """(fits, steps, columns), from each fit's and step's row; NaN for −1."""
    description = rows.statistics.description
    places = list(np.unravel_index(np.arange(len(chosen)), description.shape or (1,)))
    if rows.positions is not None:
        del places[keyed_axis(description)]
    columns = []
    for block in rows.data.regressors:
        sizes = block.values.shape[:-2]
        index = [own[:, None] % size for own, size in zip(places, sizes, strict=False)]
        columns.append(block.at((*index, chosen)).floats())
    return np.where(chosen[..., None] >= 0, np.concatenate(columns, axis=-1), np.nan)


def _from_labelled(statistics: Statistics, X: Any, steps: int, times: Any) -> np.ndarray:
    plan = _read_plan(statistics, X)
    if plan.times is None:
        owners, count = groups_of_fits(statistics)
        chosen = _rows_in_turn(plan.groups, count, steps)[owners]
    else:
        chosen = _Search(statistics, plan).rows_at(times)
        if (chosen < 0).all() and chosen.size:
            example = _time_text(statistics.description, times[0, 0])
            raise ValueError(f"X has no row at the time of any forecast, such as {example}.")
    values = regressors_at(plan.rows, chosen)
    coding = statistics.description.coding
    lags = coding.calls("lag") if isinstance(coding, FormulaCoding) else []
    if lags and len(values) and np.isnan(values[:, 0]).any(axis=1).all():
        raise ValueError(
            f"{lags[-1]} needs rows from before the first step, and X gives it no value there. "
            "Pass the last past rows in X too, with the column of the rows' times."
        )
    return values.reshape(len(values), math.prod(values.shape[1:]))


def are_made_of_time(description: Description) -> bool:
    """Whether all the regressors are."""
    if (clock := description.settings.get("clock")) is None:
        return False
    coding = description.coding
    if not isinstance(coding, FormulaCoding):
        return description.cube is not None and description.cube.names == (clock["name"],)
    return coding.columns_used(with_response=False) == [clock["name"]] and not coding.calls("lag")


def from_times(statistics: Statistics, times: np.ndarray) -> np.ndarray:
    """Fits that have the same times, and whose formula has learned the same, are worked once."""
    description = statistics.description
    coding = description.coding
    if not isinstance(coding, FormulaCoding):
        return as_block(times, "X", coding.time_unit).floats()
    runner = statistics.runner()
    learned = learned_by(description)
    owners = np.broadcast_to(0 if learned is None else learned, description.shape).ravel()
    alike = find_groups(runner, [owners, *times.T], sort=False)
    column = {description.settings["clock"]["name"]: times[alike.rows].ravel()}
    library = description.library or "pandas"
    frame = narwhals().from_dict(column, backend=library).to_native()
    owners = np.repeat(owners[alike.rows], times.shape[1])

    def layout(source: Any, rows: int) -> Layout:
        return Layout(runner, source, rows, lambda *_: None, "groups", lambda *_: owners, False)

    blocks = coding.read(frame, None, False, layout).regressors
    values = np.hstack([block.floats() for block in blocks]).reshape(len(alike), -1)
    values = np.where(np.isinf(values), np.nan, values)  # outside a transform's domain
    return values if len(alike) == 1 else values[alike.codes()]


def _warn_of_gaps(statistics: Statistics, future: np.ndarray, times: Any) -> None:
    gaps = np.isnan(future)
    lacking = np.flatnonzero(gaps.any(axis=1) & ~statistics.failed)
    if not len(lacking):
        return
    description = statistics.description
    fit = lacking[0]
    step = gaps[fit % len(gaps)].argmax() // description.inputs
    when = f"step {step + 1}"
    if times is not None:
        when += f" ({_time_text(description, times[fit, step])})"
    whose = "The series lacks"
    if description.shape:
        whose = f"{len(lacking):,} of {len(statistics.tables):,} series lack"
        when = f"{when} of {name_fit(description, fit)}"
    warn(
        f"{whose} a row, a value or a known level of X at some step, and the forecasts are NaN "
        f"from there on. The first is {when}."
    )


def read_future(statistics: Statistics, X: Any, steps: int, times: Any) -> np.ndarray:
    """`times` are the forecasts', as (fits, steps), if they have any."""
    description = statistics.description
    if not description.inputs:
        if X is not None:
            raise ValueError("X was passed, but the fit has no regressors beside its lags.")
        return np.empty((1, 0))
    if X is None and not are_made_of_time(description):
        raise TypeError(
            f"The fit has regressors, so a forecast needs their values: forecast({steps}, X=...)."
        )
    check_memory(8 * len(statistics.tables) * steps * description.inputs, "X for each forecast")
    if not len(statistics.tables):
        return np.empty((0, steps * description.inputs))
    if X is None:
        future = from_times(statistics, times)
    elif is_labelled(X):
        future = _from_labelled(statistics, X, steps, times)
    else:
        future = _from_array(statistics, X, steps)
    _warn_of_gaps(statistics, future, times)
    return future
