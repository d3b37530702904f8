"""The values of y at which curves are inverted, each paired with its fit."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..._engine.machine import check_memory
from ..._inputs.containers.frames import is_frame, is_tabular, wrap
from ..._inputs.containers.labels import Label
from ..._inputs.containers.lazy_tables import collected, require_order
from ..._inputs.containers.shapes import broadcast, resolve
from ..._inputs.containers.source import PlainCoding, Source, read_block
from ..._inputs.formula.coding import as_frame
from ..._inputs.keys.by import read_keys
from ..._inputs.reading import read_source
from ..._results.description import Description
from ..._results.rows.positions import Matcher, recall_argument
from ..._warnings import warn
from .sharing.coding import Layout, layout_of

# For the check of memory: the bytes for each value, and the values that a fit's grids amount to.
_BYTES_PER_VALUE = 200
_GRID_VALUES = 20


class Readings(NamedTuple):
    statistics: Any  # of the fits; or, for readings that have keys, of each one's fit
    layout: Layout
    y: np.ndarray  # (curves, values)
    given_shape: tuple[int, ...]  # of y for every fit
    source: Source | None  # in which to look up columns

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the answer."""
        if not self.layout.sharing:
            return self.given_shape
        return (*self.layout.description.shape, self.layout.groups * self.y.shape[1])

    def weights(self, given: Any, x: np.ndarray) -> np.ndarray:
        """Shaped like y. `x` is the solution, at which a function gives the weight."""
        if callable(given):
            found = _as_weights(given(x.reshape(self.shape).copy()), self.shape)
            return found.reshape(x.shape)
        description = self.layout.description
        if self.source is not None:
            given = _recalled_weights(description, self.source, given)
        if given is None and "weights" in description.used:
            raise ValueError(
                "The fit used weights=, so the new readings need theirs too, in the same unit. "
                "Pass numbers, or a function of x such as weights=lambda x: 1 / x**2. For a level "
                "that is known exactly, pass replicates=np.inf."
            )
        found = _as_weights(1 if given is None else given, self.given_shape)
        by_fit = found.reshape(len(self.statistics.tables), self.y.shape[1])
        return np.repeat(by_fit, self.layout.groups, axis=0)


def _recalled_weights(description: Description, source: Source, given: Any) -> Any:
    """As given, or else the column that the fit named; or None."""
    if given is not None:
        return resolve(source, given, "weights")
    try:
        return recall_argument(description, source, "weights", None, True)
    except ValueError:
        return None


def _as_weights(given: Any, shape: tuple[int, ...]) -> np.ndarray:
    """A reading whose weight is not positive has no interval."""
    if isinstance(given, str):
        raise TypeError(f"weights is the name {given!r}, but the readings are not a frame.")
    weights = read_block(given, "weights", "D").floats()
    if weights.ndim > len(shape) or not _suits(weights, shape):
        raise ValueError(f"weights has shape {weights.shape}; pass one for each reading: {shape}.")
    return np.broadcast_to(np.where(weights > 0, weights, np.nan), shape)


def _suits(values: np.ndarray, shape: tuple[int, ...]) -> bool:
    """Whether they are a number, a list for all the fits, or a list for each."""
    if values.ndim <= 1:
        return values.size == 1 or values.shape == shape[-1:]
    return values.ndim == len(shape) and broadcast(values.shape, shape) == shape


def _as_source(description: Description, y: Any, by: Any) -> Source | None:
    """Of readings that have keys, or that are a frame's column. They are its one regressor."""
    coding: Any = description.coding
    y = as_frame(y).to_native() if isinstance(y, dict) else y
    names = None
    if is_tabular(y) and is_frame(frame := wrap(y, "y")):
        names = (description.response_name,)
        if names[0] not in frame.columns:
            if by is None and not {*(description.used.get("by") or ())} & {*frame.columns}:
                return None  # a table of numbers, with a row for each fit
            raise ValueError(f"The readings need a column {names[0]!r}, as the response was named.")
    elif by is None:
        return None
    source = read_source(PlainCoding(coding.time_unit, names, vector=True), y, None, False, None)  # type: ignore[arg-type]
    if source.regressors[0].values.ndim > 2:
        raise ValueError(f"y has shape {np.shape(y)}; with by=, pass one reading for each key.")
    return source


def _with_own_fits(fit: Any, source: Source, y: np.ndarray, by: Any) -> Readings:
    """Each reading gets a copy of its group's fit."""
    description = fit._statistics.description
    if len(description.shape) != 1 or description.varying("row"):
        raise ValueError(
            "Readings that have keys need one fit for each group, and these fits also have "
            "windows or other axes. Select those first, as with fit.latest() or fit[:, 0]."
        )
    matcher = Matcher(description, fit._statistics.runner(), by)
    positions = matcher.group_positions(source, len(y))
    if unseen := np.count_nonzero(positions < 0):
        warn(f"{unseen:,} rows have a group key that the fit has not seen. Their results are NaN.")
    keys = read_keys(source, matcher.by, len(y))
    names = [label.name for label in description.varying("group")]
    names = keys.names if set(keys.names) == set(names) else names
    labels = [Label(name, "group", 0, own) for name, own in zip(names, keys.columns, strict=True)]

    statistics = fit[np.maximum(positions, 0)]._statistics
    layout = layout_of(statistics.description.replace(labels=labels))
    y = np.repeat(np.where(positions < 0, np.nan, y)[:, None], layout.groups, axis=0)
    return Readings(statistics, layout, y, (len(positions),), source)


def _for_all_fits(fit: Any, source: Source | None, y: np.ndarray) -> Readings:
    shape = (*fit.shape, *y.shape[-1:])
    if not _suits(y, shape):
        raise ValueError(
            f"y has shape {y.shape}; pass a number, a list, or a list for each fit: {shape}."
        )
    layout = layout_of(fit._statistics.description)
    y = np.broadcast_to(y, shape).reshape(len(fit._statistics.tables), math.prod(y.shape[-1:]))
    return Readings(fit._statistics, layout, np.repeat(y, layout.groups, axis=0), shape, source)


def read_readings(fit: Any, y: Any, by: Any) -> Readings:
    """The arguments are those of `invert`."""
    description = fit._statistics.description
    if description.inputs != 1:
        raise ValueError("Only a curve of one predictor can be inverted.")
    if by is not None and not description.varying("group"):
        raise ValueError("by= was passed, but the fit has no groups.")
    require_order(y, "y")
    y = collected(y)
    source = _as_source(description, y, by)
    y = read_block(y, "y", "D").floats() if source is None else source.regressors[0].floats()[:, 0]

    have_keys = source is not None and bool(description.varying("group"))
    fits, values = (len(y), 1) if have_keys else (math.prod(fit.shape), math.prod(y.shape[-1:]))
    curves = fits * layout_of(description).groups
    check_memory(_BYTES_PER_VALUE * curves * max(values, _GRID_VALUES), "That many inversions")
    if source is not None and have_keys:
        return _with_own_fits(fit, source, y, by)
    return _for_all_fits(fit, source, y)
