"""Matches the fits of several calls by their keys, which may differ or be in other orders."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..._engine.runner import Runner
from ..._inputs.containers.labels import Label
from ..._inputs.keys.columns import concatenate_columns, match_keys
from ..._inputs.keys.groups import find_groups, take
from ..description import Description
from ..selection import along_keyed_axis, keyed_axis, responses


def _names(description: Description) -> list:
    return [label.name for label in description.varying("group")]


def _keys(description: Description, names: list) -> list:
    labels = {label.name: label for label in description.varying("group")}
    return [along_keyed_axis(description, labels[name]) for name in names]


def _other_axes(description: Description) -> tuple:
    axis = keyed_axis(description) if _names(description) else None
    return tuple("groups" if k == axis else size for k, size in enumerate(description.shape))


def check_alike(descriptions: Mapping[str, Description]) -> None:
    """They are named as a message needs them."""
    (first_name, first), *others = descriptions.items()
    traits = {
        "keys": lambda own: sorted(map(str, _names(own))),
        "shapes": _other_axes,
        "responses": responses,
        "outcomes": lambda own: tuple(own.spec.outcomes(own.settings)),
    }
    for name, other in others:
        for trait, of in traits.items():
            if of(first) != of(other):
                raise ValueError(
                    f"{first_name} and {name} cannot be compared: their {trait} are "
                    f"{of(first)!r:.200} and {of(other)!r:.200}."
                )


def with_all_keys(runner: Runner, descriptions: list[Description]) -> Description:
    """The first, if it has every key. Otherwise the keys are sorted."""
    first = descriptions[0]
    if not (names := _names(first)):
        return first
    parts = zip(*(_keys(own, names) for own in descriptions), strict=True)
    columns = [concatenate_columns(own, name) for own, name in zip(parts, names, strict=True)]
    axis = keyed_axis(first)
    if len(find_groups(runner, columns, sort=False)) == first.shape[axis]:
        return first
    rows = find_groups(runner, columns).rows
    keys = dict(zip(names, columns, strict=True))
    labels = [
        Label(own.name, "group", axis, take(keys[own.name], rows)) if own.name in keys else own
        for own in first.labels
    ]
    shape = (*first.shape[:axis], len(rows), *first.shape[axis + 1 :])
    return first.replace(shape=shape, labels=labels)


def numbers_in(runner: Runner, part: Description, whole: Description) -> np.ndarray:
    """For each fit of the whole, the number of the part's with the same key, or -1."""
    numbers = np.arange(math.prod(part.shape)).reshape(part.shape)
    if not (names := _names(whole)):
        return numbers.ravel()
    places = match_keys(runner, _keys(part, names), _keys(whole, names), names)
    axis = keyed_axis(part)
    padded = np.pad(numbers, [(0, k == axis) for k in range(numbers.ndim)], constant_values=-1)
    return np.take(padded, places, axis).ravel()


def gather(values: Any, numbers: np.ndarray, absent: Any = np.nan) -> np.ndarray:
    """A value for each of the part's fits, as one for each of the whole's."""
    return np.append(np.ravel(values), absent)[numbers]
