"""Has a transform (`learned.py`) learn from a value, and applies it with that value's noise.

To the transform's own state are added

    noise       the value's `rounding.bounds`, for each group
    grouped     whether it was learned in each group of by=
    constants   the number that each group was made, if it varied only by noise
"""

from typing import Any

import numpy as np

from .. import rounding
from ..layout import Layout
from ..partition import Partition
from ..rounding import Value

_SAME_CONSTANT = 4  # a new value within this multiple of its noise is its group's constant


def _finite_rows(x: np.ndarray) -> np.ndarray | None:
    """None if all are, which one sum shows."""
    return None if np.isfinite(x.sum()) else np.isfinite(x)


def learn_transform(
    transform: Any, value: Value, x: np.ndarray, groups: Partition | None, layout: Layout
) -> dict:
    """Its state, from the value's floats x. It has no `groups` if its arguments fix it."""
    finite = _finite_rows(x)
    rows: Any = slice(None) if finite is None else finite
    if groups is None:  # it must have the same state in every chunk
        noise = np.zeros(2)
        state = transform.learn(x[rows], Partition.whole(len(x)).at(rows), noise)
        return state | {"noise": noise[None], "grouped": False}
    noise = np.nan_to_num(rounding.bounds(value, layout.noise_rows), posinf=0)
    rows = layout.with_copies(rows)
    state = transform.learn(x[rows], groups.at(rows), noise)
    if value.constants is not None and len(value.constants) == groups.groups:
        state["constants"] = value.constants
    return state | {"noise": np.tile(noise, (groups.groups, 1)), "grouped": layout.keys is not None}


def apply_transform(
    transform: Any, state: dict, value: Value, x: np.ndarray, owners: Any, known: bool
) -> Value:
    """`owners` are the rows' places in the state, which is `known` if other rows taught it."""
    usable = _finite_rows(x)
    if known and np.ndim(owners):  # a last group holds the rows of those that the fit has not seen
        count = len(state["noise"])
        usable = owners < count if usable is None else usable & (owners < count)
        owners = np.minimum(owners, count - 1)
    if known and "constants" in state:
        constant = state["constants"][owners]
        noise = value.noise(np.arange(len(x)))
        x = np.where(np.abs(x - constant) <= _SAME_CONSTANT * noise, constant, x)
    output = transform.apply(x, state, owners)
    if usable is not None:
        output[~usable] = np.nan

    result = Value(output, value.gaps, value.precision)
    slope = transform.slope(state)
    if slope is not None:
        result.find_noise = lambda rows: (
            value.noise(rows) * slope[owners[rows] if np.ndim(owners) else 0]
        )
    if output.ndim == 2:
        result.fields = getattr(transform, "fields", None) or tuple(
            str(transform.first_field + k) for k in range(output.shape[1])
        )
        result.spans_intercept = bool(getattr(transform, "include_intercept", False))
    if value.slopes is not None:
        result.slopes = (transform.derivative(x, state, owners).T * value.slopes).T
    return result
