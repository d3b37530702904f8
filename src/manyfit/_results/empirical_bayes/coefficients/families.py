"""`within=`: the family of each fit."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...._engine.runner import Runner
from ...._inputs.containers.frames import is_frame, is_tabular, library_of, wrap
from ...._inputs.containers.labels import along
from ...._inputs.keys.columns import match_keys
from ...._inputs.keys.groups import as_key_column, find_groups, plain_keys, take
from ...description import Description
from ...selection import along_axis, keyed_axis


def _number(runner: Runner, columns: list) -> np.ndarray:
    """A null is a family like any other."""
    return find_groups(runner, columns, sort=False).codes()


def _by_names(runner: Runner, description: Description, names: list[str]) -> np.ndarray:
    labels = {label.name: label for label in description.labels}
    columns = []
    for name in names:
        if name not in labels:
            raise ValueError(
                f"within is {name!r}, and the fits' keys are {list(labels)}. Add it to by=, or "
                "pass a mapping from each key to its family."
            )
        label = labels[name]
        codes = np.broadcast_to(label.code_array(description.shape), description.shape).ravel()
        columns.append(codes if label.values is None else _number(runner, [label.values])[codes])
    return _number(runner, columns).reshape(description.shape)


def _cells(cells: list) -> Any:
    if any(isinstance(cell, tuple) for cell in cells):
        return np.fromiter(cells, object, len(cells))
    return as_key_column(cells, "within")


def _split_mapping(within: Mapping, parts: int) -> tuple[list, dict]:
    keys = [key if isinstance(key, tuple) else (key,) for key in within]
    if any(len(key) != parts for key in keys) or not keys:
        raise ValueError(f"within must map keys of {parts} parts, as the fits' are, to families.")
    return [_cells(list(part)) for part in zip(*keys, strict=True)], {
        None: _cells([*within.values()])
    }


def _split_frame(frame: Any, names: list) -> tuple[list, dict]:
    others = [name for name in frame.columns if name not in names]
    if not others or not set(names) <= set(frame.columns):
        raise ValueError(
            f"within has the columns {frame.columns}. It needs the fits' keys, {names}, and the "
            "families'."
        )
    keys = [as_key_column(frame[name], "within") for name in names]
    return keys, {name: as_key_column(frame[name], "within") for name in others}


def _split_series(series: Any, names: list) -> tuple[list, dict]:
    index = series.index
    if index.nlevels != len(names):
        raise ValueError(f"within's index has {index.nlevels} levels, and the keys are {names}.")
    levels = names if set(index.names) == set(names) else range(len(names))
    keys = [as_key_column(index.get_level_values(k).to_series(), "within") for k in levels]
    return keys, {series.name: as_key_column(series, "within")}


def _is_indexed(within: Any) -> bool:
    """A Series whose index says more than its order."""
    if library_of(within) != "pandas" or not hasattr(within, "index"):
        return False
    return any(within.index.names) or not np.array_equal(within.index, np.arange(len(within)))


def _cell_text(column: Any, row: Any) -> str:
    return repr(plain_keys(take(column, np.array([row]))).tolist()[0])


def _two_families(runner: Runner, keys: dict, families: dict) -> ValueError:
    """From the distinct rows of within."""
    codes = _number(runner, [*keys.values()])
    sizes = np.bincount(codes)
    row = (sizes[codes] > 1).argmax()
    key = ", ".join(f"{name}={_cell_text(column, row)}" for name, column in keys.items())
    message = f"within gives two families or more to {np.sum(sizes > 1):,} keys, such as {key}."
    varying = [
        name
        for name, column in families.items()
        if name is not None and len(find_groups(runner, [codes, column], sort=False)) > len(sizes)
    ]
    if varying:
        message += f" The columns {varying!r:.200} vary within a key."
    if len(families) > 1:
        message += (
            f" Every column but {list(keys)} is read as part of the family, so drop the rest."
        )
    return ValueError(message)


def _by_keys(runner: Runner, description: Description, within: Any) -> np.ndarray:
    """From a table of keys and their families, which may repeat its rows or have more."""
    labels = description.varying("group") or description.varying("response")
    if not labels or (labels[0].role == "response" and len(description.shape) > 1):
        raise ValueError(
            "These fits have no keys to look up in within. Pass an array with a family for each."
        )
    names = [label.name for label in labels]
    if isinstance(within, Mapping):
        keys, families = _split_mapping(within, len(names))
    elif is_frame(table := wrap(within, "within")):
        keys, families = _split_frame(table, names)
    else:
        keys, families = _split_series(within, names)
    codes = _number(runner, [*families.values()])
    rows = find_groups(runner, [*keys, codes], sort=False).rows
    keys = [take(column, rows) for column in keys]
    if len(find_groups(runner, keys, sort=False)) < len(rows):
        families = {name: take(column, rows) for name, column in families.items()}
        raise _two_families(runner, dict(zip(names, keys, strict=True)), families)

    axis = max(keyed_axis(description), 0)
    wanted = [along_axis(description, label, axis) for label in labels]
    found = match_keys(runner, keys, wanted, [f"The key {name!r} in within" for name in names])
    if len(lacking := np.flatnonzero(found < 0)):
        first = ", ".join(_cell_text(own, lacking[0]) for own in wanted)
        raise ValueError(
            f"within has no family for {len(lacking):,} of the fits' keys, such as {first}. It is "
            "matched by key; to go by position, pass an array."
        )
    return along(codes[rows][found], axis, len(description.shape))


def _by_position(runner: Runner, description: Description, within: Any) -> np.ndarray:
    shape = description.shape
    if not is_tabular(within) and not np.ndim(within):
        raise TypeError(
            f"within is {within!r}; pass the name of a part of the fits' key, a mapping from each "
            "key to its family, or a family for each fit."
        )
    if np.shape(within) == shape and len(shape) > 1:
        return _number(runner, [as_key_column(np.ravel(within), "within")]).reshape(shape)
    axis = keyed_axis(description) if description.varying("group") else 0
    if np.ndim(within) != 1 or len(within) != shape[axis]:
        raise ValueError(
            f"within has shape {np.shape(within)}, and the fits have {shape}. Pass a family for "
            "each fit, and not for each row; or a frame of the keys and their families."
        )
    return along(_number(runner, [as_key_column(within, "within")]), axis, len(shape))


def read_families(runner: Runner, description: Description, within: Any) -> np.ndarray:
    """A number for each fit, which its family shares."""
    names = [within] if isinstance(within, str) else within
    is_text = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    known = [label.name for label in description.labels]
    if within is None:
        codes = np.zeros((), np.int64)
    elif (
        is_text
        and 0 < len(names) <= max(len(known), 1)
        and (isinstance(within, str) or names[0] in known or len(names) not in description.shape)
    ):
        codes = _by_names(runner, description, names)
    elif (
        isinstance(within, Mapping)
        or _is_indexed(within)
        or (is_tabular(within) and is_frame(wrap(within, "within")))
    ):
        codes = _by_keys(runner, description, within)
    else:
        codes = _by_position(runner, description, within)
    return np.broadcast_to(codes, description.shape).ravel()
