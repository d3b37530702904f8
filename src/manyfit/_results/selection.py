"""Choosing fits from a batch, by position or by key."""

import dataclasses
import itertools
import math
from typing import Any

import numpy as np

from .._engine.runner import Runner
from .._extras import require
from .._inputs.columns import match_keys
from .._inputs.frames import library_of
from .._inputs.keys import as_key_column, key_array, plain_keys, take
from .._inputs.labels import Label, along, free_name
from .description import Description


def _by_label(description: Description, mask: Any) -> np.ndarray:
    cube, xr = description.cube, require("xarray", "xarray")
    assert cube is not None
    dims = [cube.dim if dim is None else dim for dim in description.cube_dims()]
    if not set(mask.dims) <= set(dims):
        raise ValueError(f"The mask has dimensions {mask.dims}, and the fits have {tuple(dims)}.")
    whole = xr.DataArray(np.empty(description.shape, bool), dims=dims).assign_coords(
        cube.coords.coords
    )
    return mask.reindex_like(whole, fill_value=False).broadcast_like(whole).transpose(*dims).values


def _as_index(description: Description, index: Any) -> tuple:
    if library_of(index) == "xarray" and index.dtype == bool and description.cube is not None:
        return (_by_label(description, index),)
    parts = index if isinstance(index, tuple) else (index,)
    if any(isinstance(part, str) for part in parts):
        raise TypeError("Fits are selected by position. For a group, use fit.group(key).")
    plain = slice | type(Ellipsis) | type(None) | int | np.integer
    parts = tuple(part if isinstance(part, plain) else np.asarray(part) for part in parts)
    return tuple(
        p.astype(np.int64) if isinstance(p, np.ndarray) and not p.size and p.dtype != bool else p
        for p in parts
    )


def _sources(index: tuple, before: int, after: int) -> list[list[int]]:
    """For each axis of a selection, the old axes that run along it, by NumPy's rules."""

    def span(part: Any) -> int:
        is_mask = isinstance(part, np.ndarray) and part.dtype == bool
        return part.ndim if is_mask else int(part is not None and part is not Ellipsis)

    parts = index if any(part is Ellipsis for part in index) else (*index, Ellipsis)
    sources: list[list[int]] = []
    picked, places, axis = [], [], 0
    for part in parts:
        covered = list(
            range(axis, axis + (before - sum(map(span, parts)) if part is Ellipsis else span(part)))
        )
        if part is None or part is Ellipsis or isinstance(part, slice):
            sources += [[]] if part is None else [[k] for k in covered]
        else:
            picked += covered if np.ndim(part) else []
            places.append(len(sources))
        axis += len(covered)
    at = places[0] if len(set(places)) == 1 else 0
    return [*sources[:at], *[picked] * (after - len(sources)), *sources[at:]]


def _compact(codes: np.ndarray, constant: bool) -> np.ndarray:
    """Drop the axes that a label only repeats along."""
    if constant:
        return np.array(codes.flat[0])
    for axis in range(codes.ndim):
        first = codes[(*[slice(None)] * axis, slice(0, 1))]
        if codes.strides[axis] == 0 or (codes.ndim > 1 and (codes == first).all()):
            codes = first
    return np.array(codes)


def _select_coords(
    whole: Description, fits: np.ndarray, sources: list[list[int]], chosen: Description
) -> Description:
    """An axis keeps a dimension's name if that dimension alone runs along it."""
    assert whole.cube is not None
    xr, dims, coords = require("xarray", "xarray"), whole.cube_dims(), whole.cube.coords
    names: list[Any] = []
    for own in sources:
        alone = len(own) == 1 == sources.count(own) and dims[own[0]] is not None
        names.append(dims[own[0]] if alone else free_name("fit", names + dims))
    indexers = {}
    for axis, places in enumerate(np.unravel_index(fits, whole.shape) if whole.shape else ()):
        along_axes = [axis in own for own in sources]
        kept = np.zeros(
            [n if runs else 1 for n, runs in zip(fits.shape, along_axes, strict=True)], np.int64
        )
        line = (places if fits.size else kept)[
            tuple(slice(None) if runs else 0 for runs in along_axes)
        ]
        indexers[dims[axis]] = xr.Variable(list(itertools.compress(names, along_axes)), line)
    coords = coords.isel({dim: at for dim, at in indexers.items() if dim in coords.dims})
    split = fits.ndim - chosen.response_axes
    keyed = bool(chosen.varying("row") or chosen.varying("group"))
    return chosen.with_cube(
        batch=tuple(names[: max(split - keyed, 0)]), responses=tuple(names[split:]), coords=coords
    )


def select(description: Description, index: Any) -> tuple[np.ndarray, Description]:
    """The chosen fits' numbers, and their description."""
    shape, index = description.shape, _as_index(description, index)

    def pick(codes: np.ndarray) -> np.ndarray:
        return np.asarray(np.broadcast_to(codes, shape)[index])

    fits = pick(np.zeros((), np.int64)).copy()
    for axis, size in enumerate(shape):
        fits += pick(along(np.arange(size), axis, len(shape))) * math.prod(shape[axis + 1 :])
    sources, first = _sources(index, len(shape), fits.ndim), len(shape) - description.response_axes
    response_axes = len(
        list(itertools.takewhile(lambda own: min(own, default=first) >= first, sources[::-1]))
    )
    labels = []
    for label in description.labels:
        codes = label.code_array(shape)
        on_responses = label.role in ("response", "setting")
        constant = fits.size > 0 and (
            not codes.ndim or (response_axes == fits.ndim and not on_responses)
        )
        picked = pick(codes)
        constant |= fits.size > 0 and not any(picked.strides)
        codes, values = _compact(picked, constant), label.values
        if values is not None and codes.size < len(values):
            used, inverse = np.unique(codes, return_inverse=True)
            codes, values = inverse.reshape(codes.shape), take(values, used)
        labels.append(dataclasses.replace(label, codes=np.asarray(codes), values=values))
    chosen = description.replace(shape=fits.shape, response_axes=response_axes, labels=labels)
    if description.cube is not None:
        chosen = _select_coords(description, fits, sources, chosen)
    return fits.ravel(), chosen


def keyed_axis(description: Description) -> int:
    """The axis of groups or windows."""
    return len(description.shape) - description.response_axes - 1


def along_keyed_axis(description: Description, label: Label) -> Any:
    """A label's values for the groups or windows."""
    axis, codes = keyed_axis(description), label.code_array(description.shape)
    if codes.ndim:
        line = codes[tuple(slice(None) if k == axis else slice(0, 1) for k in range(codes.ndim))]
        if (line != codes).any():
            raise ValueError(f"This selection has mixed the axis of {label.name!r} with another.")
        codes = line.ravel()
    codes = np.broadcast_to(codes, description.shape[axis]) if axis >= 0 else codes.ravel()
    return codes if label.values is None else take(label.values, np.array(codes))


def keys(description: Description) -> np.ndarray | None:
    labels = [label for label in description.labels if label.role == "row"]
    labels = labels or [label for label in description.labels if label.role == "group"]
    if not labels:
        return None
    columns = [plain_keys(along_keyed_axis(description, label)) for label in labels]
    if len(columns) > 1:
        joined = np.empty(
            len(columns[0]), [(str(k.name), c.dtype) for k, c in zip(labels, columns, strict=True)]
        )
        for label, column in zip(labels, columns, strict=True):
            joined[str(label.name)] = column
        columns = [joined]
    return (
        np.array(columns[0]) if keyed_axis(description) >= 0 else np.array(columns[0]).reshape(())
    )


class GroupIndex:
    def __init__(self, description: Description) -> None:
        self._description = description

    def find(self, key: Any) -> tuple:
        return find_group(self._description, key)


def find_group(description: Description, key: Any) -> tuple:
    """The index that selects a group's fits."""
    labels = description.varying("group")
    if not labels:
        raise ValueError("This fit has no groups; it was not made with by=.")
    parts: Any = key if isinstance(key, tuple | list | np.void) else (key,)
    names = [label.name for label in labels]
    if len(parts) != len(labels):
        raise ValueError(f"The key {key!r} has {len(parts)} parts, and the groups are by {names}.")
    wanted = [as_key_column(np.fromiter([part], object, 1), "key") for part in parts]
    known = [along_keyed_axis(description, label) for label in labels]
    for k, column in enumerate(known):  # 0.1 stands for the nearest float32 too
        if (
            wanted[k].dtype.kind
            == "f"
            == (dtype := key_array(take(column, np.arange(0)))[0].dtype).kind
        ):
            wanted[k] = wanted[k].astype(dtype)
    try:
        found = np.flatnonzero(match_keys(Runner(), known, wanted, names, reverse=True) == 0)
    except TypeError as error:
        raise KeyError(f"No group has the key {key!r}. {error}") from None
    if not len(found):
        raise KeyError(f"No group has the key {key!r}.")
    several = len(found) > 1 or bool(description.varying("row"))
    return (*[slice(None)] * keyed_axis(description), found if several else int(found[0]))
