"""Choosing fits from a batch by position, and reading their labels."""

import dataclasses
import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._checks import is_count
from .._extras import require
from .._inputs.containers.frames import library_of
from .._inputs.containers.labels import Label, along, free_name
from .._inputs.formula.coding import FormulaCoding
from .._inputs.keys.groups import plain_keys, take
from .._inputs.spelling import find_name
from .description import Description


def _by_label(description: Description, mask: Any) -> np.ndarray:
    cube = description.cube
    xr = require("xarray", "xarray")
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
    """For each of a selection's `after` axes, those of the `before` old ones that run along it.

    By NumPy's rules, the arrays of an index share their axes. Those stay in place if the arrays
    are next to each other, and otherwise come first.
    """

    def axes_used(part: Any) -> int:
        if part is None or part is Ellipsis:
            return 0
        return part.ndim if isinstance(part, np.ndarray) and part.dtype == bool else 1

    parts = index if any(part is Ellipsis for part in index) else (*index, Ellipsis)
    in_ellipsis = before - sum(map(axes_used, parts))
    sources: list[list[int]] = []
    by_arrays: list[int] = []
    places_of_arrays = set()
    axis = 0
    for part in parts:
        covered = range(axis, axis + (in_ellipsis if part is Ellipsis else axes_used(part)))
        axis = covered.stop
        if part is None:
            sources.append([])
        elif part is Ellipsis or isinstance(part, slice):
            sources += [[k] for k in covered]
        else:
            places_of_arrays.add(len(sources))
            if np.ndim(part):
                by_arrays += covered
    at = places_of_arrays.pop() if len(places_of_arrays) == 1 else 0
    return [*sources[:at], *[by_arrays] * (after - len(sources)), *sources[at:]]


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
    xr = require("xarray", "xarray")
    dims = whole.cube_dims()
    names: list[Any] = []
    for old in sources:
        alone = len(old) == 1 and sources.count(old) == 1 and dims[old[0]] is not None
        names.append(dims[old[0]] if alone else free_name("fit", names + dims))

    # For each old dimension, the places that were chosen, over the new axes that it runs along.
    indexers = {}
    places_by_axis = np.unravel_index(fits, whole.shape) if whole.shape else ()
    for axis, places in enumerate(places_by_axis):
        runs_along = [axis in old for old in sources]
        if not fits.size:  # another axis may be the empty one, which leaves no places to read
            places = np.zeros(np.where(runs_along, fits.shape, 1), np.int64)
        line = places[tuple(slice(None) if runs else 0 for runs in runs_along)]
        indexers[dims[axis]] = xr.Variable(list(itertools.compress(names, runs_along)), line)
    coords = whole.cube.coords
    coords = coords.isel({dim: at for dim, at in indexers.items() if dim in coords.dims})

    split = fits.ndim - chosen.response_axes
    keyed = bool(chosen.varying("row") or chosen.varying("group"))
    return chosen.with_cube(
        batch=tuple(names[: max(split - keyed, 0)]), responses=tuple(names[split:]), coords=coords
    )


def _count_along(axis: int, shape: tuple, index: tuple) -> np.ndarray:
    """Each fit's place on an axis. Only the chosen one is counted, if a number chooses it."""
    if axis < len(index) and all(isinstance(p, int | np.integer | slice) for p in index):
        if not isinstance(index[axis], slice) and bool not in map(type, index):
            return np.array(int(index[axis]) % shape[axis])
    return along(np.arange(shape[axis]), axis, len(shape))


def learned_by(description: Description) -> np.ndarray | None:
    """For each fit, its row in what a formula has learned per group, if it has."""
    coding = description.coding
    if not isinstance(coding, FormulaCoding) or not coding.grouped or coding.periods:
        return None
    if coding.owners is not None:
        return coding.owners
    label = next(label for label in description.labels if label.role == "group")
    return label.code_array(description.shape)


def _with_used_values(label: Label, codes: np.ndarray) -> Label:
    """With these codes. A small selection keeps only the keys that it needs."""
    values = label.values
    if values is not None and codes.size < len(values):
        used, inverse = np.unique(codes, return_inverse=True)
        codes = inverse.reshape(codes.shape)
        values = take(values, used)
    return dataclasses.replace(label, codes=np.asarray(codes), values=values)


def _select_learned(coding: Any, picked: np.ndarray) -> FormulaCoding:
    """The formula with only what these fits' groups have learned."""
    if picked.size:
        used, inverse = np.unique(picked, return_inverse=True)
        owners = _compact(inverse.reshape(picked.shape), len(used) == 1)
    else:
        used = np.array([0])
        owners = picked
    return coding.map_groups(lambda tables: tables[0][used], [], owners)


def _count_response_axes(description: Description, sources: list[list[int]]) -> int:
    """The last axes of a selection, along which nothing but responses runs."""
    first = len(description.shape) - description.response_axes
    trailing = itertools.takewhile(lambda old: all(k >= first for k in old), reversed(sources))
    return len(list(trailing))


def select(description: Description, index: Any) -> tuple[np.ndarray, Description]:
    """The chosen fits' numbers, and their description."""
    shape = description.shape
    index = _as_index(description, index)

    def pick(codes: np.ndarray) -> np.ndarray:
        return np.asarray(np.broadcast_to(codes, shape)[index])

    # Numbering all the fits first would make a choice of one as slow as a choice of millions.
    fits = pick(np.zeros((), np.int64)).copy()
    places = [pick(_count_along(axis, shape, index)) for axis in range(len(shape))]
    for axis, place in enumerate(places):
        fits += place * math.prod(shape[axis + 1 :])
    sources = _sources(index, len(shape), fits.ndim)
    response_axes = _count_response_axes(description, sources)

    labels = []
    for label in description.labels:
        picked = places[label.codes] if isinstance(label.codes, int) else pick(label.codes)
        was_constant = not isinstance(label.codes, int) and not label.codes.ndim
        lost_axis = response_axes == fits.ndim and label.role not in ("response", "setting")
        constant = fits.size > 0 and (was_constant or lost_axis or not any(picked.strides))
        labels.append(_with_used_values(label, _compact(picked, constant)))
    chosen = description.replace(shape=fits.shape, response_axes=response_axes, labels=labels)
    if (owners := learned_by(description)) is not None:
        chosen.coding = _select_learned(description.coding, pick(owners))
    if description.cube is not None:
        chosen = _select_coords(description, fits, sources, chosen)
    return fits.ravel(), chosen


def keyed_axis(description: Description) -> int:
    """The axis of groups or windows."""
    return len(description.shape) - description.response_axes - 1


def along_keyed_axis(description: Description, label: Label) -> Any:
    """A label's values for the groups or windows."""
    return along_axis(description, label, keyed_axis(description))


def along_axis(description: Description, label: Label, axis: int) -> Any:
    codes = label.code_array(description.shape)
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


def responses(description: Description) -> tuple[str, ...] | None:
    labels = [label for label in description.labels if label.role == "response"]
    if len(labels) != 1 or labels[0].values is None:
        return None if labels else (description.response_name,)
    codes = labels[0].code_array(description.shape).ravel()
    return tuple(plain_keys(take(labels[0].values, codes)).tolist())


def term_number(description: Description, term: str | int | None) -> int:
    """By default, that of the term which the estimator tests, or else the first slope's."""
    terms = description.terms
    term = description.spec.default_term if term is None else term
    if term is None and terms:
        return min(int(description.intercept), len(terms) - 1)
    if isinstance(term, str) and (place := find_name(term, terms)) is not None:
        return place
    if is_count(term, -len(terms)) and int(term) < len(terms):  # type: ignore[arg-type]
        return int(term) % len(terms)  # type: ignore[arg-type]
    raise ValueError(f"term is {term!r}, and the terms are {', '.join(terms[:20])}.")


def matching_terms(terms: Sequence[str], names: Any, argument: str) -> list[str]:
    """In the order of the names. One without its levels, as "arm:visit", stands for them all."""
    listed = [names] if isinstance(names, str) else names
    if not isinstance(listed, list | tuple) or not listed:
        raise TypeError(f"{argument} takes the name of a term, or a list of them.")
    bare = [re.sub(r"\[[^\]]*\]| \| .*", "", term) for term in terms]
    variables = [re.sub(r"C\((\w+)[^:]*\)", r"\1", name) for name in bare]
    found = []
    for name in listed:
        own = (
            [name]
            if name in terms
            else [t for t, *ways in zip(terms, bare, variables, strict=True) if name in ways]
        )
        if not own:  # in a model with an equation for each outcome, as "high:age"
            own = [
                t for t, way in zip(terms, variables, strict=True) if way.partition(":")[2] == name
            ]
        if not own:
            raise ValueError(f"{argument} has {name!r}, and the terms are {', '.join(terms[:20])}.")
        found += own
    return list(dict.fromkeys(found))
