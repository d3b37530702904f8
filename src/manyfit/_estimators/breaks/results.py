"""What a fit of breaks reports: their rows and times, and each regime's terms."""

from typing import Any

import numpy as np

from ..._checks import check_level
from ..._inputs.containers.labels import free_name
from ..._results import tables
from ..._results.fit import Fit, Statistic
from ..._results.statistics import Statistics, cached, derived
from ..series.kept_fits import as_tables
from ..series.zones import ZoneName, as_shown, in_zone
from .times import HAS_ZONE, ZONE, from_stamps, in_calendar

MOST_BREAKS = "most_breaks"  # in the memory: that the call allows, whatever the rows; or None
_SHARED = "error_scale", "df_test"  # outputs that serve every regime
_TIMES = ["time", "time_lower", "time_upper"]
_TABLE_UNITS = "ms", "us", "ns"  # which every frame library has


def _for_table(times: np.ndarray) -> np.ndarray:
    if times.dtype.kind in "fO" or times.dtype == "M8[D]":
        return times
    is_known = np.datetime_data(times.dtype)[0] in _TABLE_UNITS
    return times if is_known else times.astype(f"{times.dtype.kind}8[us]")


def _lengthened(values: np.ndarray, axis: int, spare: int) -> np.ndarray:
    blank = {"i": -1, "f": np.nan, "O": None}.get(values.dtype.kind, "NaT")
    shape = (*values.shape[:axis], spare, *values.shape[axis + 1 :])
    return np.concatenate([values, np.full(shape, blank, values.dtype)], axis)


class _Regime(Statistics):
    @np.errstate(all="ignore")
    def bounds(self, level: float) -> np.ndarray:
        """Wald's, widened to hold those at any other rows that the breaks may have."""
        bounds = super().bounds(level)
        if self.description.tests != "calibrated":
            return bounds
        estimates, errors = np.moveaxis(self.extremes, (-1, -2), (0, 1))
        margins = errors * (self.critical(level) * self.error_scale)[:, None]
        lower = np.fmin(bounds[0], estimates[0] - margins[0])
        upper = np.fmax(bounds[1], estimates[1] + margins[1])
        return np.where(np.isnan(bounds), np.nan, [lower, upper])


class BreakStatistics(Statistics):
    """Axes of breaks and of regimes are as long as these fits need."""

    @cached
    def most(self) -> int:
        """A batch always has a place for a first break, so that it can be mapped."""
        return int(self.n_breaks.max(initial=bool(self.description.shape)))

    def of_regime(self, regime: Any) -> Statistics:
        """One of each fit's, or its own for each."""
        places = np.arange(len(self.tables)), regime
        own = as_tables(self.regimes[places], self.tables.regressors)
        own.outputs = {name: getattr(self, name) for name in _SHARED}
        own.outputs["extremes"] = self.extremes[places]
        return _Regime(own, self.description, self.threads)

    def bounds(self, level: float) -> np.ndarray:
        return self.of_regime(self.n_breaks).bounds(level)

    @cached
    def each_regime(self) -> list[Statistics]:
        return [self.of_regime(k) for k in range(self.most + 1)]

    @cached
    def regime_coef(self) -> np.ndarray:
        return np.stack([regime.coef for regime in self.each_regime], axis=1)

    @cached
    def regime_stderr(self) -> np.ndarray:
        return np.stack([regime.stderr for regime in self.each_regime], axis=1)

    def regime_bounds(self, level: float) -> np.ndarray:
        return np.stack([regime.bounds(level) for regime in self.each_regime], axis=2)

    @cached
    def _rows(self) -> np.ndarray:
        rows = self.break_rows[:, : self.most] + [0, 1, 0]  # a gap may be a regime's first row
        return np.nan_to_num(rows, nan=-1).astype(np.int64)

    @cached
    def instants(self) -> np.ndarray:
        """The times of `_rows`, as NumPy holds them."""
        return from_stamps(self.break_stamps[:, : self.most], self.description.memory)

    @cached
    def zone(self) -> ZoneName:
        """Joined fits that had different ones are shown in UTC."""
        memory = self.description.memory
        return (memory.get(ZONE) or "UTC") if memory.get(HAS_ZONE) else None

    @cached
    def _times(self) -> np.ndarray:
        return in_calendar(self.instants, self.description.memory)

    positions = property(lambda self: self._rows[..., 0])
    position_bounds = property(lambda self: self._rows[..., 1:])
    times = property(lambda self: self._times[..., 0])
    time_bounds = property(lambda self: self._times[..., 1:])

    @derived
    def bic_by_breaks(self) -> np.ndarray:
        return self.bic[:, None] + self.bic_above

    def break_columns(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """With a row for each break, and whose each is."""
        fits, number = np.nonzero(self.positions >= 0)
        rows = self._rows[fits, number].T
        times = _for_table(self._times[fits, number].T)
        columns = {"break": number}
        for name, values in ("position", rows), ("time", times):
            columns |= dict(
                zip((name, f"{name}_lower", f"{name}_upper"), values.copy(), strict=True)
            )
        return fits, columns

    def regime_columns(self, level: float) -> tuple[np.ndarray, dict[str, Any]]:
        """With a row for each regime and term, and whose each is."""
        exists = np.arange(self.most + 1) <= self.n_breaks[:, None]
        fits, regime, term = places = np.nonzero(
            np.broadcast_to(exists[..., None], self.regime_coef.shape)
        )
        lower, upper = self.regime_bounds(level)
        return fits, {
            "regime": regime,
            "term": (np.array(self.description.terms, object), term),
            "coef": self.regime_coef[places],
            "stderr": self.regime_stderr[places],
            "lower": lower[places],
            "upper": upper[places],
        }

    def own_tables(self) -> list[list[list]]:
        if not self.n_breaks.any():
            return []
        breaks: dict[str, Any] = self.break_columns()[1]
        if "on" not in self.description.used:
            breaks = {name: own for name, own in breaks.items() if name not in _TIMES}
        elif self.zone is not None:
            breaks |= {name: [as_shown(own, self.zone) for own in breaks[name]] for name in _TIMES}
        regimes = self.regime_columns(0.95)[1]
        names, term = regimes["term"]
        regimes["term"] = names[term]
        return [
            [
                list(columns),
                *(list(map(_as_cell, row)) for row in zip(*columns.values(), strict=True)),
            ]
            for columns in (breaks, regimes)
        ]


def _as_cell(value: Any) -> Any:
    if isinstance(value, np.timedelta64):
        return str(value.astype("m8[us]").item())
    return value if isinstance(value, np.generic) else str(value)


class BreaksFit(Fit):
    """What `mf.breaks` returns. `coef` and all that follows from it are the last regime's.

    Axes of breaks and regimes are as long as the fit with the most needs. The others are padded
    with NaN or NaT, and their positions with −1.
    """

    n_breaks = Statistic("The number of breaks.")
    pvalue_break = Statistic("The test of no break against the best one, allowing for the search.")
    sup_f = Statistic("That break's Wald statistic, which is F times the number of terms.")
    ar1 = Statistic("The errors' lag-one correlation, if it was estimated.")
    positions = Statistic("Each new regime's first usable row, counted along its series from 0.")
    position_bounds = Statistic("The first and last rows of each break's interval, on a last axis.")
    times = Statistic("The times of the `positions`; or their numbers, if the rows have none.")
    time_bounds = Statistic("Each change came after the first of these, and by the second.")
    regime_coef = Statistic("Each regime's coefficients, as (*shape, regimes, terms).")
    regime_stderr = Statistic("Their standard errors, which take the breaks as known.")
    bic_by_breaks = Statistic("The criterion of the best partition with 0, 1, ... breaks.")

    def tidy_breaks(self) -> Any:
        """The breaks and their intervals, as a table with a row for each.

        Returns
        -------
        frame
            In the input's frame library, or in pandas for arrays.

        Examples
        --------
        >>> frame = {"y": [1, 2, 1, 2, 1, 8, 9, 8, 9, 8], "year": np.arange(2001, 2011)}
        >>> mf.breaks("y ~ 1", frame, on="year").tidy_breaks()[["position", "time", "time_lower"]]
           position    time  time_lower
        0         5  2006.0      2005.0
        """
        statistics = self._statistics
        fits, columns = statistics.break_columns()
        table = tables.build(statistics.description, columns, fits=fits)
        keys = [label.name for label in statistics.description.labels]
        return in_zone(table, [free_name(name, keys) for name in _TIMES], statistics.zone)

    def tidy_regimes(self, level: float = 0.95) -> Any:
        """The coefficients of all regimes, as a table with a row for each fit, regime and term.

        Parameters
        ----------
        level : float
            The confidence level of the columns "lower" and "upper".

        Returns
        -------
        frame
            In the input's frame library, or in pandas for arrays.

        Examples
        --------
        >>> mf.breaks("y ~ 1", {"y": [1, 2, 1, 2, 1, 8, 9, 8, 9, 8]}).tidy_regimes().round(2)
           regime       term  coef  stderr  lower  upper
        0       0  intercept   1.4    0.24   0.84   1.96
        1       1  intercept   8.4    0.24   7.84   8.96
        """
        fits, columns = self._statistics.regime_columns(check_level(level))
        return tables.build(self._statistics.description, columns, fits=fits)

    def to_xarray(self, level: float = 0.95) -> Any:
        # Lazy blocks must agree, so the axes are as long as the call allows.
        statistics = self._statistics
        spare = max((statistics.description.memory[MOST_BREAKS] or 0) - statistics.most, 0)
        dataset = super().to_xarray(level)
        *dims, term = dataset["coef"].dims
        taken = [*dataset.variables, *dataset.dims]
        breaks, regimes, bound = (free_name(name, taken) for name in ("break", "regime", "bound"))
        axes = {
            "positions": [breaks],
            "position_bounds": [breaks, bound],
            "times": [breaks],
            "time_bounds": [breaks, bound],
            "regime_coef": [regimes, term],
            "regime_stderr": [regimes, term],
        }
        for name, own in axes.items():
            values = _lengthened(getattr(self, name), len(dims), spare)
            dataset[free_name(name, taken)] = [*dims, *own], values
        return dataset

    to_xarray.__doc__ = Fit.to_xarray.__doc__


DERIVED = frozenset(
    {"positions", "position_bounds", "times", "time_bounds"}
    | {"regime_coef", "regime_stderr", "bic_by_breaks"}
)
