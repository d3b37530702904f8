"""Choosing fits from a batch, by position or by key."""

import dataclasses
import math
from typing import Any

import numpy as np

from .._engine.runner import Runner
from .._extras import require
from .._inputs.columns import match_keys
from .._inputs.keys import as_key_column, key_array, plain_keys, take
from .._inputs.labels import Label, along, free_name
from .description import Description


def _as_index(index: Any) -> tuple:
    parts = index if isinstance(index, tuple) else (index,)
    if any(isinstance(part, str) for part in parts):
        raise TypeError("Fits are selected by position. For a group, use fit.group(key).")
    plain = slice | type(Ellipsis) | type(None) | int | np.integer
    parts = tuple(part if isinstance(part, plain) else np.asarray(part) for part in parts)
    return tuple(
        p.astype(np.int64) if isinstance(p, np.ndarray) and not p.size and p.dtype != bool else p
        for p in parts
    )


def _response_axes(description: Description, index: tuple, ndim: int) -> int:
    """How many of the selection's last axes still run over responses alone."""
    first = len(description.shape) - description.response_axes
    used = [
        0
        if p is None or p is Ellipsis
        else p.ndim
        if isinstance(p, np.ndarray) and p.dtype == bool
        else 1
        for p in index
    ]
    arrays = [p for p in index if isinstance(p, np.ndarray) and p.ndim]
    picks = [k for k, p in enumerate(index) if isinstance(p, np.ndarray | int | np.integer)]
    if len(arrays) > 1 or (arrays and picks[-1] - picks[0] >= len(picks)):
        return 0  # NumPy merges or moves these axes
    axis = leading = 0
    for part, count in zip((*index, Ellipsis), (*used, 0), strict=True):
        if part is Ellipsis:
            count = len(description.shape) - sum(used) if axis <= len(description.shape) - 1 else 0
            count = min(count, len(description.shape) - axis)
            leading += max(min(first - axis, count), 0)
        elif axis < first:
            leading += (
                (1 if part.dtype == bool else part.ndim)
                if isinstance(part, np.ndarray)
                else not isinstance(part, int | np.integer)
            )
        axis += count
    return ndim - leading


def _compact(codes: np.ndarray, constant: bool) -> np.ndarray:
    """Drop the axes that a label only repeats along."""
    if constant:
        return np.array(codes.flat[0])
    for axis in range(codes.ndim):
        first = codes[(*[slice(None)] * axis, slice(0, 1))]
        if codes.strides[axis] == 0 or (codes.ndim > 1 and (codes == first).all()):
            codes = first
    return np.array(codes)


def _select_coords(whole: Description, fits: np.ndarray, chosen: Description) -> Description:
    """An axis keeps a dimension's name if that dimension alone runs along it."""
    assert whole.cube is not None
    places = np.unravel_index(fits, whole.shape) if whole.shape else ()
    runs = {
        dim: _compact(np.asarray(p)[None], False)[0]
        for dim, p in zip(whole.cube_dims(), places, strict=True)
    }
    axes = {dim: [k for k, size in enumerate(run.shape) if size != 1] for dim, run in runs.items()}
    names: list[Any] = []
    for axis in range(fits.ndim):
        owners = [dim for dim in runs if axis in axes[dim]]
        alone = len(owners) == 1 == len(axes[owners[0]]) and owners[0] is not None
        names.append(owners[0] if alone else free_name("fit", [*names, *runs]))
    xr, coords = require("xarray", "xarray"), whole.cube.coords
    coords = coords.isel(
        {
            dim: xr.Variable([names[k] for k in axes[dim]], runs[dim].squeeze())
            for dim in runs
            if dim in coords.dims
        }
    )
    split = fits.ndim - chosen.response_axes
    keyed = bool(chosen.varying("row") or chosen.varying("group"))
    return chosen.with_cube(
        batch=tuple(names[: max(split - keyed, 0)]), responses=tuple(names[split:]), coords=coords
    )


def select(description: Description, index: Any) -> tuple[np.ndarray, Description]:
    """The chosen fits' numbers, and their description."""
    shape, index = description.shape, _as_index(index)

    def pick(codes: np.ndarray) -> np.ndarray:
        return np.asarray(np.broadcast_to(codes, shape)[index])

    fits = pick(np.zeros((), np.int64)).copy()
    for axis, size in enumerate(shape):
        fits += pick(along(np.arange(size), axis, len(shape))) * math.prod(shape[axis + 1 :])
    response_axes = _response_axes(description, index, fits.ndim)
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
    return fits.ravel(), chosen if description.cube is None else _select_coords(
        description, fits, chosen
    )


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
