"""How the rows of a formula's frame belong to fits, and follow each other in time."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from ..._engine.data import FREQUENCY
from ..._engine.machine import check_memory
from ..._engine.runner import Runner
from ..containers.arrays import masked
from ..containers.source import Source, read_block
from ..keys.by import Keys, read_column, read_keys
from ..keys.groups import Groups, find_groups
from ..keys.series import Series, read_times, sort_rows
from . import rounding
from .partition import Partition
from .rounding import Value

_NOISE_ROWS = 64  # evenly spaced over the table, at which noise is measured
_TRIED_PER_GROUP = 12  # rows, among which nearly every group has a second


def _tied_times(series: Series, place: int, has_keys: bool) -> ValueError:
    first, second = (place - 1, place) if series.order is None else series.order[place - 1 :][:2]
    advice = (
        "They have the same keys too, so drop one, or add a key that tells them apart"
        if has_keys
        else "Say whose rows follow each other, as in lag(x, by=firm, on=year), or pass by= to "
        "fit each firm alone"
    )
    return ValueError(
        f"lag needs one row for each time, and rows {first} and {second} share a time. {advice}"
    )


@dataclasses.dataclass
class Layout:
    runner: Runner
    source: Source  # which so far can only look up columns
    rows: int
    argument: Callable[[Source, str], Any]  # the fit's, by name, or its cov's "times"
    # What a fit sees of these rows: a group's, a window's, a part of a stream, or only examples.
    kind: Literal["groups", "windows", "chunk", "outline"] = "groups"
    # For new rows, each one's place in what was learned per group, or -1.
    find_owners: Callable[[Source, int], np.ndarray] | None = None
    settles: bool = True  # whether `settle` may change a value
    has_settled: bool = False  # whether it has
    examples: list[np.ndarray] = dataclasses.field(default_factory=list)  # a row for each time
    # Each row's earlier row, for every lag that does not say whose past it is.
    lags_without_keys: list[np.ndarray] = dataclasses.field(default_factory=list)
    hidden: np.ndarray | None = None  # the rows that a cross-validation holds out

    @functools.cached_property
    def keys(self) -> Keys | None:
        by = self.argument(self.source, "by")
        return None if by is None else read_keys(self.source, by, self.rows)

    def with_copies(self, rows: Any) -> Any:
        """These of the fitted rows, each as many times as it counts. `rows` is a mask, or all."""
        if self.hidden is not None:
            rows = ~self.hidden if isinstance(rows, slice) else rows & ~self.hidden
        value = self.argument(self.source, FREQUENCY) if self.kind == "groups" else None
        if value is None:
            return rows
        copies = read_block(self.source.resolve(value, FREQUENCY), FREQUENCY, "D").floats()
        if copies.shape not in ((), (self.rows,)):
            raise ValueError("a transform is learned once, so freq_weights must be one column")
        copies = np.nan_to_num(np.broadcast_to(copies, self.rows)[rows], posinf=0).clip(0)
        check_memory(int(32 * copies.sum()), "The copies of the rows that a transform learns from")
        return np.repeat(np.arange(self.rows)[rows], copies.astype(np.int64))

    def column(self, name: str) -> Any:
        value = self.argument(self.source, name)
        return None if value is None else read_column(self.source, value, "on", self.rows)

    @property
    def groups(self) -> Groups | None:
        return None if self.keys is None else self.keys.groups(self.runner)

    def partition(self) -> Partition:
        if not (groups := self.groups):
            return Partition.whole(self.rows)
        return Partition(np.ascontiguousarray(groups.codes()), len(groups))

    @functools.cached_property
    def owners(self) -> np.ndarray:
        assert self.find_owners is not None
        return self.find_owners(self.source, self.rows)

    @functools.cached_property
    def _pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Two rows of each group, which seldom are the same one."""
        groups = self.groups
        if groups is None:
            return np.array([0]), np.array([self.rows - 1])
        if groups.starts is not None and groups.stops is not None:
            return groups.starts, groups.stops - 1
        others = groups.rows.copy()
        rows = np.arange(0, self.rows, max(self.rows // (_TRIED_PER_GROUP * len(groups)), 1))
        rows = rows[groups.rows[groups.codes()[rows]] != rows]
        others[groups.codes()[rows]] = rows
        return groups.rows, others

    @functools.cached_property
    def noise_rows(self) -> np.ndarray:
        """Those at which noise is measured: one of each group, and then some all over the table."""
        spaced = np.arange(0, self.rows, self.rows // _NOISE_ROWS + 1)
        by_group = self.rows and self.settles and self.kind in ("groups", "windows")
        return np.concatenate([self._pairs[0], spaced]) if by_group else spaced

    @functools.cached_property
    def _in_time(self) -> tuple[np.ndarray, np.ndarray]:
        series = sort_rows(self.runner, self.rows, self.groups, self.column("on"))
        return series.row_numbers(), series.edges

    def settle(self, value: Value, needed: bool = True) -> Value:
        """Remove variation that is only noise. That is `needed` if no solver gets its bounds."""
        if value.find_noise is None or value.values.ndim != 1 or not (self.rows and self.settles):
            return value
        if self.kind == "groups":
            settled = rounding.settle_groups(value, self.noise_rows, self._pairs[1], self.partition)
        elif value.is_stored or not (needed or rounding.exceeds_bounds(value, self.noise_rows)):
            return value
        elif self.kind == "windows":
            settled = rounding.settle_runs(value, self.noise_rows, *self._in_time)
        else:
            settled = rounding.settle_zeros(value, self.noise_rows)
        self.has_settled |= settled is not value
        return settled

    def series(self, by: list, on: Any, across: bool, allow_ties: bool = False) -> Series:
        """The rows that follow each other: within `by`, and unless `across`, within each fit."""
        keys = by if across or self.keys is None else [*self.keys.columns, *by]
        groups = find_groups(self.runner, keys, sort=False) if by else self.groups
        series = sort_rows(self.runner, self.rows, groups, on)
        if series.times is not None and not allow_ties:
            tied = np.flatnonzero(series.times[1:] == series.times[:-1]) + 1
            if len(tied := tied[~np.isin(tied, series.edges)]):
                raise _tied_times(series, tied[0], bool(keys))
        return series

    def steps(self, on: Any, known: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """The distinct times, with those `known`, and each row's place among them."""
        times, null = read_times(on)
        groups = find_groups(self.runner, [masked(times, null)])
        self.examples.append(groups.rows)
        own = times[groups.rows if null is None else groups.rows[:-1]]  # the nulls come last
        distinct = own if known is None or not len(known) else np.union1d(known, own)
        return distinct, np.append(np.searchsorted(distinct, own), 0)[groups.codes()]
