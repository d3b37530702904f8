"""What runs on Dask's workers. A task may run twice, so none changes its inputs."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from dask import delayed

from ..._engine.machine import task_threads
from ..._inputs.containers.frames import library_of
from ..._inputs.formula.parts import OneSided, split_formula
from ..._inputs.options import Keywords
from ..._options import HAC, Cluster, Decay, Expanding, Nearest, Rolling
from ..._results.finish import in_part
from ..._results.fit import Fit
from ..._spec import Spec
from ..streams.accumulator import Accumulator

Path = tuple[str, Any]  # an argument's name, and the field or position inside it, if any
_HOLDERS = HAC, Cluster, Decay, Expanding, Nearest, Rolling
_FIELDS_WITH_ROWS = "ids", "ids2", "on", "within", "coords"
GROUPS = "\0groups"  # among a part's positions, those of its groups
_NOT_STREAMED = "cov", "window", "absorb", "progress"
_MERGED_AT_ONCE = 8


class Part(NamedTuple):
    fit: Fit
    positions: dict[str, np.ndarray]  # by label, where its fits or rows lie in the whole call


class Call:
    """An estimator's arguments, whose data can be replaced by a block of it."""

    def __init__(self, estimator: Callable, arguments: dict[str, Any]) -> None:
        self.estimator, self.arguments = estimator, arguments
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
        lists = (
            "by",
            "absorb",
            *self.spec.with_role("regressors", "columns", "factors", "slopes", "equation"),
        )
        return type(value) in ((list, tuple) if name in lists else (tuple,) if name == "x" else ())

    def leaves(self) -> Iterator[tuple[Path, Any]]:
        for name, value in self.arguments.items():
            if isinstance(value, _HOLDERS):
                yield from (((name, f), getattr(value, f, None)) for f in _FIELDS_WITH_ROWS)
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

    def own(self) -> dict[str, Any]:
        """The arguments that are neither data nor shared options."""
        shared = {"X", "y", *Keywords.__annotations__}
        return {name: value for name, value in self.arguments.items() if name not in shared}

    @property
    def accumulates(self) -> bool:
        """Whether its rows may stay apart."""
        cov, window = self.arguments.get("cov", "classical"), self.arguments.get("window")
        formula = getattr(design := self.arguments.get("X"), "formula", design)
        absorbs = isinstance(formula, str) and split_formula(formula).effects
        plain = window is None and not absorbs and self.arguments.get("absorb") is None
        plain &= not isinstance(design, OneSided)
        streams = self.spec.streams is not None and self.spec.streams(self.arguments)
        return streams and plain and isinstance(cov, str) and cov == "classical"


@contextlib.contextmanager
def as_task() -> Iterator[None]:
    """One thread unless the call asks for more, since Dask runs a task on each core; no warning."""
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
    options = {k: v for k, v in call.arguments.items() if k not in {*_NOT_STREAMED, *call.own()}}
    X, y = options.pop("X"), options.pop("y", None)
    rows = {name: options.pop(name, None) for name in ("by", "weights", "freq_weights")}
    if library_of(y) == "pandas" and hasattr(X, "formula"):
        return Accumulator(X, **options).update(y, **rows)
    return Accumulator(**options).update(X, y, **rows)


@as_task()
def _merge(*parts: Accumulator) -> Accumulator:
    whole = copy.copy(parts[0])
    for part in parts[1:]:
        whole.merge(part)
    return whole


@as_task()
def _fit_accumulated(whole: Accumulator, fit: Callable, positions: dict[str, np.ndarray]) -> Part:
    return Part(fit(whole), positions)


def merge_and_fit(call: Call, accumulators: list, positions: dict[str, np.ndarray]) -> Any:
    """From delayed accumulators to a delayed part."""
    while len(accumulators) > 1:
        starts = range(0, len(accumulators), _MERGED_AT_ONCE)
        accumulators = [delayed(_merge)(*accumulators[k : k + _MERGED_AT_ONCE]) for k in starts]
    fit = functools.partial(Accumulator.fit, estimator=call.estimator, **call.own())
    return delayed(_fit_accumulated)(accumulators[0], fit, positions)


def placed(part: Part) -> Fit:
    """With its positions counted in the whole call."""
    statistics, labels = part.fit._statistics, []
    for label in statistics.description.labels:
        if label.role in ("batch", "response", "row") and label.name in part.positions:
            known = part.positions[label.name]
            if label.values is None or label.role == "row":
                label = dataclasses.replace(
                    label, values=known if label.values is None else known[label.values]
                )
        labels.append(label)
    return Fit(statistics.tables, statistics.description.replace(labels=labels), statistics.threads)


@as_task()
def table(part: Part, method: str, categorical: list[Any], *arguments: Any) -> Any:
    """Keys whose categories differed between partitions are categorical again."""
    return getattr(placed(part), method)(*arguments).astype(dict.fromkeys(categorical, "category"))


@as_task()
def dataset(part: Part, level: float) -> Any:
    """Shuffled windows say which rows they are. Other positions need no coordinates."""
    return (placed(part) if "row" in part.positions else part.fit).to_xarray(level)
