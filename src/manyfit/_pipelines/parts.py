"""A call, and what runs on the workers of Dask or Spark for a part of it.

A task may run twice, so none changes its inputs.
"""

import contextlib
import copy
import dataclasses
import numbers
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._checks import check_flag
from .._engine.machine import task_threads
from .._engine.runner import Runner
from .._inputs.containers.frames import has_own_index, library_of, narwhals, wrap
from .._inputs.formula.coding import FormulaCoding, alone
from .._inputs.formula.factors import find_levels
from .._inputs.formula.text.parts import OneSided, split_formula
from .._inputs.keys.groups import FoundKeys, as_key_column
from .._inputs.options import Keywords, Options
from .._inputs.reading import (
    FIELDS_WITH_ROWS,
    columns_wanted,
    is_formula,
    parse_formula,
    require_columns,
)
from .._options import HAC, Cluster, Decay, Expanding, Nearest, Rolling
from .._results.finish import in_part
from .._results.fit import Fit
from .._spec import SEVERAL_COLUMNS, Spec
from .streams.accumulator import Accumulator

Path = tuple[str, Any]  # an argument's name, and the field or position inside it, if any
Apply = Callable[[Fit, Any], Any]  # from fits and some of their rows, to a table
_HOLDERS = HAC, Cluster, Decay, Expanding, Nearest, Rolling
GROUPS = "\0groups"  # among a part's positions, those of its groups
_NOT_STREAMED = "cov", "window", "absorb", "progress"
ROW = "\0row"  # a name that no caller's column has


class Part(NamedTuple):
    fit: Fit
    positions: dict[str, np.ndarray]  # by label, where its fits or rows lie in the whole call


class Call:
    """An estimator's arguments, whose data can be replaced by a block of it."""

    def __init__(self, estimator: Callable, arguments: dict[str, Any]) -> None:
        self.estimator = estimator
        self.arguments = arguments
        self.spec: Spec = estimator.spec  # type: ignore[attr-defined]
        shared = "y", "weights", "freq_weights", "absorb", "by", "cov", "window"
        self.with_rows = *shared, *self.spec.row_arguments()
        # With the number of axes that follow those of the fits.
        self.per_fit = {
            name: int(self.spec.arguments[name] == "start")
            for name in self.spec.with_role("fit", "grid", "start")
        }
        self.design = "x" if "x" in arguments else "X"

    def _lists_columns(self, name: str, value: Any) -> bool:
        """Whether this argument may be a list of columns, and is a list."""
        several = self.spec.with_role(*SEVERAL_COLUMNS)
        if name in ("by", "absorb", *several):
            return type(value) in (list, tuple)
        return name == "x" and type(value) is tuple

    def leaves(self) -> Iterator[tuple[Path, Any]]:
        """Each argument, or each of its fields or listed columns that may hold rows."""
        for name, value in self.arguments.items():
            if isinstance(value, _HOLDERS):
                yield from (((name, f), getattr(value, f, None)) for f in FIELDS_WITH_ROWS)
            elif self._lists_columns(name, value) and any(map(np.ndim, value[:64])):
                yield from (((name, k), item) for k, item in enumerate(value))
            else:
                yield (name, None), value

    def replace(self, leaves: dict[Path, Any]) -> "Call":
        arguments = dict(self.arguments)
        for (name, inner), value in leaves.items():
            outer = arguments[name]
            if isinstance(inner, str):
                outer = copy.copy(outer)  # its checks would refuse a field that is yet to be filled
                object.__setattr__(outer, inner, value)
                value = outer
            elif inner is not None:
                value = type(outer)([*outer[:inner], value, *outer[inner + 1 :]])
            arguments[name] = value
        return Call(self.estimator, arguments)

    def shared(self) -> dict[str, Any]:
        """The options that an accumulator takes."""
        known = Keywords.__annotations__.keys() - _NOT_STREAMED
        return {name: value for name, value in self.arguments.items() if name in known}

    def names_its_rows(self) -> bool:
        """Whether all that goes with the rows, but the response, is a name or one number."""
        rows = [v for (name, _), v in self.leaves() if name in self.with_rows and name != "y"]
        lists = [v for v in rows if isinstance(v, list | tuple)]
        plain = all(v is None or isinstance(v, str | numbers.Real | list | tuple) for v in rows)
        return plain and all(isinstance(item, str) for v in lists for item in v[:64])

    def parse(self, empty: Any) -> tuple[FormulaCoding, set]:
        """Its formula, and the names of all the columns that it may use."""
        shared = {k: v for k, v in self.arguments.items() if k in Keywords.__annotations__}
        options = Options.of(
            self.spec, shared, **{k: self.arguments.get(k) for k in self.spec.row_arguments()}
        )
        coding = parse_formula(self.arguments[self.design], empty, options)
        require_columns(coding, empty)
        return coding, columns_wanted(coding, options)

    def own(self) -> dict[str, Any]:
        """The arguments that are neither data nor shared options."""
        shared = {"X", "y", *Keywords.__annotations__}
        return {name: value for name, value in self.arguments.items() if name not in shared}

    @property
    def accumulates(self) -> bool:
        """Whether totals of its rows are enough, so that the rows may stay apart."""
        given = self.arguments
        design = given.get("X")
        formula = getattr(design, "formula", design)
        if isinstance(formula, str) and split_formula(formula).effects:
            return False
        if self.spec.streams is None or not self.spec.streams(given):
            return False
        if given.get("window") is not None or given.get("absorb") is not None:
            return False
        if isinstance(design, OneSided) or (given.get("dim") is not None and is_formula(design)):
            return False
        cov = given.get("cov", "classical")
        return isinstance(cov, str) and cov == "classical"


@contextlib.contextmanager
def as_task() -> Iterator[None]:
    """One thread unless the call asks for more, since an engine runs a task on each core; no
    warning.
    """
    tokens = task_threads.set(1), in_part.set(True)
    try:
        yield
    finally:
        task_threads.reset(tokens[0])
        in_part.reset(tokens[1])


@as_task()
def fit_part(call: Call, positions: dict[str, np.ndarray]) -> Part:
    return Part(call.estimator(**call.arguments | {"progress": False}), positions)


@as_task()
def to_accumulator(call: Call) -> Accumulator:
    options = call.shared()
    X = call.arguments["X"]
    y = call.arguments.get("y")
    rows = {name: options.pop(name, None) for name in ("by", "weights", "freq_weights")}
    if hasattr(X, "formula"):
        return Accumulator(X, **options).update(y, **rows)
    return Accumulator(**options).update(X, y, **rows)


@as_task()
def merged(*parts: Accumulator) -> Accumulator:
    whole = copy.copy(parts[0])
    for part in parts[1:]:
        whole.merge(part)
    return whole


@as_task()
def fit_accumulated(call: Call, whole: Accumulator, positions: dict[str, np.ndarray]) -> Part:
    return Part(whole.fit(call.estimator, **call.own()), positions)


@as_task()
def examples_of(coding: FormulaCoding, frame: Any) -> Any:
    """Rows that show every level of every factor."""
    rows = copy.deepcopy(coding).rows_of_levels(Runner(), frame) if len(frame) else slice(0)
    return wrap(frame, "")[rows, :].to_native()


def learn_from(coding: FormulaCoding, *frames: Any) -> FormulaCoding:
    coding = copy.deepcopy(coding)
    if library_of(frames[0]) == "pandas":  # which alone joins columns of different dtypes
        coding.outline(sys.modules["pandas"].concat(frames))
    else:
        tables = [wrap(frame, "") for frame in frames]
        coding.outline(
            narwhals().concat([own for own in tables if len(own)] or tables[:1]).to_native()
        )
    return coding


def steps_through_times(fit: Fit) -> bool:
    """Whether a lag counts the distinct times of the whole table, which a part lacks some of."""
    return bool(getattr(fit._statistics.description.coding, "times", None))


@as_task()
def times_in(fit: Fit, frame: Any) -> dict[str, np.ndarray]:
    """Those of these new rows, for each lag's `on`."""
    coding: Any = copy.deepcopy(fit._statistics.description.coding)
    coding.times = {}
    if len(frame):
        coding.read(frame, None, False, lambda *_: alone(frame))
    return coding.times


def united_times(*found: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    names = {name for own in found for name in own}
    return {
        name: np.unique(np.concatenate([own[name] for own in found if name in own]))
        for name in names
    }


def knowing_times(fit: Fit, times: dict[str, np.ndarray]) -> Fit:
    """With those of all the new rows, beside the fitted ones."""
    if not times:
        return fit
    statistics = fit._statistics
    coding: Any = statistics.description.coding
    coding = dataclasses.replace(coding, times=united_times(coding.times, times))
    return Fit(statistics.tables, statistics.description.replace(coding=coding), statistics.threads)


def placed(part: Part) -> Fit:
    """With its positions counted in the whole call."""
    statistics = part.fit._statistics
    labels = []
    for label in statistics.description.labels:
        if label.role in ("batch", "response", "row") and label.name in part.positions:
            known = part.positions[label.name]
            if label.values is None or label.role == "row":
                label = dataclasses.replace(
                    label, values=known if label.values is None else known[label.values]
                )
        labels.append(label)
    return Fit(statistics.tables, statistics.description.replace(labels=labels), statistics.threads)


def _is_labelled(value: Any, keys: int) -> bool:
    """Whether an estimator matches it to the groups by its index."""
    if library_of(value) == "pandas" and hasattr(value, "iloc"):
        return has_own_index(value) and value.index.nlevels == keys
    return bool(getattr(value, "indexes", None))


def listed_by_position(call: Call, keys: int, responses: bool) -> list[str]:
    """The arguments that list a value for each of the whole frame's groups."""
    names = []
    for name, trailing in call.per_fit.items():
        value = call.arguments.get(name)
        if library_of(value) == "dask" or (
            name in call.spec.with_role("grid") and isinstance(value, list | tuple)
        ):
            continue
        if np.ndim(value) != 1 + responses + trailing or len(value) == 1:  # type: ignore[arg-type]
            continue
        if call.arguments.get("window") is not None:
            raise TypeError(
                f"With a lazy frame and a window, pass {name} as one value or a column of the "
                "frame."
            )
        if keys and not _is_labelled(value, keys):
            names.append(name)
    return names


def with_shared_keys(call: Call, gather: Callable[[Any], Any]) -> Call:
    """With a list of the keys that all its fits share. `gather` computes a column that has them
    all, from an argument's value.
    """
    arguments = dict(call.arguments)
    for name, listing in call.spec.shares_keys(arguments).items():
        if arguments.get(name) is not None and arguments.get(listing) is None:
            column = as_key_column(gather(arguments[name]), name)
            arguments[listing] = FoundKeys(find_levels(Runner(), column)[0])
    return Call(call.estimator, arguments)


def refuse_progress(call: Call) -> None:
    progress = call.arguments.get("progress")
    if progress is not None and check_flag(progress, "progress"):
        raise ValueError(
            "A lazy fit shows no bar of its own; use the engine's, and drop progress=."
        )


def has_windows(fit: Fit) -> bool:
    """Then each fit belongs to a row of one run of the frame. Another run may order the rows
    otherwise, so the fitted rows are predicted by a task that also fits them.
    """
    return bool(fit._statistics.description.varying("row"))


def needs_neighbours(fit: Fit) -> bool:
    """Whether a row's prediction depends on other rows, which must then be in its task."""
    description = fit._statistics.description
    lags = isinstance(description.coding, FormulaCoding) and description.coding.calls("lag")
    has_levels = description.used.keys() & description.spec.with_role("level", "combination")
    reads_series = getattr(description.spec.predictor, "reads_series", False)
    return bool(lags or reads_series or has_windows(fit) or has_levels)
